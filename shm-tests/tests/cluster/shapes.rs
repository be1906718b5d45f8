//! Every shape of plan, each crossing to a host once.

use crate::prelude::*;

#[test]
fn hosts_may_have_different_numbers_of_readers() {
    let cluster = Cluster::new(&[3, 1]);
    assert_eq!(
        cluster.run(&plan(&[Rank]), cluster.everywhere()),
        ["0/4", "1/4", "2/4", "3/4"]
    );
    assert_eq!(cluster.transfers(), 2);
}

#[test]
fn singleton_and_direct_dispatch_stages_leave_other_hosts_alone() {
    let cluster = Cluster::new(&[1, 1, 1]);
    let round = cluster.on(0, 0).place(SECOND, cluster[2].host, [0]);
    let plan = graph(&[&[Rank], &[Rank]], &[(0, 1, Edge::Streaming)]);
    assert_eq!(cluster.run(&plan, round), ["0/1", "0/1"]);
    assert_eq!(cluster.transfers(), 2);
    assert!(matches!(
        cluster[1].vitals(),
        Vitals {
            peers: 0,
            bytes_received: 0,
            ..
        }
    ));
}

#[test]
fn a_coordinator_only_plan_sends_nothing() -> Outcome {
    let cluster = Cluster::new(&[1]);
    let query = cluster.start(&plan(&[]), cluster.round().place_in_coordinator(FIRST));
    query.next_local(PATIENCE)?.unwrap().succeed(b"42")?;
    assert_eq!(returned(query.wait()?), ["42"]);
    assert_eq!(cluster.coordinator.stats().bytes_sent, 0);
    Ok(())
}

#[test]
fn dml_runs_its_top_stage_on_several_segments_of_each_host() -> Outcome {
    let cluster = Cluster::new(&[4, 4]);
    let round = cluster.sites.iter().fold(cluster.round(), |round, site| {
        round
            .place(FIRST, site.host, 0..2)
            .place(SECOND, site.host, 2..4)
    });

    let query = cluster.start(&graph(&[&[Rank], &[]], &[(1, 0, Edge::Streaming)]), round);
    assert!(query.next_local(PATIENCE)?.is_none());
    assert_eq!(
        returned(query.wait()?),
        ["0/4", "1/4", "2/4", "3/4", "", "", "", ""]
    );
    assert_eq!(cluster.transfers(), 2);
    Ok(())
}

#[test]
fn a_worker_on_the_coordinators_host_is_reached_by_a_unix_socket_beside_tcp() -> Outcome {
    let own = Cluster::with(Setup::unix(), &[1]);
    let remote = Cluster::new(&[1]);
    let round = remote
        .on(0, 0)
        .place(FIRST, remote.coordinator.host(&own[0].address)?, [0]);
    assert_eq!(remote.run(&plan(&[Rank]), round), ["0/2", "1/2"]);
    assert_eq!(remote.transfers(), 2);
    Ok(())
}

#[test]
fn an_initplans_result_becomes_the_next_rounds_parameter() {
    let cluster = Cluster::new(&[1, 1]);
    let plan = graph(&[&[Echo], &[Rank]], &[]);
    let round = |number| Round::new(cluster.coordinator.key(1, 1, number));

    let initial = cluster
        .run(&plan, cluster.spread(round(0), SECOND))
        .join("+");

    let main = cluster.run(&plan, cluster.spread(round(1), FIRST).params(&initial));
    assert_eq!(main, ["0/2+1/2"; 2]);
    assert_eq!(cluster.transfers(), 2);
}

#[test]
fn a_cursor_stays_open_beside_other_queries_of_its_session() -> Outcome {
    let cluster = Cluster::new(&[2]);
    let cursor = cluster
        .coordinator
        .dispatch(&plan(&[Hold]), cluster.on(0, 0), Deadline::NEVER)?;
    cluster[0].workers[0].started();

    assert_eq!(cluster.run(&plan(&[Rank]), cluster.on(0, 1)), ["0/1"]);

    let failing = cluster.start(&plan(&[Fail]), cluster.on(0, 1));
    assert_fails(failing.wait(), ErrorKind::Failed, "division");

    cursor.finish();
    assert_eq!(returned(cursor.wait()?), ["so far"]);
    assert_eq!(cluster.transfers(), 3);
    Ok(())
}

#[test]
fn a_prepared_plan_crosses_once_however_often_it_runs() {
    let cluster = Cluster::new(&[1, 1]);
    let plan = padded(&[Echo], &noise(400_000));
    for run in (0..20).map(|run| run.to_string()) {
        assert_eq!(
            cluster.run(&plan, cluster.everywhere().params(&run)),
            [&*run; 2]
        );
    }

    let stats = cluster.coordinator.stats();
    assert_eq!(stats.plan_transfers, 2);
    assert!(
        stats.bytes_sent < 2 * plan.size() as u64 + 20_000,
        "{stats:?}"
    );
}

#[test]
fn concurrent_sends_of_one_plan_merge() -> Outcome {
    let cluster = Cluster::new(&[1]);
    let copies = [(); 4].map(|()| padded(&[], &noise(2 * MIB)));

    // All four are under way before the writer can answer any.
    cluster[0].writer.stop();
    let queries = copies
        .each_ref()
        .map(|plan| cluster.start(plan, cluster.on(0, 0).queue()));
    cluster[0].writer.resume();
    for query in queries {
        query.wait()?;
    }

    // Another coordinator finds it there.
    let other = coordinator(&cluster.setup);
    let round = Round::new(other.key(1, 1, 0)).place(FIRST, other.host(&cluster[0].address)?, [0]);
    other.dispatch(&copies[0], round, PATIENCE)?.wait()?;
    assert_eq!((cluster.transfers(), other.stats().plan_transfers), (1, 0));
    Ok(())
}

#[test]
fn a_large_plan_is_compressed_where_it_pays_and_stored_as_it_was() -> Outcome {
    let setup = Setup {
        compresses: true,
        ..Setup::default()
    };
    let cluster = Cluster::with(setup, &[0, 0]);

    for (bytes, pays) in [(b"SeqScan ".repeat(MIB / 8), true), (noise(MIB), false)] {
        let plan = Plan::new(&bytes)?;
        let before = cluster.coordinator.stats();
        let lease = |round: Round, site: &Site| round.readers(site.host, Keep::lease());
        let query = cluster.start(&plan, cluster.sites.iter().fold(cluster.round(), lease));
        query.wait_published(PATIENCE)?;

        for site in &cluster.sites {
            assert!(site.store.reader()?.wait(query.key(), PATIENCE)?.bytes()? == bytes);
        }

        let after = cluster.coordinator.stats();
        assert_eq!(after.bytes_sent - before.bytes_sent < MIB as u64 / 10, pays);
    }
    Ok(())
}
