//! Machines that are network namespaces on one bridge, and the programs that run on them.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns};
use nix::unistd::Pid;

/// A program that takes orders and answers them, a line for each. It ends with its input, so it
/// cannot outlive the benchmark.
pub struct Program {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Program {
    /// Waits until it says that it is ready.
    pub fn start(command: &mut Command) -> Result<Self> {
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = spawned.with_context(|| format!("run {command:?}"))?;
        let answers = BufReader::new(child.stdout.take().context("open a pipe")?);

        let mut program = Self { child, answers };
        ensure!(program.answer()? == "ready", "{command:?} did not start");
        Ok(program)
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    pub fn order(&mut self, order: &str) -> Result<()> {
        let input = self.child.stdin.as_mut().context("open a pipe")?;
        Ok(input.write_all(format!("{order}\n").as_bytes())?)
    }

    /// Empty if the program has ended.
    pub fn answer(&mut self) -> Result<String> {
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        Ok(line.trim_end().into())
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A network namespace, which lasts as long as the program that holds it.
pub struct Machine {
    holder: Program,
    pub ip: String,
}

impl Machine {
    fn new(ip: String) -> Result<Self> {
        let mut command = Command::new("unshare");
        command.args(["--net", "sh", "-c", "echo ready; exec cat"]);
        let holder = Program::start(&mut command)?;
        Ok(Self { holder, ip })
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--net", "--target", &self.holder.pid().to_string(), program]);
        command
    }

    pub fn shell(&self, script: &str) -> Result<()> {
        let status = self.command("sh").args(["-ec", script]).status()?;
        ensure!(status.success(), "`{script}` failed");
        Ok(())
    }

    /// `limits` are options of `prlimit`.
    pub fn start(
        &self,
        limits: &[&str],
        program: &Path,
        arguments: &[&dyn AsRef<OsStr>],
    ) -> Result<Program> {
        let mut command = self.command("prlimit");
        command.args(limits).arg("--").arg(program).args(arguments);
        Program::start(&mut command)
    }

    /// Runs `work` on this machine. The sockets, threads and processes that it makes stay there.
    pub fn run<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let home = File::open("/proc/thread-self/ns/net")?;
        let here = File::open(format!("/proc/{}/ns/net", self.holder.pid()))?;

        setns(here, CloneFlags::CLONE_NEWNET)?;
        let result = work();
        setns(home, CloneFlags::CLONE_NEWNET)?;
        result
    }

    /// What its link has carried in both directions, headers included.
    pub fn link_bytes(&self) -> Result<u64> {
        let table = std::fs::read_to_string(format!("/proc/{}/net/dev", self.holder.pid()))?;
        let row = table
            .lines()
            .find_map(|row| row.trim().strip_prefix("link0:"));
        let columns: Vec<_> = row.context("find the link")?.split_whitespace().collect();
        Ok(columns[0].parse::<u64>()? + columns[8].parse::<u64>()?)
    }
}

pub struct Network {
    pub machines: Vec<Machine>,
    switch: Machine,
}

impl Network {
    pub fn is_possible() -> bool {
        let mut probe = Command::new("unshare");
        probe.args(["--net", "ip", "link", "add", "switch", "type", "bridge"]);
        let status = probe.stderr(Stdio::null()).status();
        status.is_ok_and(|status| status.success())
    }

    pub fn new(machine_count: usize) -> Result<Self> {
        let switch = Machine::new(String::new())?;
        switch.shell("ip link add switch up type bridge")?;

        let mut machines = Vec::new();
        for number in 1..=machine_count {
            let machine = Machine::new(format!("192.0.2.{number}"))?;
            switch.shell(&format!(
                "ip link add port{number} up master switch type veth peer name link0 netns {}",
                machine.holder.pid()
            ))?;
            machine.shell(&format!(
                "ip address add {}/24 dev link0; ip link set link0 up; ip link set lo up",
                machine.ip
            ))?;
            machines.push(machine);
        }
        Ok(Self { machines, switch })
    }

    /// Limits each link in each direction. Queues are deep enough to drop nothing.
    pub fn cap_links(&self, bits_per_second: u64) -> Result<()> {
        // The limiter would cut up a packet that is larger than its burst, at a cost to the cores.
        let cap = |device: &str| {
            format!(
                "ip link set {device} gso_max_size 16384; \
                 tc qdisc add dev {device} root tbf rate {bits_per_second}bit burst 20kb limit 128mb"
            )
        };

        for (number, machine) in (1..).zip(&self.machines) {
            machine.shell(&cap("link0"))?;
            self.switch.shell(&cap(&format!("port{number}")))?;
            super::watchdog::heartbeat();
        }
        Ok(())
    }
}
