//! Noticing that a recursion is about to overflow the thread's stack.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ops::Range;

use rustix::process::{Resource, getpid, getrlimit};

/// Finding the stack's end can mean reading `/proc`, so it waits until this much has been used. It
/// is half of the smallest stack that glibc gives a thread.
const UNWATCHED_BYTES: usize = 8 << 10;
/// Room for the frames up to the next look, and for a signal handler or the allocator. It is a
/// quarter of the stack that musl gives a thread.
const MARGIN_BYTES: usize = 32 << 10;

thread_local! {
    /// The lowest and highest address of the thread's stack, once they have been looked up.
    static BOUNDS: Cell<Option<(usize, usize)>> = const { Cell::new(None) };
}

/// Watches the stack of the thread that made it, which grows downwards. A stack whose end is unknown,
/// such as a coroutine's, always has room.
#[derive(Debug)]
pub(crate) struct StackGauge {
    start: usize,
    floor: usize,
}

impl StackGauge {
    #[inline]
    pub(crate) fn new() -> Self {
        let start = position();
        Self {
            start,
            floor: start.saturating_sub(UNWATCHED_BYTES),
        }
    }

    /// Whether it is safe to go a little deeper than the caller is.
    #[inline]
    pub(crate) fn has_room(&mut self) -> bool {
        self.can_reach(position())
    }

    /// Whether it is safe to use so many bytes, from where the gauge was made.
    #[inline]
    pub(crate) fn has_room_for(&mut self, bytes: usize) -> bool {
        self.can_reach(self.start.saturating_sub(bytes))
    }

    /// How far the caller is below where the gauge was made.
    #[inline]
    pub(crate) fn used(&self) -> usize {
        self.start.saturating_sub(position())
    }

    #[inline]
    fn can_reach(&mut self, address: usize) -> bool {
        address >= self.floor || address >= self.find_floor()
    }

    #[cold]
    fn find_floor(&mut self) -> usize {
        BOUNDS.set(BOUNDS.get().or_else(|| {
            let stack = first_stack().or_else(thread_stack)?;
            Some((stack.start, stack.end))
        }));

        self.floor = match BOUNDS.get() {
            Some((lowest, highest)) if (lowest..highest).contains(&self.start) => {
                lowest + MARGIN_BYTES
            }
            _ => 0,
        };
        self.floor
    }
}

#[inline(always)]
fn position() -> usize {
    let local = 0_u8;
    (&raw const local).addr()
}

/// The addresses that the process's first stack may grow to, if this thread runs on it. For that
/// stack, musl's `pthread_getattr_np` tells only how far it has grown so far.
fn first_stack() -> Option<Range<usize>> {
    if rustix::thread::gettid() != getpid() {
        return None;
    }

    // The names of mapped files need not be UTF-8.
    let maps = std::fs::read("/proc/self/maps").ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let line = maps.lines().rfind(|line| line.ends_with(" [stack]"))?;
    let mut addresses = line
        .split(['-', ' '])
        .map(|hex| usize::from_str_radix(hex, 16).ok());
    let mapped = addresses.next()??..addresses.next()??;

    // The child of a fork has one thread, on the stack of whichever thread forked.
    if !mapped.contains(&position()) {
        return None;
    }
    let limit = getrlimit(Resource::Stack).current.unwrap_or(u64::MAX);
    Some(mapped.end.saturating_sub(limit as usize)..mapped.end)
}

/// The addresses that this thread's stack may take: `pthread_getattr_np(3)`.
fn thread_stack() -> Option<Range<usize>> {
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
