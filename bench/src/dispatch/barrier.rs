//! From just before a producer reports success until its consumer, on another host, has its task.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use plancast::{Edge, Outcomes, Plan, StageId, Task};
use serde::{Deserialize, Serialize};

use super::cluster::Cluster;
use super::worker::Job;
use crate::Role;
use crate::grid::{Contender, Reading, Work};
use crate::harness::board::Board;
use crate::harness::race::{Entrant, PAUSE, Sender, Team, race};
use crate::harness::scratch::Place;
use crate::harness::sys::now;
use crate::harness::{PATIENCE, checksum, sockets};
use crate::options::Options;
use crate::report::{Bound, Report, Table, progress};

pub const PRODUCER: StageId = StageId(0);
pub const CONSUMER: StageId = StageId(1);

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    progress("barrier");
    let mut entrants = [staged()?, round_trip()?, Contender::Futex.enter(1, 8)?];
    let results = race(
        &mut entrants,
        &mut Work::new(1, 8, Reading::Share),
        options.budget(1500),
    )?;
    let mut table = Table::new(
        "The barrier between two groups",
        &["Span", "Median µs", "p99 µs"],
    );
    let spans = [
        "The last outcome, to its consumer waking",
        "A bare TCP round trip",
        "A futex wake",
    ];
    for (span, samples) in spans.into_iter().zip(&results) {
        table.row([
            span.into(),
            samples.ready.median().into(),
            samples.ready.p99().into(),
        ]);
    }
    let [barrier, trip, wake] = [0, 1, 2].map(|index| results[index].ready.median());
    report.target(
        "Barrier ÷ (a round trip + a wake)",
        barrier / (trip + wake),
        "×",
        Bound::AtMost(2.0),
    );
    report.target(
        "Barrier ÷ (two round trips + a wake)",
        barrier / (2.0 * trip + wake),
        "×",
        Bound::AtMost(1.0),
    );
    report.print(&table)
}

/// A producer, and a consumer of its mailbox.
pub fn exchange() -> Result<Plan> {
    let mut plan = Plan::builder();
    plan.stage("produce")?;
    plan.stage("consume")?;
    plan.edge(PRODUCER, CONSUMER, Edge::Materialized);
    Ok(plan.build()?)
}

/// The number that the only worker of `stage` returned.
pub fn result_of(outcomes: &Outcomes, stage: StageId) -> Result<u64> {
    let outcome = outcomes
        .tasks
        .iter()
        .find(|task| task.stage == stage && task.ran);
    Ok(checksum(
        &outcome
            .with_context(|| format!("stage {stage} did not run"))?
            .data,
    ))
}

/// Gives the time: a producer's last moment, or a consumer's first.
pub fn work(task: &Task, board: &Board) -> Result<u64> {
    let woken = now();
    if task.stage_id() == CONSUMER {
        board.acknowledge(task.inputs(PRODUCER)?.len() as u64);
        return Ok(woken.as_nanos() as u64);
    }
    task.output(CONSUMER)?.commit()?;
    // Everyone else falls asleep, as before the bare figures.
    std::thread::sleep(PAUSE);
    Ok(now().as_nanos() as u64)
}

fn staged() -> Result<Entrant<Work>> {
    let (mut team, cluster) = Cluster::start(2, 1, Job::Barrier)?;
    team.readers = 1;
    Ok(Entrant::new(
        "barrier",
        team,
        Staged {
            cluster,
            plan: exchange()?,
            lap: None,
        },
    ))
}

struct Staged {
    cluster: Cluster,
    plan: Plan,
    lap: Option<Duration>,
}

impl Sender<Work> for Staged {
    /// The consumer acknowledges with its number of inputs.
    fn prepare(&mut self, _: &mut Work, _: u32) -> Result<u64> {
        Ok(1)
    }

    fn send(&mut self, _: &Work, query: u32) -> Result<()> {
        let Cluster {
            coordinator, hosts, ..
        } = &self.cluster;
        let round = self.cluster.round(1, query).staged();
        let round = round
            .place(PRODUCER, hosts[0], 0..1)
            .place(CONSUMER, hosts[1], 0..1);
        let outcomes = coordinator.dispatch(&self.plan, round, PATIENCE)?.wait()?;
        let span = result_of(&outcomes, CONSUMER)?.checked_sub(result_of(&outcomes, PRODUCER)?);
        self.lap = Some(Duration::from_nanos(
            span.context("the consumer started too early")?,
        ));
        Ok(())
    }

    fn lap(&self) -> Option<Duration> {
        self.lap
    }
}

fn round_trip() -> Result<Entrant<Work>> {
    let mut team = Team::new(1)?;
    let (place, (listener, address)) = (team.scratch.clone(), sockets::listen()?);
    let role = |_| {
        Role::Echo(Echo {
            place: place.clone(),
            address,
        })
    };
    let stream = team.recruit(role, || sockets::accept(&listener))?.remove(0);
    Ok(Entrant::new("round trip", team, Ping { stream, lap: None }))
}

struct Ping {
    stream: TcpStream,
    lap: Option<Duration>,
}

impl Sender<Work> for Ping {
    fn prepare(&mut self, _: &mut Work, round: u32) -> Result<u64> {
        Ok(round.into())
    }

    fn send(&mut self, _: &Work, round: u32) -> Result<()> {
        let start = Instant::now();
        self.stream.write_all(&u64::from(round).to_le_bytes())?;
        let echo = sockets::read_word(&self.stream)?;
        self.lap = Some(start.elapsed());
        ensure!(echo == u64::from(round), "the echo differs");
        Ok(())
    }

    fn lap(&self) -> Option<Duration> {
        self.lap
    }
}

#[derive(Serialize, Deserialize)]
pub struct Echo {
    place: Place,
    address: SocketAddr,
}

impl Echo {
    pub fn play(self) -> Result<()> {
        let (board, stream) = (Board::open(&self.place)?, sockets::connect(self.address)?);
        board.serve(|_| {
            let word = sockets::read_word(&stream)?;
            (&stream).write_all(&word.to_le_bytes())?;
            board.acknowledge(word);
            Ok(())
        })
    }
}
