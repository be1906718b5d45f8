//! What lasts from one round to the next: jobs, and the outputs that they keep.

use std::mem::MaybeUninit;
use std::ops::Range;

use plancast::{Job, KeptOutputs, Result, Selection, StageId};

use crate::args::{Growable, give, give_list, invalid};
use crate::coordinator::{self, plancast_coordinator};
use crate::round::{change, plancast_round, with_draft};
use crate::status::{call, plancast_status};
use crate::table::{self, Kind, plancast_handle};

/// Rounds that belong together, such as an InitPlan and its statement. A draining writer that has
/// had one of them takes the later ones too, and does not exit, until the job, its kept outputs and
/// its rounds have all been released.
pub type plancast_job = plancast_handle;
/// A stage's outputs, which outlive the queries that write and read them. A producer's output is in
/// here from the moment that its success arrives, whatever becomes of its query, until its host is
/// lost or it is run again. The files go once this and the rounds that name it have been released,
/// and no query is using them.
pub type plancast_kept = plancast_handle;

impl Kind for Job {
    const NAME: &'static str = "a job";
}

pub(crate) struct KeptObject {
    pub(crate) outputs: KeptOutputs,
    pub(crate) partition_count: u32,
}

impl Kind for KeptObject {
    const NAME: &'static str = "a set of kept outputs";
}

/// What one task reads of a stage's outputs: a run of partitions, from a run of producers.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_selection {
    struct_size: usize,
    first_partition: u32,
    /// With 0, the task reads nothing.
    partition_count: u32,
    first_producer: u32,
    /// 0 means every producer, and `first_producer` must then be 0.
    producer_count: u32,
}

// SAFETY: it starts with its size, and is integers that fill their last word.
unsafe impl Growable for plancast_selection {}

impl plancast_selection {
    fn to_selection(self) -> Result<Selection> {
        let partitions = range(self.first_partition, self.partition_count, "partition")?;
        let selection = Selection::partitions(partitions);

        match (self.first_producer, self.producer_count) {
            (0, 0) => Ok(selection),
            (_, 0) => Err(invalid(
                "`first_producer` is set, so set `producer_count` too",
            )),
            (first, count) => Ok(selection.producers(range(first, count, "producer")?)),
        }
    }
}

fn range(first: u32, count: u32, what: &str) -> Result<Range<u32>> {
    match first.checked_add(count) {
        Some(end) => Ok(first..end),
        None => Err(invalid(format!(
            "`first_{what}` is {first} and `{what}_count` is {count}; was one negative?"
        ))),
    }
}

/// Starts a job.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_job_new(
    coordinator: plancast_coordinator,
    job: Option<&mut MaybeUninit<plancast_job>>,
) -> plancast_status {
    call(|| give(job, || table::insert(coordinator::get(coordinator)?.job()?)))
}

/// Makes a place for the outputs of a stage of `producer_count` tasks, each of which writes
/// `partition_count` partitions. Both are from 1 to 1,048,576. plancast_round_keep() fills it.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_kept_new(
    job: plancast_job,
    producer_count: u32,
    partition_count: u32,
    kept: Option<&mut MaybeUninit<plancast_kept>>,
) -> plancast_status {
    call(|| {
        give(kept, || {
            table::insert(KeptObject {
                outputs: table::get::<Job>(job)?.outputs(producer_count, partition_count)?,
                partition_count,
            })
        })
    })
}

/// The indexes of the producers that have not succeeded yet, or whose host has been lost since, in
/// ascending order. plancast_round_only_tasks() runs just those.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_kept_missing(
    kept: plancast_kept,
    producers: *mut u32,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> plancast_status {
    let missing = || table::get::<KeptObject>(kept)?.outputs.missing();
    // SAFETY: the header's contract.
    call(|| unsafe { give_list(producers, capacity, count, missing) })
}

/// Makes it a round of `job`.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_round_job(round: plancast_round, job: plancast_job) -> plancast_status {
    call(|| {
        let job = table::get::<Job>(job)?;
        with_draft(round, |draft| {
            draft.change(|round| round.job(&job));
            draft.held.push(job);
        })
    })
}

/// Has the mailboxes from stage `from` to stage `to` be `kept`. It implies PLANCAST_ROUND_STAGED, and
/// the round belongs to their job.
///
/// If `from` is placed, its tasks write them, and the plan needs that materialized edge. If `to` is
/// placed, its tasks read them as their input from `from`, which in a new plan can be any number that
/// is not placed. Unless there is a task for each partition, say what each reads with
/// plancast_round_select(). If some are missing that no task of the round writes, plancast_dispatch()
/// or the query gives PLANCAST_NOT_FOUND.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_round_keep(
    round: plancast_round,
    from: u32,
    to: u32,
    kept: plancast_kept,
) -> plancast_status {
    call(|| {
        let kept = table::get::<KeptObject>(kept)?;
        with_draft(round, |draft| {
            draft.change(|round| round.keep(StageId(from), StageId(to), &kept.outputs));
            draft.held.push(kept);
        })
    })
}

/// Sets what the task with this index of stage `to` reads from stage `from`: several small
/// partitions, a part of a skewed one, or all of them as a broadcast. Without it, a task reads the
/// partition that has its own index, from every producer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_round_select(
    round: plancast_round,
    from: u32,
    to: u32,
    index: u32,
    selection: *const plancast_selection,
) -> plancast_status {
    call(|| {
        if selection.is_null() {
            return Err(invalid("`selection` is NULL"));
        }
        // SAFETY: the header's contract.
        let selection = unsafe { Growable::read(selection) }?.to_selection()?;

        change(round, |round| {
            round.select(StageId(from), StageId(to), index, selection)
        })
    })
}
