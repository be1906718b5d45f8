//! What sending a plan needs, worked out once however many hosts and coordinators there are.

use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::task::Waker;

use bytes::Bytes;

use super::frame::{CHUNK_BYTES, Kind};
use crate::Plan;
use crate::sys::sync::unpoisoned;

pub(crate) type Digest = [u8; 32];

/// Below this, compressing takes longer than it saves on a cluster's network.
const COMPRESS_FROM_BYTES: usize = 256 << 10;

/// How a coordinator hears that a plan has been dropped. It takes no lock of the coordinator's,
/// since the last clone can go anywhere, also under that lock.
#[derive(Debug)]
pub(crate) struct DropListener {
    pub(crate) sender: Sender<Digest>,
    pub(crate) waker: Waker,
}

/// Lives inside the plan, and so is dropped with its last clone.
struct Derived {
    digest: Digest,
    /// Filled chunk by chunk as the first host needs them. `None` where it does not pay.
    compressed: Box<[OnceLock<Option<Bytes>>]>,
    listeners: Mutex<Vec<Weak<DropListener>>>,
}

impl Drop for Derived {
    fn drop(&mut self) {
        for listener in unpoisoned(self.listeners.get_mut())
            .iter()
            .filter_map(Weak::upgrade)
        {
            if listener.sender.send(self.digest).is_ok() {
                listener.waker.wake_by_ref();
            }
        }
    }
}

#[derive(Clone)]
pub(crate) struct WirePlan {
    pub(crate) plan: Plan,
    derived: Arc<Derived>,
    /// Whether making this value did the hashing.
    pub(crate) hashed_now: bool,
}

impl AsRef<[u8]> for WirePlan {
    fn as_ref(&self) -> &[u8] {
        &self.plan.0.bytes
    }
}

impl WirePlan {
    /// Hashes the plan unless that has been done, so call it outside any lock.
    pub(crate) fn new(plan: &Plan) -> Self {
        let mut hashed_now = false;
        let derived = plan.0.derived.get_or_init(|| {
            hashed_now = true;
            let chunks = if plan.size() < COMPRESS_FROM_BYTES {
                0
            } else {
                plan.size().div_ceil(CHUNK_BYTES)
            };
            Arc::new(Derived {
                digest: blake3::hash(&plan.0.bytes).into(),
                compressed: (0..chunks).map(|_| OnceLock::new()).collect(),
                listeners: Mutex::default(),
            })
        });
        let derived = Arc::clone(derived)
            .downcast()
            .expect("only this function fills the cell");
        Self {
            plan: plan.clone(),
            derived,
            hashed_now,
        }
    }

    pub(crate) fn digest(&self) -> Digest {
        self.derived.digest
    }

    pub(crate) fn chunks(&self) -> u32 {
        self.plan.size().div_ceil(CHUNK_BYTES) as u32
    }

    /// Asks for word of this plan's drop. False if `listener` has asked before.
    pub(crate) fn notify_on_drop(&self, listener: &Arc<DropListener>) -> bool {
        let (mut listeners, listener) = (
            unpoisoned(self.derived.listeners.lock()),
            Arc::downgrade(listener),
        );
        listeners.retain(|other| other.strong_count() != 0);
        let is_new = !listeners.iter().any(|other| other.ptr_eq(&listener));
        listeners.extend(is_new.then_some(listener));
        is_new
    }

    /// One chunk, sharing the plan's memory. `compressions` counts the work that this call does.
    pub(crate) fn chunk(
        &self,
        number: u32,
        compress: bool,
        compressions: &mut u64,
    ) -> (Kind, Bytes) {
        let start = number as usize * CHUNK_BYTES;
        let range = start..self.plan.size().min(start + CHUNK_BYTES);
        let compressed = self
            .derived
            .compressed
            .get(number as usize)
            .filter(|_| compress)
            .and_then(|cell| {
                let squeeze = || {
                    *compressions += 1;
                    let packed = lz4_flex::block::compress(&self.as_ref()[range.clone()]);
                    (packed.len() <= range.len() / 8 * 7).then(|| Bytes::copy_from_slice(&packed))
                };
                cell.get_or_init(squeeze).clone()
            });
        match compressed {
            Some(packed) => (Kind::Lz4Chunk, packed),
            None => (Kind::Chunk, Bytes::from_owner(self.clone()).slice(range)),
        }
    }
}
