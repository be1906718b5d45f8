//! What the fuzz targets share.

pub mod conversation;

use std::path::Path;

/// Writes inputs for the fuzzer to start from, where `scripts/fuzz` asks for them. They are made by
/// the code under test, so they follow its formats.
pub fn seed<T: AsRef<[u8]>>(inputs: impl IntoIterator<Item = T>) {
    let Some(corpus) = std::env::var_os("PLANCAST_CORPUS") else {
        return;
    };
    for (number, input) in inputs.into_iter().enumerate() {
        std::fs::write(Path::new(&corpus).join(format!("seed-{number}")), input).unwrap();
    }
}
