//! The worker's side of the inbox protocol.

use std::sync::Arc;
use std::time::Duration;

use super::OUTCOME_PART_BYTES;
use crate::error::error;
use crate::store::attachment::prefetch::Waking;
use crate::store::attachment::{Attachment, Pin, Purpose};
use crate::store::format::{EntryWord, InboxWord, Phase, State, WAKE_GROUP_SIZE};
use crate::store::handles::View;
use crate::store::mapped::MappedStore;
use crate::store::parts::EntryRef;
use crate::sys::sync::{SeqCst, fence};
use crate::{Error, ErrorKind, Key, Result};

/// How soon a worker looks again for room for its outcome. A writer takes out megabytes in this time.
const ROOM_POLL: Duration = Duration::from_millis(2);

/// Why a running task should stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Halt {
    Finish,
    Cancel,
    WriterGone,
}

/// Shared by an inbox and its task. The inbox closes with the last of them, although views that were
/// kept may hold on to the attachment.
#[derive(Debug)]
pub(crate) struct OpenInbox(Arc<Attachment>);

impl std::ops::Deref for OpenInbox {
    type Target = Arc<Attachment>;

    #[inline(always)]
    fn deref(&self) -> &Arc<Attachment> {
        &self.0
    }
}

impl Drop for OpenInbox {
    fn drop(&mut self) {
        if !self.is_inherited() {
            self.store.shut_inbox(self.slot());
        }
    }
}

impl OpenInbox {
    pub(crate) fn new(store: &Arc<MappedStore>, id: u32) -> Result<Arc<Self>> {
        Ok(Arc::new(Self(Attachment::open_inbox(store, id)?)))
    }
}

impl Attachment {
    pub(crate) fn open_inbox(store: &Arc<MappedStore>, id: u32) -> Result<Arc<Self>> {
        let attachment = Self::new(store, Purpose::Worker(id))?;

        // The id's lock is ours, so an inbox that is still open under it is a dead predecessor's.
        let mut slots = store.slots.used();
        if slots.any(|slot| store.inboxes.has_worker(slot, id)) {
            attachment.sweeper().sweep();
        }

        store.inboxes.open(attachment.slot(), id);
        Ok(attachment)
    }

    /// Sleeps for at most `longest` unless `ready`, which is tested once the wake-up is assured.
    #[inline(always)]
    pub(crate) fn sleep_on_inbox(&self, longest: Duration, ready: impl FnOnce() -> bool) {
        let signal = self.store.inboxes.signal(self.slot());
        let group = self.store.inboxes.wake_group(self.slot());

        let ticket = group.ticket();
        signal.announce();
        if ready() {
            return;
        }

        let waking = Waking::new(self, signal);
        group.sleep(ticket, self.slot() % WAKE_GROUP_SIZE, longest);
        waking.prefetch();
    }

    /// Whether a writer waits for a call of [`start_task`](Self::start_task).
    #[inline]
    pub(crate) fn is_called_for(&self) -> bool {
        let word = self.inbox_word();
        word.phase() == Phase::Assigned || word.has(InboxWord::STALLED)
    }

    #[inline]
    pub(crate) fn has_running_task(&self) -> bool {
        self.inbox_word().phase() == Phase::Running
    }

    /// Starts the assigned task, if there is one: gives its round, and its position there. After
    /// `Some`, the worker owes a `report`, also if the round could not be had.
    #[inline(always)]
    pub(crate) fn start_task(self: &Arc<Self>) -> Option<Result<(View, u32)>> {
        let store = &*self.store;
        let Some((round, position)) = store.inboxes.start(self.slot()) else {
            // Merely looking shows that the worker is not stalled.
            if let Some(writer) = store.inboxes.stir(self.slot()) {
                store.bells.ring(writer);
            }
            return None;
        };
        Some(
            self.view_round(round, position)
                .map(|view| (view, position)),
        )
    }

    #[inline(always)]
    fn view_round(self: &Arc<Self>, round: EntryRef, position: u32) -> Result<View> {
        let ended = || error!(Cancelled, "the task's round ended before it started");
        let pin = Pin::live(self, round).ok_or_else(ended)?;
        if !pin.claim(Some(position)) {
            return Err(ended());
        }
        View::open(self.store.entries.key(round.index).of_round(), pin)
    }

    #[inline]
    pub(crate) fn halt(&self) -> Option<Halt> {
        let word = self.inbox_word();
        if !word.has(InboxWord::CANCEL | InboxWord::FINISH) {
            None
        } else if word.has(InboxWord::ORPHAN) {
            Some(Halt::WriterGone)
        } else if word.has(InboxWord::CANCEL) {
            Some(Halt::Cancel)
        } else {
            Some(Halt::Finish)
        }
    }

    /// The cancel or failure that `key` has met, if any.
    pub(crate) fn verdict(&self, key: Key) -> Option<Error> {
        self.store.verdict(key)
    }

    /// The reason that a cancelled task's writer left under its round's key.
    pub(crate) fn cancel_reason(&self, key: Key) -> Error {
        self.verdict(key)
            .unwrap_or_else(|| error!(Cancelled, "{key} was cancelled"))
    }

    /// A view of an entry that is leased under a digest, if there is one.
    pub(crate) fn view_leased(self: &Arc<Self>, key: Key) -> Result<Option<View>> {
        self.check_process()?;
        let is_leased =
            |_, word: EntryWord| word.state() == State::Live && word.has(EntryWord::LEASED);

        // A pin fails only if the entry has closed, and the next search then passes over it.
        while let Some((index, word)) = self.store.find_where(key, is_leased)? {
            if let Some(pin) = Pin::live(self, EntryRef::new(index, word)) {
                return View::open(key, pin).map(Some);
            }
        }
        Ok(None)
    }

    /// The most data that the store lets a task return.
    pub(crate) fn max_outcome(&self) -> usize {
        self.store.geometry.limits.max_plan as usize
    }

    /// Ends the running task with the outcome that `data` and `trailer` make up. After an error it is
    /// still running.
    #[inline]
    pub(crate) fn report(&self, data: &[u8], trailer: &[u8], is_urgent: bool) -> Result<()> {
        let store = &*self.store;
        let writer = match store.inboxes.finish(self.slot(), data, trailer) {
            Ok(writer) => writer,
            Err(error) => self.finish_when_others_have_left(data, trailer, error)?,
        };

        // The writer sends successes in batches, so they wake it only when there are enough to end
        // some group. A long one is best begun on at once.
        fence(SeqCst); // Pairs with the one in `arm`: the writer sees the outcome, or we its quorum.
        let has_quorum = store.slots.count_towards_quorum(writer);
        if is_urgent || has_quorum || data.len() as u64 >= OUTCOME_PART_BYTES {
            store.bells.ring(writer);
        }
        Ok(())
    }

    /// After `error`, tries again for as long as other outcomes take room, which they give back as
    /// they are read. A cancel ends the wait, and so does the query's deadline.
    #[cold]
    fn finish_when_others_have_left(
        &self,
        data: &[u8],
        trailer: &[u8],
        mut error: Error,
    ) -> Result<usize> {
        let store = &*self.store;
        let is_leaving = |slot: usize| {
            let word = store.inboxes.word(slot);
            let has_task = matches!(word.phase(), Phase::Running | Phase::Done);
            slot != self.slot() && has_task && store.inboxes.long_outcome(slot, word).is_some()
        };

        // The last of them may have left since the refusal, so one try follows the last look.
        let mut were_others_there = true;
        while error.kind() == ErrorKind::Full && were_others_there {
            were_others_there = store.slots.used().any(is_leaving);
            if were_others_there {
                // Workers whose pauses differ do not get in each other's way again.
                std::thread::sleep(ROOM_POLL * (1 + self.slot() as u32 % 8));
                self.sweep_if_due();
                self.check_present()?;
            }
            if matches!(self.halt(), Some(Halt::Cancel | Halt::WriterGone)) {
                break;
            }

            match store.inboxes.finish(self.slot(), data, trailer) {
                Ok(writer) => return Ok(writer),
                Err(again) => error = again,
            }
        }
        Err(error)
    }

    #[inline]
    fn inbox_word(&self) -> InboxWord {
        self.store.inboxes.word(self.slot())
    }
}
