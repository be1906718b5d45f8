//! What can be told about an operator from its name.

/// Operators that are never a leaf, besides Motions, joins and set operations.
#[rustfmt::skip]
const INNER: &[&str] = &[
    "Aggregate", "Assert", "Delete", "Gather", "Gather Merge", "Group", "GroupAggregate", "Hash",
    "HashAggregate", "Incremental Sort", "Insert", "Limit", "LockRows", "Materialize", "Memoize",
    "Merge", "MixedAggregate", "ProjectSet", "Recursive Union", "Repeat", "RowTrigger", "Sequence",
    "Sort", "Split", "Split Update", "TupleSplit", "Unique", "Update", "Window", "WindowAgg",
];

/// Words that come before an operator's kind, in this order.
const MODES: [&str; 6] = [
    "Vec ",
    "Parallel ",
    "Async ",
    "Finalize ",
    "Partial ",
    "Streaming ",
];

/// In lower case, what engines that descend from PostgreSQL call the moving of rows between nodes.
#[rustfmt::skip]
const EXCHANGE_WORDS: &[&str] = &[
    "broadcast", "citus", "data node", "ds_bcast", "exchange", "gather", "motion", "network",
    "redistribut", "remote", "shuffle",
];

/// An operator's name without the table or index that it works on.
fn without_target(name: &str) -> &str {
    let words = [" on ", " using ", " for "];
    let end = words.iter().filter_map(|word| name.find(word)).min();
    &name[..end.unwrap_or(name.len())]
}

/// An operator's name without its mode and its target: `Seq Scan` of `Parallel Seq Scan on t`.
pub fn kind_of(name: &str) -> &str {
    let mut kind = without_target(name);
    for mode in MODES {
        kind = kind.strip_prefix(mode).unwrap_or(kind);
    }
    kind.split_once(" (").map_or(kind, |(kind, _)| kind)
}

/// 0 for a leaf, a Motion or an operator that is not known.
pub fn fewest_inputs(kind: &str) -> usize {
    let begins = |starts: &[&str]| starts.iter().any(|start| kind.starts_with(start));
    let is_join = begins(&["Nested Loop", "Hash Left Anti", "Merge Left Anti"])
        || (kind.ends_with(" Join") && begins(&["Hash ", "Merge "]));

    if is_join {
        2
    } else if INNER.contains(&kind) || begins(&["SetOp ", "HashSetOp "]) {
        1
    } else {
        0
    }
}

/// Whether an operator of this kind is known to be printed without an input.
pub fn can_be_leaf(kind: &str) -> bool {
    kind.ends_with(" Scan")
        || kind.ends_with(" Scan Backward")
        || matches!(
            kind,
            "Result" | "Append" | "Merge Append" | "Partition Selector"
        )
}

/// Whether the name says that the operator moves rows between processes.
pub fn is_exchange(name: &str) -> bool {
    // Old releases put an alias straight after the kind, in lower case or in quotes.
    let words: Vec<_> = without_target(name)
        .split(' ')
        .filter(|word| !word.starts_with(|c: char| c.is_lowercase() || c == '"'))
        .collect();

    let name = words.join(" ").to_ascii_lowercase();
    EXCHANGE_WORDS.iter().any(|word| name.contains(word))
}

/// The kind of Motion that a name begins with, in snake case, and the text after it.
pub fn motion_kind(name: &str) -> Option<(String, &str)> {
    let (words, rest) = name.split_once(" Motion")?;
    // Cloudberry's vectorized executor prefixes the operators that it takes over.
    let words = words.strip_prefix("Vec ").unwrap_or(words);

    let is_capitalized = |word: &str| {
        word.starts_with(char::is_uppercase) && word.chars().all(|c| c.is_ascii_alphabetic())
    };
    if !words.split(' ').all(is_capitalized) {
        return None;
    }
    Some((words.to_ascii_lowercase().replace(' ', "_"), rest))
}
