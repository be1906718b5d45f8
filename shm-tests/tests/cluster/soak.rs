//! The query of `examples/recover`, again and again, while its workers and writers are killed.
//!
//! `scripts/soak` sets the number of queries and the seed. The seed fixes the tables, what is killed
//! on which host, and when, as a share of a query's usual time. It cannot fix the kernel's scheduling.

#[path = "../../../examples/recover/engine.rs"]
mod engine;
#[path = "../../../examples/recover/operators.rs"]
mod operators;

use std::collections::BTreeSet;
use std::path::PathBuf;

use plancast::{Credentials, Fetcher, TaskState, WorkerPool};
use shm_tests::{Child, Process};

use crate::prelude::*;
use operators::Stage;

const HOSTS: usize = 3;
const WORKERS: usize = 3;
const MAX_KILLS_IN_A_QUERY: u32 = 3;

/// What has been done to the queries, and what they had to do about it.
#[derive(Debug, Default)]
struct Tally {
    workers_killed: u32,
    writers_killed: u32,
    hosts_killed: u32,
    later_attempts: u32,
    /// Queries in which a task that had succeeded ran again.
    queries_redone: u32,
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

fn start_worker(cluster: &Cluster, site: usize, id: usize) -> Process {
    let work = |me: &Child| -> Outcome {
        let (store, id): (PathBuf, u32) = me.recv();
        let mut inbox = Store::open(store)?.inbox(id)?;
        let fetcher = Fetcher::new(Credentials::new());
        me.send("ready");
        loop {
            operators::run(inbox.next(Deadline::NEVER)?, &fetcher)?;
        }
    };

    let worker = cluster.scene.spawn(work);
    worker.send(&(cluster[site].store.path(), id));
    assert_eq!(worker.recv::<String>(), "ready");
    worker
}

/// Kills a worker, a writer or a whole host, and starts what it has killed again.
fn kill_something(cluster: &mut Cluster, random: &mut fastrand::Rng, tally: &mut Tally) {
    let site = random.usize(..HOSTS);
    let worker = random.usize(..WORKERS);
    let (workers, is_writer_killed) = match random.u32(..4) {
        0 | 1 => {
            tally.workers_killed += 1;

            // Most workers are idle at any moment, and a busy one has more to lose.
            let listed = cluster.coordinator.workers(cluster[site].host, PATIENCE);
            let busy = listed.into_iter().flatten().find(|it| !it.is_free);
            let worker = busy.map_or(worker, |busy| busy.id as usize);
            (worker..worker + 1, false)
        }
        2 => {
            tally.writers_killed += 1;
            (0..0, true)
        }
        _ => {
            tally.hosts_killed += 1;
            (0..WORKERS, true)
        }
    };

    if is_writer_killed {
        cluster[site].writer.kill();
    }
    for id in workers.clone() {
        cluster[site].workers[id].kill();
    }

    if is_writer_killed {
        cluster.restart_writer(site);
    }
    for id in workers {
        cluster.sites[site].workers[id] = start_worker(cluster, site, id);
    }
}

#[test]
fn joins_give_the_right_answer_and_leave_no_file_whatever_is_killed() {
    let queries = setting("PLANCAST_SOAK_QUERIES", 10);
    let seed = setting("PLANCAST_SOAK_SEED", 1);
    let mut random = fastrand::Rng::with_seed(seed);

    let mut cluster = Cluster::with(Setup::unix(), &[0; HOSTS]);
    for site in 0..HOSTS {
        let workers = (0..WORKERS).map(|id| start_worker(&cluster, site, id));
        cluster.sites[site].workers = workers.collect();
    }
    let coordinator = cluster.coordinator.clone();
    let with_site = |pool: WorkerPool, site: &Site| pool.with(site.host, 0..WORKERS as u32);
    let pool = cluster.sites.iter().fold(WorkerPool::new(), with_site);

    let mut tally = Tally::default();
    let mut usual_time = Duration::MAX;
    for number in 0..=queries {
        let orders = random.u32(2_000..20_000);
        let scan = Stage::Scan {
            orders,
            hangs: false,
        };

        // A process dies with the thread that started it, so this one does the killing.
        let mut later_attempts = 0;
        let mut is_redone = false;
        let (answer, took) = std::thread::scope(|scope| {
            let query = scope.spawn(|| {
                let start = Instant::now();
                let query = engine::start(&coordinator, coordinator.key(1, number, 0), &pool, scan)
                    .unwrap();

                let mut done = BTreeSet::new();
                while let Some(event) = query.next_event(Deadline::NEVER).unwrap() {
                    let is_done = event.state == TaskState::Done;
                    later_attempts += u32::from(is_done && event.attempt > 0);
                    is_redone |= is_done && !done.insert((event.stage, event.index));
                }
                (engine::answer(query), start.elapsed())
            });

            // The first is left alone, to learn how long a query takes.
            if number > 0 {
                let kills = random.u32(1..=MAX_KILLS_IN_A_QUERY);
                for _ in 0..kills {
                    std::thread::sleep(usual_time.mul_f64(random.f64()) / kills);
                    kill_something(&mut cluster, &mut random, &mut tally);
                }
            }
            query.join().unwrap()
        });

        let context = format!("seed {seed}, query {number}");
        let answer = answer.unwrap_or_else(|error| panic!("{context}: {error:?}"));
        assert_eq!(answer, operators::in_one_process(orders), "{context}");

        if later_attempts == 0 {
            usual_time = took.min(usual_time.saturating_mul(2));
        }
        tally.later_attempts += later_attempts;
        tally.queries_redone += u32::from(is_redone);

        for site in &cluster.sites {
            eventually(&format!("no file is left ({context})"), || {
                site.query_dirs().is_empty()
            });
        }
    }

    eprintln!("{queries} queries with seed {seed}: {tally:?}");
    assert!(
        queries < 50 || tally.queries_redone > 0,
        "the kills missed the queries"
    );
}
