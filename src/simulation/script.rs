//! The cluster, the queries and the faults that a seed gives.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;

use super::actions::{Action, SESSIONS, WORKERS, chain, padding};
use super::judge::{Spec, TaskSpec};
use super::world::{Hardware, World};
use crate::plan::Tag;
use crate::{Broadcast, Edge, Plan, Relay, StageId};

/// All queries and faults begin within this.
const BUSY_TIME_MS: u64 = 40;

pub(super) fn random_world(seed: u64) -> World {
    let mut rng = Rng::with_seed(seed);
    let hardware = Hardware {
        hosts: rng.usize(1..=5),
        slots: 12,
        entries: rng.choice([2, 3, 5, 100]).unwrap(),
        bytes: rng.choice([340_000, 700_000, 10_000_000]).unwrap(),
        backlog_limit: if rng.u8(..10) == 0 { 40_000 } else { 64 << 20 },
        relay: rng.choice([Relay::Always, Relay::Never]).unwrap(),
    };
    let coordinators = rng.usize(1..=3);
    let has_faults = rng.bool();

    let mut world = World::new(rng.fork(), hardware, coordinators);
    for host in 0..hardware.hosts {
        world.network.latencies[host] = Duration::from_micros(rng.choice([50, 500, 8000]).unwrap());
        world.hosts[host].is_firewalled = rng.u8(..12) == 0;
        for id in 0..WORKERS {
            world.start_worker(host, id);
        }
    }

    if has_faults && rng.u8(..4) == 0 {
        rng.choice(&mut world.workers).unwrap().is_broken = true;
    }

    let moment = |rng: &mut Rng| Duration::from_micros(rng.u64(..BUSY_TIME_MS * 1000));
    let mut plans = BTreeMap::new();

    // The larger one is sent only when a host asks, and is passed on, if it fits beside any plan.
    let lens = [
        100,
        if hardware.bytes > 1 << 20 {
            300_000
        } else {
            3000
        },
    ];
    let broadcasts = lens.map(|len| {
        let bytes = Bytes::from(padding(len, 4));
        Broadcast::new(*blake3::hash(&bytes).as_bytes(), Tag::OPAQUE, bytes).unwrap()
    });
    let queries = rng.usize(2..10);
    for _ in 0..queries {
        let mut spec = random_query(&mut rng, &world, &mut plans);
        if !has_faults {
            spec.failure_odds = 0;
        }
        // A fault at a random moment rarely falls between two results, where lineage matters most.
        spec.meets_late_loss = has_faults && spec.is_staged && spec.attempts > 1 && rng.bool();
        spec.has_stragglers = spec.meets_late_loss;

        if hardware.entries >= 3 && rng.u8(..4) == 0 {
            let (stage, _) = rng.choice(spec.tasks.keys()).unwrap();
            let broadcast = rng.choice(&broadcasts).unwrap();
            spec.broadcast = Some((StageId(*stage), broadcast.clone()));
        }
        spec.has_long_outcomes = rng.u8(..100) == 0;

        // Half of them come all at once.
        let at = if rng.bool() {
            moment(&mut rng)
        } else {
            Duration::ZERO
        };
        world.after(at, Action::Dispatch(Box::new(spec)));
    }
    if rng.u8(..3) == 0 {
        world.begin_job([(); 3].map(|()| rng.u32(1..6)));
    }

    for _ in 0..if has_faults { rng.usize(1..6) } else { 0 } {
        let host = rng.usize(..hardware.hosts);
        let coordinator = rng.usize(..coordinators);
        let duration = Duration::from_millis(rng.u64(1..60));

        let action = match rng.u8(..18) {
            0..=2 => Action::KillWorker {
                host,
                id: rng.u32(..WORKERS),
            },
            3 => Action::KillWriter(host),
            4 => Action::PauseWriter(host, duration * rng.choice([1, 10]).unwrap()),
            5 => Action::DrainWriter(host),
            6 | 7 => Action::HoldLock(host, duration),
            8 => Action::CutLink,
            9 => Action::Cancel(rng.usize(..queries)),
            10 => Action::Finish(rng.usize(..queries)),
            13 => Action::StopWorker(
                rng.usize(..world.workers.len()),
                duration * rng.choice([1, 20]).unwrap(),
            ),
            14..=16 => Action::DeleteFile(host),
            17 => Action::KillWriter(host),
            // Jobs belong to the first.
            11 if coordinator != 0 => Action::KillCoordinator(coordinator),
            _ => Action::EndSession {
                coordinator,
                session: rng.u64(..SESSIONS),
            },
        };
        world.after(moment(&mut rng), action);
    }
    world
}

fn random_query(
    rng: &mut Rng,
    world: &World,
    plans: &mut BTreeMap<(u32, bool, usize, u64), Plan>,
) -> Spec {
    let hosts = world.hardware.hosts;
    let is_staged = rng.u8(..3) == 0;
    let streams = !is_staged && rng.bool();
    let stages = if is_staged || streams {
        rng.u32(2..=if is_staged { 4 } else { 3 })
    } else {
        1
    };

    // Few enough that queries often share a plan.
    let len = rng
        .choice([10, 10, 10, 10, 20_000, 20_000, 140_000, 300_000])
        .unwrap();
    let variant = rng.u64(..3);
    let kind = if is_staged {
        Edge::Materialized
    } else {
        Edge::Streaming
    };
    let plan = plans.entry((stages, is_staged, len, variant));
    let plan = plan.or_insert_with(|| chain(stages, kind, &padding(len, variant)));

    let mut spec = Spec {
        coordinator: rng.usize(..world.coordinators.len()),
        session: rng.u64(..SESSIONS),
        params_len: rng.choice([0, 0, 100, 20_000]).unwrap(),
        streams,
        is_staged,
        varies: rng.bool(),
        queues: rng.u8(..5) != 0,
        waits_for_space: rng.u8(..5) != 0,
        task_time: Duration::from_micros(rng.choice([10, 1000, 8000]).unwrap()),
        failure_odds: rng.choice([0, 0, 8]).unwrap(),
        ..Spec::new(plan.clone())
    };
    if rng.u8(..15) == 0 {
        spec.timeout = Duration::from_millis(rng.u64(..30));
    }

    if streams {
        // A round that takes workers without queueing, but then waits for room, has a place in
        // neither line.
        spec.waits_for_space &= spec.queues;
        place_gang(rng, &mut spec, hosts, stages);
        return spec;
    }

    if spec.queues && rng.u8(..3) == 0 {
        place_on_pool(rng, &mut spec, hosts, stages);
        return spec;
    }

    for stage in 0..stages {
        let mut free: Vec<_> = (0..hosts)
            .flat_map(|h| (0..WORKERS).map(move |w| (h, w)))
            .collect();
        rng.shuffle(&mut free);
        for _ in 0..rng.usize(1..=if spec.queues { 5 } else { 3 }) {
            let (host, worker) = if spec.queues {
                *rng.choice(&free).unwrap()
            } else {
                free.pop().unwrap()
            };
            if spec.queues && rng.u8(..3) == 0 {
                spec.place(stage, host, &[worker, (worker + 1) % WORKERS]);
            } else {
                spec.place(stage, host, &[worker]);
            }
        }
    }
    if spec.queues && rng.bool() {
        spec.attempts = 3;
    }

    // Keyed readers hold their round for the query's life, so its tasks need room beside it.
    if world.hardware.entries == 100 && world.hardware.bytes > 1 << 20 && rng.u8(..4) == 0 {
        spec.keyed_hosts.push(rng.usize(..hosts));
    }
    spec
}

fn place_on_pool(rng: &mut Rng, spec: &mut Spec, hosts: usize, stages: u32) {
    spec.pool = (0..hosts).collect();
    rng.shuffle(&mut spec.pool);
    spec.pool.truncate(rng.usize(1..=hosts));
    spec.attempts = rng
        .choice([1, 3, Spec::ENOUGH_ATTEMPTS, Spec::ENOUGH_ATTEMPTS])
        .unwrap();

    for stage in 0..stages {
        for _ in 0..rng.usize(1..12) {
            spec.add(stage, TaskSpec::Anywhere);
        }
    }
}

/// Gives each task a worker of its own, or any worker of its host, or any of the cluster.
fn place_gang(rng: &mut Rng, spec: &mut Spec, hosts: usize, stages: u32) {
    let mut free: Vec<_> = (0..hosts)
        .flat_map(|h| (0..WORKERS).map(move |w| (h, w)))
        .collect();
    rng.shuffle(&mut free);
    let count = rng.usize(stages as usize..=free.len().min(6));

    if spec.queues && rng.u8(..5) == 0 {
        spec.pool = (0..hosts).collect();
    }
    for (task, (host, worker)) in (0..).zip(free.into_iter().take(count)) {
        if !spec.pool.is_empty() {
            spec.add(task % stages, TaskSpec::Anywhere);
        } else if spec.queues && rng.u8(..3) == 0 {
            spec.place(task % stages, host, &Vec::from_iter(0..WORKERS));
        } else {
            spec.place(task % stages, host, &[worker]);
        }
    }
}
