//! The queries whose handles exist, with their timers and whoever waits for them.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Waker;
use std::time::Instant;

use super::QueryId;
use super::query::QueryState;
use crate::Result;
use crate::coordinator::host::Host;
use crate::error::error;

/// What a waiter wants to be woken for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interest {
    /// The query's end, its publication, a local task's turn, or a change of its timer.
    Milestones,
    /// Those, and every event of its tasks.
    Events,
}

/// What waiters can see of a query. They are woken when it changes.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Milestones {
    has_ended: bool,
    is_published: bool,
    ready_locals: usize,
    locals_left: usize,
    timer: Option<Instant>,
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
        let seen = milestones(&state);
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

        let after = milestones(&query.state);
        let before = std::mem::replace(&mut query.seen, after);
        if before.timer != after.timer {
            if let Some(due) = before.timer {
                self.timers.remove(&(due, id));
            }
            self.timers.extend(after.timer.map(|due| (due, id)));
        }

        let has_events = query.state.schedule.has_events();
        let woken = query.waiters.extract_if(.., |(interest, _)| {
            before != after || (has_events && *interest == Interest::Events)
        });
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

    pub(super) fn on_host_lost(&mut self, host: Host) {
        for query in self.queries.values_mut() {
            if let Some(contacts) = &mut query.state.contacts {
                contacts.on_host_lost(host);
            }
        }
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

fn milestones(query: &QueryState) -> Milestones {
    Milestones {
        has_ended: query.has_ended(),
        is_published: query.unpublished.is_empty(),
        ready_locals: query.ready_locals.len(),
        locals_left: query.locals_left,
        timer: query.timer(),
    }
}
