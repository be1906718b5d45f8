//! A writer under more load than it can serve, with a long queue, and beside very large things.

mod large_neighbours;
mod offered_load;
mod queue_cost;

use anyhow::Result;

use crate::harness::trial::Effort;
use crate::report::Report;

pub fn run(effort: Effort, report: &mut Report) -> Result<()> {
    offered_load::run(effort, report)?;
    queue_cost::run(effort, report)?;
    large_neighbours::run(effort, report)
}
