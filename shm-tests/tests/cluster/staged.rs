//! Groups, barriers and waves.

use plancast::Fetcher;

use crate::prelude::*;

#[test]
fn independent_groups_run_side_by_side_and_their_consumer_waits_for_both() -> Outcome {
    let cluster = Cluster::new(&[1, 1, 1]);
    let producer = [Pause, Produce(2, 2)];
    let edges = [(0, 2, Edge::Materialized), (1, 2, Edge::Materialized)];
    let plan = graph(&[&producer, &producer, &[Consume(0), Consume(1)]], &edges);

    let query = cluster.start(&plan, cluster.relay(&[0, 1, 2]));
    for worker in cluster.workers().take(2) {
        worker.paused();
    }

    cluster[0].workers[0].proceed();
    eventually("one producer is done", || {
        matches!(
            cluster[0].vitals(),
            Vitals {
                tasks: 0,
                queries: 1,
                ..
            }
        )
    });
    eventually("the consumer's host has the plan, and no task", || {
        matches!(
            cluster[2].vitals(),
            Vitals {
                tasks: 0,
                queries: 1,
                plans: 1,
                ..
            }
        )
    });
    cluster[1].workers[0].proceed();

    let outcomes = query.wait()?;
    let [a, b, consumer] = &outcomes.groups[..] else {
        panic!("{outcomes:?}")
    };
    assert!(a.started.max(b.started) < a.finished.min(b.finished));
    assert!(a.finished.max(b.finished) <= consumer.started);
    assert_eq!(returned(outcomes), ["", "", "22"]);
    Ok(())
}

#[test]
fn streaming_and_pipeline_breaker_edges_start_together_staged_or_not() -> Outcome {
    let cluster = Cluster::new(&[1, 1]);
    let unstaged = cluster.on(0, 0).place(SECOND, cluster[1].host, [0]);

    for (edge, round) in [
        (Edge::Streaming, cluster.relay(&[0, 1])),
        (Edge::PipelineBreaker, cluster.relay(&[0, 1])),
        (Edge::Streaming, unstaged),
    ] {
        let query = cluster.start(&graph(&[&[Pause], &[Pause]], &[(0, 1, edge)]), round);
        for worker in cluster.workers() {
            worker.paused();
        }
        for worker in cluster.workers() {
            worker.proceed();
        }
        assert_eq!(query.wait()?.groups.len(), 1);
    }
    Ok(())
}

#[test]
fn a_cycle_is_refused_before_anything_is_sent() {
    let cluster = Cluster::new(&[0]);
    let plan = graph(
        &[&[], &[]],
        &[(0, 1, Edge::Materialized), (1, 0, Edge::Materialized)],
    );

    let refused = cluster
        .coordinator
        .dispatch(&plan, cluster.relay(&[0, 0]), PATIENCE);
    assert_fails(
        refused,
        ErrorKind::InvalidInput,
        "stages 0, 1 wait for each other",
    );
    assert_eq!(cluster.coordinator.stats().bytes_sent, 0);
}

#[test]
fn one_deadline_covers_all_waves() -> Outcome {
    let cluster = Cluster::new(&[1]);
    let plan = chain(&[
        &[Sleep(250), Produce(1, 0)],
        &[Sleep(250), Produce(2, 0)],
        &[Sleep(250)],
    ]);

    let enough_for_two = Duration::from_millis(700);
    let query = cluster
        .coordinator
        .dispatch(&plan, cluster.relay(&[0, 0, 0]), enough_for_two)?;
    assert_fails(query.wait(), ErrorKind::TimedOut, "deadline");
    Ok(())
}

#[test]
fn a_failure_or_a_missing_mailbox_stops_everything_downstream() {
    let cluster = Cluster::new(&[1, 1]);
    for (middle, words) in [
        (&[Produce(2, 1), Fail][..], "division by zero"),
        (&[], "is missing"),
    ] {
        let plan = chain(&[&[Produce(1, 1)], middle, &[Consume(1)]]);
        let query = cluster.start(&plan, cluster.relay(&[0, 0, 1]));
        assert_fails(query.wait(), ErrorKind::Failed, words);
    }

    eventually("the consumer's host has heard all", || {
        matches!(
            cluster[1].vitals(),
            Vitals {
                peers: 1,
                queries: 0,
                plans: 0,
                ..
            }
        )
    });
    assert!(
        cluster[1].store.stat().unwrap().counters.published <= 2,
        "more than the two plans was published"
    );
}

#[test]
fn a_coordinator_stage_takes_its_turn_and_reads_remote_mailboxes() -> Outcome {
    let cluster = Cluster::new(&[2, 1]);
    let round = cluster.everywhere().place_in_coordinator(SECOND).staged();
    let query = cluster.start(&chain(&[&[Pause, Produce(1, 3)], &[]]), round);
    assert_fails(
        query.next_local(BRIEFLY),
        ErrorKind::TimedOut,
        "next local stage",
    );

    for worker in cluster.workers() {
        worker.proceed();
    }

    let task = query.next_local(PATIENCE)?.unwrap();
    let fetcher = Fetcher::new(cluster.setup.coordinator.load());
    assert_eq!(consume(&fetcher, &task.inputs(FIRST)?, 0, || {})?, 9);

    task.succeed(b"gathered")?;
    assert_eq!(returned(query.wait()?), ["", "", "", "gathered"]);
    Ok(())
}

#[test]
fn later_waves_of_a_shuffle_send_no_plan() -> Outcome {
    let cluster = Cluster::new(&[2, 2]);
    let plan = chain(&[
        &[Produce(1, 2)],
        &[Pause, Consume(0), Produce(2, 1)],
        &[Consume(1)],
    ]);
    let round = cluster
        .spread(cluster.spread(cluster.everywhere(), SECOND), THIRD)
        .staged();

    let query = cluster.start(&plan, round.context(&noise(100_000)));
    for worker in cluster.workers() {
        worker.paused();
    }

    let before = cluster.coordinator.stats().bytes_sent;
    for worker in cluster.workers() {
        worker.proceed();
    }
    assert_eq!(
        returned(query.wait()?),
        [[""; 4], ["8"; 4], ["4"; 4]].concat()
    );
    assert_eq!(cluster.transfers(), 2);
    assert!(cluster.coordinator.stats().bytes_sent - before < 1000);
    Ok(())
}
