//! Measures plancast beside its peers, with real processes. `bench/README.md` has the method.
//!
//! Each module uses only those listed before it.

mod harness;

mod report;

mod grid;

mod dispatch;

mod shuffle;

mod store;

mod options;

use std::process::ExitCode;

use anyhow::Result;

use harness::processes::{self, KnownRole};
use harness::supervisor;
use options::{Options, Part};
use report::Report;

fn main() -> ExitCode {
    // A child process is this program again, with one of these to run.
    processes::run_if_child(&[
        KnownRole::of::<grid::GridReader>(),
        KnownRole::of::<store::poll::Poller>(),
        KnownRole::of::<store::memory::Holder>(),
        KnownRole::of::<store::attach::Attacher>(),
        KnownRole::of::<dispatch::site::Writer>(),
        KnownRole::of::<dispatch::worker::Worker>(),
        KnownRole::of::<dispatch::baseline::SocketWorker>(),
        KnownRole::of::<dispatch::barrier::Echo>(),
        KnownRole::of::<dispatch::pool::Replier>(),
        KnownRole::of::<dispatch::fan_out::Answerer>(),
        KnownRole::of::<dispatch::fan_out::HandOffWorker>(),
        KnownRole::of::<dispatch::writers::MeasuredCoordinator>(),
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
    let report = &mut Report::start(options.format())?;

    for part in &options.parts {
        match part {
            Part::Grid => grid::run(&options.grid, effort, report)?,
            Part::Poll => store::poll::run(effort, report)?,
            Part::Memory => store::memory::run(report)?,
            Part::Idle => store::idle::run(report)?,
            Part::Lookup => store::lookup::run(effort, report)?,
            Part::Attach => store::attach::run(effort, report)?,
            Part::EndToEnd => dispatch::end_to_end::run(&options.files, effort, report)?,
            Part::Prepared => dispatch::prepared::run(effort, report)?,
            Part::Scaling => dispatch::scaling::run(effort, report)?,
            Part::Sessions => dispatch::sessions::run(effort, report)?,
            Part::Pool => dispatch::pool::run(effort, report)?,
            Part::Barrier => dispatch::barrier::run(effort, report)?,
            Part::Mailbox => dispatch::mailbox::run(report)?,
            Part::Shuffle => shuffle::run(effort, report)?,
            Part::Writers => dispatch::writers::run(report)?,
            Part::Cluster => dispatch::fan_out::run(&options.only, effort, report)?,
            Part::Overload => dispatch::overload::run(effort, report)?,
        }
    }
    report.finish()
}
