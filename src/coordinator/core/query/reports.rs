//! What a query makes of the news that reaches it: its hosts' reports, their loss, and the time.

use std::time::Duration;

use super::dealer::Fitness;
use super::hosts::ContactState;
use super::pools::Starvation;
use super::schedule::{GroupState, ScheduledTask};
use super::starting::stale_error;
use super::{QueryPhase, QueryState};
use crate::coordinator::core::cluster::Cluster;
use crate::coordinator::core::exchange::Committed;
use crate::coordinator::core::peers::Progress;
use crate::coordinator::host::Host;
use crate::coordinator::outcomes::Outcome;
use crate::coordinator::progress::TaskState;
use crate::coordinator::round::Place;
use crate::error::{Unreadable, error};
use crate::store::inbox::MAX_TRAILER_BYTES;
use crate::wire::message::{Body, Ended, EndingPart, TaskEnding};
use crate::worker::{Ending, Success};
use crate::{Error, ErrorKind, Failure, Result};

/// How long a mere consequence waits for its cause. It covers finding a dead worker.
const CAUSE_GRACE: Duration = Duration::from_millis(500);

/// Hosts' reports.
impl QueryState {
    pub(in crate::coordinator::core) fn on_report(
        &mut self,
        cluster: &mut Cluster,
        host: Host,
        report: Body,
    ) {
        if !self.is_open_on(host) {
            return;
        }
        match self.read_report(cluster, host, report) {
            Ok(()) => self.advance(cluster),
            Err(error) => self.abort(cluster, error),
        }
    }

    fn read_report(&mut self, cluster: &mut Cluster, host: Host, report: Body) -> Result<()> {
        let hosts = self.hosts.as_mut().expect("it is open on the host");
        match report {
            Body::Opened(_) => {
                hosts.set_state(host, ContactState::Open);
                self.on_fitness(cluster, host);
            }
            Body::Refused(trouble) => {
                let cause = cluster.peers.blame(host, trouble.problem.into());
                return self.on_refused(cluster, host, cause);
            }
            Body::Failed(trouble) => return Err(cluster.peers.blame(host, trouble.problem.into())),
            Body::Published(_) => _ = self.unpublished.remove(&host),
            Body::SetAside(gang) => hosts.on_set_aside(cluster, host, gang),
            Body::Recall(gang) => hosts.on_recall(cluster, host, gang),

            Body::LacksRoom(delay) => match delay.cause {
                Some(cause) => _ = self.lacks_room.insert(host, cause.into()),
                None => _ = self.lacks_room.remove(&host),
            },
            Body::LacksWorker(delay) => {
                for dealer in &mut self.pools.dealers {
                    dealer.on_absence(host, delay.cause.is_some());
                }
                match delay.cause {
                    Some(cause) => _ = self.lacks_worker.insert(host, cause.into()),
                    None => _ = self.lacks_worker.remove(&host),
                }
            }

            Body::Started(started) => {
                for &[id, worker] in started.tasks.as_chunks().0 {
                    self.on_started(cluster, host, id, worker);
                }
            }
            Body::Withdrawn(withdrawn) => {
                for id in withdrawn.tasks {
                    if let Some(task) = self.schedule.awaited(host, id) {
                        self.on_unseen(cluster, task, Some(host));
                    }
                }
            }
            Body::EndingPart(part) => return self.on_ending_part(cluster, host, &part),
            Body::Ended(ended) if ended.is_released && !self.sends_once() => {
                let error = error!(Protocol, "it let go of a query that may send it more tasks");
                return Err(cluster.peers.blame(host, error));
            }
            Body::Ended(ended) => return self.on_ended(cluster, host, ended),
            _ => unreachable!("the dispatcher passes on only reports"),
        }
        Ok(())
    }

    fn on_started(&mut self, cluster: &Cluster, host: Host, id: u32, worker: u32) {
        let Some(task) = self.schedule.awaited(host, id) else {
            return;
        };
        self.schedule.tasks[task].outcome.worker = Some(worker);
        self.schedule.mark_running(task);

        if let Place::Pool(pool) = self.schedule.tasks[task].place {
            self.pools.dealers[pool].on_started(task, cluster.now);
        }
    }

    /// A task comes back that no worker has seen. It has `left` a host that still has the query.
    fn on_unseen(&mut self, cluster: &Cluster, task: usize, left: Option<Host>) {
        self.on_returned(cluster, task, false);
        self.schedule.take_back(task);
        self.resend(cluster, task, left);
    }

    /// A task is no longer on its host.
    fn on_returned(&mut self, cluster: &Cluster, task: usize, has_run: bool) {
        self.partial_records.remove(&task);
        if let Place::Pool(pool) = self.schedule.tasks[task].place {
            self.pools.dealers[pool].on_returned(task, has_run, cluster.now);
        }
    }

    fn on_ending_part(&mut self, cluster: &Cluster, host: Host, part: &EndingPart) -> Result<()> {
        let Some(task) = self.schedule.awaited(host, part.task) else {
            return Ok(());
        };
        let record = self.partial_records.entry(task).or_default();
        let len = record.len() + part.bytes.len();

        let limit = cluster.peers.welcome(host).map_or(0, |it| it.max_outcome);
        let error = if len as u64 > limit.saturating_add(MAX_TRAILER_BYTES) {
            error!(Protocol, "its outcome is longer than its host allows")
        } else if record.try_reserve(part.bytes.len()).is_err() {
            error!(
                Full,
                "the coordinator has no memory for {len} bytes of its outcome; use a mailbox"
            )
        } else {
            record.extend_from_slice(&part.bytes);
            return Ok(());
        };
        Err(self.task_error(cluster, task, error.into()))
    }

    fn on_ended(&mut self, cluster: &mut Cluster, host: Host, ended: Ended) -> Result<()> {
        for TaskEnding {
            task: id,
            mut record,
            worker,
            part_bytes,
        } in ended.endings
        {
            let Some(task) = self.schedule.awaited(host, id) else {
                continue;
            };
            if part_bytes != 0 {
                // Unless all the parts have come, nothing is left that could be decoded.
                let parts = self.partial_records.remove(&task);
                let parts = parts.filter(|parts| parts.len() as u64 == part_bytes);
                record = parts.map_or_else(Vec::new, |mut parts| {
                    parts.append(&mut record);
                    parts
                });
            }
            if worker.is_some() {
                self.schedule.tasks[task].outcome.worker = worker;
            }

            let malformed = || Ending::Failed(error!(Protocol, "its outcome is malformed").into());
            let ending = Ending::decode(record).unwrap_or_else(malformed);
            self.on_returned(cluster, task, true);
            if let Err(error) = self.on_ending(cluster, task, ending) {
                self.note_release(cluster, host, ended.is_released);
                return Err(error);
            }
        }
        self.note_release(cluster, host, ended.is_released);
        Ok(())
    }

    fn note_release(&mut self, cluster: &mut Cluster, host: Host, is_released: bool) {
        if is_released {
            let hosts = self.hosts.as_mut().expect("it is open on the host");
            hosts.on_closed(cluster, host, ContactState::Released);
        }
    }
}

/// Tasks' endings.
impl QueryState {
    pub(in crate::coordinator::core) fn on_local_ending(
        &mut self,
        cluster: &mut Cluster,
        task: usize,
        ending: Ending,
    ) {
        if self.has_ended() {
            return;
        }
        match self.on_ending(cluster, task, ending) {
            Ok(()) => self.advance(cluster),
            Err(error) => self.abort(cluster, error),
        }
    }

    /// An error fails the query.
    fn on_ending(&mut self, cluster: &mut Cluster, task: usize, ending: Ending) -> Result<()> {
        let is_finishing = matches!(self.phase, QueryPhase::Finishing);

        // However it has ended, it did so on inputs that no longer count.
        if self.schedule.tasks[task].is_stale {
            self.discard_attempt(cluster, task);
            if !self.schedule.is_halted() && !self.schedule.may_repeat(task) {
                return Err(stale_error(&self.schedule.tasks[task]));
            }
            self.try_again(cluster, task);
            return Ok(());
        }

        let failure = match ending {
            Ending::Succeeded(success) => return self.on_success(cluster, task, success),
            Ending::Skipped if is_finishing => {
                self.schedule.end_task(task, cluster.now);
                return Ok(());
            }
            Ending::Skipped => {
                Failure::new(0, "its round ended before it could start").consequence()
            }
            Ending::Failed(failure) => failure,
        };
        self.discard_attempt(cluster, task);

        // A worker that passes on the request to finish, or trips over a peer's, has done right. And
        // what would have been tried again no longer needs to be.
        let is_passing = failure.is_retryable
            || failure.kind == ErrorKind::WorkerDied
            || failure.unreadable.is_some();
        let is_excused = failure.kind == ErrorKind::Finished
            || failure.is_consequence
            || (is_passing && self.schedule.is_repeatable(task));
        if is_finishing && is_excused {
            self.schedule.tasks[task].outcome.ran = true;
            self.schedule.end_task(task, cluster.now);
            return Ok(());
        }

        let is_consequence = failure.is_consequence;
        let error = match failure.unreadable {
            Some(report) => self.on_unreadable(cluster, task, &report, failure),
            None if is_passing && self.schedule.may_repeat(task) => {
                self.note_failure(task);
                None
            }
            None => Some(self.task_error(cluster, task, failure)),
        };
        let Some(error) = error else {
            self.try_again(cluster, task);
            return Ok(());
        };
        if !is_consequence {
            return Err(error);
        }

        // Nothing more may start, and the query can no longer succeed.
        if matches!(self.phase, QueryPhase::Running) {
            self.phase = QueryPhase::Failing {
                provisional_error: error,
                until: cluster.now + CAUSE_GRACE,
            };
        }
        self.halt(cluster.now);
        self.schedule.end_task(task, cluster.now);
        Ok(())
    }

    fn on_success(&mut self, cluster: &mut Cluster, number: usize, success: Success) -> Result<()> {
        let stage = self.schedule.tasks[number].stage;
        let writes = self.wiring.as_ref().is_some_and(|it| it.writes(stage));

        // After a finish, a task may have stopped early, so what it wrote is not its output.
        if writes && matches!(self.phase, QueryPhase::Finishing) {
            self.discard_attempt(cluster, number);
        } else if writes {
            let directory = self
                .directory_of(number)
                .expect("a producer runs on a host");
            let wiring = self.wiring.as_mut().expect("it writes");
            let task = &self.schedule.tasks[number];
            let outputs = wiring
                .read_commits(cluster, task, directory, &success.committed)
                .map_err(|error| self.task_error(cluster, number, error.into()))?;

            // A task that streams may have been cut short by a peer whose failure is yet to come.
            let stage = &self.schedule.stages[stage];
            match stage.gang {
                None => self.commit(cluster, outputs)?,
                Some(_) if self.schedule.is_halted() => {}
                Some(_) => self
                    .unconfirmed
                    .entry(stage.group)
                    .or_default()
                    .push(outputs),
            }
        }

        // The engine cannot give back an outcome that it has taken, so it gets a producer's last.
        if writes && self.schedule.is_repeatable(number) {
            self.provisional.push(number);
        } else {
            self.takeable.push_back(number);
        }
        self.schedule.tasks[number]
            .outcome
            .succeed(success.data, success.tag);
        self.schedule.end_task(number, cluster.now);
        Ok(())
    }

    /// Makes missing what a task could not read. Returns the query's error, unless both the producer
    /// and the task can run again.
    fn on_unreadable(
        &mut self,
        cluster: &mut Cluster,
        task: usize,
        report: &Unreadable,
        failure: Failure,
    ) -> Option<Error> {
        let stage = self.schedule.tasks[task].stage;
        let wiring = self.wiring.as_ref();
        let found = wiring.and_then(|it| it.on_unreadable(cluster, &self.schedule, stage, report));
        let Some((output, host)) = found else {
            return Some(self.task_error(cluster, task, failure));
        };

        if self.schedule.may_repeat(task) && output.task.is_some_and(|it| self.can_remake(it)) {
            if let (Some(producer), Some(host)) = (output.task, host) {
                self.failures
                    .entry(producer)
                    .or_default()
                    .push((host, None));
                self.pause(cluster, self.schedule.stages[stage].group);
            }
            return None;
        }

        let consumer = &self.schedule.tasks[task].outcome;
        let what = format!(
            "task {} of stage {} cannot read the output of task {} of stage {}",
            consumer.index, consumer.stage, output.producer, output.from
        );
        let error = Error::of_task(what, failure).about(output.task_name());
        Some(match host {
            Some(host) => cluster.peers.blame(host, error),
            None => error,
        })
    }

    /// Whether a producer is on its way to a new output, or can be sent for one.
    fn can_remake(&self, task: usize) -> bool {
        self.schedule.tasks[task].state != TaskState::Done || self.can_run_again(task)
    }

    /// Has a task that has run and does not count wait for its next attempt.
    fn try_again(&mut self, cluster: &Cluster, task: usize) {
        if self.schedule.is_halted() {
            return self.schedule.end_task(task, cluster.now);
        }
        let Outcome {
            stage,
            index,
            attempt,
            ..
        } = self.schedule.tasks[task].outcome;
        tracing::info!(parent: &self.span, %stage, index, attempt, "trying a task again");

        self.schedule.repeat(task);
        self.resend(cluster, task, None);
    }

    fn note_failure(&mut self, task: usize) {
        let Outcome { host, worker, .. } = self.schedule.tasks[task].outcome;
        let failures = self.failures.entry(task).or_default();
        failures.extend(host.map(|host| (host, worker)));
    }

    fn discard_attempt(&mut self, cluster: &Cluster, task: usize) {
        if let (Some(directory), Some(wiring)) = (self.directory_of(task), &mut self.wiring) {
            wiring.discard(cluster, &self.schedule.tasks[task], directory);
        }
    }

    /// The host and the ticket under which a task that is out writes.
    fn directory_of(&self, task: usize) -> Option<(Host, u64)> {
        let host = self.schedule.tasks[task].outcome.host?;
        Some((host, self.open().get(host)?.ticket))
    }

    fn task_error(&self, cluster: &Cluster, task: usize, failure: Failure) -> Error {
        let task = &self.schedule.tasks[task];
        let Outcome {
            stage,
            host,
            worker,
            attempt,
            ..
        } = task.outcome;

        let mut what = match (host, worker) {
            (None, _) => format!("stage {stage} in the coordinator"),
            (Some(_), Some(worker)) => format!("stage {stage} on worker {worker}"),
            (Some(_), None) => format!("stage {stage}"),
        };
        if attempt != 0 {
            what += &format!(", after {} attempts", attempt + 1);
        }

        let error = Error::of_task(what, failure).about(task.name());
        match host {
            Some(host) => cluster.peers.blame(host, error),
            None => error,
        }
    }
}

/// Hosts that come and go.
impl QueryState {
    /// Tells the pools whether a host that has the query, or may be given it, is draining.
    pub(in crate::coordinator::core) fn on_fitness(&mut self, cluster: &Cluster, host: Host) {
        let contact = self.open().get(host);
        if contact.is_some_and(|it| matches!(it.state, ContactState::Unopened | ContactState::Open))
        {
            let fitness = match cluster.peers.is_draining(host) {
                true => Fitness::Draining,
                false => Fitness::Fit,
            };
            self.pools.set_fitness(host, fitness, cluster.now);
        }
    }

    fn on_refused(&mut self, cluster: &mut Cluster, host: Host, cause: Error) -> Result<()> {
        let hosts = self.hosts.as_mut().expect("it is open on the host");
        let contact = hosts.get(host).expect("it is open on the host");

        // A writer that has not noticed the last connection's end yet still has the key.
        let was_out = matches!(contact.state, ContactState::Opening(_));
        let may_pass = cause.kind() == ErrorKind::Busy
            || (was_out && cause.kind() == ErrorKind::AlreadyExists);
        let is_survivable = may_pass && (was_out || !contact.demand.is_essential);

        hosts.on_closed(cluster, host, ContactState::Out(cause.clone()));
        if !is_survivable {
            return Err(cause);
        }
        self.leave_host(cluster, host, &cause, was_out, false)
    }

    /// Acts on the end of a host's connection, which had come as far as `progress`. The outputs that
    /// were there are still in their exchanges, and the caller [advances](Self::advance) the query
    /// once they are gone.
    pub(in crate::coordinator::core) fn on_host_lost(
        &mut self,
        cluster: &mut Cluster,
        host: Host,
        cause: &Error,
        progress: Progress,
    ) {
        let mut survives = Ok(());
        let hosts = self.hosts.as_mut().expect("the caller picks open queries");

        // First come the tasks that the host had, and then the outputs, which may be an earlier round's.
        if let Some(contact) = hosts.get(host) {
            let was_out = !matches!(contact.state, ContactState::Open);
            let was_open = contact.is_open();
            hosts.on_lost(host, ContactState::Out(cause.clone()));

            // Wrong credentials or versions do not mend themselves, and must not go unnoticed.
            let is_lasting =
                was_open && cause.kind() != ErrorKind::Unreachable && !self.pools.is_empty();
            survives = match self.keyed.contains(&host) || is_lasting {
                true => Err(cause.clone()),
                false => {
                    self.leave_host(cluster, host, cause, was_out, progress != Progress::Unsent)
                }
            };
        }
        if survives.is_ok() && progress == Progress::Welcomed {
            survives = self.lose_inputs(cluster, cause);
        }

        if let Err(error) = survives {
            self.abort(cluster, error);
        }
    }

    /// Finds other hosts for the tasks that a host had, which `may_have_run` there.
    fn leave_host(
        &mut self,
        cluster: &mut Cluster,
        host: Host,
        cause: &Error,
        had_no_tasks: bool,
        may_have_run: bool,
    ) -> Result<()> {
        self.pools.set_fitness(host, Fitness::Out, cluster.now);
        self.lacks_room.remove(&host);
        self.lacks_worker.remove(&host);
        if let Some(wiring) = &mut self.wiring {
            wiring.on_host_out(host);
        }
        if had_no_tasks {
            return Ok(());
        }

        for number in 0..self.schedule.tasks.len() {
            let task = &self.schedule.tasks[number];
            if task.outcome.host != Some(host) || !self.schedule.is_outstanding(task) {
                continue;
            }

            let can_go_on = !may_have_run
                || self.schedule.may_repeat(number)
                || (matches!(self.phase, QueryPhase::Finishing) && self.has_attempts);
            if !matches!(task.place, Place::Pool(_)) || !can_go_on {
                return Err(cause.clone());
            }
            if may_have_run {
                self.on_returned(cluster, number, false);
                self.try_again(cluster, number);
            } else {
                self.on_unseen(cluster, number, None);
            }
        }
        Ok(())
    }

    /// Pauses the groups whose inputs have just been lost, unless those cannot be made again.
    fn lose_inputs(&mut self, cluster: &mut Cluster, cause: &Error) -> Result<()> {
        if matches!(self.phase, QueryPhase::Finishing) {
            return Ok(());
        }

        for stage in 0..self.schedule.stages.len() {
            let Some(wiring) = &self.wiring else {
                break;
            };
            let is_outstanding = |task: &ScheduledTask| self.schedule.is_outstanding(task);
            let is_lost =
                |output: Option<&Committed>| output.is_some_and(|it| it.is_lost(&cluster.peers));
            let lost = wiring.lacking(cluster, &self.schedule, stage, is_outstanding, is_lost);
            if !lost
                .iter()
                .all(|it| it.task.is_some_and(|task| self.can_remake(task)))
            {
                return Err(cause.clone());
            }

            let group = self.schedule.stages[stage].group;
            if !lost.is_empty() && self.schedule.groups[group].state == GroupState::Released {
                self.pause(cluster, group);
            }
        }
        Ok(())
    }
}

/// The time.
impl QueryState {
    pub(in crate::coordinator::core) fn on_timer(&mut self, cluster: &mut Cluster) {
        let is_late = self
            .deadline
            .is_some_and(|deadline| deadline <= cluster.now);
        let result = match &self.phase {
            QueryPhase::Failing {
                provisional_error,
                until,
            } if is_late || *until <= cluster.now => Err(provisional_error.clone()),
            _ if is_late => Err(self.deadline_error(cluster)),
            _ => self.review_pools(cluster),
        };

        match result {
            Ok(()) => self.advance(cluster),
            Err(error) => self.abort(cluster, error),
        }
    }

    fn review_pools(&mut self, cluster: &mut Cluster) -> Result<()> {
        let is_running = |task: usize| self.schedule.tasks[task].state == TaskState::Running;
        let reviewed = self.pools.review(is_running, cluster.now);
        let overdue = reviewed.map_err(|starvation| self.starvation_error(starvation))?;
        self.withdraw(cluster, overdue);

        if !self.schedule.is_halted() {
            self.try_hosts_again(cluster);
        }
        Ok(())
    }

    /// Asks the hosts that are out whether they will have the query now.
    pub(super) fn try_hosts_again(&mut self, cluster: &mut Cluster) {
        let out = self.open().out().into_keys();
        let hosts: Vec<_> = out
            .filter(|host| cluster.peers.check_can_take(*host, cluster.now).is_ok())
            .collect();
        self.open_on(cluster, &hosts);
    }

    pub(super) fn starvation_error(&self, starvation: Starvation) -> Error {
        let hosts = self.open();
        let out = hosts.out().into_values().next().or(hosts.opening());
        let absent = self.lacks_worker.values().next();

        match (starvation, out) {
            (Starvation::NoHost, Some(cause)) => cause
                .clone()
                .within("no host of the pool can take its tasks"),
            (Starvation::NoWorker(timeout), _) => {
                let error = error!(
                    TimedOut,
                    "no worker of the pool has had an inbox open for {timeout:?}; start them"
                );
                match absent.and_then(Error::task_name) {
                    Some(task) => error.about(task),
                    None => error,
                }
            }
            (Starvation::NoHost, None) => unreachable!("a host that is out has a cause"),
        }
    }

    /// Names what the query was waiting for, the likeliest culprit first.
    fn deadline_error(&self, cluster: &Cluster) -> Error {
        let blame = |host, error| cluster.peers.blame(host, error);
        let waited = |what: &str| {
            error!(
                TimedOut,
                "the deadline passed while {} waited {what}", self.key
            )
        };

        if self.pools.lack_hosts() {
            return waited(&format!(
                "for a host: {}",
                self.starvation_error(Starvation::NoHost)
            ));
        }
        if let Some((host, lack)) = self.lacks_room.first_key_value() {
            return blame(*host, waited(&format!("for room: {lack}")));
        }
        if let Some((host, absence)) = self.lacks_worker.first_key_value()
            && let Some(task) = absence.task_name()
        {
            let what = format!("for task {} of stage {}: {absence}", task.index, task.stage);
            return blame(*host, waited(&what).about(task));
        }
        if let Some(host) = self.unpublished.first() {
            return blame(*host, waited("for the round to be published"));
        }

        let Some(task) = self.schedule.tasks.iter().find(|task| task.is_out()) else {
            return waited("to be collected");
        };
        let Outcome {
            stage,
            index,
            host,
            worker,
            ..
        } = task.outcome;
        let place = match (host, worker) {
            (None, _) if task.state == TaskState::Queued => {
                " to be taken in the coordinator".into()
            }
            (_, Some(worker)) => format!(" on worker {worker}"),
            (_, None) => String::new(),
        };

        let error = waited(&format!("for task {index} of stage {stage}{place}")).about(task.name());
        match host {
            Some(host) => blame(host, error),
            None => error,
        }
    }
}
