//! Runs the benchmark in a child process, and cleans up after it however it ends.
//!
//! Every process below dies with its parent. The supervisor adopts and reaps the orphans, and only
//! then removes their files, so that none can appear afterwards.

use std::process::Command;

use anyhow::{Result, bail};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::{prctl, wait};
use nix::unistd::{alarm, getpid};

use super::{fleet, scratch};

const SUPERVISOR: &str = "PLANCAST_BENCH_SUPERVISOR";

/// The one timeout. The baselines thus need none in their waits, where it would slow them.
const STALL_SECONDS: u32 = 120;

/// Says that the run is not stuck.
pub fn heartbeat() {
    alarm::set(STALL_SECONDS);
}

pub fn supervise(run: impl FnOnce() -> Result<()>) -> Result<()> {
    if let Ok(supervisor) = std::env::var(SUPERVISOR) {
        fleet::die_with(supervisor.parse()?)?;
        SigSet::empty().thread_set_mask()?;
        let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
        return run();
    }
    use Signal::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
    let signals = SigSet::from_iter([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM]);
    signals.thread_block()?;
    prctl::set_child_subreaper(true)?;
    let mut runner = Command::new(fleet::THIS_PROGRAM)
        .args(std::env::args_os().skip(1))
        .env(SUPERVISOR, getpid().to_string())
        .spawn()?;
    let ending = loop {
        let signal = signals.wait()?;
        if signal != SIGCHLD {
            runner.kill()?;
            break Err(signal as i32);
        }
        if let Some(status) = runner.try_wait()? {
            use std::os::unix::process::ExitStatusExt;
            break status.code().ok_or(status.signal().unwrap_or_default());
        }
    };
    while wait::wait().is_ok() {}
    scratch::sweep(&scratch::prefix(getpid()));
    match ending {
        Ok(code) => std::process::exit(code),
        Err(libc::SIGALRM) => bail!("no progress for {STALL_SECONDS} s; was a process killed?"),
        Err(libc::SIGUSR1) => bail!("a child process failed"),
        Err(signal) => {
            eprintln!("bench: stopped by {}", Signal::try_from(signal)?);
            std::process::exit(128 + signal)
        }
    }
}
