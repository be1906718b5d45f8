//! Crowds and races that a random script would rarely make.

use std::time::Duration;

use fastrand::Rng;

use super::actions::{Action, chain, padding};
use super::judge::Spec;
use super::world::{Hardware, World};
use crate::{Edge, Error, ErrorKind, Plan, Relay};

pub(super) const ROOMY: Hardware = Hardware {
    hosts: 1,
    slots: 8,
    entries: 4864,
    bytes: 32 << 20,
    backlog_limit: 64 << 20,
    relay: Relay::Never,
};

pub(super) const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// A world with workers 0 to 2 on each host.
pub(super) fn world(hardware: Hardware) -> World {
    let mut world = World::new(Rng::with_seed(0), hardware, 1);
    for host in 0..hardware.hosts {
        for id in 0..3 {
            world.start_worker(host, id);
        }
    }
    world
}

pub(super) fn plan(len: usize, seed: u64) -> Plan {
    chain(1, Edge::Streaming, &padding(len, seed))
}

/// One task, for this worker of the first host.
fn task_for(worker: u32, plan: &Plan) -> Spec {
    let mut spec = Spec::new(plan.clone());
    spec.place(0, 0, &[worker]);
    spec
}

fn gang(plan: &Plan, places: [(usize, u32); 2]) -> Spec {
    let mut spec = Spec::new(plan.clone());
    spec.streams = true;
    for (stage, (host, worker)) in (0..).zip(places) {
        spec.place(stage, host, &[worker]);
    }
    spec
}

impl World {
    pub(super) fn error_of(&self, query: usize) -> Option<&Error> {
        self.judge.records[query]
            .ended
            .as_ref()
            .unwrap()
            .1
            .as_ref()
            .err()
    }

    pub(super) fn duration_of(&self, query: usize) -> Duration {
        let record = &self.judge.records[query];
        record.ended.as_ref().unwrap().0 - record.dispatched_at
    }

    fn calls_to_store(&self) -> usize {
        self.hosts[0].store.borrow().calls
    }
}

#[test]
fn a_plan_that_only_one_host_has_does_not_change_the_order() {
    let mut world = world(Hardware { hosts: 2, ..ROOMY });
    world.network.latencies[1] = ms(20);
    let large = chain(2, Edge::Streaming, &padding(300 << 10, 1));
    let small = chain(2, Edge::Streaming, b"prepared");
    world.dispatch(gang(&large, [(0, 0), (0, 1)]));
    world.dispatch(gang(&small, [(0, 0), (1, 0)]));
    world.run_queries();

    let first = world.dispatch(gang(&large, [(0, 0), (1, 0)]));
    world.dispatch(gang(&small, [(0, 0), (1, 0)]));
    let elsewhere = world.dispatch(gang(&small, [(1, 1), (1, 2)]));
    world.run_queries();
    assert!(world.duration_of(elsewhere) < world.duration_of(first));
}

/// The second query could start on worker 1 and fill the store, and then wait on worker 0 for the
/// first, which would wait for that room.
#[test]
fn a_later_query_never_takes_the_room_of_one_that_it_will_wait_for() {
    let mut world = world(Hardware {
        bytes: 400_000,
        ..ROOMY
    });
    world.dispatch(Spec {
        task_time: ms(50),
        ..task_for(0, &plan(10, 0))
    });
    world.run_for(ms(5));

    world.dispatch(Spec {
        params_len: 250_000,
        ..task_for(0, &plan(10, 0))
    });
    world.dispatch(gang(
        &chain(2, Edge::Streaming, &padding(250_000, 1)),
        [(0, 0), (0, 1)],
    ));
    world.run_to_end();
}

/// How many calls to the store each of `count` one-off queries costs, if all arrive at once.
fn cost_in_a_crowd(count: usize) -> usize {
    let mut world = world(Hardware {
        entries: 64,
        ..ROOMY
    });
    world.perform(Action::PauseWriter(0, ms(10)));
    for number in 0..count {
        world.dispatch(Spec {
            task_time: Duration::from_micros(10),
            ..task_for(number as u32 % 3, &plan(8, 2 * number as u64))
        });
    }
    world.run_queries();

    let calls = world.calls_to_store();
    world.run_to_end();
    calls / count
}

#[test]
fn more_queries_than_entries_all_finish_at_the_usual_cost() {
    assert!(cost_in_a_crowd(1500) <= 2 * cost_in_a_crowd(100));
}

#[test]
fn a_round_that_cannot_run_yet_takes_no_entry() {
    let mut world = world(Hardware {
        entries: 16,
        ..ROOMY
    });
    let prepared = plan(10, 0);
    for _ in 0..500 {
        world.dispatch(Spec {
            waits_for_space: false,
            task_time: Duration::from_micros(10),
            ..task_for(0, &prepared)
        });
    }
    world.run_queries();
    assert_eq!(world.hosts[0].store.borrow().most_entries, 2);
}

#[test]
fn a_large_plan_gets_its_turn_among_small_ones() {
    for small_ones_wait in [true, false] {
        let mut world = world(Hardware {
            bytes: 1 << 20,
            ..ROOMY
        });
        for id in [3, 4] {
            world.start_worker(0, id);
        }

        // They overlap, so the store is never empty unless newcomers are held back.
        for number in 0..300 {
            let small = Spec {
                queues: small_ones_wait,
                waits_for_space: small_ones_wait,
                params_len: 100_000,
                task_time: ms(5),
                ..task_for(number % 4, &plan(10, 0))
            };
            world.after(ms(2) * number, Action::Dispatch(Box::new(small)));
        }
        world.run_for(ms(20));

        let large = world.dispatch(task_for(4, &plan(1_000_000, 0)));
        world.run_queries();
        assert!(
            world.duration_of(large) < ms(50),
            "{:?}",
            world.duration_of(large)
        );
    }
}

#[test]
fn a_query_that_waits_for_nothing_gets_past_one_that_waits_for_room() {
    let mut world = world(Hardware {
        bytes: 1 << 20,
        ..ROOMY
    });
    world.dispatch(Spec {
        task_time: ms(2000),
        ..task_for(0, &plan(600_000, 0))
    });
    world.dispatch(task_for(1, &plan(600_000, 2)));
    world.run_for(ms(50));

    let quick = world.dispatch(Spec {
        queues: false,
        waits_for_space: false,
        ..task_for(2, &plan(10, 0))
    });
    world.run_queries();
    assert!(world.error_of(quick).is_none() && world.duration_of(quick) < ms(100));
}

#[test]
fn past_the_backlog_limit_only_newcomers_are_refused() {
    let limit = 900 << 10;
    let mut world = world(Hardware {
        backlog_limit: limit,
        ..ROOMY
    });
    for _ in 0..60 {
        world.dispatch(Spec {
            params_len: 64 << 10,
            ..task_for(7, &plan(10, 0))
        });
    }
    world.run_for(ms(10));
    let held = world.hosts[0].writer.as_ref().unwrap().stats();
    assert!(held.backlog_bytes <= limit && held.queries > 10, "{held:?}");

    world.start_worker(0, 7);
    world.run_queries();
    for query in 0..60 {
        let kind = world.error_of(query).map(Error::kind);
        assert_eq!(kind, (query >= held.queries).then_some(ErrorKind::Busy));
    }
}

#[test]
fn tasks_for_absent_workers_make_another_query_no_dearer() {
    let [alone, crowded] = [0, 500].map(|absent| {
        let mut world = world(ROOMY);
        let prepared = plan(10, 0);
        for worker in 0..absent {
            world.dispatch(task_for(100 + worker, &prepared));
        }
        world.dispatch(task_for(0, &prepared));

        // This falls between two ticks and two polls, which are not a query's cost.
        world.run_for(ms(10));
        let before = world.calls_to_store();
        let query = world.dispatch(task_for(0, &prepared));
        world.run_for(ms(3));
        assert!(world.error_of(query).is_none());
        world.calls_to_store() - before
    });
    assert!(crowded <= alone + 4, "{crowded} calls against {alone}");
}

#[test]
fn many_groups_that_are_ready_at_once_take_memory_in_line_with_the_plan() {
    let mut builder = Plan::builder();
    let stages = 2000;
    for _ in 0..stages {
        builder.stage("a stage").unwrap();
    }

    let mut world = world(Hardware {
        slots: 256,
        ..ROOMY
    });
    let workers = 64;
    for id in 3..workers {
        world.start_worker(0, id);
    }

    let mut spec = Spec {
        is_staged: true,
        task_time: Duration::from_micros(10),
        ..Spec::new(builder.build().unwrap())
    };
    for stage in 0..stages {
        spec.place(stage, 0, &[stage % workers]);
    }

    let plan_len = spec.plan.size() as u64;
    world.dispatch(spec);
    world.run_queries();
    assert!(world.hosts[0].store.borrow().most_bytes < 2 * plan_len);
}

#[test]
fn a_task_for_a_worker_that_died_idle_waits_for_its_successor() {
    let mut world = world(ROOMY);
    world.kill_worker(0, 0);
    let query = world.dispatch(task_for(0, &plan(10, 0)));
    world.after(ms(200), Action::ReapWorker { host: 0, id: 0 });
    world.after(ms(400), Action::StartWorker { host: 0, id: 0 });

    world.run_queries();
    assert!(world.error_of(query).is_none());
}

#[test]
fn an_absent_worker_is_named_and_its_wait_can_be_bounded_apart_from_a_busy_one() {
    let mut world = world(ROOMY);
    let brief = |worker| Spec {
        timeout: ms(5000),
        task_time: ms(2000),
        ..task_for(worker, &plan(10, 0))
    };
    let bounded = |round: crate::Round| round.absent_worker_timeout(ms(300));

    world.dispatch(Spec {
        task_time: ms(1000),
        ..brief(0)
    });
    let behind_busy = world.dispatch_with(brief(0), bounded);
    let gives_up = world.dispatch_with(brief(7), bounded);
    let times_out = world.dispatch(brief(7));
    world.run_queries();

    assert!(world.error_of(behind_busy).is_none());
    assert!((ms(300)..ms(600)).contains(&world.duration_of(gives_up)));
    for query in [gives_up, times_out] {
        let error = world.error_of(query).unwrap();
        assert_eq!(
            (error.worker(), error.host()),
            (Some(7), Some("192.0.2.0:1"))
        );
        assert!(
            error.to_string().contains("worker 7 has had no inbox open"),
            "{error}"
        );
    }
}

#[test]
fn the_end_of_a_session_that_waits_for_the_lock_spares_the_queries_after_it() {
    let mut world = world(ROOMY);
    world.perform(Action::HoldLock(0, ms(50)));
    world.perform(Action::EndSession {
        coordinator: 0,
        session: 0,
    });

    // Every turn is also checked to wait for the lock once at most, however many queries there are.
    for number in 0..300 {
        world.dispatch(task_for(number % 3, &plan(10, 0)));
    }
    world.run_to_end();
}

#[test]
fn a_group_that_is_too_wide_for_its_host_is_refused_before_anything_runs() {
    let mut world = world(ROOMY);
    let mut spec = Spec::new(chain(2, Edge::Materialized, b""));
    spec.is_staged = true;
    spec.place(0, 0, &[0]);
    for worker in 0..9 {
        spec.place(1, 0, &[worker]);
    }

    // The first time the writer refuses, and the second time the coordinator knows that it would.
    for _ in 0..2 {
        world.judge.is_lenient = true;
        let query = world.dispatch(spec.clone());
        world.run_queries();

        let error = world.error_of(query).unwrap();
        assert!(
            error.to_string().contains("9 tasks start together"),
            "{error}"
        );
        assert!(world.judge.records[query].runs.is_empty());
    }
}

/// Sends a new plan to every host. Returns how many copies the coordinator sent, and how long it took.
fn spread(world: &mut World, seed: u64) -> (u64, Duration) {
    let mut spec = Spec::new(plan(300_000, seed));
    for host in 0..world.hosts.len() {
        spec.place(0, host, &[0]);
    }

    let copies = |world: &World| world.coordinators[0].dispatcher.stats().plan_transfers;
    let before = copies(world);
    let query = world.dispatch(spec);
    world.run_queries();

    assert!(world.error_of(query).is_none());
    (copies(world) - before, world.duration_of(query))
}

const TREE: Hardware = Hardware {
    hosts: 14,
    relay: Relay::Auto,
    ..ROOMY
};

#[test]
fn a_writer_that_cannot_pull_delays_those_below_it_briefly_and_once() {
    let mut world = world(TREE);
    world.hosts[2].is_firewalled = true;

    // Its own children wait for it, rather than all turning to the coordinator.
    let (copies, duration) = spread(&mut world, 1);
    assert!(
        copies == 3 && duration < ms(400),
        "{copies} copies in {duration:?}"
    );

    let (copies, duration) = spread(&mut world, 3);
    assert!(
        copies <= 3 && duration < ms(50),
        "{copies} copies in {duration:?}"
    );
}

#[test]
fn a_source_that_trickles_is_passed_over_though_the_coordinator_has_sent_no_copy() {
    let mut world = world(TREE);
    let second = world.new_coordinator();
    world.coordinators.push(second);

    // The roots have the plan from another coordinator, so nothing tells this one what is slow.
    let held = plan(300_000, 1);
    let mut spec = Spec::new(held.clone());
    spec.coordinator = 1;
    spec.place(0, 0, &[0]);
    spec.place(0, 1, &[0]);
    world.dispatch(spec);
    world.run_queries();

    world.network.trickles.insert(0, 100);
    let (_, duration) = spread(&mut world, 1);
    assert!(ms(2000) < duration && duration < ms(3000), "{duration:?}");
}

#[test]
fn a_writer_that_two_sources_have_failed_is_served_directly() {
    let mut world = world(TREE);
    assert_eq!(spread(&mut world, 1).0, 2);

    // Its successor has no connection yet, and cannot open one.
    world.stop_writer(13);
    world.hosts[13].is_firewalled = true;
    world.run_for(ms(50));

    let durations = [3, 5, 7].map(|seed| spread(&mut world, seed).1);
    assert!(
        durations[1] > ms(200) && durations[2] < ms(50),
        "{durations:?}"
    );
}

#[test]
fn a_query_whose_readers_hold_room_does_not_wait_behind_one_that_needs_it() {
    let mut world = world(Hardware {
        bytes: 400_000,
        ..ROOMY
    });
    let mut holder = Spec::new(chain(2, Edge::Materialized, &padding(250_000, 0)));
    holder.is_staged = true;
    holder.task_time = ms(20);
    holder.keyed_hosts.push(0);
    holder.place(0, 0, &[0]);
    holder.place(1, 0, &[0]);

    world.dispatch(holder);
    world.run_for(ms(5));
    world.dispatch(task_for(1, &plan(250_000, 1)));
    world.run_to_end();
}
