//! What can happen to a cluster, and how each of those things is done.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;

use super::judge::{Record, Spec, TaskSpec};
use super::network::End;
use super::world::World;
use crate::{Edge, ErrorKind, Keep, Key, Plan, Result, Round, Session, StageId, WorkerPool};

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
    StopWorker(usize, Duration),
    DeleteFile(usize),
    KillWriter(usize),
    StartWriter(usize),
    PauseWriter(usize, Duration),
    DrainWriter(usize),
    HoldLock(usize, Duration),
    CutLink,
    KillCoordinator(usize),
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

            Action::StopWorker(number, duration) => {
                if let Some(worker) = self.workers.get_mut(number) {
                    worker.resumes_at = self.now + duration;
                    self.judge.excuse(ErrorKind::WorkerDied, |_| true);
                    self.after(duration, Action::HoldLock(0, Duration::ZERO));
                }
            }
            Action::DeleteFile(host) => {
                let mut store = self.hosts[host].store.borrow_mut();
                let directories = store.directories.values_mut();
                if let Some(files) = self
                    .rng
                    .choice(Vec::from_iter(directories.filter(|it| !it.is_empty())))
                {
                    let name = *self.rng.choice(files.keys()).unwrap();
                    files.remove(&name);
                    self.judge.has_lost_files = true;
                }
            }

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
                    self.judge.has_lost_files = true;
                    self.judge.has_cut_links = true;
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
        let query = self.try_dispatch(spec, adjust);
        query.expect("every round of the script is sound")
    }

    pub(super) fn try_dispatch(
        &mut self,
        spec: Spec,
        adjust: impl FnOnce(Round) -> Round,
    ) -> Result<usize> {
        let query = self.judge.records.len();
        let number = spec.coordinator;
        let coordinator = &mut self.coordinators[number];
        let key = Key::new(spec.session, query as u64, 0).with_origin(coordinator.origin);

        let mut round = Round::new(key)
            .params(&vec![7; spec.params_len])
            .attempts(spec.attempts);
        let with_host =
            |pool: WorkerPool, host: &usize| pool.with(coordinator.hosts[*host], 0..WORKERS);
        let pool = spec.pool.iter().fold(WorkerPool::new(), with_host);
        for (&(stage, index), task) in &spec.tasks {
            let stage = StageId(stage);
            round = match task {
                TaskSpec::Anywhere => round.place_on_pool(stage, &pool, 1),
                TaskSpec::OnHost { host, workers } => match workers[..] {
                    [worker] => round.place(stage, coordinator.hosts[*host], [worker]),
                    _ => round.place_on_any(stage, coordinator.hosts[*host], workers.clone(), 1),
                },
            };
            if let Some(only) = spec.only.as_ref().filter(|_| index == 0) {
                round = round.only_tasks(stage, only.clone());
            }
        }
        if let Some((stage, broadcast)) = &spec.broadcast {
            round = round.broadcast(*stage, broadcast);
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
        let plan = crate::coordinator::PreparedPlan::new(&spec.plan);
        let deadline = Some(self.now + spec.timeout);
        let id = coordinator
            .dispatcher
            .dispatch(plan, adjust(round), deadline)?;
        coordinator.queries.insert(query, id);

        // A fault that came earlier can still be in effect.
        let mut excuses = Vec::new();
        let is_dead = |it: &super::workers::Worker| !it.is_alive || it.resumes_at > self.now;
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
            results: Default::default(),
            has_repeated_a_result: false,
            excuses,
            was_finished_early: false,
            ended: None,
        });
        self.watch(number, query);
        self.flush_coordinator(number);
        Ok(query)
    }

    fn end_early(&mut self, query: usize, is_cancel: bool) {
        let Some(record) = self.judge.records.get_mut(query).filter(|it| {
            it.spec.job.is_none() || (!is_cancel && !it.spec.tasks.contains_key(&(2, 0)))
        }) else {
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
        self.judge.has_lost_files = true;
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
}
