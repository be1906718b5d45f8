//! The bytes that a consumer and a writer exchange. `docs/protocol.md` specifies them.
//!
//! A ticket is random and reaches only its query's own workers, so nobody can name another query's
//! mailboxes. Their bytes travel as they are stored, and the consumer checks them.
//!
//! In format 1 a connection carries one request, and the partition's whole stream in reply.

use bytes::{Buf, BufMut};

use super::handle::Handle;
use crate::error::prefix;
use crate::{Error, ErrorKind};

/// The length of what a consumer sends first.
pub(super) const OPENING_BYTES: usize = 8 + Handle::BYTES;
pub(super) const REPLY_HEADER_BYTES: usize = 4 + 8;
pub(super) const MAX_MESSAGE_BYTES: usize = 4096;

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
