//! Sleeping on a word that is shared between processes: `futex(2)`.

use std::sync::atomic::AtomicU32;
use std::time::Duration;

/// Sleeps while `word` holds `expected`, for at most `longest`.
///
/// A wake-up, a changed word, a signal and the timeout all just return: the caller looks at its
/// condition and its own deadline again in every case.
pub(crate) fn wait(word: &AtomicU32, expected: u32, longest: Duration) {
    let timeout = *nix::sys::time::TimeSpec::from_duration(longest).as_ref();
    // SAFETY: both pointers are valid for the call, and the kernel only reads through them.
    unsafe {
        libc::syscall(
            libc::SYS_futex,
            word.as_ptr(),
            libc::FUTEX_WAIT,
            expected,
            &raw const timeout,
        )
    };
}

/// Wakes every sleeper. Waking just one would strand the rest if that one were killed.
pub(crate) fn wake_all(word: &AtomicU32) {
    // SAFETY: the kernel uses the address only to find the queue.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
}
