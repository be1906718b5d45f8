//! Reading a task's mailboxes.

use std::mem::MaybeUninit;
use std::sync::{Mutex, OnceLock};

use plancast::{Batches, Error, ErrorKind, Partition, Result, StageBatches, StageId, StageInput};

use crate::args::{Growable, give, plancast_bytes};
use crate::fetcher::{FetcherObject, plancast_fetcher};
use crate::status::{call, plancast_status};
use crate::table::{self, Kind, plancast_handle};
use crate::worker::{TaskObject, Work, plancast_task};

/// All that the tasks of one stage have committed for one task. It can be read, any number of times,
/// until that task ends.
pub type plancast_input = plancast_handle;
/// One reading of an input, or of one of its partitions. It may be released before its end.
pub type plancast_batches = plancast_handle;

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
    /// What the producer wrote. It is valid until the next call on the handle, or its release.
    bytes: plancast_bytes,
}

// SAFETY: it starts with its size and ends with a whole word, and its pointer may be null.
unsafe impl Growable for plancast_batch {}

struct InputObject {
    input: StageInput,
    /// Listed only for an engine that asks for them one by one.
    partitions: OnceLock<Vec<Partition>>,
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
    fn lend_next(&mut self) -> Result<Option<plancast_batch>> {
        let lend = |producer, partition, bytes| plancast_batch {
            struct_size: 0,
            producer,
            partition,
            bytes: plancast_bytes::lend(bytes),
        };

        Ok(match self {
            Self::Whole(batches) => batches
                .next_batch()?
                .map(|batch| lend(batch.producer, batch.partition, batch.bytes)),
            Self::One(batches, partition) => batches
                .next_batch()?
                .map(|bytes| lend(partition.producer(), partition.number(), bytes)),
        })
    }
}

struct BatchesObject(Mutex<Reading>);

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
        Work::Worker(worker) => worker.task.input(StageId(from)),
        Work::Local(task, _) => task.input(StageId(from)),
    };
    call(|| {
        give(input, || {
            table::insert(InputObject {
                input: table::get::<TaskObject>(task)?.with(open)?,
                partitions: OnceLock::new(),
            })
        })
    })
}

/// Starts to read all of an input, from up to 16 hosts at once. A partition's batches keep their
/// order, but those of different partitions are interleaved as they arrive. About 12 MiB at most are
/// asked for ahead, however large the input is.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_input_read(
    input: plancast_input,
    fetcher: plancast_fetcher,
    batches: Option<&mut MaybeUninit<plancast_batches>>,
) -> plancast_status {
    call(|| {
        give(batches, || {
            let input = &table::get::<InputObject>(input)?.input;
            let batches = table::get::<FetcherObject>(fetcher)?.fetcher.read(input)?;
            table::insert(BatchesObject(Mutex::new(Reading::Whole(batches))))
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
/// read at once, as for a merge. It can wait and fail as plancast_batches_next() does.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_input_read_partition(
    input: plancast_input,
    position: usize,
    fetcher: plancast_fetcher,
    batches: Option<&mut MaybeUninit<plancast_batches>>,
) -> plancast_status {
    call(|| {
        give(batches, || {
            let partition = table::get::<InputObject>(input)?
                .partition(position)?
                .clone();
            let batches = table::get::<FetcherObject>(fetcher)?
                .fetcher
                .open(&partition)?;
            table::insert(BatchesObject(Mutex::new(Reading::One(batches, partition))))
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
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_batches_next(
    batches: plancast_batches,
    batch: *mut plancast_batch,
    found: Option<&mut MaybeUninit<bool>>,
) -> plancast_status {
    let next = || {
        // SAFETY: the header's contract.
        unsafe { Growable::check_writable(batch) }?;

        let object = table::get::<BatchesObject>(batches)?;
        let Some(next) = table::try_lock(&object.0, "reading of batches")?.lend_next()? else {
            return Ok(false);
        };
        // SAFETY: the header's contract.
        unsafe { next.write(batch) }?;
        Ok(true)
    };
    call(|| give(found, next))
}
