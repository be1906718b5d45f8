"""A throwaway Greenplum cluster, made with initdb, pg_ctl and pg_basebackup alone."""

import json
import os
import random
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hosts import AS_SERVER_USER, Host, Network, process_titles, run, wait_for
from libpq import ServerError, Session

USER = "gpadmin"
MAX_CONNECTIONS = 250
STORE = "greenplum-7432"
ROUTES = ["stock", "libpq", "store", "auto"]

SETTINGS = {
    "shared_preload_libraries": "gp_plancast",
    "listen_addresses": "*",
    "fsync": "off",
    "max_connections": str(MAX_CONNECTIONS),
    "shared_buffers": "64MB",
    "gp_vmem_idle_resource_timeout": "0",
    # Otherwise a QE's priority is 20 below the client's, and timings measure the machine's load.
    "gp_segworker_relative_priority": "0",
}


def work_directory() -> Path:
    return Path(os.environ["PLANCAST_GREENPLUM_WORK"])


def program(name: str) -> Path:
    return Path(os.environ["GPHOME"], "bin", name)


@cache
def release() -> str:
    """Such as 6.25.3."""
    return run(program("postgres"), "--gp-version").partition(")")[2].split()[0]


def is_greenplum_6() -> bool:
    return release().startswith("6.")


def template_directory() -> Path:
    """A fresh data directory, which is made once and copied for each instance."""
    template = work_directory() / "data" / "template"
    if not template.exists():
        template.parent.mkdir(exist_ok=True)
        shutil.chown(template.parent, "nobody")
        options = ["--encoding=UTF8", "--locale=C", f"--username={USER}", "--nosync"]
        run(*AS_SERVER_USER, program("initdb"), *options, template)
        with open(template / "pg_hba.conf", "a") as rules:
            for database in ["all", "replication"]:
                for network in ["10.0.0.0/24", "127.0.0.1/32"]:
                    rules.write(f"host {database} all {network} trust\n")
    return template


def free_ports(count: int) -> range:
    """The namespaces have all ports free, but the server insists on a socket in the shared /tmp."""
    for first in random.sample(range(10000, 30000, count), 100):
        ports = range(first, first + count)
        if not any(Path(f"/tmp/.s.PGSQL.{port}.lock").exists() for port in ports):
            return ports
    raise RuntimeError("found no free ports; remove the stale /tmp/.s.PGSQL.* files")


@dataclass
class Instance:
    """The coordinator or its standby, whose content is -1, or a segment."""

    dbid: int
    content: int
    host: Host
    port: int
    directory: Path

    @property
    def pid(self) -> int:
        return int((self.directory / "postmaster.pid").read_text().split()[0])

    def create(self, settings: Mapping[str, str]) -> None:
        run("cp", "--archive", template_directory(), self.directory)
        self.configure({**settings, "port": str(self.port), "gp_contentid": str(self.content)})
        (self.directory / "internal.auto.conf").write_text(f"gp_dbid = {self.dbid}\n")

    def create_as_mirror(self, primary: "Instance") -> None:
        slot = "internal_wal_replication_slot"
        with primary.connect_directly() as session:
            session.run(f"SELECT pg_create_physical_replication_slot('{slot}')")
        source = [f"--host={primary.host.address}", f"--port={primary.port}", f"--username={USER}"]
        options = ["-R", "-X", "stream", "-c", "fast", "-S", slot, f"--target-gp-dbid={self.dbid}"]
        self.host.run_as_server(program("pg_basebackup"), *source, *options, "-D", self.directory)
        self.configure({"port": str(self.port)})

    def configure(self, settings: Mapping[str, str]) -> None:
        """The settings take effect at the next start."""
        with open(self.directory / "postgresql.conf", "a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in settings.items())

    def start(self, is_alone: bool = False) -> None:
        """It does not wait for the server."""
        if is_alone:
            role = "-c gp_role=utility"
        elif is_greenplum_6():
            role = "-E" if self.content < 0 else " "
        else:
            role = f"-c gp_role={'dispatch' if self.content < 0 else 'execute'}"

        # The coordinator probes its segments as PGUSER.
        log = self.directory / "startup.log"
        start = [program("pg_ctl"), "start", "-W", "-D", self.directory, "-l", log, "-o", role]
        self.host.run_as_server("env", f"PGUSER={USER}", *map(str, start))

    def stop(self, mode: str = "fast") -> None:
        if (self.directory / "postmaster.pid").exists():
            self.host.run_as_server(program("pg_ctl"), "stop", "-D", self.directory, "-m", mode)

    def connect_directly(self) -> Session:
        """Opens a session on this instance alone, once it is up."""
        role = "gp_session_role" if is_greenplum_6() else "gp_role"
        utility = f"options='-c {role}=utility -c client_min_messages=warning'"
        return self.connect_when_up(f"dbname=postgres {utility}")

    def connect_when_up(self, conninfo: str) -> Session:
        refusals: list[ServerError] = []

        def attempt() -> Session | None:
            try:
                return Session(f"host={self.host.address} port={self.port} user={USER} {conninfo}")
            except ServerError as error:
                refusals.append(error)
                return None

        try:
            return wait_for(f"instance {self.content} to start", attempt)
        except TimeoutError as error:
            raise RuntimeError(f"{refusals[-1]}\n{self.log()[-4000:]}") from error

    def log(self) -> str:
        files = [self.directory / "startup.log", *sorted(self.directory.glob("*log/*.csv"))]
        return "".join(file.read_text(errors="replace") for file in files)


class Cluster:
    """With no segment hosts, the segments share the coordinator's."""

    def __init__(
        self, segments: int = 3, segment_hosts: int = 0, settings: Mapping[str, str] = {}
    ) -> None:
        self.directory = Path(tempfile.mkdtemp(dir=template_directory().parent))
        shutil.chown(self.directory, "nobody")
        self.network = Network(segment_hosts)

        hosts = self.network.segment_hosts or [self.network.coordinator]
        self.hosts = [self.network.coordinator, *self.network.segment_hosts]
        *ports, port = free_ports(segments + 1)
        self.coordinator = Instance(1, -1, self.hosts[0], port, self.directory / "coordinator")
        self.segments = [
            Instance(i + 2, i, hosts[i * len(hosts) // segments], ports[i], self.directory / str(i))
            for i in range(segments)
        ]
        self.instances = [self.coordinator, *self.segments]
        self.mirrors: list[Instance] = []

        try:
            self._create({**SETTINGS, "plancast.allow_release": release(), **settings})
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> None:
        for segment in self.segments:
            segment.start()
        for segment in self.segments:
            segment.connect_directly().close()
        self.coordinator.start()
        self.connect().close()

    def stop(self, mode: str = "fast") -> None:
        for instance in self.instances + self.mirrors:
            instance.stop(mode)

    def add_mirrors(self) -> None:
        """Gives every instance one on the next segment host, since the server wants all or none."""
        hosts = self.network.segment_hosts
        for primary, port in zip(self.instances, free_ports(len(self.instances))):
            dbid = primary.dbid + len(self.instances)
            host = hosts[self.hosts.index(primary.host) % len(hosts)]
            mirror = Instance(dbid, primary.content, host, port, self.directory / f"mirror{dbid}")
            mirror.create_as_mirror(primary)
            self.mirrors.append(mirror)
            mirror.start()

        with self.coordinator.connect_directly() as session:
            session.run("BEGIN")
            for mirror in self.mirrors:
                self._register(session, mirror, "m")
            session.run("COMMIT")
            states = "SELECT state FROM pg_stat_replication"
            wait_for("the standby", lambda: session.run(states) == [("streaming",)])

        for mirror in self.mirrors[1:]:
            self.probe_until(f"dbid = {mirror.dbid} AND mode = 's'")

    def probe_until(self, condition: str) -> None:
        """Has the coordinator probe its segments until a row of its configuration is so."""

        def probe() -> bool:
            with self.connect() as session:
                session.run("SELECT gp_request_fts_probe_scan()")
                rows = session.run(f"SELECT 1 FROM gp_segment_configuration WHERE {condition}")
                return bool(rows)

        wait_for(condition, probe)

    def close(self) -> None:
        self.stop("immediate")
        self.network.close()
        shutil.rmtree(self.directory)
        for leftover in Path("/dev/shm").glob("plancast*"):
            leftover.unlink(missing_ok=True)

    def connect(self) -> Session:
        return self.coordinator.connect_when_up(
            "dbname=postgres options='-c client_min_messages=warning'"
        )

    def client_environment(self) -> dict[str, str]:
        """For psql and other programs."""
        port = str(self.coordinator.port)
        return {**os.environ, "PGPORT": port, "PGUSER": USER, "PGDATABASE": "postgres"}

    def workers(self, host: Host, state: str = "") -> list[int]:
        """The module's background workers on a host, whose titles end in their state."""
        ports = [f" {instance.port}, " for instance in self.instances if instance.host is host]
        return [
            pid
            for pid, title in process_titles()
            if "plancast writer" in title
            and title.endswith(state)
            and any(port in title for port in ports)
        ]

    def wait_for_processes(self, words: str, at_most: int) -> list[int]:
        """Waits until few enough have `words` in their title, and those that exited are reaped."""
        found: list[int] = []

        def few_remain() -> bool:
            titles = dict(process_titles())
            found[:] = [pid for pid, title in titles.items() if words in title]
            # A process has no title from its exit until its parent has waited for it.
            return len(found) <= at_most and all(titles.values())

        wait_for("processes to exit", few_remain)
        return found

    def store(self, host: Host) -> dict[str, Any]:
        """What `plancast stat` says of a host's store."""
        stat: dict[str, Any] = json.loads(host.run_as_server("plancast", "stat", STORE, "--json"))
        return stat

    def wait_for_writers(self, max_connections: int = MAX_CONNECTIONS) -> None:
        """Waits until each host is served, from a store that has slots for all its instances."""

        def is_ready(host: Host) -> bool:
            instances = sum(instance.host is host for instance in self.instances)
            try:
                slots: int = self.store(host)["slot_capacity"]
            except RuntimeError:
                return False
            is_large_enough = slots >= instances * max_connections
            is_listening = bool(host.run("ss", "-Hltn", "sport = 7432"))
            return is_large_enough and is_listening and len(self.workers(host)) == instances

        wait_for("the writers", lambda: all(map(is_ready, self.hosts)))

    def _create(self, settings: Mapping[str, str]) -> None:
        for instance in self.instances:
            instance.create(settings)
        self._register_instances()
        self.start()

        if settings["shared_preload_libraries"] and settings["plancast.allow_release"]:
            with self.connect() as session:
                session.run("CREATE EXTENSION gp_plancast")
            if settings.get("plancast.start_writer") != "off":
                self.wait_for_writers(int(settings["max_connections"]))

    def _register_instances(self) -> None:
        self.coordinator.start(is_alone=True)
        with self.coordinator.connect_directly() as session:
            for instance in self.instances:
                self._register(session, instance, "p")
        self.coordinator.stop()

    @staticmethod
    def _register(session: Session, instance: Instance, role: str) -> None:
        address = instance.host.address
        session.run(
            f"SELECT gp_add_segment({instance.dbid}::int2, {instance.content}::int2,"
            f" '{role}', '{role}', 'n', 'u', {instance.port}, '{address}', '{address}',"
            f" '{instance.directory}')"
        )
