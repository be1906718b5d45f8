//! Noticing that a recursion is about to overflow the thread's stack.

use std::mem::MaybeUninit;
use std::ops::Range;

/// Finding the stack's end can mean reading `/proc`, so it waits until this much has been used.
const UNWATCHED_BYTES: usize = 64 << 10;
/// Room for the frames up to the next look, and for making an error.
const MARGIN_BYTES: usize = 64 << 10;

/// Watches the stack of the thread that made it, which grows downwards.
#[derive(Debug)]
pub(crate) struct StackGauge {
    floor: usize,
    knows_end: bool,
}

impl StackGauge {
    #[inline]
    pub(crate) fn new() -> Self {
        Self {
            floor: position().saturating_sub(UNWATCHED_BYTES),
            knows_end: false,
        }
    }

    /// Whether it is safe to go a little deeper. It always is on a stack whose end is unknown, such
    /// as a coroutine's.
    #[inline]
    pub(crate) fn has_room(&mut self) -> bool {
        position() >= self.floor || self.has_room_above_end()
    }

    #[cold]
    fn has_room_above_end(&mut self) -> bool {
        if !self.knows_end {
            self.knows_end = true;
            self.floor = match thread_stack() {
                Some(stack) if stack.contains(&position()) => stack.start + MARGIN_BYTES,
                _ => 0,
            };
        }
        position() >= self.floor
    }
}

#[inline(always)]
fn position() -> usize {
    let local = 0_u8;
    (&raw const local).addr()
}

/// The addresses that this thread's stack may take: `pthread_getattr_np(3)`.
fn thread_stack() -> Option<Range<usize>> {
    // For the first thread, musl tells only how far the stack has grown so far.
    if cfg!(target_env = "musl") && rustix::thread::gettid() == rustix::process::getpid() {
        return None;
    }

    let mut attributes = MaybeUninit::uninit();
    let mut lowest = std::ptr::null_mut();
    let mut len = 0;
    // SAFETY: the first call initializes the attributes, which are read and destroyed only if it
    // has succeeded. The other pointers are to locals.
    let status = unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) != 0 {
            return None;
        }
        let status =
            libc::pthread_attr_getstack(attributes.as_ptr(), &raw mut lowest, &raw mut len);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
        status
    };
    (status == 0).then_some(lowest.addr()..lowest.addr() + len)
}
