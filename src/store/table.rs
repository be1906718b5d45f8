//! The hash table: chains that anyone walks and only the holder of the writers' lock changes.
//!
//! Linking and unlinking are one store each, so a chain is whole wherever a writer dies, and needs
//! no repair. A reader standing on an entry that is recycled may be carried into another chain.
//! The bucket's sequence is bumped before that can happen, so a miss counts only if it has not
//! moved. There is no "in progress" state for a stopped writer to leave readers waiting in.
//!
//! Most look-ups are for a key that is still to come, and most entries are tombstones. So each key
//! has a *mark*, one of 32 bits, and a bucket without that bit answers for its whole chain.

use super::layout::Bucket;
use super::segment::Segment;
use super::word::{State, Word};
use crate::sys::sync::{Acquire, Relaxed, Release, fence};
use crate::sys::{cache, crash_point};
use crate::{Key, Result};

#[inline]
pub(super) fn mark_of(key: Key) -> u32 {
    1 << (key.bucket_hash() >> 59)
}

impl Segment {
    #[inline]
    pub(super) fn bucket_of(&self, key: Key) -> usize {
        key.bucket_hash() as usize & (self.buckets.len() - 1)
    }

    /// The entry that answers for `key`, with its word at a moment when it did.
    #[inline(always)]
    pub(super) fn find(&self, key: Key) -> Result<Option<(usize, Word)>> {
        // A digest can have several entries, and leaves no tombstone.
        self.find_where(key, |_, word| match word.state() {
            State::Live => true,
            State::Reserved => !key.is_digest,
            _ => !key.is_digest && word.cause().is_remembered(),
        })
    }

    #[inline(always)]
    pub(super) fn find_where(
        &self,
        key: Key,
        wanted: impl Fn(usize, Word) -> bool,
    ) -> Result<Option<(usize, Word)>> {
        let bucket = &self.buckets[self.bucket_of(key)];
        // Relaxed: it is set before the entry is linked and until that is unlinked, so whoever knows
        // of a publish sees it, and a miss reads nothing else.
        if bucket.marks.load(Relaxed) & mark_of(key) == 0 {
            return Ok(None);
        }
        loop {
            // Acquire: pairs with the release in `unlink`, so the walk sees that entry gone.
            let sequence = bucket.sequence.load(Acquire);
            // Acquire, here and on `next`: pairs with the releases in `link` and `unlink`.
            let mut link = bucket.head.load(Acquire) as usize;
            for _ in 0..self.entries.len() {
                let Some(entry) = self.entries.get(link.wrapping_sub(1)) else {
                    break;
                };
                // Whoever looks an entry up is about to pin it.
                cache::will_write(&entry.word);
                let word = self.word(link - 1);
                if entry.key.is(key) && wanted(link - 1, word) && self.is_current(link - 1, word) {
                    return Ok(Some((link - 1, word)));
                }
                link = entry.next.load(Acquire) as usize;
            }
            // Pairs with the release fence in `begin_entry`: having seen any of a recycled entry's
            // new fields, this load sees the bump that came before them.
            fence(Acquire);
            if bucket.sequence.load(Relaxed) == sequence {
                return if link == 0 {
                    Ok(None)
                } else {
                    Err(self.damaged("a chain is broken"))
                };
            }
        }
    }

    /// Puts an entry at the head of its key's chain. The caller holds the writers' lock, which
    /// orders the relaxed accesses here and in `unlink`.
    #[inline(always)]
    pub(super) fn link(&self, index: usize, key: Key) {
        let (entry, bucket) = (&self.entries[index], self.bucket_of(key));
        let Bucket { head, marks, .. } = &self.buckets[bucket];
        entry.mark.store(mark_of(key), Relaxed);
        self.ledgers[index].bucket.store(bucket as u32 + 1, Relaxed);
        crash_point!("link.bucket");
        entry.next.store(head.load(Relaxed), Release); // Pairs with the walk in `find_where`.
        crash_point!("link.next");
        marks.store(marks.load(Relaxed) | mark_of(key), Relaxed);
        crash_point!("link.marked");
        head.store(index as u32 + 1, Release); // Likewise.
        crash_point!("link.head");
    }

    /// Takes an entry out of its chain, if it is in one. After a kill, the next call finishes it.
    pub(super) fn unlink(&self, index: usize) {
        let (entry, ledger) = (&self.entries[index], &self.ledgers[index]);
        let link = ledger.bucket.load(Relaxed) as usize;
        let Some(bucket) = self.buckets.get(link.wrapping_sub(1)) else {
            return;
        };
        let (mut previous, mut marks) = (&bucket.head, 0);
        for _ in 0..self.entries.len() {
            let mut link = previous.load(Relaxed);
            if link as usize == index + 1 {
                link = entry.next.load(Relaxed);
                previous.store(link, Release); // Pairs with `find_where`.
                crash_point!("unlink.chain");
            }
            let Some(other) = self.entries.get((link as usize).wrapping_sub(1)) else {
                break;
            };
            marks |= other.mark.load(Relaxed);
            previous = &other.next;
        }
        bucket.marks.store(marks, Relaxed); // Drops only marks that no entry of the chain has.
        crash_point!("unlink.unmarked");
        // Release: pairs with the first load in `find_where`.
        bucket
            .sequence
            .store(bucket.sequence.load(Relaxed).wrapping_add(1), Release);
        crash_point!("unlink.sequence");
        ledger.bucket.store(0, Relaxed);
        crash_point!("unlink.done");
    }

    /// Wakes those who wait for any key of this bucket.
    pub(super) fn wake_bucket(&self, bucket: usize) {
        if self.buckets[bucket].signal.raise() {
            self.ring_bucket(bucket);
        }
    }
}
