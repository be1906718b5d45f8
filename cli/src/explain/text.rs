//! `FORMAT TEXT`: a tree drawn with arrows and indentation.
//!
//! Only the order of indents counts, never their size, so a plan may be shifted or indented with tabs.

use super::node::{InitSlice, Label, Motion, Node, leading_number};
use super::{Error, MAX_DEPTH, excerpt};

/// Operators that are never a leaf, besides Motions and joins.
#[rustfmt::skip]
const INNER: &[&str] = &[
    "Aggregate", "Assert", "Delete", "Gather", "Gather Merge", "Group", "GroupAggregate", "Hash", "HashAggregate",
    "Incremental Sort", "Insert", "Limit", "LockRows", "Materialize", "Memoize", "Merge", "MixedAggregate",
    "ProjectSet", "Recursive Union", "Repeat", "RowTrigger", "Sequence", "Sort", "Split", "Split Update",
    "TupleSplit", "Unique", "Update", "Window", "WindowAgg",
];
const MODES: [&str; 6] = [
    "Vec ",
    "Parallel ",
    "Async ",
    "Finalize ",
    "Partial ",
    "Streaming ",
];
const ANNOTATIONS: [&str; 5] = ["(slice", "(cost=", "(actual ", "(never executed", "(rows="];

/// A line that is not blank.
pub struct Row {
    pub line: usize,
    indent: usize,
    /// With single spaces between its words.
    pub text: String,
}

impl Row {
    pub fn new(line: usize, raw: &str) -> Option<Self> {
        // CSV output and pgAdmin quote whole rows.
        let unquoted = raw
            .trim()
            .strip_prefix('"')
            .and_then(|row| row.strip_suffix('"'))
            .map(|row| row.replace("\"\"", "\""));
        let raw = unquoted.as_deref().unwrap_or(raw);
        let margin = raw.chars().take_while(|c| c.is_whitespace());
        let indent = margin.fold(0, |column, c| {
            if c == '\t' {
                (column / 8 + 1) * 8
            } else {
                column + 1
            }
        });
        let text = raw.split_whitespace().collect::<Vec<_>>().join(" ");
        (!text.is_empty()).then_some(Self { line, indent, text })
    }

    pub fn after_arrow(&self) -> Option<&str> {
        // SQL has an arrow too, but what follows that one is a quote or a number.
        self.text
            .strip_prefix("->")
            .map(str::trim_start)
            .filter(|rest| !rest.starts_with(|c: char| c.is_ascii_digit() || "'>".contains(c)))
    }

    fn label(&self) -> Option<Label> {
        let slice = number_after(split_name(&self.text).1, "(slice");
        Label::parse(
            &self.text,
            slice.map_or(InitSlice::Enclosing, InitSlice::Printed),
        )
    }
}

/// Whether `row` is the top operator of a plan. That one has no arrow, so it must be told from SQL and prose.
pub fn is_root(row: &Row, next: Option<&Row>, after_header: bool) -> bool {
    let (name, annotations) = split_name(&row.text);
    let kind = kind_of(name);
    if Motion::kind(name).is_some_and(|(_, sides)| sides.contains(':') || !annotations.is_empty()) {
        return true;
    }
    if !kind.starts_with(char::is_uppercase)
        || !kind
            .chars()
            .all(|c| c.is_ascii_alphabetic() || " -".contains(c))
    {
        return false;
    }
    let has_child = next.is_some_and(|next| next.after_arrow().is_some());
    let has_detail = next.is_some_and(|next| next.indent > row.indent && next.text.contains(": "));
    if annotations.contains("(cost=") || (after_header && (has_child || has_detail)) {
        return true;
    }
    let known = fewest_inputs(kind) > 0
        || kind.ends_with(" Scan")
        || kind.ends_with(" Scan Backward")
        || matches!(
            kind,
            "Result" | "Append" | "Merge Append" | "Partition Selector"
        );
    // One word alone, such as `Result`, could as well be a title.
    let continues = |next: &Row| {
        next.text.contains(": ") && !next.text.contains("(slice")
            || next.text.starts_with('(')
            || next.label().is_some()
    };
    known && (after_header || has_child || row.text.contains(' ') || next.is_none_or(continues))
}

/// An operator's name without its mode and its target: `Seq Scan` of `Parallel Seq Scan on t`.
fn kind_of(name: &str) -> &str {
    let name = MODES
        .iter()
        .fold(name, |name, mode| name.strip_prefix(mode).unwrap_or(name));
    let end = [" on ", " using ", " for ", " ("]
        .iter()
        .filter_map(|word| name.find(word))
        .min();
    &name[..end.unwrap_or(name.len())]
}

/// 0 for a leaf, a Motion or an operator that is not known.
fn fewest_inputs(kind: &str) -> usize {
    let begins = |starts: &[&str]| starts.iter().any(|start| kind.starts_with(start));
    if begins(&["Nested Loop", "Hash Left Anti", "Merge Left Anti"])
        || (kind.ends_with(" Join") && begins(&["Hash ", "Merge "]))
    {
        2
    } else {
        usize::from(INNER.contains(&kind) || begins(&["SetOp ", "HashSetOp "]))
    }
}

/// Splits an operator's name from the annotations after it. A quoted identifier may hold anything.
fn split_name(text: &str) -> (&str, &str) {
    let mut quoted = false;
    let end = text.char_indices().find(|&(at, c)| {
        quoted ^= c == '"';
        c == '('
            && !quoted
            && ANNOTATIONS
                .iter()
                .any(|opening| text[at..].starts_with(opening))
    });
    let (name, annotations) = text.split_at(end.map_or(text.len(), |(at, _)| at));
    (name.trim_end(), annotations)
}

fn number_after(text: &str, marker: &str) -> Option<u32> {
    leading_number(text.split_once(marker)?.1.trim_start())
}

fn operator(line: usize, depth: usize, text: &str) -> Result<Node, Error> {
    let (name, annotations) = split_name(text);
    let mut node = Node {
        line,
        depth,
        name: name.to_owned(),
        ..Node::default()
    };
    node.segments = number_after(annotations, "segments:");
    if let Some((kind, sides)) = Motion::kind(name) {
        let sides = [leading_number(sides.trim_start()), number_after(sides, ":")];
        node.motion = Some(Motion::new(
            &node,
            kind,
            number_after(annotations, "(slice"),
            sides,
        )?);
    } else if kind_of(name) == "Shared Scan" {
        node.share = name
            .split_once("slice:id")
            .and_then(|(_, ids)| number_after(ids, ":"));
    }
    Ok(node)
}

/// A plan that is being read.
pub struct Tree {
    nodes: Vec<Node>,
    /// The indents of the last node and of its ancestors, the root's first.
    indents: Vec<usize>,
    /// A heading such as `InitPlan 1`, with its line and indent, that waits for its operator.
    heading: Option<(Label, usize, usize)>,
}

impl Tree {
    pub fn new(root: &Row) -> Result<Self, Error> {
        Ok(Self {
            nodes: vec![operator(root.line, 0, &root.text)?],
            indents: vec![root.indent],
            heading: None,
        })
    }

    /// DML on a partitioned table lists each partition in a line that looks like an operator.
    pub fn lists_as_target(&self, row: &Row) -> bool {
        self.nodes
            .last()
            .is_some_and(|node| node.modified_table().is_some())
            && row.text.contains(" on ")
    }

    pub fn push(&mut self, row: &Row) -> Result<(), Error> {
        if let Some(text) = row.after_arrow() {
            self.push_operator(row, text)
        } else if let Some(label) = row.label() {
            self.check_no_heading()?;
            self.heading = Some((label, row.line, row.indent));
            Ok(())
        } else if row.text.contains(" Motion ")
            && row.text.contains("(slice")
            && !row.text.contains(['\'', '"'])
        {
            // Passing over it like any other detail would silently drop a slice.
            Err(Error::at(
                row.line,
                format!(
                    "{} should begin with `->`; save the plan as plain text",
                    excerpt(&row.text)
                ),
            ))
        } else {
            Ok(())
        }
    }

    fn push_operator(&mut self, row: &Row, text: &str) -> Result<(), Error> {
        let (label, indent) = match self.heading.take() {
            Some((label, _, indent)) => (Some(label), indent),
            None => (None, row.indent),
        };
        while self.indents.pop_if(|above| *above >= indent).is_some() {}
        let depth = self.indents.len();
        if depth == 0 {
            let reason = "the operator is not indented below the first; save the plan with its leading spaces";
            return Err(Error::at(row.line, reason));
        }
        if depth >= MAX_DEPTH {
            return Err(Error::too_deep(row.line));
        }
        self.indents.push(indent);
        self.nodes.push(Node {
            label,
            ..operator(row.line, depth, text)?
        });
        Ok(())
    }

    fn check_no_heading(&self) -> Result<(), Error> {
        match self.heading {
            Some((_, line, _)) => Err(Error::at(
                line,
                "no operator follows this heading; save the whole plan",
            )),
            None => Ok(()),
        }
    }

    /// For a plan that the end of the file ends, with no trailer or footer to show that it is whole.
    pub fn check_not_cut(&self) -> Result<(), Error> {
        // Backwards through the last operator and its ancestors, which are the only ones that can be unfinished.
        let (mut below, mut inputs) = (usize::MAX, vec![0; self.indents.len() + 1]);
        for node in self.nodes.iter().rev() {
            if node.depth < below {
                below = node.depth;
                if inputs[node.depth + 1] < fewest_inputs(kind_of(&node.name)) {
                    let reason = format!(
                        "the plan ends before an input of {}; save the whole plan",
                        excerpt(&node.name)
                    );
                    return Err(Error::at(node.line, reason));
                }
            }
            if node.depth == below && node.label.is_none() {
                inputs[below] += 1;
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Vec<Node>, Error> {
        self.check_no_heading()?;
        Ok(self.nodes)
    }
}
