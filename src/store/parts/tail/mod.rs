//! The overflow: the sparse tail of the file, for what finds no room in the arena.
//!
//! A range is taken, recorded, backed with memory, and at last punched out, in that order. So a kill
//! leaves no memory that no record points to. On a tmpfs, offsets are never used again, so punching a
//! range twice, or late, harms nobody. Other file systems limit a file's length, and need [`reuse`].
//!
//! A file system with huge pages backs a whole one where a byte is asked for. If that reached into
//! a neighbour's range, which may have been punched already, the memory would never come back. So
//! there a range is *padded* to whole huge pages, which it shares with no other.

mod reuse;

use std::ops::Range;

use super::file::StoreFile;
use crate::Result;
use crate::error::error;
use crate::store::format::{Geometry, REGION_ALIGNMENT, Totals};
use crate::sys::liveness::LivenessLock;
use crate::sys::map::{Access, HUGE_PAGE_BYTES, Mapping};
use crate::sys::records::Record;
use crate::sys::sync::Relaxed;
use crate::sys::{crash_point, file};
pub(crate) use reuse::Reuse;

/// Beyond any real extent, and small enough that rounding a damaged length cannot overflow.
const MAX_EXTENT_BYTES: u64 = 1 << 62;

const HUGE_PAGE: u64 = HUGE_PAGE_BYTES as u64;
/// A last huge page is backed whole if that adds at most this fraction to an extent. Its small pages
/// would cost each reader more than all the huge ones of 50 MB do.
const MIN_LEN_PER_PADDING: u64 = 32;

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
/// An extent of the arena leaves the field as it was. The offset shows a stale value for what it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Padding(pub(in crate::store::parts) u32);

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

/// A range that is the caller's to record.
pub(crate) struct Room {
    pub(crate) extent: Extent,
    pub(crate) padding: Padding,
    /// Where offsets are used again, this keeps the range until the caller has recorded it.
    _lock: Option<Box<LivenessLock>>,
}

impl Room {
    #[inline]
    pub(crate) fn in_arena(extent: Extent) -> Self {
        Self {
            extent,
            padding: Padding::NONE,
            _lock: None,
        }
    }
}

#[derive(Clone)]
pub(crate) struct Tail {
    start: u64,
    max_bytes: u64,
    totals: Record<Totals>,
    file: StoreFile,
    /// `None` on a tmpfs.
    reuse: Option<Reuse>,
}

impl Tail {
    pub(crate) fn new(
        geometry: &Geometry,
        totals: Record<Totals>,
        file: StoreFile,
        reuse: Option<Reuse>,
    ) -> Self {
        Self {
            start: geometry.tail,
            max_bytes: geometry.limits.max_overflow,
            totals,
            file,
            reuse,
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

    /// Fails unless the overflow's limit and the file system leave `len` bytes, by the memory that the
    /// file takes. It is for outcomes, whose workers cannot ask the allocator, since they take no lock.
    pub(crate) fn check_limit(&self, len: u64) -> Result<()> {
        let used = file::backed_bytes(self.file.as_file())?.saturating_sub(self.start);
        let free = self.max_bytes.saturating_sub(used);
        if len <= free {
            return file::check_room(self.file.as_file(), len);
        }
        Err(error!(
            Full,
            "an outcome needs {len} bytes of the store's overflow, which has {free} of {} free; \
             create the store with a higher overflow limit",
            self.max_bytes
        ))
    }

    /// Whether `len` more bytes would still leave `margin` within the overflow's limit, and at least as
    /// much of the file system free as the overflow then takes.
    #[cfg(feature = "dispatch")]
    pub(crate) fn has_ample_room(&self, len: u64, margin: u64) -> bool {
        let file = self.file.as_file();
        let Ok(backed) = file::backed_bytes(file) else {
            return false;
        };
        let used = backed.saturating_sub(self.start).saturating_add(len);
        used.saturating_add(margin) <= self.max_bytes
            && file::check_room(file, len.saturating_add(used)).is_ok()
    }

    /// Takes a range that no record has, and that nobody is about to punch.
    pub(crate) fn take(&self, len: u64) -> Result<Room> {
        let mut unit = self.unit();
        let (offset, lock) = match &self.reuse {
            Some(reuse) => {
                let (range, lock) = reuse.take(self, len, unit)?;
                let tail_bytes = &self.totals.tail_bytes;
                tail_bytes.fetch_max(range.end - self.start, Relaxed); // Only `check` reads it.
                (range.start, Some(Box::new(lock)))
            }
            None => {
                if len >= HUGE_PAGE {
                    unit = unit.max(HUGE_PAGE);
                }
                (self.take_unused(len, unit), None)
            }
        };
        crash_point!("tail.taken");

        Ok(Room {
            extent: Extent { offset, len },
            padding: Padding::new(offset, unit),
            _lock: lock,
        })
    }

    /// The offset of a range that has never been used and never will be again.
    fn take_unused(&self, len: u64, unit: u64) -> u64 {
        let offset_after = |taken: u64| {
            let unaligned = self.start.saturating_add(taken);
            unaligned.checked_next_multiple_of(unit).unwrap_or(u64::MAX)
        };

        // Relaxed: only uniqueness matters.
        let tail_bytes = &self.totals.tail_bytes;
        let (Ok(taken) | Err(taken)) = tail_bytes.fetch_update(Relaxed, Relaxed, |taken| {
            Some(offset_after(taken).saturating_add(len.next_multiple_of(unit)) - self.start)
        });
        crash_point!("tail.advanced");
        offset_after(taken)
    }

    /// Backs `part` of an extent with memory, so that touching it cannot raise SIGBUS. Also after an
    /// error, the extent has to be punched.
    pub(crate) fn back(&self, extent: Extent, padding: Padding, part: Range<u64>) -> Result<()> {
        let file = self.file.as_file();
        let offset = extent.offset.saturating_add(part.start);
        let len = part.end - part.start;
        file::check_room(file, len)?;

        // The last part is followed by the padding.
        let mut huge = offset..offset.saturating_add(len);
        let mut spare = 0..0;
        if part.end == extent.len {
            let padded_end = self.range_of(extent, padding).end;
            if self.is_worth_backing(extent, huge.start..padded_end) {
                huge.end = padded_end;
            } else {
                spare = self.range_of(extent, Padding::NONE).end..padded_end;
            }
        }

        if self.reuse.is_none() {
            self.back_with_huge_pages(huge)?;
        }
        file::reserve(file, offset, len)?;
        crash_point!("tail.reserved");

        // A file system with huge pages has backed the padding unasked.
        self.punch(spare);
        Ok(())
    }

    /// Whether to back `rest`, which is the last part of an extent with its padding.
    fn is_worth_backing(&self, extent: Extent, rest: Range<u64>) -> bool {
        let padding_bytes = (rest.end - extent.offset).saturating_sub(extent.len);
        let len = rest.end - rest.start;
        padding_bytes <= extent.len / MIN_LEN_PER_PADDING && self.check_limit(len).is_ok()
    }

    /// Backs as much of `range` with huge pages as the kernel will. Small pages would cost the
    /// writer ten times its copy, and each reader three times that copy just to map them.
    fn back_with_huge_pages(&self, range: Range<u64>) -> Result<()> {
        let end = range.end - range.end % HUGE_PAGE;
        let start = range.start.min(end).next_multiple_of(HUGE_PAGE);
        if start == end {
            return Ok(());
        }

        // The kernel fills the holes of a huge page that it gathers, but needs one page to start from.
        let file = self.file.as_file();
        for page in (start..end).step_by(HUGE_PAGE_BYTES) {
            file::reserve(file, page + HUGE_PAGE - 1, 1)?;
        }
        let len = (end - start) as usize;
        Mapping::new(file, start, len, Access::Write)?.gather_into_huge_pages(len);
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

    /// Like [`Self::punch`], for a record that others can end meanwhile. `is_recorded` says whether
    /// they have not.
    pub(crate) fn punch_recorded(&self, range: Range<u64>, is_recorded: impl FnOnce() -> bool) {
        let Some(reuse) = &self.reuse else {
            return self.punch(range);
        };
        // Without the lock, the blocks stay until the range is next used and freed.
        if let Some(_lock) = reuse.keep_from_takers(&range)
            && is_recorded()
        {
            self.punch(range);
        }
    }

    /// Returns the memory of a range from [`Self::range_of`], or of a part of one, to the system.
    /// The caller keeps its record from ending.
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
