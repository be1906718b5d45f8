//! The files behind materialized edges. `docs/formats.md` specifies their bytes.
//!
//! An output is absent, being written (under a temporary name) or committed (renamed). A producer
//! that is killed leaves a file that its next attempt replaces, or that goes with its round's
//! directory. A writer service that is killed leaves its [`Spool`], which the next one to open that
//! root sweeps.
//!
//! Nothing is synced, so an output does not survive power loss. Neither does the writer that could
//! serve it: a sync would slow every barrier to protect no reader.

// Each group uses only itself and those before it. First come names, records and bytes.
mod disk;
mod frames;
mod handle;
mod id;
#[cfg(feature = "net")]
mod protocol;
pub(crate) mod records;

// The two formats.
mod v1;
mod v2;

// The writer's side.
mod spool;
#[cfg(feature = "net")]
mod upload;

// A task's side.
mod background;
mod batches;
mod catalog;
mod context;
mod exchange;
#[cfg(feature = "net")]
mod fetcher;
#[cfg(feature = "net")]
mod gather;
mod input;
mod ledger;
mod local;
#[cfg(feature = "net")]
mod opener;
mod output;
#[cfg(feature = "net")]
mod remote;

#[cfg(fuzzing)]
pub(crate) mod fuzzing;
#[cfg(test)]
mod testing;
#[cfg(all(test, feature = "net"))]
mod tests;

pub use batches::Batches;
pub(crate) use catalog::SourceTable;
pub(crate) use context::Watch;
pub(crate) use exchange::{Exchange, InputRecords, not_staged};
#[cfg(feature = "net")]
pub use fetcher::{Batch, Fetcher, StageBatches};
pub(crate) use handle::{Handle, Locations};
pub(crate) use id::PartitionId;
pub use input::{Partition, StageInput};
pub use output::Output;
pub(crate) use spool::Spool;
#[cfg(feature = "net")]
pub(crate) use upload::{Upload, UploadState};
