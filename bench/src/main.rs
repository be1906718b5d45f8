//! Measures plancast beside its peers, with real processes. `bench/README.md` has the method.
//!
//! Each module uses only those listed before it.

mod harness;

mod report;

mod dispatch;
mod grid;
mod lookahead;
mod memory;

mod options;

use std::process::ExitCode;

use anyhow::Result;

use harness::network::Network;
use harness::processes::{self, KnownRole};
use harness::supervisor;
use options::{Options, Part};
use report::{Report, name_of};

fn main() -> ExitCode {
    // A child process is this program again, with one of these to run.
    processes::run_if_child(&[
        KnownRole::of::<grid::GridReader>(),
        KnownRole::of::<memory::Holder>(),
        KnownRole::of::<dispatch::host::HostOwner>(),
        KnownRole::of::<dispatch::worker::HostWorker>(),
        KnownRole::of::<dispatch::baseline::SocketWorker>(),
        KnownRole::of::<dispatch::forwarder::Forwarder>(),
        KnownRole::of::<dispatch::large_value::ArenaReader>(),
        KnownRole::of::<dispatch::large_value::ArenaReceiver>(),
        KnownRole::of::<dispatch::pool::Replier>(),
        KnownRole::of::<dispatch::many_hosts::Answerer>(),
    ]);

    let result =
        Options::from_arguments().and_then(|options| supervisor::supervise(|| run(&options)));
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("bench: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    let effort = options.effort();
    let report = &Report::start(options.format())?;

    for part in &options.parts {
        match part {
            Part::ManyWorkers | Part::LargePlan | Part::Shuffle if !Network::is_possible() => {
                let part = name_of(part);
                eprintln!("bench: skipping {part}, which needs root, util-linux and iproute2");
            }
            Part::Grid => grid::run(&options.grid, effort, report)?,
            Part::Memory => memory::run(report)?,
            Part::EndToEnd => dispatch::end_to_end::run(&options.files, effort, report)?,
            Part::Prepared => dispatch::prepared::run(effort, report)?,
            Part::LargeValue => dispatch::large_value::run(effort, report)?,
            Part::ManyWorkers => dispatch::many_workers::run(effort, report)?,
            Part::LargePlan => dispatch::large_plan::run(effort, report)?,
            Part::ManyHosts => dispatch::many_hosts::run(effort, report)?,
            Part::Pool => dispatch::pool::run(effort, report)?,
            Part::Shuffle => dispatch::shuffle::run(effort, report)?,
            Part::Scaling => dispatch::scaling::run(effort, report)?,
            Part::Lookahead => lookahead::run(effort, report)?,
        }
    }
    Ok(())
}
