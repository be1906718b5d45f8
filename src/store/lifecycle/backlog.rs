//! The overflow memory that a handle has yet to return to the system.
//!
//! Punching out a gigabyte takes a good part of a second, which a writer service cannot spare at
//! once. When it is the one to free such an entry, it holds the entry instead, CLOSED as it is, and
//! punches it bit by bit. The hold keeps a sweeping worker from doing it all at once. After a kill
//! the hold is reaped like any other, and whoever does that frees the entry.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Mutex;

use crate::store::parts::EntryRef;
use crate::sys::clock::Clock;
use crate::sys::sync::unpoisoned;

pub(crate) struct Backlog {
    pub(super) clock: Clock,
    /// Oldest first, each with the range that is left of it.
    entries: Mutex<VecDeque<(EntryRef, Range<u64>)>>,
}

/// A range to punch.
pub(super) struct Piece {
    pub(super) entry: EntryRef,
    pub(super) range: Range<u64>,
    /// Whether the entry has no memory left after it.
    pub(super) is_last: bool,
}

impl Backlog {
    pub(crate) fn new(clock: Clock) -> Self {
        Self {
            clock,
            entries: Mutex::default(),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        unpoisoned(self.entries.lock()).is_empty()
    }

    pub(super) fn push(&self, entry: EntryRef, range: Range<u64>) {
        unpoisoned(self.entries.lock()).push_back((entry, range));
    }

    /// Cuts at most `max_bytes` off the oldest entry.
    pub(super) fn next_piece(&self, max_bytes: u64) -> Option<Piece> {
        let mut entries = unpoisoned(self.entries.lock());
        let (entry, left) = entries.pop_front()?;

        let cut = left.end.min(left.start.saturating_add(max_bytes));
        let is_last = cut == left.end;
        if !is_last {
            entries.push_front((entry, cut..left.end));
        }
        Some(Piece {
            entry,
            range: left.start..cut,
            is_last,
        })
    }
}
