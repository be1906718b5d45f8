//! Outcomes that are as large as a plan.

use crate::prelude::*;

fn roomy() -> Setup {
    Setup {
        max_plan: 40 << 20,
        max_overflow: 200 << 20,
        ..Setup::unix()
    }
}

/// The memory that a store's file takes.
fn backed_bytes(site: &Site) -> u64 {
    use std::os::unix::fs::MetadataExt;
    site.store.path().metadata().unwrap().blocks() * 512
}

#[test]
fn an_outcome_can_be_as_large_as_a_plan_and_no_larger() -> Outcome {
    let cluster = Cluster::with(roomy(), &[2]);
    let before = backed_bytes(&cluster[0]);

    // Some of these end a part inside the record's trailer.
    for len in [MIB - 16, MIB - 15, MIB, 2 * MIB - 3, 40 * MIB] {
        let query = cluster.start(&plan(&[Return(len)]), cluster.everywhere());
        let value = noise(len);
        for _ in 0..2 {
            assert!(
                query.next_outcome(PATIENCE)?.unwrap().data == value,
                "{len}"
            );
        }
        query.wait()?;
    }

    let oversized = cluster.start(&plan(&[Return(40 * MIB + 1)]), cluster.on(0, 0));
    assert_fails(
        oversized.wait(),
        ErrorKind::TooLarge,
        "41943041 bytes, over the limit of 41943040",
    );
    assert_eq!(backed_bytes(&cluster[0]), before);
    Ok(())
}

#[test]
fn an_outcome_that_nobody_reads_holds_up_no_other_query_and_goes_with_its_own() -> Outcome {
    let setup = Setup {
        threadless: true,
        ..roomy()
    };
    let cluster = Cluster::with(setup, &[2]);
    let before = backed_bytes(&cluster[0]);
    cluster.run(&plan(&[]), cluster.on(0, 0));

    // Without a thread, the coordinator reads nothing from here on.
    let unread = cluster.start(&plan(&[Return(40 * MIB)]), cluster.on(0, 1));
    eventually("the outcome is in the store", || {
        backed_bytes(&cluster[0]) > before + (32 << 20)
    });
    probe(&coordinator(&roomy()), &cluster[0].address)?;
    assert!(
        backed_bytes(&cluster[0]) > before + (32 << 20),
        "the writer has taken it all"
    );

    drop(unread);
    assert_eq!(
        cluster.run(&plan(&[Rank]), cluster.on(0, 1).queue()),
        ["0/1"]
    );
    assert_eq!(backed_bytes(&cluster[0]), before);
    Ok(())
}

#[test]
fn outcomes_that_fit_the_store_one_at_a_time_wait_for_each_other() -> Outcome {
    let setup = Setup {
        max_overflow: 15 << 20,
        ..roomy()
    };
    let cluster = Cluster::with(setup, &[4]);
    let outcomes = cluster
        .start(&plan(&[Return(10 * MIB)]), cluster.everywhere())
        .wait()?;
    assert!(
        outcomes
            .tasks
            .iter()
            .all(|task| task.data == noise(10 * MIB))
    );

    let hopeless = cluster.start(&plan(&[Return(16 * MIB)]), cluster.everywhere());
    assert_fails(hopeless.wait(), ErrorKind::Full, "higher overflow limit");
    Ok(())
}
