//! A plan as the chunks in which it travels.

use bytes::Bytes;

use super::frame::{CHUNK_BYTES, Kind};
use crate::Plan;
use crate::plan::Digest;

/// A smaller plan fits a few packets as it is.
const COMPRESS_FROM_BYTES: usize = 16 << 10;

/// The body of one frame, and how to read it.
#[derive(Debug)]
pub(crate) struct Chunk {
    pub(crate) kind: Kind,
    pub(crate) number: u32,
    pub(crate) body: Bytes,
}

/// How many chunks a plan of `len` bytes has.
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

/// A plan whose digest is known.
#[derive(Clone, Debug)]
pub(crate) struct HashedPlan {
    pub(crate) plan: Plan,
    pub(crate) digest: Digest,
}

impl HashedPlan {
    /// Hashes the plan unless that has been done, so call it outside any lock.
    pub(crate) fn new(plan: &Plan) -> Self {
        let digest = plan.0.sending.digest(|| blake3::hash(&plan.0.bytes).into());

        Self {
            plan: plan.clone(),
            digest,
        }
    }

    pub(crate) fn len(&self) -> u64 {
        self.plan.size() as u64
    }

    /// One chunk, sharing the plan's memory.
    pub(crate) fn chunk(&self, number: u32, may_compress: bool) -> Chunk {
        let start = number as usize * CHUNK_BYTES;
        let range = start..self.plan.size().min(start + CHUNK_BYTES);

        if may_compress && self.plan.size() >= COMPRESS_FROM_BYTES {
            let cache = &self.plan.0.sending;
            let compressed = cache.compressed(number, chunk_count(self.len()), || {
                compress(&self.as_ref()[range.clone()])
            });
            if let Some(body) = compressed {
                let kind = Kind::Lz4Chunk;
                return Chunk { kind, number, body };
            }
        }

        Chunk {
            kind: Kind::Chunk,
            number,
            body: Bytes::from_owner(self.clone()).slice(range),
        }
    }
}

impl AsRef<[u8]> for HashedPlan {
    fn as_ref(&self) -> &[u8] {
        &self.plan.0.bytes
    }
}

#[test]
fn a_chunk_is_compressed_once_however_often_its_plan_is_sent() {
    let plan = Plan::new(&vec![7_u8; 2 * CHUNK_BYTES]).unwrap();
    let [first, second] = [(); 2].map(|()| HashedPlan::new(&plan).chunk(1, true));
    assert!(first.body.len() < CHUNK_BYTES / 10);
    assert_eq!(first.body.as_ptr(), second.body.as_ptr());
}
