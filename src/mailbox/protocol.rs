//! The bytes that a consumer and a writer exchange. `docs/formats.md` specifies them.
//!
//! A ticket is random and reaches only its query's own workers, so nobody can name another query's
//! mailboxes. Their bytes travel as they are stored, and the consumer checks them.
//!
//! In format 1 a connection carries one request, and the partition's whole stream in reply. In
//! format 2 it opens with [`GREETING`], and then carries any number of [`ReadRequest`]s, each of
//! which gets one reply, in order.

use std::time::Duration;

use bytes::{Buf, BufMut};

use super::handle::Handle;
use super::id::OutputId;
use crate::error::{error, prefix};
use crate::{Error, ErrorKind, Result};

/// The length of what a consumer sends first.
pub(super) const OPENING_BYTES: usize = 8 + Handle::BYTES;
pub(super) const REPLY_HEADER_BYTES: usize = 4 + 8;
pub(super) const MAX_MESSAGE_BYTES: usize = 4096;

/// As a request of format 1, this would name a stage that no plan can have.
pub(super) const GREETING: [u8; OPENING_BYTES] = {
    let mut greeting = [0xff; OPENING_BYTES];
    let (start, _) = greeting.split_at_mut(12);
    start.copy_from_slice(b"PLANMBOX\x02\0\0\0");
    greeting
};

/// The most that one read may ask for, and so the most that a writer holds for it.
pub(super) const MAX_READ_BYTES: u32 = 128 << 10;
/// A writer closes a connection of format 2 on which nothing has moved for this long.
pub(super) const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// Asks for some bytes of one piece.
#[derive(Clone, Copy, Debug)]
pub(super) struct ReadRequest {
    pub(super) ticket: u64,
    pub(super) output: OutputId,
    pub(super) len: u32,
    pub(super) locator: u64,
    /// Where they start in the piece.
    pub(super) position: u64,
}

impl ReadRequest {
    pub(super) const BYTES: usize = 40;

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.put_u64_le(self.ticket);
        out.put_u32_le(self.output.from);
        out.put_u32_le(self.output.producer);
        out.put_u32_le(self.output.to);
        out.put_u32_le(self.len);
        out.put_u64_le(self.locator);
        out.put_u64_le(self.position);
    }

    /// `bytes` are [`Self::BYTES`] long.
    pub(super) fn decode(mut bytes: &[u8]) -> Result<Self> {
        let request = Self {
            ticket: bytes.get_u64_le(),
            output: OutputId {
                from: bytes.get_u32_le(),
                producer: bytes.get_u32_le(),
                to: bytes.get_u32_le(),
            },
            len: bytes.get_u32_le(),
            locator: bytes.get_u64_le(),
            position: bytes.get_u64_le(),
        };
        if !(1..=MAX_READ_BYTES).contains(&request.len) {
            return Err(error!(
                Protocol,
                "the consumer asked for {} bytes at once, and not 1 to {MAX_READ_BYTES}",
                request.len
            ));
        }
        Ok(request)
    }
}

/// Asks for a partition's stream of format 1.
pub(super) fn encode_stream_request(ticket: u64, handle: &Handle) -> Vec<u8> {
    let mut request = ticket.to_le_bytes().to_vec();
    handle.encode(&mut request);
    request
}

pub(super) fn decode_stream_request(request: &[u8]) -> Option<(u64, Handle)> {
    let (ticket, handle) = request.split_first_chunk()?;
    let handle = Handle::decode_all(handle)?.pop()?;
    Some((u64::from_le_bytes(*ticket), handle))
}

/// What comes before the bytes that were asked for, or before the message of an error.
#[derive(Clone, Copy)]
pub(super) struct ReplyHeader {
    pub(super) error: Option<ErrorKind>,
    pub(super) len: u64,
}

impl ReplyHeader {
    pub(super) fn encode(self, out: &mut Vec<u8>) {
        out.put_u32_le(self.error.map_or(0, |kind| kind as u32));
        out.put_u64_le(self.len);
    }

    /// `bytes` are [`REPLY_HEADER_BYTES`] long.
    pub(super) fn decode(mut bytes: &[u8]) -> Self {
        let error = match bytes.get_u32_le() {
            0 => None,
            number => Some(ErrorKind::from_number(number)),
        };
        Self {
            error,
            len: bytes.get_u64_le(),
        }
    }
}

/// A whole reply.
pub(super) fn encode_refusal(error: &Error, out: &mut Vec<u8>) {
    let message = error.to_string();
    let message = prefix(&message, MAX_MESSAGE_BYTES);
    let header = ReplyHeader {
        error: Some(error.kind()),
        len: message.len() as u64,
    };
    header.encode(out);
    out.extend(message.as_bytes());
}
