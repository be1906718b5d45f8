//! An engine that runs each of three stages as a round of its own, and runs again what is missing.
//!
//! It follows the manual, and is otherwise as awkward as it can be: it keeps the results of a last
//! stage that has failed, finishes producers early, runs second copies of rounds, and runs again
//! what is not missing.

use std::collections::BTreeMap;
use std::time::Duration;

use super::actions::{Action, SESSIONS, WORKERS, chain};
use super::judge::Spec;
use super::rows::{Row, assert_each_row_once, decode_outcome};
use super::world::World;
use crate::coordinator::HandleId;
use crate::{Edge, ErrorKind, Outcome, Plan, Selection, StageId};

const LAST_STAGE: u32 = 2;

#[derive(Debug)]
pub(super) struct SimulatedJob {
    plan: Plan,
    /// The widths of the first two stages, and the partitions that the second writes.
    widths: [u32; 3],
    job: HandleId,
    outputs: [HandleId; 2],
    /// What each task of the last stage has returned.
    results: BTreeMap<u32, Vec<Row>>,
    /// The query that it is waiting for.
    awaited: usize,
    rounds: u32,
}

impl SimulatedJob {
    /// A task of the last stage reads two partitions.
    fn width(&self, stage: u32) -> u32 {
        match stage {
            LAST_STAGE => self.widths[2].div_ceil(2),
            _ => self.widths[stage as usize],
        }
    }
}

impl World {
    /// Jobs belong to the first coordinator.
    pub(super) fn begin_job(&mut self, widths: [u32; 3]) {
        let dispatcher = &mut self.coordinators[0].dispatcher;
        self.jobs.push(SimulatedJob {
            plan: chain(3, Edge::Materialized, b"a job"),
            widths,
            job: dispatcher.begin_job(),
            outputs: [0, 1].map(|stage| dispatcher.keep_outputs(widths[stage], widths[stage + 1])),
            results: BTreeMap::new(),
            awaited: 0,
            rounds: 0,
        });
        self.after(Duration::ZERO, Action::NextRoundOfJob(self.jobs.len() - 1));
    }

    pub(super) fn next_round_of_job(&mut self, number: usize) {
        let job = &mut self.jobs[number];
        job.rounds += 1;
        assert!(job.rounds < 1000, "a job never ends");

        // It goes back from the last stage for as long as inputs are missing.
        let mut stage = LAST_STAGE;
        let lacking = (0..job.width(stage)).filter(|task| !job.results.contains_key(task));
        let mut tasks: Vec<u32> = lacking.collect();
        while let Some(before) = stage.checked_sub(1) {
            let dispatcher = &mut self.coordinators[0].dispatcher;
            let missing = dispatcher
                .kept_outputs(job.outputs[before as usize])
                .missing();
            if missing.is_empty() {
                break;
            }
            (stage, tasks) = (before, missing);
        }
        if !job.results.is_empty() && self.rng.u8(..3) == 0 {
            (stage, tasks) = (0, vec![0]);
        }
        if tasks.len() < job.width(stage) as usize {
            self.judge.coverage.note("job rerun");
        }

        if stage != LAST_STAGE && self.rng.u8(..6) == 0 {
            self.jobs[number].awaited = usize::MAX;
            self.dispatch_stage(number, stage, &tasks).unwrap();
        }
        self.jobs[number].awaited = self.judge.records.len();
        match self.dispatch_stage(number, stage, &tasks) {
            Ok(query) if stage != LAST_STAGE && self.rng.u8(..6) == 0 => {
                self.after(Duration::from_micros(700), Action::Finish(query));
            }
            Ok(_) => {}
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::Superseded, "{error}");
                self.judge.coverage.note("results superseded");
                self.jobs[number].results.clear();
                self.next_round_of_job(number);
            }
        }
    }

    fn dispatch_stage(&mut self, number: usize, stage: u32, tasks: &[u32]) -> crate::Result<usize> {
        let job = &self.jobs[number];
        let mut spec = Spec {
            job: Some(number),
            session: SESSIONS,
            attempts: 2,
            is_staged: true,
            varies: true,
            // A second copy, for which nobody waits, may end when its inputs are long out of date.
            has_stragglers: job.awaited == usize::MAX,
            failure_odds: if stage == LAST_STAGE { 3 } else { 0 },
            only: Some(tasks.into()),
            ..Spec::new(job.plan.clone())
        };
        for _ in 0..job.width(stage) {
            let host = self.rng.usize(..self.hosts.len());
            spec.place(stage, host, &Vec::from_iter(0..WORKERS));
        }

        let SimulatedJob {
            job: handle,
            outputs,
            widths,
            ..
        } = *job;
        let width = job.width(stage);
        self.try_dispatch(spec, |round| {
            let mut round = round.in_job(handle);
            for (from, kept) in (0..).zip(outputs) {
                if stage == from || stage == from + 1 {
                    round = round.with_kept(StageId(from), StageId(from + 1), kept);
                }
            }
            for task in (0..width).filter(|_| stage == LAST_STAGE) {
                let two = Selection::partitions(2 * task..widths[2].min(2 * task + 2));
                round = round.select(StageId(1), StageId(2), task, two);
            }
            round
        })
    }

    /// `successes` are those of a round of the job, however that has ended.
    pub(super) fn on_round_of_job(&mut self, number: usize, query: usize, successes: Vec<Outcome>) {
        let job = &mut self.jobs[number];
        if job.awaited != query {
            return;
        }
        for outcome in successes.iter().filter(|it| it.stage.0 == LAST_STAGE) {
            job.results
                .insert(outcome.index, decode_outcome(&outcome.data).1);
        }

        if job.results.len() < job.width(LAST_STAGE) as usize {
            let delay = Duration::from_millis(self.rng.u64(..20));
            return self.after(delay, Action::NextRoundOfJob(number));
        }
        assert_each_row_once(
            job.results.values().flatten().copied().collect(),
            job.widths[0],
        );

        let dispatcher = &mut self.coordinators[0].dispatcher;
        for outputs in job.outputs {
            dispatcher.drop_outputs(outputs);
        }
        dispatcher.end_job(job.job);
        self.judge.coverage.note("job done");
    }
}
