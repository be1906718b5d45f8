use std::path::{Path, PathBuf};

use plancast::Store;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::channel::Channel;
use crate::directory::STORE;
use crate::expect::Outcome;

pub(crate) const PAUSED: &str = "paused";
pub(crate) const PROCEED: &str = "proceed";

/// What a process runs.
pub type Body = fn(&Child) -> Outcome;

/// A spawned process's own end: its way to the test and to the scene. Its threads can share it.
///
/// An error or a panic in any of them ends the process and fails the test.
#[derive(Debug)]
pub struct Child {
    pub(crate) channel: Channel,
    pub(crate) dir: PathBuf,
}

impl Child {
    /// The scene's directory, for stores, sockets and other files.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Where the scene's first store is.
    pub fn store_path(&self) -> PathBuf {
        self.dir.join(STORE)
    }

    /// Opens the scene's first store.
    #[track_caller]
    pub fn store(&self) -> Store {
        Store::open(self.store_path()).unwrap()
    }

    /// Sends an event, for [`Process::recv`](crate::Process::recv).
    pub fn send(&self, event: &(impl Serialize + ?Sized)) {
        self.channel.send(Ok(event));
    }

    /// Waits for an event from [`Process::send`](crate::Process::send).
    #[track_caller]
    pub fn recv<T: DeserializeOwned>(&self) -> T {
        match self.channel.recv() {
            Ok(event) => event,
            Err(why) => panic!("the test {why}"),
        }
    }

    /// Ends the test's [`paused`](crate::Process::paused), and waits for its
    /// [`proceed`](crate::Process::proceed).
    #[track_caller]
    pub fn pause(&self) {
        self.send(PAUSED);
        assert_eq!(self.recv::<String>(), PROCEED);
    }
}
