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
        self.entries[index]
            .word
            .compare_exchange(old.0, new.0, AcqRel, Acquire)
            .is_ok()
    }

    #[inline]
    pub(super) fn set_holder(&self, index: usize, slot: usize) {
        // Relaxed: the pinner's fence follows.
        self.bits(index)[slot / 64]
            .holders
            .fetch_or(1 << (slot % 64), Relaxed);
        crash_point!("pin.set");
    }

    /// Returns whether the bit was set. The caller settles.
    #[inline]
    pub(super) fn clear_holder(&self, index: usize, slot: usize) -> bool {
        // Release: pairs with the acquire in `is_held`, so the bytes are read before they are reused.
        let before = self.bits(index)[slot / 64]
            .holders
            .fetch_and(!(1 << (slot % 64)), Release);
        crash_point!("unpin.cleared");
        before >> (slot % 64) & 1 != 0
    }

    /// Takes a claim in one step. Claims have no generation, so the caller has the entry pinned.
    /// A named reader of an entry with no named claims takes an anonymous one.
    #[inline]
    pub(super) fn take_claim(&self, index: usize, word: Word, name: Option<u32>) -> bool {
        // Relaxed: the fence in the settle after the unpin orders these.
        let taken = match name.filter(|_| word.has(Word::NAMED)) {
            Some(name) => self
                .bits(index)
                .get(name as usize / 64)
                .is_some_and(|bits| {
                    bits.names.fetch_and(!(1 << (name % 64)), Relaxed) >> (name % 64) & 1 != 0
                }),
            None => {
                let claims = &self.entries[index].claims;
                claims
                    .fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1))
                    .is_ok()
            }
        };
        crash_point!("claim.taken");
        taken
    }

    /// Whether `take_claim` would succeed. Relaxed: it is only a guide to which entry to pin.
    pub(super) fn has_claim(&self, index: usize, word: Word, name: Option<u32>) -> bool {
        match name.filter(|_| word.has(Word::NAMED)) {
            Some(name) => (self.bits(index).get(name as usize / 64))
                .is_some_and(|bits| bits.names.load(Relaxed) >> (name % 64) & 1 != 0),
            None => self.entries[index].claims.load(Relaxed) != 0,
        }
    }

    /// Relaxed: the caller has acquired `word`. If the entry has moved on, its swap will fail.
    pub(super) fn claims_left(&self, index: usize, word: Word) -> u32 {
        if word.has(Word::NAMED) {
            self.bits(index)
                .iter()
                .map(|bits| bits.names.load(Relaxed).count_ones())
                .sum()
        } else {
            self.entries[index].claims.load(Relaxed)
        }
    }

    /// Whether a LIVE entry is still kept for somebody. Relaxed: as for `claims_left`.
    #[inline]
    fn is_wanted(&self, index: usize, word: Word) -> bool {
        if word.has(Word::NAMED) {
            self.bits(index)
                .iter()
                .any(|bits| bits.names.load(Relaxed) != 0)
        } else {
            word.has(Word::LEASED) || self.entries[index].claims.load(Relaxed) != 0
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
        let state = if word.state() == State::Free {
            State::Free
        } else {
            State::Closed
        };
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
    #[inline]
    pub(super) fn settle(&self, index: usize) {
        // Pairs with the fence in `Attachment::pin`, and with itself in other settlers.
        fence(SeqCst);
        let word = self.word(index);
        // Every release but the last few ends here.
        if word.state() != State::Live || !self.is_wanted(index, word) {
            self.advance(index, word);
        }
    }

    #[inline(never)]
    fn advance(&self, index: usize, mut word: Word) {
        loop {
            match word.state() {
                State::Live if !self.is_wanted(index, word) => {
                    self.swap_word(
                        index,
                        word,
                        word.with_state(State::Closed).with_cause(Cause::Consumed),
                    );
                    crash_point!("settle.closed");
                }
                State::Closed => {
                    // Pairs with the fence in `Attachment::pin`, this time after CLOSED was seen.
                    fence(SeqCst);
                    if self.is_held(index, word) {
                        return;
                    }
                    // Read first: once the entry is FREE, the link is the next writer's.
                    let plan = self.plan_of(index, word);
                    if self.free(index, word) {
                        // A plan is never itself a round, so this goes one step up at most.
                        let is_plan = |plan: &usize| {
                            *plan < self.entries.len() && !self.word(*plan).has(Word::ROUND)
                        };
                        if let Some(plan) = plan.filter(is_plan) {
                            self.settle(plan);
                        }
                        return;
                    }
                }
                _ => return,
            }
            word = self.word(index);
        }
    }

    /// Bits come first: a writer links a round to its plan before it unpins that plan.
    fn is_held(&self, index: usize, word: Word) -> bool {
        // A slot is counted before it pins, so the fence that shows its bit shows it counted too.
        let bits = &self.bits(index)[..self.used_slots().end.div_ceil(64)];
        // Acquire: pairs with the release in `clear_holder`.
        bits.iter().any(|bits| bits.holders.load(Acquire) != 0)
            || word.has(Word::PLAN) && self.rounds_of(index).next().is_some()
    }

    /// The plan that a round holds; unchecked. Relaxed: stable while the generation is.
    #[inline]
    pub(super) fn plan_of(&self, index: usize, word: Word) -> Option<usize> {
        word.has(Word::ROUND)
            .then(|| (self.plans[index].load(Relaxed) as usize).wrapping_sub(1))
    }

    /// Whether a round's link to `index` would keep its bytes as they are.
    #[inline]
    pub(super) fn is_published_plan(&self, index: usize) -> bool {
        index < self.entries.len() && {
            let word = self.word(index);
            word.has(Word::PLAN) && matches!(word.state(), State::Live | State::Closed)
        }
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
                error!(
                    WriterDied,
                    "the writer of {key} gave up before publishing it"
                )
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
    error!(
        WriterDied,
        "the writer died before {key} could be read; a new writer may publish it"
    )
}
