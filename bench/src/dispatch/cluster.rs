//! Hosts on loopback: each a store, a writer process on TCP with a token, and worker processes.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use plancast::{Coordinator, Credentials, Host, Outcomes, Round, Server, Service, Store};
use serde::{Deserialize, Serialize};

use super::worker::{Job, Worker};
use crate::Role;
use crate::harness::checksum;
use crate::harness::fleet::answer;
use crate::harness::race::Team;
use crate::harness::scratch::Place;

/// One host's share of a [`Place`].
#[derive(Clone, Serialize, Deserialize)]
pub struct Site {
    pub place: Place,
    host: u32,
}

impl Site {
    pub fn store(&self) -> PathBuf {
        self.place.path(format!("store-{}", self.host))
    }
}

/// The token is in a directory that only this user can read.
pub fn credentials(place: &Place) -> Result<Credentials> {
    Ok(Credentials::new().token(&std::fs::read(place.path("token"))?)?)
}

pub struct Cluster {
    pub coordinator: Coordinator,
    pub hosts: Vec<Host>,
    pub workers: u32,
}

impl Cluster {
    /// Starts `hosts` hosts with `workers` workers each, and a coordinator with default options.
    pub fn start(hosts: u32, workers: u32, job: Job) -> Result<(Team, Self)> {
        let (team, addresses) = start_hosts(hosts, workers, job)?;
        let coordinator = Coordinator::builder()
            .credentials(credentials(&team.scratch)?)
            .build()?;
        Ok((team, Self::join(coordinator, &addresses, workers)?))
    }

    pub fn join(coordinator: Coordinator, addresses: &[String], workers: u32) -> Result<Self> {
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
}

/// In the fleet, the writers come first, then each host's workers.
pub fn start_hosts(hosts: u32, workers: u32, job: Job) -> Result<(Team, Vec<String>)> {
    let mut team = Team::new(hosts * workers)?;
    team.gated = false;
    let place = team.scratch.clone();
    let token: String = std::iter::repeat_with(fastrand::alphanumeric)
        .take(32)
        .collect();
    std::fs::write(place.path("token"), token)?;
    let site = |host| Site {
        place: place.clone(),
        host,
    };
    // Dozens of default stores would take gigabytes of one machine.
    let options = if hosts > 2 {
        Store::options().size(1 << 20)
    } else {
        Store::options()
    };
    let mut addresses = Vec::new();
    for host in 0..hosts {
        options.create(site(host).store())?;
        addresses.push(team.fleet.ask(Role::Writer(WriterRole(site(host))))?);
    }
    let role = |n| {
        Role::Worker(Worker {
            site: site(n / workers),
            id: n % workers,
            job,
        })
    };
    team.recruit(role, || Ok(()))?;
    Ok((team, addresses))
}

/// The sum of the checksums that the workers returned, if `tasks` of them ran.
pub fn total(outcomes: &Outcomes, tasks: u32) -> Result<u64> {
    let ran = outcomes.tasks.iter().filter(|task| task.ran).count();
    ensure!(ran == tasks as usize, "{ran} tasks ran, not {tasks}");
    Ok(outcomes
        .tasks
        .iter()
        .fold(0, |sum, task| sum.wrapping_add(checksum(&task.data))))
}

#[derive(Serialize, Deserialize)]
pub struct WriterRole(Site);

impl WriterRole {
    pub fn play(self) -> Result<()> {
        let Site { place, host } = &self.0;
        let mailboxes = place.on_disk(format_args!("mailboxes-{host}"));
        let service = Service::builder()
            .mailbox_dir(mailboxes)
            .build(&Store::open(self.0.store())?)?;
        let server = Server::builder()
            .credentials(credentials(place)?)
            .bind(service, "127.0.0.1:0")?;
        answer(&server.address())?;
        Ok(server.run()?)
    }
}
