//! What the library's source says about its crash points.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

const MARK: &str = "crash_point!(\"";

/// The calls that change shared memory.
const WRITES: [&str; 9] = [
    ".store(",
    ".swap(",
    ".fetch_",
    ".compare_exchange",
    "store_bytes(",
    ".swap_word(",
    ".change_word(",
    "file::punch(",
    "file::link(",
];

/// The functions that are themselves among `WRITES`, so that their callers have the crash points.
const PRIMITIVES: [&str; 4] = [
    "fn store(",
    "fn store_bytes(",
    "fn swap_word(",
    "fn change_word(",
];

fn files_in(dir: &Path) -> Vec<(PathBuf, String)> {
    let paths = std::fs::read_dir(dir)
        .unwrap()
        .map(|file| file.unwrap().path());
    let read = |path: PathBuf| {
        if path.is_dir() {
            return files_in(&path);
        }
        let text = std::fs::read_to_string(&path).unwrap();
        vec![(path, text)]
    };
    paths.flat_map(read).collect()
}

fn library(module: &str) -> Vec<(PathBuf, String)> {
    files_in(
        &Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("../src")
            .join(module),
    )
}

/// The name of every crash point.
pub fn names() -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for (_, text) in library("") {
        for rest in text.split(MARK).skip(1) {
            let name = rest.split('"').next().unwrap();
            assert!(
                names.insert(name.to_owned()),
                "two crash points are named {name}"
            );
        }
    }
    names
}

fn is_write(code: &str) -> bool {
    // Without arguments, `store` is only an accessor.
    let code = code.replace(".store()", "");
    WRITES.iter().any(|write| code.contains(write))
}

/// The lines of formatted source whose write has no crash point after it in its function.
fn uncovered_writes(text: &str) -> Vec<usize> {
    let mut uncovered = Vec::new();
    let mut pending = Vec::new();
    let mut end = None;

    for (line, number) in text.lines().zip(1..) {
        let code = line.trim_start();
        if code.starts_with("//") {
            continue;
        } else if end.is_none() && code.split(' ').any(|word| word == "fn") {
            let is_primitive = PRIMITIVES.iter().any(|name| code.contains(name));
            if !is_primitive {
                let indent = &line[..line.len() - code.len()];
                end = Some(format!("{indent}}}"));
            }
        } else if end.as_deref() == Some(line) {
            uncovered.append(&mut pending);
            end = None;
        } else if code.contains(MARK) {
            pending.clear();
        } else if end.is_some() && is_write(code) {
            pending.push(number);
        }
    }
    uncovered
}

#[test]
fn a_crash_point_follows_every_write_to_shared_memory() {
    let sample = "fn f() {\n a.store(1);\n crash_point!(\"a\");\n b.store(1);\n}";
    assert_eq!(uncovered_writes(sample), [4]);

    // The models and `#[cfg(test)]` modules do not ship.
    let shipped = |path: &Path| !path.parent().unwrap().ends_with("model");
    let mut uncovered = Vec::new();

    for (path, text) in library("store").iter().filter(|(path, _)| shipped(path)) {
        let lines = uncovered_writes(text.split("\n#[cfg(test)]").next().unwrap());
        uncovered.extend(
            lines
                .iter()
                .map(|line| format!("{}:{line}", path.display())),
        );
    }

    assert!(
        uncovered.is_empty(),
        "no crash point follows these writes: {uncovered:#?}"
    );
}
