//! Makes a partition's stream of format 1 from its producer's file, for an older consumer.
//!
//! A frame comes before its batch, and the writer's loop can neither hold 64 MiB nor hash them in
//! one turn. So each batch is read twice, in small steps: once to verify it and to compute its new
//! checksum, and once to copy it.

use std::fs::File;
use std::hash::Hasher;
use std::io::{BufReader, Read};
use std::sync::Arc;
use std::vec;

use twox_hash::XxHash3_64;

use super::index::Directory;
use super::reader::{PieceBytes, PieceReader};
use crate::Result;
use crate::mailbox::disk::read_error;
use crate::mailbox::frames::{Chain, FRAME_BYTES, Frame, body_len, identity};
use crate::mailbox::id::{BROADCAST, PartitionId};
use crate::mailbox::records::Piece;
use crate::mailbox::v1;

/// About how much one call hashes or copies.
const STEP_BYTES: usize = 64 << 10;
/// What a batch costs beside its bytes, counted in bytes.
const BATCH_COST_BYTES: usize = 256;

type Bytes = BufReader<PieceBytes<Arc<File>>>;

pub(in crate::mailbox) struct V1Stream {
    file: Arc<File>,
    id: PartitionId,
    ticket: u64,
    len: u64,
    chain: Chain,
    has_started: bool,
    current: Option<Conversion>,
    later: vec::IntoIter<Piece>,
}

impl V1Stream {
    pub(in crate::mailbox) fn new(file: File, id: PartitionId, ticket: u64) -> Result<Self> {
        let directory = Directory::open(&file, id.output(), ticket)?;
        let pieces = [directory.find(BROADCAST)?, directory.find(id.partition)?];
        let pieces: Vec<_> = pieces.into_iter().flatten().collect();
        Ok(Self {
            file: Arc::new(file),
            id,
            ticket,
            len: Piece::v1_len(&pieces),
            chain: Chain::new(v1::VERSION, id, ticket),
            has_started: false,
            current: None,
            later: pieces.into_iter(),
        })
    }

    /// The length of the whole stream.
    pub(in crate::mailbox) fn len(&self) -> u64 {
        self.len
    }

    /// Does a little of the work, and appends to `out` what that yields, which may be nothing.
    /// Returns false once the stream is complete. It must not be called then, or after a failure.
    pub(in crate::mailbox) fn step(&mut self, out: &mut Vec<u8>) -> Result<bool> {
        if !self.has_started {
            self.has_started = true;
            out.extend(identity(v1::VERSION, self.id, self.ticket));
        }

        let mut work = 0;
        while work < STEP_BYTES {
            if let Some(conversion) = &mut self.current {
                match conversion.step(&mut self.chain, out)? {
                    Some(cost) => work += cost,
                    None => self.current = None,
                }
            } else if let Some(piece) = self.later.next() {
                let bytes = || PieceBytes::buffered(Arc::clone(&self.file), &piece);
                self.current = Some(Conversion {
                    checked: PieceReader::new(bytes(), self.id.output(), self.ticket, &piece),
                    copied: bytes(),
                    phase: Phase::BetweenBatches,
                });
            } else {
                out.extend(v1::end_marker(&self.chain));
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// One piece on its way into the stream.
struct Conversion {
    checked: PieceReader<Bytes>,
    /// Follows `checked` through the same bytes.
    copied: Bytes,
    phase: Phase,
}

enum Phase {
    BetweenBatches,
    Hashing(Box<Hashing>),
    Copying { left: usize },
}

struct Hashing {
    frame: Frame,
    left: usize,
    stored: XxHash3_64,
    converted: XxHash3_64,
}

impl Conversion {
    /// Returns how many bytes it has worked on, or `None` at the end of the piece.
    fn step(&mut self, chain: &mut Chain, out: &mut Vec<u8>) -> Result<Option<usize>> {
        let id = self.checked.frames.id;
        let filled = out.len();

        match &mut self.phase {
            Phase::BetweenBatches => {
                let Some(frame) = self.checked.next_frame()? else {
                    return Ok(None);
                };
                let frames = &self.checked.frames;
                self.phase = Phase::Hashing(Box::new(Hashing {
                    frame,
                    left: frames.check_body_len(frame)?,
                    stored: XxHash3_64::with_seed(frames.chain.seed(body_len(frame))),
                    converted: XxHash3_64::with_seed(chain.seed(body_len(frame))),
                }));
                Ok(Some(BATCH_COST_BYTES))
            }
            Phase::Hashing(hashing) if hashing.left > 0 => {
                // The end of `out` serves as scratch space.
                let len = hashing.left.min(STEP_BYTES);
                out.resize(filled + len, 0);
                let read = self.checked.frames.fill(&mut out[filled..]);
                hashing.stored.write(&out[filled..]);
                hashing.converted.write(&out[filled..]);
                out.truncate(filled);

                hashing.left -= len;
                read.map(|()| Some(len))
            }
            Phase::Hashing(hashing) => {
                // Without this check, damage would pass on under a checksum that fits it.
                let len = body_len(hashing.frame);
                let frames = &mut self.checked.frames;
                let expected = frames.chain.push_hashed(len, hashing.stored.finish());
                frames.check_frame(hashing.frame, expected)?;

                out.extend(chain.push_hashed(len, hashing.converted.finish()));
                self.copied
                    .read_exact(&mut [0; FRAME_BYTES])
                    .map_err(|cause| read_error(id, cause))?;
                self.phase = Phase::Copying { left: len as usize };
                Ok(Some(FRAME_BYTES))
            }
            Phase::Copying { left } => {
                let len = (*left).min(STEP_BYTES);
                out.resize(filled + len, 0);
                self.copied
                    .read_exact(&mut out[filled..])
                    .map_err(|cause| read_error(id, cause))?;

                *left -= len;
                if *left == 0 {
                    self.phase = Phase::BetweenBatches;
                }
                Ok(Some(len))
            }
        }
    }
}
