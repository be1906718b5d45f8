//! An entry's bytes: where they are, and the only two places that borrow them.

use std::sync::Arc;

use super::attachment::{Attachment, Pin};
use super::entry::EntryRef;
use super::geometry::{BLOCK_BYTES, REGION_ALIGNMENT};
use super::segment::Segment;
use super::word::{Cause, State, Word};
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
        Extent {
            offset: entry.offset.load(Relaxed),
            len: entry.len.load(Relaxed),
        }
    }

    #[inline]
    pub(super) fn is_overflow(&self, extent: Extent) -> bool {
        extent.offset >= self.geometry.tail
    }

    /// The memory that an extent takes, rounding included.
    pub(super) fn footprint(&self, extent: Extent) -> u64 {
        let unit = if self.is_overflow(extent) {
            REGION_ALIGNMENT
        } else {
            BLOCK_BYTES
        };
        extent.len.min(1 << 62).next_multiple_of(unit)
    }

    /// Takes a range of the tail that has never been used and never will be again.
    pub(super) fn take_tail(&self, len: u64) -> Extent {
        // Relaxed: only uniqueness matters.
        let before = self
            .totals()
            .tail_bytes
            .fetch_add(len.next_multiple_of(REGION_ALIGNMENT), Relaxed);
        crash_point!("tail.taken");
        Extent {
            offset: self.geometry.tail.saturating_add(before),
            len,
        }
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
#[derive(Debug, Default)]
struct Window {
    /// An extent of the tail has a mapping of its own, boxed to keep views small.
    overflow: Option<Box<Mapping>>,
    start: usize,
    len: usize,
}

impl Window {
    #[inline(always)]
    fn open(segment: &Segment, extent: Extent, access: Access) -> Result<Self> {
        let (geometry, len) = (&segment.geometry, extent.len as usize);
        let in_arena = extent.offset >= geometry.arena
            && extent.offset.saturating_add(extent.len) <= geometry.tail
            && extent.offset.is_multiple_of(BLOCK_BYTES);
        Ok(if in_arena {
            Self {
                overflow: None,
                start: (extent.offset - geometry.arena) as usize,
                len,
            }
        } else {
            Self {
                overflow: Some(map_overflow(segment, extent, access)?),
                start: 0,
                len,
            }
        })
    }
}

#[cold]
fn map_overflow(segment: &Segment, extent: Extent, access: Access) -> Result<Box<Mapping>> {
    let end = extent.offset.saturating_add(extent.len);
    let unit = if segment.is_overflow(extent) {
        REGION_ALIGNMENT
    } else {
        BLOCK_BYTES
    };
    if !extent.offset.is_multiple_of(unit) {
        return Err(segment.damaged("an entry is misaligned"));
    }
    if extent.len == 0 || !segment.is_overflow(extent) || end > file::metadata(&segment.file)?.len()
    {
        return Err(segment.damaged("an entry lies outside the file"));
    }
    let mapping = Mapping::new(&segment.file, extent.offset, extent.len as usize, access)?;
    mapping.prefer_huge_pages();
    Ok(Box::new(mapping))
}

/// The bytes of an entry that was LIVE when it was pinned, and of its plan if it is a round.
#[derive(Debug)]
pub(super) struct Published {
    // Declared before the pin, so that they are unmapped before it is released.
    own: (Window, Tag),
    /// Empty unless the entry is a round.
    plan: Window,
    pin: Pin,
}

impl Published {
    #[inline(always)]
    pub(super) fn open(pin: Pin) -> Result<Self> {
        let (segment, index) = (&*pin.attachment().segment, pin.entry().index);
        if !pin.was_live() {
            return Err(segment.damaged("an unpublished entry was opened for reading"));
        }
        // Relaxed: stable while pinned.
        let tag = Tag(segment.entries[index].tag.load(Relaxed));
        let plan = match segment.plan_of(index, pin.word()) {
            None => Window::default(),
            Some(plan) if !segment.is_published_plan(plan) => {
                return Err(segment.damaged("a round has no plan"));
            }
            Some(plan) => Window::open(segment, segment.extent(plan), Access::Read)?,
        };
        Ok(Self {
            own: (
                Window::open(segment, segment.extent(index), Access::Read)?,
                tag,
            ),
            plan,
            pin,
        })
    }

    #[inline]
    pub(super) fn pin(&self) -> &Pin {
        &self.pin
    }

    #[inline(always)]
    pub(super) fn payload(&self) -> Result<Payload<'_>> {
        Ok(Payload {
            bytes: self.lend(&self.own.0)?,
            tag: self.own.1,
        })
    }

    #[inline]
    pub(super) fn plan(&self) -> Option<Result<&[u8]>> {
        self.pin
            .word()
            .has(Word::ROUND)
            .then(|| self.lend(&self.plan))
    }

    #[inline(always)]
    fn lend<'a>(&'a self, window: &'a Window) -> Result<&'a [u8]> {
        let attachment = self.pin.attachment();
        attachment.check_process()?;
        let mapping = window
            .overflow
            .as_deref()
            .unwrap_or(&attachment.segment.arena);
        // SAFETY: the entry was LIVE under our pin, so its writer is done with the bytes, and no
        // other gets them until the entry is FREE. That needs our bit clear, which outlasts the
        // borrow, in this process as just checked. A round's plan was LIVE when the round linked
        // to it, and is not FREE before the round is.
        unsafe { mapping.bytes(window.start, window.len) }.ok_or_else(|| {
            attachment
                .segment
                .damaged("an entry lies outside the arena")
        })
    }
}

/// The bytes of a RESERVED entry, for the writer that reserved it.
#[derive(Debug)]
pub(super) struct Unpublished {
    window: Window,
    pin: Reserved,
}

/// Dropping it tells the entry's readers that the writer gave up, unless it has been published.
#[derive(Debug)]
struct Reserved(Pin);

impl Drop for Reserved {
    #[inline]
    fn drop(&mut self) {
        let (attachment, entry) = (self.0.attachment(), self.0.entry());
        if !attachment.is_inherited()
            && attachment.segment.word(entry.index).state() == State::Reserved
        {
            attachment.segment.close_if_open(entry, Cause::Abandoned);
        }
    }
}

impl Unpublished {
    /// `pin` comes straight from `Attachment::insert`, which hands out one per generation.
    #[inline(always)]
    pub(super) fn open(pin: Pin) -> Result<Self> {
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
            pin: Reserved(pin),
        })
    }

    #[inline]
    pub(super) fn attachment(&self) -> &Arc<Attachment> {
        self.pin.0.attachment()
    }

    #[inline]
    pub(super) fn entry(&self) -> EntryRef {
        self.pin.0.entry()
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.window.len
    }

    /// They hold whatever an earlier entry left, until they are written.
    #[inline]
    pub(super) fn bytes(&mut self) -> Result<&mut [u8]> {
        let attachment = self.pin.0.attachment();
        attachment.check_process()?;
        let mapping = self
            .window
            .overflow
            .as_deref()
            .or(attachment.writable_arena.as_ref());
        let Window { start, len, .. } = self.window;
        // SAFETY: readers touch the bytes only once the entry is LIVE, and `Reservation::commit`
        // consumes the owner of this value to make it so. A cancel closes the entry but cannot free
        // it under our pin. `&mut self` excludes this process's other threads.
        mapping
            .and_then(|mapping| unsafe { mapping.bytes_mut(start, len) })
            .ok_or_else(|| {
                attachment
                    .segment
                    .damaged("an entry lies outside the arena")
            })
    }

    #[cfg(feature = "dispatch")]
    pub(super) fn is_overflow(&self) -> bool {
        self.window.overflow.is_some()
    }

    /// Lets go of the entry. Gives back its own mapping, if any, since unmapping it can be slow.
    #[inline]
    pub(super) fn unpin(self) -> Option<Box<Mapping>> {
        self.window.overflow
    }
}
