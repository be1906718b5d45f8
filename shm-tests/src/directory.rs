//! A scenario's directory, and what must be true of its stores at the end.

use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use plancast::{Store, StoreOptions};
use tempfile::TempDir;

use crate::expect::{ONE_SECOND, PATIENCE, eventually};

pub(crate) const STORE: &str = "store";

/// A store of 1 MiB with 64 entries and 64 slots, so that many fit in a small `/dev/shm` at once.
pub fn small_store() -> StoreOptions {
    Store::options().size(1 << 20).entries(64).slots(64)
}

/// Dropping it checks the stores in it, and removes it.
#[derive(Debug)]
pub(crate) struct Directory(TempDir);

impl Directory {
    pub(crate) fn new() -> Self {
        Self(TempDir::with_prefix_in("plancast-test-", "/dev/shm").unwrap())
    }

    pub(crate) fn path(&self) -> &Path {
        self.0.path()
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        let files = || {
            std::fs::read_dir(self.0.path())
                .unwrap()
                .map(Result::unwrap)
        };
        for file in files().filter(|file| file.file_type().unwrap().is_file()) {
            if header_word(&file.path(), 0) == Some(*b"plancast") {
                assert_clean(&Store::open(file.path()).unwrap());
            }
        }

        let names = files().map(|file| file.file_name().to_string_lossy().into_owned());
        let left: Vec<_> = names
            .filter(|name| name.starts_with(".plancast-"))
            .collect();
        assert!(
            left.is_empty(),
            "doorbells or probe files are left: {left:?}"
        );
    }
}

fn header_word(path: &Path, index: u64) -> Option<[u8; 8]> {
    let file = std::fs::File::open(path).ok()?;
    let mut word = [0; 8];
    file.read_exact_at(&mut word, index * 8).ok()?;
    Some(word)
}

/// The memory that the kernel charges to a store's file, overflow included.
pub fn backed_bytes(store: &Store) -> u64 {
    store.path().metadata().unwrap().blocks() * 512
}

/// Asserts that a store is consistent, and has no entry, no handle and no overflow memory.
#[track_caller]
pub fn assert_clean(store: &Store) {
    store.check(PATIENCE).unwrap();

    // The kernel ends a killed process's locks a moment after it closes its sockets.
    let start = std::time::Instant::now();
    eventually("every handle is gone", || {
        store.stat().unwrap().handles.is_empty() || start.elapsed() > ONE_SECOND
    });
    let stat = store.stat().unwrap();
    let is_empty = stat.entries.is_empty() && stat.handles.is_empty() && stat.used_bytes == 0;
    assert!(
        is_empty,
        "{} is not empty: {stat:#?}",
        store.path().display()
    );

    let size = u64::from_le_bytes(header_word(store.path(), 3).unwrap());
    let backed = backed_bytes(store);
    assert!(
        backed <= size,
        "a store of {size} bytes still takes {backed}: overflow has leaked"
    );
}
