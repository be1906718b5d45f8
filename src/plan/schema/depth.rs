//! A walk over a value, which refuses it if it is too deep to serialize or to check.
//!
//! Down a chain of boxes, rkyv recurses without calling its serializer, so nothing could stop it
//! there. The walk therefore comes first. It counts levels as the reader's check will, and adds up a
//! generous estimate of the stack that rkyv will take.

use std::collections::BTreeMap;

use rkyv::with::{ArchiveWith, Identity};

use super::{Describe, DescribeWith, Schema};
use crate::Error;
use crate::error::error;
use crate::sys::stack::StackGauge;

/// Without optimization nothing is inlined and each temporary has its own slot. Code cannot ask for
/// its optimization level, but debug assertions go with none in all the usual profiles.
const IS_UNOPTIMIZED: bool = cfg!(debug_assertions);

// With these, the estimate for boxes, vectors, maps, wide structs and large enums is at least 1.2
// times what rkyv 0.8.18 takes on x86-64, optimized or not.
/// For the call that serializes any one part.
const CALL_BYTES: usize = if IS_UNOPTIMIZED { 256 } else { 64 };
/// For the calls between a box and its target or, when optimized, for what is inlined beside them.
pub(super) const POINTER_BYTES: usize = 512;
/// For the calls between a vector or map and its items.
pub(super) const COLLECTION_BYTES: usize = if IS_UNOPTIMIZED { 2048 } else { 256 };
/// For the temporaries of each field of a struct, or of all the variants of an enum.
const FIELD_BYTES: usize = 64;
/// How often a part's resolver is copied on its way to the caller.
const RESOLVER_COPIES: usize = 4;
/// The estimate is at least so many times the walk's own stack. That protects the walk, and covers a
/// profile with neither optimization nor debug assertions.
const WALK_MULTIPLE: usize = if IS_UNOPTIMIZED { 1 } else { 6 };

/// How far down a value a walk has come.
#[derive(Debug)]
pub struct Depth {
    level: usize,
    max_level: usize,
    /// The deepest level reached inside the innermost shared pointer.
    deepest: usize,
    /// The levels below each shared pointer, by address, so that its target is walked once.
    heights: BTreeMap<usize, usize>,
    /// The estimate of rkyv's stack at this point.
    stack_bytes: usize,
    stack: StackGauge,
    has_skipped: bool,
}

/// A value nests deeper than its type or the thread's stack allows.
#[derive(Clone, Copy, Debug)]
pub struct TooDeep(pub(super) Limit);

#[derive(Clone, Copy, Debug)]
pub(super) enum Limit {
    MaxDepth,
    Stack,
}

impl TooDeep {
    #[cold]
    pub(super) fn into_error<T: Schema>(self) -> Error {
        let (name, limit) = (T::NAME, T::MAX_DEPTH);
        match self.0 {
            Limit::MaxDepth => error!(
                TooLarge,
                "the {name} is nested deeper than the limit of {limit}; flatten it, or raise that \
                 with #[schema(max_depth = ...)]"
            ),
            Limit::Stack => error!(
                TooLarge,
                "the {name} is nested too deep for this thread's stack; flatten it, or use a thread \
                 with a larger one"
            ),
        }
    }
}

impl Depth {
    /// Walks `root`, and says whether the walk has seen all of it.
    pub(super) fn walk<T: Schema>(root: &T) -> Result<bool, TooDeep> {
        let mut depth = Self {
            level: 0,
            max_level: T::MAX_DEPTH,
            deepest: 0,
            heights: BTreeMap::new(),
            stack_bytes: 0,
            stack: StackGauge::new(),
            has_skipped: false,
        };
        depth.visit(root)?;
        Ok(!depth.has_skipped)
    }

    /// Measures a part of the value.
    ///
    /// # Errors
    /// If the part is too deep.
    #[inline]
    pub fn visit<T: Describe>(&mut self, part: &T) -> Result<(), TooDeep> {
        self.visit_as::<Identity, Identity, T>(part)
    }

    /// Measures a part that is archived with the wrapper `W`.
    ///
    /// # Errors
    /// If the part is too deep.
    #[inline]
    pub fn visit_with<W, T: ?Sized>(&mut self, part: &T) -> Result<(), TooDeep>
    where
        W: ArchiveWith<T> + DescribeWith<T>,
    {
        self.visit_as::<W, W, T>(part)
    }

    /// Measures a part that `W` archives and `D` describes.
    #[doc(hidden)]
    #[inline]
    pub fn visit_as<W: ArchiveWith<T>, D: DescribeWith<T>, T: ?Sized>(
        &mut self,
        part: &T,
    ) -> Result<(), TooDeep> {
        let outer_bytes = self.stack_bytes;
        self.spend(CALL_BYTES + RESOLVER_COPIES * size_of::<W::Resolver>());
        D::measure(part, self)?;
        self.stack_bytes = outer_bytes;
        Ok(())
    }

    /// Has `measure` visit the parts that the archive keeps behind a pointer, as a vector its items.
    ///
    /// # Errors
    /// If that is one level too many, or `measure` fails.
    #[inline]
    pub fn nested(
        &mut self,
        measure: impl FnOnce(&mut Self) -> Result<(), TooDeep>,
    ) -> Result<(), TooDeep> {
        self.descend(1, COLLECTION_BYTES, measure)
    }

    #[inline]
    pub(super) fn descend(
        &mut self,
        levels: usize,
        stack_bytes: usize,
        measure: impl FnOnce(&mut Self) -> Result<(), TooDeep>,
    ) -> Result<(), TooDeep> {
        let outer = (self.level, self.stack_bytes);
        self.level += levels;
        self.stack_bytes += stack_bytes;

        self.reach(self.level)?;
        let needed_bytes = self.stack_bytes.max(WALK_MULTIPLE * self.stack.used());
        if !self.stack.has_room_for(needed_bytes) {
            return Err(TooDeep(Limit::Stack));
        }
        measure(self)?;

        (self.level, self.stack_bytes) = outer;
        Ok(())
    }

    #[inline]
    pub(super) fn reach(&mut self, level: usize) -> Result<(), TooDeep> {
        if level > self.deepest {
            if level > self.max_level {
                return Err(TooDeep(Limit::MaxDepth));
            }
            self.deepest = level;
        }
        Ok(())
    }

    /// Counts a pointer to plain bytes, such as a string's.
    #[inline]
    pub(super) fn leaf(&mut self) -> Result<(), TooDeep> {
        self.reach(self.level + 1)
    }

    /// Measures the target of a shared pointer. The paths to it can be exponentially many, so only
    /// the first is followed, and the others count its height.
    pub(super) fn shared(
        &mut self,
        address: usize,
        measure: impl FnOnce(&mut Self) -> Result<(), TooDeep>,
    ) -> Result<(), TooDeep> {
        if let Some(height) = self.heights.get(&address) {
            return self.reach(self.level + height);
        }

        // A cycle ends at this entry, and rkyv then refuses it.
        self.heights.insert(address, 0);
        let outer_deepest = std::mem::replace(&mut self.deepest, self.level);
        self.descend(0, POINTER_BYTES, measure)?;

        self.heights.insert(address, self.deepest - self.level);
        self.deepest = self.deepest.max(outer_deepest);
        Ok(())
    }

    /// Leaves a part unmeasured.
    pub(super) fn skip(&mut self) -> Result<(), TooDeep> {
        self.has_skipped = true;
        Ok(())
    }

    /// Adds to the stack that the part being visited takes.
    #[doc(hidden)]
    #[inline]
    pub fn spend(&mut self, stack_bytes: usize) {
        self.stack_bytes += stack_bytes;
    }

    /// The stack that a field takes in its owner's frame, whichever variant the value is.
    #[doc(hidden)]
    pub const fn field_bytes<W: ArchiveWith<T>, T: ?Sized>() -> usize {
        if IS_UNOPTIMIZED {
            FIELD_BYTES + RESOLVER_COPIES * size_of::<W::Resolver>()
        } else {
            0
        }
    }
}
