use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::Coordinator;
use super::dispatcher::{Dispatcher, LocalWork, QueryId};
use crate::error::error;
use crate::mailbox::{Exchange, not_staged};
use crate::worker::Ending;
use crate::{Deadline, Error, ErrorKind, Failure, Key, Outcomes, Partition, Result, StageId};

/// One dispatched round. Dropping it cancels the round. A statement that takes several rounds, as
/// one with InitPlans does, has one of these for each.
///
/// It is also a future with the result of [`wait`](Self::wait), for any async runtime. Something
/// must then drive the coordinator: its thread, or calls of [`Coordinator::step`].
///
/// In a forked child its methods give `Forked` or do nothing.
///
/// ```
/// # use plancast::{ErrorKind, Plan, Round};
/// # #[cfg(feature = "net")] {
/// # mod doc { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/setup.rs")); }
/// # let (cluster, patience) = (doc::Cluster::start()?, std::time::Duration::from_secs(30));
/// # let doc::Cluster { ref store, ref coordinator, host, .. } = cluster;
/// # let (mut inbox, mut plan) = (store.inbox(4)?, Plan::builder());
/// # let (scan, plan) = (plan.stage("scan orders")?, plan.build()?);
/// let round = Round::new(coordinator.key(7, 1, 0)).place(scan, host, [4]);
/// let query = coordinator.dispatch(&plan, round, patience)?;
/// let task = inbox.next(patience)?; // In the worker.
///
/// query.finish(); // The LIMIT has been reached.
///
/// // The worker hears of it, and ends early.
/// assert_eq!(task.sleep(patience).unwrap_err().kind(), ErrorKind::Finished);
/// task.succeed(b"10 rows")?;
///
/// assert_eq!(query.wait()?.tasks[0].data, b"10 rows");
/// # }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping a query cancels it"]
pub struct Query {
    coordinator: Coordinator,
    id: QueryId,
    key: Key,
}

impl Query {
    pub(super) fn new(coordinator: &Coordinator, id: QueryId, key: Key) -> Self {
        Self {
            coordinator: coordinator.clone(),
            id,
            key,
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
    /// The query's first failure, with its [host](Error::host): `Failed` with a worker's
    /// [`Failure`], `WorkerDied`, `TimedOut`, `Cancelled`, `Unreachable`, `Denied`, `Busy`, `Full`, `TooLarge`,
    /// `AlreadyExists` and others. `InvalidInput` if [`next_local`](Self::next_local) has more to give.
    pub fn wait(self) -> Result<Outcomes> {
        self.block_on(Deadline::NEVER, "to end", |dispatcher| {
            dispatcher.poll_result(self.id)
        })
    }

    /// Waits for the query to end, but only until `deadline`, which does not affect it. Returns
    /// whether it has, so that [`wait`](Self::wait) would not block. A query does not end while a
    /// [local stage](Self::next_local) is still to be taken.
    ///
    /// # Errors
    /// `Forked`.
    pub fn wait_done(&self, deadline: impl Into<Deadline>) -> Result<bool> {
        let poll = |dispatcher: &mut Dispatcher| {
            if dispatcher.is_done(self.id) {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        };
        Ok(self
            .coordinator
            .0
            .block_on(Some(self.id), deadline.into(), poll)?
            .is_some())
    }

    /// Waits until every host has published for its keyed readers, and keeps the query, so that it
    /// can still be cancelled and its leases last.
    ///
    /// # Errors
    /// As for [`wait`](Self::wait). `TimedOut` at `deadline` does not affect the query, whose
    /// [`error`](Self::error) is then `None`.
    pub fn wait_published(&self, deadline: impl Into<Deadline>) -> Result<()> {
        self.block_on(deadline.into(), "to be published", |dispatcher| {
            dispatcher.poll_published(self.id)
        })
    }

    /// Waits for the turn of the next stage that is placed in the coordinator. `None` if there are
    /// no more.
    ///
    /// # Errors
    /// As for [`wait_published`](Self::wait_published).
    pub fn next_local(&self, deadline: impl Into<Deadline>) -> Result<Option<LocalTask>> {
        let work = self.block_on(
            deadline.into(),
            "to reach its next local stage",
            |dispatcher| dispatcher.poll_local(self.id),
        )?;
        Ok(work.map(|work| LocalTask::new(&self.coordinator, self.id, work)))
    }

    /// Ends the query gracefully, as for a LIMIT or a closed cursor. Running tasks are asked to stop,
    /// and the rest never start. Their outcomes are still collected by [`wait`](Self::wait).
    pub fn finish(&self) {
        let _ = self
            .coordinator
            .0
            .with(|dispatcher| dispatcher.finish(self.id));
    }

    /// Cancels the query. Its workers and readers get `reason`.
    pub fn cancel(&self, reason: &str) {
        let _ = self
            .coordinator
            .0
            .with(|dispatcher| dispatcher.cancel(self.id, reason));
    }

    /// Replaces the query's deadline, as on each fetch from a cursor.
    pub fn set_deadline(&self, deadline: impl Into<Deadline>) {
        let deadline = deadline.into();
        let _ = self
            .coordinator
            .0
            .with(|dispatcher| dispatcher.set_deadline(self.id, deadline));
    }

    /// The query's failure, if one is known by now.
    pub fn error(&self) -> Option<Error> {
        status(&self.coordinator, self.id)
            .err()
            .filter(|error| error.kind() != ErrorKind::Finished)
    }

    fn block_on<T>(
        &self,
        deadline: Deadline,
        what: &str,
        poll: impl FnMut(&mut Dispatcher) -> Poll<Result<T>>,
    ) -> Result<T> {
        let polled = self.coordinator.0.block_on(Some(self.id), deadline, poll)?;
        polled.unwrap_or_else(|| {
            Err(error!(
                TimedOut,
                "timed out waiting for {} {what}", self.key
            ))
        })
    }
}

fn status(coordinator: &Coordinator, id: QueryId) -> Result<()> {
    coordinator.0.catch_up()?;
    coordinator.0.with(|dispatcher| dispatcher.status(id))?
}

impl Future for Query {
    type Output = Result<Outcomes>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.coordinator.0.with(|dispatcher| {
            let polled = dispatcher.poll_result(self.id);
            dispatcher.watch(self.id, context.waker());
            polled
        })?
    }
}

impl Drop for Query {
    fn drop(&mut self) {
        let _ = self
            .coordinator
            .0
            .with(|dispatcher| dispatcher.abandon(self.id));
    }
}

/// A stage whose turn has come to run in the coordinator's process. Dropping it unfinished fails
/// the query.
///
/// ```
/// # use plancast::{Coordinator, Plan, Round};
/// # let patience = std::time::Duration::from_secs(30);
/// let coordinator = Coordinator::builder().build()?;
/// let mut plan = Plan::builder();
/// let (gather, plan) = (plan.stage("gather")?, plan.build()?);
/// let round = Round::new(coordinator.key(7, 1, 0)).place_in_coordinator(gather);
///
/// let query = coordinator.dispatch(&plan, round, patience)?;
/// while let Some(task) = query.next_local(patience)? {
///     assert_eq!(plan.view().stage(task.stage_id())?.bytes(), b"gather");
///     task.succeed(b"1 row")?;
/// }
/// assert_eq!(query.wait()?.tasks[0].data, b"1 row");
/// # Ok::<(), plancast::Error>(())
/// ```
#[derive(Debug)]
pub struct LocalTask {
    coordinator: Coordinator,
    query: QueryId,
    /// `None` once it has ended.
    task: Option<usize>,
    stage: StageId,
    exchange: Option<Arc<Exchange>>,
}

impl LocalTask {
    fn new(coordinator: &Coordinator, query: QueryId, work: LocalWork) -> Self {
        let watched = coordinator.clone();
        let records = crate::mailbox::InputRecords::V1 {
            handles: work.inputs,
        };
        let watch = Box::new(move || status(&watched, query));
        let exchange = work
            .locations
            .map(|locations| Exchange::new(locations, work.stage, records, watch));
        Self {
            coordinator: coordinator.clone(),
            query,
            task: Some(work.task),
            stage: work.stage,
            exchange,
        }
    }

    /// The stage to run. [`Plan::view`](crate::Plan::view) has its payload.
    pub fn stage_id(&self) -> StageId {
        self.stage
    }

    /// The mailboxes that the workers of stage `from` have committed for this task, in their order.
    ///
    /// # Errors
    /// `InvalidInput` unless a materialized edge of a staged round leads here from there.
    pub fn inputs(&self, from: StageId) -> Result<Vec<Partition>> {
        self.exchange.as_ref().ok_or_else(not_staged)?.inputs(from)
    }

    /// Says whether the task should go on.
    ///
    /// # Errors
    /// `Finished` after [`Query::finish`], or the query's failure.
    pub fn check(&self) -> Result<()> {
        status(&self.coordinator, self.query)
    }

    /// Reports success, with `data` for the query's [`Outcomes`].
    ///
    /// # Errors
    /// `Forked`.
    pub fn succeed(mut self, data: &[u8]) -> Result<()> {
        self.end(|| Ending::Succeeded(crate::worker::Success::new(data)))
    }

    /// Reports a failure, which fails the query.
    ///
    /// # Errors
    /// `Forked`.
    pub fn fail(mut self, failure: impl Into<Failure>) -> Result<()> {
        self.end(|| Ending::Failed(failure.into()))
    }

    fn end(&mut self, ending: impl FnOnce() -> Ending) -> Result<()> {
        let Some(task) = self.task.take() else {
            return Ok(());
        };
        let ending = ending();
        self.coordinator
            .0
            .with(|dispatcher| dispatcher.end_local(self.query, task, ending))
    }
}

impl Drop for LocalTask {
    fn drop(&mut self) {
        let _ = self.end(|| Ending::Failed(Failure::new(0, "the task was dropped")));
    }
}
