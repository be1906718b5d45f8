use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use plancast::{Key, Store, StoreOptions};
use tempfile::TempDir;

use crate::{Body, Namespace, PATIENCE, Process, eventually};

pub(crate) const STORE: &str = "store";

/// A store of 1 MiB with 64 entries and 64 slots, so that many fit in a small `/dev/shm` at once.
pub fn small_store() -> StoreOptions {
    Store::options().size(1 << 20).entries(64).slots(64)
}

/// One scenario's directory on `/dev/shm`. Declare it first, so that it is dropped last.
///
/// When it, its clones and its processes are gone, every store in the directory must pass
/// [`assert_clean`], and no doorbell or probe file may be left. The directory goes even if the test panics.
#[derive(Clone, Debug)]
pub struct Scene(Arc<Directory>);

#[derive(Debug)]
struct Directory(TempDir);

impl Scene {
    /// A scene with a [`small_store`].
    #[allow(clippy::new_without_default)]
    pub fn new() -> Self {
        Self::with(small_store())
    }

    /// A scene whose first store has these options.
    pub fn with(options: StoreOptions) -> Self {
        let scene = Self::empty();
        scene.add_store(STORE, options);
        scene
    }

    /// A scene with no store yet.
    pub fn empty() -> Self {
        Self(Arc::new(Directory(
            TempDir::with_prefix_in("plancast-test-", "/dev/shm").unwrap(),
        )))
    }

    /// Creates a store in the directory, such as another host's.
    pub fn add_store(&self, name: &str, options: StoreOptions) -> Store {
        options.create(self.dir().join(name)).unwrap()
    }

    /// The directory, for stores, sockets and other files.
    pub fn dir(&self) -> &Path {
        self.0.0.path()
    }

    /// Where the first store is.
    pub fn store_path(&self) -> PathBuf {
        self.dir().join(STORE)
    }

    /// Opens the first store.
    #[track_caller]
    pub fn store(&self) -> Store {
        Store::open(self.store_path()).unwrap()
    }

    /// Runs `body` in a new process.
    #[track_caller]
    pub fn spawn(&self, body: Body) -> Process {
        Process::spawn(self, &[], body)
    }

    /// Runs `body` in a new process, in new namespaces.
    #[track_caller]
    pub fn spawn_in(&self, namespaces: &[Namespace], body: Body) -> Process {
        Process::spawn(self, namespaces, body)
    }

    /// Returns once `process`, in the test's PID namespace, is asleep in a wait on the first store.
    #[track_caller]
    pub fn await_waiter(&self, process: &Process) {
        let store = self.store();
        eventually("the process waits for a key", || {
            assert_eq!(process.status(), None, "{process} ended instead of waiting");
            let handles = store.stat().unwrap().handles;
            handles
                .iter()
                .any(|handle| handle.pid == process.pid() && handle.waiting.is_some())
                && process.state() == Some('S')
        });
    }

    /// The keys that occupy memory in the first store, once the dead have been cleared away.
    #[track_caller]
    pub fn keys(&self) -> Vec<Key> {
        self.store()
            .stat()
            .unwrap()
            .entries
            .iter()
            .map(|entry| entry.key)
            .collect()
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
        store.stat().unwrap().handles.is_empty() || start.elapsed() > crate::ONE_SECOND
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
