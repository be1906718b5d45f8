//! Writers and coordinators that are killed.

use shm_tests::Child;

use crate::prelude::*;

#[test]
fn a_killed_writer_fails_the_query_by_name_and_every_worker_is_cancelled() {
    let cluster = Cluster::new(&[1, 1]);
    let query = cluster.hold();

    cluster[1].writer.kill();

    let error = query.wait().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable);
    assert_eq!(error.host(), Some(&*cluster[1].address));
    cluster[0].workers[0].stopped_by(ErrorKind::Failed, &cluster[1].address);
    cluster[1].workers[0].stopped_by(ErrorKind::WriterDied, "writer died");
}

#[test]
fn writers_that_are_all_killed_and_restarted_are_reconnected_and_sent_the_plan_again() -> Outcome {
    let mut cluster = Cluster::with(Setup::unix(), &[1, 1]);
    let prepared = plan(&[Rank]);
    cluster.run(&prepared, cluster.everywhere());
    let query = cluster.hold();

    // Both are stopped first, so that neither passes the other's death on to its workers.
    for site in &cluster.sites {
        site.writer.stop();
    }
    for site in &cluster.sites {
        site.writer.kill();
    }
    assert_fails(query.wait(), ErrorKind::Unreachable, ".sock");
    for worker in cluster.workers() {
        worker.stopped_by(ErrorKind::WriterDied, "writer died");
    }

    for site in 0..2 {
        let query = cluster.start(&prepared, cluster.on(site, 0));
        assert_fails(query.wait(), ErrorKind::Unreachable, &cluster[site].address);
        cluster.restart_writer(site);
    }

    let transfers_before = cluster.transfers();
    assert_eq!(cluster.run(&prepared, cluster.everywhere()), ["0/2", "1/2"]);
    assert_eq!(cluster.transfers() - transfers_before, 2);
    Ok(())
}

#[test]
fn a_writer_killed_in_the_middle_of_a_plan_leaves_none_of_it() -> Outcome {
    // Without a thread, the coordinator sends only as much of the plan as the test steps it for.
    let setup = Setup {
        threadless: true,
        ..Setup::unix()
    };
    let cluster = Cluster::with(setup, &[1]);
    let query = cluster.start(&padded(&[], &noise(8 * MIB)), cluster.on(0, 0));
    eventually("the plan begins to arrive", || {
        cluster.coordinator.step(Duration::ZERO).unwrap();
        cluster[0].vitals().bytes_received > 100_000
    });

    cluster[0].writer.kill();

    assert_fails(query.wait(), ErrorKind::Unreachable, &cluster[0].address);
    eventually("the store is empty", || {
        cluster[0].store.stat().unwrap().entries.is_empty()
    });
    Ok(())
}

#[test]
fn a_writer_that_is_told_to_stop_tells_its_workers_so_however_late_they_look() {
    let cluster = Cluster::new(&[2]);
    let query = cluster.hold();
    let late_worker = &cluster[0].workers[1];
    late_worker.stop();

    cluster[0].writer.send(&Order::Stop);
    cluster[0].writer.join();
    assert_fails(query.wait(), ErrorKind::Unreachable, &cluster[0].address);

    // This clears away whatever the writer has left, which must not replace its reason.
    cluster[0].store.stat().unwrap();
    late_worker.resume();
    for worker in cluster.workers() {
        worker.stopped_by(ErrorKind::Cancelled, "this host's writer shut down");
    }
}

/// Cancels query 2 in advance, and runs the plan that it is sent as query 1, until it is killed.
pub fn doomed_coordinator(me: &Child) -> Outcome {
    let (address, stages): (String, Vec<Vec<Step>>) = me.recv();
    let coordinator = coordinator(&Setup::default());
    let host = coordinator.host(&address)?;
    coordinator.cancel(coordinator.key(1, 2, 0), "from a former life")?;

    let mut round = Round::new(coordinator.key(1, 1, 0))
        .staged()
        .readers(host, Keep::lease());
    for stage in 0..stages.len() as u32 {
        round = round.place(StageId(stage), host, [0]);
    }

    let plan = chain(&Vec::from_iter(stages.iter().map(Vec::as_slice)));
    let _query = coordinator.dispatch(&plan, round, Deadline::NEVER)?;
    me.pause();
    Ok(())
}

#[test]
fn a_killed_coordinator_loses_its_queries_and_leases_and_its_successor_inherits_nothing() {
    let cluster = Cluster::new(&[1]);
    let former = cluster
        .scene
        .spawn(doomed_coordinator)
        .with(&(&cluster[0].address, [[Hold]]));
    cluster[0].workers[0].started();

    former.kill();
    cluster[0].workers[0].stopped_by(ErrorKind::Cancelled, "its coordinator was lost");
    cluster[0].empties();

    for query in [1, 2] {
        let round = cluster.spread(Round::new(cluster.coordinator.key(1, query, 0)), FIRST);
        assert_eq!(cluster.run(&plan(&[Echo]), round.params("new")), ["new"]);
    }
}

#[test]
fn a_dropped_coordinator_lets_go_though_a_forked_child_has_its_sockets() {
    let cluster = Cluster::with(Setup::unix(), &[0]);
    let engine = cluster.scene.spawn(|me| {
        let coordinator = plancast::Coordinator::builder().threadless().build()?;
        let host = coordinator.host(&me.recv::<String>())?;
        let plan = Plan::new("prepared")?;
        let round = Round::new(coordinator.key(1, 1, 0)).readers(host, Keep::lease());
        coordinator.dispatch(&plan, round, PATIENCE)?.wait()?;

        shm_tests::fork(|| {
            loop {
                std::thread::park();
            }
        });
        drop(coordinator);
        me.pause();
        Ok(())
    });

    engine.send(&cluster[0].address);
    engine.paused();
    cluster[0].empties();
}

#[test]
fn a_killed_coordinator_loses_its_queries_though_its_forked_child_lives() {
    for setup in [Setup::default(), Setup::unix()] {
        let cluster = Cluster::with(setup, &[1]);
        let engine = cluster.scene.spawn(|me| {
            let coordinator = coordinator(&Setup {
                threadless: true,
                ..Setup::default()
            });
            let host = coordinator.host(&me.recv::<String>())?;
            coordinator.workers(host, PATIENCE)?;
            let round = Round::new(coordinator.key(1, 1, 0)).place(FIRST, host, [0]);
            let query = coordinator.dispatch(&plan(&[Hold]), round, Deadline::NEVER)?;
            query.next_event(PATIENCE)?;

            // The child stays until the test lets go of its channel.
            shm_tests::fork(|| {
                me.pause();
                Ok(())
            });
            query.wait()?;
            Ok(())
        });
        engine.send(&cluster[0].address);
        cluster[0].workers[0].started();
        engine.paused();

        let pid = nix::unistd::Pid::from_raw(engine.pid() as i32);
        nix::sys::signal::kill(pid, nix::sys::signal::Signal::SIGKILL).unwrap();
        cluster[0].workers[0].stopped_by(ErrorKind::Cancelled, "its coordinator was lost");
    }
}

#[test]
fn a_killed_writer_frees_its_address_and_its_coordinators_though_its_forked_child_lives() -> Outcome
{
    let scene = Scene::new();
    let socket = scene.dir().join("socket").display().to_string();
    let writer = scene.spawn(|me| {
        let service = plancast::Service::builder().build(&me.store())?;
        let mut server = plancast::Server::builder().bind(service, &me.recv::<String>())?;
        me.send(&"listening");
        while server.service().stats().queries == 0 {
            server.step(PATIENCE)?;
        }

        shm_tests::fork(|| {
            me.pause();
            Ok(())
        });
        Ok(server.run()?)
    });
    writer.send(&socket);
    writer.recv::<String>();

    let coordinator = Coordinator::builder().build()?;
    let round =
        Round::new(coordinator.key(1, 1, 0)).readers(coordinator.host(&socket)?, Keep::lease());
    let query = coordinator.dispatch(&plan(&[]), round, Deadline::NEVER)?;
    writer.paused();

    let pid = nix::unistd::Pid::from_raw(writer.pid() as i32);
    nix::sys::signal::kill(pid, nix::sys::signal::Signal::SIGKILL)?;
    eventually("the query fails", || query.error().is_some());
    eventually("the address is free", || {
        std::os::unix::net::UnixStream::connect(&socket).is_err()
    });
    Ok(())
}
