//! The entry protocol: FREE → INIT → RESERVED → LIVE → CLOSED → FREE, with no lock.
//!
//! A stored reference count could not be repaired after a kill, since nobody would know whether
//! the dead process had decremented it. So an entry's count is derived from facts that are safe to
//! clear twice: a holder bit per slot, its claims, and for a plan the rounds that link to it.
//!
//! - To *pin*, set your bit and then read the word again; go on only if it is unchanged.
//! - To *free*, close first and then look for bits. The `SeqCst` fences in the middle of each pair
//!   up: either the pinner sees CLOSED and backs off, or the freer sees its bit.
//! - Whoever removes a reason for an entry to stay then calls [`Segment::settle`]. The fences pair
//!   in the same way between two of those, so the later one sees both reasons gone.
//!
//! A kill between any two steps leaves at worst a bit of the dead slot, or an entry that nobody
//! settled. `recovery` clears the one and settles all.

use super::layout::{REASON_BYTES, load_bytes, store_bytes};
use super::segment::Segment;
use super::word::{Cause, State, Word};
use crate::error::error;
use crate::sys::crash_point;
use crate::sys::sync::{AcqRel, Acquire, Relaxed, Release, SeqCst, fence};
use crate::{Error, Key};

/// One generation of one entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct EntryRef {
    pub(super) index: usize,
    pub(super) generation: u64,
}

impl Segment {
    #[inline]
    pub(super) fn word(&self, index: usize) -> Word {
        Word(self.entries[index].word.load(Acquire)) // Pairs with the release in `swap_word`.
    }

    /// Whether the fields read since `word` was loaded all belong to its generation.
    #[inline]
    pub(super) fn is_current(&self, index: usize, word: Word) -> bool {
        fence(Acquire); // Pairs with the release fences in `begin_entry` and `write_reason`.
        Word(self.entries[index].word.load(Relaxed)).generation() == word.generation()
    }

    /// Release: publishes the record, bytes or reason to `word`, and the holders' last reads to
    /// the next writer. Acquire: pairs with the release of the swap before.
    #[inline]
    pub(super) fn swap_word(&self, index: usize, old: Word, new: Word) -> bool {
        self.entries[index].word.compare_exchange(old.0, new.0, AcqRel, Acquire).is_ok()
    }

    #[inline]
    pub(super) fn set_holder(&self, index: usize, slot: usize) {
        // Relaxed: the pinner's fence follows.
        self.holders(index)[slot / 64].fetch_or(1 << (slot % 64), Relaxed);
        crash_point!("pin.set");
    }

    /// Returns whether the bit was set. The caller settles.
    #[inline]
    pub(super) fn clear_holder(&self, index: usize, slot: usize) -> bool {
        // Release: pairs with the acquire in `is_held`, so the bytes are read before they are reused.
        let before = self.holders(index)[slot / 64].fetch_and(!(1 << (slot % 64)), Release);
        crash_point!("unpin.cleared");
        before >> (slot % 64) & 1 != 0
    }

    /// Takes a claim in one step. Claims have no generation, so the caller has the entry pinned.
    /// A named reader of an entry with no named claims takes an anonymous one.
    #[inline]
    pub(super) fn take_claim(&self, index: usize, word: Word, name: Option<u32>) -> bool {
        // Relaxed: the fence in the settle after the unpin orders these.
        let taken = match name.filter(|_| word.has(Word::NAMED)) {
            Some(name) => self.names(index).get(name as usize / 64).is_some_and(|names| {
                names.fetch_and(!(1 << (name % 64)), Relaxed) >> (name % 64) & 1 != 0
            }),
            None => {
                let claims = &self.entries[index].claims;
                claims.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
            }
        };
        crash_point!("claim.taken");
        taken
    }

    /// Whether `take_claim` would succeed. Relaxed: it is only a guide to which entry to pin.
    pub(super) fn has_claim(&self, index: usize, word: Word, name: Option<u32>) -> bool {
        match name.filter(|_| word.has(Word::NAMED)) {
            Some(name) => (self.names(index).get(name as usize / 64))
                .is_some_and(|names| names.load(Relaxed) >> (name % 64) & 1 != 0),
            None => self.entries[index].claims.load(Relaxed) != 0,
        }
    }

    /// Relaxed: the caller has acquired `word`. If the entry has moved on, its swap will fail.
    #[inline]
    pub(super) fn claims_left(&self, index: usize, word: Word) -> u32 {
        if word.has(Word::NAMED) {
            self.names(index).iter().map(|names| names.load(Relaxed).count_ones()).sum()
        } else {
            self.entries[index].claims.load(Relaxed)
        }
    }

    #[inline]
    pub(super) fn is_expired(&self, index: usize, now_ms: u64) -> bool {
        // Relaxed: as for `claims_left`.
        (1..=now_ms).contains(&self.entries[index].expires_at_ms.load(Relaxed))
    }

    /// Closes the entry if its word is still `word`, tells its waiters, and settles.
    pub(super) fn close(&self, index: usize, word: Word, cause: Cause) -> bool {
        // Relaxed: stable while the generation is, which the swap confirms.
        let key = self.entries[index].key.load();
        let state = if word.state() == State::Free { State::Free } else { State::Closed };
        if !self.swap_word(index, word, word.with_state(state).with_cause(cause)) {
            return false;
        }
        crash_point!("close.swapped");
        if cause == Cause::Expired {
            self.totals().expired.fetch_add(1, Relaxed); // A statistic.
            crash_point!("expire.counted");
        }
        self.settle(index);
        self.wake_bucket(self.bucket_of(key));
        true
    }

    /// Closes `entry` unless it has closed already.
    pub(crate) fn close_if_open(&self, entry: EntryRef, cause: Cause) {
        loop {
            let word = self.word(entry.index);
            let ended = word.generation() != entry.generation || !word.is_open();
            if ended || self.close(entry.index, word, cause) {
                return;
            }
        }
    }

    /// Moves the entry as far towards FREE as its claims and holders allow.
    pub(super) fn settle(&self, index: usize) {
        // A plan is never itself a round, so one step up is all there is.
        if let Some(plan) = self.settle_one(index) {
            self.settle_one(plan);
        }
    }

    /// Returns the entry's plan, if this call freed a round.
    fn settle_one(&self, index: usize) -> Option<usize> {
        loop {
            // Pairs with the fence in `Attachment::pin`, and with itself in other settlers.
            fence(SeqCst);
            let word = self.word(index);
            match word.state() {
                State::Live if !word.has(Word::LEASED) && self.claims_left(index, word) == 0 => {
                    self.swap_word(
                        index,
                        word,
                        word.with_state(State::Closed).with_cause(Cause::Consumed),
                    );
                    crash_point!("settle.closed");
                }
                State::Closed => {
                    // Another process may have closed it since the fence above.
                    fence(SeqCst);
                    if self.is_held(index, word) {
                        return None;
                    }
                    // Relaxed: stable while the generation is, which `free` confirms.
                    let plan = (self.plans[index].load(Relaxed) as usize).checked_sub(1);
                    if self.free(index, word) {
                        return plan.filter(|plan| *plan < self.entries.len());
                    }
                }
                _ => return None,
            }
        }
    }

    /// Bits come first: a writer links a round to its plan before it unpins that plan.
    fn is_held(&self, index: usize, word: Word) -> bool {
        // Acquire: pairs with the release in `clear_holder`.
        self.holders(index).iter().any(|holders| holders.load(Acquire) != 0)
            || word.has(Word::PLAN) && self.rounds_of(index).next().is_some()
    }

    /// The rounds that hold a plan. Their readers pin only the round.
    pub(super) fn rounds_of(&self, plan: usize) -> impl Iterator<Item = usize> {
        // Acquire: pairs with the release in `begin_entry` that clears the link, so that the
        // round's readers are done. A link seen again after the word is that generation's.
        let links_here = move |round: usize| self.plans[round].load(Acquire) as usize == plan + 1;
        (0..self.plans.len())
            .filter(move |&round| links_here(round))
            .filter(move |&round| self.word(round).state() != State::Free && links_here(round))
    }

    fn free(&self, index: usize, word: Word) -> bool {
        let extent = self.extent(index);
        // Punching comes first, so that no kill leaves memory that nothing points to.
        if word.has_record() && self.is_current(index, word) {
            self.punch(extent);
        }
        if !self.swap_word(index, word, word.with_state(State::Free)) {
            return false;
        }
        crash_point!("free.swapped");
        self.totals().freed.fetch_add(1, Relaxed); // A statistic.
        crash_point!("free.counted");
        self.offer(index);
        true
    }

    /// Tells the allocator, and whoever waits for space, that an entry is FREE.
    pub(super) fn offer(&self, index: usize) {
        // Release: pairs with the swap in `collect_freed`, which then sees the FREE word.
        self.freed[index / 64].fetch_or(1 << (index % 64), Release);
        crash_point!("free.offered");
        self.status().space.raise();
    }

    /// Records a reason. The caller holds the writers' lock, and has seen no verdict in the word.
    pub(super) fn write_reason(&self, index: usize, reason: &str) {
        let reason = crate::error::prefix(reason, REASON_BYTES);
        // Pairs with the fence in `is_current`, as in `begin_entry`, which another thread may have run.
        fence(Release);
        store_bytes(&self.reasons[index].text, reason.as_bytes());
        self.reasons[index].len.store(reason.len() as u64, Relaxed); // Published by `swap_word`.
        crash_point!("cancel.reason");
    }

    /// What a closed entry has to say, or `None` if it was recycled meanwhile.
    #[cold]
    pub(super) fn epitaph(&self, index: usize, word: Word, key: Key) -> Option<Error> {
        let record = &self.reasons[index];
        // Relaxed: the caller has acquired `word`, and `is_current` vouches for the text.
        let reason = || load_bytes(&record.text, record.len.load(Relaxed));
        let reason = || String::from_utf8_lossy(&reason()).into_owned();
        let key = key.of_round();
        let error = match word.cause() {
            Cause::Cancelled => error!(Cancelled, "{key} was cancelled: {}", reason()),
            Cause::Failed => error!(Failed, "{key} failed: {}", reason()),
            Cause::Finished => error!(Finished, "{key} has finished, and needs no more readers"),
            Cause::Consumed => consumed(key),
            Cause::LeaseEnded => error!(Consumed, "the lease on {key} has ended"),
            Cause::Expired => error!(Expired, "{key} expired; publish with a longer time to live"),
            Cause::WriterDied => writer_died(key),
            Cause::Abandoned | Cause::Withdrawn | Cause::Blank => {
                error!(WriterDied, "the writer of {key} gave up before publishing it")
            }
        };
        self.is_current(index, word).then_some(error)
    }
}

pub(super) fn consumed(key: Key) -> Error {
    error!(
        Consumed,
        "{key} is already consumed: every claim is spent; publish it for as many readers as will come"
    )
}

pub(super) fn writer_died(key: Key) -> Error {
    error!(WriterDied, "the writer died before {key} could be read; a new writer may publish it")
}
