//! The allocator: first fit over a bitmap, and a queue of free entries.
//!
//! The table is the truth and this is a cache of it. Only the holder of the writers' lock touches
//! it, which is why every access is relaxed, and whoever takes the lock from the dead rebuilds it.
//! Readers never come here: they mark an entry FREE and set a hint, and the next writer collects.
//! First fit keeps reusing the lowest addresses, whose pages every process has already mapped.

use super::extent::Extent;
use super::geometry::BLOCK_BYTES;
use super::layout::set_bits;
use super::segment::Segment;
use super::word::State;
use crate::error::error;
use crate::sys::sync::{Acquire, AtomicU64, Relaxed};
use crate::sys::{crash_point, file};
use crate::{Error, Result};

impl Segment {
    /// Takes back the bytes and entries that have been freed since the last call.
    pub(super) fn collect_freed(&self) {
        // Nearly all the hints are clear, so they are tested a cache line at a time. Knowing that
        // a line has eight words lets the compiler unroll that.
        for (line, words) in self.freed.chunks(8).enumerate() {
            let any =
                |words: &[AtomicU64]| words.iter().fold(0, |any, hints| any | hints.load(Relaxed));
            if <&[_; 8]>::try_from(words).map_or_else(|_| any(words), |words| any(words)) != 0 {
                (line * 8..)
                    .zip(words)
                    .for_each(|(at, hints)| self.collect_hinted(at, hints));
            }
        }
    }

    #[inline]
    fn collect_hinted(&self, word_index: usize, hints: &AtomicU64) {
        if hints.load(Relaxed) == 0 {
            return;
        }
        let hints = hints.swap(0, Acquire); // Pairs with the release in `offer`.
        crash_point!("collect.hints");
        for index in set_bits(word_index, hints).filter(|index| *index < self.entries.len()) {
            let (ledger, word) = (&self.ledgers[index], self.word(index));
            if word.state() == State::Free && ledger.in_use.load(Relaxed) != 0 {
                if word.has_record() {
                    self.account(self.extent(index), false);
                }
                self.enqueue(index);
            }
        }
    }

    /// Derives everything here from the entries. No writer is in mid-reservation but a dead one.
    #[cold]
    pub(super) fn rebuild_allocator(&self) {
        let allocator = self.allocator();
        self.blocks
            .iter()
            .for_each(|blocks| blocks.store(0, Relaxed));
        crash_point!("rebuild.bitmap");
        allocator.arena_bytes.store(0, Relaxed);
        allocator.overflow_bytes.store(0, Relaxed);
        allocator.queue_len.store(0, Relaxed);
        crash_point!("rebuild.cleared");
        let mut free = Vec::new();
        for (index, ledger) in self.ledgers.iter().enumerate() {
            let word = self.word(index);
            if word.state() == State::Free {
                free.push((ledger.created_at_ms.load(Relaxed), index));
            } else {
                ledger.in_use.store(1, Relaxed);
                crash_point!("rebuild.marked");
                if word.has_record() {
                    self.account(self.extent(index), true);
                }
            }
        }
        free.sort_unstable();
        free.into_iter().for_each(|(_, index)| self.enqueue(index));
    }

    /// Tombstones join at the back, so the oldest is recycled first. Other entries jump the queue.
    fn enqueue(&self, index: usize) {
        let (allocator, entry, size) = (self.allocator(), &self.entries[index], self.queue.len());
        let head = allocator.queue_head.load(Relaxed) as usize % size;
        let len = allocator.queue_len.load(Relaxed) as usize % size;
        let mut position = (head + len) % size;
        if entry.key.load().is_digest || !self.word(index).cause().is_remembered() {
            position = (head + size - 1) % size;
            allocator.queue_head.store(position as u32, Relaxed);
            crash_point!("collect.jumped");
        }
        self.queue[position].store(index as u32, Relaxed);
        allocator.queue_len.store(len as u32 + 1, Relaxed);
        crash_point!("collect.counted");
        self.ledgers[index].in_use.store(0, Relaxed);
        crash_point!("collect.queued");
    }

    /// Takes a free entry and `len` bytes, or neither.
    #[inline(always)]
    pub(super) fn allocate(&self, len: u64, may_overflow: bool) -> Result<(usize, Extent)> {
        let (allocator, size) = (self.allocator(), self.queue.len());
        let queued = allocator.queue_len.load(Relaxed);
        if queued == 0 {
            return Err(error!(
                Full,
                "all {size} entries of the store {} are in use; create it with more entries",
                self.path.display()
            ));
        }
        let head = allocator.queue_head.load(Relaxed) as usize % size;
        let index = self.queue[head].load(Relaxed) as usize;
        if index >= size || self.word(index).state() != State::Free {
            return Err(self.damaged("its free queue holds an entry that is in use"));
        }
        let extent = self.find_room(len, may_overflow)?;
        allocator
            .queue_head
            .store(((head + 1) % size) as u32, Relaxed);
        crash_point!("allocate.advanced");
        allocator.queue_len.store(queued - 1, Relaxed);
        allocator.last_entry.store(index as u32, Relaxed);
        allocator.last_offset.store(extent.offset, Relaxed);
        self.ledgers[index].in_use.store(1, Relaxed);
        crash_point!("allocate.dequeued");
        self.account(extent, true);
        Ok((index, extent))
    }

    #[inline(always)]
    fn find_room(&self, len: u64, may_overflow: bool) -> Result<Extent> {
        if let Some(block) = self.first_fit(len.div_ceil(BLOCK_BYTES) as usize) {
            return Ok(Extent {
                offset: self.geometry.arena + block as u64 * BLOCK_BYTES,
                len,
            });
        }
        let wanted = self
            .allocator()
            .overflow_bytes
            .load(Relaxed)
            .saturating_add(len);
        if !may_overflow || wanted > self.geometry.limits.max_overflow {
            return Err(self.no_room(len));
        }
        // Finding this out later would make and free an entry, which wakes whoever waits for space:
        // this very writer, over and over.
        file::check_room(&self.file, len)?;
        Ok(self.take_tail(len))
    }

    fn first_fit(&self, blocks: usize) -> Option<usize> {
        if blocks == 0 {
            return Some(0);
        }
        // `start..at` is free. Each step skips a whole run of equal bits.
        let (mut start, mut at) = (0, 0);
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

    /// The blocks of an extent of the arena, clipped to it.
    pub(super) fn blocks_of(&self, extent: Extent) -> std::ops::Range<usize> {
        let first = (extent.offset.saturating_sub(self.geometry.arena) / BLOCK_BYTES) as usize;
        first..(first + extent.len.div_ceil(BLOCK_BYTES) as usize).min(self.blocks.len() * 64)
    }

    #[inline(always)]
    fn account(&self, extent: Extent, taken: bool) {
        let allocator = self.allocator();
        let mut total = &allocator.overflow_bytes;
        if !self.is_overflow(extent) {
            total = &allocator.arena_bytes;
            let std::ops::Range { start: mut at, end } = self.blocks_of(extent);
            while at < end {
                let count = (end - at).min(64 - at % 64);
                let (mask, cell) = (u64::MAX >> (64 - count) << (at % 64), &self.blocks[at / 64]);
                let blocks = cell.load(Relaxed);
                cell.store(if taken { blocks | mask } else { blocks & !mask }, Relaxed);
                crash_point!("allocate.bitmap");
                at += count;
            }
        }
        let (before, bytes) = (total.load(Relaxed), self.footprint(extent));
        total.store(
            if taken {
                before.saturating_add(bytes)
            } else {
                before.saturating_sub(bytes)
            },
            Relaxed,
        );
        let used = allocator
            .arena_bytes
            .load(Relaxed)
            .saturating_add(allocator.overflow_bytes.load(Relaxed));
        if used > allocator.high_water_bytes.load(Relaxed) {
            allocator.high_water_bytes.store(used, Relaxed);
        }
        crash_point!("allocate.accounted");
    }

    #[cold]
    fn no_room(&self, len: u64) -> Error {
        let (arena, overflow) = (
            self.geometry.arena_bytes(),
            self.geometry.limits.max_overflow,
        );
        error!(
            Full,
            "the store {} is full: {len} bytes are needed, with {} of {arena} free in its arena and \
             {} of {overflow} in its overflow; wait for readers, or create a larger store",
            self.path.display(),
            arena.saturating_sub(self.allocator().arena_bytes.load(Relaxed)),
            overflow.saturating_sub(self.allocator().overflow_bytes.load(Relaxed)),
        )
    }
}
