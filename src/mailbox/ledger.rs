//! What one task has started, written and committed.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use prost::Message;

use super::context::task_has_ended;
use super::disk::Process;
use super::handle::Handle;
use super::records::{Commit, Commits};
use crate::Result;
use crate::error::error;
use crate::sys::sync::unpoisoned;

#[derive(Debug)]
pub(super) struct Ledger {
    quota: u64,
    /// The bytes of the outputs that are open or committed. Relaxed: a count that orders nothing.
    written: AtomicU64,
    /// `None` once the task has ended.
    outputs: Mutex<Option<Outputs>>,
}

#[derive(Debug, Default)]
struct Outputs {
    /// The consumers' stages of those that are open or committed.
    started: HashSet<u32>,
    /// Handles, or an encoded [`Commits`]. Either can be appended to.
    committed: Vec<u8>,
}

/// What the coordinator is told of one output.
pub(super) enum Receipt {
    V1(Vec<Handle>),
    V2(Commit),
}

impl Ledger {
    pub(super) fn new(quota: u64) -> Self {
        Self {
            quota,
            written: AtomicU64::new(0),
            outputs: Mutex::new(Some(Outputs::default())),
        }
    }

    /// Claims the task's output to the stage `to`.
    pub(super) fn start(self: &Arc<Self>, to: u32, process: &Arc<Process>) -> Result<Claim> {
        let mut outputs = unpoisoned(self.outputs.lock());
        let outputs = outputs.as_mut().ok_or_else(task_has_ended)?;
        let is_first = outputs.started.insert(to);
        if !is_first {
            return Err(error!(
                InvalidInput,
                "this task has started its output to stage {to} already"
            ));
        }

        Ok(Claim {
            ledger: Arc::clone(self),
            process: Arc::clone(process),
            to,
            charged: 0,
            is_committed: false,
        })
    }

    /// Refuses any further commit, and returns the record of those so far.
    pub(super) fn close(&self) -> Vec<u8> {
        let outputs = unpoisoned(self.outputs.lock()).take();
        outputs.unwrap_or_default().committed
    }
}

/// One open output's part of the ledger. Dropping it uncommitted gives that back.
#[derive(Debug)]
pub(super) struct Claim {
    ledger: Arc<Ledger>,
    process: Arc<Process>,
    to: u32,
    charged: u64,
    is_committed: bool,
}

impl Claim {
    /// Counts `bytes` against the task's quota.
    pub(super) fn charge(&mut self, bytes: u64) -> Result<()> {
        let Ledger { quota, written, .. } = &*self.ledger;
        self.charged += bytes;
        let total = written.fetch_add(bytes, Relaxed) + bytes;
        if total > *quota {
            return Err(error!(
                Full,
                "the task's mailboxes would reach {total} bytes, over its quota of {quota}; raise \
                 the round's mailbox quota"
            ));
        }
        Ok(())
    }

    pub(super) fn commit(mut self, receipt: Receipt) -> Result<()> {
        let record = match receipt {
            Receipt::V1(handles) => Handle::encode_all(&handles),
            Receipt::V2(commit) => Commits {
                outputs: vec![commit],
            }
            .encode_to_vec(),
        };
        self.is_committed = true;

        let mut outputs = unpoisoned(self.ledger.outputs.lock());
        let outputs = outputs.as_mut().ok_or_else(task_has_ended)?;
        outputs.committed.extend(record);
        Ok(())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // In a forked child, the lock may belong to a thread that is gone.
        if self.is_committed || self.process.fork.inherited() {
            return;
        }
        self.ledger.written.fetch_sub(self.charged, Relaxed);
        if let Some(outputs) = unpoisoned(self.ledger.outputs.lock()).as_mut() {
            outputs.started.remove(&self.to);
        }
    }
}
