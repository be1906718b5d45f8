//! An entry's bytes: where they are, and the only two places that borrow them.

use std::sync::Arc;

use super::attachment::{Attachment, Pin};
use super::geometry::{BLOCK_BYTES, REGION_ALIGNMENT};
use super::segment::Segment;
use crate::Result;
use crate::plan::{Payload, Tag};
use crate::sys::map::{Access, Mapping};
use crate::sys::sync::Relaxed;
use crate::sys::{crash_point, file};

/// A range of the store's file, in the arena or in the sparse tail.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Extent {
    pub(super) offset: u64,
    pub(super) len: u64,
}

impl Segment {
    /// Relaxed: the caller has the entry pinned, or confirms its generation afterwards.
    #[inline]
    pub(super) fn extent(&self, index: usize) -> Extent {
        let entry = &self.entries[index];
        Extent { offset: entry.offset.load(Relaxed), len: entry.len.load(Relaxed) }
    }

    #[inline]
    pub(super) fn is_overflow(&self, extent: Extent) -> bool {
        extent.offset >= self.geometry.tail
    }

    /// The memory that an extent takes, rounding included.
    pub(super) fn footprint(&self, extent: Extent) -> u64 {
        let unit = if self.is_overflow(extent) { REGION_ALIGNMENT } else { BLOCK_BYTES };
        extent.len.min(1 << 62).next_multiple_of(unit)
    }

    /// Takes a range of the tail that has never been used and never will be again.
    pub(super) fn take_tail(&self, len: u64) -> Extent {
        // Relaxed: only uniqueness matters.
        let before =
            self.totals().tail_bytes.fetch_add(len.next_multiple_of(REGION_ALIGNMENT), Relaxed);
        crash_point!("tail.taken");
        Extent { offset: self.geometry.tail.saturating_add(before), len }
    }

    /// Returns an extent of the tail to the system; does nothing for one of the arena.
    #[inline]
    pub(super) fn punch(&self, extent: Extent) {
        if self.is_overflow(extent) && extent.len != 0 {
            file::punch(&self.file, extent.offset, self.footprint(extent));
            crash_point!("tail.punched");
        }
    }
}

/// How one process reaches an extent.
#[derive(Debug)]
struct Window {
    /// An extent of the tail has a mapping of its own, boxed to keep views small.
    overflow: Option<Box<Mapping>>,
    start: usize,
    len: usize,
}

impl Window {
    #[inline]
    fn open(segment: &Segment, extent: Extent, access: Access) -> Result<Self> {
        let (len, end) = (extent.len as usize, extent.offset.saturating_add(extent.len));
        if extent.len == 0 {
            Ok(Self { overflow: None, start: 0, len })
        } else if !extent.offset.is_multiple_of(BLOCK_BYTES) {
            Err(segment.damaged("an entry is misaligned"))
        } else if extent.offset >= segment.geometry.arena && end <= segment.geometry.tail {
            Ok(Self {
                overflow: None,
                start: (extent.offset - segment.geometry.arena) as usize,
                len,
            })
        } else if segment.is_overflow(extent) && end <= file::metadata(&segment.file)?.len() {
            let mapping = Mapping::new(&segment.file, extent.offset, len, access)?;
            mapping.prefer_huge_pages();
            Ok(Self { overflow: Some(Box::new(mapping)), start: 0, len })
        } else {
            Err(segment.damaged("an entry lies outside the file"))
        }
    }
}

/// The bytes of an entry that was LIVE when it was pinned, and of its plan if it is a round.
#[derive(Debug)]
pub(super) struct Published {
    // Declared before the pin, so that they are unmapped before it is released.
    own: (Window, Tag),
    plan: Option<Window>,
    pin: Pin,
}

impl Published {
    #[inline]
    pub(super) fn open(pin: Pin) -> Result<Self> {
        let (segment, index) = (&*pin.attachment().segment, pin.entry().index);
        if !pin.was_live() {
            return Err(segment.damaged("an unpublished entry was opened for reading"));
        }
        // Relaxed, both: stable while pinned.
        let tag = Tag(segment.entries[index].tag.load(Relaxed));
        let plan = match segment.plans[index].load(Relaxed) as usize {
            0 => None,
            link if link > segment.entries.len() => {
                return Err(segment.damaged("a round has no plan"));
            }
            link => Some(Window::open(segment, segment.extent(link - 1), Access::Read)?),
        };
        Ok(Self {
            own: (Window::open(segment, segment.extent(index), Access::Read)?, tag),
            plan,
            pin,
        })
    }

    pub(super) fn pin(&self) -> &Pin {
        &self.pin
    }

    #[inline]
    pub(super) fn payload(&self) -> Result<Payload<'_>> {
        Ok(Payload { bytes: self.lend(&self.own.0)?, tag: self.own.1 })
    }

    #[inline]
    pub(super) fn plan(&self) -> Option<Result<&[u8]>> {
        self.plan.as_ref().map(|window| self.lend(window))
    }

    #[inline]
    fn lend<'a>(&'a self, window: &'a Window) -> Result<&'a [u8]> {
        let attachment = self.pin.attachment();
        attachment.check_process()?;
        let mapping = window.overflow.as_deref().unwrap_or(&attachment.segment.arena);
        // SAFETY: the entry was LIVE under our pin, so its writer is done with the bytes, and no
        // other gets them until the entry is FREE. That needs our bit clear, which outlasts the
        // borrow, in this process as just checked. A round's plan was LIVE when the round linked
        // to it, and is not FREE before the round is.
        unsafe { mapping.bytes(window.start, window.len) }
            .ok_or_else(|| attachment.segment.damaged("an entry lies outside the arena"))
    }
}

/// The bytes of a RESERVED entry, for the writer that reserved it.
#[derive(Debug)]
pub(super) struct Unpublished {
    window: Window,
    arena: Arc<Mapping>,
    pin: Pin,
}

impl Unpublished {
    /// `pin` comes straight from `Attachment::insert`, which hands out one per generation.
    pub(super) fn open(pin: Pin, arena: &Arc<Mapping>) -> Result<Self> {
        let segment = &*pin.attachment().segment;
        if pin.was_live() {
            return Err(segment.damaged("a published entry was opened for writing"));
        }
        let extent = segment.extent(pin.entry().index);
        if segment.is_overflow(extent) {
            file::reserve(&segment.file, extent.offset, extent.len)?;
            crash_point!("tail.reserved");
        }
        Ok(Self {
            window: Window::open(segment, extent, Access::Write)?,
            arena: Arc::clone(arena),
            pin,
        })
    }

    pub(super) fn attachment(&self) -> &Arc<Attachment> {
        self.pin.attachment()
    }

    pub(super) fn entry(&self) -> super::entry::EntryRef {
        self.pin.entry()
    }

    pub(super) fn len(&self) -> usize {
        self.window.len
    }

    /// They hold whatever an earlier entry left, until they are written.
    pub(super) fn bytes(&mut self) -> Result<&mut [u8]> {
        let attachment = self.pin.attachment();
        attachment.check_process()?;
        let mapping = self.window.overflow.as_deref().unwrap_or(&self.arena);
        // SAFETY: readers touch the bytes only once the entry is LIVE, and `Reservation::commit`
        // consumes the owner of this value to make it so. A cancel closes the entry but cannot free
        // it under our pin. `&mut self` excludes this process's other threads.
        unsafe { mapping.bytes_mut(self.window.start, self.window.len) }
            .ok_or_else(|| attachment.segment.damaged("an entry lies outside the arena"))
    }
}
