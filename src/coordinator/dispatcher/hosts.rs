//! What the coordinator keeps for each host, and how plans get there.
//!
//! A host's queue holds references into one shared plan, and is topped up a few chunks at a time.
//! So a stopped host costs little memory, and a control message or a small plan never waits behind
//! more than those few chunks of a large one.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::io::Write;
use std::ops::{Index, IndexMut};
use std::time::{Duration, Instant};

use super::{Dispatcher, QueryId};
use crate::coordinator::round::Host;
use crate::error::error;
use crate::wire::frame::{CHUNK_BYTES, FrameReader, Outbox};
use crate::wire::message::{Body, Renew, VERSIONS, micros};
use crate::wire::wire_plan::{Digest, WirePlan};
use crate::{Deadline, Error, Result};

/// A plan up to this size follows its first `Start` unasked, which saves a round trip. A larger one
/// waits until the writer has room and has not got it from someone else.
const UNASKED_PLAN_BYTES: usize = 256 << 10;
const TOP_UP_BYTES: usize = 4 * CHUNK_BYTES;
/// A host gets no new queries with this much unsent,
const MAX_BACKLOG_BYTES: usize = 64 << 20;
/// or with this much if it has taken none of it for a while.
const STUCK_BACKLOG_BYTES: usize = 4 << 20;
const STUCK_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Connection {
    pub(super) name: String,
    pub(super) reader: FrameReader,
    pub(super) greeted: bool,
    pub(super) awaits_goodbye: bool,
    outbox: Outbox,
    /// Since when writes have taken nothing of the outbox.
    blocked_since: Option<Instant>,
    /// New deadlines wait here while the outbox is blocked, so that only each query's last is kept.
    pub(super) renewals: HashMap<QueryId, Deadline>,
    /// The plans that open queries need here, by id, with the number of those queries.
    needed: HashMap<u64, (WirePlan, usize)>,
    /// Plans on their way, by id, with the next chunk of each. They take turns.
    transfers: VecDeque<(u64, u32)>,
}

/// The hosts in service, by index. An index is not used again, so a stale [`Host`] names nobody.
///
/// Whatever is kept elsewhere may index this: a host is retired only after a reset has taken it out
/// of every plan and ended every open query that involves it.
#[derive(Default)]
pub(super) struct Hosts {
    connections: BTreeMap<usize, Connection>,
    added: usize,
}

impl Hosts {
    pub(super) fn iter(&self) -> impl Iterator<Item = &Connection> {
        self.connections.values()
    }

    pub(super) fn indexes(&self) -> Vec<usize> {
        self.connections.keys().copied().collect()
    }
}

impl Index<usize> for Hosts {
    type Output = Connection;

    fn index(&self, index: usize) -> &Connection {
        &self.connections[&index]
    }
}

impl IndexMut<usize> for Hosts {
    fn index_mut(&mut self, index: usize) -> &mut Connection {
        self.connections
            .get_mut(&index)
            .expect("nothing refers to a retired host")
    }
}

pub(super) struct KnownPlan {
    id: u64,
    /// How many separately built plans with this digest are alive.
    copies: usize,
    /// The hosts that hold a lease on it for us.
    hosts: HashSet<usize>,
}

impl Dispatcher {
    pub(crate) fn add_host(&mut self, name: &str) -> Host {
        let index = self.hosts.added;
        self.hosts.added += 1;
        self.hosts.connections.insert(
            index,
            Connection {
                name: name.into(),
                ..Connection::default()
            },
        );
        Host {
            coordinator: self.origin,
            index,
        }
    }

    /// Forgets a host whose bytes nothing can carry any more.
    pub(crate) fn retire(&mut self, host: Host) {
        self.reset(host, error!(Unreachable, "its link was released"));
        self.hosts.connections.remove(&host.index);
    }

    pub(super) fn check_host(&self, host: Host) -> Result<()> {
        if host.coordinator != self.origin {
            return Err(error!(
                InvalidInput,
                "the round names a host of another coordinator"
            ));
        }
        let known = self.hosts.connections.get(&host.index).ok_or_else(|| {
            error!(
                InvalidInput,
                "the round names a host whose link has been released; keep a link while its host is in use"
            )
        })?;
        let is_stuck = known
            .blocked_since
            .is_some_and(|since| since.elapsed() >= STUCK_AFTER);
        match known.outbox.len() {
            0..STUCK_BACKLOG_BYTES => Ok(()),
            STUCK_BACKLOG_BYTES..MAX_BACKLOG_BYTES if !is_stuck => Ok(()),
            backlog => Err(error!(
                Busy,
                "it has not read the last {backlog} bytes; it may be stopped"
            )
            .on_host(&known.name)),
        }
    }

    /// The queue of a host, for sending something.
    pub(super) fn outbox(&mut self, host: usize) -> &mut Outbox {
        self.stirred.insert(host);
        let connection = &mut self.hosts[host];
        if !std::mem::replace(&mut connection.greeted, true) {
            connection.outbox.send(Body::Hello(VERSIONS));
        }
        &mut connection.outbox
    }

    pub(super) fn broadcast(&mut self, body: &Body) {
        for host in self.hosts.indexes() {
            // A host that reads nothing is left to its times to live.
            if !self.closed && self.hosts[host].outbox.len() < 2 * MAX_BACKLOG_BYTES {
                self.outbox(host).send(body.clone());
            }
        }
    }

    /// The hosts that have had something new to send since the last call.
    pub(crate) fn take_stirred(&mut self) -> impl Iterator<Item = Host> + use<> {
        let coordinator = self.origin;
        std::mem::take(&mut self.stirred)
            .into_iter()
            .map(move |index| Host { coordinator, index })
    }

    pub(crate) fn has_output(&self, host: Host) -> bool {
        let connection = &self.hosts[host.index];
        connection.outbox.len() != 0
            || !connection.transfers.is_empty()
            || !connection.renewals.is_empty()
    }

    /// Makes one write to `host`. Zero means that there is nothing to send, or that `sink` is full.
    pub(crate) fn transmit(&mut self, host: Host, sink: &mut impl Write) -> Result<usize> {
        let Connection {
            outbox,
            blocked_since,
            renewals,
            needed,
            transfers,
            ..
        } = &mut self.hosts[host.index];
        if blocked_since.is_none() {
            for (query, deadline) in std::mem::take(renewals) {
                let remaining_us = deadline.remaining().map(micros);
                outbox.send(Body::Renew(Renew {
                    query,
                    remaining_us,
                }));
            }
        }
        while outbox.len() < TOP_UP_BYTES
            && let Some((id, chunk)) = transfers.pop_front()
        {
            let plan = &needed[&id].0;
            let (kind, body) = plan.chunk(chunk, self.compress, &mut self.stats.chunks_compressed);
            outbox.send_chunk(kind, id, chunk, body);
            if chunk + 1 < plan.chunks() {
                transfers.push_back((id, chunk + 1));
            } else {
                self.stats.plan_transfers += 1;
            }
        }
        let written = outbox.write_to(sink)?;
        self.stats.bytes_sent += written as u64;
        *blocked_since =
            (written == 0 && outbox.len() != 0).then(|| blocked_since.unwrap_or_else(Instant::now));
        Ok(written)
    }

    /// Forgets a connection that has ended, and fails the queries that depend on it. The next
    /// thing sent to the host starts a new conversation.
    pub(crate) fn reset(&mut self, host: Host, cause: Error) {
        let name = std::mem::take(&mut self.hosts[host.index].name);
        tracing::debug!(host = name, %cause, "connection ended");
        let cause = cause.on_host(&name);
        self.hosts[host.index] = Connection {
            name,
            ..Connection::default()
        };
        self.stirred.remove(&host.index);
        for plan in self.plans.values_mut() {
            plan.hosts.remove(&host.index);
        }
        for query in self.queries.values_mut() {
            query.contacted.remove(&host);
        }
        self.abort_where(|query| query.involves(host), &cause);
    }

    /// The id under which hosts know a plan. Equal plans share one.
    pub(super) fn plan_id(&mut self, plan: &WirePlan) -> u64 {
        let id = self.next_id();
        let known = self
            .plans
            .entry(plan.digest())
            .or_insert_with(|| KnownPlan {
                id,
                copies: 0,
                hosts: HashSet::new(),
            });
        known.copies += usize::from(plan.notify_on_drop(&self.drop_listener));
        known.id
    }

    /// Notes that a query needs `plan` on `host`. Returns whether the plan follows unasked.
    pub(super) fn need_plan(&mut self, host: usize, id: u64, plan: &WirePlan) -> bool {
        let connection = &mut self.hosts[host];
        connection
            .needed
            .entry(id)
            .or_insert_with(|| (plan.clone(), 0))
            .1 += 1;
        let is_new = self
            .plans
            .get_mut(&plan.digest())
            .is_some_and(|known| known.hosts.insert(host));
        let follows = is_new && plan.plan.size() <= UNASKED_PLAN_BYTES;
        connection.transfers.extend(follows.then_some((id, 0)));
        follows
    }

    /// Undoes [`Self::need_plan`]. A transfer that nobody needs any more stops where it is.
    pub(super) fn release_plan(&mut self, host: usize, id: u64) {
        let connection = &mut self.hosts[host];
        let Some((_, queries)) = connection.needed.get_mut(&id) else {
            return;
        };
        *queries -= 1;
        if *queries == 0 {
            connection.needed.remove(&id);
            connection.transfers.retain(|(other, _)| *other != id);
        }
    }

    pub(super) fn on_want(&mut self, host: Host, id: u64) {
        let connection = &mut self.hosts[host.index];
        // If it is not needed, the `Stop` that says so is on its way.
        if connection.needed.contains_key(&id) {
            connection.transfers.retain(|(other, _)| *other != id);
            connection.transfers.push_back((id, 0));
            self.stirred.insert(host.index);
        }
    }

    pub(super) fn on_plan_dropped(&mut self, digest: Digest) {
        let Some(known) = self.plans.get_mut(&digest) else {
            return;
        };
        known.copies -= 1;
        if known.copies == 0
            && let Some(KnownPlan { id, hosts, .. }) = self.plans.remove(&digest)
        {
            hosts
                .into_iter()
                .for_each(|host| self.outbox(host).send(Body::Forget(id)));
        }
    }
}
