//! `run --explain`: a statement's slices become stages, and each of its rounds is dispatched.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use plancast::{Deadline, Edge, GroupTiming, Plan, Query, Round, StageId};

use super::cluster::Cluster;
use super::progress;
use super::report::{Measurement, Shape, TimedGroup};
use super::task::{self, Operator, Params, Slice};
use crate::explain::{Placement, Statement};

pub struct Replay<'a> {
    statement: &'a Statement,
    hosts: u32,
    staged: bool,
    /// For each round, its stages, each with its number of processes on the segments.
    rounds: Vec<Vec<(StageId, u32)>>,
    /// For each Motion, whether it goes through mailboxes.
    materialized: Vec<bool>,
    /// For each stage, the wave of its group.
    waves: Vec<usize>,
}

impl<'a> Replay<'a> {
    pub fn new(statement: &'a Statement, hosts: u32, staged: bool) -> Self {
        let segments = statement.segments(hosts);
        let mut rounds = vec![Vec::new(); statement.rounds];
        for slice in &statement.slices {
            let processes = slice.placement.segment_processes(segments);
            rounds[slice.round].push((statement.stage(slice.number), processes));
        }

        let mut materialized = vec![false; statement.edges.len()];
        let mut waves = vec![0; statement.slices.len()];
        if staged {
            let staging = statement.staging();
            materialized = staging.materialized;
            for group in staging.groups {
                for slice in group.stages {
                    waves[statement.stage(slice).0 as usize] = group.wave;
                }
            }
        }

        Self {
            statement,
            hosts,
            staged,
            rounds,
            materialized,
            waves,
        }
    }

    /// What the fullest host needs in the largest round. Every round uses the same workers.
    pub fn workers_per_host(&self) -> u64 {
        let need = |&(_, processes): &(_, u32)| u64::from(processes.div_ceil(self.hosts));
        self.rounds
            .iter()
            .map(|stages| stages.iter().map(need).sum())
            .max()
            .unwrap_or(0)
    }

    /// `number` is the statement's position in its file.
    pub fn run(&self, cluster: &mut Cluster, number: usize) -> Result<Measurement> {
        let plan = self.plan()?;
        let bytes = plan.size();
        cluster.measure(plan, bytes, |cluster, plan, measurement| {
            let shape = self.run_rounds(cluster, plan, measurement)?;
            measurement.shape = Some(Shape {
                statement: number,
                ..shape
            });
            Ok(())
        })
    }

    fn run_rounds(
        &self,
        cluster: &Cluster,
        plan: &Plan,
        measurement: &mut Measurement,
    ) -> Result<Shape> {
        let began = Instant::now();
        let deadline = Deadline::from(cluster.timeout);
        let mut shape = Shape {
            slices: self.statement.slices.len(),
            rounds: self.rounds.len(),
            ..Shape::default()
        };

        // Each round's results make the next one's parameter, as an InitPlan's would.
        let mut params = 0;
        for index in 0..self.rounds.len() {
            let round = self.round(cluster, index).params(&Params(params));
            let offset = began.elapsed();
            let query = cluster.coordinator.dispatch(plan, round, deadline)?;
            let work = || complete(cluster, plan, &query, params, deadline);
            if self.staged && progress::can_draw() {
                let title = format!("Round {} of {}", index + 1, self.rounds.len());
                progress::show_during(&query, &title, work)?;
            } else {
                work()?;
            }
            let outcomes = query.wait()?;

            let reports = measurement.add(&outcomes)?;
            ensure!(
                reports.iter().all(|report| report.params == params),
                "a worker of round {index} saw other parameters than were sent"
            );
            params = task::sum(reports.iter().map(|report| report.result));

            shape.add(&reports);
            for group in &outcomes.groups {
                shape.groups.push(self.timed_group(index, group, offset));
            }
        }

        shape.groups.sort();
        Ok(shape)
    }

    fn plan(&self) -> Result<Plan> {
        let mut slices = Vec::new();
        for slice in &self.statement.slices {
            let operators = slice.operators.iter().map(|operator| Operator {
                name: operator.name.clone(),
                depth: operator.depth as u32,
            });
            slices.push(Slice {
                operators: operators.collect(),
                ..Slice::default()
            });
        }

        let mut plan = Plan::builder();
        for (from, to, kind) in self.statement.plan_edges(&self.materialized) {
            plan.edge(from, to, kind);
            if kind == Edge::Materialized {
                slices[from.0 as usize].output = Some(to.0);
                slices[to.0 as usize].inputs.push(from.0);
            }
        }

        for slice in &slices {
            plan.stage(slice)?;
        }
        Ok(plan.build()?)
    }

    /// Spreads each stage's processes evenly, from the first host on.
    fn round(&self, cluster: &Cluster, index: usize) -> Round {
        let mut round = Round::new(cluster.key(index as u32));
        if self.staged {
            round = round.staged();
        }

        let mut next_worker = vec![0; cluster.hosts.len()];
        for &(stage, processes) in &self.rounds[index] {
            if self.statement.slice(stage).placement == Placement::Coordinator {
                round = round.place_in_coordinator(stage);
            }

            for host in 0..processes.min(self.hosts) {
                let share = (processes - host).div_ceil(self.hosts);
                let first = next_worker[host as usize];
                next_worker[host as usize] += share;
                round = round.place(stage, cluster.hosts[host as usize], first..first + share);
            }
        }
        round
    }

    /// `offset` is the time from the statement's start to the round's.
    fn timed_group(&self, round: usize, group: &GroupTiming, offset: Duration) -> TimedGroup {
        let micros = |time: Duration| (offset + time).as_micros() as u64;
        TimedGroup {
            round,
            wave: self.waves[group.stages[0].0 as usize],
            stages: self.statement.numbers(&group.stages),
            started_us: micros(group.started),
            finished_us: micros(group.finished),
        }
    }
}

/// Runs the query's stages that are placed in the coordinator, and waits for the others.
fn complete(
    cluster: &Cluster,
    plan: &Plan,
    query: &Query,
    params: u64,
    deadline: Deadline,
) -> plancast::Result<()> {
    while let Some(local) = query.next_local(deadline)? {
        let stage = plan.view().stage(local.stage_id())?;
        let inputs = |from| local.inputs(from);
        match task::execute(stage, params, 0, inputs, &cluster.fetcher) {
            Ok(report) => local.succeed(&report.encode())?,
            Err(error) => local.fail(error)?,
        }
    }

    // The query has a deadline of its own, and a better error for it.
    query.wait_done(Deadline::NEVER)?;
    Ok(())
}
