//! What `socket2` lacks of `tcp(7)` and `unix(7)`: who a peer is, whether it still answers, how
//! often it is asked, and how fast it receives.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

/// From `linux/tcp.h`, since Linux 6.15.
const TCP_RTO_MAX_MS: libc::c_int = 44;
/// Where `tcpi_delivery_rate` is in the kernel's `tcp_info`, since Linux 4.9. glibc's ends before it.
const DELIVERY_RATE_WORD: usize = 20;

/// How a connection's peer has been answering.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Answers {
    /// The time since it last sent data or acknowledged anything.
    pub(crate) silent_for: Duration,
    /// How often in a row data has been sent again.
    pub(crate) retransmissions: u8,
    /// How many keepalive or window probes in a row it has not answered yet.
    pub(crate) probes: u8,
}

/// Fills as much of `T` from a socket's option as the kernel has, and leaves the rest zero.
///
/// # Safety
/// Any bytes must be a valid `T`.
unsafe fn read_option<T>(
    socket: BorrowedFd<'_>,
    level: libc::c_int,
    name: libc::c_int,
) -> io::Result<T> {
    let mut value = std::mem::MaybeUninit::<T>::zeroed();
    let mut len = size_of::<T>() as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes to `value`.
    let status = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            level,
            name,
            value.as_mut_ptr().cast(),
            &raw mut len,
        )
    };
    if status != 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: it was zeroed, and the caller vouches for any content.
    Ok(unsafe { value.assume_init() })
}

/// The user at the other end of a Unix socket. rustix's type for this cannot hold the PID of 0 that
/// a peer in another PID namespace has.
pub(crate) fn peer_user(socket: BorrowedFd<'_>) -> io::Result<u32> {
    // SAFETY: the struct is plain integers.
    let peer: libc::ucred = unsafe { read_option(socket, libc::SOL_SOCKET, libc::SO_PEERCRED) }?;
    Ok(peer.uid)
}

/// The latest measure of how many bytes a second reach the peer, if the kernel has one.
pub(crate) fn delivery_rate(socket: BorrowedFd<'_>) -> Option<u64> {
    // SAFETY: they are plain integers.
    let words = unsafe {
        read_option::<[u64; DELIVERY_RATE_WORD + 1]>(socket, libc::IPPROTO_TCP, libc::TCP_INFO)
    }
    .ok()?;
    Some(words[DELIVERY_RATE_WORD]).filter(|rate| *rate != 0)
}

pub(crate) fn answers(socket: BorrowedFd<'_>) -> io::Result<Answers> {
    // SAFETY: the struct is plain integers.
    let info: libc::tcp_info = unsafe { read_option(socket, libc::IPPROTO_TCP, libc::TCP_INFO) }?;

    // While data only streams in, the time of the last acknowledgement stands still.
    let silent_ms = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
    Ok(Answers {
        silent_for: Duration::from_millis(silent_ms.into()),
        retransmissions: info.tcpi_retransmits,
        probes: info.tcpi_probes,
    })
}

/// Keeps retransmissions and window probes at most `longest` apart, which is from 1 to 120 seconds.
/// It fails before Linux 6.15.
pub(crate) fn limit_backoff(socket: BorrowedFd<'_>, longest: Duration) -> io::Result<()> {
    let ms = libc::c_int::try_from(longest.as_millis()).unwrap_or(libc::c_int::MAX);
    // SAFETY: the kernel reads `ms`, whose size it is told.
    let status = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            TCP_RTO_MAX_MS,
            (&raw const ms).cast(),
            size_of_val(&ms) as libc::socklen_t,
        )
    };
    if status != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// After how many unanswered tries the kernel gives up on a connection: `net.ipv4.tcp_retries2`.
pub(crate) fn retry_limit() -> Option<u32> {
    let text = std::fs::read_to_string("/proc/sys/net/ipv4/tcp_retries2").ok()?;
    text.trim().parse().ok()
}
