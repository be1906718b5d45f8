//! The hosts that a query has contacted, and what each must be told when it changes or ends.

use std::time::Instant;

use bytes::Bytes;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::QueryId;
use super::shared::Shared;
use super::starts::Start;
use crate::coordinator::host::Host;
use crate::error::prefix;
use crate::wire::chunk::HashedPlan;
use crate::wire::message::{Body, Open, PlanSource, Stop, StopMode, WireKey, micros_until};

/// A plan up to this size follows its first `Start` unasked, which saves a round trip. A larger one
/// waits until the writer has room and has not got it from someone else.
const UNASKED_PLAN_BYTES: u64 = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Standing {
    /// Its writer has the query.
    Open,
    /// Its writer has released the query by itself.
    Released,
}

/// What a host's first `Start` tells it beside `Common`.
#[derive(Debug, Default)]
pub(super) struct Introduction {
    /// The coordinator has no lease on the plan there yet.
    pub(super) lacks_plan: bool,
    pub(super) source: Option<(Host, PlanSource)>,
    pub(super) widest: u32,
    pub(super) tasks: u64,
}

#[derive(Debug)]
pub(super) struct Contacts {
    pub(super) id: QueryId,
    pub(super) key: WireKey,
    pub(super) plan: HashedPlan,
    pub(super) plan_id: u64,
    /// The encoded part that every host gets once.
    pub(super) common: Bytes,
    /// The ticket of its mailboxes, if it has any.
    pub(super) ticket: Option<u64>,
    hosts: FxHashMap<Host, Standing>,
}

impl Contacts {
    pub(super) fn new(
        id: QueryId,
        key: WireKey,
        plan: HashedPlan,
        plan_id: u64,
        hosts: usize,
    ) -> Self {
        Self {
            id,
            key,
            plan,
            plan_id,
            common: Bytes::new(),
            ticket: None,
            hosts: FxHashMap::with_capacity_and_hasher(hosts, FxBuildHasher),
        }
    }

    /// Whether `host` has the query, so that its reports count.
    pub(super) fn is_open_on(&self, host: Host) -> bool {
        self.hosts.get(&host) == Some(&Standing::Open)
    }

    pub(super) fn has_contacted(&self, host: Host) -> bool {
        self.hosts.contains_key(&host)
    }

    /// Opens the query on a host.
    pub(super) fn introduce(
        &mut self,
        shared: &mut Shared,
        host: Host,
        introduction: Introduction,
        deadline: Option<Instant>,
    ) {
        let (source_host, source) = introduction.source.unzip();
        let follows = introduction.lacks_plan
            && source_host.is_none()
            && self.plan.len() <= UNASKED_PLAN_BYTES;
        let open = Open {
            query: self.id,
            remaining_us: micros_until(deadline, shared.now),
            widest: introduction.widest,
            tasks: introduction.tasks,
            plan_source: source.map(Box::new),
            plan_follows: follows,
            ticket: self.ticket.unwrap_or(0),
            ..Open::default()
        };

        self.hosts.insert(host, Standing::Open);
        shared
            .peers
            .need_plan(host, self.plan_id, &self.plan, source_host);
        shared.peers.send_with(host, Body::Open(open), &self.common);
        if follows {
            shared.peers.send_plan(host, self.plan_id, 0);
        }
    }

    pub(super) fn send(&self, shared: &mut Shared, host: Host, mut start: Start) {
        start.tasks.query = self.id;
        shared.peers.send(host, Body::Tasks(start.tasks));
    }

    pub(super) fn renew(&self, shared: &mut Shared, deadline: Option<Instant>) {
        for host in self.open_hosts() {
            shared.peers.renew(host, self.id, deadline);
        }
    }

    pub(super) fn finish(&self, shared: &mut Shared) {
        for host in self.open_hosts() {
            shared
                .peers
                .send(host, self.stop(StopMode::Finish, "", None));
        }
    }

    pub(super) fn on_released(&mut self, shared: &mut Shared, host: Host) {
        self.hosts.insert(host, Standing::Released);
        self.let_go_of(shared, host);
    }

    /// The connection has taken all of the query's state there with it.
    pub(super) fn on_host_lost(&mut self, host: Host) {
        self.hosts.remove(&host);
    }

    /// Ends the query on every host.
    pub(super) fn close(self, shared: &mut Shared, mode: StopMode, reason: &str) {
        for (&host, standing) in &self.hosts {
            match standing {
                Standing::Open => {
                    self.let_go_of(shared, host);
                    shared.peers.send(host, self.stop(mode, reason, None));
                }
                Standing::Released if mode == StopMode::Release => {}
                Standing::Released => shared
                    .peers
                    .send(host, self.stop(mode, reason, Some(self.key))),
            }
        }
    }

    fn let_go_of(&self, shared: &mut Shared, host: Host) {
        shared.peers.release_plan(host, self.plan_id);
        shared
            .peers
            .get(host)
            .conversation
            .renewals
            .remove(&self.id);
    }

    fn open_hosts(&self) -> impl Iterator<Item = Host> {
        let hosts = self.hosts.iter();
        hosts
            .filter(|(_, standing)| **standing == Standing::Open)
            .map(|(host, _)| *host)
    }

    fn stop(&self, mode: StopMode, reason: &str, key: Option<WireKey>) -> Body {
        Body::Stop(Stop {
            query: self.id,
            mode: mode as i32,
            reason: brief(reason),
            key,
        })
    }
}

/// A store keeps less of a reason than this anyway.
pub(super) fn brief(reason: &str) -> String {
    prefix(reason, 1024).into()
}
