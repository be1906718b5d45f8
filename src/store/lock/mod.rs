//! The writers' lock: short, held only within one call, and never taken by a reader. The allocator
//! and the chains can be reached only through its guard.
//!
//! Its word names the holder's slot and incarnation. It is taken by force only from the dead; a
//! stopped holder keeps it, and others give up at their deadlines. A robust pthread mutex would not
//! do, because it knows its owner by a thread id, which PID namespaces repeat.

mod allocator;
mod chains;

use std::time::Duration;

use super::format::AllocatorState;
use super::parts::{Slots, StoreFile};
use crate::error::error;
use crate::sys::crash_point;
use crate::sys::records::Record;
use crate::sys::sync::{Acquire, Relaxed, Release};
use crate::{Deadline, Result};
pub(crate) use allocator::Regions;
pub(super) use allocator::{Allocation, Allocator, AllocatorHints, AllocatorRecords};
pub(super) use chains::Chains;

/// A holder's death raises no signal, so a waiter checks on it this often.
const PROBE_INTERVAL: Duration = Duration::from_millis(20);

/// The lock's word: the holder's slot in bits 0–15, and above them its incarnation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct LockWord(u64);

impl LockWord {
    const UNLOCKED: Self = Self(0);

    #[inline]
    pub(super) fn held_by(slot: usize, incarnation: u64) -> Self {
        Self(incarnation << 16 | slot as u64)
    }

    fn slot(self) -> usize {
        self.0 as usize & 0xffff
    }

    fn incarnation(self) -> u64 {
        self.0 >> 16
    }
}

pub(super) struct WritersLock {
    state: Record<AllocatorState>,
    allocator: Allocator,
    chains: Chains,
    slots: Slots,
    file: StoreFile,
}

impl WritersLock {
    pub(super) fn new(allocator: Allocator, chains: Chains, slots: Slots, file: StoreFile) -> Self {
        Self {
            state: allocator.state.clone(),
            allocator,
            chains,
            slots,
            file,
        }
    }

    /// Queues every entry of a new store as free. Exclusive access stands in for the lock.
    pub(super) fn initialize(&mut self) {
        self.allocator.rebuild();
    }

    /// What can be learnt of the allocator without the lock.
    #[inline]
    pub(super) fn hints(&self) -> AllocatorHints<'_> {
        self.allocator.hints()
    }

    #[inline]
    pub(super) fn acquire(&self, me: LockWord, deadline: Deadline) -> Result<Guard<'_>> {
        if !self.take_from(LockWord::UNLOCKED, me) {
            self.acquire_contended(me, deadline)?;
        }
        Ok(Guard(self))
    }

    #[inline]
    fn take_from(&self, holder: LockWord, me: LockWord) -> bool {
        // Acquire: pairs with the release in `Guard::drop`. A dead holder's writes are ordered by
        // the kernel's release of its file lock instead.
        let lock = &self.state.lock;
        let taken = lock.compare_exchange(holder.0, me.0, Acquire, Relaxed);
        if taken.is_ok() {
            crash_point!("lock.taken");
        }
        taken.is_ok()
    }

    #[cold]
    fn acquire_contended(&self, me: LockWord, deadline: Deadline) -> Result<()> {
        loop {
            let ticket = self.state.unlocked.announce();
            let holder = LockWord(self.state.lock.load(Relaxed)); // Confirmed by the swap.
            let is_unlocked = holder == LockWord::UNLOCKED;

            if is_unlocked || !self.slots.is_alive(holder.slot(), holder.incarnation()) {
                if !self.take_from(holder, me) {
                    continue;
                }
                // A dead holder may have stopped anywhere in the allocator.
                if !is_unlocked {
                    self.allocator.rebuild();
                }
                return Ok(());
            }

            self.file.check_present()?;
            let Some(slice) = deadline.slice(PROBE_INTERVAL) else {
                return Err(error!(
                    TimedOut,
                    "timed out waiting for the writer in slot {} to unlock the store; it may be stopped",
                    holder.slot()
                ));
            };
            self.state.unlocked.sleep(ticket, slice);
        }
    }
}

/// Holds the lock until it is dropped.
pub(super) struct Guard<'a>(&'a WritersLock);

impl Guard<'_> {
    #[inline]
    pub(super) fn allocator(&self) -> &Allocator {
        &self.0.allocator
    }

    #[inline]
    pub(super) fn chains(&self) -> &Chains {
        &self.0.chains
    }
}

impl Drop for Guard<'_> {
    #[inline]
    fn drop(&mut self) {
        let state = &*self.0.state;
        state.lock.store(LockWord::UNLOCKED.0, Release); // Pairs with the acquire in `take_from`.
        crash_point!("lock.released");
        state.unlocked.raise();
    }
}
