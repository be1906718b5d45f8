//! A coordinator with its hosts, and the meter on them.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use plancast::{Coordinator, Credentials, Fetcher, Host, Key, Plan, Store};

use super::child::STORE;
use super::crew::Crew;
use super::report::Line;
use crate::credentials::random_hex;

/// What the arenas share, so that a default /dev/shm of Docker's has room left for overflow.
const ARENAS_BYTES: u64 = 12 << 20;
/// How long the stores get to empty once a plan has been dropped.
const FREE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Cluster {
    pub coordinator: Coordinator,
    pub hosts: Vec<Host>,
    /// On each host.
    pub readers: u32,
    pub fetcher: Fetcher,
    pub timeout: Duration,
    stores: Vec<Store>,
    queries: u64,
    // Last, so that the coordinator is not left to see its hosts go.
    _crew: Crew,
}

impl Cluster {
    pub fn start(parent: &Path, hosts: u32, readers: u32, timeout: Duration) -> Result<Self> {
        let (token, run) = (random_hex::<32>()?, random_hex::<6>()?);
        let credentials = || Credentials::new().token(token.as_bytes());
        let parent = std::path::absolute(parent)?;
        let dirs: Vec<_> = (0..hosts)
            .map(|host| parent.join(format!("plancast-run-{run}-{host}")))
            .collect();
        let crew = Crew::new(token.clone())?;
        let coordinator = Coordinator::builder().credentials(credentials()?).build()?;

        // Each worker can be in a group of its own, and have an outcome waiting.
        let (slots, entries) = (u64::from(readers) + 8, u64::from(readers) * 2 + 64);
        let tables = slots * 640 + entries * (512 + slots.div_ceil(64) * 16);
        let size = (ARENAS_BYTES / u64::from(hosts)).max(192 << 10) + tables;
        let (mut hosts, mut stores) = (Vec::new(), Vec::new());
        for dir in &dirs {
            crew.spawn("run-writer", dir, &[size, entries, slots])?;
            hosts.push(coordinator.host(&crew.ready()?)?);
            stores.push(Store::open(dir.join(STORE))?);
        }
        for dir in &dirs {
            (0..readers).try_for_each(|id| crew.spawn("run-reader", dir, &[id.into()]))?;
            (0..readers).try_for_each(|_| crew.ready().map(drop))?;
        }
        let fetcher = Fetcher::new(credentials()?);
        Ok(Self {
            coordinator,
            hosts,
            readers,
            fetcher,
            timeout,
            stores,
            queries: 0,
            _crew: crew,
        })
    }

    /// The key of a round of the plan that is being measured.
    pub fn key(&self, round: u32) -> Key {
        self.coordinator.key(1, self.queries, round)
    }

    /// Lets `execute` run `plan`, drops the plan, and counts what was sent, freed and left.
    pub fn measure(
        &mut self,
        plan: Plan,
        bytes: usize,
        execute: impl FnOnce(&Self, &Plan, &mut Line) -> Result<()>,
    ) -> Result<Line> {
        self.queries += 1;
        let mut line = Line {
            bytes,
            ..Line::default()
        };
        let (before, (freed_before, _)) = (self.coordinator.stats(), self.entries()?);
        let began = Instant::now();
        execute(self, &plan, &mut line)?;
        line.elapsed_us = began.elapsed().as_micros() as u64;
        drop(plan);

        // Nothing announces that the end of the plan's lease has reached a host.
        let began = Instant::now();
        while self.entries()?.1 > 0 && began.elapsed() < FREE_TIMEOUT {
            std::thread::sleep(Duration::from_millis(1));
        }
        let (after, (freed, left)) = (self.coordinator.stats(), self.entries()?);
        line.plan_transfers = after.plan_transfers - before.plan_transfers;
        line.wire_bytes = after.bytes_sent - before.bytes_sent;
        line.entries_freed = freed - freed_before;
        line.entries_left = left;
        Ok(line)
    }

    /// How many have been freed, and how many are left, in all stores.
    fn entries(&self) -> Result<(u64, usize)> {
        self.stores.iter().try_fold((0, 0), |(freed, left), store| {
            let stat = store.stat()?;
            Ok((freed + stat.counters.freed, left + stat.entries.len()))
        })
    }
}
