//! One connection to one writer, from Hello to its end.
//!
//! Messages leave in the order in which they were sent, without waiting for the Welcome.
//!
//! The queue holds references into shared plans, and is topped up a few chunks at a time. So a
//! stopped host costs little memory, and a message never waits behind more than those few chunks.

use std::collections::BTreeMap;
use std::io::Write;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::QueryId;
use crate::Result;
use crate::error::error;
use crate::wire::chunk::Outgoing;
use crate::wire::frame::{CHUNK_BYTES, FrameReader};
use crate::wire::message::{Body, Hello, Message, Renew, Welcome, micros_until};
use crate::wire::{ChunkQueue, DueChunk, Outbox};

const TOP_UP_BYTES: usize = 4 * CHUNK_BYTES;
/// A host gets no new queries with this much unsent,
const MAX_BACKLOG_BYTES: usize = 64 << 20;
/// or with this much if it has taken none of it for a while.
const STUCK_BACKLOG_BYTES: usize = 4 << 20;
const STUCK_AFTER: Duration = Duration::from_secs(1);

/// When plans are compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Compression {
    Never,
    OnSlowLinks,
    Always,
}

/// What is known of the way to a host. The default is that of an engine's own transport.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Route {
    /// Where it is on TCP.
    pub(crate) resolved: Option<SocketAddr>,
    /// It is on this machine, so its bytes share no link with the others'.
    pub(crate) is_local: bool,
    /// Its link is faster than the compressor.
    pub(crate) is_fast: bool,
}

impl Route {
    pub(super) fn is_paced(self) -> bool {
        self.resolved.is_some() && !self.is_local
    }
}

#[derive(Debug, Default)]
pub(super) enum Greeting {
    #[default]
    NotSent,
    Sent,
    Welcomed(Box<Welcome>),
}

/// A plan or a broadcast that open queries need on this host.
#[derive(Debug)]
pub(super) struct NeededPlan {
    pub(super) plan: Outgoing,
    pub(super) queries: usize,
    /// The host that was named as its source.
    pub(super) source: Option<usize>,
}

#[derive(Debug, Default)]
pub(super) struct Conversation {
    pub(super) reader: FrameReader,
    pub(super) greeting: Greeting,
    /// Whether the writer reports the chunks that it gets, so that they can be paced.
    pub(super) has_receipts: bool,
    pub(super) awaits_goodbye: bool,
    /// Why the host is given no new query on this connection, while it is not.
    pub(super) refusal: Option<crate::Error>,
    pub(super) needed: FxHashMap<u64, NeededPlan>,
    /// New deadlines wait here while the outbox is blocked, so that only each query's last is kept.
    pub(super) renewals: BTreeMap<QueryId, Option<Instant>>,
    outbox: Outbox,
    /// Since when writes have taken nothing of the outbox.
    blocked_since: Option<Instant>,
    /// The chunks that go as fast as the socket takes them.
    pub(super) unpaced: ChunkQueue,
}

impl Conversation {
    /// `None` until it has come.
    pub(super) fn welcome(&self) -> Option<&Welcome> {
        match &self.greeting {
            Greeting::Welcomed(welcome) => Some(welcome),
            Greeting::NotSent | Greeting::Sent => None,
        }
    }

    /// How many of this coordinator's queries the writer has.
    pub(super) fn open_queries(&self) -> usize {
        let is_plan = |it: &&NeededPlan| matches!(it.plan, Outgoing::Plan(..));
        self.needed
            .values()
            .filter(is_plan)
            .map(|it| it.queries)
            .sum()
    }

    pub(super) fn greet(&mut self, hello: Hello) {
        self.greeting = Greeting::Sent;
        self.has_receipts = hello.has_receipts;
        self.outbox.send(Body::Hello(hello));
    }

    /// Sends `body` merged with `shared`, which is another message's encoding.
    pub(super) fn send(&mut self, body: Body, shared: &Bytes) {
        self.outbox.send_with(&Message::from(body), shared);
    }

    /// Fails if the host is to be given no new query: it is refused, or too far behind.
    pub(super) fn check_backlog(&self, now: Instant) -> Result<()> {
        if let Some(refusal) = &self.refusal {
            return Err(refusal.clone());
        }

        let is_stuck = self
            .blocked_since
            .is_some_and(|since| since + STUCK_AFTER <= now);
        let limit = if is_stuck {
            STUCK_BACKLOG_BYTES
        } else {
            MAX_BACKLOG_BYTES
        };

        let backlog = self.outbox.len();
        if backlog >= limit {
            return Err(error!(
                Busy,
                "it has not read the last {backlog} bytes; it may be stopped"
            ));
        }
        Ok(())
    }

    /// Whether it has left so much unread that not even cancels are worth queueing.
    pub(super) fn is_hopeless(&self) -> bool {
        self.outbox.len() >= 2 * MAX_BACKLOG_BYTES
    }

    pub(super) fn has_output(&self) -> bool {
        !self.outbox.is_empty() || !self.unpaced.is_empty() || !self.renewals.is_empty()
    }

    /// The next unpaced chunk, if the outbox is running low.
    pub(super) fn top_up(&mut self) -> Option<DueChunk> {
        if self.outbox.len() >= TOP_UP_BYTES {
            return None;
        }
        self.unpaced.pop()
    }

    /// Puts a chunk of a needed plan in the outbox, and returns the length of its body.
    pub(super) fn send_chunk(&mut self, due: DueChunk, may_compress: bool) -> usize {
        let plan = &self.needed[&due.plan].plan;
        let chunk = plan.chunk(due.number, may_compress);
        self.outbox.send_chunk(due.plan, &chunk);
        chunk.body.len()
    }

    /// Makes one write. Zero means that there is nothing to send, or that `sink` is full.
    pub(super) fn write_to(&mut self, sink: &mut impl Write, now: Instant) -> Result<usize> {
        if self.blocked_since.is_none() {
            while let Some((query, deadline)) = self.renewals.pop_first() {
                let remaining_us = micros_until(deadline, now);
                self.outbox.send(Body::Renew(Renew {
                    query,
                    remaining_us,
                }));
            }
        }

        let written = self.outbox.write_to(sink)?;
        if written != 0 || self.outbox.is_empty() {
            self.blocked_since = None;
        } else if self.blocked_since.is_none() {
            self.blocked_since = Some(now);
        }
        Ok(written)
    }
}
