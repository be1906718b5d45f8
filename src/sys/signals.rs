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

/// While it lives, a write of this thread's to a closed socket fails without raising SIGPIPE.
#[cfg(feature = "net")]
pub(crate) struct SigpipeBlock {
    sigpipe: libc::sigset_t,
    before: libc::sigset_t,
    /// The mask is that of the thread that made it.
    _not_send: std::marker::PhantomData<*const ()>,
}

#[cfg(feature = "net")]
impl SigpipeBlock {
    pub(crate) fn new() -> Self {
        // SAFETY: a set is plain integers, so zeroes are a valid one. The calls only touch the two sets,
        // and cannot fail with a valid signal and `how`.
        unsafe {
            let (mut sigpipe, mut before) = std::mem::zeroed();
            libc::sigemptyset(&raw mut sigpipe);
            libc::sigaddset(&raw mut sigpipe, libc::SIGPIPE);
            libc::pthread_sigmask(libc::SIG_BLOCK, &raw const sigpipe, &raw mut before);
            Self {
                sigpipe,
                before,
                _not_send: std::marker::PhantomData,
            }
        }
    }
}

#[cfg(feature = "net")]
impl Drop for SigpipeBlock {
    fn drop(&mut self) {
        let at_once = libc::timespec {
            tv_sec: 0,
            tv_nsec: 0,
        };
        // SAFETY: the sets and the time are initialized, and only read. The first call takes the signal
        // away if it is pending.
        unsafe {
            libc::sigtimedwait(&raw const self.sigpipe, ptr::null_mut(), &raw const at_once);
            libc::pthread_sigmask(libc::SIG_SETMASK, &raw const self.before, ptr::null_mut());
        }
    }
}
