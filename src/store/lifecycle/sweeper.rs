//! Finding the dead and the expired. There is no daemon: the store's users take turns.
//!
//! Every step can be repeated, and run by several processes at once, so a sweeper that is killed
//! or stopped needs no recovering: the slot stays dirty, and the next sweep starts again.

use std::time::Duration;

use super::settler::Settler;
use crate::store::format::{Cause, EntryWord, SlotWord, State};
use crate::sys::clock::Clock;
use crate::sys::crash_point;
use crate::sys::liveness::{LivenessLock, Mode};
use crate::sys::sync::Relaxed;

/// A sweep makes a system call per attached handle, so the whole host does one per interval. With
/// `WAIT_SLICE`, this keeps the promise that a death is noticed within a second.
const SWEEP_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub(crate) struct Sweeper<'a> {
    settler: Settler<'a>,
    clock: Clock,
}

impl<'a> Sweeper<'a> {
    #[inline]
    pub(crate) fn new(settler: Settler<'a>, clock: Clock) -> Self {
        Self { settler, clock }
    }

    /// Sweeps unless somebody has just done so.
    #[inline]
    pub(crate) fn sweep_if_due(self) {
        self.sweep_if_older(SWEEP_INTERVAL);
    }

    /// Sweeps unless somebody has within `interval`. Returns whether it did.
    #[inline]
    pub(crate) fn sweep_if_older(self, interval: Duration) -> bool {
        let file = &self.settler.store.file;
        let is_due = file.claim_sweep(self.clock.now_ms(), interval);
        if is_due {
            self.sweep();
        }
        is_due
    }

    #[cold]
    pub(crate) fn sweep(self) {
        let store = self.settler.store;
        store.notice_removal();

        for slot in store.probe_files.unproven(store.slots.used()) {
            if store.slots.word(slot).has(SlotWord::DIRTY) && !store.slots.is_locked(slot) {
                self.reap(slot);
            }
        }
        store.owners.recount_dead();

        self.settle_all();
    }

    /// Undoes all that the dead handle in `slot` has left.
    fn reap(self, slot: usize) {
        let store = self.settler.store;

        // The shared lock lets other reapers in, but keeps a new owner out until the slowest has
        // finished. Merely probing would let a stopped reaper resume and clear that owner's bits.
        let locked = LivenessLock::take(store.file.as_file(), |locker| {
            locker.try_lock(slot as u64, Mode::Shared)
        });
        let Ok((_lock, true)) = locked else { return };
        crash_point!("reap.locked");
        let word = store.slots.word(slot);
        if !word.has(SlotWord::DIRTY) {
            return;
        }

        if word.has(SlotWord::WRITER) {
            self.disown_work(slot, Cause::WriterDied);

            // What it published stays for its readers, unless a successor uses the key again.
            for index in 0..store.entries.len() {
                store
                    .entries
                    .note_publisher_died(index, slot, word.incarnation());
            }
        }
        store.shut_inbox(slot);
        self.clear_holds(slot);
        store.bells.remove(slot);
        store.probe_files.remove_if_unused(slot);
        store.slots.mark_reaped(slot);

        // Any waiter may have been relying on a dead owner.
        if word.has(SlotWord::OWNS) {
            store.owners.recount_dead();
            store.wake_everyone();
        }
    }

    fn clear_holds(self, slot: usize) {
        let store = self.settler.store;
        for index in 0..store.entries.len() {
            if !store.entries.has_holder(index, slot) {
                continue;
            }
            // Of several reapers, only one finds the bit still set.
            let was_set = store.entries.clear_holder(index, slot);
            if was_set {
                store.totals.reclaimed.fetch_add(1, Relaxed); // A statistic.
                crash_point!("reap.counted");
                self.settler.settle(index);
            }
        }
    }

    /// Ends what cannot go on without the writer in `slot`: its unpublished entries, its leases and
    /// its tasks. The caller is that writer, or holds its slot against reuse.
    pub(crate) fn disown_work(self, slot: usize, cause: Cause) {
        let store = self.settler.store;
        for index in 0..store.entries.len() {
            self.disown_entry(index, slot, cause);
        }

        for inbox in store.slots.used() {
            let was_its_task = store.inboxes.orphan_task(inbox, slot);
            if was_its_task {
                store.wake_workers(&[inbox]);
            }
        }
    }

    fn disown_entry(self, index: usize, slot: usize, cause: Cause) {
        loop {
            let word = self.settler.store.entries.word(index);
            let cause = match word.state() {
                _ if word.writer() != slot => return,
                // Its record is half written, which this cause tells everyone.
                State::Init => Cause::Blank,
                State::Reserved => cause,
                State::Live if word.has(EntryWord::BOUND) => cause,
                _ => return,
            };
            if self.settler.close(index, word, cause) {
                return;
            }
        }
    }

    /// Expires what is due, and finishes whatever a kill left between two steps.
    fn settle_all(self) {
        let store = self.settler.store;
        let now_ms = self.clock.now_ms();
        for index in 0..store.entries.len() {
            let word = store.entries.word(index);
            match word.state() {
                // The allocator checks an offer under its lock.
                State::Free if store.lock.hints().is_in_use(index) => store.freed.offer(index),
                State::Free | State::Init => {}
                _ if word.is_open() && store.entries.is_expired(index, now_ms) => {
                    self.settler.close(index, word, Cause::Expired);
                }
                _ => self.settler.settle(index),
            }
        }
    }
}
