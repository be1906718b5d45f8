//! A query from its launch to its end.
//!
//! ```text
//!              finish           all ended                 waited for
//! Running ──┬─────────▶ Finishing ───────▶ Succeeded ───────────────────▶ (gone)
//!           ├── all ended ─────────────────────▲
//!           └── a consequence ─▶ Failing ── its cause, or the grace ends ─▶ Failed
//! ```
//!
//! A failure, a cancel or the deadline takes it to `Failed` at once from any phase in which hosts
//! still have it. After a success they have it only if it has keyed readers, which can be cancelled
//! until the query is waited for.
//!
//! Its parts own their fields, and know nothing of its phases:
//!
//! | Part | Owns |
//! | --- | --- |
//! | `schedule` | The tasks and the barriers |
//! | `wiring`, `reading` | The materialized edges, and the lists that tell consumers of them |
//! | `pools`, `dealer` | Which host gets each task of a pool |
//! | `contents` | The plan and the broadcasts, and which hosts need each |
//! | `hosts`, `messages` | What each host has been told |
//!
//! `shape` checks a round and `launch` makes a query of it. This file then starts its tasks, and
//! `reports` deals with what comes back.

mod contents;
mod dealer;
mod hosts;
mod launch;
mod messages;
mod pools;
mod reading;
mod reports;
mod schedule;
mod selections;
mod shape;
mod wiring;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::time::Instant;

use bytes::Bytes;
use prost::Message as _;

use super::cluster::Cluster;
use crate::coordinator::host::Host;
use crate::coordinator::outcomes::{Outcome, Outcomes};
use crate::coordinator::progress::{StageProgress, TaskEvent, TaskState};
use crate::coordinator::round::Place;
use crate::error::error;
use crate::mailbox::Locations;
use crate::wire::message::{self, Blob, Body, Gang, StopMode, Withdraw};
use crate::{Broadcast, Error, ErrorKind, Key, Plan, Result, StageId};
pub(super) use hosts::brief;
use hosts::{ContactState, Hosts};
pub(crate) use launch::crowded_hosts;
pub(super) use launch::{launch, round_key};
use messages::{Parcel, Routed, Takers};
use pools::{Pools, Starvation};
use schedule::{GroupState, Schedule, ScheduledTask};
use wiring::{Outputs, Wiring};

#[derive(Debug)]
enum QueryPhase {
    Running,
    /// It needs no more rows. Tasks may end without running.
    Finishing,
    /// A task has failed because of something else. That is the error unless its cause comes in time.
    Failing {
        provisional_error: Error,
        until: Instant,
    },
    Succeeded,
    Failed(Error),
}

/// What every task of a query can read, for those that run in the coordinator.
#[derive(Clone, Debug, Default)]
pub(crate) struct RoundContent {
    pub(crate) params: Blob,
    pub(crate) context: Blob,
    pub(crate) widths: Vec<u32>,
}

/// A task for the coordinator's own process.
pub(crate) struct LocalWork {
    pub(crate) task: usize,
    pub(crate) stage: StageId,
    pub(crate) index: u32,
    pub(crate) plan: Plan,
    pub(crate) broadcasts: Vec<Broadcast>,
    pub(crate) round: RoundContent,
    pub(crate) task_params: Blob,
    /// With the task's encoded `Inputs`, and the encoded `PieceList`s that it shares.
    pub(crate) mailboxes: Option<(Locations, Bytes, Vec<Bytes>)>,
}

/// What waiters can see of a query. They are woken when it changes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Milestones {
    pub(super) has_ended: bool,
    pub(super) is_published: bool,
    ready_locals: usize,
    pub(super) locals_left: usize,
    /// When it next has something to do that no message will prompt.
    pub(super) timer: Option<Instant>,
}

#[derive(Debug)]
pub(super) struct QueryState {
    pub(super) key: Key,
    phase: QueryPhase,
    deadline: Option<Instant>,
    span: tracing::Span,

    /// `None` once hosts have nothing of it any more.
    hosts: Option<Hosts>,
    schedule: Schedule,
    /// `None` if it has no mailboxes.
    wiring: Option<Wiring>,
    pools: Pools,

    content: RoundContent,
    task_params: HashMap<(StageId, u32), Blob>,
    worker_sets: Vec<Vec<u32>>,
    queues: bool,
    has_attempts: bool,

    /// Tasks that go out at the end of this call.
    routed: Vec<Routed>,
    /// Tasks in the coordinator that have not been handed over, and those of them that may run.
    locals_left: usize,
    ready_locals: VecDeque<usize>,
    /// The hosts with keyed readers, and those of them that have not published yet.
    keyed: BTreeSet<Host>,
    unpublished: BTreeSet<Host>,

    /// Where each task has failed, or has lost its output.
    failures: BTreeMap<usize, Vec<(Host, Option<u32>)>>,
    /// The beginnings of long outcome records, by task.
    partial_records: BTreeMap<usize, Vec<u8>>,
    /// The outputs of tasks that stream, by group, until all of that group have succeeded.
    unconfirmed: BTreeMap<usize, Vec<Outputs>>,
    /// Tasks whose outcomes the engine can take, and those that may yet have to run again.
    takeable: VecDeque<usize>,
    provisional: Vec<usize>,
    is_hurried: bool,
    /// What holds it up on each host, to be quoted if the deadline passes.
    lacks_room: BTreeMap<Host, Error>,
    lacks_worker: BTreeMap<Host, Error>,
}

/// What the engine asks.
impl QueryState {
    pub(super) fn milestones(&self) -> Milestones {
        let grace = match self.phase {
            QueryPhase::Failing { until, .. } => Some(until),
            _ => None,
        };
        let timers = [self.deadline, grace, self.pools.review_at()];

        Milestones {
            has_ended: self.has_ended(),
            is_published: self.unpublished.is_empty(),
            ready_locals: self.ready_locals.len(),
            locals_left: self.locals_left,
            timer: timers
                .into_iter()
                .flatten()
                .min()
                .filter(|_| self.is_open()),
        }
    }

    pub(super) fn is_open(&self) -> bool {
        self.hosts.is_some()
    }

    pub(super) fn has_ended(&self) -> bool {
        matches!(self.phase, QueryPhase::Succeeded | QueryPhase::Failed(_))
    }

    pub(super) fn has_keyed_readers(&self) -> bool {
        !self.keyed.is_empty()
    }

    /// Whether it is open, and its round names `host`.
    pub(super) fn names(&self, host: Host) -> bool {
        self.hosts
            .as_ref()
            .is_some_and(|hosts| hosts.get(host).is_some())
    }

    /// Whether it has been sent to `host`, and has not ended there.
    pub(super) fn is_open_on(&self, host: Host) -> bool {
        let contact = self.hosts.as_ref().and_then(|hosts| hosts.get(host));
        contact.is_some_and(|contact| contact.is_open())
    }

    /// Whether it has anything on `host`, of its own or of an earlier round.
    #[cfg(feature = "net")]
    pub(super) fn uses(&self, cluster: &Cluster, host: Host) -> bool {
        let wiring = self.wiring.as_ref();
        self.is_open_on(host) || wiring.is_some_and(|it| it.reads_from(cluster, host))
    }

    pub(super) fn check_not_failed(&self) -> Result<()> {
        match &self.phase {
            QueryPhase::Failed(error) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// Whether a task in the coordinator should go on.
    pub(super) fn status(&self) -> Result<()> {
        match self.phase {
            QueryPhase::Finishing => Err(error!(Finished, "{} needs no more rows", self.key)),
            _ => self.check_not_failed(),
        }
    }

    pub(super) fn progress(&self) -> Vec<StageProgress> {
        self.schedule.progress()
    }

    pub(super) fn successes(&self) -> Vec<Outcome> {
        self.schedule.successes()
    }

    pub(super) fn has_events(&self) -> bool {
        self.schedule.has_events()
    }

    pub(super) fn next_event(&mut self) -> Option<TaskEvent> {
        self.schedule.next_event()
    }

    pub(super) fn has_outcomes(&self) -> bool {
        !self.takeable.is_empty()
    }

    /// The success that has waited longest for the engine.
    pub(super) fn next_outcome(&mut self, cluster: &mut Cluster) -> Option<Outcome> {
        // Until now, hosts have saved successes up for one report.
        if let Some(hosts) = &self.hosts
            && !std::mem::replace(&mut self.is_hurried, true)
        {
            hosts.hurry(cluster);
        }

        while let Some(task) = self.takeable.pop_front() {
            if let Some(outcome) = self.schedule.take_success(task) {
                return Some(outcome);
            }
        }
        None
    }

    /// The next task for the coordinator's own process whose turn has come.
    pub(super) fn take_local(&mut self, cluster: &Cluster) -> Result<Option<LocalWork>> {
        let (Some(&number), Some(hosts)) = (self.ready_locals.front(), &self.hosts) else {
            return Ok(None);
        };
        let task = &self.schedule.tasks[number];
        let Outcome { stage, index, .. } = task.outcome;

        let mut mailboxes = None;
        if let Some(wiring) = &mut self.wiring {
            let (inputs, lists) = wiring.inputs(cluster, task)?;
            let locations = Locations {
                ticket: 0,
                quota: wiring.quota,
                writer: 0,
                peer_timeout: cluster.settings.peer_timeout,
                dir: Default::default(),
            };
            let lists = lists.into_iter().map(|list| list.pieces).collect();
            mailboxes = Some((locations, inputs, lists));
        }
        let task_params = self.task_params.get(&(stage, index));
        let work = LocalWork {
            task: number,
            stage,
            index,
            plan: hosts.contents.plan.clone(),
            broadcasts: hosts.contents.by_stage.of(stage).cloned().collect(),
            round: self.content.clone(),
            task_params: task_params.cloned().unwrap_or_default(),
            mailboxes,
        };

        self.ready_locals.pop_front();
        self.locals_left -= 1;
        self.schedule.mark_running(number);
        Ok(Some(work))
    }

    pub(super) fn finish(&mut self, cluster: &mut Cluster) {
        let Some(hosts) = &mut self.hosts else {
            return;
        };
        match self.phase {
            QueryPhase::Running => self.phase = QueryPhase::Finishing,
            // Keyed readers that have not come yet are to be turned away.
            QueryPhase::Succeeded => return hosts.finish(cluster),
            _ => return,
        }

        hosts.finish(cluster);
        self.halt(cluster.now);
        self.advance(cluster);
    }

    pub(super) fn set_deadline(&mut self, cluster: &mut Cluster, deadline: Option<Instant>) {
        if let Some(hosts) = &self.hosts {
            self.deadline = deadline;
            hosts.renew(cluster, deadline);
        }
    }

    /// Ends an open query with `error`, which is also what its workers and readers are told.
    pub(super) fn abort(&mut self, cluster: &mut Cluster, error: Error) {
        if !self.is_open() {
            return;
        }
        tracing::info!(parent: &self.span, error = %error.redacted(), "ended");

        let mode = match error.kind() {
            ErrorKind::Cancelled | ErrorKind::TimedOut => StopMode::Cancel,
            _ => StopMode::Fail,
        };
        self.close(cluster, mode, &error.to_string());
        self.phase = QueryPhase::Failed(error);
    }

    /// The result of a query that [has ended](Self::has_ended).
    pub(super) fn into_result(mut self, cluster: &mut Cluster) -> Result<Outcomes> {
        self.check_not_failed()?;
        self.close(cluster, StopMode::Release, "");

        let (tasks, groups) = self.schedule.into_results();
        Ok(Outcomes {
            tasks,
            groups,
            edges: self.wiring.map(Wiring::into_sizes).unwrap_or_default(),
        })
    }

    fn close(&mut self, cluster: &mut Cluster, mode: StopMode, reason: &str) {
        let Some(hosts) = self.hosts.take() else {
            return;
        };
        hosts.close(cluster, mode, reason);

        self.unconfirmed.clear();
        self.partial_records.clear();
        if let Some(wiring) = &mut self.wiring {
            wiring.close(cluster);
        }
    }

    /// Sends nothing more, and lets the tasks that are out end.
    fn halt(&mut self, now: Instant) {
        self.routed.clear();
        for dealer in &mut self.pools.dealers {
            dealer.remove_undealt(|_| true);
        }
        for task in std::mem::take(&mut self.ready_locals) {
            self.schedule.take_back(task);
        }
        self.schedule.halt(now);

        // A task that streams may have been cut short by the peer that now ends early.
        self.unconfirmed.clear();
        if matches!(self.phase, QueryPhase::Finishing) {
            self.locals_left = 0;
        }
    }
}

/// Starting tasks, for the first time or again.
impl QueryState {
    /// Acts on all that has happened: frees inputs, starts what may start, or concludes.
    pub(super) fn advance(&mut self, cluster: &mut Cluster) {
        if self.has_ended() {
            return;
        }
        if let Err(error) = self.start_groups(cluster).and_then(|()| self.send(cluster)) {
            return self.abort(cluster, error);
        }
        if !self.schedule.is_complete() || !self.unpublished.is_empty() {
            return;
        }

        if let QueryPhase::Failing {
            provisional_error, ..
        } = &self.phase
        {
            return self.abort(cluster, provisional_error.clone());
        }
        tracing::debug!(parent: &self.span, "succeeded");
        self.phase = QueryPhase::Succeeded;
        self.takeable.extend(std::mem::take(&mut self.provisional));
        if self.keyed.is_empty() {
            self.close(cluster, StopMode::Release, "");
        }
    }

    fn start_groups(&mut self, cluster: &mut Cluster) -> Result<()> {
        loop {
            if let Some(group) = self.schedule.take_completed() {
                self.on_group_complete(cluster, group)?;
            } else if let Some(group) = self.schedule.take_ready() {
                self.start_group(cluster, group)?;
            } else if !self.repeat_for_kept_outputs(cluster) {
                return Ok(());
            }
        }
    }

    fn on_group_complete(&mut self, cluster: &mut Cluster, group: usize) -> Result<()> {
        for outputs in self.unconfirmed.remove(&group).unwrap_or_default() {
            self.commit(cluster, outputs)?;
        }

        // A round that outlives its hosts keeps all its files, so that a loss costs one stage's
        // tasks, and not those of every stage before it.
        let retains = self.has_attempts && !self.pools.is_empty();
        if let Some(wiring) = &mut self.wiring {
            for stage in self.schedule.groups[group].stages.clone() {
                wiring.end_reading(cluster, stage, retains, self.has_attempts);
            }
        }
        Ok(())
    }

    /// Releases a group whose producers are complete, unless some of those must run again first.
    fn start_group(&mut self, cluster: &mut Cluster, group: usize) -> Result<()> {
        let stages = self.schedule.groups[group].stages.clone();

        if let Some(wiring) = &self.wiring {
            let is_waiting = |task: &ScheduledTask| task.state == TaskState::Waiting;
            let is_missing = |output: Option<&_>| output.is_none();
            let of_stage =
                |stage| wiring.lacking(cluster, &self.schedule, stage, is_waiting, is_missing);
            let missing: Vec<_> = stages.clone().flat_map(of_stage).collect();

            // The group stays held, and is ready again when these producers' groups are complete.
            for output in &missing {
                match output.task {
                    // It has several outputs, and has been found for another.
                    Some(task) if self.schedule.tasks[task].state != TaskState::Done => {}
                    Some(task) if self.can_run_again(task) => self.run_again(task),
                    _ => return Err(output.missing_error()),
                }
            }
            if !missing.is_empty() {
                return Ok(());
            }

            // A stage that has nothing left to run keeps the basis that its results have.
            for stage in stages {
                let tasks = &self.schedule.tasks[self.schedule.stages[stage].tasks.clone()];
                if tasks.iter().all(|task| task.state == TaskState::Done) {
                    continue;
                }
                let wiring = self.wiring.as_mut().expect("it has just been used");
                if !wiring.begin_reading(cluster, &self.schedule, stage)? {
                    return self.restart_stage(cluster, stage);
                }
                wiring.begin_writing(cluster, stage);
            }
        }

        tracing::debug!(parent: &self.span, group, "starting");
        self.schedule.release(group, cluster.now);
        for task in self.schedule.groups[group].tasks.clone() {
            if self.schedule.tasks[task].state == TaskState::Waiting {
                self.route(task, None);
            }
        }
        Ok(())
    }

    /// Has a round that is otherwise complete make the kept outputs again that it has lost.
    fn repeat_for_kept_outputs(&mut self, cluster: &Cluster) -> bool {
        let Some(wiring) = self.wiring.as_ref().filter(|_| self.has_attempts) else {
            return false;
        };
        if !self.schedule.is_complete() {
            return false;
        }

        for task in wiring.unkept(cluster, &self.schedule) {
            if self.schedule.tasks[task].state == TaskState::Done && self.can_run_again(task) {
                self.run_again(task);
            }
        }
        !self.schedule.is_complete()
    }

    fn can_run_again(&self, task: usize) -> bool {
        let takes_tasks = |host| {
            let contact = self.open().get(host);
            contact.is_some_and(|it| matches!(it.state, ContactState::Open))
        };
        let own_host = self.schedule.tasks[task].place.host();
        self.schedule.may_repeat(task) && own_host.is_none_or(takes_tasks)
    }

    /// Has a task that was done wait for another attempt.
    fn run_again(&mut self, task: usize) {
        let Outcome { stage, index, .. } = self.schedule.tasks[task].outcome;
        tracing::info!(parent: &self.span, %stage, index, "running a task again for its lineage");

        self.schedule.repeat(task);
        self.hold(self.schedule.stage_of(task).group);
    }

    /// Throws away all that a stage has done, since its inputs have changed.
    fn restart_stage(&mut self, cluster: &mut Cluster, stage: usize) -> Result<()> {
        self.pause(cluster, self.schedule.stages[stage].group);

        for number in self.schedule.stages[stage].tasks.clone() {
            let task = &self.schedule.tasks[number];
            match task.state {
                TaskState::Waiting => {}
                // If it is withdrawn in time, it needs no further attempt.
                TaskState::Queued | TaskState::Running if self.schedule.is_repeatable(number) => {
                    self.schedule.tasks[number].is_stale = true;
                }
                TaskState::Done if self.can_run_again(number) => self.run_again(number),
                _ => return Err(stale_error(task)),
            }
        }

        // What the stages below it are writing would be dropped, so they wait too.
        let wiring = self.wiring.as_mut().expect("the stage has inputs");
        wiring.forget_basis(stage);
        let stages = self.schedule.stages.iter().enumerate();
        let in_vain = stages.filter(|(position, stage)| {
            self.schedule.groups[stage.group].state == GroupState::Released
                && wiring.writes_in_vain(cluster, *position)
        });
        for group in Vec::from_iter(in_vain.map(|(_, stage)| stage.group)) {
            self.pause(cluster, group);
        }
        Ok(())
    }

    fn commit(&mut self, cluster: &mut Cluster, outputs: Outputs) -> Result<()> {
        let wiring = self.wiring.as_ref().expect("the task has outputs");
        for stage in wiring.commit(cluster, outputs) {
            self.restart_stage(cluster, stage)?;
        }
        Ok(())
    }

    /// Sends no more of a group's tasks until its inputs have been looked at again.
    fn hold(&mut self, group: usize) {
        if self.schedule.groups[group].state == GroupState::Released {
            let tasks = self.schedule.groups[group].tasks.clone();
            self.routed.retain(|routed| !tasks.contains(&routed.task));
            for dealer in &mut self.pools.dealers {
                dealer.remove_undealt(|task| tasks.contains(&task));
            }

            let (held, ready) = self
                .ready_locals
                .drain(..)
                .partition(|it| tasks.contains(it));
            self.ready_locals = ready;
            for task in VecDeque::into_iter(held) {
                self.schedule.take_back(task);
            }
        }

        if let Some(wiring) = &mut self.wiring {
            for stage in self.schedule.groups[group].stages.clone() {
                wiring.pause_reading(stage);
            }
        }
        self.schedule.hold(group);
    }

    /// Holds a group whose inputs are lost or out of date. Its queued tasks are asked back, as each
    /// would spend an attempt on finding that out.
    fn pause(&mut self, cluster: &mut Cluster, group: usize) {
        let was_released = self.schedule.groups[group].state == GroupState::Released;
        if self.schedule.groups[group].state != GroupState::Complete {
            self.hold(group);
        }
        if was_released {
            let tasks = self.schedule.groups[group].tasks.clone();
            let is_queued = |task: &usize| {
                self.schedule.tasks[*task].state == TaskState::Queued
                    && self.schedule.is_repeatable(*task)
            };
            self.withdraw(cluster, tasks.filter(is_queued));
        }
    }

    /// Gets a task that waits again on its way, if its group is released and its inputs are there.
    fn resend(&mut self, cluster: &Cluster, number: usize, left: Option<Host>) {
        let group = self.schedule.stage_of(number).group;
        let task = &self.schedule.tasks[number];

        if self.schedule.is_halted() {
            self.schedule.end_task(number, cluster.now);
        } else if self.schedule.groups[group].state != GroupState::Released {
            // It goes with the rest of its group.
        } else if self
            .wiring
            .as_ref()
            .is_none_or(|it| it.has_inputs(cluster, task))
        {
            self.route(number, left);
        } else {
            self.hold(group);
        }
    }

    /// Hands a waiting task to whoever finds it a worker. It may have `left` a host without starting.
    fn route(&mut self, task: usize, left: Option<Host>) {
        let (host, takers) = match self.schedule.tasks[task].place {
            Place::Worker(host, worker) => (host, Takers::Worker(worker)),
            Place::AnyOf(host, set) => (host, Takers::Set(set)),
            Place::Pool(pool) => {
                let failures = self.failures.get(&task).into_iter().flatten();
                let failed = failures.rev().map(|(host, _)| *host);
                return self.pools.dealers[pool].add(task, failed, left);
            }
            Place::Coordinator => {
                self.schedule.mark_sent(task);
                return self.ready_locals.push_back(task);
            }
        };
        self.routed.push(Routed { task, host, takers });
    }

    /// Sends the tasks that have been routed, and those that pools can deal now.
    fn send(&mut self, cluster: &mut Cluster) -> Result<()> {
        // Files go before the next tasks start, which may need the room.
        if self.wiring.is_some() {
            cluster.discards.send(&mut cluster.peers);
        }

        let mut routed = std::mem::take(&mut self.routed);
        let recalled = self.pools.deal(&mut routed, cluster.now);
        if self.pools.lack_hosts() && !self.has_attempts && self.open().opening().is_none() {
            return Err(self.starvation_error(Starvation::NoHost));
        }

        // Each host gets its tasks in the schedule's order, except that those of a gang that have a
        // worker of their own come first, and so get it before a set can.
        let gang_of = |it: &Routed| self.schedule.stage_of(it.task).gang;
        for gang in routed.chunk_by_mut(|a, b| gang_of(a) == gang_of(b)) {
            if gang_of(&gang[0]).is_some() {
                gang.sort_by_key(|it| !matches!(it.takers, Takers::Worker(_)));
            }
        }
        let gangs = self.announce_gangs(cluster, &routed);
        routed.sort_by_key(|it| it.host);

        let mut unopened = Vec::new();
        for host in routed
            .chunk_by(|a, b| a.host == b.host)
            .map(|it| it[0].host)
        {
            match &self.open().get(host).expect("the round names it").state {
                ContactState::Unopened => unopened.push(host),
                ContactState::Out(cause) | ContactState::Opening(cause) => {
                    return Err(cause.clone());
                }
                ContactState::Open | ContactState::Released => {}
            }
        }
        self.open_on(cluster, &unopened);

        let is_all = self.sends_once();
        let mut parcels = self.pack(cluster, &routed, &gangs)?.into_iter().peekable();
        let hosts = self
            .hosts
            .as_mut()
            .expect("only an open query starts tasks");
        while let Some(mut parcel) = parcels.next() {
            let is_last = parcels.peek().is_none_or(|next| next.host != parcel.host);
            parcel.message.is_final = is_all && is_last && !self.keyed.contains(&parcel.host);
            hosts.send_tasks(cluster, parcel.host, parcel.message, &parcel.lists);
        }

        self.withdraw(cluster, recalled);
        Ok(())
    }

    /// Whether no task can follow its first ones, so that a writer may release it when those end.
    fn sends_once(&self) -> bool {
        self.wiring.is_none() && !self.has_attempts && self.pools.is_empty()
    }

    /// What each host is told of each gang that queues, by the gang's number.
    fn announce_gangs(
        &mut self,
        cluster: &mut Cluster,
        routed: &[Routed],
    ) -> BTreeMap<(u32, Host), Gang> {
        let mut announced = BTreeMap::new();
        let gang_of = |it: &Routed| self.schedule.stage_of(it.task).gang.filter(|_| self.queues);
        let hosts = self
            .hosts
            .as_mut()
            .expect("only an open query starts tasks");

        for members in routed.chunk_by(|a, b| gang_of(a) == gang_of(b)) {
            let Some(number) = gang_of(&members[0]) else {
                continue;
            };
            let mut counts: BTreeMap<Host, u32> = BTreeMap::new();
            for member in members {
                *counts.entry(member.host).or_default() += 1;
            }

            let rank = hosts.rank_gang(cluster, number, counts.keys().copied().collect());
            for (host, tasks) in counts {
                announced.insert(
                    (number, host),
                    Gang {
                        number,
                        tasks,
                        rank,
                    },
                );
            }
        }
        announced
    }

    /// Makes the messages for tasks that are in the order of their hosts, and marks those as sent.
    fn pack(
        &mut self,
        cluster: &Cluster,
        routed: &[Routed],
        gangs: &BTreeMap<(u32, Host), Gang>,
    ) -> Result<Vec<Parcel>> {
        let mut parcels: Vec<Parcel> = Vec::new();
        for &Routed {
            task: number,
            host,
            takers,
        } in routed
        {
            let task = &self.schedule.tasks[number];
            let Outcome {
                stage,
                index,
                attempt,
                ..
            } = task.outcome;
            let (inputs, lists) = match &mut self.wiring {
                Some(wiring) => wiring.inputs(cluster, task)?,
                None => Default::default(),
            };

            let failures = self.failures.get(&number).into_iter().flatten();
            let failed_here = failures.filter(|(other, _)| *other == host);
            let spec = message::Task {
                stage: stage.0,
                index,
                attempt,
                bytes: self.task_params.get(&(stage, index)).cloned(),
                inputs,
                lists: lists.iter().map(|list| list.id).collect(),
                avoid: failed_here.filter_map(|(_, worker)| *worker).collect(),
                ..message::Task::default()
            };

            let gang = self.schedule.stage_of(number).gang;
            let gang = gang.and_then(|gang| gangs.get(&(gang, host)).copied());
            let len = spec.encoded_len();
            if !parcels
                .last()
                .is_some_and(|last| last.has_room_for(host, gang, len))
            {
                parcels.push(Parcel::new(host, self.schedule.next_id(), gang));
            }
            let parcel = parcels.last_mut().expect("there is one now");
            parcel.add(spec, takers, &self.worker_sets);
            parcel.lists.extend(lists);
            parcel.check_len()?;

            self.schedule.tasks[number].outcome.host = Some(host);
            self.schedule.mark_sent(number);
        }
        Ok(parcels)
    }

    /// Asks hosts for those of these tasks back that no worker has taken.
    fn withdraw(&self, cluster: &mut Cluster, tasks: impl IntoIterator<Item = usize>) {
        let mut by_host: BTreeMap<Host, Vec<u32>> = BTreeMap::new();
        for task in tasks.into_iter().map(|task| &self.schedule.tasks[task]) {
            if let Some(host) = task.outcome.host.filter(|host| self.is_open_on(*host)) {
                by_host.entry(host).or_default().push(task.id);
            }
        }

        for (host, tasks) in by_host {
            let query = self.open().id;
            cluster
                .peers
                .send(host, Body::Withdraw(Withdraw { query, tasks }));
        }
    }

    /// Opens the query on `hosts`, which are in order.
    fn open_on(&mut self, cluster: &mut Cluster, hosts: &[Host]) {
        if hosts.is_empty() {
            return;
        }
        let contacts = self
            .hosts
            .as_mut()
            .expect("only an open query starts tasks");
        contacts.open(cluster, hosts, self.wiring.is_some(), self.deadline);

        if let Some(wiring) = &mut self.wiring {
            for &host in hosts {
                let ticket = contacts.get(host).expect("it has just been opened").ticket;
                wiring.on_opened(cluster, host, ticket);
            }
        }
    }

    fn open(&self) -> &Hosts {
        self.hosts.as_ref().expect("the query is open")
    }
}

fn stale_error(task: &ScheduledTask) -> Error {
    let Outcome { stage, index, .. } = task.outcome;
    let error = error!(
        Superseded,
        "a lost input of stage {stage} came back with other rows, and its task {index} cannot run \
         again: it streams, is in the coordinator, has no attempt or host left, or its outcome has \
         been taken; drop the query's results, and run it again"
    );
    error.about(task.name())
}
