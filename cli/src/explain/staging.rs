//! Which Motions become barriers when a plan is run in stages.

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};

use super::{Edge, Placement, Statement};

/// A statement's slices in groups, with a materialized edge wherever rows pass from one group to another.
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
    /// Materializes every redistribute Motion that can be: one whose sender is on the segments, and whose ends are
    /// not held together by streaming Motions, shared scans or a cycle among groups.
    ///
    /// A shared scan between two rounds joins nothing, since rounds already run one after the other.
    pub fn staging(&self) -> Staging {
        let position = |number| {
            self.position(number)
                .expect("edges and shared scans join slices of their statement")
        };
        let mut graph = DiGraph::<(), ()>::new();
        self.slices.iter().for_each(|_| _ = graph.add_node(()));
        let mut link = |from, to| _ = graph.add_edge(NodeIndex::new(from), NodeIndex::new(to), ());

        // Slices that must run together are linked both ways and a barrier one way. The groups are then the strongly
        // connected components, which also swallow any cycle of barriers.
        for Edge {
            sender,
            receiver,
            kind,
            ..
        } in &self.edges
        {
            let (from, to) = (position(*sender), position(*receiver));
            link(from, to);
            if !kind.ends_with("redistribute")
                || self.slices[from].placement == Placement::Coordinator
            {
                link(to, from);
            }
        }
        for scan in &self.shared_scans {
            let (from, to) = (position(scan.producer), position(scan.consumer));
            if self.slices[from].round == self.slices[to].round {
                link(from, to);
                link(to, from);
            }
        }

        let mut group_of = vec![0; self.slices.len()];
        let mut earliest_wave = vec![0; self.slices.len()];
        let mut groups = Vec::new();
        // Components come consumers first.
        for mut members in kosaraju_scc(&graph).into_iter().rev() {
            members.sort();
            let wave = members
                .iter()
                .map(|member| earliest_wave[member.index()])
                .max()
                .unwrap_or(0);
            for &member in &members {
                group_of[member.index()] = groups.len();
                for next in graph.neighbors(member) {
                    earliest_wave[next.index()] = earliest_wave[next.index()].max(wave + 1);
                }
            }
            let stages = members
                .iter()
                .map(|member| self.slices[member.index()].number)
                .collect();
            groups.push(Group {
                round: self.slices[members[0].index()].round,
                wave,
                stages,
            });
        }
        groups.sort();
        let crosses =
            |edge: &Edge| group_of[position(edge.sender)] != group_of[position(edge.receiver)];
        Staging {
            materialized: self.edges.iter().map(crosses).collect(),
            groups,
        }
    }
}
