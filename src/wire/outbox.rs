//! Frames that wait to be written to one peer.
//!
//! Small frames are gathered in one buffer, which is used again. So in the usual case a message
//! costs no allocation, and all that wait leave in one plain write. What is large is queued by
//! reference, and shared with other hosts' queues.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Write};

use bytes::{Buf, Bytes};
use prost::Message as _;

use super::chunk::Chunk;
use super::frame::{HEADER_BYTES, Header, Kind, lost};
use super::message::Message;
use crate::Result;

/// Copying this much costs less than another piece in the queue.
const COPIED_BYTES: usize = 512;
/// The most that is gathered in one piece. An idle connection keeps no more than twice this.
const GATHERED_BYTES: usize = 4096;
const PIECES_PER_WRITE: usize = 64;

#[derive(Debug)]
struct Piece {
    bytes: Bytes,
    /// How many frames begin in it.
    frames: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Outbox {
    pieces: VecDeque<Piece>,
    /// What follows the pieces, and how many frames begin there.
    gathered: Vec<u8>,
    gathered_frames: usize,
    len: usize,
    frames: usize,
}

impl Outbox {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// How many frames are waiting. It may count up to a few hundred that have just left.
    pub(crate) fn frames(&self) -> usize {
        self.frames
    }

    pub(crate) fn send(&mut self, message: impl Into<Message>) {
        self.send_with(&message.into(), &Bytes::new());
    }

    /// Sends `message` merged with `encoded`, which is another message's encoding.
    pub(crate) fn send_with(&mut self, message: &Message, encoded: &Bytes) {
        let header = Header {
            kind: Kind::Control,
            len: message.encoded_len() + encoded.len(),
            plan: 0,
            chunk: 0,
            checksum: 0,
        };
        self.push(header, Some(message), encoded);
    }

    /// `plan` is what the peer calls the chunk's content.
    pub(crate) fn send_chunk(&mut self, plan: u64, chunk: &Chunk) {
        let header = Header {
            kind: chunk.kind,
            len: chunk.body.len(),
            plan,
            chunk: chunk.number,
            checksum: chunk.checksum,
        };
        self.push(header, None, &chunk.body);
    }

    /// The frame's body is `message`, then `rest`.
    fn push(&mut self, header: Header, message: Option<&Message>, rest: &Bytes) {
        let is_shared = rest.len() > COPIED_BYTES;
        let shared_len = if is_shared { rest.len() } else { 0 };
        let own_len = header.frame_len() - shared_len;
        if self.gathered.len() + own_len > GATHERED_BYTES {
            self.seal();
        }

        self.gathered.reserve(own_len);
        header.encode(&mut self.gathered);
        if let Some(message) = message {
            let encoded = message.encode(&mut self.gathered);
            encoded.expect("a Vec has room for any message");
        }
        self.gathered_frames += 1;
        self.frames += 1;
        self.len += header.frame_len();

        if is_shared {
            self.seal();
            self.pieces.push_back(Piece {
                bytes: rest.clone(),
                frames: 0,
            });
        } else {
            self.gathered.extend_from_slice(rest);
        }
        if self.gathered.len() > GATHERED_BYTES {
            self.seal();
        }
    }

    /// Makes a piece of what has been gathered.
    fn seal(&mut self) {
        if self.gathered.is_empty() {
            return;
        }
        let mut bytes = std::mem::take(&mut self.gathered);
        bytes.shrink_to_fit();

        self.pieces.push_back(Piece {
            bytes: bytes.into(),
            frames: std::mem::take(&mut self.gathered_frames),
        });
    }

    /// Makes one write. Zero means that there was nothing to send, or that `sink` is full.
    pub(crate) fn write_to(&mut self, sink: &mut impl Write) -> Result<usize> {
        if self.is_empty() {
            return Ok(0);
        }

        let written = loop {
            match self.write_front(sink) {
                Ok(written) => break written.min(self.len),
                Err(e) if e.kind() == io::ErrorKind::WouldBlock => return Ok(0),
                Err(e) if e.kind() == io::ErrorKind::Interrupted => {}
                Err(e) => return Err(lost(e)),
            }
        };
        self.remove_front(written);
        Ok(written)
    }

    fn write_front(&self, sink: &mut impl Write) -> io::Result<usize> {
        if self.pieces.is_empty() {
            return sink.write(&self.gathered);
        }

        let pieces = self.pieces.iter().map(|piece| &piece.bytes[..]);
        let waiting = pieces.chain([&self.gathered[..]]);
        let slices: Vec<_> = waiting.take(PIECES_PER_WRITE).map(IoSlice::new).collect();
        sink.write_vectored(&slices)
    }

    fn remove_front(&mut self, mut count: usize) {
        self.len -= count;
        while let Some(piece) = self.pieces.front_mut() {
            if piece.bytes.len() > count {
                return piece.bytes.advance(count);
            }
            count -= piece.bytes.len();
            self.frames -= piece.frames;
            self.pieces.pop_front();
        }

        // Where the gathered frames begin is not kept, but none is shorter than its header.
        self.gathered.drain(..count);
        let most = self.gathered.len().div_ceil(HEADER_BYTES);
        let gone = self.gathered_frames.saturating_sub(most);
        self.gathered_frames -= gone;
        self.frames -= gone;
    }
}

#[cfg(test)]
mod tests {
    use super::super::frame::{FrameReader, Unblocked};
    use super::super::message::{Body, Stop};
    use super::*;

    /// Takes a random share of each write.
    struct Trickle(fastrand::Rng, Vec<u8>);

    impl Write for Trickle {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.write_vectored(&[IoSlice::new(bytes)])
        }

        fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
            let offered = slices.iter().flat_map(|slice| slice.iter());
            let before = self.1.len();
            let scale = self.0.u32(..15);
            self.1.extend(offered.take(self.0.usize(..=1 << scale)));
            Ok(self.1.len() - before)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn frames_that_have_left_stop_counting_though_the_outbox_is_never_empty() {
        let mut outbox = Outbox::default();
        for _ in 0..1000 {
            outbox.send(Body::Forget(1));
            let all_but_a_byte = &mut vec![0; outbox.len() - 1];
            outbox.write_to(&mut &mut all_but_a_byte[..]).unwrap();
        }
        assert_eq!((outbox.len(), outbox.frames()), (1, 1));
    }

    #[test]
    fn frames_of_every_size_leave_whole_and_in_order_however_they_are_taken() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut sink = Trickle(random.fork(), Vec::new());
        let mut outbox = Outbox::default();

        let mut bodies = Vec::new();
        for number in 0..2000 {
            let scale = random.u32(..14);
            let len = random.usize(..=1 << scale);
            if random.bool() {
                let body = Bytes::from(vec![number as u8; len]);
                outbox.send_chunk(0, &Chunk::new(0, body.clone(), None));
                bodies.push(body.to_vec());
            } else {
                let message = Message::from(Body::Stop(Stop {
                    query: number,
                    reason: "x".repeat(len),
                    ..Stop::default()
                }));
                bodies.push(message.encode_to_vec());
                outbox.send(message);
            }
            if random.bool() {
                outbox.write_to(&mut sink).unwrap();
            }
        }
        while !outbox.is_empty() {
            outbox.write_to(&mut sink).unwrap();
        }
        assert_eq!(outbox.frames(), 0);
        assert!(outbox.gathered.capacity() <= 2 * GATHERED_BYTES);

        let mut reader = FrameReader::default();
        let source = &mut Unblocked(&sink.1);
        for body in bodies {
            let header = reader.header(source).unwrap().unwrap();
            assert_eq!(reader.body(source, header.len).unwrap(), Some(body));
        }
        assert!(source.0.is_empty());
    }
}
