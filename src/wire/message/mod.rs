//! The control messages. They are protobuf, so fields can be added without a new version; a field's
//! number and meaning never change. `proto/plancast.proto` specifies them, and a test holds the two
//! together.

mod commands;
mod reports;
mod values;

use bytes::{Buf, Bytes};
use prost::Message as _;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use crate::Result;
use crate::error::error;
pub(crate) use commands::{
    Cancel, Common, Discard, Hello, Mailboxes, PlanSource, Pool, Pull, Renew, Start, Stop,
    StopMode, Task,
};
pub(crate) use reports::{Report, TaskEnding, Workers, WriterInfo};
pub(crate) use values::{Blob, Problem, WireKey, micros_until, moment_after};

/// The protocol versions that this build speaks.
pub(crate) const VERSIONS: Hello = Hello {
    oldest: 1,
    newest: 1,
};

/// The most tasks, endings, pools and addresses in one message. Each takes two bytes on the wire,
/// but a hundred once it is decoded.
const MAX_ITEMS: usize = 1 << 17;

#[derive(Clone, prost::Message)]
pub(crate) struct Message {
    #[prost(
        oneof = "Body",
        tags = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 19, 20, 21, 22, 23, 24, 25"
    )]
    pub(crate) body: Option<Body>,
    /// Goes with a query's first `Start` to each host. Protobuf merges concatenated messages, so
    /// this part is encoded once and appended to every host's.
    #[prost(message, optional, tag = "15")]
    pub(crate) common: Option<Common>,
    /// Goes with `Hello` and `Welcome`.
    #[prost(uint64, tag = "16")]
    pub(crate) features: u64,
    /// Goes with `Welcome`.
    #[prost(message, optional, boxed, tag = "17")]
    pub(crate) writer: Option<Box<WriterInfo>>,
    /// Goes with `Want`: the writer has the chunks before this one.
    #[prost(uint32, tag = "18")]
    pub(crate) first_chunk: u32,
}

#[derive(Clone, prost::Oneof)]
pub(crate) enum Body {
    // From the coordinator. A writer that pulls plans from another also begins with `Hello`.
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
    #[prost(message, tag = "13")]
    Discard(Discard),
    /// No more rounds of the job with this id will come.
    #[prost(uint64, tag = "14")]
    EndJob(u64),
    /// Asks for `Workers`, which will carry this number.
    #[prost(uint64, tag = "19")]
    AskWorkers(u64),
    /// The plan with this id should have arrived from its source by now. If not, ask for it.
    #[prost(uint64, tag = "24")]
    Offer(u64),

    // From either side.
    /// The writer answers it once it has let go of everything.
    #[prost(message, tag = "8")]
    Goodbye(()),
    /// How many bytes of chunks' bodies have arrived on this connection.
    #[prost(uint64, tag = "23")]
    Received(u64),

    // From the writer.
    /// The version to speak.
    #[prost(uint32, tag = "9")]
    Welcome(u32),
    /// Why the writer is closing the connection.
    #[prost(message, tag = "10")]
    Refuse(Problem),
    /// Asks for the plan with this id.
    #[prost(uint64, tag = "11")]
    Want(u64),
    #[prost(message, tag = "12")]
    Report(Report),
    #[prost(message, tag = "20")]
    Workers(Workers),
    /// The source that was named for the plan with this id did not deliver it.
    #[prost(uint64, tag = "25")]
    SourceFailed(u64),

    // From one writer to another.
    #[prost(message, tag = "21")]
    Pull(Pull),
    /// Withdraws the `Pull` with this id.
    #[prost(uint64, tag = "22")]
    EndPull(u64),
}

impl From<Body> for Message {
    fn from(body: Body) -> Self {
        Self {
            body: Some(body),
            ..Self::default()
        }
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
            (Level::Message, 15) => Some(Level::Common),
            (Level::Message, 2 | 12) | (Level::Common, 10) => Some(Level::List),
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
