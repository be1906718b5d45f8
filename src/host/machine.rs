//! The one seam between the writer's core and its machine: the store, the inboxes and the disk.
//!
//! No call here waits, but for the writers' lock and then for [`LOCK_TIMEOUT`] at most, and none
//! works for long. What is slow is done bit by bit, in [`Machine::work`].

use std::path::PathBuf;
use std::time::Duration;

use crate::store::{Cause, Collected, EntryRef, InboxState, Refusal, Request};
use crate::{Error, Key, Result, Session};

/// The longest that the service stands still for the writers' lock.
pub(crate) const LOCK_TIMEOUT: Duration = Duration::from_millis(2);

/// What never changes about a machine.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// How many handles the store has room for, which bounds the tasks of one entry.
    pub(crate) slots: usize,
    pub(crate) arena_bytes: u64,
    pub(crate) max_entry_bytes: u64,
    pub(crate) has_mailbox_dir: bool,
}

/// Room in the store that is being filled from its start. Dropping it gives the room back.
pub(crate) trait Room {
    fn entry(&self) -> EntryRef;
    fn is_overflow(&self) -> bool;
    fn remaining(&self) -> usize;
    /// The next `len` bytes, whatever they hold.
    fn unfilled(&mut self, len: usize) -> Result<&mut [u8]>;
    /// Counts the next `len` bytes as written.
    fn advance(&mut self, len: usize);
}

pub(crate) trait Machine {
    type Room: Room;
    /// A task in an inbox, until it has been collected or withdrawn.
    type Assignment;

    fn limits(&self) -> Limits;

    /// Does a little of what is slow: returning memory, removing files.
    fn work(&mut self);
    fn has_work(&self) -> bool;

    // The store. A call that needs the writers' lock gives `TimedOut` if it cannot have it.

    /// `Full` if there is no room, and `Busy` if there is, but not with the request's headroom.
    fn reserve(&mut self, request: &Request<'_>) -> Result<Self::Room>;
    fn commit(&mut self, room: Self::Room) -> Result<EntryRef>;
    /// Copies out of an entry that this writer is filling or leasing.
    fn read(&self, entry: EntryRef, offset: u64, target: &mut [u8]) -> Result<()>;
    /// Voids an entry's lease and claims, unless it has closed already.
    fn close(&mut self, entry: EntryRef, cause: Cause);
    fn record_cancel(&mut self, key: Key, cause: Cause, reason: &str) -> Result<()>;
    fn end_session(&mut self, session: Session, reason: &str) -> Result<()>;
    fn check_unused(&self, key: Key) -> Result<()>;
    /// The cancel or failure that `key` has met, if any.
    fn verdict(&self, key: Key) -> Option<Error>;
    /// Fails if the store's file has been deleted. It is a system call.
    fn look_for_removal(&self) -> Result<()>;
    /// Whether the last reservation left, or found, no entry free.
    fn lacks_entries(&self) -> bool;
    /// Whether [`Self::work`] is about to make room.
    fn is_reclaiming(&self) -> bool;
    fn count_refusal(&mut self);

    // The inboxes.

    /// The id and the slot of each open inbox.
    fn workers(&self) -> Vec<(u32, usize)>;
    /// `None` unless `worker` is still in `slot`.
    fn inbox(&self, slot: usize, worker: u32) -> Option<InboxState>;
    /// The worker may sleep on until [`Self::wake`].
    fn assign(
        &mut self,
        slot: usize,
        worker: u32,
        round: EntryRef,
        position: u32,
    ) -> Result<Self::Assignment, Refusal>;
    /// Wakes the workers that have been given tasks since the last call.
    fn wake(&mut self);
    /// Takes the task's ending, if it has one, and frees the inbox.
    fn collect(&mut self, assignment: &Self::Assignment) -> Option<Collected>;
    /// Withdraws a task that has not started, and returns true. Otherwise tells it to stop.
    fn stop_task(&mut self, assignment: &Self::Assignment, gracefully: bool) -> bool;
    /// Whether no worker has seen the task at `position`.
    fn has_claim(&self, round: EntryRef, position: u32) -> bool;
    fn revoke_claim(&mut self, round: EntryRef, position: u32);
    /// Arms the doorbell for the next failure, or for this many more successes. Look afterwards.
    fn await_outcomes(&mut self, quorum: usize);
    fn ring_self(&mut self);

    // The mailboxes of each query, by its ticket.

    fn create_dir(&mut self, ticket: u64) -> Result<PathBuf>;
    fn discard_edge(&mut self, ticket: u64, from: u32, to: u32);
    fn remove_dir(&mut self, ticket: u64);
}
