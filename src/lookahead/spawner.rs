//! Where fetches run.

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::{fmt, thread};

type Job = Box<dyn FnOnce() + Send>;

/// Runs fetches on threads that may block, apart from those that consume the batches.
///
/// A closure is a spawner, as in `|job| { std::thread::spawn(job); }`.
pub trait Spawner: Send + 'static {
    /// Runs `job` soon. If it is delayed or dropped, the consumer does that fetch itself.
    fn spawn(&self, job: Box<dyn FnOnce() + Send>);
}

impl<F: Fn(Job) + Send + 'static> Spawner for F {
    fn spawn(&self, job: Job) {
        self(job);
    }
}

/// A ready-made [`Spawner`]. Clones share its threads.
///
/// Threads start when they are needed, and end after the last clone is dropped. They do not survive
/// `fork`, so a child makes a pool of its own.
#[derive(Clone)]
pub struct Pool(Arc<Owner>);

/// What the clones hold and the threads do not.
struct Owner(Arc<Shared>);

struct Shared {
    max_threads: usize,
    queue: Mutex<Queue>,
    work: Condvar,
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    threads: usize,
    busy: usize,
    closed: bool,
}

impl Pool {
    /// A pool of up to `max_threads` threads, and at least one. Any size is free of deadlock; one
    /// thread for each source that is read at the same time hides the most.
    pub fn new(max_threads: usize) -> Self {
        let max_threads = max_threads.max(1);
        let shared = Shared {
            max_threads,
            queue: Mutex::default(),
            work: Condvar::new(),
        };
        Self(Arc::new(Owner(Arc::new(shared))))
    }
}

impl Spawner for Pool {
    fn spawn(&self, job: Job) {
        let Owner(shared) = &*self.0;
        let mut queue = shared.lock();
        queue.jobs.push_back(job);
        if queue.threads < shared.max_threads.min(queue.busy + queue.jobs.len()) {
            let shared = Arc::clone(shared);
            let thread = thread::Builder::new().name("plancast-fetch".into());
            // Without a new thread the job waits for an old one, or for its consumer.
            let spawned = thread.spawn(move || shared.serve());
            if spawned.is_ok() {
                queue.threads += 1;
            }
        }
        drop(queue);
        shared.work.notify_one();
    }
}

impl Shared {
    fn serve(&self) {
        let mut queue = self.lock();
        loop {
            let woken = self
                .work
                .wait_while(queue, |queue| queue.jobs.is_empty() && !queue.closed);
            queue = woken.unwrap_or_else(PoisonError::into_inner);
            let Some(job) = queue.jobs.pop_front() else {
                return;
            };

            queue.busy += 1;
            drop(queue);
            // The panic hook has reported it, and other lookaheads still need this thread.
            let _ = panic::catch_unwind(AssertUnwindSafe(job));
            queue = self.lock();
            queue.busy -= 1;
        }
    }

    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.lock().closed = true;
        self.0.work.notify_all();
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Owner(shared) = &*self.0;
        f.debug_struct("Pool")
            .field("max_threads", &shared.max_threads)
            .finish_non_exhaustive()
    }
}
