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

/// A longer outcome leaves its inbox in parts of this length, each of which takes the writer a
/// fraction of a millisecond.
pub(crate) const OUTCOME_PART_BYTES: u64 = 1 << 20;
/// What an outcome may have beside its data: a message, or the sizes of a million partitions.
#[cfg(feature = "dispatch")]
pub(crate) const MAX_TRAILER_BYTES: u64 = 64 << 20;
