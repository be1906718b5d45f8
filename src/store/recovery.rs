//! Finding the dead and the expired. There is no daemon: the store's users take turns.
//!
//! Every step can be repeated, and run by several processes at once, so a recoverer that is killed
//! or stopped needs no recovering: the slot stays dirty, and the next sweep starts again.

use std::time::Duration;

use super::segment::Segment;
use super::word::{Cause, SlotWord, State, Word};
use crate::sys::clock::Clock;
use crate::sys::liveness::{self, Life, Mode};
use crate::sys::sync::{Relaxed, Release};
use crate::sys::{crash_point, file};

/// A sweep makes a system call per attached handle, so the whole host does one per interval.
const SWEEP_INTERVAL: Duration = Duration::from_millis(250);

impl Segment {
    #[inline]
    pub(super) fn sweep_if_due(&self, clock: Clock) {
        self.sweep_if_older(clock, SWEEP_INTERVAL);
    }

    /// Returns whether it swept.
    #[inline]
    pub(super) fn sweep_if_older(&self, clock: Clock, interval: Duration) -> bool {
        // Relaxed: this only spreads the work. Two sweeps at once are harmless.
        let swept_at = &self.status().swept_at_ms;
        let (then, now) = (swept_at.load(Relaxed), clock.now_ms());
        let due = now.abs_diff(then) >= interval.as_millis() as u64
            && swept_at
                .compare_exchange(then, now, Relaxed, Relaxed)
                .is_ok();
        if due {
            crash_point!("sweep.claimed");
            self.sweep(clock);
        }
        due
    }

    #[cold]
    pub(super) fn sweep(&self, clock: Clock) {
        self.notice_removal();
        for slot in self.used_slots() {
            if self.slot_word(slot).has(SlotWord::DIRTY)
                && !liveness::is_held(&self.file, slot as u64)
            {
                self.reap(slot);
            }
        }
        self.recount_dead_owners();
        self.settle_all(clock.now_ms());
    }

    /// If the file has lost its name, says so to everyone.
    pub(super) fn notice_removal(&self) {
        // Relaxed: see `check_present`.
        if file::is_unlinked(&self.file) && self.status().removed.swap(1, Relaxed) == 0 {
            crash_point!("remove.flagged");
            self.wake_everyone();
            self.used_slots().for_each(|slot| self.remove_bell(slot));
        }
    }

    fn wake_everyone(&self) {
        (0..self.buckets.len()).for_each(|bucket| self.wake_bucket(bucket));
        self.used_slots().for_each(|slot| self.wake_worker(slot));
        self.status().space.raise();
    }

    fn reap(&self, slot: usize) {
        // The shared lock lets other reapers in, but keeps a new owner out until the slowest has
        // finished. Merely probing would let a stopped reaper resume and clear that owner's bits.
        let lock = Life::begin(&self.file, |locker| {
            locker.try_lock(slot as u64, Mode::Shared)
        });
        let Ok((_lock, true)) = lock else { return };
        crash_point!("reap.locked");
        let word = self.slot_word(slot);
        if !word.has(SlotWord::DIRTY) {
            return;
        }
        if word.has(SlotWord::WRITER) {
            self.disown_work(slot, Cause::WriterDied);
        }
        self.shut_inbox(slot);
        for index in 0..self.entries.len() {
            // Relaxed: only the dead slot could have set the bit.
            let held = self.bits(index)[slot / 64].holders.load(Relaxed) >> (slot % 64) & 1 != 0;
            if held && self.clear_holder(index, slot) {
                self.totals().reclaimed.fetch_add(1, Relaxed); // A statistic.
                crash_point!("reap.counted");
                self.settle(index);
            }
        }
        self.remove_bell(slot);
        // Release: pairs with `slot_word` in the next to attach.
        self.slots[slot].word.fetch_and(!SlotWord::DIRTY, Release);
        crash_point!("reap.clean");
        if word.has(SlotWord::OWNS) {
            self.recount_dead_owners();
            self.wake_everyone();
        }
    }

    /// Ends what cannot go on without the writer in `slot`: its unpublished entries, its leases and
    /// its tasks. The caller is that writer, or holds its slot against reuse.
    pub(super) fn disown_work(&self, slot: usize, cause: Cause) {
        for index in 0..self.entries.len() {
            loop {
                let word = self.word(index);
                let cause = match word.state() {
                    _ if word.writer() != slot => break,
                    State::Init => Cause::Blank,
                    State::Reserved => cause,
                    State::Live if word.has(Word::BOUND) => cause,
                    _ => break,
                };
                if self.close(index, word, cause) {
                    break;
                }
            }
        }
        self.used_slots()
            .for_each(|inbox| self.orphan_task(inbox, slot));
    }

    /// Expires what is due, and finishes whatever a kill left between two steps.
    fn settle_all(&self, now_ms: u64) {
        for (index, ledger) in self.ledgers.iter().enumerate() {
            let word = self.word(index);
            match word.state() {
                // Relaxed: the allocator checks an offer under its lock.
                State::Free if ledger.in_use.load(Relaxed) != 0 => self.offer(index),
                State::Free | State::Init => {}
                _ if word.is_open() && self.is_expired(index, now_ms) => {
                    self.close(index, word, Cause::Expired);
                }
                _ => self.settle(index),
            }
        }
    }
}
