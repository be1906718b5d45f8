//! Hosts, each a process of its own that listens on TCP with a token, and their coordinator.

use anyhow::{Result, ensure};
use plancast::{Coordinator, CoordinatorBuilder, Host, Outcomes, Plan, Round, WorkerPool};

use super::host::{HostOwner, Started};
use super::worker::{self, HostWorker, Job};
use crate::harness::network::Machine;
use crate::harness::trial::Testbed;
use crate::harness::{TIMEOUT, checksum};

/// With more hosts than this, default stores would take too much of one machine.
const MOST_DEFAULT_STORES: usize = 4;
/// What the stores of more hosts share, at 1 to 8 MiB each.
const ALL_STORES_BYTES: u64 = 512 << 20;

/// Running hosts.
pub struct Hosts {
    pub testbed: Testbed,
    addresses: Vec<String>,
    workers: u32,
}

impl Hosts {
    pub fn on_loopback(hosts: u32, workers: u32, job: Job) -> Result<Self> {
        Self::start(&vec![(None, job); hosts as usize], workers)
    }

    pub fn on(machines: &[Machine], workers: u32, job: Job) -> Result<Self> {
        let hosts: Vec<_> = machines.iter().map(|it| (Some(it), job)).collect();
        Self::start(&hosts, workers)
    }

    /// Each host has a machine, or else is on loopback, and a job for its workers.
    pub fn start(hosts: &[(Option<&Machine>, Job)], workers: u32) -> Result<Self> {
        let mut testbed = Testbed::new(hosts.len() as u32 * workers)?;
        testbed.gated = false;
        let paths = testbed.scratch.clone();
        worker::create_token(&paths)?;

        let share = (ALL_STORES_BYTES / hosts.len() as u64).clamp(1 << 20, 8 << 20);
        let mut addresses = Vec::new();
        for &(machine, job) in hosts {
            let owner = HostOwner {
                ip: machine.map_or("127.0.0.1", |it| &it.ip).into(),
                store_bytes: (hosts.len() > MOST_DEFAULT_STORES).then_some(share),
                workers,
                worker: HostWorker {
                    paths: paths.clone(),
                    job,
                },
            };
            let started: Started = match machine {
                Some(machine) => machine.run(|| testbed.processes.ask(owner))?,
                None => testbed.processes.ask(owner)?,
            };
            testbed.processes.adopt(&started.worker_pids, started.store);
            addresses.push(started.address);
        }

        Ok(Self {
            testbed,
            addresses,
            workers,
        })
    }

    /// Gives them a coordinator with default options. It lives on the caller's machine.
    pub fn join(&self) -> Result<Cluster> {
        self.join_with(Coordinator::builder())
    }

    pub fn join_with(&self, builder: CoordinatorBuilder) -> Result<Cluster> {
        let credentials = worker::credentials(&self.testbed.scratch)?;
        let coordinator = builder.credentials(credentials).build()?;
        let hosts = self.addresses.iter().map(|it| coordinator.host(it));
        Ok(Cluster {
            hosts: hosts.collect::<Result<_, _>>()?,
            coordinator,
            workers: self.workers,
        })
    }
}

/// A coordinator, and its view of some [`Hosts`].
pub struct Cluster {
    pub coordinator: Coordinator,
    pub hosts: Vec<Host>,
    /// On each host.
    pub workers: u32,
}

impl Cluster {
    /// Starts hosts on loopback, and their coordinator.
    pub fn start(hosts: u32, workers: u32, job: Job) -> Result<(Testbed, Self)> {
        let hosts = Hosts::on_loopback(hosts, workers, job)?;
        let cluster = hosts.join()?;
        Ok((hosts.testbed, cluster))
    }

    pub fn round(&self, session: u32, query: u32) -> Round {
        Round::new(self.coordinator.key(session.into(), query.into(), 0))
    }

    /// Every worker of every host.
    pub fn pool(&self) -> WorkerPool {
        let add = |pool: WorkerPool, &host| pool.with(host, 0..self.workers);
        self.hosts.iter().fold(WorkerPool::new(), add)
    }

    /// Dispatches a round, and waits for it.
    pub fn run(&self, plan: &Plan, round: Round) -> Result<Outcomes> {
        Ok(self.coordinator.dispatch(plan, round, TIMEOUT)?.wait()?)
    }
}

/// Checks that this many tasks ran, and that the numbers which they returned come to this sum.
pub fn verify(outcomes: &Outcomes, tasks: u32, expected: u64) -> Result<()> {
    let ran = outcomes.tasks.iter().filter(|task| task.ran).count();
    ensure!(ran == tasks as usize, "{ran} tasks ran, not {tasks}");

    let returned = outcomes.tasks.iter().map(|task| checksum(&task.data));
    ensure!(
        returned.fold(0, u64::wrapping_add) == expected,
        "the outcomes differ from what was sent"
    );
    Ok(())
}
