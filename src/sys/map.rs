//! Mappings of the store's file: `mmap(2)`.
//!
//! Other processes change this memory at any time. Control records are therefore made of atomics
//! alone, and plain bytes are lent out only by `unsafe` functions, under the entry protocol.

use std::fs::File;
use std::ops::Deref;
use std::sync::Arc;

use memmap2::{Advice, MmapOptions, MmapRaw};

use super::sync::{AtomicU32, AtomicU64};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

#[derive(Debug)]
pub(crate) struct Mapping {
    raw: MmapRaw,
    access: Access,
}

impl Mapping {
    /// The caller has checked that the file covers the range.
    pub(crate) fn new(file: &File, offset: u64, len: usize, access: Access) -> Result<Self> {
        let mut options = MmapOptions::new();
        options.offset(offset).len(len);
        let raw = match access {
            Access::Read => options.map_raw_read_only(file),
            Access::Write => options.map_raw(file),
        };
        let raw = raw.map_err(|e| Error::os(format_args!("map {len} bytes of the store"), e))?;
        Ok(Self { raw, access })
    }

    /// Fills this process's page tables now. Before Linux 5.14 they fill on first touch instead.
    pub(crate) fn prefault(&self) {
        let _ = self.raw.advise(match self.access {
            Access::Read => Advice::PopulateRead,
            Access::Write => Advice::PopulateWrite,
        });
    }

    /// Asks for huge pages, which the kernel grants only if `shmem_enabled` allows it.
    pub(crate) fn prefer_huge_pages(&self) {
        let _ = self.raw.advise(Advice::HugePage);
    }

    fn range(&self, start: usize, len: usize) -> Option<*mut u8> {
        (start.checked_add(len)? <= self.raw.len())
            .then(|| self.raw.as_mut_ptr().wrapping_add(start))
    }

    /// `None` if the range is out of bounds.
    ///
    /// # Safety
    /// No process may write to the range while the borrow lives.
    pub(crate) unsafe fn bytes(&self, start: usize, len: usize) -> Option<&[u8]> {
        // SAFETY: the range is mapped for as long as `self`; the caller excludes writers.
        self.range(start, len).map(|at| unsafe { std::slice::from_raw_parts(at, len) })
    }

    /// `None` if the range is out of bounds or the mapping is read-only.
    ///
    /// # Safety
    /// No process may read or write the range, but through this borrow, while it lives.
    #[allow(clippy::mut_from_ref)]
    pub(crate) unsafe fn bytes_mut(&self, start: usize, len: usize) -> Option<&mut [u8]> {
        let at = self.range(start, len).filter(|_| self.access == Access::Write)?;
        // SAFETY: the range is mapped writable for as long as `self`; the caller excludes others.
        Some(unsafe { std::slice::from_raw_parts_mut(at, len) })
    }
}

/// A type that can live in shared memory.
///
/// # Safety
/// It must consist of atomic integers alone, so that any bytes are a valid value and any process
/// may change them at any time.
pub(crate) unsafe trait Shared: Default + Sync {}

// SAFETY: an atomic integer.
unsafe impl Shared for AtomicU32 {}
// SAFETY: an atomic integer.
unsafe impl Shared for AtomicU64 {}
// SAFETY: an array is nothing but its elements.
unsafe impl<T: Shared, const N: usize> Shared for [T; N] where [T; N]: Default {}

/// Declares a C-layout record of the given size, and proves it [`Shared`] field by field.
macro_rules! shared_record {
    (
        $(#[$doc:meta])*
        $name:ident, $size:literal bytes, align $align:literal {
            $($(#[$field_doc:meta])* $vis:vis $field:ident: $type:ty,)*
        }
    ) => {
        $(#[$doc])*
        #[derive(Debug, Default)]
        #[repr(C, align($align))]
        pub(crate) struct $name {
            $($(#[$field_doc])* $vis $field: $type,)*
        }

        #[allow(unsafe_code)]
        // SAFETY: the bounds make every field `Shared`, and padding is never read.
        unsafe impl $crate::sys::map::Shared for $name where $($type: $crate::sys::map::Shared,)* {}

        #[cfg(not(loom))]
        const _: () = assert!(size_of::<$name>() == $size);
    };
}
pub(crate) use shared_record;

/// A run of records in a mapping, which it keeps alive.
#[cfg(not(loom))]
#[derive(Debug)]
pub(crate) struct Records<T> {
    first: *const T,
    count: usize,
    _mapping: Arc<Mapping>,
}

// SAFETY: it is a `&[T]` that owns its referent, and `Shared` implies `Sync`.
#[cfg(not(loom))]
unsafe impl<T: Shared> Send for Records<T> {}
// SAFETY: as for `Send`.
#[cfg(not(loom))]
unsafe impl<T: Shared> Sync for Records<T> {}

#[cfg(not(loom))]
impl<T: Shared> Records<T> {
    /// `None` unless the records are aligned, in bounds and writable.
    pub(crate) fn new(mapping: &Arc<Mapping>, start: usize, count: usize) -> Option<Self> {
        let first = mapping.range(start, count.checked_mul(size_of::<T>())?)?.cast::<T>();
        (first.is_aligned() && mapping.access == Access::Write).then(|| Self {
            first,
            count,
            _mapping: Arc::clone(mapping),
        })
    }
}

#[cfg(not(loom))]
impl<T: Shared> Deref for Records<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: `new` checked bounds and alignment, `_mapping` keeps the memory mapped, and
        // `Shared` makes any content valid under concurrent change.
        unsafe { std::slice::from_raw_parts(self.first, self.count) }
    }
}

/// The model's atomics cannot live in a mapping.
#[cfg(loom)]
#[derive(Debug)]
pub(crate) struct Records<T>(Box<[T]>);

#[cfg(loom)]
impl<T: Shared> Records<T> {
    pub(crate) fn new(_mapping: &Arc<Mapping>, _start: usize, count: usize) -> Option<Self> {
        Some(Self((0..count).map(|_| T::default()).collect()))
    }
}

#[cfg(loom)]
impl<T> Deref for Records<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}
