//! What `socket2` lacks of `tcp(7)`: whether a peer still answers, and how often it is asked.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

/// From `linux/tcp.h`, since Linux 6.15.
const TCP_RTO_MAX_MS: libc::c_int = 44;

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

/// Reads `TCP_INFO`.
pub(crate) fn answers(socket: BorrowedFd<'_>) -> io::Result<Answers> {
    // SAFETY: the struct is plain integers, for which zero is valid.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let mut len = size_of_val(&info) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes to `info`.
    let status = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &raw mut len,
        )
    };
    if status != 0 {
        return Err(io::Error::last_os_error());
    }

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
