//! Hosts: each a store, a writer process on TCP with a token, and worker processes.

use anyhow::{Result, ensure};
use plancast::{Coordinator, CoordinatorBuilder, Host, Outcomes, Plan, Round, Store, StoreOptions};

use super::site::{self, Site, Writer};
use super::worker::{Job, Worker};
use crate::harness::network::Machine;
use crate::harness::scratch::Paths;
use crate::harness::trial::Testbed;
use crate::harness::{TIMEOUT, checksum};

/// A coordinator with default options, and its hosts.
pub struct Cluster {
    pub coordinator: Coordinator,
    pub hosts: Vec<Host>,
    /// On each host.
    pub workers: u32,
}

impl Cluster {
    /// Starts `hosts` hosts with `workers` workers each, and a coordinator.
    pub fn start(hosts: u32, workers: u32, job: Job) -> Result<(Testbed, Self)> {
        let (testbed, addresses) = start_hosts(hosts, &vec![job; workers as usize])?;
        let cluster = Self::join(&testbed.scratch, &addresses, workers)?;
        Ok((testbed, cluster))
    }

    /// Makes a coordinator for hosts that are running.
    pub fn join(paths: &Paths, addresses: &[String], workers: u32) -> Result<Self> {
        Self::join_with(Coordinator::builder(), paths, addresses, workers)
    }

    pub fn join_with(
        builder: CoordinatorBuilder,
        paths: &Paths,
        addresses: &[String],
        workers: u32,
    ) -> Result<Self> {
        let coordinator = builder.credentials(site::credentials(paths)?).build()?;
        let hosts = addresses
            .iter()
            .map(|address| coordinator.host(address))
            .collect::<Result<_, _>>()?;

        Ok(Self {
            coordinator,
            hosts,
            workers,
        })
    }

    pub fn round(&self, session: u32, query: u32) -> Round {
        Round::new(self.coordinator.key(session.into(), query.into(), 0))
    }

    /// Dispatches a round, and waits for it.
    pub fn run(&self, plan: &Plan, round: Round) -> Result<Outcomes> {
        Ok(self.coordinator.dispatch(plan, round, TIMEOUT)?.wait()?)
    }
}

/// Gives each host a worker for each of `jobs`, and returns the writers' addresses. Among the
/// processes, the writers come first, then each host's workers.
pub fn start_hosts(hosts: u32, jobs: &[Job]) -> Result<(Testbed, Vec<String>)> {
    // Dozens of default stores would take gigabytes of one machine.
    let options = if hosts > 2 {
        Store::options().size(1 << 20)
    } else {
        Store::options()
    };
    start(&vec![None; hosts as usize], options, jobs)
}

/// As [`start_hosts`], with a host on each of `machines` and not on loopback.
pub fn start_hosts_on(machines: &[Machine], jobs: &[Job]) -> Result<(Testbed, Vec<String>)> {
    let machines: Vec<_> = machines.iter().map(Some).collect();
    start(&machines, Store::options().size(8 << 20).slots(128), jobs)
}

fn start(
    machines: &[Option<&Machine>],
    options: StoreOptions,
    jobs: &[Job],
) -> Result<(Testbed, Vec<String>)> {
    let workers = jobs.len() as u32;
    let mut testbed = Testbed::new(machines.len() as u32 * workers)?;
    testbed.gated = false;
    let paths = testbed.scratch.clone();
    site::create_token(&paths)?;

    let mut addresses = Vec::new();
    for (host, machine) in (0..).zip(machines) {
        let site = Site::new(&paths, host);
        options.create(site.store())?;

        let start_writer = |ip: &str| {
            testbed.processes.ask(Writer {
                site,
                ip: ip.into(),
            })
        };
        addresses.push(match machine {
            Some(machine) => machine.run(|| start_writer(&machine.ip))?,
            None => start_writer("127.0.0.1")?,
        });
    }

    testbed.start_readers(|number| Worker {
        site: Site::new(&paths, number / workers),
        id: number % workers,
        job: jobs[(number % workers) as usize],
    })?;
    Ok((testbed, addresses))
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
