//! What a query gives back.

use std::sync::OnceLock;
use std::time::Duration;

use rkyv::Archived;

use super::host::Host;
use super::round::Place;
use crate::mailbox::records::Piece;
use crate::plan::{Buffer, Tag};
use crate::{Payload, Result, Schema, StageId};

/// What a successful query returned.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Outcomes {
    /// Every task, by stage and then index, but for those whose outcomes have been
    /// [taken](crate::Query::next_outcome).
    pub tasks: Vec<Outcome>,
    /// Every group that ran, in the order of their lowest stages. Unstaged, there is one.
    pub groups: Vec<GroupTiming>,
    /// What passed along each materialized edge whose consumer started, in the order of the edges'
    /// stages. [Kept outputs](crate::KeptOutputs) tell their own sizes.
    pub edges: Vec<EdgeSizes>,
}

/// One task's success.
#[derive(Clone)]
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
    /// The type of a value, and that value again, aligned as its view needs. The copy is made by the
    /// first to look, who does not hold the coordinator's lock.
    pub(super) typed: Option<Box<(Tag, OnceLock<Buffer>)>>,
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
            Some((tag, aligned)) => {
                let bytes = aligned.get_or_init(|| {
                    let mut aligned = Buffer::with_capacity(self.data.len());
                    aligned.extend_from_slice(&self.data);
                    aligned
                });
                Payload { bytes, tag: *tag }
            }
            None => Payload {
                bytes: &self.data,
                tag: Tag::OPAQUE,
            },
        }
    }

    /// The outcome of a task that has not run.
    pub(super) fn new(stage: StageId, index: u32, place: Place) -> Self {
        Self {
            stage,
            index,
            host: place.host(),
            worker: match place {
                Place::Worker(_, worker) => Some(worker),
                Place::Coordinator | Place::AnyOf(..) | Place::Pool(_) => None,
            },
            ran: false,
            data: Vec::new(),
            attempt: 0,
            typed: None,
        }
    }

    /// Moves its data to a copy of it.
    pub(super) fn take(&mut self) -> Self {
        Self {
            data: std::mem::take(&mut self.data),
            typed: self.typed.take(),
            ..*self
        }
    }

    pub(super) fn succeed(&mut self, data: Vec<u8>, tag: Tag) {
        self.ran = true;
        self.typed = (tag != Tag::OPAQUE).then(|| Box::new((tag, OnceLock::new())));
        self.data = data;
    }
}

/// Shows how long the data is, and not what it holds.
impl std::fmt::Debug for Outcome {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Outcome")
            .field("stage", &self.stage)
            .field("index", &self.index)
            .field("host", &self.host)
            .field("worker", &self.worker)
            .field("ran", &self.ran)
            .field("attempt", &self.attempt)
            .field("data_len", &self.data.len())
            .finish()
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PartitionSize {
    /// The sum of its batches' lengths.
    pub bytes: u64,
    /// How many batches there are.
    pub batches: u64,
}

impl PartitionSize {
    /// The sizes come from workers, so they may be anything.
    pub(super) fn add(&mut self, piece: &Piece) {
        self.bytes = self.bytes.saturating_add(piece.bytes);
        self.batches = self.batches.saturating_add(piece.batches);
    }
}
