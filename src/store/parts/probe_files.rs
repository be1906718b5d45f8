//! Probe files, which keep a sweep linear in the slots.
//!
//! The kernel keeps a file's locks in a list, so asking after each of *n* locks on the store's file
//! takes *n*² steps. A handle therefore repeats its lock on an empty file beside the store, which it
//! shares with few others, and a sweep asks there first.
//!
//! A lock found there shows life. Its absence shows nothing, and the store's own file decides. So a
//! probe file that is missing, refused or replaced only costs time.

use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;

use super::file::StoreFile;
use crate::sys::file;
use crate::sys::liveness::{self, LivenessLock};

/// The first so many slots have no probe file, so most stores never have one.
const SLOTS_PER_FILE: usize = 64;

pub(crate) struct ProbeFiles {
    file: StoreFile,
}

impl ProbeFiles {
    pub(crate) fn new(file: StoreFile) -> Self {
        Self { file }
    }

    /// Repeats the lock on `slot` in its probe file, if that can be done.
    pub(crate) fn join(&self, slot: usize, lock: &mut LivenessLock) {
        if let Some(path) = self.path_for(slot) {
            let open = || file::open_or_create_trusted(&path, self.file.group()?);
            let _ = lock.repeat_on(open, slot as u64);
        }
    }

    /// Those of `slots` that no probe file shows to be alive.
    pub(crate) fn unproven(&self, slots: Range<usize>) -> impl Iterator<Item = usize> {
        let end = slots.end;
        slots.step_by(SLOTS_PER_FILE).flat_map(move |first| {
            let probe_file = self.open(first);
            (first..end.min(first + SLOTS_PER_FILE)).filter(move |slot| {
                let is_proven = |file| liveness::is_surely_held(file, *slot as u64);
                !probe_file.as_ref().is_some_and(is_proven)
            })
        })
    }

    /// Removes the probe file of `slot` if nobody has a lock there any more.
    pub(crate) fn remove_if_unused(&self, slot: usize) {
        if self
            .open(slot)
            .is_some_and(|file| liveness::is_unlocked(&file))
        {
            self.remove(slot);
        }
    }

    /// Removes the probe files of all of `slots`.
    pub(crate) fn remove_all(&self, slots: Range<usize>) {
        for first in slots.step_by(SLOTS_PER_FILE) {
            self.remove(first);
        }
    }

    fn remove(&self, slot: usize) {
        if let Some(path) = self.path_for(slot) {
            // Another user's file may have to stay. It is empty, and serves the next handle.
            let _ = std::fs::remove_file(path);
        }
    }

    /// Whoever could lock the file could pass the dead off as living, so it is trusted as a store is.
    fn open(&self, slot: usize) -> Option<File> {
        let path = self.path_for(slot)?;
        file::open_trusted(&path, self.file.group().ok()?).ok()
    }

    fn path_for(&self, slot: usize) -> Option<PathBuf> {
        match slot / SLOTS_PER_FILE {
            0 => None,
            number => Some(self.file.companion(format_args!("probe-{number}"))),
        }
    }
}
