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
//!
//! The kernel also gives up by itself, after `net.ipv4.tcp_retries2` tries, so asking more often
//! makes it give up sooner. With bytes in flight it is therefore never made to ask so often that
//! it would give up within the timeout.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use socket2::{Socket, TcpKeepalive};

use crate::Result;
use crate::error::error;
use crate::sys::socket::{Answers, answers, limit_backoff, retry_limit};

/// Longer than the few seconds for which a switch or a route fails over.
pub(crate) const DEFAULT_PEER_TIMEOUT: Duration = Duration::from_secs(10);
/// Probes are at least a second apart, and two must go unanswered.
pub(crate) const MIN_PEER_TIMEOUT: Duration = Duration::from_secs(2);

/// This makes the three intervals above less than a third of the timeout.
const PROBES_PER_TIMEOUT: u64 = 10;
// The kernel's limits.
const MAX_PROBE_INTERVAL_SECS: u64 = 32_767;
const MAX_PROBES: u64 = 127;
const MIN_BACKOFF: Duration = Duration::from_millis(200);
const MAX_BACKOFF: Duration = Duration::from_secs(120);

/// Watches one TCP connection for silence.
#[derive(Clone, Copy)]
pub(super) struct SilenceWatch {
    /// How much longer than between probes the kernel may wait before it retransmits.
    extra_backoff: Duration,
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

        let retries = retry_limit().unwrap_or(0);
        let backoff = shortest_backoff(interval, retries, Duration::from_secs(timeout_secs));
        let backoff = limit_backoff(socket.as_fd(), backoff).map_or(MAX_BACKOFF, |()| backoff);
        Ok(Self {
            extra_backoff: backoff.saturating_sub(interval),
        })
    }

    /// Fails if the peer's machine is to be taken for lost.
    pub(super) fn check(self, socket: &Socket, timeout: Duration) -> Result<()> {
        match answers(socket.as_fd()) {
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
        } else {
            // Each wait is twice the last, so even with no limit the first retransmission after a
            // cut comes no longer after its end than the cut had lasted.
            answers.silent_for >= timeout.saturating_add(self.extra_backoff.min(timeout))
        }
    }
}

/// The limit on the wait between retransmissions that is nearest to `wanted`, among those under
/// which `retries` of them last for `timeout`. The sum is the kernel's own, in `tcp_model_timeout`.
fn shortest_backoff(wanted: Duration, retries: u32, timeout: Duration) -> Duration {
    let lasts = |limit: Duration| {
        let wait = |retry| MIN_BACKOFF.saturating_mul(2_u32.saturating_pow(retry));
        (0..retries)
            .map(|retry| wait(retry).min(limit))
            .sum::<Duration>()
    };

    let mut limit = wanted;
    while limit < MAX_BACKOFF && lasts(limit) < timeout {
        limit *= 2;
    }
    limit.min(MAX_BACKOFF)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoff_is_limited_only_as_far_as_the_kernel_then_outlasts_the_timeout() {
        let backoff = |retries, timeout_secs| {
            let timeout = Duration::from_secs(timeout_secs);
            shortest_backoff(timeout / 10, retries, timeout).as_secs()
        };
        assert_eq!(backoff(15, 10), 1);
        assert_eq!(backoff(8, 10), 2);
        assert_eq!(backoff(5, 10), 120);
        assert_eq!(backoff(15, 300), 60);
    }

    #[test]
    fn a_kernel_that_backs_off_freely_gets_to_retransmit_after_a_brief_cut() {
        let watch = SilenceWatch {
            extra_backoff: MAX_BACKOFF,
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
