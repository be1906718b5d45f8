"""Each route gives stock's results, and the view says what it did."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import compare
import queries
from cluster import MAX_CONNECTIONS, ROUTES, is_greenplum_6, program
from hosts import wait_for
from libpq import Row, ServerError, Session
from scenario import JOIN, JOIN_ROWS, Scenario


class Routes(Scenario):
    # It lets two updates of one row meet on a segment.
    settings = {"gp_enable_global_deadlock_detector": "on"}

    def check_every_shape_of_plan(self, optimizer: str) -> None:
        self.observer.run("CREATE ROLE guest RESOURCE QUEUE pg_default")
        self.addCleanup(self.observer.run, "DROP ROLE guest")

        outputs = {}
        for route in ROUTES:
            self.observer.run("CREATE DATABASE shapes")
            self.take_counters()
            options = f"-c plancast.route={route} -c plancast.store_timeout=60s"
            options += f" -c optimizer={optimizer}"
            environment = {"PGDATABASE": "shapes", "PGOPTIONS": options}
            outputs[route] = compare.run_file(
                self.cluster, Path(__file__).with_name("plans.sql"), environment
            )
            outcomes = list(self.take_counters())
            self.observer.run("DROP DATABASE shapes")

            self.assertEqual(outputs[route], outputs["stock"], route)
            if route != "auto":
                self.assertEqual(outcomes, [f"{route}: forced"])

        errors = [line.partition("ERROR:  ")[2] for line in outputs["stock"] if "ERROR:  " in line]
        expected = ["new row violates", "division by zero", "permission denied"]
        expected += ["permission denied", "cannot execute DELETE"]
        self.assertEqual(len(errors), len(expected), errors)
        for error, start in zip(errors, expected):
            self.assertTrue(error.startswith(start), error)
        self.observer.run("SELECT plancast_forget_plans()")
        self.wait_until_stores_are_empty()

    def test_every_shape_of_the_planners_plans_is_cut_and_agrees(self) -> None:
        self.check_every_shape_of_plan("off")

    def test_every_shape_of_orcas_plans_is_cut_and_agrees(self) -> None:
        try:
            self.session.run("SET optimizer = on")
        except ServerError:
            self.skipTest("this server was built without ORCA")
        self.check_every_shape_of_plan("on")

    def test_auto_picks_by_the_size_of_the_plan_and_of_a_hosts_share(self) -> None:
        self.session.run("SET plancast.route = auto")
        self.assertEqual(self.run_join(queries.constants(10)), "stock: small plan")
        self.assertEqual(self.run_join(), "libpq: small slices")

        # Two QEs on each host share the slice of 180 kB.
        self.session.run("SET plancast.min_store_size = '300kB'")
        self.assertEqual(self.run_join(), "store: large slices")
        self.session.run("SET plancast.min_store_size = '400kB'")
        self.assertEqual(self.run_join(), "libpq: small slices")

    def test_the_view_shows_what_each_route_sent(self) -> None:
        for route in ["stock", "libpq", "store"]:
            self.connect(route).run(JOIN)
        stock, libpq, store = self.take_counters().values()

        self.assertEqual([row["executors"] for row in (stock, libpq, store)], [12, 12, 12])
        self.assertLess(libpq["libpq_bytes"], stock["libpq_bytes"] * 0.6)
        self.assertLess(store["libpq_bytes"], libpq["libpq_bytes"] * 0.1)
        self.assertEqual([stock["skipped_bytes"], libpq["store_bytes"]], [0, 0])
        # Each of two hosts got the large slice once, and eight QEs were spared it.
        self.assertAlmostEqual(store["store_bytes"], 2 * 180_000, delta=40_000)
        self.assertAlmostEqual(store["skipped_bytes"], 8 * 180_000, delta=40_000)

    def test_a_prepared_statement_sends_only_the_slices_that_changed(self) -> None:
        self.session.prepare("again", JOIN + " AND b.tag <> statement_timestamp()::text")

        sent = []
        for _ in range(4):
            self.assertEqual(self.session.execute("again"), JOIN_ROWS)
            sent.append(self.take_counters()["store: forced"]["store_bytes"])
        self.assertGreater(sent[0], 300_000)
        self.assertLess(max(sent[2:]), 10_000)

        self.assertGreater(self.count_entries(), 0)
        self.session.close()
        self.wait_until_stores_are_empty()

    def test_an_ad_hoc_statement_leaves_nothing_in_the_stores(self) -> None:
        self.assertEqual(self.run_join(), "store: forced")
        self.wait_until_stores_are_empty()

    def test_a_prepared_statement_that_runs_once_leaves_nothing(self) -> None:
        def run_once(number: int) -> int:
            self.session.prepare("", "SELECT count(*) FROM small WHERE tag = ANY ($1)")
            self.session.execute("", ["{" + f"{number:032}," * 20_000 + "last}"])
            status = Path(f"/proc/{self.session.pid}/status").read_text()
            return int(status.partition("RssAnon:")[2].split()[0])

        # Each slice has 700 kB, and the allocator's own slack comes and goes.
        kilobytes = [run_once(number) for number in range(40)]
        self.assertLess(min(kilobytes[-10:]) - max(kilobytes[:5]), 7000, kilobytes)

    def test_discard_frees_the_slices_that_were_kept(self) -> None:
        self.session.run(f"PREPARE again AS {JOIN}; EXECUTE again; EXECUTE again")
        self.assertGreater(self.count_entries(), 0)
        self.session.run("DISCARD PLANS")
        self.wait_until_stores_are_empty()

    def test_gp_log_gang_logs_the_size_of_the_plan(self) -> None:
        def logged(route: str) -> list[str]:
            session = self.connect(route)
            session.run("SET gp_log_gang = terse; SET client_min_messages = log")
            session.run(JOIN)
            return re.findall(r"size to dispatch: (\d+)KB", str(session.notices))

        [expected] = logged("stock")
        self.assertGreater(int(expected), 170)
        self.assertEqual(logged("libpq"), [expected])

    def test_a_session_can_be_told_of_each_route(self) -> None:
        self.session.run("SET plancast.report = notice; SET client_min_messages = notice")
        self.session.run(JOIN)
        self.assertEqual(self.session.notices, ["NOTICE:  plancast route: store (forced)\n"])

    def test_a_session_keeps_no_more_than_its_cache_size(self) -> None:
        self.session.run(f"PREPARE again AS {JOIN}; EXECUTE again; EXECUTE again")
        self.assertGreater(self.count_entries(), 0)
        self.session.run("SET plancast.cache_size = 0; EXECUTE again")
        self.wait_until_stores_are_empty()

    def test_parameters_of_any_size_arrive_in_the_extended_protocol(self) -> None:
        sql = "SELECT count(*) FROM small a JOIN small b USING (other) WHERE a.id < length($1)"
        # A generic plan leaves the parameter in the command, and the sixth run may have one.
        sql += " + (SELECT min(id) FROM small WHERE tag <> $1)"
        for route in ["libpq", "store"]:
            session = self.connect(route)
            session.prepare("sized", sql)
            for size, count in [(3, "6"), (1_000_000, "20")] * 4:
                self.assertEqual(session.execute("sized", ["x" * size]), [(count,)])
        self.assertEqual(list(self.take_counters()), ["libpq: forced", "store: forced"])

    def test_explain_analyze_counts_the_same_rows(self) -> None:
        sql = f"EXPLAIN ANALYZE {queries.constants(10)} AND b.id > (SELECT min(id) FROM small)"

        def actual_rows(route: str) -> list[str]:
            return re.findall(r"rows=(\d+) loops", str(self.connect(route).run(sql)))

        expected = actual_rows("stock")
        self.assertGreater(len(expected), 8)
        self.assertEqual([actual_rows("libpq"), actual_rows("store")], [expected, expected])
        self.assertEqual(len(self.take_counters()), 3)

    def test_the_segments_take_the_same_locks(self) -> None:
        self.observer.run("CREATE TABLE copied AS TABLE small DISTRIBUTED BY (id)")

        def locks(route: str) -> list[Row]:
            session = self.connect(route)
            session.run("BEGIN")
            session.run("UPDATE copied SET tag = '' FROM small WHERE small.other = copied.other")
            session.run("SELECT * FROM small JOIN copied USING (other) FOR SHARE OF small")
            held = self.observer.run(
                "SELECT DISTINCT gp_segment_id, relation::regclass::text, mode FROM pg_locks"
                f" WHERE mppsessionid = {session.value('SHOW gp_session_id')}"
                " AND relation IN ('small'::regclass, 'copied'::regclass) ORDER BY 1, 2, 3"
            )
            session.run("ROLLBACK")
            return held

        expected = locks("stock")
        self.assertIn(("3", "copied", "RowExclusiveLock"), expected)
        self.assertEqual([locks("libpq"), locks("store")], [expected, expected])

    def test_scans_that_the_coordinator_does_not_start_leave_the_same_marks(self) -> None:
        self.observer.run(
            "CREATE TABLE days (id int, day int) DISTRIBUTED BY (id) PARTITION BY RANGE (day)"
            " (START (0) END (5) EVERY (1))"
        )
        self.addCleanup(self.observer.run, "DROP TABLE days")

        def marks(route: str) -> list[list[Row]]:
            session = self.connect(route)
            session.run("BEGIN; DECLARE opened CURSOR FOR SELECT * FROM days WHERE id > 0")
            locks = self.observer.run(
                "SELECT relation::regclass::text, mode FROM pg_locks"
                f" WHERE pid = {session.pid} AND locktype = 'relation' ORDER BY 1, 2"
            )
            scans = session.run(
                "SELECT relname, seq_scan FROM pg_stat_xact_user_tables"
                " WHERE relname LIKE 'days%' ORDER BY 1"
            )

            session.run("SAVEPOINT opened")
            with self.assertRaisesRegex(ServerError, "being used by active queries"):
                session.run("TRUNCATE days_1_prt_3")
            session.run("ROLLBACK TO opened; CLOSE opened; TRUNCATE days_1_prt_3; ROLLBACK")
            return [locks, scans]

        expected = marks("stock")
        self.assertIn(("days_1_prt_3", "AccessShareLock"), expected[0])
        self.assertIn(("days_1_prt_3", "1" if is_greenplum_6() else "0"), expected[1])
        self.assertEqual([marks("libpq"), marks("store")], [expected, expected])

    def test_a_query_that_waits_for_one_partition_holds_no_later_one(self) -> None:
        self.observer.run(
            "CREATE TABLE months (id int, month int) DISTRIBUTED BY (id)"
            " PARTITION BY RANGE (month) (START (0) END (3) EVERY (1));"
            # The planner calls it after it has let go of the partitions, and it waits for the test.
            "CREATE FUNCTION gate() RETURNS int STABLE LANGUAGE sql"
            " AS 'SELECT count(pg_advisory_xact_lock(7))::int'"
        )
        self.addCleanup(self.observer.run, "DROP TABLE months")

        def wait_for_lock(kind: str) -> None:
            waiting = f"SELECT 1 FROM pg_locks WHERE NOT granted AND locktype = '{kind}'"
            wait_for(f"a wait for a lock of kind {kind}", lambda: self.observer.run(waiting))

        other = self.connect("store")
        for contended in [1, 2]:
            other.run("SELECT pg_advisory_lock(7)")
            self.session.send("SELECT count(*) FROM months WHERE id > gate()")
            wait_for_lock("advisory")
            other.run(f"BEGIN; LOCK months_1_prt_{contended} NOWAIT; SELECT pg_advisory_unlock(7)")
            wait_for_lock("relation")
            other.run("LOCK months_1_prt_3 NOWAIT; COMMIT")
            self.assertEqual(self.session.rows(), [("0",)])

    def test_truncating_heap_and_append_optimized_partitions_in_order_never_deadlocks(self) -> None:
        self.observer.run(
            "CREATE TABLE mixed (id int, day int, n int) DISTRIBUTED BY (id)"
            " PARTITION BY RANGE (day) (START (0) END (30) EVERY (1),"
            " START (30) END (60) EVERY (1) WITH (appendonly = true))"
        )
        self.addCleanup(self.observer.run, "DROP TABLE mixed")

        def count_deadlocks(route: str) -> int:
            statements = [
                "SELECT count(DISTINCT id), count(DISTINCT n) FROM mixed",
                "BEGIN; TRUNCATE mixed_1_prt_10; TRUNCATE mixed_1_prt_40; COMMIT",
            ]
            sessions = [self.connect(route) for _ in statements]
            deadline = time.monotonic() + 10

            def repeat(session: Session, sql: str) -> int:
                deadlocks = 0
                while time.monotonic() < deadline:
                    try:
                        session.run(sql)
                    except ServerError as error:
                        self.assertIn("deadlock detected", str(error))
                        session.run("ROLLBACK")
                        deadlocks += 1
                return deadlocks

            with ThreadPoolExecutor() as threads:
                return sum(threads.map(repeat, sessions, statements))

        self.assertEqual([count_deadlocks("stock"), count_deadlocks("auto")], [0, 0])

    def test_an_error_in_starting_a_filter_is_still_the_coordinators(self) -> None:
        sql = "SELECT id FROM small WHERE greatest(point(id, id), point(id, 0)) IS NULL"
        with self.assertRaisesRegex(ServerError, "comparison function for type point$"):
            self.session.run(sql)

    def test_a_prepared_plan_is_whole_after_its_start_has_failed(self) -> None:
        self.observer.run(
            "CREATE TABLE weeks (id int, week int) DISTRIBUTED BY (id)"
            " PARTITION BY RANGE (week) (START (0) END (4) EVERY (1));"
            "INSERT INTO weeks SELECT i, i % 4 FROM generate_series(1, 20) i;"
            "CREATE AGGREGATE total (int) (sfunc = int4pl, stype = int);"
            "CREATE ROLE reader RESOURCE QUEUE pg_default; GRANT SELECT ON weeks TO reader;"
            "REVOKE EXECUTE ON FUNCTION total (int) FROM PUBLIC"
        )
        self.addCleanup(self.observer.run, "DROP TABLE weeks; DROP ROLE reader")

        # The coordinator checks the right to an aggregate as it starts that node.
        self.session.run("PREPARE summed AS SELECT total(id) FROM weeks WHERE id > 10")
        self.assertEqual(self.session.run("EXECUTE summed"), [("155",)])
        self.session.run("SET ROLE reader")
        with self.assertRaisesRegex(ServerError, r"permission denied for \w+ total$"):
            self.session.run("EXECUTE summed")
        self.session.run("RESET ROLE")
        self.assertEqual(self.session.run("EXECUTE summed"), [("155",)])

    def test_an_update_rechecks_a_row_that_another_has_changed(self) -> None:
        self.observer.run("CREATE TABLE contended AS SELECT 1 AS id, 0 AS n DISTRIBUTED BY (id)")
        other = self.connect("store")
        other.run("BEGIN; UPDATE contended SET n = n + 1")

        self.session.send("UPDATE contended SET n = n + 10 WHERE n < 5 RETURNING n")
        waiting = "SELECT 1 FROM pg_locks WHERE NOT granted"
        wait_for("the second update to wait", lambda: self.observer.run(waiting))
        other.run("COMMIT")
        self.assertEqual(self.session.rows(), [("11",)])

    def test_gp_max_plan_size_still_refuses_a_large_plan(self) -> None:
        self.session.run("SET gp_max_plan_size = '100kB'")
        self.assertEqual(self.run_join(queries.constants(10)), "store: forced")
        with self.assertRaisesRegex(ServerError, "Query plan size limit exceeded"):
            self.session.run(JOIN)
        self.assertEqual(list(self.take_counters()), ["stock: over gp_max_plan_size"])

    def test_a_plan_that_is_not_to_be_pruned_goes_the_stock_way(self) -> None:
        self.session.run("SET execute_pruned_plan = off")
        self.assertEqual(self.run_join(), "stock: execute_pruned_plan is off")

    def test_a_foreign_scan_goes_the_stock_way(self) -> None:
        if not (program("..") / "lib/postgresql/file_fdw.so").exists():
            self.skipTest("this server has no file_fdw")
        self.session.run(
            "CREATE EXTENSION file_fdw; CREATE SERVER files FOREIGN DATA WRAPPER file_fdw;"
            "CREATE FOREIGN TABLE nothing (id int) SERVER files OPTIONS (filename '/dev/null')"
        )
        sql = JOIN + " UNION ALL SELECT id FROM nothing"
        self.assertEqual(self.run_join(sql), "stock: plan not understood")

    def test_each_host_has_one_writer_with_a_slot_for_each_connection(self) -> None:
        for host, instances in zip(self.cluster.hosts, [1, 2, 2]):
            self.assertEqual(len(self.cluster.workers(host, "serving")), 1)
            slots = self.cluster.store(host)["slot_capacity"]
            self.assertAlmostEqual(slots, instances * MAX_CONNECTIONS + 32, delta=32)

    def test_the_coordinators_writer_alone_listens_on_loopback(self) -> None:
        sockets = [host.run("ss", "-Hltn", "sport = 7432") for host in self.cluster.hosts]
        listeners = [socket.split()[3] for socket in sockets]
        self.assertEqual(listeners, ["127.0.0.1:7432", "0.0.0.0:7432", "0.0.0.0:7432"])

    def test_only_the_coordinator_learns_a_hosts_token(self) -> None:
        self.assertEqual(self.session.reported("plancast.writer"), "")

        self.session.run("CREATE ROLE curious RESOURCE QUEUE pg_default; SET ROLE curious")
        with self.assertRaisesRegex(ServerError, "must be superuser"):
            self.session.run(
                "SELECT current_setting('plancast.' || left('writer', 7 + gp_segment_id))"
                " FROM gp_dist_random('gp_id')"
            )
