//! Sockets that a forked child does not keep.
//!
//! A connection lasts while any process has a descriptor of it, so a child would hide its parent's
//! death from the peer, and keep its port from a successor. Linux has no close-on-fork flag. So
//! the child's handler of `pthread_atfork(3)` points each such descriptor at a placeholder. The
//! numbers stay taken, and inherited handles close them as usual.

use std::collections::HashSet;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Mutex;

use rustc_hash::FxBuildHasher;
use rustix::event::{EventfdFlags, eventfd};
use socket2::Socket;

use super::without_fork;
use crate::sys::sync::unpoisoned;

/// Locked only while no thread can fork, so a child finds it unlocked and up to date.
static OPEN: Mutex<OpenSockets> = Mutex::new(OpenSockets {
    descriptors: HashSet::with_hasher(FxBuildHasher),
    placeholder: None,
});

struct OpenSockets {
    descriptors: HashSet<RawFd, FxBuildHasher>,
    /// It is there while there are sockets, since a child could fail to open one.
    placeholder: Option<OwnedFd>,
}

/// A socket that ends when this is dropped or the process dies, whatever its children do.
pub(crate) struct PrivateSocket(ManuallyDrop<Socket>);

impl PrivateSocket {
    /// Takes the socket that `open` makes. It must not block.
    pub(crate) fn open(open: impl FnOnce() -> io::Result<Socket>) -> io::Result<Self> {
        let open_and_record = || {
            let mut sockets = unpoisoned(OPEN.lock());
            let placeholder = match sockets.placeholder {
                Some(_) => None,
                None => Some(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?),
            };
            let socket = open()?;

            sockets.placeholder = sockets.placeholder.take().or(placeholder);
            sockets.descriptors.insert(socket.as_raw_fd());
            Ok(Self(ManuallyDrop::new(socket)))
        };
        without_fork(|| Ok(open_and_record())).map_err(io::Error::other)?
    }
}

impl Deref for PrivateSocket {
    type Target = Socket;

    fn deref(&self) -> &Socket {
        &self.0
    }
}

impl Drop for PrivateSocket {
    fn drop(&mut self) {
        // It fails only the first time in a process, and `open` has succeeded.
        let _ = without_fork(|| {
            let mut sockets = unpoisoned(OPEN.lock());
            sockets.descriptors.remove(&self.0.as_raw_fd());
            if sockets.descriptors.is_empty() {
                sockets.placeholder = None;
            }
            // SAFETY: this is the only place that drops it, and `self` is not used again.
            unsafe { ManuallyDrop::drop(&mut self.0) };
            Ok(())
        });
    }
}

/// Lets go of every socket, in a child that has just been forked.
pub(super) fn release_in_child() {
    let mut sockets = unpoisoned(OPEN.lock());
    let Some(placeholder) = sockets.placeholder.take() else {
        return;
    };
    for descriptor in sockets.descriptors.drain() {
        // SAFETY: a `PrivateSocket` owns the descriptor, and it stays open. Whatever is tried on it
        // from now on fails with ENOTSOCK.
        unsafe { libc::dup3(placeholder.as_raw_fd(), descriptor, libc::O_CLOEXEC) };
    }
}
