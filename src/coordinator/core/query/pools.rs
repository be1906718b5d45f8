//! A query's pools across hosts, and the review that keeps their tasks moving.

use std::time::{Duration, Instant};

use super::dealer::{Dealer, Fitness};
use super::messages::Routed;
use crate::coordinator::host::Host;

/// How often tasks that do not start are moved, and hosts that are out are tried again. Hosts tell
/// of started tasks every 100 ms, so one that runs is known to by then.
const REVIEW_INTERVAL: Duration = Duration::from_millis(250);
/// How long a round with attempts waits for any host of a pool, unless it has an absent worker
/// timeout. It covers the restart of a writer.
const HOST_PATIENCE: Duration = Duration::from_secs(10);

/// Why a pool's tasks can no longer be waited for.
#[derive(Clone, Copy, Debug)]
pub(super) enum Starvation {
    NoHost,
    NoWorker(Duration),
}

#[derive(Debug, Default)]
pub(super) struct Pools {
    pub(super) dealers: Vec<Dealer>,
    absent_timeout: Option<Duration>,
    review_at: Option<Instant>,
    /// Since when some pool has had no host, and since when it has had no worker.
    without_hosts: Option<Instant>,
    without_workers: Option<Instant>,
}

impl Pools {
    pub(super) fn new(dealers: Vec<Dealer>, absent_timeout: Option<Duration>) -> Self {
        Self {
            dealers,
            absent_timeout,
            ..Self::default()
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.dealers.is_empty()
    }

    pub(super) fn review_at(&self) -> Option<Instant> {
        self.review_at
    }

    pub(super) fn lack_hosts(&self) -> bool {
        self.dealers.iter().any(Dealer::lacks_hosts)
    }

    pub(super) fn set_fitness(&mut self, host: Host, fitness: Fitness, now: Instant) {
        for dealer in &mut self.dealers {
            dealer.set_fitness(host, fitness, now);
        }
    }

    /// Adds to `routed` all that hosts have room for, and returns the tasks to ask back.
    pub(super) fn deal(&mut self, routed: &mut Vec<Routed>, now: Instant) -> Vec<usize> {
        let mut recalled = Vec::new();
        for dealer in &mut self.dealers {
            dealer.deal(routed, now);
            recalled.extend(dealer.recall_late(now));
            recalled.extend(std::iter::from_fn(|| dealer.recall_surplus(now)));
        }

        if self.dealers.iter().any(Dealer::has_work) {
            self.review_at.get_or_insert(now + REVIEW_INTERVAL);
        }
        recalled
    }

    /// Returns the tasks to ask back.
    pub(super) fn review(
        &mut self,
        is_running: impl Fn(usize) -> bool,
        now: Instant,
    ) -> Result<Vec<usize>, Starvation> {
        self.review_at = None;

        let since = |began: Option<Instant>, goes_on: bool| goes_on.then(|| began.unwrap_or(now));
        let lacks_workers = self.dealers.iter().any(Dealer::lacks_workers);
        self.without_hosts = since(self.without_hosts, self.lack_hosts());
        self.without_workers = since(self.without_workers, lacks_workers);

        let has_lasted = |began: Option<Instant>, limit| began.is_some_and(|it| now - it >= limit);
        if has_lasted(
            self.without_hosts,
            self.absent_timeout.unwrap_or(HOST_PATIENCE),
        ) {
            return Err(Starvation::NoHost);
        }
        if let Some(timeout) = self.absent_timeout
            && has_lasted(self.without_workers, timeout)
        {
            return Err(Starvation::NoWorker(timeout));
        }

        let dealers = self.dealers.iter_mut();
        Ok(dealers
            .flat_map(|dealer| dealer.review(&is_running, now))
            .collect())
    }
}
