//! Owners: writers whose death ends the waits for keys that they had not even reserved.
//!
//! Ownership is two flags in the slot's word. A clean detach clears them and a reaper does not, so
//! a clean slot with a flag is the record of a dead owner, until a successor clears it.

use super::attachment::Attachment;
use super::segment::Segment;
use super::word::SlotWord;
use crate::sys::crash_point;
use crate::sys::sync::{Relaxed, Release};
use crate::{Key, Session};

/// `None` for the whole store.
pub(super) type Scope = Option<Session>;

impl Segment {
    /// The owners, dead or alive.
    fn owners(&self) -> impl Iterator<Item = (usize, SlotWord, Scope)> {
        self.used_slots().filter_map(|slot| {
            let word = self.slot_word(slot);
            // Relaxed: written before the flag that `slot_word` has acquired.
            let [origin, number] = self.slots[slot]
                .owned_session
                .each_ref()
                .map(|part| part.load(Relaxed));
            let session = Session::new(number).with_origin(origin);
            word.has(SlotWord::OWNS).then(|| {
                (
                    slot,
                    word,
                    word.has(SlotWord::OWNS_SESSION).then_some(session),
                )
            })
        })
    }

    /// Whether `key` has an owner, and every owner that it has is dead.
    #[inline]
    pub(super) fn owner_died(&self, key: Key) -> bool {
        // Relaxed: a hint; a waiter that misses it looks again after its slice.
        self.status().has_dead_owners.load(Relaxed) != 0 && self.all_owners_died(key)
    }

    #[cold]
    fn all_owners_died(&self, key: Key) -> bool {
        let covers = |scope: Scope| scope.is_none_or(|session| key.session() == Some(session));
        let mut owners = self
            .owners()
            .filter(|(_, _, scope)| covers(*scope))
            .peekable();
        owners.peek().is_some() && owners.all(|(_, word, _)| !word.has(SlotWord::DIRTY))
    }

    pub(super) fn recount_dead_owners(&self) {
        let any = self.owners().any(|(_, word, _)| !word.has(SlotWord::DIRTY));
        // Relaxed: see `owner_died`. Storing only a change keeps the cache line shared.
        if self.status().has_dead_owners.load(Relaxed) != u32::from(any) {
            self.status().has_dead_owners.store(any.into(), Relaxed);
            crash_point!("owner.counted");
        }
    }

    /// Ends the ownerships that `ends` picks, unless their slots are reused meanwhile.
    fn depose(&self, ends: impl Fn(usize, SlotWord, Scope) -> bool) {
        for (slot, word, _) in self
            .owners()
            .filter(|(slot, word, scope)| ends(*slot, *word, *scope))
        {
            // Relaxed: clearing the flags publishes nothing.
            let _ = self.slots[slot].word.fetch_update(Relaxed, Relaxed, |now| {
                (SlotWord(now).incarnation() == word.incarnation()).then_some(now & !SlotWord::OWNS)
            });
            crash_point!("owner.deposed");
        }
    }

    /// Any new writer may be the replacement of a dead owner of the whole store.
    pub(super) fn forget_dead_store_owners(&self) {
        self.depose(|slot, word, scope| {
            scope.is_none() && !self.is_alive(slot, word.incarnation())
        });
    }
}

impl Attachment {
    /// Becomes an owner of `scope`, and gives up any other. A session's older owner that is still
    /// exiting loses the flag, so however it ends, no waiter hears of it. The store's live owners
    /// keep theirs, since either may be the one that stays.
    pub(super) fn own(&self, scope: Scope) {
        let record = &self.segment.slots[self.slot];
        self.segment
            .depose(|slot, _, other| slot == self.slot || scope.is_some() && other == scope);
        self.segment.forget_dead_store_owners();
        let parts = scope.map_or([0; 2], |session| [session.origin(), session.number()]);
        for (cell, part) in record.owned_session.iter().zip(parts) {
            cell.store(part, Relaxed); // Published by the flag.
            crash_point!("owner.session");
        }
        let flag = if scope.is_some() {
            SlotWord::OWNS_SESSION
        } else {
            SlotWord::OWNS_STORE
        };
        record.word.fetch_or(flag, Release); // Pairs with `slot_word`.
        crash_point!("owner.set");
    }
}
