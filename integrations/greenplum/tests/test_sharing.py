"""A plan that one session made serves the others, and is never stale."""

import os
import random
import re
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import compare
import queries
from cluster import is_greenplum_6
from hosts import wait_for
from libpq import Row, ServerError, Session
from scenario import Scenario, stopped

NEW = "published (new)"
FOUND = "shared (found)"
CHANGED = "published (catalog changed)"
FUNCTION = "private (function ran or was inlined)"
GAVE_UP = "private (gave up waiting)"
MESSAGE = "private (planning sent a message)"

TABLES = """
    CREATE SCHEMA shop;
    CREATE TABLE shop.sales (id int, day int, amount int) DISTRIBUTED BY (id)
        PARTITION BY RANGE (day) (START (0) END (4) EVERY (1));
    CREATE TABLE shop.items AS SELECT i AS id, i % 3 AS kind FROM generate_series(1, 20) i
        DISTRIBUTED BY (id);
    INSERT INTO shop.sales SELECT i, i % 4, i FROM generate_series(1, 20) i;
    ANALYZE shop.sales;
    ANALYZE shop.items
"""
TOTAL = "SELECT sum(amount), count(*) FROM shop.sales JOIN shop.items USING (id) WHERE kind < 2"

# ORCA takes a second or so over it.
SLOW = "SELECT count(*) FROM small t0" + "".join(
    f" JOIN small t{i} ON t{i}.other = t{i - 1}.id + {i}" for i in range(1, 30)
)


class SharingScenario(Scenario):
    settings = {"optimizer": "on"}

    def setUp(self) -> None:
        super().setUp()
        self.observer.run("SET optimizer = off; SELECT plancast_forget_plans()")
        self.observer.run(TABLES)
        self.addCleanup(self.observer.run, "DROP SCHEMA shop CASCADE")
        self.session = self.reporting()

    def reporting(self) -> Session:
        session = self.connect("auto")
        session.run("SET client_min_messages = notice; SET plancast.report = notice")
        return session

    def origin(self, session: Session) -> str:
        """Where the plan of the session's last statement came from."""
        return str(re.findall(r"plancast plan: (.*)", "".join(session.notices))[-1])

    def check(self, sql: str, origin: str, session: Session | None = None) -> list[Row]:
        """Runs a statement, which must have that origin and give stock's rows."""
        session = session or self.session
        rows = session.run(sql)
        self.assertEqual(self.origin(session), origin, sql)
        session.run("SET plancast.route = stock")
        self.assertEqual(rows, session.run(sql), sql)
        session.run("SET plancast.route = auto")
        return rows

    def origins(self) -> Counter[str]:
        rows = self.observer.run("TABLE plancast_plannings")
        return Counter({f"{plan} ({reason})": int(str(count)) for plan, reason, count in rows})


class Sharing(SharingScenario):
    def test_a_later_session_finds_the_plan_however_the_text_is_laid_out(self) -> None:
        self.check(TOTAL, NEW)
        other = self.reporting()
        other.run("SET application_name = another")
        self.check(f"/* someone else */ {TOTAL.replace(' ', '  ').lower()}", FOUND, other)

    def test_explain_of_a_found_plan_names_a_shared_scans_columns(self) -> None:
        sql = (
            "EXPLAIN VERBOSE WITH k AS (SELECT id, max(kind) AS kind FROM shop.items GROUP BY id)"
            " SELECT * FROM k a JOIN k b ON a.id = b.kind"
        )
        self.check(sql, NEW)
        self.assertIn("share0_ref2.", str(self.check(sql, FOUND)))

    def test_route_stock_shares_nothing(self) -> None:
        self.connect("stock").run(TOTAL)
        self.assertEqual(self.origins(), {})
        self.check(TOTAL, NEW)

    def test_each_change_makes_the_plan_stale(self) -> None:
        self.observer.run("CREATE TABLE shop.spare (LIKE shop.sales) DISTRIBUTED BY (id)")
        self.check(TOTAL, NEW)
        for change in [
            "ALTER TABLE shop.sales DROP PARTITION FOR (1)",
            "ALTER TABLE shop.sales ADD PARTITION START (1) END (2)",
            "ALTER TABLE shop.sales EXCHANGE PARTITION FOR (2) WITH TABLE shop.spare",
            "TRUNCATE shop.sales_1_prt_4",
            "CREATE INDEX by_amount ON shop.sales_1_prt_1 (amount)",
            "ALTER TABLE shop.items SET DISTRIBUTED RANDOMLY",
            "ALTER TABLE shop.items ADD CHECK (kind < 9)",
            "ALTER TABLE shop.items ALTER kind SET NOT NULL",
            "UPDATE shop.items SET kind = 1; ANALYZE shop.items",
            "CREATE FUNCTION shop.one() RETURNS int LANGUAGE sql AS 'SELECT 1'",
            "GRANT SELECT ON shop.items TO PUBLIC",
            "CREATE ROLE passing RESOURCE QUEUE pg_default; DROP ROLE passing",
            "SET allow_system_table_mods = on; UPDATE pg_inherits SET inhseqno = inhseqno",
        ]:
            with self.subTest(change):
                self.observer.run(change)
                self.session.run(TOTAL)
                self.assertRegex(self.origin(self.session), "^published")
                self.check(TOTAL, FOUND)

    def test_rows_and_other_tables_may_change_freely(self) -> None:
        self.check(TOTAL, NEW)
        other = self.connect("auto")
        other.run("CREATE TEMP TABLE passing AS SELECT * FROM small DISTRIBUTED BY (id)")
        other.run("ALTER TABLE passing ADD PRIMARY KEY (id); ANALYZE passing; DROP TABLE passing")
        other.run("INSERT INTO shop.sales VALUES (3, 3, 1000)")
        other.run("BEGIN; ALTER TABLE shop.sales DROP PARTITION FOR (1); ROLLBACK")
        self.check(TOTAL, FOUND)

    def test_uncommitted_changes_are_neither_shared_nor_missed(self) -> None:
        before = self.check(TOTAL, NEW)
        self.session.run("BEGIN; ALTER TABLE shop.sales DROP PARTITION FOR (1)")
        self.assertNotEqual(self.check(TOTAL, "private (transaction has written)"), before)
        self.session.run("ROLLBACK")
        self.assertEqual(self.check(TOTAL, FOUND), before)

    def test_a_session_that_waited_for_a_lock_sees_what_its_holder_changed(self) -> None:
        before = self.check(TOTAL, NEW)
        other = self.connect("auto")
        other.run("BEGIN; ALTER TABLE shop.sales DROP PARTITION FOR (1)")
        self.session.send(TOTAL)
        wait_for("the wait", lambda: self.observer.run("SELECT 1 FROM pg_locks WHERE NOT granted"))
        other.run("COMMIT")
        self.assertEqual(self.session.rows(), other.run(TOTAL))
        self.assertNotEqual(other.run(TOTAL), before)

    def test_a_change_to_one_partition_is_waited_for_on_the_coordinator(self) -> None:
        before = self.check(TOTAL, NEW)
        other = self.connect("auto")
        other.run("BEGIN; LOCK shop.sales_1_prt_2")

        newcomer = self.reporting()
        newcomer.send(TOTAL)
        waits = "SELECT gp_segment_id FROM pg_locks WHERE NOT granted"
        places = wait_for("the wait", lambda: self.observer.run(waits))
        other.run("COMMIT")
        self.assertEqual([newcomer.rows(), places], [before, [("-1",)]])
        self.assertEqual(self.origin(newcomer), "private (catalog changing)")

    def test_a_plan_of_one_partition_rests_on_its_parent_and_not_on_its_siblings(self) -> None:
        sql = "SELECT count(*) FROM shop.sales_1_prt_1"
        self.check(sql, NEW)
        self.observer.run("TRUNCATE shop.sales_1_prt_4")
        self.check(sql, FOUND)
        self.observer.run("ALTER TABLE shop.sales DROP PARTITION FOR (1)")
        self.check(sql, CHANGED)

    def test_settings_and_bound_values_are_part_of_the_key(self) -> None:
        self.check(TOTAL, NEW)
        for change in [
            "SET timezone = 'Asia/Tokyo'",
            "SELECT disable_xform('CXformLeftOuterJoin2NLJoin')",
            "SET search_path = shop",
            "SET library_not_loaded.setting = on",
        ]:
            self.session.run(change)
            self.check(TOTAL, NEW)

        self.session.prepare("", "SELECT count(*) FROM shop.items WHERE id < $1")
        for value, origin in [(3, NEW), (5, NEW), (3, FOUND)]:
            self.assertEqual(self.session.execute("", [str(value)]), [(str(value - 1),)])
            self.assertEqual(self.origin(self.session), origin)

    def test_what_could_turn_out_otherwise_is_planned_each_time(self) -> None:
        self.observer.run(
            "CREATE FUNCTION shop.lying() RETURNS int IMMUTABLE LANGUAGE plpgsql"
            " AS 'BEGIN RETURN (SELECT max(id) FROM shop.items); END';"
            "CREATE FUNCTION shop.inlined(int) RETURNS int IMMUTABLE LANGUAGE sql"
            " AS 'SELECT $1 + 1';"
            "CREATE DOMAIN shop.positive AS int; CREATE TYPE shop.pair AS (a int, b int);"
            "CREATE TABLE shop.unanalyzed (id int, n int) DISTRIBUTED BY (id);"
            "SET gp_autostats_mode = none; INSERT INTO shop.unanalyzed SELECT id, other FROM small;"
            "ANALYZE shop.unanalyzed (id)"
        )
        self.session.run("CREATE TEMP TABLE mine AS TABLE small DISTRIBUTED BY (id)")
        self.session.run("SET optimizer_print_missing_stats = on")
        for sql, origin in [
            ("SELECT count(*) FROM small WHERE id < shop.lying()", FUNCTION),
            ("SELECT sum(shop.inlined(id)) FROM small", FUNCTION),
            ("SELECT count(*) FROM small WHERE tag < now()::text", FUNCTION),
            ("SELECT enable_xform('CXformLeftOuterJoin2NLJoin') FROM small LIMIT 1", FUNCTION),
            ("SELECT count(id::shop.positive) FROM small", "private (kind of statement)"),
            ("SELECT count('(1,2)'::shop.pair) FROM small", "private (kind of statement)"),
            ("SELECT count(*) FROM mine", "private (kind of table)"),
            ("SELECT count(*) FROM shop.unanalyzed WHERE n > 0", MESSAGE),
        ]:
            with self.subTest(sql):
                self.check(sql, origin)
                self.check(sql, origin)

    def test_a_prepared_statement_with_a_shared_plan_is_still_invalidated(self) -> None:
        create = "CREATE OR REPLACE FUNCTION shop.f(int) RETURNS int IMMUTABLE LANGUAGE plpgsql"
        create += " {} AS 'BEGIN RETURN 1; END'"
        sql = "SELECT count(shop.f(nullif(id, id))), count(shop.f(NULL)) FROM small"
        self.observer.run(create.format("STRICT"))
        self.reporting().run(f"PREPARE same AS {sql}; EXECUTE same")
        self.session.run(f"PREPARE same AS {sql}")
        self.assertEqual(self.check("EXECUTE same", FOUND), [("0", "0")])
        self.observer.run(create.format(""))
        self.assertEqual(self.session.run("EXECUTE same"), [("10", "10")])

    def test_a_found_plan_holds_the_locks_that_a_new_one_does(self) -> None:
        self.observer.run("CREATE INDEX ON shop.sales (amount); CREATE INDEX ON shop.items (kind)")

        def locks(sql: str, route: str) -> list[Row]:
            self.session.run(f"BEGIN; SET LOCAL plancast.route = {route}; {sql}")
            held = self.observer.run(
                "SELECT DISTINCT gp_segment_id, relation::regclass::text, mode FROM pg_locks"
                f" WHERE mppsessionid = {self.session.value('SHOW gp_session_id')}"
                " AND relation >= 16384 ORDER BY 1, 2, 3"
            )
            self.session.run("ROLLBACK")
            return held

        for scans in ["on", "off"]:
            self.session.run(f"SET optimizer_enable_tablescan = {scans}")
            self.session.run(f"SET optimizer_enable_dynamictablescan = {scans}")
            for sql in [
                "SELECT * FROM shop.sales WHERE day < 2 AND amount = 4",
                "SELECT * FROM shop.sales WHERE amount = 4 OR amount = 9",
                "SELECT * FROM shop.items WHERE kind = 1",
                "EXPLAIN SELECT * FROM shop.sales WHERE amount = 5",
                "EXPLAIN SELECT * FROM shop.items WHERE kind = 2",
            ]:
                with self.subTest(sql, scans=scans):
                    self.session.run(sql)
                    held = locks(sql, "auto")
                    self.assertEqual(self.origin(self.session), FOUND)
                    self.assertEqual(held, locks(sql, "stock"))

    def test_a_role_gets_its_own_errors_and_sees_only_its_own_statements(self) -> None:
        self.observer.run(
            "CREATE ROLE ann RESOURCE QUEUE pg_default; CREATE ROLE bob RESOURCE QUEUE pg_default;"
            "GRANT SELECT ON small TO ann"
        )
        self.addCleanup(self.observer.run, "DROP OWNED BY ann; DROP ROLE ann, bob")
        listing = "SELECT role, statement FROM plancast_shared_plans"

        self.session.run("SET SESSION AUTHORIZATION ann")
        self.check(queries.TRIVIAL, NEW)
        self.assertEqual(self.session.run(listing), [("ann", queries.TRIVIAL)])
        self.assertEqual(self.observer.run(listing), [("ann", queries.TRIVIAL)])

        self.session.run("SET SESSION AUTHORIZATION bob")
        self.assertEqual(self.session.run(listing), [])
        for sql in [queries.TRIVIAL, queries.TRIVIAL, "SELECT plancast_forget_plans()"]:
            with self.assertRaisesRegex(ServerError, "permission denied"):
                self.session.run(sql)

        # The text is the login's too, since it may have statements from before the change of role.
        self.observer.run("ALTER ROLE ann LOGIN")
        self.session.run(f"SET SESSION AUTHORIZATION ann; {queries.TRIVIAL}")
        self.assertEqual(len(self.session.run(listing)), 1)
        with self.cluster.coordinator.connect_when_up("dbname=postgres user=ann") as own_login:
            self.assertEqual(own_login.run(listing), [])

        self.observer.run("SELECT plancast_forget_plans()")
        self.assertEqual(self.observer.run(listing), [])
        self.assertEqual(self.count_entries(), 0)

    def test_a_right_that_is_taken_away_gives_stocks_error(self) -> None:
        self.observer.run(
            "CREATE ROLE ann RESOURCE QUEUE pg_default; GRANT USAGE ON SCHEMA shop TO ann;"
            "CREATE ROLE staff RESOURCE QUEUE pg_default;"
            "CREATE VIEW shop.kinds AS SELECT kind FROM shop.items"
        )
        self.addCleanup(self.observer.run, "DROP OWNED BY ann, staff; DROP ROLE ann, staff")
        self.session.run("SET ROLE ann")

        sql = "SELECT sum(kind) FROM shop.kinds"
        for grant, revoke in [
            ("GRANT SELECT ON shop.kinds TO ann", "REVOKE ALL ON shop.kinds FROM ann"),
            ("GRANT SELECT(kind) ON shop.kinds TO ann", "REVOKE ALL(kind) ON shop.kinds FROM ann"),
            ("GRANT SELECT ON shop.kinds TO staff; GRANT staff TO ann", "REVOKE staff FROM ann"),
            ("ALTER ROLE ann SUPERUSER", "ALTER ROLE ann NOSUPERUSER"),
        ]:
            with self.subTest(revoke):
                self.observer.run(grant)
                self.session.run(sql)
                self.check(sql, FOUND)
                self.observer.run(revoke)
                self.assertRaisesRegex(ServerError, "permission denied", self.session.run, sql)

    def test_row_security_applies_once_it_is_turned_on(self) -> None:
        if is_greenplum_6():
            self.skipTest("Greenplum 6 has no row security")
        self.observer.run(
            "CREATE ROLE ann RESOURCE QUEUE pg_default; GRANT USAGE ON SCHEMA shop TO ann;"
            "GRANT SELECT ON shop.items TO ann; CREATE POLICY few ON shop.items USING (id < 3)"
        )
        self.addCleanup(self.observer.run, "DROP OWNED BY ann; DROP ROLE ann")
        self.session.run("SET ROLE ann")

        sql = "SELECT count(*) FROM shop.items"
        self.assertEqual(self.check(sql, NEW), [("20",)])
        self.observer.run("ALTER TABLE shop.items ENABLE ROW LEVEL SECURITY")
        self.assertEqual(self.check(sql, "private (kind of statement)"), [("2",)])

    def test_a_prepared_transaction_of_utility_mode_makes_the_plan_stale(self) -> None:
        with self.cluster.coordinator.connect_directly() as direct:
            direct.run("BEGIN; GRANT SELECT ON small TO PUBLIC")
            # The server refuses it only in the simple protocol, and 6 needs a name of this form.
            direct.prepare("", "PREPARE TRANSACTION '1-0000000001'")
            direct.execute("")
            self.check(TOTAL, NEW)
            direct.run("COMMIT PREPARED '1-0000000001'")
            self.check(TOTAL, CHANGED)
            self.check(TOTAL, FOUND)
            direct.run("REVOKE SELECT ON small FROM PUBLIC")

    def test_a_session_follows_the_writer_to_a_new_store(self) -> None:
        self.check(TOTAL, NEW)
        [writer] = self.cluster.workers(self.cluster.hosts[0])
        os.kill(writer, signal.SIGKILL)
        wait_for("its death", lambda: writer not in self.cluster.workers(self.cluster.hosts[0]))
        self.cluster.wait_for_writers()
        self.check(TOTAL, NEW)
        self.check(TOTAL, FOUND)

    def test_the_comparison_ignores_what_orca_leaves_after_a_date(self) -> None:
        self.session.run("SET plancast.share_plans = compare")
        sql = "SELECT count(*) FROM small WHERE date '2020-01-01' + id < date '2020-01-05'"
        self.check(sql, NEW)
        for other in [TOTAL, SLOW.partition(" JOIN small t4")[0], queries.TRIVIAL]:
            self.session.run(other)
            self.check(sql, FOUND)

    def test_the_comparison_ignores_where_a_cast_is_in_the_text(self) -> None:
        self.session.run("SET plancast.share_plans = compare")
        sql = "SELECT count(*) FROM small WHERE length(id::text) = 1"
        self.check(sql, NEW)
        self.check(f"/* further on */ {sql}", FOUND)

    def test_the_comparison_ignores_the_type_of_a_nested_loops_parameter(self) -> None:
        self.observer.run(
            "CREATE TABLE shop.many AS SELECT i AS id FROM generate_series(1, 20000) i"
            " DISTRIBUTED BY (id); CREATE INDEX ON shop.many (id); ANALYZE shop.many"
        )
        self.session.run("SET plancast.share_plans = compare")
        sql = (
            "SELECT count(*) FROM (SELECT coalesce(id, 0) AS n FROM small) a"
            " FULL JOIN (SELECT coalesce(other, -1) AS n FROM small) b USING (n)"
            " JOIN shop.many ON many.id = n"
        )
        self.assertIn("Index Cond", str(self.connect("stock").run(f"EXPLAIN {sql}")))
        self.check(sql, NEW)
        self.session.run(TOTAL)
        self.check(sql, FOUND)

    def test_every_shape_of_plan_is_the_same_when_it_is_found(self) -> None:
        self.observer.run("CREATE ROLE guest RESOURCE QUEUE pg_default")
        self.observer.run("CREATE DATABASE shapes")
        self.addCleanup(self.observer.run, "DROP ROLE guest")
        self.addCleanup(self.observer.run, "DROP DATABASE shapes")

        text = Path(__file__).with_name("plans.sql").read_text()
        file = self.cluster.directory / "twice.sql"
        file.write_text(re.sub(r"^(SELECT|WITH (?!gone))[^;]*;\n", r"\g<0>\g<0>", text, flags=re.M))
        environment = {"PGDATABASE": "shapes", "PGOPTIONS": "-c plancast.share_plans=compare"}
        self.assertNotIn("WARNING", str(compare.run_file(self.cluster, file, environment)))
        self.assertGreater(self.origins()[FOUND], 8)


class Waiting(SharingScenario):
    def start_planner(self) -> Session:
        """Returns a session that has the slow statement's vacancy."""
        planner = self.reporting()
        planner.send(f"EXPLAIN {SLOW}")
        wait_for("the vacancy", lambda: self.count_entries() > 0)
        return planner

    def test_sixteen_sessions_at_once_plan_a_statement_once(self) -> None:
        sessions = [self.connect("auto") for _ in range(16)]
        for session in sessions:
            session.run("SET plancast.plan_wait = '5min'")
        for session in sessions:
            session.send(f"EXPLAIN {SLOW}")
        self.assertEqual(len({str(session.rows()) for session in sessions}), 1)

        origins = self.origins()
        self.assertEqual([origins[NEW], origins[FOUND] + origins["shared (waited for)"]], [1, 15])

    def test_a_waiter_takes_over_from_a_planner_that_is_cancelled_or_terminated(self) -> None:
        self.session.run("SET plancast.plan_wait = '5min'")
        for function in ["pg_cancel_backend", "pg_terminate_backend"]:
            self.observer.run("SELECT plancast_forget_plans()")
            planner = self.start_planner()
            with stopped(planner.pid):
                self.session.send(f"EXPLAIN {SLOW}")
                self.observer.run(f"SELECT {function}({planner.pid})")
            self.assertRaises(ServerError, planner.rows)
            self.session.rows()
            self.assertEqual(self.origin(self.session), NEW)

    def test_waiters_do_not_plan_in_single_file_while_no_plan_can_be_kept(self) -> None:
        planner = self.start_planner()
        waiters = [self.reporting() for _ in range(3)]
        with stopped(planner.pid):
            for waiter in waiters:
                waiter.run("SET plancast.plan_wait = '5min'")
                waiter.send(f"EXPLAIN {SLOW}")

            # By the end of this, each waiter has seen whom it waits for.
            self.session.run(f"SET plancast.plan_wait = 500; EXPLAIN {SLOW}")
            self.observer.run("SELECT plancast_forget_plans()")

        for session in [planner, *waiters]:
            session.rows()
        self.assertEqual(sorted(map(self.origin, waiters)), [GAVE_UP, GAVE_UP, NEW])

    def test_the_wait_for_a_stopped_planner_has_a_limit_and_a_cancel_ends_it(self) -> None:
        planner = self.start_planner()
        with stopped(planner.pid):
            self.session.run("SET plancast.plan_wait = '5min'; SET statement_timeout = 200")
            with self.assertRaisesRegex(ServerError, "statement timeout"):
                self.session.run(f"EXPLAIN {SLOW}")

            self.session.run("RESET statement_timeout")
            self.session.run("SET plancast.plan_wait = 100")
            self.session.run(f"EXPLAIN {SLOW}")
            self.assertEqual(self.origin(self.session), GAVE_UP)
        planner.rows()

    def test_nobody_waits_for_a_planner_that_waits_for_a_lock(self) -> None:
        self.observer.run(
            "CREATE FUNCTION shop.gate() RETURNS int IMMUTABLE LANGUAGE plpgsql"
            " AS 'BEGIN PERFORM pg_advisory_xact_lock(7); RETURN 5; END'"
        )
        sql = "SELECT count(*) FROM small WHERE id < shop.gate()"
        self.session.run("SET plancast.plan_wait = '1h'; SELECT pg_advisory_lock(7)")
        planner = self.reporting()
        planner.send(sql)
        wait_for("the wait", lambda: self.observer.run("SELECT 1 FROM pg_locks WHERE NOT granted"))

        self.assertEqual(self.session.run(sql), [("4",)])
        self.assertEqual(self.origin(self.session), GAVE_UP)
        self.session.run("SELECT pg_advisory_unlock(7)")
        self.assertEqual(planner.rows(), [("4",)])

    def test_a_plan_that_was_made_across_a_change_is_not_kept(self) -> None:
        planner = self.start_planner()
        with stopped(planner.pid):
            self.observer.run("CREATE FUNCTION shop.one() RETURNS int LANGUAGE sql AS 'SELECT 1'")
        planner.rows()
        self.assertEqual(self.origin(planner), "private (catalog changing)")
        self.assertEqual(self.count_entries(), 0)


class Crash(Scenario):
    settings = {"optimizer": "on"}

    def test_no_plan_and_no_vacancy_outlives_a_killed_planner(self) -> None:
        self.session.run(queries.TRIVIAL)
        self.session.send(f"EXPLAIN {SLOW}")
        host = self.cluster.coordinator.host
        wait_for("the vacancy", lambda: len(self.cluster.store(host)["entries"]) > 1)

        # The coordinator then ends every session, and starts again with new shared memory.
        os.kill(self.session.pid, signal.SIGKILL)
        self.assertRaises(ServerError, self.observer.run, "SELECT pg_sleep(60)")
        self.setUp()
        self.cluster.wait_for_writers()

        self.observer.run("SET optimizer = off")
        for sql in [queries.TRIVIAL, f"EXPLAIN {SLOW}"]:
            self.session.run(sql)
        shared = self.observer.run("SELECT * FROM plancast_plannings WHERE plan <> 'private'")
        self.assertEqual(shared, [("published", "new", "2")])


class SmallStore(SharingScenario):
    settings = {"optimizer": "on", "plancast.store_size": "4MB"}

    def test_old_plans_make_room_and_one_that_cannot_fit_is_private(self) -> None:
        def large(number: int, size: int) -> str:
            return f"SELECT count(*) FROM small WHERE tag <> '{number}{'x' * size}'"

        for number in range(20):
            self.check(large(number, 300_000), NEW)
        self.check(large(19, 300_000), FOUND)
        self.check(large(0, 300_000), NEW)
        self.session.run("SET plancast.min_store_size = '1GB'")
        self.check(large(0, 5_000_000), "private (store full)")


class Storm(SharingScenario):
    """Sessions change the catalogs at random, while others plan each hit again and compare."""

    # Whatever the catalogs are, each row of shop.sales is in the answers.
    QUERIES = {
        TOTAL: [("133", "13")],
        "SELECT count(*) FROM shop.sales WHERE day < 3": [("15",)],
        "SELECT sum(amount) FROM shop.sales WHERE amount = 7": [("7",)],
        "SELECT count(*) FROM shop.items a JOIN shop.items b USING (kind)": [("134",)],
        "SELECT sum(shop.same(id)) FROM shop.items WHERE kind = 1": [("70",)],
    }
    FUNCTION = (
        "CREATE OR REPLACE FUNCTION shop.same(int) RETURNS int {} LANGUAGE plpgsql"
        " AS 'BEGIN RETURN $1; END'"
    )

    def changes(self, number: int) -> list[list[str]]:
        """Each change is the steps that it takes in turn. No two sessions share a name."""
        day = 10 + number
        return [
            [f"ALTER TABLE shop.sales ADD PARTITION extra{day} START ({day}) END ({day + 1})",
             f"ALTER TABLE shop.sales DROP PARTITION extra{day}"],
            [f"CREATE INDEX kinds{day} ON shop.items (kind)", f"DROP INDEX shop.kinds{day}"],
            [f"ALTER TABLE shop.items ADD spare{day} int",
             f"ALTER TABLE shop.items DROP spare{day}"],
            [f"ALTER TABLE shop.items ADD CONSTRAINT few{day} CHECK (kind < 3)",
             f"ALTER TABLE shop.items DROP CONSTRAINT few{day}"],
            [f"ALTER TABLE shop.items SET DISTRIBUTED {policy}"
             for policy in ["BY (kind)", "RANDOMLY", "BY (id)"]],
            [f"ALTER TABLE shop.items ALTER kind {verb} NOT NULL" for verb in ["SET", "DROP"]],
            [self.FUNCTION.format(kind) for kind in ["VOLATILE", "IMMUTABLE STRICT"]],
            ["GRANT SELECT ON shop.sales TO PUBLIC", "REVOKE SELECT ON shop.sales FROM PUBLIC"],
            [f"ALTER TABLE shop.items ALTER id SET STATISTICS {n}; ANALYZE shop.items"
             for n in [2, 50]],
            ["ANALYZE shop.sales"],
            ["CREATE TEMP TABLE passing AS TABLE small DISTRIBUTED BY (id)", "DROP TABLE passing"],
        ]

    def change_catalogs(self, number: int) -> None:
        choices = random.Random(number)
        session = self.connect("auto")
        changes = self.changes(number)
        for _ in range(60):
            steps = choices.choice(changes)
            ending = choices.choice(["COMMIT", "COMMIT", "ROLLBACK"])
            pause = f"SELECT pg_sleep({choices.random() / 50})"
            try:
                session.run(f"BEGIN; {steps[0]}; {pause}; {ending}")
                if ending == "COMMIT":
                    steps.append(steps.pop(0))
            except ServerError as error:
                self.assertRegex(str(error), "concurrently|deadlock|duplicate key")
                session.run("ROLLBACK")
            session.run(f"SELECT pg_sleep({choices.random() / 5})")

    def read(self, number: int, is_over: threading.Event) -> list[str]:
        choices = random.Random(number)
        session = self.connect("auto")
        session.run(f"SET plancast.share_plans = {'compare' if number % 2 else 'on'}")
        while not is_over.is_set():
            sql = choices.choice(list(self.QUERIES))
            self.assertEqual(session.run(sql), self.QUERIES[sql], sql)
        return session.notices

    def test_no_plan_is_stale_under_a_storm_of_ddl(self) -> None:
        self.observer.run(self.FUNCTION.format("STABLE"))
        is_over = threading.Event()
        with ThreadPoolExecutor(6) as threads:
            readers = [threads.submit(self.read, number, is_over) for number in range(1, 4)]
            try:
                list(threads.map(self.change_catalogs, range(2)))
            finally:
                is_over.set()
            self.assertEqual([reader.result() for reader in readers], [[], [], []])

        origins = self.origins()
        self.assertGreater(min(origins[FOUND], origins[CHANGED]), 15, origins)
