//! A whole host in one call: a store, a writer on a thread, and worker processes.
//!
//! The process that starts it is its owner. There, `workers` keeps a process running for each id,
//! and `writer` runs the server. `worker` is the other side, in a worker's process. `janitor` sees
//! to it that no process or file outlives the owner.

mod builder;
mod janitor;
mod worker;
mod workers;
mod writer;

use std::time::Duration;
use std::{fmt, thread};

use crate::error::error;
use crate::sys::fork::ForkGuard;
use crate::sys::signals::spawn_masked;
use crate::{Deadline, Error, ErrorKind, Result, Store};
pub use builder::LocalHostBuilder;
use janitor::Janitor;
pub use worker::Worker;
use workers::Workers;
use writer::WriterThread;

/// The bound on waits for what cannot refuse: a killed process, or a thread that was told to stop.
/// Only a debugger or a hung disk makes them that slow.
const PROMPT: Duration = Duration::from_secs(10);
/// How often to look for workers that have attached. It is short beside a process's start.
const READY_POLL: Duration = Duration::from_millis(2);

/// A host on this machine: a store, a writer, and worker processes that are replaced if they die.
///
/// Dropping it kills the workers and removes its files. So does the end of this process, even by
/// SIGKILL. The writer is a thread of this process, and the cleaning up after a kill takes a
/// `/bin/sh` and `rm`.
///
/// The workers have a process group of their own, so Ctrl-C reaches only this process. What they
/// start ends with the host, unless it leaves that group.
///
/// ```no_run
/// use std::process::Command;
/// use std::time::Duration;
/// use plancast::{Coordinator, Deadline, LocalHost, Plan, Round, Worker};
///
/// // A worker is this program again.
/// if let Some(mut worker) = Worker::attach()? {
///     loop {
///         worker.inbox.next(Deadline::NEVER)?.succeed(b"1500 rows")?;
///     }
/// }
/// let timeout = Duration::from_secs(30);
/// let local = LocalHost::builder(Command::new(std::env::current_exe()?), 4).start(timeout)?;
///
/// let coordinator = Coordinator::builder().build()?;
/// let mut plan = Plan::builder();
/// let scan = plan.stage("scan orders")?;
/// let round = Round::new(coordinator.key(7, 1, 0));
/// let round = round.place(scan, coordinator.host(local.address())?, 0..4);
/// coordinator.dispatch(&plan.build()?, round, timeout)?.wait()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// In a forked child, its calls give `Forked` and dropping it does nothing.
pub struct LocalHost {
    // The parts end in this order, so that no worker sees its writer or its store go.
    workers: Workers,
    writer: WriterThread,
    store: Store,
    janitor: Janitor,
    fork: ForkGuard,
}

impl LocalHost {
    /// Where its writer listens, for [`Coordinator::host`](crate::Coordinator::host).
    pub fn address(&self) -> &str {
        self.writer.address()
    }

    /// Its store.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Waits until every worker has [attached](Worker::attach).
    ///
    /// # Errors
    /// `TimedOut`, after which the wait can be resumed; those of [`check`](Self::check).
    pub fn wait_ready(&self, deadline: impl Into<Deadline>) -> Result<()> {
        let deadline = deadline.into();
        self.fork.check()?;

        while let Some(id) = self.workers.first_unready() {
            self.check()?;
            let pause = deadline.slice(READY_POLL).ok_or_else(|| {
                error!(
                    TimedOut,
                    "timed out waiting for worker {id} to attach to its host; its program must do \
                     that when it starts, or needs more time"
                )
            })?;
            thread::sleep(pause);
        }
        Ok(())
    }

    /// Tells whether the host has trouble that replacing a worker has not cured.
    ///
    /// A worker whose processes keep ending before they have taken a task is started again after
    /// ever longer pauses, of up to ten seconds, and is reported here until one of them lasts. A
    /// process that dies in a task is only that task's trouble.
    ///
    /// # Errors
    /// `WorkerDied`, saying how such a worker ended; `NotFound`, `Denied` or `Io` if its program
    /// could not be run; the error that ended the writer, such as `Removed`.
    pub fn check(&self) -> Result<()> {
        self.fork.check()?;
        self.writer.check()?;
        self.workers.check()
    }

    /// The id of a worker's process, unless it is between two.
    ///
    /// # Errors
    /// `NotFound` if the host has no such worker.
    pub fn worker_pid(&self, worker: u32) -> Result<Option<u32>> {
        self.fork.check()?;
        self.workers.pid(worker)
    }

    /// Kills a worker's process with SIGKILL, and returns when it is dead. Another takes its place,
    /// for which [`wait_ready`](Self::wait_ready) waits.
    ///
    /// # Errors
    /// `NotFound` if the host has no such worker; `TimedOut` if it is not dead after ten seconds.
    pub fn kill_worker(&self, worker: u32) -> Result<()> {
        self.fork.check()?;
        self.workers.kill(worker)
    }

    /// Ends the writer at once, so that coordinators lose the host, with its queries and mailboxes.
    /// The store and the workers stay.
    ///
    /// # Errors
    /// `TimedOut` if it has not ended after ten seconds.
    pub fn stop_writer(&self) -> Result<()> {
        self.fork.check()?;
        self.writer.stop()
    }

    /// Starts a new writer at the same address, after stopping any that still runs.
    ///
    /// # Errors
    /// Those of [`stop_writer`](Self::stop_writer) and of [`LocalHostBuilder::spawn`].
    pub fn restart_writer(&self) -> Result<()> {
        self.fork.check()?;
        self.writer.restart(&self.store)?;
        self.janitor.adopt_socket()
    }

    /// Ends the host gently. It refuses new queries and lets the open ones end. Then the workers'
    /// inboxes give `Removed`, and it waits for their processes to exit. Its directories go when it is
    /// dropped.
    ///
    /// # Errors
    /// `TimedOut`, after which the wait can be resumed, or the host be dropped to cut it short.
    pub fn close(&self, deadline: impl Into<Deadline>) -> Result<()> {
        let deadline = deadline.into();
        self.fork.check()?;

        self.writer.drain(deadline)?;
        self.workers.stop_replacing();
        match Store::remove(self.store.path()) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        self.workers.await_exits(deadline)
    }
}

impl fmt::Debug for LocalHost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LocalHost")
            .field("address", &self.address())
            .field("store", &self.store.path())
            .finish_non_exhaustive()
    }
}

/// Starts a thread that takes none of the engine's signals.
fn spawn_thread(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    spawn_masked(name, work)
        .map(drop)
        .map_err(|e| Error::os("start a thread (see `ulimit -u`)", e))
}
