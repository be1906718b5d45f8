//! What a writer's core asks of its store and its disk, answered from simulated ones.

use std::cell::{RefCell, RefMut};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Instant;

use super::store::{EntryState, FakeEntry, FakeStore, Halt, InboxPhase};
use crate::error::error;
use crate::host::core::{Disk, HostCore, Options};
use crate::store::inbox::OUTCOME_PART_BYTES;
use crate::store::{
    Assignment, Cause, Collected, EntryRef, HostStore, InboxState, Refusal, Request, Room,
    StoreIdentity, StoreLimits,
};
use crate::wire::message::Discard;
use crate::{Error, ErrorKind, Keep, Key, Result, Session};

pub(crate) type FakeWriter = HostCore<FakeMachine, FakeMachine>;

pub(crate) fn new_writer(
    store: &Rc<RefCell<FakeStore>>,
    options: Options,
    now: Instant,
) -> FakeWriter {
    HostCore::new(
        FakeMachine::new(store),
        Some(FakeMachine::new(store)),
        options,
        now,
    )
}

pub(crate) struct FakeMachine {
    store: Rc<RefCell<FakeStore>>,
}

pub(crate) struct FakeRoom {
    store: Rc<RefCell<FakeStore>>,
    index: usize,
    remaining: usize,
    /// What is being filled now. It moves to the entry when it is counted.
    window: Vec<u8>,
}

impl Room for FakeRoom {
    fn entry(&self) -> EntryRef {
        EntryRef {
            index: self.index,
            generation: 0,
        }
    }

    fn is_overflow(&self) -> bool {
        false
    }

    fn remaining(&self) -> usize {
        self.remaining
    }

    fn unfilled(&mut self, len: usize) -> Result<&mut [u8]> {
        assert!(len <= self.remaining);
        if self.window.len() != len {
            self.window = vec![0xdd; len];
        }
        Ok(&mut self.window)
    }

    fn advance(&mut self, len: usize) {
        self.remaining -= len;
        let mut store = self.store.borrow_mut();
        let entry = store.entries.get_mut(&self.index).unwrap();
        entry.bytes.extend_from_slice(&self.window[..len]);
    }
}

impl Drop for FakeRoom {
    fn drop(&mut self) {
        let mut store = self.store.borrow_mut();
        if store.entries[&self.index].state == EntryState::Reserved {
            store.close(self.index);
        }
        store.release(self.index);
    }
}

impl FakeMachine {
    pub(crate) fn new(store: &Rc<RefCell<FakeStore>>) -> Self {
        Self {
            store: Rc::clone(store),
        }
    }

    fn store(&self) -> RefMut<'_, FakeStore> {
        let mut store = self.store.borrow_mut();
        store.calls += 1;
        store
    }

    fn lock(&self) -> Result<RefMut<'_, FakeStore>> {
        let mut store = self.store();
        if store.is_locked {
            store.lock_waits += 1;
            return Err(error!(TimedOut, "another writer holds the lock"));
        }
        Ok(store)
    }
}

impl HostStore for FakeMachine {
    type Room = FakeRoom;

    fn limits(&self) -> StoreLimits {
        let store = self.store.borrow();
        StoreLimits {
            slots: store.inboxes.len(),
            arena_bytes: store.max_bytes,
            max_entry_bytes: store.max_bytes,
            capacity_bytes: store.max_bytes,
            max_outcome_bytes: 1 << 30,
        }
    }

    fn identity(&self) -> StoreIdentity {
        StoreIdentity::default()
    }

    fn find_published(&self, _: Key, _: u64, _: &Keep) -> Option<EntryRef> {
        None
    }

    fn is_live(&self, entry: EntryRef) -> bool {
        let store = self.store();
        let entry = store.entries.get(&entry.index);
        entry.is_some_and(|entry| entry.state == EntryState::Live)
    }

    fn is_freed(&self, entry: EntryRef) -> bool {
        !self.store().entries.contains_key(&entry.index)
    }

    fn retire(&self, entry: EntryRef) {
        self.close(entry, Cause::LeaseEnded);
    }

    fn reclaim_some(&self) {}

    fn reserve(&self, request: &Request<'_>) -> Result<FakeRoom> {
        self.check_unused(request.key)?;
        let mut store = self.lock()?;

        let fits = |entries: usize, bytes: u64| {
            store.entries.len() + entries <= store.max_entries
                && store.used_bytes + bytes <= store.max_bytes
        };
        let headroom = request.headroom.iter();
        if !fits(1, request.len) {
            return Err(error!(Full, "{} bytes do not fit", request.len));
        }
        if !fits(
            1 + headroom.clone().count(),
            request.len + headroom.sum::<u64>(),
        ) {
            return Err(error!(Busy, "the room is promised"));
        }

        if let Some(plan) = request.plan {
            let plan = store
                .entries
                .get_mut(&plan.index)
                .expect("the writer leases it");
            assert_eq!(plan.state, EntryState::Live);
            plan.holders += 1;
        }
        let entry = FakeEntry {
            key: request.key,
            len: request.len,
            bytes: Vec::with_capacity(request.len as usize),
            state: EntryState::Reserved,
            is_leased: request.keep.is_lease(),
            claims: request.keep.names.iter().copied().collect(),
            holders: 1,
            plan: request.plan.map(|plan| plan.index),
        };

        store.last_index += 1;
        let index = store.last_index;
        store.entries.insert(index, entry);
        store.used_keys.insert(request.key);
        store.used_bytes += request.len;
        store.most_entries = store.most_entries.max(store.entries.len());
        store.most_bytes = store.most_bytes.max(store.used_bytes);

        Ok(FakeRoom {
            store: Rc::clone(&self.store),
            index,
            remaining: request.len as usize,
            window: Vec::new(),
        })
    }

    fn commit(&self, room: FakeRoom) -> Result<EntryRef> {
        assert_eq!(room.remaining, 0);
        let key = self.store().entries[&room.index].key;

        let is_leased_copy = |it: &FakeEntry| it.key == key && it.state == EntryState::Live;
        let has_copy = key.is_digest() && self.store().entries.values().any(is_leased_copy);
        assert!(!has_copy, "a plan is in the store twice");

        self.store().entries.get_mut(&room.index).unwrap().state = EntryState::Live;
        Ok(room.entry())
    }

    fn read(&self, entry: EntryRef, offset: u64, target: &mut [u8]) -> Result<()> {
        let store = self.store();
        let bytes = &store.entries[&entry.index].bytes;
        target.copy_from_slice(&bytes[offset as usize..][..target.len()]);
        Ok(())
    }

    fn close(&self, entry: EntryRef, _: Cause) {
        self.store().close(entry.index);
    }

    fn record_cancel(&self, key: Key, cause: Cause, reason: &str) -> Result<()> {
        let kind = match cause {
            Cause::Failed => ErrorKind::Failed,
            Cause::Finished => ErrorKind::Finished,
            _ => ErrorKind::Cancelled,
        };
        let mut store = self.lock()?;
        store
            .verdicts
            .entry(key)
            .or_insert_with(|| Error::new(kind, reason));
        store.close_where(|entry| entry.key == key);
        Ok(())
    }

    fn end_session(&self, session: Session, _: &str) -> Result<()> {
        self.lock()?
            .close_where(|entry| entry.key.session() == Some(session));
        Ok(())
    }

    fn check_unused(&self, key: Key) -> Result<()> {
        if let Some(verdict) = self.verdict(key) {
            return Err(verdict);
        }
        if !key.is_digest() && self.store().used_keys.contains(&key) {
            return Err(error!(AlreadyExists, "{key} has been published before"));
        }
        Ok(())
    }

    fn verdict(&self, key: Key) -> Option<Error> {
        self.store().verdicts.get(&key).cloned()
    }

    fn look_for_removal(&self) -> Result<()> {
        Ok(())
    }

    fn lacks_entries(&self) -> bool {
        let store = self.store();
        store.entries.len() == store.max_entries
    }

    fn is_reclaiming(&self) -> bool {
        false
    }

    fn count_refusal(&self) {}

    fn workers(&self) -> Vec<(u32, usize)> {
        let store = self.store();
        let inboxes = store.inboxes.iter().enumerate();
        inboxes
            .filter_map(|(slot, inbox)| Some((inbox.worker?, slot)))
            .collect()
    }

    fn inbox(&self, slot: usize, worker: u32) -> Option<InboxState> {
        let inbox = &self.store().inboxes[slot];
        (inbox.worker == Some(worker)).then_some(InboxState {
            is_busy: !matches!(inbox.phase, InboxPhase::Idle),
            is_stalled: inbox.is_stalled,
            is_old: inbox.is_old,
        })
    }

    fn assign(
        &self,
        slot: usize,
        worker: u32,
        round: EntryRef,
        position: u32,
    ) -> Result<Assignment, Refusal> {
        if self.inbox(slot, worker).ok_or(Refusal::Absent)?.is_busy {
            return Err(Refusal::Busy);
        }

        let inbox = &mut self.store().inboxes[slot];
        inbox.phase = InboxPhase::Assigned(round, position);
        inbox.is_woken = false;
        inbox.is_stalled = false;
        inbox.halt = None;
        Ok(Assignment { slot })
    }

    fn wake(&self, assignments: &[Assignment]) {
        let mut store = self.store();
        for assignment in assignments {
            store.inboxes[assignment.slot].is_woken = true;
        }
    }

    fn take_part(&self, assignment: &Assignment, taken: u64, _: bool) -> Result<Vec<u8>> {
        let InboxPhase::Done(record) = &self.store().inboxes[assignment.slot].phase else {
            panic!("a part was taken of no outcome");
        };
        Ok(record[taken as usize..][..OUTCOME_PART_BYTES as usize].into())
    }

    fn collect(&self, assignment: &Assignment, taken: u64) -> Option<Collected> {
        let phase = &mut self.store().inboxes[assignment.slot].phase;
        if matches!(phase, InboxPhase::Done(record) if record.len() as u64 - taken > OUTCOME_PART_BYTES)
        {
            return Some(Collected::Long);
        }

        match std::mem::take(phase) {
            InboxPhase::Done(record) => {
                Some(Collected::Outcome(Ok(record[taken as usize..].into())))
            }
            InboxPhase::Lost => Some(Collected::WorkerGone),
            InboxPhase::Idle => panic!("a task was collected twice"),
            unfinished => {
                *phase = unfinished;
                None
            }
        }
    }

    fn withdraw(&self, assignment: &Assignment, is_stalled: bool) -> bool {
        let inbox = &mut self.store().inboxes[assignment.slot];
        let is_untaken = matches!(inbox.phase, InboxPhase::Assigned(..));
        if is_untaken {
            inbox.phase = InboxPhase::Idle;
            inbox.is_stalled = is_stalled;
        }
        is_untaken
    }

    fn probe(&self, slot: usize) {
        self.store().inboxes[slot].is_stalled = true;
    }

    fn stop_task(&self, assignment: &Assignment, gracefully: bool) {
        let halt = if gracefully {
            Halt::Finish
        } else {
            Halt::Cancel
        };
        self.store().inboxes[assignment.slot].halt = Some(halt);
    }

    fn has_claim(&self, round: EntryRef, position: u32) -> bool {
        let store = self.store();
        let entry = store.entries.get(&round.index);
        entry.is_some_and(|it| it.state == EntryState::Live && it.claims.contains(&position))
    }

    fn await_outcomes(&self, quorum: usize) {
        self.store().quorum = quorum;
    }

    fn ring_self(&self) {
        self.store().is_ringing = true;
    }
}

impl Disk for FakeMachine {
    fn create(&mut self, ticket: u64) -> Result<PathBuf> {
        assert!(self.store().directories.insert(ticket, [].into()).is_none());
        Ok("/mailboxes".into())
    }

    fn discard(&mut self, discarded: &Discard) {
        let mut store = self.store();
        let files = store.directories.get_mut(&discarded.ticket);
        let files = files.expect("it has not been removed");
        let (named, _) = discarded.outputs.as_chunks();
        files.retain(|&(from, to, producer, attempt), _| {
            let is_named = named.is_empty() || named.contains(&[producer, attempt]);
            (from, to) != (discarded.from, discarded.to) || !is_named
        });
    }

    fn remove(&mut self, ticket: u64) {
        assert!(self.store().directories.remove(&ticket).is_some());
    }

    fn remove_some(&mut self) {}

    fn is_removing(&self) -> bool {
        false
    }
}
