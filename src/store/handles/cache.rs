//! Entries that stay until their room is wanted, and the turn to make one that is missing.
//!
//! A cached entry has a digest for its key, and a lease that is not bound to its writer. A vacancy
//! is such an entry with no bytes, which stays RESERVED until it is dropped. So the entry protocol
//! does all the work: the writers' lock admits one vacancy for a key, closing it wakes the key's
//! waiters, and the reaper closes that of a dead process.

use std::sync::Arc;
use std::time::Duration;

use super::reader::Waiting;
use super::view::View;
use super::writer::Writer;
use crate::error::error;
use crate::plan::{Private, Tag};
use crate::store::attachment::{Attachment, Pace, Pin, Publisher, Purpose, Request, Unpublished};
use crate::store::format::{Cause, EntryWord, State};
use crate::store::keep::Keep;
use crate::store::mapped::MappedStore;
use crate::store::parts::EntryRef;
use crate::{Content, Deadline, Key, Result};

/// The death of a vacancy's holder raises no signal, so its waiters check on it as often as those
/// of the writers' lock check on that one's holder.
const PROBE_INTERVAL: Duration = Duration::from_millis(20);

/// Values that one process makes and all can use, found by a [digest](Key::from_digest) of whatever
/// they depend on.
///
/// An entry outlives its maker. It stays until it is evicted, or until the cache or any publish
/// wants its room: the least recently used goes first. Views stay valid whatever is evicted. A store
/// has one cache, of which this is a handle that threads can share. Besides the errors listed, calls
/// can give `Removed`, `Damaged`, and `Forked` in a child process.
///
/// ```
/// use plancast::{Key, Lookup};
///
/// # let dir = tempfile::tempdir_in("/dev/shm")?;
/// # let store = plancast::Store::options().size(1 << 20).create(dir.path().join("store"))?;
/// # let timeout = std::time::Duration::from_secs(30);
/// # let digest_of_statement = [7; 32];
/// let cache = store.cache()?;
/// let key = Key::from_digest(digest_of_statement);
/// let plan = match cache.lookup(key, timeout)? {
///     Lookup::Hit(view) => view,
///     // Whoever else wants this key now waits for it.
///     Lookup::Miss(vacancy) => vacancy.fill("scan orders", timeout)?,
/// };
/// assert_eq!(plan.bytes()?, b"scan orders");
/// assert!(matches!(cache.lookup(key, timeout)?, Lookup::Hit(_)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Cache {
    writer: Writer,
    max_bytes: u64,
}

/// What [`Cache::lookup`] found.
#[derive(Debug)]
#[must_use]
pub enum Lookup {
    /// The cached entry.
    Hit(View),
    /// There is none, and it is this caller's turn to make it.
    Miss(Vacancy),
}

/// The turn to make a key's entry. If it is dropped, or its process dies, a waiter gets the turn.
#[derive(Debug)]
#[must_use = "dropping it gives the turn to another process"]
pub struct Vacancy {
    cache: Cache,
    key: Key,
    _placeholder: Unpublished,
}

impl Cache {
    pub(super) fn attach(store: &Arc<MappedStore>) -> Result<Self> {
        // Unlike `Writer::attach`, this does not pass for the successor of a dead owner.
        let attachment = Attachment::new(store, Purpose::Writer(Pace::AtOnce))?;
        Ok(Self {
            writer: Writer { attachment },
            max_bytes: store.geometry.arena_bytes() / 2,
        })
    }

    /// The most that the cached entries may take in all, after this handle has added one. The
    /// default is half of the store's arena. They also take at most half of its entries.
    #[must_use]
    pub fn max_bytes(self, max_bytes: u64) -> Self {
        Self { max_bytes, ..self }
    }

    /// Finds the entry for `key`, or gives the caller the turn to make it. While another has that
    /// turn, it waits. A hit takes no lock.
    ///
    /// # Errors
    /// `TimedOut`, after which the wait can be resumed; `Full` if the store has no entry to spare;
    /// `InvalidInput` unless `key` is a digest.
    pub fn lookup(&self, key: Key, deadline: impl Into<Deadline>) -> Result<Lookup> {
        let deadline = deadline.into();
        let attachment = &*self.writer.attachment;
        let table = &attachment.store.table;
        let signal = table.signal(table.bucket_of(key));

        let mut waiting = None;
        let mut ticket = None;
        loop {
            if let Some(view) = self.peek(key)? {
                attachment.store.note_use(view.pin().entry().index);
                return Ok(Lookup::Hit(view));
            }

            let Some((index, word)) = self.find(key, EntryWord::is_open)? else {
                match self.take_turn(key, deadline)? {
                    Some(vacancy) => return Ok(Lookup::Miss(vacancy)),
                    None => continue,
                }
            };
            if word.state() == State::Live {
                continue;
            }

            // The first miss only announces, so that the look before each sleep follows a ticket.
            let Some(ticket) = ticket.take() else {
                waiting.get_or_insert_with(|| Waiting::show(attachment, key));
                if !attachment.store.is_writer_alive(index, word) {
                    attachment.sweeper().sweep();
                }
                ticket = Some(signal.announce());
                continue;
            };
            let Some(slice) = deadline.slice(PROBE_INTERVAL) else {
                return Err(error!(
                    TimedOut,
                    "timed out waiting for {key}: the handle in slot {} is still making it",
                    word.writer()
                ));
            };
            signal.sleep(ticket, slice);
        }
    }

    /// Makes the vacancy for `key`, unless somebody else has just made it or its entry.
    fn take_turn(&self, key: Key, deadline: Deadline) -> Result<Option<Vacancy>> {
        self.writer.enter()?;
        let publisher = Publisher::lock(&self.writer.attachment, deadline)?;
        if self.find(key, EntryWord::is_open)?.is_some() {
            return Ok(None);
        }
        let pin = publisher.insert(&Request::new(key, 0, Tag::OPAQUE, &Keep::cached()))?;
        drop(publisher);

        Ok(Some(Vacancy {
            cache: self.clone(),
            key,
            _placeholder: Unpublished::open(pin)?,
        }))
    }

    /// The entry for `key`, if there is one. It neither waits nor counts as a use.
    ///
    /// # Errors
    /// `InvalidInput` unless `key` is a digest.
    pub fn peek(&self, key: Key) -> Result<Option<View>> {
        let attachment = &self.writer.attachment;
        attachment.check_process()?;
        attachment.check_present()?;
        if !key.is_digest {
            return Err(error!(
                InvalidInput,
                "{key} is a round's key, which is used once; the cache takes a digest"
            ));
        }

        while let Some((index, word)) = self.find(key, |word| word.state() == State::Live)? {
            if let Some(pin) = Pin::new(attachment, index, word, attachment.clock.now_ms()) {
                return View::open(key, pin).map(Some);
            }
        }
        Ok(None)
    }

    /// The key and the size of each entry, from the least recently used to the most.
    ///
    /// # Errors
    /// Only those that [any call](Cache) can give.
    pub fn list(&self) -> Result<Vec<(Key, u64)>> {
        let entries = &self.writer.enter()?.entries;
        let listed = entries.cached().into_iter().filter_map(|(index, word)| {
            let entry = (entries.key(index), entries.extent(index).len);
            (word.state() == State::Live && entries.is_current(index, word)).then_some(entry)
        });
        Ok(listed.collect())
    }

    /// Evicts the entry that `view` shows, as when it proves stale. A newer one of its key stays.
    ///
    /// # Errors
    /// `InvalidInput` unless `view` came from this handle or a clone.
    pub fn evict(&self, view: &View) -> Result<()> {
        self.writer.enter()?;
        let pin = view.pin();
        if !Arc::ptr_eq(pin.attachment(), &self.writer.attachment) {
            let key = view.key();
            return Err(error!(
                InvalidInput,
                "the view of {key} came from another handle; evict it through that one"
            ));
        }
        self.close(pin.entry());
        Ok(())
    }

    /// Evicts every entry. Those that are still being made will be added.
    ///
    /// # Errors
    /// Only those that [any call](Cache) can give.
    pub fn clear(&self) -> Result<()> {
        for (index, word) in self.writer.enter()?.entries.cached() {
            if word.state() == State::Live {
                self.close(EntryRef::new(index, word));
            }
        }
        Ok(())
    }

    fn close(&self, entry: EntryRef) {
        let settler = self.writer.attachment.settler();
        settler.close_if_open(entry, Cause::LeaseEnded);
    }

    /// The cache's first entry or vacancy for `key` whose word is `wanted`.
    fn find(
        &self,
        key: Key,
        wanted: impl Fn(EntryWord) -> bool,
    ) -> Result<Option<(usize, EntryWord)>> {
        let store = &self.writer.attachment.store;
        store.find_where(key, |_, word| word.is_cached() && wanted(word))
    }
}

impl Vacancy {
    /// Adds `content` to the cache, wakes those who wait for it, and gives a view of it. The
    /// deadline bounds the wait for the [writers' lock](Writer).
    ///
    /// # Errors
    /// `TooLarge` past the [cache's limit](Cache::max_bytes); `Full` if entries that cannot be
    /// evicted have the room; `TimedOut`. The turn then goes to a waiter.
    pub fn fill(
        self,
        content: &(impl Content + ?Sized),
        deadline: impl Into<Deadline>,
    ) -> Result<View> {
        let deadline = deadline.into();
        let keep = Keep::cached();
        let reservation = content.lend_payload(Private, |payload| {
            let request = Request {
                cache_bytes: Some(self.cache.max_bytes),
                ..Request::new(self.key, payload.bytes.len(), payload.tag, &keep)
            };
            let mut reservation = self.cache.writer.reserve_for(&request, deadline)?;
            reservation.append(payload.bytes)?;
            Ok::<_, crate::Error>(reservation)
        })??;

        // The vacancy goes only after this, so that no waiter finds the key missing.
        reservation.commit_to_view()
    }
}
