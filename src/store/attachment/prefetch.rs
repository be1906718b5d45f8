//! Which cache lines each step will want, asked for together rather than one after another.
//!
//! These are guesses from relaxed loads, made without a lock or a pin. A wrong one harms nothing.
//! The model makes none, as every load would multiply its executions.

use std::ptr::from_ref;

use super::presence::Attachment;
use crate::Key;
use crate::store::mapped::MappedStore;
use crate::sys::cache;
use crate::sys::sync::Relaxed;

/// What a handle touches as soon as it wakes. Other processes have had the core meanwhile, so each
/// line and its page are missing, and most are reached only through the one before.
pub(crate) struct Waking {
    attachment: *const u8,
    store: *const u8,
    rest: [*const u8; 4],
}

impl Waking {
    /// Notes the addresses before a sleep. `awaited` is the record that the waker changes.
    #[inline(always)]
    pub(crate) fn new<T>(attachment: &Attachment, awaited: &T) -> Self {
        let store = &*attachment.store;
        let slot = store.slots.record(attachment.slot());
        Self {
            attachment: from_ref(attachment).cast(),
            store: from_ref(store).cast(),
            rest: [
                from_ref(awaited).cast(),
                attachment.fork_guard().address(),
                from_ref(store.file.status()).cast(),
                from_ref(&slot.holding_since_ms).cast(),
            ],
        }
    }

    #[inline(always)]
    pub(crate) fn prefetch(self) {
        for line in 0..3 {
            cache::will_read(self.attachment.wrapping_add(line * 64));
        }
        for line in 0..5 {
            cache::will_read(self.store.wrapping_add(line * 64));
        }
        for address in self.rest {
            cache::will_read(address);
        }
    }
}

/// The key's bucket; and the last entry, which its readers have probably freed by now, so that its
/// bytes are the first that fit.
#[inline]
pub(crate) fn for_insert(attachment: &Attachment, key: Key) {
    if cfg!(loom) {
        return;
    }
    let store = &*attachment.store;
    cache::will_read(store.table.signal(store.table.bucket_of(key)));

    let (index, offset) = store.lock.hints().last_allocation();
    if index < store.entries.len()
        && let Some(arena) = &attachment.writable_arena
    {
        cache::will_write(store.freed.word_of(index));
        cache::will_read(&store.entries.record(index).word);
        cache::will_write(arena.address(offset));
    }
}

/// The tombstone that is to be recycled next, which has long left every cache, and its chain.
#[inline]
pub(crate) fn next_entry(store: &MappedStore) {
    if cfg!(loom) {
        return;
    }
    if let Some(index) = store.lock.hints().next_entry()
        && index < store.entries.len()
    {
        let entry = store.entries.record(index);
        cache::will_write(&entry.key);
        cache::will_write(&entry.word);
        store.table.prefetch_chain_of(&store.entries, index);
    }
}

/// For the reader with the last claim: the bytes, and the hint that it sets when it frees them.
#[inline]
pub(crate) fn for_view(store: &MappedStore, index: usize) {
    let entry = store.entries.record(index);
    if !cfg!(loom) && entry.claims.load(Relaxed) == 1 {
        cache::will_read(store.arena.address(entry.offset.load(Relaxed)));
        cache::will_write(store.freed.word_of(index));
    }
}
