//! One handle's holder bits, as its own process counts them.

use super::backlog::Backlog;
use crate::store::mapped::MappedStore;
use crate::sys::sync::{Mutex, unpoisoned};

/// The threads of a handle share its holder bits, so each bit changes together with a count.
pub(crate) struct Holder {
    slot: usize,
    counts: Mutex<Counts>,
    /// Only a handle that must never stall has one.
    backlog: Option<Box<Backlog>>,
}

struct Counts {
    entries_held: usize,
    /// The entry that was held when no other was, and its count. Most handles hold one at a time,
    /// and then never touch the array.
    first_index: usize,
    first: u32,
    others: Box<[u32]>,
}

impl Counts {
    #[inline]
    fn of(&mut self, index: usize) -> &mut u32 {
        if self.entries_held == 0 {
            self.first_index = index;
        }
        if self.first_index == index {
            &mut self.first
        } else {
            &mut self.others[index]
        }
    }
}

impl Holder {
    pub(crate) fn new(store: &MappedStore, slot: usize, backlog: Option<Backlog>) -> Self {
        let counts = Counts {
            entries_held: 0,
            first_index: 0,
            first: 0,
            others: vec![0; store.entries.len()].into(),
        };
        Self {
            slot,
            counts: Mutex::new(counts),
            backlog: backlog.map(Box::new),
        }
    }

    #[inline]
    pub(crate) fn slot(&self) -> usize {
        self.slot
    }

    #[inline]
    pub(crate) fn backlog(&self) -> Option<&Backlog> {
        self.backlog.as_deref()
    }

    /// Sets this handle's bit on an entry, whatever its state.
    #[inline(always)]
    pub(crate) fn hold(&self, store: &MappedStore, index: usize, now_ms: u64) {
        let mut counts = unpoisoned(self.counts.lock());
        let count = counts.of(index);
        // A count that leaked views have filled stays full, and its entry held.
        *count = count.saturating_add(1);
        if *count != 1 {
            return;
        }

        store.entries.set_holder(index, self.slot);
        counts.entries_held += 1;
        if counts.entries_held == 1 {
            store.slots.note_holding(self.slot, now_ms);
        }
    }

    /// How many holds this handle has on an entry that it holds.
    #[cfg(feature = "dispatch")]
    pub(crate) fn count(&self, index: usize) -> u32 {
        *unpoisoned(self.counts.lock()).of(index)
    }

    /// Undoes one `hold`. The caller settles.
    #[inline(always)]
    pub(crate) fn release(&self, store: &MappedStore, index: usize) {
        let mut counts = unpoisoned(self.counts.lock());
        let count = counts.of(index);
        *count -= u32::from(*count != u32::MAX);
        if *count == 0 {
            store.entries.clear_holder(index, self.slot);
            counts.entries_held -= 1;
        }
    }
}
