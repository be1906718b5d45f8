//! Crash points, for the fault tests. This module exists only with `--cfg crash_points`.

use std::sync::Mutex;

struct Trap {
    point: String,
    signal: i32,
    passes: u32,
}

static TRAP: Mutex<Option<Trap>> = Mutex::new(None);

/// Makes this process raise `signal`, once, at `point`, after passing it `passes` times.
pub fn arm(point: &str, signal: i32, passes: u32) {
    *super::sync::unpoisoned(TRAP.lock()) = Some(Trap { point: point.into(), signal, passes });
}

pub(crate) fn reach(point: &str) {
    let mut guard = super::sync::unpoisoned(TRAP.lock());
    let Some(trap) = guard.as_mut().filter(|trap| trap.point == point) else { return };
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
