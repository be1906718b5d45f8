//! A value that is shared once, and that any number of plans and rounds can name.

use std::fmt;
#[cfg(feature = "dispatch")]
use std::sync::Arc;

use super::StageId;
#[cfg(feature = "dispatch")]
use super::{Digest, Payload, Tag, sending::SendingCache};
use crate::Error;
#[cfg(feature = "dispatch")]
use crate::Result;
use crate::error::error;

/// What a task asks for a broadcast by. It is random, so put it in the stage or the parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BroadcastId(pub u64);

impl BroadcastId {
    /// The id is the start of the broadcast's key.
    pub(crate) fn of(digest: &[u8; 32]) -> Self {
        Self(u64::from_be_bytes(digest.as_chunks().0[0]))
    }

    /// The error for a task of `stage` that asks for it in vain.
    pub(crate) fn not_named_for(self, stage: StageId) -> Error {
        error!(
            NotFound,
            "stage {stage} has no broadcast {self}; name it for that stage in the plan or the round"
        )
    }
}

impl fmt::Display for BroadcastId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// Where a broadcast's bytes are in the coordinator: on its heap, or in its host's store.
#[cfg(feature = "dispatch")]
pub(crate) trait BroadcastMemory: Send + Sync {
    /// Always the same bytes, or `Forked`.
    fn bytes(&self) -> Result<&[u8]>;
}

/// A value that each host gets once, however many plans and rounds name it. Clones share it.
///
/// [`Coordinator::broadcast`](crate::Coordinator::broadcast) makes one. It goes only to hosts that run
/// a stage for which a [plan](crate::PlanBuilder::broadcast) or a [round](crate::Round::broadcast) names
/// it. They keep it until the last clone is dropped or the coordinator ends, and then until its last
/// view is. A host that is short of room evicts it, and asks for it again when it is next needed.
/// A round's tasks start on a host when all the broadcasts that the round needs there have come.
///
/// ```
/// # use plancast::{BroadcastId, Plan, Round};
/// # #[cfg(feature = "net")] {
/// # mod doc { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/setup.rs")); }
/// # let cluster = doc::Cluster::start()?;
/// # let timeout = std::time::Duration::from_secs(30);
/// # let doc::Cluster { ref store, ref coordinator, host, .. } = cluster;
/// # let mut inbox = store.inbox(4)?;
/// let nations = coordinator.broadcast("25 nations")?;
///
/// let mut plan = Plan::builder();
/// let join = plan.stage(&nations.id().0.to_le_bytes())?;
/// plan.broadcast(join, &nations);
/// let round = Round::new(coordinator.key(7, 1, 0)).place(join, host, [4]);
/// let query = coordinator.dispatch(&plan.build()?, round, timeout)?;
///
/// // In the worker:
/// let task = inbox.next(timeout)?;
/// let id = BroadcastId(u64::from_le_bytes(task.payload()?.bytes().try_into()?));
/// let view = task.broadcast(id)?;
/// task.succeed(b"")?;
///
/// // The view outlives the task.
/// assert_eq!(view.bytes()?, b"25 nations");
/// # query.wait()?;
/// # }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[cfg(feature = "dispatch")]
#[derive(Clone)]
pub struct Broadcast(pub(crate) Arc<BroadcastValue>);

#[cfg(feature = "dispatch")]
pub(crate) struct BroadcastValue {
    /// Random, since hashing would cost several times the copy. It stands in for a plan's digest.
    pub(crate) digest: Digest,
    pub(crate) tag: Tag,
    len: usize,
    pub(crate) memory: Box<dyn BroadcastMemory>,
    pub(crate) sending: SendingCache,
}

#[cfg(feature = "dispatch")]
impl Broadcast {
    /// Unless the bytes are opaque, they must be aligned for their type.
    pub(crate) fn new(
        digest: Digest,
        tag: Tag,
        memory: impl BroadcastMemory + 'static,
    ) -> Result<Self> {
        let len = memory.bytes()?.len();
        let sending = SendingCache::new(len);
        sending.digest(|| digest);

        Ok(Self(Arc::new(BroadcastValue {
            digest,
            tag,
            len,
            memory: Box::new(memory),
            sending,
        })))
    }

    /// What tasks [ask for it](crate::Task::broadcast) by.
    pub fn id(&self) -> BroadcastId {
        BroadcastId::of(&self.0.digest)
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.0.len
    }

    /// The value, in place.
    ///
    /// # Errors
    /// `Forked` in a child process, if the value is in a store.
    pub fn payload(&self) -> Result<Payload<'_>> {
        Ok(Payload {
            bytes: self.0.memory.bytes()?,
            tag: self.0.tag,
        })
    }
}

#[cfg(feature = "dispatch")]
impl fmt::Debug for Broadcast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Broadcast({}, {} bytes)", self.id(), self.size())
    }
}

/// The broadcasts that some stages read.
#[cfg(feature = "dispatch")]
#[derive(Clone, Debug, Default)]
pub(crate) struct StageBroadcasts(std::collections::BTreeMap<(StageId, BroadcastId), Broadcast>);

#[cfg(feature = "dispatch")]
impl StageBroadcasts {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn insert(&mut self, stage: StageId, broadcast: &Broadcast) {
        self.0.insert((stage, broadcast.id()), broadcast.clone());
    }

    /// In the order of their stages, and then of their ids.
    pub(crate) fn iter(&self) -> impl DoubleEndedIterator<Item = (StageId, &Broadcast)> {
        self.0.iter().map(|((stage, _), it)| (*stage, it))
    }

    pub(crate) fn of(&self, stage: StageId) -> impl Iterator<Item = &Broadcast> {
        let all = (stage, BroadcastId(0))..=(stage, BroadcastId(u64::MAX));
        self.0.range(all).map(|(_, it)| it)
    }
}
