//! Sleeping until something in the store may have changed.
//!
//! The sleeper announces itself, looks at its condition once more, and sleeps. The waker changes
//! the condition and looks for an announcement. The two `SeqCst` fences pair: either the sleeper
//! sees the change, or the waker sees the announcement. With none, a wake-up is one load.
//!
//! A waker can be killed or stopped between its change and its wake, so nobody sleeps for longer
//! than [`WAIT_SLICE`] without looking again.

use std::num::NonZeroU32;
use std::time::Duration;

use crate::sys::records::shared_record;
use crate::sys::sync::{Acquire, AtomicU32, Relaxed, Release, SeqCst, fence};
use crate::sys::{crash_point, futex};

/// Together with the sweep interval, this bounds how long a death goes unnoticed.
pub(crate) const WAIT_SLICE: Duration = Duration::from_millis(500);

const EVERYONE: NonZeroU32 = NonZeroU32::MAX;
const SLEEPERS: u32 = 1;
const DOORBELLS: u32 = 2;
const FLAGS: u32 = SLEEPERS | DOORBELLS;

shared_record! {
    /// A futex word: the two flags, and above them a count of wake-ups.
    Signal, 4 bytes, align 4 {
        word: AtomicU32,
    }
}

/// The state of a signal when a sleeper announced itself.
#[derive(Clone, Copy)]
pub(crate) struct Ticket(u32);

impl Signal {
    /// Call this, test the condition, and only then sleep.
    #[inline]
    pub(crate) fn announce(&self) -> Ticket {
        Ticket(self.set(SLEEPERS))
    }

    /// Like [`Self::announce`], for a process that sleeps on its doorbell.
    pub(crate) fn announce_doorbell(&self) {
        self.set(DOORBELLS);
    }

    #[inline]
    fn set(&self, flag: u32) -> u32 {
        // Another sleeper's announcement serves as well, and a load leaves the cache line shared.
        // Relaxed: if it has been taken meanwhile, the ticket is out of date and the sleep returns.
        let mut word = self.word.load(Relaxed);
        if word & flag == 0 || flag == DOORBELLS {
            word = self.word.fetch_or(flag, Relaxed) | flag;
        }
        fence(SeqCst); // Pairs with the fence in `raise`.
        crash_point!("signal.announced");
        word
    }

    #[inline(always)]
    pub(crate) fn sleep(&self, ticket: Ticket, longest: Duration) {
        futex::wait(&self.word, ticket.0, EVERYONE, longest);
    }

    /// Wakes the sleepers, and returns whether there are doorbells to ring too.
    #[inline]
    pub(crate) fn raise(&self) -> bool {
        let announced = self.take_announcements();
        if announced & SLEEPERS != 0 {
            futex::wake_all(&self.word, EVERYONE);
            crash_point!("signal.woken");
        }
        announced & DOORBELLS != 0
    }

    /// Like [`Self::raise`], but leaves the waking to a caller whose sleepers are in a [`WakeGroup`].
    pub(crate) fn take_sleepers(&self) -> bool {
        self.take_announcements() & SLEEPERS != 0
    }

    #[inline]
    fn take_announcements(&self) -> u32 {
        fence(SeqCst); // Pairs with the fence in `set`.
        if self.word.load(Relaxed) & FLAGS == 0 {
            return 0;
        }

        // Clears the flags and counts one. Relaxed: the fences order everything else.
        let (Ok(before) | Err(before)) = self.word.fetch_update(Relaxed, Relaxed, |word| {
            Some((word | FLAGS).wrapping_add(1))
        });
        crash_point!("signal.cleared");
        before
    }
}

/// How many inboxes share a [`WakeGroup`]: one for each bit of a futex's set.
pub(crate) const WAKE_GROUP_SIZE: usize = 32;

shared_record! {
    /// A futex word on which several inboxes sleep, each under its own bit, so that one system call
    /// wakes all the workers of a round and no others. Each still announces on its own [`Signal`].
    WakeGroup, 4 bytes, align 4 {
        wakeups: AtomicU32,
    }
}

impl WakeGroup {
    /// Call this before announcing.
    #[inline]
    pub(crate) fn ticket(&self) -> Ticket {
        // Acquire: pairs with `wake`. A waker that this has seen cannot clear the announcement to come.
        Ticket(self.wakeups.load(Acquire))
    }

    #[inline]
    pub(crate) fn sleep(&self, ticket: Ticket, member: usize, longest: Duration) {
        let own_bit = NonZeroU32::new(1 << member).unwrap_or(EVERYONE);
        futex::wait(&self.wakeups, ticket.0, own_bit, longest);
    }

    pub(crate) fn wake(&self, members: NonZeroU32) {
        self.wakeups.fetch_add(1, Release); // Pairs with `ticket`.
        crash_point!("wake_group.counted");
        futex::wake_all(&self.wakeups, members);
        crash_point!("wake_group.woken");
    }
}
