//! Making, opening and backing the store's file.

use std::fs::{File, Metadata, OpenOptions, Permissions, TryLockError};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, FallocateFlags, fallocate, fstat, fstatfs, fstatvfs, linkat};
use rustix::io::Errno;
use rustix::process::{Resource, geteuid, getrlimit};

use super::crash_point;
use crate::error::error;
use crate::{Error, Result};

/// An interrupted `fallocate` on tmpfs undoes its whole range, so a process under frequent
/// signals gets through only in short steps.
const RESERVE_STEP_BYTES: u64 = 256 << 10;

/// A punch holds the file's lock, for which other processes' reservations wait. So a long one is
/// made in steps of this size, or in [`MAX_PUNCH_STEPS`] larger ones.
const PUNCH_STEP_BYTES: u64 = 2 << 20;
const MAX_PUNCH_STEPS: u64 = 1024;

/// No architecture has larger transparent huge pages.
pub(crate) const MAX_PAGE_BYTES: u64 = 512 << 20;

pub(super) fn read_write() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true);
    options
}

/// Makes a file in `dir` that has no name yet, so that a kill leaves nothing: `O_TMPFILE`.
pub(crate) fn create_unnamed(dir: &Path, group: Option<u32>) -> Result<File> {
    let file = read_write()
        .custom_flags(libc::O_TMPFILE)
        .mode(0o600)
        .open(dir)
        .map_err(|e| match e.raw_os_error() {
            Some(libc::EOPNOTSUPP | libc::EISDIR) => error!(
                Unsupported,
                "{} does not support O_TMPFILE; put the store on a tmpfs, such as /dev/shm",
                dir.display()
            ),
            _ => Error::os(format_args!("create a store in {}", dir.display()), e),
        })?;
    share(&file, group)?;
    Ok(file)
}

/// Lets in the owner and `group`, whatever the umask.
pub(super) fn share(file: &File, group: Option<u32>) -> Result<()> {
    if let Some(gid) = group {
        fchown(file, None, group)
            .map_err(|e| Error::os(format_args!("give the store to group {gid}"), e))?;
    }
    let mode = if group.is_some() { 0o660 } else { 0o600 };
    file.set_permissions(Permissions::from_mode(mode))
        .map_err(|e| Error::os("set the store's permissions", e))
}

/// The group that may use a file, if any.
pub(crate) fn shared_group(metadata: &Metadata) -> Option<u32> {
    let is_shared = metadata.mode() & 0o060 != 0;
    is_shared.then_some(metadata.gid())
}

/// Names a file from [`create_unnamed`]. False if the name is taken.
pub(crate) fn link(file: &File, path: &Path) -> Result<bool> {
    match linkat(CWD, proc_path(file), CWD, path, AtFlags::SYMLINK_FOLLOW) {
        Ok(()) => Ok(true),
        Err(Errno::EXIST) => Ok(false),
        Err(e) => Err(Error::os(
            format_args!("link {} (is /proc mounted?)", path.display()),
            e,
        )),
    }
}

/// Opens the same file as a new open file description, even if it has lost its name.
pub(super) fn reopen(file: &File) -> Result<File> {
    read_write()
        .open(proc_path(file))
        .map_err(|e| Error::os("reopen the store through /proc", e))
}

fn proc_path(file: &File) -> String {
    format!("/proc/thread-self/fd/{}", file.as_raw_fd())
}

/// Opens a file that only this user, or `group`, can have written.
pub(crate) fn open_trusted(path: &Path, group: Option<u32>) -> Result<File> {
    let shown = path.display();
    let refuse = |why: &str| error!(Denied, "refusing {shown}: {why}");
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = read_write()
        .custom_flags(flags)
        .open(path)
        .map_err(|cause| {
            let error = match cause.raw_os_error() {
                Some(libc::ENOENT) => {
                    error!(NotFound, "there is no store at {shown}; create it first")
                }
                Some(libc::ELOOP) => refuse("it is a symbolic link; name the store itself"),
                Some(libc::EACCES) => {
                    refuse("permission denied; run as its owner, or share it with a group")
                }
                _ => return Error::os(format_args!("open {shown}"), cause),
            };
            error.caused_by(cause)
        })?;

    let found = metadata(&file)?;
    if !found.is_file() {
        return Err(refuse("it is not a regular file; choose another name"));
    }
    if found.uid() != geteuid().as_raw() && (group.is_none() || group != shared_group(&found)) {
        return Err(refuse(&format!(
            "it belongs to another user (uid {}); run as that user, or name the group that it is \
             shared with",
            found.uid()
        )));
    }
    if found.mode() & 0o002 != 0 {
        return Err(refuse(
            "every user may write to it; remove it and create it again",
        ));
    }
    Ok(file)
}

/// Fails if anyone can read the file but its owner, and a group that it is [shared](share) with.
pub(crate) fn check_private(file: &File, path: &Path) -> Result<()> {
    let mode = metadata(file)?.mode() & 0o777;
    let group_only_reads = mode & 0o060 == 0o040;
    if mode & 0o004 == 0 && !group_only_reads {
        return Ok(());
    }
    Err(error!(
        Denied,
        "refusing {}: with mode {mode:o}, other users can read its plans; chmod it to 600, or to 660 \
         if it is shared with its group",
        path.display()
    ))
}

/// Like [`open_trusted`], but makes an empty file if there is none.
pub(crate) fn open_or_create_trusted(path: &Path, group: Option<u32>) -> Result<File> {
    match read_write().create_new(true).mode(0o600).open(path) {
        Ok(file) => {
            share(&file, group)?;
            Ok(file)
        }
        Err(_) => open_trusted(path, group),
    }
}

pub(crate) fn metadata(file: &File) -> Result<Metadata> {
    file.metadata()
        .map_err(|e| Error::os("examine the store's file", e))
}

/// Whether the file has lost its last name.
pub(crate) fn is_unlinked(file: &File) -> bool {
    fstat(file).is_ok_and(|found| found.st_nlink == 0)
}

pub(crate) fn is_on_tmpfs(file: &File) -> bool {
    fstatfs(file).is_ok_and(|found| found.f_type == libc::TMPFS_MAGIC as rustix::fs::FsWord)
}

/// The memory that the file really takes, which its holes do not.
pub(crate) fn backed_bytes(file: &File) -> Result<u64> {
    Ok(metadata(file)?.blocks().saturating_mul(512))
}

/// The most that the file system backs when a byte is asked for; a power of two. A tmpfs that uses
/// huge pages gives their size as its block size.
pub(crate) fn largest_page(file: &File) -> u64 {
    let block_bytes = fstat(file).map_or(1, |found| found.st_blksize as u64);
    block_bytes.min(MAX_PAGE_BYTES).next_power_of_two()
}

/// Growing a file past this raises SIGXFSZ, rather than just failing.
pub(crate) fn size_limit() -> u64 {
    getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)
}

/// How many descriptors this process may have open.
#[cfg(feature = "net")]
pub(crate) fn descriptor_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Fails if this process may not grow a file to `end` bytes.
pub(crate) fn check_size_limit(end: u64) -> Result<()> {
    let size_limit = size_limit();
    if end > size_limit.min(i64::MAX as u64) {
        return Err(error!(
            TooLarge,
            "the store's file would reach {end} bytes, past this process's limit of {size_limit}; \
             raise it with `ulimit -f unlimited`"
        ));
    }
    Ok(())
}

/// Backs a range with memory now, so that touching it later cannot raise SIGBUS. After an error
/// the caller gives the range back with [`punch`]. It calls [`check_room`] first, or a hopeless
/// reservation would fill the file system for a moment.
pub(crate) fn reserve(file: &File, offset: u64, len: u64) -> Result<()> {
    let end = offset.saturating_add(len);
    check_size_limit(end)?;

    let mut at = offset;
    while at < end {
        let step = RESERVE_STEP_BYTES.min(end - at);
        match fallocate(file, FallocateFlags::empty(), at, step) {
            Ok(()) => {
                at += step;
                crash_point!("file.grown");
            }
            Err(Errno::INTR) => {}
            Err(Errno::NOSPC | Errno::DQUOT | Errno::NOMEM) => {
                return Err(no_room(end - at, free_bytes(file)));
            }
            Err(e) => {
                return Err(Error::os(
                    format_args!("reserve {len} bytes for the store"),
                    e,
                ));
            }
        }
    }
    Ok(())
}

/// Fails if the file system plainly lacks `len` bytes.
pub(crate) fn check_room(file: &File, len: u64) -> Result<()> {
    match free_bytes(file) {
        Some(free) if free < len => Err(no_room(len, Some(free))),
        _ => Ok(()),
    }
}

fn no_room(len: u64, free: Option<u64>) -> Error {
    error!(
        Full,
        "the store needs {len} bytes, but its file system has {} free; enlarge it (Docker: \
         --shm-size; otherwise: mount -o remount,size=… /dev/shm) or free some of it",
        free.unwrap_or(0)
    )
}

/// `None` if the file system has no limit, which a tmpfs reports as no blocks at all.
fn free_bytes(file: &File) -> Option<u64> {
    let found = fstatvfs(file).ok().filter(|found| found.f_blocks != 0)?;
    Some(found.f_bavail.saturating_mul(found.f_frsize))
}

/// Returns a range's memory to the system. A failure only leaves it charged to the file.
pub(crate) fn punch(file: &File, offset: u64, len: u64) {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    let step_bytes = len
        .div_ceil(MAX_PUNCH_STEPS)
        .next_multiple_of(PUNCH_STEP_BYTES);
    let end = offset.saturating_add(len);

    let mut at = offset;
    while at < end {
        // A step that ended inside a huge page would have the kernel split it.
        let step = (step_bytes - at % PUNCH_STEP_BYTES).min(end - at);
        if fallocate(file, flags, at, step) != Err(Errno::INTR) {
            at += step;
        }
    }
}

/// Queues behind other creators in `dir`. It only saves memory, so after two seconds, as behind a
/// stopped process, the caller goes ahead without it.
pub(crate) fn take_turn(dir: &Path) -> Option<Turn> {
    let dir = File::open(dir).ok()?;
    for _ in 0..1000 {
        match dir.try_lock() {
            Ok(()) => return Some(Turn(dir)),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(2)),
            Err(TryLockError::Error(_)) => return None,
        }
    }
    None
}

pub(crate) struct Turn(File);

impl Drop for Turn {
    /// Merely closing would leave the lock to a child that was forked meanwhile.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}
