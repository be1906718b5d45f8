//! What the unit tests of this folder share.

use std::fs;
use std::path::Path;

use super::id::PartitionId;

pub(super) const ID: PartitionId = PartitionId {
    from: 1,
    producer: 2,
    to: 3,
    partition: 4,
};
pub(super) const TICKET: u64 = 0x0123_4567_89ab_cdef;

/// What is in `dir`, in order.
pub(super) fn names(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).unwrap();
    let mut names: Vec<_> = entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

/// `len` bytes that differ from those of any other `seed`.
pub(super) fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
