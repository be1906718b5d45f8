//! Making, locking and sweeping the root and the spools in it.
//!
//! A service holds an exclusive `flock` on its spool directory for life, and whoever can take that
//! lock may remove the directory. A kill at any step, of a removal too, leaves an unlocked
//! directory for the next sweep. A forked child shares the lock until it exits or calls `exec`,
//! which can only put a sweep off.

use std::fs::{self, DirBuilder, File, Metadata, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use rustix::process::geteuid;

use crate::error::{Error, ErrorKind, Result, error};
use crate::mailbox::disk::{disk_error, is_shared};

const PREFIX: &str = "plancast-spool-";
const PRIVATE: u32 = 0o700;
const SHARED: u32 = 0o2770;
/// The bound on retries after losing a race.
const ATTEMPTS: usize = 64;

/// The directory that the service was given. Several services may share it.
#[derive(Debug)]
pub(super) struct Root {
    path: PathBuf,
    /// The group that workers of other users are in.
    shared_with: Option<u32>,
}

impl Root {
    /// Creates it if it is missing, and sweeps what dead services have left.
    pub(super) fn open(path: &Path) -> Result<Self> {
        // Workers have working directories of their own, and a trailing slash hides a symlink.
        let absolute = std::path::absolute(path).map_err(|cause| open_error(path, cause))?;
        let mut root = Self {
            path: absolute.components().collect(),
            shared_with: None,
        };

        let metadata = retry(|| {
            let metadata = root.ensure_exists()?;
            sweep(&root.path).map_err(|cause| open_error(path, cause))?;
            Ok(metadata)
        })?;
        if is_shared(&metadata) {
            root.shared_with = Some(metadata.gid());
        }
        Ok(root)
    }

    /// A path for a spool that no service has had.
    pub(super) fn new_spool_path(&self) -> Result<PathBuf> {
        let name = format!("{PREFIX}{:016x}", crate::sys::random()?);
        Ok(self.path.join(name))
    }

    /// Makes a spool, and the root too if that has gone. Returns the spool's lock.
    pub(super) fn create_spool(&self, path: &Path) -> Result<File> {
        self.ensure_exists()?;
        match self.create_dir(path).and_then(|()| try_lock(path)) {
            Ok(Some(lock)) => Ok(lock),
            Ok(None) => Err(error!(
                Busy,
                "new directories in {} keep vanishing; use another",
                self.path.display()
            )),
            Err(cause) => {
                let _ = fs::remove_dir(path);
                Err(open_error(&self.path, cause))
            }
        }
    }

    /// Makes a directory that those who can use the root can use.
    pub(super) fn create_dir(&self, path: &Path) -> io::Result<()> {
        let mode = self.shared_with.map_or(PRIVATE, |_| SHARED);
        DirBuilder::new().mode(mode).create(path)?;
        // `mkdir` applies the umask.
        fs::set_permissions(path, Permissions::from_mode(mode))
    }

    fn ensure_exists(&self) -> Result<Metadata> {
        let failed = |cause| open_error(&self.path, cause);
        if fs::symlink_metadata(&self.path).is_err() {
            let mut builder = DirBuilder::new();
            builder.recursive(true).mode(PRIVATE);
            builder.create(&self.path).map_err(failed)?;

            // It was shared before a cleaner removed it.
            if self.shared_with.is_some() {
                chown(&self.path, None, self.shared_with).map_err(failed)?;
                fs::set_permissions(&self.path, Permissions::from_mode(SHARED)).map_err(failed)?;
            }
        }

        let metadata = fs::symlink_metadata(&self.path).map_err(failed)?;
        check_root(&self.path, &metadata, geteuid().as_raw())?;
        Ok(metadata)
    }
}

/// Another service's sweep can take a new spool before it is locked, and a service on its way out
/// can take an empty root.
pub(super) fn retry<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    for _ in 1..ATTEMPTS {
        match attempt() {
            Err(lost) if matches!(lost.kind(), ErrorKind::NotFound | ErrorKind::Busy) => {}
            outcome => return outcome,
        }
    }
    attempt()
}

fn open_error(root: &Path, cause: io::Error) -> Error {
    let root = root.display();
    disk_error(format_args!("open the mailbox directory {root}"), cause)
}

pub(super) fn check_root(root: &Path, metadata: &Metadata, user: u32) -> Result<()> {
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
            remove_spool(&entry.path());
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

/// Shuts producers out of a directory by renaming it, as they go by path. Returns where it is now.
pub(super) fn shut(path: &Path, extension: &str) -> PathBuf {
    let ended = path.with_extension(extension);
    // A rename can fail on a full disk, which is when removal matters most.
    match fs::rename(path, &ended) {
        Ok(()) => ended,
        Err(_) => path.into(),
    }
}

/// Removes a spool at once, however long that takes.
pub(super) fn remove_spool(path: &Path) {
    remove_shut(&shut(path, "ended"));
}

/// Removes a directory that has been [shut]. Only a producer's call that was already past its
/// lookup can still add a name, hence the retries. What cannot be removed waits for a sweep.
pub(super) fn remove_shut(path: &Path) {
    for _ in 0..ATTEMPTS {
        match fs::remove_dir_all(path) {
            Err(cause) if cause.kind() == io::ErrorKind::DirectoryNotEmpty => {}
            _ => return,
        }
    }
}
