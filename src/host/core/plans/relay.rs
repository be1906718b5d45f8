//! Passing contents on to the other writers that pull them from this one, as the chunks land.

use std::collections::BTreeMap;
use std::time::Instant;

use super::cache::{Cache, ContentKind};
use crate::Result;
use crate::error::error;
use crate::host::core::budget::Budget;
use crate::host::core::connections::{Connections, Peer};
use crate::plan::Digest;
use crate::store::{HostStore, Room};
use crate::wire::chunk::{Chunk, chunk_count, compress};
use crate::wire::frame::CHUNK_BYTES;
use crate::wire::{DueChunk, MAX_WINDOW_BYTES, PacedSender};

/// The most contents that one writer pulls from another at once. It bounds what a puller can cost.
pub(super) const MAX_PULLS: usize = 64;
/// Honest receipts never let this much wait for one puller.
const MAX_UNREAD_BYTES: usize = 2 * MAX_WINDOW_BYTES as usize;

/// One content on its way to one puller.
#[derive(Clone, Copy, Debug)]
struct Feed {
    digest: Digest,
    /// How many of its chunks the sender has been given.
    queued_chunks: u32,
}

#[derive(Debug)]
pub(crate) struct Relay {
    /// By puller, and by what that calls the content.
    feeds: BTreeMap<(Peer, u64), Feed>,
    pub(crate) sender: PacedSender<Peer>,
    /// How many whole contents it has passed on.
    pub(crate) relayed: u64,
}

impl Relay {
    pub(super) fn new() -> Self {
        Self {
            feeds: BTreeMap::new(),
            sender: PacedSender::new(),
            relayed: 0,
        }
    }

    /// The puller's query may have overtaken this host's, so an unknown content is no error.
    pub(super) fn add(&mut self, puller: Peer, id: u64, digest: Digest) -> Result<()> {
        if self.feeds.range((puller, 0)..=(puller, u64::MAX)).count() >= MAX_PULLS {
            return Err(error!(
                Protocol,
                "the peer pulls more than {MAX_PULLS} plans at once"
            ));
        }

        self.remove(puller, id);
        let feed = Feed {
            digest,
            queued_chunks: 0,
        };
        self.feeds.insert((puller, id), feed);
        Ok(())
    }

    pub(crate) fn remove(&mut self, puller: Peer, id: u64) {
        self.feeds.remove(&(puller, id));
        self.sender.cancel(puller, id);
    }

    pub(super) fn remove_puller(&mut self, puller: Peer) {
        self.feeds.retain(|(other, _), _| *other != puller);
        self.sender.remove(puller);
    }

    /// Queues what has landed of a content for all who pull it.
    pub(super) fn on_progress(&mut self, cache: &Cache<impl Room>, digest: Digest) {
        for (&(puller, id), feed) in &mut self.feeds {
            if feed.digest == digest
                && let Some(landed) = cache.landed(digest)
            {
                let chunks = feed.queued_chunks..chunk_count(landed.filled);
                feed.queued_chunks = feed.queued_chunks.max(chunks.end);
                self.sender.push(puller, id, landed.len, chunks);
            }
        }
    }

    /// Sends the chunks that the link has room for.
    pub(super) fn send_chunks<S: HostStore>(
        &mut self,
        store: &S,
        cache: &Cache<S::Room>,
        connections: &mut Connections,
        budget: &mut Budget,
        now: Instant,
    ) {
        while let Some((puller, due)) = self.sender.pop() {
            let outbox = connections.outbox(puller);
            if outbox.len() > MAX_UNREAD_BYTES {
                tracing::warn!("another writer reports chunks that it has not read");
                self.remove_puller(puller);
                continue;
            }

            let digest = self.feeds[&(puller, due.plan)].digest;
            match read_chunk(store, cache, digest, due) {
                Ok((chunk, ends_content)) => {
                    outbox.send_chunk(due.plan, &chunk);
                    self.sender.on_sent(puller, chunk.body.len(), now);
                    if ends_content {
                        self.relayed += 1;
                        self.remove(puller, due.plan);
                    }
                }
                // The puller hears nothing more, and turns to its coordinator.
                Err(error) => {
                    tracing::info!(%error, "cannot pass a plan on");
                    self.remove(puller, due.plan);
                }
            }

            // A chunk is copied once, and may then be compressed.
            budget.count_bytes(2 * CHUNK_BYTES);
            if budget.is_spent() {
                return;
            }
        }
    }
}

/// A chunk, and whether it is the content's last.
fn read_chunk<S: HostStore>(
    store: &S,
    cache: &Cache<S::Room>,
    digest: Digest,
    due: DueChunk,
) -> Result<(Chunk, bool)> {
    // The content may have been evicted since the chunk was queued, and even be arriving anew.
    let offset = u64::from(due.number) * CHUNK_BYTES as u64;
    let landed = cache.landed(digest).filter(|landed| offset < landed.filled);
    let landed = landed.ok_or_else(|| error!(NotFound, "the plan has been evicted"))?;

    let end = landed.len.min(offset + CHUNK_BYTES as u64);
    let mut bytes = vec![0; (end - offset) as usize];
    store.read(landed.entry, offset, &mut bytes)?;

    // The coordinator knows whether compressing pays on this network.
    let compressed = landed.was_compressed.then(|| compress(&bytes)).flatten();
    let chunk = Chunk::new(due.number, bytes.into(), compressed);
    let chunk = match landed.kind {
        ContentKind::Plan => chunk,
        ContentKind::Broadcast(_) => chunk.of_broadcast(&digest),
    };
    Ok((chunk, end == landed.len))
}
