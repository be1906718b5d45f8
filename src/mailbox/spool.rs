//! The directories that hold mailboxes: `ROOT/plancast-spool-RANDOM/QUERY/`.
//!
//! A service holds an exclusive `flock` on its spool directory for life, and whoever can take that
//! lock may remove the directory. A kill at any step, of a removal too, leaves an unlocked
//! directory for the next sweep. A forked child shares the lock until it exits or calls `exec`,
//! which can only put a sweep off.

use std::fs::{self, DirBuilder, File, Metadata, Permissions, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{io, process};

use nix::unistd::geteuid;

use super::disk_error;
use crate::error::{Result, error};

const PREFIX: &str = "plancast-spool-";
const PRIVATE: u32 = 0o700;
const SHARED: u32 = 0o2770;
/// The bound on retries after losing a race.
const ATTEMPTS: usize = 64;

/// One writer service's directory. Dropping it removes the files of all its queries.
#[derive(Debug)]
pub(crate) struct Spool {
    // Declared first, so that it is removed while the lock is still held.
    dir: OwnedDir,
    mode: u32,
    _lock: File,
}

impl Spool {
    /// Creates `root` if it is missing, sweeps what dead services left, and makes a spool in it.
    pub(crate) fn open(root: &Path) -> Result<Self> {
        let failed = |e| disk_error(format_args!("open the spool root {}", root.display()), e);
        // Workers have working directories of their own, and a trailing slash hides a symlink.
        let root: PathBuf = std::path::absolute(root).map_err(failed)?.components().collect();
        if fs::symlink_metadata(&root).is_err() {
            DirBuilder::new().recursive(true).mode(PRIVATE).create(&root).map_err(failed)?;
        }
        let metadata = fs::symlink_metadata(&root).map_err(failed)?;
        check_root(&root, &metadata, geteuid().as_raw())?;
        let mode = if is_shared(&metadata) { SHARED } else { PRIVATE };
        sweep(&root).map_err(failed)?;

        // Another service's sweep can take the new directory before it is locked.
        for _ in 0..ATTEMPTS {
            let path = root.join(format!("{PREFIX}{:016x}", random()));
            match create_dir(&path, mode).and_then(|()| try_lock(&path)) {
                Ok(Some(lock)) => return Ok(Self { dir: OwnedDir::new(path), mode, _lock: lock }),
                Ok(None) => {}
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
                Err(cause) => {
                    let _ = fs::remove_dir(&path);
                    return Err(failed(cause));
                }
            }
        }
        Err(error!(Busy, "new directories in {} keep vanishing; use another", root.display()))
    }

    /// Makes the directory of the query with this random tag.
    pub(crate) fn query(&self, tag: u64) -> Result<QueryDir> {
        let path = self.dir.path.join(format!("{tag:016x}"));
        create_dir(&path, self.mode)
            .map_err(|cause| disk_error(format_args!("create {}", path.display()), cause))?;
        Ok(QueryDir(OwnedDir::new(path)))
    }
}

/// One query's directory. Dropping it removes its files, and makes its producers fail.
#[derive(Debug)]
pub(crate) struct QueryDir(OwnedDir);

impl QueryDir {
    /// An absolute path.
    pub(crate) fn path(&self) -> &Path {
        &self.0.path
    }
}

/// A directory that goes when the process that made it drops it.
#[derive(Debug)]
struct OwnedDir {
    path: PathBuf,
    creator: u32,
}

impl OwnedDir {
    fn new(path: PathBuf) -> Self {
        Self { path, creator: process::id() }
    }
}

impl Drop for OwnedDir {
    fn drop(&mut self) {
        if self.creator == process::id() {
            remove(&self.path);
        }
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
        Err(error!(Denied, "the spool root {root} is a symlink; name the directory itself"))
    } else if !metadata.is_dir() {
        Err(error!(InvalidInput, "the spool root {root} is a file; name a directory"))
    } else if owner != user {
        Err(error!(
            Denied,
            "the spool root {root} belongs to user {owner}; name a directory of user {user}"
        ))
    } else if metadata.mode() & (libc::S_IWOTH | libc::S_ISVTX) == libc::S_IWOTH {
        Err(error!(Denied, "any user can replace what is in the spool root {root}; `chmod o-w` it"))
    } else {
        Ok(())
    }
}

fn random() -> u64 {
    // A forked child repeats its parent's keys, so mix the process in.
    RandomState::new().hash_one(process::id())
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
            remove(&entry.path());
        }
    }
    Ok(())
}

fn is_spool_name(name: &str) -> bool {
    let name = name.strip_suffix(".ended").unwrap_or(name);
    name.strip_prefix(PREFIX).is_some_and(|digits| {
        digits.len() == 16 && digits.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'))
    })
}

/// Removes a directory in which producers may still be creating files.
///
/// They go by path, so the rename shuts them out. Only a call that was already past its lookup can
/// still add a name, hence the retries. What cannot be removed waits for a sweep.
fn remove(path: &Path) {
    let ended = path.with_extension("ended");
    // A rename can fail on a full disk, which is when removal matters most.
    let path = if fs::rename(path, &ended).is_ok() { &ended } else { path };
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
    use crate::ErrorKind;
    use crate::mailbox::tests::{ID, QUERY, names};
    use crate::mailbox::{PartitionId, PartitionWriter};

    fn chmod(path: &Path, mode: u32) {
        fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    }

    #[test]
    fn dropping_a_query_or_a_spool_removes_its_files() {
        let parent = tempfile::tempdir().unwrap();
        let root = parent.path().join("not/there");
        let spool = Spool::open(&root).unwrap();
        let [first, second] = [1, 2].map(|tag| spool.query(tag).unwrap());
        assert_eq!(spool.query(1).unwrap_err().kind(), ErrorKind::AlreadyExists);
        for query in [&first, &second] {
            PartitionWriter::create(query.path(), ID, QUERY).unwrap().commit().unwrap();
        }
        drop(first);
        assert_eq!(names(&spool.dir.path), ["0000000000000002"]);
        drop(spool);
        assert!(names(&root).is_empty());
    }

    #[test]
    fn a_sweep_takes_dead_spools_and_nothing_else() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path();
        let _live = Spool::open(root).unwrap();
        for name in ["notes", "plancast-spool-mine", "plancast-spool-0000000000000001.old"] {
            fs::create_dir(root.join(name)).unwrap();
        }
        fs::write(root.join("notes/keep"), "").unwrap();
        fs::write(root.join("plancast-spool-0000000000000002"), "").unwrap();
        symlink("notes", root.join("plancast-spool-0000000000000003")).unwrap();
        let kept = names(root);
        for dead in ["plancast-spool-00000000000000aa", "plancast-spool-00000000000000bb.ended"] {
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
                    for tag in 0..50 {
                        let spool = Spool::open(root.path()).unwrap();
                        assert!(spool.query(tag).unwrap().path().is_dir());
                    }
                });
            }
        });
    }

    #[test]
    fn another_process_does_not_remove_an_inherited_spool() {
        let root = tempfile::tempdir().unwrap();
        let mut spool = Spool::open(root.path()).unwrap();
        let path = spool.dir.path.clone();
        spool.dir.creator += 1;
        drop(spool);
        assert!(path.is_dir());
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
        for (root_mode, dirs, files) in
            [(0o770, 0o700, 0o600), (0o2750, 0o700, 0o600), (0o2770, 0o2770, 0o660)]
        {
            let root = tempfile::tempdir().unwrap();
            chmod(root.path(), root_mode);
            let spool = Spool::open(root.path()).unwrap();
            let query = spool.query(QUERY).unwrap();
            PartitionWriter::create(query.path(), ID, QUERY).unwrap().commit().unwrap();
            let modes = [&spool.dir.path, query.path(), &query.path().join(ID.file_name())]
                .map(|path| fs::metadata(path).unwrap().mode() & 0o7777);
            assert_eq!(modes, [dirs, dirs, files]);
        }
    }

    #[test]
    fn a_query_that_ends_under_busy_producers_leaves_nothing() {
        let root = tempfile::tempdir().unwrap();
        let spool = Spool::open(root.path()).unwrap();
        for tag in 0..20 {
            let query = spool.query(tag).unwrap();
            let dir = &query.path().to_owned();
            let (progress, progressed) = mpsc::channel();
            let produce = |producer| {
                (0..u32::MAX).try_for_each(|partition| {
                    let id = PartitionId { producer, partition, ..ID };
                    let committed = PartitionWriter::create(dir, id, tag).and_then(|w| w.commit());
                    progress.send(()).unwrap();
                    committed.map(drop)
                })
            };
            thread::scope(|scope| {
                let producers = [0, 1, 2].map(|producer| scope.spawn(move || produce(producer)));
                progressed.iter().take(3).for_each(drop);
                drop(query);
                for producer in producers {
                    assert_eq!(producer.join().unwrap().unwrap_err().kind(), ErrorKind::Cancelled);
                }
            });
            assert!(names(&spool.dir.path).is_empty());
        }
    }
}
