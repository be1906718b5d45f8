//! Doorbells: a futex cannot be polled, so a handle can ask for a descriptor instead.
//!
//! The handle arms its slot, looks at its condition once more, and polls. A waker changes the
//! condition, disarms the slot and writes to the pipe. As with a `Signal`, a `SeqCst` fence on each
//! side makes one of them see the other.

use std::path::PathBuf;
use std::sync::Mutex;

use super::file::StoreFile;
use super::slots::Slots;
use crate::sys::bell::Bell;
use crate::sys::crash_point;
use crate::sys::sync::{Acquire, Relaxed, Release, SeqCst, fence};
use crate::{ErrorKind, Result};

// `Slot::bell` is a link to a bucket, or one of these.
const UNARMED: u32 = 0;
const ANY_BUCKET: u32 = u32::MAX;
const NO_BUCKET: u32 = u32::MAX - 1;

/// Bounds the names that a slot tries, and that a damaged number can make a reaper remove.
const LAST_PIPE_NUMBER: u32 = 255;

/// How many other handles' pipes a process keeps open: a host's usual workers, at a cost in
/// descriptors that the C interface's manual promises.
const CACHED_BELLS: usize = 32;

/// Tells one pipe from every other that the store has had.
#[derive(Clone, Copy, PartialEq, Eq)]
struct PipeId {
    slot: usize,
    incarnation: u64,
    number: u32,
}

pub(crate) struct Bells {
    slots: Slots,
    file: StoreFile,
    /// Open pipes, so that ringing is one `write`.
    cache: Mutex<Vec<Option<(PipeId, Bell)>>>,
}

impl Bells {
    pub(crate) fn new(slots: Slots, file: StoreFile) -> Self {
        Self {
            slots,
            file,
            cache: Mutex::new((0..CACHED_BELLS).map(|_| None).collect()),
        }
    }

    /// Makes the pipe of the caller's own slot.
    ///
    /// In a sticky directory such as `/dev/shm`, only its owner can remove a dead process's pipe.
    /// So a slot has several names to choose from.
    pub(crate) fn create(&self, slot: usize) -> Result<Bell> {
        let group = self.file.group()?;
        let mut number = 0;
        loop {
            self.slots.record(slot).pipe.store(number, Relaxed); // See `pipe_number`.
            crash_point!("bell.named");

            let created = Bell::create(&self.path(slot, number), group);
            let is_taken = matches!(&created, Err(e) if e.kind() == ErrorKind::AlreadyExists);
            if !is_taken || number == LAST_PIPE_NUMBER {
                return created;
            }
            number += 1;
        }
    }

    /// Arms the caller's own doorbell for a bucket, or just for inboxes.
    #[inline]
    pub(crate) fn arm(&self, slot: usize, bucket: Option<usize>) {
        let wanted = bucket.map_or(NO_BUCKET, |bucket| bucket as u32 + 1);

        // Release: pairs with the swap in `ring`, which then finds the pipe.
        let bell = &self.slots.record(slot).bell;
        let _ = bell.fetch_update(Release, Relaxed, |armed| {
            let is_only_wish = armed == UNARMED || armed == wanted;
            Some(if is_only_wish { wanted } else { ANY_BUCKET })
        });
        fence(SeqCst); // Pairs with the fences in `ring` and `ring_bucket`.
        crash_point!("bell.armed");
    }

    /// Rings the doorbells that are armed for `bucket`.
    pub(crate) fn ring_bucket(&self, bucket: usize) {
        fence(SeqCst); // Pairs with the fence in `arm`.
        for slot in self.slots.used() {
            let armed = self.slots.record(slot).bell.load(Relaxed); // Ordered by the fence.
            if armed == ANY_BUCKET || armed as usize == bucket + 1 {
                self.ring(slot);
            }
        }
    }

    /// Rings a slot's doorbell if it is armed.
    pub(crate) fn ring(&self, slot: usize) {
        fence(SeqCst); // Pairs with the fence in `arm`, and orders the accesses below.
        if slot >= self.slots.len() {
            return;
        }
        let bell = &self.slots.record(slot).bell;
        if bell.load(Relaxed) == UNARMED {
            return;
        }

        let armed_by = self.slots.word(slot).incarnation();
        // Acquire: pairs with the release in `arm`.
        if bell.swap(UNARMED, Acquire) == UNARMED {
            return;
        }
        crash_point!("bell.disarmed");

        let pipe = PipeId {
            slot,
            incarnation: self.slots.word(slot).incarnation(),
            number: self.pipe_number(slot),
        };
        // If the slot has changed hands meanwhile, its new owner may be about to replace the pipe.
        self.write_to(pipe, pipe.incarnation == armed_by);
    }

    fn write_to(&self, pipe: PipeId, may_cache: bool) {
        // Never wait for the cache: in a forked child, its lock may belong to a thread that is gone.
        let mut cache = self.cache.try_lock().ok();
        let mut uncached = None;
        let place = match &mut cache {
            Some(cache) if may_cache => &mut cache[pipe.slot % CACHED_BELLS],
            _ => &mut uncached,
        };

        if place.as_ref().is_none_or(|(cached, _)| *cached != pipe) {
            let opened = Bell::open(&self.path(pipe.slot, pipe.number));
            *place = opened.ok().map(|bell| (pipe, bell));
        }
        if let Some((_, bell)) = place {
            bell.ring();
            crash_point!("bell.rung");
        }
    }

    /// Disarms a slot and removes its pipe. Its owner is gone, or the store is.
    pub(crate) fn remove(&self, slot: usize) {
        self.slots.record(slot).bell.store(UNARMED, Relaxed); // Nobody listens any more.
        crash_point!("bell.silenced");

        // The lower numbers are other users' leftovers, which this one may have the right to remove.
        for number in 0..=self.pipe_number(slot) {
            let _ = std::fs::remove_file(self.path(slot, number));
        }
        crash_point!("bell.removed");
    }

    fn path(&self, slot: usize, number: u32) -> PathBuf {
        self.file.companion(format_args!("{slot}-{number}"))
    }

    /// Relaxed: it is set before the slot is armed, and `ring` acquires that.
    fn pipe_number(&self, slot: usize) -> u32 {
        let number = self.slots.record(slot).pipe.load(Relaxed);
        number.min(LAST_PIPE_NUMBER)
    }
}
