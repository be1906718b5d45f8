//! What the tours and the witness have in common.

use nix::sys::wait::{WaitStatus, waitpid};
use shm_tests::{Outcome, fork};

pub const STORE_BYTES: u64 = 256 << 10;
pub const MAX_OVERFLOW: u64 = 4 << 20;
/// It leaves so much of the overflow that a writer keeps the memory of a small broadcast.
pub const MAX_PLAN: u64 = 3 << 20;
pub const ENTRIES: u32 = 24;
/// Victims use the keys below this one.
pub const KEYS: u64 = 6;

/// Forks a process that kills itself, and waits for it.
pub fn leave_a_corpse(life: impl FnOnce() -> Outcome) {
    assert!(matches!(
        waitpid(fork(life), None),
        Ok(WaitStatus::Signaled(..))
    ));
}
