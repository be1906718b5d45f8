//! The one timeout. The baselines thus need none in their waits, where it would slow them.

use nix::unistd::alarm;

/// After this long without a [`heartbeat`], SIGALRM ends the run.
pub const STALL_SECONDS: u32 = 120;

/// Says that the run is not stuck.
pub fn heartbeat() {
    alarm::set(STALL_SECONDS);
}
