//! Pooled workers: each waits on an inbox in the store, runs a task, and leaves an outcome.

mod inbox;
#[cfg(feature = "dispatch")]
mod mailboxes;
mod outcome;
mod task;

pub use inbox::Inbox;
#[cfg(feature = "dispatch")]
pub(crate) use outcome::{Ending, MAX_RECORD_BYTES, Success};
pub use task::Task;
