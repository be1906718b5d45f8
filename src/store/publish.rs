//! The steps that run under the writers' lock: making an entry, and giving a key a verdict.
//!
//! A kill leaves the lock with a dead holder, which makes the next writer rebuild the allocator,
//! and at most one INIT or RESERVED entry, which the reaper closes.

use std::sync::Arc;
use std::time::Duration;

use super::attachment::{Attachment, Pin};
use super::entry::EntryRef;
use super::keep::Keep;
use super::lock::Locked;
use super::segment::Segment;
use super::word::{Cause, State, Word};
use crate::error::error;
use crate::plan::Tag;
use crate::sys::crash_point;
use crate::sys::sync::{Relaxed, Release, fence};
use crate::{Error, Key, Result};

/// Everything about a new entry but its bytes.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub(crate) key: Key,
    pub(crate) len: u64,
    pub(crate) tag: Tag,
    pub(crate) keep: &'a Keep,
    /// For a round, the plan that it holds.
    pub(crate) plan: Option<EntryRef>,
    pub(crate) may_overflow: bool,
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
            may_overflow: true,
        }
    }
}

impl Attachment {
    /// Makes a RESERVED entry, pinned by this handle.
    #[inline(always)]
    pub(super) fn insert(self: &Arc<Self>, _: &Locked<'_>, request: &Request<'_>) -> Result<Pin> {
        let segment = &*self.segment;
        let replaced = segment.check_unused(request.key)?;
        let _plan_pin = match request.plan {
            Some(plan) => Some(
                // Rounds hold only an entry with the flag, and their views rely on that.
                self.pin_live(plan)
                    .filter(|_| segment.word(plan.index).has(Word::PLAN))
                    .ok_or_else(|| error!(NotFound, "the round's plan is gone"))?,
            ),
            None => None,
        };
        segment.collect_freed();
        let (index, extent) = segment.allocate(request.len, request.may_overflow)?;
        if let Some(tombstone) = replaced {
            segment.unlink(tombstone);
        }
        let round = if request.plan.is_some() {
            Word::ROUND
        } else {
            0
        };
        let now_ms = self.clock.now_ms();
        let pin = self.begin_entry(index, request.keep.flags | round, now_ms);

        // Relaxed, all: published by the store of RESERVED.
        let (entry, keep) = (&segment.entries[index], request.keep);
        let expiry =
            |ttl: Duration| now_ms.saturating_add(ttl.as_millis().try_into().unwrap_or(u64::MAX));
        entry.key.store(request.key);
        crash_point!("reserve.key");
        entry.offset.store(extent.offset, Relaxed);
        crash_point!("reserve.half_written");
        entry.len.store(extent.len, Relaxed);
        entry.tag.store(request.tag.0, Relaxed);
        segment.ledgers[index].created_at_ms.store(now_ms, Relaxed);
        entry
            .expires_at_ms
            .store(keep.ttl.map_or(0, expiry), Relaxed);
        segment.ledgers[index]
            .incarnation
            .store(self.incarnation, Relaxed);
        entry.claims.store(keep.claims, Relaxed);
        if !keep.names.is_empty() {
            let bits = segment.bits(index);
            bits.iter().for_each(|bits| bits.names.store(0, Relaxed));
            for name in &keep.names {
                let cell = &bits[*name as usize / 64].names;
                cell.store(cell.load(Relaxed) | 1 << (name % 64), Relaxed);
                crash_point!("reserve.named");
            }
        }
        if let Some(plan) = request.plan {
            // Release: as for clearing it in `begin_entry`.
            segment.plans[index].store(plan.index as u32 + 1, Release);
        }
        crash_point!("reserve.written");

        // Nobody but our reaper changes an INIT word. Release: pairs with `Segment::word`.
        entry
            .word
            .store(segment.word(index).with_state(State::Reserved).0, Release);
        crash_point!("reserve.reserved");
        segment.link(index, request.key);
        Ok(pin)
    }

    /// Moves a FREE entry, which the allocator has given us, to INIT.
    #[inline(always)]
    fn begin_entry(self: &Arc<Self>, index: usize, flags: u64, now_ms: u64) -> Pin {
        let segment = &*self.segment;
        segment.unlink(index);
        // Release: pairs with `rounds_of`, passing on the FREE that the allocator acquired.
        if segment.plans[index].load(Relaxed) != 0 {
            segment.plans[index].store(0, Release);
            crash_point!("reserve.plan_cleared");
        }
        let word = segment.word(index).next_generation(self.slot, flags);
        let pin = self.hold(index, word, now_ms);
        // A FREE word changes only under the lock. Release: whoever closes it sees our bit.
        segment.entries[index].word.store(word.0, Release);
        // Pairs with the fences in `is_current` and `find_where`: a reader that sees any new field
        // also sees the new generation and sequence.
        fence(Release);
        crash_point!("reserve.init");
        pin
    }

    /// Gives `key` a verdict, leaving a tombstone if it has no entry yet.
    pub(super) fn condemn(
        self: &Arc<Self>,
        lock: &Locked<'_>,
        key: Key,
        cause: Cause,
        reason: &str,
    ) -> Result<()> {
        if key.is_digest {
            // Only damage gives an open entry a verdict, but such an entry would be found for ever.
            let pending = |_, word: Word| word.is_open() && !word.cause().is_verdict();
            while let Some((index, _)) = self.segment.find_where(key, pending)? {
                self.condemn_entry(lock, index, cause, reason);
            }
        } else if let Some((index, _)) = self.segment.find(key)? {
            self.condemn_entry(lock, index, cause, reason);
        } else {
            let pin = self.insert(lock, &Request::new(key, 0, Tag::OPAQUE, &Keep::lease()))?;
            self.condemn_entry(lock, pin.entry().index, cause, reason);
        }
        Ok(())
    }

    /// The lock keeps the entry in its generation, and other verdicts out.
    pub(super) fn condemn_entry(&self, _: &Locked<'_>, index: usize, cause: Cause, reason: &str) {
        let segment = &*self.segment;
        let mut word = segment.word(index);
        if !word.cause().is_verdict() {
            segment.write_reason(index, reason);
            while !segment.close(index, word, cause) {
                word = segment.word(index);
            }
        }
    }
}

impl Segment {
    /// Fails if `key` cannot be published. Returns the tombstone to replace, if there is one.
    #[inline(always)]
    pub(crate) fn check_unused(&self, key: Key) -> Result<Option<usize>> {
        let found = if key.is_digest { None } else { self.find(key)? };
        let Some((index, word)) = found else {
            return Ok(None);
        };
        if word.is_open() {
            return Err(duplicate(key, "is in the store already"));
        }
        match word.cause() {
            cause if cause.is_replaceable() => Ok(Some(index)),
            // Without an epitaph the entry has been recycled, and the key is free again.
            cause if cause.is_verdict() => self.epitaph(index, word, key).map_or(Ok(None), Err),
            _ => Err(duplicate(key, "has been published before")),
        }
    }
}

#[cold]
fn duplicate(key: Key, state: &str) -> Error {
    let key = key.of_round();
    error!(
        AlreadyExists,
        "duplicate key: {key} {state}; a key is used once, so choose a new query or round"
    )
}
