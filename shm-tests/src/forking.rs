//! Forking, and exiting as a forked process must.

use nix::unistd::{ForkResult, Pid};

use crate::expect::Outcome;

pub(crate) fn exit(status: i32) -> ! {
    // SAFETY: it takes no pointer.
    unsafe { libc::_exit(status) }
}

/// Forks. The parent gets the child's id, and the child gets `None`.
pub(crate) fn split() -> Option<Pid> {
    let threads = std::fs::read_dir("/proc/self/task").unwrap().count();
    assert_eq!(threads, 1, "only a process with one thread may fork");
    // SAFETY: there is no other thread, which could hold a lock that the child needs.
    match unsafe { nix::unistd::fork() }.unwrap() {
        ForkResult::Parent { child } => Some(child),
        ForkResult::Child => None,
    }
}

/// Runs `work` in a forked copy of this process, which must have one thread, and returns its id.
/// The copy exits with 0 if `work` succeeds. In a spawned process, it can use the same [`Child`](crate::Child).
pub fn fork(work: impl FnOnce() -> Outcome) -> Pid {
    split().unwrap_or_else(|| {
        let run = std::panic::AssertUnwindSafe(|| work().unwrap());
        exit(std::panic::catch_unwind(run).is_err().into())
    })
}
