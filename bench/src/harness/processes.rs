//! Child processes, and what the kernel says about them.

use std::any::type_name;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::time::ClockId;
use nix::unistd::{Pid, getpid, getppid};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::watchdog::heartbeat;

/// Still this build if the file is replaced during a run.
pub const THIS_PROGRAM: &str = "/proc/self/exe";
const ASSIGNMENT_VARIABLE: &str = "PLANCAST_BENCH_ROLE";

/// What a child process is started to do. `main` must list it as a [`KnownRole`].
pub trait Role: Serialize + DeserializeOwned {
    fn run(self) -> Result<()>;
}

/// A [`Role`], in a form that a child can look up by name.
pub struct KnownRole {
    name: &'static str,
    run: fn(Value) -> Result<()>,
}

impl KnownRole {
    pub fn of<R: Role>() -> Self {
        Self {
            name: type_name::<R>(),
            run: |fields| serde_json::from_value::<R>(fields)?.run(),
        }
    }
}

/// What a child finds in its environment.
#[derive(Serialize, Deserialize)]
struct Assignment {
    parent: i32,
    role: String,
    fields: Value,
}

/// Processes that are killed when this is dropped. Each is a fresh `exec`, and inherits no mapping.
#[derive(Default)]
pub struct Processes {
    children: Vec<Child>,
    /// The workers of those that own a host.
    workers: Vec<Pid>,
    /// Those hosts' stores.
    stores: Vec<PathBuf>,
}

impl Processes {
    pub fn spawn(&mut self, role: impl Role) -> Result<()> {
        self.children.push(start(role, Stdio::null())?);
        Ok(())
    }

    /// Starts a process and waits for its [`answer`].
    pub fn ask<T: DeserializeOwned>(&mut self, role: impl Role) -> Result<T> {
        let mut child = start(role, Stdio::piped())?;
        let pipe = child.stdout.take().expect("it was piped");
        self.children.push(child);

        let line = BufReader::new(pipe).lines().next();
        let line = line.context("a child process gave no answer")??;
        Ok(serde_json::from_str(&line)?)
    }

    /// Counts a host's workers among these processes, and has the drop wait until its store is gone.
    pub fn adopt(&mut self, workers: &[u32], store: PathBuf) {
        self.workers
            .extend(workers.iter().map(|pid| Pid::from_raw(*pid as i32)));
        self.stores.push(store);
    }

    pub fn pids(&self) -> impl Iterator<Item = Pid> + '_ {
        let children = self
            .children
            .iter()
            .map(|child| Pid::from_raw(child.id() as i32));
        children.chain(self.workers.iter().copied())
    }

    /// User and system time so far, of every thread.
    pub fn cpu(&self) -> Result<Duration> {
        self.pids().map(cpu).sum()
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        // Workers before their forwarders, whose death they would report.
        for child in self.children.iter_mut().rev() {
            let _ = child.kill();
        }
        for child in &mut self.children {
            let _ = child.wait();
        }

        // The clearing away of killed hosts would disturb the next measurement.
        for store in &self.stores {
            while store.exists() {
                std::thread::sleep(Duration::from_millis(5));
            }
        }
    }
}

/// What starts a child of this process in a role.
pub fn command<R: Role>(role: &R) -> Result<Command> {
    let assignment = Assignment {
        parent: getpid().as_raw(),
        role: type_name::<R>().into(),
        fields: serde_json::to_value(role)?,
    };

    let mut command = Command::new(THIS_PROGRAM);
    command.env(ASSIGNMENT_VARIABLE, serde_json::to_string(&assignment)?);
    Ok(command)
}

fn start(role: impl Role, output: Stdio) -> Result<Child> {
    heartbeat();
    let spawned = command(&role)?.stdin(Stdio::null()).stdout(output).spawn();
    spawned.context("start a process; is `ulimit -u` at least 8192?")
}

/// In a child process, runs its role and exits.
pub fn run_if_child(roles: &[KnownRole]) {
    let Ok(assignment) = std::env::var(ASSIGNMENT_VARIABLE) else {
        return;
    };

    if let Err(error) = run_assignment(&assignment, roles) {
        eprintln!("bench: in a child process: {error:#}");
        // The parent would otherwise wait for an acknowledgement.
        let _ = kill(getppid(), Signal::SIGUSR1);
        std::process::exit(1);
    }
    std::process::exit(0);
}

fn run_assignment(assignment: &str, roles: &[KnownRole]) -> Result<()> {
    let assignment: Assignment = serde_json::from_str(assignment)?;
    die_with(assignment.parent)?;

    let role = roles
        .iter()
        .find(|role| role.name == assignment.role)
        .with_context(|| format!("`main` does not list {}", assignment.role))?;
    (role.run)(assignment.fields)
}

/// A child's reply to [`Processes::ask`].
pub fn answer(value: &impl Serialize) -> Result<()> {
    println!("{}", serde_json::to_string(value)?);
    Ok(())
}

pub fn die_with(parent: i32) -> Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;

    // It may have died before that call.
    if getppid().as_raw() != parent {
        std::process::exit(1);
    }

    // `perf` and `top` would show "exe".
    Ok(prctl::set_name(c"plancast-bench")?)
}

pub fn cpu(pid: Pid) -> Result<Duration> {
    Ok(ClockId::pid_cpu_clock_id(pid)?.now()?.into())
}

/// The number after `field:` in a file under `/proc`. Kilobytes are turned into bytes.
pub fn proc_number(file: &str, field: &str) -> Result<u64> {
    let text = std::fs::read_to_string(format!("/proc/{file}"))?;
    let value = text
        .lines()
        .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))
        .with_context(|| format!("/proc/{file} has no {field}"))?
        .trim();

    match value.strip_suffix(" kB") {
        Some(kilobytes) => Ok(kilobytes.parse::<u64>()? << 10),
        None => Ok(value.parse()?),
    }
}
