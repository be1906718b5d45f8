//! Sleeping on a word that is shared between processes: `futex(2)`.
//!
//! A sleeper has a set of 32 bits, and a wake-up reaches those whose set shares one with its own.

use std::sync::atomic::AtomicU32;
use std::time::Duration;

use nix::sys::time::TimeSpec;
use nix::time::{ClockId, clock_gettime};

/// Sleeps while `word` holds `expected`, for at most `longest`.
///
/// A wake-up, a changed word, a signal and the timeout all just return: the caller looks at its
/// condition and its own deadline again in every case.
pub(crate) fn wait(word: &AtomicU32, expected: u32, bits: u32, longest: Duration) {
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(Duration::ZERO, Duration::from);
    futex(
        word,
        libc::FUTEX_WAIT_BITSET,
        expected,
        Some(TimeSpec::from_duration(now + longest).as_ref()),
        bits,
    );
}

/// Wakes every sleeper with one of `bits`. Waking just one would strand the rest if it were killed.
pub(crate) fn wake_all(word: &AtomicU32, bits: u32) {
    futex(word, libc::FUTEX_WAKE_BITSET, i32::MAX as u32, None, bits);
}

fn futex(word: &AtomicU32, operation: i32, value: u32, until: Option<&libc::timespec>, bits: u32) {
    let (until, unused) =
        (until.map_or(std::ptr::null(), std::ptr::from_ref), std::ptr::null::<u32>());
    // SAFETY: the pointers are valid or null, and these two operations only read through them.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, value, until, unused, bits) };
}
