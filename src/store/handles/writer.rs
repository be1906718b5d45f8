use std::sync::Arc;
use std::time::Duration;

use super::reservation::Reservation;
use crate::error::error;
use crate::plan::{Private, Tag};
use crate::store::attachment::{
    Attachment, Pace, Pin, Publisher, Purpose, Request, Unpublished, prefetch,
};
use crate::store::format::{Cause, EntryWord, State, WAIT_SLICE};
use crate::store::keep::Keep;
use crate::store::mapped::MappedStore;
use crate::store::parts::EntryRef;
use crate::sys::crash_point;
use crate::sys::sync::Relaxed;
use crate::{Content, Deadline, Error, ErrorKind, Key, Payload, Result, Session};

/// A writer that finds the store full looks for the dead sooner than others would.
const FULL_SWEEP_INTERVAL: Duration = Duration::from_millis(10);

/// Publishes and cancels entries. A store can have any number, and threads can share one.
///
/// A deadline bounds the wait for the writers' lock, which is held for microseconds unless its
/// holder is stopped, and the wait for space if that was asked for. Besides the errors listed,
/// calls can give `TimedOut`, `Removed`, `Damaged`, and `Forked` in a child process.
///
/// ```
/// use plancast::{ErrorKind, Keep, Key};
///
/// # let dir = tempfile::tempdir_in("/dev/shm")?;
/// # let store = plancast::Store::options().size(1 << 20).create(dir.path().join("store"))?;
/// # let timeout = std::time::Duration::from_secs(30);
/// let writer = store.writer()?;
/// let key = Key::new(7, 1, 0);
/// writer.publish(key, "scan orders", Keep::claims(2), timeout)?;
/// assert_eq!(store.reader()?.wait(key, timeout)?.bytes()?, b"scan orders");
///
/// // The second reader comes too late.
/// writer.cancel(key, "the client went away", timeout)?;
/// assert_eq!(store.reader()?.wait(key, timeout).unwrap_err().kind(), ErrorKind::Cancelled);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Writer {
    pub(in crate::store) attachment: Arc<Attachment>,
}

impl Writer {
    pub(in crate::store) fn attach(store: &Arc<MappedStore>, pace: Pace) -> Result<Self> {
        let attachment = Attachment::new(store, Purpose::Writer(pace))?;
        store.owners.forget_dead_store_owners();
        Ok(Self { attachment })
    }

    /// Copies `content` into the store under `key`, and wakes the readers that wait for it. It
    /// replaces what a process that has died left unread under that key.
    ///
    /// # Errors
    /// `AlreadyExists` if the key has been used; `Cancelled` or `Failed` if it was ended first;
    /// `TooLarge` past the store's limit; `Full`; `InvalidInput` if `keep` has no reader.
    pub fn publish(
        &self,
        key: Key,
        content: &(impl Content + ?Sized),
        keep: Keep,
        deadline: impl Into<Deadline>,
    ) -> Result<()> {
        let deadline = deadline.into();
        content.lend_payload(Private, |payload| {
            self.publish_payload(key, payload, &keep, deadline)
        })?
    }

    fn publish_payload(
        &self,
        key: Key,
        payload: Payload<'_>,
        keep: &Keep,
        deadline: Deadline,
    ) -> Result<()> {
        let request = Request::new(key, payload.bytes.len(), payload.tag, keep);
        let mut reservation = self.reserve_for(&request, deadline)?;
        reservation.append(payload.bytes)?;
        reservation.commit()
    }

    /// Takes room for exactly `len` opaque bytes under `key`, to be filled in place.
    ///
    /// # Errors
    /// As for [`publish`](Self::publish).
    pub fn reserve(
        &self,
        key: Key,
        len: usize,
        keep: Keep,
        deadline: impl Into<Deadline>,
    ) -> Result<Reservation> {
        self.reserve_for(&Request::new(key, len, Tag::OPAQUE, &keep), deadline.into())
    }

    #[inline(always)]
    pub(super) fn reserve_for(
        &self,
        request: &Request<'_>,
        deadline: Deadline,
    ) -> Result<Reservation> {
        let space = self.attachment.store.freed.signal();
        let mut ticket = None;
        loop {
            let full = match self.try_reserve(request, deadline) {
                Err(error) if error.kind() == ErrorKind::Full => error,
                done => return done,
            };
            let slice = match deadline.slice(WAIT_SLICE) {
                Some(slice) if request.keep.wait_for_space => slice,
                _ => {
                    self.count_refusal();
                    return Err(full);
                }
            };

            // The first miss only announces, so that the try before each sleep follows a ticket.
            if let Some(ticket) = ticket {
                space.sleep(ticket, slice);
            }
            ticket = Some(space.announce());
        }
    }

    /// One attempt, which waits for the lock but not for space.
    #[inline(always)]
    pub(in crate::store) fn try_reserve(
        &self,
        request: &Request<'_>,
        deadline: Deadline,
    ) -> Result<Reservation> {
        prefetch::for_insert(&self.attachment, request.key);
        let store = self.enter()?;
        request.keep.validate(store.slots.len())?;
        if request.len > store.max_plan() {
            return Err(too_large(request, store.max_plan()));
        }

        let mut is_retry = false;
        let pin = loop {
            // The lock is let go again before any sweep.
            let inserted = Publisher::lock(&self.attachment, deadline)?.insert(request);
            let error = match inserted {
                Ok(pin) => break pin,
                Err(error) => error,
            };
            if is_retry || !self.sweep_after_refusal(error.kind(), request.key) {
                return Err(error);
            }
            is_retry = true;
        };
        Ok(Reservation::new(request.key, Unpublished::open(pin)?))
    }

    /// The room, or the key, may be held by a process that has just died. Returns whether it is
    /// worth trying again.
    #[cold]
    fn sweep_after_refusal(&self, refusal: ErrorKind, key: Key) -> bool {
        let sweeper = self.attachment.sweeper();
        match refusal {
            ErrorKind::Full => sweeper.sweep_if_older(FULL_SWEEP_INTERVAL),
            ErrorKind::AlreadyExists => {
                // A replacement must not have to wait for its predecessor to be found dead.
                if self.is_orphaned(key) {
                    sweeper.sweep();
                }
                // Even without that: another process may have swept since the refusal.
                true
            }
            _ => false,
        }
    }

    /// Whether `key` has an entry whose writer is gone.
    fn is_orphaned(&self, key: Key) -> bool {
        let store = &*self.attachment.store;
        matches!(store.find(key), Ok(Some((index, word))) if !store.is_writer_alive(index, word))
    }

    pub(in crate::store) fn count_refusal(&self) {
        let totals = &self.attachment.store.totals;
        totals.refused.fetch_add(1, Relaxed); // A statistic.
        crash_point!("publish.refused");
    }

    /// Cancels `key`, before or after its publish. Readers get `Cancelled`, with the first 248 bytes
    /// of `reason`; views already taken stay valid. The first cancel or failure of a key stands.
    ///
    /// # Errors
    /// `Full` if the key has no entry and none is free to remember the cancel.
    pub fn cancel(&self, key: Key, reason: &str, deadline: impl Into<Deadline>) -> Result<()> {
        self.record_cancel(key, Cause::Cancelled, reason, deadline.into())
    }

    /// Like [`cancel`](Self::cancel), but readers get `Failed`.
    ///
    /// # Errors
    /// As for [`cancel`](Self::cancel).
    pub fn fail(&self, key: Key, reason: &str, deadline: impl Into<Deadline>) -> Result<()> {
        self.record_cancel(key, Cause::Failed, reason, deadline.into())
    }

    pub(in crate::store) fn record_cancel(
        &self,
        key: Key,
        cause: Cause,
        reason: &str,
        deadline: Deadline,
    ) -> Result<()> {
        let store = self.enter()?;
        Publisher::lock(&self.attachment, deadline)?.record_cancel(key, cause, reason)?;

        // If the file was deleted, the readers may be in a new store, and hear nothing of this.
        store.notice_removal();
        store.file.check_present()
    }

    /// Cancels every entry of a session that *this handle* published. A successor's entries are
    /// safe from it, however late it runs.
    ///
    /// # Errors
    /// Only those that [any call](Writer) can give.
    pub fn end_session(
        &self,
        session: Session,
        reason: &str,
        deadline: impl Into<Deadline>,
    ) -> Result<()> {
        self.enter()?;
        Publisher::lock(&self.attachment, deadline.into())?.end_session(session, reason);
        Ok(())
    }

    /// Gives up on a reader that will not come: the one named, or with `None` an anonymous one.
    /// Returns whether there was such a claim.
    ///
    /// # Errors
    /// Only those that [any call](Writer) can give.
    pub fn revoke(&self, key: Key, reader: Option<u32>) -> Result<bool> {
        let store = self.enter()?;
        let has_claim = |index, word: EntryWord| {
            word.state() == State::Live
                && word.has(EntryWord::NAMED) == reader.is_some()
                && store.entries.has_claim(index, word, reader)
        };
        let Some((index, word)) = store.find_where(key, has_claim)? else {
            return Ok(false);
        };
        Ok(self.revoke_claim(EntryRef::new(index, word), reader))
    }

    pub(in crate::store) fn revoke_claim(&self, entry: EntryRef, reader: Option<u32>) -> bool {
        // If it was the last claim, dropping the pin closes the entry.
        let Some(pin) = Pin::live(&self.attachment, entry) else {
            return false;
        };
        pin.take_claim(reader)
    }

    /// Ends this handle's lease on `key`; the last view to be released then frees the entry.
    /// Returns whether there was such a lease.
    ///
    /// # Errors
    /// Only those that [any call](Writer) can give.
    pub fn end_lease(&self, key: Key) -> Result<bool> {
        let store = self.enter()?;
        let is_our_lease = |_, word: EntryWord| {
            let is_lease = word.has(EntryWord::LEASED) && !word.is_cached();
            word.is_open() && is_lease && word.writer() == self.attachment.slot()
        };
        let Some((index, word)) = store.find_where(key, is_our_lease)? else {
            return Ok(false);
        };

        let settler = self.attachment.settler();
        settler.close_if_open(EntryRef::new(index, word), Cause::LeaseEnded);
        Ok(true)
    }

    /// Promises to publish this session's keys, so that readers get `WriterDied` if this process
    /// dies, even for keys that it had not reserved yet. Dropping the writer is not a death.
    ///
    /// A handle owns one thing at a time, and takes a session over from any earlier owner.
    ///
    /// # Errors
    /// Only those that [any call](Writer) can give.
    pub fn own_session(&self, session: Session) -> Result<()> {
        let store = self.enter()?;
        store.owners.set(self.attachment.slot(), Some(session));
        Ok(())
    }

    /// Like [`own_session`](Self::own_session), for every key. A store can have several owners.
    /// Once all are dead, readers get `WriterDied` until another writer attaches.
    ///
    /// # Errors
    /// Only those that [any call](Writer) can give.
    pub fn own_store(&self) -> Result<()> {
        let store = self.enter()?;
        store.owners.set(self.attachment.slot(), None);
        Ok(())
    }

    /// What every call starts with: it takes its turn to sweep, and fails if it cannot go on.
    #[inline]
    pub(in crate::store) fn enter(&self) -> Result<&MappedStore> {
        self.attachment.check_process()?;
        self.attachment.sweep_if_due();
        self.attachment.check_present()?;
        Ok(&self.attachment.store)
    }
}

#[cold]
fn too_large(request: &Request<'_>, limit: u64) -> Error {
    let what = if request.key.is_digest {
        "the plan".into()
    } else {
        request.key.of_round().to_string()
    };
    error!(
        TooLarge,
        "{what} is {} bytes, over the store's limit of {limit}; create the store with higher plan \
         and overflow limits",
        request.len
    )
}
