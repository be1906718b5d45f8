//! Keeping the process's signals away from a thread of the library's: `pthread_sigmask(3)`.

use std::mem::MaybeUninit;
use std::{io, ptr, thread};

/// Starts a thread that takes no signal, so that the engine's handlers keep running on the
/// engine's own threads.
pub(crate) fn spawn_masked(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<thread::JoinHandle<()>> {
    let builder = thread::Builder::new().name(name.into());
    let mut all = MaybeUninit::uninit();
    let mut before = MaybeUninit::uninit();

    // A thread starts with its creator's mask. If it set its own, a signal could come first.
    // SAFETY: `sigfillset` initializes `all`. With a valid `how`, `pthread_sigmask` cannot fail, and
    // so initializes `before`.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let spawned = builder.spawn(work);
    // SAFETY: `before` was initialized above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };

    spawned
}
