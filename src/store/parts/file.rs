//! The store's file, and the status that all its users share.

use std::fmt;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crate::error::error;
use crate::store::format::Status;
use crate::sys::records::Record;
use crate::sys::sync::Relaxed;
use crate::sys::{crash_point, file};
use crate::{Error, Result};

#[derive(Clone)]
pub(crate) struct StoreFile {
    status: Record<Status>,
    opened: Arc<Opened>,
}

struct Opened {
    file: File,
    path: PathBuf,
    id: u64,
}

impl StoreFile {
    pub(crate) fn new(file: File, path: PathBuf, id: u64, status: Record<Status>) -> Self {
        Self {
            status,
            opened: Arc::new(Opened { file, path, id }),
        }
    }

    #[inline]
    pub(crate) fn as_file(&self) -> &File {
        &self.opened.file
    }

    pub(crate) fn path(&self) -> &Path {
        &self.opened.path
    }

    /// The path of a file that lies beside the store, and belongs to this life of it.
    pub(super) fn companion(&self, suffix: fmt::Arguments<'_>) -> PathBuf {
        let name = format!(".plancast-{:016x}-{suffix}", self.opened.id);
        self.path().with_file_name(name)
    }

    /// The group that the store is shared with, as its companions must be.
    pub(crate) fn group(&self) -> Result<Option<u32>> {
        Ok(file::shared_group(&file::metadata(self.as_file())?))
    }

    #[inline]
    pub(crate) fn status(&self) -> &Status {
        &self.status
    }

    /// Fails once the store is known to have been removed.
    #[inline]
    pub(crate) fn check_present(&self) -> Result<()> {
        // Relaxed: the flag guards no data, and sleepers are ordered by their signal's fences.
        if self.status.removed.load(Relaxed) == 0 {
            Ok(())
        } else {
            Err(self.removed())
        }
    }

    /// Records it if the file has lost its name. True only for the first to do so.
    pub(crate) fn flag_if_removed(&self) -> bool {
        if !file::is_unlinked(self.as_file()) {
            return false;
        }
        let is_first = self.status.removed.swap(1, Relaxed) == 0; // See `check_present`.
        crash_point!("remove.flagged");
        is_first
    }

    /// Whether it is the caller's turn to sweep, because nobody has for `interval`.
    #[inline]
    pub(crate) fn claim_sweep(&self, now_ms: u64, interval: Duration) -> bool {
        // Relaxed: this only spreads the work. Two sweeps at once are harmless.
        let swept_at_ms = &self.status.swept_at_ms;
        let then_ms = swept_at_ms.load(Relaxed);
        if now_ms.abs_diff(then_ms) < interval.as_millis() as u64 {
            return false;
        }

        let claimed = swept_at_ms.compare_exchange(then_ms, now_ms, Relaxed, Relaxed);
        crash_point!("sweep.claimed");
        claimed.is_ok()
    }

    /// Fails with `Damaged` unless an invariant `holds`.
    pub(crate) fn require(&self, holds: bool, otherwise: fmt::Arguments<'_>) -> Result<()> {
        if holds {
            Ok(())
        } else {
            Err(self.damaged(&otherwise.to_string()))
        }
    }

    #[cold]
    pub(crate) fn damaged(&self, what: &str) -> Error {
        let path = self.path().display();
        error!(
            Damaged,
            "the store {path} is damaged: {what}; remove it and create it again"
        )
    }

    #[cold]
    fn removed(&self) -> Error {
        error!(
            Removed,
            "the store {} was removed; create and open it again (if nobody meant to remove it, \
             see RemoveIPC in logind.conf)",
            self.path().display()
        )
    }
}
