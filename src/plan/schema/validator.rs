//! What rkyv checks an archive with: its own validator, within limits of depth and stack.

#![allow(unreachable_pub)] // The types are named by a bound of `Schema`.

use std::alloc::Layout;
use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use rkyv::Archived;
use rkyv::bytecheck::{CheckBytes, Verify};
use rkyv::rancor::{Failure, Source, Strategy, Trace};
use rkyv::validation::archive::ArchiveValidator;
use rkyv::validation::shared::SharedValidator;
use rkyv::validation::{ArchiveContext, Validator};

use super::depth::Limit;
use super::{Schema, TooDeep};
use crate::Result;
use crate::error::error;
use crate::sys::stack::StackGauge;

pub type Context<'a, E> = Strategy<Validator<Limited<'a>, SharedValidator>, E>;

/// Checks that `bytes` are a well-formed `T`.
pub(in crate::plan) fn check<T: Schema>(bytes: &[u8]) -> Result<&Archived<T>> {
    // Checking is quicker with an error that says nothing, so only a refusal is done again.
    match access::<T, Failure>(bytes) {
        Ok(archived) => Ok(archived),
        Err(Refusal::TooDeep(too_deep)) => Err(too_deep.into_error::<T>()),
        Err(Refusal::Malformed(Failure)) => Err(damage::<T>(bytes)),
    }
}

/// Checks only the depth. Whether a `Verify` passes is for the reader's process to say.
pub(super) fn check_depth<T: Schema>(bytes: &[u8]) -> Result<(), TooDeep> {
    match access::<T, Failure>(bytes) {
        Err(Refusal::TooDeep(too_deep)) => Err(too_deep),
        _ => Ok(()),
    }
}

#[cold]
fn damage<T: Schema>(bytes: &[u8]) -> crate::Error {
    let name = T::NAME;
    match access::<T, FirstCause>(bytes) {
        Err(Refusal::Malformed(cause)) => {
            error!(Damaged, "the archive of {name} is damaged: {cause}")
        }
        // This pass takes more stack than the first, and may not get as far.
        _ => error!(Damaged, "the archive of {name} is damaged"),
    }
}

enum Refusal<E> {
    TooDeep(TooDeep),
    Malformed(E),
}

fn access<T: Schema, E: Source>(bytes: &[u8]) -> Result<&Archived<T>, Refusal<E>>
where
    Archived<T>: for<'a> CheckBytes<Context<'a, E>>,
{
    let passed = Cell::new(None);
    let limited = Limited {
        archive: ArchiveValidator::new(bytes),
        // The root takes one level.
        levels_left: T::MAX_DEPTH.saturating_add(1),
        stack: StackGauge::new(),
        passed: &passed,
    };

    let mut validator = Validator::new(limited, SharedValidator::new());
    rkyv::api::access_with_context(bytes, &mut validator).map_err(|cause| match passed.get() {
        Some(limit) => Refusal::TooDeep(TooDeep(limit)),
        None => Refusal::Malformed(cause),
    })
}

/// Checking recurses, and rkyv calls this at each pointer that it follows.
#[derive(Debug)]
pub struct Limited<'a> {
    archive: ArchiveValidator<'a>,
    levels_left: usize,
    stack: StackGauge,
    /// The limit that ended the check, which rkyv's error cannot tell.
    passed: &'a Cell<Option<Limit>>,
}

impl Limited<'_> {
    #[cold]
    fn refuse<E: Source>(&self, limit: Limit) -> E {
        self.passed.set(Some(limit));
        E::new(fmt::Error)
    }
}

#[allow(unsafe_code)]
// SAFETY: it accepts only what rkyv's own validator does.
unsafe impl<E: Source> ArchiveContext<E> for Limited<'_> {
    #[inline]
    fn check_subtree_ptr(&mut self, pointer: *const u8, layout: &Layout) -> Result<(), E> {
        self.archive.check_subtree_ptr(pointer, layout)
    }

    #[inline]
    unsafe fn push_subtree_range(
        &mut self,
        root: *const u8,
        end: *const u8,
    ) -> Result<Range<usize>, E> {
        if self.levels_left == 0 {
            return Err(self.refuse(Limit::MaxDepth));
        }
        if !self.stack.has_room() {
            return Err(self.refuse(Limit::Stack));
        }

        self.levels_left -= 1;
        // SAFETY: the caller's contract is the same.
        unsafe { self.archive.push_subtree_range(root, end) }
    }

    #[inline]
    unsafe fn pop_subtree_range(&mut self, range: Range<usize>) -> Result<(), E> {
        self.levels_left += 1;
        // SAFETY: the caller's contract is the same.
        unsafe { self.archive.pop_subtree_range(range) }
    }
}

/// Tells the derive whether the archived type `A` has a `Verify`: an inherent constant is chosen
/// where its bounds hold, and otherwise that of [`NoVerify`].
#[derive(Debug)]
pub struct VerifyProbe<A>(PhantomData<A>);

impl<A: for<'a> Verify<Context<'a, Failure>>> VerifyProbe<A> {
    /// It has one.
    pub const HAS_VERIFY: bool = true;
}

/// The other answer of a [`VerifyProbe`].
pub trait NoVerify {
    /// It has none.
    const HAS_VERIFY: bool = false;
}

impl<A> NoVerify for VerifyProbe<A> {}

/// An error that keeps no trace. rkyv's own adds a box for each level, and dropping those recurses.
#[derive(Debug)]
pub struct FirstCause(Box<dyn std::error::Error + Send + Sync>);

impl fmt::Display for FirstCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for FirstCause {}

impl Trace for FirstCause {
    fn trace<R>(self, _: R) -> Self {
        self
    }
}

impl Source for FirstCause {
    fn new<T: std::error::Error + Send + Sync + 'static>(cause: T) -> Self {
        Self(Box::new(cause))
    }
}
