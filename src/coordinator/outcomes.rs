//! What a query that has succeeded gives back.

use std::time::Duration;

use crate::{Host, StageId};

/// What a successful query returned.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Outcomes {
    /// Every task, by stage and then index.
    pub tasks: Vec<Outcome>,
    /// Every group that ran, in the order of their lowest stages. Unstaged, there is one.
    pub groups: Vec<GroupTiming>,
}

/// One task's success.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// Its stage.
    pub stage: StageId,
    /// Its position among the stage's tasks.
    pub index: u32,
    /// Its host, or `None` in the coordinator.
    pub host: Option<Host>,
    /// Its worker's id, or `None` in the coordinator.
    pub worker: Option<u32>,
    /// False if the query was [finished](crate::Query::finish) before the task began.
    pub ran: bool,
    /// What it returned.
    pub data: Vec<u8>,
}

/// When one group ran, as the coordinator saw it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GroupTiming {
    /// Its stages.
    pub stages: Vec<StageId>,
    /// From the dispatch to its start.
    pub started: Duration,
    /// From the dispatch to its completion.
    pub finished: Duration,
}
