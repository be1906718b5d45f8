//! The records in a store's file. `geometry` says where each array of them starts.
//!
//! There are no pointers, only indexes and file offsets, and each is bounds-checked where it is
//! used. A link holds an index plus one, so that zero is "none" and a zeroed file is empty.
//! Changing anything here means a new `geometry::VERSION`, unless it only gives a use to spare bytes
//! that older releases may leave stale.

use super::signal::{Signal, WakeGroup};
use crate::Key;
use crate::sys::records::shared_record;
use crate::sys::sync::{AtomicU32, AtomicU64, Relaxed};

shared_record! {
    /// What every process reads often and writes seldom.
    Status, 64 bytes, align 64 {
        /// Non-zero once the file has lost its name. Never cleared.
        pub(crate) removed: AtomicU32,
        /// Non-zero while some slot may record a dead owner. Only a hint: each sweep resets it.
        pub(crate) has_dead_owners: AtomicU32,
        /// One past the highest slot ever attached, which bounds scans.
        pub(crate) slots_used: AtomicU32,
        /// Raised when an entry is freed.
        pub(crate) space: Signal,
        /// When a sweep last began.
        pub(crate) swept_at_ms: AtomicU64,
    }
}

shared_record! {
    /// The writers' lock, and the allocator state that only its holder touches.
    AllocatorState, 64 bytes, align 64 {
        /// Zero, or the holder's slot and incarnation.
        pub(crate) lock: AtomicU64,
        pub(crate) unlocked: Signal,
        /// The queue of free entries is `queue_len` items of the queue array from here.
        pub(crate) queue_head: AtomicU32,
        pub(crate) queue_len: AtomicU32,
        /// The entry that was handed out last, and its offset. Only hints, which any writer reads.
        pub(crate) last_entry: AtomicU32,
        pub(crate) last_offset: AtomicU64,
        pub(crate) arena_bytes: AtomicU64,
        pub(crate) overflow_bytes: AtomicU64,
        pub(crate) high_water_bytes: AtomicU64,
        pub(crate) published: AtomicU64,
    }
}

shared_record! {
    /// What any process adds to. A kill can lose one count, so no decision rests on a counter.
    Totals, 64 bytes, align 64 {
        /// How far into the file's sparse tail ranges have been handed out.
        pub(crate) tail_bytes: AtomicU64,
        pub(crate) freed: AtomicU64,
        pub(crate) expired: AtomicU64,
        pub(crate) reclaimed: AtomicU64,
        pub(crate) refused: AtomicU64,
        /// Uses of cached entries. It is the clock that tells which was used least recently.
        pub(crate) cache_uses: AtomicU64,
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
    pub(crate) fn load(&self) -> Key {
        let words = self.words.each_ref().map(|word| word.load(Relaxed));
        Key {
            words,
            is_digest: self.is_digest.load(Relaxed) != 0,
        }
    }

    /// Compares in registers, which copying a whole key out first would not.
    #[inline]
    pub(crate) fn is(&self, key: Key) -> bool {
        let differences = (0..4).fold(0, |all, i| all | self.words[i].load(Relaxed) ^ key.words[i]);
        differences == 0 && (self.is_digest.load(Relaxed) != 0) == key.is_digest
    }

    #[inline]
    pub(crate) fn store(&self, key: Key) {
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
        pub(crate) word: AtomicU64,
        /// What the doorbell is armed for; zero if it is not.
        pub(crate) bell: AtomicU32,
        /// For display only: it means nothing in another PID namespace.
        pub(crate) pid: AtomicU32,
        /// Origin and session, if the word says that the slot owns a session.
        pub(crate) owned_session: [AtomicU64; 2],
        // The next four are for `stat`, and written only by the owner. A zero time is "not now".
        pub(crate) attached_at_ms: AtomicU64,
        pub(crate) holding_since_ms: AtomicU64,
        pub(crate) waiting_since_ms: AtomicU64,
        pub(crate) waiting_for: KeyCell,
        /// A writer sets how many successes are worth ringing for, and its workers count them down.
        pub(crate) quorum: AtomicU32,
        /// The last part of the name of its doorbell's pipe.
        pub(crate) pipe: AtomicU32,
        /// The mark has nothing to do with this slot's handle, and anyone writes it.
        pub(crate) check_mark: CheckMark,
    }
}

shared_record! {
    /// Says that an archive has passed its check; see `parts::check_marks`.
    CheckMark, 24 bytes, align 8 {
        pub(crate) checked_at_ms: AtomicU64,
        pub(crate) proof: [AtomicU64; 2],
    }
}

/// The outcome bytes that fit in an [`Inbox`].
pub(crate) const INLINE_OUTCOME_BYTES: usize = 448;

shared_record! {
    /// The inbox of the slot with the same index: one task, then its outcome.
    Inbox, 512 bytes, align 64 {
        /// An `InboxWord`.
        pub(crate) word: AtomicU64,
        /// Where the worker announces that it sleeps until a task is assigned or told to stop.
        pub(crate) signal: Signal,
        /// The engine's id for the worker. Written before the inbox opens.
        pub(crate) worker: AtomicU32,
        // The task, written by the writer while FILLING: an entry, and a position in its round.
        pub(crate) generation: AtomicU64,
        pub(crate) entry: AtomicU32,
        pub(crate) position: AtomicU32,
        // The outcome, written by the worker while RUNNING. A long one is in the file's tail.
        pub(crate) outcome_offset: AtomicU64,
        pub(crate) outcome_len: AtomicU64,
        pub(crate) outcome: [[AtomicU64; 8]; 7],
        /// Used in every 32nd inbox, by it and the 31 after it.
        pub(crate) wake_group: WakeGroup,
        /// The `Padding` of a long outcome. Written before its offset.
        pub(crate) outcome_padding: AtomicU32,
    }
}

shared_record! {
    /// The head of one chain of entries.
    Bucket, 16 bytes, align 16 {
        /// A link. Changed only under the writers' lock, like `sequence`.
        pub(crate) head: AtomicU32,
        /// Bumped after an entry leaves the chain, and before that entry is used again.
        pub(crate) sequence: AtomicU32,
        /// Raised when an entry of this chain is published or closed.
        pub(crate) signal: Signal,
        /// Has the mark of every entry in the chain, and perhaps others. Under the writers' lock.
        pub(crate) marks: AtomicU32,
    }
}

shared_record! {
    /// One published thing, and all that a reader needs of it. Fields with no other note are written
    /// only while the entry is INIT, and so are stable while its generation is.
    ///
    /// Its [`Bits`] follow it. Readers share the first cache line, and pass only the second between
    /// them: it has the word, the claims and the first 128 bits.
    Entry, 96 bytes, align 32 {
        pub(crate) key: KeyCell,
        /// Where the bytes are in the file.
        pub(crate) offset: AtomicU64,
        pub(crate) len: AtomicU64,
        /// A `Tag`.
        pub(crate) tag: AtomicU64,
        /// An `EntryWord`. Anyone may change it, by compare-and-swap.
        pub(crate) word: AtomicU64,
        /// Zero for never.
        pub(crate) expires_at_ms: AtomicU64,
        /// Anonymous claims left. Decremented only while pinned.
        pub(crate) claims: AtomicU32,
        /// A link to the next entry of the chain. Changed under the writers' lock.
        pub(crate) next: AtomicU32,
        /// Its key's bit in [`Bucket::marks`]. Changed under the writers' lock.
        pub(crate) mark: AtomicU32,
        /// A `Padding`. Written only for bytes in the tail.
        pub(crate) padding: AtomicU32,
    }
}

shared_record! {
    /// An entry's bits for 64 slots and 64 names.
    Bits, 16 bytes, align 16 {
        /// Which slots have the entry pinned. Only that slot, or its reaper, writes a bit.
        pub(crate) holders: AtomicU64,
        /// Which named claims are left. Written while INIT, and cleared while pinned. A cached entry
        /// has none, and its first word is [`Totals::cache_uses`] as of its last use.
        pub(crate) names: AtomicU64,
    }
}

shared_record! {
    /// What writers note about the entry with the same index, under their lock. Readers never look.
    Ledger, 24 bytes, align 8 {
        /// A link to the bucket whose chain may hold the entry.
        pub(crate) bucket: AtomicU32,
        /// Non-zero from leaving the free queue until rejoining it.
        pub(crate) in_use: AtomicU32,
        /// Written while the entry is INIT.
        pub(crate) created_at_ms: AtomicU64,
        /// The incarnation of the slot that published it in bits 0–47, and above them that slot or
        /// zero. Written while the entry is INIT, and cleared by the reaper if that handle dies.
        pub(crate) publisher: AtomicU64,
    }
}

/// The longest reason that a store keeps.
pub(crate) const REASON_BYTES: usize = 248;

shared_record! {
    /// Why the entry with the same index was cancelled. Written under the writers' lock, before the
    /// entry's word takes a cause that has a reason, and at most once per generation after that.
    Reason, 256 bytes, align 64 {
        pub(crate) len: AtomicU64,
        pub(crate) text: [AtomicU64; 31],
    }
}

/// The index that a link holds. For "none" it is out of every array's bounds.
#[inline]
pub(crate) fn linked_index(link: u32) -> usize {
    (link as usize).wrapping_sub(1)
}

/// Copies as much of `bytes` as fits. Relaxed: the caller publishes them with a release.
#[inline]
pub(crate) fn store_bytes(cells: &[AtomicU64], bytes: &[u8]) {
    let (whole, rest) = bytes.as_chunks();
    let last = match rest {
        [] => None,
        _ => Some(std::array::from_fn(|i| rest.get(i).copied().unwrap_or(0))),
    };
    for (cell, word) in cells.iter().zip(whole.iter().copied().chain(last)) {
        cell.store(u64::from_ne_bytes(word), Relaxed);
    }
}

/// Relaxed: the caller has acquired the word that published them.
pub(crate) fn load_bytes(cells: &[AtomicU64], len: u64) -> Vec<u8> {
    cells
        .iter()
        .flat_map(|cell| cell.load(Relaxed).to_ne_bytes())
        .take(len as usize)
        .collect()
}

/// The indexes of the set bits in the `word_index`th word of a bitmap.
pub(crate) fn set_bits(word_index: usize, mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        if word == 0 {
            return None;
        }
        let bit = word.trailing_zeros() as usize;
        word &= word - 1;
        Some(word_index * 64 + bit)
    })
}
