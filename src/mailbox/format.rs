//! The bytes of a partition: a header, a frame before each batch, and an end marker.

use twox_hash::XxHash3_64;

use super::PartitionId;

/// The longest batch that a mailbox carries.
pub(crate) const MAX_BATCH_BYTES: usize = 64 << 20;

pub(super) const MAGIC: [u8; 8] = *b"PLANMBOX";
pub(super) const VERSION: u32 = 1;
pub(super) const HEADER_BYTES: usize = 36;
pub(super) const FRAME_BYTES: usize = 12;
pub(super) const TOTALS_BYTES: usize = 16;
/// The length that marks the last frame, whose body is the totals.
pub(super) const END: u32 = u32::MAX;

const _: () = assert!(MAX_BATCH_BYTES < END as usize);

pub(super) fn header(id: PartitionId, ticket: u64) -> [u8; HEADER_BYTES] {
    let mut header = [0; HEADER_BYTES];
    header[..8].copy_from_slice(&MAGIC);
    let words = [VERSION, id.from, id.producer, id.to, id.partition];
    header[8..28].copy_from_slice(words.map(u32::to_le_bytes).as_flattened());
    header[28..].copy_from_slice(&ticket.to_le_bytes());
    header
}

/// How far a stream has come. The writer and the reader each derive every frame from one of these,
/// and the reader accepts only what it would have written itself.
#[derive(Debug)]
pub(super) struct Chain {
    /// Of the last frame, or of the header. It seeds the next, which ties a batch to its file.
    checksum: u64,
    batches: u64,
    bytes: u64,
}

impl Chain {
    pub(super) fn new(header: &[u8; HEADER_BYTES]) -> Self {
        Self {
            checksum: XxHash3_64::oneshot(header),
            batches: 0,
            bytes: 0,
        }
    }

    pub(super) fn batches(&self) -> u64 {
        self.batches
    }

    /// The frame for the next batch, which is no longer than [`MAX_BATCH_BYTES`].
    pub(super) fn push(&mut self, batch: &[u8]) -> [u8; FRAME_BYTES] {
        let frame = self.frame(batch.len() as u32, batch);
        self.batches += 1;
        self.bytes += batch.len() as u64;
        frame
    }

    /// The last frame and its body.
    pub(super) fn end(&mut self) -> ([u8; FRAME_BYTES], [u8; TOTALS_BYTES]) {
        let mut totals = [0; TOTALS_BYTES];
        totals.copy_from_slice(
            [self.batches, self.bytes]
                .map(u64::to_le_bytes)
                .as_flattened(),
        );
        (self.frame(END, &totals), totals)
    }

    fn frame(&mut self, length: u32, body: &[u8]) -> [u8; FRAME_BYTES] {
        let place = [self.checksum, self.batches, length.into()].map(u64::to_le_bytes);
        let seed = XxHash3_64::oneshot(place.as_flattened());
        self.checksum = XxHash3_64::oneshot_with_seed(seed, body);
        let mut frame = [0; FRAME_BYTES];
        frame[..4].copy_from_slice(&length.to_le_bytes());
        frame[4..].copy_from_slice(&self.checksum.to_le_bytes());
        frame
    }
}
