//! What is asked of a writer.

use std::time::Duration;

use bytes::Bytes;

use super::values::{Blob, WireKey};
use crate::Keep;

/// The most broadcasts that a query can have on one host.
pub(crate) const MAX_BROADCASTS: usize = 1024;

/// Opens a conversation. Its first two fields never change, so that any two releases can tell each
/// other which versions have met.
#[derive(Clone, Copy, prost::Message)]
pub(crate) struct Hello {
    #[prost(uint32, tag = "1")]
    pub(crate) oldest: u32,
    #[prost(uint32, tag = "2")]
    pub(crate) newest: u32,
    /// The coordinator's random number. It orders gangs of equal rank.
    #[prost(fixed64, tag = "3")]
    pub(crate) origin: u64,
    /// Whoever gets chunks on this connection says so with `Received`.
    #[prost(bool, tag = "4")]
    pub(crate) has_receipts: bool,
    /// The sender is another writer, which only pulls plans.
    #[prost(bool, tag = "5")]
    pub(crate) is_puller: bool,
}

/// Makes a query known to a host, which then gets its plan.
#[derive(Clone, prost::Message)]
pub(crate) struct Open {
    /// The coordinator's number for the query. No other has it, so nothing stale can match it.
    #[prost(uint64, tag = "1")]
    pub(crate) query: u64,
    /// Protobuf merges concatenated messages, so this is encoded once and appended to every host's.
    #[prost(message, optional, boxed, tag = "2")]
    pub(crate) common: Option<Box<Common>>,
    /// Absent for no deadline.
    #[prost(uint64, optional, tag = "3")]
    pub(crate) remaining_us: Option<u64>,
    /// The plan's chunks follow unasked.
    #[prost(bool, tag = "4")]
    pub(crate) plan_follows: bool,
    #[prost(message, optional, boxed, tag = "5")]
    pub(crate) plan_source: Option<Box<PlanSource>>,
    /// The most tasks of the query that must run at once on this host.
    #[prost(uint32, tag = "6")]
    pub(crate) widest: u32,
    /// The most that it will have on this host at once, running or queued.
    #[prost(uint64, tag = "7")]
    pub(crate) tasks: u64,
    /// The length of those tasks' own parameters.
    #[prost(uint64, tag = "8")]
    pub(crate) task_bytes: u64,
    /// Names the directory of its mailboxes on this host. Only its own processes learn it.
    #[prost(fixed64, tag = "9")]
    pub(crate) ticket: u64,
    /// Asks for `Opened`.
    #[prost(bool, tag = "10")]
    pub(crate) wants_answer: bool,
    /// The broadcasts that its tasks on this host can read.
    #[prost(message, repeated, tag = "11")]
    pub(crate) broadcasts: Vec<BroadcastOffer>,
}

/// A broadcast that a host is to have. It is leased, asked for and passed on as a plan is.
#[derive(Clone, prost::Message)]
pub(crate) struct BroadcastOffer {
    /// What its chunks and `Forget` call it. No plan has the same id.
    #[prost(uint64, tag = "1")]
    pub(crate) id: u64,
    /// The random name that it has in place of a hash.
    #[prost(bytes = "bytes", tag = "2")]
    pub(crate) digest: Bytes,
    #[prost(uint64, tag = "3")]
    pub(crate) len: u64,
    /// The type of its bytes.
    #[prost(fixed64, tag = "4")]
    pub(crate) tag: u64,
    /// Its chunks follow unasked.
    #[prost(bool, tag = "5")]
    pub(crate) follows: bool,
    #[prost(message, optional, boxed, tag = "6")]
    pub(crate) source: Option<Box<PlanSource>>,
}

/// What all of a query's hosts are told alike.
#[derive(Clone, prost::Message)]
pub(crate) struct Common {
    #[prost(message, required, tag = "1")]
    pub(crate) key: WireKey,
    #[prost(uint64, tag = "2")]
    pub(crate) plan: u64,
    /// The plan's BLAKE3 hash.
    #[prost(bytes = "bytes", tag = "3")]
    pub(crate) digest: Bytes,
    #[prost(uint64, tag = "4")]
    pub(crate) plan_len: u64,
    #[prost(message, required, tag = "5")]
    pub(crate) params: Blob,
    #[prost(message, required, tag = "6")]
    pub(crate) context: Blob,
    /// Each stage in ascending order, followed by its number of tasks.
    #[prost(uint32, repeated, tag = "7")]
    pub(crate) widths: Vec<u32>,
    #[prost(bool, tag = "8")]
    pub(crate) queue: bool,
    #[prost(bool, tag = "9")]
    pub(crate) wait_for_space: bool,
    #[prost(message, optional, tag = "10")]
    pub(crate) mailboxes: Option<Mailboxes>,
    #[prost(uint64, optional, tag = "11")]
    pub(crate) job: Option<u64>,
    #[prost(uint64, optional, tag = "12")]
    pub(crate) absent_timeout_us: Option<u64>,
    /// Each task's ending is wanted at once.
    #[prost(bool, tag = "13")]
    pub(crate) is_eager: bool,
    /// If this connection or this writer is lost, the query may be opened again under its key.
    #[prost(bool, tag = "14")]
    pub(crate) may_resume: bool,
    /// Which stage reads which broadcast, as the round's section has it.
    #[prost(bytes = "bytes", tag = "15")]
    pub(crate) broadcast_table: Bytes,
}

#[derive(Clone, prost::Message)]
pub(crate) struct Mailboxes {
    #[prost(uint64, tag = "1")]
    pub(crate) quota: u64,
    /// Producer and consumer of each edge whose files outlive the query, until a `Discard`.
    #[prost(uint32, repeated, tag = "2")]
    pub(crate) kept: Vec<u32>,
    /// How long a fetch bears a host's silence.
    #[prost(uint64, tag = "3")]
    pub(crate) peer_timeout_ms: u64,
}

/// Publishes a query's round under its key.
#[derive(Clone, prost::Message)]
pub(crate) struct Publish {
    #[prost(uint64, tag = "1")]
    pub(crate) query: u64,
    #[prost(message, required, tag = "2")]
    pub(crate) readers: Readers,
}

/// Inputs that several tasks read. The host keeps them while the query is open.
#[derive(Clone, prost::Message)]
pub(crate) struct List {
    #[prost(uint64, tag = "1")]
    pub(crate) query: u64,
    #[prost(uint32, tag = "2")]
    pub(crate) id: u32,
    /// An encoded `PieceList`.
    #[prost(bytes = "bytes", tag = "3")]
    pub(crate) bytes: Bytes,
}

/// Starts or queues some of a query's tasks.
#[derive(Clone, prost::Message)]
pub(crate) struct Tasks {
    #[prost(uint64, tag = "1")]
    pub(crate) query: u64,
    /// The id of the first, from which the others count on. Each sending of a task has a new one.
    #[prost(uint32, tag = "2")]
    pub(crate) first: u32,
    #[prost(message, repeated, tag = "3")]
    pub(crate) tasks: Vec<Task>,
    #[prost(message, repeated, tag = "4")]
    pub(crate) pools: Vec<Pool>,
    #[prost(message, optional, tag = "5")]
    pub(crate) gang: Option<Gang>,
    /// No more will follow, and the writer may release the query once its tasks have ended.
    #[prost(bool, tag = "6")]
    pub(crate) is_final: bool,
}

#[derive(Clone, prost::Message)]
pub(crate) struct Task {
    #[prost(uint32, tag = "1")]
    pub(crate) stage: u32,
    #[prost(uint32, tag = "2")]
    pub(crate) index: u32,
    #[prost(uint32, tag = "3")]
    pub(crate) worker: u32,
    #[prost(message, optional, tag = "4")]
    pub(crate) bytes: Option<Blob>,
    /// An encoded `Inputs`.
    #[prost(bytes = "bytes", tag = "5")]
    pub(crate) inputs: Bytes,
    /// A position in the message's pools, in place of `worker`.
    #[prost(uint32, optional, tag = "6")]
    pub(crate) pool: Option<u32>,
    #[prost(uint32, tag = "7")]
    pub(crate) attempt: u32,
    /// The ids of the `List`s that it reads.
    #[prost(uint32, repeated, tag = "8")]
    pub(crate) lists: Vec<u32>,
    /// Workers that have failed it. They get it again only if the rest of its pool is absent.
    #[prost(uint32, repeated, tag = "9")]
    pub(crate) avoid: Vec<u32>,
}

/// Workers of which any may take a task.
#[derive(Clone, prost::Message)]
pub(crate) struct Pool {
    #[prost(uint32, repeated, tag = "1")]
    pub(crate) workers: Vec<u32>,
    /// The pool goes on to other hosts, so it is for the coordinator to act on absent workers.
    #[prost(bool, tag = "2")]
    pub(crate) is_movable: bool,
}

/// Says that a message's tasks queue, and stream to each other. A host's share of one gang comes in
/// consecutive messages, which hold nothing else.
#[derive(Clone, Copy, prost::Message)]
pub(crate) struct Gang {
    /// Sets it apart from the query's other gangs.
    #[prost(uint32, tag = "1")]
    pub(crate) number: u32,
    /// How many tasks it has on this host.
    #[prost(uint32, tag = "2")]
    pub(crate) tasks: u32,
    /// Its place among the gangs of all coordinators. With one, workers are only set aside until `Go`.
    #[prost(uint64, optional, tag = "3")]
    pub(crate) rank: Option<u64>,
}

/// Asks for those of these tasks back that no worker has taken.
#[derive(Clone, prost::Message)]
pub(crate) struct Withdraw {
    #[prost(uint64, tag = "1")]
    pub(crate) query: u64,
    #[prost(uint32, repeated, tag = "2")]
    pub(crate) tasks: Vec<u32>,
}

/// A [`Keep`].
#[derive(Clone, prost::Message)]
pub(crate) struct Readers {
    #[prost(uint32, tag = "1")]
    claims: u32,
    #[prost(uint32, repeated, tag = "2")]
    names: Vec<u32>,
    #[prost(bool, tag = "3")]
    leased: bool,
    #[prost(uint64, optional, tag = "4")]
    ttl_us: Option<u64>,
}

impl From<&Keep> for Readers {
    fn from(keep: &Keep) -> Self {
        let micros = |ttl: Duration| ttl.as_micros().try_into().unwrap_or(u64::MAX);
        Self {
            claims: keep.claims,
            names: keep.names.clone(),
            leased: keep.is_lease(),
            ttl_us: keep.ttl.map(micros),
        }
    }
}

impl From<Readers> for Keep {
    fn from(readers: Readers) -> Self {
        let keep = match readers {
            Readers { leased: true, .. } => Self::lease(),
            Readers { claims: 0, .. } => Self::named(readers.names),
            Readers { claims, .. } => Self::claims(claims),
        };
        match readers.ttl_us {
            Some(ttl) => keep.ttl(Duration::from_micros(ttl)),
            None => keep,
        }
    }
}

/// Another writer that is getting the same plan.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct PlanSource {
    /// As `host:port`. Its certificate has this name.
    #[prost(string, tag = "1")]
    pub(crate) address: String,
    /// What that resolves to, as `ip:port`, so that a writer needs no name server.
    #[prost(string, tag = "2")]
    pub(crate) resolved: String,
    /// How long it may send nothing before the coordinator is asked instead.
    #[prost(uint64, tag = "3")]
    pub(crate) timeout_us: u64,
}

/// Asks another writer for a plan's chunks, as it gets them.
#[derive(Clone, prost::Message)]
pub(crate) struct Pull {
    /// The id that the chunks are to carry.
    #[prost(uint64, tag = "1")]
    pub(crate) plan: u64,
    #[prost(bytes = "bytes", tag = "2")]
    pub(crate) digest: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub(crate) enum StopMode {
    Cancel = 0,
    Fail = 1,
    /// Stops the workers but keeps the query, whose outcomes are still reported.
    Finish = 2,
    /// The query has succeeded. Keyed readers keep their claims.
    Release = 3,
}

#[derive(Clone, prost::Message)]
pub(crate) struct Stop {
    #[prost(uint64, tag = "1")]
    pub(crate) query: u64,
    #[prost(enumeration = "StopMode", tag = "2")]
    pub(crate) mode: i32,
    #[prost(string, tag = "3")]
    pub(crate) reason: String,
    /// For a writer that has released the query by itself, so that late readers learn the cause.
    #[prost(message, optional, tag = "4")]
    pub(crate) key: Option<WireKey>,
}

#[derive(Clone, Copy, prost::Message)]
pub(crate) struct Renew {
    #[prost(uint64, tag = "1")]
    pub(crate) query: u64,
    #[prost(uint64, optional, tag = "2")]
    pub(crate) remaining_us: Option<u64>,
}

#[derive(Clone, prost::Message)]
pub(crate) struct Cancel {
    #[prost(message, required, tag = "1")]
    pub(crate) key: WireKey,
    #[prost(string, tag = "2")]
    pub(crate) reason: String,
}

/// Nobody will read these files any more.
#[derive(Clone, prost::Message)]
pub(crate) struct Discard {
    #[prost(fixed64, tag = "1")]
    pub(crate) ticket: u64,
    #[prost(uint32, tag = "2")]
    pub(crate) from: u32,
    #[prost(uint32, tag = "3")]
    pub(crate) to: u32,
    /// The producer of each file, followed by its attempt. None stands for the whole edge.
    #[prost(uint32, repeated, tag = "4")]
    pub(crate) outputs: Vec<u32>,
}
