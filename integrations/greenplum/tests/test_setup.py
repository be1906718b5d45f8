"""Clusters that are set up in other ways, rightly or wrongly."""

import shutil
import subprocess
import sys
import unittest
from collections.abc import Mapping
from pathlib import Path

import compare
import measure
import queries
from cluster import STORE, Cluster, program, release, work_directory
from hosts import AS_SERVER_USER, Host, wait_for
from scenario import JOIN, Scenario


class OddSegment(Scenario):
    def restart_last_segment(self, settings: Mapping[str, str]) -> None:
        self.cluster.stop()
        self.cluster.segments[-1].configure({"shared_preload_libraries": "gp_plancast", **settings})
        self.cluster.start()
        self.setUp()

    def test_a_segment_without_the_module_gets_stock_plans(self) -> None:
        self.restart_last_segment({"shared_preload_libraries": ""})
        self.assertEqual(self.run_join(), "stock: segment lacks the module")

        # A query that does not involve it is still cut.
        row = self.session.value("SELECT id FROM small WHERE gp_segment_id = 0 LIMIT 1")
        self.take_counters()
        self.session.run(f"SET plancast.route = libpq; SELECT * FROM small WHERE id = {row}")
        self.assertEqual(list(self.take_counters()), ["libpq: forced"])

    def test_a_segment_with_another_version_gets_stock_plans(self) -> None:
        self.restart_last_segment({"shared_preload_libraries": "gp_plancast_other"})
        self.assertEqual(self.run_join(), "stock: segment has another version")

    def test_a_host_file_that_others_can_read_is_not_trusted(self) -> None:
        self.cluster.stop()
        file = self.cluster.segments[-1].host.shm / f"plancast-{STORE}.host"
        file.write_text("someone's token")
        self.restart_last_segment({})
        wait_for("the log", lambda: f'{STORE}.host"": ' in self.cluster.segments[-1].log())

        # Until the other host's writer is up, the dispatch may be counted under that.
        wait_for("the fall-back", lambda: self.run_join() == "libpq: token missing or refused")
        file.unlink()
        self.wait_until_store_is_used()

    def test_a_stop_leaves_no_file(self) -> None:
        for mode in ["fast", "immediate"]:
            self.restart_last_segment({})
            self.cluster.wait_for_writers()
            self.cluster.stop(mode)
            self.addCleanup(self.restart_last_segment, {})
            wait_for("the files to go", lambda: not self.files())

    def files(self) -> list[Path]:
        return [file for host in self.cluster.hosts for file in host.shm.glob("plancast*")]

    def test_a_writer_listens_no_further_than_its_server(self) -> None:
        segments = self.cluster.segments[:2]
        for segment in segments:
            segment.configure({"listen_addresses": f"localhost, {self.host.address}"})
        self.restart_last_segment({})
        self.wait_until_store_is_used()
        self.assertIn(f" {self.host.address}:7432 ", self.host.run("ss", "-Hltn", "sport = 7432"))


class OldKernel(Scenario):
    def test_without_a_store_plans_are_cut_over_libpq_and_each_host_says_so_once(self) -> None:
        self.cluster.stop()
        for host in self.cluster.hosts:
            host.enter += [sys.executable, str(Path(__file__).with_name("old_kernel.py"))]
        self.cluster.start()
        for host in self.cluster.hosts:
            wait_for("the workers", lambda: self.cluster.workers(host, "without a store"))

        for _ in range(2):
            self.setUp()
            self.session.run("SET optimizer = on")
            self.assertEqual(self.run_join(), "libpq: kernel too old for a store")
        logs = "".join(instance.log() for instance in self.cluster.instances)
        self.assertEqual(logs.count("can have no store"), len(self.cluster.hosts))
        self.assertNotIn("is sending slices", logs)


class Failover(Scenario):
    settings = {"gp_fts_probe_retries": "1", "gp_fts_probe_timeout": "5"}

    def test_a_promoted_mirror_and_a_promoted_standby_use_the_stores(self) -> None:
        cluster = self.cluster
        cluster.add_mirrors()
        standby, mirror, *_ = cluster.mirrors
        self.setUp()
        self.wait_until_store_is_used()

        # The mirror outlives the host's file, and its token.
        [writer] = cluster.workers(mirror.host, "serving")
        (mirror.host.shm / f"plancast-{STORE}.host").unlink()
        wait_for("its exit", lambda: writer not in cluster.workers(mirror.host))

        cluster.segments[0].stop("immediate")
        cluster.probe_until(f"dbid = {mirror.dbid} AND role = 'p'")
        mirror.connect_directly().close()
        self.setUp()
        self.wait_until_store_is_used()

        cluster.coordinator.stop()
        standby.host.run_as_server(program("pg_ctl"), "promote", "-D", standby.directory)
        cluster.coordinator = standby
        self.setUp()
        self.wait_until_store_is_used()

        # Its sessions share plans, once the host's store has stopped being made anew.
        self.session.run("SET optimizer = on")
        shared = "SELECT 1 FROM plancast_plannings WHERE plan = 'shared'"
        wait_for("a shared plan", lambda: self.session.run(JOIN) and self.observer.run(shared))


class OwnWriters(Scenario):
    @classmethod
    def setUpClass(cls) -> None:
        file = cls.write_token("token", "the segments' token\n")
        cls.settings = {"plancast.start_writer": "off", "plancast.token_file": str(file)}
        super().setUpClass()

    @staticmethod
    def write_token(name: str, text: str) -> Path:
        file = work_directory() / name
        file.write_text(text)
        file.chmod(0o600)
        shutil.chown(file, "nobody")
        return file

    def start_writer(self, host: Host, token_file: str | Path) -> None:
        options = ["--listen", "0.0.0.0:7432", "--allow-plaintext", "--token-file", str(token_file)]
        writer = subprocess.Popen(
            [*host.enter, *AS_SERVER_USER, "plancast", "writer", STORE, *options],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self.addCleanup(writer.wait, 60)
        self.addCleanup(writer.kill)
        wait_for("the writer", lambda: host.run("ss", "-Hltn", "sport = 7432"))

    def test_the_operators_writers_are_used_once_they_run(self) -> None:
        self.assertEqual(self.cluster.workers(self.host), [])
        self.assertEqual(self.run_join(), "libpq: writer unreachable")

        for host in self.cluster.hosts:
            self.start_writer(host, self.settings["plancast.token_file"])
        self.assertEqual(self.run_join(), "store: forced")

    def test_a_writer_with_another_token_is_not_used(self) -> None:
        for host in self.cluster.hosts:
            self.start_writer(host, self.write_token("other", "some other, wrong token\n"))
        self.assertEqual(self.run_join(), "libpq: token missing or refused")


class OtherRelease(unittest.TestCase):
    """The module that this loads was built as if it had been tested on no release."""

    def test_an_untested_release_stays_off_until_it_is_allowed(self) -> None:
        settings = {"shared_preload_libraries": "gp_plancast_other", "plancast.allow_release": ""}
        with Cluster(1, settings={**settings, "plancast.start_writer": "off"}) as cluster:
            self.assertIn("has not been tested on Greenplum", cluster.coordinator.log())
            with cluster.connect() as session:
                self.assertIsNone(session.reported("plancast.protocol"))

            cluster.stop()
            cluster.coordinator.configure({"plancast.allow_release": release()})
            cluster.start()
            with cluster.connect() as session:
                self.assertEqual(session.reported("plancast.protocol"), "other")


class Measuring(unittest.TestCase):
    def test_a_files_statement_is_timed_as_found_and_as_new(self) -> None:
        with Cluster(1) as cluster, cluster.connect() as session:
            session.run(queries.SMALL_TABLE)
            session.run("SELECT plancast_reset_dispatches()")
            timings = measure.measure_statement(cluster, session, queries.TRIVIAL, rounds=2)
            counts = session.run("SELECT * FROM plancast_plannings WHERE plan <> 'private'")

        self.assertEqual(list(timings), measure.FILE_ROUTES)
        self.assertEqual(counts, [("shared", "found", "4"), ("published", "new", "3")])


class Comparing(unittest.TestCase):
    def agree(self, sql: str, first: list[str], second: list[str]) -> bool:
        def output(rows: list[str]) -> list[str]:
            result = compare.ROW_SEPARATOR.join(["a", *rows, "(2 rows)"])
            return compare.normalize(f"SELECT 1 ORDER BY 1;\nSET\n{sql};\n{result}\n")

        return output(first) == output(second)

    def test_other_rows_differ(self) -> None:
        self.assertFalse(self.agree("TABLE t", ["1", "2"], ["1", "3"]))

    def test_the_order_of_rows_counts_only_if_the_statement_asks_for_one(self) -> None:
        rows = ["1", "2"]
        self.assertTrue(self.agree("TABLE t", rows, rows[::-1]))
        self.assertTrue(self.agree("SELECT rank() OVER (ORDER BY (a)) FROM t", rows, rows[::-1]))
        self.assertFalse(self.agree("SELECT a FROM t\nORDER BY a", rows, rows[::-1]))

    def test_errors_differ_by_their_text_and_not_by_their_process(self) -> None:
        def error(text: str, segment: int) -> list[str]:
            return compare.normalize(f"ERROR:  {text}  (seg{segment} slice1 ::1:1 pid={segment})")

        self.assertEqual(error("bad", 1), error("bad", 2))
        self.assertNotEqual(error("bad", 1), error("worse", 1))
