//! The plans and broadcasts that are alive in this process, the hosts that hold a lease on each for
//! us, and which of those get it from each other.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::task::Waker;
use std::time::Instant;

use rustc_hash::FxHashSet;

use super::peers::Peers;
use super::relay::Relays;
use crate::Plan;
use crate::coordinator::host::{Host, Relay};
use crate::plan::{Digest, DropListener};
use crate::store::HomeLease;
use crate::wire::chunk::Outgoing;
use crate::wire::message::{Body, PlanSource};

/// The end of a smaller plan's leases can wait, and share a write with the next query's messages.
/// On 16 hosts that saves the coordinator a fifth to a third of its CPU for one-off plans.
const URGENT_BYTES: usize = 1 << 20;

/// A plan, with all that takes too long to be done for it under the coordinator's lock.
#[derive(Debug)]
pub(crate) struct PreparedPlan {
    pub(crate) plan: Plan,
    pub(crate) outgoing: Outgoing,
    /// Its copy in the store of the coordinator's own host, if one has just been made.
    pub(crate) home_lease: Option<HomeLease>,
}

impl PreparedPlan {
    pub(crate) fn new(plan: &Plan) -> Self {
        Self {
            plan: plan.clone(),
            outgoing: Outgoing::plan(plan),
            home_lease: None,
        }
    }
}

#[derive(Debug)]
struct KnownPlan {
    id: u64,
    hosts: FxHashSet<Host>,
    /// How many separately built plans with this digest are alive.
    copies: usize,
    home_lease: Option<HomeLease>,
}

#[derive(Debug)]
pub(super) struct Plans {
    by_digest: HashMap<Digest, KnownPlan>,
    listener: Arc<DropListener>,
    dropped: Receiver<Digest>,
    relays: Relays,
}

impl Plans {
    /// `on_drop` is woken when a plan is dropped, for its owner to call [`Self::end_dropped_leases`].
    /// An owner that soon `looks_unasked` is woken only for a large one.
    pub(super) fn new(on_drop: Waker, looks_unasked: bool, relay: Relay) -> Self {
        let (sender, dropped) = channel();
        Self {
            by_digest: HashMap::new(),
            listener: Arc::new(DropListener {
                sender,
                waker: on_drop,
                wakes_from_bytes: if looks_unasked { URGENT_BYTES } else { 0 },
            }),
            dropped,
            relays: Relays::new(relay),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.by_digest.len()
    }

    /// Returns the content's id. Equal plans share one, and a new one gets `new_id`.
    pub(super) fn register(
        &mut self,
        content: &Outgoing,
        home_lease: Option<HomeLease>,
        new_id: u64,
    ) -> u64 {
        let known = self
            .by_digest
            .entry(content.digest())
            .or_insert_with(|| KnownPlan {
                id: new_id,
                hosts: FxHashSet::default(),
                copies: 0,
                home_lease: None,
            });

        if content.sending().notify_on_drop(&self.listener) {
            known.copies += 1;
        }
        if home_lease.is_some() {
            known.home_lease = home_lease;
        }
        known.id
    }

    pub(super) fn is_leased(&self, digest: Digest, host: Host) -> bool {
        let known = self.by_digest.get(&digest);
        known.is_some_and(|known| known.hosts.contains(&host))
    }

    /// Notes that `hosts` are about to lease a registered content. Returns those that do not already.
    pub(super) fn lease(&mut self, content: &Outgoing, hosts: &[Host]) -> Vec<Host> {
        let known = self.by_digest.get_mut(&content.digest());
        let leased = &mut known.expect("the query keeps its plan alive").hosts;
        hosts
            .iter()
            .copied()
            .filter(|host| leased.insert(*host))
            .collect()
    }

    /// A source for those of `lacking` that should get a plan of this length from another writer.
    pub(super) fn choose_sources(
        &mut self,
        peers: &Peers,
        plan_len: u64,
        lacking: &[Host],
        now: Instant,
    ) -> BTreeMap<Host, (Host, PlanSource)> {
        self.relays.choose_sources(peers, plan_len, lacking, now)
    }

    pub(super) fn on_source_failed(
        &mut self,
        peers: &mut Peers,
        puller: Host,
        plan_id: u64,
        now: Instant,
    ) {
        let needed = peers.get(puller).conversation.needed.get(&plan_id);
        if let Some(source) = needed.and_then(|needed| needed.source) {
            self.relays
                .on_source_failed(puller, peers.host(source), now);
        }
    }

    pub(super) fn forget_host(&mut self, host: Host) {
        self.relays.forget_host(host);
    }

    pub(super) fn end_dropped_leases(&mut self, peers: &mut Peers) {
        while let Some(plan) = self.take_dropped() {
            for host in plan.hosts {
                peers.send(host, Body::Forget(plan.id));
            }
        }
    }

    /// A plan whose last copy has been dropped.
    fn take_dropped(&mut self) -> Option<KnownPlan> {
        while let Ok(digest) = self.dropped.try_recv() {
            // After a `clear`, word can come of plans that are not here.
            let Some(known) = self.by_digest.get_mut(&digest) else {
                continue;
            };
            known.copies -= 1;
            if known.copies == 0 {
                return self.by_digest.remove(&digest);
            }
        }
        None
    }

    pub(super) fn on_host_lost(&mut self, host: Host) {
        for known in self.by_digest.values_mut() {
            known.hosts.remove(&host);
        }
    }

    pub(super) fn clear(&mut self) {
        self.by_digest.clear();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::Sender;
    use std::task::Wake;

    use super::*;

    struct Wakes(Sender<()>);

    impl Wake for Wakes {
        fn wake(self: Arc<Self>) {
            self.0.send(()).unwrap();
        }
    }

    #[test]
    fn every_dropped_plan_is_found_but_a_small_one_wakes_only_an_owner_that_would_not_look() {
        for (looks_unasked, len, wakes) in [(true, 8, 0), (true, URGENT_BYTES, 1), (false, 8, 1)] {
            let (sender, woken) = channel();
            let mut plans = Plans::new(Arc::new(Wakes(sender)).into(), looks_unasked, Relay::Never);
            plans.register(
                &Outgoing::plan(&Plan::new(&vec![0_u8; len]).unwrap()),
                None,
                7,
            );

            assert_eq!(woken.try_iter().count(), wakes);
            assert_eq!(plans.take_dropped().map(|plan| plan.id), Some(7));
        }
    }
}
