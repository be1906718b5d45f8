//! Machines that are network namespaces on one bridge.

use std::fs::File;
use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns};

use super::watchdog::heartbeat;

const CAPPED_BITS_PER_SECOND: u64 = 100_000_000;

/// A network namespace.
pub struct Machine {
    /// Keeps the namespace. It ends with its input, so it cannot outlive the benchmark.
    holder: Child,
    pub ip: String,
}

impl Machine {
    fn new(ip: String) -> Result<Self> {
        let mut holder = Command::new("unshare")
            .args(["--net", "sh", "-c", "echo; exec cat"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("run unshare")?;
        let mut output = holder.stdout.take().context("open a pipe")?;
        output
            .read_exact(&mut [0])
            .context("make a network namespace")?;
        Ok(Self { holder, ip })
    }

    fn shell(&self, script: &str) -> Result<()> {
        let status = self.run(|| Ok(Command::new("sh").args(["-ec", script]).status()?))?;
        ensure!(status.success(), "`{script}` failed");
        Ok(())
    }

    /// Runs `work` on this machine. The sockets, threads and processes that it makes stay there.
    pub fn run<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let home = File::open("/proc/thread-self/ns/net")?;
        let here = File::open(format!("/proc/{}/ns/net", self.holder.id()))?;

        setns(here, CloneFlags::CLONE_NEWNET)?;
        let result = work();
        setns(home, CloneFlags::CLONE_NEWNET)?;
        result
    }

    /// What its link has carried in both directions, headers included.
    pub fn link_bytes(&self) -> Result<u64> {
        let table = std::fs::read_to_string(format!("/proc/{}/net/dev", self.holder.id()))?;
        let row = table
            .lines()
            .find_map(|row| row.trim().strip_prefix("link0:"));
        let columns: Vec<_> = row.context("find the link")?.split_whitespace().collect();
        Ok(columns[0].parse::<u64>()? + columns[8].parse::<u64>()?)
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        // This closes its input first.
        let _ = self.holder.wait();
    }
}

/// A coordinator's machine and its hosts', each with a link to one switch.
pub struct Network {
    machines: Vec<Machine>,
    switch: Machine,
}

impl Network {
    pub fn is_possible() -> bool {
        let mut probe = Command::new("unshare");
        probe.args(["--net", "ip", "link", "add", "switch", "type", "bridge"]);
        let status = probe.stderr(Stdio::null()).status();
        status.is_ok_and(|status| status.success())
    }

    pub fn new(hosts: usize) -> Result<Self> {
        let switch = Machine::new(String::new())?;
        switch.shell("ip link add switch up type bridge")?;

        let mut machines = Vec::new();
        for number in 1..=hosts + 1 {
            let machine = Machine::new(format!("192.0.2.{number}"))?;
            switch.shell(&format!(
                "ip link add port{number} up master switch type veth peer name link0 netns {}",
                machine.holder.id()
            ))?;
            machine.shell(&format!(
                "ip address add {}/24 dev link0; ip link set link0 up; ip link set lo up",
                machine.ip
            ))?;
            machines.push(machine);
        }
        Ok(Self { machines, switch })
    }

    pub fn coordinator(&self) -> &Machine {
        &self.machines[0]
    }

    pub fn hosts(&self) -> &[Machine] {
        &self.machines[1..]
    }

    /// Limits each link to 100 Mbit/s in each direction. Queues are deep enough to drop nothing.
    pub fn cap_links(&self) -> Result<()> {
        // The limiter would cut up a packet that is larger than its burst, at a cost to the cores.
        let cap = |device: &str| {
            format!(
                "ip link set {device} gso_max_size 16384; \
                 tc qdisc add dev {device} root tbf rate {CAPPED_BITS_PER_SECOND}bit burst 20kb limit 128mb"
            )
        };

        for (number, machine) in (1..).zip(&self.machines) {
            machine.shell(&cap("link0"))?;
            self.switch.shell(&cap(&format!("port{number}")))?;
            heartbeat();
        }
        Ok(())
    }
}

/// How long a capped link takes for so many bytes, with no headers and no delay.
pub fn time_on_wire(bytes: usize) -> Duration {
    Duration::from_secs_f64(bytes as f64 * 8.0 / CAPPED_BITS_PER_SECOND as f64)
}
