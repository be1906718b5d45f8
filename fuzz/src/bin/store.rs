//! A store whose header and tables are the input.

#![no_main]

#[path = "../../../tests/damage/exercise.rs"]
mod exercise;

use std::sync::LazyLock;

use exercise::{TABLE_BYTES, exercise, image};
use tempfile::TempDir;

static ORIGINAL: LazyLock<(TempDir, Vec<u8>)> = LazyLock::new(|| {
    let dir = tempfile::tempdir().unwrap();
    let image = image(dir.path()).unwrap();
    (dir, image)
});

libfuzzer_sys::fuzz_target!(init: plancast_fuzz::seed([&ORIGINAL.1[..TABLE_BYTES]]), |input: &[u8]| {
    let (dir, original) = &*ORIGINAL;
    exercise(dir.path(), &[input, original.get(input.len()..).unwrap_or_default()].concat());
});
