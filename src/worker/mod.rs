//! Pooled workers: each waits on an inbox in the store, runs a task, and leaves an outcome.

#[cfg(feature = "dispatch")]
mod exchange;
mod inbox;
mod outcome;
mod task;

#[cfg(feature = "dispatch")]
pub(crate) use exchange::{RoundCache, TaskExchange};
pub use inbox::Inbox;
#[cfg(feature = "dispatch")]
pub(crate) use outcome::{Ending, Success};
pub use task::Task;
