//! Which stages start together, and in what order.

use super::{Edge, StageId};

/// Stages that must start together. [`PlanView::groups`](crate::PlanView::groups) finds them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Group {
    /// Its stages, in ascending order.
    pub stages: Vec<StageId>,
    /// The most materialized edges on a path of groups that leads to this one.
    pub wave: usize,
}

/// Divides `stages`, which are sorted, into groups, in the order of their lowest stages. So the
/// result does not depend on the order of the edges. Edges that touch other stages do not count.
///
/// A stage waits for those that feed it, and a streaming edge makes both ends wait for each other.
/// The groups are the strongly connected components of that relation.
pub(crate) fn find_groups(stages: &[StageId], edges: &[(StageId, StageId, Edge)]) -> Vec<Group> {
    let mut followers = vec![Vec::new(); stages.len()];
    let mut leaders = vec![Vec::new(); stages.len()];
    for (from, to, kind) in edges {
        let (Ok(from), Ok(to)) = (stages.binary_search(from), stages.binary_search(to)) else {
            continue;
        };
        followers[from].push(to);
        leaders[to].push(from);
        if *kind != Edge::Materialized {
            followers[to].push(from);
            leaders[from].push(to);
        }
    }

    // Kosaraju's second pass. It meets the components in dependency order, so a leader that has a
    // group already is either in the same one, or in one whose wave is final.
    let mut groups: Vec<Group> = Vec::new();
    let mut group_of: Vec<Option<usize>> = vec![None; stages.len()];
    for root in postorder(&followers).into_iter().rev() {
        if group_of[root].is_some() {
            continue;
        }

        let number = groups.len();
        let mut group = Group {
            stages: Vec::new(),
            wave: 0,
        };
        let mut reached = vec![root];
        while let Some(stage) = reached.pop() {
            match group_of[stage] {
                None => {
                    group_of[stage] = Some(number);
                    group.stages.push(stages[stage]);
                    reached.extend(&leaders[stage]);
                }
                Some(other) if other == number => {}
                Some(earlier) => group.wave = group.wave.max(groups[earlier].wave + 1),
            }
        }
        group.stages.sort_unstable();
        groups.push(group);
    }

    groups.sort_unstable_by_key(|group| group.stages[0]);
    groups
}

/// Every node, each after all that a depth-first search reached through it. The stack is on the
/// heap, as a plan can be a chain of any length.
fn postorder(successors: &[Vec<usize>]) -> Vec<usize> {
    let mut order = Vec::with_capacity(successors.len());
    let mut is_visited = vec![false; successors.len()];

    for root in 0..successors.len() {
        if is_visited[root] {
            continue;
        }
        is_visited[root] = true;

        let mut path = vec![(root, successors[root].iter())];
        while let Some((node, unexplored)) = path.last_mut() {
            match unexplored.find(|next| !is_visited[**next]) {
                Some(&next) => {
                    is_visited[next] = true;
                    path.push((next, successors[next].iter()));
                }
                None => {
                    order.push(*node);
                    path.pop();
                }
            }
        }
    }
    order
}

#[cfg(test)]
mod tests {
    use super::Edge::{Materialized, PipelineBreaker, Streaming};
    use super::*;

    fn groups(count: u32, edges: &[(u32, u32, Edge)]) -> Vec<(Vec<u32>, usize)> {
        let stages: Vec<_> = (0..count).map(StageId).collect();
        let edges: Vec<_> = edges
            .iter()
            .map(|&(from, to, kind)| (StageId(from), StageId(to), kind))
            .collect();

        find_groups(&stages, &edges)
            .into_iter()
            .map(|group| (group.stages.iter().map(|id| id.0).collect(), group.wave))
            .collect()
    }

    #[test]
    fn the_groups_do_not_depend_on_the_order_of_edges() {
        let mut edges = [
            (4, 0, Streaming),
            (1, 4, Materialized),
            (3, 1, PipelineBreaker),
            (2, 0, Materialized),
            (2, 3, Materialized),
        ];
        let expected = [(vec![0, 4], 2), (vec![1, 3], 1), (vec![2], 0)];
        assert_eq!(groups(5, &edges), expected);

        edges.reverse();
        assert_eq!(groups(5, &edges), expected);
    }

    #[test]
    fn stages_that_wait_for_each_other_share_a_group() {
        let edges = [
            (1, 2, Materialized),
            (2, 3, Streaming),
            (3, 1, Materialized),
            (3, 0, Materialized),
        ];
        assert_eq!(groups(4, &edges), [(vec![0], 1), (vec![1, 2, 3], 0)]);
    }

    #[test]
    fn a_long_chain_needs_no_deep_stack() {
        let edges: Vec<_> = (1..100_000).map(|to| (to - 1, to, Materialized)).collect();
        assert_eq!(groups(100_000, &edges)[99_999], (vec![99_999], 99_999));
    }
}
