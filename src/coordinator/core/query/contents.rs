//! A query's plan and broadcasts, and how each host is to get those that it needs.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use super::schedule::Schedule;
use crate::coordinator::core::cluster::Cluster;
use crate::coordinator::core::peers::Peers;
use crate::coordinator::core::plans::PreparedPlan;
use crate::coordinator::host::Host;
use crate::coordinator::round::{Place, Round};
use crate::error::error;
use crate::plan::StageBroadcasts;
use crate::wire::chunk::Outgoing;
use crate::wire::message::{BroadcastOffer, MAX_BROADCASTS, PlanSource};
use crate::{Broadcast, BroadcastId, Plan, Result};

/// A content up to this size follows its `Open` unasked, which saves a round trip. A larger one waits
/// until the writer has room and has not got it from someone else.
const UNASKED_BYTES: u64 = 256 << 10;

/// A content, with the id that hosts know it by.
#[derive(Debug)]
pub(super) struct Registered {
    pub(super) id: u64,
    pub(super) outgoing: Outgoing,
}

/// How one host gets one content, if it lacks that.
#[derive(Debug, Default)]
pub(super) struct Delivery {
    pub(super) follows: bool,
    pub(super) source: Option<Box<PlanSource>>,
}

impl Registered {
    /// Has `hosts`, which are in order, lease it. Returns how each of them is to get it.
    pub(super) fn lease(&self, cluster: &mut Cluster, hosts: &[Host]) -> Vec<Delivery> {
        let len = self.outgoing.len();
        let lacking = cluster.plans.lease(&self.outgoing, hosts);
        let mut sources = cluster
            .plans
            .choose_sources(&cluster.peers, len, &lacking, cluster.now);

        let mut deliveries = Vec::with_capacity(hosts.len());
        for &host in hosts {
            let (source_host, source) = sources.remove(&host).unzip();
            cluster
                .peers
                .need_plan(host, self.id, &self.outgoing, source_host);
            deliveries.push(Delivery {
                follows: len <= UNASKED_BYTES
                    && source.is_none()
                    && lacking.binary_search(&host).is_ok(),
                source: source.map(Box::new),
            });
        }
        deliveries
    }
}

#[derive(Debug)]
pub(super) struct Contents {
    /// For the tasks that run in the coordinator.
    pub(super) plan: Plan,
    pub(super) by_stage: StageBroadcasts,

    pub(super) registered_plan: Registered,
    /// The broadcasts that some host needs, and the ids of those of each host.
    broadcasts: BTreeMap<BroadcastId, Registered>,
    by_host: BTreeMap<Host, BTreeSet<BroadcastId>>,
}

impl Contents {
    /// `round` has been given the broadcasts that its plan names.
    pub(super) fn new(
        cluster: &mut Cluster,
        plan: PreparedPlan,
        round: &Round,
        schedule: &Schedule,
    ) -> Result<Self> {
        let by_host = broadcasts_by_host(round, schedule)?;
        let mut register = |outgoing, home_lease| {
            let new_id = cluster.next_id();
            let id = cluster.plans.register(&outgoing, home_lease, new_id);
            Registered { id, outgoing }
        };

        let mut broadcasts = BTreeMap::new();
        for (_, broadcast) in round.broadcasts.iter() {
            // One that a forked child has inherited may have no bytes there.
            broadcast.payload()?;
            let new = || register(Outgoing::Broadcast(broadcast.clone()), None);
            broadcasts.entry(broadcast.id()).or_insert_with(new);
        }

        Ok(Self {
            plan: plan.plan,
            by_stage: round.broadcasts.clone(),
            registered_plan: register(plan.outgoing, plan.home_lease),
            broadcasts,
            by_host,
        })
    }

    /// Has `hosts`, which are in order, lease their broadcasts. Returns what each is to be told.
    pub(super) fn lease_broadcasts(
        &self,
        cluster: &mut Cluster,
        hosts: &[Host],
    ) -> BTreeMap<Host, Vec<BroadcastOffer>> {
        let mut takers: BTreeMap<BroadcastId, Vec<Host>> = BTreeMap::new();
        for &host in hosts {
            for id in self.by_host.get(&host).into_iter().flatten() {
                takers.entry(*id).or_default().push(host);
            }
        }

        let mut offers: BTreeMap<Host, Vec<BroadcastOffer>> = BTreeMap::new();
        for (id, hosts) in takers {
            let registered = &self.broadcasts[&id];
            let Outgoing::Broadcast(Broadcast(value)) = &registered.outgoing else {
                unreachable!("the plan is kept apart");
            };
            let digest = Bytes::copy_from_slice(&value.digest);

            for (host, delivery) in hosts.iter().zip(registered.lease(cluster, &hosts)) {
                offers.entry(*host).or_default().push(BroadcastOffer {
                    id: registered.id,
                    digest: digest.clone(),
                    len: registered.outgoing.len(),
                    tag: value.tag.0,
                    follows: delivery.follows,
                    source: delivery.source,
                });
            }
        }
        offers
    }

    /// Notes that `host` no longer needs anything for this query. Its leases stay.
    pub(super) fn release(&self, peers: &mut Peers, host: Host) {
        peers.release_plan(host, self.registered_plan.id);
        for id in self.by_host.get(&host).into_iter().flatten() {
            peers.release_plan(host, self.broadcasts[id].id);
        }
    }
}

/// A host needs the broadcasts of every stage of which it may get a task.
fn broadcasts_by_host(
    round: &Round,
    schedule: &Schedule,
) -> Result<BTreeMap<Host, BTreeSet<BroadcastId>>> {
    let mut by_host: BTreeMap<Host, BTreeSet<BroadcastId>> = BTreeMap::new();
    if round.broadcasts.is_empty() {
        return Ok(by_host);
    }

    for stage in &schedule.stages {
        let tasks = &schedule.tasks[stage.tasks.clone()];
        let ids = Vec::from_iter(round.broadcasts.of(stage.id).map(Broadcast::id));
        if ids.is_empty() {
            continue;
        }

        let mut hosts = BTreeSet::new();
        for place in BTreeSet::from_iter(tasks.iter().map(|task| task.place)) {
            match place {
                Place::Pool(pool) => hosts.extend(round.pools[pool].iter().map(|(host, _)| *host)),
                _ => hosts.extend(place.host()),
            }
        }

        for host in hosts {
            let needed = by_host.entry(host).or_default();
            needed.extend(&ids);
            if needed.len() > MAX_BROADCASTS {
                return Err(error!(
                    TooLarge,
                    "the round needs more than {MAX_BROADCASTS} broadcasts on one host; join the small \
                     ones, or put them in the plan"
                ));
            }
        }
    }
    Ok(by_host)
}
