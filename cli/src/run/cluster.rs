//! A coordinator with its hosts, and the counting of what a plan costs them.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use plancast::{Coordinator, Credentials, Fetcher, Host, Key, Plan, Store};

use super::child::STORE;
use super::children::Children;
use super::report::Measurement;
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
    _children: Children,
}

/// The entries of all stores.
#[derive(Default)]
struct Entries {
    freed: u64,
    left: usize,
}

impl Cluster {
    pub fn start(parent: &Path, hosts: u32, readers: u32, timeout: Duration) -> Result<Self> {
        let token = random_hex::<32>()?;
        let credentials = || Credentials::new().token(token.as_bytes());
        let children = Children::new(token.clone())?;
        let coordinator = Coordinator::builder().credentials(credentials()?).build()?;

        let run = random_hex::<6>()?;
        let parent = std::path::absolute(parent)?;
        let dirs: Vec<_> = (0..hosts)
            .map(|host| parent.join(format!("plancast-run-{run}-{host}")))
            .collect();

        let geometry = store_geometry(hosts, readers);
        let mut hosts = Vec::new();
        let mut stores = Vec::new();
        for dir in &dirs {
            children.spawn("run-writer", dir, &geometry)?;
            hosts.push(coordinator.host(&children.wait_ready()?)?);
            stores.push(Store::open(dir.join(STORE))?);
        }

        for dir in &dirs {
            for id in 0..readers {
                children.spawn("run-reader", dir, &[id.into()])?;
            }
            for _ in 0..readers {
                children.wait_ready()?;
            }
        }

        Ok(Self {
            coordinator,
            hosts,
            readers,
            fetcher: Fetcher::new(credentials()?),
            timeout,
            stores,
            queries: 0,
            _children: children,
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
        execute: impl FnOnce(&Self, &Plan, &mut Measurement) -> Result<()>,
    ) -> Result<Measurement> {
        self.queries += 1;
        let mut measurement = Measurement {
            bytes,
            ..Measurement::default()
        };
        let stats_before = self.coordinator.stats();
        let entries_before = self.entries()?;

        let began = Instant::now();
        execute(self, &plan, &mut measurement)?;
        measurement.elapsed_us = began.elapsed().as_micros() as u64;

        // Nothing announces that the end of the plan's lease has reached a host.
        drop(plan);
        let began = Instant::now();
        while self.entries()?.left > 0 && began.elapsed() < FREE_TIMEOUT {
            std::thread::sleep(Duration::from_millis(1));
        }

        let stats = self.coordinator.stats();
        let entries = self.entries()?;
        measurement.plan_transfers = stats.plan_transfers - stats_before.plan_transfers;
        measurement.wire_bytes = stats.bytes_sent - stats_before.bytes_sent;
        measurement.entries_freed = entries.freed - entries_before.freed;
        measurement.entries_left = entries.left;
        Ok(measurement)
    }

    fn entries(&self) -> Result<Entries> {
        let mut entries = Entries::default();
        for store in &self.stores {
            let stat = store.stat()?;
            entries.freed += stat.counters.freed;
            entries.left += stat.entries.len();
        }
        Ok(entries)
    }
}

/// The size, entries and slots of each host's store.
fn store_geometry(hosts: u32, readers: u32) -> [u64; 3] {
    // Each worker can be in a group of its own, and have an outcome waiting.
    let slots = u64::from(readers) + 8;
    let entries = u64::from(readers) * 2 + 64;

    // A store's size includes its tables. This is an upper bound on them.
    let tables = slots * 640 + entries * (512 + slots.div_ceil(64) * 16);
    let arena = (ARENAS_BYTES / u64::from(hosts)).max(192 << 10);
    [arena + tables, entries, slots]
}
