//! The engine's policy: one round for each stage, and more for whatever turns out to be missing.

use std::ops::Range;
use std::time::Duration;

use plancast::{
    Coordinator, Edge, Error, ErrorKind, Host, Job, KeptOutputs, Outcomes, PartitionSize, Plan,
    Result, Round, Selection, StageId, TaskEvent,
};

use super::operators::{JOIN, SCAN, SUM, Stage, Totals};

const SCAN_TASKS: u32 = 12;
const PARTITIONS: u32 = 32;
/// How much input a task of the join should have, at most.
const JOIN_TASK_BYTES: u64 = 32 << 10;

const ATTEMPTS: u32 = 3;
const MAX_ROUNDS: u32 = 50;
const TIMEOUT: Duration = Duration::from_secs(60);

/// One execution of the query.
pub struct Execution<'a> {
    coordinator: &'a Coordinator,
    hosts: &'a [Host],
    number: u64,
    plan: Plan,
    job: Job,
    scanned: KeptOutputs,
    /// It is planned once the scan's sizes are known.
    join: Option<Join>,
    /// The errors of the rounds that it has recovered from.
    pub losses: Vec<Error>,
}

struct Join {
    /// The partitions that each task reads.
    inputs: Vec<Range<u32>>,
    outputs: KeptOutputs,
}

/// A host that has answered, with the ids of its workers.
type LiveHost = (Host, Vec<u32>);

impl<'a> Execution<'a> {
    pub fn new(
        coordinator: &'a Coordinator,
        hosts: &'a [Host],
        number: u64,
        scan: Stage,
    ) -> Result<Self> {
        let mut plan = Plan::builder();
        for stage in [scan, Stage::Join, Stage::Sum] {
            plan.stage(&stage)?;
        }
        plan.edge(SCAN, JOIN, Edge::Materialized);
        plan.edge(JOIN, SUM, Edge::Materialized);

        let job = coordinator.job()?;
        Ok(Self {
            coordinator,
            hosts,
            number,
            plan: plan.build()?,
            scanned: job.outputs(SCAN_TASKS, PARTITIONS)?,
            job,
            join: None,
            losses: Vec::new(),
        })
    }

    /// Runs rounds until one gives the answer, and tells `observe` what each task does.
    pub fn run(&mut self, mut observe: impl FnMut(TaskEvent)) -> Result<Totals> {
        let mut number = 0;
        loop {
            number += 1;
            match self.run_round(number, &mut observe) {
                Ok(outcomes) => {
                    if let Some(sum) = outcomes.tasks.iter().find(|task| task.stage == SUM) {
                        return Ok(Totals(sum.get::<Totals>()?.0.map(u64::from)));
                    }
                }
                Err(error) if is_loss(&error) && number < MAX_ROUNDS => self.losses.push(error),
                Err(error) => return Err(error),
            }
        }
    }

    fn run_round(&mut self, number: u32, observe: impl FnMut(TaskEvent)) -> Result<Outcomes> {
        // If a worker dies, plancast itself gives its task to another on that host.
        let round = Round::new(self.coordinator.key(1, self.number, number))
            .attempts(ATTEMPTS)
            .absent_worker_timeout(Duration::from_secs(5));
        let round = self.place_what_is_missing(round)?;

        let query = self.coordinator.dispatch(&self.plan, round, TIMEOUT)?;
        let events = std::iter::from_fn(|| query.next_event(TIMEOUT).ok()?);
        events.for_each(observe);
        query.wait()
    }

    /// Works back from the last stage to the first one that lacks some of its outputs.
    fn place_what_is_missing(&mut self, round: Round) -> Result<Round> {
        let hosts = self.live_hosts()?;

        if let Some(join) = &self.join
            && join.outputs.missing()?.is_empty()
        {
            return Ok(spread(round, SUM, 1, &hosts).keep(JOIN, SUM, &join.outputs));
        }

        // The sizes come first: if nothing is missing after that, they were complete.
        let sizes = self.scanned.sizes()?;
        let missing = self.scanned.missing()?;
        let round = round.keep(SCAN, JOIN, &self.scanned);
        if !missing.is_empty() {
            return Ok(spread(round, SCAN, SCAN_TASKS, &hosts).only_tasks(SCAN, missing));
        }

        // The join's width is chosen once, so that the outputs that it has written stay valid.
        let join = match &self.join {
            Some(join) => join,
            None => {
                let inputs = merge_small(&sizes);
                let outputs = self.job.outputs(inputs.len() as u32, 1)?;
                self.join.insert(Join { inputs, outputs })
            }
        };
        let mut round = spread(round, JOIN, join.inputs.len() as u32, &hosts)
            .only_tasks(JOIN, join.outputs.missing()?)
            .keep(JOIN, SUM, &join.outputs);
        for (index, partitions) in (0..).zip(&join.inputs) {
            round = round.select(SCAN, JOIN, index, Selection::partitions(partitions.clone()));
        }
        Ok(round)
    }

    fn live_hosts(&self) -> Result<Vec<LiveHost>> {
        let mut live = Vec::new();
        for &host in self.hosts {
            let workers = self.coordinator.workers(host, TIMEOUT).unwrap_or_default();
            if !workers.is_empty() {
                live.push((host, workers.iter().map(|worker| worker.id).collect()));
            }
        }

        if live.is_empty() {
            return Err(Error::new(ErrorKind::Unreachable, "no host has a worker"));
        }
        Ok(live)
    }
}

/// Deals a stage's tasks out to the hosts, each for whichever worker there is free.
fn spread(mut round: Round, stage: StageId, tasks: u32, hosts: &[LiveHost]) -> Round {
    for (host, workers) in hosts.iter().cycle().take(tasks as usize) {
        round = round.place_on_any(stage, *host, workers.iter().copied(), 1);
    }
    round
}

/// Merges neighbouring partitions for as long as they fit one task.
fn merge_small(sizes: &[PartitionSize]) -> Vec<Range<u32>> {
    let mut inputs: Vec<Range<u32>> = Vec::new();
    let mut bytes = 0;
    for (partition, size) in (0..).zip(sizes) {
        bytes += size.bytes;
        match inputs.last_mut() {
            Some(last) if bytes <= JOIN_TASK_BYTES => last.end += 1,
            _ => {
                inputs.push(partition..partition + 1);
                bytes = size.bytes;
            }
        }
    }
    inputs
}

/// Whether a round has failed for want of a host, its files or its workers, and not by its own fault.
fn is_loss(error: &Error) -> bool {
    use ErrorKind::{NotFound, TimedOut, Unreachable, WorkerDied};
    matches!(error.kind(), Unreachable | NotFound | WorkerDied | TimedOut)
}
