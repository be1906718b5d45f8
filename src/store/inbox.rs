//! The inbox protocol. An inbox holds one task and then its outcome, so there is no shared queue
//! for a death to wedge.
//!
//! ```text
//!        writer      writer       worker      worker     writer
//! IDLE ─▶ FILLING ─▶ ASSIGNED ─▶ RUNNING ─▶ DONE ─▶ IDLE
//!                        └───────────┴─────▶ LOST ─▶ IDLE      (the worker died or left)
//! ```
//!
//! Each step is one compare-and-swap, so a task is delivered at most once. An outcome outlives its
//! worker: the slot is not reused until the inbox is IDLE. If the writer goes, its reaper resets
//! the inbox, or marks a running task as cancelled and orphaned, for the worker to reset.

#[cfg(feature = "dispatch")]
mod assigning;

use std::num::NonZeroU32;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use super::attachment::{Attachment, Purpose};
use super::entry::EntryRef;
use super::extent::Extent;
use super::layout::{INLINE_OUTCOME_BYTES, store_bytes};
use super::segment::Segment;
use super::signal::{GANG_SIZE, Gang};
use super::view::View;
use crate::error::error;
use crate::sys::sync::{AcqRel, Acquire, Relaxed, Release, SeqCst, fence};
use crate::sys::{crash_point, file};
use crate::{Error, Key, Result};
#[cfg(feature = "dispatch")]
pub(crate) use assigning::{Assignment, Collected, Refusal};

// An inbox's word: the phase in bits 0–2, flags 3–6, the writer's slot 8–23, and above them a
// sequence that each opening and each task increments.
const PHASE: u64 = 7;
const IDLE: u64 = 0;
#[cfg(feature = "dispatch")]
const FILLING: u64 = 1;
const ASSIGNED: u64 = 2;
const RUNNING: u64 = 3;
const DONE: u64 = 4;
const LOST: u64 = 5;
/// A worker is attached.
const OPEN: u64 = 1 << 3;
const CANCEL: u64 = 1 << 4;
const FINISH: u64 = 1 << 5;
/// The task's writer is gone.
const ORPHAN: u64 = 1 << 6;
const SEQUENCE_ONE: u64 = 1 << 24;

fn with_phase(word: u64, phase: u64) -> u64 {
    word & !PHASE | phase
}

fn idle(word: u64) -> u64 {
    word & (!(SEQUENCE_ONE - 1) | OPEN)
}

fn writer_of(word: u64) -> usize {
    (word >> 8 & 0xffff) as usize
}

impl Segment {
    #[inline]
    fn inbox_word(&self, slot: usize) -> u64 {
        self.inboxes[slot].word.load(Acquire) // Pairs with the release in `change_inbox`.
    }

    /// Returns the word before, if `change` gave a new one. Release: publishes the id, the task or
    /// the outcome. Acquire: pairs with the same from the other side.
    #[inline]
    fn change_inbox(&self, slot: usize, change: impl FnMut(u64) -> Option<u64>) -> Option<u64> {
        self.inboxes[slot]
            .word
            .fetch_update(AcqRel, Acquire, change)
            .ok()
    }

    pub(super) fn inbox_is_vacant(&self, slot: usize) -> bool {
        self.inbox_word(slot) & (PHASE | OPEN) == IDLE
    }

    /// The id of the worker in `slot`, and whether it is busy.
    pub(super) fn worker_in(&self, slot: usize) -> Option<(u32, bool)> {
        let word = self.inbox_word(slot);
        // Relaxed: written before the OPEN just acquired.
        (word & OPEN != 0).then(|| {
            (
                self.inboxes[slot].worker.load(Relaxed),
                word & PHASE != IDLE,
            )
        })
    }

    pub(super) fn wake_worker(&self, slot: usize) {
        self.wake_workers([slot]);
    }

    /// Makes one system call for each run of slots that are in one gang.
    pub(super) fn wake_workers(&self, slots: impl IntoIterator<Item = usize>) {
        let (mut slots, mut members) = (slots.into_iter().peekable(), 0);
        while let Some(slot) = slots.next() {
            members |= u32::from(self.inboxes[slot].signal.take_sleepers()) << (slot % GANG_SIZE);
            self.ring(slot);
            if slots
                .peek()
                .is_none_or(|next| next / GANG_SIZE != slot / GANG_SIZE)
                && let Some(members) = NonZeroU32::new(std::mem::take(&mut members))
            {
                self.gang_of(slot).wake(members);
            }
        }
    }

    #[inline]
    fn gang_of(&self, slot: usize) -> &Gang {
        &self.inboxes[slot - slot % GANG_SIZE].gang
    }

    /// Tells a writer of an outcome. It sends successes in batches, so they wake it only when there
    /// are enough to end some group. The count is a hint: the writer also looks on a timer.
    #[inline]
    fn tell_writer(&self, writer: usize, is_urgent: bool) {
        let Some(record) = self.slots.get(writer) else {
            return;
        };
        fence(SeqCst); // Pairs with the one in `arm`: the writer sees the outcome, or we its quorum.
        let before = record
            .quorum
            .fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
        crash_point!("quorum.counted");
        if is_urgent || !before.is_ok_and(|left| left > 1) {
            self.ring(writer);
        }
    }

    /// Punches out a long outcome, if the inbox is still on the task that `word` belongs to.
    fn discard_outcome(&self, slot: usize, word: u64) {
        let inbox = &self.inboxes[slot];
        let len = inbox.outcome_len.load(Acquire); // Pairs with the release in `report`.
        let extent = Extent {
            offset: inbox.outcome_offset.load(Relaxed),
            len,
        };
        fence(Acquire); // Pairs with that release too: a later task's values show a later sequence.
        if len > INLINE_OUTCOME_BYTES as u64
            && self.inbox_word(slot) / SEQUENCE_ONE == word / SEQUENCE_ONE
        {
            self.punch(extent);
        }
    }

    /// Records that the worker in `slot` is gone. The caller is that worker or its reaper.
    pub(super) fn shut_inbox(&self, slot: usize) {
        let word = self.inbox_word(slot);
        if word & PHASE == RUNNING {
            self.discard_outcome(slot, word);
        }
        let before = self.change_inbox(slot, |word| {
            (word & OPEN != 0).then(|| match word & PHASE {
                RUNNING if word & ORPHAN != 0 => idle(word) & !OPEN,
                ASSIGNED | RUNNING => with_phase(word, LOST) & !OPEN,
                _ => word & !OPEN,
            })
        });
        if let Some(before) = before {
            crash_point!("inbox.shut");
            if before & PHASE != IDLE {
                self.ring(writer_of(before));
            }
        }
    }

    /// Ends the task in `slot` if it belongs to `writer`, which is gone.
    pub(super) fn orphan_task(&self, slot: usize, writer: usize) {
        let before = self.change_inbox(slot, |word| match word & PHASE {
            phase if phase == IDLE || writer_of(word) != writer || word & ORPHAN != 0 => None,
            RUNNING => Some(word | CANCEL | ORPHAN),
            phase => {
                if phase == DONE {
                    self.discard_outcome(slot, word);
                }
                Some(idle(word))
            }
        });
        if before.is_some() {
            crash_point!("inbox.orphaned");
            self.wake_worker(slot);
        }
    }
}

/// Why a running task should stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Halt {
    Finish,
    Cancel,
    WriterGone,
}

/// The worker's side.
impl Attachment {
    pub(crate) fn open_inbox(segment: &Arc<Segment>, id: u32) -> Result<Arc<Self>> {
        let attachment = Self::new(segment, Purpose::Worker(id))?;
        // The id's lock is ours, so an inbox that is still open under it is a dead predecessor's.
        if segment.used_slots().any(|slot| {
            segment
                .worker_in(slot)
                .is_some_and(|(other, _)| other == id)
        }) {
            segment.sweep(attachment.clock);
        }
        segment.inboxes[attachment.slot].worker.store(id, Relaxed); // Published by OPEN.
        crash_point!("inbox.named");
        segment.change_inbox(attachment.slot, |word| {
            Some(idle(word).wrapping_add(SEQUENCE_ONE) | OPEN)
        });
        crash_point!("inbox.opened");
        Ok(attachment)
    }

    /// Sleeps for at most `longest` unless `ready`, which is tested once the wake-up is assured.
    #[inline(always)]
    pub(crate) fn sleep_on_inbox(&self, longest: Duration, ready: impl FnOnce() -> bool) {
        let (signal, gang) = (
            &self.segment.inboxes[self.slot].signal,
            self.segment.gang_of(self.slot),
        );
        let ticket = gang.ticket();
        signal.announce();
        if !ready() {
            let waking = self.before_sleep(signal);
            gang.sleep(ticket, self.slot % GANG_SIZE, longest);
            waking.prefetch();
        }
    }

    #[inline]
    pub(crate) fn has_assignment(&self) -> bool {
        self.segment.inbox_word(self.slot) & PHASE == ASSIGNED
    }

    #[inline]
    pub(crate) fn has_running_task(&self) -> bool {
        self.segment.inbox_word(self.slot) & PHASE == RUNNING
    }

    /// Starts the assigned task, if there is one: gives its round, and its position there. After
    /// `Some`, the worker owes a `report`, also if the round could not be had.
    #[inline(always)]
    pub(crate) fn start_task(self: &Arc<Self>) -> Option<Result<(View, u32)>> {
        let (segment, inbox) = (&*self.segment, &self.segment.inboxes[self.slot]);
        segment.change_inbox(self.slot, |word| {
            (word & PHASE == ASSIGNED).then(|| with_phase(word, RUNNING))
        })?;
        crash_point!("inbox.running");
        // Relaxed: published by ASSIGNED, and stable until the inbox is IDLE again.
        let position = inbox.position.load(Relaxed);
        let entry = EntryRef {
            index: inbox.entry.load(Relaxed) as usize,
            generation: inbox.generation.load(Relaxed),
        };
        let pin = self.pin_live(entry).filter(|pin| pin.claim(Some(position)));
        let pin = pin.ok_or_else(|| error!(Cancelled, "the task's round ended before it started"));
        Some(
            pin.and_then(|pin| View::open(segment.entries[entry.index].key.load().of_round(), pin))
                .map(|view| (view, position)),
        )
    }

    #[inline]
    pub(crate) fn halt(&self) -> Option<Halt> {
        match self.segment.inbox_word(self.slot) {
            word if word & (CANCEL | FINISH) == 0 => None,
            word if word & ORPHAN != 0 => Some(Halt::WriterGone),
            word if word & CANCEL != 0 => Some(Halt::Cancel),
            _ => Some(Halt::Finish),
        }
    }

    /// The reason that a cancelled task's writer left under its round's key.
    pub(crate) fn cancel_reason(&self, key: Key) -> Error {
        self.segment
            .verdict(key)
            .unwrap_or_else(|| error!(Cancelled, "{key} was cancelled"))
    }

    /// Ends the running task with `outcome`. After an error it is still running.
    #[inline]
    pub(crate) fn report(&self, outcome: &[u8], is_urgent: bool) -> Result<()> {
        let (segment, inbox) = (&*self.segment, &self.segment.inboxes[self.slot]);
        let len = outcome.len() as u64;
        if outcome.len() <= INLINE_OUTCOME_BYTES {
            store_bytes(inbox.outcome.as_flattened(), outcome);
            inbox.outcome_len.store(len, Release); // Pairs with `discard_outcome`.
        } else {
            // The range is recorded before it takes any memory, so that a reaper can find it.
            let extent = segment.take_tail(len);
            inbox.outcome_offset.store(extent.offset, Release); // Likewise, both.
            crash_point!("outcome.placed");
            inbox.outcome_len.store(len, Release);
            crash_point!("outcome.located");
            file::reserve(&segment.file, extent.offset, len)
                .and_then(|()| {
                    segment
                        .file
                        .write_all_at(outcome, extent.offset)
                        .map_err(|e| Error::os("store the outcome", e))
                })
                .inspect_err(|_| segment.punch(extent))?;
        }
        crash_point!("outcome.written");
        let before = segment.change_inbox(self.slot, |word| {
            Some(if word & ORPHAN == 0 {
                with_phase(word, DONE)
            } else {
                segment.discard_outcome(self.slot, word);
                idle(word)
            })
        });
        crash_point!("inbox.done");
        before.inspect(|before| segment.tell_writer(writer_of(*before), is_urgent));
        Ok(())
    }
}
