//! Handing a task to a worker, and its outcome back. `parts::Inboxes` has the states and the steps;
//! this joins them with waking and with the task's round.

#[cfg(feature = "dispatch")]
mod assigning;
mod worker;

#[cfg(feature = "dispatch")]
pub(super) use assigning::Assigner;
#[cfg(feature = "dispatch")]
pub(crate) use assigning::{Assignment, Collected, InboxState, Refusal};
pub(crate) use worker::{Halt, OpenInbox};
