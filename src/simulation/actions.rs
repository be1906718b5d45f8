//! What can happen to a cluster, and how each of those things is done.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;

use super::judge::{Record, Spec};
use super::network::End;
use super::world::World;
use crate::coordinator::HandleId;
use crate::wire::chunk::HashedPlan;
use crate::{
    Edge, ErrorKind, Keep, Key, Outcomes, Plan, Result, Round, Selection, Session, StageId,
};

pub(super) const WORKERS: u32 = 3;
pub(super) const SESSIONS: u64 = 3;

#[derive(Debug)]
pub(super) enum Action {
    Dispatch(Box<Spec>),
    Cancel(usize),
    Finish(usize),
    EndSession { coordinator: usize, session: u64 },
    NextRoundOfJob(usize),

    KillWorker { host: usize, id: u32 },
    ReapWorker { host: usize, id: u32 },
    StartWorker { host: usize, id: u32 },
    KillWriter(usize),
    StartWriter(usize),
    PauseWriter(usize, Duration),
    DrainWriter(usize),
    HoldLock(usize, Duration),
    CutLink,
    KillCoordinator(usize),
}

/// An engine that shuffles in one round and reads in the next, and runs again what is lost.
#[derive(Debug)]
pub(super) struct SimulatedJob {
    plan: Plan,
    producers: u32,
    partitions: u32,
    job: HandleId,
    outputs: HandleId,
    rounds: u32,
}

/// Stages 0 to `stages`, each joined to the next.
pub(super) fn chain(stages: u32, kind: Edge, padding: &[u8]) -> Plan {
    let mut plan = Plan::builder();
    plan.common(padding).unwrap();
    for stage in 0..stages {
        plan.stage("a stage").unwrap();
        if stage != 0 {
            plan.edge(StageId(stage - 1), StageId(stage), kind);
        }
    }
    plan.build().unwrap()
}

/// Bytes that compress only if `seed` is even.
pub(super) fn padding(len: usize, seed: u64) -> Vec<u8> {
    let mut block = vec![0; if seed.is_multiple_of(2) { 64 } else { 4096 }];
    Rng::with_seed(seed).fill(&mut block);
    let mut bytes = block.repeat(len / block.len() + 1);
    if !seed.is_multiple_of(2) {
        blake3::Hasher::new()
            .update(&block)
            .finalize_xof()
            .fill(&mut bytes);
    }
    bytes.truncate(len);
    bytes
}

impl World {
    pub(super) fn perform(&mut self, action: Action) {
        match action {
            Action::Dispatch(spec) => _ = self.dispatch(*spec),
            Action::Cancel(query) | Action::Finish(query) => {
                let is_cancel = matches!(action, Action::Cancel(_));
                self.end_early(query, is_cancel);
            }
            Action::EndSession {
                coordinator,
                session,
            } => {
                let is_in_it =
                    |spec: &Spec| (spec.coordinator, spec.session) == (coordinator, session);
                self.judge.excuse(ErrorKind::Cancelled, is_in_it);

                let state = &mut self.coordinators[coordinator];
                state.dispatcher.tick(self.now);
                let session = Session::new(session).with_origin(state.origin);
                state.dispatcher.end_session(session, "the session ended");
                self.flush_coordinator(coordinator);
            }
            Action::NextRoundOfJob(job) => self.next_round_of_job(job),

            Action::KillWorker { host, id } => {
                if self.kill_worker(host, id) {
                    self.judge.excuse(ErrorKind::WorkerDied, |spec| {
                        spec.hosts().any(|it| it == host)
                    });
                    let [reaped, back] =
                        [(); 2].map(|()| Duration::from_millis(self.rng.u64(..40)));
                    self.after(reaped, Action::ReapWorker { host, id });
                    self.after(back, Action::StartWorker { host, id });
                }
            }
            Action::ReapWorker { host, id } => self.reap_worker(host, id),
            Action::StartWorker { host, id } => self.start_worker(host, id),

            Action::KillWriter(host) => {
                self.judge.excuse(ErrorKind::Unreachable, |_| true);
                self.stop_writer(host);
            }
            Action::StartWriter(host) => self.start_writer(host),
            Action::PauseWriter(host, duration) => {
                self.hosts[host].paused_until = Some(self.now + duration);
                self.after(duration, Action::HoldLock(host, Duration::ZERO));
            }
            Action::DrainWriter(host) => {
                if let Some(writer) = &mut self.hosts[host].writer {
                    writer.drain();
                    self.hosts[host].is_draining = true;
                    self.judge
                        .excuse(ErrorKind::Busy, |spec| spec.hosts().any(|it| it == host));
                }
            }
            Action::HoldLock(host, duration) => {
                self.hosts[host].store.borrow_mut().locked_until = Some(self.now + duration);
                if !duration.is_zero() {
                    self.after(duration, Action::HoldLock(host, Duration::ZERO));
                }
            }
            Action::CutLink => {
                if let Some(end) = self.rng.choice(self.network.ends()) {
                    self.judge.excuse(ErrorKind::Unreachable, |_| true);
                    self.network.cut(end, &mut self.rng, self.now);
                }
            }
            Action::KillCoordinator(number) => self.kill_coordinator(number),
        }
    }

    /// Returns the query's position among the judge's records.
    pub(super) fn dispatch(&mut self, spec: Spec) -> usize {
        self.dispatch_with(spec, |round| round)
    }

    pub(super) fn dispatch_with(
        &mut self,
        spec: Spec,
        adjust: impl FnOnce(Round) -> Round,
    ) -> usize {
        let query = self.judge.records.len();
        let number = spec.coordinator;
        let coordinator = &mut self.coordinators[number];
        let key = Key::new(spec.session, query as u64, 0).with_origin(coordinator.origin);

        let mut round = Round::new(key)
            .params(&vec![7; spec.params_len])
            .attempts(spec.attempts);
        for (&(stage, _), task) in &spec.tasks {
            let host = coordinator.hosts[task.host];
            round = match task.workers[..] {
                [worker] => round.place(StageId(stage), host, [worker]),
                _ => round.place_on_any(StageId(stage), host, task.workers.clone(), 1),
            };
        }
        for host in &spec.keyed_hosts {
            round = round.readers(coordinator.hosts[*host], Keep::lease());
        }
        for (applies, option) in [
            (spec.is_staged, Round::staged as fn(Round) -> Round),
            (spec.queues, Round::queue),
            (spec.waits_for_space, Round::wait_for_space),
        ] {
            if applies {
                round = option(round);
            }
        }

        coordinator.dispatcher.tick(self.now);
        let plan = HashedPlan::new(&spec.plan);
        let deadline = Some(self.now + spec.timeout);
        let id = coordinator
            .dispatcher
            .dispatch(plan, adjust(round), deadline, self.rng.u64(..));
        let id = id.expect("every round of the script is sound");
        coordinator.queries.insert(query, id);

        // A fault that came earlier can still be in effect.
        let mut excuses = Vec::new();
        let is_dead = |it: &super::workers::Worker| !it.is_alive;
        if self.workers.iter().any(is_dead) {
            excuses.push(ErrorKind::WorkerDied);
        }
        if spec.hosts().any(|host| self.hosts[host].is_draining)
            || self.hardware.backlog_limit < 1 << 20
        {
            excuses.push(ErrorKind::Busy);
        }
        if self.network.has_cut_connections() {
            excuses.push(ErrorKind::Unreachable);
        }

        self.judge.records.push(Record {
            spec,
            key,
            dispatched_at: self.now,
            runs: BTreeMap::new(),
            runs_read: BTreeMap::new(),
            excuses,
            was_finished_early: false,
            ended: None,
        });
        self.watch(number, query);
        self.flush_coordinator(number);
        query
    }

    fn end_early(&mut self, query: usize, is_cancel: bool) {
        let Some(record) = self
            .judge
            .records
            .get_mut(query)
            .filter(|it| it.spec.job.is_none())
        else {
            return;
        };
        let number = record.spec.coordinator;
        let coordinator = &mut self.coordinators[number];
        let Some(&id) = coordinator.queries.get(&query) else {
            return;
        };

        coordinator.dispatcher.tick(self.now);
        if is_cancel {
            record.excuses.push(ErrorKind::Cancelled);
            coordinator.dispatcher.cancel(id, "the client went away");
        } else {
            record.was_finished_early = true;
            coordinator.dispatcher.finish(id);
        }
        self.flush_coordinator(number);
    }

    fn kill_coordinator(&mut self, number: usize) {
        let successor = self.new_coordinator();
        let dead = std::mem::replace(&mut self.coordinators[number], successor);
        for query in dead.queries.into_keys() {
            self.judge.records[query]
                .excuses
                .push(ErrorKind::Unreachable);
        }

        for host in 0..self.hosts.len() {
            self.network
                .close(End::Coordinator { number, host }, &mut self.rng, self.now);
        }
    }

    pub(super) fn on_query_ended(&mut self, query: usize, result: Result<Outcomes>) {
        let spec = &self.judge.records[query].spec;
        let is_answer = result.is_ok() && spec.tasks.contains_key(&(1, 0));
        let job = spec.job;
        self.judge.on_end(query, result, self.now);

        let Some(job) = job else {
            return;
        };
        if is_answer {
            let dispatcher = &mut self.coordinators[0].dispatcher;
            dispatcher.drop_outputs(self.jobs[job].outputs);
            dispatcher.end_job(self.jobs[job].job);
            self.judge.coverage.note("job done");
        } else {
            let delay = Duration::from_millis(self.rng.u64(..20));
            self.after(delay, Action::NextRoundOfJob(job));
        }
    }

    pub(super) fn begin_job(&mut self, producers: u32, partitions: u32) {
        let dispatcher = &mut self.coordinators[0].dispatcher;
        self.jobs.push(SimulatedJob {
            plan: chain(2, Edge::Materialized, b"a job"),
            producers,
            partitions,
            job: dispatcher.begin_job(),
            outputs: dispatcher.keep_outputs(producers, partitions),
            rounds: 0,
        });
        self.after(Duration::ZERO, Action::NextRoundOfJob(self.jobs.len() - 1));
    }

    /// Runs the producers whose outputs are missing or, if there are none, the consumers.
    fn next_round_of_job(&mut self, number: usize) {
        self.jobs[number].rounds += 1;
        let SimulatedJob {
            producers,
            partitions,
            job,
            outputs,
            rounds,
            ..
        } = self.jobs[number];
        assert!(rounds < 1000, "a job never ends");

        let mut spec = Spec {
            job: Some(number),
            session: SESSIONS,
            attempts: 2,
            is_staged: true,
            ..Spec::new(self.jobs[number].plan.clone())
        };
        let missing = self.coordinators[0]
            .dispatcher
            .kept_outputs(outputs)
            .missing();
        let (stage, width) = if missing.is_empty() {
            (1, partitions.div_ceil(2))
        } else {
            (0, producers)
        };
        for _ in 0..width {
            spec.place(
                stage,
                self.rng.usize(..self.hosts.len()),
                &Vec::from_iter(0..WORKERS),
            );
        }
        if !missing.is_empty() && missing.len() < producers as usize {
            self.judge.coverage.note("job rerun");
        }

        let [from, to] = [StageId(0), StageId(1)];
        let chosen = missing.clone();
        let query = self.dispatch_with(spec, |round| {
            let mut round = round.with_kept(from, to, outputs).in_job(job);
            if !chosen.is_empty() {
                return round.only_tasks(from, chosen);
            }
            for task in 0..width {
                let two = Selection::partitions(2 * task..partitions.min(2 * task + 2));
                round = round.select(from, to, task, two);
            }
            round
        });

        let tasks = &mut self.judge.records[query].spec.tasks;
        tasks.retain(|(stage, index), _| *stage == 1 || missing.contains(index));
    }
}
