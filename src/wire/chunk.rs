//! A plan or a broadcast as the chunks in which it travels. Both are called *contents*.
//!
//! A plan is verified as a whole, by its digest. A broadcast has none, so each of its chunks carries
//! a checksum, which is made just before the chunk is copied to the socket.

use bytes::Bytes;
use twox_hash::XxHash3_64;

use super::frame::{CHUNK_BYTES, Kind};
use crate::plan::{Digest, SendingCache};
use crate::{Broadcast, BroadcastId, Plan};

/// A smaller content fits a few packets as it is.
const COMPRESS_FROM_BYTES: usize = 16 << 10;

/// The body of one frame, and how to read it.
#[derive(Debug)]
pub(crate) struct Chunk {
    pub(crate) kind: Kind,
    pub(crate) number: u32,
    pub(crate) checksum: u64,
    pub(crate) body: Bytes,
}

impl Chunk {
    /// A chunk with no checksum, whose body is `compressed` if it has such a form.
    pub(crate) fn new(number: u32, bytes: Bytes, compressed: Option<Bytes>) -> Self {
        let (kind, body) = match compressed {
            Some(body) => (Kind::Lz4Chunk, body),
            None => (Kind::Chunk, bytes),
        };
        Self {
            kind,
            number,
            checksum: 0,
            body,
        }
    }

    /// Makes it a chunk of the broadcast with this digest.
    pub(crate) fn of_broadcast(self, digest: &Digest) -> Self {
        Self {
            checksum: checksum(digest, self.number, &self.body),
            ..self
        }
    }
}

/// The checksum of a chunk's body. It differs for the same bytes in another place.
pub(crate) fn checksum(digest: &Digest, number: u32, body: &[u8]) -> u64 {
    XxHash3_64::oneshot(body) ^ BroadcastId::of(digest).0.wrapping_add(number.into())
}

/// How many chunks a content of `len` bytes has.
pub(crate) fn chunk_count(len: u64) -> u32 {
    len.div_ceil(CHUNK_BYTES as u64) as u32
}

/// `None` unless it saves an eighth, which is what pays for undoing it.
pub(crate) fn compress(bytes: &[u8]) -> Option<Bytes> {
    let packed = lz4_flex::block::compress(bytes);
    let pays = packed.len() <= bytes.len() / 8 * 7;
    pays.then(|| Bytes::copy_from_slice(&packed))
}

/// Fills `target` from a compressed body. False unless that gives exactly its length.
pub(crate) fn decompress(body: &[u8], target: &mut [u8]) -> bool {
    lz4_flex::block::decompress_into(body, target).is_ok_and(|len| len == target.len())
}

/// A content that a coordinator sends.
#[derive(Clone, Debug)]
pub(crate) enum Outgoing {
    Plan(Plan, Digest),
    Broadcast(Broadcast),
}

impl Outgoing {
    /// Hashes the plan unless that has been done, so call it outside any lock.
    pub(crate) fn plan(plan: &Plan) -> Self {
        let digest = plan.0.sending.digest(|| blake3::hash(&plan.0.bytes).into());
        Self::Plan(plan.clone(), digest)
    }

    pub(crate) fn digest(&self) -> Digest {
        match self {
            Self::Plan(_, digest) => *digest,
            Self::Broadcast(broadcast) => broadcast.0.digest,
        }
    }

    pub(crate) fn sending(&self) -> &SendingCache {
        match self {
            Self::Plan(plan, _) => &plan.0.sending,
            Self::Broadcast(broadcast) => &broadcast.0.sending,
        }
    }

    pub(crate) fn len(&self) -> u64 {
        self.as_ref().len() as u64
    }

    /// One chunk, sharing the content's memory.
    pub(crate) fn chunk(&self, number: u32, may_compress: bool) -> Chunk {
        let whole = Bytes::from_owner(self.clone());
        let start = number as usize * CHUNK_BYTES;
        let bytes = whole.slice(start..whole.len().min(start + CHUNK_BYTES));

        let mut compressed = None;
        if may_compress && whole.len() >= COMPRESS_FROM_BYTES {
            let count = chunk_count(self.len());
            compressed = self
                .sending()
                .compressed(number, count, || compress(&bytes));
        }

        let chunk = Chunk::new(number, bytes, compressed);
        match self {
            Self::Plan(..) => chunk,
            Self::Broadcast(broadcast) => chunk.of_broadcast(&broadcast.0.digest),
        }
    }
}

impl AsRef<[u8]> for Outgoing {
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Plan(plan, _) => &plan.0.bytes,
            // It fails only in a forked child, which cannot dispatch it.
            Self::Broadcast(broadcast) => broadcast.0.memory.bytes().unwrap_or_default(),
        }
    }
}

#[test]
fn a_chunk_is_compressed_once_however_often_its_plan_is_sent() {
    let plan = Plan::new(&vec![7_u8; 2 * CHUNK_BYTES]).unwrap();
    let [first, second] = [(); 2].map(|()| Outgoing::plan(&plan).chunk(1, true));
    assert!(first.body.len() < CHUNK_BYTES / 10);
    assert_eq!(first.body.as_ptr(), second.body.as_ptr());
}
