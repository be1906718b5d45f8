//! Cancel, finish, deadlines, the end of a session, and draining.

use crate::prelude::*;

#[test]
fn a_cancel_or_a_drop_reaches_every_worker() {
    let cluster = Cluster::new(&[2, 1]);
    let query = cluster.hold();

    query.cancel("the user pressed ^C");
    assert_fails(query.wait(), ErrorKind::Cancelled, "pressed ^C");
    for worker in cluster.workers() {
        worker.stopped_by(ErrorKind::Cancelled, "pressed ^C");
    }

    drop(cluster.hold());
    for worker in cluster.workers() {
        worker.stopped_by(ErrorKind::Cancelled, "was dropped");
    }
}

#[test]
fn a_cancel_that_overtakes_the_plan_has_it_refused() -> Outcome {
    let cluster = Cluster::new(&[1]);
    let key = cluster.key();
    let plan = padded(&[], &noise(2 * MIB));
    cluster.coordinator.cancel(key, "too late")?;
    let query = cluster.start(&plan, cluster.spread(Round::new(key), FIRST));
    assert_fails(query.wait(), ErrorKind::Cancelled, "too late");
    assert_eq!((cluster.transfers(), cluster[0].used_bytes()), (0, 0));
    Ok(())
}

#[test]
fn readers_that_arrive_after_a_failure_all_see_the_first_cause() -> Outcome {
    let cluster = Cluster::new(&[1, 0]);
    let round = cluster.on(0, 0).readers(cluster[1].host, Keep::claims(3));
    let query = cluster.start(&plan(&[Pause, Fail]), round);
    let key = query.key();
    query.wait_published(PATIENCE)?;

    cluster[0].workers[0].proceed();
    assert_fails(query.wait(), ErrorKind::Failed, "division by zero");

    cluster.coordinator.cancel(key, "an afterthought")?;
    cluster.run(
        &plan(&[]),
        cluster.round().readers(cluster[1].host, Keep::lease()),
    );

    for _ in 0..3 {
        let late = cluster[1].store.reader()?.wait(key, PATIENCE);
        assert_fails(late, ErrorKind::Failed, "division by zero");
    }
    Ok(())
}

#[test]
fn a_finish_collects_running_tasks_and_revokes_the_rest() -> Outcome {
    let cluster = Cluster::new(&[2]);
    cluster[0].workers[1].stop();

    // Worker 0 runs, worker 1 is stopped, and worker 7 does not exist.
    let round = cluster
        .round()
        .place(FIRST, cluster[0].host, [0, 1, 7])
        .queue();
    let query = cluster.start(
        &plan(&[Hold]),
        round.readers(cluster[0].host, Keep::claims(1)),
    );
    let key = query.key();
    cluster[0].workers[0].started();

    query.finish();
    let outcomes = query.wait()?;
    assert_eq!(
        Vec::from_iter(outcomes.tasks.iter().map(|task| task.ran)),
        [true, false, false]
    );
    assert_eq!(returned(outcomes), ["so far", "", ""]);
    assert_fails(
        cluster[0].store.reader()?.wait(key, PATIENCE),
        ErrorKind::Finished,
        "finished",
    );
    Ok(())
}

#[test]
fn a_finish_succeeds_while_one_host_has_not_started() -> Outcome {
    let cluster = Cluster::new(&[1, 1]);
    cluster[1].writer.stop();
    let query = cluster.start(&padded(&[Hold], &noise(MIB)), cluster.everywhere());
    cluster[0].workers[0].started();

    query.finish();
    cluster[1].writer.resume();
    assert_eq!(returned(query.wait()?), ["so far", ""]);
    Ok(())
}

#[test]
fn a_deadline_names_the_task_that_is_late_and_not_one_that_has_succeeded() {
    let cluster = Cluster::new(&[2]);
    let round = cluster.on(0, 0).place(SECOND, cluster[0].host, [1]);
    let query = cluster.start(&graph(&[&[], &[Hold]], &[]), round);
    cluster[0].workers[1].started();
    eventually("the quick task is done", || cluster[0].vitals().tasks == 1);

    query.set_deadline(Duration::from_secs(2));
    assert_fails(query.wait(), ErrorKind::TimedOut, "task 0 of stage 1");
    cluster[0].workers[1].stopped_by(ErrorKind::Cancelled, "deadline");
}

#[test]
fn a_deadline_can_be_renewed_or_lifted() -> Outcome {
    const FIRST_DEADLINE: Duration = Duration::from_millis(1500);
    let cluster = Cluster::new(&[2]);

    // The writer then reads each renewal along with its query.
    cluster[0].writer.stop();
    let queries = [(0, PATIENCE.into()), (1, Deadline::NEVER)].map(|(worker, renewed)| {
        let plan = plan(&[Hold]);
        let round = cluster.on(0, worker);
        let query = cluster
            .coordinator
            .dispatch(&plan, round, FIRST_DEADLINE)
            .unwrap();
        query.set_deadline(renewed);
        query
    });
    cluster[0].writer.resume();
    for worker in cluster.workers() {
        worker.started();
    }
    assert!(!queries[0].wait_done(FIRST_DEADLINE + Duration::from_millis(300))?);

    for query in queries {
        query.finish();
        assert_eq!(returned(query.wait()?), ["so far"]);
    }
    Ok(())
}

#[test]
fn a_writer_keeps_the_deadline_when_its_coordinator_does_not() -> Outcome {
    let setup = Setup {
        threadless: true,
        ..Setup::default()
    };
    let cluster = Cluster::with(setup, &[1]);
    probe(&cluster.coordinator, &cluster[0].address)?;

    let query = cluster.hold();
    query.set_deadline(BRIEFLY);
    cluster[0].workers[0].stopped_by(ErrorKind::Cancelled, "deadline");
    assert_fails(query.wait(), ErrorKind::TimedOut, "deadline");
    Ok(())
}

#[test]
fn one_call_ends_everything_of_a_session_and_nothing_of_another() -> Outcome {
    let cluster = Cluster::new(&[2]);
    let site = &cluster[0];
    let left_behind = cluster.key();
    let plan = plan(&[Hold]);
    cluster.run(
        &plan,
        Round::new(left_behind).readers(site.host, Keep::claims(1)),
    );

    let ours = cluster.start(&plan, cluster.on(0, 0));
    let other_session = Round::new(cluster.coordinator.key(2, 1, 0));
    let theirs = cluster.start(&plan, other_session.place(FIRST, site.host, [1]));
    for worker in cluster.workers() {
        worker.started();
    }

    cluster
        .coordinator
        .end_session(cluster.coordinator.session(1), "logged out")?;
    assert_fails(ours.wait(), ErrorKind::Cancelled, "logged out");
    site.workers[0].stopped_by(ErrorKind::Cancelled, "logged out");

    theirs.finish();
    theirs.wait()?;
    let unclaimed = site.store.reader()?.wait(left_behind, PATIENCE);
    assert_fails(unclaimed, ErrorKind::Cancelled, "logged out");
    Ok(())
}

#[test]
fn another_coordinator_can_end_a_sessions_running_tasks() -> Outcome {
    let cluster = Cluster::new(&[1]);
    let query = cluster.hold();
    let other = coordinator(&cluster.setup);

    other.host(&cluster[0].address)?;
    other.end_session(cluster.coordinator.session(1), "terminated")?;
    assert_fails(query.wait(), ErrorKind::Cancelled, "terminated");
    cluster[0].workers[0].stopped_by(ErrorKind::Cancelled, "terminated");
    Ok(())
}

#[test]
fn a_draining_writer_refuses_new_queries_and_exits_after_the_open_ones() -> Outcome {
    let cluster = Cluster::new(&[2]);
    let open = cluster.start(&plan(&[Pause, Rank]), cluster.on(0, 0));
    cluster[0].workers[0].paused();

    cluster[0].writer.send(&Order::Drain);
    let another = || cluster.start(&plan(&[]), cluster.on(0, 1)).wait();
    eventually("the writer has heard", || another().is_err());
    assert_fails(another(), ErrorKind::Busy, "draining");

    cluster[0].workers[0].proceed();
    assert_eq!(returned(open.wait()?), ["0/1"]);

    cluster[0].writer.join();
    Ok(())
}

#[test]
fn closing_a_coordinator_waits_until_its_hosts_have_let_go() -> Outcome {
    let cluster = Cluster::new(&[0]);
    let plan = plan(&[]);
    let query = cluster.start(
        &plan,
        cluster.round().readers(cluster[0].host, Keep::lease()),
    );
    query.wait_published(PATIENCE)?;

    cluster[0].writer.stop();
    assert_fails(
        cluster.coordinator.close(BRIEFLY),
        ErrorKind::TimedOut,
        &cluster[0].address,
    );

    cluster[0].writer.resume();
    cluster.coordinator.close(PATIENCE)?;
    assert_eq!(cluster[0].used_bytes(), 0);
    Ok(())
}
