//! The engine's handle to one dispatched round.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::core::{Dispatcher, Interest, QueryId};
use super::driver::{Driver, Waiter};
use super::local_task::LocalTask;
use super::outcomes::{Outcome, Outcomes};
use super::progress::{StageProgress, TaskEvent};
use crate::error::error;
use crate::{Deadline, Error, ErrorKind, Key, Result};

/// One dispatched round. Dropping it cancels the round. A statement that takes several rounds, as
/// one with InitPlans does, has one of these for each.
///
/// It is also a future with the result of [`wait`](Self::wait), for any async runtime. Something
/// must then drive the coordinator: its thread, or calls of [`Coordinator::step`](crate::Coordinator::step).
///
/// In a forked child its methods give `Forked` or do nothing.
///
/// ```
/// # use plancast::{ErrorKind, Plan, Round};
/// # #[cfg(feature = "net")] {
/// # mod doc { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/setup.rs")); }
/// # let cluster = doc::Cluster::start()?;
/// # let timeout = std::time::Duration::from_secs(30);
/// # let doc::Cluster { ref store, ref coordinator, host, .. } = cluster;
/// # let mut inbox = store.inbox(4)?;
/// # let mut plan = Plan::builder();
/// # let scan = plan.stage("scan orders")?;
/// # let plan = plan.build()?;
/// let round = Round::new(coordinator.key(7, 1, 0)).place(scan, host, [4]);
/// let query = coordinator.dispatch(&plan, round, timeout)?;
/// let task = inbox.next(timeout)?; // In the worker.
///
/// query.finish(); // The LIMIT has been reached.
///
/// // The worker hears of it, and ends early.
/// assert_eq!(task.sleep(timeout).unwrap_err().kind(), ErrorKind::Finished);
/// task.succeed(b"10 rows")?;
///
/// assert_eq!(query.wait()?.tasks[0].data, b"10 rows");
/// # }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping a query cancels it"]
pub struct Query {
    driver: Arc<Driver>,
    id: QueryId,
    key: Key,
    /// The coordinator has given its result and forgotten it, so dropping it needs no lock.
    is_over: bool,
    /// The place of whoever awaits the query itself.
    waiter: Option<Waiter>,
}

impl Query {
    pub(super) fn new(driver: &Arc<Driver>, id: QueryId, key: Key) -> Self {
        Self {
            driver: Arc::clone(driver),
            id,
            key,
            is_over: false,
            waiter: None,
        }
    }

    /// The round's key.
    pub fn key(&self) -> Key {
        self.key
    }

    /// Waits until every task has succeeded and every host has published for its keyed readers.
    /// Those readers keep their claims afterwards, but a lease ends with this call: for one, use
    /// [`wait_published`](Self::wait_published) and keep the query.
    ///
    /// # Errors
    /// The query's first failure, with its [host](Error::host) and [task](Error::task): `Failed` with a
    /// worker's [`Failure`](crate::Failure), `WorkerDied`, `TimedOut`, `Cancelled`, `Unreachable`,
    /// `Denied`, `Busy`, `Full`, `TooLarge`, `AlreadyExists`, `Unsupported` and others. `InvalidInput`
    /// if [`next_local`](Self::next_local) has more to give.
    pub fn wait(mut self) -> Result<Outcomes> {
        let result = self.block_on(
            Interest::Milestones,
            Deadline::NEVER,
            "to end",
            |dispatcher| {
                // Nobody could take them any more.
                dispatcher.refuse_untaken_locals(self.id);
                dispatcher.poll_result(self.id)
            },
        )?;
        self.is_over = true;
        result
    }

    /// Waits for the query to end, but only until `deadline`, which does not affect it. Returns
    /// whether it has, so that [`wait`](Self::wait) would not block. A query does not end while a
    /// [local stage](Self::next_local) is still to be taken.
    ///
    /// # Errors
    /// `Forked`.
    pub fn wait_done(&self, deadline: impl Into<Deadline>) -> Result<bool> {
        let watched = Some((self.id, Interest::Milestones));
        let poll = |dispatcher: &mut Dispatcher| dispatcher.poll_done(self.id);
        Ok(self
            .driver
            .block_on(watched, deadline.into(), poll)?
            .is_some())
    }

    /// Waits until every host has published for its keyed readers, and keeps the query, so that it
    /// can still be cancelled and its leases last.
    ///
    /// # Errors
    /// As for [`wait`](Self::wait). `TimedOut` at `deadline` does not affect the query, whose
    /// [`error`](Self::error) is then `None`.
    pub fn wait_published(&self, deadline: impl Into<Deadline>) -> Result<()> {
        self.block_on(
            Interest::Milestones,
            deadline.into(),
            "to be published",
            |dispatcher| dispatcher.poll_published(self.id),
        )?
    }

    /// Waits for the turn of the next stage that is placed in the coordinator. `None` if there are
    /// no more.
    ///
    /// # Errors
    /// As for [`wait_published`](Self::wait_published).
    pub fn next_local(&self, deadline: impl Into<Deadline>) -> Result<Option<LocalTask>> {
        let what = "to reach its next local stage";
        let work = self.block_on(Interest::Milestones, deadline.into(), what, |dispatcher| {
            dispatcher.poll_local(self.id)
        })??;
        work.map(|work| LocalTask::new(&self.driver, self.id, work))
            .transpose()
    }

    /// Waits for a task to change its state. Events come in order, from the dispatch on, and none is
    /// lost by asking late. `None` once the query has ended, however it did, and there are no more.
    ///
    /// # Errors
    /// `TimedOut` at `deadline`, which does not affect the query.
    pub fn next_event(&self, deadline: impl Into<Deadline>) -> Result<Option<TaskEvent>> {
        self.block_on(
            Interest::Events,
            deadline.into(),
            "to make progress",
            |dispatcher| dispatcher.poll_event(self.id),
        )
    }

    /// Takes the next success as soon as its task has ended, in the order of their arrival. The
    /// coordinator keeps nothing of it, so [`wait`](Self::wait) no longer has it. `None` once the
    /// query has succeeded and there are no more.
    ///
    /// Until then the query can still fail, which voids what has been taken. In a round with
    /// [attempts](crate::Round::attempts), the outcomes of tasks that write mailboxes come last,
    /// since those may have to run again. A query does not end while a
    /// [local stage](Self::next_local) is still to be taken.
    ///
    /// # Errors
    /// As for [`wait_published`](Self::wait_published).
    pub fn next_outcome(&self, deadline: impl Into<Deadline>) -> Result<Option<Outcome>> {
        self.block_on(
            Interest::Outcomes,
            deadline.into(),
            "to end a task",
            |dispatcher| dispatcher.poll_outcome(self.id),
        )?
    }

    /// How many tasks are in each state just now, by stage and then host.
    ///
    /// # Errors
    /// `Forked`.
    pub fn progress(&self) -> Result<Vec<StageProgress>> {
        self.driver.catch_up()?;
        self.driver
            .with(|dispatcher| dispatcher.progress(self.id))?
    }

    /// A copy of the successes that have arrived, by stage and then index. They stay after a failure:
    /// [wait until it is done](Self::wait_done), and look at its [`error`](Self::error) and at these.
    ///
    /// # Errors
    /// `Forked`.
    pub fn outcomes(&self) -> Result<Vec<Outcome>> {
        self.driver.catch_up()?;
        self.driver
            .with(|dispatcher| dispatcher.successes(self.id))?
    }

    /// Ends the query gracefully, as for a LIMIT or a closed cursor. Running tasks are asked to stop,
    /// and the rest never start. Their outcomes are still collected by [`wait`](Self::wait).
    pub fn finish(&self) {
        let _ = self.driver.with(|dispatcher| dispatcher.finish(self.id));
    }

    /// Cancels the query. Its workers and readers get `reason`.
    pub fn cancel(&self, reason: &str) {
        let _ = self
            .driver
            .with(|dispatcher| dispatcher.cancel(self.id, reason));
    }

    /// Replaces the query's deadline, as on each fetch from a cursor.
    pub fn set_deadline(&self, deadline: impl Into<Deadline>) {
        let deadline = deadline.into().instant();
        let _ = self
            .driver
            .with(|dispatcher| dispatcher.set_deadline(self.id, deadline));
    }

    /// The query's failure, if one is known by now.
    pub fn error(&self) -> Option<Error> {
        let error = self.driver.status(self.id).err();
        error.filter(|error| error.kind() != ErrorKind::Finished)
    }

    /// `what` completes the error for the end of `deadline`.
    fn block_on<T>(
        &self,
        interest: Interest,
        deadline: Deadline,
        what: &str,
        poll: impl FnMut(&mut Dispatcher) -> Poll<T>,
    ) -> Result<T> {
        let polled = self
            .driver
            .block_on(Some((self.id, interest)), deadline, poll)?;
        polled.ok_or_else(|| error!(TimedOut, "timed out waiting for {} {what}", self.key))
    }

    /// What [`block_on`](Self::block_on) is to a thread.
    async fn await_on<T>(
        &self,
        interest: Interest,
        poll: impl Fn(&mut Dispatcher) -> Poll<T>,
    ) -> Result<T> {
        let waiter = Waiter::new(&self.driver, self.id, interest);
        std::future::poll_fn(|context| waiter.poll(context, &poll)).await
    }
}

/// The same waits as futures, for any runtime. The query's own deadline bounds them, and dropping
/// one loses nothing.
impl Query {
    /// Like [`wait_done`](Self::wait_done). Awaiting the query itself then gives its result at once.
    ///
    /// # Errors
    /// `Forked`.
    pub async fn done(&self) -> Result<()> {
        let poll = |dispatcher: &mut Dispatcher| dispatcher.poll_done(self.id);
        self.await_on(Interest::Milestones, poll).await
    }

    /// Like [`wait_published`](Self::wait_published).
    ///
    /// # Errors
    /// As for [`wait`](Self::wait).
    pub async fn published(&self) -> Result<()> {
        let poll = |dispatcher: &mut Dispatcher| dispatcher.poll_published(self.id);
        self.await_on(Interest::Milestones, poll).await?
    }

    /// Like [`next_local`](Self::next_local).
    ///
    /// # Errors
    /// As for [`wait`](Self::wait).
    pub async fn next_local_async(&self) -> Result<Option<LocalTask>> {
        let poll = |dispatcher: &mut Dispatcher| dispatcher.poll_local(self.id);
        let work = self.await_on(Interest::Milestones, poll).await??;
        work.map(|work| LocalTask::new(&self.driver, self.id, work))
            .transpose()
    }

    /// Like [`next_outcome`](Self::next_outcome).
    ///
    /// # Errors
    /// As for [`wait`](Self::wait).
    pub async fn next_outcome_async(&self) -> Result<Option<Outcome>> {
        let poll = |dispatcher: &mut Dispatcher| dispatcher.poll_outcome(self.id);
        self.await_on(Interest::Outcomes, poll).await?
    }

    /// Like [`next_event`](Self::next_event).
    ///
    /// # Errors
    /// `Forked`.
    pub async fn next_event_async(&self) -> Result<Option<TaskEvent>> {
        let poll = |dispatcher: &mut Dispatcher| dispatcher.poll_event(self.id);
        self.await_on(Interest::Events, poll).await
    }
}

/// It stays pending while a [local stage](Query::next_local_async) is still to be taken, so it can
/// be one branch of a `select` whose loop takes those.
impl Future for Query {
    type Output = Result<Outcomes>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self {
            driver, id, waiter, ..
        } = &mut *self;
        let waiter = waiter.get_or_insert_with(|| Waiter::new(driver, *id, Interest::Milestones));
        let polled = waiter.poll(context, |dispatcher| dispatcher.poll_result(*id))?;
        self.is_over |= polled.is_ready();
        polled
    }
}

impl Drop for Query {
    fn drop(&mut self) {
        if !self.is_over {
            let _ = self.driver.with(|dispatcher| dispatcher.abandon(self.id));
        }
    }
}
