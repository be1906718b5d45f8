//! What the coordinator's process spends on a query for 1,000 writers on loopback, each with one
//! worker, beside a bare loop over as many sockets.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::unistd::getpid;
use plancast::{Coordinator, Relay};
use serde::{Deserialize, Serialize};

use super::cluster::Hosts;
use super::probe;
use super::worker::Job;
use crate::harness::processes::{Processes, Role, cpu};
use crate::harness::samples::Series;
use crate::harness::trial::Effort;
use crate::harness::watchdog::heartbeat;
use crate::harness::{KIB, noise, sockets};
use crate::report::{Cell, Report, Table, progress};

/// About the length of a `Start` for one task.
const MESSAGE_BYTES: usize = 128;

#[derive(Default)]
struct Costs {
    cpu: Series,
    time: Series,
}

impl Costs {
    fn measure(&mut self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        heartbeat();
        let cpu_before = cpu(getpid())?;
        let began = Instant::now();
        work()?;
        self.time.push(began.elapsed());

        // What the coordinator's thread does afterwards, such as ending leases, counts too.
        std::thread::sleep(Duration::from_millis(20));
        self.cpu.push(cpu(getpid())? - cpu_before);
        Ok(())
    }
}

pub fn run(effort: Effort, report: &Report) -> Result<()> {
    progress("many-hosts");
    let hosts = effort.size(1000, 16);
    let running = Hosts::on_loopback(hosts, 1, Job::Answer)?;
    let bare_loop = BareLoop::start(hosts)?;

    // On loopback, writers would otherwise not pass plans on as they do across a network.
    let builder = Coordinator::builder().relay(Relay::Always);
    let cluster = running.join_with(builder)?;
    let stage = noise(60 * KIB);
    let prepared_plan = probe::plan(1, &stage, 0)?;
    probe::execute(&cluster, &prepared_plan, 0..1, 0)?;
    bare_loop.exchange(0)?;

    let [mut bare, mut prepared, mut new] = <[Costs; 3]>::default();
    let rounds = effort.times(30);
    for query in 1..=rounds {
        bare.measure(|| bare_loop.exchange(query.into()))?;
        prepared.measure(|| probe::execute(&cluster, &prepared_plan, 0..1, query))?;
    }
    for query in (rounds + 1..).take(effort.times(5) as usize) {
        new.measure(|| {
            let plan = probe::plan(1, &stage, query.into())?;
            probe::execute(&cluster, &plan, 0..1, query)
        })?;
    }

    let mut table = Table::new(
        format!("The coordinator's process, for one query on {hosts} hosts"),
        &["Work", "CPU ms", "CPU µs for each host", "CPU", "Time, ms"],
    );
    for (name, costs) in [
        ("A bare loop", &bare),
        ("A prepared plan", &prepared),
        ("A new 60 KiB plan", &new),
    ] {
        table.row([
            name.into(),
            (costs.cpu.median() / 1e3).into(),
            (costs.cpu.median() / f64::from(hosts)).into(),
            Cell::ratio(costs.cpu.median() / bare.cpu.median()),
            (costs.time.median() / 1e3).into(),
        ]);
    }
    report.print(&table)
}

/// Blocking sockets, with no poller, framing or bookkeeping.
struct BareLoop {
    // Declared first, so that no process sees its connection close.
    _answerers: Processes,
    streams: Vec<TcpStream>,
}

impl BareLoop {
    fn start(count: u32) -> Result<Self> {
        let (listener, address) = sockets::listen()?;
        let mut answerers = Processes::default();
        let mut streams = Vec::new();
        for _ in 0..count {
            answerers.spawn(Answerer(address))?;
            streams.push(sockets::accept(&listener)?);
        }
        Ok(Self {
            _answerers: answerers,
            streams,
        })
    }

    fn exchange(&self, number: u64) -> Result<()> {
        let mut message = [0; MESSAGE_BYTES];
        message[..8].copy_from_slice(&number.to_le_bytes());

        for mut stream in &self.streams {
            stream.write_all(&message)?;
        }
        for stream in &self.streams {
            ensure!(sockets::read_word(stream)? == number, "a reply is wrong");
        }
        Ok(())
    }
}

/// Replies to each message with its first word.
#[derive(Serialize, Deserialize)]
pub struct Answerer(SocketAddr);

impl Role for Answerer {
    fn run(self) -> Result<()> {
        let mut stream = sockets::connect(self.0)?;
        let mut message = [0; MESSAGE_BYTES];
        loop {
            stream.read_exact(&mut message)?;
            stream.write_all(&message[..8])?;
        }
    }
}
