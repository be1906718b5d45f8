//! From just before a producer reports success until its consumer, on another host, has its task.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use plancast::Plan;
use serde::{Deserialize, Serialize};

use super::cluster::Cluster;
use super::exchange::{self, CONSUMER, PRODUCER, result_of};
use super::worker::Job;
use crate::grid::{self, Contender, Reading, Work};
use crate::harness::board::Board;
use crate::harness::processes::Role;
use crate::harness::scratch::Paths;
use crate::harness::sockets;
use crate::harness::trial::{Effort, Sender, Testbed, Trial, interleave};
use crate::report::{Bound, Report, Table, progress};

pub fn run(effort: Effort, report: &mut Report) -> Result<()> {
    progress("barrier");
    let mut trials = [
        staged()?,
        round_trip()?,
        grid::start(Contender::Futex, 1, 8)?,
    ];
    let work = &mut Work::new(1, 8, Reading::Share);
    let results = interleave(&mut trials, work, effort.budget(1500))?;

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
    let measure = "Barrier ÷ (a round trip + a wake)";
    report.ratio_target(measure, barrier / (trip + wake), Bound::AtMost(2.0));
    let measure = "Barrier ÷ (two round trips + a wake)";
    report.ratio_target(measure, barrier / (2.0 * trip + wake), Bound::AtMost(1.0));
    report.print(&table)
}

fn staged() -> Result<Trial<Work>> {
    let (mut testbed, cluster) = Cluster::start(2, 1, Job::Barrier)?;
    // Only the consumer acknowledges.
    testbed.readers = 1;

    let sender = Staged {
        cluster,
        plan: exchange::plan()?,
        lap: None,
    };
    Ok(Trial::new("barrier", testbed, sender))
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
        let round = self
            .cluster
            .round(1, query)
            .staged()
            .place(PRODUCER, self.cluster.hosts[0], [0])
            .place(CONSUMER, self.cluster.hosts[1], [0]);
        let outcomes = self.cluster.run(&self.plan, round)?;

        let nanos = result_of(&outcomes, CONSUMER)?
            .checked_sub(result_of(&outcomes, PRODUCER)?)
            .context("the consumer started too early")?;
        self.lap = Some(Duration::from_nanos(nanos));
        Ok(())
    }

    fn lap(&self) -> Option<Duration> {
        self.lap
    }
}

fn round_trip() -> Result<Trial<Work>> {
    let mut testbed = Testbed::new(1)?;
    let paths = testbed.scratch.clone();
    let (listener, address) = sockets::listen()?;

    let role = |_| Echo {
        paths: paths.clone(),
        address,
    };
    let stream = testbed
        .connect_readers(role, || sockets::accept(&listener))?
        .remove(0);
    Ok(Trial::new(
        "round trip",
        testbed,
        Ping { stream, lap: None },
    ))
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
    paths: Paths,
    address: SocketAddr,
}

impl Role for Echo {
    fn run(self) -> Result<()> {
        let board = Board::open(&self.paths)?;
        let stream = sockets::connect(self.address)?;
        board.serve(|_| {
            let word = sockets::read_word(&stream)?;
            (&stream).write_all(&word.to_le_bytes())?;
            board.acknowledge(word);
            Ok(())
        })
    }
}
