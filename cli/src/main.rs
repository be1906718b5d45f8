//! The `plancast` command.

mod explain;
mod inspect;

use std::io;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Gets a query plan to every worker process of an MPP cluster
#[derive(Parser)]
#[command(name = "plancast", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show the stages, edges and rounds of a Greenplum or Cloudberry EXPLAIN
    Inspect(inspect::Args),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Inspect(args) => inspect::run(&args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // A reader such as `head` has seen all that it wants.
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("plancast: {error:#}");
            ExitCode::FAILURE
        }
    }
}
