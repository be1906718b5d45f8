//! The bytes that a consumer and a writer exchange once the handshake is over.
//!
//! The consumer sends any number of [`ReadRequest`]s. Each gets one reply, in order: a
//! [`ReplyHeader`], and then the bytes that were asked for or the message of a refusal. Numbers are
//! little-endian. A read changes nothing, so either end may close at any time, and the consumer then
//! asks again.
//!
//! A ticket is random and reaches only its query's own workers, so nobody can name another query's
//! mailboxes. Their bytes travel as they are stored, and the consumer checks them.

use std::time::Duration;

use bytes::{Buf, BufMut};

use super::format::FileId;
use crate::error::{error, prefix};
use crate::{Error, ErrorKind, Result};

/// The most that one read may ask for, and so the most that one reply holds up those behind it.
pub(super) const MAX_READ_BYTES: u32 = 1 << 20;
/// As for a task's failure.
pub(super) const MAX_MESSAGE_BYTES: usize = 4096;
/// A writer closes a connection on which nothing has moved for this long. A busy worker keeps its
/// connections from one query to the next.
pub(super) const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// Asks for some bytes of one piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ReadRequest {
    /// The instance of the writer that has the file. Any other refuses.
    pub(super) writer: u64,
    pub(super) file: FileId,
    pub(super) locator: u64,
    /// Where the bytes start in the piece.
    pub(super) position: u64,
    pub(super) len: u32,
}

impl ReadRequest {
    pub(super) const BYTES: usize = 52;

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.put_u64_le(self.writer);
        out.put_u64_le(self.file.ticket);
        out.put_u32_le(self.file.from);
        out.put_u32_le(self.file.producer);
        out.put_u32_le(self.file.to);
        out.put_u32_le(self.file.attempt);
        out.put_u64_le(self.locator);
        out.put_u64_le(self.position);
        out.put_u32_le(self.len);
    }

    /// `bytes` are [`Self::BYTES`] long.
    pub(super) fn decode(mut bytes: &[u8]) -> Result<Self> {
        let request = Self {
            writer: bytes.get_u64_le(),
            file: FileId {
                ticket: bytes.get_u64_le(),
                from: bytes.get_u32_le(),
                producer: bytes.get_u32_le(),
                to: bytes.get_u32_le(),
                attempt: bytes.get_u32_le(),
            },
            locator: bytes.get_u64_le(),
            position: bytes.get_u64_le(),
            len: bytes.get_u32_le(),
        };

        let Self { position, len, .. } = request;
        if !(1..=MAX_READ_BYTES).contains(&len) || position.checked_add(len.into()).is_none() {
            return Err(error!(
                Protocol,
                "the consumer asked for {len} bytes at {position}; a read has 1 to {MAX_READ_BYTES}"
            ));
        }
        Ok(request)
    }

    /// Leaves out the first `bytes`.
    pub(super) fn skip(&mut self, bytes: usize) {
        self.position += bytes as u64;
        self.len -= bytes as u32;
    }
}

#[derive(Clone, Copy)]
pub(super) struct ReplyHeader {
    /// `Unreachable` if the writer has none of the round's files, and any other kind for one file.
    pub(super) refusal: Option<ErrorKind>,
    pub(super) len: u32,
}

impl ReplyHeader {
    pub(super) const BYTES: usize = 8;

    pub(super) fn encode(self, out: &mut Vec<u8>) {
        out.put_u32_le(self.refusal.map_or(0, |kind| kind as u32));
        out.put_u32_le(self.len);
    }

    /// Reads the header of the reply to a read of `asked` bytes.
    pub(super) fn decode(bytes: [u8; Self::BYTES], asked: u32) -> Result<Self> {
        let mut bytes = &bytes[..];
        let (kind, len) = (bytes.get_u32_le(), bytes.get_u32_le());
        let refusal = (kind != 0).then(|| ErrorKind::from_number(kind));

        // An engine takes these for news of its own task, and would succeed or ask again for ever.
        if let Some(kind @ (ErrorKind::Finished | ErrorKind::Forked | ErrorKind::TimedOut)) =
            refusal
        {
            return Err(error!(
                Protocol,
                "the writer refused a read as {kind:?}, which no writer does"
            ));
        }

        let is_valid = match refusal {
            Some(_) => len as usize <= MAX_MESSAGE_BYTES,
            None => len == asked,
        };
        if !is_valid {
            return Err(error!(
                Protocol,
                "the writer answered a read of {asked} bytes with {len}"
            ));
        }
        Ok(Self { refusal, len })
    }
}

/// Appends a whole reply.
pub(super) fn encode_refusal(error: &Error, out: &mut Vec<u8>) {
    let message = error.to_string();
    let message = prefix(&message, MAX_MESSAGE_BYTES);
    let header = ReplyHeader {
        refusal: Some(error.kind()),
        len: message.len() as u32,
    };
    header.encode(out);
    out.extend(message.as_bytes());
}
