//! The control messages. They are protobuf: `proto/plancast.proto` specifies them, and a test holds
//! the two together.

mod commands;
mod reports;
mod values;

use bytes::{Buf, Bytes};
use prost::Message as _;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use crate::Result;
use crate::error::error;
pub(crate) use commands::*;
pub(crate) use reports::*;
pub(crate) use values::*;

const VERSION: u32 = crate::WIRE_VERSION as u32;

/// The most tasks, endings and pools in one message. Each takes two bytes on the wire,
/// but a hundred once it is decoded.
const MAX_ITEMS: usize = 1 << 17;

#[derive(Clone, prost::Message)]
pub(crate) struct Message {
    /// Number 16 stays free, since the greeting of version 1 has a field there.
    #[prost(
        oneof = "Body",
        tags = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 17, 18, 19, 20, 21, 22, \
                23, 24, 25, 27, 28, 29, 30, 31, 32, 33, 34, 35, 36, 37, 38, 39, 40, 41, 42, 43"
    )]
    pub(crate) body: Option<Body>,
}

#[derive(Clone, prost::Oneof)]
pub(crate) enum Body {
    // From the coordinator. A writer that pulls plans from another also begins with `Hello`.
    #[prost(message, tag = "1")]
    Hello(Hello),
    /// The writer refuses the connection unless this is its name.
    #[prost(string, tag = "2")]
    ExpectName(String),
    #[prost(message, tag = "3")]
    Open(Open),
    #[prost(message, tag = "4")]
    Publish(Publish),
    #[prost(message, tag = "5")]
    List(List),
    #[prost(message, tag = "6")]
    Tasks(Tasks),
    #[prost(message, tag = "7")]
    Stop(Stop),
    #[prost(message, tag = "8")]
    Renew(Renew),
    #[prost(message, tag = "17")]
    Withdraw(Withdraw),
    /// From now on, each ending of the query with this number is wanted at once.
    #[prost(uint64, tag = "18")]
    Hurry(u64),
    /// Every host has set workers aside for the gang, so its tasks may start.
    #[prost(message, tag = "19")]
    Go(GangName),
    /// Answers `Recall`: the coordinator no longer counts on this host's `SetAside`.
    #[prost(message, tag = "20")]
    Yield(GangName),
    /// Ends the lease on the plan or the broadcast with this id.
    #[prost(uint64, tag = "9")]
    Forget(u64),
    #[prost(message, tag = "21")]
    CancelKey(Cancel),
    #[prost(message, tag = "22")]
    EndSession(Cancel),
    #[prost(message, tag = "23")]
    Discard(Discard),
    /// No more rounds of the job with this id will come.
    #[prost(uint64, tag = "24")]
    EndJob(u64),
    /// Asks for `Workers`, which will carry this number.
    #[prost(uint64, tag = "25")]
    AskWorkers(u64),

    // From either side.
    /// The writer answers it once it has let go of everything.
    #[prost(message, tag = "27")]
    Goodbye(()),
    /// How many bytes of chunks' bodies have arrived on this connection.
    #[prost(uint64, tag = "11")]
    Received(u64),

    // From the writer.
    /// Why the writer is closing the connection. Like `Hello`, it is the same in every version.
    #[prost(message, tag = "10")]
    Refuse(Problem),
    #[prost(message, tag = "28")]
    Welcome(Welcome),
    /// Whether this is now the writer's only coordinator.
    #[prost(bool, tag = "29")]
    Alone(bool),
    /// The writer takes no new queries, and will exit when the open ones have ended.
    #[prost(message, tag = "30")]
    Draining(()),
    #[prost(message, tag = "12")]
    Want(Want),
    /// The query with this number has been let in.
    #[prost(uint64, tag = "31")]
    Opened(u64),
    /// The query was not let in, so nothing of it has run.
    #[prost(message, tag = "32")]
    Refused(Trouble),
    /// The query starts nothing more here, and waits for its `Stop`.
    #[prost(message, tag = "33")]
    Failed(Trouble),
    /// The keyed readers of the query with this number need wait no longer.
    #[prost(uint64, tag = "13")]
    Published(u64),
    #[prost(message, tag = "15")]
    Started(Started),
    #[prost(message, tag = "14")]
    Ended(Ended),
    #[prost(message, tag = "34")]
    EndingPart(EndingPart),
    /// Answers `Withdraw` with the tasks that have been taken out of line, if there are any.
    #[prost(message, tag = "35")]
    Withdrawn(Withdraw),
    #[prost(message, tag = "36")]
    LacksRoom(Delay),
    /// The cause names a task none of whose workers has an inbox open.
    #[prost(message, tag = "37")]
    LacksWorker(Delay),
    /// The gang has all that it needs here, until `Go` or `Yield`.
    #[prost(message, tag = "38")]
    SetAside(GangName),
    /// An earlier gang needs what has been set aside for this one.
    #[prost(message, tag = "39")]
    Recall(GangName),
    #[prost(message, tag = "40")]
    Workers(Workers),
    /// The source that was named for the plan with this id did not deliver it.
    #[prost(uint64, tag = "41")]
    SourceFailed(u64),

    // From one writer to another.
    #[prost(message, tag = "42")]
    Pull(Pull),
    /// Withdraws the `Pull` with this id.
    #[prost(uint64, tag = "43")]
    EndPull(u64),
}

impl From<Body> for Message {
    fn from(body: Body) -> Self {
        Self { body: Some(body) }
    }
}

impl Body {
    /// The query that a writer's report is about. `None` for every other message.
    pub(crate) fn reported_query(&self) -> Option<u64> {
        match self {
            Self::Opened(query)
            | Self::Published(query)
            | Self::Refused(Trouble { query, .. })
            | Self::Failed(Trouble { query, .. })
            | Self::Started(Started { query, .. })
            | Self::Ended(Ended { query, .. })
            | Self::EndingPart(EndingPart { query, .. })
            | Self::Withdrawn(Withdraw { query, .. })
            | Self::LacksRoom(Delay { query, .. })
            | Self::LacksWorker(Delay { query, .. })
            | Self::SetAside(GangName { query, .. })
            | Self::Recall(GangName { query, .. }) => Some(*query),
            _ => None,
        }
    }
}

impl Hello {
    /// A greeting of this version that says nothing else.
    pub(crate) fn new() -> Self {
        Self {
            oldest: VERSION,
            newest: VERSION,
            ..Self::default()
        }
    }

    /// Fails unless the sender speaks this version. The writer logs the error and sends it back.
    pub(crate) fn check_version(&self) -> Result<()> {
        if (self.oldest..=self.newest).contains(&VERSION) {
            return Ok(());
        }
        Err(error!(
            WrongVersion,
            "the coordinator speaks protocol version {}, and the writer version {VERSION}; run one \
             release of plancast on every host",
            self.newest
        ))
    }
}

impl Message {
    /// Decodes what a peer sent. Payloads share the memory of `bytes`.
    pub(crate) fn parse(bytes: Bytes) -> Result<Self> {
        // A shorter message cannot hold too many.
        if bytes.len() > 2 * MAX_ITEMS && count_items(&bytes, Level::Message, 0) > MAX_ITEMS {
            return Err(error!(
                Protocol,
                "the peer sent a message with more than {MAX_ITEMS} tasks or other items"
            ));
        }
        Self::decode(bytes).map_err(|e| error!(Protocol, "the peer sent a malformed message: {e}"))
    }
}

/// The messages that have lists of messages or strings, or that contain one that has.
#[derive(Clone, Copy)]
enum Level {
    Message,
    Open,
    Common,
    List,
}

/// Adds the fields of `bytes` to `count`, and stops past [`MAX_ITEMS`]. What is malformed is left
/// for the decoder to explain.
fn count_items(mut bytes: &[u8], level: Level, mut count: usize) -> usize {
    while count <= MAX_ITEMS
        && let Ok((tag, wire_type)) = decode_key(&mut bytes)
    {
        count += 1;
        let inner = match (level, tag) {
            (Level::Message, 3) => Some(Level::Open),
            (Level::Open, 2) => Some(Level::Common),
            (Level::Message, 6 | 14) | (Level::Common, 10) => Some(Level::List),
            _ => None,
        };

        if let (Some(inner), WireType::LengthDelimited) = (inner, wire_type) {
            let len = decode_varint(&mut bytes).unwrap_or(u64::MAX);
            let len = bytes.len().min(len as usize);
            count = count_items(&bytes[..len], inner, count);
            bytes.advance(len);
        } else if skip_field(wire_type, tag, &mut bytes, DecodeContext::default()).is_err() {
            break;
        }
    }
    count
}
