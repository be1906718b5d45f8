//! A clock that all processes of a host agree on.

use std::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Relaxed, Release},
};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::time_namespace;
use crate::Result;

/// This process's monotonic clock, which futexes time out by.
#[inline]
pub(crate) fn monotonic() -> Duration {
    let now = clock_gettime(ClockId::Monotonic);
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

/// The host's coarse monotonic clock, in milliseconds. Reading it makes no system call.
///
/// A time namespace shifts the monotonic clock, so its offset is taken out again; see
/// `time_namespaces(7)`. The wall clock would need no such care, but it can be set back.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Clock {
    offset_ms: i64,
}

impl Clock {
    pub(crate) fn new() -> Result<Self> {
        let offset_ms = time_namespace::monotonic_offset_ms()?;
        Ok(Self { offset_ms })
    }

    /// Never zero, which shared timestamps use for "none".
    #[inline]
    pub(crate) fn now_ms(self) -> u64 {
        if cfg!(loom) {
            return 1; // The model replays each execution, so time must not steer it.
        }
        let now = clock_gettime(ClockId::MonotonicCoarse);
        (now.tv_sec * 1000 + now.tv_nsec / 1_000_000)
            .saturating_sub(self.offset_ms)
            .max(1) as u64
    }

    /// The time since `then_ms`, a reading of any process's clock.
    pub(crate) fn since(self, then_ms: u64) -> Duration {
        Duration::from_millis(self.now_ms().saturating_sub(then_ms))
    }
}

/// Thins out a piece of work that is asked for in quick succession.
#[derive(Debug, Default)]
pub(crate) struct Throttle {
    asked_at_ns: AtomicU64,
    began_at_ns: AtomicU64,
}

impl Throttle {
    /// Runs `work`, unless it was last asked for less than `pause` ago, and a run that began less
    /// than `lag` ago has finished.
    #[inline]
    pub(crate) fn run(&self, pause: Duration, lag: Duration, work: impl FnOnce()) {
        let now_ns = monotonic().as_nanos() as u64;
        let is_within =
            |then_ns: u64, limit: Duration| now_ns.abs_diff(then_ns) < limit.as_nanos() as u64;

        // Relaxed: a stale value only runs the work. Time must not steer the model.
        let is_burst = is_within(self.asked_at_ns.load(Relaxed), pause) && !cfg!(loom);
        self.asked_at_ns.store(now_ns, Relaxed);

        // Acquire: pairs with the release below, so that whoever skips the work sees its effects.
        if !(is_burst && is_within(self.began_at_ns.load(Acquire), lag)) {
            work();
            self.began_at_ns.store(now_ns, Release);
        }
    }
}

#[cfg(not(loom))]
#[test]
fn a_throttle_skips_work_only_within_both_of_its_limits() {
    let throttle = Throttle::default();
    let long = Duration::from_secs(1 << 32);
    let mut runs = 0;
    for (pause, lag, expected) in [
        (Duration::ZERO, long, 1),
        (long, Duration::ZERO, 2),
        (long, long, 2),
    ] {
        throttle.run(pause, lag, || runs += 1);
        assert_eq!(runs, expected);
    }
}
