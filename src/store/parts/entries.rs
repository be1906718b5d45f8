//! The entries: each one's word, record, holders, claims, plan and reason.
//!
//! These are the single steps. `lifecycle` joins them into the protocol, and says why that is safe.

use super::tail::{Extent, Padding};
use crate::error::{error, prefix};
use crate::plan::Tag;
use crate::store::format::{
    Bits, Cause, Entry, EntryWord, Ledger, REASON_BYTES, Reason, State, linked_index, load_bytes,
    set_bits, store_bytes,
};
use crate::sys::crash_point;
use crate::sys::records::{Records, Rows};
use crate::sys::sync::{AcqRel, Acquire, AtomicU32, Relaxed, Release, fence};
use crate::{Error, Key};

/// One generation of one entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct EntryRef {
    pub(crate) index: usize,
    pub(crate) generation: u64,
}

impl EntryRef {
    #[inline]
    pub(in crate::store) fn new(index: usize, word: EntryWord) -> Self {
        Self {
            index,
            generation: word.generation(),
        }
    }
}

/// What a writer fills in while an entry is INIT.
pub(crate) struct NewEntry<'a> {
    pub(crate) key: Key,
    pub(crate) extent: Extent,
    pub(crate) padding: Padding,
    pub(crate) tag: Tag,
    pub(crate) created_at_ms: u64,
    /// Zero for never.
    pub(crate) expires_at_ms: u64,
    /// The incarnation of the writer's slot.
    pub(crate) incarnation: u64,
    pub(crate) claims: u32,
    pub(crate) names: &'a [u32],
    /// For a round, the index of its plan.
    pub(crate) plan: Option<usize>,
}

/// Every acquire reads the first field, and `repr(C)` keeps it there.
#[derive(Clone)]
#[repr(C)]
pub(crate) struct Entries {
    rows: Rows<Entry, Bits>,
    /// For each entry that is a round, a link to its plan. Dense, because plans scan it.
    plans: Records<AtomicU32>,
    ledgers: Records<Ledger>,
    reasons: Records<Reason>,
}

/// Words and records.
impl Entries {
    pub(crate) fn new(
        rows: Rows<Entry, Bits>,
        plans: Records<AtomicU32>,
        ledgers: Records<Ledger>,
        reasons: Records<Reason>,
    ) -> Self {
        Self {
            rows,
            plans,
            ledgers,
            reasons,
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.rows.len()
    }

    #[inline]
    pub(crate) fn record(&self, index: usize) -> &Entry {
        &self.rows[index]
    }

    /// The index and the record that a link leads to, if any.
    #[inline]
    pub(crate) fn follow(&self, link: u32) -> Option<(usize, &Entry)> {
        let index = linked_index(link);
        Some((index, self.rows.get(index)?))
    }

    #[inline]
    pub(crate) fn ledger(&self, index: usize) -> &Ledger {
        &self.ledgers[index]
    }

    #[inline]
    pub(crate) fn word(&self, index: usize) -> EntryWord {
        EntryWord(self.rows[index].word.load(Acquire)) // Pairs with the release in `swap_word`.
    }

    /// The word of `entry`, if that generation of it is LIVE.
    #[inline]
    pub(crate) fn live_word(&self, entry: EntryRef) -> Option<EntryWord> {
        if entry.index >= self.len() {
            return None;
        }
        let word = self.word(entry.index);
        let is_live = word.generation() == entry.generation && word.state() == State::Live;
        is_live.then_some(word)
    }

    /// Whether the fields read since `word` was loaded all belong to its generation.
    #[inline]
    pub(crate) fn is_current(&self, index: usize, word: EntryWord) -> bool {
        fence(Acquire); // Pairs with the release fences in `begin` and `write_reason`.
        EntryWord(self.rows[index].word.load(Relaxed)).generation() == word.generation()
    }

    /// Release: publishes the record, bytes or reason to `word`, and the holders' last reads to
    /// the next writer. Acquire: pairs with the release of the swap before.
    #[inline]
    pub(crate) fn swap_word(&self, index: usize, old: EntryWord, new: EntryWord) -> bool {
        let word = &self.rows[index].word;
        word.compare_exchange(old.0, new.0, AcqRel, Acquire).is_ok()
    }

    /// Relaxed: the caller has the entry pinned, or confirms its generation afterwards.
    #[inline]
    pub(crate) fn key(&self, index: usize) -> Key {
        self.rows[index].key.load()
    }

    /// Relaxed: as for `key`.
    #[inline]
    pub(crate) fn tag(&self, index: usize) -> Tag {
        Tag(self.rows[index].tag.load(Relaxed))
    }

    /// Relaxed: as for `key`.
    #[inline]
    pub(crate) fn extent(&self, index: usize) -> Extent {
        let entry = &self.rows[index];
        Extent {
            offset: entry.offset.load(Relaxed),
            len: entry.len.load(Relaxed),
        }
    }

    /// Relaxed: as for `key`.
    pub(crate) fn padding(&self, index: usize) -> Padding {
        Padding(self.rows[index].padding.load(Relaxed))
    }

    /// Relaxed: the caller has acquired the word. If the entry has moved on, its swap will fail.
    #[inline]
    pub(crate) fn is_expired(&self, index: usize, now_ms: u64) -> bool {
        (1..=now_ms).contains(&self.rows[index].expires_at_ms.load(Relaxed))
    }
}

/// Making an entry. The caller holds the writers' lock, and has the entry from the allocator.
impl Entries {
    /// Moves a FREE entry to the INIT word given. The caller has set its own holder bit.
    #[inline(always)]
    pub(crate) fn begin(&self, index: usize, word: EntryWord) {
        // Release: pairs with `rounds_of`, passing on the FREE that the allocator acquired.
        if self.plans[index].load(Relaxed) != 0 {
            self.plans[index].store(0, Release);
            crash_point!("reserve.plan_cleared");
        }

        // A FREE word changes only under the lock. Release: whoever closes it sees our bit.
        self.rows[index].word.store(word.0, Release);
        // Pairs with the fences in `is_current` and `Table::find_where`: a reader that sees any new
        // field also sees the new generation and sequence.
        fence(Release);
        crash_point!("reserve.init");
    }

    /// Fills in an INIT entry, and makes it RESERVED.
    #[inline(always)]
    pub(crate) fn fill_in(&self, index: usize, new: &NewEntry<'_>) {
        // Nobody but our reaper changes an INIT word.
        let word = self.word(index);
        self.write_record(index, word.writer(), new);

        let reserved = word.with_state(State::Reserved);
        self.rows[index].word.store(reserved.0, Release); // Pairs with `word`.
        crash_point!("reserve.reserved");
    }

    #[inline(always)]
    fn write_record(&self, index: usize, writer: usize, new: &NewEntry<'_>) {
        let entry = &self.rows[index];
        let ledger = &self.ledgers[index];

        // Relaxed, all: published by the store of RESERVED.
        entry.key.store(new.key);
        crash_point!("reserve.key");
        entry.offset.store(new.extent.offset, Relaxed);
        crash_point!("reserve.half_written");
        entry.len.store(new.extent.len, Relaxed);
        if new.padding != Padding::NONE {
            entry.padding.store(new.padding.0, Relaxed);
        }
        entry.tag.store(new.tag.0, Relaxed);
        entry.expires_at_ms.store(new.expires_at_ms, Relaxed);
        entry.claims.store(new.claims, Relaxed);
        ledger.created_at_ms.store(new.created_at_ms, Relaxed);
        let publisher = publisher_id(writer, new.incarnation);
        ledger.publisher.store(publisher, Relaxed);
        if !new.names.is_empty() {
            self.write_names(index, new.names);
        }
        if let Some(plan) = new.plan {
            self.plans[index].store(plan as u32 + 1, Release); // As for clearing it in `begin`.
        }
        crash_point!("reserve.written");
    }

    /// Makes a CLOSED entry RESERVED again, with the same offset, and returns whether its word was
    /// still `closed`. The caller alone holds it, and has taken it out of its chain.
    ///
    /// It does not pass through INIT, in which a kill would leave its memory without a record.
    #[cfg(feature = "dispatch")]
    pub(crate) fn reissue(
        &self,
        index: usize,
        [closed, reserved]: [EntryWord; 2],
        new: &NewEntry<'_>,
    ) -> bool {
        fence(Release); // Pairs with the fence in `Table::find_where`, as in `begin`.
        self.write_record(index, reserved.writer(), new);

        let is_swapped = self.swap_word(index, closed, reserved);
        // Pairs with the fence in `is_current`: who sees a new byte also sees the new generation.
        fence(Release);
        crash_point!("reissue.reserved");
        is_swapped
    }

    /// Relaxed: as in `write_record`.
    #[inline]
    fn write_names(&self, index: usize, names: &[u32]) {
        let all_bits = self.rows.tail(index);
        for bits in all_bits {
            bits.names.store(0, Relaxed);
        }
        for name in names {
            let cell = &all_bits[*name as usize / 64].names;
            cell.store(cell.load(Relaxed) | 1 << (name % 64), Relaxed);
            crash_point!("reserve.named");
        }
    }
}

/// Holders, and the rounds that hold a plan.
impl Entries {
    #[inline]
    pub(crate) fn set_holder(&self, index: usize, slot: usize) {
        let holders = &self.rows.tail(index)[slot / 64].holders;
        holders.fetch_or(1 << (slot % 64), Relaxed); // The pinner's fence follows.
        crash_point!("pin.set");
    }

    /// Returns whether the bit was set. The caller settles.
    #[inline]
    pub(crate) fn clear_holder(&self, index: usize, slot: usize) -> bool {
        // Release: pairs with the acquire in `is_held`, so the bytes are read before they are reused.
        let holders = &self.rows.tail(index)[slot / 64].holders;
        let before = holders.fetch_and(!(1 << (slot % 64)), Release);
        crash_point!("unpin.cleared");
        has_bit(before, slot)
    }

    /// Relaxed: only that slot sets the bit, and the caller is its reaper or only inspects.
    pub(crate) fn has_holder(&self, index: usize, slot: usize) -> bool {
        has_bit(self.rows.tail(index)[slot / 64].holders.load(Relaxed), slot)
    }

    /// The slots that hold an entry; unchecked. Relaxed: it is for inspection.
    pub(crate) fn holders(&self, index: usize) -> impl Iterator<Item = usize> {
        let words = self.rows.tail(index).iter().enumerate();
        words.flat_map(|(at, bits)| set_bits(at, bits.holders.load(Relaxed)))
    }

    /// Whether one of the first `slots` slots, or a round, holds the entry.
    pub(crate) fn is_held(&self, index: usize, word: EntryWord, slots: usize) -> bool {
        // Bits come first: a writer links a round to its plan before it unpins that plan.
        // Acquire: pairs with the release in `clear_holder`.
        let all_bits = &self.rows.tail(index)[..slots.div_ceil(64)];
        all_bits.iter().any(|bits| bits.holders.load(Acquire) != 0)
            || word.has(EntryWord::PLAN) && self.rounds_of(index).next().is_some()
    }

    /// Whether no slot but `slot` holds the entry. Acquire: as in `is_held`.
    #[cfg(feature = "dispatch")]
    pub(crate) fn is_held_only_by(&self, index: usize, slot: usize) -> bool {
        let words = self.rows.tail(index).iter().enumerate();
        let mut holders = words.flat_map(|(at, bits)| set_bits(at, bits.holders.load(Acquire)));
        holders.all(|holder| holder == slot)
    }

    /// The rounds that hold a plan. Their readers pin only the round.
    pub(crate) fn rounds_of(&self, plan: usize) -> impl Iterator<Item = usize> {
        // Acquire: pairs with the release in `begin` that clears the link, so that the round's
        // readers are done. A link seen again after the word is that generation's.
        let links_here = move |round: usize| self.plans[round].load(Acquire) as usize == plan + 1;
        (0..self.plans.len()).filter(move |&round| {
            links_here(round) && self.word(round).state() != State::Free && links_here(round)
        })
    }

    /// An entry's link to its plan. Relaxed: it is stable while the generation is.
    #[inline]
    pub(crate) fn plan_link(&self, index: usize) -> u32 {
        self.plans[index].load(Relaxed)
    }

    /// The plan that a round holds; unchecked.
    #[inline]
    pub(crate) fn plan_of(&self, index: usize, word: EntryWord) -> Option<usize> {
        if word.has(EntryWord::ROUND) {
            Some(linked_index(self.plan_link(index)))
        } else {
            None
        }
    }

    /// Whether a round's link to `index` would keep its bytes as they are.
    #[inline]
    pub(crate) fn is_published_plan(&self, index: usize) -> bool {
        if index >= self.len() {
            return false;
        }
        let word = self.word(index);
        word.has(EntryWord::PLAN) && matches!(word.state(), State::Live | State::Closed)
    }
}

/// Claims. A named reader of an entry with no named claims takes an anonymous one.
impl Entries {
    /// Takes a claim in one step. Claims have no generation, so the caller has the entry pinned.
    #[inline]
    pub(crate) fn take_claim(&self, index: usize, word: EntryWord, name: Option<u32>) -> bool {
        // Relaxed: the fence in the settle after the unpin orders these.
        let is_taken = match name {
            Some(name) if word.has(EntryWord::NAMED) => {
                let Some(bits) = self.rows.tail(index).get(name as usize / 64) else {
                    return false;
                };
                let before = bits.names.fetch_and(!(1 << (name % 64)), Relaxed);
                has_bit(before, name as usize)
            }
            _ => {
                let claims = &self.rows[index].claims;
                let before = claims.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
                before.is_ok()
            }
        };
        crash_point!("claim.taken");
        is_taken
    }

    /// Whether `take_claim` would succeed. Relaxed: it is only a guide to which entry to pin.
    pub(crate) fn has_claim(&self, index: usize, word: EntryWord, name: Option<u32>) -> bool {
        match name {
            Some(name) if word.has(EntryWord::NAMED) => {
                let bits = self.rows.tail(index).get(name as usize / 64);
                bits.is_some_and(|bits| has_bit(bits.names.load(Relaxed), name as usize))
            }
            _ => self.rows[index].claims.load(Relaxed) != 0,
        }
    }

    /// Relaxed: as for `is_expired`.
    pub(crate) fn claims_left(&self, index: usize, word: EntryWord) -> u32 {
        if word.has(EntryWord::NAMED) {
            let all_bits = self.rows.tail(index).iter();
            all_bits
                .map(|bits| bits.names.load(Relaxed).count_ones())
                .sum()
        } else {
            self.rows[index].claims.load(Relaxed)
        }
    }

    /// Whether a LIVE entry is still kept for somebody. Relaxed: as for `is_expired`.
    #[inline]
    pub(crate) fn is_wanted(&self, index: usize, word: EntryWord) -> bool {
        if word.has(EntryWord::NAMED) {
            let all_bits = self.rows.tail(index);
            all_bits.iter().any(|bits| bits.names.load(Relaxed) != 0)
        } else {
            word.has(EntryWord::LEASED) || self.rows[index].claims.load(Relaxed) != 0
        }
    }
}

/// Publishers. Relaxed throughout: a stale value costs a sweep, or refuses a duplicate key.
impl Entries {
    /// The incarnation of the slot that published an entry, or `None` if that handle has died.
    pub(crate) fn publisher_incarnation(&self, index: usize) -> Option<u64> {
        match self.ledgers[index].publisher.load(Relaxed) {
            0 => None,
            id => Some(id & ((1 << INCARNATION_BITS) - 1)),
        }
    }

    /// Records the death of a handle in an entry, if it published that. No other handle has its id,
    /// so a reaper that runs late cannot mark a later generation.
    pub(crate) fn note_publisher_died(&self, index: usize, slot: usize, incarnation: u64) {
        let publisher = &self.ledgers[index].publisher;
        let id = publisher_id(slot, incarnation);
        if publisher.load(Relaxed) == id {
            let _ = publisher.compare_exchange(id, 0, Relaxed, Relaxed);
            crash_point!("reap.orphaned");
        }
    }
}

/// The width of a `SlotWord`'s incarnation.
const INCARNATION_BITS: u32 = 48;

/// A value for [`Ledger::publisher`]. Incarnations start at 1, so it is never zero.
#[inline]
fn publisher_id(slot: usize, incarnation: u64) -> u64 {
    (slot as u64) << INCARNATION_BITS | incarnation
}

/// The cache. Relaxed throughout: the order of use is only a guide to eviction.
impl Entries {
    /// The caller has the entry pinned.
    pub(crate) fn set_last_use(&self, index: usize, now: u64) {
        self.rows.tail(index)[0].names.store(now, Relaxed);
        crash_point!("cache.used");
    }

    /// The cache's open entries and vacancies, the least recently used first.
    pub(crate) fn cached(&self) -> Vec<(usize, EntryWord)> {
        let all = (0..self.len()).map(|index| (index, self.word(index)));
        let mut cached = Vec::from_iter(all.filter(|(_, word)| word.is_open() && word.is_cached()));
        // Each time is read once, since others change them during the sort.
        cached.sort_by_cached_key(|(index, _)| self.rows.tail(*index)[0].names.load(Relaxed));
        cached
    }
}

/// Why an entry closed.
impl Entries {
    /// Records a reason. The caller holds the writers' lock, and has seen no verdict in the word.
    pub(crate) fn write_reason(&self, index: usize, reason: &str) {
        let reason = prefix(reason, REASON_BYTES);
        let record = &self.reasons[index];

        // Pairs with the fence in `is_current`, as in `begin`, which another thread may have run.
        fence(Release);
        store_bytes(&record.text, reason.as_bytes());
        record.len.store(reason.len() as u64, Relaxed); // Published by `swap_word`.
        crash_point!("cancel.reason");
    }

    /// Relaxed: the caller has acquired the word, and confirms its generation afterwards.
    fn read_reason(&self, index: usize) -> String {
        let record = &self.reasons[index];
        let bytes = load_bytes(&record.text, record.len.load(Relaxed));
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The error that a closed entry gives, or `None` if it was recycled meanwhile.
    #[cold]
    pub(crate) fn close_error(&self, index: usize, word: EntryWord, key: Key) -> Option<Error> {
        let key = key.of_round();
        let reason = || self.read_reason(index);
        let error = match word.cause() {
            Cause::Cancelled => error!(Cancelled, "{key} was cancelled: {}", reason()),
            Cause::Failed => error!(Failed, "{key} failed: {}", reason()),
            Cause::Finished => error!(Finished, "{key} has finished, and needs no more readers"),
            Cause::Consumed => consumed(key),
            Cause::LeaseEnded => error!(Consumed, "the lease on {key} has ended"),
            Cause::Expired => error!(Expired, "{key} expired; publish with a longer time to live"),
            Cause::WriterDied => writer_died(key),
            Cause::Abandoned | Cause::Withdrawn | Cause::Blank => error!(
                WriterDied,
                "the writer of {key} gave up before publishing it"
            ),
        };
        self.is_current(index, word).then_some(error)
    }
}

/// Whether a bitmap's word, which is the one that covers `position`, has that bit.
#[inline]
fn has_bit(word: u64, position: usize) -> bool {
    word >> (position % 64) & 1 != 0
}

pub(crate) fn consumed(key: Key) -> Error {
    error!(
        Consumed,
        "{key} is already consumed: every claim is spent; publish it for as many readers as will come"
    )
}

pub(crate) fn writer_died(key: Key) -> Error {
    error!(
        WriterDied,
        "the writer died before {key} could be read; a new writer may publish it"
    )
}
