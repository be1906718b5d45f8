//! The hash table, as anyone may walk it. Only `lock::Chains` changes it.
//!
//! A reader standing on an entry that is recycled may be carried into another chain. The bucket's
//! sequence is bumped before that can happen, so a miss counts only if it has not moved. There is
//! no "in progress" state for a stopped writer to leave readers waiting in.
//!
//! Most look-ups are for a key that is still to come, and most entries are tombstones. So each key
//! has a *mark*, one of 32 bits, and a bucket without that bit answers for its whole chain.

use super::entries::Entries;
use super::file::StoreFile;
use crate::store::format::{Bucket, EntryWord, Signal, linked_index};
use crate::sys::cache;
use crate::sys::records::Records;
use crate::sys::sync::{Acquire, Relaxed, fence};
use crate::{Key, Result};

#[inline]
pub(crate) fn mark_of(key: Key) -> u32 {
    1 << (key.bucket_hash() >> 59)
}

#[derive(Clone)]
pub(crate) struct Table {
    buckets: Records<Bucket>,
    file: StoreFile,
}

impl Table {
    pub(crate) fn new(buckets: Records<Bucket>, file: StoreFile) -> Self {
        Self { buckets, file }
    }

    pub(crate) fn bucket_count(&self) -> usize {
        self.buckets.len()
    }

    #[inline]
    pub(crate) fn bucket_of(&self, key: Key) -> usize {
        key.bucket_hash() as usize & (self.buckets.len() - 1)
    }

    /// Raised when an entry of this bucket is published or closed.
    #[inline]
    pub(crate) fn signal(&self, bucket: usize) -> &Signal {
        &self.buckets[bucket].signal
    }

    /// The first entry under `key` that is `wanted`, with its word at a moment when it was.
    #[inline(always)]
    pub(crate) fn find_where(
        &self,
        entries: &Entries,
        key: Key,
        wanted: impl Fn(usize, EntryWord) -> bool,
    ) -> Result<Option<(usize, EntryWord)>> {
        // Relaxed: the mark is set before the entry is linked and until that is unlinked, so whoever
        // knows of a publish sees it, and a miss reads nothing else.
        let bucket = &self.buckets[self.bucket_of(key)];
        if bucket.marks.load(Relaxed) & mark_of(key) == 0 {
            return Ok(None);
        }

        loop {
            // Acquire: pairs with the release in `unlink`, so the walk sees that entry gone.
            let sequence = bucket.sequence.load(Acquire);

            // Acquire, here and on `next`: pairs with the releases in `link` and `unlink`.
            let mut link = bucket.head.load(Acquire);
            for _ in 0..entries.len() {
                let Some((index, entry)) = entries.follow(link) else {
                    break;
                };
                // Whoever looks an entry up is about to pin it.
                cache::will_write(&entry.word);
                let word = entries.word(index);
                if entry.key.is(key) && wanted(index, word) && entries.is_current(index, word) {
                    return Ok(Some((index, word)));
                }
                link = entry.next.load(Acquire);
            }

            // Pairs with the release fence in `Entries::begin`: having seen any of a recycled
            // entry's new fields, this load sees the bump that came before them.
            fence(Acquire);
            if bucket.sequence.load(Relaxed) == sequence {
                return match link {
                    0 => Ok(None),
                    _ => Err(self.file.damaged("a chain is broken")),
                };
            }
        }
    }

    /// Asks for the cache lines that taking an entry out of its chain will touch.
    #[inline]
    pub(crate) fn prefetch_chain_of(&self, entries: &Entries, index: usize) {
        // Relaxed, both: a wrong guess harms nothing.
        let link = entries.ledger(index).bucket.load(Relaxed);
        let Some(bucket) = self.buckets.get(linked_index(link)) else {
            return;
        };
        cache::will_write(bucket);
        if let Some((_, first)) = entries.follow(bucket.head.load(Relaxed)) {
            cache::will_read(&first.next);
        }
    }
}
