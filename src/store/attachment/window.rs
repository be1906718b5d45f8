//! Mappings of entries that are in the overflow. None reaches past its entry, because a process
//! that locks its memory would fill the neighbours' holes through it.

use std::ops::Range;

use super::attach::Pace;
use crate::Result;
use crate::store::format::{BLOCK_BYTES, REGION_ALIGNMENT};
use crate::store::mapped::MappedStore;
use crate::store::parts::{Extent, Padding};
use crate::sys::file;
use crate::sys::map::{Access, HUGE_PAGE_BYTES, Mapping};

/// What a stepwise writer backs and maps at a time: the least that can have a huge page.
const STEP_BYTES: usize = HUGE_PAGE_BYTES;

/// Maps all of a published extent that is not in the arena. It is boxed to keep views small.
#[cold]
pub(super) fn map_for_reading(store: &MappedStore, extent: Extent) -> Result<Box<Mapping>> {
    check_in_tail(store, extent)?;
    let file = store.file.as_file();
    if extent.offset.saturating_add(extent.len) > file::metadata(file)?.len() {
        return Err(store.file.damaged("an entry lies outside the file"));
    }

    let mapping = Mapping::new(file, extent.offset, extent.len as usize, Access::Read)?;
    mapping.prefer_huge_pages();
    Ok(Box::new(mapping))
}

/// The part of an unpublished extent that its writer has mapped. It only moves forwards.
#[derive(Debug)]
pub(super) struct WriteWindow {
    extent: Extent,
    padding: Padding,
    mapping: Mapping,
    /// Counted from the start of the extent, which has memory up to the end of this.
    mapped: Range<usize>,
}

impl WriteWindow {
    /// The extent's first `backed` bytes have memory already.
    #[cold]
    pub(super) fn open(
        store: &MappedStore,
        index: usize,
        pace: Pace,
        backed: u64,
    ) -> Result<Box<Self>> {
        let extent = store.entries.extent(index);
        check_in_tail(store, extent)?;
        file::check_size_limit(extent.offset.saturating_add(extent.len))?;

        let len = extent.len as usize;
        let first_step = match pace {
            Pace::AtOnce => 0..len,
            Pace::Stepwise => 0..len.min(STEP_BYTES),
        };
        let padding = store.entries.padding(index);
        if backed < first_step.end as u64 {
            store.tail.back(extent, padding, 0..first_step.end as u64)?;
        }
        Ok(Box::new(Self {
            extent,
            padding,
            mapping: map_for_writing(store, extent, &first_step)?,
            mapped: first_step,
        }))
    }

    /// Moves on, if it must, until it covers `part` of the extent. Returns where that starts in
    /// [`Self::mapping`].
    pub(super) fn reach(&mut self, store: &MappedStore, part: Range<usize>) -> Result<usize> {
        if part.end > self.mapped.end {
            let alignment = REGION_ALIGNMENT as usize;
            let start = part.start - part.start % alignment;
            let end = part.end.next_multiple_of(STEP_BYTES);
            let next = start..end.min(self.extent.len as usize);

            let unbacked = self.mapped.end as u64..next.end as u64;
            store.tail.back(self.extent, self.padding, unbacked)?;
            self.mapping = map_for_writing(store, self.extent, &next)?;
            self.mapped = next;
        }
        Ok(part.start.wrapping_sub(self.mapped.start))
    }

    pub(super) fn mapping(&self) -> &Mapping {
        &self.mapping
    }
}

fn map_for_writing(store: &MappedStore, extent: Extent, part: &Range<usize>) -> Result<Mapping> {
    let offset = extent.offset + part.start as u64;
    let mapping = Mapping::new(store.file.as_file(), offset, part.len(), Access::Write)?;
    mapping.prefer_huge_pages();
    Ok(mapping)
}

/// Fails unless an extent that is not properly in the arena is properly in the tail.
fn check_in_tail(store: &MappedStore, extent: Extent) -> Result<()> {
    let is_in_tail = store.tail.contains(extent);
    let alignment = if is_in_tail {
        REGION_ALIGNMENT
    } else {
        BLOCK_BYTES
    };
    if !extent.offset.is_multiple_of(alignment) {
        return Err(store.file.damaged("an entry is misaligned"));
    }
    if extent.len == 0 || !is_in_tail {
        return Err(store.file.damaged("an entry lies outside the file"));
    }
    Ok(())
}
