use std::sync::Arc;
use std::time::Duration;

use super::attachment::{Attachment, Purpose};
use super::entry::EntryRef;
use super::extent::Unpublished;
use super::keep::Keep;
use super::publish::Request;
use super::reservation::Reservation;
use super::segment::Segment;
use super::signal::WAIT_SLICE;
use super::word::{Cause, State, Word};
use crate::error::error;
use crate::plan::{Private, Tag};
use crate::sys::crash_point;
use crate::sys::sync::Relaxed;
use crate::{Content, Deadline, ErrorKind, Key, Payload, Result, Session};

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
/// # let patience = std::time::Duration::from_secs(30);
/// let (writer, key) = (store.writer()?, Key::new(7, 1, 0));
/// writer.publish(key, "scan orders", Keep::claims(2), patience)?;
/// assert_eq!(store.reader()?.wait(key, patience)?.bytes()?, b"scan orders");
///
/// // The second reader comes too late.
/// writer.cancel(key, "the client went away", patience)?;
/// assert_eq!(store.reader()?.wait(key, patience).unwrap_err().kind(), ErrorKind::Cancelled);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Writer {
    pub(crate) attachment: Arc<Attachment>,
}

impl Writer {
    pub(super) fn attach(segment: &Arc<Segment>) -> Result<Self> {
        let attachment = Attachment::new(segment, Purpose::Writer)?;
        segment.forget_dead_store_owners();
        Ok(Self { attachment })
    }

    /// Copies `content` into the store under `key`, and wakes the readers that wait for it.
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
    fn reserve_for(&self, request: &Request<'_>, deadline: Deadline) -> Result<Reservation> {
        let segment = &self.attachment.segment;
        let mut ticket = None;
        loop {
            let full = match self.try_reserve(request, deadline) {
                Err(error) if error.kind() == ErrorKind::Full => error,
                done => return done,
            };
            let Some(slice) = deadline
                .slice(WAIT_SLICE)
                .filter(|_| request.keep.wait_for_space)
            else {
                self.count_refusal();
                return Err(full);
            };
            // The first miss only announces, so that the try before each sleep follows a ticket.
            if let Some(ticket) = ticket {
                segment.status().space.sleep(ticket, slice);
            }
            ticket = Some(segment.status().space.announce());
        }
    }

    /// One attempt, which waits for the lock but not for space.
    #[inline(always)]
    pub(crate) fn try_reserve(
        &self,
        request: &Request<'_>,
        deadline: Deadline,
    ) -> Result<Reservation> {
        self.attachment.prefetch_for_insert(request.key);
        let segment = self.enter()?;
        request.keep.validate(segment.slots.len())?;
        segment.check_size(request.key, request.len)?;
        let mut is_retry = false;
        let pin = loop {
            let inserted = self
                .attachment
                .insert(&self.attachment.lock(deadline)?, request);
            match inserted {
                // The room, or the key, may be held by a process that has just died.
                Err(error) if !is_retry && self.swept_after(error.kind(), request.key) => {
                    is_retry = true
                }
                inserted => break inserted?,
            }
        };
        let entry = pin.entry();
        match Unpublished::open(pin) {
            Ok(room) => Ok(Reservation::new(request.key, room)),
            Err(error) => {
                segment.close_if_open(entry, Cause::Withdrawn);
                Err(error)
            }
        }
    }

    #[cold]
    fn swept_after(&self, refusal: ErrorKind, key: Key) -> bool {
        let (segment, clock) = (&self.attachment.segment, self.attachment.clock);
        match refusal {
            ErrorKind::Full => segment.sweep_if_older(clock, FULL_SWEEP_INTERVAL),
            // A replacement must not have to wait for its predecessor to be found dead.
            ErrorKind::AlreadyExists => {
                let orphaned = |(index, word): (usize, Word)| {
                    // Relaxed: a stale value only costs a sweep.
                    !segment.is_alive(
                        word.writer(),
                        segment.ledgers[index].incarnation.load(Relaxed),
                    )
                };
                if segment
                    .find(key)
                    .is_ok_and(|found| found.is_some_and(orphaned))
                {
                    segment.sweep(clock);
                }
                // Even without that: another process may have swept since the refusal.
                true
            }
            _ => false,
        }
    }

    pub(crate) fn count_refusal(&self) {
        self.attachment
            .segment
            .totals()
            .refused
            .fetch_add(1, Relaxed); // A statistic.
        crash_point!("publish.refused");
    }

    /// Cancels `key`, before or after its publish. Readers get `Cancelled`, with the first 248 bytes
    /// of `reason`; views already taken stay valid. The first cancel or failure of a key stands.
    ///
    /// # Errors
    /// `Full` if the key has no entry and none is free to remember the cancel.
    pub fn cancel(&self, key: Key, reason: &str, deadline: impl Into<Deadline>) -> Result<()> {
        self.condemn(key, Cause::Cancelled, reason, deadline.into())
    }

    /// Like [`cancel`](Self::cancel), but readers get `Failed`.
    ///
    /// # Errors
    /// As for [`cancel`](Self::cancel).
    pub fn fail(&self, key: Key, reason: &str, deadline: impl Into<Deadline>) -> Result<()> {
        self.condemn(key, Cause::Failed, reason, deadline.into())
    }

    pub(crate) fn condemn(
        &self,
        key: Key,
        cause: Cause,
        reason: &str,
        deadline: Deadline,
    ) -> Result<()> {
        let segment = self.enter()?;
        self.attachment
            .condemn(&self.attachment.lock(deadline)?, key, cause, reason)?;
        // If the file was deleted, the readers may be in a new store, and hear nothing of this.
        segment.notice_removal();
        segment.check_present()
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
        let (segment, attachment) = (self.enter()?, &self.attachment);
        let lock = attachment.lock(deadline.into())?;
        for (index, ledger) in segment.ledgers.iter().enumerate() {
            let word = segment.word(index);
            // Relaxed: records are written under the lock.
            let ours = word.has_record()
                && word.writer() == attachment.slot
                && ledger.incarnation.load(Relaxed) == attachment.incarnation;
            if ours
                && word.state() != State::Free
                && segment.entries[index].key.load().session() == Some(session)
            {
                attachment.condemn_entry(&lock, index, Cause::Cancelled, reason);
            }
        }
        Ok(())
    }

    /// Gives up on a reader that will not come: the one named, or with `None` an anonymous one.
    /// Returns whether there was such a claim.
    ///
    /// # Errors
    /// Only those that [any call](Writer) can give.
    pub fn revoke(&self, key: Key, reader: Option<u32>) -> Result<bool> {
        let segment = self.enter()?;
        let found = segment.find_where(key, |index, word| {
            word.state() == State::Live
                && word.has(Word::NAMED) == reader.is_some()
                && segment.has_claim(index, word, reader)
        })?;
        Ok(found.is_some_and(|(index, word)| {
            self.revoke_claim(
                EntryRef {
                    index,
                    generation: word.generation(),
                },
                reader,
            )
        }))
    }

    pub(crate) fn revoke_claim(&self, entry: EntryRef, reader: Option<u32>) -> bool {
        let segment = &self.attachment.segment;
        self.attachment
            .pin_live(entry)
            .is_some_and(|_pin| segment.take_claim(entry.index, segment.word(entry.index), reader))
    }

    /// Ends this handle's lease on `key`; the last view to be released then frees the entry.
    /// Returns whether there was such a lease.
    ///
    /// # Errors
    /// Only those that [any call](Writer) can give.
    pub fn end_lease(&self, key: Key) -> Result<bool> {
        let segment = self.enter()?;
        let leased = |_, word: Word| {
            word.is_open() && word.has(Word::LEASED) && word.writer() == self.attachment.slot
        };
        let Some((index, word)) = segment.find_where(key, leased)? else {
            return Ok(false);
        };
        segment.close_if_open(
            EntryRef {
                index,
                generation: word.generation(),
            },
            Cause::LeaseEnded,
        );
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
        self.enter().map(|_| self.attachment.own(Some(session)))
    }

    /// Like [`own_session`](Self::own_session), for every key. A store can have several owners.
    /// Once all are dead, readers get `WriterDied` until another writer attaches.
    ///
    /// # Errors
    /// Only those that [any call](Writer) can give.
    pub fn own_store(&self) -> Result<()> {
        self.enter().map(|_| self.attachment.own(None))
    }

    #[inline]
    fn enter(&self) -> Result<&Segment> {
        self.attachment.check_process()?;
        self.attachment.sweep_if_due();
        self.attachment.segment.check_present()?;
        Ok(&self.attachment.segment)
    }
}

impl Segment {
    /// The most that an entry could have even in an empty store.
    pub(super) fn max_plan(&self) -> u64 {
        let limits = self.geometry.limits;
        limits
            .max_plan
            .min(self.geometry.arena_bytes().max(limits.max_overflow))
    }

    #[inline(always)]
    fn check_size(&self, key: Key, len: u64) -> Result<()> {
        let limit = self.max_plan();
        if len <= limit {
            return Ok(());
        }
        let what = if key.is_digest {
            "the plan".into()
        } else {
            key.of_round().to_string()
        };
        Err(error!(
            TooLarge,
            "{what} is {len} bytes, over the store's limit of {limit}; create the store with higher \
             plan and overflow limits"
        ))
    }

    /// The cancel or failure that `key` has met, if any.
    pub(crate) fn verdict(&self, key: Key) -> Option<crate::Error> {
        let (index, word) = self
            .find(key)
            .ok()?
            .filter(|(_, word)| word.cause().is_verdict())?;
        self.epitaph(index, word, key)
    }

    #[cfg(feature = "dispatch")]
    pub(crate) fn fits_arena(&self, len: u64) -> bool {
        len <= self.geometry.arena_bytes()
    }

    /// Whether the last insert found no entry free. Relaxed: it only guides eviction.
    #[cfg(feature = "dispatch")]
    pub(crate) fn lacks_entries(&self) -> bool {
        self.allocator().queue_len.load(Relaxed) == 0
    }

    #[cfg(feature = "dispatch")]
    pub(crate) fn slot_count(&self) -> usize {
        self.slots.len()
    }
}
