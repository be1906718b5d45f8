//! The machine that this process runs on.

use std::path::PathBuf;

use super::machine::{LOCK_TIMEOUT, Limits, Machine, Room};
use crate::mailbox::Spool;
use crate::store::{
    Assignment, Cause, Collected, EntryRef, HostWriter, InboxState, Refusal, Request,
};
use crate::worker::MAX_RECORD_BYTES;
use crate::{Error, Key, Reservation, Result, Session};

#[derive(Debug)]
pub(super) struct LocalMachine {
    spool: Option<Spool>,
    /// Tasks whose workers have not been woken yet.
    unwoken: Vec<Assignment>,
    pub(super) writer: HostWriter,
}

impl LocalMachine {
    pub(super) fn new(writer: HostWriter, spool: Option<Spool>) -> Self {
        Self {
            spool,
            unwoken: Vec::new(),
            writer,
        }
    }

    #[cfg_attr(not(feature = "net"), expect(dead_code))]
    pub(super) fn spool(&self) -> Option<&Spool> {
        self.spool.as_ref()
    }
}

impl Room for Reservation {
    fn entry(&self) -> EntryRef {
        self.entry()
    }

    fn is_overflow(&self) -> bool {
        self.is_overflow()
    }

    fn remaining(&self) -> usize {
        self.remaining()
    }

    fn unfilled(&mut self, len: usize) -> Result<&mut [u8]> {
        self.unfilled(len)
    }

    fn advance(&mut self, len: usize) {
        self.advance(len);
    }
}

impl Machine for LocalMachine {
    type Room = Reservation;
    type Assignment = Assignment;

    fn limits(&self) -> Limits {
        Limits {
            slots: self.writer.slot_count(),
            arena_bytes: self.writer.arena_bytes(),
            max_entry_bytes: self.writer.max_entry_bytes(),
            has_mailbox_dir: self.spool.is_some(),
        }
    }

    fn work(&mut self) {
        self.writer.reclaim_some();
        if let Some(spool) = &mut self.spool {
            spool.step();
        }
    }

    fn has_work(&self) -> bool {
        self.writer.is_reclaiming() || self.spool.as_ref().is_some_and(Spool::has_work)
    }

    fn reserve(&mut self, request: &Request<'_>) -> Result<Reservation> {
        self.writer.try_reserve(request, LOCK_TIMEOUT.into())
    }

    fn commit(&mut self, room: Reservation) -> Result<EntryRef> {
        self.writer.commit(room)
    }

    fn read(&self, entry: EntryRef, offset: u64, target: &mut [u8]) -> Result<()> {
        self.writer.read(entry, offset, target)
    }

    fn close(&mut self, entry: EntryRef, cause: Cause) {
        self.writer.close(entry, cause);
    }

    fn record_cancel(&mut self, key: Key, cause: Cause, reason: &str) -> Result<()> {
        self.writer
            .record_cancel(key, cause, reason, LOCK_TIMEOUT.into())
    }

    fn end_session(&mut self, session: Session, reason: &str) -> Result<()> {
        self.writer
            .end_session(session, reason, LOCK_TIMEOUT.into())
    }

    fn check_unused(&self, key: Key) -> Result<()> {
        self.writer.check_unused(key)
    }

    fn verdict(&self, key: Key) -> Option<Error> {
        self.writer.verdict(key)
    }

    fn look_for_removal(&self) -> Result<()> {
        self.writer.look_for_removal()
    }

    fn lacks_entries(&self) -> bool {
        self.writer.lacks_entries()
    }

    fn is_reclaiming(&self) -> bool {
        self.writer.is_reclaiming()
    }

    fn count_refusal(&mut self) {
        self.writer.count_refusal();
    }

    fn workers(&self) -> Vec<(u32, usize)> {
        self.writer.workers().collect()
    }

    fn inbox(&self, slot: usize, worker: u32) -> Option<InboxState> {
        self.writer.inbox(slot, worker)
    }

    fn assign(
        &mut self,
        slot: usize,
        worker: u32,
        round: EntryRef,
        position: u32,
    ) -> Result<Assignment, Refusal> {
        let assignment = self.writer.assign(slot, worker, round, position)?;
        self.unwoken.push(assignment);
        Ok(assignment)
    }

    fn wake(&mut self) {
        if !self.unwoken.is_empty() {
            self.writer.wake_assigned(&self.unwoken);
            self.unwoken.clear();
        }
    }

    fn collect(&mut self, assignment: &Assignment) -> Option<Collected> {
        self.writer.collect(assignment, MAX_RECORD_BYTES as u64)
    }

    fn stop_task(&mut self, assignment: &Assignment, gracefully: bool) -> bool {
        self.writer.stop_task(assignment, gracefully)
    }

    fn has_claim(&self, round: EntryRef, position: u32) -> bool {
        self.writer.has_claim(round, position)
    }

    fn revoke_claim(&mut self, round: EntryRef, position: u32) {
        self.writer.revoke_claim(round, position);
    }

    fn await_outcomes(&mut self, quorum: usize) {
        self.writer.await_outcomes(quorum);
    }

    fn ring_self(&mut self) {
        self.writer.ring_self();
    }

    fn create_dir(&mut self, ticket: u64) -> Result<PathBuf> {
        let spool = self.spool.as_mut();
        spool
            .expect("without one, a query that needs it is refused")
            .create(ticket)
    }

    fn discard_edge(&mut self, ticket: u64, from: u32, to: u32) {
        if let Some(spool) = &mut self.spool {
            spool.discard(ticket, from, to, &[]);
        }
    }

    fn remove_dir(&mut self, ticket: u64) {
        if let Some(spool) = &mut self.spool {
            spool.remove(ticket);
        }
    }
}
