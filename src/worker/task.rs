use std::sync::Arc;

use rkyv::Archived;

use super::outcome::{Ending, Success};
use crate::error::error;
#[cfg(feature = "dispatch")]
use crate::mailbox::{Exchange, Output, Partition};
use crate::plan::TaskView;
use crate::store::inbox::Halt;
use crate::store::{Attachment, INLINE_OUTCOME_BYTES, WAIT_SLICE};
use crate::{Deadline, Failure, Key, Payload, Result, Schema, StageId, View};

/// One stage of one round, given to one worker. Dropping it unfinished reports a failure.
///
/// Besides the errors listed, calls give `Forked` in a child process.
///
/// ```
/// # #[cfg(feature = "net")] {
/// # use plancast::{Failure, Plan, Round};
/// # mod doc { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/setup.rs")); }
/// # let (cluster, patience) = (doc::Cluster::start()?, std::time::Duration::from_secs(30));
/// # let doc::Cluster { ref store, ref coordinator, host, .. } = cluster;
/// # let (mut inbox, mut plan) = (store.inbox(4)?, Plan::builder());
/// # let (divide, plan) = (plan.stage("100 / $1")?, plan.build()?);
/// let round = Round::new(coordinator.key(7, 1, 0)).place(divide, host, [4]).params("0");
/// let query = coordinator.dispatch(&plan, round, patience)?;
///
/// // In the worker:
/// let task = inbox.next(patience)?;
/// let divisor = str::from_utf8(task.params()?.bytes())?.parse()?;
/// match 100_u32.checked_div(divisor) {
///     Some(quotient) => task.succeed(&quotient.to_le_bytes())?,
///     None => task.fail(Failure::new(22012, "division by zero"))?,
/// }
///
/// assert_eq!(query.wait().unwrap_err().failure().map(Failure::code), Some(22012));
/// # }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Task {
    attachment: Arc<Attachment>,
    view: Option<View>,
    key: Key,
    position: u32,
    stage: StageId,
    index: u32,
    max_outcome: usize,
    reported: bool,
    #[cfg(feature = "dispatch")]
    exchange: Option<Arc<Exchange>>,
}

impl Task {
    #[inline(always)]
    pub(super) fn new(
        attachment: &Arc<Attachment>,
        view: View,
        position: u32,
        max_outcome: usize,
    ) -> Result<Self> {
        let (key, round) = (view.key(), view.round()?);
        let TaskView { stage, index, .. } = round.task(position)?;
        Ok(Self {
            #[cfg(feature = "dispatch")]
            exchange: Exchange::decode(round.mailboxes()?, || {
                // Weak, so that a mailbox that outlives its task does not keep the inbox open.
                let attachment = Arc::downgrade(attachment);
                Box::new(move || {
                    attachment
                        .upgrade()
                        .map_or(Ok(()), |attachment| check(&attachment, key))
                })
            })?,
            attachment: Arc::clone(attachment),
            view: Some(view),
            key,
            position,
            stage,
            index,
            max_outcome,
            reported: false,
        })
    }

    /// The round's key.
    pub fn key(&self) -> Key {
        self.key
    }

    /// The stage to run.
    pub fn stage_id(&self) -> StageId {
        self.stage
    }

    /// This worker's position among all that run the stage, from 0, in the order of placement.
    pub fn index(&self) -> u32 {
        self.index
    }

    /// The stage to run, as a checked `T`. No other stage is touched.
    ///
    /// # Errors
    /// As for [`payload`](Self::payload) and [`Payload::get`].
    pub fn stage<T: Schema>(&self) -> Result<&Archived<T>> {
        self.payload()?.get::<T>()
    }

    /// The stage to run, whatever its type.
    ///
    /// # Errors
    /// As for [`view`](Self::view); `Damaged` or `WrongVersion` for an offset table that cannot be read.
    #[inline]
    pub fn payload(&self) -> Result<Payload<'_>> {
        self.view()?.plan()?.stage(self.stage)
    }

    /// The round's parameters; empty if none were set.
    ///
    /// # Errors
    /// As for [`view`](Self::view); `Damaged` or `WrongVersion` for an offset table that cannot be read.
    pub fn params(&self) -> Result<Payload<'_>> {
        self.view()?.round()?.params()
    }

    /// The round's context, such as a snapshot; empty if none was set.
    ///
    /// # Errors
    /// As for [`view`](Self::view); `Damaged` or `WrongVersion` for an offset table that cannot be read.
    pub fn context(&self) -> Result<Payload<'_>> {
        self.view()?.round()?.context()
    }

    /// What the round has for this task alone; empty if nothing.
    ///
    /// # Errors
    /// As for [`view`](Self::view); `Damaged` or `WrongVersion` for an offset table that cannot be read.
    pub fn task_params(&self) -> Result<Payload<'_>> {
        Ok(self.view()?.round()?.task(self.position)?.bytes)
    }

    /// The whole plan and round.
    ///
    /// # Errors
    /// `InvalidInput` after [`release_view`](Self::release_view).
    #[inline]
    pub fn view(&self) -> Result<&View> {
        self.view
            .as_ref()
            .ok_or_else(|| error!(InvalidInput, "the task's view has been released"))
    }

    /// Lets go of the plan, so that a long task does not keep it in memory.
    pub fn release_view(&mut self) {
        self.view = None;
    }

    /// Whether the task has been cancelled or asked to finish. It is one atomic load, for inner
    /// loops. Call [`check`](Self::check) to learn which, and every half second or so regardless:
    /// the writer's death shows here only after some process has noticed it.
    #[inline]
    pub fn should_stop(&self) -> bool {
        self.attachment.is_inherited() || self.attachment.halt().is_some()
    }

    /// Says whether the task should go on, and takes a turn at looking for dead processes.
    ///
    /// # Errors
    /// `Finished` if the query needs no more rows: stop, and call [`succeed`](Self::succeed).
    /// `Cancelled` or `Failed` with the first cause; `WriterDied`; `Removed`.
    pub fn check(&self) -> Result<()> {
        check(&self.attachment, self.key)?;
        if self.attachment.arm(None) {
            check(&self.attachment, self.key)
        } else {
            Ok(())
        }
    }

    /// Sleeps until the deadline, unless the task is told to stop first.
    ///
    /// # Errors
    /// As for [`check`](Self::check).
    pub fn sleep(&self, deadline: impl Into<Deadline>) -> Result<()> {
        let deadline = deadline.into();
        loop {
            self.check()?;
            let Some(slice) = deadline.slice(WAIT_SLICE) else {
                return Ok(());
            };
            self.attachment.sleep_on_inbox(slice, || self.should_stop());
        }
    }

    /// Reports success, with `data` for the coordinator.
    ///
    /// # Errors
    /// `TooLarge` past the [inbox's limit](crate::Inbox::set_max_outcome), or `Full` if there is no
    /// memory for the data. The task is then reported as failed, with that cause.
    #[inline]
    pub fn succeed(mut self, data: &[u8]) -> Result<()> {
        // In a forked child, the exchange's lock may belong to a thread that is gone.
        self.attachment.check_process()?;
        #[cfg(feature = "dispatch")]
        let handles = self
            .exchange
            .as_ref()
            .map(|exchange| exchange.end())
            .unwrap_or_default();
        #[cfg(not(feature = "dispatch"))]
        let handles = Vec::<u8>::new();
        let mut room = [0; INLINE_OUTCOME_BYTES];
        if handles.is_empty()
            && data.len() <= self.max_outcome
            && let Some(record) = Ending::encode_success(data, &mut room)
        {
            self.let_go();
            return self.attachment.report(record, false);
        }
        self.end(data.len(), || {
            Ending::Succeeded(Success {
                committed: handles,
                ..Success::new(data)
            })
        })
    }

    /// Reports a failure, which fails the query. A plancast [`Error`](crate::Error) converts into
    /// one, and keeps its kind. After `Query::finish`, `Finished` and a
    /// [consequence](Failure::consequence) count as a success.
    ///
    /// # Errors
    /// As for [`succeed`](Self::succeed).
    pub fn fail(mut self, failure: impl Into<Failure>) -> Result<()> {
        let failure = failure.into();
        self.end(failure.data.len(), || Ending::Failed(failure))
    }

    /// Comes before the report, so that the entry is gone by the time that the coordinator hears.
    #[inline]
    fn let_go(&mut self) {
        self.reported = true;
        self.view = None;
        #[cfg(feature = "dispatch")]
        self.exchange.take().map(|exchange| exchange.end());
    }

    fn end(&mut self, data_len: usize, ending: impl FnOnce() -> Ending) -> Result<()> {
        self.attachment.check_process()?;
        self.let_go();
        if data_len <= self.max_outcome {
            return self.attachment.report_briefly(&ending());
        }
        let error = error!(
            TooLarge,
            "the outcome has {data_len} bytes, over the limit of {}; raise it with \
             Inbox::set_max_outcome, or use a mailbox",
            self.max_outcome
        );
        self.attachment
            .report_briefly(&Ending::Failed(error.clone().into()))
            .and(Err(error))
    }
}

/// Mailboxes, in a [staged](crate::Round::staged) round.
#[cfg(feature = "dispatch")]
impl Task {
    /// Starts this task's mailboxes for the stage `to`: one for each of its workers.
    ///
    /// # Errors
    /// `InvalidInput` unless a materialized edge of a staged round leads there, or on a second
    /// call; `Full`, `Denied` or `Io` from the file system.
    pub fn output(&self, to: StageId) -> Result<Output> {
        let view = self.view()?;
        let edge = (self.stage, to, crate::Edge::Materialized);
        if !view.plan()?.edges()?.contains(&edge) {
            return Err(error!(
                InvalidInput,
                "no materialized edge leads from stage {} to {to}", self.stage
            ));
        }
        self.exchange()?
            .output(self.stage, self.index, to, view.round()?.worker_count(to)?)
    }

    /// The mailboxes that the workers of stage `from` have committed for this task, in their order.
    ///
    /// # Errors
    /// `InvalidInput` unless a materialized edge of a staged round leads here from there.
    pub fn inputs(&self, from: StageId) -> Result<Vec<Partition>> {
        self.exchange()?
            .inputs(self.view()?.round()?.task(self.position)?.inputs, from)
    }

    fn exchange(&self) -> Result<&Arc<Exchange>> {
        self.exchange
            .as_ref()
            .ok_or_else(crate::mailbox::not_staged)
    }
}

fn check(attachment: &Attachment, key: Key) -> Result<()> {
    attachment.check_process()?;
    attachment.sweep_if_due();
    match attachment.halt() {
        None => attachment.segment.check_present(),
        Some(Halt::Finish) => Err(error!(Finished, "{key} needs no more rows")),
        Some(Halt::Cancel) => Err(attachment.cancel_reason(key)),
        Some(Halt::WriterGone) => Err(attachment
            .segment
            .verdict(key)
            .unwrap_or_else(|| error!(WriterDied, "{key} was cancelled: this host's writer died"))),
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if !self.reported && !self.attachment.is_inherited() {
            let how = if std::thread::panicking() {
                "panicked"
            } else {
                "dropped its task"
            };
            let _ = self.end(0, || {
                Ending::Failed(Failure::new(0, format!("the worker {how}")))
            });
        }
    }
}
