//! What mailboxes and their files are called.
//!
//! Names are made of numbers only, so an id from a peer cannot name anything outside a round's
//! directory.

use std::fmt;

/// The partition number of the batches that every consumer reads, before those of its own.
pub(crate) const BROADCAST: u32 = u32::MAX;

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
    /// The name of its file in format 1.
    pub(super) fn file_name(self) -> String {
        format!(
            "{}-{}-{}-{}.mailbox",
            self.from, self.producer, self.to, self.partition
        )
    }

    pub(super) fn output(self) -> OutputId {
        OutputId {
            from: self.from,
            producer: self.producer,
            to: self.to,
        }
    }
}

impl fmt::Display for PartitionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.partition {
            BROADCAST => self.output().fmt(f),
            partition => write!(f, "{} task {partition}", self.output()),
        }
    }
}

/// What one task of a producer stage sends to all tasks of a consumer stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OutputId {
    pub(crate) from: u32,
    pub(crate) producer: u32,
    pub(crate) to: u32,
}

impl OutputId {
    /// The name of its file in format 2.
    pub(super) fn file_name(self) -> String {
        format!("{}-{}-{}.mailbox", self.from, self.producer, self.to)
    }

    pub(super) fn partition(self, partition: u32) -> PartitionId {
        PartitionId {
            from: self.from,
            producer: self.producer,
            to: self.to,
            partition,
        }
    }
}

impl fmt::Display for OutputId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { from, producer, to } = self;
        write!(
            f,
            "the mailbox from stage {from} task {producer} to stage {to}"
        )
    }
}

/// The producer's and the consumer's stage of a file of either format, committed or not.
pub(super) fn edge_of_file(name: &str) -> Option<(u32, u32)> {
    let mut parts = name.split(['-', '.']);
    let from = parts.next()?.parse().ok()?;
    let to = parts.nth(1)?.parse().ok()?;
    Some((from, to))
}

/// The name of the directory of the round with this ticket.
pub(super) fn dir_name(ticket: u64) -> String {
    format!("{ticket:016x}")
}
