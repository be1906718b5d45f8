//! What ends a wait for another host.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::Result;
use crate::error::error;
use crate::mailbox::context::TaskContext;

/// Tells one reader that its task should stop, or that its batches are no longer wanted.
#[derive(Clone)]
pub(in crate::mailbox) struct Stop {
    context: Arc<TaskContext>,
    /// Relaxed: it guards no data.
    is_abandoned: Arc<AtomicBool>,
}

impl Stop {
    pub(in crate::mailbox) fn new(context: &Arc<TaskContext>) -> Self {
        Self {
            context: Arc::clone(context),
            is_abandoned: Arc::default(),
        }
    }

    pub(in crate::mailbox) fn abandon(&self) {
        self.is_abandoned.store(true, Relaxed);
    }

    pub(in crate::mailbox) fn check(&self) -> Result<()> {
        self.context.check()?;
        if self.is_abandoned.load(Relaxed) {
            return Err(error!(Cancelled, "the stream was dropped"));
        }
        Ok(())
    }
}
