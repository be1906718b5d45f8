//! Handing tasks to inboxes, and batching their outcomes. A backlog stays here, not in the store.

use std::collections::{BTreeMap, HashMap};

use super::Service;
use super::runs::RunId;
use crate::error::error;
use crate::protocol::message::{self, Body, Report, Start, TaskEnding};
use crate::store::inbox::{Assignment, Collected, Refusal};
use crate::store::{Cause, EntryRef};
use crate::worker::{Ending, MAX_RECORD_BYTES};
use crate::{Failure, Result};

/// Successes wait for the rest of their group, until the next tick or this many bytes.
const BATCH_BYTES: usize = 1 << 20;

/// One group's tasks on this host.
pub(super) struct Wave {
    entry: EntryRef,
    outstanding: usize,
    /// The worker and turn of each task that was queued, so that a cancel searches no backlog.
    queued: Vec<(u32, u64)>,
    unsent: Vec<TaskEnding>,
    unsent_bytes: usize,
}

impl Wave {
    pub(super) fn entry(&self) -> EntryRef {
        self.entry
    }

    fn take_report(&mut self, query: u64, group: u32) -> Report {
        self.unsent_bytes = 0;
        let (endings, is_last) = (std::mem::take(&mut self.unsent), self.outstanding == 0);
        Report { query, group: Some(group), endings, is_last, ..Report::default() }
    }
}

#[derive(Clone, Copy)]
struct Task {
    run: RunId,
    group: u32,
    entry: EntryRef,
    position: u32,
}

#[derive(Default)]
pub(super) struct Tasks {
    /// They stay after their query has ended, until the worker has let go of the inbox.
    assigned: Vec<(Task, Assignment)>,
    /// By worker, and then by turn.
    queued: BTreeMap<u32, BTreeMap<u64, Task>>,
    /// Each worker's slot, as last seen.
    directory: HashMap<u32, usize>,
}

impl Tasks {
    pub(super) fn len(&self) -> usize {
        self.assigned.len() + self.queued.values().map(BTreeMap::len).sum::<usize>()
    }
}

impl Service {
    pub(super) fn start_tasks(
        &mut self,
        id: RunId,
        group: u32,
        entry: EntryRef,
        tasks: &[message::Task],
    ) -> Result<()> {
        let Some(run) = self.runs.get_mut(&id) else { return Ok(()) };
        let wave = Wave {
            entry,
            outstanding: tasks.len(),
            queued: Vec::new(),
            unsent: Vec::new(),
            unsent_bytes: 0,
        };
        let wave = run.waves.entry(group).insert_entry(wave).into_mut();
        let Tasks { assigned, queued, directory } = &mut self.tasks;
        let (first, mut result) = (assigned.len(), Ok(()));
        for (position, &message::Task { worker, stage, .. }) in (0..).zip(tasks) {
            let task = Task { run: id, group, entry, position };
            let attempt = match queued.contains_key(&worker) {
                true => Err(Refusal::Busy),
                false => self.writer.attachment.assign(directory, worker, entry, position),
            };
            match attempt {
                Ok(assignment) => assigned.push((task, assignment)),
                Err(_) if run.common.queue => {
                    self.last_id += 1;
                    queued.entry(worker).or_default().insert(self.last_id, task);
                    wave.queued.push((worker, self.last_id));
                    self.must_retry = true;
                }
                Err(refusal) => {
                    let state = if refusal == Refusal::Absent {
                        "has no inbox open"
                    } else {
                        "is busy with another task"
                    };
                    result = Err(error!(
                        Busy,
                        "worker {worker} {state}, so stage {stage} cannot start; have the round queue its tasks to wait for it"
                    ));
                    break;
                }
            }
        }
        self.writer
            .attachment
            .wake_assigned(assigned[first..].iter().map(|(_, assignment)| assignment));
        result
    }

    pub(super) fn assign_queued(&mut self) {
        let Tasks { assigned, queued, directory } = &mut self.tasks;
        queued.retain(|worker, backlog| {
            if let Some((_, &task)) = backlog.first_key_value()
                && let Ok(assignment) =
                    self.writer.attachment.assign(directory, *worker, task.entry, task.position)
            {
                self.writer.attachment.wake_assigned([&assignment]);
                assigned.push((task, assignment));
                backlog.pop_first();
            }
            !backlog.is_empty()
        });
        self.must_retry |= !queued.is_empty();
    }

    /// Collects outcomes and refills inboxes, and leaves the doorbell armed for what comes next.
    pub(super) fn tend_inboxes(&mut self) {
        self.collect_outcomes();
        self.assign_queued();
        self.writer.attachment.await_outcomes(self.quorum());
        // An outcome from before the quorum was set has not counted towards it. Ringing, rather
        // than looping, gives the connections their turn during a long backlog.
        if self.collect_outcomes() {
            self.writer.attachment.ring_self();
        }
    }

    /// The fewest successes that could end a group, or free an inbox that a task is waiting for.
    fn quorum(&self) -> usize {
        if !self.tasks.queued.is_empty() || self.tasks.assigned.is_empty() {
            return 1;
        }
        let waves = self.runs.values().flat_map(|run| run.waves.values());
        let (fewest, all) = waves.fold((usize::MAX, 0), |(fewest, all), wave| {
            (wave.outstanding.min(fewest), all + wave.outstanding)
        });
        // Otherwise some task has outlived its query.
        if all == self.tasks.assigned.len() { fewest } else { 1 }
    }

    /// Returns whether there were any.
    pub(super) fn collect_outcomes(&mut self) -> bool {
        let (before, mut next) = (self.tasks.assigned.len(), 0);
        while let Some((task, assignment)) = self.tasks.assigned.get(next) {
            let Some(collected) =
                self.writer.attachment.collect(assignment, MAX_RECORD_BYTES as u64)
            else {
                next += 1;
                continue;
            };
            let record = match collected {
                Collected::Outcome(Ok(record)) => record,
                Collected::Outcome(Err(error)) => Ending::Failed(error.into()).encode(),
                Collected::WorkerGone => {
                    Ending::Failed(Failure::new(0, "the worker died or closed its inbox")).encode()
                }
            };
            let task = *task;
            self.tasks.assigned.swap_remove(next);
            self.record(task, record);
        }
        self.tasks.assigned.len() != before
    }

    /// Withdraws a run's tasks that have not started, and tells the others to stop.
    pub(super) fn stop_tasks(&mut self, id: RunId, gracefully: bool) {
        let Some(run) = self.runs.get(&id).filter(|run| !run.waves.is_empty()) else { return };
        let (attachment, mut withdrawn) = (&self.writer.attachment, Vec::new());
        let is_withdrawn = |(task, assignment): &mut (Task, _)| {
            task.run == id && attachment.stop_task(assignment, gracefully)
        };
        withdrawn.extend(self.tasks.assigned.extract_if(.., is_withdrawn).map(|(task, _)| task));
        for (worker, turn) in run.waves.values().flat_map(|wave| &wave.queued) {
            let Some(backlog) = self.tasks.queued.get_mut(worker) else { continue };
            withdrawn.extend(backlog.remove(turn));
            if backlog.is_empty() {
                self.tasks.queued.remove(worker);
            }
        }
        for task in withdrawn.into_iter().filter(|_| gracefully) {
            self.writer.revoke_claim(task.entry, Some(task.position));
            self.record(task, Ending::Skipped.encode());
        }
    }

    /// Answers a `Start` that will never be published, because its query is finishing.
    pub(super) fn skip(&mut self, (peer, query): RunId, start: &Start) {
        let endings = (0..start.tasks.len() as u32)
            .map(|position| TaskEnding { position, record: Ending::Skipped.encode() });
        let report = Report {
            query,
            group: start.group,
            endings: endings.collect(),
            is_last: true,
            ..Report::default()
        };
        self.send(peer, Body::Report(report));
    }

    fn record(&mut self, task: Task, record: Vec<u8>) {
        let Some(waves) = self.runs.get_mut(&task.run).map(|run| &mut run.waves) else { return };
        let Some(wave) = waves.get_mut(&task.group).filter(|wave| wave.entry == task.entry) else {
            return;
        };
        let is_urgent = Ending::is_failure(&record);
        wave.outstanding -= 1;
        wave.unsent_bytes += record.len();
        wave.unsent.push(TaskEnding { position: task.position, record });
        let is_last = wave.outstanding == 0;
        if !(is_last || is_urgent || wave.unsent_bytes >= BATCH_BYTES) {
            return;
        }
        let report = wave.take_report(task.run.1, task.group);
        if is_last {
            // A worker that died before it started has left its claim behind.
            self.writer.attachment.segment.close_if_open(task.entry, Cause::Consumed);
            waves.remove(&task.group);
        }
        self.send(task.run.0, Body::Report(report));
    }

    /// Sends the successes that are waiting for slower tasks, so that a deadline blames only those.
    pub(super) fn report_unsent(&mut self) {
        let mut reports = Vec::new();
        for (&(peer, query), run) in &mut self.runs {
            let waves = run.waves.iter_mut().filter(|(_, wave)| !wave.unsent.is_empty());
            reports.extend(waves.map(|(group, wave)| (peer, wave.take_report(query, *group))));
        }
        reports.into_iter().for_each(|(peer, report)| self.send(peer, Body::Report(report)));
    }
}
