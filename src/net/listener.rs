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
use crate::sys::fork::{ForkGuard, PrivateSocket};
use crate::{Error, Result};

/// The errors of `accept(2)` that are about one connection, which it has taken off the queue. Its
/// manual says to go on after each.
const LOST_BEFORE_ACCEPT: [i32; 9] = [
    libc::ECONNABORTED,
    libc::EHOSTDOWN,
    libc::EHOSTUNREACH,
    libc::ENETDOWN,
    libc::ENETUNREACH,
    libc::ENONET,
    libc::ENOPROTOOPT,
    libc::EOPNOTSUPP,
    libc::EPROTO,
];

/// What [`Listener::accept`] has found.
pub(crate) enum Accepted {
    /// A connection, which has yet to authenticate.
    Client(Box<(Stream, ServerHandshake)>),
    /// A connection that failed as it came. Others may be waiting.
    Lost,
    Nothing,
}

/// A listening socket. A Unix one is for its owner alone, and is removed when this is dropped.
pub(crate) struct Listener {
    socket: PrivateSocket,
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
    /// For a name, this waits for the system's resolver, and takes the first address that this
    /// machine has.
    pub(crate) fn bind(
        address: &Address,
        credentials: Credentials,
        peer_timeout: Duration,
    ) -> Result<Self> {
        let fork = ForkGuard::new()?;
        let failed = |e| Error::os(format_args!("listen on {}", address.text()), e);

        let candidates = address.resolve().map_err(|e| e.on_host(address.text()))?;
        let mut found = Err(io::ErrorKind::AddrNotAvailable.into());
        for at in &candidates {
            credentials.check_for_server(address, at)?;
            found = listen(at).map(|socket| (socket, at));
            // Any other error stands. If the port is in use, the name already leads to its user.
            let code = found.as_ref().err().and_then(io::Error::raw_os_error);
            if !matches!(code, Some(libc::EADDRNOTAVAIL | libc::EAFNOSUPPORT)) {
                break;
            }
        }
        let (socket, at) = found.map_err(failed)?;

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

    /// Takes the next connection. An error is the process's own, such as a lack of descriptors.
    pub(crate) fn accept(&self) -> Result<Accepted> {
        let flags = libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;
        self.admit(PrivateSocket::open(|| Ok(self.socket.accept4(flags)?.0)))
    }

    /// Makes sense of what `accept(2)` has given.
    fn admit(&self, accepted: io::Result<PrivateSocket>) -> Result<Accepted> {
        let socket = match accepted {
            Ok(socket) => socket,
            Err(e) if e.kind() == io::ErrorKind::WouldBlock => return Ok(Accepted::Nothing),
            Err(e) if LOST_BEFORE_ACCEPT.contains(&e.raw_os_error().unwrap_or(0)) => {
                return Ok(Accepted::Lost);
            }
            Err(e) => return Err(Error::os("accept a connection", e)),
        };

        let secrets = self.credentials.current()?;
        let stream = if self.file.is_some() {
            Stream::unix(socket)
        } else {
            let tls = secrets
                .certificates
                .server_session(secrets.admits_certificates())?;
            Stream::tcp(socket, tls, self.peer_timeout)?
        };
        let handshake = ServerHandshake::new(&self.credentials, secrets)?;
        Ok(Accepted::Client(Box::new((stream, handshake))))
    }
}

fn listen(at: &SockAddr) -> io::Result<PrivateSocket> {
    let socket =
        PrivateSocket::open(|| Socket::new(at.domain(), Type::STREAM.nonblocking(), None))?;
    if let Some(path) = at.as_pathname() {
        remove_if_stale(path, at);
        // On Linux the file takes the socket's mode, so it is never open to others.
        fchmod(&*socket, Mode::RUSR | Mode::WUSR)?;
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

        // A child that is on its way to `exec` still has a copy, which would keep the address.
        let _ = self.socket.shutdown(Shutdown::Both);
        if let Some(file) = &self.file {
            file.remove();
        }
    }
}

#[test]
fn an_error_of_one_connection_is_passed_over_and_one_of_the_process_is_not() {
    let dir = tempfile::tempdir().unwrap();
    let address = Address::parse(&format!("{}/socket", dir.path().display())).unwrap();
    let listener = Listener::bind(&address, Credentials::new(), Duration::MAX).unwrap();
    let after = |code| listener.admit(Err(io::Error::from_raw_os_error(code)));

    for code in [
        libc::EPROTO,
        libc::ECONNABORTED,
        libc::EHOSTUNREACH,
        libc::ENONET,
    ] {
        assert!(matches!(after(code), Ok(Accepted::Lost)), "{code}");
    }
    assert!(matches!(after(libc::EAGAIN), Ok(Accepted::Nothing)));
    assert!(after(libc::EMFILE).is_err() && after(libc::ENOBUFS).is_err());
}
