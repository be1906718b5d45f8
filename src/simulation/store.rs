//! One host's store and disk, as plain data that its writer and workers share.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Instant;

use crate::store::EntryRef;
use crate::{Error, Key};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EntryState {
    Reserved,
    Live,
    Closed,
}

#[derive(Debug)]
pub(crate) struct FakeEntry {
    pub(crate) key: Key,
    pub(crate) len: u64,
    pub(crate) bytes: Vec<u8>,
    pub(crate) state: EntryState,
    pub(crate) is_leased: bool,
    pub(crate) claims: BTreeSet<u32>,
    /// Workers with a view, and rounds that link to it.
    pub(crate) holders: usize,
    pub(crate) plan: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Halt {
    Finish,
    Cancel,
}

#[derive(Debug, Default)]
pub(crate) enum InboxPhase {
    #[default]
    Idle,
    Assigned(EntryRef, u32),
    Running,
    Done(Vec<u8>),
    Lost,
}

#[derive(Debug, Default)]
pub(crate) struct FakeInbox {
    /// A worker that has been killed stays here until it is reaped.
    pub(crate) worker: Option<u32>,
    pub(crate) phase: InboxPhase,
    pub(crate) is_woken: bool,
    /// The writer has taken back an overdue task. The worker clears this whenever it runs.
    pub(crate) is_stalled: bool,
    /// Its worker is of release 0.1.
    pub(crate) is_old: bool,
    pub(crate) halt: Option<Halt>,
    /// The writer that assigned its task is gone.
    pub(crate) is_orphan: bool,
}

/// A producer's file: edge, producer and attempt.
pub(crate) type FileName = (u32, u32, u32, u32);

#[derive(Debug, Default)]
pub(crate) struct FakeStore {
    pub(crate) max_entries: usize,
    pub(crate) max_bytes: u64,
    pub(crate) used_bytes: u64,
    /// An index is never used again.
    pub(crate) entries: BTreeMap<usize, FakeEntry>,
    pub(crate) last_index: usize,
    pub(crate) used_keys: HashSet<Key>,
    pub(crate) verdicts: HashMap<Key, Error>,
    pub(crate) inboxes: Vec<FakeInbox>,

    /// A stopped writer holds the lock until then.
    pub(crate) locked_until: Option<Instant>,
    pub(crate) is_locked: bool,
    pub(crate) quorum: usize,
    pub(crate) is_ringing: bool,

    /// By ticket. Each file has the number of the run that wrote it.
    pub(crate) directories: BTreeMap<u64, BTreeMap<FileName, u64>>,

    pub(crate) lock_waits: usize,
    /// How often the writer has asked anything of the store.
    pub(crate) calls: usize,
    pub(crate) most_entries: usize,
    pub(crate) most_bytes: u64,
}

impl FakeStore {
    /// Frees an entry that nothing holds or claims any more.
    pub(crate) fn settle(&mut self, index: usize) {
        let entry = &self.entries[&index];
        let is_wanted = match entry.state {
            EntryState::Reserved => true,
            EntryState::Live => entry.is_leased || !entry.claims.is_empty(),
            EntryState::Closed => false,
        };
        if is_wanted || entry.holders != 0 {
            return;
        }

        self.used_bytes -= entry.len;
        if let Some(plan) = self.entries.remove(&index).and_then(|entry| entry.plan) {
            self.release(plan);
        }
    }

    pub(crate) fn release(&mut self, index: usize) {
        self.entries
            .get_mut(&index)
            .expect("a held entry stays")
            .holders -= 1;
        self.settle(index);
    }

    pub(crate) fn close(&mut self, index: usize) {
        if let Some(entry) = self.entries.get_mut(&index) {
            entry.state = EntryState::Closed;
            self.settle(index);
        }
    }

    pub(crate) fn close_where(&mut self, wanted: impl Fn(&FakeEntry) -> bool) {
        let found = self.entries.iter().filter(|(_, entry)| wanted(entry));
        for index in found.map(|(index, _)| *index).collect::<Vec<_>>() {
            self.close(index);
        }
    }

    /// Tells the writer of an outcome, as a worker does.
    pub(crate) fn count_outcome(&mut self, is_urgent: bool) {
        self.is_ringing |= is_urgent || self.quorum <= 1;
        self.quorum = self.quorum.saturating_sub(1);
    }

    /// What a sweep does once the writer is dead, and its successor to its files.
    pub(crate) fn reap_writer(&mut self) {
        self.close_where(|_| true);
        self.directories.clear();

        for inbox in &mut self.inboxes {
            if matches!(inbox.phase, InboxPhase::Running) {
                inbox.halt = Some(Halt::Cancel);
                inbox.is_orphan = true;
            } else {
                inbox.phase = InboxPhase::Idle;
            }
        }
    }
}
