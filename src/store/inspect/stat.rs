//! Describing a store, without a lock. Every load is relaxed: the result is for people to read.

use std::collections::HashSet;
use std::time::Duration;

use super::leak::leaked_bytes;
use crate::store::format::{EntryWord, SlotWord, State};
use crate::store::mapped::MappedStore;
use crate::sys::clock::Clock;
use crate::sys::sync::Relaxed;
use crate::{Key, Result};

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
    /// Memory that the store's file takes and no entry accounts for. It is zero unless another
    /// program has left some, which comes back only when the store is removed.
    pub leaked_bytes: u64,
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
    /// Whether it is in the [cache](crate::Cache), or a vacancy of that.
    pub cached: bool,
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

pub(crate) fn stat(store: &MappedStore, clock: Clock) -> Result<Stat> {
    let mut entries = Vec::new();
    let mut used_bytes = 0_u64;
    let mut overflow_bytes = 0_u64;
    for index in 0..store.entries.len() {
        // The extent is read first, so that `entry_stat` vouches for its generation too.
        let word = store.entries.word(index);
        let extent = store.entries.extent(index);
        let Some(entry) = entry_stat(store, index, word, clock) else {
            continue;
        };
        entries.push(entry);

        let footprint = store.lock.hints().footprint(extent);
        used_bytes = used_bytes.saturating_add(footprint);
        if store.tail.contains(extent) {
            overflow_bytes = overflow_bytes.saturating_add(footprint);
        }
    }
    entries.sort_by_key(|entry| entry.key);

    let holders: HashSet<_> = entries.iter().flat_map(|entry| &entry.holders).collect();
    let handle = |slot| handle_stat(store, slot, holders.contains(&slot), clock);
    let handles = store.slots.used().filter_map(handle).collect();

    Ok(Stat {
        size_bytes: store.geometry.limits.size,
        capacity_bytes: store.geometry.arena_bytes(),
        used_bytes,
        overflow_bytes,
        leaked_bytes: leaked_bytes(store)?,
        max_plan_bytes: store.max_plan(),
        entry_capacity: store.entries.len(),
        slot_capacity: store.slots.len(),
        entries,
        handles,
        counters: counters(store),
    })
}

fn entry_stat(
    store: &MappedStore,
    index: usize,
    word: EntryWord,
    clock: Clock,
) -> Option<EntryStat> {
    let state = match word.state() {
        State::Reserved => EntryState::Reserved,
        State::Live => EntryState::Live,
        State::Closed if word.has_record() => EntryState::Closed,
        _ => return None,
    };

    let entries = &store.entries;
    let plan = entries.follow(entries.plan_link(index));
    let mut stat = EntryStat {
        key: entries.key(index),
        bytes: entries.extent(index).len,
        state,
        holders: entries.holders(index).collect(),
        claims_left: 0,
        leased: false,
        cached: false,
        plan: plan.map(|(_, plan)| plan.key.load()),
        age: clock.since(entries.ledger(index).created_at_ms.load(Relaxed)),
        expires_in: None,
    };

    // Closing has voided these.
    if word.is_open() {
        stat.claims_left = entries.claims_left(index, word);
        stat.cached = word.is_cached();
        stat.leased = word.has(EntryWord::LEASED) && !stat.cached;
        stat.expires_in = match entries.record(index).expires_at_ms.load(Relaxed) {
            0 => None,
            at_ms => Some(Duration::from_millis(at_ms.saturating_sub(clock.now_ms()))),
        };
    }
    entries.is_current(index, word).then_some(stat)
}

fn handle_stat(
    store: &MappedStore,
    slot: usize,
    is_holder: bool,
    clock: Clock,
) -> Option<HandleStat> {
    let word = store.slots.word(slot);
    if !word.has(SlotWord::DIRTY) {
        return None;
    }
    let role = match store.inboxes.worker_in(slot) {
        Some((id, busy)) => Role::Worker { id, busy },
        None if word.has(SlotWord::WRITER) => Role::Writer,
        None => Role::Reader,
    };

    let record = store.slots.record(slot);
    let since = |then_ms| match then_ms {
        0 => None,
        _ => Some(clock.since(then_ms)),
    };
    let waiting = since(record.waiting_since_ms.load(Relaxed));
    // A release leaves the time as it is, to save a store.
    let holding = if is_holder {
        since(record.holding_since_ms.load(Relaxed))
    } else {
        None
    };
    Some(HandleStat {
        slot,
        pid: record.pid.load(Relaxed),
        role,
        age: clock.since(record.attached_at_ms.load(Relaxed)),
        holding,
        waits_for: waiting.map(|_| record.waiting_for.load()),
        waiting,
    })
}

fn counters(store: &MappedStore) -> Counters {
    Counters {
        published: store.lock.hints().published(),
        freed: store.totals.freed.load(Relaxed),
        expired: store.totals.expired.load(Relaxed),
        reclaimed: store.totals.reclaimed.load(Relaxed),
        refused: store.totals.refused.load(Relaxed),
        high_water_bytes: store.lock.hints().high_water_bytes(),
    }
}
