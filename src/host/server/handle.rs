//! Ending a server from outside its loop.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::task::Waker;

/// How a server is to end. A request can only make it sooner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StopMode {
    Drain = 1,
    Now = 2,
}

/// Ends a [`Server`](crate::Server) from another thread.
#[derive(Clone, Debug)]
pub struct ServerHandle {
    /// A [`StopMode`], or 0. Relaxed: it guards no data, and the waker's system call follows it.
    requested: Arc<AtomicU8>,
    waker: Waker,
}

impl ServerHandle {
    pub(super) fn new(waker: Waker) -> Self {
        Self {
            requested: Arc::default(),
            waker,
        }
    }

    /// Makes the server refuse new queries, and end when the open ones have.
    pub fn drain(&self) {
        self.request(StopMode::Drain);
    }

    /// Makes the server end now. Dropping it then cancels its queries.
    pub fn stop(&self) {
        self.request(StopMode::Now);
    }

    fn request(&self, mode: StopMode) {
        self.requested.fetch_max(mode as u8, Relaxed);
        self.waker.wake_by_ref();
    }

    pub(super) fn requested(&self) -> Option<StopMode> {
        match self.requested.load(Relaxed) {
            0 => None,
            1 => Some(StopMode::Drain),
            _ => Some(StopMode::Now),
        }
    }
}
