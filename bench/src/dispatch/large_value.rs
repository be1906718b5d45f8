//! A new value of 50 MB goes to 16 workers, beside one copy into warm shared memory and a wake.
//!
//! Each worker reads the value's first and last words, which differ in every round.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use anyhow::Result;
use nix::unistd::getpid;
use plancast::{Broadcast, Plan};
use serde::{Deserialize, Serialize};

use super::cluster::{Cluster, Hosts, verify};
use super::worker::{Job, ends};
use crate::harness::board::Board;
use crate::harness::network::Network;
use crate::harness::processes::{Role, proc_number};
use crate::harness::scratch::Paths;
use crate::harness::sys::{Arena, Shared};
use crate::harness::trial::{Effort, Sender, Testbed, Trial, interleave};
use crate::harness::{noise, sockets};
use crate::report::{Cell, Report, Table, progress};

const WORKERS: u32 = 16;

type Value = Arc<[u8]>;

pub fn run(effort: Effort, report: &Report) -> Result<()> {
    progress("large-value");
    let value = &mut Value::from(noise(effort.size(50_000_000, 3_000_000)));
    let megabytes = value.len() / 1_000_000;
    let title = |whose| format!("A new value of {megabytes} MB to 16 workers of {whose} host");

    let start_hosts = || Hosts::on_loopback(1, WORKERS, Job::Ends);
    let trials = vec![
        copying(value.len())?,
        broadcasting(start_hosts()?, Making::Copied)?,
    ];
    report.print(&race(title("the coordinator's"), trials, value, effort)?)?;
    report.print(&memory(start_hosts()?, value)?)?;

    if !Network::is_possible() {
        eprintln!("bench: skipping another host, which needs root, util-linux and iproute2");
        return Ok(());
    }
    let network = Network::new(1)?;
    let start_hosts = || Hosts::on(network.hosts(), WORKERS, Job::Ends);
    let (owned, copied) = (start_hosts()?, start_hosts()?);
    report.print(&network.coordinator().run(|| {
        let trials = vec![
            sending(&network, value.len())?,
            broadcasting(owned, Making::Owned)?,
            broadcasting(copied, Making::Copied)?,
        ];
        race(title("another"), trials, value, effort)
    })?)?;

    let (without, viewing) = (start_hosts()?, start_hosts()?);
    let keeping = Hosts::on(network.hosts(), WORKERS, Job::KeptEnds)?;
    report.print(&network.coordinator().run(|| {
        let trials = vec![
            replanning("The plan alone", without, None)?,
            replanning("Workers keep their view", keeping, Some(value))?,
            replanning("Each task takes a view", viewing, Some(value))?,
        ];
        let title = "A new plan for 16 workers of another host, which has the value already";
        race(title.into(), trials, value, effort)
    })?)
}

/// The first trial is the baseline.
fn race(
    title: String,
    mut trials: Vec<Trial<Value>>,
    value: &mut Value,
    effort: Effort,
) -> Result<Table> {
    let mut cold = Vec::new();
    for trial in &mut trials {
        cold.push(trial.once(value)?);
    }
    let warm = interleave(&mut trials, value, effort.budget(2000))?;

    let mut table = Table::new(
        title,
        &["Contender", "Ready ms", "Cold ms", "CPU ms", "Time"],
    );
    for ((trial, cold), samples) in trials.iter().zip(&cold).zip(&warm) {
        table.row([
            trial.name().into(),
            (samples.ready.median() / 1e3).into(),
            (cold.ready.median() / 1e3).into(),
            (samples.cpu() / 1e3).into(),
            Cell::ratio(samples.ready.median() / warm[0].ready.median()),
        ]);
    }
    Ok(table)
}

/// Makes it a value that no host has seen, and gives the workers' sum.
fn stamp(value: &mut Value, round: u32) -> u64 {
    let word = u64::from(round).to_le_bytes();
    let value = Arc::make_mut(value);
    let last = value.len() - word.len();
    value[..word.len()].copy_from_slice(&word);
    value[last..].copy_from_slice(&word);
    workers_sum(value)
}

fn workers_sum(value: &[u8]) -> u64 {
    ends(value).wrapping_mul(WORKERS.into())
}

/// Runs a new plan on every worker, whose stage names `broadcast` if there is one.
fn run_plan(cluster: &Cluster, query: u32, broadcast: Option<&Broadcast>, sum: u64) -> Result<()> {
    let mut plan = Plan::builder();
    plan.common(&query.to_le_bytes())?;
    let id = broadcast.map(|it| it.id().0.to_le_bytes());
    let stage = plan.stage(id.as_ref().map_or(&[][..], |id| id))?;
    if let Some(broadcast) = broadcast {
        plan.broadcast(stage, broadcast);
    }

    let round = cluster
        .round(1, query)
        .place(stage, cluster.hosts[0], 0..WORKERS);
    verify(&cluster.run(&plan.build()?, round)?, WORKERS, sum)
}

/// How a broadcast is made of the value.
#[derive(Clone, Copy)]
enum Making {
    Copied,
    Owned,
}

/// Sends each value as a new broadcast, with a new plan.
struct Broadcaster(Cluster, Making);

fn broadcasting(hosts: Hosts, making: Making) -> Result<Trial<Value>> {
    let name = match making {
        Making::Copied => "plancast, broadcast",
        Making::Owned => "plancast, broadcast_owned",
    };
    let sender = Broadcaster(hosts.join()?, making);
    Ok(Trial::new(name, hosts.testbed, sender))
}

impl Sender<Value> for Broadcaster {
    fn prepare(&mut self, value: &mut Value, round: u32) -> Result<u64> {
        Ok(stamp(value, round))
    }

    fn send(&mut self, value: &Value, query: u32) -> Result<()> {
        let Self(cluster, making) = self;
        let broadcast = match making {
            Making::Copied => cluster.coordinator.broadcast(&value[..])?,
            Making::Owned => cluster.coordinator.broadcast_owned(Arc::clone(value))?,
        };
        run_plan(cluster, query, Some(&broadcast), workers_sum(value))
    }
}

/// Sends new plans that all name one broadcast, or none.
struct Replanner {
    cluster: Cluster,
    broadcast: Option<Broadcast>,
    sum: u64,
}

fn replanning(name: &'static str, hosts: Hosts, value: Option<&Value>) -> Result<Trial<Value>> {
    let cluster = hosts.join()?;
    let broadcast = value.map(|value| cluster.coordinator.broadcast(&value[..]));
    let sender = Replanner {
        broadcast: broadcast.transpose()?,
        sum: value.map_or(0, |value| workers_sum(value)),
        cluster,
    };
    Ok(Trial::new(name, hosts.testbed, sender))
}

impl Sender<Value> for Replanner {
    fn prepare(&mut self, _: &mut Value, _: u32) -> Result<u64> {
        Ok(self.sum)
    }

    fn send(&mut self, _: &Value, query: u32) -> Result<()> {
        run_plan(&self.cluster, query, self.broadcast.as_ref(), self.sum)
    }
}

/// How much the machine's shared memory and the processes' own grow by while a broadcast is kept.
fn memory(hosts: Hosts, value: &Value) -> Result<Table> {
    let cluster = hosts.join()?;
    let used = || -> Result<u64> {
        let pids = hosts.testbed.processes.pids().chain([getpid()]);
        let private = pids.map(|pid| proc_number(&format!("{pid}/status"), "RssAnon"));
        Ok(private.sum::<Result<u64>>()? + proc_number("meminfo", "Shmem")?)
    };

    let before = used()?;
    let broadcast = cluster.coordinator.broadcast(&value[..])?;
    let countdown = hosts.testbed.board.expect(WORKERS);
    run_plan(&cluster, 1, Some(&broadcast), workers_sum(value))?;
    hosts.testbed.board.wait(countdown);
    let growth = used()?.saturating_sub(before);

    let mut table = Table::new("Memory of the coordinator's host", &["Contender", "Copies"]);
    table.row([
        "plancast, broadcast".into(),
        (growth as f64 / value.len() as f64).into(),
    ]);
    Ok(table)
}

fn arena(paths: &Paths, len: usize) -> Result<Arena> {
    Arena::open(&paths.path("arena"), len)
}

fn start_readers(len: usize) -> Result<Testbed> {
    let mut testbed = Testbed::new(WORKERS)?;
    let paths = testbed.scratch.clone();
    // The first to map it makes it.
    arena(&paths, len)?;
    testbed.start_readers(|_| ArenaReader(paths.clone(), len))?;
    Ok(testbed)
}

fn copying(len: usize) -> Result<Trial<Value>> {
    let testbed = start_readers(len)?;
    let sender = Baseline::Copy(
        arena(&testbed.scratch, len)?,
        Board::open(&testbed.scratch)?,
    );
    Ok(Trial::new("One copy, and a wake", testbed, sender))
}

/// The caller is on the coordinator's machine.
fn sending(network: &Network, len: usize) -> Result<Trial<Value>> {
    let mut testbed = start_readers(len)?;
    let (listener, coordinator) = sockets::listen_on(&network.coordinator().ip)?;
    let receiver = ArenaReceiver {
        paths: testbed.scratch.clone(),
        len,
        coordinator,
    };
    network.hosts()[0].run(|| testbed.processes.spawn(receiver))?;

    let sender = Baseline::Send(sockets::accept(&listener)?);
    Ok(Trial::new("send, recv, and a wake", testbed, sender))
}

enum Baseline {
    Copy(Arena, Board),
    Send(TcpStream),
}

impl Sender<Value> for Baseline {
    fn prepare(&mut self, value: &mut Value, round: u32) -> Result<u64> {
        Ok(stamp(value, round))
    }

    fn send(&mut self, value: &Value, round: u32) -> Result<()> {
        match self {
            Self::Copy(arena, board) => {
                arena.fill(value);
                board.published.set_and_wake(round);
            }
            Self::Send(stream) => stream.write_all(value)?,
        }
        Ok(())
    }
}

/// Receives each value straight into the arena, and wakes the readers.
#[derive(Serialize, Deserialize)]
pub struct ArenaReceiver {
    paths: Paths,
    len: usize,
    coordinator: SocketAddr,
}

impl Role for ArenaReceiver {
    fn run(self) -> Result<()> {
        let board = Board::open(&self.paths)?;
        let mut arena = arena(&self.paths, self.len)?;
        let mut stream = sockets::connect(self.coordinator)?;
        for round in 1.. {
            stream.read_exact(arena.bytes_mut())?;
            board.published.set_and_wake(round);
        }
        Ok(())
    }
}

/// Has the arena's length.
#[derive(Serialize, Deserialize)]
pub struct ArenaReader(Paths, usize);

impl Role for ArenaReader {
    fn run(self) -> Result<()> {
        let board = Board::open(&self.0)?;
        let arena = arena(&self.0, self.1)?;
        board.serve(|round| {
            board.published.wait_for(round);
            board.acknowledge(ends(arena.bytes()));
            Ok(())
        })
    }
}
