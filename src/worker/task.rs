use std::fmt;
use std::sync::Arc;

use rkyv::Archived;

#[cfg(feature = "dispatch")]
use super::exchange::{RoundCache, TaskExchange};
use super::outcome::{Ending, PLAIN_TRAILER, Success};
use crate::error::error;
#[cfg(feature = "dispatch")]
use crate::mailbox::{Locations, Output, Partition, StageInput};
use crate::plan::{Private, Tag, TaskView};
use crate::store::inbox::{Halt, OpenInbox};
use crate::store::{Attachment, WAIT_SLICE};
use crate::{
    BroadcastId, Content, Deadline, Doorbell, Failure, Key, Payload, Result, Schema, SharedBytes,
    StageId, View,
};

/// What an inbox keeps for its tasks.
pub(super) struct TaskSettings {
    pub(super) max_outcome: usize,
    #[cfg(feature = "dispatch")]
    cache: RoundCache,
}

impl TaskSettings {
    pub(super) fn new(max_outcome: usize) -> Self {
        Self {
            max_outcome,
            #[cfg(feature = "dispatch")]
            cache: RoundCache::default(),
        }
    }
}

/// One stage of one round, given to one worker. Dropping it unfinished reports a failure.
///
/// Besides the errors listed, calls give `Forked` in a child process.
///
/// ```
/// # #[cfg(feature = "net")] {
/// # use plancast::{Failure, Plan, Round};
/// # mod doc { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/setup.rs")); }
/// # let cluster = doc::Cluster::start()?;
/// # let timeout = std::time::Duration::from_secs(30);
/// # let doc::Cluster { ref store, ref coordinator, host, .. } = cluster;
/// # let mut inbox = store.inbox(4)?;
/// # let mut plan = Plan::builder();
/// # let divide = plan.stage("100 / $1")?;
/// # let plan = plan.build()?;
/// let round = Round::new(coordinator.key(7, 1, 0)).place(divide, host, [4]).params("0");
/// let query = coordinator.dispatch(&plan, round, timeout)?;
///
/// // In the worker:
/// let task = inbox.next(timeout)?;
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
pub struct Task {
    attachment: Arc<OpenInbox>,
    view: Option<View>,
    key: Key,
    position: u32,
    stage: StageId,
    index: u32,
    attempt: u32,
    max_outcome: usize,
    reported: bool,
    #[cfg(feature = "dispatch")]
    exchange: TaskExchange,
}

impl Task {
    #[inline(always)]
    pub(super) fn new(
        attachment: &Arc<OpenInbox>,
        view: View,
        position: u32,
        settings: &mut TaskSettings,
    ) -> Result<Self> {
        let key = view.key();
        let round = view.round()?;
        let task: TaskView<'_> = round.task(position)?;
        let (stage, index, attempt) = (task.stage, task.index, task.attempt);

        #[cfg(feature = "dispatch")]
        let exchange = match round.mailboxes()? {
            [] => TaskExchange::default(),
            locations => {
                let (locations, watch) = (Locations::decode(locations)?, watch(attachment, key));
                TaskExchange::open(locations, &task, watch, &mut settings.cache)?
            }
        };

        Ok(Self {
            attachment: Arc::clone(attachment),
            key,
            position,
            stage,
            index,
            attempt,
            view: Some(view),
            max_outcome: settings.max_outcome,
            reported: false,
            #[cfg(feature = "dispatch")]
            exchange,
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

    /// This task's position among those of its stage, from 0, in the order of placement.
    pub fn index(&self) -> u32 {
        self.index
    }

    /// How many tasks run the stage, on all hosts.
    ///
    /// # Errors
    /// As for [`view`](Self::view); `Damaged` or `WrongVersion` for an offset table that cannot be read.
    pub fn task_count(&self) -> Result<u32> {
        self.view()?.round()?.task_count(self.stage)
    }

    /// How many times this task has been tried before: 0, unless its round allows several attempts.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// The stage to run, as a checked `T`. No other stage is touched. Workers of one executable
    /// [share the check](crate::schema::ShareChecks).
    ///
    /// # Errors
    /// As for [`payload`](Self::payload) and [`Payload::get`].
    pub fn stage<T: Schema>(&self) -> Result<&Archived<T>> {
        self.view()?.get_part::<T>(self.payload()?)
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

    /// A view of a broadcast that the plan or the round has named for this task's stage. It is the
    /// engine's to keep, also beyond this task, and its bytes start at a multiple of
    /// [`View::ALIGNMENT`]. Once it is no longer [kept](View::is_kept), it has been dropped or
    /// evicted, and a worker that has cached the view should drop that.
    ///
    /// # Errors
    /// `NotFound` if the stage has no such broadcast; those of [`view`](Self::view); those of
    /// [`check`](Self::check) if it has gone with the query.
    pub fn broadcast(&self, id: BroadcastId) -> Result<View> {
        let key = self.view()?.round()?.broadcast(self.stage, id)?;
        if let Some(view) = self.attachment.view_leased(key)? {
            return Ok(view);
        }

        // The writer keeps it for as long as the query, whose end may not have reached this task yet.
        self.check()?;
        Err(error!(
            Cancelled,
            "broadcast {id} has left the store, because {} has ended or someone has cancelled it",
            self.key
        ))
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

    /// A view of the plan and round that is the engine's to keep, also beyond this task. They stay in
    /// the store until it is dropped. [`SharedBytes`] makes an owner of any part of it.
    ///
    /// # Errors
    /// As for [`view`](Self::view).
    pub fn keep_view(&self) -> Result<View> {
        self.view()?.duplicate()
    }

    /// The bytes of the stage to run, in place, and [kept](Self::keep_view) for as long as they or a
    /// clone live. They start at a multiple of [`View::ALIGNMENT`], and suit `Bytes::from_owner`.
    ///
    /// # Errors
    /// As for [`payload`](Self::payload).
    pub fn keep_payload(&self) -> Result<SharedBytes> {
        SharedBytes::new(self.keep_view()?, |view| {
            Ok(view.plan()?.stage(self.stage)?.bytes())
        })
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

        // A stop that comes before the doorbell is armed rings nothing, so look again after.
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

    /// The doorbell of the task's inbox.
    pub(crate) fn doorbell(&self) -> Result<Doorbell> {
        Doorbell::new(&self.attachment)
    }

    /// Reports success, with `data` for the coordinator.
    ///
    /// # Errors
    /// `TooLarge` past the [inbox's limit](crate::Inbox::set_max_outcome), or `Full` if the store has
    /// no room for the data even when other outcomes have left it, which it waits for. The first error that the task got in reading or writing a mailbox, since
    /// rows are then missing. In each case the task is reported as failed, with that cause.
    #[inline]
    pub fn succeed(mut self, data: &[u8]) -> Result<()> {
        self.succeed_tagged(data, Tag::OPAQUE)
    }

    /// Reports success with a value whose type the coordinator can check, as a worker does that of
    /// [parameters](Self::params).
    ///
    /// # Errors
    /// As for [`succeed`](Self::succeed); `InvalidInput` if the value cannot be serialized.
    pub fn succeed_with(mut self, value: &(impl Content + ?Sized)) -> Result<()> {
        let lent = value.lend_payload(Private, |payload| {
            self.succeed_tagged(payload.bytes, payload.tag)
        });
        lent.unwrap_or_else(|error| self.fail(error.clone()).and(Err(error)))
    }

    #[inline]
    fn succeed_tagged(&mut self, data: &[u8], tag: Tag) -> Result<()> {
        self.attachment.check_process()?;
        self.check_outcome_len(data.len())?;

        // Most tasks end so, and then need no allocation.
        if tag == Tag::OPAQUE && !self.has_mailboxes() {
            self.release();
            return match self.attachment.report(data, &PLAIN_TRAILER, false) {
                Ok(()) => Ok(()),
                Err(error) => Err(report_briefly(
                    &self.attachment,
                    error.clone().into(),
                    error,
                )),
            };
        }

        let success = Success {
            tag,
            ..Success::new(&[])
        };
        self.end(Ending::Succeeded(success), data)
    }

    /// Reports a failure, which fails the query. A plancast [`Error`](crate::Error) converts into
    /// one, and keeps its kind. After `Query::finish`, `Finished` and a
    /// [consequence](Failure::consequence) count as a success.
    ///
    /// # Errors
    /// `TooLarge` or `Full`, as for [`succeed`](Self::succeed).
    pub fn fail(mut self, failure: impl Into<Failure>) -> Result<()> {
        self.attachment.check_process()?;
        let failure = failure.into();
        self.check_outcome_len(failure.data.len())?;

        let is_finishing = self.attachment.halt() == Some(Halt::Finish);
        self.end(Ending::failed(failure, is_finishing), &[])
    }

    /// Ends the task as failed if its outcome is too long.
    #[inline]
    fn check_outcome_len(&mut self, len: usize) -> Result<()> {
        if len <= self.max_outcome {
            return Ok(());
        }
        let error = error!(
            TooLarge,
            "the outcome has {len} bytes, over the limit of {}; use a mailbox, or raise the store's \
             plan limit or Inbox::set_max_outcome",
            self.max_outcome
        );
        self.end(Ending::Failed(error.clone().into()), &[])?;
        Err(error)
    }

    #[inline]
    fn has_mailboxes(&self) -> bool {
        #[cfg(feature = "dispatch")]
        return self.exchange.is_open();
        #[cfg(not(feature = "dispatch"))]
        false
    }

    /// Comes before the report, so that the entry is gone by the time that the coordinator hears.
    #[inline]
    fn release(&mut self) {
        self.reported = true;
        self.view = None;
    }

    /// `data` is that of a success, which is only borrowed because it can be large.
    #[cfg_attr(not(feature = "dispatch"), expect(unused_mut))]
    fn end(&mut self, mut ending: Ending, data: &[u8]) -> Result<()> {
        #[cfg(feature = "dispatch")]
        let verdict = self.exchange.end(&mut ending);
        #[cfg(not(feature = "dispatch"))]
        let verdict = Ok(());

        self.release();
        report_ending(&self.attachment, &ending, data).and(verdict)
    }
}

/// Mailboxes, in a [staged](crate::Round::staged) round.
#[cfg(feature = "dispatch")]
impl Task {
    /// *Feature `dispatch`.*
    /// The stages for which this task must commit an [output](Self::output), in ascending order.
    /// Unless the round is staged, there are none.
    ///
    /// # Errors
    /// As for [`view`](Self::view); `Damaged` or `WrongVersion` for an offset table that cannot be read.
    pub fn consumers(&self) -> Result<Vec<StageId>> {
        self.exchange.consumers(self.view()?)
    }

    /// *Feature `dispatch`.*
    /// Starts this task's mailboxes for the stage `to`: one for each of its tasks.
    ///
    /// # Errors
    /// `InvalidInput` unless a materialized edge of a staged round leads there, or if that output
    /// is open or committed, or the view released; `Full`, `Denied` or `Io` from the file system.
    pub fn output(&self, to: StageId) -> Result<Output> {
        self.exchange.output(self.view(), to)
    }

    /// *Feature `dispatch`.*
    /// Says that the engine moves this task's rows by means of its own: each
    /// [output](Self::consumers) that has not been started is committed empty.
    ///
    /// # Errors
    /// As for [`output`](Self::output).
    pub fn skip_outputs(&self) -> Result<()> {
        self.exchange.skip_outputs(self.view()?)
    }

    /// *Feature `dispatch`.*
    /// All that the tasks of stage `from` have committed for this one, for `Fetcher::read`. Unlike
    /// [`inputs`](Self::inputs), it costs nothing for a partition that is empty.
    ///
    /// # Errors
    /// As for [`inputs`](Self::inputs).
    pub fn input(&self, from: StageId) -> Result<StageInput> {
        self.exchange.input(from)
    }

    /// *Feature `dispatch`.*
    /// The mailboxes that the tasks of stage `from` have committed for this one, in their order.
    /// The empty ones are listed too, so a stage's cost grows with its producers times its consumers.
    /// [`input`](Self::input) avoids that.
    ///
    /// # Errors
    /// `InvalidInput` unless a materialized edge of a staged round leads here from there.
    pub fn inputs(&self, from: StageId) -> Result<Vec<Partition>> {
        self.exchange.inputs(from)
    }
}

#[cfg(feature = "dispatch")]
fn watch(attachment: &Arc<Attachment>, key: Key) -> crate::mailbox::Watch {
    // Weak, so that a mailbox that outlives its task does not keep the inbox open.
    let attachment = Arc::downgrade(attachment);
    Box::new(move || match attachment.upgrade() {
        Some(attachment) => check(&attachment, key),
        None => Ok(()),
    })
}

/// Reports `ending`, with `data` if it is a success.
pub(super) fn report_ending(attachment: &Attachment, ending: &Ending, data: &[u8]) -> Result<()> {
    let (data, is_urgent) = match ending {
        Ending::Succeeded(_) => (data, false),
        Ending::Failed(_) | Ending::Skipped => (ending.data(), true),
    };
    let Err(error) = attachment.report(data, &ending.trailer(), is_urgent) else {
        return Ok(());
    };

    let failure = match ending {
        Ending::Failed(failure) => failure.clone(),
        _ => error.clone().into(),
    };
    Err(report_briefly(attachment, failure, error))
}

/// After `error` has kept a record from the store, reports a failure in one that needs no room there.
#[cold]
fn report_briefly(attachment: &Attachment, failure: Failure, error: crate::Error) -> crate::Error {
    let _ = attachment.report(&[], &Ending::brief(failure).trailer(), true);
    error
}

fn check(attachment: &Attachment, key: Key) -> Result<()> {
    attachment.check_process()?;
    attachment.sweep_if_due();
    match attachment.halt() {
        None => attachment.check_present(),
        Some(Halt::Finish) => Err(error!(Finished, "{key} needs no more rows")),
        Some(Halt::Cancel) => Err(attachment.cancel_reason(key)),
        Some(Halt::WriterGone) => Err(attachment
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
            let failure = Failure::new(0, format!("the worker {how}"));
            let _ = self.end(Ending::Failed(failure), &[]);
        }
    }
}

impl fmt::Debug for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Task")
            .field("key", &self.key)
            .field("stage", &self.stage)
            .field("index", &self.index)
            .field("attempt", &self.attempt)
            .finish_non_exhaustive()
    }
}
