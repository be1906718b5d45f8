//! Reads the output of Greenplum's and Cloudberry's `EXPLAIN` into the shape that is dispatched.
//!
//! A file passes through [`frame`] (psql's decoration comes off), [`scan`] (the plans are found among whatever else
//! was saved), [`text`] or [`json`] (a plan becomes a flat list of nodes) and [`slices`] (the nodes become a
//! [`Statement`]). No step recurses. Of this crate it uses only `output`, so a fuzz target can include the two.

mod frame;
mod json;
mod model;
mod node;
mod scan;
mod slices;
mod staging;
mod text;

use std::fmt;

use crate::output::printable;
pub use model::{Edge, Operator, Placement, SharedScan, Slice, Statement};
pub use staging::Group;

/// The largest input, in bytes.
pub const MAX_BYTES: usize = 32 << 20;
/// The deepest nesting of operators.
pub const MAX_DEPTH: usize = 1000;
/// The most processes on either side of a Motion.
pub const MAX_PROCESSES: u32 = 100_000;

/// Returns the statements in `input`, of which there is at least one.
pub fn parse(input: &[u8]) -> Result<Vec<Statement>, Error> {
    if input.len() > MAX_BYTES {
        let reason = format!(
            "the input is over the limit of {} MiB; save fewer plans in one file",
            MAX_BYTES >> 20
        );
        return Err(Error { line: None, reason });
    }
    let (decoded, ..) = encoding_rs::UTF_8.decode(input);
    scan::statements(&frame::remove(&decoded)?)
}

/// Why an input was refused. It is safe to print.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error {
    /// Counted from 1; `None` when the input is refused as a whole.
    pub line: Option<usize>,
    pub reason: String,
}

impl Error {
    fn at(line: usize, reason: impl Into<String>) -> Self {
        Self {
            line: Some(line),
            reason: reason.into(),
        }
    }

    fn too_deep(line: usize) -> Self {
        Self::at(
            line,
            format!("the plan is nested deeper than the limit of {MAX_DEPTH} levels"),
        )
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "line {line}: {}", self.reason),
            None => f.write_str(&self.reason),
        }
    }
}

impl std::error::Error for Error {}

/// The beginning of `text`, quoted for an error message.
fn excerpt(text: &str) -> String {
    let text = text.trim();
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("`{}...`", printable(&text[..end])),
        None => format!("`{}`", printable(text)),
    }
}
