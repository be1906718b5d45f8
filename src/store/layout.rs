//! The records in a store's file. `geometry` says where each array of them starts.
//!
//! There are no pointers, only indexes and file offsets, and each is bounds-checked where it is
//! used. A link holds an index plus one, so that zero is "none" and a zeroed file is empty.
//! Changing anything here means a new `geometry::VERSION`.

use super::signal::{Gang, Signal};
use crate::Key;
use crate::sys::records::shared_record;
use crate::sys::sync::{AtomicU32, AtomicU64, Relaxed};

shared_record! {
    /// What every process reads often and writes seldom.
    Status, 64 bytes, align 64 {
        /// Non-zero once the file has lost its name. Never cleared.
        pub(super) removed: AtomicU32,
        /// Non-zero while some slot may record a dead owner. Only a hint: each sweep resets it.
        pub(super) has_dead_owners: AtomicU32,
        /// One past the highest slot ever attached, which bounds scans.
        pub(super) slots_used: AtomicU32,
        /// Raised when an entry is freed.
        pub(super) space: Signal,
        /// When a sweep last began.
        pub(super) swept_at_ms: AtomicU64,
    }
}

shared_record! {
    /// The writers' lock, and the allocator state that only its holder touches.
    Allocator, 64 bytes, align 64 {
        /// Zero, or the holder's slot and incarnation.
        pub(super) lock: AtomicU64,
        pub(super) unlocked: Signal,
        /// The queue of free entries is `queue_len` items of `Segment::queue` from here.
        pub(super) queue_head: AtomicU32,
        pub(super) queue_len: AtomicU32,
        /// The entry that was handed out last, and its offset. Only hints, which any writer reads.
        pub(super) last_entry: AtomicU32,
        pub(super) last_offset: AtomicU64,
        pub(super) arena_bytes: AtomicU64,
        pub(super) overflow_bytes: AtomicU64,
        pub(super) high_water_bytes: AtomicU64,
        pub(super) published: AtomicU64,
    }
}

shared_record! {
    /// What any process adds to. A kill can lose one count, so no decision rests on a counter.
    Totals, 64 bytes, align 64 {
        /// Bytes of the file's sparse tail that have been handed out. Offsets are never reused, so
        /// punching one out twice, or late, harms nobody.
        pub(super) tail_bytes: AtomicU64,
        pub(super) freed: AtomicU64,
        pub(super) expired: AtomicU64,
        pub(super) reclaimed: AtomicU64,
        pub(super) refused: AtomicU64,
    }
}

shared_record! {
    /// A key, as `Key` packs it.
    KeyCell, 40 bytes, align 8 {
        words: [AtomicU64; 4],
        is_digest: AtomicU64,
    }
}

// Relaxed: a key can be read torn, so readers check a word of their own before and after.
impl KeyCell {
    #[inline]
    pub(super) fn load(&self) -> Key {
        let words = self.words.each_ref().map(|word| word.load(Relaxed));
        Key {
            words,
            is_digest: self.is_digest.load(Relaxed) != 0,
        }
    }

    /// Compares in registers, which copying a whole key out first would not.
    #[inline]
    pub(super) fn is(&self, key: Key) -> bool {
        let differences = (0..4).fold(0, |all, i| all | self.words[i].load(Relaxed) ^ key.words[i]);
        differences == 0 && (self.is_digest.load(Relaxed) != 0) == key.is_digest
    }

    #[inline]
    pub(super) fn store(&self, key: Key) {
        let words = self.words.iter().zip(key.words);
        for (cell, word) in words.chain([(&self.is_digest, key.is_digest.into())]) {
            // The model would try both the old and the new of every word, though they are equal.
            if !(cfg!(loom) && cell.load(Relaxed) == word) {
                cell.store(word, Relaxed);
            }
        }
    }
}

shared_record! {
    /// One attached handle. Its owner holds the lock on the file's byte of the same number.
    Slot, 128 bytes, align 64 {
        /// A `SlotWord`.
        pub(super) word: AtomicU64,
        /// What the doorbell is armed for; zero if it is not.
        pub(super) bell: AtomicU32,
        /// For display only: it means nothing in another PID namespace.
        pub(super) pid: AtomicU32,
        /// Origin and session, if the word says that the slot owns a session.
        pub(super) owned_session: [AtomicU64; 2],
        // The next four are for `stat`, and written only by the owner. A zero time is "not now".
        pub(super) attached_at_ms: AtomicU64,
        pub(super) holding_since_ms: AtomicU64,
        pub(super) waiting_since_ms: AtomicU64,
        pub(super) waiting_for: KeyCell,
        /// A writer sets how many successes are worth ringing for, and its workers count them down.
        pub(super) quorum: AtomicU32,
        /// The last part of the name of its doorbell's pipe.
        pub(super) pipe: AtomicU32,
    }
}

/// The outcome bytes that fit in an [`Inbox`].
pub(crate) const INLINE_OUTCOME_BYTES: usize = 448;

shared_record! {
    /// The inbox of the slot with the same index: one task, then its outcome.
    Inbox, 512 bytes, align 64 {
        /// An `InboxWord`.
        pub(super) word: AtomicU64,
        /// Where the worker announces that it sleeps until a task is assigned or told to stop.
        pub(super) signal: Signal,
        /// The engine's id for the worker. Written before the inbox opens.
        pub(super) worker: AtomicU32,
        // The task, written by the writer while FILLING: an entry, and a position in its round.
        pub(super) generation: AtomicU64,
        pub(super) entry: AtomicU32,
        pub(super) position: AtomicU32,
        // The outcome, written by the worker while RUNNING. A long one is in the file's tail.
        pub(super) outcome_offset: AtomicU64,
        pub(super) outcome_len: AtomicU64,
        pub(super) outcome: [[AtomicU64; 8]; 7],
        /// Used in every 32nd inbox, by it and the 31 after it.
        pub(super) gang: Gang,
    }
}

shared_record! {
    /// The head of one chain of entries.
    Bucket, 16 bytes, align 16 {
        /// A link. Changed only under the writers' lock, like `sequence`.
        pub(super) head: AtomicU32,
        /// Bumped after an entry leaves the chain, and before that entry is used again.
        pub(super) sequence: AtomicU32,
        /// Raised when an entry of this chain is published or closed.
        pub(super) signal: Signal,
        /// Has the mark of every entry in the chain, and perhaps others. Under the writers' lock.
        pub(super) marks: AtomicU32,
    }
}

shared_record! {
    /// One published thing, and all that a reader needs of it. Fields with no other note are written
    /// only while the entry is INIT, and so are stable while its generation is.
    ///
    /// Its [`Bits`] follow it. Readers share the first cache line, and pass only the second between
    /// them: it has the word, the claims and the first 128 bits.
    Entry, 96 bytes, align 32 {
        pub(super) key: KeyCell,
        /// Where the bytes are in the file.
        pub(super) offset: AtomicU64,
        pub(super) len: AtomicU64,
        /// A `Tag`.
        pub(super) tag: AtomicU64,
        /// A `Word`. Anyone may change it, by compare-and-swap.
        pub(super) word: AtomicU64,
        /// Zero for never.
        pub(super) expires_at_ms: AtomicU64,
        /// Anonymous claims left. Decremented only while pinned.
        pub(super) claims: AtomicU32,
        /// A link to the next entry of the chain. Changed under the writers' lock.
        pub(super) next: AtomicU32,
        /// Its key's bit in [`Bucket::marks`]. Likewise.
        pub(super) mark: AtomicU32,
    }
}

shared_record! {
    /// An entry's bits for 64 slots and 64 names.
    Bits, 16 bytes, align 16 {
        /// Which slots have the entry pinned. Only that slot, or its reaper, writes a bit.
        pub(super) holders: AtomicU64,
        /// Which named claims are left. Written while INIT, and cleared while pinned.
        pub(super) names: AtomicU64,
    }
}

shared_record! {
    /// What writers note about the entry with the same index, under their lock. Readers never look.
    Ledger, 24 bytes, align 8 {
        /// A link to the bucket whose chain may hold the entry.
        pub(super) bucket: AtomicU32,
        /// Non-zero from leaving the free queue until rejoining it.
        pub(super) in_use: AtomicU32,
        // These two are written while the entry is INIT.
        pub(super) created_at_ms: AtomicU64,
        /// The incarnation of the slot that published it.
        pub(super) incarnation: AtomicU64,
    }
}

/// The longest reason that a store keeps.
pub(super) const REASON_BYTES: usize = 248;

shared_record! {
    /// Why the entry with the same index was cancelled. Written under the writers' lock, before the
    /// entry's word takes a cause that has a reason, and at most once per generation after that.
    Reason, 256 bytes, align 64 {
        pub(super) len: AtomicU64,
        pub(super) text: [AtomicU64; 31],
    }
}

/// Copies as much of `bytes` as fits. Relaxed: the caller publishes them with a release.
#[inline]
pub(super) fn store_bytes(cells: &[AtomicU64], bytes: &[u8]) {
    let (whole, rest) = bytes.as_chunks();
    let last =
        (!rest.is_empty()).then(|| std::array::from_fn(|i| rest.get(i).copied().unwrap_or(0)));
    for (cell, word) in cells.iter().zip(whole.iter().copied().chain(last)) {
        cell.store(u64::from_ne_bytes(word), Relaxed);
    }
}

/// Relaxed: the caller has acquired the word that published them.
pub(super) fn load_bytes(cells: &[AtomicU64], len: u64) -> Vec<u8> {
    cells
        .iter()
        .flat_map(|cell| cell.load(Relaxed).to_ne_bytes())
        .take(len as usize)
        .collect()
}

/// The indexes of the set bits in the `word_index`th word of a bitmap.
pub(super) fn set_bits(word_index: usize, mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(word_index * 64 + bit)
    })
}
