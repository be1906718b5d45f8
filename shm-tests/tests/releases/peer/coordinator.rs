//! A coordinator of two hosts with two workers each. Each cue names a scenario for it to run.

use std::sync::mpsc::Receiver;

use plancast::{Coordinator, Edge, Fetcher, Host, Keep, Plan, Query, Round, StageId};

use crate::job::{GATHER, JOIN, Job, SCAN, consume, noise};
use crate::{READERS_KEY, Result, TIMEOUT, credentials};

const FIRST: StageId = StageId(0);
const SECOND: StageId = StageId(1);

struct Engine {
    coordinator: Coordinator,
    hosts: [Host; 2],
    cues: Receiver<String>,
    last_query: u64,
}

pub fn run(addresses: [&str; 2], cues: Receiver<String>) -> Result<()> {
    let coordinator = Coordinator::builder().credentials(credentials()?).build()?;
    let hosts = [
        coordinator.host(addresses[0])?,
        coordinator.host(addresses[1])?,
    ];
    let mut engine = Engine {
        coordinator,
        hosts,
        cues,
        last_query: 0,
    };

    loop {
        match engine.cues.recv()?.as_str() {
            "keyed" => engine.keyed()?,
            "streaming" => engine.streaming()?,
            "prepared" => engine.prepared()?,
            "large" => engine.large()?,
            "queued" => engine.queued()?,
            "staged" => engine.staged()?,
            "failure" => engine.failure()?,
            "cancel" => engine.stop_early(|query| query.cancel("the user gave up"))?,
            "finish" => engine.stop_early(Query::finish)?,
            "close" => {
                engine.coordinator.close(TIMEOUT)?;
                println!("closed");
            }
            unknown => return Err(format!("no scenario is named {unknown:?}").into()),
        }
    }
}

impl Engine {
    fn keyed(&mut self) -> Result<()> {
        // The test starts its early readers first.
        self.cues.recv()?;

        let round = Round::new(READERS_KEY)
            .readers(self.hosts[0], Keep::claims(2))
            .readers(self.hosts[1], Keep::claims(2))
            .params("42");
        self.dispatch(&Plan::new("select $1")?, round)?.wait()?;
        println!("published");
        Ok(())
    }

    fn streaming(&mut self) -> Result<()> {
        let plan = chain(&[Job::Describe, Job::Describe], Edge::Streaming)?;
        let round = self
            .round()
            .place(FIRST, self.hosts[0], [0, 1])
            .place(FIRST, self.hosts[1], [0])
            .place(SECOND, self.hosts[1], [1])
            .params("params")
            .context("snapshot")
            .task_params(FIRST, 2, "files");
        print_ending(self.dispatch(&plan, round)?)
    }

    fn prepared(&mut self) -> Result<()> {
        let plan = single(Job::Describe)?;
        let transfers_before = self.coordinator.stats().plan_transfers;

        for params in ["a", "b", "c"] {
            let round = self.round();
            let round = self.everywhere(round, FIRST).params(params);
            print_ending(self.dispatch(&plan, round)?)?;
        }

        let transfers = self.coordinator.stats().plan_transfers - transfers_before;
        println!("{transfers} transfers");
        Ok(())
    }

    /// A plan that is sent only when a writer asks for it. Half of its chunks compress, it does not
    /// fit the arena, and the outcomes are too large for an inbox.
    fn large(&mut self) -> Result<()> {
        let common = [noise(1, 512 << 10), vec![7; 512 << 10]].concat();
        let mut plan = Plan::builder();
        plan.common(&common)?;
        plan.stage(&Job::ReturnCommon)?;

        let round = self.round();
        let round = self.everywhere(round, FIRST);
        let outcomes = self.dispatch(&plan.build()?, round)?.wait()?;

        let intact = outcomes.tasks.iter().filter(|task| task.data == common);
        println!("{} intact copies", intact.count());
        Ok(())
    }

    /// Queues ten rounds behind one that holds every worker.
    fn queued(&mut self) -> Result<()> {
        let holder = self.hold()?;

        let plan = single(Job::Follow)?;
        let mut queries = Vec::new();
        for number in 1..=10 {
            let round = self.round();
            let round = self.everywhere(round, FIRST).params(&number.to_string());
            queries.push(self.dispatch(&plan, round.queue())?);
        }

        holder.finish();
        holder.wait()?;
        queries.into_iter().try_for_each(print_ending)
    }

    fn staged(&mut self) -> Result<()> {
        // The last stage runs here, so no worker reads its job.
        let plan = chain(&[Job::Scan, Job::Join, Job::Describe], Edge::Materialized)?;
        let round = self.round().staged().place_in_coordinator(GATHER);
        let round = self.everywhere(self.everywhere(round, SCAN), JOIN);
        let query = self.dispatch(&plan, round)?;

        let gather = query.next_local(TIMEOUT)?.ok_or("no local stage")?;
        let seen = consume(&Fetcher::new(credentials()?), &gather.inputs(JOIN)?, 0)?;
        gather.succeed(seen.as_bytes())?;
        print_ending(query)
    }

    /// The last worker of the second host fails, while the others hold.
    fn failure(&mut self) -> Result<()> {
        let plan = chain(&[Job::Hold, Job::Fail], Edge::Streaming)?;
        let round = self
            .round()
            .place(FIRST, self.hosts[0], [0, 1])
            .place(FIRST, self.hosts[1], [0])
            .place(SECOND, self.hosts[1], [1]);
        print_ending(self.dispatch(&plan, round)?)
    }

    fn stop_early(&mut self, stop: impl FnOnce(&Query)) -> Result<()> {
        let query = self.hold()?;
        stop(&query);
        print_ending(query)
    }

    /// Has every worker hold, and waits for the test to say that they do.
    fn hold(&mut self) -> Result<Query> {
        // A writer may not have noticed yet that the workers of a cancelled query are free.
        let round = self.round().queue();
        let query = self.dispatch(&single(Job::Hold)?, self.everywhere(round, FIRST))?;
        self.cues.recv()?;
        Ok(query)
    }

    fn round(&mut self) -> Round {
        self.last_query += 1;
        Round::new(self.coordinator.key(1, self.last_query, 0))
    }

    fn everywhere(&self, round: Round, stage: StageId) -> Round {
        round
            .place(stage, self.hosts[0], [0, 1])
            .place(stage, self.hosts[1], [0, 1])
    }

    fn dispatch(&self, plan: &Plan, round: Round) -> plancast::Result<Query> {
        self.coordinator.dispatch(plan, round, TIMEOUT)
    }
}

fn single(job: Job) -> plancast::Result<Plan> {
    chain(&[job], Edge::Streaming)
}

/// A plan in which each stage feeds the next.
fn chain(jobs: &[Job], edge: Edge) -> plancast::Result<Plan> {
    let mut plan = Plan::builder();
    for job in jobs {
        let stage = plan.stage(job)?;
        if stage != FIRST {
            plan.edge(StageId(stage.0 - 1), stage, edge);
        }
    }
    plan.build()
}

/// Prints a line for each task of a query that succeeds, or one for its error.
fn print_ending(query: Query) -> Result<()> {
    match query.wait() {
        Ok(outcomes) => {
            for task in outcomes.tasks {
                println!("{}", str::from_utf8(&task.data)?);
            }
        }
        Err(error) => match error.failure() {
            Some(failure) => println!(
                "{:?} on {}: {}, {}, {}",
                error.kind(),
                error.host().unwrap_or("no host"),
                failure.code(),
                failure.message(),
                str::from_utf8(failure.data())?
            ),
            None => println!("{:?}: {error}", error.kind()),
        },
    }
    Ok(())
}
