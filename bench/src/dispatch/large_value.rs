//! A new value of 50 MB goes to 16 workers, beside one copy into warm shared memory and a wake.
//!
//! Each worker reads the value's first and last words, which differ in every round.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use anyhow::Result;
use plancast::Plan;
use serde::{Deserialize, Serialize};

use super::cluster::{Cluster, Hosts, verify};
use super::worker::{Job, ends};
use crate::harness::board::Board;
use crate::harness::network::Network;
use crate::harness::processes::Role;
use crate::harness::scratch::Paths;
use crate::harness::sys::{Arena, Shared};
use crate::harness::trial::{Effort, Sender, Testbed, Trial, interleave};
use crate::harness::{noise, sockets};
use crate::report::{Cell, Report, Table, progress};

const WORKERS: u32 = 16;

type Value = Vec<u8>;

pub fn run(effort: Effort, report: &Report) -> Result<()> {
    progress("large-value");
    let value = &mut noise(effort.size(50_000_000, 2_000_000));
    let megabytes = value.len() / 1_000_000;
    let title = |whose| format!("A new value of {megabytes} MB to 16 workers of {whose} host");

    let hosts = Hosts::on_loopback(1, WORKERS, Job::Ends)?;
    let dispatcher = Dispatcher(hosts.join()?);
    let trials = vec![
        copying(value.len())?,
        Trial::new("plancast", hosts.testbed, dispatcher),
    ];
    report.print(&race(title("the coordinator's"), trials, value, effort)?)?;

    if !Network::is_possible() {
        eprintln!("bench: skipping another host, which needs root, util-linux and iproute2");
        return Ok(());
    }
    let network = Network::new(1)?;
    let hosts = Hosts::on(network.hosts(), WORKERS, Job::Ends)?;
    let table = network.coordinator().run(|| {
        let dispatcher = Dispatcher(hosts.join()?);
        let ours = Trial::new("plancast", hosts.testbed, dispatcher);
        race(
            title("another"),
            vec![sending(&network, value.len())?, ours],
            value,
            effort,
        )
    })?;
    report.print(&table)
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
    let last = value.len() - word.len();
    value[..word.len()].copy_from_slice(&word);
    value[last..].copy_from_slice(&word);
    workers_sum(value)
}

fn workers_sum(value: &[u8]) -> u64 {
    ends(value).wrapping_mul(WORKERS.into())
}

/// Sends the value as the common section of a plan.
struct Dispatcher(Cluster);

impl Sender<Value> for Dispatcher {
    fn prepare(&mut self, value: &mut Value, round: u32) -> Result<u64> {
        Ok(stamp(value, round))
    }

    fn send(&mut self, value: &Value, query: u32) -> Result<()> {
        let mut plan = Plan::builder();
        plan.common(value)?;
        let stage = plan.stage("")?;

        let Self(cluster) = self;
        let round = cluster
            .round(1, query)
            .place(stage, cluster.hosts[0], 0..WORKERS);
        verify(
            &cluster.run(&plan.build()?, round)?,
            WORKERS,
            workers_sum(value),
        )
    }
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
