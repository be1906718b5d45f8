//! The store as the writer service sees it. The service reaches it in no other way.

#[cfg(all(test, not(loom)))]
mod tests;
#[cfg(all(test, not(loom)))]
mod timing;

use std::os::unix::fs::FileExt;

use super::attachment::{Attachment, Pace, Request, check_unused};
use super::format::Cause;
use super::handles::{Doorbell, Reservation, Store, Writer};
use super::inbox::{Assigner, Assignment, Collected, InboxState, Refusal};
use super::mapped::MappedStore;
use super::parts::EntryRef;
use crate::error::error;
use crate::{Deadline, Error, Key, Result, Session};

/// A writer that owns its store, publishes plans and rounds, and hands tasks to inboxes.
///
/// It waits for nothing but the writers' lock, and for that only until the deadline given. No call
/// takes longer for a larger entry: one in the overflow gets its memory as it is filled, and when
/// this writer is the one to free it, that memory goes back only through [`Self::reclaim_some`].
#[derive(Debug)]
pub(crate) struct HostWriter {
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
        Ok(Self { writer })
    }

    /// The descriptor that rings as [`Self::await_outcomes`] has asked.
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

    /// Fails if the store's file has been deleted, even if nobody has noticed that yet.
    pub(crate) fn look_for_removal(&self) -> Result<()> {
        self.attachment().look_for_removal()
    }

    /// Takes an entry and its room, or fails with `Full` at once.
    ///
    /// Before evicting anything for a `Full`, ask [`Self::is_reclaiming`].
    pub(crate) fn try_reserve(
        &self,
        request: &Request<'_>,
        deadline: Deadline,
    ) -> Result<Reservation> {
        self.writer.try_reserve(request, deadline)
    }

    /// Publishes a reservation from [`Self::try_reserve`], without looking for a removal.
    pub(crate) fn commit(&self, reservation: Reservation) -> Result<EntryRef> {
        reservation.commit_entry(&self.writer.attachment)
    }

    /// Copies bytes of an entry that this writer is filling or leasing. It goes through the file, so
    /// a large entry need not be mapped.
    pub(crate) fn read(&self, entry: EntryRef, offset: u64, target: &mut [u8]) -> Result<()> {
        let entries = &self.store().entries;
        let extent = entries.extent(entry.index);
        if offset.saturating_add(target.len() as u64) <= extent.len {
            let file = self.store().file.as_file();
            file.read_exact_at(target, extent.offset.saturating_add(offset))
                .map_err(|e| Error::os("read a plan", e))?;

            // Someone else can cancel it at any time, and its bytes may then be another entry's.
            let word = entries.word(entry.index);
            if word.generation() == entry.generation && word.is_open() {
                return Ok(());
            }
        }
        Err(error!(NotFound, "the plan is gone"))
    }

    /// Closes `entry`, unless it has closed already.
    pub(crate) fn close(&self, entry: EntryRef, cause: Cause) {
        self.attachment().settler().close_if_open(entry, cause);
    }

    /// Gives `key` a verdict, before or after its publish.
    pub(crate) fn record_cancel(
        &self,
        key: Key,
        cause: Cause,
        reason: &str,
        deadline: Deadline,
    ) -> Result<()> {
        self.writer.record_cancel(key, cause, reason, deadline)
    }

    /// Cancels every entry of `session` that this writer published.
    pub(crate) fn end_session(
        &self,
        session: Session,
        reason: &str,
        deadline: Deadline,
    ) -> Result<()> {
        self.writer.end_session(session, reason, deadline)
    }

    /// Fails if `key` cannot be published.
    pub(crate) fn check_unused(&self, key: Key) -> Result<()> {
        check_unused(self.store(), key)?;
        Ok(())
    }

    /// The cancel or failure that `key` has met, if any.
    pub(crate) fn verdict(&self, key: Key) -> Option<Error> {
        self.store().verdict(key)
    }

    /// Whether `entry` is live, and no worker has started its task at `position`.
    ///
    /// A worker takes the claim before it sees anything of its task. So after
    /// [`Collected::WorkerGone`], true means that the task did not run and can be assigned again.
    pub(crate) fn has_claim(&self, entry: EntryRef, position: u32) -> bool {
        let entries = &self.store().entries;
        let Some(word) = entries.live_word(entry) else {
            return false;
        };
        entries.has_claim(entry.index, word, Some(position))
            && entries.is_current(entry.index, word)
    }

    /// Gives up the claim of a task that will never start.
    pub(crate) fn revoke_claim(&self, entry: EntryRef, position: u32) {
        self.writer.revoke_claim(entry, Some(position));
    }

    pub(crate) fn arena_bytes(&self) -> u64 {
        self.store().geometry.arena_bytes()
    }

    /// The most that an entry could have even in an empty store.
    pub(crate) fn max_entry_bytes(&self) -> u64 {
        self.store().max_plan()
    }

    /// Whether the last reservation left, or found, no entry free.
    pub(crate) fn lacks_entries(&self) -> bool {
        self.store().lock.hints().free_entries() == 0
    }

    /// How many handles the store has room for, which bounds the tasks of one entry.
    pub(crate) fn slot_count(&self) -> usize {
        self.store().slots.len()
    }

    /// Counts a publish that was given up for lack of space.
    pub(crate) fn count_refusal(&self) {
        self.writer.count_refusal();
    }

    /// The id and the slot of each open inbox.
    pub(crate) fn workers(&self) -> impl Iterator<Item = (u32, usize)> {
        let store = self.store();
        store.slots.used().filter_map(|slot| {
            let (id, _) = store.inboxes.worker_in(slot)?;
            Some((id, slot))
        })
    }

    /// `None` unless `worker` is still in `slot`.
    pub(crate) fn inbox(&self, slot: usize, worker: u32) -> Option<InboxState> {
        self.assigner().inbox(slot, worker)
    }

    /// Gives `worker` the task at `position` of `round`. `slot` is where [`Self::workers`] saw it.
    pub(crate) fn assign(
        &self,
        slot: usize,
        worker: u32,
        round: EntryRef,
        position: u32,
    ) -> Result<Assignment, Refusal> {
        self.assigner().assign(slot, worker, round, position)
    }

    /// Wakes the workers that have just been given these tasks.
    pub(crate) fn wake_assigned<'a>(&self, assignments: impl IntoIterator<Item = &'a Assignment>) {
        self.assigner().wake(assignments);
    }

    /// Arms the doorbell for the next failure, or for this many more successes. Look afterwards.
    pub(crate) fn await_outcomes(&self, quorum: usize) {
        self.assigner().await_outcomes(quorum);
    }

    /// Rings this writer's own doorbell, if it is armed.
    pub(crate) fn ring_self(&self) {
        self.attachment().ring_self();
    }

    /// Takes the task's ending, if it has one, and frees the inbox.
    pub(crate) fn collect(&self, assignment: &Assignment, max_bytes: u64) -> Option<Collected> {
        self.assigner().collect(assignment, max_bytes)
    }

    /// Withdraws the task if the worker has not started it, and returns true; that frees the
    /// inbox. Otherwise tells the worker to stop, and the ending is still to be collected.
    pub(crate) fn stop_task(&self, assignment: &Assignment, gracefully: bool) -> bool {
        self.assigner().stop(assignment, gracefully)
    }

    /// Returns a few megabytes that this writer has freed to the system. True while more is left.
    ///
    /// Any other call, and dropping a reservation, can leave more, so this comes last in a turn.
    pub(crate) fn reclaim_some(&self) -> bool {
        !self.attachment().is_inherited() && self.attachment().settler().reclaim_some()
    }

    /// Whether [`Self::reclaim_some`] is about to give back entries and room in the overflow.
    pub(crate) fn is_reclaiming(&self) -> bool {
        self.attachment().has_backlog()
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
