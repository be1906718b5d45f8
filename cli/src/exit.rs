//! How an error ends the command: its message, and the exit status for its kind.

use std::fmt;
use std::io::{self, Write};
use std::process::ExitCode;

use plancast::ErrorKind;

use crate::output::printable;

const FAILED: u8 = 1;
const WRONG_USAGE: u8 = 2;
const TIMED_OUT: u8 = 3;
const CANCELLED: u8 = 4;

/// A mistake on the command line that clap cannot see. It has the status of those that clap can.
#[derive(Debug)]
pub struct Usage(pub String);

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub fn report(error: &anyhow::Error) -> ExitCode {
    // A reader such as `head` has seen all that it wants.
    if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }

    let message = printable(&format!("{error:#}"));
    _ = writeln!(io::stderr(), "plancast: {message}");

    ExitCode::from(match error.downcast_ref().map(plancast::Error::kind) {
        Some(ErrorKind::TimedOut) => TIMED_OUT,
        Some(ErrorKind::Cancelled) => CANCELLED,
        _ if error.is::<Usage>() => WRONG_USAGE,
        _ => FAILED,
    })
}
