//! The one place through which the source and its batch pass between threads.
//!
//! ```text
//! Idle ── request ──> Requested ── job ──> Fetching ──> Ready ── take ──> Idle
//! Idle or Requested ── take, on the consumer's thread ──> Fetching ──> Idle
//! any state ── cancel ──> Closed
//! ```
//!
//! A consumer waits without a bound only in `Fetching`, for a thread that is running. It can always
//! take a `Requested` fetch back, so no spawner, however small or busy, can deadlock it. None of the
//! user's code, destructors included, runs under the lock.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{hint, mem, thread};

pub(super) type Source<T, E> = Box<dyn Iterator<Item = Result<T, E>> + Send>;
pub(super) type Interrupt = Box<dyn FnOnce() + Send>;

thread_local! {
    static INSIDE_JOB: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is a spawner's, fetching for an outer lookahead.
pub(super) fn inside_job() -> bool {
    INSIDE_JOB.get()
}

pub(super) struct Fetched<T, E> {
    pub(super) item: thread::Result<Option<Result<T, E>>>,
    pub(super) took: Duration,
}

pub(super) struct Taken<T, E> {
    pub(super) fetched: Fetched<T, E>,
    /// The fetch was requested, but the spawner had not started it.
    pub(super) reclaimed: bool,
}

enum Phase<T, E> {
    Idle(Source<T, E>),
    Requested(Source<T, E>),
    Fetching,
    /// The source is gone if this is its last item.
    Ready(Fetched<T, E>, Option<Source<T, E>>),
    Closed,
}

struct State<T, E> {
    phase: Phase<T, E>,
    interrupt: Option<Interrupt>,
    /// A job serves whichever request it finds, so a stalled spawner never holds more than one.
    job_queued: bool,
}

pub(super) struct Slot<T, E> {
    state: Mutex<State<T, E>>,
    /// Signalled on `Ready` and `Closed`.
    settled: Condvar,
}

impl<T, E> Slot<T, E> {
    pub(super) fn new(source: Source<T, E>, interrupt: Option<Interrupt>) -> Self {
        let state = State {
            phase: Phase::Idle(source),
            interrupt,
            job_queued: false,
        };
        Self {
            state: Mutex::new(state),
            settled: Condvar::new(),
        }
    }

    /// Asks for the next batch, and returns a job for the spawner unless it has one already.
    pub(super) fn request(self: &Arc<Self>) -> Option<Job<T, E>> {
        let mut state = self.lock();
        state.phase = match mem::replace(&mut state.phase, Phase::Closed) {
            Phase::Idle(source) => Phase::Requested(source),
            other => other,
        };

        if !matches!(state.phase, Phase::Requested(_)) || state.job_queued {
            return None;
        }
        state.job_queued = true;
        Some(Job(Some(Arc::clone(self))))
    }

    /// The next item, or `None` after a cancel. The spawner has `timeout` to start on a request.
    /// A fetch on this thread reads the clock only if `timed`.
    pub(super) fn take(&self, timeout: Duration, timed: bool) -> Option<Taken<T, E>> {
        let mut state = self.lock();
        let unstarted = |state: &mut State<T, E>| matches!(state.phase, Phase::Requested(_));
        let reclaimed = unstarted(&mut state);
        if reclaimed {
            let waited = self.settled.wait_timeout_while(state, timeout, unstarted);
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
        let waited = self
            .settled
            .wait_while(state, |state| matches!(state.phase, Phase::Fetching));
        state = waited.unwrap_or_else(PoisonError::into_inner);

        match mem::replace(&mut state.phase, Phase::Closed) {
            Phase::Ready(fetched, source) => {
                state.phase = source.map_or(Phase::Closed, Phase::Idle);
                Some(Taken {
                    fetched,
                    reclaimed: false,
                })
            }
            Phase::Idle(source) | Phase::Requested(source) => {
                state.phase = Phase::Fetching;
                drop(state);
                let (fetched, source) = fetch(source, timed);
                let open = self.settle(source.map_or(Phase::Closed, Phase::Idle));
                open.then_some(Taken { fetched, reclaimed })
            }
            Phase::Fetching | Phase::Closed => None,
        }
    }

    /// Polls a running fetch for up to `longest`, which spares the consumer a sleep and a wake-up.
    pub(super) fn spin(&self, since: Instant, longest: Duration) {
        while matches!(self.lock().phase, Phase::Fetching) && since.elapsed() < longest {
            // Leave the lock free for the thread that fetches.
            for _ in 0..32 {
                hint::spin_loop();
            }
        }
    }

    pub(super) fn close(&self) {
        let mut state = self.lock();
        let phase = mem::replace(&mut state.phase, Phase::Closed);
        let interrupt = state.interrupt.take();
        drop(state);
        self.settled.notify_one();
        if let (Phase::Fetching, Some(interrupt)) = (phase, interrupt) {
            interrupt();
        }
    }

    /// Leaves `Fetching`. If a cancel came first, it drops `next` and returns false.
    fn settle(&self, next: Phase<T, E>) -> bool {
        let mut state = self.lock();
        let open = matches!(state.phase, Phase::Fetching);
        if open {
            state.phase = next;
        }
        // Before `next`, whose destructors are the user's.
        drop(state);
        open
    }

    fn lock(&self) -> MutexGuard<'_, State<T, E>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Closes the source after its last item, where a panic in its destructor is caught as well.
fn fetch<T, E>(mut source: Source<T, E>, timed: bool) -> (Fetched<T, E>, Option<Source<T, E>>) {
    let start = timed.then(Instant::now);
    let mut rest = None;
    // A source that panicked is dropped, so nobody sees its broken state.
    let item = panic::catch_unwind(AssertUnwindSafe(|| {
        let item = source.next();
        if let Some(Ok(_)) = item {
            rest = Some(source);
        } else {
            drop(source);
        }
        item
    }));

    let took = start.map_or(Duration::ZERO, |start| start.elapsed());
    (Fetched { item, took }, rest)
}

/// What a spawner runs.
pub(super) struct Job<T, E>(Option<Arc<Slot<T, E>>>);

impl<T, E> Job<T, E> {
    pub(super) fn run(mut self) {
        let Some(slot) = self.0.take() else { return };
        let mut state = slot.lock();
        state.job_queued = false;
        let source = match mem::replace(&mut state.phase, Phase::Fetching) {
            Phase::Requested(source) => source,
            other => {
                state.phase = other;
                return;
            }
        };
        drop(state);

        let outer = INSIDE_JOB.replace(true);
        let (fetched, source) = fetch(source, true);
        INSIDE_JOB.set(outer);

        slot.settle(Phase::Ready(fetched, source));
        slot.settled.notify_one();
    }
}

impl<T, E> Drop for Job<T, E> {
    /// A spawner that refused this job is offered the next.
    fn drop(&mut self) {
        if let Some(slot) = &self.0 {
            slot.lock().job_queued = false;
        }
    }
}

/// A slot without its types.
pub(super) trait Cancel: Send + Sync {
    fn cancel(&self);
}

impl<T: Send, E: Send> Cancel for Slot<T, E> {
    fn cancel(&self) {
        self.close();
    }
}
