//! The writer's side of the disk: `ROOT/plancast-spool-RANDOM/TICKET/`.
//!
//! Work that grows with the files is only noted when it is asked for, and done a little at a time
//! in [`Spool::step`], so that the writer's other queries are served in between.

mod directories;
mod expansion;
mod removal;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io, mem};

use super::disk::{Process, disk_error};
use super::handle::Handle;
use super::id::dir_name;
use crate::error::{Result, error};
use directories::{Root, remove_spool, retry, shut};
use expansion::Expansion;
use removal::Removal;

/// A step takes up no further work after this long.
const STEP_TIME: Duration = Duration::from_millis(1);

/// One writer service's directory. Dropping it removes the files of all its rounds.
pub(crate) struct Spool {
    root: Root,
    path: PathBuf,
    lock: File,
    process: Arc<Process>,
    /// The directories of rounds, by ticket.
    dirs: HashMap<u64, PathBuf>,

    /// Directories that are waiting to be removed, oldest first.
    ended: VecDeque<PathBuf>,
    /// How many have ended. It tells apart those that had the same ticket.
    ended_count: u64,
    /// The edges whose files are waiting to be removed, by ticket. One pass takes them all.
    discarded: BTreeMap<u64, HashSet<(u32, u32)>>,
    /// One at a time, as it holds descriptors.
    removal: Option<Removal>,

    /// Only the first has begun.
    expansions: VecDeque<Expansion>,
    expanded: Vec<(u64, Result<()>)>,
}

impl Spool {
    /// Creates `root` if it is missing, sweeps what dead services left, and makes a spool in it.
    pub(crate) fn open(root: &Path) -> Result<Self> {
        let process = Process::current()?;
        let root = Root::open(root)?;
        let (lock, path) = retry(|| {
            let path = root.new_spool_path()?;
            Ok((root.create_spool(&path)?, path))
        })?;
        Ok(Self {
            root,
            path,
            lock,
            process,
            dirs: HashMap::new(),
            ended: VecDeque::new(),
            ended_count: 0,
            discarded: BTreeMap::new(),
            removal: None,
            expansions: VecDeque::new(),
            expanded: Vec::new(),
        })
    }

    /// Makes the directory of the round with this random ticket, and returns its absolute path.
    pub(crate) fn create(&mut self, ticket: u64) -> Result<PathBuf> {
        let dir = self.path.join(dir_name(ticket));
        let mut created = self.root.create_dir(&dir);

        // Cleaners of temporary directories take those that have long been empty.
        if matches!(&created, Err(cause) if cause.kind() == io::ErrorKind::NotFound) {
            self.lock = retry(|| self.root.create_spool(&self.path))?;
            created = self.root.create_dir(&dir);
        }

        created.map_err(|cause| disk_error(format_args!("create {}", dir.display()), cause))?;
        self.dirs.insert(ticket, dir.clone());
        Ok(dir)
    }

    /// The directory of a round, from its [creation](Self::create) to its [removal](Self::remove).
    pub(crate) fn dir(&self, ticket: u64) -> Option<&Path> {
        self.dirs.get(&ticket).map(PathBuf::as_path)
    }

    /// Notes that a round's files from the stage `from` to the stage `to` are no longer needed.
    pub(crate) fn discard(&mut self, ticket: u64, from: u32, to: u32) {
        if self.dirs.contains_key(&ticket) {
            self.discarded.entry(ticket).or_default().insert((from, to));
        }
    }

    /// Shuts a round's producers out, and notes that its directory is to go. Its expansions will
    /// end with `Cancelled`.
    pub(crate) fn remove(&mut self, ticket: u64) {
        let Some(dir) = self.dirs.remove(&ticket) else {
            return;
        };
        self.discarded.remove(&ticket);

        // Only the process that made a directory removes it.
        if !self.process.fork.inherited() {
            self.ended_count += 1;
            let extension = format!("{}.ended", self.ended_count);
            self.ended.push_back(shut(&dir, &extension));
        }
    }

    /// Notes that these files of format 1 are to be made from their producers' files of format 2.
    /// [`take_expanded`](Self::take_expanded) gives `job` back when that is over.
    pub(crate) fn expand(&mut self, job: u64, ticket: u64, handles: Vec<Handle>) {
        self.expansions
            .push_back(Expansion::new(job, ticket, handles));
    }

    /// The expansions that have ended since the last call.
    pub(crate) fn take_expanded(&mut self) -> Vec<(u64, Result<()>)> {
        mem::take(&mut self.expanded)
    }

    /// Removes and expands for a millisecond or two. Returns whether more is left.
    pub(crate) fn step(&mut self) -> bool {
        if !self.has_work() {
            return false;
        }

        let began = Instant::now();
        loop {
            self.step_removal();
            self.step_expansion();
            if !self.has_work() || began.elapsed() >= STEP_TIME {
                return self.has_work();
            }
        }
    }

    pub(crate) fn has_work(&self) -> bool {
        self.removal.is_some()
            || !self.ended.is_empty()
            || !self.discarded.is_empty()
            || !self.expansions.is_empty()
    }

    fn step_removal(&mut self) {
        if let Some(removal) = &mut self.removal {
            let has_more = removal.step();
            if !has_more {
                self.removal = None;
            }
        } else if let Some(dir) = self.ended.pop_front() {
            self.removal = Removal::of_directory(dir);
        } else if let Some((ticket, edges)) = self.discarded.pop_first()
            && let Some(dir) = self.dirs.get(&ticket)
        {
            self.removal = Removal::of_edges(dir, edges);
        }
    }

    fn step_expansion(&mut self) {
        let Some(expansion) = self.expansions.front_mut() else {
            return;
        };
        let stepped = match self.dirs.get(&expansion.ticket) {
            Some(dir) => expansion.step(dir, &self.process),
            None => Err(error!(Cancelled, "the mailboxes' query has ended")),
        };

        if !matches!(stepped, Ok(true)) {
            self.expanded.push((expansion.job, stepped.map(drop)));
            self.expansions.pop_front();
        }
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        if !self.process.fork.inherited() {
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
