//! One connection, TCP or Unix, with or without TLS. It never blocks and never raises SIGPIPE.

use std::io::{self, BufReader, IoSlice, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::event::{PollFd, PollFlags};
use socket2::{SockAddr, Socket, Type};

use super::poller::wait_briefly;
use super::silence::SilenceWatch;
use super::tls::Session;
use crate::error::error;
use crate::{Error, Result};

/// How much one connection may move before the others get their turn.
pub(crate) const TURN_BYTES: usize = 1 << 20;
/// How long its reader may take. A megabyte of small messages is far more work than one of a plan.
/// A small query needs about three turns of the loop, and so waits three times this beside a plan.
const TURN_TIME: Duration = Duration::from_micros(250);
/// Small frames are read several at a time. Reads larger than this bypass the buffer.
const READ_BUFFER_BYTES: usize = 4096;
/// What the kernel may hold unsent, which a small plan would have to wait behind.
const UNSENT_BYTES: u32 = 256 << 10;
/// Fewer bytes could pass a rate limiter as one burst.
const SPEED_SAMPLE_BYTES: u64 = 256 << 10;

pub(crate) struct Stream {
    channel: BufReader<Channel>,
    /// `None` on a Unix socket, whose peer cannot be cut off.
    silence: Option<SilenceWatch>,
    /// `None` for a blocking caller, which has nobody to take turns with.
    turn: Option<Turn>,
    /// What the poller has been asked for.
    interest: Option<Interest>,
    bytes_written: u64,
    /// Its poller is known to report a peer's close, and has not. See [`Self::skip_empty_reads`].
    skips_empty_reads: bool,
    /// `bytes_written` when the link's speed was last looked at.
    speed_sampled_at: u64,
}

struct Turn {
    began: Instant,
    bytes_read: usize,
    was_cut: bool,
    /// A read has left the socket empty, so whatever comes next brings an event of its own.
    is_drained: bool,
}

impl Stream {
    /// Begins to connect. Until that is done, reads and writes would block.
    pub(super) fn connect(
        to: &SockAddr,
        tls: Option<Session>,
        peer_timeout: Duration,
    ) -> Result<Self> {
        let socket = match Socket::new(to.domain(), Type::STREAM.nonblocking(), None) {
            Ok(socket) => socket,
            // A name's other addresses may be of a family that this kernel has.
            Err(e) if e.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
                return Err(error!(Unreachable, "cannot reach it: {e}").caused_by(e));
            }
            Err(e) => return Err(Error::os("open a socket", e)),
        };

        match socket.connect(to) {
            Err(e) if e.raw_os_error() != Some(libc::EINPROGRESS) => Err(cannot_connect(to, e)),
            _ if to.is_unix() => Ok(Self::unix(socket)),
            _ => Self::tcp(socket, tls, peer_timeout),
        }
    }

    pub(super) fn unix(socket: Socket) -> Self {
        Self::new(socket, None, None)
    }

    pub(super) fn tcp(
        socket: Socket,
        tls: Option<Session>,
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

    fn new(socket: Socket, tls: Option<Session>, silence: Option<SilenceWatch>) -> Self {
        let socket = QuietSocket(socket);
        Self {
            channel: BufReader::with_capacity(READ_BUFFER_BYTES, Channel { socket, tls }),
            silence,
            turn: None,
            interest: None,
            bytes_written: 0,
            skips_empty_reads: false,
            speed_sampled_at: 0,
        }
    }

    /// Makes reads say that they would block after a fair share of bytes or of time.
    pub(crate) fn begin_turn(&mut self) {
        self.turn = Some(Turn {
            began: Instant::now(),
            bytes_read: 0,
            was_cut: false,
            is_drained: false,
        });
    }

    /// Lets a turn end after a short read, which spares the read that would only find nothing. But
    /// a close that came with the last bytes has no event of its own, so the caller must turn this
    /// off once [`Poller::closing`](super::Poller::closing) names the stream.
    pub(crate) fn skip_empty_reads(&mut self, skips: bool) {
        // TLS makes reads short by itself.
        self.skips_empty_reads = skips && self.tls().is_none();
    }

    /// How many bytes a second the peer has lately been receiving, if enough have been sent since the
    /// last answer to tell.
    pub(crate) fn sample_speed(&mut self) -> Option<u64> {
        if self.socket_is_unix() || self.bytes_written - self.speed_sampled_at < SPEED_SAMPLE_BYTES
        {
            return None;
        }
        self.speed_sampled_at = self.bytes_written;
        crate::sys::tcp::delivery_rate(self.as_fd())
    }

    /// Whether the turn ended with bytes perhaps still unread, for which no new event will come.
    pub(crate) fn turn_was_cut(&self) -> bool {
        self.turn.as_ref().is_some_and(|turn| turn.was_cut)
    }

    /// Registers for events. Writability is asked for only when it is awaited, because a Unix socket
    /// reports it whenever the peer reads.
    pub(crate) fn watch(
        &mut self,
        registry: &Registry,
        token: Token,
        has_output: bool,
    ) -> Result<()> {
        let wanted = if has_output || self.has_unsent() {
            Interest::READABLE | Interest::WRITABLE
        } else {
            Interest::READABLE
        };

        let source = &mut SourceFd(&self.as_fd().as_raw_fd());
        let registered = match self.interest {
            None => registry.register(source, token, wanted),
            Some(before) if before != wanted => registry.reregister(source, token, wanted),
            Some(_) => Ok(()),
        };
        self.interest = Some(wanted);
        registered.map_err(|e| Error::os("watch a socket", e))
    }

    /// For a blocking caller: waits until it can read, or write if it `has_output`, or for 10 ms.
    pub(crate) fn wait_briefly(&self, has_output: bool) {
        wait_briefly(self.as_fd(), self.awaited_events(has_output));
    }

    /// What [`wait_briefly`](Self::wait_briefly) waits for, for a caller that has several streams.
    pub(crate) fn poll_fd(&self, has_output: bool) -> PollFd<'_> {
        PollFd::new(self, self.awaited_events(has_output))
    }

    fn awaited_events(&self, has_output: bool) -> PollFlags {
        if has_output || self.has_unsent() {
            PollFlags::IN | PollFlags::OUT
        } else {
            PollFlags::IN
        }
    }

    /// Ends the connection, even if a forked child still has the descriptor.
    pub(crate) fn close(self, registry: &Registry) {
        let _ = registry.deregister(&mut SourceFd(&self.as_fd().as_raw_fd()));
        self.shut_down();
    }

    /// As [`close`](Self::close), for a stream that no poller is known to watch.
    pub(crate) fn shut_down(self) {
        let _ = self.socket().shutdown(Shutdown::Both);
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

    pub(super) fn is_connected(&self) -> bool {
        self.socket().peer_addr().is_ok()
    }

    /// Whether the peer needs no token: a Unix socket's permissions have let it through, or TLS has
    /// verified its certificate.
    pub(super) fn vouches_for_peer(&self) -> bool {
        self.socket_is_unix() || self.tls().is_some_and(Session::peer_is_certified)
    }

    /// How many bytes writes have taken, the handshake's included.
    pub(crate) fn bytes_written(&self) -> u64 {
        self.bytes_written
    }

    /// Whether written bytes are still in this process.
    pub(crate) fn has_unsent(&self) -> bool {
        self.tls().is_some_and(Session::has_unsent)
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

    fn socket_is_unix(&self) -> bool {
        self.silence.is_none()
    }

    fn tls(&self) -> Option<&Session> {
        self.channel.get_ref().tls.as_ref()
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(turn) = &mut self.turn else {
            return self.channel.read(buffer);
        };

        let needs_call = self.channel.buffer().is_empty();
        if needs_call && turn.is_drained && self.skips_empty_reads {
            return Err(io::ErrorKind::WouldBlock.into());
        }

        // The clock is read only before a system call, and a turn always gets some bytes.
        if needs_call
            && turn.bytes_read > 0
            && (turn.bytes_read >= TURN_BYTES || turn.began.elapsed() >= TURN_TIME)
        {
            turn.was_cut = true;
            return Err(io::ErrorKind::WouldBlock.into());
        }

        let count = self.channel.read(buffer)?;
        turn.bytes_read += count;
        if needs_call {
            let received = count + self.channel.buffer().len();
            turn.is_drained = received < buffer.len().max(READ_BUFFER_BYTES);
        }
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
    tls: Option<Session>,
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
struct QuietSocket(Socket);

impl Read for QuietSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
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
