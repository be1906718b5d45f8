//! Entries that can be verified from their key and length alone.

use std::hash::{DefaultHasher, Hash, Hasher};

use plancast::{Keep, Key, View, Writer};

use crate::expect::PATIENCE;

/// The key of a scenario that needs only one.
pub const KEY: Key = key(0);

/// A prime, so that a block or page in the wrong place never matches.
const PERIOD: usize = 251;

/// The key of this query in session 1.
pub const fn key(query: u64) -> Key {
    Key::new(1, query, 0)
}

fn pattern(key: Key, len: usize) -> Vec<u8> {
    let mut hasher = DefaultHasher::new();
    (key, len).hash(&mut hasher);
    let mut pattern = Vec::with_capacity(PERIOD + 8);
    while pattern.len() < PERIOD {
        hasher.write_u8(0);
        pattern.extend_from_slice(&hasher.finish().to_le_bytes());
    }
    pattern.truncate(PERIOD);
    pattern
}

/// The `len` bytes that belong under `key`.
pub fn content(key: Key, len: usize) -> Vec<u8> {
    let mut bytes = pattern(key, len).repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    bytes
}

/// Publishes [`content`] for this many anonymous readers.
#[track_caller]
pub fn publish(writer: &Writer, key: Key, len: usize, readers: u32) {
    writer
        .publish(key, &content(key, len), Keep::claims(readers), PATIENCE)
        .unwrap();
}

/// Asserts that every byte of a view is its key's [`content`], and returns their number.
#[track_caller]
pub fn verify(view: &View) -> usize {
    let key = view.key();
    let bytes = view.bytes().unwrap();
    let len = bytes.len();
    let head = bytes.len().min(PERIOD);
    let intact = bytes[..head] == pattern(key, len)[..head] && bytes[head..] == bytes[..len - head];
    assert!(
        intact,
        "the view of {key}, of {len} bytes, has a wrong byte"
    );
    len
}
