"""The benchmark. The routes take turns at each query."""

import json
import os
import random
import re
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean, median

import queries
from cluster import ROUTES, Cluster
from hosts import wait_for
from libpq import Row, Session

WARM_UP_RUNS = 2

FILE_ROUTES = ["stock", "auto"]
FILE_FIGURES = ["wall_ms", "pooled_ms", "first_ms"]
Timings = dict[str, dict[str, float]]

# How many QEs the gang cache keeps varies, so one that is listed may be on its way out. Its files
# in /proc then lose their fields, and go.
GONE = (FileNotFoundError, ProcessLookupError, KeyError)


@dataclass
class Case:
    sql: str
    rounds: int
    runs_per_turn: int = 1
    is_prepared: bool = True
    keeps_gangs: bool = True
    optimizer: str = "off"
    has_hosts: bool = False

    @property
    def needs_partitions(self) -> bool:
        return self.sql in (queries.PARTITIONS, queries.PARTITIONS_UNFILTERED)


@dataclass
class Samples:
    wall_ms: list[float] = field(default_factory=list)
    cpu_ms: list[float] = field(default_factory=list)


CASES = {
    "trivial": Case(queries.TRIVIAL, rounds=400, runs_per_turn=5),
    "slices": Case(queries.SLICES, rounds=60),
    "constants": Case(queries.constants(), rounds=100),
    "partitions": Case(queries.PARTITIONS, rounds=12),
    "constants_hosts": Case(queries.constants(), rounds=40, has_hosts=True),
    "partitions_unfiltered": Case(queries.PARTITIONS_UNFILTERED, rounds=8),
    "slices_ad_hoc": Case(queries.SLICES, rounds=20, is_prepared=False),
    "constants_ad_hoc": Case(queries.constants(), rounds=20, is_prepared=False),
    "partitions_ad_hoc": Case(queries.PARTITIONS, rounds=4, is_prepared=False),
    "constants_hosts_ad_hoc": Case(queries.constants(), 12, is_prepared=False, has_hosts=True),
    "slices_default_gangs": Case(queries.SLICES, rounds=12, keeps_gangs=False),
    "partitions_default_gangs": Case(queries.PARTITIONS, rounds=4, keeps_gangs=False),
    "slices_orca": Case(queries.SLICES, rounds=20, optimizer="on"),
    "partitions_orca": Case(queries.PARTITIONS, rounds=8, optimizer="on"),
}
DEFAULTS = ["trivial", "slices", "constants", "partitions", "constants_hosts"]


def proc_fields(pid: int, file: str) -> dict[str, int]:
    text = Path(f"/proc/{pid}/{file}").read_text()
    return {name: int(value) for name, value in re.findall(r"^(\w+):\s+(\d+) kB", text, re.M)}


def cpu_seconds(pid: int) -> float:
    """All the threads of a process. The number is what clock_getcpuclockid(3) gives."""
    return time.clock_gettime(~pid << 3 | 2)


def reaped_cpu_seconds(pid: int) -> float:
    """The children that a process has waited for, in ticks of 10 ms."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[13]) + int(fields[14])) / 100


def pass_on_priority(pid: int) -> None:
    """Each server process has a scheduling group of its own, on which `nice` has no effect."""
    group = Path(f"/proc/{pid}/autogroup")
    if group.exists():
        group.write_text(str(os.nice(0)))


def peak_private_kib(pid: int) -> int:
    """What it alone has written to, and what it has given back since its peak."""
    status = proc_fields(pid, "status")
    return proc_fields(pid, "smaps_rollup")["Private_Dirty"] + status["VmHWM"] - status["VmRSS"]


class Runner:
    """Runs one case in one session."""

    def __init__(self, cluster: Cluster, session: Session, case: Case) -> None:
        self.cluster = cluster
        self.session = session
        self.case = case
        self.title = f" con{session.value('SHOW gp_session_id')} "
        self.writers = [pid for host in cluster.hosts for pid in cluster.workers(host)]

        session.run(f"SET optimizer = {case.optimizer}")
        if case.needs_partitions:
            # The server reserves 100 kB for each of the 6,000 scans.
            session.run("SET statement_mem = '1GB'")
        if case.keeps_gangs:
            session.run("SET gp_cached_segworkers_threshold = 100")
        if case.is_prepared:
            session.run(f"PREPARE measured AS {case.sql}")

        self.statement = "EXECUTE measured" if case.is_prepared else case.sql
        cached_gangs = int(session.value("SHOW gp_cached_segworkers_threshold"))
        self.most_processes = 1 + cached_gangs * len(cluster.instances)
        self.processes: list[int] = []

    def warm_up(self, route: str) -> list[Row]:
        self.session.run(f"SET plancast.route = {route}")
        for _ in range(WARM_UP_RUNS):
            rows = self.session.run(self.statement)

        self.find_processes()
        for pid in self.processes + self.writers:
            pass_on_priority(pid)
        return sorted(rows, key=str)

    def find_processes(self) -> None:
        """QEs beyond the gang cache exit after a query, and must not slow the next."""
        self.processes = self.cluster.wait_for_processes(self.title, self.most_processes)

    def cpu_so_far(self) -> float:
        """Of the session and the writers. A QE that has gone is counted by its postmaster."""
        if self.case.keeps_gangs:
            return sum(map(cpu_seconds, self.processes + self.writers))

        def unless_one_goes() -> float | None:
            self.find_processes()
            reaped = sum(reaped_cpu_seconds(segment.pid) for segment in self.cluster.segments)
            try:
                return reaped + sum(map(cpu_seconds, self.processes + self.writers))
            except OSError:
                return None

        return wait_for("the QEs to settle", unless_one_goes)

    def take_turn(self, route: str, samples: Samples) -> None:
        self.session.run(f"SET plancast.route = {route}")

        # A short run is up to half again as slow just after a stock one, whatever its own route.
        if self.case.is_prepared and self.case.keeps_gangs:
            self.session.run(self.statement)

        cpu_before = self.cpu_so_far()
        for _ in range(self.case.runs_per_turn):
            began = time.perf_counter()
            self.session.run(self.statement)
            samples.wall_ms.append((time.perf_counter() - began) * 1000)
        samples.cpu_ms.append((self.cpu_so_far() - cpu_before) * 1000 / self.case.runs_per_turn)

    def measure_footprint(self) -> dict[str, int]:
        """Runs the query once more, for its bytes and its QEs' mean peak of memory."""
        executors = set(self.processes) - {self.session.pid}
        for pid in executors:
            # This resets the peak of the resident set.
            with suppress(*GONE):
                Path(f"/proc/{pid}/clear_refs").write_text("5")
        self.session.run("SELECT plancast_reset_dispatches()")
        self.session.run(self.statement)

        wire_bytes = self.session.value(
            "SELECT coalesce(sum(libpq_bytes + store_bytes), 0) FROM plancast_dispatches"
        )
        self.find_processes()
        peaks = []
        for pid in executors.intersection(self.processes):
            with suppress(*GONE):
                peaks.append(peak_private_kib(pid))
        return {"wire_bytes": int(wire_bytes), "qe_private_kib": round(mean(peaks or [0]))}


def measure(cluster: Cluster, name: str, case: Case, as_json: bool) -> None:
    # One session times every route, because two sessions differ by more than the smaller gains.
    samples = {route: Samples() for route in ROUTES}
    with cluster.connect() as session:
        runner = Runner(cluster, session, case)
        results = [runner.warm_up(route) for route in ROUTES]
        if any(rows != results[0] for rows in results):
            sys.exit(f"test-greenplum: the routes gave different rows for {name}")

        # The order changes, so that no route always follows the same one.
        shuffler = random.Random(0)
        for _ in range(case.rounds):
            for route in shuffler.sample(ROUTES, len(ROUTES)):
                runner.take_turn(route, samples[route])

    # Memory needs QEs that have seen no other route.
    for route in ROUTES:
        with cluster.connect() as session:
            runner = Runner(cluster, session, case)
            runner.warm_up(route)
            figures = {
                "wall_ms": round(median(samples[route].wall_ms), 3),
                "cpu_ms": round(median(samples[route].cpu_ms), 3),
                **runner.measure_footprint(),
            }

        report(name, route, figures, as_json)


def report(query: str, route: str, figures: Mapping[str, float], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"query": query, "route": route, **figures}))
    else:
        print_line(query, route, list(figures.values()))


def print_line(query: str, route: str, figures: Sequence[object]) -> None:
    print(f"{query:26}{route:7}" + "".join(f"{figure:>16}" for figure in figures))


def measure_cases(names: Sequence[str], settings: Mapping[str, str], as_json: bool) -> None:
    if on_one_host := [name for name in names if not CASES[name].has_hosts]:
        with Cluster(settings=settings) as cluster:
            with cluster.connect() as session:
                session.run(queries.SMALL_TABLE)
                if any(CASES[name].needs_partitions for name in on_one_host):
                    session.run(queries.PARTITIONED_TABLE)
            for name in on_one_host:
                measure(cluster, name, CASES[name], as_json)

    if on_hosts := [name for name in names if CASES[name].has_hosts]:
        with Cluster(segments=12, segment_hosts=3, settings=settings) as cluster:
            cluster.network.cap_coordinator("1gbit")
            with cluster.connect() as session:
                session.run(queries.SMALL_TABLE)
            for name in on_hosts:
                measure(cluster, name, CASES[name], as_json)


def time_ms(session: Session, sql: str) -> float:
    began = time.perf_counter()
    session.run(sql)
    return (time.perf_counter() - began) * 1000


def measure_statement(cluster: Cluster, pooled: Session, sql: str, rounds: int) -> Timings:
    """Times it as a client would send it: unprepared, and with the server's settings."""
    samples: dict[str, dict[str, list[float]]] = {
        route: {figure: [] for figure in FILE_FIGURES} for route in FILE_ROUTES
    }
    pooled.run("SET plancast.route = auto")
    pooled.run(sql)

    for number in range(rounds):
        for route in FILE_ROUTES[:: 1 if number % 2 else -1]:
            with cluster.connect() as session:
                session.run(f"SET plancast.route = {route}")
                samples[route]["wall_ms"].append(time_ms(session, sql))
                title = f" con{session.value('SHOW gp_session_id')} "
            cluster.wait_for_processes(title, 0)

            pooled.run(f"SET plancast.route = {route}")
            samples[route]["pooled_ms"].append(time_ms(pooled, sql))

            # To stock, every statement is new.
            if route == "stock":
                samples[route]["first_ms"] = samples[route]["pooled_ms"]
                continue

            # A setting that means nothing here gives the statement a key that has not been seen.
            pooled.run(f"SET vacuum_freeze_min_age = {number}")
            samples[route]["first_ms"].append(time_ms(pooled, sql))
            pooled.run("RESET vacuum_freeze_min_age")

    return {
        route: {figure: round(median(times), 3) for figure, times in figures.items()}
        for route, figures in samples.items()
    }


def measure_file(file: Path, rounds: int, settings: Mapping[str, str], as_json: bool) -> None:
    """Times each query: in a new session, in one that has run it, and when it has not been seen."""
    text = re.sub(r"^\s*--.*\n", "", file.read_text(encoding="utf-8-sig"), flags=re.MULTILINE)
    statements = [part.strip() for part in re.split(r";[ \t]*$", text, flags=re.MULTILINE)]
    if not as_json:
        print_line("query", "route", FILE_FIGURES)

    with Cluster(settings=settings) as cluster, cluster.connect() as session:
        count = 0
        for sql in filter(None, statements):
            if not re.match(r"[(\s]*(SELECT|WITH)\b", sql, re.IGNORECASE):
                session.run(sql)
                continue
            count += 1
            for route, figures in measure_statement(cluster, session, sql, rounds).items():
                report(f"{file.stem}_{count}", route, figures, as_json)


def measure_named(names: Sequence[str] | None, settings: Mapping[str, str], as_json: bool) -> None:
    if not as_json:
        print_line("query", "route", ["wall_ms", "cpu_ms", "wire_bytes", "qe_private_kib"])
    measure_cases(list(CASES) if names and "all" in names else names or DEFAULTS, settings, as_json)
