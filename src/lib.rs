//! Gets a query plan to every worker process of an MPP cluster.

#![warn(missing_docs, missing_debug_implementations, unreachable_pub)]

mod deadline;
mod error;

pub use deadline::Deadline;
pub use error::{Error, ErrorKind, Result};
