//! A second mapping of bytes in a store, which a private copy can replace at the same addresses.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io;
use std::ptr;

use plancast::SharedBytes;
use rustix::mm::{
    MapFlags, MprotectFlags, MremapFlags, ProtFlags, mmap_anonymous, mprotect, mremap_fixed, munmap,
};
use rustix::param::page_size;

/// A huge page is mapped whole only at an address that is aligned as it is in the store's mapping.
const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Addresses that belong to this value, whatever is mapped at them.
struct Region {
    start: usize,
    len: usize,
}

impl Region {
    fn new(len: usize, protection: ProtFlags) -> io::Result<Self> {
        // SAFETY: the kernel picks addresses that nothing uses.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, protection, MapFlags::PRIVATE) }?;
        Ok(Self {
            start: start.expose_provenance(),
            len,
        })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the addresses are this value's, and what borrows them keeps it.
        let _ = unsafe { munmap(pointer(self.start), self.len) };
    }
}

pub struct Alias {
    /// Declared before the source, so that it is unmapped before that lets go of the entry.
    region: Region,
    /// The whole pages that the bytes lie in, which are within `region`.
    first_page: usize,
    pages_len: usize,
    address: usize,
    len: usize,
    _source: SharedBytes,
}

impl Alias {
    pub fn new(source: SharedBytes) -> io::Result<Self> {
        let bytes = source.try_as_slice().map_err(io::Error::other)?;
        let offset = bytes.as_ptr().addr() % page_size();
        let source_page = bytes.as_ptr().expose_provenance() - offset;
        let pages_len = (offset + bytes.len()).next_multiple_of(page_size());

        let region = Region::new(pages_len + HUGE_PAGE_BYTES, ProtFlags::empty())?;
        let first_page = region.start + source_page.wrapping_sub(region.start) % HUGE_PAGE_BYTES;

        // SAFETY: with an old size of 0, this maps a shared mapping's pages again and leaves that
        // one as it is. The new addresses are within `region`, which nothing refers to yet.
        unsafe { remap(source_page, 0, first_page, pages_len) }?;
        Ok(Self {
            region,
            first_page,
            pages_len,
            address: first_page + offset,
            len: bytes.len(),
            _source: source,
        })
    }

    /// Where the bytes are for as long as this lives.
    pub fn address(&self) -> usize {
        self.address
    }

    /// Puts a copy in the place of the store's pages. Other threads may be reading them.
    pub fn make_private(&self) -> io::Result<()> {
        let copy = Region::new(self.pages_len, ProtFlags::READ | ProtFlags::WRITE)?;
        let copied_to = copy.start + (self.address - self.first_page);

        // SAFETY: `_source` keeps the bytes from changing, and `copy` has room for them. The kernel
        // swaps the pages in one step, so a reader finds the same bytes before and after.
        unsafe {
            let (from, to) = (pointer(self.address), pointer(copied_to));
            ptr::copy_nonoverlapping(from.cast::<u8>(), to.cast(), self.len);
            mprotect(pointer(copy.start), copy.len, MprotectFlags::READ)?;
            remap(copy.start, copy.len, self.first_page, self.pages_len)?;
        }

        // Its pages have moved, and its old addresses may be somebody else's by now.
        std::mem::forget(copy);
        Ok(())
    }

    /// Makes a read of the bytes a segmentation fault.
    pub fn revoke(&self) -> io::Result<()> {
        let Region { start, len } = self.region;
        // SAFETY: the addresses are this value's, and Rust holds no reference into them.
        Ok(unsafe { mprotect(pointer(start), len, MprotectFlags::empty()) }?)
    }
}

fn pointer(address: usize) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address)
}

/// # Safety
/// As for `mremap(2)`: what was at `to` is gone, and so are `old_len` bytes at `from`.
unsafe fn remap(from: usize, old_len: usize, to: usize, len: usize) -> io::Result<()> {
    // SAFETY: the caller's.
    unsafe {
        mremap_fixed(
            pointer(from),
            old_len,
            len,
            MremapFlags::MAYMOVE,
            pointer(to),
        )
    }?;
    Ok(())
}
