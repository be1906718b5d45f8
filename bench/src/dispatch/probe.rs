//! Queries whose workers do next to nothing, so that what is left is dispatch.

use std::ops::Range;

use anyhow::Result;
use plancast::{Plan, StageId};

use super::cluster::{Cluster, verify};
use super::exchange::{CONSUMERS, PRODUCERS, Shuffle};
use crate::harness::trial::Sender;

/// Stages that are copies of `stage`, with their number as the first word. Plans differ by `id`.
pub fn plan(stages: u32, stage: &[u8], id: u64) -> Result<Plan> {
    let mut plan = Plan::builder();
    plan.common(&id.to_le_bytes())?;

    let mut stage = stage.to_vec();
    for number in 0..u64::from(stages) {
        stage[..8].copy_from_slice(&number.to_le_bytes());
        plan.stage(&stage)?;
    }
    Ok(plan.build()?)
}

/// Gives the `workers` of every host a task, dealing the stages out in turn, and waits for them.
pub fn execute(cluster: &Cluster, plan: &Plan, workers: Range<u32>, query: u32) -> Result<()> {
    let stages = plan.view().stage_count()? as u32;

    // No two sessions share a worker, so the first one can number the session.
    let mut round = cluster
        .round(workers.start, query)
        .params(&u64::from(query).to_le_bytes());
    for &host in &cluster.hosts {
        for stage in 0..stages {
            let share = workers
                .clone()
                .skip(stage as usize)
                .step_by(stages as usize);
            round = round.place(StageId(stage), host, share);
        }
    }

    let outcomes = cluster.run(plan, round)?;
    let tasks = (cluster.hosts.len() * workers.len()) as u32;
    verify(&outcomes, tasks, sum(tasks, stages, query))
}

/// What that many tasks return between them.
fn sum(tasks: u32, stages: u32, query: u32) -> u64 {
    (0..tasks)
        .map(|task| u64::from(task % stages) + u64::from(query))
        .sum()
}

/// Runs a shuffle, on any free workers, and checks the bytes that it read.
pub fn shuffle(cluster: &Cluster, shuffle: Shuffle, query: u32) -> Result<()> {
    let mut round = cluster
        .round(1, query)
        .params(&serde_json::to_vec(&shuffle)?)
        .attempts(shuffle.failures + 1)
        .staged();
    for stage in [PRODUCERS, CONSUMERS] {
        round = round.place_on_pool(stage, &cluster.pool(), shuffle.width);
    }

    let outcomes = cluster.run(&Shuffle::plan()?, round)?;
    verify(&outcomes, 2 * shuffle.width, shuffle.total_bytes())
}

/// Runs on every worker of its cluster.
pub struct Probe {
    pub cluster: Cluster,
    pub stages: u32,
    pub stage: Vec<u8>,
    /// If there is none, each round builds and sends a new plan.
    pub prepared: Option<Plan>,
}

impl Sender<()> for Probe {
    fn prepare(&mut self, (): &mut (), round: u32) -> Result<u64> {
        let tasks = self.cluster.hosts.len() as u32 * self.cluster.workers;
        Ok(sum(tasks, self.stages, round))
    }

    fn send(&mut self, (): &(), round: u32) -> Result<()> {
        let plan = match &self.prepared {
            Some(prepared) => prepared.clone(),
            None => plan(self.stages, &self.stage, round.into())?,
        };
        execute(&self.cluster, &plan, 0..self.cluster.workers, round)
    }
}
