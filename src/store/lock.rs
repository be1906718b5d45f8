//! The writers' lock: short, held only within one call, and never taken by a reader.
//!
//! Its word names the holder's slot and incarnation. It is taken by force only from the dead; a
//! stopped holder keeps it, and others give up at their deadlines. A robust pthread mutex would not
//! do, because it knows its owner by a thread id, which PID namespaces repeat.

use std::time::Duration;

use super::attachment::Attachment;
use super::segment::Segment;
use super::word::SlotWord;
use crate::error::error;
use crate::sys::sync::{Acquire, Relaxed, Release};
use crate::sys::{crash_point, liveness};
use crate::{Deadline, Result};

/// A holder's death raises no signal, so a waiter checks on it this often.
const PROBE_INTERVAL: Duration = Duration::from_millis(20);

pub(super) struct Locked<'a>(&'a Segment);

impl Attachment {
    #[inline]
    pub(super) fn lock(&self, deadline: Deadline) -> Result<Locked<'_>> {
        if !self.take_lock_from(0) {
            self.lock_contended(deadline)?;
        }
        Ok(Locked(&self.segment))
    }

    fn take_lock_from(&self, holder: u64) -> bool {
        let token = self.incarnation << 16 | self.slot as u64;
        // Acquire: pairs with the release in `Locked::drop`. A dead holder's writes are ordered by
        // the kernel's release of its file lock instead.
        let lock = &self.segment.allocator().lock;
        let taken = lock
            .compare_exchange(holder, token, Acquire, Relaxed)
            .is_ok();
        if taken {
            crash_point!("lock.taken");
        }
        taken
    }

    #[cold]
    fn lock_contended(&self, deadline: Deadline) -> Result<()> {
        let (segment, allocator) = (&*self.segment, self.segment.allocator());
        loop {
            let ticket = allocator.unlocked.announce();
            let holder = allocator.lock.load(Relaxed); // Confirmed by the swap.
            if holder == 0 || !segment.is_alive(holder as usize & 0xffff, holder >> 16) {
                if !self.take_lock_from(holder) {
                    continue;
                }
                if holder != 0 {
                    segment.rebuild_allocator();
                }
                return Ok(());
            }
            segment.check_present()?;
            let Some(slice) = deadline.slice(PROBE_INTERVAL) else {
                return Err(error!(
                    TimedOut,
                    "timed out waiting for the writer in slot {} to unlock the store; it may be stopped",
                    holder & 0xffff
                ));
            };
            allocator.unlocked.sleep(ticket, slice);
        }
    }
}

impl Segment {
    /// False only for the dead and the detached. One of those can seem alive for a moment, while
    /// another process tries its slot.
    pub(super) fn is_alive(&self, slot: usize, incarnation: u64) -> bool {
        slot < self.slots.len() && liveness::is_held(&self.file, slot as u64) && {
            let word = self.slot_word(slot);
            word.has(SlotWord::DIRTY) && word.incarnation() == incarnation
        }
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        let allocator = self.0.allocator();
        allocator.lock.store(0, Release); // Pairs with the acquire in `take_lock_from`.
        crash_point!("lock.released");
        allocator.unlocked.raise();
    }
}
