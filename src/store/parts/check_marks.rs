//! Marks that say that some process has found an archive well formed, so that others need not look.
//!
//! They form a cache, with a cell in the spare bytes of each slot. A mark is the time of the check
//! and 128 bits made of that time and of what was checked. Anyone overwrites any cell at any time,
//! and none is ever cleared. A cell that is torn, stale or half written by a killed process matches
//! no hash, so the worst that can happen is another check.

use std::ops::Range;

use super::slots::Slots;
use crate::store::format::CheckMark;
use crate::sys::build_id::wide_hash;
use crate::sys::crash_point;
use crate::sys::sync::Relaxed;

/// Far too short for an entry's generation to come round again.
const LIFETIME_MS: u64 = 60_000;

/// What was checked and how, as a hash.
pub(crate) struct Subject([u64; 2]);

impl Subject {
    #[inline]
    pub(crate) fn new(description: &[u64]) -> Self {
        Self(wide_hash(description))
    }

    /// The time is in both halves, so that neither holds beside the time of another check.
    fn proof(&self, checked_at_ms: u64) -> [u64; 2] {
        self.0.map(|half| half ^ checked_at_ms)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct CheckMarks<'a>(pub(crate) &'a Slots);

// Relaxed throughout: a mark publishes no memory. Its reader has acquired the bytes by its own pin.
impl<'a> CheckMarks<'a> {
    /// Whether `subject` has passed its check since the handle in `slot` was attached. An earlier
    /// mark counts for nothing, as the file may have been damaged at rest in between.
    #[inline]
    pub(crate) fn has(self, subject: &Subject, slot: usize, now_ms: u64) -> bool {
        let attached_at_ms = self.0.record(slot).attached_at_ms.load(Relaxed);
        let oldest_ms = attached_at_ms.max(now_ms.saturating_sub(LIFETIME_MS));

        self.cells_of(subject).any(|slot| {
            let mark = self.cell(slot);
            let checked_at_ms = mark.checked_at_ms.load(Relaxed);
            let proof = mark.proof.each_ref().map(|half| half.load(Relaxed));
            oldest_ms < checked_at_ms
                && checked_at_ms <= now_ms
                && proof == subject.proof(checked_at_ms)
        })
    }

    /// Says that `subject` has just passed its check.
    pub(crate) fn add(self, subject: &Subject, now_ms: u64) {
        let cells = self.cells_of(subject).map(|slot| self.cell(slot));
        let Some(oldest) = cells.min_by_key(|mark| mark.checked_at_ms.load(Relaxed)) else {
            return;
        };

        oldest.checked_at_ms.store(now_ms, Relaxed);
        for (cell, half) in oldest.proof.iter().zip(subject.proof(now_ms)) {
            cell.store(half, Relaxed);
            crash_point!("check_mark.written");
        }
    }

    /// There are two, so that two stages of one plan seldom keep replacing each other's marks.
    fn cells_of(self, subject: &Subject) -> Range<usize> {
        let first = subject.0[0] as usize % self.0.len();
        first..first + 2
    }

    fn cell(self, slot: usize) -> &'a CheckMark {
        &self.0.record(slot % self.0.len()).check_mark
    }
}
