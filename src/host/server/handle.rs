//! Ending a server from outside its loop.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::task::Waker;

/// How a server is to end. A request can only make it sooner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shutdown {
    Drain = 1,
    Now = 2,
}

/// Ends a [`Server`](crate::Server) from another thread.
#[derive(Clone, Debug)]
pub struct ServerHandle {
    /// A [`Shutdown`], or 0. Relaxed: it guards no data, and the waker's system call follows it.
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
        self.request(Shutdown::Drain);
    }

    /// Makes the server end now. Dropping it then cancels its queries.
    pub fn stop(&self) {
        self.request(Shutdown::Now);
    }

    fn request(&self, mode: Shutdown) {
        self.requested.fetch_max(mode as u8, Relaxed);
        self.waker.wake_by_ref();
    }

    pub(super) fn requested(&self) -> Option<Shutdown> {
        match self.requested.load(Relaxed) {
            0 => None,
            1 => Some(Shutdown::Drain),
            _ => Some(Shutdown::Now),
        }
    }
}
