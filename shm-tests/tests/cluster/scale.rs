//! Many queries, threads, coordinators and hosts.

use std::path::PathBuf;

use plancast::{Server, Service};
use shm_tests::{Child, small_store};

use crate::heap;
use crate::prelude::*;

/// A query that has worker 0 of every host return its parameters.
struct EchoQuery {
    query: Query,
    params: String,
}

impl EchoQuery {
    fn start(
        cluster: &Cluster,
        coordinator: &Coordinator,
        plan: &Plan,
        session: u64,
        number: u64,
    ) -> Self {
        let params = format!("{session}.{number}");
        let mut round = Round::new(coordinator.key(session, number, 0))
            .params(&params)
            .queue();
        for site in &cluster.sites {
            round = round.place(FIRST, coordinator.host(&site.address).unwrap(), [0]);
        }

        let query = coordinator.dispatch(plan, round, PATIENCE).unwrap();
        Self { query, params }
    }

    fn check(self) {
        assert_eq!(returned(self.query.wait().unwrap()), [&*self.params; 2]);
    }
}

#[test]
fn many_queries_from_many_threads_and_coordinators_take_no_further_threads() {
    alone(&[], |_| {
        let cluster = &Cluster::new(&[1, 1]);
        let threaded = coordinator(&Setup::default());
        let threadless = coordinator(&Setup {
            threadless: true,
            ..Setup::default()
        });
        let plan = &plan(&[Echo]);

        eventually("the writer has started", || cluster[0].vitals().heap != 0);
        let our_threads = || heap::status(std::process::id(), "Threads");
        let writer_threads = || heap::status(cluster[0].writer.pid(), "Threads");
        let ours_before = our_threads();
        let writers_before = writer_threads();

        // Forty queries are open at once, behind a stopped worker.
        cluster[0].workers[0].stop();
        let open: Vec<_> = (0..40)
            .map(|number| EchoQuery::start(cluster, &cluster.coordinator, plan, 0, number))
            .collect();
        eventually("all are open", || cluster[0].vitals().queries == 40);
        assert_eq!(our_threads(), ours_before);
        assert_eq!(writer_threads(), writers_before);

        cluster[0].workers[0].resume();
        for query in open {
            query.check();
        }

        // Twelve sessions share three coordinators.
        std::thread::scope(|scope| {
            let coordinators = [&cluster.coordinator, &threaded, &threadless];
            for (session, coordinator) in (1..=12).zip(coordinators.into_iter().cycle()) {
                scope.spawn(move || {
                    for number in 0..25 {
                        EchoQuery::start(cluster, coordinator, plan, session, number).check();
                    }
                });
            }
        });
        assert_eq!(cluster[0].vitals().peers, 3);
        assert_eq!(writer_threads(), writers_before);
        Ok(())
    });
}

/// The bytes that a cluster's processes take while it is idle.
#[derive(Debug)]
struct Footprint {
    /// Of the coordinator and the writer.
    heap: [usize; 2],
    /// Of those two and a worker.
    resident: [usize; 3],
}

/// Runs this many queries, twenty at a time with a plan of their own, and lets the host empty.
fn footprint_after(cluster: &Cluster, queries: u32) -> Footprint {
    for batch in 0..queries / 20 {
        let plan = padded(&[Echo], &batch.to_le_bytes());
        let open: Vec<_> = (0..20)
            .map(|number| cluster.start(&plan, cluster.on(0, number % 2).queue()))
            .collect();
        for query in open {
            query.wait().unwrap();
        }
    }

    let site = &cluster[0];
    site.empties();
    let pids = [std::process::id(), site.writer.pid(), site.workers[0].pid()];
    Footprint {
        heap: [heap::live(), site.vitals().heap],
        resident: pids.map(|pid| heap::status(pid, "RssAnon") << 10),
    }
}

/// 100,000 queries with `PLANCAST_LONG_TESTS=1`.
#[test]
fn tables_and_memory_return_to_their_baseline_after_many_queries() {
    alone(&[], |_| {
        let cluster = Cluster::new(&[2]);
        let before = footprint_after(&cluster, 400);
        let after = footprint_after(&cluster, if is_long_run() { 100_000 } else { 4_000 });

        for (was, is) in before.heap.into_iter().zip(after.heap) {
            assert!(is <= was + (32 << 10), "heap: {before:?} to {after:?}");
        }
        for (was, is) in before.resident.into_iter().zip(after.resident) {
            assert!(is <= was + MIB, "resident: {before:?} to {after:?}");
        }
        Ok(())
    });
}

const WRITERS: usize = 256;
const WRITERS_PER_PROCESS: usize = 32;

/// A coordinator's heap for one connection and its part of a query, of which about 6 KiB are
/// used. It is an eighth of a chunk, so a copy of even one chunk for each host would show.
const HEAP_PER_HOST: usize = 8 << 10;

fn serve_many(me: &Child) -> Outcome {
    let dir: PathBuf = me.recv();

    let mut addresses = Vec::new();
    for number in 0..WRITERS_PER_PROCESS {
        let path = dir.join(format!("{}-{number}", std::process::id()));
        let store = small_store().size(256 << 10).create(path)?;
        let server = Server::builder()
            .credentials(Setup::default().writers.load())
            .bind(Service::builder().build(&store)?, "127.0.0.1:0")?;
        addresses.push(server.address().to_owned());
        std::thread::spawn(|| server.run().unwrap());
    }

    me.send(&addresses);
    me.pause();
    Ok(())
}

#[test]
fn a_plan_for_256_writers_is_never_copied() {
    alone(&[], |_| {
        let scene = Scene::empty();
        // The writers' copies of the plan would not fit in a container's /dev/shm.
        let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        let processes: Vec<_> = (0..WRITERS / WRITERS_PER_PROCESS)
            .map(|_| scene.spawn(serve_many).with(dir.path()))
            .collect();
        let mut addresses = Vec::new();
        for process in &processes {
            addresses.extend(process.recv::<Vec<String>>());
        }

        for hosts in [1, WRITERS] {
            // Half of it compresses. It differs each time, so that no writer has it yet.
            let padding = [noise(MIB / 4), vec![7; MIB / 4], hosts.to_le_bytes().into()];
            let plan = padded(&[], &padding.concat());
            let coordinator = coordinator(&Setup {
                compresses: true,
                ..Setup::default()
            });

            let growth = heap::growth_during(|| {
                let mut round = Round::new(coordinator.key(1, 1, 0));
                for address in &addresses[..hosts] {
                    round = round.readers(coordinator.host(address).unwrap(), Keep::lease());
                }
                let query = coordinator.dispatch(&plan, round, 4 * PATIENCE).unwrap();
                query.wait().unwrap();
            });

            // Half a plan is room for compressing it, and too little for a copy.
            let allowed = plan.size() / 2 + hosts * HEAP_PER_HOST;
            assert!(
                growth <= allowed,
                "the heap grew by {growth} bytes for {hosts} hosts, and {allowed} are allowed"
            );

            let stats = coordinator.stats();
            assert_eq!(stats.plan_transfers, hosts as u64);
        }
        Ok(())
    });
}
