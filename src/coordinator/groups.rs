//! Which stages start together, and in what order.

use std::collections::BTreeSet;

use crate::error::error;
use crate::{Edge, Result, StageId};

/// Groups are numbered in the order of their lowest stages, so the graph does not depend on the
/// order of the edges.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Groups {
    /// Each group's stages, in order.
    pub(super) stages: Vec<Vec<StageId>>,
    /// Producer and consumer group of each barrier.
    pub(super) barriers: BTreeSet<(usize, usize)>,
    /// Producer and consumer stage of each materialized edge.
    pub(super) materialized: BTreeSet<(StageId, StageId)>,
}

impl Groups {
    /// Everything at once.
    pub(super) fn unstaged(placed: Vec<StageId>) -> Self {
        Self {
            stages: Vec::from_iter((!placed.is_empty()).then_some(placed)),
            ..Self::default()
        }
    }

    /// `placed` is sorted. Edges that touch other stages do not count.
    pub(super) fn staged(placed: &[StageId], edges: &[(StageId, StageId, Edge)]) -> Result<Self> {
        let position = |stage: StageId| placed.binary_search(&stage).ok();
        let mut groups = Self::default();
        let mut neighbours = vec![Vec::new(); placed.len()];
        for &(from, to, kind) in edges {
            match (position(from), position(to), kind) {
                (Some(_), Some(_), Edge::Materialized) => {
                    groups.materialized.insert((from, to));
                }
                (None, Some(_), Edge::Materialized) => {
                    return Err(error!(
                        InvalidInput,
                        "stage {to} reads the mailboxes of stage {from}, which is not placed"
                    ));
                }
                (Some(a), Some(b), _) => {
                    neighbours[a].push(b);
                    neighbours[b].push(a);
                }
                _ => {}
            }
        }

        let mut group_of = vec![None; placed.len()];
        for first in 0..placed.len() {
            let (mut reached, mut members) = (vec![first], Vec::new());
            while let Some(stage) = reached.pop() {
                if group_of[stage].is_none() {
                    group_of[stage] = Some(groups.stages.len());
                    members.push(placed[stage]);
                    reached.extend(&neighbours[stage]);
                }
            }
            members.sort_unstable();
            groups
                .stages
                .extend((!members.is_empty()).then_some(members));
        }

        for &(from, to) in &groups.materialized {
            let [producer, consumer] =
                [from, to].map(|stage| position(stage).and_then(|at| group_of[at]).unwrap_or(0));
            if producer == consumer {
                return Err(error!(
                    InvalidInput,
                    "the edge from stage {from} to stage {to} is materialized, but they must run together, in \
                     the group of stages {}; make it streaming, or materialize the edges that join them",
                    list(&groups.stages[producer])
                ));
            }
            groups.barriers.insert((producer, consumer));
        }
        groups.refuse_cycle().map(|()| groups)
    }

    pub(super) fn consumers(&self, group: usize) -> impl Iterator<Item = usize> {
        self.barriers
            .range((group, 0)..(group + 1, 0))
            .map(|(_, consumer)| *consumer)
    }

    /// For each group, how many others it waits for.
    pub(super) fn producer_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.stages.len()];
        self.barriers
            .iter()
            .for_each(|(_, consumer)| counts[*consumer] += 1);
        counts
    }

    fn refuse_cycle(&self) -> Result<()> {
        let mut waits = self.producer_counts();
        let mut ready: Vec<_> = (0..waits.len())
            .filter(|group| waits[*group] == 0)
            .collect();
        while let Some(group) = ready.pop() {
            for consumer in self.consumers(group) {
                waits[consumer] -= 1;
                ready.extend((waits[consumer] == 0).then_some(consumer));
            }
        }
        let Some(mut group) = waits.iter().position(|count| *count != 0) else {
            return Ok(());
        };
        // Every stuck group waits for a stuck one, so walking back from it ends up in a cycle.
        let mut stuck_behind = vec![0; waits.len()];
        for &(producer, consumer) in self
            .barriers
            .iter()
            .filter(|(producer, _)| waits[*producer] != 0)
        {
            stuck_behind[consumer] = producer;
        }
        (0..waits.len()).for_each(|_| group = stuck_behind[group]);
        let cycle = std::iter::successors(Some(group), |at| {
            Some(stuck_behind[*at]).filter(|next| *next != group)
        });
        let mut stages: Vec<_> = cycle
            .flat_map(|group| self.stages[group].iter().copied())
            .collect();
        stages.sort_unstable();
        Err(error!(
            InvalidInput,
            "stages {} wait for each other through materialized edges; make one of those streaming",
            list(&stages)
        ))
    }
}

fn list(stages: &[StageId]) -> String {
    stages
        .iter()
        .map(StageId::to_string)
        .collect::<Vec<_>>()
        .join(", ")
}

#[cfg(test)]
mod tests {
    use super::Edge::{Materialized, PipelineBreaker, Streaming};
    use super::*;

    fn groups(stages: u32, edges: &[(u32, u32, Edge)]) -> Result<Groups> {
        let edges: Vec<_> = edges
            .iter()
            .map(|&(from, to, kind)| (StageId(from), StageId(to), kind))
            .collect();
        Groups::staged(&Vec::from_iter((0..stages).map(StageId)), &edges)
    }

    #[test]
    fn the_graph_does_not_depend_on_the_order_of_edges() {
        let mut edges = [
            (4, 0, Streaming),
            (1, 4, Materialized),
            (3, 1, PipelineBreaker),
            (2, 0, Materialized),
        ];
        let forward = groups(5, &edges).unwrap();
        assert_eq!(
            Vec::from_iter(forward.stages.iter().map(|stages| list(stages))),
            ["0, 4", "1, 3", "2"]
        );
        assert_eq!(forward.barriers, [(1, 0), (2, 0)].into());
        edges.reverse();
        assert_eq!(groups(5, &edges).unwrap(), forward);
    }

    #[test]
    fn a_materialized_edge_inside_a_group_is_refused_by_name() {
        let error = groups(
            3,
            &[(0, 1, Streaming), (1, 2, Streaming), (0, 2, Materialized)],
        )
        .unwrap_err();
        assert!(
            error.to_string().contains("from stage 0 to stage 2"),
            "{error}"
        );
    }

    #[test]
    fn a_cycle_is_refused_naming_only_its_own_stages() {
        let edges = [
            (1, 2, Materialized),
            (2, 3, Streaming),
            (3, 1, Materialized),
            (3, 0, Materialized),
            (4, 1, Materialized),
        ];
        let error = groups(5, &edges).unwrap_err();
        assert!(
            error.to_string().starts_with("stages 1, 2, 3 wait"),
            "{error}"
        );
    }
}
