//! The queries whose handles exist, with their timers and whoever waits for them.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Waker;
use std::time::Instant;

use super::QueryId;
use super::query::{Milestones, QueryState};
use crate::Result;
use crate::error::error;

/// What a waiter wants to be woken for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interest {
    /// The query's end, its publication, a local task's turn, or a change of its timer.
    Milestones,
    /// Those, and every event of its tasks.
    Events,
    /// Those, and every outcome that can be taken.
    Outcomes,
}

struct Tracked {
    state: QueryState,
    seen: Milestones,
    waiters: Vec<(Interest, Waker)>,
}

#[derive(Default)]
pub(super) struct QueryTable {
    queries: BTreeMap<QueryId, Box<Tracked>>,
    timers: BTreeSet<(Instant, QueryId)>,
    /// To be woken once the caller has let go of its lock.
    wakers: Vec<Waker>,
}

impl QueryTable {
    pub(super) fn len(&self) -> usize {
        self.queries.len()
    }

    pub(super) fn insert(&mut self, id: QueryId, state: QueryState) {
        let seen = state.milestones();
        self.timers.extend(seen.timer.map(|due| (due, id)));

        let waiters = Vec::new();
        self.queries.insert(
            id,
            Box::new(Tracked {
                state,
                seen,
                waiters,
            }),
        );
    }

    pub(super) fn remove(&mut self, id: QueryId) -> Option<QueryState> {
        let query = self.queries.remove(&id)?;
        if let Some(due) = query.seen.timer {
            self.timers.remove(&(due, id));
        }
        Some(query.state)
    }

    pub(super) fn get(&self, id: QueryId) -> Result<&QueryState> {
        match self.queries.get(&id) {
            Some(query) => Ok(&query.state),
            None => Err(error!(Cancelled, "the query has ended")),
        }
    }

    /// Acts on a query, and then sets its timer and wakes its waiters. `None` if it is gone, as it
    /// may be for a late report or a local task.
    pub(super) fn update<T>(
        &mut self,
        id: QueryId,
        act: impl FnOnce(&mut QueryState) -> T,
    ) -> Option<T> {
        let query = self.queries.get_mut(&id)?;
        let result = act(&mut query.state);

        let after = query.state.milestones();
        let before = std::mem::replace(&mut query.seen, after);
        if before.timer != after.timer {
            if let Some(due) = before.timer {
                self.timers.remove(&(due, id));
            }
            self.timers.extend(after.timer.map(|due| (due, id)));
        }

        let has_news = |interest: &Interest| match interest {
            Interest::Milestones => false,
            Interest::Events => query.state.has_events(),
            Interest::Outcomes => query.state.has_outcomes(),
        };
        let is_woken =
            |(interest, _): &mut (Interest, Waker)| before != after || has_news(interest);
        let woken = query.waiters.extract_if(.., is_woken);
        self.wakers.extend(woken.map(|(_, waker)| waker));
        Some(result)
    }

    /// The open queries that `wanted` picks.
    pub(super) fn open_where(&self, wanted: impl Fn(&QueryState) -> bool) -> Vec<QueryId> {
        let queries = self.queries.iter();
        queries
            .filter(|(_, query)| query.state.is_open() && wanted(&query.state))
            .map(|(id, _)| *id)
            .collect()
    }

    pub(super) fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|(due, _)| *due)
    }

    pub(super) fn first_due(&self, now: Instant) -> Option<QueryId> {
        let (due, id) = self.timers.first()?;
        (*due <= now).then_some(*id)
    }

    pub(super) fn watch(&mut self, id: QueryId, interest: Interest, waker: &Waker) {
        let Some(query) = self.queries.get_mut(&id) else {
            return;
        };
        let is_same =
            |(other, waiting): &(_, Waker)| *other == interest && waiting.will_wake(waker);
        if !query.waiters.iter().any(is_same) {
            query.waiters.push((interest, waker.clone()));
        }
    }

    pub(super) fn unwatch(&mut self, id: QueryId, waker: &Waker) {
        if let Some(query) = self.queries.get_mut(&id) {
            query
                .waiters
                .retain(|(_, waiting)| !waiting.will_wake(waker));
        }
    }

    pub(super) fn take_wakers(&mut self) -> Vec<Waker> {
        std::mem::take(&mut self.wakers)
    }
}
