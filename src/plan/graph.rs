//! A plan: stages, the edges between them, and a section common to all.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;

use super::envelope::{Buffer, Envelope, EnvelopeBuilder, damaged, encode_rows};
use super::groups::{Group, find_groups};
use super::payload::sealed::Encode;
use super::{Content, Payload, Private, Tag};
use crate::Result;
use crate::error::error;

// The envelope's sections.
const COMMON: usize = 0;
const EDGES: usize = 1;
const FIRST_STAGE: usize = 2;

/// A larger guess that is wrong would waste more than a right one saves.
const MAX_EXPECTED_BYTES: usize = 1 << 20;

thread_local! {
    /// A thread's plans tend to be alike, so the next begins with room for as much as the last.
    static LAST_PLAN_BYTES: Cell<usize> = const { Cell::new(0) };
}

/// A stage's number: its position among the plan's stages, from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StageId(pub u32);

impl fmt::Display for StageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl crate::Error {
    /// The stage of the task that failed, or that a query was still waiting for.
    pub fn stage(&self) -> Option<StageId> {
        self.task_name().map(|task| StageId(task.stage))
    }
}

/// How one stage feeds another. It matters only to staged dispatch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Edge {
    /// Rows flow while both stages run, so they start together.
    Streaming = 0,
    /// The consumer takes in everything before it goes on, but they still start together.
    PipelineBreaker = 1,
    /// The producer writes mailboxes, and the consumer starts once it has finished.
    Materialized = 2,
}

/// An immutable, serialized graph of stages. Clones share the bytes.
///
/// Keep it and it is a prepared plan: hosts hold their copy until the last clone is dropped, and
/// running it again sends only the round.
///
/// ```
/// use plancast::{Edge, Plan};
///
/// let mut plan = Plan::builder();
/// let scan = plan.stage("scan orders")?;
/// let join = plan.stage("hash join")?;
/// plan.edge(scan, join, Edge::Streaming);
/// let plan = plan.build()?;
/// assert_eq!(plan.view().stage(join)?.bytes(), b"hash join");
/// # Ok::<(), plancast::Error>(())
/// ```
#[derive(Clone)]
pub struct Plan(pub(crate) Arc<Serialized>);

pub(crate) struct Serialized {
    pub(crate) bytes: Buffer,
    #[cfg(feature = "dispatch")]
    pub(crate) sending: super::sending::SendingCache,
    #[cfg(feature = "dispatch")]
    pub(crate) broadcasts: super::StageBroadcasts,
}

impl Plan {
    /// Starts an empty plan.
    pub fn builder() -> PlanBuilder {
        let expected_len = LAST_PLAN_BYTES.get().min(MAX_EXPECTED_BYTES);
        PlanBuilder {
            envelope: EnvelopeBuilder::new(FIRST_STAGE, expected_len),
            edges: Vec::new(),
            #[cfg(feature = "dispatch")]
            broadcasts: super::StageBroadcasts::default(),
        }
    }

    /// A plan with no stages, whose common section is `content`. Readers get it back from
    /// [`View::bytes`](crate::View::bytes) or [`View::get`](crate::View::get).
    ///
    /// # Errors
    /// `InvalidInput` if a value cannot be serialized; `TooLarge` if it is too deep.
    pub fn new(content: &(impl Content + ?Sized)) -> Result<Self> {
        let mut plan = Self::builder();
        plan.common(content)?;
        plan.build()
    }

    /// The serialized size in bytes.
    pub fn size(&self) -> usize {
        self.0.bytes.len()
    }

    /// The plan as a reader sees it.
    pub fn view(&self) -> PlanView<'_> {
        PlanView(&self.0.bytes)
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan({} bytes)", self.size())
    }
}

impl Encode for Plan {
    fn lend_payload<R>(&self, _: Private, sink: impl FnOnce(Payload<'_>) -> R) -> Result<R> {
        Ok(sink(Payload {
            bytes: &self.0.bytes,
            tag: Tag::PLAN,
        }))
    }
}

/// Builds a [`Plan`], serializing each stage as it is added.
pub struct PlanBuilder {
    envelope: EnvelopeBuilder,
    edges: Vec<[u32; 3]>,
    #[cfg(feature = "dispatch")]
    broadcasts: super::StageBroadcasts,
}

impl PlanBuilder {
    /// Sets the section that every stage shares, such as a range table.
    ///
    /// # Errors
    /// `InvalidInput` if a value cannot be serialized; `TooLarge` if it is too deep.
    pub fn common(&mut self, content: &(impl Content + ?Sized)) -> Result<()> {
        self.envelope.set(COMMON, content)
    }

    /// Adds a stage.
    ///
    /// # Errors
    /// `InvalidInput` if a value cannot be serialized; `TooLarge` if it is too deep, or past 2³²
    /// stages.
    pub fn stage(&mut self, content: &(impl Content + ?Sized)) -> Result<StageId> {
        let id = u32::try_from(self.envelope.sections() - FIRST_STAGE)
            .map_err(|_| error!(TooLarge, "a plan holds at most 2^32 stages"))?;
        self.envelope.push(content)?;
        Ok(StageId(id))
    }

    /// Says that `from` feeds `to`.
    pub fn edge(&mut self, from: StageId, to: StageId, kind: Edge) {
        self.edges.push([from.0, to.0, kind as u32]);
    }

    /// Lets the tasks of `stage` [read](crate::Task::broadcast) `broadcast`, in every round of this
    /// plan. The plan keeps it alive, and is no larger for it.
    #[cfg(feature = "dispatch")]
    pub fn broadcast(&mut self, stage: StageId, broadcast: &super::Broadcast) {
        self.broadcasts.insert(stage, broadcast);
    }

    /// Seals the plan.
    ///
    /// # Errors
    /// `InvalidInput` if an edge or a broadcast names a stage that was not added.
    pub fn build(mut self) -> Result<Plan> {
        let stages = self.envelope.sections() - FIRST_STAGE;
        let dangling = self
            .edges
            .iter()
            .find(|&&[from, to, _]| from.max(to) as usize >= stages);
        if let Some([from, to, _]) = dangling {
            return Err(error!(
                InvalidInput,
                "an edge joins stages {from} and {to}, but the plan's stage count is {stages}"
            ));
        }

        #[cfg(feature = "dispatch")]
        if let Some((stage, _)) = self.broadcasts.iter().next_back()
            && stage.0 as usize >= stages
        {
            return Err(error!(
                InvalidInput,
                "a broadcast is named for stage {stage}, but the plan's stage count is {stages}"
            ));
        }

        self.envelope.set(EDGES, &encode_rows(self.edges))?;
        let bytes = self.envelope.finish();
        LAST_PLAN_BYTES.set(bytes.len());

        Ok(Plan(Arc::new(Serialized {
            #[cfg(feature = "dispatch")]
            sending: super::sending::SendingCache::new(bytes.len()),
            #[cfg(feature = "dispatch")]
            broadcasts: self.broadcasts,
            bytes,
        })))
    }
}

impl fmt::Debug for PlanBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PlanBuilder")
            .field("stages", &(self.envelope.sections() - FIRST_STAGE))
            .field("edges", &self.edges.len())
            .field("bytes", &self.envelope.size())
            .finish()
    }
}

/// A plan, read in place. Reaching one stage touches no other.
#[derive(Clone, Copy)]
pub struct PlanView<'a>(pub(crate) &'a [u8]);

impl<'a> PlanView<'a> {
    /// The section that every stage shares; empty if none was set.
    ///
    /// # Errors
    /// `Damaged` if the offset table is; `WrongVersion` for a newer format.
    #[inline]
    pub fn common(self) -> Result<Payload<'a>> {
        Envelope::open(self.0)?.section(COMMON)
    }

    /// How many stages there are.
    ///
    /// # Errors
    /// `Damaged` if the offset table is; `WrongVersion` for a newer format.
    #[inline]
    pub fn stage_count(self) -> Result<usize> {
        Envelope::open(self.0)?
            .sections()
            .checked_sub(FIRST_STAGE)
            .ok_or_else(damaged)
    }

    /// One stage.
    ///
    /// # Errors
    /// `NotFound`; otherwise as for [`common`](Self::common).
    #[inline]
    pub fn stage(self, id: StageId) -> Result<Payload<'a>> {
        let stages = self.stage_count()?;
        if id.0 as usize >= stages {
            return Err(error!(
                NotFound,
                "there is no stage {id}: the plan's stage count is {stages}"
            ));
        }

        Envelope::open(self.0)?.section(FIRST_STAGE + id.0 as usize)
    }

    /// Every edge, as producer, consumer and kind, in the order that they were added.
    ///
    /// # Errors
    /// `Damaged` if the offset table is; `WrongVersion` for a newer format.
    pub fn edges(self) -> Result<Vec<(StageId, StageId, Edge)>> {
        const KINDS: [Edge; 3] = [Edge::Streaming, Edge::PipelineBreaker, Edge::Materialized];
        let edge = |[from, to, kind]: [u32; 3]| {
            let kind = *KINDS.get(kind as usize).ok_or_else(damaged)?;
            Ok((StageId(from), StageId(to), kind))
        };
        Envelope::open(self.0)?.rows(EDGES)?.map(edge).collect()
    }

    /// The groups in which a staged round of all the stages would start, in the order of their
    /// lowest stages.
    ///
    /// Stages that stream to each other share a group. So do those that wait for each other
    /// through materialized edges. A staged round is refused if a materialized edge has both ends
    /// in one group, so this also shows which edges can be materialized.
    ///
    /// # Errors
    /// As for [`edges`](Self::edges).
    pub fn groups(self) -> Result<Vec<Group>> {
        let stages: Vec<_> = (0..self.stage_count()? as u32).map(StageId).collect();
        Ok(find_groups(&stages, &self.edges()?))
    }
}

impl fmt::Debug for PlanView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PlanView({} bytes)", self.0.len())
    }
}

#[test]
fn a_small_plan_after_a_large_one_keeps_no_spare_room() {
    let large = Plan::new(&vec![7_u8; MAX_EXPECTED_BYTES / 2]).unwrap();
    assert!(large.0.bytes.capacity() <= 2 * large.size());

    let small = Plan::new("select 42").unwrap();
    assert_eq!(small.0.bytes.capacity(), small.size());
    assert_eq!(small.view().common().unwrap().bytes(), b"select 42");
}
