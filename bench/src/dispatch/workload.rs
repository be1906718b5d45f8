//! What every end-to-end contender sends, and to how many workers.

use super::tree::{Node, STAGES, Tree};

pub const WORKERS_PER_STAGE: u32 = 8;
/// On each host.
pub const WORKERS: u32 = WORKERS_PER_STAGE * STAGES as u32;

pub struct Work {
    pub tree: Tree,
    /// The sum of walking each stage once.
    walks: u64,
    hosts: u32,
}

impl Work {
    pub fn new(tree: Tree, hosts: u32) -> Self {
        Self {
            walks: tree
                .stages
                .iter()
                .map(Node::walk)
                .fold(0, u64::wrapping_add),
            tree,
            hosts,
        }
    }

    /// Makes it a plan that no host has seen, and gives the workers' sum.
    pub fn stamp(&mut self, round: u32) -> u64 {
        self.tree.common.query = round.into();
        let common = self.tree.common.walk().wrapping_mul(WORKERS.into());
        let stages = self.walks.wrapping_mul(WORKERS_PER_STAGE.into());
        stages.wrapping_add(common).wrapping_mul(self.hosts.into())
    }
}
