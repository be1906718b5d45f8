//! A task that runs in the coordinator's own process.

use std::sync::Arc;

use rkyv::Archived;

use super::core::{LocalWork, QueryId};
use super::driver::Driver;
use crate::plan::{Buffer, Private, SharedSections, TaskView, encode_round};
use crate::worker::{Ending, RoundCache, Success, TaskExchange};
use crate::{
    Broadcast, BroadcastId, Content, ErrorKind, Failure, Partition, Payload, Plan, Result,
    RoundView, Schema, StageId, StageInput,
};

/// A stage whose turn has come to run in the coordinator's process. Dropping it unfinished fails
/// the query.
///
/// ```
/// # use plancast::{Coordinator, Plan, Round};
/// # let timeout = std::time::Duration::from_secs(30);
/// let coordinator = Coordinator::builder().build()?;
/// let mut plan = Plan::builder();
/// let gather = plan.stage("gather")?;
/// let plan = plan.build()?;
/// let round = Round::new(coordinator.key(7, 1, 0)).place_in_coordinator(gather);
///
/// let query = coordinator.dispatch(&plan, round, timeout)?;
/// while let Some(task) = query.next_local(timeout)? {
///     assert_eq!(task.payload()?.bytes(), b"gather");
///     task.succeed(b"1 row")?;
/// }
/// assert_eq!(query.wait()?.tasks[0].data, b"1 row");
/// # Ok::<(), plancast::Error>(())
/// ```
pub struct LocalTask {
    driver: Arc<Driver>,
    query: QueryId,
    /// `None` once it has ended.
    task: Option<usize>,
    stage: StageId,
    index: u32,
    plan: Plan,
    broadcasts: Vec<Broadcast>,
    /// As a worker would find it in the store, with this task alone.
    round: Buffer,
    exchange: TaskExchange,
}

impl LocalTask {
    pub(super) fn new(driver: &Arc<Driver>, query: QueryId, work: LocalWork) -> Result<Self> {
        let shared = SharedSections {
            params: work.round.params.get(),
            context: work.round.context.get(),
            widths: &work.round.widths,
            mailboxes: &[],
            broadcasts: &[],
        };
        let task = TaskView {
            stage: work.stage,
            index: work.index,
            attempt: 0,
            bytes: work.task_params.get(),
            inputs: &[],
            lists: Vec::new(),
        };

        let exchange = match work.mailboxes {
            None => TaskExchange::default(),
            Some((locations, inputs, lists)) => {
                let task = TaskView {
                    inputs: &inputs,
                    lists: lists.iter().map(|list| &list[..]).collect(),
                    ..task
                };
                let driver = Arc::clone(driver);
                let watch = Box::new(move || driver.status(query));
                TaskExchange::open(locations, &task, watch, &mut RoundCache::default())?
            }
        };

        Ok(Self {
            round: encode_round(shared, &[task])?,
            driver: Arc::clone(driver),
            query,
            task: Some(work.task),
            stage: work.stage,
            index: work.index,
            plan: work.plan,
            broadcasts: work.broadcasts,
            exchange,
        })
    }

    /// The stage to run.
    pub fn stage_id(&self) -> StageId {
        self.stage
    }

    /// This task's position among those of its stage.
    pub fn index(&self) -> u32 {
        self.index
    }

    /// How many tasks run the stage, here and on all hosts.
    ///
    /// # Errors
    /// As for [`payload`](Self::payload).
    pub fn task_count(&self) -> Result<u32> {
        RoundView(&self.round).task_count(self.stage)
    }

    /// The stage to run, as a checked `T`.
    ///
    /// # Errors
    /// As for [`Payload::get`].
    pub fn stage<T: Schema>(&self) -> Result<&Archived<T>> {
        self.payload()?.get::<T>()
    }

    /// The stage to run, whatever its type.
    ///
    /// # Errors
    /// None in practice. It is fallible like [`Task::payload`](crate::Task::payload), so that one
    /// executor can serve both.
    pub fn payload(&self) -> Result<Payload<'_>> {
        self.plan.view().stage(self.stage)
    }

    /// The round's parameters; empty if none were set.
    ///
    /// # Errors
    /// As for [`payload`](Self::payload).
    pub fn params(&self) -> Result<Payload<'_>> {
        RoundView(&self.round).params()
    }

    /// The round's context; empty if none was set.
    ///
    /// # Errors
    /// As for [`payload`](Self::payload).
    pub fn context(&self) -> Result<Payload<'_>> {
        RoundView(&self.round).context()
    }

    /// What the round has for this task alone; empty if nothing.
    ///
    /// # Errors
    /// As for [`payload`](Self::payload).
    pub fn task_params(&self) -> Result<Payload<'_>> {
        Ok(RoundView(&self.round).task(0)?.bytes)
    }

    /// A broadcast that the plan or the round has named for this task's stage.
    ///
    /// # Errors
    /// `NotFound` if the stage has no such broadcast.
    pub fn broadcast(&self, id: BroadcastId) -> Result<&Broadcast> {
        let found = self.broadcasts.iter().find(|it| it.id() == id);
        found.ok_or_else(|| id.not_named_for(self.stage))
    }

    /// All that the tasks of stage `from` have committed for this one, for `Fetcher::read`.
    ///
    /// # Errors
    /// As for [`inputs`](Self::inputs).
    pub fn input(&self, from: StageId) -> Result<StageInput> {
        self.exchange.input(from)
    }

    /// The mailboxes that the tasks of stage `from` have committed for this one, in their order.
    ///
    /// # Errors
    /// `InvalidInput` unless a materialized edge of a staged round leads here from there.
    pub fn inputs(&self, from: StageId) -> Result<Vec<Partition>> {
        self.exchange.inputs(from)
    }

    /// Says whether the task should go on.
    ///
    /// # Errors
    /// `Finished` after [`Query::finish`](crate::Query::finish), or the query's failure.
    pub fn check(&self) -> Result<()> {
        self.driver.status(self.query)
    }

    /// Reports success, with `data` for the query's [`Outcomes`](crate::Outcomes).
    ///
    /// # Errors
    /// The first error that the task got in reading a mailbox, which fails the query; `Forked`.
    pub fn succeed(self, data: &[u8]) -> Result<()> {
        self.succeed_with(data)
    }

    /// Reports success with a value that [`Outcome::get`](crate::Outcome::get) gives back.
    ///
    /// # Errors
    /// `InvalidInput` if the value cannot be serialized, which fails the query; otherwise as for
    /// [`succeed`](Self::succeed).
    pub fn succeed_with(mut self, value: &(impl Content + ?Sized)) -> Result<()> {
        let success = value.lend_payload(Private, |payload| Success {
            tag: payload.tag,
            ..Success::new(payload.bytes)
        });

        match success {
            Ok(success) => self.end(Ending::Succeeded(success)),
            Err(error) => self.fail(error.clone()).and(Err(error)),
        }
    }

    /// Reports a failure, which fails the query.
    ///
    /// # Errors
    /// `Forked`.
    pub fn fail(mut self, failure: impl Into<Failure>) -> Result<()> {
        let is_finishing = matches!(self.check(), Err(stop) if stop.kind() == ErrorKind::Finished);
        self.end(Ending::failed(failure.into(), is_finishing))
    }

    fn end(&mut self, mut ending: Ending) -> Result<()> {
        let Some(task) = self.task.take() else {
            return Ok(());
        };
        let verdict = self.exchange.end(&mut ending);
        self.driver
            .with(|dispatcher| dispatcher.end_local(self.query, task, ending))
            .and(verdict)
    }
}

impl Drop for LocalTask {
    fn drop(&mut self) {
        let _ = self.end(Ending::Failed(Failure::new(0, "the task was dropped")));
    }
}

impl std::fmt::Debug for LocalTask {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("LocalTask")
            .field("stage", &self.stage)
            .field("index", &self.index)
            .finish_non_exhaustive()
    }
}
