//! Which cache lines each step will want, asked for together rather than one after another.
//!
//! These are guesses from relaxed loads, made without a lock or a pin. A wrong one harms nothing.

use std::ptr::from_ref;

use super::attachment::Attachment;
use super::segment::Segment;
use crate::Key;
use crate::sys::cache;
use crate::sys::sync::Relaxed;

/// What a handle touches as soon as it wakes. Other processes have had the core meanwhile, so each
/// line and its page are missing, and most are reached only through the one before.
pub(super) struct Waking {
    attachment: *const u8,
    segment: *const u8,
    rest: [*const u8; 4],
}

impl Waking {
    #[inline(always)]
    pub(super) fn prefetch(self) {
        for line in 0..2 {
            cache::will_read(self.attachment.wrapping_add(line * 64));
        }
        for line in 0..3 {
            cache::will_read(self.segment.wrapping_add(line * 64));
        }
        self.rest.into_iter().for_each(cache::will_read);
    }
}

impl Attachment {
    /// Notes the addresses before a sleep. `awaited` is the record that the waker changes.
    #[inline(always)]
    pub(super) fn before_sleep<T>(&self, awaited: &T) -> Waking {
        let segment = &*self.segment;
        Waking {
            attachment: from_ref(self).cast(),
            segment: from_ref(segment).cast(),
            rest: [
                from_ref(awaited).cast(),
                self.fork_guard().address(),
                from_ref(segment.status()).cast(),
                from_ref(&segment.slots[self.slot].holding_since_ms).cast(),
            ],
        }
    }

    /// The key's bucket; and the last entry, which its readers have probably freed by now, so that
    /// its bytes are the first that fit.
    #[inline]
    pub(super) fn prefetch_for_insert(&self, key: Key) {
        let segment = &*self.segment;
        if cfg!(loom) {
            return; // Every load would multiply the model's executions.
        }
        cache::will_read(&segment.buckets[segment.bucket_of(key)]);
        let index = segment.allocator().last_entry.load(Relaxed) as usize;
        if let (Some(entry), Some(arena)) = (segment.entries.get(index), &self.writable_arena) {
            cache::will_write(&segment.freed[index / 64]);
            cache::will_read(&entry.word);
            cache::will_write(
                arena.address(segment.in_arena(segment.allocator().last_offset.load(Relaxed))),
            );
        }
    }
}

impl Segment {
    /// The tombstone that is to be recycled next, which has long left every cache, and its chain.
    #[inline]
    pub(super) fn prefetch_next_entry(&self) -> Option<()> {
        if cfg!(loom) {
            return None;
        }
        let head = self.allocator().queue_head.load(Relaxed) as usize;
        let index = self.queue.get(head)?.load(Relaxed) as usize;
        let entry = self.entries.get(index)?;
        cache::will_write(&entry.key);
        cache::will_write(&entry.word);
        let link = self.ledgers[index].bucket.load(Relaxed) as usize;
        let bucket = self.buckets.get(link.wrapping_sub(1))?;
        cache::will_write(bucket);
        let first = self
            .entries
            .get((bucket.head.load(Relaxed) as usize).wrapping_sub(1))?;
        cache::will_read(&first.next);
        Some(())
    }

    /// For the reader with the last claim: the bytes, and the hint that it sets when it frees them.
    #[inline]
    pub(super) fn prefetch_for_view(&self, index: usize) {
        if !cfg!(loom) && self.entries[index].claims.load(Relaxed) == 1 {
            cache::will_read(self.arena.address(self.in_arena(self.extent(index).offset)));
            cache::will_write(&self.freed[index / 64]);
        }
    }

    #[inline]
    fn in_arena(&self, offset: u64) -> usize {
        offset.wrapping_sub(self.geometry.arena) as usize
    }
}
