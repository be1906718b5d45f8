//! What a query tells of itself while it runs.

use std::mem::MaybeUninit;

use plancast::{Error, ErrorKind, StageProgress, TaskState};

use crate::args::{Growable, give, give_list};
use crate::coordinator::plancast_host;
use crate::query::{NextEvent, QueryObject, plancast_query};
use crate::status::{call, number_or_none, plancast_status};
use crate::table;

/// The stages that feed the task have not finished, or no host of its pool has room for it yet.
pub const PLANCAST_TASK_WAITING: u32 = 0;
/// The task has been sent to its host. That can happen again, for another attempt or another host.
pub const PLANCAST_TASK_QUEUED: u32 = 1;
/// A worker has taken the task. Hosts tell of that every 100 ms, so a short task may skip this state.
pub const PLANCAST_TASK_RUNNING: u32 = 2;
/// The task has ended.
pub const PLANCAST_TASK_DONE: u32 = 3;

/// How many tasks of one stage on one host are in each PLANCAST_TASK_ state.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_progress {
    /// The handle with which the round first placed a stage on the host. It is 0 for the
    /// coordinator, and for tasks of a pool that wait for a host.
    host: plancast_host,
    stage: u32,
    waiting: u32,
    queued: u32,
    running: u32,
    done: u32,
}

/// A task has reached a new state.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_event {
    struct_size: usize,
    /// A PLANCAST_TASK_ value.
    state: u32,
    stage: u32,
    /// Its position among the stage's tasks.
    index: u32,
    /// How many times it had been tried before.
    attempt: u32,
    /// The handle with which the round first placed a stage on its host, or 0 in the coordinator.
    host: plancast_host,
    /// Its worker's id, or PLANCAST_NONE while that is not known.
    worker: i64,
}

// SAFETY: it starts with its size, and is integers that fill their last word.
unsafe impl Growable for plancast_event {}

/// How many tasks are in each state just now, by stage and then host. It does not wait, and works
/// also once the query has ended, however it did.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_query_progress(
    query: plancast_query,
    progress: *mut plancast_progress,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> plancast_status {
    let find = || {
        let query = table::get::<QueryObject>(query)?;
        let convert = |row: StageProgress| plancast_progress {
            host: query.hosts.handle(row.host),
            stage: row.stage.0,
            waiting: row.waiting,
            queued: row.queued,
            running: row.running,
            done: row.done,
        };
        Ok(query.progress()?.into_iter().map(convert).collect())
    };
    // SAFETY: the header's contract.
    call(|| unsafe { give_list(progress, capacity, count, find) })
}

/// Waits for a task to change its state. Events come in order, from the dispatch on, and none is lost
/// by asking late. If only `timeout_ms` passes, it gives PLANCAST_OK with `found` false.
/// PLANCAST_FINISHED once the query has ended, however it did, and there are no more:
/// plancast_query_wait() then has its result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_query_next_event(
    query: plancast_query,
    timeout_ms: i64,
    event: *mut plancast_event,
    found: Option<&mut MaybeUninit<bool>>,
) -> plancast_status {
    let next = || {
        // SAFETY: the header's contract.
        unsafe { Growable::check_writable(event) }?;

        let query = table::get::<QueryObject>(query)?;
        let next = match query.next_event(timeout_ms)? {
            NextEvent::Found(next) => next,
            NextEvent::NotYet => return Ok(false),
            NextEvent::NoMore => {
                let why = "the query has no more events";
                return Err(Error::new(ErrorKind::Finished, why));
            }
        };

        let converted = plancast_event {
            struct_size: 0,
            state: match next.state {
                TaskState::Queued => PLANCAST_TASK_QUEUED,
                TaskState::Running => PLANCAST_TASK_RUNNING,
                TaskState::Done => PLANCAST_TASK_DONE,
                _ => PLANCAST_TASK_WAITING,
            },
            stage: next.stage.0,
            index: next.index,
            attempt: next.attempt,
            host: query.hosts.handle(next.host),
            worker: number_or_none(next.worker),
        };
        // SAFETY: the header's contract.
        unsafe { converted.write(event) }?;
        Ok(true)
    };
    call(|| give(found, next))
}
