//! The allocator: first fit over a bitmap, and a queue of free entries.
//!
//! The entries are the truth and this is a cache of them. Only the holder of the writers' lock
//! changes it, which is why every access is relaxed, and whoever takes the lock from the dead
//! rebuilds it. Readers never come here: they mark an entry FREE and set a hint, and the next writer
//! collects. First fit keeps reusing the lowest addresses, whose pages every process has mapped.

use std::ops::Range;

use crate::error::error;
use crate::store::format::{AllocatorState, BLOCK_BYTES, Geometry, REGION_ALIGNMENT, State};
use crate::store::parts::{Entries, Extent, Freed, Room, StoreFile, Tail};
use crate::sys::records::{Record, Records};
use crate::sys::sync::{AtomicU32, AtomicU64, Relaxed};
use crate::sys::{crash_point, file};
use crate::{Error, Result};

pub(crate) struct Allocator {
    pub(super) state: Record<AllocatorState>,
    /// A ring of free entries, oldest first.
    queue: Records<AtomicU32>,
    /// A bit for each block of the arena that is taken.
    blocks: Records<AtomicU64>,
    entries: Entries,
    freed: Freed,
    tail: Tail,
    file: StoreFile,
    geometry: Geometry,
}

/// The records that are the allocator's alone.
pub(crate) struct AllocatorRecords {
    pub(crate) state: Record<AllocatorState>,
    pub(crate) queue: Records<AtomicU32>,
    pub(crate) blocks: Records<AtomicU64>,
}

/// A free entry, and room for its bytes.
pub(crate) struct Allocation {
    pub(crate) index: usize,
    pub(crate) room: Room,
}

/// Where an entry's bytes may go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Regions {
    Arena,
    /// The arena if it has room, and else the overflow.
    Either,
    Overflow,
}

/// Whether [`Allocator::account`] counts an extent in or out.
#[derive(Clone, Copy)]
enum Change {
    Take,
    GiveBack,
}

impl Allocator {
    pub(crate) fn new(
        records: AllocatorRecords,
        entries: Entries,
        freed: Freed,
        tail: Tail,
        file: StoreFile,
        geometry: Geometry,
    ) -> Self {
        Self {
            state: records.state,
            queue: records.queue,
            blocks: records.blocks,
            entries,
            freed,
            tail,
            file,
            geometry,
        }
    }

    #[inline]
    pub(super) fn hints(&self) -> AllocatorHints<'_> {
        AllocatorHints(self)
    }

    /// Takes back the bytes and entries that have been freed since the last call.
    pub(crate) fn collect_freed(&self) {
        self.freed.drain(|index| self.collect(index));
    }

    /// A hint can be stale, or given twice.
    #[inline]
    fn collect(&self, index: usize) {
        if index >= self.entries.len() {
            return;
        }
        let word = self.entries.word(index);
        if word.state() != State::Free || !self.is_in_use(index) {
            return;
        }

        if word.has_record() {
            self.account(self.entries.extent(index), Change::GiveBack);
        }
        self.enqueue(index);
    }

    /// Derives everything here from the entries. No writer is in mid-reservation but a dead one.
    #[cold]
    pub(super) fn rebuild(&self) {
        for blocks in self.blocks.iter() {
            blocks.store(0, Relaxed);
        }
        crash_point!("rebuild.bitmap");
        self.state.arena_bytes.store(0, Relaxed);
        self.state.overflow_bytes.store(0, Relaxed);
        self.state.queue_len.store(0, Relaxed);
        crash_point!("rebuild.cleared");

        let mut free = Vec::new();
        for index in 0..self.entries.len() {
            let word = self.entries.word(index);
            let ledger = self.entries.ledger(index);
            if word.state() == State::Free {
                free.push((ledger.created_at_ms.load(Relaxed), index));
                continue;
            }
            ledger.in_use.store(1, Relaxed);
            crash_point!("rebuild.marked");
            if word.has_record() {
                self.account(self.entries.extent(index), Change::Take);
            }
        }

        // The oldest tombstones are to be recycled first, as before.
        free.sort_unstable();
        for (_, index) in free {
            self.enqueue(index);
        }
    }

    /// Tombstones join at the back, so the oldest is recycled first. Other entries jump the queue.
    fn enqueue(&self, index: usize) {
        let state = &*self.state;
        let size = self.queue.len();
        let head = state.queue_head.load(Relaxed) as usize % size;
        let len = state.queue_len.load(Relaxed) as usize % size;

        let is_tombstone =
            !self.entries.key(index).is_digest && self.entries.word(index).cause().is_remembered();
        let mut position = (head + len) % size;
        if !is_tombstone {
            position = (head + size - 1) % size;
            state.queue_head.store(position as u32, Relaxed);
            crash_point!("collect.jumped");
        }

        self.queue[position].store(index as u32, Relaxed);
        state.queue_len.store(len as u32 + 1, Relaxed);
        crash_point!("collect.counted");
        self.entries.ledger(index).in_use.store(0, Relaxed);
        crash_point!("collect.queued");
    }

    /// Takes a free entry and `len` bytes, or neither. In the overflow, the file system must have
    /// `unbacked` more.
    #[inline(always)]
    pub(crate) fn allocate(&self, len: u64, regions: Regions, unbacked: u64) -> Result<Allocation> {
        let state = &*self.state;
        let size = self.queue.len();
        let queued = state.queue_len.load(Relaxed);
        if queued == 0 {
            return Err(self.no_entry());
        }
        let head = state.queue_head.load(Relaxed) as usize % size;
        let index = self.queue[head].load(Relaxed) as usize;
        if index >= size || self.entries.word(index).state() != State::Free {
            let what = "its free queue holds an entry that is in use";
            return Err(self.file.damaged(what));
        }
        let room = self.find_room(len, regions, unbacked)?;

        state.queue_head.store(((head + 1) % size) as u32, Relaxed);
        crash_point!("allocate.advanced");
        state.queue_len.store(queued - 1, Relaxed);
        state.last_entry.store(index as u32, Relaxed);
        state.last_offset.store(room.extent.offset, Relaxed);
        self.entries.ledger(index).in_use.store(1, Relaxed);
        crash_point!("allocate.dequeued");

        self.account(room.extent, Change::Take);
        Ok(Allocation { index, room })
    }

    /// Counts an extent of the overflow anew, whose length is about to change. False if the
    /// overflow's limit does not allow that.
    #[cfg(feature = "dispatch")]
    pub(crate) fn resize(&self, old: Extent, new: Extent) -> bool {
        let others = self
            .state
            .overflow_bytes
            .load(Relaxed)
            .saturating_sub(self.footprint(old));
        if others.saturating_add(new.len) > self.geometry.limits.max_overflow {
            return false;
        }
        self.account(old, Change::GiveBack);
        self.account(new, Change::Take);
        true
    }

    /// Fails with `Busy` if `len` bytes would fit, but entries of the lengths in `headroom` would
    /// then not. It places them all in the bitmap, as [`Self::allocate`] would, and takes them out.
    #[cold]
    pub(crate) fn check_headroom(
        &self,
        len: u64,
        regions: Regions,
        headroom: &[u64],
    ) -> Result<()> {
        let mut wanted = vec![(len, regions)];
        wanted.extend(headroom.iter().map(|len| (*len, Regions::Either)));
        let free_entries = self.state.queue_len.load(Relaxed) as usize;
        let mut overflow = self.state.overflow_bytes.load(Relaxed);

        let mut marked = Vec::new();
        let mut fitted = 0;
        for &(len, regions) in wanted.iter().take(free_entries) {
            let blocks = len.div_ceil(BLOCK_BYTES) as usize;
            if regions != Regions::Overflow
                && let Some(first) = self.first_fit(blocks)
            {
                self.mark_blocks(first..first + blocks, Change::Take);
                marked.push(first..first + blocks);
            } else if regions != Regions::Arena
                && overflow.saturating_add(len) <= self.geometry.limits.max_overflow
            {
                overflow = overflow.saturating_add(len.next_multiple_of(REGION_ALIGNMENT));
            } else {
                break;
            }
            fitted += 1;
        }
        for blocks in marked {
            self.mark_blocks(blocks, Change::GiveBack);
        }

        // If not even the first fits, `allocate` says so, with the sizes.
        if fitted == 0 || fitted == wanted.len() {
            return Ok(());
        }
        Err(error!(
            Busy,
            "the store {} has room for {len} bytes, but it is promised to a query that came earlier",
            self.file.path().display()
        ))
    }

    #[inline(always)]
    fn find_room(&self, len: u64, regions: Regions, unbacked: u64) -> Result<Room> {
        if regions != Regions::Overflow
            && let Some(block) = self.first_fit(len.div_ceil(BLOCK_BYTES) as usize)
        {
            let offset = self.geometry.arena + block as u64 * BLOCK_BYTES;
            return Ok(Room::in_arena(Extent { offset, len }));
        }

        let wanted = self.state.overflow_bytes.load(Relaxed).saturating_add(len);
        if regions == Regions::Arena || wanted > self.geometry.limits.max_overflow {
            return Err(self.no_room(len));
        }
        // Finding this out later would make and free an entry, which wakes whoever waits for space:
        // this very writer, over and over.
        file::check_room(self.file.as_file(), len.saturating_add(unbacked))?;
        self.tail.take(len)
    }

    fn first_fit(&self, blocks: usize) -> Option<usize> {
        if blocks == 0 {
            return Some(0);
        }

        // `start..at` is free. Each step skips a whole run of equal bits.
        let mut start = 0;
        let mut at = 0;
        while start + blocks <= self.blocks.len() * 64 {
            let rest = self.blocks[at / 64].load(Relaxed) >> (at % 64);
            if rest & 1 != 0 {
                at += rest.trailing_ones() as usize;
                start = at;
            } else {
                at += (rest.trailing_zeros() as usize).min(64 - at % 64);
                if at - start >= blocks {
                    return Some(start);
                }
            }
        }
        None
    }

    #[inline(always)]
    fn account(&self, extent: Extent, change: Change) {
        let state = &*self.state;
        let total = if self.tail.contains(extent) {
            &state.overflow_bytes
        } else {
            self.mark_blocks(self.blocks_of(extent), change);
            &state.arena_bytes
        };

        let before = total.load(Relaxed);
        let after = match change {
            Change::Take => before.saturating_add(self.footprint(extent)),
            Change::GiveBack => before.saturating_sub(self.footprint(extent)),
        };
        total.store(after, Relaxed);

        let in_arena = state.arena_bytes.load(Relaxed);
        let used = in_arena.saturating_add(state.overflow_bytes.load(Relaxed));
        if used > state.high_water_bytes.load(Relaxed) {
            state.high_water_bytes.store(used, Relaxed);
        }
        crash_point!("allocate.accounted");
    }

    #[inline(always)]
    fn mark_blocks(&self, blocks: Range<usize>, change: Change) {
        let mut at = blocks.start;
        while at < blocks.end {
            let count = (blocks.end - at).min(64 - at % 64);
            let mask = u64::MAX >> (64 - count) << (at % 64);
            let cell = &self.blocks[at / 64];
            let bits = match change {
                Change::Take => cell.load(Relaxed) | mask,
                Change::GiveBack => cell.load(Relaxed) & !mask,
            };
            cell.store(bits, Relaxed);
            crash_point!("allocate.bitmap");
            at += count;
        }
    }

    /// The blocks of an extent of the arena, clipped to it.
    #[inline]
    fn blocks_of(&self, extent: Extent) -> Range<usize> {
        let first = (extent.offset.saturating_sub(self.geometry.arena) / BLOCK_BYTES) as usize;
        let count = extent.len.div_ceil(BLOCK_BYTES) as usize;
        first..(first + count).min(self.blocks.len() * 64)
    }

    /// The memory that an extent takes, rounding included.
    #[inline]
    fn footprint(&self, extent: Extent) -> u64 {
        if self.tail.contains(extent) {
            extent.rounded_len(REGION_ALIGNMENT)
        } else {
            extent.rounded_len(BLOCK_BYTES)
        }
    }

    #[inline]
    fn is_in_use(&self, index: usize) -> bool {
        self.entries.ledger(index).in_use.load(Relaxed) != 0
    }

    #[cold]
    fn no_entry(&self) -> Error {
        error!(
            Full,
            "all {} entries of the store {} are in use; create it with more entries",
            self.queue.len(),
            self.file.path().display()
        )
    }

    #[cold]
    fn no_room(&self, len: u64) -> Error {
        let arena = self.geometry.arena_bytes();
        let overflow = self.geometry.limits.max_overflow;
        error!(
            Full,
            "the store {} is full: {len} bytes are needed, with {} of {arena} free in its arena and \
             {} of {overflow} in its overflow; wait for readers, or create a larger store",
            self.file.path().display(),
            arena.saturating_sub(self.state.arena_bytes.load(Relaxed)),
            overflow.saturating_sub(self.state.overflow_bytes.load(Relaxed)),
        )
    }
}

/// The allocator's invariants.
impl Allocator {
    /// Verifies that the queue holds each entry that is not in use, once.
    pub(crate) fn check_queue(&self) -> Result<()> {
        let size = self.queue.len();
        let head = self.state.queue_head.load(Relaxed) as usize;
        let len = self.state.queue_len.load(Relaxed) as usize;

        // One item too many is enough to show a damaged length.
        let mut queued: Vec<_> = (0..len.min(size + 1))
            .map(|at| self.queue[(head + at) % size].load(Relaxed) as usize)
            .collect();
        queued.sort_unstable();

        let unused = (0..size).filter(|index| !self.is_in_use(*index));
        self.file.require(
            unused.eq(queued),
            format_args!("the free queue does not match the entries"),
        )
    }

    /// Verifies that no two entries overlap, and that their bytes are counted and no others.
    pub(crate) fn check_memory(&self) -> Result<()> {
        let mut blocks = vec![0_u64; self.blocks.len()];
        let mut arena_bytes = 0_u64;
        let mut overflow_bytes = 0_u64;
        for index in 0..self.entries.len() {
            if !self.is_in_use(index) || !self.entries.word(index).has_record() {
                continue;
            }
            let extent = self.entries.extent(index);
            if self.tail.contains(extent) {
                overflow_bytes = overflow_bytes.saturating_add(self.footprint(extent));
                continue;
            }

            arena_bytes = arena_bytes.saturating_add(self.footprint(extent));
            for block in self.blocks_of(extent) {
                let bit = 1 << (block % 64);
                self.file.require(
                    blocks[block / 64] & bit == 0,
                    format_args!("entry {index} overlaps another"),
                )?;
                blocks[block / 64] |= bit;
            }
        }

        self.file.require(
            self.blocks.iter().map(|cell| cell.load(Relaxed)).eq(blocks),
            format_args!("the arena's bitmap does not match the entries"),
        )?;
        self.file.require(
            self.state.arena_bytes.load(Relaxed) == arena_bytes
                && self.state.overflow_bytes.load(Relaxed) == overflow_bytes,
            format_args!("the byte totals do not match the entries"),
        )
    }
}

/// The allocator as it is seen without the lock. Any answer can be out of date, so they guide
/// prefetching, eviction and statistics, and decide nothing.
#[derive(Clone, Copy)]
pub(crate) struct AllocatorHints<'a>(&'a Allocator);

impl AllocatorHints<'_> {
    /// The entry that was handed out last, unchecked, and its offset.
    #[inline]
    pub(crate) fn last_allocation(self) -> (usize, u64) {
        let state = &*self.0.state;
        let index = state.last_entry.load(Relaxed) as usize;
        (index, state.last_offset.load(Relaxed))
    }

    /// The entry that is to be handed out next; unchecked.
    #[inline]
    pub(crate) fn next_entry(self) -> Option<usize> {
        let head = self.0.state.queue_head.load(Relaxed) as usize;
        Some(self.0.queue.get(head)?.load(Relaxed) as usize)
    }

    /// How many entries were free when a writer last looked.
    #[cfg(feature = "dispatch")]
    pub(crate) fn free_entries(self) -> usize {
        self.0.state.queue_len.load(Relaxed) as usize
    }

    /// Whether an entry has been handed out, and not collected since.
    pub(crate) fn is_in_use(self, index: usize) -> bool {
        self.0.is_in_use(index)
    }

    /// The memory that an extent is counted as.
    pub(crate) fn footprint(self, extent: Extent) -> u64 {
        self.0.footprint(extent)
    }

    pub(crate) fn high_water_bytes(self) -> u64 {
        self.0.state.high_water_bytes.load(Relaxed)
    }

    pub(crate) fn published(self) -> u64 {
        self.0.state.published.load(Relaxed)
    }

    /// This statistic is kept here because a writer has the allocator's cache line anyway.
    #[inline]
    pub(crate) fn count_published(self) {
        self.0.state.published.fetch_add(1, Relaxed);
        crash_point!("publish.counted");
    }
}
