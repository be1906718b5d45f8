//! Proof of life: open-file-description locks on single bytes of the store's file, `fcntl(2)`.
//!
//! Such a lock survives SIGSTOP, vanishes with its process, and names no PID. It lasts while any
//! descriptor *or mapping* of its description does, and a child inherits both. So the description
//! is private to the lock, and kept open only by a mapping that children do not get.
//!
//! `fork` is kept out of the moment in which the description has a descriptor, but `posix_spawn`
//! cannot be. Its child can therefore prolong a lock, until its `exec`.

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use memmap2::{Advice, MmapOptions, MmapRaw};

use super::file;
use super::fork::{ForkGuard, without_fork};
use crate::error::error;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Mode {
    Shared,
    Exclusive,
}

/// Locks that end when this is dropped or the process dies, whatever its children do.
#[derive(Debug)]
pub(crate) struct LivenessLock {
    pub(crate) fork: ForkGuard,
    /// The mapping that keeps the locks on the store's file. It is there until the drop.
    anchor: Option<MmapRaw>,
    /// The one that keeps a lock on another file, if there is one.
    repetition: Option<MmapRaw>,
}

/// The description on which [`LivenessLock::take`] takes its locks.
pub(crate) struct Locker(File);

impl Locker {
    /// A mapping that keeps the description open, and that no child gets.
    fn anchor(&self) -> Result<MmapRaw> {
        let failed = |e| Error::os("map a page of the store", e);
        let mut options = MmapOptions::new();
        let anchor = options.len(1).map_raw_read_only(&self.0).map_err(failed)?;
        anchor.advise(Advice::DontFork).map_err(failed)?;
        Ok(anchor)
    }

    /// False if another description holds a conflicting lock. Never waits.
    pub(crate) fn try_lock(&self, byte: u64, mode: Mode) -> Result<bool> {
        self.try_lock_range(byte..byte + 1, mode)
    }

    /// Like [`Self::try_lock`], for several bytes.
    pub(crate) fn try_lock_range(&self, bytes: Range<u64>, mode: Mode) -> Result<bool> {
        let kind = match mode {
            Mode::Shared => libc::F_RDLCK,
            Mode::Exclusive => libc::F_WRLCK,
        };
        match fcntl(&self.0, libc::F_OFD_SETLK, bytes, kind) {
            Ok(_) => Ok(true),
            Err(e) if matches!(e.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => Ok(false),
            Err(cause) => Err(Error::os("lock the store's file", cause)),
        }
    }

    pub(crate) fn unlock(&self, byte: u64) -> Result<()> {
        fcntl(&self.0, libc::F_OFD_SETLK, byte..byte + 1, libc::F_UNLCK)
            .map(drop)
            .map_err(|e| Error::os("unlock the store's file", e))
    }
}

impl LivenessLock {
    /// Lets `choose` take locks on `store`, and keeps those that it leaves taken.
    pub(crate) fn take<T>(
        store: &File,
        choose: impl FnOnce(&Locker) -> Result<T>,
    ) -> Result<(Self, T)> {
        let fork = ForkGuard::new()?;
        without_fork(|| {
            let locker = Locker(file::reopen(store)?);
            let lock = Self {
                fork,
                anchor: Some(locker.anchor()?),
                repetition: None,
            };
            Ok((lock, choose(&locker)?))
        })
    }

    /// Also locks `byte` of the file that `open` gives, unless somebody else has.
    pub(crate) fn repeat_on(
        &mut self,
        open: impl FnOnce() -> Result<File>,
        byte: u64,
    ) -> Result<()> {
        without_fork(|| {
            let locker = Locker(open()?);
            let anchor = locker.anchor()?;
            if locker.try_lock(byte, Mode::Exclusive)? {
                self.repetition = Some(anchor);
            }
            Ok(())
        })
    }

    /// Ends the lock that [`Self::repeat_on`] took.
    pub(crate) fn end_repetition(&mut self) {
        unmap(self.repetition.take(), &self.fork);
    }
}

impl Drop for LivenessLock {
    fn drop(&mut self) {
        self.end_repetition();
        unmap(self.anchor.take(), &self.fork);
    }
}

fn unmap(anchor: Option<MmapRaw>, fork: &ForkGuard) {
    // A child never had the mapping, and may have put something else at its address.
    // The model never forks, and wipes the guard to stand for a kill.
    if fork.inherited() && !cfg!(loom) {
        std::mem::forget(anchor);
    }
}

/// Whether some description holds `byte` exclusively. In doubt it does: the dead are found again
/// later, but robbing the living cannot be undone.
pub(crate) fn is_held(file: &File, byte: u64) -> bool {
    has_exclusive_lock(file, byte..byte + 1).unwrap_or(true)
}

/// Like [`is_held`], but false in doubt.
pub(crate) fn is_surely_held(file: &File, byte: u64) -> bool {
    has_exclusive_lock(file, byte..byte + 1).unwrap_or(false)
}

/// Whether no description holds any byte exclusively. False in doubt.
pub(crate) fn is_unlocked(file: &File) -> bool {
    !has_exclusive_lock(file, 0..i64::MAX as u64).unwrap_or(true)
}

fn has_exclusive_lock(file: &File, bytes: Range<u64>) -> io::Result<bool> {
    let conflict = fcntl(file, libc::F_OFD_GETLK, bytes, libc::F_RDLCK)?;
    Ok(conflict != libc::F_UNLCK)
}

/// Fails unless the exclusive lock that a [`LivenessLock`] has just taken on `byte` is still there. On
/// overlayfs it is not: a mapping there keeps the file underneath open, and not the locked one.
pub(crate) fn confirm(store: &File, byte: u64) -> Result<()> {
    if is_held(store, byte) {
        return Ok(());
    }
    Err(error!(
        Unsupported,
        "the store's file system drops the locks that show a process to be alive, as overlayfs \
         does; put the store on a tmpfs, such as /dev/shm"
    ))
}

/// Runs an open-file-description lock `command` on some bytes. Gives the kind that the kernel leaves.
fn fcntl(file: &File, command: c_int, bytes: Range<u64>, kind: c_int) -> io::Result<c_int> {
    let mut lock = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: bytes.start as _,
        l_len: (bytes.end - bytes.start) as _,
        l_pid: 0,
    };
    // SAFETY: the descriptor is open, and the lock commands access only the `flock` given.
    if unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } == -1 {
        return Err(io::Error::last_os_error());
    }
    Ok(lock.l_type.into())
}
