//! Runs the benchmark in a child process, and cleans up after it however it ends.
//!
//! Every process below dies with its parent. The supervisor adopts and reaps the orphans, and only
//! then removes their files, so that none can appear afterwards.

use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};

use anyhow::{Result, bail};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::{prctl, wait};
use nix::unistd::getpid;

use super::watchdog::STALL_SECONDS;
use super::{processes, scratch};

const SUPERVISOR_VARIABLE: &str = "PLANCAST_BENCH_SUPERVISOR";

enum Ending {
    Exited(i32),
    /// The runner's signal, or the supervisor's own.
    Signalled(Signal),
}

/// Calls `run` if this process is the runner. Otherwise it starts the runner, and ends as that does.
pub fn supervise(run: impl FnOnce() -> Result<()>) -> Result<()> {
    if let Ok(supervisor) = std::env::var(SUPERVISOR_VARIABLE) {
        become_runner(supervisor.parse()?)?;
        return run();
    }

    let signals = SigSet::from_iter([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM]);
    signals.thread_block()?;
    prctl::set_child_subreaper(true)?;

    let mut runner = Command::new(processes::THIS_PROGRAM)
        .args(std::env::args_os().skip(1))
        .env(SUPERVISOR_VARIABLE, getpid().to_string())
        .spawn()?;
    let ending = wait_for_ending(&mut runner, signals)?;

    while wait::wait().is_ok() {}
    scratch::sweep(&scratch::prefix(getpid()));

    match ending {
        Ending::Exited(code) => std::process::exit(code),
        Ending::Signalled(SIGALRM) => {
            bail!("no progress for {STALL_SECONDS} s; was a process killed?")
        }
        Ending::Signalled(SIGUSR1) => bail!("a child process failed"),
        Ending::Signalled(signal) => {
            eprintln!("bench: stopped by {signal}");
            std::process::exit(128 + signal as i32)
        }
    }
}

fn become_runner(supervisor: i32) -> Result<()> {
    processes::die_with(supervisor)?;
    SigSet::empty().thread_set_mask()?;

    // The socket baselines have a descriptor for each reader.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?)
}

fn wait_for_ending(runner: &mut Child, signals: SigSet) -> Result<Ending> {
    loop {
        let signal = signals.wait()?;
        if signal != SIGCHLD {
            runner.kill()?;
            return Ok(Ending::Signalled(signal));
        }

        // The child that has ended may be an adopted one.
        if let Some(status) = runner.try_wait()? {
            return Ok(match status.signal() {
                Some(number) => Ending::Signalled(Signal::try_from(number)?),
                None => Ending::Exited(status.code().unwrap_or(1)),
            });
        }
    }
}
