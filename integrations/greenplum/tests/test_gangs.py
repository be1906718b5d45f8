"""A plan's new QEs start together, and they are the ones that stock would start."""

import queries
from hosts import wait_for
from libpq import ServerError, Session
from scenario import Scenario, stopped

CURSOR = f"BEGIN; DECLARE rows CURSOR FOR {queries.SLICES}"


class Gangs(Scenario):
    settings = {"max_connections": "50"}

    def count_executors(self, session: Session) -> list[int]:
        """How many the session has on each segment, by their own account."""
        where = f"sess_id = {session.value('SHOW gp_session_id')}"
        counts = []
        for segment in self.cluster.segments:
            with segment.connect_directly() as direct:
                count = direct.value(f"SELECT count(*) FROM pg_stat_activity WHERE {where}")
                counts.append(int(count))
        return counts

    def test_later_gangs_start_while_the_first_waits_for_a_segment(self) -> None:
        self.session.run(queries.TRIVIAL)
        title = f" con{self.session.value('SHOW gp_session_id')} "
        before = len(self.cluster.wait_for_processes(title, 100))
        others = len(self.cluster.segments) - 1

        with stopped(self.cluster.segments[0].pid):
            self.session.send(queries.SLICES)
            wait_for(
                "a second gang",
                lambda: len(self.cluster.wait_for_processes(title, 100)) > before + others,
            )
        self.assertCountEqual(self.session.rows(), self.connect("stock").run(queries.SLICES))

    def test_a_session_has_as_many_executors_as_on_stock(self) -> None:
        one_segment = "SELECT id, id FROM small WHERE id = 1"
        for sql in [queries.SLICES, CURSOR, f"{one_segment} UNION ALL {queries.SLICES}"]:
            counts = []
            for route in ["stock", "auto"]:
                with self.subTest(sql[:30]), self.cluster.connect() as session:
                    session.run(f"SET plancast.route = {route}")
                    session.run("SET gp_cached_segworkers_threshold = 100")
                    session.run(sql)
                    counts.append(self.count_executors(session))
                    title = f" con{session.value('SHOW gp_session_id')} "
                self.cluster.wait_for_processes(title, 0)
            self.assertEqual(counts[0], counts[1])

    def test_no_more_stay_idle_than_the_server_allows(self) -> None:
        self.session.run(queries.SLICES)
        self.assertEqual(self.session.value("SHOW gp_cached_segworkers_threshold"), "5")
        wait_for("the rest to end", lambda: max(self.count_executors(self.session)) <= 6)

    def test_a_session_outlasts_a_plan_that_needs_too_many_connections(self) -> None:
        self.session.run("CREATE TEMP TABLE kept AS SELECT * FROM small DISTRIBUTED BY (id)")
        with self.assertRaisesRegex(ServerError, "failed to acquire resources"):
            self.session.run(f"{queries.SLICES} UNION ALL {queries.SLICES}")
        self.assertEqual(self.session.value("SELECT count(*) FROM kept"), "10")
