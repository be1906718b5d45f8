//! Removing files in steps that are short whatever their number and size.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};

use super::directories::remove_shut;
use crate::mailbox::format::{edge_of_file, log_failed_removal};

/// Freeing a file takes time for each of its pages, so a larger one is cut down by this much at a
/// time.
pub(super) const STEP_BYTES: u64 = 1 << 20;

/// One pass through some files.
pub(super) struct Removal {
    /// An item is `None` for a file that is to stay, so that passing over it is a step too.
    files: Box<dyn Iterator<Item = Option<PathBuf>> + Send + Sync + UnwindSafe + RefUnwindSafe>,
    /// The directory that goes after them.
    dir: Option<PathBuf>,
    /// A file that has lost its name, and the length that it still has.
    shrinking: Option<(File, u64)>,
}

impl Removal {
    /// Producers must have been shut out of `dir`.
    pub(super) fn of_directory(dir: PathBuf) -> Self {
        Self {
            files: Box::new(list(&dir).map(Some)),
            dir: Some(dir),
            shrinking: None,
        }
    }

    /// The files in `dir` that lead from and to these stages.
    pub(super) fn of_edges(dir: &Path, edges: HashSet<(u32, u32)>) -> Self {
        let select = move |path: PathBuf| {
            let edge = edge_of_file(path.file_name()?.to_str()?)?;
            edges.contains(&edge).then_some(path)
        };
        Self {
            files: Box::new(list(dir).map(select)),
            dir: None,
            shrinking: None,
        }
    }

    pub(super) fn of_files(files: Vec<PathBuf>) -> Self {
        Self {
            files: Box::new(files.into_iter().map(Some)),
            dir: None,
            shrinking: None,
        }
    }

    /// Once it is over, the directory that it has failed to remove.
    pub(super) fn into_leftover(self) -> Option<PathBuf> {
        self.dir
    }

    /// Deals with one file, or with [`STEP_BYTES`] of one. Returns false once it is over.
    pub(super) fn step(&mut self) -> bool {
        if let Some((file, len)) = self.shrinking.take() {
            // Closing frees the rest. Cutting to nothing would make ext4 flush the file first.
            if len > STEP_BYTES && file.set_len(len - STEP_BYTES).is_ok() {
                self.shrinking = Some((file, len - STEP_BYTES));
            }
            return true;
        }

        let Some(file) = self.files.next() else {
            self.dir = self.dir.take().filter(|dir| !remove_shut(dir));
            return false;
        };
        if let Some(path) = file {
            // While it is open, unlinking frees nothing. If this process dies, the kernel does.
            self.shrinking = open_if_large(&path);
            if let Err(cause) = fs::remove_file(&path) {
                log_failed_removal(&path, &cause);
            }
        }
        true
    }
}

/// What is in `dir`, as far as that can be read.
fn list(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(dir).inspect_err(|cause| log_failed_removal(dir, cause));
    let dir = dir.to_owned();
    let path = move |entry: io::Result<fs::DirEntry>| {
        let entry = entry.inspect_err(|cause| log_failed_removal(&dir, cause));
        Some(entry.ok()?.path())
    };
    entries.into_iter().flatten().map_while(path)
}

/// A file that has another name too is not ours to cut.
fn open_if_large(path: &Path) -> Option<(File, u64)> {
    let is_ours_and_large =
        |found: &fs::Metadata| found.is_file() && found.nlink() == 1 && found.len() > STEP_BYTES;
    if !is_ours_and_large(&fs::symlink_metadata(path).ok()?) {
        return None;
    }

    let mut options = File::options();
    options
        .write(true)
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    let file = options.open(path).ok()?;

    // Workers can write the directory, so the name may have changed hands meanwhile.
    let found = file.metadata().ok()?;
    is_ours_and_large(&found).then_some((file, found.len()))
}
