//! The store as the writer service sees it: [`HostStore`] is all that its core may ask, and
//! [`HostWriter`] answers for a real store. The simulation answers for one of its own.

#[cfg(all(test, not(loom)))]
mod tests;
#[cfg(all(test, not(loom)))]
mod timing;

use std::os::unix::fs::FileExt;
use std::time::Duration;

use super::attachment::{Attachment, Pace, Pin, Request, check_unused};
use super::format::{Cause, EntryWord, State};
use super::handles::{Doorbell, Reservation, Store, Writer};
use super::home::StoreIdentity;
use super::inbox::{Assigner, Assignment, Collected, InboxState, Refusal};
use super::lock::Regions;
use super::mapped::MappedStore;
use super::parts::EntryRef;
use super::spares::Spares;
use crate::error::error;
use crate::{Error, Keep, Key, Result, Session};

/// The longest that the service stands still for the writers' lock. A live holder needs microseconds.
const LOCK_TIMEOUT: Duration = Duration::from_millis(2);

/// What never changes about a store.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StoreLimits {
    /// How many handles it has room for, which bounds the tasks of one entry.
    pub(crate) slots: usize,
    pub(crate) arena_bytes: u64,
    /// The most that an entry could have even in an empty store.
    pub(crate) max_entry_bytes: u64,
    /// The most that all entries could have together.
    pub(crate) capacity_bytes: u64,
    /// The most data that a task may return.
    pub(crate) max_outcome_bytes: u64,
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

/// No call waits, but for the writers' lock, and that gives `TimedOut` after [`LOCK_TIMEOUT`]. No
/// call takes longer for a larger entry: one in the overflow gets its memory as it is filled, and
/// gives it back through [`Self::reclaim_some`].
pub(crate) trait HostStore {
    type Room: Room;

    fn limits(&self) -> StoreLimits;
    fn identity(&self) -> StoreIdentity;

    // Entries.

    /// `Full` if there is no room, and `Busy` if there is, but not with the request's headroom.
    fn reserve(&self, request: &Request<'_>) -> Result<Self::Room>;
    fn commit(&self, room: Self::Room) -> Result<EntryRef>;
    /// An entry of `len` bytes that a coordinator on this host has published as `keep` would.
    fn find_published(&self, key: Key, len: u64, keep: &Keep) -> Option<EntryRef>;
    fn is_live(&self, entry: EntryRef) -> bool;
    fn is_freed(&self, entry: EntryRef) -> bool;
    /// Copies out of an entry that is being filled or is leased.
    fn read(&self, entry: EntryRef, offset: u64, target: &mut [u8]) -> Result<()>;
    /// Voids an entry's lease and claims, unless it has closed already.
    fn close(&self, entry: EntryRef, cause: Cause);
    /// Ends the lease on a broadcast that nobody wants any more. Its memory may go to the next.
    fn retire(&self, entry: EntryRef);
    /// Whether the last reservation left, or found, no entry free.
    fn lacks_entries(&self) -> bool;
    /// Counts a publish that was given up for lack of space.
    fn count_refusal(&self);
    /// Returns a few megabytes that this writer has freed to the system.
    fn reclaim_some(&self);
    /// Whether [`Self::reclaim_some`] is about to give back entries and room in the overflow.
    fn is_reclaiming(&self) -> bool;
    /// Fails if the store's file has been deleted, even if nobody has noticed. It is a system call.
    fn look_for_removal(&self) -> Result<()>;

    // Keys.

    /// Fails if `key` cannot be published.
    fn check_unused(&self, key: Key) -> Result<()>;
    /// The cancel or failure that `key` has met, if any.
    fn verdict(&self, key: Key) -> Option<Error>;
    /// Gives `key` a verdict, before or after its publish.
    fn record_cancel(&self, key: Key, cause: Cause, reason: &str) -> Result<()>;
    /// Cancels every entry of `session` that this writer published.
    fn end_session(&self, session: Session, reason: &str) -> Result<()>;

    // Inboxes.

    /// The id and the slot of each open inbox.
    fn workers(&self) -> Vec<(u32, usize)>;
    /// `None` unless `worker` is still in `slot`.
    fn inbox(&self, slot: usize, worker: u32) -> Option<InboxState>;
    /// Gives `worker` the task at `position` of `round`. It may sleep on until [`Self::wake`].
    fn assign(
        &self,
        slot: usize,
        worker: u32,
        round: EntryRef,
        position: u32,
    ) -> Result<Assignment, Refusal>;
    fn wake(&self, assignments: &[Assignment]);
    /// Takes the task's ending, if it has one, and frees the inbox. Parts have `taken` that many bytes.
    fn collect(&self, assignment: &Assignment, taken: u64) -> Option<Collected>;
    /// Takes the next part of a [long](Collected::Long) outcome. It is empty unless it `is_wanted`.
    fn take_part(&self, assignment: &Assignment, taken: u64, is_wanted: bool) -> Result<Vec<u8>>;
    /// Takes the task back if the worker has not started it, and returns true. With `is_stalled`,
    /// the inbox says so until its worker next looks.
    fn withdraw(&self, assignment: &Assignment, is_stalled: bool) -> bool;
    /// Wakes the idle worker in `slot`. It counts as stalled until it looks, which rings the doorbell.
    fn probe(&self, slot: usize);
    /// Tells the worker of a running task to stop. The ending is still to be collected.
    fn stop_task(&self, assignment: &Assignment, gracefully: bool);
    /// Whether `round` is live, and no worker has started its task at `position`.
    ///
    /// A worker takes the claim before it sees anything of its task. So after
    /// [`Collected::WorkerGone`], true means that the task did not run and can be assigned again.
    fn has_claim(&self, round: EntryRef, position: u32) -> bool;
    /// Arms the doorbell for the next failure, or for this many more successes. Look afterwards.
    fn await_outcomes(&self, quorum: usize);
    /// Rings this writer's own doorbell, if it is armed.
    fn ring_self(&self);
}

/// A writer that owns its store, publishes plans and rounds, and hands tasks to inboxes.
#[derive(Debug)]
pub(crate) struct HostWriter {
    spares: Spares,
    writer: Writer,
}

impl HostWriter {
    /// Attaches as the store's owner.
    pub(crate) fn attach(store: &Store) -> Result<Self> {
        let writer = Writer::attach(&store.0, Pace::Stepwise)?;
        writer.own_store()?;

        // A predecessor's tasks must be gone from the inboxes before the first query comes.
        writer.attachment.sweeper().sweep();
        writer.attachment.check_present()?;
        Ok(Self {
            spares: Spares::default(),
            writer,
        })
    }

    /// The descriptor that rings as [`HostStore::await_outcomes`] has asked.
    pub(crate) fn doorbell(&self) -> Result<Doorbell> {
        Doorbell::new(&self.writer.attachment)
    }

    /// Fails in a forked child, which must call nothing else.
    pub(crate) fn check_process(&self) -> Result<()> {
        self.attachment().check_process()
    }

    /// Sweeps for the dead and the expired if that is due. Fails if the service cannot go on.
    pub(crate) fn maintain(&self) -> Result<()> {
        self.writer.enter()?;
        Ok(())
    }

    fn attachment(&self) -> &Attachment {
        &self.writer.attachment
    }

    fn store(&self) -> &MappedStore {
        &self.attachment().store
    }

    fn assigner(&self) -> Assigner<'_> {
        Assigner(self.attachment())
    }
}

impl HostStore for HostWriter {
    type Room = Reservation;

    fn limits(&self) -> StoreLimits {
        let geometry = &self.store().geometry;
        StoreLimits {
            slots: self.store().slots.len(),
            arena_bytes: geometry.arena_bytes(),
            max_entry_bytes: self.store().max_plan(),
            capacity_bytes: geometry
                .arena_bytes()
                .saturating_add(geometry.limits.max_overflow),
            max_outcome_bytes: geometry.limits.max_plan,
        }
    }

    fn identity(&self) -> StoreIdentity {
        StoreIdentity {
            path: self.store().file.path().into(),
            id: self.store().geometry.id,
        }
    }

    fn reserve(&self, request: &Request<'_>) -> Result<Reservation> {
        let deadline = LOCK_TIMEOUT.into();
        if request.regions == Regions::Arena {
            return self.writer.try_reserve(request, deadline);
        }

        // A spare's room may be what those who came earlier are waiting for.
        if request.key.is_digest()
            && request.headroom.is_empty()
            && let Some(room) = self
                .spares
                .reserve(&self.writer.attachment, request, deadline)?
        {
            return Ok(room);
        }
        let reserved = self.writer.try_reserve(request, deadline);
        reserved.inspect_err(|_| self.spares.clear())
    }

    fn find_published(&self, key: Key, len: u64, keep: &Keep) -> Option<EntryRef> {
        let entries = &self.store().entries;
        let is_alike = |index, word: EntryWord| {
            word.state() == State::Live
                && word.flags() == keep.flags
                && entries.extent(index).len == len
        };
        let (index, word) = self.store().find_where(key, is_alike).ok()??;
        Some(EntryRef::new(index, word))
    }

    fn is_live(&self, entry: EntryRef) -> bool {
        self.store().entries.live_word(entry).is_some()
    }

    fn is_freed(&self, entry: EntryRef) -> bool {
        let word = self.store().entries.word(entry.index);
        word.generation() != entry.generation || word.state() == State::Free
    }

    fn retire(&self, entry: EntryRef) {
        if let Some(pin) = Pin::live(&self.writer.attachment, entry) {
            self.spares.keep(pin);
        }
    }

    fn commit(&self, room: Reservation) -> Result<EntryRef> {
        room.commit_entry(self.attachment())
    }

    /// It goes through the file, so that a large entry need not be mapped.
    fn read(&self, entry: EntryRef, offset: u64, target: &mut [u8]) -> Result<()> {
        let entries = &self.store().entries;
        let extent = entries.extent(entry.index);
        if offset.saturating_add(target.len() as u64) <= extent.len {
            let file = self.store().file.as_file();
            file.read_exact_at(target, extent.offset.saturating_add(offset))
                .map_err(|e| Error::os("read a plan", e))?;

            // Someone else can cancel it at any time, and its bytes may then be another entry's.
            let word = entries.word(entry.index);
            let is_open = word.generation() == entry.generation && word.is_open();
            if is_open && entries.is_current(entry.index, word) {
                return Ok(());
            }
        }
        Err(error!(NotFound, "the plan is gone"))
    }

    fn close(&self, entry: EntryRef, cause: Cause) {
        self.attachment().settler().close_if_open(entry, cause);
    }

    fn lacks_entries(&self) -> bool {
        self.store().lock.hints().free_entries() == 0
    }

    fn count_refusal(&self) {
        self.writer.count_refusal();
    }

    fn reclaim_some(&self) {
        if !self.attachment().is_inherited() {
            self.spares.expire();
            self.attachment().settler().reclaim_some();
        }
    }

    fn is_reclaiming(&self) -> bool {
        self.attachment().has_backlog()
    }

    fn look_for_removal(&self) -> Result<()> {
        self.attachment().look_for_removal()
    }

    fn check_unused(&self, key: Key) -> Result<()> {
        check_unused(self.store(), key)?;
        Ok(())
    }

    fn verdict(&self, key: Key) -> Option<Error> {
        self.store().verdict(key)
    }

    fn record_cancel(&self, key: Key, cause: Cause, reason: &str) -> Result<()> {
        let deadline = LOCK_TIMEOUT.into();
        self.writer.record_cancel(key, cause, reason, deadline)
    }

    fn end_session(&self, session: Session, reason: &str) -> Result<()> {
        self.writer.end_session(session, reason, LOCK_TIMEOUT)
    }

    fn workers(&self) -> Vec<(u32, usize)> {
        let store = self.store();
        let worker_in = |slot| Some((store.inboxes.worker_in(slot)?.0, slot));
        store.slots.used().filter_map(worker_in).collect()
    }

    fn inbox(&self, slot: usize, worker: u32) -> Option<InboxState> {
        self.assigner().inbox(slot, worker)
    }

    fn assign(
        &self,
        slot: usize,
        worker: u32,
        round: EntryRef,
        position: u32,
    ) -> Result<Assignment, Refusal> {
        self.assigner().assign(slot, worker, round, position)
    }

    fn wake(&self, assignments: &[Assignment]) {
        self.assigner().wake(assignments);
    }

    fn collect(&self, assignment: &Assignment, taken: u64) -> Option<Collected> {
        self.assigner().collect(assignment, taken)
    }

    fn take_part(&self, assignment: &Assignment, taken: u64, is_wanted: bool) -> Result<Vec<u8>> {
        self.assigner().take_part(assignment, taken, is_wanted)
    }

    fn withdraw(&self, assignment: &Assignment, is_stalled: bool) -> bool {
        self.assigner().withdraw(assignment, is_stalled)
    }

    fn probe(&self, slot: usize) {
        self.assigner().probe(slot);
    }

    fn stop_task(&self, assignment: &Assignment, gracefully: bool) {
        self.assigner().stop(assignment, gracefully);
    }

    fn has_claim(&self, round: EntryRef, position: u32) -> bool {
        let entries = &self.store().entries;
        let Some(word) = entries.live_word(round) else {
            return false;
        };
        entries.has_claim(round.index, word, Some(position))
            && entries.is_current(round.index, word)
    }

    fn await_outcomes(&self, quorum: usize) {
        self.assigner().await_outcomes(quorum);
    }

    fn ring_self(&self) {
        self.attachment().ring_self();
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
