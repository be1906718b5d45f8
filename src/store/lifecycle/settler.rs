//! Closing entries, and freeing those that nothing holds.

use std::ops::Range;

use super::holder::Holder;
use crate::store::format::{Cause, EntryWord, State};
use crate::store::mapped::MappedStore;
use crate::store::parts::EntryRef;
use crate::sys::sync::{Relaxed, SeqCst, fence};
use crate::sys::{crash_point, file};

/// What [`Settler::reclaim_some`] punches in one call: a huge page, or a quarter of a millisecond
/// in small ones.
const RECLAIM_BYTES: u64 = 2 << 20;
/// A piece counts as at least this much of that, for its system call and its entry.
const MIN_PIECE_COST_BYTES: u64 = RECLAIM_BYTES / 16;

/// Moves entries towards FREE, on behalf of a handle or of nobody.
#[derive(Clone, Copy)]
pub(crate) struct Settler<'a> {
    pub(super) store: &'a MappedStore,
    holder: Option<&'a Holder>,
}

impl<'a> Settler<'a> {
    #[inline]
    pub(crate) fn new(store: &'a MappedStore, holder: Option<&'a Holder>) -> Self {
        Self { store, holder }
    }

    /// Closes the entry if its word is still `word`, settles, and tells its waiters.
    pub(crate) fn close(self, index: usize, word: EntryWord, cause: Cause) -> bool {
        let store = self.store;
        // Read first: it is stable while the generation is, which the swap confirms.
        let key = store.entries.key(index);

        // A tombstone only changes its cause.
        let closed = match word.state() {
            State::Free => word.with_cause(cause),
            _ => word.with_state(State::Closed).with_cause(cause),
        };
        if !store.entries.swap_word(index, word, closed) {
            return false;
        }
        crash_point!("close.swapped");
        if cause == Cause::Expired {
            store.totals.expired.fetch_add(1, Relaxed); // A statistic.
            crash_point!("expire.counted");
        }

        self.settle(index);
        store.wake_bucket(store.table.bucket_of(key));
        true
    }

    /// Closes `entry` unless it has closed already.
    pub(crate) fn close_if_open(self, entry: EntryRef, cause: Cause) {
        loop {
            let word = self.store.entries.word(entry.index);
            let has_ended = word.generation() != entry.generation || !word.is_open();
            if has_ended || self.close(entry.index, word, cause) {
                return;
            }
        }
    }

    /// Moves the entry as far towards FREE as its claims and holders allow.
    #[inline]
    pub(crate) fn settle(self, index: usize) {
        fence(SeqCst); // Pairs with the fence in `Pin::new`, and with itself in other settlers.
        let entries = &self.store.entries;
        let word = entries.word(index);

        // Every release but the last few ends here.
        if word.state() != State::Live || !entries.is_wanted(index, word) {
            self.advance(index, word);
        }
    }

    #[inline(never)]
    fn advance(self, index: usize, mut word: EntryWord) {
        let entries = &self.store.entries;
        loop {
            match word.state() {
                State::Live if !entries.is_wanted(index, word) => {
                    let consumed = word.with_state(State::Closed).with_cause(Cause::Consumed);
                    entries.swap_word(index, word, consumed);
                    crash_point!("settle.closed");
                }
                State::Closed => {
                    fence(SeqCst); // Pairs with the fence in `Pin::new`, now that CLOSED was seen.

                    // A slot is counted before it pins, so the fence that shows its bit shows it
                    // counted too.
                    let slots = self.store.slots.used().end;
                    if entries.is_held(index, word, slots) || self.free(index, word) {
                        return;
                    }
                }
                _ => return,
            }
            word = entries.word(index);
        }
    }

    /// Frees a CLOSED entry that nothing holds, or puts it in the backlog. False if its word has
    /// changed meanwhile.
    #[inline]
    fn free(self, index: usize, word: EntryWord) -> bool {
        let store = self.store;
        let extent = store.entries.extent(index);

        // Punching comes first, so that no kill leaves memory that nothing points to.
        if store.tail.contains(extent) && word.has_record() {
            let range = store.tail.range_of(extent, store.entries.padding(index));
            if !store.entries.is_current(index, word) {
                return false;
            }
            if self.defer(EntryRef::new(index, word), range.clone()) {
                return true;
            }
            self.punch(EntryRef::new(index, word), range);
        }
        self.mark_free(index, word)
    }

    /// Punches a range of a CLOSED entry, which another process may free at any moment.
    fn punch(self, entry: EntryRef, range: Range<u64>) {
        self.store.tail.punch_recorded(range, || {
            let word = self.store.entries.word(entry.index);
            word.generation() == entry.generation && word.state() == State::Closed
        });
    }

    /// Puts an entry's memory in the handle's backlog, if it has one.
    #[cold]
    fn defer(self, entry: EntryRef, range: Range<u64>) -> bool {
        let Some(holder) = self.holder else {
            return false;
        };
        let Some(backlog) = holder.backlog() else {
            return false;
        };
        // A damaged length must not keep the handle busy for ever.
        let len = range.end - range.start;
        if len > file::MAX_PAGE_BYTES + self.store.max_plan() {
            return false;
        }

        holder.hold(self.store, entry.index, backlog.clock.now_ms());
        crash_point!("reclaim.deferred");
        backlog.push(entry, range);
        true
    }

    /// Makes FREE a CLOSED entry that has no memory of its own left. False if its word has changed.
    #[inline(always)]
    fn mark_free(self, index: usize, word: EntryWord) -> bool {
        let store = self.store;
        // Read first: once the entry is FREE, the link is the next writer's.
        let plan = store.entries.plan_of(index, word);

        let free = word.with_state(State::Free);
        if !store.entries.swap_word(index, word, free) {
            return false;
        }
        crash_point!("free.swapped");
        store.totals.freed.fetch_add(1, Relaxed); // A statistic.
        crash_point!("free.counted");
        store.freed.offer(index);

        // A plan is never itself a round, so this goes one step up at most.
        if let Some(plan) = plan
            && plan < store.entries.len()
            && !store.entries.word(plan).has(EntryWord::ROUND)
        {
            self.settle(plan);
        }
        true
    }

    /// Punches some of the handle's backlog, and frees the entries that are done. Returns whether
    /// more is left.
    pub(crate) fn reclaim_some(self) -> bool {
        let Some(holder) = self.holder else {
            return false;
        };
        let Some(backlog) = holder.backlog() else {
            return false;
        };

        let mut cost_bytes = 0;
        while cost_bytes < RECLAIM_BYTES
            && let Some(piece) = backlog.next_piece(RECLAIM_BYTES)
        {
            cost_bytes += MIN_PIECE_COST_BYTES.max(piece.range.end - piece.range.start);
            self.punch(piece.entry, piece.range);
            crash_point!("reclaim.punched");
            if piece.is_last {
                self.free_reclaimed(holder, piece.entry);
            }
        }
        !backlog.is_empty()
    }

    fn free_reclaimed(self, holder: &Holder, entry: EntryRef) {
        // Another process may have freed it, having looked for holders before our bit was set.
        loop {
            let word = self.store.entries.word(entry.index);
            let is_ours = word.generation() == entry.generation && word.state() == State::Closed;
            if !is_ours || self.mark_free(entry.index, word) {
                break;
            }
        }

        // Then the bit has held up the entry's next generation, which may be waiting to be freed.
        holder.release(self.store, entry.index);
        self.settle(entry.index);
    }
}
