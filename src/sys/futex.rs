//! Sleeping on a word that is shared between processes: `futex(2)`.
//!
//! A sleeper has a set of 32 bits, and a wake-up reaches those whose set shares one with its own.
//!
//! The calls are made inline rather than through libc. A process that has just been woken finds
//! nothing in its caches, and pays for every further page of code that it runs.

use std::num::NonZeroU32;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use rustix::thread::futex::{self, Flags, Timespec};

use super::clock;

/// Sleeps while `word` holds `expected`, for at most `longest`.
///
/// A wake-up, a changed word, a signal and the timeout all just return: the caller looks at its
/// condition and its own deadline again in every case.
#[inline(always)]
pub(crate) fn wait(word: &AtomicU32, expected: u32, bits: NonZeroU32, longest: Duration) {
    // Only the plain operation takes a relative time, which saves reading the clock.
    let _ = if bits == NonZeroU32::MAX {
        futex::wait(word, Flags::empty(), expected, Some(&timespec(longest)))
    } else {
        let until = timespec(clock::monotonic().saturating_add(longest));
        futex::wait_bitset(word, Flags::empty(), expected, Some(&until), bits)
    };
}

/// Wakes every sleeper with one of `bits`. Waking just one would strand the rest if it were killed.
#[inline]
pub(crate) fn wake_all(word: &AtomicU32, bits: NonZeroU32) {
    let _ = futex::wake_bitset(word, Flags::empty(), i32::MAX as u32, bits);
}

#[inline]
fn timespec(time: Duration) -> Timespec {
    Timespec {
        tv_sec: time.as_secs() as i64,
        tv_nsec: time.subsec_nanos().into(),
    }
}
