//! A batch: what of one query goes into the store as one round.
//!
//! It is either the round of the keyed readers, or tasks that arrived one after the other, no more
//! than the store has slots. It is in the store only while some of its tasks are in inboxes.
//!
//! ```text
//!            its worker is free, and its round is published
//! Queued ─────────────────────────────────────────────────▶ Assigned ──▶ Ended
//!   │  ▲          the worker died before it took the task       │          ▲
//!   │  └────────────────────────────────────────────────────────┘          │
//!   └──────────────────────── the query finishes early ────────────────────┘
//! ```

use bytes::Bytes;

use super::board::Takers;
use super::ids::QueryId;
use crate::error::TaskName;
use crate::plan::{Digest, TaskView, tasks_len};
use crate::store::EntryRef;
use crate::wire::message::{self, Blob};
use crate::{Keep, StageId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TaskState {
    Queued,
    Assigned,
    Ended,
}

/// Where a task is in the store.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Claim {
    pub(crate) round: EntryRef,
    pub(crate) position: u32,
}

#[derive(Debug)]
pub(crate) struct HostTask {
    /// The id of the first task of the message that it came in, and its own.
    pub(crate) part: u32,
    pub(crate) id: u32,
    pub(crate) spec: message::Task,
    pub(crate) lists: Vec<Bytes>,
    pub(crate) takers: Takers,
    pub(crate) state: TaskState,
    pub(crate) claim: Option<Claim>,
}

impl HostTask {
    pub(crate) fn view(&self) -> TaskView<'_> {
        TaskView {
            stage: StageId(self.spec.stage),
            index: self.spec.index,
            attempt: self.spec.attempt,
            bytes: self.spec.bytes.as_ref().map(Blob::get).unwrap_or_default(),
            inputs: &self.spec.inputs,
            lists: self.lists.iter().map(|list| &list[..]).collect(),
        }
    }

    pub(crate) fn name(&self, worker: Option<u32>) -> TaskName {
        TaskName {
            stage: self.spec.stage,
            index: self.spec.index,
            worker,
        }
    }

    fn is_unpublished(&self) -> bool {
        self.state == TaskState::Queued && self.claim.is_none()
    }
}

#[derive(Debug)]
pub(crate) struct Batch {
    pub(crate) query: QueryId,
    pub(crate) digest: Digest,
    /// For keyed readers, in place of tasks.
    pub(crate) readers: Option<Keep>,
    /// The round's encoded `Locations`.
    pub(crate) locations: Bytes,
    /// What the round takes without any task.
    pub(crate) shared_len: usize,
    /// The length of the round that it has yet to publish.
    pub(crate) need: Option<u64>,
    tasks: Vec<HostTask>,
    queued: usize,
    assigned: usize,
    rounds: Vec<EntryRef>,
}

impl Batch {
    pub(crate) fn new(query: QueryId, digest: Digest, locations: Bytes, shared_len: usize) -> Self {
        Self {
            query,
            digest,
            readers: None,
            locations,
            shared_len,
            need: None,
            tasks: Vec::new(),
            queued: 0,
            assigned: 0,
            rounds: Vec::new(),
        }
    }

    pub(crate) fn tasks(&self) -> &[HostTask] {
        &self.tasks
    }

    pub(crate) fn queued(&self) -> usize {
        self.queued
    }

    pub(crate) fn assigned(&self) -> usize {
        self.assigned
    }

    /// Whether it has entries in the store, which hold its plan.
    pub(crate) fn is_published(&self) -> bool {
        !self.rounds.is_empty()
    }

    /// Appends queued tasks, and returns the length of the round with them.
    pub(crate) fn extend(&mut self, tasks: Vec<HostTask>) -> u64 {
        let before = self.need.unwrap_or(self.shared_len as u64);
        let added = tasks_len(tasks.iter().map(HostTask::view));
        self.queued += tasks.len();

        if self.tasks.is_empty() {
            self.tasks = tasks;
        } else {
            self.tasks.extend(tasks);
        }
        before + added as u64
    }

    /// The tasks that the next round carries, in their order there.
    pub(crate) fn unpublished(&self) -> impl Iterator<Item = TaskView<'_>> {
        let tasks = self.tasks.iter().filter(|task| task.is_unpublished());
        tasks.map(HostTask::view)
    }

    /// The length of that round.
    pub(crate) fn unpublished_len(&self) -> u64 {
        (self.shared_len + tasks_len(self.unpublished())) as u64
    }

    /// Records that [those tasks](Self::unpublished) are in `round` now.
    pub(crate) fn on_published(&mut self, round: EntryRef) {
        let tasks = self.tasks.iter_mut().filter(|task| task.is_unpublished());
        for (position, task) in (0..).zip(tasks) {
            task.claim = Some(Claim { round, position });
        }
        self.rounds.push(round);
    }

    /// Gives up its entries, for the caller to close.
    pub(crate) fn unpublish(&mut self) -> Vec<EntryRef> {
        if self.queued != 0 {
            for task in &mut self.tasks {
                task.claim = None;
            }
        }
        std::mem::take(&mut self.rounds)
    }

    pub(crate) fn set_state(&mut self, index: usize, state: TaskState) {
        match std::mem::replace(&mut self.tasks[index].state, state) {
            TaskState::Queued => self.queued -= 1,
            TaskState::Assigned => self.assigned -= 1,
            TaskState::Ended => unreachable!("a task ends once"),
        }
        match state {
            TaskState::Queued => self.queued += 1,
            TaskState::Assigned => self.assigned += 1,
            TaskState::Ended => {}
        }
    }
}
