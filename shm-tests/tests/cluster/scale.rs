//! Many queries, threads, coordinators and hosts.

use std::path::PathBuf;

use plancast::{Server, Service};
use shm_tests::{Child, small_store};

use crate::heap;
use crate::prelude::*;

#[test]
fn many_queries_from_many_threads_and_coordinators_take_no_further_threads() {
    alone(&[], |_| {
        let cluster = Cluster::new(&[1, 1]);
        let others = [false, true].map(|threadless| Setup {
            threadless,
            ..Setup::default()
        });
        let others = others.each_ref().map(coordinator);
        let pids = [std::process::id(), cluster[0].writer.pid()];
        let threads = || pids.map(|pid| heap::status(pid, "Threads"));
        eventually("the writer has started", || cluster[0].vitals().heap != 0);
        let (before, plan) = (threads(), plan(&[Echo]));
        let start = |coordinator: &Coordinator, session: u64, query: u64| {
            let place = |round: Round, site: &Site| {
                round.place(FIRST, coordinator.host(&site.address).unwrap(), [0])
            };
            let round = Round::new(coordinator.key(session, query, 0)).queue();
            let round = cluster.sites.iter().fold(round, place);
            let params = format!("{session}.{query}");
            (
                coordinator
                    .dispatch(&plan, round.params(&params), PATIENCE)
                    .unwrap(),
                params,
            )
        };
        let check = |(query, params): (Query, String)| {
            assert_eq!(returned(query.wait().unwrap()), [&*params; 2]);
        };

        cluster[0].workers[0].stop();
        let open = Vec::from_iter((0..40).map(|query| start(&cluster.coordinator, 0, query)));
        eventually("all are open", || cluster[0].vitals().queries == 40);
        assert_eq!(threads(), before);
        cluster[0].workers[0].resume();
        open.into_iter().for_each(check);

        std::thread::scope(|scope| {
            let coordinators = [&cluster.coordinator, &others[0], &others[1]];
            for (session, coordinator) in (1..=12).zip(coordinators.into_iter().cycle()) {
                scope.spawn(move || (0..25).for_each(|n| check(start(coordinator, session, n))));
            }
        });
        assert_eq!((cluster[0].vitals().peers, threads()[1]), (3, before[1]));
        Ok(())
    });
}

/// 100,000 queries with `PLANCAST_LONG_TESTS=1`.
#[test]
fn tables_and_memory_return_to_their_baseline_after_many_queries() {
    alone(&[], |_| {
        let cluster = Cluster::new(&[2]);
        let site = &cluster[0];
        let footprint_after = |queries: u32| {
            for batch in 0..queries / 20 {
                let plan = padded(&[Echo], &batch.to_le_bytes());
                let start = |n: u32| cluster.start(&plan, cluster.on(0, n % 2).queue());
                for query in Vec::from_iter((0..20).map(start)) {
                    query.wait().unwrap();
                }
            }
            site.empties();
            let pids = [std::process::id(), site.writer.pid(), site.workers[0].pid()];
            (
                [heap::live(), site.vitals().heap],
                pids.map(|pid| heap::status(pid, "RssAnon") << 10),
            )
        };
        let before = footprint_after(400);
        let after = footprint_after(if is_long_run() { 100_000 } else { 4_000 });
        let is_within = |before: &[usize], after: &[usize], slack| {
            before
                .iter()
                .zip(after)
                .all(|(before, after)| *after <= before + slack)
        };
        assert!(
            is_within(&before.0, &after.0, 32 << 10),
            "heap: {before:?} to {after:?}"
        );
        assert!(
            is_within(&before.1, &after.1, MIB),
            "resident: {before:?} to {after:?}"
        );
        Ok(())
    });
}

const WRITERS: usize = 256;
const WRITERS_PER_PROCESS: usize = 32;

fn serve_many(me: &Child) -> Outcome {
    let (dir, mut addresses): (PathBuf, Vec<_>) = (me.recv(), Vec::new());
    for number in 0..WRITERS_PER_PROCESS {
        let path = dir.join(format!("{}-{number}", std::process::id()));
        let service = Service::builder().build(&small_store().size(256 << 10).create(path)?)?;
        let builder = Server::builder().credentials(Setup::default().writers.load());
        let server = builder.bind(service, "127.0.0.1:0")?;
        addresses.push(server.address().to_owned());
        std::thread::spawn(|| server.run().unwrap());
    }
    me.send(&addresses);
    me.pause();
    Ok(())
}

#[test]
fn a_plan_for_256_writers_is_hashed_and_compressed_once_and_never_copied() {
    alone(&[], |_| {
        // Their copies of the plan would not fit in a container's /dev/shm.
        let (scene, dir) = (
            Scene::empty(),
            tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?,
        );
        let spawn = |_| scene.spawn(serve_many).with(dir.path());
        let processes = Vec::from_iter((0..WRITERS / WRITERS_PER_PROCESS).map(spawn));
        let addresses = Vec::from_iter(processes.iter().flat_map(|p| p.recv::<Vec<String>>()));
        let padding = [noise(MIB / 4), vec![7; MIB / 4]].concat();

        let work = [1, WRITERS].map(|hosts| {
            let plan = padded(&[], &[&padding[..], &hosts.to_le_bytes()].concat());
            let coordinator = coordinator(&Setup::default());
            let growth = heap::growth_during(|| {
                let round = Round::new(coordinator.key(1, 1, 0));
                let round = addresses[..hosts].iter().fold(round, |round, address| {
                    round.readers(coordinator.host(address).unwrap(), Keep::lease())
                });
                coordinator
                    .dispatch(&plan, round, 4 * PATIENCE)
                    .unwrap()
                    .wait()
                    .unwrap();
            });
            // The plan itself was there before; its compressed copy is no larger.
            assert!(
                growth <= plan.size() + hosts * (256 << 10),
                "{growth} for {hosts} hosts"
            );
            let stats = coordinator.stats();
            assert_eq!(stats.plan_transfers, hosts as u64);
            (stats.plans_hashed, stats.chunks_compressed)
        });
        assert_eq!(work, [(1, 9); 2]);
        Ok(())
    });
}
