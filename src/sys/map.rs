//! Mappings of the store's file: `mmap(2)`.
//!
//! Other processes change this memory at any time. Plain bytes are therefore lent out only by
//! `unsafe` functions, under the entry protocol.

use std::fs::File;
use std::io;

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap, mprotect};

use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// The size of a huge page where pages have 4 KiB. Elsewhere, aligning to it is merely useless.
pub(crate) const HUGE_PAGE_BYTES: usize = 2 << 20;
/// An offset that no store's file reaches, so that a mapping of it has no memory to give.
const PAST_EVERY_END: u64 = (1 << 63) - (1 << 48);
/// Not yet in every libc's headers, and the same on every architecture.
const MADV_COLLAPSE: libc::c_int = 25;

#[derive(Debug)]
pub(crate) struct Mapping {
    /// The mapped range is `len` bytes from `skip` in this one.
    raw: MmapRaw,
    skip: usize,
    len: usize,
    access: Access,
}

impl Mapping {
    /// The caller has checked that the file covers the range, which starts on a page.
    pub(crate) fn new(file: &File, offset: u64, len: usize, access: Access) -> Result<Self> {
        let mapped = if len < HUGE_PAGE_BYTES {
            Self::map_anywhere(file, offset, len, access)
        } else {
            Self::map_aligned(file, offset, len, access)
        };
        let (raw, skip) =
            mapped.map_err(|e| Error::os(format_args!("map {len} bytes of the store"), e))?;
        Ok(Self {
            raw,
            skip,
            len,
            access,
        })
    }

    fn map_anywhere(
        file: &File,
        offset: u64,
        len: usize,
        access: Access,
    ) -> io::Result<(MmapRaw, usize)> {
        let mut options = MmapOptions::new();
        options.offset(offset).len(len);
        let raw = match access {
            Access::Read => options.map_raw_read_only(file)?,
            Access::Write => options.map_raw(file)?,
        };
        Ok((raw, 0))
    }

    /// A huge page is mapped whole only at an address that is aligned as its offset is, and the
    /// kernel does not see to that unless the file system is mounted for huge pages. So this takes
    /// more addresses than it needs, and leaves the rest inaccessible.
    fn map_aligned(
        file: &File,
        offset: u64,
        len: usize,
        access: Access,
    ) -> io::Result<(MmapRaw, usize)> {
        // Under `mlockall` a new mapping is filled at once, so this one must not cover any hole of
        // the file, and must not be anonymous memory either.
        let raw = MmapOptions::new()
            .offset(PAST_EVERY_END)
            .len(len.saturating_add(HUGE_PAGE_BYTES))
            .map_raw_read_only(file)?;
        let skip = (offset as usize).wrapping_sub(raw.as_ptr().addr()) % HUGE_PAGE_BYTES;

        let protection = match access {
            Access::Read => ProtFlags::READ,
            Access::Write => ProtFlags::READ | ProtFlags::WRITE,
        };
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        let start = raw.as_mut_ptr();
        // SAFETY: both calls stay inside `raw`, which nothing refers to yet, and which unmaps it all.
        unsafe {
            mprotect(start.cast(), raw.len(), MprotectFlags::empty())?;
            mmap(start.add(skip).cast(), len, protection, flags, file, offset)?;
        }
        Ok((raw, skip))
    }

    /// Fills this process's page tables now. Before Linux 5.14 they fill on first touch instead.
    pub(crate) fn prefault(&self) {
        self.advise(match self.access {
            Access::Read => Advice::PopulateRead,
            Access::Write => Advice::PopulateWrite,
        });
    }

    /// Asks that new pages be huge, which the kernel grants only if `shmem_enabled` allows it.
    pub(crate) fn prefer_huge_pages(&self) {
        self.advise(Advice::HugePage);
    }

    /// Moves the first `len` bytes into huge pages, for every process that maps them. It does
    /// nothing before Linux 6.1, if `shmem_enabled` is `deny`, or if no huge page can be had.
    pub(crate) fn gather_into_huge_pages(&self, len: usize) {
        // SAFETY: the range is mapped, and its contents and addresses stay as they are.
        unsafe {
            libc::madvise(
                self.address(0).cast_mut().cast(),
                len.min(self.len),
                MADV_COLLAPSE,
            )
        };
    }

    fn advise(&self, advice: Advice) {
        let _ = self.raw.advise_range(advice, self.skip, self.len);
    }

    /// Where `start` would be, in bounds or not.
    #[inline]
    pub(crate) fn address(&self, start: usize) -> *const u8 {
        self.raw
            .as_ptr()
            .wrapping_add(self.skip)
            .wrapping_add(start)
    }

    #[inline]
    fn range(&self, start: usize, len: usize) -> Option<*mut u8> {
        if start.checked_add(len)? > self.len {
            return None;
        }
        Some(self.address(start).cast_mut())
    }

    #[inline]
    pub(super) fn writable(&self, start: usize, len: usize) -> Option<*mut u8> {
        match self.access {
            Access::Read => None,
            Access::Write => self.range(start, len),
        }
    }

    /// `None` if the range is out of bounds.
    ///
    /// # Safety
    /// No process may write to the range while the borrow lives.
    #[inline]
    pub(crate) unsafe fn bytes(&self, start: usize, len: usize) -> Option<&[u8]> {
        let at = self.range(start, len)?;
        // SAFETY: the range is mapped for as long as `self`; the caller excludes writers.
        Some(unsafe { std::slice::from_raw_parts(at, len) })
    }

    /// `None` if the range is out of bounds or the mapping is read-only.
    ///
    /// # Safety
    /// No process may read or write the range, but through this borrow, while it lives.
    #[allow(clippy::mut_from_ref)]
    #[inline]
    pub(crate) unsafe fn bytes_mut(&self, start: usize, len: usize) -> Option<&mut [u8]> {
        let at = self.writable(start, len)?;
        // SAFETY: the range is mapped writable for as long as `self`; the caller excludes others.
        Some(unsafe { std::slice::from_raw_parts_mut(at, len) })
    }
}
