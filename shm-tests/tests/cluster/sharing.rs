//! Sessions and coordinators that share a writer, and workers and writers that are not what they seem.

use std::path::PathBuf;

use plancast::Failure;
use shm_tests::{Child, Process};

use crate::prelude::*;

#[test]
fn a_short_query_waits_for_one_task_of_another_sessions_four_hundred() -> Outcome {
    let cluster = Cluster::new(&[1]);
    let (host, worker) = (cluster[0].host, &cluster[0].workers[0]);
    let long = cluster.start(
        &plan(&[Pause]),
        cluster.round().place_on_any(FIRST, host, [0], 400),
    );
    worker.paused();

    let round = Round::new(cluster.coordinator.key(2, 1, 0)).place(FIRST, host, [0]);
    let short = cluster.start(&plan(&[]), round.queue());
    eventually("both are queued", || cluster[0].vitals().tasks == 401);
    worker.proceed();
    short.wait()?;

    worker.paused();
    long.cancel("that will do");
    eventually("the writer has heard", || cluster[0].vitals().queries == 0);
    worker.proceed();
    Ok(())
}

#[test]
fn a_worker_that_was_stopped_while_idle_is_passed_over_until_it_is_back() -> Outcome {
    let cluster = Cluster::new(&[3]);
    let host = cluster[0].host;
    let free = || {
        let workers = cluster.coordinator.workers(host, PATIENCE).unwrap();
        Vec::from_iter(workers.iter().filter(|it| it.is_free).map(|it| it.id))
    };

    cluster[0].workers[0].stop();
    for _ in 0..20 {
        let round = cluster.round().place_on_any(FIRST, host, 0..3, 6);
        let outcomes = cluster.start(&plan(&[]), round).wait()?;
        assert!(
            outcomes
                .tasks
                .iter()
                .all(|task| task.worker != Some(0) && task.attempt == 0)
        );
    }
    eventually("the others are free", || free() == [1, 2]);

    cluster[0].workers[0].resume();
    eventually("all are free", || free() == [0, 1, 2]);
    assert_eq!(
        cluster.run(&plan(&[Rank]), cluster.on(0, 0).queue()),
        ["0/1"]
    );
    Ok(())
}

fn broken_worker(me: &Child) -> Outcome {
    let mut inbox = Store::open(me.recv::<PathBuf>())?.inbox(0)?;
    me.send("ready");
    loop {
        inbox
            .next(Deadline::NEVER)?
            .fail(Failure::new(5, "its disk is gone").retryable())?;
    }
}

#[test]
fn a_task_that_a_broken_worker_has_failed_goes_to_another() -> Outcome {
    let cluster = Cluster::new(&[0]);
    let broken = cluster
        .scene
        .spawn(broken_worker)
        .with(cluster[0].store.path());
    broken.recv::<String>();
    let _healthy = [1, 2, 3].map(|id| cluster.start_worker(0, id));

    let round = cluster
        .round()
        .place_on_any(FIRST, cluster[0].host, 0..4, 40);
    let outcomes = cluster.start(&plan(&[]), round.attempts(2)).wait()?;
    assert!(outcomes.tasks.iter().any(|task| task.attempt == 1));
    Ok(())
}

/// Each host meets the two gangs in another order, so each would give its worker to another one.
#[test]
fn the_gangs_of_two_coordinators_do_not_deadlock() -> Outcome {
    let cluster = Cluster::with(Setup::unix(), &[1, 1]);
    let other = coordinator(&cluster.setup);
    for coordinator in [&cluster.coordinator, &other, &cluster.coordinator] {
        for site in &cluster.sites {
            probe(coordinator, &site.address)?;
        }
    }

    let plan = graph(&[&[Pause], &[Pause]], &[(0, 1, Edge::Streaming)]);
    let dispatch = |coordinator: &Coordinator, second_params: &[u8]| {
        let round = Round::new(coordinator.key(3, 1, 0))
            .place(FIRST, coordinator.host(&cluster[0].address)?, [0])
            .place(SECOND, coordinator.host(&cluster[1].address)?, [0])
            .task_params(SECOND, 0, second_params);
        coordinator.dispatch(&plan, round.queue(), PATIENCE)
    };

    // The first gang's message is too long for the stopped writer's socket, so the second overtakes it.
    cluster[1].writer.stop();
    let first = dispatch(&cluster.coordinator, &noise(8 * MIB))?;
    eventually("the first host has one gang", || {
        cluster[0].vitals().queries == 1
    });
    let second = dispatch(&other, b"")?;
    eventually("the first host has both", || {
        cluster[0].vitals().queries == 2
    });
    cluster[1].writer.resume();

    // Whichever goes first has both workers, so it ends before they are told to go on again.
    let run_one_gang = || {
        cluster.workers().for_each(Process::paused);
        cluster.workers().for_each(Process::proceed);
    };
    let is_done = |query: &Query| query.wait_done(Duration::ZERO).unwrap();
    run_one_gang();
    eventually("one gang has ended", || is_done(&first) || is_done(&second));
    run_one_gang();
    first.wait()?;
    second.wait()?;
    Ok(())
}

/// If each began with one stopped worker, they would hold the other two between them.
#[test]
fn two_gangs_that_meet_stopped_workers_at_once_take_turns_on_the_others() -> Outcome {
    let cluster = Cluster::with(Setup::unix(), &[4]);
    let (site, other) = (&cluster[0], coordinator(&cluster.setup));
    for coordinator in [&cluster.coordinator, &other, &cluster.coordinator] {
        probe(coordinator, &site.address)?;
    }

    let plan = graph(&[&[Pause], &[Pause]], &[(0, 1, Edge::Streaming)]);
    let dispatch = |coordinator: &Coordinator, session| {
        let host = coordinator.host(&site.address)?;
        let round = Round::new(coordinator.key(session, 1, 0))
            .place_on_any(FIRST, host, 0..4, 1)
            .place_on_any(SECOND, host, 0..4, 1);
        coordinator.dispatch(&plan, round, PATIENCE)
    };

    let [stopped, running] = [[0, 2], [1, 3]].map(|ids| ids.map(|id| &site.workers[id]));
    stopped.iter().for_each(|worker| worker.stop());
    site.writer.stop();
    let queries = [dispatch(&cluster.coordinator, 3)?, dispatch(&other, 4)?];
    site.writer.resume();

    // A whole query ends each time, so it had both workers.
    for ended in 1..=2 {
        running.iter().for_each(|worker| worker.paused());
        running.iter().for_each(|worker| worker.proceed());
        let is_done = |query: &&Query| query.wait_done(Duration::ZERO).unwrap();
        eventually("another gang has ended", || {
            queries.iter().filter(is_done).count() == ended
        });
    }
    stopped.iter().for_each(|worker| worker.resume());
    for query in queries {
        query.wait()?;
    }
    Ok(())
}

#[test]
fn a_huge_newcomer_is_refused_and_the_open_query_goes_on() -> Outcome {
    let cluster = Cluster::new(&[1]);
    let open = cluster.start(
        &chain(&[&[Pause, Produce(1, 1)], &[Consume(0)]]),
        cluster.relay(&[0, 0]),
    );
    cluster[0].workers[0].paused();

    let huge = cluster
        .round()
        .place_on_any(FIRST, cluster[0].host, [0], 300_000);
    assert_fails(
        cluster.start(&plan(&[]), huge).wait(),
        ErrorKind::Busy,
        "backlog limit",
    );

    cluster[0].workers[0].proceed();
    assert_eq!(returned(open.wait()?), ["", "1"]);
    Ok(())
}

#[test]
fn a_drain_shows_before_any_query_is_refused_and_lets_the_open_one_end() -> Outcome {
    let cluster = Cluster::new(&[1]);
    let host = cluster[0].host;
    let open = cluster.start(&plan(&[Pause]), cluster.on(0, 0));
    cluster[0].workers[0].paused();

    cluster[0].writer.send(&Order::Drain);
    eventually("the coordinator has heard", || {
        cluster.coordinator.host_info(host).unwrap().is_draining
    });
    let refused = cluster.start(&plan(&[]), cluster.on(0, 0).queue()).wait();
    assert!(refused.unwrap_err().is_draining());

    cluster[0].workers[0].proceed();
    open.wait()?;
    cluster[0].writer.join();
    Ok(())
}

#[test]
fn unnamed_writers_that_swap_addresses_are_refused_and_a_plain_restart_is_not() -> Outcome {
    let cluster = Cluster::with(Setup::unix(), &[1, 1]);
    let ask = |site: usize| probe(&cluster.coordinator, &cluster[site].address);
    let start_writer = |store: usize, address: usize| {
        let writer = cluster.scene.spawn(serve);
        writer.send(&(
            &cluster.setup,
            cluster[store].store.path(),
            &cluster[address].address,
        ));
        writer.recv::<String>();
        writer
    };
    // Until then, a query could still meet the end of the connection before.
    let await_loss = || {
        eventually("the connections have ended", || {
            let state = |site: &Site| cluster.coordinator.host_info(site.host).unwrap().state;
            cluster
                .sites
                .iter()
                .all(|site| state(site) == plancast::HostState::Disconnected)
        });
    };

    for site in 0..2 {
        ask(site)?;
        cluster[site].writer.kill();
    }
    await_loss();

    let swapped = [start_writer(0, 1), start_writer(1, 0)];
    for site in 0..2 {
        let published = cluster[1 - site].store.stat()?.counters.published;
        assert_fails(ask(site), ErrorKind::Unreachable, "was expected");
        assert_eq!(
            cluster[1 - site].store.stat()?.counters.published,
            published
        );
    }
    swapped.iter().for_each(Process::kill);
    await_loss();

    let _restarted = [start_writer(0, 0), start_writer(1, 1)];
    for site in 0..2 {
        ask(site)?;
    }
    Ok(())
}
