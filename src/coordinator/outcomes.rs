//! What a query gives back.

use std::time::Duration;

use rkyv::Archived;

use super::host::Host;
use crate::plan::{Buffer, Tag};
use crate::{Payload, Result, Schema, StageId};

/// What a successful query returned.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Outcomes {
    /// Every task, by stage and then index.
    pub tasks: Vec<Outcome>,
    /// Every group that ran, in the order of their lowest stages. Unstaged, there is one.
    pub groups: Vec<GroupTiming>,
    /// What passed along each materialized edge whose consumer started, in the order of the edges'
    /// stages. [Kept outputs](crate::KeptOutputs) tell their own sizes.
    pub edges: Vec<EdgeSizes>,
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
    /// How many times it had been tried before.
    pub attempt: u32,
    /// A typed value again, aligned as its view needs.
    pub(super) typed: Option<Box<(Tag, Buffer)>>,
}

impl Outcome {
    /// What it returned, as a checked `T`.
    ///
    /// # Errors
    /// As for [`Payload::get`].
    pub fn get<T: Schema>(&self) -> Result<&Archived<T>> {
        self.payload().get::<T>()
    }

    /// What it returned, together with its type or name.
    pub fn payload(&self) -> Payload<'_> {
        match self.typed.as_deref() {
            Some((tag, bytes)) => Payload { bytes, tag: *tag },
            None => Payload {
                bytes: &self.data,
                tag: Tag::OPAQUE,
            },
        }
    }

    pub(super) fn set_data(&mut self, data: Vec<u8>, tag: Tag) {
        if tag != Tag::OPAQUE {
            let mut aligned = Buffer::with_capacity(data.len());
            aligned.extend_from_slice(&data);
            self.typed = Some(Box::new((tag, aligned)));
        }
        self.data = data;
    }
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

/// What all the tasks of one stage wrote for another.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EdgeSizes {
    /// The producer.
    pub from: StageId,
    /// The consumer.
    pub to: StageId,
    /// By partition. A broadcast counts in each.
    pub partitions: Vec<PartitionSize>,
}

/// How much a partition holds.
///
/// A worker of the first release tells only the size of its file. Its batches are then not counted,
/// and each adds 12 to the bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PartitionSize {
    /// The sum of its batches' lengths.
    pub bytes: u64,
    /// How many batches there are.
    pub batches: u64,
}
