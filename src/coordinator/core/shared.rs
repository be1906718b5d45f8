//! What a coordinator's queries have in common.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::conversation::Compression;
use super::exchanges::{ExchangeId, Exchanges};
use super::peers::Peers;
use super::plans::KnownPlans;
use super::relay::Relays;
use crate::Error;
use crate::coordinator::host::{Host, Relay};
use crate::wire::message::{Body, Discard};

/// While chunks wait for receipts, silent hosts are looked for this often.
const PACING_CHECK: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    /// A random number that sets this coordinator apart from all others.
    pub(crate) origin: u64,
    pub(crate) compression: Compression,
    pub(crate) relay: Relay,
    /// How long the fetches of its queries bear a host's silence.
    pub(crate) peer_timeout: std::time::Duration,
    /// Whether it is ticked several times a second even if nothing wakes it.
    pub(crate) ticks_unasked: bool,
}

#[derive(Debug)]
pub(super) struct Shared {
    pub(super) origin: u64,
    pub(super) peer_timeout: std::time::Duration,
    /// The time, as of the last tick.
    pub(super) now: Instant,
    pub(super) peers: Peers,
    pub(super) plans: KnownPlans,
    pub(super) relays: Relays,
    pub(super) exchanges: Exchanges,
    /// The hosts that each job has had a round on.
    pub(super) jobs: BTreeMap<u64, BTreeSet<Host>>,
    last_id: u64,
}

impl Shared {
    pub(super) fn new(settings: Settings, on_plan_drop: Waker, now: Instant) -> Self {
        Self {
            origin: settings.origin,
            peer_timeout: settings.peer_timeout,
            now,
            peers: Peers::new(settings.origin, settings.compression),
            plans: KnownPlans::new(on_plan_drop, settings.ticks_unasked),
            relays: Relays::new(settings.relay),
            exchanges: Exchanges::default(),
            jobs: BTreeMap::new(),
            last_id: 0,
        }
    }

    pub(super) fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Ends the leases of dropped plans, and keeps the others moving.
    pub(super) fn tend_plans(&mut self) {
        while let Some(plan) = self.plans.take_dropped() {
            self.relays.forget_plan(plan.id);
            for host in plan.hosts {
                self.peers.send(host, Body::Forget(plan.id));
            }
        }

        self.peers.release_chunks(self.now);
        for plan_id in self.peers.take_sent_plans() {
            self.relays.on_plan_sent(plan_id, self.now);
        }

        while let Some((plan_id, pullers)) = self.relays.take_due_offer(self.now) {
            for host in pullers {
                let remote = self.peers.find(host);
                if remote.is_ok_and(|remote| remote.conversation.needed.contains_key(&plan_id)) {
                    self.peers.send(host, Body::Offer(plan_id));
                }
            }
        }
    }

    /// When [`Self::tend_plans`] has something to do that no message will prompt.
    pub(super) fn next_timer(&self) -> Option<Instant> {
        let pacing = self
            .peers
            .is_holding_chunks_back()
            .then_some(self.now + PACING_CHECK);
        pacing.into_iter().chain(self.relays.next_offer_at()).min()
    }

    pub(super) fn on_source_failed(&mut self, puller: Host, plan_id: u64) {
        let needed = self.peers.get(puller).conversation.needed.get(&plan_id);
        if let Some(source) = needed.and_then(|needed| needed.source) {
            self.relays
                .on_source_failed(puller, self.peers.host(source), self.now);
        }
    }

    /// Stops using an exchange, and has its files removed if nobody else does.
    pub(super) fn release_exchange(&mut self, id: ExchangeId) {
        for (host, edge) in self.exchanges.remove_user(id) {
            self.peers.send(
                host,
                Body::Discard(Discard {
                    ticket: edge.ticket,
                    from: edge.from,
                    to: edge.to,
                    outputs: Vec::new(),
                }),
            );
        }
    }

    pub(super) fn end_job(&mut self, job: u64) {
        for host in self.jobs.remove(&job).unwrap_or_default() {
            self.peers.send(host, Body::EndJob(job));
        }
    }

    /// Forgets all that a host held for us, as its writer does when the connection ends.
    pub(super) fn on_host_lost(&mut self, host: Host, cause: &Error) {
        self.peers.reset(host, cause);
        self.plans.on_host_lost(host);
        self.forget_kept_on(host);
    }

    /// Forgets the jobs and outputs that a host's writer no longer has.
    pub(super) fn forget_kept_on(&mut self, host: Host) {
        self.exchanges.on_host_lost(host);
        for hosts in self.jobs.values_mut() {
            hosts.remove(&host);
        }
    }
}
