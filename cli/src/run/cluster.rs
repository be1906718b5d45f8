//! A coordinator with its hosts, and the counting of what a plan costs them.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use plancast::{
    Coordinator, Credentials, Fetcher, Host, Key, LocalHost, Plan, Store, StoreOptions,
};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::reader;
use super::report::Measurement;
use crate::credentials::random_hex;
use crate::input::MAX_PLAN;
use crate::threads;

/// What the arenas share, so that a default /dev/shm of Docker's has room left for overflow.
const ARENAS_BYTES: u64 = 12 << 20;
const START_TIMEOUT: Duration = Duration::from_secs(60);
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
    _running: RunningHosts,
}

/// Hosts that end when this is dropped, or before a signal ends this process.
struct RunningHosts(Arc<Mutex<Vec<LocalHost>>>);

/// The entries of all stores.
#[derive(Default)]
struct Entries {
    freed: u64,
    left: usize,
}

impl Cluster {
    pub fn start(parent: &Path, hosts: u32, readers: u32, timeout: Duration) -> Result<Self> {
        let token = random_hex::<32>()?;
        let credentials = Credentials::new().token(token.as_bytes())?;
        let coordinator = Coordinator::builder()
            .credentials(credentials.clone())
            .build()?;

        // Every host's writer is a thread of this process, with descriptors of its own.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;

        let running = RunningHosts::new()?;
        let mut handles = Vec::new();
        let mut stores = Vec::new();
        for _ in 0..hosts {
            let mut started = running.0.lock().unwrap_or_else(PoisonError::into_inner);
            let host = LocalHost::builder(reader::command(&token)?, readers)
                .store(store_options(hosts, readers))
                .store_dir(parent)
                .mailbox_dir(parent)
                .listen("127.0.0.1:0", credentials.clone())
                .start(START_TIMEOUT)?;
            handles.push(coordinator.host(host.address())?);
            stores.push(host.store().clone());
            started.push(host);
        }

        Ok(Self {
            coordinator,
            hosts: handles,
            readers,
            fetcher: Fetcher::new(credentials),
            timeout,
            stores,
            queries: 0,
            _running: running,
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

impl RunningHosts {
    fn new() -> Result<Self> {
        let hosts = Arc::new(Mutex::new(Vec::new()));
        let shared = Arc::clone(&hosts);

        // The hosts would go anyway, but a moment after this process rather than before it.
        let mut signals = Signals::new([SIGINT, SIGTERM])?;
        threads::spawn(move || {
            if let Some(signal) = signals.forever().next() {
                // The lock is kept to the end, so that the main thread starts no more hosts and does
                // not report their going as an error.
                let mut hosts = shared.lock().unwrap_or_else(PoisonError::into_inner);
                hosts.clear();
                _ = signal_hook::low_level::emulate_default_handler(signal);
            }
        })?;
        Ok(Self(hosts))
    }
}

impl Drop for RunningHosts {
    fn drop(&mut self) {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clear();
    }
}

fn store_options(hosts: u32, readers: u32) -> StoreOptions {
    // Each worker can be in a group of its own, and have an outcome waiting.
    let slots = u64::from(readers) + 8;
    let entries = u64::from(readers) * 2 + 64;

    // A store's size includes its tables. This is an upper bound on them.
    let tables = slots * 640 + entries * (512 + slots.div_ceil(64) * 16);
    let arena = (ARENAS_BYTES / u64::from(hosts)).max(192 << 10);

    Store::options()
        .size(arena + tables)
        .entries(entries as u32)
        .slots(slots as u32)
        // A plan of the largest size, with room for its envelope.
        .max_plan(MAX_PLAN + (1 << 20))
}
