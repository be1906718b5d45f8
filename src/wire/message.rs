//! The control messages. They are protobuf, so fields can be added without a new version; a field's
//! number and meaning never change. `docs/protocol.md` describes the conversation.

use std::time::Duration;

use bytes::Bytes;

use crate::mailbox::Locations;
use crate::{Deadline, Error, ErrorKind, Key};

/// The protocol versions that this build speaks.
pub(crate) const VERSIONS: Hello = Hello {
    oldest: 1,
    newest: 1,
};

#[derive(Clone, prost::Message)]
pub(crate) struct Message {
    #[prost(oneof = "Body", tags = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12")]
    pub(crate) body: Option<Body>,
    /// Goes with a query's first `Start` to each host. Protobuf merges concatenated messages, so
    /// this part is encoded once and appended to every host's.
    #[prost(message, optional, tag = "15")]
    pub(crate) common: Option<Common>,
}

#[derive(Clone, prost::Oneof)]
pub(crate) enum Body {
    // From the coordinator.
    #[prost(message, tag = "1")]
    Hello(Hello),
    #[prost(message, tag = "2")]
    Start(Start),
    #[prost(message, tag = "3")]
    Stop(Stop),
    #[prost(message, tag = "4")]
    Renew(Renew),
    /// Ends the lease on the plan with this id.
    #[prost(uint64, tag = "5")]
    Forget(u64),
    #[prost(message, tag = "6")]
    CancelKey(Cancel),
    #[prost(message, tag = "7")]
    EndSession(Cancel),
    /// From either side. The writer answers it once it has let go of everything.
    #[prost(message, tag = "8")]
    Goodbye(()),
    // From the writer.
    /// The version to speak.
    #[prost(uint32, tag = "9")]
    Welcome(u32),
    /// Why the writer is closing the connection.
    #[prost(message, tag = "10")]
    Refuse(Problem),
    /// Asks for the plan with this id, from its first chunk.
    #[prost(uint64, tag = "11")]
    Want(u64),
    #[prost(message, tag = "12")]
    Report(Report),
}

#[derive(Clone, Copy, prost::Message)]
pub(crate) struct Hello {
    #[prost(uint32, tag = "1")]
    pub(crate) oldest: u32,
    #[prost(uint32, tag = "2")]
    pub(crate) newest: u32,
}

/// Publishes a round for keyed readers, or starts one group's tasks. With neither, it only has the
/// host get the plan, ready for a later group.
#[derive(Clone, prost::Message)]
pub(crate) struct Start {
    /// The coordinator's number for the query. It is never reused, so nothing stale can match it.
    #[prost(uint64, tag = "1")]
    pub(crate) query: u64,
    /// Absent for keyed readers.
    #[prost(uint32, optional, tag = "2")]
    pub(crate) group: Option<u32>,
    #[prost(message, repeated, tag = "3")]
    pub(crate) tasks: Vec<Task>,
    #[prost(message, optional, tag = "4")]
    pub(crate) readers: Option<Readers>,
    /// This host's position among the round's hosts.
    #[prost(uint32, tag = "5")]
    pub(crate) host: u32,
    /// The plan's chunks follow unasked.
    #[prost(bool, tag = "6")]
    pub(crate) plan_follows: bool,
    /// Absent for no deadline. Hosts share no clock.
    #[prost(uint64, optional, tag = "7")]
    pub(crate) remaining_us: Option<u64>,
}

#[derive(Clone, prost::Message)]
pub(crate) struct Common {
    #[prost(message, required, tag = "1")]
    pub(crate) key: WireKey,
    #[prost(uint64, tag = "2")]
    pub(crate) plan: u64,
    /// The plan's BLAKE3 hash.
    #[prost(bytes = "vec", tag = "3")]
    pub(crate) digest: Vec<u8>,
    #[prost(uint64, tag = "4")]
    pub(crate) plan_len: u64,
    #[prost(message, required, tag = "5")]
    pub(crate) params: Blob,
    #[prost(message, required, tag = "6")]
    pub(crate) context: Blob,
    /// Each placed stage, followed by its number of workers.
    #[prost(uint32, repeated, tag = "7")]
    pub(crate) widths: Vec<u32>,
    #[prost(bool, tag = "8")]
    pub(crate) queue: bool,
    #[prost(bool, tag = "9")]
    pub(crate) wait_for_space: bool,
    #[prost(message, optional, tag = "10")]
    pub(crate) mailboxes: Option<Mailboxes>,
}

#[derive(Clone, Copy, prost::Message)]
pub(crate) struct WireKey {
    #[prost(fixed64, tag = "1")]
    origin: u64,
    #[prost(uint64, tag = "2")]
    session: u64,
    #[prost(uint64, tag = "3")]
    query: u64,
    #[prost(uint32, tag = "4")]
    round: u32,
}

impl WireKey {
    /// `None` for a digest.
    pub(crate) fn new(key: Key) -> Option<Self> {
        key.parts().map(|(origin, session, query, round)| Self {
            origin,
            session,
            query,
            round,
        })
    }

    pub(crate) fn get(self) -> Key {
        Key::new(self.session, self.query, self.round).with_origin(self.origin)
    }

    pub(crate) fn session(self) -> crate::Session {
        crate::Session::new(self.session).with_origin(self.origin)
    }
}

/// A payload.
#[derive(Clone, prost::Message)]
pub(crate) struct Blob {
    #[prost(bytes = "bytes", tag = "1")]
    bytes: Bytes,
    #[prost(fixed64, tag = "2")]
    tag: u64,
}

impl Blob {
    pub(crate) fn new(payload: crate::Payload<'_>) -> Self {
        Self {
            bytes: Bytes::copy_from_slice(payload.bytes),
            tag: payload.tag.0,
        }
    }

    pub(crate) fn get(&self) -> crate::Payload<'_> {
        crate::Payload {
            bytes: &self.bytes,
            tag: crate::plan::Tag(self.tag),
        }
    }
}

#[derive(Clone, prost::Message)]
pub(crate) struct Mailboxes {
    #[prost(fixed64, tag = "1")]
    pub(crate) ticket: u64,
    #[prost(uint64, tag = "2")]
    pub(crate) quota: u64,
    #[prost(string, repeated, tag = "3")]
    pub(crate) addresses: Vec<String>,
}

impl Mailboxes {
    pub(crate) fn locate(self, host: u32, dir: std::path::PathBuf) -> Locations {
        Locations {
            ticket: self.ticket,
            quota: self.quota,
            host,
            dir,
            addresses: self.addresses,
        }
    }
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
    /// Mailbox handles.
    #[prost(bytes = "vec", tag = "5")]
    pub(crate) inputs: Vec<u8>,
}

/// A `Keep`.
#[derive(Clone, prost::Message)]
pub(crate) struct Readers {
    #[prost(uint32, tag = "1")]
    pub(crate) claims: u32,
    #[prost(uint32, repeated, tag = "2")]
    pub(crate) names: Vec<u32>,
    #[prost(bool, tag = "3")]
    pub(crate) leased: bool,
    #[prost(uint64, optional, tag = "4")]
    pub(crate) ttl_us: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub(crate) enum How {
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
    #[prost(enumeration = "How", tag = "2")]
    pub(crate) how: i32,
    #[prost(string, tag = "3")]
    pub(crate) reason: String,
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

/// News of one `Start`.
#[derive(Clone, prost::Message)]
pub(crate) struct Report {
    #[prost(uint64, tag = "1")]
    pub(crate) query: u64,
    #[prost(uint32, optional, tag = "2")]
    pub(crate) group: Option<u32>,
    #[prost(message, repeated, tag = "3")]
    pub(crate) endings: Vec<TaskEnding>,
    /// Nothing more will come for this group; for keyed readers, the round is published.
    #[prost(bool, tag = "4")]
    pub(crate) is_last: bool,
    /// Fails the query.
    #[prost(message, optional, tag = "5")]
    pub(crate) problem: Option<Problem>,
    /// What the query is waiting for, to be quoted if its deadline passes. Empty when that is over.
    #[prost(string, optional, tag = "6")]
    pub(crate) delay: Option<String>,
}

#[derive(Clone, prost::Message)]
pub(crate) struct TaskEnding {
    /// The task's position in its `Start`.
    #[prost(uint32, tag = "1")]
    pub(crate) position: u32,
    /// An outcome record, as the worker wrote it.
    #[prost(bytes = "vec", tag = "2")]
    pub(crate) record: Vec<u8>,
}

#[derive(Clone, prost::Message)]
pub(crate) struct Problem {
    #[prost(uint32, tag = "1")]
    kind: u32,
    #[prost(string, tag = "2")]
    message: String,
}

impl From<&Error> for Problem {
    fn from(error: &Error) -> Self {
        Self {
            kind: error.kind() as u32,
            message: error.to_string(),
        }
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self::new(ErrorKind::from_number(problem.kind), problem.message)
    }
}

pub(crate) fn micros(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}

pub(crate) fn deadline_in(remaining_us: Option<u64>) -> Deadline {
    remaining_us.map_or(Deadline::NEVER, |left| Duration::from_micros(left).into())
}
