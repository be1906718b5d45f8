//! How the threads and futures that wait on a coordinator are woken.
//!
//! The engine's wakers are its own code. None is cloned, woken or dropped under a lock, and none may
//! unwind into the coordinator.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use super::Driver;
use crate::coordinator::core::{Dispatcher, Interest, QueryId};
use crate::error::error;
use crate::sys::fork::ForkGuard;
use crate::sys::sync::unpoisoned;
use crate::{Error, Result};

/// Runs `work`, and turns its panic into an error that blames `culprit`.
pub(super) fn catch_panic<T>(culprit: &str, work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied());
        error!(
            Failed,
            "{culprit} panicked: {}",
            text.unwrap_or("no message")
        )
    })
}

/// Wakes whoever carries the coordinator's bytes: the wait for sockets, and the engine for its links.
/// In a forked child it does nothing, since both are the parent's.
pub(super) struct TransportWaker {
    poller: Waker,
    links: Mutex<Option<Arc<Waker>>>,
    fork: ForkGuard,
    /// Why the coordinator's bytes can be carried no more.
    failure: OnceLock<Error>,
}

impl TransportWaker {
    pub(super) fn new(poller: Waker) -> Result<Self> {
        Ok(Self {
            poller,
            links: Mutex::new(None),
            fork: ForkGuard::new()?,
            failure: OnceLock::new(),
        })
    }

    pub(super) fn fork(&self) -> &ForkGuard {
        &self.fork
    }

    pub(super) fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    /// Puts the coordinator out of service. The first cause stays.
    pub(super) fn fail(&self, cause: &Error) {
        self.failure.get_or_init(|| {
            tracing::error!(error = %cause.redacted(), "the coordinator has stopped");
            let message = format!("the coordinator has stopped, so build another: {cause}");
            Error::new(cause.kind(), message)
        });
        self.poller.wake_by_ref();
    }

    /// What ends the wait for sockets.
    pub(super) fn poller(&self) -> &Waker {
        &self.poller
    }

    pub(super) fn set_link_waker(&self, waker: Waker) {
        if !self.fork.inherited() {
            let replaced = unpoisoned(self.links.lock()).replace(Arc::new(waker));
            drop(replaced);
        }
    }

    pub(super) fn wake_links(&self) {
        let waker = unpoisoned(self.links.lock()).clone();
        let Some(waker) = waker else { return };

        // The engine would never learn that its links have something to send.
        if let Err(cause) = catch_panic("the waker of its links", || waker.wake_by_ref()) {
            self.fail(&cause);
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

/// One future's place among those who wait for a query. It is given up when this is dropped.
///
/// The core gets a waker that is this future's alone, and that passes a wake on to the latest of
/// the engine's. So a future keeps one waker however often it is polled, and dropping it does not
/// disturb another future of the same task.
#[derive(Debug)]
pub(in crate::coordinator) struct Waiter {
    driver: Arc<Driver>,
    interest: Interest,
    shared: Arc<FutureWaker>,
    /// `shared`, as the core knows it.
    waker: Waker,
    /// Whether its last poll left `waker` with the core. Relaxed: one task polls and drops it.
    is_pending: AtomicBool,
}

#[derive(Debug)]
struct FutureWaker {
    /// Weak, because the driver's state holds this.
    driver: Weak<Driver>,
    query: QueryId,
    latest: Mutex<Option<Waker>>,
}

impl Waiter {
    pub(in crate::coordinator) fn new(
        driver: &Arc<Driver>,
        query: QueryId,
        interest: Interest,
    ) -> Self {
        let shared = Arc::new(FutureWaker {
            driver: Arc::downgrade(driver),
            query,
            latest: Mutex::new(None),
        });
        Self {
            driver: Arc::clone(driver),
            interest,
            waker: Arc::clone(&shared).into(),
            shared,
            is_pending: AtomicBool::new(false),
        }
    }

    /// Gives what `poll` does, and has `context` woken when that may have changed.
    pub(in crate::coordinator) fn poll<T>(
        &self,
        context: &Context<'_>,
        poll: impl FnOnce(&mut Dispatcher) -> Poll<T>,
    ) -> Poll<Result<T>> {
        // In a forked child, the waker's lock may be held for ever.
        self.driver.waker.fork().check()?;
        self.shared.replace(Some(context.waker().clone()));

        let polled = self.driver.with(|dispatcher| {
            let polled = poll(dispatcher);
            if polled.is_pending() {
                dispatcher.watch(self.shared.query, self.interest, &self.waker);
            } else {
                dispatcher.unwatch(self.shared.query, &self.waker);
            }
            polled
        })?;
        self.is_pending.store(polled.is_pending(), Relaxed);
        polled.map(Ok)
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if self.is_pending.load(Relaxed) {
            let query = self.shared.query;
            // It fails only where nobody will be woken again.
            let _ = self.driver.with(|it| it.unwatch(query, &self.waker));
        }
    }
}

impl FutureWaker {
    fn replace(&self, waker: Option<Waker>) -> Option<Waker> {
        std::mem::replace(&mut *unpoisoned(self.latest.lock()), waker)
    }
}

impl Wake for FutureWaker {
    fn wake(self: Arc<Self>) {
        let Some(waker) = self.replace(None) else {
            return;
        };

        // Nobody may poll this query again, so it must not hold its workers until its deadline.
        if let Err(cause) = catch_panic("the waker of the query's future", || waker.wake())
            && let Some(driver) = self.driver.upgrade()
        {
            let _ = driver.with(|it| it.cancel(self.query, &cause.to_string()));
        }
    }
}
