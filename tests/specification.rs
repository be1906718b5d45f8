//! `proto/plancast.proto` is what other implementations go by, so it must say what the code does.
//!
//! Both sides are reduced to lines of `Message.field: label type = number`, and compared.

use std::collections::BTreeSet;

const SPECIFICATION: &str = include_str!("../proto/plancast.proto");
const SOURCES: [&str; 5] = [
    include_str!("../src/wire/message/mod.rs"),
    include_str!("../src/wire/message/commands.rs"),
    include_str!("../src/wire/message/reports.rs"),
    include_str!("../src/wire/message/values.rs"),
    include_str!("../src/mailbox/records.rs"),
];

fn words(line: &str) -> Vec<&str> {
    let is_separator = |c: char| !c.is_alphanumeric() && c != '_';
    line.split(is_separator)
        .filter(|word| !word.is_empty())
        .collect()
}

/// Names are compared without their case and underscores, which each language has its own way with.
fn field(owner: &str, name: &str, kind: &str, number: &str) -> String {
    let name = name.replace('_', "").to_lowercase();
    format!("{owner}.{name}: {kind} = {number}")
}

fn specified() -> BTreeSet<String> {
    let mut fields = BTreeSet::new();
    let mut owner = "";

    for line in SPECIFICATION
        .lines()
        .map(str::trim)
        .filter(|line| !line.starts_with("//"))
    {
        match words(line)[..] {
            [] | ["syntax" | "package" | "oneof", _] => {}
            ["message" | "enum", name] => owner = name,
            [ref kind @ .., name, number] => {
                fields.insert(field(owner, name, &kind.join(" "), number));
            }
            _ => panic!("cannot read {line:?}"),
        }
    }
    fields
}

fn implemented(source: &str) -> Vec<String> {
    let mut fields = Vec::new();
    let mut owner = "";
    let mut lines = source
        .lines()
        .map(|line| words(line.trim_start().trim_start_matches("pub(crate) ")));

    while let Some(line) = lines.next() {
        match line[..] {
            // The oneof's variants are fields of the message that has it.
            ["enum", "Body"] => owner = "Message",
            ["struct" | "enum", name] => owner = name,
            [variant, number] if owner == "StopMode" && number.parse::<u32>().is_ok() => {
                fields.push(field(owner, variant, "", number));
            }
            ["prost", kind, ref options @ .., "tag", number] => {
                let declaration = lines.next().unwrap();
                let kind = match (kind, &declaration[..]) {
                    ("message", [_]) => "Empty",
                    ("message", [.., innermost]) => innermost,
                    ("enumeration", _) => options[0],
                    _ => kind,
                };

                let labels = options
                    .iter()
                    .filter(|it| ["optional", "repeated"].contains(it));
                let kind: Vec<_> = labels.copied().chain([kind]).collect();
                fields.push(field(owner, declaration[0], &kind.join(" "), number));
            }
            _ => {}
        }
    }
    fields
}

#[test]
fn the_specification_has_every_field_of_the_code_and_no_other() {
    let implemented: BTreeSet<_> = SOURCES.into_iter().flat_map(implemented).collect();
    let specified = specified();
    assert!(specified.contains("Tasks.tasks: repeated Task = 3"));

    let unspecified: Vec<_> = implemented.difference(&specified).collect();
    let unimplemented: Vec<_> = specified.difference(&implemented).collect();
    assert!(
        unspecified.is_empty() && unimplemented.is_empty(),
        "only in the code: {unspecified:#?}\nonly in the specification: {unimplemented:#?}"
    );
}
