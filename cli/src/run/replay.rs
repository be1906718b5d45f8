//! `run --explain`: a statement's slices become stages, and each of its rounds is dispatched.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use plancast::{Deadline, Edge, Plan, Round, StageId};

use super::cluster::Cluster;
use super::report::{Group, Line, Shape};
use super::task::{self, Operator, Params, Slice};
use crate::explain::{Placement, Statement};

/// A stage's id is its slice's position in the statement, since slice numbers may have gaps.
pub struct Replay<'a> {
    statement: &'a Statement,
    hosts: u32,
    /// For each round, its stages, each with its number of processes on the segments.
    rounds: Vec<Vec<(StageId, u32)>>,
}

impl<'a> Replay<'a> {
    pub fn new(statement: &'a Statement, hosts: u32) -> Self {
        let segments = statement.segments(hosts);
        let mut rounds = vec![Vec::new(); statement.rounds];
        for (id, slice) in (0..).zip(&statement.slices) {
            rounds[slice.round].push((StageId(id), slice.placement.segment_processes(segments)));
        }
        Self {
            statement,
            hosts,
            rounds,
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

    pub fn run(&self, cluster: &mut Cluster, number: usize, staged: bool) -> Result<Line> {
        let plan = self.plan(staged)?;
        let bytes = plan.size();
        cluster.measure(plan, bytes, |cluster, plan, line| {
            let (began, deadline) = (Instant::now(), Deadline::from(cluster.timeout));
            let (slices, rounds) = (self.statement.slices.len(), self.rounds.len());
            let mut shape = Shape {
                statement: number,
                slices,
                rounds,
                ..Shape::default()
            };
            let (mut params, waves) = (0, self.waves(staged));
            for index in 0..rounds {
                let round = self.round(cluster, index).params(&Params(params));
                let round = if staged { round.staged() } else { round };
                let offset = began.elapsed();
                let query = cluster.coordinator.dispatch(plan, round, deadline)?;
                while let Some(local) = query.next_local(deadline)? {
                    let stage = plan.view().stage(local.stage_id())?;
                    let inputs = |from| local.inputs(from);
                    match task::execute(stage, params, 0, inputs, &cluster.fetcher) {
                        Ok(report) => local.succeed(&report.encode())?,
                        Err(error) => local.fail(error)?,
                    }
                }
                let outcomes = query.wait()?;

                let reports = line.add(&outcomes)?;
                ensure!(
                    reports.iter().all(|report| report.params == params),
                    "a worker of round {index} saw other parameters than were sent"
                );
                params = task::sum(reports.iter().map(|report| report.result));
                shape.add(&reports);
                let micros = |time: Duration| (offset + time).as_micros() as u64;
                shape.groups.extend(outcomes.groups.iter().map(|group| {
                    Group {
                        round: index,
                        wave: group
                            .stages
                            .first()
                            .map_or(0, |stage| waves[stage.0 as usize]),
                        stages: group
                            .stages
                            .iter()
                            .map(|&stage| self.number(stage))
                            .collect(),
                        started_us: micros(group.started),
                        finished_us: micros(group.finished),
                    }
                }));
            }
            shape.groups.sort();
            line.shape = Some(shape);
            Ok(())
        })
    }

    fn plan(&self, staged: bool) -> Result<Plan> {
        let (statement, mut plan) = (self.statement, Plan::builder());
        let mut slices: Vec<_> = statement.slices.iter().map(|_| Slice::default()).collect();
        for (edge, materialized) in statement.edges.iter().zip(statement.staging().materialized) {
            let (from, to) = (self.stage(edge.sender), self.stage(edge.receiver));
            if staged && materialized {
                slices[from.0 as usize].output = Some(to.0);
                slices[to.0 as usize].inputs.push(from.0);
                plan.edge(from, to, Edge::Materialized);
            } else {
                plan.edge(from, to, Edge::Streaming);
            }
        }
        for scan in &statement.shared_scans {
            let (from, to) = (self.stage(scan.producer), self.stage(scan.consumer));
            let round = |stage: StageId| statement.slices[stage.0 as usize].round;
            if round(from) == round(to) {
                plan.edge(from, to, Edge::PipelineBreaker);
            }
        }
        for (slice, source) in slices.into_iter().zip(&statement.slices) {
            let operators = source.operators.iter().map(|operator| Operator {
                name: operator.name.clone(),
                depth: operator.depth as u32,
            });
            plan.stage(&Slice {
                operators: operators.collect(),
                ..slice
            })?;
        }
        Ok(plan.build()?)
    }

    /// Spreads each stage's processes evenly, from the first host on.
    fn round(&self, cluster: &Cluster, index: usize) -> Round {
        let mut round = Round::new(cluster.key(index as u32));
        let mut taken = vec![0; cluster.hosts.len()];
        for &(stage, processes) in &self.rounds[index] {
            if self.statement.slices[stage.0 as usize].placement == Placement::Coordinator {
                round = round.place_in_coordinator(stage);
            }
            for ((position, &host), first) in (0..processes).zip(&cluster.hosts).zip(&mut taken) {
                let end = *first + (processes - position).div_ceil(self.hosts);
                round = round.place(stage, host, *first..end);
                *first = end;
            }
        }
        round
    }

    /// For each stage, the wave of its group.
    fn waves(&self, staged: bool) -> Vec<usize> {
        let mut waves = vec![0; self.statement.slices.len()];
        for group in self.statement.staging().groups.iter().filter(|_| staged) {
            group
                .stages
                .iter()
                .for_each(|&slice| waves[self.stage(slice).0 as usize] = group.wave);
        }
        waves
    }

    fn stage(&self, slice: u32) -> StageId {
        StageId(
            self.statement
                .position(slice)
                .expect("a statement names its own slices") as u32,
        )
    }

    fn number(&self, stage: StageId) -> u32 {
        self.statement.slices[stage.0 as usize].number
    }
}
