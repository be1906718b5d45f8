use std::sync::Arc;
use std::time::Duration;

use super::attachment::{Attachment, Purpose};
use super::doorbell::Doorbell;
use super::entry::{consumed, writer_died};
use super::keep::check_name;
use super::segment::Segment;
use super::signal::WAIT_SLICE;
use super::view::View;
use super::word::{Cause, State, Word};
use crate::error::error;
use crate::sys::crash_point;
use crate::sys::sync::Relaxed;
use crate::{Deadline, Error, Key, Result};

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
/// # let patience = std::time::Duration::from_secs(30);
/// let (reader, writer, key) = (store.reader()?, store.writer()?, Key::new(7, 1, 0));
/// assert!(reader.try_view(key)?.is_none());
///
/// std::thread::spawn(move || writer.publish(key, "scan orders", Keep::claims(1), patience));
/// assert_eq!(reader.wait(key, patience)?.bytes()?, b"scan orders");
///
/// // That was the only claim.
/// assert_eq!(reader.try_view(key).unwrap_err().kind(), ErrorKind::Consumed);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Reader {
    attachment: Arc<Attachment>,
    name: Option<u32>,
}

impl Reader {
    pub(super) fn attach(segment: &Arc<Segment>, name: Option<u32>) -> Result<Self> {
        name.map_or(Ok(()), |name| check_name(name, segment.slots.len()))?;
        Ok(Self {
            attachment: Attachment::new(segment, Purpose::Reader)?,
            name,
        })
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
        if self
            .attachment
            .arm(Some(self.attachment.segment.bucket_of(key)))
        {
            return self.acquire(key);
        }
        Ok(None)
    }

    /// Sleeps until `key` is published, and takes a view.
    ///
    /// # Errors
    /// `TimedOut`, after which the wait can be resumed, or any of the [causes](Reader).
    pub fn wait(&self, key: Key, deadline: impl Into<Deadline>) -> Result<View> {
        let (attachment, segment) = (&*self.attachment, &*self.attachment.segment);
        let signal = &segment.buckets[segment.bucket_of(key)].signal;
        let (deadline, mut waiting, mut ticket) = (deadline.into(), None, None);
        // Looks, announces, looks, sleeps, and so on, through a single inlined copy of the acquire.
        loop {
            if let Some(view) = self.acquire(key)? {
                return Ok(view);
            }
            if let Some(ticket) = ticket.take() {
                let slice = deadline
                    .slice(WAIT_SLICE)
                    .ok_or_else(|| self.timed_out(key))?;
                let waking = attachment.before_sleep(signal);
                signal.sleep(ticket, slice);
                waking.prefetch();
            } else {
                waiting.get_or_insert_with(|| attachment.describe_wait(key));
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
        let _waiting = self.attachment.describe_wait(key);
        // A spinner looks several times between its readings of the clock, which take longer.
        let looks = if interval.is_zero() { 16 } else { 1 };
        loop {
            for _ in 0..looks {
                if let Some(view) = self.acquire(key)? {
                    return Ok(view);
                }
            }
            self.attachment.sweep_if_due();
            let slice = deadline
                .slice(WAIT_SLICE)
                .ok_or_else(|| self.timed_out(key))?;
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
        let (attachment, segment) = (&self.attachment, &*self.attachment.segment);
        attachment.check_process()?;
        segment.check_present()?;
        let mut found = segment.find(key)?;
        loop {
            let Some((index, word)) = found else {
                if !segment.owner_died(key) {
                    return Ok(None);
                }
                found = Some(self.find_after_death(key)?);
                continue;
            };
            let now_ms = attachment.clock.now_ms();
            if word.state() == State::Live && !segment.is_expired(index, now_ms) {
                segment.prefetch_for_view(index);
                if let Some(pin) = attachment.pin(index, word, now_ms) {
                    // Mapping can fail, so it comes before the claim, which cannot be given back.
                    let view = View::open(key, pin)?;
                    if view.pin().claim(self.name) {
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
    fn find_again(&self, key: Key, index: usize, word: Word) -> Result<Option<(usize, Word)>> {
        let segment = &*self.attachment.segment;
        if word.state() != State::Live {
            segment.epitaph(index, word, key).map_or(Ok(()), Err)?;
        } else if segment.is_expired(index, self.attachment.clock.now_ms()) {
            segment.close(index, word, Cause::Expired);
        }
        segment.find(key)
    }

    /// After a miss and its owner's death. The owner may have published between the two.
    #[cold]
    fn find_after_death(&self, key: Key) -> Result<(usize, Word)> {
        self.attachment
            .segment
            .find(key)?
            .ok_or_else(|| writer_died(key))
    }

    /// After an entry had no claim for this reader, looks for another with the same digest that has.
    #[cold]
    fn find_twin(&self, key: Key, spent: Word) -> Result<Option<(usize, Word)>> {
        let segment = &*self.attachment.segment;
        if !key.is_digest {
            return Err(self.no_claim(key, spent));
        }
        let twin = segment.find_where(key, |index, word| {
            word.state() == State::Live
                && (word.has(Word::LEASED) || segment.has_claim(index, word, self.name))
        })?;
        // An entry without anonymous claims has closed, and a digest leaves no tombstone.
        if twin.is_none() && spent.has(Word::NAMED) {
            return Err(self.no_claim(key, spent));
        }
        Ok(twin)
    }

    #[cold]
    fn no_claim(&self, key: Key, word: Word) -> Error {
        match self.name {
            _ if !word.has(Word::NAMED) => consumed(key),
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
        match self.attachment.segment.find(key) {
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

/// Shows a wait in `stat` until it is dropped. Relaxed throughout: it is only for display.
struct Waiting<'a>(&'a Attachment);

impl Attachment {
    #[inline]
    fn describe_wait(&self, key: Key) -> Waiting<'_> {
        let record = &self.segment.slots[self.slot];
        record.waiting_for.store(key);
        record.waiting_since_ms.store(self.clock.now_ms(), Relaxed);
        crash_point!("wait.described");
        Waiting(self)
    }
}

impl Drop for Waiting<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.segment.slots[self.0.slot]
            .waiting_since_ms
            .store(0, Relaxed);
        crash_point!("wait.ended");
    }
}
