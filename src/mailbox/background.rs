//! One read of a batch on a spawner's thread, so that a future can wait for it.
//!
//! ```text
//! Queued ── the job starts ──▶ Running ──▶ Done
//!    └── the spawner drops the job ──▶ Refused
//! ```
//!
//! The read belongs to its stream and not to a future, so a future that is dropped loses nothing.
//! In `Queued` and `Refused`, [`BackgroundRead::finish`] does the read itself.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::task::{Poll, Waker};
use std::time::Duration;
use std::{mem, thread};

use crate::Deadline;
use crate::lookahead::Spawner;
use crate::sys::sync::unpoisoned;

type Read<T> = Box<dyn FnOnce(Deadline) -> T + Send>;

pub(super) struct BackgroundRead<T>(Arc<Shared<T>>);

struct Shared<T> {
    state: Mutex<State<T>>,
    /// Signalled on `Done`.
    done: Condvar,
}

struct State<T> {
    phase: Phase<T>,
    waker: Option<Waker>,
}

enum Phase<T> {
    Queued(Read<T>),
    Refused(Read<T>),
    Running,
    Done(thread::Result<T>),
}

/// What the spawner gets. It is weak, so that a stream that is dropped closes at once.
struct Job<T>(Weak<Shared<T>>);

impl<T: Send + 'static> BackgroundRead<T> {
    pub(super) fn new(read: impl FnOnce(Deadline) -> T + Send + 'static) -> Self {
        let state = State {
            phase: Phase::Queued(Box::new(read)),
            waker: None,
        };
        Self(Arc::new(Shared {
            state: Mutex::new(state),
            done: Condvar::new(),
        }))
    }

    pub(super) fn start(&self, spawner: &(impl Spawner + ?Sized)) {
        let job = Job(Arc::downgrade(&self.0));
        spawner.spawn(Box::new(|| job.run()));
    }

    /// Ready once [`finish`](Self::finish) would not wait for the spawner.
    pub(super) fn poll(&self, waker: &Waker) -> Poll<()> {
        // A waker is the user's code, so it is cloned and dropped outside the lock.
        let mut waker = Some(waker.clone());
        let mut state = unpoisoned(self.0.state.lock());
        match state.phase {
            Phase::Done(_) | Phase::Refused(_) => Poll::Ready(()),
            Phase::Queued(_) | Phase::Running => {
                mem::swap(&mut state.waker, &mut waker);
                Poll::Pending
            }
        }
    }

    /// Blocks until there is a result, or gives the read back if the spawner is still at it when
    /// `deadline` passes. A panic of the read resumes here.
    pub(super) fn finish(self, deadline: Deadline) -> Result<T, Self> {
        let state = unpoisoned(self.0.state.lock());
        let is_running = |state: &mut State<T>| matches!(state.phase, Phase::Running);
        let longest = deadline.remaining().unwrap_or(Duration::MAX);
        let (mut state, _) = unpoisoned(self.0.done.wait_timeout_while(state, longest, is_running));
        let phase = mem::replace(&mut state.phase, Phase::Running);
        drop(state);

        match phase {
            Phase::Queued(read) | Phase::Refused(read) => Ok(read(deadline)),
            Phase::Done(result) => Ok(result.unwrap_or_else(|panic| panic::resume_unwind(panic))),
            Phase::Running => Err(self),
        }
    }
}

impl<T> Shared<T> {
    /// Moves on to `Running`, unless the stream has taken the read back.
    fn take_queued(&self) -> Option<Read<T>> {
        let mut state = unpoisoned(self.state.lock());
        match mem::replace(&mut state.phase, Phase::Running) {
            Phase::Queued(read) => Some(read),
            other => {
                state.phase = other;
                None
            }
        }
    }

    fn settle(&self, phase: Phase<T>) {
        let mut state = unpoisoned(self.state.lock());
        state.phase = phase;
        let waker = state.waker.take();
        drop(state);

        self.done.notify_one();
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

impl<T> Job<T> {
    fn run(mut self) {
        if let Some(shared) = mem::take(&mut self.0).upgrade()
            && let Some(read) = shared.take_queued()
        {
            // The source is dropped with the panic, so nobody sees its broken state.
            let result = panic::catch_unwind(AssertUnwindSafe(|| read(Deadline::NEVER)));
            shared.settle(Phase::Done(result));
        }
    }
}

impl<T> Drop for Job<T> {
    fn drop(&mut self) {
        if let Some(shared) = self.0.upgrade()
            && let Some(read) = shared.take_queued()
        {
            shared.settle(Phase::Refused(read));
        }
    }
}
