//! One connection, TCP or Unix, with or without TLS. It never blocks and never raises SIGPIPE.

use std::io::{self, BufReader, IoSlice, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant, SystemTime};

use rustix::event::{PollFd, PollFlags};
use socket2::{SockAddr, Socket, Type};

use super::handshake::ConnectionId;
use super::silence::SilenceWatch;
use super::tls::{PeerChain, TlsSession};
use super::trust::Trust;
use super::turns::{READ_TIME, TURN_BYTES};
use crate::error::error;
use crate::sys::epoll::{EventKey, Poller};
use crate::sys::fork::PrivateSocket;
use crate::{Error, Result};

/// A page, so that small frames are read dozens at a time. Larger reads bypass the buffer.
const READ_BUFFER_BYTES: usize = 4096;
/// What the kernel may hold unsent, which a small plan would have to wait behind: 2 ms at 1 Gbit/s.
const UNSENT_BYTES: u32 = 256 << 10;
/// Fewer bytes could pass a rate limiter as one burst.
const SPEED_SAMPLE_BYTES: u64 = 256 << 10;

/// Dropping it ends the connection. A forked child has no part in it.
pub(crate) struct Stream {
    channel: BufReader<Channel>,
    /// What the peer has shown. The handshake sets it.
    pub(super) trust: Option<Trust>,
    /// `None` on a Unix socket, whose peer cannot be cut off.
    silence: Option<SilenceWatch>,
    /// `None` for a blocking caller, which has nobody to take turns with.
    turn: Option<ReadTurn>,
    /// Whether a poller reports it when it is writable, or `None` if no poller has it.
    reports_writable: Option<bool>,
    bytes_written: u64,
    /// `bytes_written` when the link's speed was last looked at.
    speed_sampled_at: u64,
}

/// What has been read in the current turn.
struct ReadTurn {
    began: Instant,
    bytes_read: usize,
    was_cut: bool,
}

impl Stream {
    /// Begins to connect. Until that is done, reads and writes would block.
    pub(super) fn connect(
        to: &SockAddr,
        tls: Option<TlsSession>,
        peer_timeout: Duration,
    ) -> Result<Self> {
        let open = || Socket::new(to.domain(), Type::STREAM.nonblocking(), None);
        let socket = match PrivateSocket::open(open) {
            Ok(socket) => socket,
            // A name's other addresses may be of a family that this kernel has.
            Err(e) if e.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
                return Err(error!(Unreachable, "cannot reach it: {e}").caused_by(e));
            }
            Err(e) => return Err(Error::os("open a socket", e)),
        };

        // The port that this is given may be one at which a writer is about to listen.
        if !to.is_unix() {
            let shared = socket.set_reuse_address(true);
            shared.map_err(|e| Error::os("configure a socket", e))?;
        }

        match socket.connect(to) {
            Err(e) if e.raw_os_error() != Some(libc::EINPROGRESS) => Err(cannot_connect(to, e)),
            _ if to.is_unix() => Ok(Self::unix(socket)),
            _ if is_connected_to_itself(&socket, to) => {
                // A reset leaves no TIME_WAIT on the writer's port.
                let _ = socket.set_linger(Some(Duration::ZERO));
                Err(cannot_reach(io::Error::from_raw_os_error(
                    libc::ECONNREFUSED,
                )))
            }
            _ => Self::tcp(socket, tls, peer_timeout),
        }
    }

    pub(super) fn unix(socket: PrivateSocket) -> Self {
        Self::new(socket, None, None)
    }

    pub(super) fn tcp(
        socket: PrivateSocket,
        tls: Option<TlsSession>,
        peer_timeout: Duration,
    ) -> Result<Self> {
        let configure = || {
            socket.set_tcp_nodelay(true)?;
            socket.set_tcp_notsent_lowat(UNSENT_BYTES)?;
            SilenceWatch::start(&socket, peer_timeout)
        };
        let silence = configure().map_err(|e| Error::os("configure a socket", e))?;
        Ok(Self::new(socket, tls, Some(silence)))
    }

    fn new(socket: PrivateSocket, tls: Option<TlsSession>, silence: Option<SilenceWatch>) -> Self {
        let socket = QuietSocket(socket);
        Self {
            channel: BufReader::with_capacity(READ_BUFFER_BYTES, Channel { socket, tls }),
            trust: None,
            silence,
            turn: None,
            reports_writable: None,
            bytes_written: 0,
            speed_sampled_at: 0,
        }
    }

    /// Makes reads say that they would block after a fair share of bytes or of time.
    pub(crate) fn begin_turn(&mut self) {
        self.turn = Some(ReadTurn {
            began: Instant::now(),
            bytes_read: 0,
            was_cut: false,
        });
    }

    /// How many bytes a second the peer has lately been receiving, if enough have been sent since the
    /// last answer to tell.
    pub(crate) fn sample_speed(&mut self) -> Option<u64> {
        if self.is_unix() || self.bytes_written - self.speed_sampled_at < SPEED_SAMPLE_BYTES {
            return None;
        }
        self.speed_sampled_at = self.bytes_written;
        crate::sys::socket::delivery_rate(self.as_fd())
    }

    /// Whether the turn ended with bytes perhaps still unread, for which no new event will come.
    pub(crate) fn turn_was_cut(&self) -> bool {
        self.turn.as_ref().is_some_and(|turn| turn.was_cut)
    }

    /// Has `poller` report `key` when the stream can go on. Writability is asked for only when it is
    /// awaited, because a Unix socket reports it whenever the peer reads.
    pub(crate) fn watch(&mut self, poller: &Poller, key: EventKey, has_output: bool) -> Result<()> {
        let wanted = has_output || self.has_unsent();
        let before = self.reports_writable.replace(wanted);
        if before.is_none() {
            poller.add(self.as_fd(), key)?;
        }
        if before.unwrap_or(false) != wanted {
            poller.report_writable(self.as_fd(), key, wanted)?;
        }
        Ok(())
    }

    /// What [`watch`](Self::watch) would wait for, for a caller that has no poller.
    pub(crate) fn poll_fd(&self, has_output: bool) -> PollFd<'_> {
        let mut events = PollFlags::IN;
        events.set(PollFlags::OUT, has_output || self.has_unsent());
        PollFd::new(self, events)
    }

    /// For a test that has no poller: waits until it can go on, or for a moment.
    #[cfg(test)]
    pub(crate) fn wait_briefly(&self, has_output: bool) {
        let briefly = rustix::event::Timespec::try_from(Duration::from_millis(10)).ok();
        // After a signal or a failure, the caller simply tries again.
        let _ = rustix::event::poll(&mut [self.poll_fd(has_output)], briefly.as_ref());
    }

    /// `None` until the handshake is over.
    pub(crate) fn id(&self) -> Option<ConnectionId> {
        Some(self.trust.as_ref()?.connection)
    }

    /// Fails if what the peer showed in its handshake would no longer be accepted. Otherwise it says
    /// when that expires.
    pub(crate) fn check_trust(&mut self) -> Result<Option<SystemTime>> {
        self.trust.as_mut().map_or(Ok(None), Trust::check)
    }

    /// Has what the peer showed on `renewal` count for this connection.
    pub(crate) fn renew_trust(&mut self, renewal: Self) {
        if let (Some(trust), Some(mut fresh)) = (&mut self.trust, renewal.trust) {
            fresh.connection = trust.connection;
            *trust = fresh;
        }
    }

    /// Fails if the peer's machine has been silent for `timeout`.
    pub(crate) fn check_answering(&self, timeout: Duration) -> Result<()> {
        match self.silence {
            Some(silence) => silence.check(self.socket(), timeout),
            None => Ok(()),
        }
    }

    /// `None` for a Unix socket.
    pub(crate) fn peer_address(&self) -> Option<std::net::SocketAddr> {
        self.socket().peer_addr().ok()?.as_socket()
    }

    /// `None` for a Unix socket.
    pub(crate) fn own_address(&self) -> Option<std::net::SocketAddr> {
        self.socket().local_addr().ok()?.as_socket()
    }

    pub(super) fn is_connected(&self) -> bool {
        self.socket().peer_addr().is_ok()
    }

    /// The user at the other end of a Unix socket, by the kernel's word. `None` on TCP.
    pub(super) fn peer_user(&self) -> Result<Option<u32>> {
        if !self.is_unix() {
            return Ok(None);
        }
        crate::sys::socket::peer_user(self.as_fd())
            .map(Some)
            .map_err(|e| Error::os("find who is at the other end of a socket", e))
    }

    /// The peer's certificates, if TLS has verified any.
    pub(super) fn peer_chain(&self) -> Option<PeerChain> {
        self.tls()?.peer_chain()
    }

    /// How many bytes writes have taken, the handshake's included.
    pub(crate) fn bytes_written(&self) -> u64 {
        self.bytes_written
    }

    /// If not, bytes may also be sent on its descriptor directly.
    pub(crate) fn is_encrypted(&self) -> bool {
        self.tls().is_some()
    }

    /// Whether written bytes are still in this process.
    pub(crate) fn has_unsent(&self) -> bool {
        self.tls().is_some_and(TlsSession::has_unsent)
    }

    /// Sends what it can of those.
    pub(crate) fn push(&mut self) -> Result<()> {
        ready(self.flush())?;
        Ok(())
    }

    /// Writes `bytes` and removes what was written. True once they are all gone.
    pub(crate) fn send(&mut self, bytes: &mut Vec<u8>) -> Result<bool> {
        while !bytes.is_empty() {
            let Some(written) = ready(self.write(bytes))? else {
                return Ok(false);
            };
            bytes.drain(..written);
        }
        self.push()?;
        Ok(true)
    }

    /// Reads until `bytes` has `len` of them, and no further. True once it has.
    pub(crate) fn expect(&mut self, bytes: &mut Vec<u8>, len: usize) -> Result<bool> {
        let wanted = len.saturating_sub(bytes.len()) as u64;
        match ready(Read::take(&mut *self, wanted).read_to_end(bytes))? {
            None => Ok(false),
            Some(_) if bytes.len() < len => Err(error!(Unreachable, "the connection was closed")),
            Some(_) => Ok(true),
        }
    }

    fn socket(&self) -> &Socket {
        &self.channel.get_ref().socket.0
    }

    pub(super) fn is_unix(&self) -> bool {
        self.silence.is_none()
    }

    fn tls(&self) -> Option<&TlsSession> {
        self.channel.get_ref().tls.as_ref()
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(turn) = &mut self.turn else {
            return self.channel.read(buffer);
        };

        // The clock is read only before a system call, and a turn always gets some bytes.
        if self.channel.buffer().is_empty()
            && turn.bytes_read > 0
            && (turn.bytes_read >= TURN_BYTES || turn.began.elapsed() >= READ_TIME)
        {
            turn.was_cut = true;
            return Err(io::ErrorKind::WouldBlock.into());
        }

        let count = self.channel.read(buffer)?;
        turn.bytes_read += count;
        Ok(count)
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let Channel { socket, tls } = self.channel.get_mut();
        let count = match tls {
            Some(tls) => tls.write(socket, slices)?,
            None => socket.write_vectored(slices)?,
        };
        self.bytes_written += count as u64;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        let Channel { socket, tls } = self.channel.get_mut();
        match tls {
            Some(tls) => tls.flush(socket),
            None => Ok(()),
        }
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket().as_fd()
    }
}

/// The bytes below the read buffer.
struct Channel {
    socket: QuietSocket,
    tls: Option<TlsSession>,
}

impl Read for Channel {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => tls.read(&mut self.socket, buffer),
            None => self.socket.read(buffer),
        }
    }
}

/// A socket whose writes raise no SIGPIPE.
struct QuietSocket(PrivateSocket);

impl Read for QuietSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&*self.0).read(buffer)
    }
}

impl Write for QuietSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match slices {
            // The kernel takes a plain buffer with less work.
            [only] => self.0.send_with_flags(only, libc::MSG_NOSIGNAL),
            _ => self.0.send_vectored_with_flags(slices, libc::MSG_NOSIGNAL),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// `None` if it would block.
fn ready<T>(result: io::Result<T>) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(e) if e.kind() == io::ErrorKind::WouldBlock => Ok(None),
        Err(e) => Err(cannot_reach(e)),
    }
}

/// Whether the kernel has given a socket the very port that it dials. Nobody listens there, and
/// TCP's simultaneous open then joins the socket to itself.
fn is_connected_to_itself(socket: &Socket, to: &SockAddr) -> bool {
    let from = socket.local_addr().ok().and_then(|from| from.as_socket());
    from.zip(to.as_socket()).is_some_and(|(from, to)| {
        let ip = to.ip().to_canonical();
        from.port() == to.port() && (from.ip().to_canonical() == ip || ip.is_unspecified())
    })
}

fn cannot_connect(to: &SockAddr, cause: io::Error) -> Error {
    let error = match cause.raw_os_error() {
        Some(libc::EAGAIN) if to.is_unix() => error!(
            Busy,
            "its queue of new connections is full; its writer may be stopped or overloaded"
        ),
        Some(libc::EAGAIN | libc::EADDRNOTAVAIL) => {
            // The kernel gives the same code for both.
            let or_no_address = if to.is_ipv6() {
                ", or has no IPv6 address"
            } else {
                ""
            };
            error!(
                Unreachable,
                "cannot connect: this machine has run out of local ports{or_no_address} ({cause}); \
                 open fewer connections, or widen net.ipv4.ip_local_port_range"
            )
        }
        _ => return cannot_reach(cause),
    };
    error.caused_by(cause)
}

fn cannot_reach(cause: io::Error) -> Error {
    let error = match cause.kind() {
        io::ErrorKind::PermissionDenied => error!(Denied, "access was denied: {cause}"),
        io::ErrorKind::HostUnreachable | io::ErrorKind::NetworkUnreachable => error!(
            Unreachable,
            "cannot reach it: {cause}; check its address, and the routes and firewalls on the way"
        ),
        _ => error!(
            Unreachable,
            "cannot reach it: {cause}; is its writer running?"
        ),
    };
    error.caused_by(cause)
}
