//! One connection to one writer, from Hello to its end.
//!
//! Messages leave in the order in which they were sent. One that depends on what the writer can do
//! waits for its Welcome, and so does everything after it.
//!
//! The queue holds references into shared plans, and is topped up a few chunks at a time. So a
//! stopped host costs little memory, and a message never waits behind more than those few chunks.

use std::collections::{BTreeMap, VecDeque};
use std::io::Write;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytes::Bytes;
use prost::Message as _;
use rustc_hash::FxHashMap;

use super::QueryId;
use crate::error::error;
use crate::mailbox::records::{Inputs, Sources};
use crate::wire::chunk::{HashedPlan, chunk_count};
use crate::wire::frame::{CHUNK_BYTES, FrameReader, MAX_CONTROL_BYTES};
use crate::wire::message::{Body, Message, Renew, Start, VERSIONS, WriterInfo, micros_until};
use crate::wire::{Features, Outbox};
use crate::{Error, Result};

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

#[derive(Debug)]
pub(super) struct Outgoing {
    pub(super) message: Message,
    /// The encoded `Common` of a first `Start`.
    pub(super) common: Bytes,
    /// The query or question that fails if the writer cannot take this.
    pub(super) owner: QueryId,
    pub(super) needs: Features,
    /// The ticket of a `Start` with inputs, which an older writer gets as handles.
    pub(super) inputs_of: Option<u64>,
}

impl From<Body> for Outgoing {
    fn from(body: Body) -> Self {
        Self {
            message: body.into(),
            common: Bytes::new(),
            owner: 0,
            needs: Features::NONE,
            inputs_of: None,
        }
    }
}

impl Outgoing {
    fn len(&self) -> usize {
        self.message.encoded_len() + self.common.len()
    }
}

#[derive(Debug, Default)]
pub(super) enum Greeting {
    #[default]
    NotSent,
    /// With the features that were offered.
    Sent(Features),
    /// A writer of the first release tells nothing of itself.
    Welcomed(Features, Option<Box<WriterInfo>>),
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
    /// Whether everything waits for the Welcome, which must show that this is the right writer.
    pub(super) checks_name: bool,
    pub(super) awaits_goodbye: bool,
    /// Why the host is given no new query on this connection, while it is not.
    pub(super) refusal: Option<crate::Error>,
    pub(super) needed: FxHashMap<u64, NeededPlan>,
    /// New deadlines wait here while the outbox is blocked, so that only each query's last is kept.
    pub(super) renewals: BTreeMap<QueryId, Option<Instant>>,
    outbox: Outbox,
    held: VecDeque<Outgoing>,
    held_bytes: usize,
    /// Since when writes have taken nothing of the outbox.
    blocked_since: Option<Instant>,
    /// Those that go as fast as the socket takes them, and those that wait for the pacer.
    free: Transfers,
    paced: Transfers,
}

impl Conversation {
    /// `None` before the Welcome.
    pub(super) fn features(&self) -> Option<Features> {
        match self.greeting {
            Greeting::Welcomed(features, _) => Some(features),
            Greeting::NotSent | Greeting::Sent(_) => None,
        }
    }

    pub(super) fn info(&self) -> Option<&WriterInfo> {
        match &self.greeting {
            Greeting::Welcomed(_, info) => info.as_deref(),
            Greeting::NotSent | Greeting::Sent(_) => None,
        }
    }

    pub(super) fn greet(&mut self, offered: Features) {
        if matches!(self.greeting, Greeting::NotSent) {
            self.greeting = Greeting::Sent(offered);
            self.outbox.send(Message {
                features: offered.0,
                ..Body::Hello(VERSIONS).into()
            });
        }
    }

    pub(super) fn would_hold(&self, outgoing: &Outgoing) -> bool {
        let depends_on_writer =
            outgoing.needs != Features::NONE || outgoing.inputs_of.is_some() || self.checks_name;
        self.features().is_none() && (depends_on_writer || !self.held.is_empty())
    }

    /// An error is for the message's owner alone.
    pub(super) fn send(&mut self, mut outgoing: Outgoing) -> Result<()> {
        if self.would_hold(&outgoing) {
            self.held_bytes += outgoing.len();
            self.held.push_back(outgoing);
            return Ok(());
        }

        let features = self.features().unwrap_or_default();
        check_features(features, outgoing.needs)?;
        if let (Some(ticket), Some(Body::Start(start))) =
            (outgoing.inputs_of, &mut outgoing.message.body)
            && !features.contains(Features::MAILBOX_V2)
        {
            give_handles(start, ticket, outgoing.common.len())?;
        }

        self.outbox.send_with(&outgoing.message, &outgoing.common);
        Ok(())
    }

    /// Sends what was waiting for the Welcome. Returns the owners of what this writer cannot take.
    pub(super) fn release_held(&mut self) -> Vec<(QueryId, Error)> {
        self.held_bytes = 0;

        let mut refused: Vec<(QueryId, Error)> = Vec::new();
        for outgoing in std::mem::take(&mut self.held) {
            let owner = outgoing.owner;
            if let Err(error) = self.send(outgoing) {
                refused.push((owner, error));
            }
        }
        refused
    }

    fn backlog(&self) -> usize {
        self.outbox.len() + self.held_bytes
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

        let backlog = self.backlog();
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
        self.backlog() >= 2 * MAX_BACKLOG_BYTES
    }

    pub(super) fn has_output(&self) -> bool {
        let has_renewals = !self.renewals.is_empty() && self.held.is_empty();
        !self.outbox.is_empty() || !self.free.is_empty() || has_renewals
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
        // A renewal must not overtake its query's `Start`.
        if self.blocked_since.is_none() && self.held.is_empty() {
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

pub(super) fn check_features(agreed: Features, needs: Features) -> Result<()> {
    if agreed.contains(needs) {
        return Ok(());
    }
    let purpose = needs.without(agreed).describe();
    Err(error!(
        Unsupported,
        "its writer is too old to {purpose}; upgrade it"
    ))
}

/// Rewrites the inputs of a `Start` as the handles that a writer of the first release passes on.
fn give_handles(start: &mut Start, ticket: u64, common_len: usize) -> Result<()> {
    let too_many = || {
        error!(
            TooLarge,
            "its writer is too old to take this many mailboxes at once; upgrade it, or use fewer tasks"
        )
    };
    let sources = Sources::decode(std::mem::take(&mut start.sources)).unwrap_or_default();
    let mut len = start.encoded_len() + common_len;

    for task in &mut start.tasks {
        let inputs = Inputs::decode(std::mem::take(&mut task.inputs)).unwrap_or_default();
        let handles = inputs.to_handles(&sources, ticket, task.stage, task.index);

        let mut encoded = Vec::new();
        for (handle, _) in handles.ok_or_else(too_many)? {
            handle.encode(&mut encoded);
        }

        // The margin is for the length of the field, and of the message around it.
        len += encoded.len() + 16;
        if len > MAX_CONTROL_BYTES {
            return Err(too_many());
        }
        task.inputs = encoded.into();
    }
    Ok(())
}
