//! Where a writer's connections come from.

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Mode, fchmod};
use socket2::{SockAddr, Socket, Type};

use super::address::Address;
use super::credentials::Credentials;
use super::handshake::ServerHandshake;
use super::stream::Stream;
use crate::sys::fork::ForkGuard;
use crate::{Error, Result};

/// A listening socket. A Unix one is for its owner alone, and is removed when this is dropped.
pub(crate) struct Listener {
    socket: Socket,
    address: String,
    file: Option<SocketFile>,
    credentials: Credentials,
    peer_timeout: Duration,
    fork: ForkGuard,
}

struct SocketFile {
    path: PathBuf,
    inode: u64,
}

impl Listener {
    /// For a name, this waits for the system's resolver.
    pub(crate) fn bind(
        address: &Address,
        credentials: Credentials,
        peer_timeout: Duration,
    ) -> Result<Self> {
        let at = &address.resolve().map_err(|e| e.on_host(address.text()))?[0];
        credentials.check_for_server(address, at)?;
        let fork = ForkGuard::new()?;

        let failed = |e| Error::os(format_args!("listen on {}", address.text()), e);
        let socket = listen(at).map_err(failed)?;
        let file = at.as_pathname().map(SocketFile::at);
        let bound = socket.local_addr().map_err(failed)?.as_socket();
        Ok(Self {
            socket,
            address: bound.map_or_else(|| address.text().into(), |bound| bound.to_string()),
            file: file.transpose().map_err(failed)?,
            credentials,
            peer_timeout,
            fork,
        })
    }

    /// Where it listens, with the real port if 0 was asked for.
    pub(crate) fn address(&self) -> &str {
        &self.address
    }

    /// The next connection, which has yet to authenticate, or `None` if there is none now.
    pub(crate) fn accept(&self) -> Result<Option<(Stream, ServerHandshake)>> {
        let socket = loop {
            match self
                .socket
                .accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)
            {
                Ok((socket, _)) => break socket,
                Err(e) if e.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(e) if e.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(e) => return Err(Error::os("accept a connection", e)),
            }
        };

        let secrets = self.credentials.current()?;
        let stream = if self.file.is_some() {
            Stream::unix(socket)
        } else {
            let tls = secrets.certificates.server_session()?;
            Stream::tcp(socket, tls, self.peer_timeout)?
        };
        Ok(Some((stream, ServerHandshake::new(secrets)?)))
    }
}

fn listen(at: &SockAddr) -> io::Result<Socket> {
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
    Ok(socket)
}

/// Removes a socket file that a killed writer left: one on which nobody listens.
fn remove_if_stale(path: &Path, at: &SockAddr) {
    let found = path.symlink_metadata();
    if !found.is_ok_and(|found| found.file_type().is_socket()) {
        return;
    }

    let probe = || Socket::new(at.domain(), Type::STREAM.nonblocking(), None)?.connect(at);
    if probe().is_err_and(|e| e.kind() == io::ErrorKind::ConnectionRefused) {
        let _ = std::fs::remove_file(path);
    }
}

impl SocketFile {
    fn at(path: &Path) -> io::Result<Self> {
        Ok(Self {
            path: std::path::absolute(path)?,
            inode: path.metadata()?.ino(),
        })
    }

    fn remove(&self) {
        // A successor may have put its own socket there.
        let found = self.path.symlink_metadata();
        if found.is_ok_and(|found| found.ino() == self.inode) {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if self.fork.inherited() {
            return;
        }

        // A forked child's copy would go on taking connections.
        let _ = self.socket.shutdown(Shutdown::Both);
        if let Some(file) = &self.file {
            file.remove();
        }
    }
}
