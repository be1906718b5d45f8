//! The files behind materialized edges.
//!
//! A producer writes one file for each edge, in its round's directory of its writer's [`Spool`].
//! Its success tells the coordinator where each partition lies in that file, and the coordinator
//! tells the consumers. So a file needs no index, and nobody reads one whose producer has not
//! succeeded. A consumer on the same host reads the file, and any other asks the writer for it.
//!
//! Nothing is synced, so an output does not survive power loss. Neither does the writer that could
//! serve it: a sync would slow every barrier to protect no reader.

// What both sides know.
mod format;
#[cfg(feature = "net")]
mod protocol;
pub(crate) mod records;

// The writer's side.
#[cfg(feature = "net")]
mod serve;
mod spool;

// A task's side.
mod background;
mod batches;
mod context;
#[cfg(feature = "net")]
mod fetch;
mod input;
mod output;
mod reader;

#[cfg(fuzzing)]
pub(crate) mod fuzzing;
#[cfg(all(test, feature = "net"))]
mod tests;

pub use batches::{Batches, OwnedBatch};
pub(crate) use context::{TaskContext, Watch};
#[cfg(feature = "net")]
pub use fetch::{Batch, Fetcher, StageBatches};
pub use input::{Partition, StageInput};
pub(crate) use input::{SharedList, TaskInputs};
pub use output::Output;
pub(crate) use records::Locations;
#[cfg(feature = "net")]
pub(crate) use serve::{Upload, UploadState};
pub(crate) use spool::Spool;
