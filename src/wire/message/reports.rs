//! What a writer tells a coordinator.

use bytes::Bytes;

use super::values::Problem;
use crate::Result;
use crate::error::{error, prefix};

/// Who a writer is, and what its host has room for.
#[derive(Clone, prost::Message)]
pub(crate) struct Welcome {
    /// Random, and new with each service.
    #[prost(fixed64, tag = "1")]
    pub(crate) instance: u64,
    /// What it is called, which outlasts a restart.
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
    /// The most tasks that one query can have on this host at once.
    #[prost(uint64, tag = "7")]
    pub(crate) max_tasks: u64,
    /// As for `Alone`.
    #[prost(bool, tag = "8")]
    pub(crate) is_alone: bool,
    #[prost(bool, tag = "9")]
    pub(crate) is_draining: bool,
    /// The path of its store and the id in that file's header, for a coordinator on the same host.
    #[prost(bytes = "vec", tag = "10")]
    pub(crate) store_path: Vec<u8>,
    #[prost(fixed64, tag = "11")]
    pub(crate) store_id: u64,
    /// The most data that a task can return.
    #[prost(uint64, tag = "12")]
    pub(crate) max_outcome: u64,
}

/// A writer refuses a query by these rules, and a coordinator foresees that by the same.
impl Welcome {
    pub(crate) fn check_name(&self, expected: &str) -> Result<()> {
        if self.name == expected {
            return Ok(());
        }
        Err(error!(
            Unreachable,
            "the writer at this address is called {:?}, but {:?} was expected; correct the address \
             or, if the host has been replaced, forget it",
            prefix(&self.name, 256),
            prefix(expected, 256)
        ))
    }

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

    pub(crate) fn check_task_count(&self, tasks: u64) -> Result<()> {
        let limit = self.max_tasks;
        if tasks > limit {
            return Err(error!(
                TooLarge,
                "the round has {tasks} tasks for this host, whose writer can queue {limit}; give \
                 each more to do, place them on a pool of hosts, or raise the writer's backlog limit"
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

/// Asks for a plan's chunks.
#[derive(Clone, Copy, prost::Message)]
pub(crate) struct Want {
    #[prost(uint64, tag = "1")]
    pub(crate) plan: u64,
    /// The writer has those before this one.
    #[prost(uint32, tag = "2")]
    pub(crate) first_chunk: u32,
}

/// Why a query cannot go on here.
#[derive(Clone, prost::Message)]
pub(crate) struct Trouble {
    #[prost(uint64, tag = "1")]
    pub(crate) query: u64,
    #[prost(message, required, tag = "2")]
    pub(crate) problem: Problem,
}

/// What holds a query up, to be quoted if its deadline passes.
#[derive(Clone, prost::Message)]
pub(crate) struct Delay {
    #[prost(uint64, tag = "1")]
    pub(crate) query: u64,
    /// Absent when the wait is over.
    #[prost(message, optional, tag = "2")]
    pub(crate) cause: Option<Problem>,
}

/// Tasks that workers have taken.
#[derive(Clone, prost::Message)]
pub(crate) struct Started {
    #[prost(uint64, tag = "1")]
    pub(crate) query: u64,
    /// The id of each, followed by its worker.
    #[prost(uint32, repeated, tag = "2")]
    pub(crate) tasks: Vec<u32>,
}

/// Tasks that have ended.
#[derive(Clone, prost::Message)]
pub(crate) struct Ended {
    #[prost(uint64, tag = "1")]
    pub(crate) query: u64,
    #[prost(message, repeated, tag = "2")]
    pub(crate) endings: Vec<TaskEnding>,
    /// The writer has released the query, as its final `Tasks` allowed, so success needs no `Stop`.
    #[prost(bool, tag = "3")]
    pub(crate) is_released: bool,
}

#[derive(Clone, prost::Message)]
pub(crate) struct TaskEnding {
    #[prost(uint32, tag = "1")]
    pub(crate) task: u32,
    /// An outcome record as the worker wrote it, or what `EndingPart`s have left of one.
    #[prost(bytes = "vec", tag = "2")]
    pub(crate) record: Vec<u8>,
    /// The member of its pool that took it.
    #[prost(uint32, optional, tag = "3")]
    pub(crate) worker: Option<u32>,
    /// How much of the record has come in `EndingPart`s. With 0, any that came are void.
    #[prost(uint64, tag = "4")]
    pub(crate) part_bytes: u64,
}

/// The next bytes of a long outcome record.
#[derive(Clone, prost::Message)]
pub(crate) struct EndingPart {
    #[prost(uint64, tag = "1")]
    pub(crate) query: u64,
    #[prost(uint32, tag = "2")]
    pub(crate) task: u32,
    #[prost(bytes = "bytes", tag = "3")]
    pub(crate) bytes: Bytes,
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
