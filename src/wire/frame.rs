//! Frames: a header, then a control message or one chunk of a plan or a broadcast.
//!
//! ```text
//! 0  "PCF"   3  kind: u8   4  body length: u32   8  content id: u64   16  chunk number: u32
//! 20 checksum: u64, only in a chunk's header
//! ```
//!
//! Integers are little-endian, and a control frame's id and number are 0. A plan is verified whole,
//! by its BLAKE3 hash, so its chunks' checksums are 0. A broadcast's chunk has the XXH3-64 of its body
//! as sent, XORed with the wrapping sum of its number and the first eight bytes of the broadcast's
//! digest, read as big-endian.

use std::io::{self, Read};

use bytes::{Buf, BufMut};

use super::message::Message;
use crate::error::error;
use crate::{Error, Result};

const MAGIC: &[u8; 3] = b"PCF";
pub(super) const HEADER_BYTES: usize = 20;
const CHUNK_HEADER_BYTES: usize = HEADER_BYTES + 8;
/// Every chunk but a content's last holds this many of its bytes.
pub(crate) const CHUNK_BYTES: usize = 64 << 10;
/// Holds the 32 MiB that a round's parameters may take, and what goes with them.
pub(crate) const MAX_CONTROL_BYTES: usize = 33 << 20;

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
    /// Zero unless it is a broadcast's chunk.
    pub(crate) checksum: u64,
}

impl Header {
    pub(crate) fn frame_len(self) -> usize {
        match self.kind {
            Kind::Control => HEADER_BYTES + self.len,
            Kind::Chunk | Kind::Lz4Chunk => CHUNK_HEADER_BYTES + self.len,
        }
    }

    pub(super) fn encode(self, frame: &mut Vec<u8>) {
        frame.put_slice(MAGIC);
        frame.put_u8(self.kind as u8);
        frame.put_u32_le(self.len as u32);
        frame.put_u64_le(self.plan);
        frame.put_u32_le(self.chunk);
        if self.kind != Kind::Control {
            frame.put_u64_le(self.checksum);
        }
    }

    fn decode(header: &[u8; CHUNK_HEADER_BYTES]) -> Result<Self> {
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
            checksum: fields.get_u64_le(),
        })
    }
}

/// Reads bytes at hand as a socket would: running out of them is not the end of the stream.
pub(crate) struct Unblocked<'a>(pub(crate) &'a [u8]);

impl Read for Unblocked<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.0.is_empty() {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        self.0.read(buffer)
    }
}

/// Reads frames piece by piece. A method that returns `None` or false is waiting for more bytes.
///
/// It reads no further than it must, so that a chunk can go from the socket straight to the store.
#[derive(Debug, Default)]
pub(crate) struct FrameReader {
    header: [u8; CHUNK_HEADER_BYTES],
    header_read: usize,
    body: Vec<u8>,
    body_read: usize,
}

impl FrameReader {
    /// The current frame's header, however often it is asked for.
    pub(crate) fn header(&mut self, source: &mut impl Read) -> Result<Option<Header>> {
        let is_whole = fill(
            source,
            &mut self.header[..HEADER_BYTES],
            &mut self.header_read,
        )?;

        // Another protocol's greeting may be shorter than a header, so look at what there is.
        if !MAGIC.starts_with(&self.header[..self.header_read.min(MAGIC.len())]) {
            return Err(error!(
                Protocol,
                "the peer does not speak plancast's protocol"
            ));
        }
        if !is_whole {
            return Ok(None);
        }

        let header = Header::decode(&self.header)?;
        if header.kind == Kind::Control {
            return Ok(Some(header));
        }
        let is_whole = fill(source, &mut self.header, &mut self.header_read)?;
        is_whole.then(|| Header::decode(&self.header)).transpose()
    }

    /// Whether none of the current body has been read.
    pub(crate) fn is_at_body_start(&self) -> bool {
        self.body_read == 0
    }

    /// Reads the body into `target`, which has its length. True ends the frame.
    pub(crate) fn body_into(&mut self, source: &mut impl Read, target: &mut [u8]) -> Result<bool> {
        let is_whole = fill(source, target, &mut self.body_read)?;
        if is_whole {
            self.end_frame();
        }
        Ok(is_whole)
    }

    /// Reads the body into memory, which grows with what arrives and not with what was announced.
    pub(crate) fn body(&mut self, source: &mut impl Read, len: usize) -> Result<Option<Vec<u8>>> {
        while self.body_read < len {
            let end = len.min(self.body_read + CHUNK_BYTES);
            if end > self.body.capacity() {
                // Doubling stops at the length, as a message can be kept for its query's life.
                self.body.reserve_exact(len.min(2 * end) - self.body.len());
            }
            self.body.resize(end, 0);

            if !fill(source, &mut self.body, &mut self.body_read)? {
                return Ok(None);
            }
        }

        self.end_frame();
        Ok(Some(std::mem::take(&mut self.body)))
    }

    pub(crate) fn message(
        &mut self,
        source: &mut impl Read,
        len: usize,
    ) -> Result<Option<Message>> {
        match self.body(source, len)? {
            Some(body) => Message::parse(body.into()).map(Some),
            None => Ok(None),
        }
    }

    fn end_frame(&mut self) {
        self.header_read = 0;
        self.body_read = 0;
    }
}

fn fill(source: &mut impl Read, target: &mut [u8], filled: &mut usize) -> Result<bool> {
    while *filled < target.len() {
        match source.read(&mut target[*filled..]) {
            Ok(0) => return Err(error!(Unreachable, "the connection was closed")),
            Ok(count) => *filled += count,
            Err(e) if e.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            Err(e) if e.kind() == io::ErrorKind::Interrupted => {}
            Err(e) => return Err(lost(e)),
        }
    }
    Ok(true)
}

pub(super) fn lost(cause: io::Error) -> Error {
    error!(Unreachable, "the connection was lost: {cause}").caused_by(cause)
}
