//! Mailboxes: streams between hosts, their faults, and the end of their files.

use std::fs::File;
use std::os::unix::fs::FileExt;

use nix::mount::{MsFlags, mount};
use plancast::{Error, Failure, Fetcher};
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

#[test]
fn an_input_comes_in_order_of_producer_however_slow_the_first_host_is() {
    for cluster in with_and_without_lookahead(Setup::unix()) {
        let mut round = cluster.round().staged().place(SECOND, cluster[1].host, [0]);
        for site in [0, 1, 0, 1] {
            round = round.place_on_any(FIRST, cluster[site].host, [0], 1);
        }
        let plan = chain(&[&[Produce(1, 2)], &[Pause, ConsumeHeedlessly(0, 100)]]);
        let query = cluster.start(&plan, round);
        cluster[1].workers[0].paused();

        cluster[0].writer.stop();
        cluster[1].workers[0].proceed();
        assert!(!query.wait_done(BRIEFLY).unwrap());
        cluster[0].writer.resume();
        assert_eq!(returned(query.wait().unwrap())[4], "00112233");
    }
}

#[test]
fn a_consumer_may_stop_early_but_cannot_succeed_past_an_error() -> Outcome {
    let truncate = |site: &Site| {
        let file = File::options().write(true).open(&site.files()[0])?;
        file.set_len(9 * BATCH_BYTES as u64 / 2)
    };
    for cluster in with_and_without_lookahead(Setup::unix()) {
        for (site, most) in [(0, 4), (0, 100), (1, 100)] {
            let query = paused_consumer(&cluster, site, &[Pause, ConsumeHeedlessly(0, most)]);
            truncate(&cluster[0])?;
            cluster[site].workers[0].proceed();
            match most {
                4 => assert_eq!(returned(query.wait()?), ["", "0000"]),
                _ => assert_fails(query.wait(), ErrorKind::Damaged, "truncated"),
            }
            cluster[0].empties();
        }

        let round = cluster.on(0, 0).place_in_coordinator(SECOND).staged();
        let query = cluster.start(&chain(&[&[Produce(1, 10)], &[]]), round);
        let task = query.next_local(PATIENCE)?.unwrap();
        truncate(&cluster[0])?;
        let mut batches = Fetcher::new(cluster.setup.workers.load()).read(&task.input(FIRST)?)?;
        while let Ok(Some(_)) = batches.next_batch() {}
        assert_fails(task.succeed(b""), ErrorKind::Damaged, "has lost rows");
        assert_fails(query.wait(), ErrorKind::Damaged, "truncated");
    }
    Ok(())
}

#[test]
fn only_an_output_that_was_never_started_can_be_skipped() -> Outcome {
    let cluster = Cluster::new(&[0]);
    let mut inbox = cluster[0].store.inbox(0)?;
    for is_started in [false, true] {
        let query = cluster.start(&chain(&[&[], &[]]), cluster.relay(&[0, 0]));
        let producer = inbox.next(PATIENCE)?;
        if is_started {
            producer.output(SECOND)?.write(0, b"rows")?;
        }
        producer.skip_outputs()?;
        producer.succeed(b"")?;
        if is_started {
            assert_fails(query.wait(), ErrorKind::Failed, "without committing");
            continue;
        }

        let consumer = inbox.next(PATIENCE)?;
        assert_eq!(consumer.input(FIRST)?.partitions().count(), 0);
        consumer.succeed(b"")?;
        query.wait()?;
    }
    Ok(())
}

/// So it goes when the producer's writer has restarted, or its address is another machine's loopback.
#[test]
fn a_fetch_that_reaches_another_writer_is_a_loss_that_names_the_address() {
    let mut cluster = Cluster::new(&[1, 1]);
    let address = cluster[1].address.clone();
    let setup = Setup {
        advertised: Some(address.clone()),
        ..Setup::default()
    };
    cluster.replace_writer(0, &setup);

    let plan = chain(&[&[Produce(1, 1)], &[Consume(0)]]);
    let ended = cluster
        .start(&plan, cluster.relay(&[0, 1]))
        .wait()
        .map(drop);
    assert_fails(ended.clone(), ErrorKind::Unreachable, "another writer");
    let cause = format!("the address {address} leads to the consumer's own machine");
    assert_fails(ended, ErrorKind::Unreachable, &cause);
}

#[test]
fn a_tasks_requests_end_with_it_while_their_writer_is_stopped() {
    for cluster in with_and_without_lookahead(Setup::unix()) {
        let (writer, consumer) = (&cluster[0].writer, &cluster[1].workers[0]);
        let unconnected = [writer, consumer].map(sockets);
        let plan = chain(&[&[Produce(1, 1)], &[Consume(0)]]);
        cluster.run(&plan, cluster.relay(&[0, 1]));
        assert_eq!(sockets(consumer), unconnected[1] + 1);

        // The first time the connection is open, and the second it is being dialled.
        for _ in 0..2 {
            let query = paused_consumer(&cluster, 1, &[Pause, Consume(0)]);
            writer.stop();
            consumer.proceed();
            assert!(!query.wait_done(BRIEFLY).unwrap());
            eventually("it has asked", || {
                sockets(consumer) > unconnected[1] && consumer.state() == Some('S')
            });

            query.cancel("enough");
            consumer.stopped_by(ErrorKind::Cancelled, "enough");
            eventually("it has hung up", || sockets(consumer) == unconnected[1]);
            writer.resume();
        }
        eventually("the writer has only its coordinator", || {
            sockets(writer) == unconnected[0] + 1
        });
    }
}

#[test]
fn a_kept_plan_outlives_its_task_and_keeps_no_inbox_open() -> Outcome {
    let cluster = Cluster::new(&[0]);
    let site = &cluster[0];
    let mut inbox = site.store.inbox(0)?;
    let query = cluster.start(&plan(&[Rank]), cluster.on(0, 0));
    let task = inbox.next(PATIENCE)?;
    let kept = task.keep_payload()?;
    task.succeed(b"")?;
    query.wait()?;

    drop(inbox);
    let refused = cluster.start(&plan(&[]), cluster.on(0, 0)).wait();
    assert_fails(refused, ErrorKind::Busy, "worker 0 has no inbox open");
    assert_eq!(
        (&*kept, kept.as_ptr().addr() % 64),
        (&br#"["Rank"]"#[..], 0)
    );

    drop(kept);
    site.empties();
    site.store.inbox(0)?;
    Ok(())
}

#[test]
fn another_keys_finish_is_no_success_and_debug_shows_no_data() -> Outcome {
    let cluster = Cluster::new(&[0]);
    let mut inbox = cluster[0].store.inbox(0)?;
    let query = cluster.start(&chain(&[&[], &[]]), cluster.relay(&[0, 0]).params("secret"));
    let task = inbox.next(PATIENCE)?;
    let mut output = task.output(SECOND)?;
    output.write(0, b"secret")?;
    let failure = Failure::from(Error::new(ErrorKind::Finished, "secret")).with_data(b"secret");

    let shown = format!("{task:?} {output:?} {failure:?}");
    assert!(
        !shown.contains("secret") && !shown.contains("115, 101"),
        "{shown}"
    );
    task.fail(failure)?;
    assert_fails(query.wait(), ErrorKind::Failed, "secret");
    Ok(())
}
