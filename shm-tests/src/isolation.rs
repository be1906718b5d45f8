//! A process's own namespaces.

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitStatus, waitpid};
use serde::{Deserialize, Serialize};

use crate::child::Child;
use crate::forking;

/// What a process gets a copy of its own of. Ask [`privileged`](crate::privileged) first.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum Namespace {
    /// It is PID 1.
    Pid,
    /// Its mounts are its own, and go with it.
    Mount,
    /// It has a network of its own, with nothing but a loopback device that is down.
    Net,
    /// Its monotonic clock is this many seconds ahead.
    Time(i64),
}

/// Gives this process mounts of its own, which no other sees.
pub(crate) fn unshare_mounts() -> nix::Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(
        None::<&str>,
        "/",
        None::<&str>,
        MsFlags::MS_REC | MsFlags::MS_PRIVATE,
        None::<&str>,
    )
}

/// Puts the monotonic clock of this process's future children `seconds` ahead of the host's.
pub fn unshare_time(seconds: i64) {
    unshare(CloneFlags::from_bits_retain(libc::CLONE_NEWTIME)).unwrap();
    std::fs::write(
        "/proc/self/timens_offsets",
        format!("monotonic {seconds} 0"),
    )
    .unwrap();
}

/// Moves a new child into its namespaces, and tells the test its id as the test sees it.
pub(crate) fn enter(me: &Child, namespaces: &[Namespace]) {
    for namespace in namespaces {
        match namespace {
            Namespace::Pid => unshare(CloneFlags::CLONE_NEWPID).unwrap(),
            Namespace::Mount => unshare_mounts().unwrap(),
            Namespace::Net => unshare(CloneFlags::CLONE_NEWNET).unwrap(),
            Namespace::Time(seconds) => unshare_time(*seconds),
        }
    }

    // These two kinds apply only to children, so this process stays behind and relays the ending.
    if namespaces
        .iter()
        .any(|kind| matches!(kind, Namespace::Pid | Namespace::Time(_)))
    {
        match forking::split().map(|inner| waitpid(inner, None).unwrap()) {
            None => set_pdeathsig(Signal::SIGKILL).unwrap(),
            Some(WaitStatus::Signaled(_, signal, _)) => forking::exit(128 + signal as i32),
            Some(WaitStatus::Exited(_, status)) => forking::exit(status),
            Some(other) => panic!("unexpected {other:?}"),
        }
    }

    // This /proc is still the test's.
    let pid = std::fs::read_link("/proc/self").unwrap();
    me.send(&pid.to_str().unwrap().parse::<i32>().unwrap());
}
