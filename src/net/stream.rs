//! One connection, TCP or Unix, with or without TLS. It never blocks and never raises SIGPIPE.

use std::io::{self, BufReader, IoSlice, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::event::PollFlags;
use socket2::{SockAddr, Socket, TcpKeepalive, Type};

use super::poller::wait_briefly;
use super::{Address, Credentials, TURN_BYTES};
use crate::error::error;
use crate::{Error, Result};

/// Small frames are read several at a time. Reads larger than this bypass the buffer.
const READ_BUFFER_BYTES: usize = 4096;
/// What the kernel may hold unsent, which a small plan would have to wait behind.
const UNSENT_BYTES: u32 = 256 << 10;

struct Raw(Socket);

impl Read for Raw {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for Raw {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.send_vectored_with_flags(slices, libc::MSG_NOSIGNAL)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Channel {
    raw: Raw,
    #[cfg(feature = "tls")]
    tls: Option<super::tls::Session>,
}

impl Read for Channel {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        #[cfg(feature = "tls")]
        if let Some(tls) = &mut self.tls {
            return tls.read(&mut self.raw, buffer);
        }
        self.raw.read(buffer)
    }
}

pub(crate) struct Stream {
    channel: BufReader<Channel>,
    pub(crate) is_unix: bool,
    /// What may still be read in this turn.
    allowance: usize,
    interest: Option<Interest>,
}

impl Stream {
    /// Begins to connect. Until that is done, reads and writes would block.
    #[cfg_attr(not(feature = "tls"), expect(unused_variables))]
    pub(crate) fn connect(
        address: &Address,
        to: &SockAddr,
        credentials: &Credentials,
        peer_timeout: Duration,
    ) -> Result<Self> {
        let socket = match Socket::new(to.domain(), Type::STREAM.nonblocking(), None) {
            // A name's other addresses may be of a family that this kernel has.
            Err(e) if e.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
                return Err(error!(Unreachable, "cannot reach it: {e}").caused_by(e));
            }
            socket => socket.map_err(|e| Error::os("open a socket", e))?,
        };
        match socket.connect(to) {
            Err(e) if to.is_unix() && e.kind() == io::ErrorKind::WouldBlock => {
                return Err(error!(
                    Busy,
                    "its queue of new connections is full; its writer may be stopped or overloaded"
                )
                .caused_by(e));
            }
            Err(e) if matches!(e.raw_os_error(), Some(libc::EADDRNOTAVAIL | libc::EAGAIN)) => {
                return Err(no_local_port(to, e));
            }
            Err(e) if e.raw_os_error() != Some(libc::EINPROGRESS) => return Err(unreachable(e)),
            _ => {}
        }
        let channel = Channel {
            raw: Raw(socket),
            #[cfg(feature = "tls")]
            tls: credentials.tls.client(address)?,
        };
        Self::new(channel, to.is_unix(), peer_timeout)
    }

    #[cfg_attr(not(feature = "tls"), expect(unused_variables))]
    pub(crate) fn accepted(
        socket: Socket,
        is_unix: bool,
        credentials: &Credentials,
        peer_timeout: Duration,
    ) -> Result<Self> {
        let channel = Channel {
            raw: Raw(socket),
            #[cfg(feature = "tls")]
            tls: if is_unix {
                None
            } else {
                credentials.tls.server()?
            },
        };
        Self::new(channel, is_unix, peer_timeout)
    }

    fn new(channel: Channel, is_unix: bool, peer_timeout: Duration) -> Result<Self> {
        if !is_unix {
            // Idle for half the timeout, then probes for the other half, within the kernel's ranges.
            let half = (peer_timeout.as_secs() / 2).clamp(1, 32_767);
            let keepalive = TcpKeepalive::new()
                .with_time(Duration::from_secs(half))
                .with_interval(Duration::from_secs(half.div_ceil(100)))
                .with_retries(half.min(100) as u32);
            let socket = &channel.raw.0;
            socket
                .set_tcp_nodelay(true)
                .and_then(|()| socket.set_tcp_keepalive(&keepalive))
                .and_then(|()| socket.set_tcp_notsent_lowat(UNSENT_BYTES))
                .map_err(|e| Error::os("configure a socket", e))?;
        }
        let channel = BufReader::with_capacity(READ_BUFFER_BYTES, channel);
        Ok(Self {
            channel,
            is_unix,
            allowance: usize::MAX,
            interest: None,
        })
    }

    /// Makes reads say that they would block after a fair share.
    pub(crate) fn begin_turn(&mut self) {
        self.allowance = TURN_BYTES;
    }

    /// Whether the turn ended with bytes perhaps still unread, for which no new event will come.
    pub(crate) fn turn_was_cut(&self) -> bool {
        self.allowance == 0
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
        match self.interest.replace(wanted) {
            None => registry.register(source, token, wanted),
            Some(before) if before != wanted => registry.reregister(source, token, wanted),
            Some(_) => Ok(()),
        }
        .map_err(|e| Error::os("watch a socket", e))
    }

    /// Ends the connection, even if a forked child still has the descriptor.
    pub(crate) fn close(self, registry: &Registry) {
        let _ = registry.deregister(&mut SourceFd(&self.as_fd().as_raw_fd()));
        self.shut_down();
    }

    /// As [`close`](Self::close), for a stream that no poller is known to watch.
    pub(crate) fn shut_down(self) {
        let socket = &self.channel.get_ref().raw.0;
        let _ = socket.shutdown(std::net::Shutdown::Both);
    }

    /// For a blocking caller: waits until it can read, or write if it `has_output`, or for 10 ms.
    pub(crate) fn wait_briefly(&self, has_output: bool) {
        let mut events = PollFlags::IN;
        if has_output || self.has_unsent() {
            events |= PollFlags::OUT;
        }
        wait_briefly(self.as_fd(), events);
    }

    pub(crate) fn check_answering(&self, timeout: Duration) -> Result<()> {
        if !self.is_unix && crate::sys::tcp::is_unanswered(self.as_fd(), timeout) {
            return Err(error!(Unreachable, "it has not answered for {timeout:?}"));
        }
        Ok(())
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.channel.get_ref().raw.0.peer_addr().is_ok()
    }

    /// Whether TLS has verified a certificate of the peer's.
    pub(crate) fn peer_is_certified(&self) -> bool {
        #[cfg(feature = "tls")]
        return self
            .channel
            .get_ref()
            .tls
            .as_ref()
            .is_some_and(|tls| tls.peer_is_certified());
        #[cfg(not(feature = "tls"))]
        false
    }

    /// Whether written bytes are still in this process.
    pub(crate) fn has_unsent(&self) -> bool {
        #[cfg(feature = "tls")]
        return self
            .channel
            .get_ref()
            .tls
            .as_ref()
            .is_some_and(|tls| tls.has_unsent());
        #[cfg(not(feature = "tls"))]
        false
    }

    /// Sends what it can of those.
    pub(crate) fn push(&mut self) -> Result<()> {
        ready(self.flush()).map(drop)
    }

    /// Writes `bytes` and removes what was written. True once they are all gone.
    pub(crate) fn send(&mut self, bytes: &mut Vec<u8>) -> Result<bool> {
        while !bytes.is_empty() {
            let Some(written) = ready(self.write(bytes))? else {
                return Ok(false);
            };
            bytes.drain(..written);
        }
        self.push().map(|()| true)
    }

    /// Reads until `bytes` has `len` of them, and no further. True once it has.
    pub(crate) fn expect(&mut self, bytes: &mut Vec<u8>, len: usize) -> Result<bool> {
        let wanted = len.saturating_sub(bytes.len()) as u64;
        match ready(Read::take(&mut *self, wanted).read_to_end(bytes))? {
            Some(_) if bytes.len() < len => Err(error!(Unreachable, "the connection was closed")),
            read => Ok(read.is_some()),
        }
    }
}

/// `None` if it would block.
fn ready<T>(result: io::Result<T>) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(e) if e.kind() == io::ErrorKind::WouldBlock => Ok(None),
        Err(e) => Err(unreachable(e)),
    }
}

fn unreachable(cause: io::Error) -> Error {
    let error = match cause.kind() {
        io::ErrorKind::PermissionDenied => error!(Denied, "access was denied: {cause}"),
        _ => error!(
            Unreachable,
            "cannot reach it: {cause}; is its writer running?"
        ),
    };
    error.caused_by(cause)
}

fn no_local_port(to: &SockAddr, cause: io::Error) -> Error {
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
    .caused_by(cause)
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.allowance == 0 {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        self.channel
            .read(buffer)
            .inspect(|count| self.allowance = self.allowance.saturating_sub(*count))
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let channel = self.channel.get_mut();
        #[cfg(feature = "tls")]
        if let Some(tls) = &mut channel.tls {
            return tls.write(&mut channel.raw, slices);
        }
        channel.raw.write_vectored(slices)
    }

    fn flush(&mut self) -> io::Result<()> {
        #[cfg(feature = "tls")]
        if let Channel {
            raw,
            tls: Some(tls),
        } = self.channel.get_mut()
        {
            return tls.flush(raw);
        }
        Ok(())
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.get_ref().raw.0.as_fd()
    }
}
