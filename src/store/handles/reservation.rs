use std::io;
use std::sync::Arc;

use super::view::View;
use crate::error::error;
use crate::store::attachment::{Attachment, Unpublished, prefetch};
use crate::store::format::{EntryWord, State};
use crate::store::mapped::MappedStore;
use crate::store::parts::EntryRef;
use crate::sys::crash_point;
use crate::{Error, Key, Result};

/// Room for one entry, being filled in place from its start to its end.
///
/// Fill it through [`io::Write`] or [`fill`](Self::fill), then [`commit`](Self::commit). Dropping it
/// instead tells waiting readers that the writer gave up. Once more has been written than fits, it
/// can only be dropped. The room stays this writer's own even if
/// the key is cancelled meanwhile.
///
/// ```
/// # use std::{io::Write, time::Duration};
/// # use plancast::{Keep, Key, Store};
/// # let dir = tempfile::tempdir_in("/dev/shm")?;
/// # let store = Store::options().size(1 << 20).create(dir.path().join("store"))?;
/// let key = Key::new(7, 1, 0);
/// let second = Duration::from_secs(1);
/// let mut reservation = store.writer()?.reserve(key, 6, Keep::claims(1), second)?;
/// reservation.write_all(b"seq ")?;
/// reservation.fill(2, |bytes| bytes.copy_from_slice(b"42"))?;
/// reservation.commit()?;
/// assert_eq!(store.reader()?.wait(key, second)?.bytes()?, b"seq 42");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use = "nothing is published until `commit`"]
pub struct Reservation {
    key: Key,
    filled: usize,
    /// Whether bytes were refused. A `BufWriter` that is dropped hides that from its owner.
    is_overrun: bool,
    room: Unpublished,
}

impl Reservation {
    #[inline(always)]
    pub(in crate::store) fn new(key: Key, room: Unpublished) -> Self {
        Self {
            key,
            filled: 0,
            is_overrun: false,
            room,
        }
    }

    /// How many bytes are still to be written.
    #[inline(always)]
    pub fn remaining(&self) -> usize {
        self.room.len() - self.filled
    }

    #[cfg(feature = "dispatch")]
    pub(crate) fn entry(&self) -> EntryRef {
        self.room.entry()
    }

    #[cfg(feature = "dispatch")]
    pub(crate) fn is_overflow(&self) -> bool {
        self.room.is_overflow()
    }

    /// Appends `len` bytes: zeroes, which `write` then changes in place.
    ///
    /// # Errors
    /// `InvalidInput` if fewer than `len` remain; `Forked`.
    pub fn fill<R>(&mut self, len: usize, write: impl FnOnce(&mut [u8]) -> R) -> Result<R> {
        let bytes = self.unfilled(len)?;
        bytes.fill(0);
        let result = write(bytes);
        self.advance(len);
        Ok(result)
    }

    #[inline(always)]
    pub(crate) fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.unfilled(bytes.len())?.copy_from_slice(bytes);
        self.advance(bytes.len());
        Ok(())
    }

    /// The next `len` bytes, still holding an earlier entry's. They must not reach the user.
    ///
    /// A `HostWriter`'s entry in the overflow gets its memory here, so this can fail with `Full`. The
    /// work is in proportion to `len`, or to a huge page if that is more.
    #[inline(always)]
    pub(crate) fn unfilled(&mut self, len: usize) -> Result<&mut [u8]> {
        let remaining = self.remaining();
        if len > remaining {
            self.is_overrun = true;
            self.room.attachment().check_process()?;
            return Err(error!(
                InvalidInput,
                "cannot write {len} bytes to a reservation with {remaining} left"
            ));
        }
        self.room.bytes(self.filled..self.filled + len)
    }

    /// Counts the first `len` bytes of `unfilled` as written.
    #[inline(always)]
    pub(crate) fn advance(&mut self, len: usize) {
        self.filled += len.min(self.remaining());
        crash_point!("publish.copied");
    }

    /// Publishes the entry and wakes its readers.
    ///
    /// # Errors
    /// `Cancelled`, `Failed` or `Expired` if the key was ended meanwhile; `InvalidInput` if bytes
    /// remain unwritten, or more were written than fit; `Removed`; `Forked`.
    #[inline(always)]
    pub fn commit(self) -> Result<()> {
        let attachment = Arc::clone(self.room.attachment());
        self.commit_entry(&attachment)?;
        // This is a system call, so it waits until the readers are on their way.
        attachment.look_for_removal()
    }

    /// Like `commit`, for a leased entry. The writer's own hold becomes the view's, so no eviction
    /// can come between the two.
    pub(in crate::store) fn commit_to_view(self) -> Result<View> {
        let attachment = Arc::clone(self.room.attachment());
        let store = &*attachment.store;
        attachment.check_process()?;
        store.note_use(self.room.entry().index);

        let live = self.make_live(store)?;
        let pin = self.room.pin_published(live);
        let key = self.key;
        self.announce(store);
        View::open(key, pin)
    }

    /// Like `commit`, but does not ask whether the file has been deleted. `attachment` is the
    /// reservation's own, which the caller keeps since the pin goes early.
    #[inline(always)]
    pub(in crate::store) fn commit_entry(self, attachment: &Attachment) -> Result<EntryRef> {
        attachment.check_process()?;
        let entry = self.room.entry();
        self.make_live(&attachment.store)?;
        self.announce(&attachment.store);
        Ok(entry)
    }

    /// Returns the entry's new word. Nothing may be written afterwards.
    #[inline(always)]
    fn make_live(&self, store: &MappedStore) -> Result<EntryWord> {
        if self.is_overrun || self.remaining() != 0 {
            return Err(self.wrong_length());
        }

        let index = self.room.entry().index;
        let word = store.entries.word(index);
        let live = word.with_state(State::Live);
        if word.state() != State::Reserved || !store.entries.swap_word(index, word, live) {
            return Err(self.refusal());
        }
        crash_point!("publish.live");
        Ok(live)
    }

    /// Lets go of a LIVE entry, and wakes its readers.
    #[inline(always)]
    fn announce(self, store: &MappedStore) {
        // Before the wake-up, while no reader wants the entry's cache line.
        let _mapping = self.room.unpin();
        store.wake_bucket(store.table.bucket_of(self.key));

        store.lock.hints().count_published();
        prefetch::next_entry(store);
    }

    #[cold]
    fn wrong_length(&self) -> Error {
        if self.is_overrun {
            let len = self.room.len();
            return error!(
                InvalidInput,
                "more was written than the {len} bytes that were reserved; reserve the whole length"
            );
        }
        let left = self.remaining();
        error!(InvalidInput, "{left} reserved bytes were never written")
    }

    /// Why the entry has closed before its commit.
    #[cold]
    fn refusal(&self) -> Error {
        let store = &self.room.attachment().store;
        let index = self.room.entry().index;
        let word = store.entries.word(index);
        let error = store.entries.close_error(index, word, self.key);
        error.unwrap_or_else(|| store.file.damaged("a pinned entry was recycled"))
    }
}

impl io::Write for Reservation {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // The caller may overlook a short count, so `commit` is told too.
        let len = bytes.len().min(self.remaining());
        self.is_overrun |= len < bytes.len();
        self.append(&bytes[..len]).map_err(io::Error::other)?;
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
