//! The hidden subcommand that is each worker of `run`'s hosts.

use std::process::Command;

use anyhow::{Context, Result};
use plancast::{Credentials, Deadline, Failure, Fetcher, Worker};

use super::task;

/// Unlike its arguments, a process's environment is hidden from other users.
const TOKEN_VARIABLE: &str = "PLANCAST_RUN_TOKEN";

/// What starts a reader that shows this token to other hosts.
pub fn command(token: &str) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("run-reader").env(TOKEN_VARIABLE, token);
    Ok(command)
}

pub fn run() -> Result<()> {
    const MISUSE: &str = "only `plancast run` starts this command";
    let token = std::env::var(TOKEN_VARIABLE).context(MISUSE)?;
    let fetcher = Fetcher::new(Credentials::new().token(token.as_bytes())?);
    let mut worker = Worker::attach()?.context(MISUSE)?;

    loop {
        let task = worker.inbox.next(Deadline::NEVER)?;

        // If an outcome cannot be stored, the coordinator is told so instead.
        _ = match task::run(&task, &fetcher) {
            Ok(report) => task.succeed(&report.encode()),
            Err(error) => task.fail(Failure::from(error)),
        };
    }
}
