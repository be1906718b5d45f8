//! The plans that are alive in this process, and the hosts that hold a lease on each for us.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::task::Waker;

use rustc_hash::FxHashSet;

use crate::coordinator::host::Host;
use crate::plan::{Digest, DropListener};
use crate::wire::chunk::HashedPlan;

/// The end of a smaller plan's leases can wait, and share a write with the next query's `Start`.
const URGENT_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub(super) struct KnownPlan {
    pub(super) id: u64,
    pub(super) hosts: FxHashSet<Host>,
    /// How many separately built plans with this digest are alive.
    copies: usize,
}

#[derive(Debug)]
pub(super) struct KnownPlans {
    by_digest: HashMap<Digest, KnownPlan>,
    listener: Arc<DropListener>,
    dropped: Receiver<Digest>,
}

impl KnownPlans {
    /// `on_drop` is woken when a plan is dropped, for its owner to call [`Self::take_dropped`].
    /// An owner that soon `looks_unasked` is woken only for a large one.
    pub(super) fn new(on_drop: Waker, looks_unasked: bool) -> Self {
        let (sender, dropped) = channel();
        Self {
            by_digest: HashMap::new(),
            listener: Arc::new(DropListener {
                sender,
                waker: on_drop,
                wakes_from_bytes: if looks_unasked { URGENT_BYTES } else { 0 },
            }),
            dropped,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.by_digest.len()
    }

    /// Equal plans share one record. A new one gets `new_id`.
    pub(super) fn register(&mut self, plan: &HashedPlan, new_id: u64) -> &mut KnownPlan {
        let known = self
            .by_digest
            .entry(plan.digest)
            .or_insert_with(|| KnownPlan {
                id: new_id,
                hosts: FxHashSet::default(),
                copies: 0,
            });

        if plan.plan.0.sending.notify_on_drop(&self.listener) {
            known.copies += 1;
        }
        known
    }

    /// A plan whose last copy has been dropped. Its leases are to be ended.
    pub(super) fn take_dropped(&mut self) -> Option<KnownPlan> {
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
    use crate::Plan;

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
            let mut plans = KnownPlans::new(Arc::new(Wakes(sender)).into(), looks_unasked);
            plans.register(&HashedPlan::new(&Plan::new(&vec![0_u8; len]).unwrap()), 7);

            assert_eq!(woken.try_iter().count(), wakes);
            assert_eq!(plans.take_dropped().map(|plan| plan.id), Some(7));
        }
    }
}
