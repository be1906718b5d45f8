//! What the model checker has in place of the processor's fences and the kernel's futexes.

use loom::sync::atomic::{AtomicU32, Ordering};

loom::lazy_static! {
    static ref FENCE_ORDER: AtomicU32 = AtomicU32::new(0);
}

/// Loom never switches threads at a fence, so a store and the fence after it would be one step,
/// and the fence would hide a store that is too weak. Contending on a word makes it try each order.
pub(crate) fn fence(ordering: Ordering) {
    if ordering == Ordering::SeqCst {
        FENCE_ORDER.fetch_add(1, Ordering::Relaxed);
    }
    loom::sync::atomic::fence(ordering);
}

/// There is no timeout, so a lost wake-up shows as a deadlock.
pub(crate) mod futex {
    use std::cell::RefCell;
    use std::num::NonZeroU32;
    use std::time::Duration;

    use loom::sync::atomic::{AtomicU32, Ordering::Relaxed};
    use loom::thread::{self, Thread};

    // All the threads of a model take turns on one real thread.
    std::thread_local! {
        static SLEEPERS: RefCell<Vec<(*const AtomicU32, u32, Thread)>> = RefCell::default();
    }

    pub(crate) fn wait(word: &AtomicU32, expected: u32, bits: NonZeroU32, _longest: Duration) {
        // Like the kernel, a swap sees the latest value. No other thread runs before the park.
        if word
            .compare_exchange(expected, expected, Relaxed, Relaxed)
            .is_ok()
        {
            SLEEPERS
                .with_borrow_mut(|sleepers| sleepers.push((word, bits.get(), thread::current())));
            thread::park();
        }
    }

    pub(crate) fn wake_all(word: &AtomicU32, bits: NonZeroU32) {
        let woken: Vec<_> = SLEEPERS.with_borrow_mut(|sleepers| {
            sleepers
                .extract_if(.., |(on, own, _)| {
                    std::ptr::eq(*on, word) && *own & bits.get() != 0
                })
                .collect()
        });
        for (.., thread) in woken {
            thread.unpark();
        }
    }
}
