//! A worker's inbox, its tasks and their outcomes.

use std::mem::MaybeUninit;
use std::sync::{Mutex, OnceLock};

use plancast::{Doorbell, Edge, Error, ErrorKind, Inbox, Key, LocalTask, Result, Store, Task};

use crate::args::{Growable, deadline, give, invalid, plancast_bytes, plancast_key};
use crate::failure::plancast_failure;
use crate::status::{call, plancast_status};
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
    /// The worker's position among all that run the stage, in the order of placement. It is 0 in
    /// the coordinator.
    index: u32,
}

// SAFETY: it starts with its size, and is integers that fill their last word.
unsafe impl Growable for plancast_assignment {}

enum Work {
    Worker(Task),
    Local(LocalTask, Key),
}

/// `None` once some thread has ended it.
pub(crate) struct TaskObject(Mutex<Option<Work>>);

impl Kind for TaskObject {
    const NAME: &'static str = "a task";
}

impl TaskObject {
    pub(crate) fn local(task: LocalTask, key: Key) -> Self {
        Self(Mutex::new(Some(Work::Local(task, key))))
    }

    fn with<R>(&self, act: impl FnOnce(&mut Work) -> Result<R>) -> Result<R> {
        act(lock(&self.0).as_mut().ok_or_else(ended)?)
    }

    pub(crate) fn with_worker<R>(&self, act: impl FnOnce(&mut Task) -> Result<R>) -> Result<R> {
        self.with(|work| match work {
            Work::Worker(task) => act(task),
            Work::Local(..) => Err(invalid("a task in the coordinator has no view of the plan")),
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
    let work = lock(&task.0).take();
    work.ok_or_else(ended)
}

/// In a staged round, a consumer starts only with a mailbox from each producer. A C engine moves its
/// rows itself, so its mailboxes are empty.
fn commit_empty_mailboxes(task: &Task) -> Result<()> {
    // Without a view, this was done before its release.
    let Ok(view) = task.view() else { return Ok(()) };

    for (from, to, kind) in view.plan()?.edges()? {
        if from == task.stage_id() && kind == Edge::Materialized {
            match task.output(to) {
                // The round is not staged, or the edge is a repeat.
                Err(error) if error.kind() == ErrorKind::InvalidInput => {}
                output => output?.commit()?,
            }
        }
    }
    Ok(())
}

/// Opens the inbox of the worker with this id, which the engine chooses. `max_outcome` is the most
/// data that a task may return, up to 16 MiB; 0 means 1 MiB.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_inbox_open(
    store: plancast_store,
    worker: u32,
    max_outcome: usize,
    inbox: Option<&mut MaybeUninit<plancast_inbox>>,
) -> plancast_status {
    call(|| {
        give(inbox, || {
            let mut inbox = table::get::<Store>(store)?.inbox(worker)?;
            if max_outcome != 0 {
                inbox.set_max_outcome(max_outcome)?;
            }
            table::insert(InboxObject {
                inbox: Mutex::new(inbox),
                bell: OnceLock::new(),
            })
        })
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
            table::insert(TaskObject(Mutex::new(Some(Work::Worker(task)))))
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
            Work::Local(task, key) => Ok((*key, task.stage_id(), 0)),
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

/// Lets go of the plan, so that a long task does not keep it in memory. What plancast_read() gave is
/// no longer valid.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_task_release_view(task: plancast_task) -> plancast_status {
    call(|| {
        table::get::<TaskObject>(task)?.with_worker(|task| {
            commit_empty_mailboxes(task)?;
            task.release_view();
            Ok(())
        })
    })
}

/// Reports success, with `data` for the coordinator, and releases the task. After any status but
/// PLANCAST_INVALID_INPUT, such as PLANCAST_TOO_LARGE, it has been reported as failed and released.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_task_succeed(
    task: plancast_task,
    data: plancast_bytes,
) -> plancast_status {
    call(|| {
        // C may pass bytes of the task's own view, which is released before they are stored.
        let data = data.get("data")?.to_vec();

        match take(task)? {
            Work::Worker(task) => {
                if let Err(error) = commit_empty_mailboxes(&task) {
                    task.fail(error.clone())?;
                    return Err(error);
                }
                task.succeed(&data)
            }
            Work::Local(task, _) => task.succeed(&data),
        }
    })
}

/// Reports a failure, which fails the query, and releases the task.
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

        match take(task)? {
            Work::Worker(task) => task.fail(failure),
            Work::Local(task, _) => task.fail(failure),
        }
    })
}
