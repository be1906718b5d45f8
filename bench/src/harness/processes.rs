//! Child processes, and what the kernel says about them.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::time::ClockId;
use nix::unistd::{Pid, getpid, getppid};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::supervisor::heartbeat;
use crate::Role;

/// Still this build if the file is replaced during a run.
pub const THIS_PROGRAM: &str = "/proc/self/exe";
const ROLE: &str = "PLANCAST_BENCH_ROLE";

/// Processes that are killed when this is dropped. Each is a fresh `exec`, and inherits no mapping.
#[derive(Default)]
pub struct Fleet(Vec<Child>);

impl Fleet {
    pub fn spawn(&mut self, role: Role) -> Result<()> {
        self.start(role, Stdio::null()).map(drop)
    }

    /// Starts a process and waits for its [`answer`].
    pub fn ask<T: DeserializeOwned>(&mut self, role: Role) -> Result<T> {
        let pipe = self
            .start(role, Stdio::piped())?
            .stdout
            .take()
            .context("no pipe")?;
        let line = BufReader::new(pipe)
            .lines()
            .next()
            .context("a child process gave no answer")?;
        Ok(serde_json::from_str(&line?)?)
    }

    fn start(&mut self, role: Role, output: Stdio) -> Result<&mut Child> {
        heartbeat();
        let child = Command::new(THIS_PROGRAM)
            .env(ROLE, serde_json::to_string(&(getpid().as_raw(), role))?)
            .stdin(Stdio::null())
            .stdout(output)
            .spawn();
        self.0
            .push(child.context("start a process; is `ulimit -u` at least 4096?")?);
        self.0.last_mut().context("no child")
    }

    /// In the order that they were started.
    pub fn pids(&self) -> impl Iterator<Item = Pid> + '_ {
        self.0.iter().map(|child| Pid::from_raw(child.id() as i32))
    }

    /// User and system time so far, of every thread.
    pub fn cpu(&self) -> Result<Duration> {
        self.pids().map(cpu).sum()
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        // Workers before their writers, whose death they would report.
        self.0.iter_mut().rev().for_each(|child| drop(child.kill()));
        self.0.iter_mut().for_each(|child| drop(child.wait()));
    }
}

pub fn cpu(pid: Pid) -> Result<Duration> {
    Ok(ClockId::pid_cpu_clock_id(pid)?.now()?.into())
}

/// The number after `field:` in a file under `/proc`. Kilobytes are turned into bytes.
pub fn proc_number(file: &str, field: &str) -> Result<u64> {
    let text = std::fs::read_to_string(format!("/proc/{file}"))?;
    let value = text
        .lines()
        .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    let value = value
        .with_context(|| format!("/proc/{file} has no {field}"))?
        .trim();
    Ok(match value.strip_suffix(" kB") {
        Some(kilobytes) => kilobytes.parse::<u64>()? << 10,
        None => value.parse()?,
    })
}

/// What this process was started to do, if it belongs to a fleet.
pub fn assigned_role() -> Option<Result<Role>> {
    let accept = |text: String| {
        let (parent, role) = serde_json::from_str(&text)?;
        die_with(parent)?;
        Ok(role)
    };
    std::env::var(ROLE).ok().map(accept)
}

pub fn answer(value: &impl Serialize) -> Result<()> {
    println!("{}", serde_json::to_string(value)?);
    Ok(())
}

pub fn die_with(parent: i32) -> Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    if getppid().as_raw() != parent {
        std::process::exit(1);
    }
    // `perf` and `top` would show "exe".
    Ok(prctl::set_name(c"plancast-bench")?)
}

/// Ends the run from a child, since the runner would otherwise wait for an acknowledgement.
pub fn abort_run(error: &anyhow::Error) -> ! {
    eprintln!("bench: in a child process: {error:#}");
    let _ = kill(getppid(), Signal::SIGUSR1);
    std::process::exit(1)
}
