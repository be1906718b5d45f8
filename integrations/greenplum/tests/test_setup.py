"""Clusters that are set up in other ways, rightly or wrongly."""

import shutil
import subprocess
import unittest
from collections.abc import Mapping
from pathlib import Path

import compare
from cluster import STORE, program, work_directory
from hosts import AS_SERVER_USER, Host, run, wait_for
from scenario import Scenario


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
        file = self.cluster.segments[-1].host.shm / f"plancast-{STORE}.host"
        file.chmod(0o644)
        self.addCleanup(file.chmod, 0o600)
        self.restart_last_segment({})
        self.assertIn("not private to the server's user", self.cluster.segments[-1].log())

        # Until the other host's writer is up, the dispatch may be counted under that.
        wait_for("the fall-back", lambda: self.run_join() == "libpq: token missing or refused")

    def test_a_clean_stop_removes_the_stores(self) -> None:
        self.cluster.stop()
        self.addCleanup(self.cluster.start)
        for host in self.cluster.hosts:
            self.assertFalse((host.shm / f"plancast.{STORE}").exists())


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
            self.start_writer(host, self.write_token("other", "some other token\n"))
        self.assertEqual(self.run_join(), "libpq: token missing or refused")


class Compiling(unittest.TestCase):
    def compile_for(self, version: str) -> None:
        source = work_directory() / "version.c"
        source.write_text(
            f'#include "postgres.h"\n#undef GP_VERSION\n#define GP_VERSION "{version}"\n'
            '#include "server.h"\n'
        )
        directories = run(program("pg_config"), "--includedir-server", "--includedir").split()
        includes = [f"-I{path}" for path in [Path(__file__).parent.parent, *directories]]
        run("cc", "-fsyntax-only", *includes, source)

    def test_a_version_that_has_not_been_run_is_refused(self) -> None:
        self.compile_for("6.24.3 build dev")
        for version in ["6.24.30 build dev", "6.25.0 build dev"]:
            with self.assertRaisesRegex(RuntimeError, "run only on Greenplum 6.24.3"):
                self.compile_for(version)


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
