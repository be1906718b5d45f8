//! A Ballista scheduler and executor that carry their plans through plancast.

mod executor;
mod scheduler;

use std::net::IpAddr;
use std::process::ExitCode;

use clap::Parser;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Ballista's own default.
const GRPC_MESSAGE_BYTES: u32 = 16 << 20;

/// Runs Apache DataFusion Ballista with its task plans carried by plancast.
///
/// Logs go to standard error. RUST_LOG filters them, as in "warn,ballista_scheduler=info".
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Runs the scheduler. SIGUSR1 makes it print its counts of tasks and bytes.
    Scheduler(scheduler::Options),
    /// Runs one executor.
    Executor(executor::Options),
}

#[tokio::main]
async fn main() -> ExitCode {
    match run(Command::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("plancast-ballista: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn run(command: Command) -> Result {
    let filter = std::env::var("RUST_LOG")
        .ok()
        .filter(|filter| !filter.is_empty());
    let filter = filter.as_deref().unwrap_or("warn,plancast_ballista=info");
    let filter: Targets = filter
        .parse()
        .map_err(|error| format!("RUST_LOG: {error}"))?;

    let log = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
    tracing_subscriber::registry()
        .with(log)
        .with(filter)
        .try_init()?;

    match command {
        Command::Scheduler(options) => scheduler::run(options).await,
        Command::Executor(options) => executor::run(options).await,
    }
}

/// Parses an argument of the form `NAME=VALUE`.
fn assignment(text: &str) -> std::result::Result<(String, String), &'static str> {
    match text
        .split_once('=')
        .map(|(name, value)| (name.trim(), value.trim()))
    {
        Some((name, value)) if !name.is_empty() => Ok((name.to_owned(), value.to_owned())),
        _ => Err("expected a name, then '=', then a value"),
    }
}

/// An address as Ballista wants it, which appends `:PORT` as it stands.
fn url_host(ip: IpAddr) -> String {
    if ip.is_ipv6() {
        format!("[{ip}]")
    } else {
        ip.to_string()
    }
}

/// The name under which others reach a process that listens on `ip`.
fn external_host(ip: IpAddr, given: Option<String>) -> Result<String> {
    match given {
        Some(host) => Ok(host),
        None if ip.is_unspecified() => {
            Err(format!("other hosts cannot connect to {ip}; add --external-host").into())
        }
        None => Ok(url_host(ip)),
    }
}
