//! A clock that all processes of a host agree on.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

/// The host's coarse monotonic clock, in milliseconds. Reading it makes no system call.
///
/// A time namespace shifts the monotonic clock, so its offset is taken out again; see
/// `time_namespaces(7)`. The wall clock would need no such care, but it can be set back.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Clock {
    offset_ms: i64,
}

impl Clock {
    pub(crate) fn new() -> Self {
        // A kernel without time namespaces has no such file, and no offset.
        let offsets = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
        Self { offset_ms: monotonic_offset_ms(&offsets).unwrap_or(0) }
    }

    /// Never zero, which shared timestamps use for "none".
    pub(crate) fn now_ms(self) -> u64 {
        if cfg!(loom) {
            return 1; // The model replays each execution, so time must not steer it.
        }
        let now = clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).map_or(Duration::ZERO, Into::into);
        (now.as_millis() as i64).saturating_sub(self.offset_ms).max(1) as u64
    }

    /// The time since `then_ms`, a reading of any process's clock.
    pub(crate) fn since(self, then_ms: u64) -> Duration {
        Duration::from_millis(self.now_ms().saturating_sub(then_ms))
    }
}

fn monotonic_offset_ms(offsets: &str) -> Option<i64> {
    let mut fields = offsets.split_whitespace().skip_while(|field| *field != "monotonic").skip(1);
    let seconds: i64 = fields.next()?.parse().ok()?;
    let nanoseconds: i64 = fields.next()?.parse().ok()?;
    Some(seconds.saturating_mul(1000).saturating_add(nanoseconds / 1_000_000))
}

#[test]
fn a_negative_offset_keeps_its_positive_fraction() {
    assert_eq!(monotonic_offset_ms("monotonic  -5  250000000\nboottime 9 0\n"), Some(-4750));
}
