//! One query's tasks and barriers: which groups may start, and when all have ended.
//!
//! ```text
//!         the groups that feed it are complete        all its tasks are done
//! Held ───────────────────────────────────────▶ Released ───────────────────▶ Complete
//!   ▲           an input is lost, or a task that was done must run again          │
//!   └───────────────────────────────────────────────┴─────────────────────────────┘
//! ```
//!
//! Each sending of a task has an id of its own. A report counts only for the latest, and from the
//! host that has it, so a doubled, stale or unexpected one changes nothing.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::time::Instant;

use super::shape::Shape;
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
    /// The position of its stage.
    pub(super) stage: usize,
    /// Its inputs have changed since it was sent, so its success will not count.
    pub(super) is_stale: bool,
    /// The engine has taken its outcome.
    pub(super) is_taken: bool,
    /// The id of its latest sending.
    pub(super) id: u32,
}

impl ScheduledTask {
    pub(super) fn name(&self) -> TaskName {
        TaskName {
            stage: self.outcome.stage.0,
            index: self.outcome.index,
            worker: self.outcome.worker,
        }
    }

    /// Whether a host or the coordinator's own process has it.
    pub(super) fn is_out(&self) -> bool {
        matches!(self.state, TaskState::Queued | TaskState::Running)
    }
}

#[derive(Debug)]
pub(super) struct ScheduledStage {
    pub(super) id: StageId,
    /// In ascending order of index.
    pub(super) tasks: Range<usize>,
    /// Whether the round runs all of its tasks.
    pub(super) is_whole: bool,
    pub(super) group: usize,
    pub(super) streams: bool,
    /// A number that it shares with the stages whose tasks must run at the same time as its own.
    pub(super) gang: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum GroupState {
    Held,
    Released,
    Complete,
}

#[derive(Debug)]
pub(super) struct ScheduledGroup {
    pub(super) stages: Range<usize>,
    pub(super) tasks: Range<usize>,
    pub(super) state: GroupState,
    producers_left: usize,
    tasks_left: usize,
    started: Option<Instant>,
    finished: Option<Instant>,
}

/// A [`TaskEvent`] without what never changes.
#[derive(Clone, Copy, Debug)]
struct Change {
    task: usize,
    host: Option<Host>,
    worker: Option<u32>,
    attempt: u32,
    state: TaskState,
}

#[derive(Debug)]
pub(super) struct Schedule {
    /// Every host queues tasks in this order, which keeps each gang together.
    pub(super) tasks: Vec<ScheduledTask>,
    pub(super) stages: Vec<ScheduledStage>,
    pub(super) groups: Vec<ScheduledGroup>,
    /// How many times a task may run.
    attempts: u32,
    /// Producer and consumer group of each barrier.
    barriers: BTreeSet<(usize, usize)>,
    /// The task of each sending, by its id.
    sent: Vec<usize>,
    /// Groups that may be ready, and those that have completed, since each was last taken.
    ready: VecDeque<usize>,
    completed: Vec<usize>,
    groups_left: usize,
    tasks_out: usize,
    is_halted: bool,
    changes: VecDeque<Change>,
    began: Instant,
}

impl Schedule {
    pub(super) fn new(round: &Round, shape: &mut Shape, now: Instant) -> Self {
        let count = round.placement.values().map(|it| it.tasks as usize).sum();
        let mut schedule = Self {
            tasks: Vec::with_capacity(if round.only.is_empty() { count } else { 0 }),
            stages: Vec::with_capacity(round.placement.len()),
            groups: Vec::with_capacity(shape.groups.len()),
            attempts: round.attempts,
            barriers: std::mem::take(&mut shape.barriers),
            sent: Vec::new(),
            ready: (0..shape.groups.len()).collect(),
            completed: Vec::new(),
            groups_left: shape.groups.len(),
            tasks_out: 0,
            is_halted: false,
            changes: VecDeque::new(),
            began: now,
        };

        for components in &shape.groups {
            let first_stage = schedule.stages.len();
            let first_task = schedule.tasks.len();
            for component in components {
                let gang = component.is_gang.then_some(schedule.stages.len() as u32);
                for &stage in &component.stages {
                    schedule.add_stage(round, stage, component.streams, gang);
                }
            }

            schedule.groups.push(ScheduledGroup {
                stages: first_stage..schedule.stages.len(),
                tasks: first_task..schedule.tasks.len(),
                state: GroupState::Held,
                producers_left: 0,
                tasks_left: schedule.tasks.len() - first_task,
                started: None,
                finished: None,
            });
        }

        for &(_, consumer) in &schedule.barriers {
            schedule.groups[consumer].producers_left += 1;
        }
        schedule
    }

    fn add_stage(&mut self, round: &Round, id: StageId, streams: bool, gang: Option<u32>) {
        let first = self.tasks.len();
        for (index, place) in round.tasks_of(id) {
            self.tasks.push(ScheduledTask {
                outcome: Outcome::new(id, index, place),
                place,
                state: TaskState::Waiting,
                stage: self.stages.len(),
                is_stale: false,
                is_taken: false,
                id: 0,
            });
        }

        self.stages.push(ScheduledStage {
            id,
            tasks: first..self.tasks.len(),
            is_whole: self.tasks.len() - first == round.placement[&id].tasks as usize,
            group: self.groups.len(),
            streams,
            gang,
        });
    }

    /// The task of a stage that has this index, if the round runs it.
    pub(super) fn find(&self, stage: usize, index: u32) -> Option<usize> {
        let tasks = self.stages[stage].tasks.clone();
        let found = self.tasks[tasks.clone()].binary_search_by_key(&index, |it| it.outcome.index);
        Some(tasks.start + found.ok()?)
    }

    pub(super) fn stage_of(&self, task: usize) -> &ScheduledStage {
        &self.stages[self.tasks[task].stage]
    }

    /// Whether a task could run once more. Others have seen the rows of one that streams or that
    /// runs in the coordinator, and the engine may have seen an outcome.
    pub(super) fn may_repeat(&self, number: usize) -> bool {
        let task = &self.tasks[number];
        !self.is_halted && self.is_repeatable(number) && task.outcome.attempt + 1 < self.attempts
    }

    /// The same, whatever its count of attempts and whether or not the query is ending.
    pub(super) fn is_repeatable(&self, number: usize) -> bool {
        let task = &self.tasks[number];
        self.attempts > 1
            && task.place != Place::Coordinator
            && !task.is_taken
            && !self.stage_of(number).streams
    }

    /// A held group whose producers are complete. It stays held until it is [released](Self::release).
    pub(super) fn take_ready(&mut self) -> Option<usize> {
        while let Some(group) = self.ready.pop_front() {
            if self.is_ready(group) {
                return Some(group);
            }
        }
        None
    }

    pub(super) fn is_ready(&self, group: usize) -> bool {
        let group = &self.groups[group];
        !self.is_halted && group.state == GroupState::Held && group.producers_left == 0
    }

    /// Lets a group's waiting tasks be sent.
    pub(super) fn release(&mut self, number: usize, now: Instant) {
        let group = &mut self.groups[number];
        group.state = GroupState::Released;
        group.started.get_or_insert(now);

        // It may be that none of its tasks was chosen to run.
        if group.tasks_left == 0 {
            self.complete(number, now);
        }
    }

    /// Has a group wait for its producers again. Its tasks that are out run on.
    pub(super) fn hold(&mut self, number: usize) {
        let before = std::mem::replace(&mut self.groups[number].state, GroupState::Held);
        if before == GroupState::Complete {
            self.groups_left += 1;
            for &(_, consumer) in self.barriers.range((number, 0)..(number + 1, 0)) {
                self.groups[consumer].producers_left += 1;
            }
        }
        if self.ready.back() != Some(&number) {
            self.ready.push_back(number);
        }
    }

    /// The id that the next task to be sent will get.
    pub(super) fn next_id(&self) -> u32 {
        self.sent.len() as u32
    }

    /// Marks a task as sent to its host, or as ready for the coordinator's own process.
    pub(super) fn mark_sent(&mut self, number: usize) {
        self.tasks[number].id = self.next_id();
        self.tasks[number].is_stale = false;
        self.sent.push(number);
        self.set_state(number, TaskState::Queued);
    }

    /// The task that a report speaks of, if its ending is awaited.
    pub(super) fn awaited(&self, host: Host, id: u32) -> Option<usize> {
        let number = *self.sent.get(id as usize)?;
        let task = &self.tasks[number];
        (task.is_out() && task.id == id && task.outcome.host == Some(host)).then_some(number)
    }

    pub(super) fn mark_running(&mut self, number: usize) {
        if self.tasks[number].state == TaskState::Queued {
            self.set_state(number, TaskState::Running);
        }
    }

    /// Takes back a task that no worker has seen.
    pub(super) fn take_back(&mut self, number: usize) {
        let task = &mut self.tasks[number];
        task.outcome = Outcome {
            attempt: task.outcome.attempt,
            ..Outcome::new(task.outcome.stage, task.outcome.index, task.place)
        };
        self.set_state(number, TaskState::Waiting);
    }

    /// Has a task wait for another attempt. If it was done, its group must be [held](Self::hold).
    pub(super) fn repeat(&mut self, number: usize) {
        if self.tasks[number].state == TaskState::Done {
            let group = self.stage_of(number).group;
            self.groups[group].tasks_left += 1;
        }
        self.tasks[number].outcome.attempt += 1;
        self.take_back(number);
    }

    /// Stops waiting for a task. Without a success, only a halted query may do this.
    pub(super) fn end_task(&mut self, number: usize, now: Instant) {
        self.set_state(number, TaskState::Done);

        let group = self.stage_of(number).group;
        self.groups[group].tasks_left -= 1;
        if self.groups[group].tasks_left == 0 {
            self.complete(group, now);
        }
    }

    fn set_state(&mut self, number: usize, state: TaskState) {
        let task = &mut self.tasks[number];
        self.tasks_out -= usize::from(task.is_out());
        task.state = state;
        self.tasks_out += usize::from(task.is_out());

        // A task that waits again shows when it is next queued.
        if state != TaskState::Waiting {
            self.changes.push_back(Change {
                task: number,
                host: task.outcome.host,
                worker: task.outcome.worker,
                attempt: task.outcome.attempt,
                state,
            });
        }
    }

    fn complete(&mut self, group: usize, now: Instant) {
        self.groups[group].state = GroupState::Complete;
        self.groups[group].finished = Some(now);
        self.groups_left -= 1;
        self.completed.push(group);

        for &(_, consumer) in self.barriers.range((group, 0)..(group + 1, 0)) {
            self.groups[consumer].producers_left -= 1;
            if self.groups[consumer].producers_left == 0 {
                self.ready.push_back(consumer);
            }
        }
    }

    /// A group that has completed, and has not been held again since.
    pub(super) fn take_completed(&mut self) -> Option<usize> {
        while let Some(group) = self.completed.pop() {
            if self.groups[group].state == GroupState::Complete {
                return Some(group);
            }
        }
        None
    }

    /// Lets the tasks that are out end, and sends no more. The rest of a group that has begun are
    /// done without running.
    pub(super) fn halt(&mut self, now: Instant) {
        if std::mem::replace(&mut self.is_halted, true) {
            return;
        }
        for number in 0..self.tasks.len() {
            let has_begun = self.groups[self.stage_of(number).group].started.is_some();
            if has_begun && self.tasks[number].state == TaskState::Waiting {
                self.end_task(number, now);
            }
        }
    }

    pub(super) fn is_halted(&self) -> bool {
        self.is_halted
    }

    pub(super) fn is_complete(&self) -> bool {
        self.groups_left == 0 || (self.is_halted && self.tasks_out == 0)
    }

    /// Whether a task has not ended, and a halt has not ruled it out.
    pub(super) fn is_outstanding(&self, task: &ScheduledTask) -> bool {
        task.is_out() || (task.state == TaskState::Waiting && !self.is_halted)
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
        !self.changes.is_empty()
    }

    pub(super) fn next_event(&mut self) -> Option<TaskEvent> {
        let change = self.changes.pop_front()?;
        let outcome = &self.tasks[change.task].outcome;
        Some(TaskEvent {
            stage: outcome.stage,
            index: outcome.index,
            host: change.host,
            worker: change.worker,
            attempt: change.attempt,
            state: change.state,
        })
    }

    /// Gives a task's success to the engine, unless it has none or has given it.
    pub(super) fn take_success(&mut self, number: usize) -> Option<Outcome> {
        let task = &mut self.tasks[number];
        if !task.outcome.ran || task.is_taken {
            return None;
        }
        task.is_taken = true;
        Some(task.outcome.take())
    }

    /// A copy of the successes that have not been taken.
    pub(super) fn successes(&self) -> Vec<Outcome> {
        let tasks = self.tasks.iter();
        let kept = tasks.filter(|task| task.outcome.ran && !task.is_taken);
        sorted(kept.map(|task| task.outcome.clone()).collect())
    }

    pub(super) fn into_results(self) -> (Vec<Outcome>, Vec<GroupTiming>) {
        let timing = |group: &ScheduledGroup| {
            let stages = self.stages[group.stages.clone()].iter();
            let mut stages: Vec<_> = stages.map(|stage| stage.id).collect();
            stages.sort_unstable();
            Some(GroupTiming {
                started: group.started? - self.began,
                finished: group.finished? - self.began,
                stages,
            })
        };
        let timings = self.groups.iter().filter_map(timing).collect();

        let kept = self.tasks.into_iter().filter(|task| !task.is_taken);
        (sorted(kept.map(|task| task.outcome).collect()), timings)
    }
}

fn sorted(mut outcomes: Vec<Outcome>) -> Vec<Outcome> {
    outcomes.sort_by_key(|outcome| (outcome.stage, outcome.index));
    outcomes
}
