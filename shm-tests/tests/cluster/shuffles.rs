//! Shuffles whose descriptors, connections and files follow their tasks, and not the pairs of them.

use std::collections::BTreeSet;
use std::path::PathBuf;

use nix::mount::{MsFlags, mount};
use nix::sys::wait::{WaitStatus, waitpid};
use plancast::Fetcher;
use shm_tests::{Namespace, Process, fork};

use crate::prelude::*;
use crate::shuffler::{Job, Reading, cluster_of, pipeline};

/// Staged, with as many tasks for each stage and host as `tasks` has at those positions.
fn placed(cluster: &Cluster, tasks: &[&[usize]]) -> Round {
    let mut round = cluster.round().staged().queue();
    for (stage, counts) in (0..).zip(tasks) {
        for (site, count) in cluster.sites.iter().zip(*counts) {
            round = round.place(StageId(stage), site.host, vec![0; *count]);
        }
    }
    round
}

#[track_caller]
fn batches_read(query: Query) -> u32 {
    let counts = returned(query.wait().unwrap());
    counts.iter().map(|it| it.parse::<u32>().unwrap()).sum()
}

fn descriptors(pid: u32) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap();
    let targets = entries.filter_map(|entry| entry.ok()?.path().read_link().ok());
    targets.collect()
}

/// The names of a process's sockets, which differ for every connection.
fn socket_names(pid: u32) -> BTreeSet<PathBuf> {
    let is_socket = |target: &PathBuf| target.to_string_lossy().starts_with("socket:");
    descriptors(pid).into_iter().filter(is_socket).collect()
}

#[track_caller]
fn assert_few_descriptors(cluster: &Cluster) {
    let writers = cluster.sites.iter().map(|site| &site.writer);
    let counts = writers.chain(cluster.workers()).map(Process::pid);
    let counts: Vec<_> = counts.map(|pid| descriptors(pid).len()).collect();
    assert!(counts.iter().all(|count| *count < 100), "{counts:?}");
}

#[test]
fn shuffles_in_a_row_take_no_new_port() {
    let cluster = cluster_of(2, Setup::default());
    let plan = pipeline(&[Job::writing(1, 100), Job::reading(Reading::InTurn)]);
    let shuffle = || {
        let query = cluster.start(&plan, placed(&cluster, &[&[4, 4], &[4, 4]]));
        assert_eq!(batches_read(query), 64);
        Vec::from_iter(cluster.workers().map(|worker| socket_names(worker.pid())))
    };

    let before = Vec::from_iter(
        cluster
            .workers()
            .map(|worker| socket_names(worker.pid()).len()),
    );
    let kept = shuffle();
    for (sockets, count_before) in kept.iter().zip(before) {
        assert_eq!(sockets.len(), count_before + 1);
    }
    for _ in 0..30 {
        assert_eq!(shuffle(), kept);
    }
}

#[test]
fn a_merge_with_every_input_open_takes_few_descriptors() {
    let cluster = cluster_of(2, Setup::default());
    // Hundreds of producers for few consumers, and then the square case.
    for (producers, consumers) in [(150, 1), (16, 16)] {
        let plan = pipeline(&[
            Job::writing(3, 5000),
            Job::reading(Reading::Merging).pausing(),
        ]);
        let round = placed(&cluster, &[&[producers; 2], &[consumers; 2]]);
        let query = cluster.start(&plan, round);

        cluster[0].workers[0].paused();
        assert_few_descriptors(&cluster);
        cluster[0].workers[0].proceed();
        assert_eq!(batches_read(query) as usize, 3 * 4 * producers * consumers);
    }
}

#[test]
fn a_producer_with_more_consumers_than_descriptors_or_slots_takes_few_descriptors() {
    let cluster = cluster_of(2, Setup::default());
    let plan = pipeline(&[
        Job::writing(1, 100).pausing(),
        Job::reading(Reading::InTurn),
    ]);
    let query = cluster.start(&plan, placed(&cluster, &[&[1, 0], &[550, 550]]));

    cluster[0].workers[0].paused();
    assert_few_descriptors(&cluster);
    cluster[0].workers[0].proceed();
    assert_eq!(batches_read(query), 1100);
    assert_few_descriptors(&cluster);
}

#[test]
fn an_input_may_be_on_more_hosts_than_its_consumer_has_descriptors() {
    const HOSTS: usize = 34;
    let cluster = cluster_of(HOSTS, Setup::unix());
    for reading in [Reading::AtOnce, Reading::InTurn] {
        let consumer = Job {
            descriptor_limit: Some(32),
            ..Job::reading(reading)
        };
        let plan = pipeline(&[Job::writing(1, 100), consumer]);
        let query = cluster.start(&plan, placed(&cluster, &[&[2; HOSTS], &[1]]));
        assert_eq!(batches_read(query) as usize, 2 * HOSTS);
    }
}

/// 300 × 300 with `PLANCAST_LONG_TESTS=1`.
#[test]
fn a_square_shuffle_has_a_file_for_each_producer() {
    let half = if is_long_run() { 150 } else { 30 };
    let cluster = cluster_of(2, Setup::default());
    let plan = pipeline(&[
        Job::writing(1, 100),
        Job::reading(Reading::AtOnce).pausing(),
    ]);
    let query = cluster.start(&plan, placed(&cluster, &[&[half; 2], &[half; 2]]));

    cluster[0].workers[0].paused();
    assert_eq!([0, 1].map(|site| cluster[site].files().len()), [half; 2]);
    cluster[0].workers[0].proceed();
    assert_eq!(batches_read(query) as usize, 4 * half * half);
}

#[test]
fn a_broadcast_is_stored_once_and_read_by_all() -> Outcome {
    let cluster = cluster_of(2, Setup::default());
    let producer = Job {
        broadcasts: true,
        ..Job::writing(3, 100_000)
    };
    let plan = pipeline(&[producer, Job::reading(Reading::InTurn).pausing()]);
    let round = placed(&cluster, &[&[1, 0], &[5, 5]]).mailbox_quota(300_000);
    let query = cluster.start(&plan, round);

    cluster[0].workers[0].paused();
    assert!(cluster[0].files()[0].metadata()?.len() < 301_000);
    cluster[0].workers[0].proceed();
    assert_eq!(batches_read(query), 30);
    Ok(())
}

/// Eight waves, each of which passes on 4 MiB. The last one pauses.
fn start_waves(cluster: &Cluster) -> Query {
    let wave = Job {
        reading: Some(Reading::InTurn),
        ..Job::writing(64, BATCH_BYTES)
    };
    let mut jobs = [wave; 9];
    jobs[0].reading = None;
    jobs[8].pauses = true;
    cluster.start(&pipeline(&jobs), cluster.relay(&[0; 9]).queue())
}

#[test]
fn consumed_files_go_while_their_query_runs() {
    let cluster = cluster_of(1, Setup::default());
    let query = start_waves(&cluster);
    cluster[0].workers[0].paused();
    eventually(
        "only the last wave's input is left",
        || matches!(&cluster[0].files()[..], [file] if file.ends_with("7-0-8-0.mailbox")),
    );
    cluster[0].workers[0].proceed();
    assert_eq!(batches_read(query), 8 * 64);
}

#[test]
fn waves_that_together_pass_the_size_of_the_disk_fit_on_it() {
    if privileged() {
        alone(&[Namespace::Mount], |me| {
            let tmpfs = Some("tmpfs");
            mount(tmpfs, me.dir(), tmpfs, MsFlags::empty(), Some("size=16m"))?;
            let setup = Setup {
                disk: Some(me.dir().into()),
                ..Setup::default()
            };

            let cluster = cluster_of(1, setup);
            let query = start_waves(&cluster);
            cluster[0].workers[0].paused();
            cluster[0].workers[0].proceed();
            assert_eq!(batches_read(query), 8 * 64);
            Ok(())
        });
    }
}

#[test]
fn a_host_whose_outputs_have_been_consumed_may_be_lost() {
    let cluster = Cluster::new(&[1, 1]);
    let plan = chain(&[
        &[Produce(1, 2)],
        &[Consume(0), Produce(2, 1)],
        &[Pause, Consume(1)],
    ]);
    let query = cluster.start(&plan, cluster.relay(&[0, 1, 1]));

    cluster[1].workers[0].paused();
    cluster[0].writer.kill();
    assert_fails(
        probe(&cluster.coordinator, &cluster[0].address),
        ErrorKind::Unreachable,
        "",
    );
    cluster[1].workers[0].proceed();
    assert_eq!(returned(query.wait().unwrap()), ["", "2", "1"]);
}

#[test]
fn queries_run_after_a_cleaner_has_removed_the_mailbox_directory() -> Outcome {
    let cluster = Cluster::new(&[1, 1]);
    let plan = chain(&[&[Produce(1, 2)], &[Consume(0)]]);
    for _ in 0..2 {
        std::fs::remove_dir_all(cluster.setup.mailbox_root(cluster[0].store.path()))?;
        assert_eq!(cluster.run(&plan, cluster.relay(&[0, 1])), ["", "2"]);
        eventually("the files are gone", || cluster[0].query_dirs().is_empty());
    }
    Ok(())
}

#[test]
fn a_kept_connection_to_a_writer_that_was_restarted_is_opened_again() {
    let mut cluster = Cluster::with(Setup::unix(), &[1, 1]);
    let plan = chain(&[&[Produce(1, 2)], &[Consume(0)]]);
    assert_eq!(cluster.run(&plan, cluster.relay(&[0, 1])), ["", "2"]);

    cluster[0].writer.kill();
    cluster.restart_writer(0);
    eventually("the coordinator has reached the new writer", || {
        probe(&cluster.coordinator, &cluster[0].address).is_ok()
    });
    assert_eq!(cluster.run(&plan, cluster.relay(&[0, 1])), ["", "2"]);
}

#[test]
fn a_forked_child_opens_its_own_connection_and_leaves_its_parents_alone() {
    let cluster = Cluster::with(Setup::unix(), &[1, 0]);
    let parent = cluster.scene.spawn(|me| {
        let store = Store::open(me.recv::<PathBuf>())?;
        let fetcher = Fetcher::new(plancast::Credentials::new());
        let task = store.inbox(0)?.next(PATIENCE)?;
        let mut inherited = fetcher.open(&task.inputs(FIRST)?[0])?;
        inherited.next_batch()?;

        let child = fork(|| {
            assert_fails(inherited.next_batch(), ErrorKind::Forked, "fork");
            let own = store.inbox(1)?.next(PATIENCE)?;
            assert_eq!(consume(&fetcher, &own.inputs(FIRST)?, 1, || {})?, 40);
            Ok(own.succeed(b"child")?)
        });
        assert_eq!(waitpid(child, None)?, WaitStatus::Exited(child, 0));

        // Had the child used this connection, it would have taken replies that were the parent's.
        for _ in 1..40 {
            assert!(inherited.next_batch()?.is_some());
        }
        Ok(task.succeed(b"parent")?)
    });
    parent.send(cluster[1].store.path());

    let round = cluster.on(0, 0).place(SECOND, cluster[1].host, [0, 1]);
    let plan = chain(&[&[Produce(1, 40)], &[]]);
    assert_eq!(
        cluster.run(&plan, round.staged().queue()),
        ["", "parent", "child"]
    );
    parent.join();
}

#[derive(rkyv::Archive, rkyv::Serialize, plancast::Schema)]
#[schema(name = "test.RowCount/1")]
struct RowCount(u64);

#[test]
fn a_task_knows_its_place_and_returns_a_typed_value() -> Outcome {
    let cluster = Cluster::new(&[0]);
    let mut inbox = cluster[0].store.inbox(0)?;
    let edges = [
        (0, 3, Edge::Materialized),
        (1, 3, Edge::Materialized),
        (0, 2, Edge::Materialized),
        (0, 1, Edge::Materialized),
    ];
    // Stage 2 is not placed.
    let round = placed(&cluster, &[&[1], &[1], &[], &[2]]);
    let query = cluster.start(&graph(&[&[], &[], &[], &[]], &edges), round);

    for (consumers, width) in [(&[1, 3][..], 1), (&[3], 1), (&[], 2), (&[], 2)] {
        let task = inbox.next(PATIENCE)?;
        assert_eq!((task.task_count()?, task.attempt()), (width, 0));
        assert_eq!(
            Vec::from_iter(task.consumers()?.iter().map(|it| it.0)),
            consumers
        );
        assert_fails(
            task.output(FIRST),
            ErrorKind::InvalidInput,
            "no materialized edge",
        );
        for to in task.consumers()? {
            drop(task.output(to)?);
            task.output(to)?.commit()?;
        }
        task.succeed_with(&RowCount(7))?;
    }

    for outcome in query.wait()?.tasks {
        assert_eq!(outcome.get::<RowCount>()?.0, 7);
    }
    Ok(())
}
