//! Pooled workers and their outcomes.

use crate::prelude::*;

#[test]
fn each_worker_gets_its_task_once_over_tcp_and_over_a_unix_socket() {
    for setup in [Setup::default(), Setup::unix()] {
        let cluster = Cluster::with(setup, &[2, 1]);
        let round = cluster
            .everywhere()
            .params("p")
            .context("c")
            .task_params(FIRST, 1, "w");
        assert_eq!(
            cluster.run(&plan(&[Echo, Rank]), round),
            ["pc0/3", "pcw1/3", "pc2/3"]
        );
    }
}

#[test]
fn an_absent_or_busy_worker_fails_the_query_at_once() {
    let cluster = Cluster::new(&[1]);
    let absent = cluster.start(&plan(&[]), cluster.on(0, 7));
    assert_fails(absent.wait(), ErrorKind::Busy, "worker 7 has no inbox");

    let _holding = cluster.hold();
    let busy = cluster.start(&plan(&[]), cluster.on(0, 0));
    assert_fails(busy.wait(), ErrorKind::Busy, "worker 0 is busy");
}

#[test]
fn queued_tasks_wait_for_their_worker_and_run_in_order() -> Outcome {
    let cluster = Cluster::new(&[0]);
    let plan = plan(&[Pause]);

    let [first, withdrawn, last] = [(); 3].map(|()| cluster.start(&plan, cluster.on(0, 4).queue()));
    eventually("all are queued", || cluster[0].vitals().tasks == 3);

    drop(withdrawn);
    eventually("one is withdrawn", || cluster[0].vitals().tasks == 2);

    let worker = cluster.start_worker(0, 4);
    for query in [first, last] {
        worker.paused();
        assert!(!query.wait_done(Duration::ZERO)?);

        worker.proceed();
        query.wait()?;
    }
    Ok(())
}

#[test]
fn an_outcome_may_have_one_mebibyte_and_no_more() -> Outcome {
    let cluster = Cluster::new(&[3]);
    let outcomes = cluster
        .start(&plan(&[Return(MIB)]), cluster.everywhere())
        .wait()?;
    assert!(outcomes.tasks.len() == 3 && outcomes.tasks.iter().all(|task| task.data == noise(MIB)));
    Ok(())
}

#[test]
fn a_failure_comes_back_whole_and_stops_the_other_workers() {
    let cluster = Cluster::new(&[1, 1]);
    let round = cluster.on(0, 0).place(SECOND, cluster[1].host, [0]);
    let query = cluster.start(&graph(&[&[Spin], &[Pause, Fail]], &[]), round);
    cluster[0].workers[0].started();
    cluster[1].workers[0].proceed();

    let error = query.wait().unwrap_err();
    let failure = error.failure().unwrap();
    assert_eq!(error.host(), Some(&*cluster[1].address));
    assert_eq!(
        (failure.code(), failure.message()),
        (22012, "division by zero")
    );
    assert_eq!(failure.data(), b"line 7");
    cluster[0].workers[0].stopped_by(ErrorKind::Failed, "division by zero");
}

#[test]
fn a_worker_that_drops_its_task_is_reported_and_takes_the_next() {
    let cluster = Cluster::new(&[1]);
    let query = cluster.start(&plan(&[Abandon]), cluster.on(0, 0));
    assert_fails(
        query.wait(),
        ErrorKind::Failed,
        "the worker dropped its task",
    );
    assert_eq!(cluster.run(&plan(&[Rank]), cluster.on(0, 0)), ["0/1"]);
}

#[test]
fn a_worker_that_dies_is_reported_and_its_successor_takes_its_id() {
    let cluster = Cluster::new(&[2]);
    let query = cluster.hold();

    cluster[0].workers[1].kill();
    assert_fails(
        query.wait(),
        ErrorKind::WorkerDied,
        "on worker 1: the worker died",
    );
    cluster[0].workers[0].stopped_by(ErrorKind::Failed, "the worker died");

    let _successor = cluster.start_worker(0, 1);
    assert_eq!(cluster.run(&plan(&[Rank]), cluster.on(0, 1)), ["0/1"]);
}

#[test]
fn a_worker_that_has_released_its_view_holds_no_entry_and_still_hears_a_cancel() -> Outcome {
    let cluster = Cluster::new(&[1]);
    let query = cluster.start(&plan(&[ReleaseView, Hold]), cluster.on(0, 0));
    cluster[0].workers[0].started();
    assert!(
        cluster[0]
            .store
            .stat()?
            .entries
            .iter()
            .all(|entry| entry.key.is_digest())
    );

    query.cancel("enough");
    cluster[0].workers[0].stopped_by(ErrorKind::Cancelled, "enough");
    Ok(())
}

#[test]
fn keyed_readers_wait_beside_pooled_workers() -> Outcome {
    let cluster = Cluster::new(&[1]);
    let key = cluster.key();

    let reader = cluster.scene.spawn(|me| {
        let (store, key): (String, String) = me.recv();
        let view = Store::open(store)?.reader()?.wait(key.parse()?, PATIENCE)?;
        assert_eq!(view.round()?.params()?.bytes(), b"p");
        Ok(())
    });
    reader.send(&(cluster[0].store.path(), key.to_string()));

    let round = Round::new(key)
        .readers(cluster[0].host, Keep::claims(1))
        .params("p");
    assert_eq!(
        cluster.run(&plan(&[Echo]), cluster.spread(round, FIRST)),
        ["p"]
    );

    reader.join();
    assert_eq!(cluster.transfers(), 1);
    Ok(())
}
