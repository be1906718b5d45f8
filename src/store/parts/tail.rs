//! The overflow: the sparse tail of the file, for what finds no room in the arena.
//!
//! A range is taken, recorded, backed with memory, and at last punched out, in that order. So a kill
//! leaves no memory that no record points to. Offsets are never used again, so punching a range
//! twice, or late, harms nobody.
//!
//! A file system with huge pages backs a whole one where a byte is asked for. If that reached into
//! a neighbour's range, which may have been punched already, the memory would never come back. So
//! there a range is *padded* to whole huge pages, which it shares with no other.

use std::ops::Range;

use super::file::StoreFile;
use crate::Result;
use crate::store::format::{REGION_ALIGNMENT, Totals};
use crate::sys::records::Record;
use crate::sys::sync::Relaxed;
use crate::sys::{crash_point, file};

/// Beyond any real extent, and small enough that rounding a damaged length cannot overflow.
const MAX_EXTENT_BYTES: u64 = 1 << 62;

/// A range of the store's file, in the arena or in the tail.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    pub(crate) offset: u64,
    pub(crate) len: u64,
}

impl Extent {
    /// Its length, rounded up to a multiple of `unit`.
    #[inline]
    pub(crate) fn rounded_len(self, unit: u64) -> u64 {
        self.len.min(MAX_EXTENT_BYTES).next_multiple_of(unit)
    }
}

/// Says that an extent owns the file up to the next multiple of some unit: the unit's logarithm in
/// bits 0–4, and above them the low bits of the offset, in units.
///
/// Older releases neither pad nor clear the field. The offset shows a stale value for what it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Padding(pub(super) u32);

impl Padding {
    pub(crate) const NONE: Self = Self(0);

    fn new(offset: u64, unit: u64) -> Self {
        Self(((offset / unit) as u32) << 5 | unit.ilog2())
    }

    /// The unit of the extent at `offset`.
    fn unit_at(self, offset: u64) -> u64 {
        let unit = 1 << (self.0 & 31);
        let is_for_offset = offset.is_multiple_of(unit) && self == Self::new(offset, unit);
        if is_for_offset {
            unit.max(REGION_ALIGNMENT)
        } else {
            REGION_ALIGNMENT
        }
    }
}

#[derive(Clone)]
pub(crate) struct Tail {
    start: u64,
    totals: Record<Totals>,
    file: StoreFile,
}

impl Tail {
    pub(crate) fn new(start: u64, totals: Record<Totals>, file: StoreFile) -> Self {
        Self {
            start,
            totals,
            file,
        }
    }

    pub(crate) fn start(&self) -> u64 {
        self.start
    }

    #[inline]
    pub(crate) fn contains(&self, extent: Extent) -> bool {
        extent.offset >= self.start
    }

    /// The offset up to which ranges have been taken. Relaxed: it orders nothing.
    pub(crate) fn taken_up_to(&self) -> u64 {
        self.start
            .saturating_add(self.totals.tail_bytes.load(Relaxed))
    }

    /// The most that the file system backs at once. A remount can change it.
    pub(crate) fn unit(&self) -> u64 {
        file::largest_page(self.file.as_file()).max(REGION_ALIGNMENT)
    }

    /// Takes a range that has never been used and never will be again.
    pub(crate) fn take(&self, len: u64) -> (Extent, Padding) {
        let unit = self.unit();
        let offset_after = |taken: u64| {
            let unaligned = self.start.saturating_add(taken);
            unaligned.checked_next_multiple_of(unit).unwrap_or(u64::MAX)
        };

        // Relaxed: only uniqueness matters.
        let tail_bytes = &self.totals.tail_bytes;
        let (Ok(taken) | Err(taken)) = tail_bytes.fetch_update(Relaxed, Relaxed, |taken| {
            Some(offset_after(taken).saturating_add(len.next_multiple_of(unit)) - self.start)
        });
        crash_point!("tail.taken");

        let offset = offset_after(taken);
        (Extent { offset, len }, Padding::new(offset, unit))
    }

    /// Backs `part` of an extent with memory, so that touching it cannot raise SIGBUS. Also after an
    /// error, the extent has to be punched.
    pub(crate) fn back(&self, extent: Extent, padding: Padding, part: Range<u64>) -> Result<()> {
        let offset = extent.offset.saturating_add(part.start);
        file::reserve(self.file.as_file(), offset, part.end - part.start)?;
        crash_point!("tail.reserved");

        // The padding goes back at once: the limits do not count it, and an older release that
        // frees the extent does not know of it.
        if part.end == extent.len {
            let unpadded = self.range_of(extent, Padding::NONE);
            self.punch(unpadded.end..self.range_of(extent, padding).end);
        }
        Ok(())
    }

    /// All of the tail that belongs to an extent. It is empty for one of the arena.
    pub(crate) fn range_of(&self, extent: Extent, padding: Padding) -> Range<u64> {
        if !self.contains(extent) {
            return 0..0;
        }
        let len = extent.rounded_len(padding.unit_at(extent.offset));
        extent.offset..extent.offset.saturating_add(len)
    }

    /// Returns the memory of a range from [`Self::range_of`], or of a part of one, to the system.
    pub(crate) fn punch(&self, range: Range<u64>) {
        if !range.is_empty() {
            file::punch(self.file.as_file(), range.start, range.end - range.start);
            crash_point!("tail.punched");
        }
    }
}

#[test]
fn padding_left_by_another_extent_pads_nothing() {
    const HUGE: u64 = 2 << 20;
    let padding = Padding::new(3 * HUGE, HUGE);
    assert_eq!(padding.unit_at(3 * HUGE), HUGE);
    for offset in [2 * HUGE, 4 * HUGE, 3 * HUGE + REGION_ALIGNMENT] {
        assert_eq!(padding.unit_at(offset), REGION_ALIGNMENT);
    }
    assert_eq!(Padding::NONE.unit_at(1 << 32), REGION_ALIGNMENT);
}
