//! Writing a task's mailboxes.

use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex, Weak};

use plancast::{Error, Output, Result, StageId};

use crate::args::{give, give_list, invalid, plancast_bytes};
use crate::status::{call, plancast_status};
use crate::table::{self, Kind, lock, plancast_handle};
use crate::worker::{Rows, Slips, TaskObject, Work, plancast_task};

/// A task's mailboxes for one consumer stage: a partition for each of that stage's tasks, or as many
/// as its kept outputs have. It keeps one file open, and buffers up to 8 MiB. Nobody sees it before
/// the commit. Releasing it instead removes what it holds, and the task can then open it again.
pub type plancast_output = plancast_handle;

struct OutputObject {
    /// `None` once some thread has committed it.
    output: Mutex<Option<Output>>,
    to: u32,
    slips: Slips,
    task: Weak<TaskObject>,
}

impl Kind for OutputObject {
    const NAME: &'static str = "an output";
}

fn committed() -> Error {
    invalid("the output has been committed and released")
}

/// Hands `batch` to `write`, if it is valid.
fn append(
    output: plancast_output,
    batch: plancast_bytes,
    write: impl FnOnce(&mut Output, &[u8]) -> Result<()>,
) -> Result<()> {
    let object = table::get::<OutputObject>(output)?;
    let lost = |error| object.slips.note(Rows::Output(object.to), error);
    let batch = batch.get("batch").map_err(lost)?;
    let mut output = lock(&object.output);
    write(output.as_mut().ok_or_else(|| lost(committed()))?, batch)
}

/// The stages for which the task has an output, in ascending order. There are none unless the round
/// is staged, and none in the coordinator. Ask before plancast_task_release_view().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_task_consumers(
    task: plancast_task,
    stages: *mut u32,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> plancast_status {
    let find = || {
        let consumers = table::get::<TaskObject>(task)?.with(|work| match work {
            Work::Worker(task) => task.consumers(),
            Work::Local(..) => Ok(Vec::new()),
        })?;
        Ok(consumers.into_iter().map(|stage| stage.0).collect())
    };
    // SAFETY: the header's contract.
    call(|| unsafe { give_list(stages, capacity, count, find) })
}

/// Starts the task's output for stage `to`, which it must then commit before it succeeds.
/// PLANCAST_INVALID_INPUT unless a materialized edge of a staged round leads there, if that output is
/// open or committed, and after plancast_task_release_view().
#[unsafe(no_mangle)]
pub extern "C" fn plancast_output_open(
    task: plancast_task,
    to: u32,
    output: Option<&mut MaybeUninit<plancast_output>>,
) -> plancast_status {
    call(|| {
        give(output, || {
            let task = table::get::<TaskObject>(task)?;
            let output = task.with_worker(|task| task.output(StageId(to)))?;
            table::insert(OutputObject {
                output: Mutex::new(Some(task.slips.settle(Rows::Output(to), Ok(output))?)),
                to,
                slips: task.slips.clone(),
                task: Arc::downgrade(&task),
            })
        })
    })
}

/// Says that the engine moves the task's rows by means of its own: each output that it has not tried
/// to open is committed empty. It fails as plancast_output_open() does.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_task_skip_outputs(task: plancast_task) -> plancast_status {
    call(|| {
        table::get::<TaskObject>(task)?.with(|work| match work {
            Work::Worker(task) => task.skip_outputs(),
            Work::Local(..) => Ok(()),
        })
    })
}

/// How many partitions the output has. Unless its round selects others, the consumer's task with
/// index n reads partition n.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_output_count_partitions(
    output: plancast_output,
    count: Option<&mut MaybeUninit<u32>>,
) -> plancast_status {
    call(|| {
        give(count, || {
            let object = table::get::<OutputObject>(output)?;
            let count = lock(&object.output).as_ref().map(Output::partition_count);
            count.ok_or_else(committed)
        })
    })
}

/// Appends a batch of at most 64 MiB to one partition. It also fails as plancast_check() on the task
/// would, with PLANCAST_TOO_LARGE, and with PLANCAST_FULL for a full disk or a spent `mailbox_quota`.
/// After any failure but PLANCAST_FINISHED, the task can succeed only if it releases the output and
/// writes it anew.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_output_write(
    output: plancast_output,
    partition: u32,
    batch: plancast_bytes,
) -> plancast_status {
    call(|| {
        append(output, batch, |output, batch| {
            output.write(partition, batch)
        })
    })
}

/// Like plancast_output_write(), for a batch that is in every partition. It is stored, and counts
/// against the quota, once. A consumer gets all that a producer has broadcast before all that it has
/// written.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_output_broadcast(
    output: plancast_output,
    batch: plancast_bytes,
) -> plancast_status {
    call(|| append(output, batch, Output::broadcast))
}

/// Ends every partition, and releases the output whether that succeeds or not. Consumers learn of it
/// through plancast_task_succeed(). It fails as plancast_output_write() does, but never with
/// PLANCAST_FINISHED.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_output_commit(output: plancast_output) -> plancast_status {
    call(|| {
        let object = table::get::<OutputObject>(output)?;
        let taken = lock(&object.output).take().ok_or_else(committed)?;
        let result = taken.commit();

        match object.task.upgrade().filter(|_| result.is_ok()) {
            Some(task) => task.keep_committed(output),
            None => drop(table::remove(output)),
        }
        result
    })
}
