//! Asking the kernel whether a TCP peer still answers: `TCP_INFO` in `tcp(7)`.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

/// Whether the kernel has been retransmitting or probing, with no answer for `timeout`.
///
/// Keepalive covers only an idle connection. `TCP_USER_TIMEOUT` would cover a busy one, but it also
/// ends a connection whose peer answers and merely does not read, as an idle coordinator may.
pub(crate) fn is_unanswered(socket: BorrowedFd<'_>, timeout: Duration) -> bool {
    // SAFETY: the struct is plain integers, for which zero is valid.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let mut len = size_of_val(&info) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes to `info`. If it fails, as on a Unix socket,
    // the zeroes say that all is well.
    unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &raw mut len,
        )
    };
    // While data only streams in, the time of the last acknowledgement stands still.
    let silent_ms = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
    (info.tcpi_retransmits > 0 || info.tcpi_probes > 1)
        && u128::from(silent_ms) >= timeout.as_millis()
}
