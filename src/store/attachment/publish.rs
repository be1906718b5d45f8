//! The steps that run under the writers' lock: making an entry, and giving a key a verdict.
//!
//! A kill leaves the lock with a dead holder, which makes the next writer rebuild the allocator,
//! and at most one INIT or RESERVED entry, which the reaper closes.

use std::sync::Arc;

use super::pin::Pin;
use super::presence::Attachment;
use crate::error::error;
use crate::plan::Tag;
use crate::store::format::{Cause, EntryWord, State};
use crate::store::keep::Keep;
use crate::store::lock::{Allocation, Guard, Regions};
use crate::store::mapped::MappedStore;
use crate::store::parts::{EntryRef, Extent, NewEntry, Padding};
use crate::{Deadline, Error, ErrorKind, Key, Result, Session};

/// Everything about a new entry but its bytes.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub(crate) key: Key,
    pub(crate) len: u64,
    pub(crate) tag: Tag,
    pub(crate) keep: &'a Keep,
    /// For a round, the plan that it holds.
    pub(crate) plan: Option<EntryRef>,
    pub(crate) regions: Regions,
    /// Memory that the caller's other reservations in the overflow have yet to take.
    pub(crate) unbacked: u64,
    /// The lengths of more entries that must still fit afterwards.
    pub(crate) headroom: &'a [u64],
    /// For a cached entry, the most that the cache may take with it.
    pub(crate) cache_bytes: Option<u64>,
}

impl<'a> Request<'a> {
    #[inline(always)]
    pub(crate) fn new(key: Key, len: usize, tag: Tag, keep: &'a Keep) -> Self {
        Self {
            key,
            len: len as u64,
            tag,
            keep,
            plan: None,
            regions: Regions::Either,
            unbacked: 0,
            headroom: &[],
            cache_bytes: None,
        }
    }
}

/// A writer that holds the writers' lock.
pub(crate) struct Publisher<'a> {
    attachment: &'a Arc<Attachment>,
    guard: Guard<'a>,
}

impl<'a> Publisher<'a> {
    #[inline(always)]
    pub(crate) fn lock(attachment: &'a Arc<Attachment>, deadline: Deadline) -> Result<Self> {
        let guard = attachment.lock(deadline)?;
        Ok(Self { attachment, guard })
    }

    /// Makes a RESERVED entry, pinned by this handle.
    #[inline(always)]
    pub(crate) fn insert(&self, request: &Request<'_>) -> Result<Pin> {
        let store = &*self.attachment.store;
        let keep = request.keep;
        let replaced = check_unused(store, request.key)?;
        if let Some(entry) = replaced {
            self.attachment
                .settler()
                .close_if_open(entry, Cause::WriterDied);
        }

        // The pin keeps the plan until the round's link does.
        let mut flags = keep.flags;
        let mut plan_pin = None;
        if let Some(plan) = request.plan {
            plan_pin = Some(self.pin_plan(plan)?);
            flags |= EntryWord::ROUND;
        }

        if let Some(max_bytes) = request.cache_bytes {
            self.trim_cache(request.len, max_bytes)?;
        }

        let allocator = self.guard.allocator();
        allocator.collect_freed();
        if !request.headroom.is_empty() {
            allocator.check_headroom(request.len, request.regions, request.headroom)?;
        }
        let allocation = allocator
            .allocate(request.len, request.regions, request.unbacked)
            .or_else(|refusal| self.allocate_by_evicting(request, refusal))?;
        let index = allocation.index;

        // The key's old tombstone goes, and so does the one that this entry has been.
        let chains = self.guard.chains();
        if let Some(tombstone) = replaced {
            chains.unlink(tombstone.index);
        }
        chains.unlink(index);

        let now_ms = self.attachment.clock.now_ms();
        let word = store.entries.word(index);
        let word = word.next_generation(self.attachment.slot(), flags);
        let pin = Pin::unconfirmed(self.attachment, index, word, now_ms);
        store.entries.begin(index, word);

        let room = &allocation.room;
        let new = self.new_entry(request, room.extent, room.padding, now_ms);
        store.entries.fill_in(index, &new);
        chains.link(index, request.key);
        drop(plan_pin);
        Ok(pin)
    }

    /// Like [`Self::insert`] for a digest, but in the entry and the memory of a
    /// [spare](crate::store::spares) that has been trimmed to fit. `None` if it cannot be done.
    #[cfg(feature = "dispatch")]
    pub(crate) fn reissue(&self, spare: &Pin, request: &Request<'_>) -> Option<Pin> {
        let entries = &self.attachment.store.entries;
        let index = spare.entry().index;

        // Under the lock and the spare's hold, nobody else changes a CLOSED word.
        let closed = entries.word(index);
        let reserved = closed.next_generation(self.attachment.slot(), request.keep.flags);
        let reserved = reserved.with_state(State::Reserved);

        let old = entries.extent(index);
        let extent = Extent {
            len: request.len,
            ..old
        };
        if !self.guard.allocator().resize(old, extent) {
            return None;
        }

        let chains = self.guard.chains();
        chains.unlink(index);
        let now_ms = self.attachment.clock.now_ms();
        let new = self.new_entry(request, extent, entries.padding(index), now_ms);
        if !entries.reissue(index, [closed, reserved], &new) {
            return None;
        }
        chains.link(index, request.key);
        Some(Pin::unconfirmed(self.attachment, index, reserved, now_ms))
    }

    #[inline(always)]
    fn new_entry<'r>(
        &self,
        request: &Request<'r>,
        extent: Extent,
        padding: Padding,
        now_ms: u64,
    ) -> NewEntry<'r> {
        let keep = request.keep;
        NewEntry {
            key: request.key,
            extent,
            padding,
            tag: request.tag,
            created_at_ms: now_ms,
            expires_at_ms: keep.expires_at_ms(now_ms),
            incarnation: self.attachment.incarnation,
            claims: keep.claims,
            names: &keep.names,
            plan: request.plan.map(|plan| plan.index),
        }
    }

    /// Evicts until the cache is within its bounds with `len` bytes more. It leaves half of the
    /// store's entries alone, or the tombstones would be recycled at once.
    fn trim_cache(&self, len: u64, max_bytes: u64) -> Result<()> {
        if len > max_bytes {
            return Err(error!(
                TooLarge,
                "{len} bytes are over the cache's limit of {max_bytes}; raise that, or leave them out"
            ));
        }

        // Those that are still being made cannot be evicted, so they are counted first.
        let entries = &self.attachment.store.entries;
        let mut cached = entries.cached();
        cached.sort_by_key(|(_, word)| word.state() != State::Live);

        // The new entry takes the place of its vacancy, so it adds nothing to the count.
        let mut bytes = len;
        for (count, (index, word)) in (1..).zip(cached.into_iter().rev()) {
            bytes = bytes.saturating_add(entries.extent(index).len);
            if word.state() == State::Live && (bytes > max_bytes || count > entries.len() / 2) {
                self.evict(index, word);
            } else if bytes > max_bytes {
                return Err(error!(
                    Full,
                    "entries that are still being copied take the cache's {max_bytes} bytes; try again"
                ));
            }
        }
        Ok(())
    }

    /// Evicts cached entries that nobody is reading, until a request that found no room fits.
    #[cold]
    fn allocate_by_evicting(
        &self,
        request: &Request<'_>,
        mut refusal: Error,
    ) -> Result<Allocation> {
        let entries = &self.attachment.store.entries;
        let allocator = self.guard.allocator();
        // A request for one region has somewhere else to turn.
        if refusal.kind() != ErrorKind::Full || request.regions != Regions::Either {
            return Err(refusal);
        }

        for (index, word) in entries.cached() {
            if word.state() != State::Live || entries.holders(index).next().is_some() {
                continue;
            }
            self.evict(index, word);
            allocator.collect_freed();
            match allocator.allocate(request.len, Regions::Either, request.unbacked) {
                Ok(allocation) => return Ok(allocation),
                Err(error) => refusal = error,
            }
        }
        Err(refusal)
    }

    fn evict(&self, index: usize, word: EntryWord) {
        let settler = self.attachment.settler();
        settler.close_if_open(EntryRef::new(index, word), Cause::LeaseEnded);
    }

    #[inline]
    fn pin_plan(&self, plan: EntryRef) -> Result<Pin> {
        // Rounds hold only an entry with the flag, and their views rely on that.
        match Pin::live(self.attachment, plan) {
            Some(pin) if pin.word().has(EntryWord::PLAN) => Ok(pin),
            _ => Err(error!(NotFound, "the round's plan is gone")),
        }
    }

    /// Gives `key` a verdict, leaving a tombstone if it has no entry yet.
    pub(crate) fn record_cancel(&self, key: Key, cause: Cause, reason: &str) -> Result<()> {
        let store = &*self.attachment.store;
        if key.is_digest {
            // Only damage gives an open entry a verdict, but such an entry would be found for ever.
            let is_pending = |_, word: EntryWord| word.is_open() && !word.cause().is_verdict();
            while let Some((index, _)) = store.find_where(key, is_pending)? {
                self.cancel_entry(index, cause, reason);
            }
        } else if let Some((index, _)) = store.find(key)? {
            self.cancel_entry(index, cause, reason);
        } else {
            let pin = self.insert(&Request::new(key, 0, Tag::OPAQUE, &Keep::lease()))?;
            self.cancel_entry(pin.entry().index, cause, reason);
        }
        Ok(())
    }

    /// Cancels every entry of `session` that this handle has published.
    pub(crate) fn end_session(&self, session: Session, reason: &str) {
        let entries = &self.attachment.store.entries;
        for index in 0..entries.len() {
            let word = entries.word(index);
            if word.state() == State::Free || !word.has_record() {
                continue;
            }

            let is_ours = word.writer() == self.attachment.slot()
                && entries.publisher_incarnation(index) == Some(self.attachment.incarnation);
            if is_ours && entries.key(index).session() == Some(session) {
                self.cancel_entry(index, Cause::Cancelled, reason);
            }
        }
    }

    /// The lock keeps the entry in its generation, and other verdicts out.
    fn cancel_entry(&self, index: usize, cause: Cause, reason: &str) {
        let entries = &self.attachment.store.entries;
        let mut word = entries.word(index);
        if word.cause().is_verdict() {
            return;
        }

        entries.write_reason(index, reason);
        while !self.attachment.settler().close(index, word, cause) {
            word = entries.word(index);
        }
    }
}

/// Fails if `key` cannot be published. Returns what is to be replaced, if anything: a tombstone, or
/// the entry of a publisher that has died, whose plan the new readers must not get.
#[inline(always)]
pub(crate) fn check_unused(store: &MappedStore, key: Key) -> Result<Option<EntryRef>> {
    // A digest may be published any number of times.
    if key.is_digest {
        return Ok(None);
    }
    let Some((index, word)) = store.find(key)? else {
        return Ok(None);
    };

    let is_orphan = word.is_open() && store.entries.publisher_incarnation(index).is_none();
    if word.is_open() && !is_orphan {
        return Err(duplicate(key, "is in the store already"));
    }
    if is_orphan || word.cause().is_replaceable() {
        return Ok(Some(EntryRef::new(index, word)));
    }
    if !word.cause().is_verdict() {
        return Err(duplicate(key, "has been published before"));
    }
    match store.entries.close_error(index, word, key) {
        Some(verdict) => Err(verdict),
        // The entry has been recycled, and the key is free again.
        None => Ok(None),
    }
}

#[cold]
fn duplicate(key: Key, state: &str) -> Error {
    let key = key.of_round();
    error!(
        AlreadyExists,
        "duplicate key: {key} {state}; a key is used once, so choose a new one"
    )
}
