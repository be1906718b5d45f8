//! The writer's side of the disk: `ROOT/plancast-spool-RANDOM/TICKET/`.
//!
//! Work that grows with the files is only noted when it is asked for, and done a little at a time
//! in [`Spool::step`], so that the writer's other queries are served in between.

mod directories;
mod removal;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fmt, io};

use super::format::{FileId, dir_name, disk_error};
use crate::Result;
use crate::sys::fork::ForkGuard;
use directories::{Root, remove_spool, retry, shut};
use removal::Removal;

/// A step takes up no further work after this long, which other queries then wait at most.
const STEP_TIME: Duration = Duration::from_millis(1);

/// One writer service's directory. Dropping it removes the files of all its rounds.
pub(crate) struct Spool {
    root: Root,
    path: PathBuf,
    lock: File,
    fork: ForkGuard,
    /// The instance of its writer, which consumers name when they fetch.
    #[cfg_attr(not(feature = "net"), expect(dead_code))]
    writer: u64,
    /// The directories of rounds, by ticket.
    dirs: HashMap<u64, PathBuf>,

    /// Directories that are waiting to be removed, oldest first.
    ended: VecDeque<PathBuf>,
    /// Those that could not be removed, as for want of a descriptor. One is tried again with each
    /// round that ends.
    leftovers: VecDeque<PathBuf>,
    /// How many have ended. It tells apart those that had the same ticket.
    ended_count: u64,
    /// The edges whose files are waiting to be removed, by ticket. One pass takes them all.
    discarded: BTreeMap<u64, HashSet<(u32, u32)>>,
    /// Single files that are waiting to be removed.
    discarded_files: Vec<PathBuf>,
    /// One at a time, as it holds descriptors.
    removal: Option<Removal>,
}

impl Spool {
    /// Creates `root` if it is missing, sweeps what dead services left, and makes a spool in it.
    pub(crate) fn open(root: &Path, writer: u64) -> Result<Self> {
        let fork = ForkGuard::new()?;
        let root = Root::open(root)?;
        let (lock, path) = retry(|| {
            let path = root.new_spool_path()?;
            Ok((root.create_spool(&path)?, path))
        })?;
        Ok(Self {
            root,
            path,
            lock,
            fork,
            writer,
            dirs: HashMap::new(),
            ended: VecDeque::new(),
            leftovers: VecDeque::new(),
            ended_count: 0,
            discarded: BTreeMap::new(),
            removal: None,
            discarded_files: Vec::new(),
        })
    }

    /// Removes what dead services have left in `root`, if that exists.
    pub(crate) fn sweep(root: &Path) -> Result<()> {
        if root.exists() {
            Root::open(root)?;
        }
        Ok(())
    }

    /// Makes the directory of the round with this random ticket, and returns its absolute path.
    pub(crate) fn create(&mut self, ticket: u64) -> Result<PathBuf> {
        let dir = self.path.join(dir_name(ticket));
        let mut created = self.root.create_dir(&dir);

        // Cleaners of temporary directories take those that have long been empty.
        if matches!(&created, Err(cause) if cause.kind() == io::ErrorKind::NotFound) {
            tracing::warn!(spool = %self.path.display(), "the mailbox directory has been removed");
            self.lock = retry(|| self.root.create_spool(&self.path))?;
            created = self.root.create_dir(&dir);
        }

        created.map_err(|cause| disk_error(format_args!("create {}", dir.display()), cause))?;
        self.dirs.insert(ticket, dir.clone());
        Ok(dir)
    }

    #[cfg(feature = "net")]
    pub(super) fn writer(&self) -> u64 {
        self.writer
    }

    /// The directory of a round, from its [creation](Self::create) to its [removal](Self::remove).
    pub(crate) fn dir(&self, ticket: u64) -> Option<&Path> {
        self.dirs.get(&ticket).map(PathBuf::as_path)
    }

    /// Notes that a round's files from the stage `from` to the stage `to` are no longer needed: those
    /// of these producers and attempts, or all if none is given.
    pub(crate) fn discard(&mut self, ticket: u64, from: u32, to: u32, outputs: &[(u32, u32)]) {
        let Some(dir) = self.dir(ticket) else {
            return;
        };
        let file = |&(producer, attempt): &(u32, u32)| {
            let id = FileId {
                ticket,
                from,
                producer,
                to,
                attempt,
            };
            dir.join(id.file_name())
        };
        let files: Vec<_> = outputs.iter().map(file).collect();

        if files.is_empty() {
            self.discarded.entry(ticket).or_default().insert((from, to));
        }
        self.discarded_files.extend(files);
    }

    /// Shuts a round's producers out, and notes that its directory is to go.
    pub(crate) fn remove(&mut self, ticket: u64) {
        let Some(dir) = self.dirs.remove(&ticket) else {
            return;
        };
        self.discarded.remove(&ticket);

        // Only the process that made a directory removes it.
        if !self.fork.inherited() {
            self.ended_count += 1;
            let extension = format!("{}.ended", self.ended_count);
            self.ended.push_back(shut(&dir, &extension));
            self.ended.extend(self.leftovers.pop_front());
        }
    }

    /// Removes files for a millisecond or two. Returns whether more is left.
    pub(crate) fn step(&mut self) -> bool {
        if !self.has_work() {
            return false;
        }

        let began = Instant::now();
        while self.has_work() && began.elapsed() < STEP_TIME {
            let Some(mut removal) = self.removal.take().or_else(|| self.next_removal()) else {
                continue;
            };
            if removal.step() {
                self.removal = Some(removal);
            } else {
                self.leftovers.extend(removal.into_leftover());
            }
        }
        self.has_work()
    }

    pub(crate) fn has_work(&self) -> bool {
        self.removal.is_some()
            || !self.ended.is_empty()
            || !self.discarded.is_empty()
            || !self.discarded_files.is_empty()
    }

    fn next_removal(&mut self) -> Option<Removal> {
        if !self.discarded_files.is_empty() {
            return Some(Removal::of_files(std::mem::take(&mut self.discarded_files)));
        }
        if let Some(dir) = self.ended.pop_front() {
            return Some(Removal::of_directory(dir));
        }
        let (ticket, edges) = self.discarded.pop_first()?;
        Some(Removal::of_edges(self.dir(ticket)?, edges))
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        if !self.fork.inherited() {
            remove_spool(&self.path);
        }
    }
}

impl fmt::Debug for Spool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Spool")
            .field("path", &self.path)
            .finish_non_exhaustive()
    }
}
