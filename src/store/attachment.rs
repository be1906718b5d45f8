//! A handle's presence in the store: its slot, and the pins that it holds.
//!
//! A slot is clean, or dirty with its byte of the file locked (alive), or dirty and unlocked
//! (dead). Attaching locks a clean slot and then marks it dirty; detaching does the reverse. A kill
//! in between leaves it clean and unlocked. Only a reaper makes a dead slot clean again.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::entry::EntryRef;
use super::segment::{Segment, map_arena};
use super::word::{SlotWord, State, Word};
use crate::Result;
use crate::error::error;
use crate::sys::bell::Bell;
use crate::sys::clock::{Clock, Throttle};
use crate::sys::crash_point;
use crate::sys::fork::ForkGuard;
use crate::sys::liveness::{self, Life, Locker, Mode};
use crate::sys::map::{Access, Mapping};
use crate::sys::sync::{Mutex, Relaxed, Release, SeqCst, fence, unpoisoned};

/// A worker's id is kept unique by a lock on the byte at this offset plus the id.
const WORKER_ID_BYTES: u64 = 1 << 32;
/// Publishes that are less than this apart are a burst.
const BURST_PAUSE: Duration = Duration::from_micros(5);
/// In a burst, a publish this soon after the file's deletion may succeed, as it would have before it.
const REMOVAL_LAG: Duration = Duration::from_micros(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Reader,
    Writer,
    Worker(u32),
}

/// Shared by a handle and everything that came from it, so the slot is kept until the last goes.
///
/// The fields that every acquire reads come first, and `repr(C)` keeps them together.
#[repr(C)]
pub(crate) struct Attachment {
    pub(crate) segment: Arc<Segment>,
    pub(super) slot: usize,
    pub(super) clock: Clock,
    life: Life,
    /// The threads of a handle share its holder bits, so each bit changes together with a count.
    pins: Mutex<Pins>,
    pub(super) bell: OnceLock<Bell>,
    pub(super) incarnation: u64,
    purpose: Purpose,
    /// Only a writer has one.
    pub(super) writable_arena: Option<Mapping>,
    removal_checks: Throttle,
}

struct Pins {
    entries_held: usize,
    /// The entry that was pinned when no other was, and its count. Most handles hold one at a time,
    /// and then never touch the array.
    first: (usize, u32),
    others: Box<[u32]>,
}

impl Pins {
    #[inline]
    fn count(&mut self, index: usize) -> &mut u32 {
        if self.entries_held == 0 {
            self.first.0 = index;
        }
        if self.first.0 == index {
            &mut self.first.1
        } else {
            &mut self.others[index]
        }
    }
}

impl Attachment {
    pub(super) fn new(segment: &Arc<Segment>, purpose: Purpose) -> Result<Arc<Self>> {
        let clock = Clock::new();
        segment.sweep_if_due(clock);
        segment.check_present()?;
        let map = || {
            map_arena(
                &segment.file,
                &segment.geometry,
                Access::Write,
                segment.prefault,
            )
        };
        let writable_arena = (purpose == Purpose::Writer).then(map).transpose()?;
        let attach = || Life::begin(&segment.file, |locker| segment.take_slot(locker, purpose));
        let (life, found) = match attach()? {
            (life, None) => {
                drop(life); // It may hold the lock on our worker id.
                segment.sweep(clock);
                attach()?
            }
            attached => attached,
        };
        let (slot, word) = found.ok_or_else(|| {
            let (slots, path) = (segment.slots.len(), segment.path.display());
            error!(
                Full,
                "all {slots} slots of the store {path} are attached; create it with more slots"
            )
        })?;
        liveness::confirm(&segment.file, slot as u64)?;
        // Relaxed: these are for display.
        let record = &segment.slots[slot];
        record.pid.store(std::process::id(), Relaxed);
        record.attached_at_ms.store(clock.now_ms(), Relaxed);
        record.holding_since_ms.store(0, Relaxed);
        record.waiting_since_ms.store(0, Relaxed);
        crash_point!("attach.described");
        Ok(Arc::new(Self {
            segment: Arc::clone(segment),
            slot,
            incarnation: word.incarnation(),
            clock,
            bell: OnceLock::new(),
            purpose,
            pins: Mutex::new(Pins {
                entries_held: 0,
                first: (0, 0),
                others: vec![0; segment.entries.len()].into(),
            }),
            removal_checks: Throttle::default(),
            life,
            writable_arena,
        }))
    }

    /// Fails in a forked child. Every public method starts here.
    #[inline]
    pub(crate) fn check_process(&self) -> Result<()> {
        self.life.fork.check()
    }

    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.life.fork.inherited()
    }

    #[inline]
    pub(super) fn fork_guard(&self) -> &ForkGuard {
        &self.life.fork
    }

    /// From now on nothing of this handle touches the store, and its lock ends when it is dropped.
    #[cfg(all(test, loom))]
    pub(super) fn kill(&self) {
        self.life.fork.wipe();
    }

    /// Sweeps for the dead and the expired, unless somebody has just done so.
    #[inline]
    pub(crate) fn sweep_if_due(&self) {
        self.segment.sweep_if_due(self.clock);
    }

    /// Fails if the file has been deleted, unless this handle has only just looked. The system
    /// call costs more than all the rest of a small publish.
    #[inline]
    pub(crate) fn look_for_removal(&self) -> Result<()> {
        self.removal_checks
            .run(BURST_PAUSE, REMOVAL_LAG, || self.segment.notice_removal());
        self.segment.check_present()
    }

    /// Sets this handle's bit on an entry, whatever its state.
    #[inline(always)]
    pub(super) fn hold(self: &Arc<Self>, index: usize, word: Word, now_ms: u64) -> Pin {
        let mut pins = unpoisoned(self.pins.lock());
        let count = pins.count(index);
        // A count that leaked views have filled stays full, and its entry pinned.
        *count = count.saturating_add(1);
        if *count == 1 {
            self.segment.set_holder(index, self.slot);
            pins.entries_held += 1;
            if pins.entries_held == 1 {
                // Relaxed: for display.
                self.segment.slots[self.slot]
                    .holding_since_ms
                    .store(now_ms, Relaxed);
                crash_point!("pin.dated");
            }
        }
        Pin {
            attachment: Arc::clone(self),
            index,
            word,
        }
    }

    /// Pins an entry if its word is still `word`.
    #[inline(always)]
    pub(super) fn pin(self: &Arc<Self>, index: usize, word: Word, now_ms: u64) -> Option<Pin> {
        let pin = self.hold(index, word, now_ms);
        fence(SeqCst); // Pairs with the fences in `settle` and `advance`.
        (self.segment.word(index) == word).then_some(pin)
    }

    /// Pins one generation of an entry if it is LIVE.
    #[inline(always)]
    pub(super) fn pin_live(self: &Arc<Self>, entry: EntryRef) -> Option<Pin> {
        let word =
            (entry.index < self.segment.entries.len()).then(|| self.segment.word(entry.index))?;
        let live = word.generation() == entry.generation && word.state() == State::Live;
        // A LIVE word changes only by closing, so a failed pin is final.
        live.then(|| self.pin(entry.index, word, self.clock.now_ms()))?
    }
}

impl Segment {
    fn take_slot(&self, locker: &Locker, purpose: Purpose) -> Result<Option<(usize, SlotWord)>> {
        if let Purpose::Worker(id) = purpose
            && !locker.try_lock(WORKER_ID_BYTES + u64::from(id), Mode::Exclusive)?
        {
            return Err(error!(
                AlreadyExists,
                "worker {id} has an inbox already; give each worker its own id"
            ));
        }
        // A slot that records a dead owner is used last, since using it erases the record.
        for avoid in [SlotWord::DIRTY | SlotWord::OWNS, SlotWord::DIRTY] {
            let usable = |slot| !self.slot_word(slot).has(avoid) && self.inbox_is_vacant(slot);
            for slot in (0..self.slots.len()).filter(|slot| usable(*slot)) {
                if !locker.try_lock(slot as u64, Mode::Exclusive)? {
                    continue;
                }
                crash_point!("attach.locked");
                if !usable(slot) {
                    locker.unlock(slot as u64)?;
                    continue;
                }
                // Relaxed: published by the store below.
                self.status().slots_used.fetch_max(slot as u32 + 1, Relaxed);
                crash_point!("attach.counted");
                let role = if purpose == Purpose::Writer {
                    SlotWord::WRITER
                } else {
                    0
                };
                let word = self.slot_word(slot).next_incarnation(role);
                self.slots[slot].word.store(word.0, Release); // Pairs with `slot_word`.
                crash_point!("attach.dirty");
                return Ok(Some((slot, word)));
            }
        }
        Ok(None)
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        if self.is_inherited() {
            return;
        }
        // Pins keep the attachment alive, so there are no bits to clear.
        let (segment, slot) = (&*self.segment, self.slot);
        match self.purpose {
            Purpose::Reader => {}
            Purpose::Writer => segment.disown_work(slot, super::word::Cause::LeaseEnded),
            Purpose::Worker(_) => segment.shut_inbox(slot),
        }
        if self.bell.get().is_some() {
            segment.remove_bell(slot);
        }
        // Release: pairs with `slot_word` in the next to attach.
        segment.slots[slot]
            .word
            .fetch_and(!(SlotWord::DIRTY | SlotWord::OWNS), Release);
        crash_point!("detach.clean");
    }
}

impl std::fmt::Debug for Attachment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "slot {} of {:?}", self.slot, self.segment)
    }
}

/// Keeps an entry from being freed. Dropping it unpins and settles.
#[derive(Debug)]
pub(super) struct Pin {
    attachment: Arc<Attachment>,
    index: usize,
    word: Word,
}

impl Pin {
    #[inline]
    pub(super) fn attachment(&self) -> &Arc<Attachment> {
        &self.attachment
    }

    #[inline]
    pub(super) fn entry(&self) -> EntryRef {
        EntryRef {
            index: self.index,
            generation: self.word.generation(),
        }
    }

    /// The entry's word when it was pinned.
    #[inline]
    pub(super) fn word(&self) -> Word {
        self.word
    }

    #[inline]
    pub(super) fn was_live(&self) -> bool {
        self.word.state() == State::Live
    }

    /// Takes a claim, or needs none because the entry is leased.
    #[inline]
    pub(super) fn claim(&self, name: Option<u32>) -> bool {
        self.word.has(Word::LEASED)
            || self
                .attachment
                .segment
                .take_claim(self.index, self.word, name)
    }
}

impl Drop for Pin {
    #[inline(always)]
    fn drop(&mut self) {
        let Attachment {
            segment,
            slot,
            pins,
            ..
        } = &*self.attachment;
        if self.attachment.is_inherited() {
            return;
        }
        let mut pins = unpoisoned(pins.lock());
        let count = pins.count(self.index);
        *count -= u32::from(*count != u32::MAX);
        if *count == 0 {
            segment.clear_holder(self.index, *slot);
            pins.entries_held -= 1;
        }
        drop(pins);
        segment.settle(self.index);
    }
}
