//! One host's store and disk, as plain data that its writer and workers share.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Instant;

use crate::store::EntryRef;
use crate::{Error, Key};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum EntryState {
    Reserved,
    Live,
    Closed,
}

#[derive(Debug)]
pub(super) struct FakeEntry {
    pub(super) key: Key,
    pub(super) len: u64,
    pub(super) bytes: Vec<u8>,
    pub(super) state: EntryState,
    pub(super) is_leased: bool,
    pub(super) claims: BTreeSet<u32>,
    /// Workers with a view, and rounds that link to it.
    pub(super) holders: usize,
    pub(super) plan: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Halt {
    Finish,
    Cancel,
}

#[derive(Debug, Default)]
pub(super) enum InboxPhase {
    #[default]
    Idle,
    Assigned(EntryRef, u32),
    Running,
    Done(Vec<u8>),
    Lost,
}

#[derive(Debug, Default)]
pub(super) struct FakeInbox {
    /// A worker that has been killed stays here until it is reaped.
    pub(super) worker: Option<u32>,
    pub(super) phase: InboxPhase,
    pub(super) is_woken: bool,
    /// The writer has taken back an overdue task. The worker clears this whenever it runs.
    pub(super) is_stalled: bool,
    pub(super) halt: Option<Halt>,
    /// The writer that assigned its task is gone.
    pub(super) is_orphan: bool,
}

/// A producer's file: edge, producer and attempt.
pub(super) type FileName = (u32, u32, u32, u32);

#[derive(Debug, Default)]
pub(super) struct FakeStore {
    pub(super) max_entries: usize,
    pub(super) max_bytes: u64,
    pub(super) used_bytes: u64,
    /// An index is never used again.
    pub(super) entries: BTreeMap<usize, FakeEntry>,
    pub(super) last_index: usize,
    pub(super) used_keys: HashSet<Key>,
    pub(super) verdicts: HashMap<Key, Error>,
    pub(super) inboxes: Vec<FakeInbox>,

    /// A stopped writer holds the lock until then.
    pub(super) locked_until: Option<Instant>,
    pub(super) is_locked: bool,
    pub(super) quorum: usize,
    pub(super) is_ringing: bool,

    /// By ticket. Each file has the number of the run that wrote it.
    pub(super) directories: BTreeMap<u64, BTreeMap<FileName, u64>>,

    pub(super) lock_waits: usize,
    /// How often the writer has asked anything of the store.
    pub(super) calls: usize,
    pub(super) most_entries: usize,
    pub(super) most_bytes: u64,
}

impl FakeStore {
    /// Frees an entry that nothing holds or claims any more.
    pub(super) fn settle(&mut self, index: usize) {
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

    pub(super) fn release(&mut self, index: usize) {
        self.entries
            .get_mut(&index)
            .expect("a held entry stays")
            .holders -= 1;
        self.settle(index);
    }

    pub(super) fn close(&mut self, index: usize) {
        if let Some(entry) = self.entries.get_mut(&index) {
            entry.state = EntryState::Closed;
            self.settle(index);
        }
    }

    pub(super) fn close_where(&mut self, wanted: impl Fn(&FakeEntry) -> bool) {
        let found = self.entries.iter().filter(|(_, entry)| wanted(entry));
        for index in found.map(|(index, _)| *index).collect::<Vec<_>>() {
            self.close(index);
        }
    }

    /// Tells the writer of an outcome, as a worker does.
    pub(super) fn count_outcome(&mut self, is_urgent: bool) {
        self.is_ringing |= is_urgent || self.quorum <= 1;
        self.quorum = self.quorum.saturating_sub(1);
    }

    /// What a sweep does once the writer is dead, and its successor to its files.
    pub(super) fn reap_writer(&mut self) {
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
