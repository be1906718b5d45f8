//! One query's tasks and barriers: which groups may start, and when all have ended.
//!
//! A group is complete when each of its tasks has ended. A report counts only for the attempt that
//! is outstanding, from the host that has it, so a doubled, stale or unexpected one changes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Instant;

use super::shape::{Shape, tasks_of};
use crate::StageId;
use crate::coordinator::host::Host;
use crate::coordinator::outcomes::{GroupTiming, Outcome};
use crate::coordinator::progress::{StageProgress, TaskEvent, TaskState};
use crate::coordinator::round::{Place, Round};
use crate::error::TaskName;

#[derive(Debug)]
pub(super) struct ScheduledTask {
    /// Filled in as the task goes along.
    pub(super) outcome: Outcome,
    pub(super) place: Place,
    pub(super) state: TaskState,
    /// Whether it runs together with tasks of other stages.
    pub(super) streams: bool,
    group: usize,
    /// The part that carries its latest attempt.
    part: u32,
}

impl ScheduledTask {
    pub(super) fn name(&self) -> TaskName {
        TaskName {
            stage: self.outcome.stage.0,
            index: self.outcome.index,
            worker: self.outcome.worker,
        }
    }
}

#[derive(Debug)]
pub(super) struct ScheduledGroup {
    pub(super) stages: Vec<StageId>,
    pub(super) tasks: Range<usize>,
    pub(super) gangs: usize,
    producers_left: usize,
    tasks_left: usize,
    started: Option<Instant>,
    finished: Option<Instant>,
}

/// A [`TaskEvent`] without what never changes.
#[derive(Clone, Copy, Debug)]
struct Change {
    task: u32,
    attempt: u32,
    worker: Option<u32>,
    state: TaskState,
}

#[derive(Debug)]
pub(super) struct Schedule {
    pub(super) tasks: Vec<ScheduledTask>,
    pub(super) groups: Vec<ScheduledGroup>,
    barriers: BTreeSet<(usize, usize)>,
    /// The tasks of all `Start`s, one after the other, and where each has its own, by its number.
    sent: Vec<usize>,
    ready: Vec<usize>,
    /// Groups that have completed since [`Self::take_completed`].
    completed: Vec<usize>,
    running: usize,
    is_halted: bool,
    /// Three for each attempt at most.
    changes: Vec<Change>,
    changes_read: usize,
    began: Instant,
}

impl Schedule {
    pub(super) fn new(round: &Round, shape: &mut Shape, now: Instant) -> Self {
        let mut tasks = Vec::with_capacity(round.placement.values().map(Vec::len).sum());
        let mut groups = Vec::new();

        for (number, gangs) in shape.groups.iter().enumerate() {
            let first = tasks.len();

            // Every host queues tasks in this order. A gang's stay together, so that gangs cannot
            // wait for each other, and those with a worker of their own get it before a pool can.
            for gang in gangs {
                let first_of_gang = tasks.len();
                for &stage in gang {
                    for (index, place) in tasks_of(round, stage) {
                        tasks.push(new_task(stage, index, place, number, gang.len() > 1));
                    }
                }
                if gang.len() > 1 {
                    tasks[first_of_gang..]
                        .sort_by_key(|task| matches!(task.place, Place::Pool(..)));
                }
            }

            let mut stages = gangs.concat();
            stages.sort_unstable();
            groups.push(ScheduledGroup {
                stages,
                tasks: first..tasks.len(),
                gangs: gangs.len(),
                producers_left: 0,
                tasks_left: tasks.len() - first,
                started: None,
                finished: None,
            });
        }

        for &(_, consumer) in &shape.barriers {
            groups[consumer].producers_left += 1;
        }
        Self {
            ready: (0..groups.len())
                .filter(|n| groups[*n].producers_left == 0)
                .collect(),
            sent: Vec::with_capacity(tasks.len()),
            changes: Vec::with_capacity(2 * tasks.len()),
            tasks,
            groups,
            barriers: std::mem::take(&mut shape.barriers),
            completed: Vec::new(),
            running: 0,
            is_halted: false,
            changes_read: 0,
            began: now,
        }
    }

    /// Marks the groups whose producers are complete as running, and returns them.
    pub(super) fn start_ready(&mut self, now: Instant) -> Vec<usize> {
        let mut started = Vec::new();
        while !self.ready.is_empty() {
            for number in std::mem::take(&mut self.ready) {
                started.push(number);
                self.groups[number].started = Some(now);
                self.running += 1;

                // None of its tasks was chosen to run.
                if self.groups[number].tasks_left == 0 {
                    self.complete(number, now);
                }
            }
        }
        started
    }

    /// Marks tasks as sent to their host in one `Start`, and returns its number.
    pub(super) fn add_part(&mut self, tasks: impl Iterator<Item = usize>) -> u32 {
        let first = self.sent.len();
        for task in tasks {
            self.tasks[task].part = self.sent.len() as u32;
            self.sent.push(task);
            self.set_state(task, TaskState::Queued);
        }
        first as u32
    }

    /// The task that a report speaks of, if its ending is awaited.
    pub(super) fn awaited(&self, host: Host, part: u32) -> Option<usize> {
        let number = *self.sent.get(part as usize)?;
        let task = &self.tasks[number];

        let is_awaited =
            task.outcome.host == Some(host) && task.part == part && task.state != TaskState::Done;
        is_awaited.then_some(number)
    }

    pub(super) fn set_state(&mut self, number: usize, state: TaskState) {
        let task = &mut self.tasks[number];
        task.state = state;
        self.changes.push(Change {
            task: number as u32,
            attempt: task.outcome.attempt,
            worker: task.outcome.worker,
            state,
        });
    }

    /// Makes a task ready for another attempt, which the caller then sends.
    pub(super) fn begin_attempt(&mut self, number: usize) {
        let task = &mut self.tasks[number];
        task.outcome.attempt += 1;
        if matches!(task.place, Place::Pool(..)) {
            task.outcome.worker = None;
        }
    }

    /// Stops waiting for a task. Without a success, only a halted query may do this.
    pub(super) fn end_task(&mut self, number: usize, now: Instant) {
        self.set_state(number, TaskState::Done);

        let group = self.tasks[number].group;
        self.groups[group].tasks_left -= 1;
        if self.groups[group].tasks_left == 0 {
            self.complete(group, now);
        }
    }

    fn complete(&mut self, group: usize, now: Instant) {
        self.groups[group].finished = Some(now);
        self.running -= 1;
        self.completed.push(group);
        if self.is_halted {
            return;
        }

        for &(_, consumer) in self.barriers.range((group, 0)..(group + 1, 0)) {
            self.groups[consumer].producers_left -= 1;
            if self.groups[consumer].producers_left == 0 {
                self.ready.push(consumer);
            }
        }
    }

    pub(super) fn take_completed(&mut self) -> Vec<usize> {
        std::mem::take(&mut self.completed)
    }

    /// Lets the running groups end, and starts no more.
    pub(super) fn halt(&mut self) {
        self.is_halted = true;
        self.ready.clear();
    }

    pub(super) fn is_complete(&self) -> bool {
        self.running == 0 && self.ready.is_empty()
    }

    /// The tasks that have not ended, but for those that a halt has ruled out.
    pub(super) fn outstanding(&self) -> impl Iterator<Item = &ScheduledTask> {
        self.tasks.iter().filter(|task| match task.state {
            TaskState::Waiting => !self.is_halted,
            TaskState::Queued | TaskState::Running => true,
            TaskState::Done => false,
        })
    }

    pub(super) fn progress(&self) -> Vec<StageProgress> {
        let mut rows = BTreeMap::new();
        for task in &self.tasks {
            let Outcome { stage, host, .. } = task.outcome;
            let row = rows.entry((stage, host)).or_insert(StageProgress {
                stage,
                host,
                waiting: 0,
                queued: 0,
                running: 0,
                done: 0,
            });

            match task.state {
                TaskState::Waiting => row.waiting += 1,
                TaskState::Queued => row.queued += 1,
                TaskState::Running => row.running += 1,
                TaskState::Done => row.done += 1,
            }
        }
        rows.into_values().collect()
    }

    pub(super) fn has_events(&self) -> bool {
        self.changes_read < self.changes.len()
    }

    pub(super) fn next_event(&mut self) -> Option<TaskEvent> {
        let change = *self.changes.get(self.changes_read)?;
        self.changes_read += 1;

        let outcome = &self.tasks[change.task as usize].outcome;
        Some(TaskEvent {
            stage: outcome.stage,
            index: outcome.index,
            host: outcome.host,
            worker: change.worker,
            attempt: change.attempt,
            state: change.state,
        })
    }

    /// A copy of the successes so far.
    pub(super) fn successes(&self) -> Vec<Outcome> {
        let outcomes = self.tasks.iter().map(|task| &task.outcome);
        sorted(outcomes.filter(|outcome| outcome.ran).cloned().collect())
    }

    pub(super) fn into_results(self) -> (Vec<Outcome>, Vec<GroupTiming>) {
        let timing = |group: ScheduledGroup| {
            Some(GroupTiming {
                started: group.started? - self.began,
                finished: group.finished? - self.began,
                stages: group.stages,
            })
        };
        let timings = self.groups.into_iter().filter_map(timing).collect();

        let outcomes = self.tasks.into_iter().map(|task| task.outcome).collect();
        (sorted(outcomes), timings)
    }
}

fn new_task(
    stage: StageId,
    index: u32,
    place: Place,
    group: usize,
    streams: bool,
) -> ScheduledTask {
    let worker = match place {
        Place::Worker(_, worker) => Some(worker),
        Place::Coordinator | Place::Pool(..) => None,
    };
    let outcome = Outcome {
        stage,
        index,
        host: place.host(),
        worker,
        ran: false,
        data: Vec::new(),
        attempt: 0,
        typed: None,
    };

    ScheduledTask {
        outcome,
        place,
        state: TaskState::Waiting,
        streams,
        group,
        part: 0,
    }
}

fn sorted(mut outcomes: Vec<Outcome>) -> Vec<Outcome> {
    outcomes.sort_by_key(|outcome| (outcome.stage, outcome.index));
    outcomes
}
