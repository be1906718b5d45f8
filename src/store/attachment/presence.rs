//! One attached handle, as its own process sees it.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::attach::{Pace, Purpose, take_slot};
use crate::store::format::Cause;
use crate::store::lifecycle::{Backlog, Holder, Settler, Sweeper};
use crate::store::lock::{Guard, LockWord};
use crate::store::mapped::MappedStore;
use crate::store::parts::Arena;
use crate::sys::bell::Bell;
use crate::sys::build_id::Program;
use crate::sys::clock::{Clock, Throttle};
use crate::sys::fork::ForkGuard;
use crate::sys::liveness::LivenessLock;
use crate::{Deadline, Result};

/// Publishes that are less than this apart are a burst.
const BURST_PAUSE: Duration = Duration::from_micros(5);
/// In a burst, a publish this soon after the file's deletion may succeed, as it would have before it.
const REMOVAL_LAG: Duration = Duration::from_micros(100);

/// Shared by a handle and everything that came from it, so the slot is kept until the last goes.
///
/// The fields that every acquire reads come first, and `repr(C)` keeps them together.
#[repr(C)]
pub(crate) struct Attachment {
    pub(in crate::store) store: Arc<MappedStore>,
    pub(in crate::store) clock: Clock,
    pub(super) holder: Holder,
    pub(in crate::store) bell: OnceLock<Bell>,
    liveness: LivenessLock,
    /// The program in whose name it shares the checks of typed values, if it does.
    pub(super) marking_program: Option<Program>,
    pub(super) incarnation: u64,
    pub(super) purpose: Purpose,
    /// Only a writer has one.
    pub(super) writable_arena: Option<Arena>,
    removal_checks: Throttle,
}

impl Attachment {
    pub(in crate::store) fn new(store: &Arc<MappedStore>, purpose: Purpose) -> Result<Arc<Self>> {
        let clock = Clock::new()?;
        let sweeper = Sweeper::new(Settler::new(store, None), clock);
        sweeper.sweep_if_due();
        store.file.check_present()?;

        // Whatever can fail comes before the slot.
        let writable_arena = match purpose {
            Purpose::Writer(_) => Some(store.map_writable_arena()?),
            Purpose::Reader | Purpose::Worker(_) => None,
        };
        let backlog = match purpose {
            Purpose::Writer(Pace::Stepwise) => Some(Backlog::new(clock)),
            _ => None,
        };
        // After a loss of power, a disk could have kept a mark but not the bytes that it is about.
        let marking_program = Program::current().filter(|_| store.is_in_memory);
        let taken = take_slot(store, sweeper, purpose)?;
        store.slots.note_attached(taken.slot, clock.now_ms());

        Ok(Arc::new(Self {
            store: Arc::clone(store),
            clock,
            holder: Holder::new(store, taken.slot, backlog),
            bell: OnceLock::new(),
            liveness: taken.lock,
            marking_program,
            incarnation: taken.incarnation,
            purpose,
            writable_arena,
            removal_checks: Throttle::default(),
        }))
    }

    #[inline]
    pub(in crate::store) fn slot(&self) -> usize {
        self.holder.slot()
    }

    #[inline]
    pub(in crate::store) fn settler(&self) -> Settler<'_> {
        Settler::new(&self.store, Some(&self.holder))
    }

    #[inline]
    pub(in crate::store) fn sweeper(&self) -> Sweeper<'_> {
        Sweeper::new(self.settler(), self.clock)
    }

    #[inline]
    pub(in crate::store) fn lock(&self, deadline: Deadline) -> Result<Guard<'_>> {
        let me = LockWord::held_by(self.slot(), self.incarnation);
        self.store.lock.acquire(me, deadline)
    }

    /// Whether this handle has freed memory that it has yet to return.
    #[cfg(feature = "dispatch")]
    pub(in crate::store) fn has_backlog(&self) -> bool {
        let backlog = self.holder.backlog();
        backlog.is_some_and(|backlog| !backlog.is_empty())
    }

    #[inline]
    pub(in crate::store) fn fork_guard(&self) -> &ForkGuard {
        &self.liveness.fork
    }

    /// Fails in a forked child. Every public method starts here.
    #[inline]
    pub(crate) fn check_process(&self) -> Result<()> {
        self.fork_guard().check()
    }

    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.fork_guard().inherited()
    }

    /// Fails once the store is known to have been removed.
    #[inline]
    pub(crate) fn check_present(&self) -> Result<()> {
        self.store.file.check_present()
    }

    /// Fails if the file has been deleted, unless this handle has only just looked. The system
    /// call costs more than all the rest of a small publish.
    #[inline]
    pub(in crate::store) fn look_for_removal(&self) -> Result<()> {
        let look = || self.store.notice_removal();
        self.removal_checks.run(BURST_PAUSE, REMOVAL_LAG, look);
        self.check_present()
    }

    /// Sweeps for the dead and the expired, unless somebody has just done so.
    #[inline]
    pub(crate) fn sweep_if_due(&self) {
        self.sweeper().sweep_if_due();
    }

    /// Arms the doorbell for a bucket, or just for inboxes. False if the handle has none.
    #[inline]
    pub(crate) fn arm(&self, bucket: Option<usize>) -> bool {
        if self.bell.get().is_none() {
            return false;
        }
        self.store.bells.arm(self.slot(), bucket);
        if let Some(bucket) = bucket {
            self.store.table.signal(bucket).announce_doorbell();
        }
        true
    }

    pub(crate) fn ring_self(&self) {
        self.store.bells.ring(self.slot());
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        if self.is_inherited() {
            return;
        }
        let slot = self.slot();

        // Pins keep the attachment alive, so only the backlog can still hold an entry.
        match self.purpose {
            Purpose::Reader => {}
            Purpose::Writer(_) => {
                self.sweeper().disown_work(slot, Cause::LeaseEnded);
                while self.settler().reclaim_some() {}
            }
            Purpose::Worker(_) => self.store.shut_inbox(slot),
        }

        if self.bell.get().is_some() {
            self.store.bells.remove(slot);
        }
        self.liveness.end_repetition();
        self.store.probe_files.remove_if_unused(slot);
        self.store.slots.vacate(slot);
    }
}

impl std::fmt::Debug for Attachment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "slot {} of {:?}", self.slot(), self.store)
    }
}
