//! The hash table: chains that anyone walks and only the holder of the writers' lock changes.
//!
//! Linking and unlinking are one store each, so a chain is whole wherever a writer dies, and needs
//! no repair. A reader standing on an entry that is recycled may be carried into another chain.
//! The bucket's sequence is bumped before that can happen, so a miss counts only if it has not
//! moved. There is no "in progress" state for a stopped writer to leave readers waiting in.

use super::segment::Segment;
use super::word::{State, Word};
use crate::sys::crash_point;
use crate::sys::sync::{Acquire, Relaxed, Release, fence};
use crate::{Key, Result};

impl Segment {
    #[inline]
    pub(super) fn bucket_of(&self, key: Key) -> usize {
        key.bucket_hash() as usize & (self.buckets.len() - 1)
    }

    /// The entry that answers for `key`, with its word at a moment when it did.
    #[inline]
    pub(super) fn find(&self, key: Key) -> Result<Option<(usize, Word)>> {
        // A digest can have several entries, and leaves no tombstone.
        self.find_where(key, |_, word| match word.state() {
            State::Live => true,
            State::Reserved => !key.is_digest,
            _ => !key.is_digest && word.cause().is_remembered(),
        })
    }

    #[inline]
    pub(super) fn find_where(
        &self,
        key: Key,
        wanted: impl Fn(usize, Word) -> bool,
    ) -> Result<Option<(usize, Word)>> {
        let bucket = &self.buckets[self.bucket_of(key)];
        loop {
            // Acquire: pairs with the release in `unlink`, so the walk sees that entry gone.
            let sequence = bucket.sequence.load(Acquire);
            // Acquire, here and on `next`: pairs with the releases in `link` and `unlink`.
            let mut link = bucket.head.load(Acquire) as usize;
            for _ in 0..self.entries.len() {
                let Some(entry) = self.entries.get(link.wrapping_sub(1)) else { break };
                let word = self.word(link - 1);
                if entry.key.load() == key
                    && wanted(link - 1, word)
                    && self.is_current(link - 1, word)
                {
                    return Ok(Some((link - 1, word)));
                }
                link = entry.next.load(Acquire) as usize;
            }
            // Pairs with the release fence in `begin_entry`: having seen any of a recycled entry's
            // new fields, this load sees the bump that came before them.
            fence(Acquire);
            if bucket.sequence.load(Relaxed) == sequence {
                return if link == 0 { Ok(None) } else { Err(self.damaged("a chain is broken")) };
            }
        }
    }

    /// Puts an entry at the head of its key's chain. The caller holds the writers' lock, which
    /// orders the relaxed accesses here and in `unlink`.
    pub(super) fn link(&self, index: usize, key: Key) {
        let (entry, bucket) = (&self.entries[index], self.bucket_of(key));
        let head = &self.buckets[bucket].head;
        entry.bucket.store(bucket as u32 + 1, Relaxed);
        crash_point!("link.bucket");
        entry.next.store(head.load(Relaxed), Release); // Pairs with the walk in `find_where`.
        crash_point!("link.next");
        head.store(index as u32 + 1, Release); // Likewise.
        crash_point!("link.head");
    }

    /// Takes an entry out of its chain, if it is in one. After a kill, the next call finishes it.
    pub(super) fn unlink(&self, index: usize) {
        let entry = &self.entries[index];
        let link = entry.bucket.load(Relaxed) as usize;
        let Some(bucket) = self.buckets.get(link.wrapping_sub(1)) else { return };
        let mut previous = &bucket.head;
        for _ in 0..self.entries.len() {
            let link = previous.load(Relaxed) as usize;
            if link == index + 1 {
                previous.store(entry.next.load(Relaxed), Release); // Pairs with `find_where`.
                crash_point!("unlink.chain");
                break;
            }
            let Some(next) = self.entries.get(link.wrapping_sub(1)) else { break };
            previous = &next.next;
        }
        // Release: pairs with the first load in `find_where`.
        bucket.sequence.store(bucket.sequence.load(Relaxed).wrapping_add(1), Release);
        crash_point!("unlink.sequence");
        entry.bucket.store(0, Relaxed);
        crash_point!("unlink.done");
    }

    /// Wakes those who wait for any key of this bucket.
    pub(super) fn wake_bucket(&self, bucket: usize) {
        if self.buckets[bucket].signal.raise() {
            self.ring_bucket(bucket);
        }
    }
}
