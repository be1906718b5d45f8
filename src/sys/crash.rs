//! Crash points, for the fault tests. This module exists only with `--cfg crash_points`.

use std::sync::Mutex;

use super::sync::unpoisoned;

struct Trap {
    point: String,
    signal: i32,
    passes: u32,
    trail: Vec<&'static str>,
}

static TRAP: Mutex<Option<Trap>> = Mutex::new(None);

/// Makes this process raise `signal`, once, at `point`, after passing it `passes` times.
pub fn arm(point: &str, signal: i32, passes: u32) {
    *unpoisoned(TRAP.lock()) = Some(Trap {
        point: point.into(),
        signal,
        passes,
        trail: vec![],
    });
}

/// Undoes [`arm`], and returns the points passed since, in order; none if the signal was raised.
pub fn disarm() -> Vec<&'static str> {
    unpoisoned(TRAP.lock())
        .take()
        .map_or_else(Vec::new, |trap| trap.trail)
}

pub(crate) fn reach(point: &'static str) {
    let mut guard = unpoisoned(TRAP.lock());
    let Some(trap) = guard.as_mut() else { return };
    trap.trail.push(point);
    if trap.point != point {
        return;
    }
    if trap.passes > 0 {
        trap.passes -= 1;
        return;
    }

    let signal = trap.signal;
    *guard = None;
    drop(guard);
    // SAFETY: `raise` takes no pointer.
    unsafe { libc::raise(signal) };
}
