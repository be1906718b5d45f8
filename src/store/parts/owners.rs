//! Owners: writers whose death ends the waits for keys that they had not even reserved.
//!
//! Ownership is two flags in the slot's word. A clean detach clears them and a reaper does not, so
//! a clean slot with a flag is the record of a dead owner, until a successor clears it.

use super::file::StoreFile;
use super::slots::Slots;
use crate::store::format::SlotWord;
use crate::sys::crash_point;
use crate::sys::sync::{Relaxed, Release};
use crate::{Key, Session};

pub(crate) struct Owners {
    slots: Slots,
    file: StoreFile,
}

struct Owner {
    slot: usize,
    word: SlotWord,
    /// `None` for the whole store.
    session: Option<Session>,
}

impl Owner {
    fn is_reaped(&self) -> bool {
        !self.word.has(SlotWord::DIRTY)
    }

    fn covers(&self, key: Key) -> bool {
        self.session.is_none() || self.session == key.session()
    }
}

impl Owners {
    pub(crate) fn new(slots: Slots, file: StoreFile) -> Self {
        Self { slots, file }
    }

    /// Makes the writer in `slot` an owner of a session, or with `None` of the store, and of nothing
    /// else.
    ///
    /// A session's older owner that is still exiting loses the flag, so however it ends, no waiter
    /// hears of it. The store's live owners keep theirs, since either may be the one that stays.
    pub(crate) fn set(&self, slot: usize, session: Option<Session>) {
        self.clear_owners(|owner| {
            owner.slot == slot || session.is_some() && owner.session == session
        });
        self.forget_dead_store_owners();

        let record = self.slots.record(slot);
        let parts = session.map_or([0; 2], |session| [session.origin(), session.number()]);
        for (cell, part) in record.owned_session.iter().zip(parts) {
            cell.store(part, Relaxed); // Published by the flag.
            crash_point!("owner.session");
        }

        let flag = match session {
            Some(_) => SlotWord::OWNS_SESSION,
            None => SlotWord::OWNS_STORE,
        };
        record.word.fetch_or(flag, Release); // Pairs with `Slots::word`.
        crash_point!("owner.set");
    }

    /// Any new writer may be the replacement of a dead owner of the whole store.
    pub(crate) fn forget_dead_store_owners(&self) {
        self.clear_owners(|owner| {
            owner.session.is_none() && !self.slots.is_alive(owner.slot, owner.word.incarnation())
        });
    }

    /// Whether `key` has an owner, and every owner that it has is dead.
    #[inline]
    pub(crate) fn have_died(&self, key: Key) -> bool {
        // Relaxed: a hint; a waiter that misses it looks again after its slice.
        self.file.status().has_dead_owners.load(Relaxed) != 0 && self.have_all_died(key)
    }

    #[cold]
    fn have_all_died(&self, key: Key) -> bool {
        let mut owners = self.all().filter(|owner| owner.covers(key)).peekable();
        owners.peek().is_some() && owners.all(|owner| owner.is_reaped())
    }

    /// Brings the hint that [`Self::have_died`] starts from up to date.
    pub(crate) fn recount_dead(&self) {
        let any = u32::from(self.all().any(|owner| owner.is_reaped()));

        // Relaxed: see `have_died`. Storing only a change keeps the cache line shared.
        let hint = &self.file.status().has_dead_owners;
        if hint.load(Relaxed) != any {
            hint.store(any, Relaxed);
            crash_point!("owner.counted");
        }
    }

    /// The owners, dead or alive.
    fn all(&self) -> impl Iterator<Item = Owner> {
        self.slots.used().filter_map(|slot| self.owner_in(slot))
    }

    fn owner_in(&self, slot: usize) -> Option<Owner> {
        let word = self.slots.word(slot);
        if !word.has(SlotWord::OWNS) {
            return None;
        }

        let mut session = None;
        if word.has(SlotWord::OWNS_SESSION) {
            // Relaxed: written before the flag that was just acquired.
            let [origin, number] = &self.slots.record(slot).owned_session;
            session = Some(Session::new(number.load(Relaxed)).with_origin(origin.load(Relaxed)));
        }
        Some(Owner {
            slot,
            word,
            session,
        })
    }

    /// Ends the ownerships that `ends` picks, unless their slots are reused meanwhile.
    fn clear_owners(&self, ends: impl Fn(&Owner) -> bool) {
        for owner in self.all().filter(ends) {
            // Relaxed: clearing the flags publishes nothing.
            let word = &self.slots.record(owner.slot).word;
            let _ = word.fetch_update(Relaxed, Relaxed, |now| {
                let is_same_handle = SlotWord(now).incarnation() == owner.word.incarnation();
                is_same_handle.then_some(now & !SlotWord::OWNS)
            });
            crash_point!("owner.cleared");
        }
    }
}
