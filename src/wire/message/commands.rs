//! What is asked of a writer.

use std::time::Duration;

use bytes::Bytes;

use super::values::{Blob, WireKey};
use crate::Keep;

#[derive(Clone, Copy, prost::Message)]
pub(crate) struct Hello {
    #[prost(uint32, tag = "1")]
    pub(crate) oldest: u32,
    #[prost(uint32, tag = "2")]
    pub(crate) newest: u32,
}

/// Publishes a round for keyed readers, or starts some tasks. With neither, it only has the host
/// get the plan, ready for later tasks.
#[derive(Clone, prost::Message)]
pub(crate) struct Start {
    /// The coordinator's number for the query. It is never reused, so nothing stale can match it.
    #[prost(uint64, tag = "1")]
    pub(crate) query: u64,
    /// A number for these tasks that no other `Start` of the query has. Absent for keyed readers.
    #[prost(uint32, optional, tag = "2")]
    pub(crate) part: Option<u32>,
    #[prost(message, repeated, tag = "3")]
    pub(crate) tasks: Vec<Task>,
    #[prost(message, optional, tag = "4")]
    pub(crate) readers: Option<Readers>,
    /// This host's position among the round's addresses.
    #[prost(uint32, tag = "5")]
    pub(crate) host: u32,
    /// The plan's chunks follow unasked.
    #[prost(bool, tag = "6")]
    pub(crate) plan_follows: bool,
    /// Absent for no deadline.
    #[prost(uint64, optional, tag = "7")]
    pub(crate) remaining_us: Option<u64>,
    /// No other will follow, and the writer may release the query once its tasks have ended.
    #[prost(bool, tag = "8")]
    pub(crate) is_final: bool,
    #[prost(message, repeated, tag = "9")]
    pub(crate) pools: Vec<Pool>,
    /// The encoded `Sources` of these tasks' inputs.
    #[prost(bytes = "bytes", tag = "10")]
    pub(crate) sources: Bytes,
    /// If there are any, they replace those of `Mailboxes`.
    #[prost(string, repeated, tag = "11")]
    pub(crate) addresses: Vec<String>,
    /// The most tasks of the query, now or later, that must run at once on this host.
    #[prost(uint32, tag = "12")]
    pub(crate) widest: u32,
    #[prost(message, optional, boxed, tag = "13")]
    pub(crate) plan_source: Option<Box<PlanSource>>,
}

/// What all of a query's hosts are told once.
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
    /// Tasks' inputs are in mailbox format 2, and their outputs and outcomes may be.
    #[prost(bool, tag = "11")]
    pub(crate) is_v2: bool,
    #[prost(uint64, optional, tag = "12")]
    pub(crate) job: Option<u64>,
    #[prost(uint64, optional, tag = "13")]
    pub(crate) absent_timeout_us: Option<u64>,
}

#[derive(Clone, prost::Message)]
pub(crate) struct Mailboxes {
    #[prost(fixed64, tag = "1")]
    pub(crate) ticket: u64,
    #[prost(uint64, tag = "2")]
    pub(crate) quota: u64,
    #[prost(string, repeated, tag = "3")]
    pub(crate) addresses: Vec<String>,
    /// Producer and consumer of each edge whose files outlive the query, until a `Discard`.
    #[prost(uint32, repeated, tag = "4")]
    pub(crate) kept: Vec<u32>,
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
    /// Mailbox handles, or an encoded `Inputs` in format 2.
    #[prost(bytes = "bytes", tag = "5")]
    pub(crate) inputs: Bytes,
    /// A position in the `Start`'s pools, in place of `worker`.
    #[prost(uint32, optional, tag = "6")]
    pub(crate) pool: Option<u32>,
    #[prost(uint32, tag = "7")]
    pub(crate) attempt: u32,
}

/// Workers of which any may take a task.
#[derive(Clone, prost::Message)]
pub(crate) struct Pool {
    #[prost(uint32, repeated, tag = "1")]
    pub(crate) workers: Vec<u32>,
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

/// Nobody will read the files of this edge any more.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, prost::Message)]
pub(crate) struct Discard {
    #[prost(fixed64, tag = "1")]
    pub(crate) ticket: u64,
    #[prost(uint32, tag = "2")]
    pub(crate) from: u32,
    #[prost(uint32, tag = "3")]
    pub(crate) to: u32,
}
