//! Namespaces, and skipping the scenarios that need them.

use std::io::Write;
use std::sync::OnceLock;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitStatus, waitpid};
use serde::{Deserialize, Serialize};

use crate::{Child, Scene, entry};

/// What a process gets a copy of its own of. Ask [`privileged`] first.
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

/// Whether this user may make namespaces, mount, and become another user. If not, says that the
/// calling test is skipped, or fails it when `PLANCAST_REQUIRE_PRIVILEGED=1`.
pub fn privileged() -> bool {
    static ALLOWED: OnceLock<bool> = OnceLock::new();
    let allowed = *ALLOWED.get_or_init(|| {
        let probe = Scene::empty().spawn(|me| {
            let is_root = nix::unistd::geteuid().is_root();
            me.send(&(is_root && unshare_mounts().is_ok()));
            Ok(())
        });
        probe.recv()
    });
    if !allowed {
        let why = "needs root with CAP_SYS_ADMIN, for namespaces, mounts or users";
        let required = std::env::var_os("PLANCAST_REQUIRE_PRIVILEGED").is_some_and(|on| on == "1");
        assert!(
            !required,
            "this test {why}, and PLANCAST_REQUIRE_PRIVILEGED=1 forbids skipping it"
        );
        skipped(why);
    }
    allowed
}

/// Says that the calling test is skipped. `why` follows its name, as in "needs root".
pub fn skipped(why: &str) {
    let thread = std::thread::current();
    let notice = format!("\nSKIPPED: {} {why}\n", thread.name().unwrap_or("a test"));
    // The test runner would swallow `eprintln!`.
    std::io::stderr().write_all(notice.as_bytes()).unwrap();
}

/// Gives this process mounts of its own, which no other sees.
fn unshare_mounts() -> nix::Result<()> {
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
        match entry::split().map(|inner| waitpid(inner, None).unwrap()) {
            None => set_pdeathsig(Signal::SIGKILL).unwrap(),
            Some(WaitStatus::Signaled(_, signal, _)) => entry::exit(128 + signal as i32),
            Some(WaitStatus::Exited(_, status)) => entry::exit(status),
            Some(other) => panic!("unexpected {other:?}"),
        }
    }

    // This /proc is still the test's.
    let pid = std::fs::read_link("/proc/self").unwrap();
    me.send(&pid.to_str().unwrap().parse::<i32>().unwrap());
}
