//! Noticing a `fork`, and keeping one out of a critical section.

#[cfg(feature = "net")]
mod sockets;
#[cfg(feature = "net")]
mod threads;

use std::cell::{Cell, UnsafeCell};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, Ordering::Relaxed};

use memmap2::{MmapOptions, MmapRaw};

use crate::error::error;
use crate::{Error, Result};
#[cfg(feature = "net")]
pub(crate) use {sockets::PrivateSocket, threads::note_awake, threads::spawn_brief};

/// Tells a handle, without a system call, whether it lives in a child of the process that made it.
///
/// It is one page that the kernel zeroes in a child: `MADV_WIPEONFORK` in `madvise(2)`.
#[derive(Debug)]
pub(crate) struct ForkGuard(MmapRaw);

impl ForkGuard {
    pub(crate) fn new() -> Result<Self> {
        let page = MmapOptions::new()
            .len(1)
            .map_anon()
            .map_err(|e| Error::os("map a page", e))?;
        let page = MmapRaw::from(page);
        // SAFETY: the range is this function's own private mapping.
        if unsafe { libc::madvise(page.as_mut_ptr().cast(), 1, libc::MADV_WIPEONFORK) } != 0 {
            let cause = std::io::Error::last_os_error();
            return Err(error!(
                Unsupported,
                "MADV_WIPEONFORK was refused ({cause}). Sandboxes such as gVisor lack it, as does \
                 Linux before 4.14; run directly on a later kernel (Docker: --runtime=runc), with \
                 no filter on madvise"
            )
            .caused_by(cause));
        }

        let guard = Self(page);
        // Relaxed, here and below: other threads get the guard through some synchronization of
        // their own, and only `fork` changes the byte again.
        guard.mark().store(1, Relaxed);
        Ok(guard)
    }

    #[inline]
    fn mark(&self) -> &AtomicU8 {
        // SAFETY: the page is mapped writable for as long as `self`, and used only through this.
        unsafe { AtomicU8::from_ptr(self.0.as_mut_ptr()) }
    }

    /// For prefetching.
    #[inline]
    pub(crate) fn address(&self) -> *const u8 {
        self.0.as_ptr()
    }

    #[inline]
    pub(crate) fn inherited(&self) -> bool {
        self.mark().load(Relaxed) == 0
    }

    /// Does what a `fork` would.
    #[cfg(all(test, loom))]
    pub(crate) fn wipe(&self) {
        self.mark().store(0, Relaxed);
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        if self.inherited() {
            Err(inherited())
        } else {
            Ok(())
        }
    }
}

#[cold]
fn inherited() -> Error {
    error!(
        Forked,
        "this handle was inherited through fork; make a new one in the child"
    )
}

struct Gate {
    mutex: UnsafeCell<libc::pthread_mutex_t>,
    once: UnsafeCell<libc::pthread_once_t>,
    /// What `pthread_atfork` returned. Relaxed: `pthread_once` orders the store before the load.
    registered: AtomicI32,
    /// Whether the handlers came with a `fork`. Relaxed: it is set while the child has one thread.
    inherited: AtomicBool,
}

// SAFETY: the cells are touched only by the pthread functions that are made to share them.
unsafe impl Sync for Gate {}

static GATE: Gate = Gate {
    mutex: UnsafeCell::new(libc::PTHREAD_MUTEX_INITIALIZER),
    once: UnsafeCell::new(libc::PTHREAD_ONCE_INIT),
    registered: AtomicI32::new(0),
    inherited: AtomicBool::new(false),
};

extern "C" fn close_gate() {
    // SAFETY: the mutex is initialized and never moves.
    unsafe { libc::pthread_mutex_lock(GATE.mutex.get()) };
}

extern "C" fn open_gate() {
    // SAFETY: as above, and every call follows a `close_gate` by the same thread.
    unsafe { libc::pthread_mutex_unlock(GATE.mutex.get()) };
}

extern "C" fn close_gate_for_fork() {
    close_gate();
    #[cfg(feature = "net")]
    threads::await_brief_threads();
}

extern "C" fn open_gate_in_child() {
    GATE.inherited.store(true, Relaxed);
    #[cfg(feature = "net")]
    {
        sockets::release_in_child();
        threads::forget_in_child();
    }
    open_gate();
}

extern "C" fn register() {
    // A child that was forked in mid-call comes here again. With a second set of handlers, its own
    // next fork would close the gate twice.
    if GATE.inherited.load(Relaxed) {
        return;
    }
    // SAFETY: the handlers take and release a mutex, which is their documented use. The child's
    // allocates nothing, and makes only calls that are safe in a signal handler.
    let status = unsafe {
        libc::pthread_atfork(
            Some(close_gate_for_fork),
            Some(open_gate),
            Some(open_gate_in_child),
        )
    };
    GATE.registered.store(status, Relaxed);
}

thread_local! {
    /// Whether this thread is inside [`without_fork`].
    static HOLDS_GATE: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` while no other thread can `fork`. Calls may be nested, as dropping a socket makes one.
pub(crate) fn without_fork<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    struct Reopen;
    impl Drop for Reopen {
        fn drop(&mut self) {
            HOLDS_GATE.set(false);
            open_gate();
        }
    }

    if cfg!(loom) {
        return work(); // The model's threads share a real one, which would wait for itself.
    }

    if HOLDS_GATE.get() {
        return work();
    }

    // SAFETY: the control is initialized and never moves. Unlike `std::sync::Once`, glibc's
    // recovers in a child that was forked in mid-initialization.
    unsafe { libc::pthread_once(GATE.once.get(), register) };
    match GATE.registered.load(Relaxed) {
        0 => {}
        code => {
            return Err(Error::os(
                "watch for fork",
                std::io::Error::from_raw_os_error(code),
            ));
        }
    }

    close_gate();
    HOLDS_GATE.set(true);
    let _reopen = Reopen;
    work()
}
