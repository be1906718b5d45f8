//! Writers with more to do than they have workers or entries for.

use crate::prelude::*;

#[test]
fn queued_queries_reach_every_worker_in_order_whichever_host_has_their_plans() -> Outcome {
    let cluster = Cluster::new(&[1, 2]);
    let large = padded(&[Pause, Echo], &noise(300 << 10));
    let small = plan(&[Pause, Echo]);

    // The first host gets both plans, and the second only the small one.
    for (plan, site) in [(&large, 0), (&small, 0), (&small, 1)] {
        let query = cluster.start(plan, cluster.on(site, 0));
        cluster[site].workers[0].paused();
        cluster[site].workers[0].proceed();
        query.wait()?;
    }

    // Both queries are there when the second writer goes on, and only the later one can start.
    cluster[1].writer.stop();
    let on_both = || cluster.on(0, 0).place(FIRST, cluster[1].host, [0]).queue();
    let queries = [
        cluster.start(&large, on_both()),
        cluster.start(&small, on_both()),
    ];
    cluster[1].writer.resume();

    // In opposite orders, neither query would be complete after one task on each worker.
    for query in queries {
        for site in &cluster.sites {
            site.workers[0].paused();
            site.workers[0].proceed();
        }
        query.wait()?;
    }
    Ok(())
}

#[test]
fn a_crowd_that_reaches_a_paused_writer_all_finishes() -> Outcome {
    let cluster = Cluster::new(&[2]);
    let entries = cluster[0].store.stat()?.entry_capacity;
    cluster.run(&plan(&[]), cluster.on(0, 0));

    cluster[0].writer.stop();
    let start = |number: usize| {
        let round = cluster.on(0, number as u32 % 2).queue().wait_for_space();
        cluster.start(&padded(&[], &number.to_le_bytes()), round)
    };
    let queries: Vec<_> = (0..entries + 100).map(start).collect();
    cluster[0].writer.resume();

    for query in queries {
        query.wait()?;
    }
    Ok(())
}

#[test]
fn a_worker_that_never_comes_is_named_with_its_host() {
    let cluster = Cluster::new(&[0]);
    let round = cluster
        .on(0, 7)
        .queue()
        .absent_worker_timeout(Duration::ZERO);

    let error = cluster.start(&plan(&[]), round).wait().unwrap_err();
    assert_eq!(
        (error.kind(), error.worker()),
        (ErrorKind::TimedOut, Some(7))
    );
    assert_eq!(error.host(), Some(&*cluster[0].address));
    assert!(error.to_string().contains("start it"), "{error}");
}
