//! What the inputs and outputs of one task share: whether to go on, what has been committed, and
//! what has gone wrong.
//!
//! Every error that the engine is given for a read or a write is noted here. However the engine then
//! treats it, the task cannot succeed, unless it starts the output that failed afresh.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use prost::Message;

use super::format::{FileId, dir_name};
use super::records::{Commit, Commits, Locations};
use crate::error::{Unreadable, error};
use crate::plan::TaskView;
use crate::sys::fork::ForkGuard;
use crate::sys::sync::unpoisoned;
use crate::{Error, ErrorKind, Result, StageId};

/// Fails once the task should stop.
pub(crate) type Watch = Box<dyn Fn() -> Result<()> + Send + Sync>;

/// Its atomics are Relaxed: they are flags and counts that guard no data.
pub(crate) struct TaskContext {
    pub(super) locations: Locations,
    stage: StageId,
    pub(super) index: u32,
    attempt: u32,
    watch: Watch,
    /// Asked before any lock is taken: in a forked child, that may be held for ever.
    pub(super) fork: ForkGuard,
    has_ended: AtomicBool,
    /// The bytes of the outputs that are open or committed.
    written: AtomicU64,
    /// How many local files its readers keep open.
    pub(super) open_files: AtomicUsize,
    /// How many readings have timed out, and have not got further since.
    pub(super) timed_out: AtomicUsize,
    ledger: Mutex<Ledger>,
}

#[derive(Default)]
struct Ledger {
    /// By stage, those that the task has tried to start.
    outputs: BTreeMap<u32, OutputState>,
    tally: Tally,
}

#[derive(Default)]
struct OutputState {
    /// Whether it is open or committed.
    is_claimed: bool,
    /// The first error since it was last started.
    error: Option<Error>,
}

/// What came of a task's use of mailboxes.
#[derive(Default)]
pub(crate) struct Tally {
    /// An encoded [`Commits`], which can be appended to.
    pub(crate) committed: Vec<u8>,
    /// The first error that cost it rows.
    pub(crate) error: Option<Error>,
    /// The first input that could not be read for its producer's reasons.
    pub(crate) unreadable: Option<Unreadable>,
}

impl TaskContext {
    pub(crate) fn new(
        locations: Locations,
        task: &TaskView<'_>,
        watch: Watch,
    ) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            locations,
            stage: task.stage,
            index: task.index,
            attempt: task.attempt,
            watch,
            fork: ForkGuard::new()?,
            has_ended: AtomicBool::new(false),
            written: AtomicU64::new(0),
            open_files: AtomicUsize::new(0),
            timed_out: AtomicUsize::new(0),
            ledger: Mutex::default(),
        }))
    }

    pub(crate) fn check_process(&self) -> Result<()> {
        self.fork.check()
    }

    /// Fails once the task has ended or should stop.
    pub(crate) fn check(&self) -> Result<()> {
        self.fork.check()?;
        // The watch of a worker's task that has ended would speak of the worker's next one.
        if self.has_ended() {
            return Err(task_has_ended());
        }
        (self.watch)()
    }

    pub(super) fn has_ended(&self) -> bool {
        self.has_ended.load(Relaxed)
    }

    /// Notes an error of an input that the engine is about to get, and returns what to give it.
    pub(super) fn note(&self, error: Error) -> Error {
        self.note_with(error, None)
    }

    pub(super) fn note_with(&self, error: Error, unreadable: Option<Unreadable>) -> Error {
        let stop = self.check().err();
        let unreadable = unreadable.filter(|_| stop.is_none());
        self.record(stop.unwrap_or(error), |ledger| {
            ledger.tally.unreadable = ledger.tally.unreadable.or(unreadable);
            &mut ledger.tally.error
        })
    }

    /// As [`note`](Self::note), for the output to the stage `to`.
    pub(crate) fn note_output(&self, to: u32, error: Error) -> Error {
        let error = self.check().err().unwrap_or(error);
        self.record(error, |ledger| {
            &mut ledger.outputs.entry(to).or_default().error
        })
    }

    /// Callers put a stop in place of the error that they have met: it also breaks streams and
    /// removes files, and is then the better explanation.
    fn record(&self, error: Error, place: impl FnOnce(&mut Ledger) -> &mut Option<Error>) -> Error {
        // After `Finished`, the rows are not wanted.
        if !matches!(error.kind(), ErrorKind::Finished | ErrorKind::Forked) {
            let mut ledger = unpoisoned(self.ledger.lock());
            place(&mut ledger).get_or_insert_with(|| error.clone());
        }
        error
    }

    /// Refuses any further use of the task's mailboxes.
    pub(crate) fn end(&self) -> Tally {
        if self.timed_out.load(Relaxed) > 0 {
            self.note(batch_timed_out());
        }
        let mut ledger = unpoisoned(self.ledger.lock());
        self.has_ended.store(true, Relaxed);

        let Ledger { outputs, mut tally } = std::mem::take(&mut *ledger);
        let output_error = outputs.into_values().find_map(|output| output.error);
        tally.error = tally.error.or(output_error);
        tally
    }

    /// Where a file of this host is. Its round need not be the task's own.
    pub(super) fn path(&self, file: FileId) -> PathBuf {
        let dir = self.locations.dir.with_file_name(dir_name(file.ticket));
        dir.join(file.file_name())
    }

    pub(super) fn output_file(&self, to: StageId) -> FileId {
        FileId {
            ticket: self.locations.ticket,
            from: self.stage.0,
            producer: self.index,
            to: to.0,
            attempt: self.attempt,
        }
    }

    /// Whether the task has ever tried to start an output to the stage `to`.
    pub(crate) fn has_started_output(&self, to: StageId) -> bool {
        unpoisoned(self.ledger.lock()).outputs.contains_key(&to.0)
    }

    /// Claims the task's output to the stage `to`.
    pub(super) fn start_output(self: &Arc<Self>, to: u32) -> Result<Claim> {
        let mut ledger = unpoisoned(self.ledger.lock());
        let output = ledger.outputs.entry(to).or_default();
        if output.is_claimed {
            return Err(error!(
                InvalidInput,
                "this task has started its output to stage {to} already"
            ));
        }
        *output = OutputState {
            is_claimed: true,
            error: None,
        };
        Ok(Claim {
            context: Arc::clone(self),
            to,
            charged: 0,
            is_committed: false,
        })
    }
}

/// One open output's part of its task's ledger and quota. Dropping it uncommitted gives that back.
pub(super) struct Claim {
    context: Arc<TaskContext>,
    to: u32,
    charged: u64,
    is_committed: bool,
}

impl Claim {
    /// Counts `bytes` against the task's quota.
    pub(super) fn charge(&mut self, bytes: u64) -> Result<()> {
        self.charged += bytes;
        let total = self.context.written.fetch_add(bytes, Relaxed) + bytes;
        let quota = self.context.locations.quota;
        if total > quota {
            return Err(error!(
                Full,
                "the task's mailboxes would reach {total} bytes, over its quota of {quota}; raise \
                 the round's mailbox quota"
            ));
        }
        Ok(())
    }

    /// An output that has no partitions has nothing to record.
    pub(super) fn commit(mut self, commit: Option<Commit>) -> Result<()> {
        self.is_committed = true;
        let outputs = commit.into_iter().collect();
        let record = Commits { outputs }.encode_to_vec();

        let mut ledger = unpoisoned(self.context.ledger.lock());
        if self.context.has_ended() {
            return Err(task_has_ended());
        }
        ledger.tally.committed.extend(record);
        Ok(())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let context = &self.context;
        if !self.is_committed && !context.fork.inherited() {
            context.written.fetch_sub(self.charged, Relaxed);
            let mut ledger = unpoisoned(context.ledger.lock());
            ledger.outputs.entry(self.to).or_default().is_claimed = false;
        }
    }
}

fn task_has_ended() -> Error {
    error!(
        InvalidInput,
        "the task has ended; use its mailboxes before that"
    )
}

pub(super) fn batch_timed_out() -> Error {
    error!(TimedOut, "timed out waiting for a batch")
}
