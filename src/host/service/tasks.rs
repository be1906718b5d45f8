//! Handing tasks to inboxes, and batching their outcomes. A backlog stays here, not in the store.

use std::collections::{BTreeMap, HashMap};

use super::Service;
use super::queries::QueryId;
use crate::Result;
use crate::error::error;
use crate::store::inbox::{Assignment, Collected, Refusal};
use crate::store::{Cause, EntryRef, HostWriter};
use crate::wire::message::{self, Body, Report, Start, TaskEnding};
use crate::worker::{Ending, MAX_RECORD_BYTES};

/// Successes wait for the rest of their group, until the next tick or this many bytes.
const BATCH_BYTES: usize = 1 << 20;

/// This host's part of a group.
pub(super) struct Part {
    entry: EntryRef,
    outstanding: usize,
    /// The worker and turn of each task that was queued, so that a cancel searches no backlog.
    queued: Vec<(u32, u64)>,
    unsent: Vec<TaskEnding>,
    unsent_bytes: usize,
}

impl Part {
    pub(super) fn entry(&self) -> EntryRef {
        self.entry
    }

    fn take_report(&mut self, query: u64, group: u32) -> Report {
        self.unsent_bytes = 0;
        let (endings, is_last) = (std::mem::take(&mut self.unsent), self.outstanding == 0);
        Report {
            query,
            group: Some(group),
            endings,
            is_last,
            ..Report::default()
        }
    }
}

#[derive(Clone, Copy)]
struct Task {
    query: QueryId,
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
        id: QueryId,
        group: u32,
        entry: EntryRef,
        tasks: &[message::Task],
    ) -> Result<()> {
        let Some(query) = self.queries.get_mut(&id) else {
            return Ok(());
        };
        let part = Part {
            entry,
            outstanding: tasks.len(),
            queued: Vec::new(),
            unsent: Vec::new(),
            unsent_bytes: 0,
        };
        let part = query.parts.entry(group).insert_entry(part).into_mut();
        let Tasks {
            assigned,
            queued,
            directory,
        } = &mut self.tasks;
        let (first, mut result) = (assigned.len(), Ok(()));
        for (position, &message::Task { worker, stage, .. }) in (0..).zip(tasks) {
            let task = Task {
                query: id,
                group,
                entry,
                position,
            };
            let attempt = match queued.contains_key(&worker) {
                true => Err(Refusal::Busy),
                false => assign(&self.writer, directory, worker, entry, position),
            };
            match attempt {
                Ok(assignment) => assigned.push((task, assignment)),
                Err(_) if query.common.queue => {
                    self.last_id += 1;
                    queued.entry(worker).or_default().insert(self.last_id, task);
                    part.queued.push((worker, self.last_id));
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
            .wake_assigned(assigned[first..].iter().map(|(_, assignment)| assignment));
        result
    }

    pub(super) fn assign_queued(&mut self) {
        let Tasks {
            assigned,
            queued,
            directory,
        } = &mut self.tasks;
        queued.retain(|worker, backlog| {
            if let Some((_, &task)) = backlog.first_key_value()
                && let Ok(assignment) =
                    assign(&self.writer, directory, *worker, task.entry, task.position)
            {
                self.writer.wake_assigned([&assignment]);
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
        self.writer.await_outcomes(self.quorum());
        // An outcome from before the quorum was set has not counted towards it. Ringing, rather
        // than looping, gives the connections their turn during a long backlog.
        if self.collect_outcomes() {
            self.writer.ring_self();
        }
    }

    /// The fewest successes that could end a group, or free an inbox that a task is waiting for.
    fn quorum(&self) -> usize {
        if !self.tasks.queued.is_empty() || self.tasks.assigned.is_empty() {
            return 1;
        }
        let parts = self.queries.values().flat_map(|query| query.parts.values());
        let (fewest, all) = parts.fold((usize::MAX, 0), |(fewest, all), part| {
            (part.outstanding.min(fewest), all + part.outstanding)
        });
        // Otherwise some task has outlived its query.
        if all == self.tasks.assigned.len() {
            fewest
        } else {
            1
        }
    }

    /// Returns whether there were any.
    pub(crate) fn collect_outcomes(&mut self) -> bool {
        let (before, mut next) = (self.tasks.assigned.len(), 0);
        while let Some((task, assignment)) = self.tasks.assigned.get(next) {
            let Some(collected) = self.writer.collect(assignment, MAX_RECORD_BYTES as u64) else {
                next += 1;
                continue;
            };
            let record = match collected {
                Collected::Outcome(Ok(record)) => record,
                Collected::Outcome(Err(error)) => Ending::Failed(error.into()).encode(),
                Collected::WorkerGone => {
                    Ending::Failed(error!(WorkerDied, "the worker died or closed its inbox").into())
                        .encode()
                }
            };
            let task = *task;
            self.tasks.assigned.swap_remove(next);
            self.record(task, record);
        }
        self.tasks.assigned.len() != before
    }

    /// Withdraws a query's tasks that have not started, and tells the others to stop.
    pub(super) fn stop_tasks(&mut self, id: QueryId, gracefully: bool) {
        let Some(query) = self
            .queries
            .get(&id)
            .filter(|query| !query.parts.is_empty())
        else {
            return;
        };
        let (attachment, mut withdrawn) = (&self.writer, Vec::new());
        let is_withdrawn = |(task, assignment): &mut (Task, _)| {
            task.query == id && attachment.stop_task(assignment, gracefully)
        };
        withdrawn.extend(
            self.tasks
                .assigned
                .extract_if(.., is_withdrawn)
                .map(|(task, _)| task),
        );
        for (worker, turn) in query.parts.values().flat_map(|part| &part.queued) {
            let Some(backlog) = self.tasks.queued.get_mut(worker) else {
                continue;
            };
            withdrawn.extend(backlog.remove(turn));
            if backlog.is_empty() {
                self.tasks.queued.remove(worker);
            }
        }
        for task in withdrawn.into_iter().filter(|_| gracefully) {
            self.writer.revoke_claim(task.entry, task.position);
            self.record(task, Ending::Skipped.encode());
        }
    }

    /// Answers a `Start` that will never be published, because its query is finishing.
    pub(super) fn skip(&mut self, (peer, query): QueryId, start: &Start) {
        let endings = (0..start.tasks.len() as u32).map(|position| TaskEnding {
            position,
            record: Ending::Skipped.encode(),
        });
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
        let Some(parts) = self
            .queries
            .get_mut(&task.query)
            .map(|query| &mut query.parts)
        else {
            return;
        };
        let Some(part) = parts
            .get_mut(&task.group)
            .filter(|part| part.entry == task.entry)
        else {
            return;
        };
        let is_urgent = Ending::is_failure(&record);
        part.outstanding -= 1;
        part.unsent_bytes += record.len();
        part.unsent.push(TaskEnding {
            position: task.position,
            record,
        });
        let is_last = part.outstanding == 0;
        if !(is_last || is_urgent || part.unsent_bytes >= BATCH_BYTES) {
            return;
        }
        let report = part.take_report(task.query.1, task.group);
        if is_last {
            // A worker that died before it started has left its claim behind.
            self.writer.close(task.entry, Cause::Consumed);
            parts.remove(&task.group);
        }
        self.send(task.query.0, Body::Report(report));
    }

    /// Sends the successes that are waiting for slower tasks, so that a deadline blames only those.
    pub(super) fn report_unsent(&mut self) {
        let mut reports = Vec::new();
        for (&(peer, number), query) in &mut self.queries {
            let parts = query
                .parts
                .iter_mut()
                .filter(|(_, part)| !part.unsent.is_empty());
            reports.extend(parts.map(|(group, part)| (peer, part.take_report(number, *group))));
        }
        reports
            .into_iter()
            .for_each(|(peer, report)| self.send(peer, Body::Report(report)));
    }
}

/// Assigns a task through `directory`, which is brought up to date if the worker has moved.
fn assign(
    writer: &HostWriter,
    directory: &mut HashMap<u32, usize>,
    worker: u32,
    entry: EntryRef,
    position: u32,
) -> Result<Assignment, Refusal> {
    if let Some(&slot) = directory.get(&worker) {
        match writer.assign(slot, worker, entry, position) {
            Err(Refusal::Absent) => {}
            done => return done,
        }
    }
    *directory = writer.workers().map(|(id, slot, _)| (id, slot)).collect();
    let slot = *directory.get(&worker).ok_or(Refusal::Absent)?;
    writer.assign(slot, worker, entry, position)
}
