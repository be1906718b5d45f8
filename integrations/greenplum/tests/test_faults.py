"""No fault of a writer or a store fails a query, and no failed query leaves anything in a store."""

import os
import re
import signal
from contextlib import ExitStack
from pathlib import Path

import queries
from cluster import STORE
from hosts import process_titles, wait_for
from libpq import ServerError
from scenario import JOIN, Scenario, stopped

SLEEPING_JOIN = JOIN + " AND pg_sleep(600 + b.id) IS NULL"
PAUSING_JOIN = JOIN + " AND EXISTS (SELECT 1 FROM pause WHERE pg_sleep(seconds)::text <> b.tag)"


class Faults(Scenario):
    settings = {"plancast.store_size": "4MB"}

    @classmethod
    def setUpClass(cls) -> None:
        super().setUpClass()
        with cls.cluster.connect() as session:
            session.run("CREATE TABLE pause (seconds int) DISTRIBUTED RANDOMLY")

    def setUp(self) -> None:
        super().setUp()
        self.cluster.wait_for_writers()
        [self.writer] = self.cluster.workers(self.host, "serving")
        self.store_file = self.host.shm / f"plancast.{STORE}"

    def start_sleeping_join(self) -> None:
        """Prepared and run before, so that the stores would keep its slices if it succeeded."""
        self.observer.run("DELETE FROM pause; INSERT INTO pause VALUES (0)")
        self.session.run(f"PREPARE sleeping AS {PAUSING_JOIN}; EXECUTE sleeping")
        self.observer.run("UPDATE pause SET seconds = 600")
        self.take_counters()

        self.session.send("EXECUTE sleeping")
        dispatched = "SELECT 1 FROM plancast_dispatches WHERE route = 'store'"
        wait_for("the dispatch", lambda: self.observer.run(dispatched))
        self.assertGreater(self.count_entries(), 0)

    def wait_for_leases(self) -> None:
        """Waits until the second host has the join's three slices, and a lease on each."""
        host = self.cluster.hosts[2]
        wait_for("the leases", lambda: len(self.cluster.store(host)["entries"]) == 6)

    def cancel(self) -> None:
        self.observer.run(f"SELECT pg_cancel_backend({self.session.pid})")

    def expect_failure(self, message: str) -> None:
        with self.assertRaisesRegex(ServerError, message):
            self.session.rows()
        self.wait_until_stores_are_empty()
        self.wait_until_store_is_used()

    def test_a_killed_writer_is_replaced_and_restarted_and_harms_no_session(self) -> None:
        self.session.run(f"PREPARE again AS {JOIN}; EXECUTE again; EXECUTE again")
        [standby] = self.cluster.workers(self.host, "standing by")
        postmasters = [segment.pid for segment in self.cluster.segments[:2]]

        with stopped(standby, *postmasters):
            os.kill(self.writer, signal.SIGKILL)
            wait_for("its death", lambda: not self.cluster.workers(self.host, "serving"))
            self.assertEqual(self.run_join("EXECUTE again"), "libpq: writer unreachable")

        self.cluster.wait_for_writers()
        self.assertEqual(self.run_join("EXECUTE again"), "store: forced")

    def test_an_idle_session_finds_the_writer_that_replaced_its_own(self) -> None:
        self.assertEqual(self.run_join(), "store: forced")
        os.kill(self.writer, signal.SIGKILL)
        wait_for("its death", lambda: self.writer not in self.cluster.workers(self.host))
        self.cluster.wait_for_writers()
        self.assertEqual(self.run_join(), "store: forced")

    def test_a_stopped_writer_is_waited_for_once_and_used_when_it_is_back(self) -> None:
        self.assertEqual(self.run_join(), "store: forced")
        self.session.run("RESET plancast.store_timeout; SET plancast.retry_interval = '3s'")

        with stopped(self.writer):
            self.assertEqual(self.run_join(), "libpq: writer timed out")
            self.assertEqual(self.run_join(), "libpq: writer timed out earlier")

        self.wait_until_store_is_used()
        self.wait_until_stores_are_empty()

    def test_a_writer_whose_packets_are_lost_is_given_up_on(self) -> None:
        self.session.run("RESET plancast.store_timeout; SET plancast.retry_interval = 0")
        rule = ["ipproto", "tcp", "sport", "7432", "blackhole"]

        self.host.run("ip", "rule", "add", *rule)
        try:
            self.assertEqual(self.run_join(), "libpq: writer timed out")
        finally:
            self.host.run("ip", "rule", "delete", *rule)
        self.wait_until_store_is_used()

    def test_a_slice_that_the_store_cannot_hold_goes_over_libpq(self) -> None:
        self.assertEqual(self.run_join(queries.constants(130_000)), "libpq: store full")
        self.assertEqual(self.run_join(), "store: forced")
        self.assertIn("over libpq", self.cluster.coordinator.log())

    def test_a_full_store_evicts_idle_slices_and_gets_them_again(self) -> None:
        self.session.run(f"PREPARE first AS {queries.constants(50_000)}")
        self.session.run(f"PREPARE second AS {queries.constants(50_001)}")
        for name in ["first", "second"] * 2 + ["first"]:
            self.session.run(f"EXECUTE {name}")
            self.assertGreater(self.take_counters()["store: forced"]["store_bytes"], 3_000_000)

    def test_an_executor_that_cannot_open_the_store_is_sent_its_slice(self) -> None:
        self.store_file.chmod(0)
        try:
            self.assertEqual(self.run_join(), "libpq: slice not found in store")
        finally:
            self.store_file.chmod(0o600)
        self.assertEqual(self.run_join(), "store: forced")

    def test_a_writer_that_dies_after_publishing_does_not_fail_the_query(self) -> None:
        self.run_join()
        with stopped(*self.executors(0)):
            self.session.send(JOIN)
            self.wait_for_leases()
            # The other segment of the host is running the query, so the key has been sent.
            running = re.compile(r" seg1 .*MPPEXEC")
            wait_for("the key", lambda: any(running.search(t) for _, t in process_titles()))
            os.kill(self.writer, signal.SIGKILL)
            wait_for("its death", lambda: self.writer not in self.cluster.workers(self.host))
            self.cluster.wait_for_writers()

        self.assertEqual(self.session.rows(), [("10",)])
        self.assertEqual(list(self.take_counters()), ["libpq: slice not found in store"])

    def test_the_hosts_files_come_back_if_they_are_removed(self) -> None:
        self.run_join()
        for file in list(self.host.shm.glob("plancast*")):
            file.unlink()
        wait_for("its exit", lambda: self.writer not in self.cluster.workers(self.host))
        self.cluster.wait_for_writers()

        # The session's QEs knew the old token.
        self.assertEqual(self.run_join(), "libpq: token missing or refused")
        self.assertEqual(self.run_join(), "store: forced")

    def test_a_cancel_ends_a_running_query(self) -> None:
        self.start_sleeping_join()
        self.cancel()
        self.expect_failure("canceling statement due to user request")

    def test_a_cancel_ends_the_wait_for_a_writer(self) -> None:
        with stopped(self.writer):
            self.session.send(JOIN)
            self.wait_for_leases()
            self.cancel()
            with self.assertRaisesRegex(ServerError, "canceling statement due to user request"):
                self.session.rows()
        self.wait_until_stores_are_empty()
        self.assertEqual(self.run_join(), "store: forced")

    def test_a_cancel_ends_the_wait_for_an_executors_receipt(self) -> None:
        self.run_join()
        with stopped(*self.executors(0)):
            self.session.send(JOIN)
            self.wait_for_leases()
            self.cancel()
        self.expect_failure("canceling statement due to user request")

    def test_statement_timeout_ends_a_query(self) -> None:
        self.session.run(f"PREPARE sleeping AS {SLEEPING_JOIN}")
        self.session.run("SET statement_timeout = '2s'")
        self.session.send("EXECUTE sleeping")
        self.expect_failure("canceling statement due to statement timeout")

    def test_an_error_on_an_executor_reaches_the_client(self) -> None:
        self.session.run(f"PREPARE failing AS {JOIN} AND 1 / (b.id - 3) < 5")
        self.session.send("EXECUTE failing")
        self.expect_failure(r"division by zero  \(seg\d slice\d")

    def test_a_terminated_session_leaves_nothing(self) -> None:
        self.start_sleeping_join()
        self.observer.run(f"SELECT pg_terminate_backend({self.session.pid})")
        with self.assertRaisesRegex(ServerError, "terminating connection"):
            self.session.rows()
        self.wait_until_stores_are_empty()

    def test_a_segments_crash_fails_the_query_and_the_store_is_used_afterwards(self) -> None:
        self.run_join()
        victim = self.executors(0)[0]
        self.start_sleeping_join()

        os.kill(victim, signal.SIGKILL)
        with self.assertRaisesRegex(ServerError, "seg0"):
            self.session.rows()

        self.cluster.segments[0].connect_directly().close()
        self.cluster.wait_for_writers()
        self.wait_until_stores_are_empty()
        self.assertEqual(self.run_join(), "store: forced")


class LargeSlices(Scenario):
    """A slice that goes over libpq, and is far more than a connection's buffers hold."""

    def setUp(self) -> None:
        super().setUp()
        self.session.run("SET plancast.route = libpq")
        self.run_join()

        noise = os.urandom(16_000_000).hex()
        self.query = f"SELECT id FROM small WHERE pg_sleep(600 + id)::text = '{noise}'"

    def fail_before_reading_slices(self) -> None:
        """Makes the first segment's QEs raise an error between a command and its slice."""
        self.session.run("SET debug_dtm_action_segment = 0")
        self.session.run("SET debug_dtm_action_target = sql")
        self.session.run("SET debug_dtm_action_sql_command_tag = 'MPPEXEC SELECT'")
        self.session.run("SET debug_dtm_action = fail_begin_command")

    def wait_for_command(self, segment: int, executors: list[int]) -> list[int]:
        """Waits until some of these QEs have begun the query, and returns them."""
        running = re.compile(rf" seg{segment} .*MPPEXEC SELECT")
        return wait_for(
            "the command",
            lambda: [pid for pid, t in process_titles() if pid in executors and running.search(t)],
        )

    def expect_failure(self, message: str) -> None:
        with self.assertRaisesRegex(ServerError, message):
            self.session.rows()
        self.session.run("SET debug_dtm_action = none")
        self.assertEqual(self.run_join(), "libpq: forced")

    def test_an_error_before_the_slice_is_read_reaches_the_client(self) -> None:
        self.fail_before_reading_slices()
        self.session.send(self.query)
        self.expect_failure(r"Raise ERROR for debug_dtm_action.*\(seg0")

    def test_an_error_reaches_the_client_if_the_slice_is_sent_separately(self) -> None:
        self.session.run(f"PREPARE large (text) AS {self.query} AND tag <> $1")
        self.fail_before_reading_slices()

        # A large parameter makes the command go by itself.
        with self.assertRaisesRegex(ServerError, "Raise ERROR for debug_dtm_action"):
            self.session.run(f"EXECUTE large ('{os.urandom(100_000).hex()}')")

    def test_a_cancel_ends_a_dispatch_whose_executor_then_fails(self) -> None:
        self.fail_before_reading_slices()
        others = self.executors(3)

        with stopped(*self.executors(0)):
            self.session.send(self.query)
            self.wait_for_command(3, others)
            self.observer.run(f"SELECT pg_cancel_backend({self.session.pid})")

        self.expect_failure("canceling statement due to user request|debug_dtm_action")

    def test_an_executor_can_be_terminated_in_the_middle_of_its_slice(self) -> None:
        executors, others = self.executors(0), self.executors(3)

        # The coordinator stops before the first segment has read anything.
        with ExitStack() as stack:
            with stopped(*executors):
                self.session.send(self.query)
                self.wait_for_command(3, others)
                stack.enter_context(stopped(self.session.pid))

            # Once it sleeps, it has read all that was sent.
            [victim] = self.wait_for_command(0, executors)
            status = Path(f"/proc/{victim}/status")
            wait_for("its wait", lambda: "(sleeping)" in status.read_text())
            os.kill(victim, signal.SIGTERM)
            wait_for("its exit", lambda: not status.exists())

        with self.assertRaisesRegex(ServerError, "seg0"):
            self.session.rows()
        self.assertEqual(self.run_join(), "libpq: forced")
