//! Building a plan.

use std::mem::MaybeUninit;
use std::sync::Mutex;

use plancast::{Broadcast, Edge, Plan, StageId};

use crate::args::{array, give, invalid, plancast_bytes};
use crate::status::{call, plancast_status};
use crate::table::{self, Kind, plancast_handle};

/// An immutable graph of stages. Hosts keep their copy until it is released, so that running it
/// again sends only the round.
pub type plancast_plan = plancast_handle;

pub(crate) struct PlanObject {
    pub(crate) plan: Plan,
    /// C has no builder, so these are named once the plan is built, and given to each round.
    pub(crate) broadcasts: Mutex<Vec<(StageId, Broadcast)>>,
}

impl Kind for PlanObject {
    const NAME: &'static str = "a plan";
}

/// Rows flow while both stages run, so they start together.
pub const PLANCAST_EDGE_STREAMING: u32 = 0;
/// The consumer takes in everything before it goes on, but they still start together.
pub const PLANCAST_EDGE_PIPELINE_BREAKER: u32 = 1;
/// In a staged round, the consumer starts once the producer has succeeded.
pub const PLANCAST_EDGE_MATERIALIZED: u32 = 2;

/// Says that one stage feeds another.
#[repr(C)]
pub struct plancast_edge {
    from: u32,
    to: u32,
    /// A PLANCAST_EDGE_ value.
    kind: u32,
}

/// Copies a section that all stages share, and the stages, into a plan. A stage's number is its
/// position in `stages`. Only staged rounds need edges.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_plan_build(
    common: plancast_bytes,
    stages: *const plancast_bytes,
    stage_count: usize,
    edges: *const plancast_edge,
    edge_count: usize,
    plan: Option<&mut MaybeUninit<plancast_plan>>,
) -> plancast_status {
    call(|| {
        // SAFETY: the header's contract.
        let stages = unsafe { array(stages, stage_count, "stages") }?;
        // SAFETY: the header's contract.
        let edges = unsafe { array(edges, edge_count, "edges") }?;

        let mut builder = Plan::builder();
        builder.common(common.get("common")?)?;
        for stage in stages {
            builder.stage(stage.get("stages")?)?;
        }

        for edge in edges {
            let kind = match edge.kind {
                PLANCAST_EDGE_STREAMING => Edge::Streaming,
                PLANCAST_EDGE_PIPELINE_BREAKER => Edge::PipelineBreaker,
                PLANCAST_EDGE_MATERIALIZED => Edge::Materialized,
                other => return Err(invalid(format!("{other} is not a PLANCAST_EDGE_ value"))),
            };
            builder.edge(StageId(edge.from), StageId(edge.to), kind);
        }

        give(plan, || {
            table::insert(PlanObject {
                plan: builder.build()?,
                broadcasts: Mutex::default(),
            })
        })
    })
}
