//! Broadcasts: who gets them, how often and by which way, and when they go.

use std::io::Write;

use plancast::{Broadcast, WorkerPool};
use shm_tests::fork;

use crate::heap;
use crate::prelude::*;

/// Large enough to go straight into the store of the coordinator's own host, which is the first.
const LARGE: usize = 3 * MIB + 5;

/// Stores with room to spare, as they have by default.
fn roomy() -> Setup {
    Setup {
        max_plan: 16 << 20,
        ..Setup::unix()
    }
}

/// Its coordinator is connected, so that the first broadcast need not wait on a busy machine's writer.
fn connected(setup: Setup, workers: &[u32]) -> Cluster {
    let cluster = Cluster::with(setup, workers);
    cluster.run(&plan(&[]), cluster.everywhere());
    cluster
}

fn reading(broadcast: &Broadcast) -> Plan {
    plan(&[ReadBroadcast(broadcast.id().0)])
}

/// What each task of `round` finds in `broadcast`.
#[track_caller]
fn read(cluster: &Cluster, broadcast: &Broadcast, round: Round) -> Vec<String> {
    cluster.run(&reading(broadcast), round.broadcast(FIRST, broadcast))
}

/// The lengths of the entries that can only be broadcasts or padded plans.
fn large_entries(site: &Site) -> Vec<u64> {
    let entries = site.store.stat().unwrap().entries;
    let lengths = entries.iter().map(|entry| entry.bytes);
    lengths.filter(|len| *len >= 100_000).collect()
}

#[test]
fn values_of_every_size_arrive_whole_by_every_way() -> Outcome {
    let compressing = Setup {
        compresses: true,
        ..Setup::default()
    };
    for setup in [roomy(), compressing] {
        let cluster = Cluster::with(setup, &[1, 2]);
        for len in [0, 1, 65_536, 300_000, LARGE] {
            for value in [noise(len), vec![7; len]] {
                let mut in_place = cluster.coordinator.reserve_broadcast(len)?;
                in_place.write_all(&value[..len / 2])?;
                in_place.fill(len - len / 2, |rest| {
                    rest.copy_from_slice(&value[len / 2..])
                })?;

                let copied = cluster.coordinator.broadcast(&value)?;
                let owned = cluster.coordinator.broadcast_owned(value.clone())?;
                for broadcast in [in_place.commit()?, copied, owned] {
                    let found = read(&cluster, &broadcast, cluster.everywhere());
                    assert_eq!(found, vec![summary(&value); 3]);
                }
            }
        }
    }
    Ok(())
}

#[test]
fn a_host_gets_a_broadcast_once_and_only_for_a_stage_that_runs_there() -> Outcome {
    let cluster = Cluster::new(&[1, 1, 1]);
    let value = noise(400_000);
    let broadcast = cluster.coordinator.broadcast(&value)?;
    let step = ReadBroadcast(broadcast.id().0);

    for pause in 0..3 {
        let round = cluster.on(0, 0).place(FIRST, cluster[1].host, [0]);
        let round = round
            .place(SECOND, cluster[2].host, [0])
            .broadcast(FIRST, &broadcast);
        let found = cluster.run(&graph(&[&[step, Sleep(pause)], &[]], &[]), round);
        assert_eq!(found, [summary(&value), summary(&value), String::new()]);
    }

    assert!(cluster.coordinator.stats().bytes_sent < 2 * 410_000);
    let lengths = Vec::from_iter(cluster.sites.iter().map(large_entries));
    assert_eq!(lengths, [vec![400_000], vec![400_000], vec![]]);
    Ok(())
}

#[test]
fn a_task_cannot_read_what_was_named_only_for_another_stage() -> Outcome {
    let cluster = Cluster::new(&[2]);
    let broadcast = cluster.coordinator.broadcast("25 nations")?;
    let plan = graph(&[&[], &[ReadBroadcast(broadcast.id().0)]], &[]);

    let round = cluster.on(0, 0).place(SECOND, cluster[0].host, [1]);
    let query = cluster.start(&plan, round.broadcast(FIRST, &broadcast));
    assert_fails(
        query.wait(),
        ErrorKind::NotFound,
        "stage 1 has no broadcast",
    );
    Ok(())
}

#[test]
fn what_is_large_takes_no_detour_on_the_coordinators_own_host() {
    alone(&[], |_| {
        let cluster = connected(roomy(), &[2]);
        let value = noise(LARGE);

        let growth = heap::growth_during(|| {
            let broadcast = cluster.coordinator.broadcast(&value).unwrap();
            let found = read(&cluster, &broadcast, cluster.everywhere());
            assert_eq!(found, vec![summary(&value); 2]);
            assert_eq!(large_entries(&cluster[0]), [LARGE as u64]);
        });
        assert!(growth < MIB, "{growth}");

        let large_plan = padded(&[Rank], &value);
        assert_eq!(cluster.run(&large_plan, cluster.on(0, 0)), ["0/1"]);
        assert!(cluster.coordinator.stats().bytes_sent < 10_000);
        Ok(())
    });
}

#[test]
fn a_writer_whose_store_is_out_of_reach_gets_it_over_the_socket() -> Outcome {
    let cluster = connected(roomy(), &[1]);
    let path = cluster[0].store.path();

    // So it looks from another container: there is a store at that path, but not the writer's.
    let aside = path.with_extension("aside");
    std::fs::rename(path, &aside)?;
    let other = Store::options().size(1 << 20).create(path)?;

    let value = noise(LARGE);
    let broadcast = cluster.coordinator.broadcast(&value)?;
    assert_eq!(
        read(&cluster, &broadcast, cluster.on(0, 0)),
        [summary(&value)]
    );
    assert_eq!(other.stat()?.used_bytes, 0);
    Ok(std::fs::rename(aside, path)?)
}

#[test]
fn the_next_broadcast_takes_the_memory_of_the_last_but_never_from_under_a_view() -> Outcome {
    let cluster = connected(roomy(), &[1, 1]);
    let kept = noise(LARGE);
    let broadcast = cluster.coordinator.broadcast(&kept)?;
    let round = cluster.everywhere().broadcast(FIRST, &broadcast);
    cluster.run(&plan(&[KeepBroadcast(broadcast.id().0)]), round);
    drop(broadcast);

    for len in [LARGE + 2 * MIB, LARGE + MIB, LARGE - 1, LARGE + 1] {
        let value = noise(len);
        let broadcast = cluster.coordinator.broadcast(&value)?;
        assert_eq!(
            read(&cluster, &broadcast, cluster.everywhere()),
            vec![summary(&value); 2]
        );

        for site in &cluster.sites {
            site.store.check(PATIENCE)?;
            eventually("there is only the kept one beside it", || {
                large_entries(site).len() == 2
            });
        }
    }

    let found = cluster.run(&plan(&[ReadKept]), cluster.everywhere());
    assert_eq!(found, vec![summary(&kept); 2]);
    Ok(())
}

#[test]
fn writers_pass_a_broadcast_on() -> Outcome {
    let setup = Setup {
        relays: true,
        max_plan: 16 << 20,
        ..Setup::default()
    };
    let cluster = connected(setup, &[1; 6]);
    let value = noise(LARGE);
    let broadcast = cluster.coordinator.broadcast(&value)?;
    assert_eq!(
        read(&cluster, &broadcast, cluster.everywhere()),
        vec![summary(&value); 6]
    );

    // On a busy machine, a source can be too slow for one of them.
    assert!(cluster.coordinator.stats().bytes_sent < 4 * LARGE as u64);
    Ok(())
}

#[test]
fn a_host_that_evicts_a_broadcast_or_restarts_gets_it_again() -> Outcome {
    let setup = Setup {
        max_overflow: 4 << 20,
        ..Setup::unix()
    };
    let mut cluster = Cluster::with(setup, &[1]);
    let values = [noise(LARGE), noise(LARGE + 1)];
    let broadcasts = values
        .each_ref()
        .map(|it| cluster.coordinator.broadcast(it).unwrap());

    for number in [0, 1, 0] {
        let found = read(&cluster, &broadcasts[number], cluster.on(0, 0));
        assert_eq!(found, [summary(&values[number])]);
    }

    let both = cluster
        .on(0, 0)
        .broadcast(FIRST, &broadcasts[0])
        .broadcast(FIRST, &broadcasts[1]);
    let query = cluster.start(&plan(&[]), both);
    assert_fails(
        query.wait(),
        ErrorKind::TooLarge,
        "the plan and its broadcasts",
    );

    cluster[0].writer.kill();
    cluster.restart_writer(0);
    let pool = WorkerPool::new().with(cluster[0].host, [0]);
    let round = cluster.round().place_on_pool(FIRST, &pool, 1).attempts(3);
    assert_eq!(read(&cluster, &broadcasts[0], round), [summary(&values[0])]);
    Ok(())
}

#[test]
fn a_query_waits_a_moment_for_room_that_a_dropped_broadcasts_views_still_take() -> Outcome {
    let setup = Setup {
        max_overflow: 4 << 20,
        ..Setup::unix()
    };
    let cluster = Cluster::with(setup, &[2]);
    let old = cluster.coordinator.broadcast(&noise(LARGE))?;
    let new = cluster.coordinator.broadcast(&noise(LARGE + 1))?;
    cluster.run(
        &plan(&[KeepBroadcast(old.id().0)]),
        cluster.on(0, 0).broadcast(FIRST, &old),
    );
    drop(old);

    // A view that is never dropped does not make the query wait until its deadline.
    let start = || cluster.start(&reading(&new), cluster.on(0, 1).broadcast(FIRST, &new));
    let query = start();
    query.set_deadline(BRIEFLY);
    let error = query.wait().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
    assert_fails(start().wait(), ErrorKind::Full, "is full");

    cluster.run(&plan(&[ReadKept]), cluster.on(0, 0));
    start().wait()?;
    Ok(())
}

#[test]
fn a_broadcast_whose_entry_is_cancelled_is_sent_from_the_coordinators_view() -> Outcome {
    let cluster = connected(roomy(), &[1]);
    let value = noise(LARGE);
    let broadcast = cluster.coordinator.broadcast(&value)?;
    let is_large = |entry: &plancast::EntryStat| entry.bytes == LARGE as u64;
    let entry = cluster[0].store.stat()?.entries.into_iter().find(is_large);
    let key = entry.unwrap().key;
    read(&cluster, &broadcast, cluster.on(0, 0));

    cluster[0]
        .store
        .writer()?
        .cancel(key, "by mistake", PATIENCE)?;
    assert_eq!(
        read(&cluster, &broadcast, cluster.on(0, 0)),
        [summary(&value)]
    );
    Ok(())
}

#[test]
fn broadcasts_that_the_arena_holds_only_one_of_are_each_sent_once() -> Outcome {
    let scene = Scene::with(Store::options().size(5 << 20));
    let mut service = plancast::Service::builder().build(&scene.store())?;
    let _inbox = scene.store().inbox(0)?;
    let coordinator = Coordinator::builder().threadless().build()?;
    let (link, peer) = (coordinator.link("far")?, service.connect());

    let plan = plan(&[]);
    let broadcasts = [0, 1].map(|more| coordinator.broadcast(&noise(2 * MIB + more)).unwrap());
    for query in 0..4 {
        let round = Round::new(coordinator.key(1, query, 0)).place(FIRST, link.host(), [0]);
        let round = round.broadcast(FIRST, &broadcasts[query as usize % 2]);
        let _query = coordinator.dispatch(&plan, round, PATIENCE)?;

        loop {
            let (down, mut up) = (crate::wire::pending(&link), Vec::new());
            service.receive(peer, &down)?;
            service.transmit(peer, &mut up)?;
            link.receive(&up)?;
            if down.is_empty() {
                break;
            }
        }
    }
    assert_eq!(service.stats().plans_received, 3);
    Ok(())
}

#[test]
fn a_broadcast_stops_being_kept_when_its_coordinator_closes() -> Outcome {
    let cluster = connected(roomy(), &[1]);
    let broadcast = cluster.coordinator.broadcast(&noise(LARGE))?;
    let is_large = |entry: &plancast::EntryStat| entry.bytes == LARGE as u64;
    let entry = cluster[0].store.stat()?.entries.into_iter().find(is_large);
    let view = cluster[0]
        .store
        .reader()?
        .wait(entry.unwrap().key, PATIENCE)?;

    cluster.coordinator.close(PATIENCE)?;
    assert!(!view.is_kept());
    assert!(broadcast.payload()?.bytes() == noise(LARGE));
    Ok(())
}

#[test]
fn broadcasts_go_with_a_coordinator_that_is_killed() {
    let cluster = connected(roomy(), &[1, 1]);
    let addresses = Vec::from_iter(cluster.sites.iter().map(|site| site.address.clone()));
    let process = cluster.scene.spawn(|me| {
        let coordinator = coordinator(&roomy());
        let mut round = Round::new(coordinator.key(1, 1, 0));
        for address in me.recv::<Vec<String>>() {
            round = round.place(FIRST, coordinator.host(&address)?, [0]);
        }

        let broadcast = coordinator.broadcast(&noise(LARGE))?;
        let round = round.broadcast(FIRST, &broadcast);
        coordinator
            .dispatch(&reading(&broadcast), round, PATIENCE)?
            .wait()?;
        me.pause();
        Ok(())
    });

    let process = process.with(&addresses);
    process.paused();
    for site in &cluster.sites {
        assert_eq!(large_entries(site), [LARGE as u64]);
    }
    process.kill();
    cluster.sites.iter().for_each(Site::empties);
}

#[test]
fn a_forked_child_can_neither_read_nor_end_its_parents_broadcast() {
    alone(&[], |_| {
        let setup = Setup {
            threadless: true,
            ..roomy()
        };
        let cluster = connected(setup, &[1]);
        let value = noise(LARGE);
        let mut broadcast = Some(cluster.coordinator.broadcast(&value)?);

        let child = fork(|| {
            let inherited = broadcast.take().unwrap();
            assert_fails(inherited.payload(), ErrorKind::Forked, "");
            Ok(())
        });
        let status = nix::sys::wait::waitpid(child, None)?;
        assert_eq!(status, nix::sys::wait::WaitStatus::Exited(child, 0));

        assert_eq!(
            read(&cluster, &broadcast.unwrap(), cluster.on(0, 0)),
            [summary(&value)]
        );
        assert!(cluster.coordinator.stats().bytes_sent < 10_000);
        Ok(())
    });
}

#[test]
fn outputs_made_from_another_broadcast_are_missing() -> Outcome {
    let cluster = Cluster::new(&[2]);
    let plan = chain(&[&[Produce(1, 1)], &[]]);
    let outputs = cluster.coordinator.job()?.outputs(2, 1)?;
    let produce = |broadcast: &Broadcast, tasks: &[u32]| {
        let round = cluster.everywhere().keep(FIRST, SECOND, &outputs);
        let round = round.only_tasks(FIRST, tasks.iter().copied());
        cluster.run(&plan, round.broadcast(FIRST, broadcast));
        outputs.missing().unwrap()
    };

    let [old, new] = ["old", "new"].map(|it| cluster.coordinator.broadcast(it).unwrap());
    assert_eq!(produce(&old, &[0]), [1]);
    assert_eq!(produce(&old, &[1]), [0; 0]);
    assert_eq!(produce(&new, &[1]), [0]);
    Ok(())
}
