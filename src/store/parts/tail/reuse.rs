//! Using the tail's offsets again, on a file system that limits a file's length: 16 TiB on ext4.
//!
//! The records say which ranges are in use. Two steps happen beside them, and a process can be
//! stopped in either for any time, so each holds a lock on its range that dies with the process:
//!
//! - A taker locks a gap exclusively, sees that it is still a gap, and records it.
//! - A puncher takes a shared lock, sees that its record is still there, and punches.
//!
//! Nobody waits for these locks. A taker tries the next gap, and a puncher leaves the blocks.

use std::ops::Range;

use super::{Extent, Padding, Tail};
use crate::Result;
use crate::store::format::{INLINE_OUTCOME_BYTES, Inbox, InboxWord, Phase, State};
use crate::store::parts::{Entries, StoreFile};
use crate::sys::liveness::{LivenessLock, Mode};
use crate::sys::records::Records;
use crate::sys::sync::Relaxed;

/// A range is locked this far above its offset, clear of the bytes of slots and of workers' ids.
const LOCK_OFFSET: u64 = 1 << 40;

#[derive(Clone)]
pub(crate) struct Reuse {
    pub(crate) entries: Entries,
    pub(crate) inboxes: Records<Inbox>,
    pub(crate) file: StoreFile,
}

impl Reuse {
    /// The first gap that has `len` bytes, in whole units, and its lock.
    pub(super) fn take(
        &self,
        tail: &Tail,
        len: u64,
        unit: u64,
    ) -> Result<(Range<u64>, LivenessLock)> {
        let len = len.next_multiple_of(unit);
        let mut from = tail.start;
        loop {
            let gap = self.first_gap(tail, from, len, unit);
            if let Some(lock) = self.try_lock(&gap, Mode::Exclusive)?
                && self.first_gap(tail, gap.start, len, unit) == gap
            {
                return Ok((gap, lock));
            }
            from = gap.end;
        }
    }

    /// `None` if a taker is looking at the range, or no lock can be had.
    pub(super) fn keep_from_takers(&self, range: &Range<u64>) -> Option<LivenessLock> {
        self.try_lock(range, Mode::Shared).ok()?
    }

    fn try_lock(&self, range: &Range<u64>, mode: Mode) -> Result<Option<LivenessLock>> {
        let bytes = range.start.saturating_add(LOCK_OFFSET)..range.end.saturating_add(LOCK_OFFSET);
        let (lock, is_locked) = LivenessLock::take(self.file.as_file(), |locker| {
            locker.try_lock_range(bytes, mode)
        })?;
        Ok(is_locked.then_some(lock))
    }

    fn first_gap(&self, tail: &Tail, from: u64, len: u64, unit: u64) -> Range<u64> {
        let ranges = self
            .recorded()
            .map(|(extent, padding)| tail.range_of(extent, padding));
        let mut used = Vec::from_iter(ranges.filter(|range| !range.is_empty()));
        used.sort_unstable_by_key(|range| range.start);

        let aligned = |offset: u64| offset.checked_next_multiple_of(unit).unwrap_or(u64::MAX);
        let mut start = aligned(from);
        for range in used {
            if range.start < start.saturating_add(len) {
                start = start.max(aligned(range.end));
            }
        }
        start..start.saturating_add(len)
    }

    /// Every entry's extent, and every long outcome's. A record that changes meanwhile may be read
    /// torn, which is harmless: the old range has been given up, and the new one is locked.
    fn recorded(&self) -> impl Iterator<Item = (Extent, Padding)> {
        let entries = &self.entries;
        let has_bytes = |index: &usize| {
            let word = entries.word(*index);
            word.state() != State::Free && word.has_record()
        };
        let of_entries = (0..entries.len())
            .filter(has_bytes)
            .map(|index| (entries.extent(index), entries.padding(index)));

        // Relaxed: the kernel orders a record before the release of its taker's lock.
        let of_outcomes = self.inboxes.iter().filter_map(|inbox| {
            let has_task = InboxWord(inbox.word.load(Relaxed)).phase() != Phase::Idle;
            let extent = Extent {
                offset: inbox.outcome_offset.load(Relaxed),
                len: inbox.outcome_len.load(Relaxed),
            };
            let padding = Padding(inbox.outcome_padding.load(Relaxed));
            (has_task && extent.len > INLINE_OUTCOME_BYTES as u64).then_some((extent, padding))
        });
        of_entries.chain(of_outcomes)
    }
}
