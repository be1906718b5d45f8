//! Measures plancast beside its peers, with real processes. `docs/benchmark.md` has the method.

mod dispatch;
mod grid;
mod harness;
mod options;
mod report;
mod store;

use std::process::ExitCode;

use anyhow::Result;

use harness::{fleet, supervisor};
use options::{Options, Part};
use report::Report;

fn main() -> ExitCode {
    let result = match fleet::assigned_role() {
        Some(role) => role.and_then(Role::play).map_err(|e| fleet::abort_run(&e)),
        None => {
            Options::from_arguments().and_then(|options| supervisor::supervise(|| run(&options)))
        }
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("bench: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    let report = &mut Report::start(options.format())?;
    for part in &options.parts {
        match part {
            Part::Grid => grid::run(options, report),
            Part::Poll => store::poll::run(options, report),
            Part::Memory => store::memory::run(report),
            Part::Idle => store::idle::run(report),
            Part::Lookup => store::lookup::run(options, report),
            Part::Attach => store::attach::run(options, report),
            Part::EndToEnd => dispatch::end_to_end::run(options, report),
            Part::Prepared => dispatch::prepared::run(options, report),
            Part::Scaling => dispatch::scaling::run(options, report),
            Part::Sessions => dispatch::sessions::run(options, report),
            Part::Barrier => dispatch::barrier::run(options, report),
            Part::Mailbox => dispatch::mailbox::run(report),
            Part::Writers => dispatch::writers::run(report),
        }?;
    }
    report.finish()
}

/// What a child process is started to do.
#[derive(serde::Serialize, serde::Deserialize)]
enum Role {
    GridReader(grid::ReaderRole),
    Poller(store::poll::Poller),
    Holder(store::memory::Holder),
    Newcomer(store::attach::Newcomer),
    Writer(dispatch::cluster::WriterRole),
    Worker(dispatch::worker::Worker),
    SocketWorker(dispatch::baseline::SocketWorker),
    Echo(dispatch::barrier::Echo),
    Coordinator(dispatch::writers::CoordinatorRole),
}

impl Role {
    fn play(self) -> Result<()> {
        match self {
            Self::GridReader(role) => role.play(),
            Self::Poller(role) => role.play(),
            Self::Holder(role) => role.play(),
            Self::Newcomer(role) => role.play(),
            Self::Writer(role) => role.play(),
            Self::Worker(role) => role.play(),
            Self::SocketWorker(role) => role.play(),
            Self::Echo(role) => role.play(),
            Self::Coordinator(role) => role.play(),
        }
    }
}
