//! One piece of format 2, read from another host a chunk at a time.
//!
//! Asking is what gives the writer leave to send. A reader asks only a little ahead of what it has
//! consumed, so each piece has its own back-pressure although they share a connection.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::sync::Arc;

use super::connection::{Chunk, Connection};
use super::stop::Stop;
use crate::Result;
use crate::mailbox::protocol::{MAX_READ_BYTES, ReadRequest};

/// How far the open pieces of one input may together ask ahead.
const SHARED_WINDOW_BYTES: u64 = 8 << 20;
/// The bounds of one piece's part of that.
const MIN_WINDOW_BYTES: u64 = 8 << 10;
const MAX_WINDOW_BYTES: u64 = 1 << 20;

/// A share of [`SHARED_WINDOW_BYTES`]. A clone is one more.
#[derive(Clone, Default)]
pub(super) struct Window(Arc<()>);

impl Window {
    fn bytes(&self) -> u64 {
        let shares = Arc::strong_count(&self.0) as u64;
        (SHARED_WINDOW_BYTES / shares).clamp(MIN_WINDOW_BYTES, MAX_WINDOW_BYTES)
    }

    /// At least two chunks fit, so that one can travel while the other is read.
    pub(super) fn chunk_bytes(&self) -> u64 {
        (self.bytes() / 2).min(MAX_READ_BYTES.into())
    }
}

/// The bytes of a piece: those that have been asked for, and the rest.
pub(super) struct Requests {
    /// For the first byte that has not been asked for. Its length is yet to be chosen.
    next: ReadRequest,
    len: u64,
    chunks: VecDeque<Chunk>,
}

impl Requests {
    /// `first` names the piece, which is `len` bytes long.
    pub(super) fn new(first: ReadRequest, len: u64) -> Self {
        Self {
            next: first,
            len,
            chunks: VecDeque::with_capacity(1),
        }
    }

    pub(super) fn asked_bytes(&self) -> u64 {
        self.next.position
    }

    /// Asks for up to `bytes` more.
    pub(super) fn ask(&mut self, connection: &Arc<Connection>, bytes: u64) {
        let len = bytes.min(self.len - self.next.position);
        if len > 0 {
            self.next.len = len as u32;
            self.chunks.push_back(connection.submit(self.next));
            self.next.position += len;
        }
    }
}

/// Blocking reads, which a cancel ends.
pub(in crate::mailbox) struct RemotePiece {
    connection: Arc<Connection>,
    requests: Requests,
    window: Window,
    stop: Stop,
    /// How much of the piece has been consumed, and how much of the first chunk.
    position: u64,
    position_in_chunk: usize,
}

impl RemotePiece {
    /// The first chunk has been asked for.
    pub(super) fn new(
        connection: Arc<Connection>,
        requests: Requests,
        window: Window,
        stop: Stop,
    ) -> Self {
        Self {
            connection,
            requests,
            window,
            stop,
            position: 0,
            position_in_chunk: 0,
        }
    }

    /// Whether the whole piece is in one chunk.
    pub(in crate::mailbox) fn is_small(&self) -> bool {
        self.requests.asked_bytes() == self.requests.len && self.requests.chunks.len() <= 1
    }

    /// The chunk that the next read needs. `None` at the end.
    pub(in crate::mailbox) fn next_chunk(&self) -> Option<&Chunk> {
        self.requests.chunks.front()
    }

    /// Waits for that chunk, and returns what is left of it. At the end that is nothing.
    pub(in crate::mailbox) fn wait(&self) -> Result<&[u8]> {
        let Some(chunk) = self.next_chunk() else {
            return Ok(&[]);
        };
        loop {
            match chunk.reply() {
                Some(Ok(bytes)) => return Ok(&bytes[self.position_in_chunk..]),
                Some(Err(error)) => return Err(error.clone()),
                None => self.stop.check()?,
            }
            Chunk::wait_briefly(&[chunk]);
        }
    }

    /// Fills the window once it is half empty, so that requests leave several at a time.
    fn ask_ahead(&mut self) {
        let requests = &mut self.requests;
        let window = self.window.bytes();
        let is_all_asked = requests.asked_bytes() == requests.len;
        if is_all_asked || requests.asked_bytes() - self.position > window / 2 {
            return;
        }

        let end = self.position.saturating_add(window).min(requests.len);
        while requests.asked_bytes() < end {
            requests.ask(&self.connection, self.window.chunk_bytes());
        }
        self.connection.send();
    }
}

impl Read for RemotePiece {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let available = self.wait().map_err(io::Error::other)?;
        let len = available.len().min(buffer.len());
        buffer[..len].copy_from_slice(&available[..len]);

        if len == available.len() {
            self.requests.chunks.pop_front();
            self.position_in_chunk = 0;
        } else {
            self.position_in_chunk += len;
        }
        self.position += len as u64;

        self.ask_ahead();
        Ok(len)
    }
}
