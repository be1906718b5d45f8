//! How much has been written for each partition, as the coordinator sees it.

use std::mem::MaybeUninit;

use plancast::{Error, ErrorKind, PartitionSize};

use crate::args::{give_list, invalid};
use crate::job::{KeptObject, plancast_kept};
use crate::query::{QueryObject, plancast_query};
use crate::status::{call, plancast_status};
use crate::table;

/// How much a partition holds. A broadcast counts in each. The batches from a worker of the first
/// release are not counted, and each adds 12 to the bytes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_partition_size {
    /// The sum of its batches' lengths.
    bytes: u64,
    batches: u64,
}

fn convert(sizes: &[PartitionSize]) -> Vec<plancast_partition_size> {
    let convert = |size: &PartitionSize| plancast_partition_size {
        bytes: size.bytes,
        batches: size.batches,
    };
    sizes.iter().map(convert).collect()
}

/// The size of each partition, summed over the producers that are not missing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_kept_sizes(
    kept: plancast_kept,
    sizes: *mut plancast_partition_size,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> plancast_status {
    let find = || Ok(convert(&table::get::<KeptObject>(kept)?.outputs.sizes()?));
    // SAFETY: the header's contract.
    call(|| unsafe { give_list(sizes, capacity, count, find) })
}

/// What each producer has written for one partition, for splitting one that is skewed. A producer
/// that is missing has written nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_kept_sizes_by_producer(
    kept: plancast_kept,
    partition: u32,
    sizes: *mut plancast_partition_size,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> plancast_status {
    let find = || {
        let kept = table::get::<KeptObject>(kept)?;
        if partition >= kept.partition_count {
            return Err(invalid(format!(
                "there is no partition {partition}: the outputs have {}",
                kept.partition_count
            )));
        }
        Ok(convert(&kept.outputs.sizes_by_producer(partition)?))
    };
    // SAFETY: the header's contract.
    call(|| unsafe { give_list(sizes, capacity, count, find) })
}

/// For a query that is done: the size of each partition that passed from stage `from` to stage `to`.
/// PLANCAST_NOT_FOUND unless that is a materialized edge of a staged round, whose consumer started.
/// Kept outputs tell their own sizes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_query_sizes(
    query: plancast_query,
    from: u32,
    to: u32,
    sizes: *mut plancast_partition_size,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> plancast_status {
    let find = || {
        let query = table::get::<QueryObject>(query)?;
        let mut edges = query.outcomes()?.edges.iter();
        let Some(edge) = edges.find(|edge| edge.from.0 == from && edge.to.0 == to) else {
            let why = format!("the query has no sizes of mailboxes from stage {from} to {to}");
            return Err(Error::new(ErrorKind::NotFound, why));
        };
        Ok(convert(&edge.partitions))
    };
    // SAFETY: the header's contract.
    call(|| unsafe { give_list(sizes, capacity, count, find) })
}
