//! What sending a plan or a broadcast needs, worked out once however many hosts and coordinators there are.

use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::task::Waker;

use bytes::Bytes;

use crate::sys::sync::unpoisoned;

/// A plan's BLAKE3 hash, or a broadcast's random name.
pub(crate) type Digest = [u8; 32];

/// Hears the digests of plans as they are dropped. It takes no lock, since a plan's last clone can
/// go anywhere.
#[derive(Debug)]
pub(crate) struct DropListener {
    pub(crate) sender: Sender<Digest>,
    pub(crate) waker: Waker,
    /// It is not woken for a smaller plan, and finds that digest when it next looks.
    pub(crate) wakes_from_bytes: usize,
}

/// Lives inside a plan or a broadcast, and so is dropped with its last clone.
pub(crate) struct SendingCache {
    plan_len: usize,
    digest: OnceLock<Digest>,
    /// Filled chunk by chunk as the first host needs them. `None` where compressing does not pay.
    compressed: OnceLock<Box<[OnceLock<Option<Bytes>>]>>,
    listeners: Mutex<Vec<Weak<DropListener>>>,
}

impl SendingCache {
    pub(crate) fn new(plan_len: usize) -> Self {
        Self {
            plan_len,
            digest: OnceLock::new(),
            compressed: OnceLock::new(),
            listeners: Mutex::default(),
        }
    }

    /// The plan's digest, which only the first call computes.
    pub(crate) fn digest(&self, compute: impl FnOnce() -> Digest) -> Digest {
        *self.digest.get_or_init(compute)
    }

    /// One of the plan's `count` chunks as `compress` made it, the first time that it was asked for.
    pub(crate) fn compressed(
        &self,
        number: u32,
        count: u32,
        compress: impl FnOnce() -> Option<Bytes>,
    ) -> Option<Bytes> {
        let chunks = self
            .compressed
            .get_or_init(|| (0..count).map(|_| OnceLock::new()).collect());
        chunks.get(number as usize)?.get_or_init(compress).clone()
    }

    /// Asks for word of the plan's drop. False if `listener` has asked before.
    pub(crate) fn notify_on_drop(&self, listener: &Arc<DropListener>) -> bool {
        let listener = Arc::downgrade(listener);
        let mut listeners = unpoisoned(self.listeners.lock());
        if listeners.iter().any(|other| other.ptr_eq(&listener)) {
            return false;
        }

        listeners.retain(|other| other.strong_count() != 0);
        listeners.push(listener);
        true
    }
}

impl Drop for SendingCache {
    fn drop(&mut self) {
        let Some(digest) = self.digest.get() else {
            return;
        };
        let listeners = unpoisoned(self.listeners.get_mut());
        for listener in listeners.iter().filter_map(Weak::upgrade) {
            if listener.sender.send(*digest).is_ok() && self.plan_len >= listener.wakes_from_bytes {
                listener.waker.wake_by_ref();
            }
        }
    }
}
