//! The bytes of a file: the partition's identity, its framed batches, and an end marker.

use twox_hash::XxHash3_64;

use crate::mailbox::frames::{Chain, FRAME_BYTES, MAX_BATCH_BYTES, frame};

pub(in crate::mailbox) const VERSION: u32 = 1;

/// The length that marks the last frame, whose body is the totals.
pub(super) const END: u32 = u32::MAX;
pub(super) const TOTALS_BYTES: usize = 16;

const _: () = assert!(MAX_BATCH_BYTES < END as usize);

/// The last frame and its body.
pub(in crate::mailbox) fn end_marker(chain: &Chain) -> [u8; FRAME_BYTES + TOTALS_BYTES] {
    let totals = [chain.batches(), chain.bytes()].map(u64::to_le_bytes);
    let totals = totals.as_flattened();
    let checksum = XxHash3_64::oneshot_with_seed(chain.seed(END), totals);

    let mut marker = [0; FRAME_BYTES + TOTALS_BYTES];
    marker[..FRAME_BYTES].copy_from_slice(&frame(END, checksum));
    marker[FRAME_BYTES..].copy_from_slice(totals);
    marker
}
