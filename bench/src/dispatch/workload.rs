//! What every end-to-end contender sends, and to how many workers.

use super::tree::{Node, STAGES, Tree};

pub const WORKERS_PER_STAGE: u32 = 8;
pub const WORKERS: u32 = WORKERS_PER_STAGE * STAGES as u32;

pub struct Work {
    pub tree: Tree,
    /// The sum of walking each stage once.
    walks: u64,
}

impl Work {
    pub fn new(tree: Tree) -> Self {
        Self {
            walks: tree
                .stages
                .iter()
                .map(Node::walk)
                .fold(0, u64::wrapping_add),
            tree,
        }
    }

    /// Makes it a plan that no host has seen, and gives the workers' sum.
    pub fn stamp(&mut self, round: u32) -> u64 {
        self.tree.common.query = round.into();
        let queries = u64::from(round) * u64::from(WORKERS);
        self.walks
            .wrapping_mul(WORKERS_PER_STAGE.into())
            .wrapping_add(queries)
    }
}
