//! Making, locking and sweeping the root and the spools in it.
//!
//! A service holds an exclusive `flock` on its spool directory for life, and whoever can take that
//! lock may remove the directory. A kill at any step, of a removal too, leaves an unlocked
//! directory for the next sweep. A forked child shares the lock until it exits or calls `exec`,
//! which can only put a sweep off.
//!
//! NFS keeps a directory's locks on the client, so another machine's live spool would look dead. A
//! spool's name therefore says in which boot of which machine it was made, and one of another boot is
//! swept only from a file system that is known to be this machine's alone.

use std::fs::{self, DirBuilder, File, Metadata, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use rustix::process::geteuid;

use crate::error::{Error, ErrorKind, Result, error};
use crate::mailbox::format::{disk_error, is_shared, log_failed_removal};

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
    /// The start of the kernel's boot id.
    boot: u32,
}

impl Root {
    /// Creates it if it is missing, and sweeps what dead services have left.
    pub(super) fn open(path: &Path) -> Result<Self> {
        // Workers have working directories of their own, and a trailing slash hides a symlink.
        let absolute = std::path::absolute(path).map_err(|cause| open_error(path, cause))?;
        let mut root = Self {
            path: absolute.components().collect(),
            shared_with: None,
            // Where that is hidden, every other spool counts as another boot's.
            boot: boot_id().unwrap_or(crate::sys::random()? as u32),
        };

        let metadata = retry(|| {
            let metadata = root.ensure_exists()?;
            let only_boot = (!is_on_local_disk(&root.path)).then_some(root.boot);
            sweep(&root.path, only_boot).map_err(|cause| open_error(path, cause))?;
            Ok(metadata)
        })?;
        if is_shared(&metadata) {
            root.shared_with = Some(metadata.gid());
        }
        Ok(root)
    }

    /// A path for a spool that no service has had.
    pub(super) fn new_spool_path(&self) -> Result<PathBuf> {
        let name = format!(
            "{PREFIX}{:08x}{:08x}",
            self.boot,
            crate::sys::random()? as u32
        );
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

fn boot_id() -> Option<u32> {
    let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    u32::from_str_radix(id.get(..8)?, 16).ok()
}

fn is_on_local_disk(path: &Path) -> bool {
    // From `statfs(2)`: ext2 to 4, XFS, Btrfs, F2FS, tmpfs and overlayfs. Then OpenZFS.
    const LOCAL: [u32; 7] = [
        0xef53,
        0x5846_5342,
        0x9123_683e,
        0xf2f5_2010,
        0x0102_1994,
        0x794c_7630,
        0x2fc1_2fc1,
    ];
    rustix::fs::statfs(path).is_ok_and(|found| LOCAL.contains(&(found.f_type as u32)))
}

/// Removes the spools that nobody holds: all of them, or those that were made in `only_boot`.
pub(super) fn sweep(root: &Path, only_boot: Option<u32>) -> io::Result<()> {
    for entry in fs::read_dir(root)? {
        let entry = entry?;
        let path = entry.path();
        let boot = entry.file_name().to_str().and_then(boot_of_spool);
        if boot.is_none() || only_boot.is_some_and(|only| Some(only) != boot) {
            continue;
        }

        match try_lock(&path) {
            Ok(Some(_lock)) => {
                tracing::info!(spool = %path.display(), "removing the mailboxes of a dead writer");
                remove_spool(&path);
            }
            Ok(None) => {}
            Err(cause) => log_failed_removal(&path, &cause),
        }
    }
    Ok(())
}

/// `None` if `name` is not a spool's.
fn boot_of_spool(name: &str) -> Option<u32> {
    let name = name.strip_suffix(".ended").unwrap_or(name);
    let digits = name.strip_prefix(PREFIX)?;
    let number = u64::from_str_radix(digits, 16).ok()?;
    (format!("{number:016x}") == digits).then_some((number >> 32) as u32)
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

/// Removes a directory that has been [shut], and says whether it is gone. Only a producer's call
/// that was already past its lookup can still add a name, hence the retries.
pub(super) fn remove_shut(path: &Path) -> bool {
    for attempt in 1.. {
        match fs::remove_dir_all(path) {
            Err(e) if e.kind() == io::ErrorKind::DirectoryNotEmpty && attempt < ATTEMPTS => {}
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                log_failed_removal(path, &cause);
                return false;
            }
            _ => break,
        }
    }
    true
}
