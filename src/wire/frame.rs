//! Frames: a 20-byte header, then a control message or one chunk of a plan.
//!
//! ```text
//! 0  "PCF"   3  kind: u8   4  body length: u32   8  plan id: u64   16  chunk number: u32
//! ```

use std::collections::VecDeque;
use std::io::{self, IoSlice, Read, Write};

use bytes::{Buf, Bytes};
use prost::Message as _;

use super::message::{Body, Message};
use crate::error::error;
use crate::{Error, Result};

const MAGIC: &[u8; 3] = b"PCF";
const HEADER_BYTES: usize = 20;
/// Every chunk but a plan's last holds this many of its bytes.
pub(crate) const CHUNK_BYTES: usize = 64 << 10;
pub(crate) const MAX_CONTROL_BYTES: usize = 32 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Control = 0,
    Chunk = 1,
    Lz4Chunk = 2,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    pub(crate) kind: Kind,
    pub(crate) len: usize,
    pub(crate) plan: u64,
    pub(crate) chunk: u32,
}

impl Header {
    pub(crate) fn frame_len(self) -> usize {
        HEADER_BYTES + self.len
    }

    fn encode(self) -> Vec<u8> {
        let (len, plan) = ((self.len as u32).to_le_bytes(), self.plan.to_le_bytes());
        [
            &MAGIC[..],
            &[self.kind as u8],
            &len,
            &plan,
            &self.chunk.to_le_bytes(),
        ]
        .concat()
    }

    fn decode(header: &[u8; HEADER_BYTES]) -> Result<Self> {
        let mut fields = &header[MAGIC.len()..];
        let (kind, limit) = match fields.get_u8() {
            0 => (Kind::Control, MAX_CONTROL_BYTES),
            1 => (Kind::Chunk, CHUNK_BYTES),
            2 => (Kind::Lz4Chunk, CHUNK_BYTES),
            other => {
                return Err(error!(
                    Protocol,
                    "the peer sent a frame of unknown kind {other}"
                ));
            }
        };
        let len = fields.get_u32_le() as usize;
        if len > limit {
            return Err(error!(
                Protocol,
                "the peer announced a frame of {len} bytes, over the limit of {limit}"
            ));
        }
        Ok(Self {
            kind,
            len,
            plan: fields.get_u64_le(),
            chunk: fields.get_u32_le(),
        })
    }
}

/// Reads bytes at hand as a socket would: running out of them is not the end of the stream.
pub(crate) struct Unblocked<'a>(pub(crate) &'a [u8]);

impl Read for Unblocked<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.0.is_empty() {
            Err(io::ErrorKind::WouldBlock.into())
        } else {
            self.0.read(buffer)
        }
    }
}

/// Reads frames piece by piece. A method that returns `None` or false is waiting for more bytes.
///
/// It reads no further than it must, so that a chunk can go from the socket straight to the store.
#[derive(Debug, Default)]
pub(crate) struct FrameReader {
    header: [u8; HEADER_BYTES],
    header_read: usize,
    body: Vec<u8>,
    body_read: usize,
}

impl FrameReader {
    /// The current frame's header, however often it is asked for.
    pub(crate) fn header(&mut self, source: &mut impl Read) -> Result<Option<Header>> {
        let whole = fill(source, &mut self.header, &mut self.header_read)?;
        if !MAGIC.starts_with(&self.header[..self.header_read.min(MAGIC.len())]) {
            return Err(error!(
                Protocol,
                "the peer does not speak plancast's protocol"
            ));
        }
        whole.then(|| Header::decode(&self.header)).transpose()
    }

    /// Whether none of the current body has been read.
    pub(crate) fn is_at_body_start(&self) -> bool {
        self.body_read == 0
    }

    /// Reads the body into `target`, which has its length. True ends the frame.
    pub(crate) fn body_into(&mut self, source: &mut impl Read, target: &mut [u8]) -> Result<bool> {
        let whole = fill(source, target, &mut self.body_read)?;
        if whole {
            (self.header_read, self.body_read) = (0, 0);
        }
        Ok(whole)
    }

    /// Reads the body into memory, which grows with what arrives and not with what was announced.
    pub(crate) fn body(&mut self, source: &mut impl Read, len: usize) -> Result<Option<Vec<u8>>> {
        while self.body_read < len {
            self.body.resize(len.min(self.body_read + CHUNK_BYTES), 0);
            if !fill(source, &mut self.body, &mut self.body_read)? {
                return Ok(None);
            }
        }
        (self.header_read, self.body_read) = (0, 0);
        Ok(Some(std::mem::take(&mut self.body)))
    }

    pub(crate) fn message(
        &mut self,
        source: &mut impl Read,
        len: usize,
    ) -> Result<Option<Message>> {
        let decode = |body: Vec<u8>| {
            Message::decode(Bytes::from(body))
                .map_err(|e| error!(Protocol, "the peer sent a malformed message: {e}"))
        };
        self.body(source, len)?.map(decode).transpose()
    }
}

fn fill(source: &mut impl Read, target: &mut [u8], filled: &mut usize) -> Result<bool> {
    while *filled < target.len() {
        match source.read(&mut target[*filled..]) {
            Ok(0) => return Err(error!(Unreachable, "the connection was closed")),
            Ok(count) => *filled += count,
            Err(e) if e.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            Err(e) if e.kind() == io::ErrorKind::Interrupted => {}
            Err(e) => return Err(lost(&e)),
        }
    }
    Ok(true)
}

fn lost(cause: &io::Error) -> Error {
    error!(Unreachable, "the connection was lost: {cause}")
}

/// Frames waiting to be written. Large parts are shared with other hosts' queues, not copied.
#[derive(Debug, Default)]
pub(crate) struct Outbox {
    parts: VecDeque<Bytes>,
    len: usize,
}

impl Outbox {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// How many pieces are waiting. A control message is one, or two with a shared part.
    pub(crate) fn parts(&self) -> usize {
        self.parts.len()
    }

    pub(crate) fn send(&mut self, body: Body) {
        self.send_with(
            &Message {
                body: Some(body),
                common: None,
            },
            Bytes::new(),
        );
    }

    /// Sends `message` merged with `encoded`, which is another message's encoding.
    pub(crate) fn send_with(&mut self, message: &Message, encoded: Bytes) {
        let len = message.encoded_len() + encoded.len();
        let mut frame = Header {
            kind: Kind::Control,
            len,
            plan: 0,
            chunk: 0,
        }
        .encode();
        frame.reserve_exact(len - encoded.len());
        // A vector cannot run out of room, which is the only error.
        let _ = message.encode(&mut frame);
        self.push(frame.into());
        self.push(encoded);
    }

    pub(crate) fn send_chunk(&mut self, kind: Kind, plan: u64, chunk: u32, body: Bytes) {
        self.push(
            Header {
                kind,
                len: body.len(),
                plan,
                chunk,
            }
            .encode()
            .into(),
        );
        self.push(body);
    }

    fn push(&mut self, part: Bytes) {
        if !part.is_empty() {
            self.len += part.len();
            self.parts.push_back(part);
        }
    }

    /// Makes one write. Zero means that there was nothing to send, or that `sink` is full.
    pub(crate) fn write_to(&mut self, sink: &mut impl Write) -> Result<usize> {
        if self.parts.is_empty() {
            return Ok(0);
        }
        let slices: Vec<_> = self
            .parts
            .iter()
            .take(64)
            .map(|part| IoSlice::new(part))
            .collect();
        let written = loop {
            match sink.write_vectored(&slices) {
                Ok(written) => break written.min(self.len),
                Err(e) if e.kind() == io::ErrorKind::WouldBlock => return Ok(0),
                Err(e) if e.kind() == io::ErrorKind::Interrupted => {}
                Err(e) => return Err(lost(&e)),
            }
        };
        self.len -= written;
        let mut left = written;
        while let Some(part) = self.parts.front_mut() {
            if part.len() > left {
                part.advance(left);
                break;
            }
            left -= part.len();
            self.parts.pop_front();
        }
        Ok(written)
    }
}
