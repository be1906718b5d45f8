//! One connection to one writer, from Hello to its end.
//!
//! Messages leave in the order in which they were sent, without waiting for the Welcome.
//!
//! The queue holds references into shared plans, and is topped up a few chunks at a time. So a
//! stopped host costs little memory, and a message never waits behind more than those few chunks.

use std::collections::{BTreeMap, VecDeque};
use std::io::Write;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::QueryId;
use crate::Result;
use crate::error::error;
use crate::wire::Outbox;
use crate::wire::chunk::{HashedPlan, chunk_count};
use crate::wire::frame::{CHUNK_BYTES, FrameReader};
use crate::wire::message::{Body, Hello, Message, Renew, Welcome, micros_until};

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

/// A plan that open queries need on this host.
#[derive(Debug)]
pub(super) struct NeededPlan {
    pub(super) plan: HashedPlan,
    pub(super) queries: usize,
    /// The host that was named as its source.
    pub(super) source: Option<usize>,
}

/// A chunk that has been put in the outbox.
pub(super) struct SentChunk {
    pub(super) plan: u64,
    pub(super) bytes: usize,
    pub(super) is_last: bool,
}

/// Plans on their way, by id, with the next chunk of each. They take turns.
type Transfers = VecDeque<(u64, u32)>;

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
    /// Those that go as fast as the socket takes them, and those that wait for the pacer.
    free: Transfers,
    paced: Transfers,
}

impl Conversation {
    /// `None` until it has come.
    pub(super) fn welcome(&self) -> Option<&Welcome> {
        match &self.greeting {
            Greeting::Welcomed(welcome) => Some(welcome),
            Greeting::NotSent | Greeting::Sent => None,
        }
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
        !self.outbox.is_empty() || !self.free.is_empty() || !self.renewals.is_empty()
    }

    /// Starts to send a needed plan, or starts again.
    pub(super) fn begin_transfer(&mut self, plan: u64, first_chunk: u32, is_paced: bool) {
        self.end_transfer(plan);
        if first_chunk < chunk_count(self.needed[&plan].plan.len()) {
            let transfers = if is_paced {
                &mut self.paced
            } else {
                &mut self.free
            };
            transfers.push_back((plan, first_chunk));
        }
    }

    pub(super) fn end_transfer(&mut self, plan: u64) {
        self.free.retain(|(other, _)| *other != plan);
        self.paced.retain(|(other, _)| *other != plan);
    }

    /// The length of the plan whose chunk is next for the pacer.
    pub(super) fn next_paced_len(&self) -> Option<u64> {
        let (plan, _) = self.paced.front()?;
        Some(self.needed[plan].plan.len())
    }

    pub(super) fn wants_top_up(&self) -> bool {
        self.outbox.len() < TOP_UP_BYTES
    }

    /// Puts the next chunk of one kind of transfer in the outbox.
    pub(super) fn send_chunk(
        &mut self,
        is_paced: bool,
        may_compress: bool,
        compressions: &mut u64,
    ) -> Option<SentChunk> {
        let transfers = if is_paced {
            &mut self.paced
        } else {
            &mut self.free
        };
        let (id, number) = transfers.pop_front()?;
        let plan = &self.needed[&id].plan;

        let is_last = number + 1 == chunk_count(plan.len());
        if !is_last {
            transfers.push_back((id, number + 1));
        }

        let chunk = plan.chunk(number, may_compress, compressions);
        self.outbox
            .send_chunk(chunk.kind, id, chunk.number, &chunk.body);
        Some(SentChunk {
            plan: id,
            bytes: chunk.body.len(),
            is_last,
        })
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
