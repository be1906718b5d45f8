//! Stopped hosts, full stores, and plans and rounds that are large.

use crate::heap;
use crate::prelude::*;

#[test]
fn a_stopped_host_delays_no_other_and_the_deadline_holds() -> Outcome {
    let cluster = Cluster::new(&[1, 1]);
    cluster.run(&plan(&[]), cluster.everywhere());

    cluster[1].writer.stop();
    let both = cluster.start(&padded(&[Pause], &noise(4 * MIB)), cluster.everywhere());
    cluster[0].workers[0].paused();
    cluster[0].workers[0].proceed();
    assert_eq!(
        cluster.run(&plan(&[Rank]), cluster.on(0, 0).queue()),
        ["0/1"]
    );

    both.set_deadline(BRIEFLY);
    let error = both.wait().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);

    cluster[1].writer.resume();
    assert_eq!(cluster.run(&plan(&[Rank]), cluster.on(1, 0)), ["0/1"]);
    Ok(())
}

#[test]
fn a_stopped_host_costs_the_coordinator_bounded_memory() {
    alone(&[], |_| {
        let cluster = Cluster::new(&[1]);
        let plan = plan(&[]);
        let params = noise(MIB / 2);
        cluster.run(&plan, cluster.on(0, 0));

        cluster[0].writer.stop();
        let attempt = || {
            let round = cluster.on(0, 0).params(&params).queue();
            cluster
                .coordinator
                .dispatch(&plan, round, PATIENCE)
                .map(drop)
        };
        let growth = heap::growth_during(|| {
            let mut refusal = Ok(());
            for _ in 0..400 {
                refusal = attempt();
                if refusal.is_err() {
                    break;
                }
            }
            assert_fails(refusal, ErrorKind::Busy, "it may be stopped");
        });
        assert!(growth < 68 * MIB, "{growth}");

        cluster[0].writer.resume();
        eventually("the host takes queries again", || {
            probe(&cluster.coordinator, &cluster[0].address).is_ok()
        });
        Ok(())
    });
}

#[test]
fn renewals_for_a_stopped_host_do_not_pile_up() {
    alone(&[], |_| {
        let cluster = Cluster::with(Setup::unix(), &[1]);
        let query = cluster.hold();

        cluster[0].writer.stop();
        let growth = heap::growth_during(|| {
            for _ in 0..10_000 {
                query.set_deadline(PATIENCE);
            }
        });
        assert!(growth < 64 << 10, "{growth}");

        cluster[0].writer.resume();
        query.finish();
        query.wait()?;
        Ok(())
    });
}

#[test]
fn a_large_round_does_not_make_a_healthy_host_refuse_the_next() -> Outcome {
    // Without a thread, the first round is sure to be unsent when the second comes.
    let setup = Setup {
        threadless: true,
        ..Setup::default()
    };
    let cluster = Cluster::with(setup, &[2]);
    let plan = plan(&[]);
    let round = cluster.on(0, 0).params(&noise(8 * MIB));

    let large = cluster.start(&plan, round);
    cluster.run(&plan, cluster.on(0, 1));
    large.wait()?;
    Ok(())
}

#[test]
fn a_small_plan_does_not_wait_for_a_huge_one() -> Outcome {
    let setup = Setup {
        threadless: true,
        ..Setup::unix()
    };
    let cluster = Cluster::with(setup, &[1]);

    let round = cluster.round().readers(cluster[0].host, Keep::lease());
    let _huge = cluster.start(&padded(&[], &noise(16 * MIB)), round);
    eventually("the huge plan is on its way", || {
        cluster.coordinator.step(Duration::ZERO).unwrap();
        cluster.coordinator.stats().bytes_sent > 100_000
    });

    let _small = cluster.start(&plan(&[Hold]), cluster.on(0, 0));
    eventually("a plan has arrived", || {
        cluster.coordinator.step(Duration::ZERO).unwrap();
        cluster[0].vitals().plans_received != 0
    });
    cluster[0].workers[0].started();
    assert!(cluster.coordinator.stats().bytes_sent < 16 * MIB as u64);
    Ok(())
}

#[test]
fn an_oversized_plan_fails_alone_with_its_size_and_the_limit() -> Outcome {
    let setup = Setup {
        max_plan: 100_000,
        ..Setup::default()
    };
    let cluster = Cluster::with(setup, &[1]);
    let good = cluster.hold();

    for len in [150_000, 4 * MIB] {
        let plan = padded(&[], &noise(len));
        let words = format!("{} bytes, over the store's limit of 100000", plan.size());
        assert_fails(
            cluster.start(&plan, cluster.on(0, 0)).wait(),
            ErrorKind::TooLarge,
            &words,
        );
    }

    good.finish();
    good.wait()?;
    Ok(())
}

#[test]
fn a_full_store_fails_or_delays_a_query_and_a_cancel_still_makes_room() -> Outcome {
    let setup = Setup {
        max_overflow: 0,
        ..Setup::default()
    };
    let cluster = Cluster::with(setup, &[2]);

    let occupant = cluster.start(&padded(&[Hold], &noise(500_000)), cluster.on(0, 0));
    cluster[0].workers[0].started();

    let plan = padded(&[Rank], &noise(500_001));
    let size = plan.size().to_string();
    assert_fails(
        cluster.start(&plan, cluster.on(0, 1)).wait(),
        ErrorKind::Full,
        &size,
    );

    let [waiting, expiring] =
        [(); 2].map(|()| cluster.start(&plan, cluster.on(0, 1).wait_for_space()));
    // Its answer comes after the word that they are waiting.
    cluster.run(&crate::script::plan(&[]), cluster.on(0, 1));
    expiring.set_deadline(Duration::ZERO);
    assert_fails(expiring.wait(), ErrorKind::TimedOut, &size);

    occupant.cancel("make room");
    assert_eq!(returned(waiting.wait()?), ["0/1"]);
    Ok(())
}
