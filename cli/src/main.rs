//! The `plancast` command.

mod credentials;
mod dispatch;
mod doctor;
mod exit;
mod explain;
mod input;
mod inspect;
mod list;
mod log;
mod output;
mod run;
mod stat;
mod store;
mod threads;
mod units;
mod writer;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// Gets a query plan to every worker process of an MPP cluster
#[derive(Parser)]
#[command(name = "plancast", version)]
#[command(after_help = "Exit status: 0 success, 1 error, 2 wrong usage, 3 timed out, 4 cancelled.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a cluster on this machine, dispatch plans to it, and show what that took
    Run(run::Args),
    /// Create a store
    Create(store::Create),
    /// Put a file into a store, for a number of readers
    Publish(store::Publish),
    /// Wait for a key, and write its file to standard output
    Read(store::Read),
    /// Cancel a key, before or after its publish
    Cancel(store::Cancel),
    /// Show a store's entries, who holds them, and who waits
    Stat(stat::Args),
    /// Show the stores on this host
    List(list::Args),
    /// Verify a store's invariants
    Check(store::Check),
    /// Remove a store
    Remove(store::Remove),
    /// Serve a host's store to coordinators, creating it if need be
    Writer(writer::Args),
    /// Send a file to the writers of several hosts
    Dispatch(dispatch::Args),
    /// Show the stages, edges and rounds of a Greenplum or Cloudberry EXPLAIN
    Inspect(inspect::Args),
    /// Check that this host is fit to hold a store
    Doctor(doctor::Args),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    #[command(hide = true)]
    RunReader,
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Run(args) => args.run(),
        Command::Create(args) => args.run(),
        Command::Publish(args) => args.run(),
        Command::Read(args) => args.run(),
        Command::Cancel(args) => args.run(),
        Command::Stat(args) => args.run(),
        Command::List(args) => args.run(),
        Command::Check(args) => args.run(),
        Command::Remove(args) => args.run(),
        Command::Writer(args) => args.run(),
        Command::Dispatch(args) => args.run(),
        Command::Inspect(args) => args.run(),
        Command::Doctor(args) => args.run(),
        Command::Completions { shell } => completions(shell),
        Command::RunReader => run::reader::run(),
    };

    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => exit::report(&error),
    }
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    // The generators offer hidden subcommands too.
    let all = Cli::command();
    let shown = all
        .get_subcommands()
        .filter(|command| !command.is_hide_set());
    let mut command = clap::Command::new("plancast")
        .version(env!("CARGO_PKG_VERSION"))
        .subcommands(shown);

    // They also panic if a write fails, so they get a buffer.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "plancast", &mut script);
    Ok(output::bytes(&script)?)
}
