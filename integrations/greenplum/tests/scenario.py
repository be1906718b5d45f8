"""What the tests of a cluster share."""

import faulthandler
import os
import signal
import unittest
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import queries
from cluster import Cluster
from hosts import process_titles, wait_for
from libpq import Session

# Its largest slice has 180 kB.
JOIN = queries.constants(5000)
JOIN_ROWS = [("10",)]


@contextmanager
def stopped(*pids: int) -> Iterator[None]:
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


class Scenario(unittest.TestCase):
    """Two hosts of two segments, and a session that forces the store."""

    settings: Mapping[str, str] = {}
    cluster: Cluster

    @classmethod
    def setUpClass(cls) -> None:
        # Greenplum 7's autovacuum dispatches plans of its own, which the views would count.
        settings = {"optimizer": "off", "autovacuum": "off", **cls.settings}
        cls.cluster = cls.enterClassContext(Cluster(4, segment_hosts=2, settings=settings))
        with cls.cluster.connect() as session:
            session.run(queries.SMALL_TABLE)

    def setUp(self) -> None:
        # A wait in libpq cannot be interrupted, so a hang ends the whole run, with its place.
        faulthandler.dump_traceback_later(300, exit=True)
        self.addCleanup(faulthandler.cancel_dump_traceback_later)

        self.host = self.cluster.segments[0].host
        self.observer = self.enterContext(self.cluster.connect())
        self.session = self.connect("store")
        self.observer.run("SELECT plancast_reset_dispatches()")

    def connect(self, route: str) -> Session:
        session = self.enterContext(self.cluster.connect())
        # A busy machine must not look like a stopped writer.
        session.run(f"SET plancast.route = {route}; SET plancast.store_timeout = '60s'")
        return session

    def take_counters(self) -> dict[str, dict[str, int]]:
        """The view by route and reason, which it then resets."""
        columns = ["dispatches", "executors", "libpq_bytes", "store_bytes", "skipped_bytes"]
        rows = self.observer.run(
            f"SELECT route || ': ' || reason, {', '.join(columns)} FROM plancast_dispatches"
        )
        self.observer.run("SELECT plancast_reset_dispatches()")
        return {
            str(outcome): {column: int(str(value)) for column, value in zip(columns, values)}
            for outcome, *values in rows
        }

    def run_join(self, sql: str = JOIN) -> str:
        """Checks the join's result, and returns its route and reason."""
        self.take_counters()
        self.assertEqual(self.session.run(sql), JOIN_ROWS)
        [outcome] = self.take_counters()
        return outcome

    def wait_until_store_is_used(self) -> None:
        wait_for("the store to be used", lambda: self.run_join() == "store: forced")

    def count_entries(self) -> int:
        return sum(len(self.cluster.store(host)["entries"]) for host in self.cluster.hosts)

    def wait_until_stores_are_empty(self) -> None:
        try:
            wait_for("the stores to empty", lambda: self.count_entries() == 0, seconds=20)
        except TimeoutError:
            self.fail([self.cluster.store(host)["entries"] for host in self.cluster.hosts])

    def executors(self, segment: int) -> list[int]:
        """The QEs that the session has on a segment."""
        words = f" con{self.session.value('SHOW gp_session_id')} seg{segment} "
        return [pid for pid, title in process_titles() if words in title]
