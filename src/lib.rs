//! Gets a query plan to every worker process of an MPP cluster.

#![warn(missing_docs, missing_debug_implementations, unreachable_pub)]

mod deadline;
mod error;
pub mod lookahead;
#[cfg(feature = "dispatch")]
#[allow(dead_code, unused_imports)]
mod mailbox;

pub use deadline::Deadline;
pub use error::{Error, ErrorKind, Result};
