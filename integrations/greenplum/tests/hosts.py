"""Hosts made of namespaces, and the processes on them.

scripts/test-greenplum has put this program in network, mount, IPC and PID namespaces of its own.
So /proc shows only what it started, nothing leaves the machine, and all of it ends with it.
"""

import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

# The server refuses to run as root.
AS_SERVER_USER = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]


def run(*command: str | Path) -> str:
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300, cwd="/"
    )
    if done.returncode != 0:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stdout}")
    return done.stdout


def wait_for(what: str, probe: Callable[[], T | None], seconds: float = 60) -> T:
    """Returns the first true thing that `probe` gives."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if found := probe():
            return found
        time.sleep(0.02)
    raise TimeoutError(f"waited {seconds} s for {what}")


def process_titles() -> Iterator[tuple[int, str]]:
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            yield int(entry.name), (entry / "cmdline").read_text().replace("\0", " ").strip()
        except (FileNotFoundError, ProcessLookupError):
            continue


class Host:
    """A network stack and a /dev/shm, kept alive by an idle process."""

    def __init__(self, address: str, holder: subprocess.Popen[str] | None = None) -> None:
        self.address = address
        self.holder = holder
        self.enter: list[str] = []
        self.shm = Path("/dev/shm")
        if holder:
            self.enter = ["nsenter", f"--target={holder.pid}", "--net", "--mount"]
            self.shm = Path(f"/proc/{holder.pid}/root/dev/shm")

    def run(self, *command: str | Path) -> str:
        return run(*self.enter, *command)

    def run_as_server(self, *command: str | Path) -> str:
        return self.run(*AS_SERVER_USER, *command)


class Network:
    """The coordinator's host, which is this program's, and segment hosts behind a switch."""

    def __init__(self, segment_host_count: int) -> None:
        run("ip", "link", "set", "lo", "up")
        self.holders: list[subprocess.Popen[str]] = []
        self.coordinator = Host("10.0.0.1" if segment_host_count else "127.0.0.1")
        self.segment_hosts = [self._new_host(f"10.0.0.{2 + i}") for i in range(segment_host_count)]
        if not self.segment_hosts:
            return

        self.switch = self._new_host("")
        self.switch.run("ip", "link", "add", "name", "switch", "up", "type", "bridge")
        for number, host in enumerate([self.coordinator, *self.segment_hosts]):
            self._plug_in(host, f"port{number}")

    def cap_coordinator(self, rate: str) -> None:
        """Limits what the coordinator's host sends."""
        limit = ["tbf", "rate", rate, "burst", "128kb", "latency", "100ms"]
        run("tc", "qdisc", "add", "dev", "eth0", "root", *limit)

    def close(self) -> None:
        if self.segment_hosts:
            run("ip", "link", "delete", "eth0")
        for holder in self.holders:
            holder.communicate(timeout=60)

    def _new_host(self, address: str) -> Host:
        script = "mount -t tmpfs tmpfs /dev/shm && ip link set lo up && echo ready && exec cat"
        holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.holders.append(holder)

        assert holder.stdout is not None
        if holder.stdout.readline() != "ready\n":
            raise RuntimeError("could not make the namespaces of a host")
        return Host(address, holder)

    def _plug_in(self, host: Host, port: str) -> None:
        assert self.switch.holder is not None
        other_end = ["peer", "name", port, "netns", str(self.switch.holder.pid)]
        host.run("ip", "link", "add", "name", "eth0", "up", "type", "veth", *other_end)
        host.run("ip", "address", "add", f"{host.address}/24", "dev", "eth0")
        self.switch.run("ip", "link", "set", port, "master", "switch", "up")
