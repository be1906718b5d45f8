//! Removing files in steps that are short whatever their number and size.

use std::collections::HashSet;
use std::fs::{self, DirEntry, File, ReadDir};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::directories::remove_shut;
use crate::mailbox::id::edge_of_file;

/// Freeing a file takes time for each of its pages, so a larger one is cut down by this much at a
/// time.
pub(super) const STEP_BYTES: u64 = 1 << 20;

/// One pass through a directory.
#[derive(Debug)]
pub(super) struct Removal {
    scope: Scope,
    entries: ReadDir,
    /// A file that has lost its name, and the length that it still has.
    shrinking: Option<(File, u64)>,
}

#[derive(Debug)]
enum Scope {
    /// Everything, and then the directory itself.
    Directory(PathBuf),
    /// The files that lead from and to these stages.
    Edges(HashSet<(u32, u32)>),
}

impl Removal {
    /// `None` if `dir` has gone already. Producers must have been shut out of it.
    pub(super) fn of_directory(dir: PathBuf) -> Option<Self> {
        Self::new(&dir.clone(), Scope::Directory(dir))
    }

    /// `None` if `dir` has gone already.
    pub(super) fn of_edges(dir: &Path, edges: HashSet<(u32, u32)>) -> Option<Self> {
        Self::new(dir, Scope::Edges(edges))
    }

    fn new(dir: &Path, scope: Scope) -> Option<Self> {
        Some(Self {
            scope,
            entries: fs::read_dir(dir).ok()?,
            shrinking: None,
        })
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

        let Some(Ok(entry)) = self.entries.next() else {
            if let Scope::Directory(dir) = &self.scope {
                remove_shut(dir);
            }
            return false;
        };
        if self.scope.covers(&entry) {
            // While it is open, unlinking frees nothing. If this process dies, the kernel does.
            self.shrinking = open_if_large(&entry);
            let _ = fs::remove_file(entry.path());
        }
        true
    }
}

impl Scope {
    fn covers(&self, entry: &DirEntry) -> bool {
        let Self::Edges(edges) = self else {
            return true;
        };
        let edge = entry.file_name().to_str().and_then(edge_of_file);
        edge.is_some_and(|edge| edges.contains(&edge))
    }
}

/// A file that has another name too is not ours to cut.
fn open_if_large(entry: &DirEntry) -> Option<(File, u64)> {
    let is_ours_and_large =
        |found: &fs::Metadata| found.is_file() && found.nlink() == 1 && found.len() > STEP_BYTES;
    if !is_ours_and_large(&entry.metadata().ok()?) {
        return None;
    }

    let mut options = File::options();
    options
        .write(true)
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    let file = options.open(entry.path()).ok()?;

    // Workers can write the directory, so the name may have changed hands meanwhile.
    let found = file.metadata().ok()?;
    is_ours_and_large(&found).then_some((file, found.len()))
}
