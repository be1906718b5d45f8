//! Telling a lost machine from an idle process, and from a brief cut.
//!
//! No heartbeat is sent. The peer's kernel answers for it, so a process that is stopped, or is not
//! being stepped, stays alive. `TCP_USER_TIMEOUT` is of no use: it also ends a connection whose
//! peer answers and merely does not read.
//!
//! Silence counts from the peer's last answer, so it is longer than the cut that causes it: by the
//! time from that answer to the cut, and from the cut's end to the next question. The kernel is
//! therefore made to ask ten times in a timeout, whether the connection is idle or has bytes in
//! flight. A cut that is three of those intervals shorter than the timeout then fails nothing: one
//! interval at each end, and one for late timers and the round trip.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use socket2::{Socket, TcpKeepalive};

use crate::Result;
use crate::error::error;
use crate::sys::tcp::{self, Answers};

pub(crate) const DEFAULT_PEER_TIMEOUT: Duration = Duration::from_secs(10);
/// Probes are at least a second apart, and two must go unanswered.
pub(crate) const MIN_PEER_TIMEOUT: Duration = Duration::from_secs(2);

const PROBES_PER_TIMEOUT: u64 = 10;
// The kernel's limits.
const MAX_PROBE_INTERVAL_SECS: u64 = 32_767;
const MAX_PROBES: u64 = 127;
const MAX_BACKOFF: Duration = Duration::from_secs(120);

/// Watches one TCP connection for silence.
#[derive(Clone, Copy)]
pub(super) struct SilenceWatch {
    is_backoff_limited: bool,
}

impl SilenceWatch {
    /// Makes the kernel ask the peer often enough for `timeout`.
    pub(super) fn start(socket: &Socket, timeout: Duration) -> io::Result<Self> {
        let timeout_secs = timeout.max(MIN_PEER_TIMEOUT).as_secs();
        let interval_secs = timeout_secs
            .div_ceil(PROBES_PER_TIMEOUT)
            .min(MAX_PROBE_INTERVAL_SECS);
        let interval = Duration::from_secs(interval_secs);

        // The kernel itself gives up one interval after the timeout, in case nobody checks.
        let probes = timeout_secs.div_ceil(interval_secs).min(MAX_PROBES);
        let keepalive = TcpKeepalive::new()
            .with_time(interval)
            .with_interval(interval)
            .with_retries(probes as u32);
        socket.set_tcp_keepalive(&keepalive)?;

        let limited = tcp::limit_backoff(socket.as_fd(), interval.min(MAX_BACKOFF));
        Ok(Self {
            is_backoff_limited: limited.is_ok(),
        })
    }

    /// Fails if the peer's machine is to be taken for lost.
    pub(super) fn check(self, socket: &Socket, timeout: Duration) -> Result<()> {
        match tcp::answers(socket.as_fd()) {
            Ok(answers) if self.is_lost(answers, timeout) => {
                Err(error!(Unreachable, "it has not answered for {timeout:?}"))
            }
            // A sandbox may lack `TCP_INFO`. The kernel's own limits then apply.
            _ => Ok(()),
        }
    }

    fn is_lost(self, answers: Answers, timeout: Duration) -> bool {
        if answers.retransmissions == 0 {
            // The latest probe may still be on its way.
            answers.probes > 1 && answers.silent_for >= timeout
        } else if self.is_backoff_limited {
            answers.silent_for >= timeout
        } else {
            // Each wait is twice the last, so the first retransmission after a cut can come as long
            // after its end as the cut had lasted.
            answers.silent_for >= timeout.saturating_mul(2)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_that_backs_off_freely_gets_to_retransmit_after_a_brief_cut() {
        let watch = SilenceWatch {
            is_backoff_limited: false,
        };
        let is_lost_after = |silent_ms| {
            let answers = Answers {
                silent_for: Duration::from_millis(silent_ms),
                retransmissions: 5,
                probes: 0,
            };
            watch.is_lost(answers, DEFAULT_PEER_TIMEOUT)
        };

        // A cut of 7 s swallows the fifth retransmission, at 6.2 s. The sixth comes at 12.6 s.
        assert!(!is_lost_after(14_000));
        assert!(is_lost_after(20_000));
    }
}
