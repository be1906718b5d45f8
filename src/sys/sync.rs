//! The primitives that the store's protocols are written in. `--cfg loom` swaps in the model
//! checker's, so that it explores the code that ships.

pub(crate) use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::{LockResult, PoisonError};

#[cfg(not(loom))]
pub(crate) use std::sync::{
    Mutex,
    atomic::{AtomicU32, AtomicU64, fence},
};
#[cfg(loom)]
pub(crate) use {
    super::model::fence,
    loom::sync::Mutex,
    loom::sync::atomic::{AtomicU32, AtomicU64},
};

/// Takes a lock whatever panicked under it: releasing a view must work while a thread unwinds.
#[inline]
pub(crate) fn unpoisoned<T>(guard: LockResult<T>) -> T {
    guard.unwrap_or_else(PoisonError::into_inner)
}
