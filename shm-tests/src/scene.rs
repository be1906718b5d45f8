use std::path::{Path, PathBuf};
use std::sync::Arc;

use plancast::{Key, Store, StoreOptions};

use crate::child::Body;
use crate::directory::{Directory, STORE, small_store};
use crate::expect::eventually;
use crate::isolation::Namespace;
use crate::process::Process;

/// One scenario's directory on `/dev/shm`. Declare it first, so that it is dropped last.
///
/// When it, its clones and its processes are gone, every store in the directory must pass
/// [`assert_clean`](crate::assert_clean), and no doorbell or probe file may be left. The directory goes even if the test panics.
#[derive(Clone, Debug)]
pub struct Scene(Arc<Directory>);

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
        Self(Arc::new(Directory::new()))
    }

    /// Creates a store in the directory, such as another host's.
    pub fn add_store(&self, name: &str, options: StoreOptions) -> Store {
        options.create(self.dir().join(name)).unwrap()
    }

    /// The directory, for stores, sockets and other files.
    pub fn dir(&self) -> &Path {
        self.0.path()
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
        Process::spawn(&self.0, &[], body)
    }

    /// Runs `body` in a new process, in new namespaces.
    #[track_caller]
    pub fn spawn_in(&self, namespaces: &[Namespace], body: Body) -> Process {
        Process::spawn(&self.0, namespaces, body)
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
