//! What rkyv serializes a [`Schema`](crate::Schema) value with.
//!
//! rkyv recurses as deep as the value nests, and calls back only to write and to borrow scratch
//! space. Both calls therefore look at the stack, and give an error before it overflows.

#![allow(unreachable_pub)] // The types are named by a bound of `Schema`.

use std::alloc::Layout;
use std::fmt;
use std::ptr::NonNull;

use rkyv::Serialize;
use rkyv::api::high::{HighSerializer, to_bytes_in_with_alloc};
use rkyv::primitive::FixedIsize;
use rkyv::rancor::{BoxedError, Source};
use rkyv::ser::allocator::ArenaHandle;
use rkyv::ser::{Allocator, Positional, Writer};

use crate::Result;
use crate::error::error;
use crate::plan::envelope::Buffer;
use crate::sys::stack::StackGauge;

pub type Serializer<'a, 'b> = HighSerializer<Section<'b>, Scratch<'a>, BoxedError>;

/// Adds the archive of `value`, which is a `name`, to the end of `buffer`.
pub(super) fn append<T>(value: &T, name: &str, buffer: &mut Buffer) -> Result<()>
where
    T: for<'a, 'b> Serialize<Serializer<'a, 'b>>,
{
    let serialized = rkyv::util::with_arena(|arena| {
        let scratch = Scratch {
            arena: arena.acquire(),
            stack: StackGauge::new(),
        };
        to_bytes_in_with_alloc(value, Section::new(buffer), scratch).map(drop)
    });

    match serialized {
        Ok(()) => Ok(()),
        Err(cause) if BoxedError::inner(&cause).is::<TooDeep>() => {
            Err(error!(TooLarge, "cannot serialize a {name}: {cause}"))
        }
        Err(cause) => Err(error!(InvalidInput, "cannot serialize a {name}: {cause}")),
    }
}

/// The end of a buffer, as rkyv's output. Positions count from its own start, since rkyv cuts them
/// down to the width of its pointers.
#[derive(Debug)]
pub struct Section<'a> {
    buffer: &'a mut Buffer,
    start: usize,
    stack: StackGauge,
}

impl<'a> Section<'a> {
    #[inline]
    fn new(buffer: &'a mut Buffer) -> Self {
        Self {
            start: buffer.len(),
            buffer,
            stack: StackGauge::new(),
        }
    }
}

impl Positional for Section<'_> {
    #[inline]
    fn pos(&self) -> usize {
        self.buffer.len() - self.start
    }
}

impl<E: Source> Writer<E> for Section<'_> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> Result<(), E> {
        if !self.stack.has_room() {
            return Err(too_deep());
        }
        // Every value is aligned by a write of its padding, and most need none.
        if bytes.is_empty() {
            return Ok(());
        }
        // rkyv would panic on a pointer that cannot reach its target.
        if self.pos() + bytes.len() > FixedIsize::MAX as usize {
            return Err(past_reach());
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
            return Err(too_deep());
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
struct TooDeep;

impl fmt::Display for TooDeep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            "it is nested too deep for this thread's stack; flatten it, or serialize it on a thread \
             with a larger one",
        )
    }
}

impl std::error::Error for TooDeep {}

#[cold]
fn too_deep<E: Source>() -> E {
    E::new(TooDeep)
}

#[cold]
fn past_reach<E: Source>() -> E {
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
