use std::sync::Arc;
use std::time::Duration;

use super::doorbell::Doorbell;
use super::view::View;
use crate::error::error;
use crate::store::attachment::prefetch::{self, Waking};
use crate::store::attachment::{Attachment, Pin, Purpose};
use crate::store::format::{Cause, EntryWord, State, WAIT_SLICE};
use crate::store::keep::check_name;
use crate::store::mapped::MappedStore;
use crate::store::parts::{consumed, writer_died};
use crate::{Deadline, Error, Key, Result};

/// An entry's index, and its word at a moment when it answered for a key.
type Found = (usize, EntryWord);

/// Takes views of entries. It takes no lock that another process can hold, and threads can share it.
///
/// Each view spends one claim. Every way of asking ends with the view or with a cause: `Cancelled`,
/// `Failed` or `Finished`; `Consumed` if no claim is left for this reader; `Expired`; `WriterDied`;
/// `Removed`; `Damaged`; or `Forked` in a child process.
///
/// ```
/// use plancast::{ErrorKind, Keep, Key};
///
/// # let dir = tempfile::tempdir_in("/dev/shm")?;
/// # let store = plancast::Store::options().size(1 << 20).create(dir.path().join("store"))?;
/// # let timeout = std::time::Duration::from_secs(30);
/// let reader = store.reader()?;
/// let writer = store.writer()?;
/// let key = Key::new(7, 1, 0);
/// assert!(reader.try_view(key)?.is_none());
///
/// std::thread::spawn(move || writer.publish(key, "scan orders", Keep::claims(1), timeout));
/// assert_eq!(reader.wait(key, timeout)?.bytes()?, b"scan orders");
///
/// // That was the only claim.
/// assert_eq!(reader.try_view(key).unwrap_err().kind(), ErrorKind::Consumed);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Reader {
    attachment: Arc<Attachment>,
    name: Option<u32>,
    spends_claims: bool,
}

impl Reader {
    pub(super) fn attach(store: &Arc<MappedStore>, name: Option<u32>) -> Result<Self> {
        if let Some(name) = name {
            check_name(name, store.slots.len())?;
        }
        Ok(Self {
            attachment: Attachment::new(store, Purpose::Reader)?,
            name,
            spends_claims: true,
        })
    }

    /// A clone whose views spend no claim, for a look at an entry that is still kept for others.
    #[must_use]
    pub fn peeking(&self) -> Self {
        Self {
            spends_claims: false,
            ..self.clone()
        }
    }

    /// Takes a view if `key` is published. For an entry in the arena, that and the release make no
    /// system call and no allocation.
    ///
    /// # Errors
    /// Any of the [causes](Reader).
    pub fn try_view(&self, key: Key) -> Result<Option<View>> {
        if let Some(view) = self.acquire(key)? {
            return Ok(Some(view));
        }
        self.attachment.sweep_if_due();

        // A publish from before the doorbell was armed has rung nothing.
        let bucket = self.attachment.store.table.bucket_of(key);
        let is_armed = self.attachment.arm(Some(bucket));
        if is_armed {
            self.acquire(key)
        } else {
            Ok(None)
        }
    }

    /// Sleeps until `key` is published, and takes a view.
    ///
    /// # Errors
    /// `TimedOut`, after which the wait can be resumed, or any of the [causes](Reader).
    pub fn wait(&self, key: Key, deadline: impl Into<Deadline>) -> Result<View> {
        let deadline = deadline.into();
        let attachment = &*self.attachment;
        let table = &attachment.store.table;
        let signal = table.signal(table.bucket_of(key));

        // Looks, announces, looks, sleeps, and so on, through a single inlined copy of the acquire.
        let mut waiting = None;
        let mut ticket = None;
        loop {
            if let Some(view) = self.acquire(key)? {
                return Ok(view);
            }

            if let Some(ticket) = ticket.take() {
                let Some(slice) = deadline.slice(WAIT_SLICE) else {
                    return Err(self.timed_out(key));
                };
                let waking = Waking::new(attachment, signal);
                signal.sleep(ticket, slice);
                waking.prefetch();
            } else {
                if waiting.is_none() {
                    waiting = Some(Waiting::show(attachment, key));
                }
                attachment.sweep_if_due();
                ticket = Some(signal.announce());
            }
        }
    }

    /// Looks for `key` every `interval`, without asking to be woken. Zero spins.
    ///
    /// # Errors
    /// As for [`wait`](Self::wait).
    #[inline]
    pub fn wait_polling(
        &self,
        key: Key,
        interval: Duration,
        deadline: impl Into<Deadline>,
    ) -> Result<View> {
        let deadline = deadline.into();
        self.attachment.check_process()?;
        let _waiting = Waiting::show(&self.attachment, key);

        // A spinner looks several times between its readings of the clock, which take longer.
        let looks = if interval.is_zero() { 16 } else { 1 };
        loop {
            for _ in 0..looks {
                if let Some(view) = self.acquire(key)? {
                    return Ok(view);
                }
            }

            self.attachment.sweep_if_due();
            let Some(slice) = deadline.slice(WAIT_SLICE) else {
                return Err(self.timed_out(key));
            };
            if interval.is_zero() {
                std::hint::spin_loop();
            } else {
                std::thread::sleep(slice.min(interval));
            }
        }
    }

    /// A descriptor that rings when a key that [`try_view`](Self::try_view) has missed may be ready.
    ///
    /// # Errors
    /// `Denied` or `Io` if its pipe cannot be made beside the store.
    pub fn doorbell(&self) -> Result<Doorbell> {
        Doorbell::new(&self.attachment)
    }

    #[inline(always)]
    fn acquire(&self, key: Key) -> Result<Option<View>> {
        let attachment = &self.attachment;
        let store = &*attachment.store;
        attachment.check_process()?;
        store.file.check_present()?;

        let mut found = store.find(key)?;
        loop {
            let Some((index, word)) = found else {
                if !store.owners.have_died(key) {
                    return Ok(None);
                }
                found = Some(self.find_after_death(key)?);
                continue;
            };

            let now_ms = attachment.clock.now_ms();
            if word.state() == State::Live && !store.entries.is_expired(index, now_ms) {
                prefetch::for_view(store, index);
                if let Some(pin) = Pin::new(attachment, index, word, now_ms) {
                    // Mapping can fail, so it comes before the claim, which cannot be given back.
                    let view = View::open(key, pin)?;
                    if !self.spends_claims || view.pin().claim(self.name) {
                        return Ok(Some(view));
                    }
                    drop(view);
                    found = self.find_twin(key, word)?;
                    continue;
                }
            } else if matches!(word.state(), State::Init | State::Reserved) {
                return Ok(None);
            }
            found = self.find_again(key, index, word)?;
        }
    }

    /// After an entry was found ended, expired or changing: its cause, or what to try instead.
    #[cold]
    fn find_again(&self, key: Key, index: usize, word: EntryWord) -> Result<Option<Found>> {
        let attachment = &*self.attachment;
        let entries = &attachment.store.entries;
        if word.state() != State::Live {
            if let Some(error) = entries.close_error(index, word, key) {
                return Err(error);
            }
        } else if entries.is_expired(index, attachment.clock.now_ms()) {
            attachment.settler().close(index, word, Cause::Expired);
        }
        attachment.store.find(key)
    }

    /// After a miss and its owner's death. The owner may have published between the two.
    #[cold]
    fn find_after_death(&self, key: Key) -> Result<Found> {
        let found = self.attachment.store.find(key)?;
        found.ok_or_else(|| writer_died(key))
    }

    /// After an entry had no claim for this reader, looks for another with the same digest that has.
    #[cold]
    fn find_twin(&self, key: Key, spent: EntryWord) -> Result<Option<Found>> {
        if !key.is_digest {
            return Err(self.no_claim(key, spent));
        }

        let store = &*self.attachment.store;
        let twin = store.find_where(key, |index, word| {
            word.state() == State::Live
                && (word.has(EntryWord::LEASED) || store.entries.has_claim(index, word, self.name))
        })?;

        // An entry without anonymous claims has closed, and a digest leaves no tombstone.
        if twin.is_none() && spent.has(EntryWord::NAMED) {
            return Err(self.no_claim(key, spent));
        }
        Ok(twin)
    }

    #[cold]
    fn no_claim(&self, key: Key, word: EntryWord) -> Error {
        match self.name {
            _ if !word.has(EntryWord::NAMED) => consumed(key),
            Some(name) => {
                error!(
                    Consumed,
                    "reader {name}'s claim on {key} is spent, or it never had one"
                )
            }
            None => error!(
                Consumed,
                "{key} is kept for named readers; attach as one of them"
            ),
        }
    }

    #[cold]
    fn timed_out(&self, key: Key) -> Error {
        match self.attachment.store.find(key) {
            Ok(Some(_)) => {
                error!(
                    TimedOut,
                    "timed out waiting for {key}: its writer is still filling it"
                )
            }
            _ => error!(
                TimedOut,
                "timed out waiting for {key}: nothing was published under that key"
            ),
        }
    }
}

/// Shows a wait in `stat` until it is dropped.
pub(super) struct Waiting<'a>(&'a Attachment);

impl<'a> Waiting<'a> {
    #[inline]
    pub(super) fn show(attachment: &'a Attachment, key: Key) -> Self {
        let slots = &attachment.store.slots;
        slots.note_waiting(attachment.slot(), key, attachment.clock.now_ms());
        Self(attachment)
    }
}

impl Drop for Waiting<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.store.slots.note_not_waiting(self.0.slot());
    }
}
