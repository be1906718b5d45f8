//! Prepared queries a second from 64 sessions on one host: today, in release 1e1137f, and if a
//! query were nothing but its context switches.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::unistd::getpid;

use super::hand_off::HandOffs;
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

trait Contender {
    /// Returns how many queries ran.
    fn run_turn(&mut self) -> Result<u32>;

    /// Of the coordinator, the writer and the workers.
    fn read_cpu(&self) -> Result<[Duration; 3]>;
}

/// The sum of a contender's turns.
#[derive(Default)]
struct Totals {
    queries: u32,
    time: Duration,
    cpu: [Duration; 3],
}

pub fn run(effort: Effort, report: &mut Report) -> Result<()> {
    let peers = Peers::build("sessions-peer")?;
    let names = ["This release", "1e1137f", "A bare futex hand-off"];
    let mut contenders: [Box<dyn Contender>; 3] = [
        Box::new(Release::start(&peers.today)?),
        Box::new(Release::start(&peers.old)?),
        Box::new(HandOffs::start(SESSIONS, WORKERS_PER_SESSION)?),
    ];

    // The first turn sends the plans, and warms every worker.
    for contender in &mut contenders {
        contender.run_turn()?;
    }
    let mut totals = <[Totals; 3]>::default();
    for _ in 0..effort.times(20) {
        for (contender, totals) in contenders.iter_mut().zip(&mut totals) {
            totals.measure_turn(contender.as_mut())?;
        }
    }

    let mut table = Table::new(
        "Prepared queries from 64 sessions on one host, with 4 workers each",
        &[
            "Contender",
            "Queries a second",
            "Gain",
            "Coordinator, CPU µs each",
            "Writer, CPU µs each",
            "Workers, CPU µs each",
        ],
    );
    let [today, old, _] = &totals;
    for (name, totals) in names.into_iter().zip(&totals) {
        let mut cells = vec![
            name.into(),
            totals.per_second().into(),
            Cell::ratio(totals.per_second() / old.per_second()),
        ];
        for time in totals.cpu {
            cells.push((time.as_secs_f64() * 1e6 / f64::from(totals.queries)).into());
        }
        table.row(cells);
    }

    let measure = "Prepared queries a second from 64 sessions, against release 1e1137f";
    let gain = today.per_second() / old.per_second();
    report.ratio_target(measure, gain, Bound::AtLeast(2.0));
    report.print(&table)
}

impl Totals {
    fn measure_turn(&mut self, contender: &mut dyn Contender) -> Result<()> {
        heartbeat();
        let before = contender.read_cpu()?;
        let began = Instant::now();
        self.queries += contender.run_turn()?;
        self.time += began.elapsed();

        let after = contender.read_cpu()?;
        for (role, total) in self.cpu.iter_mut().enumerate() {
            *total += after[role] - before[role];
        }
        Ok(())
    }

    fn per_second(&self) -> f64 {
        f64::from(self.queries) / self.time.as_secs_f64()
    }
}

/// A coordinator, a writer and workers, all of one release.
struct Release {
    coordinator: Program,
    workers: Vec<Program>,
    writer: Program,
    _scratch: Scratch,
}

impl Release {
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

        Ok(Self {
            coordinator: start("coordinator", &arguments)?,
            workers,
            writer,
            _scratch: scratch,
        })
    }
}

impl Contender for Release {
    fn run_turn(&mut self) -> Result<u32> {
        self.coordinator.order(&TURN.as_millis().to_string())?;
        let count = self.coordinator.answer()?;
        count.parse().context("the coordinator has failed")
    }

    fn read_cpu(&self) -> Result<[Duration; 3]> {
        let workers = self.workers.iter().map(|worker| cpu(worker.pid()));
        Ok([
            cpu(self.coordinator.pid())?,
            cpu(self.writer.pid())?,
            workers.sum::<Result<_>>()?,
        ])
    }
}

impl Contender for HandOffs {
    fn run_turn(&mut self) -> Result<u32> {
        Ok(self.run_for(TURN))
    }

    fn read_cpu(&self) -> Result<[Duration; 3]> {
        Ok([cpu(getpid())?, Duration::ZERO, self.workers.cpu()?])
    }
}
