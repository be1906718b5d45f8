//! Which tasks start next, for the first time or again.

use std::collections::VecDeque;

use super::hosts::ContactState;
use super::messages::{Routed, Takers};
use super::schedule::{GroupState, ScheduledTask};
use super::wiring::Outputs;
use super::{QueryPhase, QueryState};
use crate::coordinator::core::cluster::Cluster;
use crate::coordinator::host::Host;
use crate::coordinator::outcomes::Outcome;
use crate::coordinator::progress::TaskState;
use crate::coordinator::round::Place;
use crate::error::error;
use crate::wire::message::StopMode;
use crate::{Error, Result};

impl QueryState {
    /// Acts on all that has happened: frees inputs, starts what may start, or concludes.
    pub(in crate::coordinator::core) fn advance(&mut self, cluster: &mut Cluster) {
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

    pub(super) fn can_run_again(&self, task: usize) -> bool {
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

    pub(super) fn commit(&mut self, cluster: &mut Cluster, outputs: Outputs) -> Result<()> {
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
    pub(super) fn pause(&mut self, cluster: &mut Cluster, group: usize) {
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
    pub(super) fn resend(&mut self, cluster: &Cluster, number: usize, left: Option<Host>) {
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
}

pub(super) fn stale_error(task: &ScheduledTask) -> Error {
    let Outcome { stage, index, .. } = task.outcome;
    let error = error!(
        Superseded,
        "a lost input of stage {stage} came back with other rows, and its task {index} cannot run \
         again: it streams, is in the coordinator, has no attempt or host left, or its outcome has \
         been taken; drop the query's results, and run it again"
    );
    error.about(task.name())
}
