//! Pools across hosts, in the cases that a random script would rarely make or could not judge.

use std::time::Duration;

use super::actions::{Action, WORKERS, chain};
use super::judge::{Spec, TaskSpec};
use super::scenarios::{ROOMY, ms, plan, world};
use super::world::{Hardware, World};
use crate::{Edge, ErrorKind, Plan, Selection, StageId, WorkerPool};

fn cluster(hosts: usize) -> World {
    world(Hardware { hosts, ..ROOMY })
}

/// Stages of these widths on all of a world's workers.
fn on_pool(world: &World, plan: Plan, widths: &[u32], attempts: u32) -> Spec {
    let mut spec = Spec {
        pool: (0..world.hosts.len()).collect(),
        is_staged: widths.len() > 1,
        task_time: ms(10),
        attempts,
        ..Spec::new(plan)
    };
    for (stage, &width) in (0..).zip(widths) {
        (0..width).for_each(|_| spec.add(stage, TaskSpec::Anywhere));
    }
    spec
}

impl World {
    fn run_to_success(&mut self, query: usize) -> Duration {
        self.run_queries();
        assert!(self.error_of(query).is_none(), "{:?}", self.error_of(query));
        self.duration_of(query)
    }

    fn runs_of(&self, query: usize, stage: u32) -> usize {
        let runs = self.judge.records[query].runs.keys();
        runs.filter(|((other, _), _)| *other == stage).count()
    }

    fn run_until_stage_starts(&mut self, query: usize, stage: u32) {
        while self.runs_of(query, stage) == 0 {
            self.run_for(ms(1));
        }
    }
}

#[test]
fn a_host_that_is_ten_times_as_slow_does_not_hold_up_the_end() {
    for tasks in [200, 330, 1000] {
        let mut world = cluster(4);
        world.hosts[1].slowness = 10;
        let query = world.dispatch(on_pool(&world, plan(10, 0), &[tasks], 1));

        // No schedule does better than one in which no worker ever idles.
        let best = ms(10) * tasks * 10 / (31 * WORKERS);
        let duration = world.run_to_success(query);
        assert!(duration < best * 115 / 100, "{duration:?} against {best:?}");
    }
}

#[test]
fn tasks_leave_a_host_whose_workers_are_busy_or_absent() {
    for is_absent in [false, true] {
        let mut world = cluster(2);
        for worker in 0..WORKERS {
            if is_absent {
                world.kill_worker(0, worker);
                world.reap_worker(0, worker);
            } else {
                let mut hog = Spec {
                    session: 1,
                    task_time: ms(10_000),
                    ..Spec::new(plan(10, 0))
                };
                hog.place(0, 0, &[worker]);
                world.dispatch(hog);
            }
        }

        let query = world.dispatch(on_pool(&world, plan(10, 0), &[20], 1));
        assert!(world.run_to_success(query) < ms(1000));
    }
}

#[test]
fn a_pool_without_workers_times_out_when_it_is_asked_to() {
    let mut world = cluster(3);
    for (host, worker) in (0..3).flat_map(|host| (0..WORKERS).map(move |worker| (host, worker))) {
        world.kill_worker(host, worker);
        world.reap_worker(host, worker);
    }

    for tasks in [1, 50] {
        let spec = Spec {
            timeout: ms(20_000),
            ..on_pool(&world, plan(10, 0), &[tasks], 1)
        };
        let query = world.dispatch_with(spec, |round| round.absent_worker_timeout(ms(500)));
        world.run_queries();

        assert_eq!(world.error_of(query).unwrap().kind(), ErrorKind::TimedOut);
        assert!(
            world.duration_of(query) < ms(4000),
            "{:?}",
            world.duration_of(query)
        );
    }
}

#[test]
fn a_loss_costs_just_what_was_lost_unless_the_rows_come_back_in_other_places() {
    for varies in [false, true] {
        let mut world = cluster(3);
        let plan = chain(3, Edge::Materialized, b"");
        let query = world.dispatch(Spec {
            varies,
            ..on_pool(&world, plan, &[9, 9, 36], 4)
        });

        world.run_until_stage_starts(query, 2);
        world.run_for(ms(20));
        world.perform(Action::KillWriter(1));
        world.run_to_success(query);

        // The lost host had run three tasks of each of the first two stages.
        let runs = [0, 1].map(|stage| world.runs_of(query, stage));
        assert_eq!(runs, [12, if varies { 18 } else { 12 }]);
    }
}

#[test]
fn a_round_outlives_all_of_its_hosts() {
    let mut world = cluster(2);
    let plan = chain(2, Edge::Materialized, b"");
    let query = world.dispatch(on_pool(&world, plan, &[6, 30], 4));

    world.run_until_stage_starts(query, 1);
    world.perform(Action::KillWriter(0));
    world.perform(Action::KillWriter(1));
    assert!(world.run_to_success(query) < ms(1000));
}

#[test]
fn a_draining_host_gets_no_more_tasks_and_stays_until_its_outputs_are_read() {
    let mut world = cluster(2);
    let plan = chain(2, Edge::Materialized, b"");
    let query = world.dispatch(on_pool(&world, plan, &[6, 30], 1));

    world.run_for(ms(5));
    world.perform(Action::DrainWriter(0));
    let later = world.dispatch(on_pool(&world, self::plan(10, 0), &[6], 1));
    world.run_to_success(query);

    assert!(world.error_of(later).is_none());
    let mut runs = world.judge.records[query].runs.iter();
    assert!(runs.all(|(((stage, _), _), run)| *stage == 0 || run.host == 1));
}

#[test]
fn a_retry_passes_over_the_worker_that_failed() {
    for hosts in [1, 3] {
        let mut world = cluster(hosts);
        world.workers[0].is_broken = true;
        let query = world.dispatch(on_pool(&world, plan(10, 0), &[40], Spec::ENOUGH_ATTEMPTS));
        world.run_to_success(query);

        let attempts = world.judge.records[query]
            .runs
            .keys()
            .map(|(_, attempt)| *attempt);
        assert_eq!(attempts.max(), Some(1));
    }
}

#[test]
fn a_retry_keeps_away_from_every_broken_host_however_idle_that_is() {
    for (broken, task_time) in [(1, ms(10)), (2, ms(10)), (1, ms(600)), (2, ms(600))] {
        let mut world = cluster(broken + 1);
        for worker in &mut world.workers {
            worker.is_broken = worker.host < broken;
        }
        let query = world.dispatch(Spec {
            task_time,
            ..on_pool(&world, plan(10, 0), &[40], Spec::ENOUGH_ATTEMPTS)
        });
        world.run_to_success(query);

        let runs = world.judge.records[query].runs.keys();
        assert_eq!(runs.map(|(_, attempt)| *attempt).max(), Some(broken as u32));
    }
}

#[test]
fn one_task_with_large_parameters_does_not_make_all_count_as_large() {
    let mut world = world(Hardware {
        backlog_limit: 1 << 20,
        ..ROOMY
    });
    let query = world.dispatch_with(on_pool(&world, plan(10, 0), &[20], 1), |round| {
        round.task_params(StageId(0), 7, &vec![7_u8; 1 << 20])
    });
    world.run_to_success(query);
}

#[test]
fn a_pool_with_neither_hosts_nor_tasks_does_no_harm() {
    let mut world = cluster(1);
    let query = world.dispatch_with(on_pool(&world, plan(10, 0), &[4], 1), |round| {
        round.place_on_pool(StageId(0), &WorkerPool::new(), 0)
    });
    world.run_to_success(query);
}

#[test]
fn ten_times_the_tasks_or_hosts_cost_at_most_twelve_times_the_bytes() {
    let bytes = |hosts, tasks| {
        let mut world = world(Hardware {
            hosts,
            slots: 64,
            ..ROOMY
        });
        let plan = chain(2, Edge::Materialized, b"");
        let spec = Spec {
            task_time: ms(1),
            ..on_pool(&world, plan, &[tasks, tasks], 2)
        };
        let query = world.dispatch(spec);
        world.run_to_success(query);
        world.coordinators[0].dispatcher.stats().bytes_sent
    };

    let [small, long, wide] = [bytes(3, 200), bytes(3, 2000), bytes(30, 2000)];
    assert!(
        long <= 12 * small && wide <= 12 * small,
        "{small}, {long}, {wide}"
    );
}

#[test]
fn producers_that_are_dealt_in_turn_to_two_hosts_cost_bytes_in_line_with_their_number() {
    let bytes = |producers: usize| {
        let mut world = cluster(2);
        let mut spec = Spec {
            is_staged: true,
            ..Spec::new(chain(2, Edge::Materialized, b""))
        };
        for (stage, index) in (0..2).flat_map(|stage| (0..producers).map(move |it| (stage, it))) {
            spec.place(stage, index % 2, &[0, 1, 2]);
        }
        let query = world.dispatch(spec);
        world.run_to_success(query);
        world.coordinators[0].dispatcher.stats().bytes_sent
    };

    let [few, many] = [bytes(200), bytes(2000)];
    assert!(many <= 12 * few, "{few}, {many}");
}

#[test]
fn a_finish_succeeds_at_any_moment_of_a_recovery() {
    for (delay, is_loss_first) in (0..20).flat_map(|it| [(ms(3 * it), false), (ms(3 * it), true)]) {
        let mut world = cluster(3);
        let query = world.dispatch(Spec {
            varies: true,
            ..on_pool(&world, chain(3, Edge::Materialized, b""), &[9, 9, 36], 4)
        });
        world.run_until_stage_starts(query, 2);

        let mut actions = [Action::Finish(query), Action::KillWriter(1)];
        if is_loss_first {
            actions.reverse();
        }
        let [first, second] = actions;
        world.perform(first);
        world.after(delay, second);
        world.run_to_success(query);
    }
}

#[test]
fn a_shuffle_that_is_turned_into_a_broadcast_is_listed_once_for_each_host() {
    let bytes = |selects_all: bool| {
        let mut world = cluster(2);
        let spec = Spec {
            copies: if selects_all { 100 } else { 1 },
            ..on_pool(&world, chain(2, Edge::Materialized, b""), &[100, 100], 1)
        };
        let query = world.dispatch_with(spec, |round| {
            (0..100)
                .filter(|_| selects_all)
                .fold(round, |round, index| {
                    round.select(StageId(0), StageId(1), index, Selection::partitions(0..100))
                })
        });
        world.run_to_success(query);
        world.coordinators[0].dispatcher.stats().bytes_sent
    };
    assert!(bytes(true) < 2 * bytes(false));
}
