//! What a plan asks of a dispatcher.

use plancast::StageId;
use serde::Serialize;

/// One statement's plan.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Statement {
    /// By number, slice 0 first. Numbers may have gaps.
    pub slices: Vec<Slice>,
    /// By sender. A slice sends on at most one edge, to a slice of its own round.
    pub edges: Vec<Edge>,
    /// Shared scans that are read outside the slice that fills them.
    pub shared_scans: Vec<SharedScan>,
    /// Distinct InitPlans, those without a slice of their own included.
    pub initplans: usize,
    /// One for each InitPlan with a slice of its own, and the last for the main plan.
    pub rounds: usize,
}

impl Statement {
    /// Where the slice with this number stands in `slices`.
    pub fn position(&self, number: u32) -> Option<usize> {
        self.slices
            .binary_search_by_key(&number, |slice| slice.number)
            .ok()
    }

    /// The id in a plan of the slice with this number. It is its position, since ids have no gaps.
    pub fn stage(&self, number: u32) -> StageId {
        let position = self.position(number);
        StageId(position.expect("a statement names its own slices") as u32)
    }

    /// The inverse of [`stage`](Self::stage).
    pub fn slice(&self, stage: StageId) -> &Slice {
        &self.slices[stage.0 as usize]
    }

    /// The slice numbers of these stages.
    pub fn numbers(&self, stages: &[StageId]) -> Vec<u32> {
        stages.iter().map(|&id| self.slice(id).number).collect()
    }

    /// How many segments the cluster seems to have: as the widest slice, or else one for each host.
    pub fn segments(&self, hosts: u32) -> u32 {
        self.slices
            .iter()
            .map(|slice| slice.placement.segment_processes(0))
            .max()
            .filter(|&width| width > 1)
            .unwrap_or(hosts)
    }
}

/// The part of a plan that one set of processes runs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Slice {
    pub number: u32,
    pub placement: Placement,
    /// Counted from 0. A round starts once the one before it has finished.
    pub round: usize,
    /// In the order printed. A Motion is the first operator of the slice that sends on it.
    pub operators: Vec<Operator>,
}

/// Where a slice runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Placement {
    Coordinator,
    /// One process on one segment: a singleton reader or a direct dispatch.
    Singleton,
    /// This many processes, at least two. A parallel plan has several on each segment.
    Segments(u32),
    /// One process on each segment, where the plan does not say how many there are: DML that
    /// receives no Motion.
    AllSegments,
}

impl Placement {
    pub(super) fn on_segments(processes: u32) -> Self {
        if processes > 1 {
            Self::Segments(processes)
        } else {
            Self::Singleton
        }
    }

    /// The processes that the slice takes on the segments of a cluster that has `segments` of them.
    pub fn segment_processes(self, segments: u32) -> u32 {
        match self {
            Self::Coordinator => 0,
            Self::Singleton => 1,
            Self::Segments(processes) => processes,
            Self::AllSegments => segments,
        }
    }
}

/// A plan node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Operator {
    /// Such as `Seq Scan on orders`. This is the file's text: show it through
    /// [`printable`](crate::output::printable).
    pub name: String,
    /// 0 for the top operator of its slice.
    pub depth: usize,
}

/// A Motion.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Edge {
    pub sender: u32,
    pub receiver: u32,
    /// The words before `Motion`, in ASCII snake case: `gather`, `explicit_redistribute`,
    /// `broadcast_workers`.
    pub kind: String,
    pub senders: u32,
    pub receivers: u32,
}

/// Rows that one slice stores and another reads, with no Motion between them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct SharedScan {
    pub share: u32,
    pub producer: u32,
    pub consumer: u32,
}
