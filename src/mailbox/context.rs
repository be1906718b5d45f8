//! What the inputs and outputs of one task share.

use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::handle::Locations;
use super::id::dir_name;
use crate::error::error;
use crate::{Error, Result};

/// Fails once the task should stop, and in a forked child.
pub(crate) type Watch = Box<dyn Fn() -> Result<()> + Send + Sync>;

pub(super) struct TaskContext {
    pub(super) locations: Locations,
    watch: Watch,
    /// Relaxed: it guards no data.
    has_ended: AtomicBool,
    /// How many local files its readers keep open. Relaxed: a count that orders nothing.
    pub(super) open_files: AtomicUsize,
}

impl TaskContext {
    pub(super) fn new(locations: Locations, watch: Watch) -> Self {
        Self {
            locations,
            watch,
            has_ended: AtomicBool::new(false),
            open_files: AtomicUsize::new(0),
        }
    }

    /// Fails once the task has ended or should stop.
    ///
    /// It comes before any lock is taken: in a forked child, that may be held for ever.
    pub(super) fn check(&self) -> Result<()> {
        (self.watch)()?;
        if self.has_ended.load(Relaxed) {
            return Err(task_has_ended());
        }
        Ok(())
    }

    /// A cancel also breaks streams and removes files, and is then the better explanation.
    pub(super) fn explain(&self, error: Error) -> Error {
        self.check().err().unwrap_or(error)
    }

    pub(super) fn end(&self) {
        self.has_ended.store(true, Relaxed);
    }

    /// This host's directory for the round with `ticket`, which need not be the task's own.
    pub(super) fn dir(&self, ticket: u64) -> PathBuf {
        if ticket == self.locations.ticket {
            self.locations.dir.clone()
        } else {
            self.locations.dir.with_file_name(dir_name(ticket))
        }
    }
}

impl fmt::Debug for TaskContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TaskContext").finish_non_exhaustive()
    }
}

pub(super) fn task_has_ended() -> Error {
    error!(
        InvalidInput,
        "the task has ended; use its mailboxes before that"
    )
}
