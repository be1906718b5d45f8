//! Gangs: tasks that stream to each other, so that each holds its worker until all have one.
//!
//! All hosts must serve gangs in one order, or two can each hold what the other lacks. A coordinator
//! that is alone gives them that order by sending them in it, and they are *committed*. Otherwise
//! each has a rank. It may arrive after a later one has been given workers, so those are only set
//! aside, and can be taken back until the gang has all that it needs on every host.
//!
//! ```text
//!           it has all its workers: SetAside           Go
//! Gathering ───────────────────────────────▶ Promised ─────▶ Begun
//!     ▲                                          │             ▲
//!     │                   an earlier gang needs  │             │ Go was
//!     │                   what it holds: Recall  ▼             │ on its way
//!     └───────────────── Yield ────────────── Recalled ────────┘
//! ```
//!
//! A gang that has begun gives nothing back. Two that each began with a stopped worker could hold
//! the rest of their pool between them, so a pool's worker counts only once it has answered a probe.

use std::collections::BTreeSet;

use super::board::Takers;
use super::task_set::{TaskSets, TaskState};
use crate::host::core::needs::SetId;
use crate::store::HostStore;

/// A gang's rank, and then its coordinator's origin.
pub(super) type Rank = (u64, u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum GangState {
    /// Its tasks go to workers as those become free.
    Committed,
    Gathering(Rank),
    /// The coordinator counts on the workers that it has, so it must be asked for them.
    Promised(Rank),
    Recalled(Rank),
    Begun(Rank),
}

/// A gang's place in the one order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum GangOrder {
    /// It waits only if it has lost a worker. It comes first, since any other may be waiting for it.
    Begun(Rank, SetId),
    Committed(SetId),
    Tentative(Rank, SetId),
}

impl GangOrder {
    pub(super) fn set(self) -> SetId {
        match self {
            Self::Begun(_, set) | Self::Committed(set) | Self::Tentative(_, set) => set,
        }
    }

    pub(super) fn is_tentative(self) -> bool {
        matches!(self, Self::Tentative(..))
    }
}

/// This host's share of a gang.
#[derive(Clone, Copy, Debug)]
pub(super) struct HostGang {
    /// Sets it apart from its query's other gangs.
    pub(super) number: u32,
    pub(super) state: GangState,
}

impl HostGang {
    pub(super) fn order(self, set: SetId) -> GangOrder {
        match self.state {
            GangState::Committed => GangOrder::Committed(set),
            GangState::Begun(rank) => GangOrder::Begun(rank, set),
            GangState::Gathering(rank) | GangState::Promised(rank) | GangState::Recalled(rank) => {
                GangOrder::Tentative(rank, set)
            }
        }
    }
}

/// The gangs of the queries that are not halted.
#[derive(Debug, Default)]
pub(super) struct Gangs {
    all: BTreeSet<GangOrder>,
    /// Those that may have a pool's task in an inbox which the worker has not taken.
    unconfirmed: BTreeSet<GangOrder>,
}

impl Gangs {
    pub(super) fn insert(&mut self, gang: GangOrder) {
        self.all.insert(gang);
    }

    pub(super) fn remove(&mut self, gang: GangOrder) {
        self.all.remove(&gang);
        self.unconfirmed.remove(&gang);
    }

    /// The tentative gangs that come after `gang`.
    pub(super) fn tentative_after(&self, gang: GangOrder) -> Vec<SetId> {
        let later = self
            .all
            .range(gang..)
            .filter(|it| **it != gang && it.is_tentative());
        later.map(|it| it.set()).collect()
    }

    /// The first gang that lacks workers, if the line for room may have it wait for itself.
    ///
    /// The line follows the order of arrival. That is safe unless an earlier arrival waits for this
    /// gang: for a worker that it or a later gang holds, or in a session behind a later gang.
    pub(super) fn first_overtaken(&self, sets: &TaskSets) -> Option<GangOrder> {
        let waiting = |gang: &&GangOrder| sets[gang.set()].queued() != 0;
        let first = *self.all.iter().find(waiting)?;

        let overtakes =
            |gang: &GangOrder| gang.set() < first.set() || sets[gang.set()].holding() != 0;
        self.all.range(first..).any(overtakes).then_some(first)
    }

    /// Notes that one of a gang's tasks has gone to a member of its pool.
    pub(super) fn on_pool_task_assigned(&mut self, gang: GangOrder) {
        self.unconfirmed.insert(gang);
    }

    /// Whether a gang before `gang` may yet need `worker`, because another member of its pool has
    /// not taken its task. That one may be stopped or dead.
    pub(super) fn may_need(
        &mut self,
        store: &impl HostStore,
        sets: &TaskSets,
        gang: GangOrder,
        worker: u32,
    ) -> bool {
        let mut may_need = false;
        self.unconfirmed.retain(|earlier| {
            if may_need || *earlier >= gang {
                return true;
            }

            let set = &sets[earlier.set()];
            let mut has_untaken = false;
            for (index, state) in set.task_states() {
                if let (TaskState::Assigned, Takers::Pool(pool)) =
                    (state, &set.tasks()[index].takers)
                    && set
                        .claim(index)
                        .is_some_and(|(round, at)| store.has_claim(round, at))
                {
                    has_untaken = true;
                    may_need = pool.workers.binary_search(&worker).is_ok();
                    if may_need {
                        break;
                    }
                }
            }
            has_untaken
        });
        may_need
    }
}
