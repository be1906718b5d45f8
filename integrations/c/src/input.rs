//! Reading a task's mailboxes.

use std::mem::MaybeUninit;
use std::sync::{Mutex, OnceLock};

use plancast::{
    Batches, Deadline, Error, ErrorKind, OwnedBatch, Partition, Result, StageBatches, StageId,
    StageInput,
};

use crate::args::{Growable, deadline, give, invalid, plancast_bytes};
use crate::fetcher::{FetcherObject, plancast_fetcher};
use crate::status::{call, plancast_status};
use crate::table::{self, Kind, plancast_handle};
use crate::worker::{Rows, Slips, TaskObject, Work, plancast_task};

/// All that the tasks of one stage have committed for one task. It can be read, any number of times,
/// until that task ends.
pub type plancast_input = plancast_handle;
/// One reading of an input, or of one of its partitions. It may be released before its end.
pub type plancast_batches = plancast_handle;
/// A batch that is the engine's to keep.
pub type plancast_kept_batch = plancast_handle;

/// What one producer wrote under one partition's number, with what it broadcast.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_partition {
    struct_size: usize,
    /// The producer's index in its stage.
    producer: u32,
    /// The number under which it was written: the task's index, unless the round selects others.
    number: u32,
    /// Whether it was written on the task's host. A task in the coordinator is on none.
    is_local: bool,
    /// The sum of its batches' lengths.
    size: u64,
    /// How many batches it has.
    batch_count: u64,
}

// SAFETY: it starts with its size and ends with a whole word, and zeroes suit every field.
unsafe impl Growable for plancast_partition {}

/// One batch, and where it comes from.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_batch {
    struct_size: usize,
    /// Its producer's index.
    producer: u32,
    /// Its partition's number.
    partition: u32,
    /// What the producer wrote, at a multiple of PLANCAST_ALIGNMENT. It is valid until the next call on
    /// the handle or its release; plancast_batches_keep() gives bytes that last.
    bytes: plancast_bytes,
}

// SAFETY: it starts with its size and ends with a whole word, and its pointer may be null.
unsafe impl Growable for plancast_batch {}

struct InputObject {
    input: StageInput,
    /// Listed only for an engine that asks for them one by one.
    partitions: OnceLock<Vec<Partition>>,
    slips: Slips,
}

impl Kind for InputObject {
    const NAME: &'static str = "an input";
}

impl InputObject {
    fn partitions(&self) -> &[Partition] {
        self.partitions
            .get_or_init(|| self.input.partitions().collect())
    }

    fn partition(&self, position: usize) -> Result<&Partition> {
        let partitions = self.partitions();
        partitions.get(position).ok_or_else(|| {
            let why = format!("the input has {} partitions with batches", partitions.len());
            Error::new(ErrorKind::NotFound, why)
        })
    }
}

enum Reading {
    Whole(StageBatches),
    One(Batches, Partition),
}

impl Reading {
    /// For C to read, until the next call.
    fn lend_next(&mut self, deadline: Deadline) -> Result<Option<plancast_batch>> {
        let lend = |producer, partition, bytes| plancast_batch {
            struct_size: 0,
            producer,
            partition,
            bytes: plancast_bytes::lend(bytes),
        };

        Ok(match self {
            Self::Whole(batches) => batches
                .next_batch_until(deadline)?
                .map(|batch| lend(batch.producer, batch.partition, batch.bytes)),
            Self::One(batches, partition) => batches
                .next_batch_until(deadline)?
                .map(|bytes| lend(partition.producer(), partition.number(), bytes)),
        })
    }

    fn keep(&mut self) -> Option<OwnedBatch> {
        match self {
            Self::Whole(batches) => batches.keep(),
            Self::One(batches, _) => batches.keep(),
        }
    }
}

impl Kind for OwnedBatch {
    const NAME: &'static str = "a kept batch";
}

struct BatchesObject {
    reading: Mutex<Reading>,
    slips: Slips,
}

/// Makes a handle for the reading of `input` that `start` begins.
fn start_reading(
    input: plancast_input,
    fetcher: plancast_fetcher,
    batches: Option<&mut MaybeUninit<plancast_batches>>,
    start: impl FnOnce(&InputObject, &plancast::Fetcher) -> Result<Reading>,
) -> Result<()> {
    let object = table::get::<InputObject>(input)?;
    let started = give(batches, || {
        let reading = start(&object, &table::get::<FetcherObject>(fetcher)?.fetcher)?;
        table::insert(BatchesObject {
            reading: Mutex::new(reading),
            slips: object.slips.clone(),
        })
    });
    object.slips.settle(Rows::Input(input), started)
}

impl Kind for BatchesObject {
    const NAME: &'static str = "a reading of batches";
}

/// Opens a task's input from stage `from`, in a worker or in the coordinator. That takes no I/O.
/// PLANCAST_INVALID_INPUT unless a materialized edge of a staged round, or kept outputs, lead from
/// there to the task's stage.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_input_open(
    task: plancast_task,
    from: u32,
    input: Option<&mut MaybeUninit<plancast_input>>,
) -> plancast_status {
    let open = |work: &mut Work| match work {
        Work::Worker(task) => task.input(StageId(from)),
        Work::Local(task, _) => task.input(StageId(from)),
    };
    call(|| {
        give(input, || {
            let task = table::get::<TaskObject>(task)?;
            table::insert(InputObject {
                input: task.with(open)?,
                slips: task.slips.clone(),
                partitions: OnceLock::new(),
            })
        })
    })
}

/// Starts to read all of an input, in order of producer and then of partition. Task 0 begins with the
/// first producer, and any other with one that its index decides. Up to 8 MiB are asked for ahead.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_input_read(
    input: plancast_input,
    fetcher: plancast_fetcher,
    batches: Option<&mut MaybeUninit<plancast_batches>>,
) -> plancast_status {
    call(|| {
        start_reading(input, fetcher, batches, |input, fetcher| {
            fetcher.read(&input.input).map(Reading::Whole)
        })
    })
}

/// How many of an input's partitions hold at least one batch. The empty ones are left out.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_input_count_partitions(
    input: plancast_input,
    count: Option<&mut MaybeUninit<usize>>,
) -> plancast_status {
    call(|| {
        give(count, || {
            Ok(table::get::<InputObject>(input)?.partitions().len())
        })
    })
}

/// Describes one of the partitions that hold a batch, without any I/O. They are ordered by producer
/// and then number, from position 0. PLANCAST_NOT_FOUND past the last.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_input_partition(
    input: plancast_input,
    position: usize,
    partition: *mut plancast_partition,
) -> plancast_status {
    call(|| {
        let input = table::get::<InputObject>(input)?;
        let found = input.partition(position)?;

        let described = plancast_partition {
            struct_size: 0,
            producer: found.producer(),
            number: found.number(),
            is_local: found.is_local(),
            size: found.size(),
            batch_count: found.batch_count(),
        };
        // SAFETY: the header's contract.
        unsafe { described.write(partition) }
    })
}

/// Starts to read the partition at `position`, in the order that it was written. Any number can be
/// read at once, as for a merge. It waits for no other host, and can fail as plancast_batches_next()
/// does.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_input_read_partition(
    input: plancast_input,
    position: usize,
    fetcher: plancast_fetcher,
    batches: Option<&mut MaybeUninit<plancast_batches>>,
) -> plancast_status {
    call(|| {
        start_reading(input, fetcher, batches, |input, fetcher| {
            let partition = input.partition(position)?;
            Ok(Reading::One(fetcher.open(partition)?, partition.clone()))
        })
    })
}

/// Gives the next batch, after verifying its checksum. At the end it gives PLANCAST_OK with `found`
/// false. It waits for other hosts' writers until plancast_check() on the task would fail, and then
/// gives that status. So PLANCAST_FINISHED means that the query needs no more rows.
///
/// PLANCAST_UNREACHABLE or PLANCAST_DENIED for a host, and PLANCAST_NOT_FOUND or PLANCAST_DAMAGED for
/// a file; after those, every call fails. PLANCAST_INVALID_INPUT once the task has ended, or if a host
/// is on TCP and the fetcher has no credentials. PLANCAST_BUSY while another thread is in this call.
///
/// `found` is false after any failure. A task may stop reading at any point, but cannot succeed after a
/// failure other than PLANCAST_FINISHED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_batches_next(
    batches: plancast_batches,
    batch: *mut plancast_batch,
    found: Option<&mut MaybeUninit<bool>>,
) -> plancast_status {
    // SAFETY: the header's contract.
    call(|| unsafe { give_next(batches, Deadline::NEVER, batch, found) })
}

/// Like plancast_batches_next(), but waits for another host only so long. PLANCAST_TIMED_OUT loses
/// nothing: call again. The task cannot succeed until a later call has got further.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_batches_wait(
    batches: plancast_batches,
    timeout_ms: i64,
    batch: *mut plancast_batch,
    found: Option<&mut MaybeUninit<bool>>,
) -> plancast_status {
    // SAFETY: the header's contract.
    call(|| unsafe { give_next(batches, deadline(timeout_ms), batch, found) })
}

/// # Safety
/// `batch` is null, or points to as many writable bytes as it says.
unsafe fn give_next(
    batches: plancast_batches,
    deadline: Deadline,
    batch: *mut plancast_batch,
    mut found: Option<&mut MaybeUninit<bool>>,
) -> Result<()> {
    // A loop that looks only at this must not take the last batch again.
    if let Some(found) = &mut found {
        found.write(false);
    }

    let object = table::get::<BatchesObject>(batches)?;
    let given = give(found, || {
        // SAFETY: the caller's promise.
        unsafe { Growable::check_writable(batch) }?;

        let mut reading = table::try_lock(&object.reading, "reading of batches")?;
        let Some(next) = reading.lend_next(deadline)? else {
            return Ok(false);
        };
        // SAFETY: the caller's promise.
        unsafe { next.write(batch) }?;
        Ok(true)
    });
    object.slips.settle(Rows::Input(batches), given)
}

/// Takes over the batch that the last call on `batches` gave. From now on use `bytes`, which start at
/// a multiple of PLANCAST_ALIGNMENT and stay valid until `kept` is released, also beyond the reading
/// and the task. PLANCAST_INVALID_INPUT if that call gave none, or it has been taken.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_batches_keep(
    batches: plancast_batches,
    kept: Option<&mut MaybeUninit<plancast_kept_batch>>,
    bytes: Option<&mut MaybeUninit<plancast_bytes>>,
) -> plancast_status {
    let keep = || {
        let kept = kept.ok_or_else(|| invalid("`kept` is NULL"))?;
        let object = table::get::<BatchesObject>(batches)?;
        let batch = table::try_lock(&object.reading, "reading of batches")?.keep();
        let batch =
            batch.ok_or_else(|| invalid("the last call gave no batch that is left to keep"))?;

        let lent = plancast_bytes::lend(&batch);
        kept.write(table::insert(batch)?);
        Ok(lent)
    };
    call(|| give(bytes, keep))
}
