//! Describing a store, without a lock. Every load is relaxed: the result is for people to read.

use std::time::Duration;

use super::layout::set_bits;
use super::segment::Segment;
use super::word::{SlotWord, State, Word};
use crate::Key;
use crate::sys::clock::Clock;
use crate::sys::sync::Relaxed;

/// A store's contents and users, from [`Store::stat`](crate::Store::stat).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stat {
    /// The [size](crate::StoreOptions::size) that it was created with.
    pub size_bytes: u64,
    /// The size of the arena.
    pub capacity_bytes: u64,
    /// What the entries take, rounding and overflow included.
    pub used_bytes: u64,
    /// The part of `used_bytes` that is outside the arena.
    pub overflow_bytes: u64,
    /// The largest entry that the store accepts.
    pub max_plan_bytes: u64,
    /// How many entries the store has room for.
    pub entry_capacity: usize,
    /// How many handles the store has room for.
    pub slot_capacity: usize,
    /// The entries that occupy memory, by key. Tombstones do not.
    pub entries: Vec<EntryStat>,
    /// The attached handles, by slot.
    pub handles: Vec<HandleStat>,
    /// Totals since the store was created.
    pub counters: Counters,
}

/// One entry.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EntryStat {
    /// Its key.
    pub key: Key,
    /// Its size.
    pub bytes: u64,
    /// How far it has come.
    pub state: EntryState,
    /// The slots of the handles that hold it.
    pub holders: Vec<usize>,
    /// How many more views it is kept for.
    pub claims_left: u32,
    /// Whether a lease keeps it.
    pub leased: bool,
    /// For a round, the key of the plan that it keeps in the store.
    pub plan: Option<Key>,
    /// The time since it was reserved.
    pub age: Duration,
    /// What is left of its time to live, if it has one.
    pub expires_in: Option<Duration>,
}

/// How far an entry has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EntryState {
    /// Its writer is filling it.
    Reserved,
    /// It is published.
    Live,
    /// It gives no more views, and goes when its holders do.
    Closed,
}

/// One attached handle.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HandleStat {
    /// Its slot.
    pub slot: usize,
    /// Its process's id, in that process's own PID namespace.
    pub pid: u32,
    /// What it is.
    pub role: Role,
    /// The time since it attached.
    pub age: Duration,
    /// For how long it has held some entry without a break.
    pub holding: Option<Duration>,
    /// The key that it waits for. Of several threads, one is shown.
    pub waits_for: Option<Key>,
    /// For how long it has waited for that.
    pub waiting: Option<Duration>,
}

/// What kind of handle is attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// A [`Reader`](crate::Reader).
    Reader,
    /// A [`Writer`](crate::Writer), or a writer service.
    Writer,
    /// An [`Inbox`](crate::Inbox).
    #[non_exhaustive]
    Worker {
        /// The engine's id for the worker.
        id: u32,
        /// Whether it has a task.
        busy: bool,
    },
}

/// Totals since a store was created. A kill can lose a count.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Counters {
    /// Entries published.
    pub published: u64,
    /// Entries freed, published or not.
    pub freed: u64,
    /// Entries whose time to live ran out.
    pub expired: u64,
    /// Holds taken back from dead processes.
    pub reclaimed: u64,
    /// Publishes refused for lack of space.
    pub refused: u64,
    /// The most memory that entries have taken at once.
    pub high_water_bytes: u64,
}

impl Segment {
    pub(super) fn stat(&self, clock: Clock) -> Stat {
        let (mut entries, mut used_bytes, mut overflow_bytes) = (Vec::new(), 0_u64, 0_u64);
        for index in 0..self.entries.len() {
            let (word, extent) = (self.word(index), self.extent(index));
            let Some(entry) = self.entry_stat(index, word, clock) else {
                continue;
            };
            used_bytes = used_bytes.saturating_add(self.footprint(extent));
            if self.is_overflow(extent) {
                overflow_bytes = overflow_bytes.saturating_add(self.footprint(extent));
            }
            entries.push(entry);
        }
        entries.sort_by_key(|entry| entry.key);
        let handle = |slot| self.handle_stat(slot, clock);
        let mut handles: Vec<_> = self.used_slots().filter_map(handle).collect();
        let holders: std::collections::HashSet<_> =
            entries.iter().flat_map(|entry| &entry.holders).collect();
        handles
            .iter_mut()
            .filter(|handle| !holders.contains(&handle.slot))
            .for_each(|handle| handle.holding = None);
        let (allocator, totals) = (self.allocator(), self.totals());
        Stat {
            size_bytes: self.geometry.limits.size,
            capacity_bytes: self.geometry.arena_bytes(),
            used_bytes,
            overflow_bytes,
            max_plan_bytes: self.max_plan(),
            entry_capacity: self.entries.len(),
            slot_capacity: self.slots.len(),
            entries,
            handles,
            counters: Counters {
                published: allocator.published.load(Relaxed),
                freed: totals.freed.load(Relaxed),
                expired: totals.expired.load(Relaxed),
                reclaimed: totals.reclaimed.load(Relaxed),
                refused: totals.refused.load(Relaxed),
                high_water_bytes: allocator.high_water_bytes.load(Relaxed),
            },
        }
    }

    fn entry_stat(&self, index: usize, word: Word, clock: Clock) -> Option<EntryStat> {
        let state = match word.state() {
            State::Reserved => EntryState::Reserved,
            State::Live => EntryState::Live,
            State::Closed if word.has_record() => EntryState::Closed,
            _ => return None,
        };
        let entry = &self.entries[index];
        let plan = self
            .entries
            .get((self.plans[index].load(Relaxed) as usize).wrapping_sub(1));
        let expires_at_ms = entry.expires_at_ms.load(Relaxed);
        let stat = EntryStat {
            key: entry.key.load(),
            bytes: entry.len.load(Relaxed),
            state,
            holders: self.holder_slots(index).collect(),
            claims_left: if word.is_open() {
                self.claims_left(index, word)
            } else {
                0
            },
            leased: word.is_open() && word.has(Word::LEASED),
            plan: plan.map(|plan| plan.key.load()),
            age: clock.since(self.ledgers[index].created_at_ms.load(Relaxed)),
            expires_in: (word.is_open() && expires_at_ms != 0)
                .then(|| Duration::from_millis(expires_at_ms.saturating_sub(clock.now_ms()))),
        };
        self.is_current(index, word).then_some(stat)
    }

    pub(super) fn holder_slots(&self, index: usize) -> impl Iterator<Item = usize> {
        self.bits(index)
            .iter()
            .enumerate()
            .flat_map(|(at, bits)| set_bits(at, bits.holders.load(Relaxed)))
    }

    fn handle_stat(&self, slot: usize, clock: Clock) -> Option<HandleStat> {
        let (word, record) = (self.slot_word(slot), &self.slots[slot]);
        let since = |then_ms| (then_ms != 0).then(|| clock.since(then_ms));
        let waiting = since(record.waiting_since_ms.load(Relaxed));
        word.has(SlotWord::DIRTY).then(|| HandleStat {
            slot,
            pid: record.pid.load(Relaxed),
            role: match self.worker_in(slot) {
                Some((id, busy)) => Role::Worker { id, busy },
                None if word.has(SlotWord::WRITER) => Role::Writer,
                None => Role::Reader,
            },
            age: clock.since(record.attached_at_ms.load(Relaxed)),
            holding: since(record.holding_since_ms.load(Relaxed)),
            waits_for: waiting.map(|_| record.waiting_for.load()),
            waiting,
        })
    }
}
