//! The files behind materialized edges. `docs/mailbox-format.md` specifies their bytes.
//!
//! A partition is absent, being written (under a temporary name) or committed (renamed). A producer
//! that is killed leaves at most a temporary file, which goes with its [`QueryDir`]. A writer
//! service that is killed leaves its [`Spool`], which the next one to open that root sweeps.
//!
//! Nothing is synced, so a partition does not survive power loss. Neither does the query that
//! could read it, and nothing is retried: a sync would slow every barrier to protect no reader.

mod exchange;
#[cfg(feature = "net")]
mod fetch;
mod format;
mod handle;
mod input;
mod output;
mod reader;
#[allow(dead_code)]
pub(crate) mod records;
mod spool;
#[cfg(test)]
mod tests;
#[cfg(feature = "net")]
mod upload;
mod writer;

use std::{fmt, io};

pub(crate) use exchange::{Exchange, not_staged};
#[cfg(feature = "net")]
pub use fetch::Fetcher;
pub(crate) use handle::{Handle, Locations};
pub use input::{Batches, Partition};
pub use output::Output;
pub(crate) use reader::PartitionReader;
pub(crate) use spool::{QueryDir, Spool};
#[cfg(feature = "net")]
pub(crate) use upload::Upload;
use writer::{PartitionWriter, Process};

use crate::error::{Error, error};

/// What one task of a producer stage sends to one task of a consumer stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct PartitionId {
    /// The producer's stage.
    pub(crate) from: u32,
    /// The producer's task index.
    pub(crate) producer: u32,
    /// The consumer's stage.
    pub(crate) to: u32,
    /// The consumer's task index.
    pub(crate) partition: u32,
}

impl PartitionId {
    /// Made of numbers only, so an id from a peer cannot name anything outside a query's directory.
    pub(crate) fn file_name(self) -> String {
        format!(
            "{}-{}-{}-{}.mailbox",
            self.from, self.producer, self.to, self.partition
        )
    }
}

impl fmt::Display for PartitionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            from,
            producer,
            to,
            partition,
        } = self;
        write!(
            f,
            "the mailbox from stage {from} task {producer} to stage {to} task {partition}"
        )
    }
}

/// [`Error::os`], with a remedy for each resource that mailboxes can use up.
fn disk_error(doing: impl fmt::Display, cause: io::Error) -> Error {
    let remedy = match cause.raw_os_error() {
        Some(libc::ENOSPC) => {
            "the disk is full; free space or put the mailbox directory on a larger one"
        }
        Some(libc::EDQUOT) => "the disk quota is used up; raise it or move the mailbox directory",
        Some(libc::EFBIG) => "the file size limit is reached; raise `ulimit -f` or add partitions",
        Some(libc::EMFILE) => "each open partition takes a descriptor; raise `ulimit -n`",
        _ => return Error::os(doing, cause),
    };
    error!(Full, "cannot {doing}: {cause}: {remedy}")
}
