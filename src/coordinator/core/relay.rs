//! Which hosts get a new plan from each other.
//!
//! They form a binary tree. The coordinator sends two copies, and each writer passes chunks on as
//! they land, so the last host has the plan little later than the first. Only the bytes go that way:
//! a writer whose source fails it asks the coordinator, and its query notices nothing.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::peers::{Peers, RemoteHost};
use crate::coordinator::host::{Host, Relay};
use crate::wire::message::PlanSource;

const FAN_OUT: usize = 2;

// Below any of these, the hops cost more than the copies that they save.
const MIN_HOSTS: usize = 8;
const MIN_PLAN_BYTES: u64 = 16 << 10;
const MIN_TOTAL_BYTES: u64 = 512 << 10;

/// How long a source may be silent. Each level waits longer than the one above it, so that when a
/// writer fails, only its own children turn to the coordinator.
const SILENCE: Duration = Duration::from_millis(200);
const SILENCE_PER_LEVEL: Duration = Duration::from_millis(150);

/// How long a host that has failed is left out. Without that, one writer that the others cannot
/// reach makes every new plan three times as slow.
const AVOIDANCE: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
struct Reputation {
    /// It did not deliver, so until then it is only a leaf.
    poor_source_until: Option<Instant>,
    /// The last source that did not deliver to it.
    failed_source: Option<Host>,
    /// Two different ones did not, so the fault is likely its own. Until then it is served directly.
    poor_puller_until: Option<Instant>,
}

#[derive(Debug, Default)]
pub(super) struct Relays {
    policy: Relay,
    reputations: BTreeMap<Host, Reputation>,
}

impl Relays {
    pub(super) fn new(policy: Relay) -> Self {
        Self {
            policy,
            ..Self::default()
        }
    }

    /// Chooses a source for those of `lacking` that should not get the plan from the coordinator.
    pub(super) fn choose_sources(
        &mut self,
        peers: &Peers,
        plan_len: u64,
        lacking: &[Host],
        now: Instant,
    ) -> BTreeMap<Host, (Host, PlanSource)> {
        let mut sources = BTreeMap::new();
        if !self.pays(lacking.len(), plan_len) {
            return sources;
        }

        let mut members: Vec<_> = lacking
            .iter()
            .filter_map(|host| Some((*host, peers.find(*host).ok()?)))
            .filter(|(host, remote)| self.can_pull(*host, remote, now))
            .map(|(host, remote)| (host, self.as_source(host, remote, now)))
            .collect();
        if !self.pays(members.len(), plan_len) {
            return sources;
        }

        // The tree is a heap, so those that come last are its leaves.
        members.sort_by_key(|(_, as_source)| as_source.is_none());
        for (position, (host, _)) in members.iter().enumerate().skip(FAN_OUT) {
            let (parent, Some(source)) = &members[position / FAN_OUT - 1] else {
                continue;
            };
            let levels_above = (position / FAN_OUT + 1).ilog2() - 1;
            let source = PlanSource {
                timeout_us: (SILENCE + SILENCE_PER_LEVEL * levels_above).as_micros() as u64,
                ..source.clone()
            };
            sources.insert(*host, (*parent, source));
        }
        sources
    }

    fn pays(&self, hosts: usize, plan_len: u64) -> bool {
        match self.policy {
            Relay::Never => false,
            Relay::Always => hosts > FAN_OUT,
            Relay::Auto => {
                hosts >= MIN_HOSTS
                    && plan_len >= MIN_PLAN_BYTES
                    && hosts as u64 * plan_len >= MIN_TOTAL_BYTES
            }
        }
    }

    fn can_pull(&self, host: Host, remote: &RemoteHost, now: Instant) -> bool {
        let until = self
            .reputations
            .get(&host)
            .and_then(|it| it.poor_puller_until);

        remote.route.resolved.is_some()
            && (!remote.route.is_local || self.policy == Relay::Always)
            && until.is_none_or(|until| until <= now)
    }

    fn as_source(&self, host: Host, remote: &RemoteHost, now: Instant) -> Option<PlanSource> {
        let until = self
            .reputations
            .get(&host)
            .and_then(|it| it.poor_source_until);
        if until.is_some_and(|until| now < until) {
            return None;
        }

        // Writers look up no names, so one that advertises a name can only be a leaf.
        let resolved = match &remote.advertised {
            Some(advertised) => advertised.parse::<SocketAddr>().ok()?,
            None => remote.route.resolved?,
        };
        Some(PlanSource {
            address: remote.public_address().into(),
            resolved: resolved.to_string(),
            timeout_us: 0,
        })
    }

    pub(super) fn on_source_failed(&mut self, puller: Host, source: Host, now: Instant) {
        let until = Some(now + AVOIDANCE);
        self.reputations
            .entry(source)
            .or_default()
            .poor_source_until = until;

        let reputation = self.reputations.entry(puller).or_default();
        let before = reputation.failed_source.replace(source);
        if before.is_some_and(|before| before != source) {
            reputation.poor_puller_until = until;
            reputation.failed_source = None;
        }
    }

    pub(super) fn forget_host(&mut self, host: Host) {
        self.reputations.remove(&host);
    }
}
