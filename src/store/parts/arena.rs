//! The arena: the reserved memory that holds the bytes of most entries.

use std::fs::File;

use super::tail::Extent;
use crate::Result;
use crate::store::format::{BLOCK_BYTES, Geometry};
use crate::sys::map::{Access, Mapping};

/// One mapping of the arena.
pub(crate) struct Arena {
    /// Where it starts and ends in the file.
    start: u64,
    end: u64,
    mapping: Mapping,
}

impl Arena {
    pub(crate) fn map(
        file: &File,
        geometry: &Geometry,
        access: Access,
        prefault: bool,
    ) -> Result<Self> {
        let len = geometry.arena_bytes() as usize;
        let mapping = Mapping::new(file, geometry.arena, len, access)?;
        mapping.prefer_huge_pages();
        if prefault {
            mapping.prefault();
        }
        Ok(Self {
            start: geometry.arena,
            end: geometry.tail,
            mapping,
        })
    }

    #[inline]
    pub(crate) fn mapping(&self) -> &Mapping {
        &self.mapping
    }

    /// Where an extent starts in the mapping, if it is aligned and wholly inside.
    #[inline]
    pub(crate) fn locate(&self, extent: Extent) -> Option<usize> {
        let is_inside = extent.offset >= self.start
            && extent.offset.saturating_add(extent.len) <= self.end
            && extent.offset.is_multiple_of(BLOCK_BYTES);
        if is_inside {
            Some((extent.offset - self.start) as usize)
        } else {
            None
        }
    }

    /// Where an offset of the file would be mapped, in bounds or not. It is for prefetching.
    #[inline]
    pub(crate) fn address(&self, offset: u64) -> *const u8 {
        self.mapping
            .address(offset.wrapping_sub(self.start) as usize)
    }
}
