//! The two kinds of doorbell: a store's, and the one that stands for a coordinator's waker.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::sync::{Arc, OnceLock};
use std::task::Wake;

use plancast::{Doorbell, Error, ErrorKind, Result};

pub(crate) trait Bell: AsRawFd {
    fn clear(&self);
}

impl Bell for Doorbell {
    fn clear(&self) {
        Doorbell::clear(self);
    }
}

/// An `eventfd(2)` in place of a waker, so that C needs no callback.
pub(crate) struct LinkBell(File);

impl LinkBell {
    /// It starts out ringing, for whatever was dispatched before.
    pub(crate) fn new() -> Result<Arc<Self>> {
        // SAFETY: the call takes no pointer.
        let fd = unsafe { libc::eventfd(1, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) };
        if fd < 0 {
            let why = format!("cannot make a doorbell: {}", io::Error::last_os_error());
            return Err(Error::new(ErrorKind::Io, why));
        }

        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(Arc::new(Self(unsafe { File::from_raw_fd(fd) })))
    }
}

impl Wake for LinkBell {
    fn wake(self: Arc<Self>) {
        // It can fail only when the counter is full, which is to say ringing.
        let _ = (&self.0).write(&1u64.to_ne_bytes());
    }
}

impl Bell for LinkBell {
    fn clear(&self) {
        let _ = (&self.0).read(&mut [0; 8]);
    }
}

impl AsRawFd for LinkBell {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// A handle's doorbell is made when it is first asked for. If two threads race, both get the same.
pub(crate) fn on_demand<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    if let Some(bell) = cell.get() {
        return Ok(bell);
    }
    let bell = make()?;
    Ok(cell.get_or_init(|| bell))
}
