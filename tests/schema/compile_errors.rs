//! What must not compile, and where the compiler says so.
//!
//! Each line of `refused.rs` that ends in `// error: words` must get an error with those words, and no
//! other line may get one. The words are plancast's own, so no compiler's wording matters.

use std::path::{Path, PathBuf};
use std::process::Command;

/// The library beside this test. Of its builds for several sets of features, the last is up to date.
fn library(dependencies: &Path) -> PathBuf {
    let files = dependencies.read_dir().unwrap().map(|entry| entry.unwrap());
    let builds = files.filter(|file| {
        let name = file.file_name().to_string_lossy().into_owned();
        name.starts_with("libplancast-") && name.ends_with(".rlib")
    });
    let last = builds.max_by_key(|file| file.metadata().unwrap().modified().unwrap());
    last.unwrap().path()
}

#[test]
fn each_error_points_at_its_field_and_names_the_remedy() {
    let test = std::env::current_exe().unwrap();
    let dependencies = test.parent().unwrap();
    let output = tempfile::tempdir().unwrap();

    let compiled = Command::new(Path::new(env!("CARGO")).with_file_name("rustc"))
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/schema"))
        .args([
            "refused.rs",
            "--edition=2024",
            "--crate-type=lib",
            "--emit=metadata",
        ])
        .args(["--error-format=short", "-Awarnings"])
        .arg(format!("--out-dir={}", output.path().display()))
        .arg(format!("-Ldependency={}", dependencies.display()))
        .arg(format!(
            "--extern=plancast={}",
            library(dependencies).display()
        ))
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&compiled.stderr);

    for (number, line) in (1..).zip(include_str!("refused.rs").lines()) {
        let place = format!("refused.rs:{number}:");
        let errors: Vec<_> = report
            .lines()
            .filter(|error| error.starts_with(&place))
            .collect();
        let is_as_marked = match line.split_once("// error: ") {
            Some((_, words)) => errors.iter().any(|error| error.contains(words)),
            None => errors.is_empty(),
        };
        assert!(is_as_marked, "line {number}: {line}\n{report}");
    }
}
