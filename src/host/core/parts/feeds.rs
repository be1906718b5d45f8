//! The plans that other writers are pulling from this one.

use std::collections::BTreeMap;

use super::ids::Peer;
use crate::Result;
use crate::error::error;
use crate::plan::Digest;
use crate::wire::Pacer;

/// The most plans that one writer pulls from another at once.
pub(crate) const MAX_PULLS: usize = 64;

/// One plan on its way to one puller.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Feed {
    /// What the puller calls the plan.
    pub(crate) id: u64,
    pub(crate) digest: Digest,
    pub(crate) next_chunk: u32,
}

#[derive(Debug)]
pub(crate) struct Feeds {
    by_puller: BTreeMap<Peer, Vec<Feed>>,
    pub(crate) pacer: Pacer<Peer>,
}

impl Feeds {
    pub(crate) fn new() -> Self {
        Self {
            by_puller: BTreeMap::new(),
            pacer: Pacer::new(),
        }
    }

    pub(crate) fn add(&mut self, puller: Peer, id: u64, digest: Digest) -> Result<()> {
        let feeds = self.by_puller.entry(puller).or_default();
        if feeds.len() >= MAX_PULLS {
            return Err(error!(
                Protocol,
                "the peer pulls more than {MAX_PULLS} plans at once"
            ));
        }

        feeds.push(Feed {
            id,
            digest,
            next_chunk: 0,
        });
        Ok(())
    }

    pub(crate) fn of(&self, puller: Peer) -> &[Feed] {
        self.by_puller.get(&puller).map_or(&[], Vec::as_slice)
    }

    /// Notes that a chunk has been sent. The puller's other plans come before this one's next.
    pub(crate) fn advance(&mut self, puller: Peer, feed: Feed, chunk_count: u32) {
        self.remove(puller, feed.id);

        let next_chunk = feed.next_chunk + 1;
        if next_chunk < chunk_count {
            let feeds = self.by_puller.entry(puller).or_default();
            feeds.push(Feed { next_chunk, ..feed });
        }
    }

    pub(crate) fn remove(&mut self, puller: Peer, id: u64) {
        let Some(feeds) = self.by_puller.get_mut(&puller) else {
            return;
        };
        feeds.retain(|feed| feed.id != id);
        if feeds.is_empty() {
            self.by_puller.remove(&puller);
        }
    }

    pub(crate) fn remove_puller(&mut self, puller: Peer) {
        self.by_puller.remove(&puller);
        self.pacer.remove(puller);
    }

    /// Notes that more of a plan of `len` bytes can be sent.
    pub(crate) fn on_progress(&mut self, digest: Digest, len: u64) {
        for (puller, feeds) in &self.by_puller {
            if feeds.iter().any(|feed| feed.digest == digest) {
                self.pacer.request(*puller, len);
            }
        }
    }
}
