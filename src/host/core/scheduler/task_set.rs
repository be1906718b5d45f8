//! A task set: what of one query goes into the store as one round.
//!
//! It is a gang, or tasks that arrived one after the other, or, with no tasks, the round of the keyed
//! readers. It has no more tasks than the store has slots. A backlog stays in this process: a set is
//! in the store only while it runs.
//!
//! ```text
//!                      a worker is free         there is room
//! Assembling ─▶ Queued ───────────────▶ InLine ───────────────▶ Published
//!                 ▲                      │  ▲                       │
//!                 │                      ▼  │                       │
//!                 │                 AwaitingContent                 │
//!                 └──────── it has no task in an inbox, and ────────┘
//!                           its room is wanted or a tick has come
//! ```
//!
//! When its query starts nothing more, a set is `Halted` as soon as it has no task in an inbox.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::board::{SessionId, Takers, TaskRef};
use super::gangs::HostGang;
use crate::error::TaskName;
use crate::host::core::needs::{Needs, SetId};
use crate::host::core::plans::Cache;
use crate::host::core::queries::QueryId;
use crate::plan::{Digest, TaskView, tasks_len};
use crate::store::{EntryRef, Room};
use crate::wire::message::Blob;
use crate::{Keep, StageId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SetState {
    /// More of its tasks are to come before any is queued.
    Assembling,
    /// Its tasks are on the board, and no worker is ready for one.
    Queued,
    /// It is in the line for room.
    InLine,
    /// There is room for all its contents, and this one has yet to arrive. It holds those that have,
    /// or others could evict each while the next is on its way.
    AwaitingContent(Digest),
    /// Its round is in the store, and holds its contents there.
    Published(EntryRef),
    Halted,
}

impl SetState {
    /// Whether the set is going to need room, which later ones must leave it.
    pub(super) fn expects_room(self) -> bool {
        matches!(self, Self::Queued | Self::InLine | Self::AwaitingContent(_))
    }
}

/// A task that was not taken goes back from `SetAside` or `Assigned` to `Queued`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TaskState {
    Queued,
    /// This worker is kept free for it until its gang may begin.
    SetAside(u32),
    /// It is in an inbox.
    Assigned,
    /// It has run, been skipped, or been given back to the coordinator.
    Ended,
}

#[derive(Debug)]
pub(crate) struct HostTask {
    /// What its coordinator calls it.
    pub(crate) id: u32,
    pub(crate) stage: u32,
    pub(crate) index: u32,
    pub(crate) attempt: u32,
    pub(crate) params: Option<Blob>,
    pub(crate) inputs: Bytes,
    pub(crate) lists: Box<[Bytes]>,
    pub(crate) takers: Takers,
}

impl HostTask {
    fn view(&self) -> TaskView<'_> {
        TaskView {
            stage: StageId(self.stage),
            index: self.index,
            attempt: self.attempt,
            bytes: self.params.as_ref().map(Blob::get).unwrap_or_default(),
            inputs: &self.inputs,
            lists: self.lists.iter().map(|list| &list[..]).collect(),
        }
    }

    pub(super) fn name(&self, worker: Option<u32>) -> TaskName {
        TaskName {
            stage: self.stage,
            index: self.index,
            worker,
        }
    }
}

/// The most that `tasks` add to the length of a round.
pub(super) fn added_len(tasks: &[HostTask]) -> u64 {
    tasks_len(tasks.iter().map(HostTask::view)) as u64
}

/// How far one task has come.
#[derive(Clone, Copy, Debug)]
struct TaskProgress {
    state: TaskState,
    /// Its position in the round, while the set is published.
    position: u32,
    /// Which of the set's messages it came in.
    message: u32,
}

#[derive(Debug)]
pub(super) struct TaskSet {
    pub(super) query: QueryId,
    pub(super) session: SessionId,
    /// What must be in the store before its round can be. The first is its plan.
    pub(super) contents: Arc<[Digest]>,
    pub(super) gang: Option<HostGang>,
    /// For keyed readers, in place of tasks.
    pub(super) readers: Option<Keep>,
    /// What its tasks count for in the backlog.
    pub(super) backlog_bytes: usize,
    state: SetState,
    /// What the round takes without any task, and at most with those that are queued.
    shared_len: u64,
    round_len: u64,
    tasks: Vec<HostTask>,
    progress: Vec<TaskProgress>,
    /// How many tasks of each of its messages have not ended.
    outstanding: Vec<usize>,
    queued: usize,
    holding: usize,
}

impl TaskSet {
    pub(super) fn new(
        query: QueryId,
        session: SessionId,
        contents: Arc<[Digest]>,
        shared_len: u64,
    ) -> Self {
        Self {
            query,
            session,
            contents,
            gang: None,
            readers: None,
            backlog_bytes: 0,
            state: SetState::Assembling,
            shared_len,
            round_len: shared_len,
            tasks: Vec::new(),
            progress: Vec::new(),
            outstanding: Vec::new(),
            queued: 0,
            holding: 0,
        }
    }

    pub(super) fn state(&self) -> SetState {
        self.state
    }

    pub(super) fn round_len(&self) -> u64 {
        self.round_len
    }

    /// What its queued tasks add to its round.
    pub(super) fn tasks_len(&self) -> u64 {
        self.round_len - self.shared_len
    }

    pub(super) fn tasks(&self) -> &[HostTask] {
        &self.tasks
    }

    pub(super) fn task_states(&self) -> impl Iterator<Item = (usize, TaskState)> {
        self.progress.iter().map(|task| task.state).enumerate()
    }

    pub(super) fn task_state(&self, index: usize) -> TaskState {
        self.progress[index].state
    }

    pub(super) fn queued(&self) -> usize {
        self.queued
    }

    /// How many workers its tasks hold, in their inboxes or set aside.
    pub(super) fn holding(&self) -> usize {
        self.holding
    }

    /// How many of the tasks that came in one message with this one have not ended.
    pub(super) fn outstanding_with(&self, index: usize) -> usize {
        self.outstanding[self.progress[index].message as usize]
    }

    /// The round that a task is in and its position there, while the set is published.
    pub(super) fn claim(&self, index: usize) -> Option<(EntryRef, u32)> {
        match self.state {
            SetState::Published(round) => Some((round, self.progress[index].position)),
            _ => None,
        }
    }

    /// The tasks that the next round carries, in their order there.
    pub(super) fn queued_views(&self) -> impl Iterator<Item = TaskView<'_>> {
        let tasks = self.tasks.iter().zip(&self.progress);
        let queued = tasks.filter(|(_, progress)| progress.state == TaskState::Queued);
        queued.map(|(task, _)| task.view())
    }

    pub(super) fn set_takers(&mut self, index: usize, takers: Takers) {
        self.tasks[index].takers = takers;
    }

    pub(super) fn set_task_state(&mut self, index: usize, state: TaskState) {
        let task = &mut self.progress[index];
        match std::mem::replace(&mut task.state, state) {
            TaskState::Queued => self.queued -= 1,
            TaskState::SetAside(_) | TaskState::Assigned => self.holding -= 1,
            TaskState::Ended => unreachable!("a task ends once"),
        }
        match state {
            TaskState::Queued => self.queued += 1,
            TaskState::SetAside(_) | TaskState::Assigned => self.holding += 1,
            TaskState::Ended => self.outstanding[task.message as usize] -= 1,
        }
    }
}

/// All the task sets, and what their states mean for the room in the store.
///
/// Indexing panics for what is not there: every other part forgets a set before it is removed from
/// here, so that would be a bug in the scheduler, and never a peer's doing.
#[derive(Debug, Default)]
pub(super) struct TaskSets {
    by_id: FxHashMap<SetId, Box<TaskSet>>,
    last_id: SetId,
    /// The length of each round that is still to be published, whether or not its set asks yet.
    rounds: Needs,
    awaiting: BTreeSet<(Digest, SetId)>,
}

impl TaskSets {
    pub(super) fn get(&self, id: SetId) -> Option<&TaskSet> {
        self.by_id.get(&id).map(Box::as_ref)
    }

    pub(super) fn task(&self, task: TaskRef) -> &HostTask {
        &self[task.set].tasks[task.index]
    }

    /// Whether a task is queued. Its set may be gone.
    pub(super) fn is_queued(&self, task: TaskRef) -> bool {
        self.get(task.set)
            .is_some_and(|set| set.task_state(task.index) == TaskState::Queued)
    }

    /// The id that was given out last.
    pub(super) fn last_id(&self) -> SetId {
        self.last_id
    }

    pub(super) fn queued_tasks(&self) -> usize {
        self.by_id.values().map(|set| set.queued).sum()
    }

    /// At least the largest round that a set before `place` has yet to publish.
    pub(super) fn largest_round_before(&self, place: SetId) -> Option<u64> {
        self.rounds.before(place).next().map(|(_, len)| len)
    }

    /// A set that is waiting for this content.
    pub(super) fn first_awaiting(&self, digest: Digest) -> Option<SetId> {
        let mut sets = self.awaiting.range((digest, 0)..=(digest, SetId::MAX));
        sets.next().map(|(_, id)| *id)
    }

    pub(super) fn insert(&mut self, set: TaskSet) -> SetId {
        self.last_id += 1;
        self.by_id.insert(self.last_id, Box::new(set));
        self.last_id
    }

    /// The set must be halted.
    pub(super) fn remove(&mut self, id: SetId) -> Box<TaskSet> {
        self.by_id.remove(&id).expect("the set is open")
    }

    /// Appends the tasks of one message to a set that is not published.
    pub(super) fn extend(&mut self, id: SetId, tasks: Vec<HostTask>) {
        let set = self.by_id.get_mut(&id).expect("the set is open");
        let round_len = set.round_len + added_len(&tasks);
        if set.state.expects_room() {
            self.rounds.remove(id, set.round_len);
            self.rounds.insert(id, round_len);
        }
        set.round_len = round_len;

        let progress = TaskProgress {
            state: TaskState::Queued,
            position: 0,
            message: set.outstanding.len() as u32,
        };
        set.progress.resize(set.tasks.len() + tasks.len(), progress);
        set.outstanding.push(tasks.len());
        set.queued += tasks.len();
        if set.tasks.is_empty() {
            set.tasks = tasks;
        } else {
            set.tasks.extend(tasks);
        }
    }

    /// Moves a set on, and tells the cache what it now needs or holds. Returns the state before.
    pub(super) fn set_state(
        &mut self,
        id: SetId,
        state: SetState,
        cache: &mut Cache<impl Room>,
    ) -> SetState {
        let set = self.by_id.get_mut(&id).expect("the set is open");
        let before = std::mem::replace(&mut set.state, state);

        match before {
            SetState::AwaitingContent(digest) => {
                self.awaiting.remove(&(digest, id));
                cache.unpin(&set.contents);
            }
            SetState::Published(_) => {
                cache.unpin(&set.contents);
                if state.expects_room() {
                    set.round_len = set.shared_len + tasks_len(set.queued_views()) as u64;
                }
            }
            _ => {}
        }
        match state {
            SetState::AwaitingContent(digest) => {
                self.awaiting.insert((digest, id));
                cache.pin(&set.contents);
            }
            SetState::Published(_) => {
                cache.pin(&set.contents);
                let queued = set
                    .progress
                    .iter_mut()
                    .filter(|it| it.state == TaskState::Queued);
                for (position, task) in (0..).zip(queued) {
                    task.position = position;
                }
            }
            _ => {}
        }

        match (before.expects_room(), state.expects_room()) {
            (false, true) => {
                self.rounds.insert(id, set.round_len);
                cache.add_waiter(&set.contents, id);
            }
            (true, false) => {
                self.rounds.remove(id, set.round_len);
                cache.remove_waiter(&set.contents, id);
            }
            _ => {}
        }
        before
    }
}

impl Index<SetId> for TaskSets {
    type Output = TaskSet;

    fn index(&self, id: SetId) -> &TaskSet {
        &self.by_id[&id]
    }
}

impl IndexMut<SetId> for TaskSets {
    fn index_mut(&mut self, id: SetId) -> &mut TaskSet {
        self.by_id.get_mut(&id).expect("the set is open")
    }
}
