//! The directories that hold mailboxes: `ROOT/plancast-spool-RANDOM/TICKET/`.
//!
//! A service holds an exclusive `flock` on its spool directory for life, and whoever can take that
//! lock may remove the directory. A kill at any step, of a removal too, leaves an unlocked
//! directory for the next sweep. A forked child shares the lock until it exits or calls `exec`,
//! which can only put a sweep off.

use std::collections::VecDeque;
use std::fs::{self, DirBuilder, File, Metadata, Permissions, ReadDir, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use rustix::process::geteuid;

use super::disk_error;
use crate::error::{ErrorKind, Result, error};
use crate::sys::fork::ForkGuard;
use crate::sys::sync::unpoisoned;

const PREFIX: &str = "plancast-spool-";
const PRIVATE: u32 = 0o700;
const SHARED: u32 = 0o2770;
/// The bound on retries after losing a race.
const ATTEMPTS: usize = 64;
/// Unlinking takes time for each file and for each page of it, while the service's other queries
/// wait. One batch ends after this many files or bytes.
const BATCH_FILES: usize = 256;
const BATCH_BYTES: u64 = 32 << 20;

/// One writer service's directory. Dropping it removes the files of all its queries.
#[derive(Debug)]
pub(crate) struct Spool {
    path: PathBuf,
    mode: u32,
    shared: Arc<Shared>,
    _lock: File,
}

/// What a spool shares with its queries' directories.
#[derive(Debug)]
struct Shared {
    /// Only the process that made a directory removes it.
    fork: ForkGuard,
    /// The directories of ended queries that one batch did not empty, oldest first.
    ended: Mutex<VecDeque<Removal>>,
}

impl Spool {
    /// Creates `root` if it is missing, sweeps what dead services left, and makes a spool in it.
    pub(crate) fn open(root: &Path) -> Result<Self> {
        // Another service's sweep can take the new directory before it is locked, and one on its
        // way out can take an empty root.
        for _ in 1..ATTEMPTS {
            match Self::try_open(root) {
                Err(lost) if matches!(lost.kind(), ErrorKind::NotFound | ErrorKind::Busy) => {}
                opened => return opened,
            }
        }
        Self::try_open(root)
    }

    fn try_open(root: &Path) -> Result<Self> {
        let failed = |e| {
            disk_error(
                format_args!("open the mailbox directory {}", root.display()),
                e,
            )
        };
        // Workers have working directories of their own, and a trailing slash hides a symlink.
        let root: PathBuf = std::path::absolute(root)
            .map_err(failed)?
            .components()
            .collect();
        if fs::symlink_metadata(&root).is_err() {
            DirBuilder::new()
                .recursive(true)
                .mode(PRIVATE)
                .create(&root)
                .map_err(failed)?;
        }
        let metadata = fs::symlink_metadata(&root).map_err(failed)?;
        check_root(&root, &metadata, geteuid().as_raw())?;
        let mode = if is_shared(&metadata) {
            SHARED
        } else {
            PRIVATE
        };
        sweep(&root).map_err(failed)?;

        let shared = Arc::new(Shared {
            fork: ForkGuard::new()?,
            ended: Mutex::default(),
        });
        let path = root.join(format!("{PREFIX}{:016x}", crate::sys::random()?));
        match create_dir(&path, mode).and_then(|()| try_lock(&path)) {
            Ok(Some(lock)) => Ok(Self {
                path,
                mode,
                shared,
                _lock: lock,
            }),
            Ok(None) => Err(error!(
                Busy,
                "new directories in {} keep vanishing; use another",
                root.display()
            )),
            Err(cause) => {
                let _ = fs::remove_dir(&path);
                Err(failed(cause))
            }
        }
    }

    /// Makes the directory of the query with this random ticket.
    pub(crate) fn query(&self, ticket: u64) -> Result<QueryDir> {
        let path = self.path.join(format!("{ticket:016x}"));
        create_dir(&path, self.mode)
            .map_err(|cause| disk_error(format_args!("create {}", path.display()), cause))?;
        Ok(QueryDir {
            path,
            shared: Arc::clone(&self.shared),
        })
    }

    /// Removes some of the files that ended queries have left. Returns whether there are more.
    pub(crate) fn remove_batch(&self) -> bool {
        let mut ended = unpoisoned(self.shared.ended.lock());
        if ended.front_mut().is_some_and(Removal::advance) {
            ended.pop_front();
        }
        !ended.is_empty()
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        if !self.shared.fork.inherited() {
            remove(&shut(&self.path));
        }
    }
}

/// One query's directory. Dropping it makes its producers fail and removes a batch of its files.
/// Any others are left to [`Spool::remove_batch`].
#[derive(Debug)]
pub(crate) struct QueryDir {
    path: PathBuf,
    shared: Arc<Shared>,
}

impl QueryDir {
    /// An absolute path.
    pub(crate) fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for QueryDir {
    fn drop(&mut self) {
        if self.shared.fork.inherited() {
            return;
        }
        let path = shut(&self.path);
        let Ok(files) = fs::read_dir(&path) else {
            return;
        };
        let mut removal = Removal { path, files };
        if !removal.advance() {
            unpoisoned(self.shared.ended.lock()).push_back(removal);
        }
    }
}

/// A directory that is being emptied.
#[derive(Debug)]
struct Removal {
    path: PathBuf,
    files: ReadDir,
}

impl Removal {
    /// Unlinks one batch. True once it is over.
    fn advance(&mut self) -> bool {
        let mut bytes = 0;
        for _ in 0..BATCH_FILES {
            let Some(Ok(file)) = self.files.next() else {
                remove(&self.path);
                return true;
            };
            bytes += file.metadata().map_or(0, |found| found.len());
            let _ = fs::remove_file(file.path());
            if bytes >= BATCH_BYTES {
                break;
            }
        }
        false
    }
}

/// The mode for a file in `dir`.
pub(super) fn file_mode(dir: &Metadata) -> u32 {
    if is_shared(dir) { 0o660 } else { 0o600 }
}

fn is_shared(dir: &Metadata) -> bool {
    let bits = libc::S_ISGID | libc::S_IWGRP;
    dir.mode() & bits == bits
}

fn check_root(root: &Path, metadata: &Metadata, user: u32) -> Result<()> {
    let (root, owner) = (root.display(), metadata.uid());
    if metadata.is_symlink() {
        Err(error!(
            Denied,
            "the mailbox directory {root} is a symlink; name the directory itself"
        ))
    } else if !metadata.is_dir() {
        Err(error!(
            InvalidInput,
            "the mailbox directory {root} is a file; name a directory"
        ))
    } else if owner != user {
        Err(error!(
            Denied,
            "the mailbox directory {root} belongs to user {owner}; name a directory of user {user}"
        ))
    } else if metadata.mode() & (libc::S_IWOTH | libc::S_ISVTX) == libc::S_IWOTH {
        Err(error!(
            Denied,
            "any user can replace what is in the mailbox directory {root}; `chmod o-w` it"
        ))
    } else {
        Ok(())
    }
}

fn create_dir(path: &Path, mode: u32) -> io::Result<()> {
    DirBuilder::new().mode(mode).create(path)?;
    // `mkdir` applies the umask.
    fs::set_permissions(path, Permissions::from_mode(mode))
}

/// Locks a directory of this user's, unless somebody holds it.
fn try_lock(path: &Path) -> io::Result<Option<File>> {
    let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
    let dir = File::options().read(true).custom_flags(flags).open(path)?;
    if dir.metadata()?.uid() != geteuid().as_raw() {
        return Ok(None);
    }
    match dir.try_lock() {
        // The last holder may have removed it since it was opened.
        Ok(()) => Ok(path.try_exists()?.then_some(dir)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(cause)) => Err(cause),
    }
}

fn sweep(root: &Path) -> io::Result<()> {
    for entry in fs::read_dir(root)? {
        let entry = entry?;
        if entry.file_name().to_str().is_some_and(is_spool_name)
            && let Ok(Some(_lock)) = try_lock(&entry.path())
        {
            remove(&shut(&entry.path()));
        }
    }
    Ok(())
}

fn is_spool_name(name: &str) -> bool {
    let name = name.strip_suffix(".ended").unwrap_or(name);
    name.strip_prefix(PREFIX).is_some_and(|digits| {
        digits.len() == 16
            && digits
                .bytes()
                .all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'))
    })
}

/// Shuts producers out of a directory, and returns where it is now. They go by path.
fn shut(path: &Path) -> PathBuf {
    let ended = path.with_extension("ended");
    // A rename can fail on a full disk, which is when removal matters most.
    if fs::rename(path, &ended).is_ok() {
        ended
    } else {
        path.into()
    }
}

/// Removes a directory that has been [shut]. Only a producer's call that was already past its
/// lookup can still add a name, hence the retries. What cannot be removed waits for a sweep.
fn remove(path: &Path) {
    for _ in 0..ATTEMPTS {
        match fs::remove_dir_all(path) {
            Err(cause) if cause.kind() == io::ErrorKind::DirectoryNotEmpty => {}
            _ => return,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;
    use std::sync::mpsc;
    use std::thread;

    use super::*;
    use crate::mailbox::PartitionId;
    use crate::mailbox::tests::{ID, TICKET, create, names};

    fn chmod(path: &Path, mode: u32) {
        fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    }

    #[test]
    fn dropping_a_query_or_a_spool_removes_its_files() {
        let parent = tempfile::tempdir().unwrap();
        let root = parent.path().join("not/there");
        let spool = Spool::open(&root).unwrap();
        let [first, second] = [1, 2].map(|ticket| spool.query(ticket).unwrap());
        assert_eq!(spool.query(1).unwrap_err().kind(), ErrorKind::AlreadyExists);
        for query in [&first, &second] {
            create(query.path(), ID, TICKET).unwrap().commit().unwrap();
        }
        drop(first);
        assert_eq!(names(&spool.path), ["0000000000000002"]);
        drop(spool);
        assert!(names(&root).is_empty());
    }

    #[test]
    fn a_sweep_takes_dead_spools_and_nothing_else() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path();
        let _live = Spool::open(root).unwrap();
        for name in [
            "notes",
            "plancast-spool-mine",
            "plancast-spool-0000000000000001.old",
        ] {
            fs::create_dir(root.join(name)).unwrap();
        }
        fs::write(root.join("notes/keep"), "").unwrap();
        fs::write(root.join("plancast-spool-0000000000000002"), "").unwrap();
        symlink("notes", root.join("plancast-spool-0000000000000003")).unwrap();
        let kept = names(root);
        for dead in [
            "plancast-spool-00000000000000aa",
            "plancast-spool-00000000000000bb.ended",
        ] {
            fs::create_dir_all(root.join(dead).join("query")).unwrap();
            fs::write(root.join(dead).join("query/1-2-3-4.partial"), "rows").unwrap();
        }
        drop(Spool::open(root).unwrap());
        assert_eq!(names(root), kept);
        assert_eq!(names(&root.join("notes")), ["keep"]);
    }

    #[test]
    fn services_that_start_together_keep_their_own_spools() {
        let root = tempfile::tempdir().unwrap();
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    for ticket in 0..50 {
                        let spool = Spool::open(root.path()).unwrap();
                        assert!(spool.query(ticket).unwrap().path().is_dir());
                    }
                });
            }
        });
    }

    #[test]
    fn many_or_large_files_go_a_batch_at_a_time_or_with_the_spool() {
        let root = tempfile::tempdir().unwrap();
        let spool = Spool::open(root.path()).unwrap();
        let end_with = |files: usize, len| {
            let query = spool.query(1).unwrap();
            for name in 0..files {
                File::create(query.path().join(name.to_string()))
                    .unwrap()
                    .set_len(len)
                    .unwrap();
            }
        };
        let left = || names(&spool.path.join("0000000000000001.ended")).len();
        for (batch, len) in [(BATCH_FILES, 0), (2, BATCH_BYTES / 2)] {
            end_with(2 * batch + 1, len);
            assert_eq!(left(), batch + 1);
            assert_eq!((spool.remove_batch(), left()), (true, 1));
            assert!(!spool.remove_batch() && names(&spool.path).is_empty());
        }
        end_with(2, BATCH_BYTES);
        drop(spool);
        assert!(names(root.path()).is_empty());
    }

    #[test]
    fn a_root_that_others_control_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path();
        let refusal = |path: &Path| Spool::open(path).unwrap_err().kind();
        symlink(root, root.join("link")).unwrap();
        assert_eq!(refusal(&root.join("link")), ErrorKind::Denied);
        assert_eq!(refusal(&root.join("link/")), ErrorKind::Denied);
        fs::write(root.join("file"), "").unwrap();
        assert_eq!(refusal(&root.join("file")), ErrorKind::InvalidInput);
        let metadata = fs::metadata(root).unwrap();
        let foreign = check_root(root, &metadata, metadata.uid() + 1);
        assert_eq!(foreign.unwrap_err().kind(), ErrorKind::Denied);
        chmod(root, 0o777);
        assert_eq!(refusal(root), ErrorKind::Denied);
    }

    #[test]
    fn only_a_setgid_group_writable_root_lets_the_group_in() {
        for (root_mode, dirs, files) in [
            (0o770, 0o700, 0o600),
            (0o2750, 0o700, 0o600),
            (0o2770, 0o2770, 0o660),
        ] {
            let root = tempfile::tempdir().unwrap();
            chmod(root.path(), root_mode);
            let spool = Spool::open(root.path()).unwrap();
            let query = spool.query(TICKET).unwrap();
            create(query.path(), ID, TICKET).unwrap().commit().unwrap();
            let modes = [
                &spool.path,
                query.path(),
                &query.path().join(ID.file_name()),
            ]
            .map(|path| fs::metadata(path).unwrap().mode() & 0o7777);
            assert_eq!(modes, [dirs, dirs, files]);
        }
    }

    #[test]
    fn a_query_that_ends_under_busy_producers_leaves_nothing() {
        let root = tempfile::tempdir().unwrap();
        let spool = Spool::open(root.path()).unwrap();
        for ticket in 0..20 {
            let query = spool.query(ticket).unwrap();
            let dir = &query.path().to_owned();
            let (progress, progressed) = mpsc::channel();
            let produce = |producer| {
                (0..u32::MAX).try_for_each(|partition| {
                    let id = PartitionId {
                        producer,
                        partition,
                        ..ID
                    };
                    let committed = create(dir, id, ticket).and_then(|w| w.commit());
                    progress.send(()).unwrap();
                    committed.map(drop)
                })
            };
            thread::scope(|scope| {
                let producers = [0, 1, 2].map(|producer| scope.spawn(move || produce(producer)));
                progressed.iter().take(3).for_each(drop);
                drop(query);
                for producer in producers {
                    assert_eq!(
                        producer.join().unwrap().unwrap_err().kind(),
                        ErrorKind::Cancelled
                    );
                }
            });
            while spool.remove_batch() {}
            assert!(names(&spool.path).is_empty());
        }
    }
}
