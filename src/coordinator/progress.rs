//! What a query tells of itself while it runs.

use super::host::Host;
use crate::StageId;

/// How far a task has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TaskState {
    /// The stages that feed it have not finished, or no host of its pool has room for it yet.
    Waiting,
    /// It has been sent to its host. That can happen again, for another attempt or another host.
    Queued,
    /// A worker has taken it. Hosts tell of that every 100 ms, so a short task may skip this state.
    Running,
    /// It has ended.
    Done,
}

/// How many tasks of one stage on one host are in each [state](TaskState).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StageProgress {
    /// The stage.
    pub stage: StageId,
    /// The host. It is `None` for the coordinator, and for tasks of a pool that wait for a host.
    pub host: Option<Host>,
    /// Tasks that have not been sent.
    pub waiting: u32,
    /// Tasks that wait for a worker.
    pub queued: u32,
    /// Tasks that a worker has taken.
    pub running: u32,
    /// Tasks that have ended.
    pub done: u32,
}

/// A task has reached a new state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TaskEvent {
    /// Its stage.
    pub stage: StageId,
    /// Its position among the stage's tasks.
    pub index: u32,
    /// Its host, or `None` in the coordinator.
    pub host: Option<Host>,
    /// Its worker, once that is known.
    pub worker: Option<u32>,
    /// How many times it had been tried before.
    pub attempt: u32,
    /// The state.
    pub state: TaskState,
}
