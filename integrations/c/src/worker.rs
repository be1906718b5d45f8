//! A worker's inbox, its tasks and their outcomes.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex, OnceLock};

use plancast::{Doorbell, Error, ErrorKind, Failure, Inbox, Key, LocalTask, Result, Store, Task};

use crate::args::{Growable, deadline, give, invalid, plancast_bytes, plancast_key};
use crate::failure::{plancast_failure, with_flags};
use crate::status::{call, last_error, plancast_status};
use crate::store::plancast_store;
use crate::table::{self, Kind, lock, plancast_handle};

/// Where a worker gets its tasks, one at a time.
pub type plancast_inbox = plancast_handle;
/// One stage of one round, given to one worker. Releasing it unfinished fails the query.
pub type plancast_task = plancast_handle;

pub(crate) struct InboxObject {
    pub(crate) inbox: Mutex<Inbox>,
    pub(crate) bell: OnceLock<Doorbell>,
}

impl Kind for InboxObject {
    const NAME: &'static str = "an inbox";
}

/// What a task is to run.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_assignment {
    struct_size: usize,
    key: plancast_key,
    stage: u32,
    /// The task's position among those of its stage, from 0, in the order of placement.
    index: u32,
}

// SAFETY: it starts with its size, and is integers that fill their last word.
unsafe impl Growable for plancast_assignment {}

pub(crate) enum Work {
    Worker(Task),
    Local(LocalTask, Key),
}

/// The calls for a task's rows that were refused for their arguments. They never reach the library,
/// which would otherwise keep the task from succeeding.
#[derive(Clone, Default)]
pub(crate) struct Slips(Arc<Mutex<BTreeMap<Rows, Error>>>);

/// What such a call was for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rows {
    /// The output to this stage.
    Output(u32),
    /// This input or reading.
    Input(plancast_handle),
}

impl Slips {
    pub(crate) fn note(&self, rows: Rows, error: Error) -> Error {
        lock(&self.0).entry(rows).or_insert_with(|| error.clone());
        error
    }

    /// Passes on the result of a call that makes up for the earlier ones if it succeeds.
    pub(crate) fn settle<T>(&self, rows: Rows, result: Result<T>) -> Result<T> {
        match result {
            Ok(_) => _ = lock(&self.0).remove(&rows),
            Err(error) if error.kind() == ErrorKind::InvalidInput => {
                return Err(self.note(rows, error));
            }
            Err(_) => {}
        }
        result
    }
}

pub(crate) struct TaskObject {
    /// `None` once some thread has ended it.
    work: Mutex<Option<Work>>,
    pub(crate) slips: Slips,
    /// The handles of its committed outputs.
    committed: Mutex<Vec<plancast_handle>>,
}

impl Drop for TaskObject {
    fn drop(&mut self) {
        for output in std::mem::take(&mut *lock(&self.committed)) {
            table::remove(output);
        }
    }
}

impl Kind for TaskObject {
    const NAME: &'static str = "a task";
}

impl TaskObject {
    fn new(work: Work) -> Self {
        Self {
            work: Mutex::new(Some(work)),
            slips: Slips::default(),
            committed: Mutex::default(),
        }
    }

    /// Leaves a committed output in the table for as long as the task, so that a write to it is known
    /// to have lost this task's rows.
    pub(crate) fn keep_committed(&self, output: plancast_handle) {
        lock(&self.committed).push(output);
    }

    pub(crate) fn local(task: LocalTask, key: Key) -> Self {
        Self::new(Work::Local(task, key))
    }

    pub(crate) fn with<R>(&self, act: impl FnOnce(&mut Work) -> Result<R>) -> Result<R> {
        act(lock(&self.work).as_mut().ok_or_else(ended)?)
    }

    pub(crate) fn with_worker<R>(&self, act: impl FnOnce(&mut Task) -> Result<R>) -> Result<R> {
        self.with(|work| match work {
            Work::Worker(task) => act(task),
            Work::Local(..) => Err(invalid(
                "a task in the coordinator has no view of the plan, and no outputs",
            )),
        })
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.with(|work| match work {
            Work::Worker(task) => task.check(),
            Work::Local(task, _) => task.check(),
        })
    }
}

fn ended() -> Error {
    invalid("the task has ended")
}

/// Releases the handle, and gives its task to one caller only.
fn take(handle: plancast_task) -> Result<Work> {
    let task = table::get::<TaskObject>(handle)?;
    table::remove(handle);
    let work = lock(&task.work).take();
    work.ok_or_else(ended)
}

fn fail(task: plancast_task, failure: Failure) -> Result<()> {
    match take(task)? {
        Work::Worker(task) => task.fail(failure),
        Work::Local(task, _) => task.fail(failure),
    }
}

/// Opens the inbox of the worker with this id, which the engine chooses. `max_outcome` is the most
/// data that a task may return, up to the store's plan limit, which is also what 0 means.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_inbox_open(
    store: plancast_store,
    worker: u32,
    max_outcome: usize,
    inbox: Option<&mut MaybeUninit<plancast_inbox>>,
) -> plancast_status {
    call(|| {
        give(inbox, || {
            insert_inbox(table::get::<Store>(store)?.inbox(worker)?, max_outcome)
        })
    })
}

pub(crate) fn insert_inbox(mut inbox: Inbox, max_outcome: usize) -> Result<plancast_inbox> {
    if max_outcome != 0 {
        inbox.set_max_outcome(max_outcome)?;
    }
    table::insert(InboxObject {
        inbox: Mutex::new(inbox),
        bell: OnceLock::new(),
    })
}

/// Waits for the next task. After PLANCAST_TIMED_OUT, call again to resume. With timeout 0, a miss
/// arms the inbox's doorbell. PLANCAST_BUSY while another thread is in this call.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_inbox_next(
    inbox: plancast_inbox,
    timeout_ms: i64,
    task: Option<&mut MaybeUninit<plancast_task>>,
) -> plancast_status {
    let missed = || Error::new(ErrorKind::TimedOut, "no task is waiting");
    call(|| {
        give(task, || {
            let object = table::get::<InboxObject>(inbox)?;
            let mut inbox = table::try_lock(&object.inbox, "inbox")?;
            let task = match timeout_ms {
                ..=0 => inbox.try_next()?.ok_or_else(missed)?,
                _ => inbox.next(deadline(timeout_ms))?,
            };
            table::insert(TaskObject::new(Work::Worker(task)))
        })
    })
}

/// Says which stage of which round the task is. plancast_read() has the bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_task_assignment(
    task: plancast_task,
    assignment: *mut plancast_assignment,
) -> plancast_status {
    call(|| {
        let (key, stage, index) = table::get::<TaskObject>(task)?.with(|work| match work {
            Work::Worker(task) => Ok((task.key(), task.stage_id(), task.index())),
            Work::Local(task, key) => Ok((*key, task.stage_id(), task.index())),
        })?;

        let found = plancast_assignment {
            struct_size: 0,
            key: key.into(),
            stage: stage.0,
            index,
        };
        // SAFETY: the header's contract.
        unsafe { found.write(assignment) }
    })
}

/// How many times the task has been tried before: 0, unless its round allows several `attempts`.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_task_attempt(
    task: plancast_task,
    attempt: Option<&mut MaybeUninit<u32>>,
) -> plancast_status {
    let read = |work: &mut Work| match work {
        Work::Worker(task) => Ok(task.attempt()),
        Work::Local(..) => Ok(0),
    };
    call(|| give(attempt, || table::get::<TaskObject>(task)?.with(read)))
}

/// How many tasks run the task's stage, on all hosts and in the coordinator. Ask before
/// plancast_task_release_view().
#[unsafe(no_mangle)]
pub extern "C" fn plancast_task_width(
    task: plancast_task,
    width: Option<&mut MaybeUninit<u32>>,
) -> plancast_status {
    let read = |work: &mut Work| match work {
        Work::Worker(task) => task.task_count(),
        Work::Local(task, _) => task.task_count(),
    };
    call(|| give(width, || table::get::<TaskObject>(task)?.with(read)))
}

/// Gives a view of the task's plan and round that is the engine's to keep, also beyond the task.
/// plancast_read() gives its parts in place, at multiples of PLANCAST_ALIGNMENT. They stay in the
/// store, and the inbox's worker id stays taken, until the view is released.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_task_keep_view(
    task: plancast_task,
    view: Option<&mut MaybeUninit<crate::view::plancast_view>>,
) -> plancast_status {
    let keep = || table::get::<TaskObject>(task)?.with_worker(|task| task.keep_view());
    call(|| give(view, || table::insert(keep()?)))
}

/// Lets go of the plan, so that a long task does not keep it in memory. What plancast_read() gave is
/// no longer valid, and no more outputs can be opened or skipped.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_task_release_view(task: plancast_task) -> plancast_status {
    call(|| {
        table::get::<TaskObject>(task)?.with_worker(|task| {
            task.release_view();
            Ok(())
        })
    })
}

/// Reports success, with `data` for the coordinator, and releases the task. If `data` is valid and the
/// call fails, as with PLANCAST_TOO_LARGE, the task has been reported as failed and released.
///
/// A task that went on after a failed read or write of a mailbox fails with that status. One that has
/// neither committed nor skipped each of its outputs fails the query.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_task_succeed(
    task: plancast_task,
    data: plancast_bytes,
) -> plancast_status {
    call(|| {
        // C may pass bytes of the task's own view, which is released before they are stored.
        let data = data.get("data")?.to_vec();

        let slip = lock(&table::get::<TaskObject>(task)?.slips.0).pop_first();
        if let Some((_, cause)) = slip {
            let error = invalid(format!(
                "the task cannot succeed, as it has lost rows: {cause}"
            ));
            return fail(task, error.clone().into()).and(Err(error));
        }
        match take(task)? {
            Work::Worker(task) => task.succeed(&data),
            Work::Local(task, _) => task.succeed(&data),
        }
    })
}

/// Reports a failure, and releases the task. That fails the query, unless the task is tried again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_task_fail(
    task: plancast_task,
    failure: *const plancast_failure,
) -> plancast_status {
    call(|| {
        if failure.is_null() {
            return Err(invalid("`failure` is NULL"));
        }
        // SAFETY: the header's contract.
        let failure = unsafe { Growable::read(failure) }?.to_failure()?;
        fail(task, failure)
    })
}

/// Like plancast_task_fail(), with this thread's last failed call as the failure. The query gets
/// that call's status, such as PLANCAST_UNREACHABLE for an input whose host was lost. That one and
/// PLANCAST_CANCELLED count as consequences. `flags` are PLANCAST_FAILURE_ flags.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_task_fail_with_last_error(
    task: plancast_task,
    flags: u32,
) -> plancast_status {
    call(|| {
        let error = last_error().ok_or_else(|| {
            invalid("no call has failed on this thread; use plancast_task_fail()")
        })?;
        fail(task, with_flags(error.into(), flags)?)
    })
}
