//! What a writer tells a coordinator.

use super::values::Problem;
use crate::Result;
use crate::error::error;

/// Who a writer is, and what its host has room for.
#[derive(Clone, prost::Message)]
pub(crate) struct WriterInfo {
    /// Random, and new with each service.
    #[prost(fixed64, tag = "1")]
    pub(crate) instance: u64,
    /// What its operator calls it, if anything.
    #[prost(string, tag = "2")]
    pub(crate) name: String,
    /// Where workers and other writers reach it, if not where the coordinator does.
    #[prost(string, tag = "3")]
    pub(crate) advertised: String,
    #[prost(uint32, tag = "4")]
    pub(crate) slots: u32,
    #[prost(uint64, tag = "5")]
    pub(crate) max_plan: u64,
    #[prost(bool, tag = "6")]
    pub(crate) has_mailbox_dir: bool,
}

/// A writer refuses a query by these rules, and a coordinator foresees that by the same.
impl WriterInfo {
    pub(crate) fn check_size(&self, what: &str, len: u64) -> Result<()> {
        let limit = self.max_plan;
        if len > limit {
            return Err(error!(
                TooLarge,
                "{what} is {len} bytes, over the store's limit of {limit}; create the store with \
                 higher plan and overflow limits"
            ));
        }
        Ok(())
    }

    pub(crate) fn check_width(&self, tasks: usize) -> Result<()> {
        let slots = self.slots;
        if tasks > slots as usize {
            return Err(error!(
                InvalidInput,
                "{tasks} tasks start together on this host, but its store has slots for {slots}; \
                 place fewer, or create it with more slots"
            ));
        }
        Ok(())
    }

    pub(crate) fn check_mailbox_dir(&self) -> Result<()> {
        if !self.has_mailbox_dir {
            return Err(error!(
                InvalidInput,
                "the query needs mailboxes; give the writer a mailbox directory"
            ));
        }
        Ok(())
    }
}

/// News of one `Start`, or of its whole query.
#[derive(Clone, prost::Message)]
pub(crate) struct Report {
    #[prost(uint64, tag = "1")]
    pub(crate) query: u64,
    #[prost(uint32, optional, tag = "2")]
    pub(crate) part: Option<u32>,
    #[prost(message, repeated, tag = "3")]
    pub(crate) endings: Vec<TaskEnding>,
    /// Nothing more will come for this part; for keyed readers, the round is published.
    #[prost(bool, tag = "4")]
    pub(crate) is_last: bool,
    /// Fails the query.
    #[prost(message, optional, tag = "5")]
    pub(crate) problem: Option<Problem>,
    /// The room that the query lacks, to be quoted if its deadline passes. Empty when that is over.
    #[prost(string, optional, tag = "6")]
    pub(crate) delay: Option<String>,
    /// The position of each task that is in an inbox now, followed by its worker.
    #[prost(uint32, repeated, tag = "7")]
    pub(crate) started: Vec<u32>,
    /// Like `delay`, for a task whose worker is absent. It names no task when that is over.
    #[prost(message, optional, tag = "8")]
    pub(crate) absence: Option<Problem>,
    /// The writer has released the query, as its final `Start` allowed, so success needs no `Stop`.
    #[prost(bool, tag = "9")]
    pub(crate) is_released: bool,
}

#[derive(Clone, prost::Message)]
pub(crate) struct TaskEnding {
    /// The task's position in its `Start`.
    #[prost(uint32, tag = "1")]
    pub(crate) position: u32,
    /// An outcome record, as the worker wrote it.
    #[prost(bytes = "vec", tag = "2")]
    pub(crate) record: Vec<u8>,
    /// The member of its pool that took it.
    #[prost(uint32, optional, tag = "3")]
    pub(crate) worker: Option<u32>,
}

/// The workers that have an inbox open.
#[derive(Clone, prost::Message)]
pub(crate) struct Workers {
    #[prost(uint64, tag = "1")]
    pub(crate) question: u64,
    /// Those with no task, running or queued.
    #[prost(uint32, repeated, tag = "2")]
    pub(crate) free: Vec<u32>,
    #[prost(uint32, repeated, tag = "3")]
    pub(crate) busy: Vec<u32>,
}
