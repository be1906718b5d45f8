//! The store's invariants, as code.
//!
//! It runs under the writers' lock, so records, chains and the allocator stand still, and relaxed
//! loads suffice. Readers go on, but they only move entries towards FREE and set their own bits.

use std::sync::Arc;

use super::attachment::{Attachment, Purpose};
use super::geometry::BLOCK_BYTES;
use super::segment::Segment;
use super::table::mark_of;
use super::word::{SlotWord, State, Word};
use crate::sys::file;
use crate::sys::sync::{Acquire, Relaxed, fence};
use crate::{Deadline, Result};

pub(super) fn check(segment: &Arc<Segment>, deadline: Deadline) -> Result<()> {
    let attachment = Attachment::new(segment, Purpose::Writer)?;
    segment.sweep(attachment.clock);
    let _lock = attachment.lock(deadline)?;
    let file_len = file::metadata(&segment.file)?.len();
    segment
        .check_chains()
        .and_then(|()| {
            (0..segment.entries.len()).try_for_each(|index| segment.check_entry(index, file_len))
        })
        .and_then(|()| segment.check_queue())
        .and_then(|()| segment.check_memory())
        .map_err(|what| segment.damaged(&what))
}

type Verdict = std::result::Result<(), String>;

macro_rules! require {
    ($holds:expr, $($otherwise:tt)*) => {
        let holds: bool = $holds;
        if !holds {
            return Err(format!($($otherwise)*));
        }
    };
}

impl Segment {
    /// Every chain ends, holds only its own keys, and every published entry is in one.
    fn check_chains(&self) -> Verdict {
        let mut linked = vec![false; self.entries.len()];
        for (number, bucket) in self.buckets.iter().enumerate() {
            let mut link = bucket.head.load(Relaxed) as usize;
            while let Some(index) = link.checked_sub(1) {
                require!(index < linked.len(), "bucket {number} links past the table");
                require!(
                    !std::mem::replace(&mut linked[index], true),
                    "entry {index} is linked twice"
                );
                let entry = &self.entries[index];
                let at_home = self.bucket_of(entry.key.load()) == number;
                require!(
                    at_home && self.ledgers[index].bucket.load(Relaxed) as usize == number + 1,
                    "entry {index} is in the wrong chain"
                );
                let mark = mark_of(entry.key.load());
                require!(
                    entry.mark.load(Relaxed) == mark && bucket.marks.load(Relaxed) & mark != 0,
                    "entry {index} is not marked in its bucket"
                );
                link = entry.next.load(Relaxed) as usize;
            }
        }
        for (index, linked) in linked.into_iter().enumerate() {
            require!(
                linked || self.word(index).state() != State::Live,
                "entry {index} is in no chain"
            );
        }
        Ok(())
    }

    fn check_entry(&self, index: usize, file_len: u64) -> Verdict {
        for slot in self.holder_slots(index) {
            require!(
                slot < self.slots.len(),
                "entry {index} is held by slot {slot}, which does not exist"
            );
            // The holder may have let go and detached since its bit was read.
            let before = self.slot_word(slot);
            let still_held = self.holder_slots(index).any(|holder| holder == slot);
            fence(Acquire); // Pairs with the release in `take_slot`, through the pinner's fence.
            let stray =
                still_held && !before.has(SlotWord::DIRTY) && self.slot_word(slot) == before;
            require!(
                !stray,
                "entry {index} is held by slot {slot}, which is not attached"
            );
        }
        let (word, extent) = (self.word(index), self.extent(index));
        if word.state() == State::Free {
            return Ok(());
        }
        require!(
            self.ledgers[index].in_use.load(Relaxed) != 0,
            "entry {index} is in use but counted as free"
        );
        if !word.has_record() {
            return Ok(());
        }
        let end = extent.offset.saturating_add(extent.len);
        let in_arena = extent.offset >= self.geometry.arena && end <= self.geometry.tail;
        let handed_out = self
            .geometry
            .tail
            .saturating_add(self.totals().tail_bytes.load(Relaxed));
        let in_tail = self.is_overflow(extent) && end <= handed_out;
        require!(
            (in_arena || in_tail) && extent.offset.is_multiple_of(BLOCK_BYTES),
            "entry {index} is out of bounds"
        );
        // The file may have grown since it was measured.
        let backed =
            end <= file_len || file::metadata(&self.file).is_ok_and(|file| end <= file.len());
        require!(
            backed || word.state() != State::Live,
            "entry {index} runs past the end of the file"
        );
        let plan = (self.plans[index].load(Relaxed) as usize).checked_sub(1);
        require!(
            plan.is_some() == word.has(Word::ROUND),
            "entry {index} has the wrong plan link"
        );
        if let Some(plan) = plan {
            require!(
                self.is_published_plan(plan) || self.word(index).state() == State::Free,
                "round {index} has lost its plan"
            );
        }
        Ok(())
    }

    /// The queue holds each entry that is not in use, once.
    fn check_queue(&self) -> Verdict {
        let (allocator, size) = (self.allocator(), self.queue.len());
        let (head, len) = (
            allocator.queue_head.load(Relaxed) as usize,
            allocator.queue_len.load(Relaxed) as usize,
        );
        let mut queued: Vec<_> = (0..len.min(size + 1))
            .map(|at| self.queue[(head + at) % size].load(Relaxed) as usize)
            .collect();
        queued.sort_unstable();
        let unused = (0..size).filter(|index| self.ledgers[*index].in_use.load(Relaxed) == 0);
        require!(
            unused.eq(queued),
            "the free queue does not match the entries"
        );
        Ok(())
    }

    /// No two entries overlap, and the allocator counts their bytes and no others.
    fn check_memory(&self) -> Verdict {
        let mut blocks = vec![0_u64; self.blocks.len()];
        let (mut arena_bytes, mut overflow_bytes) = (0_u64, 0_u64);
        for (index, ledger) in self.ledgers.iter().enumerate() {
            let extent = self.extent(index);
            if ledger.in_use.load(Relaxed) == 0 || !self.word(index).has_record() {
                continue;
            }
            if self.is_overflow(extent) {
                overflow_bytes = overflow_bytes.saturating_add(self.footprint(extent));
                continue;
            }
            arena_bytes = arena_bytes.saturating_add(self.footprint(extent));
            for block in self.blocks_of(extent) {
                require!(
                    blocks[block / 64] >> (block % 64) & 1 == 0,
                    "entry {index} overlaps another"
                );
                blocks[block / 64] |= 1 << (block % 64);
            }
        }
        let allocator = self.allocator();
        require!(
            self.blocks.iter().map(|cell| cell.load(Relaxed)).eq(blocks),
            "the arena's bitmap does not match the entries"
        );
        let counted = (
            allocator.arena_bytes.load(Relaxed),
            allocator.overflow_bytes.load(Relaxed),
        );
        require!(
            counted == (arena_bytes, overflow_bytes),
            "the byte totals do not match the entries"
        );
        Ok(())
    }
}
