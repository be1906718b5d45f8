//! Which Motions become barriers when a plan is run in stages.

use plancast::{Edge, Plan, StageId};

use super::model::{Placement, Statement};

/// A statement's slices in groups, with a materialized edge wherever rows pass from one group to
/// another.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Staging {
    /// For each of [`Statement::edges`], whether it is materialized. The others stream.
    pub materialized: Vec<bool>,
    /// By round, wave and lowest slice, so a group follows all that it waits for.
    pub groups: Vec<Group>,
}

/// Slices that start together.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
pub struct Group {
    pub round: usize,
    /// The most barriers on a path to this group within its round.
    pub wave: usize,
    /// Slice numbers, ascending.
    pub stages: Vec<u32>,
}

impl Statement {
    /// Materializes every redistribute Motion that can be: one whose sender is on the segments, and
    /// whose ends are not held together by streaming Motions, shared scans or a cycle among groups.
    pub fn staging(&self) -> Staging {
        let wanted = self.edges.iter().map(|edge| {
            let sender = self.slice(self.stage(edge.sender));
            edge.kind.ends_with("redistribute") && sender.placement != Placement::Coordinator
        });
        let found = self
            .find_groups(&wanted.collect::<Vec<_>>())
            .expect("a statement's edges join its own slices");

        let mut group_of = vec![0; self.slices.len()];
        let mut groups = Vec::new();
        for (number, group) in found.iter().enumerate() {
            for stage in &group.stages {
                group_of[stage.0 as usize] = number;
            }
            groups.push(Group {
                round: self.slice(group.stages[0]).round,
                wave: group.wave,
                stages: self.numbers(&group.stages),
            });
        }
        groups.sort();

        let group = |slice| group_of[self.stage(slice).0 as usize];
        let materialized = self
            .edges
            .iter()
            .map(|edge| group(edge.sender) != group(edge.receiver))
            .collect();
        Staging {
            materialized,
            groups,
        }
    }

    /// The edges of the statement as a plan, given for each Motion whether it is materialized.
    pub fn plan_edges(&self, materialized: &[bool]) -> Vec<(StageId, StageId, Edge)> {
        let mut edges = Vec::new();
        for (motion, &is_materialized) in self.edges.iter().zip(materialized) {
            let kind = if is_materialized {
                Edge::Materialized
            } else {
                Edge::Streaming
            };
            edges.push((self.stage(motion.sender), self.stage(motion.receiver), kind));
        }

        // A shared scan between two rounds joins nothing, since rounds run one after the other.
        for scan in &self.shared_scans {
            let from = self.stage(scan.producer);
            let to = self.stage(scan.consumer);
            if self.slice(from).round == self.slice(to).round {
                edges.push((from, to, Edge::PipelineBreaker));
            }
        }
        edges
    }

    /// Asks the library, through a plan that has the statement's shape and nothing else.
    fn find_groups(&self, materialized: &[bool]) -> plancast::Result<Vec<plancast::Group>> {
        let mut plan = Plan::builder();
        for _ in &self.slices {
            plan.stage("")?;
        }
        for (from, to, kind) in self.plan_edges(materialized) {
            plan.edge(from, to, kind);
        }
        plan.build()?.view().groups()
    }
}
