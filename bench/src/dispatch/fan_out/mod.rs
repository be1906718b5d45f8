//! The cluster part: what one coordinator can do for many hosts, workers and sessions.

mod capped;
mod hand_off;
mod large_plan;
mod many_hosts;
mod many_sessions;
mod many_workers;

use anyhow::Result;
use clap::ValueEnum;
pub use hand_off::HandOffWorker;
pub use many_hosts::Answerer;

use crate::harness::network::Network;
use crate::harness::trial::Effort;
use crate::report::{Report, name_of, progress};

/// With less effort than this, a run only shows that the part works: its clusters are tiny, it builds
/// no earlier release, and it judges no target.
const FULL_SIZE_EFFORT: f64 = 0.1;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Measurement {
    /// A 1 MiB plan to 64 hosts, and a small query beside it
    LargePlan,
    /// A 60 KB plan to 16 hosts of 64 workers
    ManyWorkers,
    /// The coordinator's CPU with 1,000 writers
    ManyHosts,
    /// 64 sessions, against release 1e1137f
    ManySessions,
}

/// Takes the measurements in `only`, or all if that is empty.
pub fn run(only: &[Measurement], effort: Effort, report: &mut Report) -> Result<()> {
    let is_full_size = effort.0 >= FULL_SIZE_EFFORT;
    let chosen = match only {
        [] => Measurement::value_variants(),
        only => only,
    };

    for measurement in chosen {
        let name = name_of(measurement);
        let skip = |reason| eprintln!("bench: skipping cluster: {name}, which needs {reason}");
        progress(format_args!("cluster: {name}"));

        match measurement {
            Measurement::LargePlan | Measurement::ManyWorkers if !Network::is_possible() => {
                skip("root, util-linux and iproute2");
            }
            Measurement::ManySessions if !is_full_size => {
                skip("an effort of 0.1 or more");
            }
            Measurement::LargePlan => large_plan::run(is_full_size, effort, report)?,
            Measurement::ManyWorkers => many_workers::run(is_full_size, effort, report)?,
            Measurement::ManyHosts => many_hosts::run(is_full_size, effort, report)?,
            Measurement::ManySessions => many_sessions::run(effort, report)?,
        }
    }
    Ok(())
}
