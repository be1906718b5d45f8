//! Prepared queries a second from 64 sessions on one host, today and in release 1e1137f.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::harness::network::Program;
use crate::harness::peers::Peers;
use crate::harness::processes::cpu;
use crate::harness::scratch::Scratch;
use crate::harness::trial::Effort;
use crate::harness::watchdog::heartbeat;
use crate::report::{Bound, Cell, Report, Table};

const SESSIONS: u32 = 64;
const WORKERS_PER_SESSION: u32 = 4;
const TURN: Duration = Duration::from_millis(100);

/// A coordinator, a writer and workers, all of one release.
struct Contender {
    coordinator: Program,
    workers: Vec<Program>,
    writer: Program,
    _scratch: Scratch,
    queries: u32,
    time: Duration,
    /// Of the coordinator, the writer and the workers.
    cpu: [Duration; 3],
}

pub fn run(effort: Effort, report: &mut Report) -> Result<()> {
    let peers = Peers::build("sessions-peer")?;
    let mut today = Contender::start(&peers.today)?;
    let mut old = Contender::start(&peers.old)?;
    for _ in 0..effort.times(20) {
        today.measure_turn()?;
        old.measure_turn()?;
    }

    let mut table = Table::new(
        "Prepared queries from 64 sessions on one host, with 4 workers each",
        &[
            "Release",
            "Queries a second",
            "Gain",
            "Coordinator, CPU µs each",
            "Writer, CPU µs each",
            "Workers, CPU µs each",
        ],
    );
    for (name, contender) in [("This one", &today), ("1e1137f", &old)] {
        let mut cells = vec![
            name.into(),
            contender.per_second().into(),
            Cell::ratio(contender.per_second() / old.per_second()),
        ];
        for time in contender.cpu {
            cells.push((time.as_secs_f64() * 1e6 / f64::from(contender.queries)).into());
        }
        table.row(cells);
    }

    let measure = "Prepared queries a second from 64 sessions, against release 1e1137f";
    let gain = today.per_second() / old.per_second();
    report.ratio_target(measure, gain, Bound::AtLeast(2.0));
    report.print(&table)
}

impl Contender {
    fn start(peer: &Path) -> Result<Self> {
        let scratch = Scratch::new()?;
        let store = scratch.path("store");
        let start = |role: &str, arguments: &[String]| {
            heartbeat();
            Program::start(Command::new(peer).arg(role).arg(&store).args(arguments))
        };

        let mut writer = start("writer", &[])?;
        let address = writer.answer()?;
        let mut workers = Vec::new();
        for id in 0..SESSIONS * WORKERS_PER_SESSION {
            workers.push(start("worker", &[id.to_string()])?);
        }
        let arguments = [
            address,
            SESSIONS.to_string(),
            WORKERS_PER_SESSION.to_string(),
        ];

        let mut contender = Self {
            coordinator: start("coordinator", &arguments)?,
            workers,
            writer,
            _scratch: scratch,
            queries: 0,
            time: Duration::ZERO,
            cpu: [Duration::ZERO; 3],
        };
        // This sends the plans, and warms every worker.
        contender.run_turn()?;
        Ok(contender)
    }

    /// Returns how many queries ran.
    fn run_turn(&mut self) -> Result<u32> {
        heartbeat();
        self.coordinator.order(&TURN.as_millis().to_string())?;
        let count = self.coordinator.answer()?;
        count.parse().context("the coordinator has failed")
    }

    fn measure_turn(&mut self) -> Result<()> {
        let before = self.read_cpu()?;
        let began = Instant::now();
        self.queries += self.run_turn()?;
        self.time += began.elapsed();

        let after = self.read_cpu()?;
        for (role, total) in self.cpu.iter_mut().enumerate() {
            *total += after[role] - before[role];
        }
        Ok(())
    }

    fn read_cpu(&self) -> Result<[Duration; 3]> {
        let workers = self.workers.iter().map(|worker| cpu(worker.pid()));
        Ok([
            cpu(self.coordinator.pid())?,
            cpu(self.writer.pid())?,
            workers.sum::<Result<_>>()?,
        ])
    }

    fn per_second(&self) -> f64 {
        f64::from(self.queries) / self.time.as_secs_f64()
    }
}
