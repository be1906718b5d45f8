//! Mailboxes: streams between hosts, their faults, and the end of their files.

use std::fs::File;
use std::os::unix::fs::FileExt;

use nix::mount::{MsFlags, mount};
use shm_tests::Namespace;

use crate::deaths::doomed_coordinator;
use crate::prelude::*;

/// More batches than a Unix socket and the buffers at its ends hold.
const PLENTY: u32 = 48;

fn with_and_without_lookahead(setup: Setup) -> impl Iterator<Item = Cluster> {
    let cluster = move |lookahead| {
        Cluster::with(
            Setup {
                lookahead,
                ..setup.clone()
            },
            &[1, 1],
        )
    };
    [false, true].into_iter().map(cluster)
}

/// Runs a producer on the first host, until its consumer on `site` pauses.
fn paused_consumer(cluster: &Cluster, site: usize, consumer: &[Step]) -> Query {
    let query = cluster.start(
        &chain(&[&[Produce(1, PLENTY)], consumer]),
        cluster.relay(&[0, site]),
    );
    cluster[site].workers[0].paused();
    query
}

/// A partition of 2 GiB with `PLANCAST_LONG_TESTS=1`.
#[test]
fn a_remote_stream_takes_a_few_batches_of_memory_at_either_end() -> Outcome {
    let batches = if is_long_run() { 32_768 } else { 256 };
    let disk = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let setup = Setup {
        disk: Some(disk.path().into()),
        ..Setup::default()
    };

    for cluster in with_and_without_lookahead(setup) {
        let plan = chain(&[&[Produce(1, batches), PeakHeap], &[Consume(0), PeakHeap]]);
        let query = cluster
            .coordinator
            .dispatch(&plan, cluster.relay(&[0, 1]), 10 * PATIENCE)?;
        let words = returned(query.wait()?).join(" ");

        let numbers = Vec::from_iter(words.split_whitespace().map(|n| n.parse().unwrap()));
        let [producer, count, consumer]: [usize; 3] = numbers.try_into().unwrap();
        assert_eq!(count, batches as usize);
        let peaks = [producer, cluster[0].vitals().peak_heap, consumer];
        assert!(
            peaks.iter().all(|peak| *peak < 8 * BATCH_BYTES),
            "{peaks:?}"
        );
    }
    Ok(())
}

#[test]
fn a_consumer_with_wrong_credentials_gets_nothing() {
    let setup = Setup {
        workers: Secrets::token("a guess at the token"),
        ..Setup::default()
    };
    let cluster = Cluster::with(setup, &[1, 1]);
    let query = cluster.start(
        &chain(&[&[Produce(1, 1)], &[Consume(0)]]),
        cluster.relay(&[0, 1]),
    );
    assert_fails(query.wait(), ErrorKind::Denied, "refused these credentials");
}

#[test]
fn files_go_after_every_kind_of_ending() {
    let cluster = Cluster::new(&[1]);
    let site = &cluster[0];
    let script = [&[Produce(1, 1)][..], &[Trickle(2)], &[]];

    let endings: [&dyn Fn(&Query); 5] = [
        &|query| query.cancel("enough"),
        &|query| query.finish(),
        &|query| query.set_deadline(BRIEFLY),
        &|_| {
            cluster
                .coordinator
                .end_session(cluster.coordinator.session(1), "bye")
                .unwrap()
        },
        &|_| site.workers[0].kill(),
    ];
    let await_two_files = || {
        site.workers[0].started();
        assert_eq!(site.files().len(), 2);
    };

    // The first ending is the death of a coordinator.
    let killed = cluster
        .scene
        .spawn(doomed_coordinator)
        .with(&(&site.address, script));
    await_two_files();
    killed.kill();

    for end in endings {
        // The worker says what stopped its previous task.
        site.workers[0].recv::<String>();
        site.empties();

        let query = cluster.start(&chain(&script), cluster.relay(&[0, 0, 0]));
        await_two_files();
        end(&query);
        assert!(query.wait_done(PATIENCE).unwrap());
    }
    site.empties();
}

#[test]
fn a_producers_killed_writer_fails_the_stream_and_its_successor_sweeps_the_files() {
    let mut cluster = Cluster::with(Setup::unix(), &[1, 1]);
    let query = paused_consumer(&cluster, 1, &[ConsumeHaltingly(0)]);

    cluster[0].writer.kill();
    cluster[1].workers[0].proceed();
    assert_fails(query.wait(), ErrorKind::Unreachable, &cluster[0].address);
    assert_eq!(cluster[0].files().len(), 1);

    cluster.restart_writer(0);
    assert!(cluster[0].files().is_empty());
}

#[test]
fn a_full_disk_fails_the_query_with_that_cause_and_is_freed() {
    if privileged() {
        alone(&[Namespace::Mount], |me| {
            mount(
                Some("tmpfs"),
                me.dir(),
                Some("tmpfs"),
                MsFlags::empty(),
                Some("size=1m"),
            )?;
            let setup = Setup {
                disk: Some(me.dir().into()),
                ..Setup::default()
            };
            let cluster = Cluster::with(setup, &[1]);

            let plan = |batches| chain(&[&[Produce(1, batches)], &[Consume(0)]]);

            let query = cluster.start(&plan(PLENTY), cluster.relay(&[0, 0]));
            assert_fails(query.wait(), ErrorKind::Full, "the disk is full");
            assert_eq!(cluster.run(&plan(12), cluster.relay(&[0, 0])), ["", "12"]);
            Ok(())
        });
    }
}

#[test]
fn a_spent_quota_fails_the_query_even_if_the_producer_takes_no_notice() {
    let cluster = Cluster::new(&[1]);
    let start = |producer| {
        let round = cluster.relay(&[0, 0]).mailbox_quota(2 * BATCH_BYTES as u64);
        cluster.start(&chain(&[&[producer], &[Consume(0)]]), round)
    };

    assert_eq!(returned(start(Produce(1, 2)).wait().unwrap()), ["", "2"]);

    for producer in [Produce(1, 3), ProduceHeedlessly(1, 3)] {
        assert_fails(
            start(producer).wait(),
            ErrorKind::Full,
            "over its quota of 131072",
        );
    }
}

#[test]
fn a_truncated_or_altered_file_fails_the_query_before_or_while_it_is_read() -> Outcome {
    const LATE: u64 = (PLENTY as u64 - 2) * BATCH_BYTES as u64;
    type Damage = fn(&File) -> std::io::Result<()>;
    let damages: [(Damage, _); 2] = [
        (|file| file.set_len(LATE), "truncated"),
        (|file| file.write_all_at(b"?", LATE), "checksum"),
    ];

    for cluster in with_and_without_lookahead(Setup::unix()) {
        for site in [0, 1] {
            for consumer in [&[Pause, Consume(0)][..], &[ConsumeHaltingly(0)]] {
                for (damage, words) in damages {
                    let query = paused_consumer(&cluster, site, consumer);
                    damage(&File::options().write(true).open(&cluster[0].files()[0])?)?;
                    cluster[site].workers[0].proceed();
                    assert_fails(query.wait(), ErrorKind::Damaged, words);
                    cluster[site].workers[0].stopped_by(ErrorKind::Damaged, words);
                    cluster[0].empties();
                }
            }
        }
    }
    Ok(())
}

#[test]
fn a_cancel_wakes_a_consumer_whose_source_is_stopped() {
    for cluster in with_and_without_lookahead(Setup::unix()) {
        for steps in [&[Pause, Consume(0)][..], &[ConsumeHaltingly(0)]] {
            let query = paused_consumer(&cluster, 1, steps);
            let consumer = &cluster[1].workers[0];

            cluster[0].writer.stop();
            consumer.proceed();
            assert!(!query.wait_done(BRIEFLY).unwrap());

            query.cancel("enough");
            consumer.stopped_by(ErrorKind::Cancelled, "enough");

            cluster[0].writer.resume();
        }
    }
}

#[test]
fn a_cancel_stops_a_producer_at_its_next_write() {
    let cluster = Cluster::new(&[1]);
    let query = cluster.start(&chain(&[&[Trickle(1)], &[]]), cluster.relay(&[0, 0]));
    cluster[0].workers[0].started();
    query.cancel("enough");
    cluster[0].workers[0].stopped_by(ErrorKind::Cancelled, "");
}
