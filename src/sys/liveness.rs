//! Proof of life: open-file-description locks on single bytes of the store's file, `fcntl(2)`.
//!
//! Such a lock survives SIGSTOP, vanishes with its process, and names no PID. It lasts while any
//! descriptor *or mapping* of its description does, and a child inherits both. So the description
//! is private to the lock, and kept open only by a mapping that children do not get.

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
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
pub(crate) struct Life {
    anchor: ManuallyDrop<MmapRaw>,
    pub(crate) fork: ForkGuard,
}

/// The description on which [`Life::begin`] takes its locks.
pub(crate) struct Locker(File);

impl Locker {
    /// False if another description holds a conflicting lock. Never waits.
    pub(crate) fn try_lock(&self, byte: u64, mode: Mode) -> Result<bool> {
        let kind = match mode {
            Mode::Shared => libc::F_RDLCK,
            Mode::Exclusive => libc::F_WRLCK,
        };
        match fcntl(&self.0, libc::F_OFD_SETLK, byte, kind) {
            Ok(_) => Ok(true),
            Err(e) if matches!(e.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => Ok(false),
            Err(cause) => Err(Error::os("lock the store's file", cause)),
        }
    }

    pub(crate) fn unlock(&self, byte: u64) -> Result<()> {
        fcntl(&self.0, libc::F_OFD_SETLK, byte, libc::F_UNLCK)
            .map(drop)
            .map_err(|e| Error::os("unlock the store's file", e))
    }
}

impl Life {
    /// Lets `choose` take locks on `store`, and keeps those that it leaves taken.
    pub(crate) fn begin<T>(
        store: &File,
        choose: impl FnOnce(&Locker) -> Result<T>,
    ) -> Result<(Self, T)> {
        let fork = ForkGuard::new()?;
        without_fork(|| {
            let locker = Locker(file::reopen(store)?);
            let anchor = MmapOptions::new()
                .len(1)
                .map_raw_read_only(&locker.0)
                .and_then(|anchor| anchor.advise(Advice::DontFork).map(|()| anchor))
                .map_err(|e| Error::os("map a page of the store", e))?;
            let chosen = choose(&locker)?;
            Ok((
                Self {
                    anchor: ManuallyDrop::new(anchor),
                    fork,
                },
                chosen,
            ))
        })
    }
}

impl Drop for Life {
    fn drop(&mut self) {
        // A child never had the mapping, and may have put something else at its address.
        // The model never forks, and wipes the guard to stand for a kill.
        if !self.fork.inherited() || cfg!(loom) {
            // SAFETY: this is the only drop of the field, which is not used again.
            unsafe { ManuallyDrop::drop(&mut self.anchor) };
        }
    }
}

/// Whether some description holds `byte` exclusively. In doubt it does: the dead are found again
/// later, but robbing the living cannot be undone.
pub(crate) fn is_held(store: &File, byte: u64) -> bool {
    !fcntl(store, libc::F_OFD_GETLK, byte, libc::F_RDLCK).is_ok_and(|kind| kind == libc::F_UNLCK)
}

/// Fails unless the exclusive lock that a [`Life`] has just taken on `byte` is still there. On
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

/// Runs an open-file-description lock `command` on one byte. Gives the kind that the kernel leaves.
fn fcntl(file: &File, command: c_int, byte: u64, kind: c_int) -> io::Result<c_int> {
    let mut lock = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: byte as _,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: the descriptor is open, and the lock commands access only the `flock` given.
    if unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } == -1 {
        return Err(io::Error::last_os_error());
    }
    Ok(lock.l_type.into())
}
