use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, fchmod};
use socket2::{SockAddr, Socket, Type};

use super::Address;
use crate::sys::fork::ForkGuard;
use crate::{Error, Result};

/// A listening socket. A Unix one is for its owner alone, and is removed when this is dropped.
#[derive(Debug)]
pub(crate) struct Listener {
    socket: Socket,
    pub(crate) address: String,
    /// The socket's file and inode.
    file: Option<(PathBuf, u64)>,
    fork: ForkGuard,
}

impl Listener {
    pub(crate) fn bind(address: &Address, at: &SockAddr) -> Result<Self> {
        let fork = ForkGuard::new()?;
        let listen = || {
            let socket = Socket::new(at.domain(), Type::STREAM.nonblocking(), None)?;
            if let Some(path) = at.as_pathname() {
                remove_if_stale(path, at);
                // On Linux the file takes the socket's mode, so it is never open to others.
                fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
            } else {
                socket.set_reuse_address(true)?;
            }
            socket.bind(at)?;
            // The kernel cuts this to `net.core.somaxconn`. musl's SOMAXCONN is only 128.
            socket.listen(i32::MAX)?;
            let file = match at.as_pathname() {
                Some(path) => Some((std::path::absolute(path)?, path.metadata()?.ino())),
                None => None,
            };
            let address = socket
                .local_addr()?
                .as_socket()
                .map_or_else(|| address.text().into(), |bound| bound.to_string());
            std::io::Result::Ok(Self {
                socket,
                address,
                file,
                fork,
            })
        };
        listen().map_err(|e| Error::os(format_args!("listen on {}", address.text()), e))
    }

    pub(crate) fn is_unix(&self) -> bool {
        self.file.is_some()
    }

    pub(crate) fn accept(&self) -> std::io::Result<Socket> {
        Ok(self
            .socket
            .accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)?
            .0)
    }
}

/// Removes a socket file that a killed writer left: one on which nobody listens.
fn remove_if_stale(path: &Path, at: &SockAddr) {
    let probe = || Socket::new(at.domain(), Type::STREAM.nonblocking(), None)?.connect(at);
    if path
        .symlink_metadata()
        .is_ok_and(|found| found.file_type().is_socket())
        && probe().is_err_and(|e| e.kind() == std::io::ErrorKind::ConnectionRefused)
    {
        let _ = std::fs::remove_file(path);
    }
}

impl AsRawFd for Listener {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if self.fork.inherited() {
            return;
        }
        // A forked child's copy would go on taking connections.
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        // A successor may have put its own socket there.
        if let Some((path, inode)) = &self.file
            && path
                .symlink_metadata()
                .is_ok_and(|found| found.ino() == *inode)
        {
            let _ = std::fs::remove_file(path);
        }
    }
}
