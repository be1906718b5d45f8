//! Typed records in a mapping. Other processes change them at any time, so they are made of atomics
//! alone.

use std::ops::{Deref, Index};
use std::sync::Arc;

use super::map::Mapping;
use super::sync::{AtomicU32, AtomicU64};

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
        unsafe impl $crate::sys::records::Shared for $name where $($type: $crate::sys::records::Shared,)* {}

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
impl<T> Clone for Records<T> {
    fn clone(&self) -> Self {
        Self {
            _mapping: Arc::clone(&self._mapping),
            ..*self
        }
    }
}

#[cfg(not(loom))]
impl<T: Shared> Records<T> {
    /// `None` unless the records are aligned, in bounds and writable.
    pub(crate) fn new(mapping: &Arc<Mapping>, start: usize, count: usize) -> Option<Self> {
        let first = mapping
            .writable(start, count.checked_mul(size_of::<T>())?)?
            .cast::<T>();
        if !first.is_aligned() {
            return None;
        }
        Some(Self {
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
pub(crate) struct Records<T>(Arc<[T]>);

#[cfg(loom)]
impl<T> Clone for Records<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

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

/// One record in a mapping, which it keeps alive.
#[derive(Debug)]
pub(crate) struct Record<T>(Records<T>);

impl<T: Shared> Record<T> {
    /// `None` unless the record is aligned, in bounds and writable.
    pub(crate) fn new(mapping: &Arc<Mapping>, start: usize) -> Option<Self> {
        Records::new(mapping, start, 1).map(Self)
    }
}

impl<T> Clone for Record<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Shared> Deref for Record<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: `new` made a run of one.
        unsafe { self.0.get_unchecked(0) }
    }
}

/// Like [`Records`], but each record `H` is followed by the same number of `T`, which is known only
/// at run time. A row starts on a cache line.
#[cfg(not(loom))]
#[derive(Debug)]
pub(crate) struct Rows<H, T> {
    first: *const H,
    count: usize,
    width: usize,
    stride: usize,
    _tail: std::marker::PhantomData<T>,
    _mapping: Arc<Mapping>,
}

// SAFETY: as for `Records`.
#[cfg(not(loom))]
unsafe impl<H: Shared, T: Shared> Send for Rows<H, T> {}
// SAFETY: as for `Records`.
#[cfg(not(loom))]
unsafe impl<H: Shared, T: Shared> Sync for Rows<H, T> {}

#[cfg(not(loom))]
impl<H, T> Clone for Rows<H, T> {
    fn clone(&self) -> Self {
        Self {
            _mapping: Arc::clone(&self._mapping),
            ..*self
        }
    }
}

#[cfg(not(loom))]
impl<H: Shared, T: Shared> Rows<H, T> {
    /// `None` unless the rows are aligned, in bounds and writable.
    pub(crate) fn new(
        mapping: &Arc<Mapping>,
        start: usize,
        count: usize,
        width: usize,
    ) -> Option<Self> {
        const { assert!(align_of::<H>() <= 64 && align_of::<T>() <= align_of::<H>()) };
        let stride = width
            .checked_mul(size_of::<T>())?
            .checked_add(size_of::<H>())?;
        let stride = stride.checked_next_multiple_of(64)?;
        let first = mapping
            .writable(start, count.checked_mul(stride)?)?
            .cast::<H>();
        if !first.is_aligned() {
            return None;
        }
        Some(Self {
            first,
            count,
            width,
            stride,
            _tail: std::marker::PhantomData,
            _mapping: Arc::clone(mapping),
        })
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.count
    }

    #[inline]
    fn row(&self, index: usize) -> Option<(&H, &[T])> {
        if index >= self.count {
            return None;
        }
        // SAFETY: as for `Records`, since `new` checked all of every row. The stride keeps each `H`
        // aligned, and its size is a multiple of its alignment, so the `T` are aligned too.
        unsafe {
            let head = self.first.byte_add(index * self.stride);
            let tail = std::slice::from_raw_parts(head.add(1).cast(), self.width);
            Some((&*head, tail))
        }
    }
}

#[cfg(loom)]
#[derive(Debug)]
pub(crate) struct Rows<H, T>(Arc<[(H, Box<[T]>)]>);

#[cfg(loom)]
impl<H, T> Clone for Rows<H, T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

#[cfg(loom)]
impl<H: Shared, T: Shared> Rows<H, T> {
    pub(crate) fn new(_: &Arc<Mapping>, _start: usize, count: usize, width: usize) -> Option<Self> {
        let row = |_| (H::default(), (0..width).map(|_| T::default()).collect());
        Some(Self((0..count).map(row).collect()))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    fn row(&self, index: usize) -> Option<(&H, &[T])> {
        self.0.get(index).map(|(head, tail)| (head, &**tail))
    }
}

impl<H: Shared, T: Shared> Rows<H, T> {
    #[inline]
    pub(crate) fn get(&self, index: usize) -> Option<&H> {
        self.row(index).map(|(head, _)| head)
    }

    /// What follows the record at `index`. Like indexing, it panics out of bounds.
    #[inline]
    pub(crate) fn tail(&self, index: usize) -> &[T] {
        self.row(index).expect("a row in bounds").1
    }
}

impl<H: Shared, T: Shared> Index<usize> for Rows<H, T> {
    type Output = H;

    #[inline]
    fn index(&self, index: usize) -> &H {
        self.get(index).expect("a row in bounds")
    }
}
