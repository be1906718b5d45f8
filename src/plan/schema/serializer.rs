//! Writes a [`Schema`] value: a prefix with its fingerprint, and then its archive.
//!
//! rkyv finds the root from the end, so it ignores the prefix. It recurses as deep as the value nests,
//! and calls back only to write and to borrow scratch space. Both calls look at the stack, for the
//! sake of the parts that the [walk](super::depth) could not see into.

#![allow(unreachable_pub)] // The types are named by a bound of `Schema`.

use std::alloc::Layout;
use std::fmt;
use std::ptr::NonNull;

use rkyv::api::high::{HighSerializer, to_bytes_in_with_alloc};
use rkyv::primitive::FixedIsize;
use rkyv::rancor::{BoxedError, Source};
use rkyv::ser::allocator::ArenaHandle;
use rkyv::ser::{Allocator, Positional, Writer};

use super::depth::Limit;
use super::validator::check_depth;
use super::{Depth, Schema, Summary, TooDeep};
use crate::Result;
use crate::error::error;
use crate::plan::envelope::Buffer;
use crate::sys::stack::StackGauge;

pub type Serializer<'a, 'b> = HighSerializer<Section<'b>, Scratch<'a>, BoxedError>;

/// Tells a fingerprint from the first bytes of a value that version 0.1 stored, which has none. It is
/// not UTF-8, so no string begins with it.
const MAGIC: [u8; 8] = *b"\xffPCtype\xfe";

/// The fingerprint of the type that wrote `bytes`.
#[inline]
pub(in crate::plan) fn stored_fingerprint(bytes: &[u8]) -> Option<u64> {
    let fingerprint = bytes.strip_prefix(&MAGIC)?.first_chunk()?;
    Some(u64::from_le_bytes(*fingerprint))
}

/// Adds `value` to the end of `buffer`.
pub(in crate::plan) fn append<T: Schema>(value: &T, buffer: &mut Buffer) -> Result<()> {
    let is_measured = Depth::walk(value).map_err(TooDeep::into_error::<T>)?;

    let start = buffer.len();
    let section = Section::new(buffer);
    section.buffer.extend_from_slice(&MAGIC);
    section
        .buffer
        .extend_from_slice(&Summary::of::<T>().fingerprint.to_le_bytes());

    let serialized = rkyv::util::with_arena(|arena| {
        let scratch = Scratch {
            arena: arena.acquire(),
            stack: StackGauge::new(),
        };
        to_bytes_in_with_alloc(value, section, scratch).map(drop)
    });

    match serialized {
        Ok(()) if is_measured => Ok(()),
        Ok(()) => check_depth::<T>(&buffer[start..]).map_err(TooDeep::into_error::<T>),
        Err(cause) if BoxedError::inner(&cause).is::<OutOfStack>() => {
            Err(TooDeep(Limit::Stack).into_error::<T>())
        }
        Err(cause) => Err(error!(
            InvalidInput,
            "cannot serialize a {}: {cause}",
            T::NAME
        )),
    }
}

/// The end of a buffer, as rkyv's output. Positions count from its own start, since rkyv cuts them
/// down to the width of its pointers.
pub struct Section<'a> {
    buffer: &'a mut Buffer,
    start: usize,
    end_of_reach: usize,
    stack: StackGauge,
}

impl<'a> Section<'a> {
    #[inline]
    fn new(buffer: &'a mut Buffer) -> Self {
        Self {
            start: buffer.len(),
            end_of_reach: buffer.len() + FixedIsize::MAX as usize,
            buffer,
            stack: StackGauge::new(),
        }
    }
}

impl fmt::Debug for Section<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Section").finish_non_exhaustive()
    }
}

impl Positional for Section<'_> {
    #[inline]
    fn pos(&self) -> usize {
        self.buffer.len() - self.start
    }
}

impl<E: Source> Writer<E> for Section<'_> {
    // Inlined, a write of a known length is a plain store, and one of no padding is nothing.
    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) -> Result<(), E> {
        // Every value is aligned by a write of its padding, and most need none.
        if bytes.is_empty() {
            return Ok(());
        }
        // rkyv would panic on a pointer that cannot reach its target.
        let is_in_reach = self.buffer.len() + bytes.len() <= self.end_of_reach;
        if !(is_in_reach && self.stack.has_room()) {
            return Err(refusal(is_in_reach));
        }
        self.buffer.extend_from_slice(bytes);
        Ok(())
    }
}

/// rkyv's own scratch space, of which each vector or map borrows some while its items are written.
pub struct Scratch<'a> {
    arena: ArenaHandle<'a>,
    stack: StackGauge,
}

#[allow(unsafe_code)]
// SAFETY: every block comes from the arena, and goes back to it, unchanged.
unsafe impl<E: Source> Allocator<E> for Scratch<'_> {
    #[inline]
    unsafe fn push_alloc(&mut self, layout: Layout) -> Result<NonNull<[u8]>, E> {
        if !self.stack.has_room() {
            return Err(out_of_stack());
        }
        // SAFETY: the caller's contract is the same.
        unsafe { self.arena.push_alloc(layout) }
    }

    #[inline]
    unsafe fn pop_alloc(&mut self, block: NonNull<u8>, layout: Layout) -> Result<(), E> {
        // SAFETY: as above.
        unsafe { self.arena.pop_alloc(block, layout) }
    }
}

impl fmt::Debug for Scratch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scratch").finish_non_exhaustive()
    }
}

#[derive(Debug)]
struct OutOfStack;

impl fmt::Display for OutOfStack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the thread's stack is nearly full")
    }
}

impl std::error::Error for OutOfStack {}

#[cold]
fn out_of_stack<E: Source>() -> E {
    E::new(OutOfStack)
}

/// Why a write was refused.
#[cold]
#[inline(never)]
fn refusal<E: Source>(is_in_reach: bool) -> E {
    if is_in_reach {
        return out_of_stack();
    }
    let reach = FixedIsize::MAX;
    E::new(error!(
        TooLarge,
        "it passes the {reach} bytes that rkyv's pointers reach; split it"
    ))
}

#[test]
fn an_archive_counts_positions_from_its_own_start() {
    let mut buffer = Buffer::new();
    buffer.resize(128, 0);
    let mut section = Section::new(&mut buffer);
    Writer::<BoxedError>::write(&mut section, b"scan").unwrap();
    assert_eq!(section.pos(), 4);
}
