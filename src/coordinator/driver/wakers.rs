//! How the threads that wait on a coordinator are woken.

use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};

use crate::Result;
use crate::sys::fork::ForkGuard;
use crate::sys::sync::unpoisoned;

/// Wakes whoever carries the coordinator's bytes: the wait for sockets, and the engine for its links.
/// In a forked child it does nothing, since both are the parent's.
pub(super) struct TransportWaker {
    poller: Waker,
    links: Mutex<Option<Waker>>,
    fork: ForkGuard,
}

impl TransportWaker {
    pub(super) fn new(poller: Waker) -> Result<Self> {
        Ok(Self {
            poller,
            links: Mutex::new(None),
            fork: ForkGuard::new()?,
        })
    }

    pub(super) fn fork(&self) -> &ForkGuard {
        &self.fork
    }

    /// What ends the wait for sockets.
    pub(super) fn poller(&self) -> &Waker {
        &self.poller
    }

    pub(super) fn set_link_waker(&self, waker: Waker) {
        if !self.fork.inherited() {
            *unpoisoned(self.links.lock()) = Some(waker);
        }
    }

    pub(super) fn wake_links(&self) {
        // The engine's code runs with no lock held.
        let waker = unpoisoned(self.links.lock()).clone();
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

impl Wake for TransportWaker {
    fn wake(self: Arc<Self>) {
        if !self.fork.inherited() {
            self.poller.wake_by_ref();
            self.wake_links();
        }
    }
}

/// Wakes a blocked caller.
pub(super) struct CallerWaker {
    thread: Thread,
    /// For a caller that may be waiting for sockets rather than parked.
    poller: Option<Waker>,
}

impl CallerWaker {
    pub(super) fn for_this_thread(poller: Option<Waker>) -> Waker {
        let thread = thread::current();
        Arc::new(Self { thread, poller }).into()
    }
}

impl Wake for CallerWaker {
    fn wake(self: Arc<Self>) {
        // A caller that has brought the news about itself looks again anyway.
        if self.thread.id() == thread::current().id() {
            return;
        }

        self.thread.unpark();
        if let Some(poller) = &self.poller {
            poller.wake_by_ref();
        }
    }
}
