//! A cluster of either release, and the plain copy.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::harness::network::{Network, Program};
use crate::harness::processes::{cpu, status};
use crate::harness::scratch::Scratch;
use crate::harness::watchdog::heartbeat;

const WORKERS_PER_HOST: u32 = 2;

/// As the peer's `Shape`, which says what the fields mean.
#[derive(Clone, Copy)]
pub struct Shuffle {
    pub width: u32,
    pub filled: u32,
    pub batches: u32,
    pub batch_bytes: u64,
    pub reads_at_once: bool,
}

impl Shuffle {
    /// Every producer fills every partition, and consumers open them in turn.
    pub const fn dense(width: u32, batches: u32, batch_bytes: u64) -> Self {
        Self {
            width,
            filled: width,
            batches,
            batch_bytes,
            reads_at_once: false,
        }
    }

    pub fn total_bytes(self) -> u64 {
        u64::from(self.width * self.filled * self.batches) * self.batch_bytes
    }
}

impl fmt::Display for Shuffle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {} {} {} {}",
            self.width, self.filled, self.batches, self.batch_bytes, self.reads_at_once
        )
    }
}

/// A coordinator on the network's last machine, and a writer and workers on each of the others.
pub struct Cluster {
    coordinator: Program,
    others: Vec<Program>,
    mailbox_dirs: Vec<PathBuf>,
    pub network: Network,
    _scratch: Scratch,
}

/// What one shuffle took.
pub struct Cost {
    pub time: Duration,
    pub coordinator_cpu: Duration,
    pub coordinator_bytes: u64,
}

impl Cluster {
    /// `limits` are options of `prlimit`, for every process.
    pub fn start(peer: &Path, hosts: usize, limits: &[&str]) -> Result<Self> {
        let scratch = Scratch::new()?;
        let network = Network::new(hosts + 1)?;

        let mut others = Vec::new();
        let mut addresses = Vec::new();
        let mut mailbox_dirs = Vec::new();
        for (number, machine) in network.machines[..hosts].iter().enumerate() {
            let store = scratch.path(format!("store{number}"));
            let dir = scratch.on_disk(format!("mailboxes{number}"));
            let address = format!("{}:7000", machine.ip);
            others.push(machine.start(limits, peer, &[&"writer", &store, &dir, &address])?);
            for id in 0..WORKERS_PER_HOST {
                others.push(machine.start(limits, peer, &[&"worker", &store, &id.to_string()])?);
            }
            addresses.push(address);
            mailbox_dirs.push(dir);
        }

        let workers = WORKERS_PER_HOST.to_string();
        let mut arguments: Vec<&dyn AsRef<_>> = vec![&"coordinator", &workers];
        arguments.extend(addresses.iter().map(|address| address as &dyn AsRef<_>));
        Ok(Self {
            coordinator: network.machines[hosts].start(limits, peer, &arguments)?,
            others,
            mailbox_dirs,
            network,
            _scratch: scratch,
        })
    }

    /// Runs a shuffle. The inner error is the query's.
    pub fn try_run(&mut self, shuffle: Shuffle) -> Result<Result<(), String>> {
        heartbeat();
        self.coordinator.order(&shuffle.to_string())?;
        let answer = self.coordinator.answer()?;
        Ok(if answer == "done" {
            Ok(())
        } else {
            Err(answer)
        })
    }

    /// Runs a shuffle, and then waits for its files to go so that they slow nothing else.
    pub fn measure(&mut self, shuffle: Shuffle) -> Result<Cost> {
        let machine = self.mailbox_dirs.len();
        let bytes_before = self.network.machines[machine].link_bytes()?;
        let cpu_before = cpu(self.coordinator.pid())?;
        let began = Instant::now();

        self.try_run(shuffle)?.map_err(anyhow::Error::msg)?;

        let cost = Cost {
            time: began.elapsed(),
            coordinator_cpu: cpu(self.coordinator.pid())? - cpu_before,
            coordinator_bytes: self.network.machines[machine].link_bytes()? - bytes_before,
        };
        while self.has_files()? {
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(cost)
    }

    fn has_files(&self) -> Result<bool> {
        for dir in &self.mailbox_dirs {
            for spool in dir.read_dir()? {
                if spool?.path().read_dir()?.next().is_some() {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// The most resident memory that any of its processes has had.
    pub fn peak_bytes(&self) -> Result<u64> {
        let mut peak = 0;
        for program in self.others.iter().chain([&self.coordinator]) {
            peak = peak.max(status(program.pid(), "VmHWM")?);
        }
        Ok(peak)
    }
}

/// Two hosts that move bytes through plain files and TCP.
pub struct PlainCopy {
    copiers: Vec<Program>,
    _network: Network,
    _scratch: Scratch,
}

impl PlainCopy {
    pub fn start(peer: &Path) -> Result<Self> {
        let scratch = Scratch::new()?;
        let network = Network::new(2)?;
        let address = |host: usize| format!("{}:7000", network.machines[host].ip);

        let mut copiers = Vec::new();
        for (host, machine) in network.machines.iter().enumerate() {
            let dir = scratch.on_disk(format!("copy{host}"));
            let arguments: [&dyn AsRef<_>; 4] =
                [&"copier", &dir, &address(host), &address(1 - host)];
            copiers.push(machine.start(&[], peer, &arguments)?);
        }
        Ok(Self {
            copiers,
            _network: network,
            _scratch: scratch,
        })
    }

    /// As in a shuffle, each host writes half of the bytes, and half of those are for the other.
    pub fn measure(&mut self, total_bytes: u64) -> Result<Duration> {
        heartbeat();
        let began = Instant::now();
        self.order_both(&format!("write {0} {0}", total_bytes / 4))?;
        self.order_both("move")?;
        let time = began.elapsed();

        self.order_both("remove")?;
        Ok(time)
    }

    fn order_both(&mut self, order: &str) -> Result<()> {
        for copier in &mut self.copiers {
            copier.order(order)?;
        }
        for copier in &mut self.copiers {
            ensure!(copier.answer()? == "done", "a copier failed to {order}");
        }
        Ok(())
    }
}
