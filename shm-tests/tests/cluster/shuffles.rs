//! Shuffles whose descriptors, connections and files follow their tasks, and not the pairs of them.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::path::PathBuf;

use nix::mount::{MsFlags, mount};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::wait::{WaitStatus, waitpid};
use plancast::{Fetcher, Task};
use serde::{Deserialize, Serialize};
use shm_tests::{Child, Namespace, Process, fork};

use crate::prelude::*;
use crate::wire::{FETCH, enter};

/// What the tasks of a stage do. They return how many batches they have read.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
struct Job {
    /// How to read from the stage before, if at all.
    reading: Option<Reading>,
    /// What each partition of each consumer gets.
    batches: u32,
    batch_bytes: usize,
    /// Whether they are broadcast instead.
    broadcasts: bool,
    /// Whether task 0 pauses while it has everything open.
    pauses: bool,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
enum Reading {
    InTurn,
    /// Opens every partition, and takes a batch from each in turn.
    Merging,
    AtOnce,
}

impl Job {
    fn writing(batches: u32, batch_bytes: usize) -> Self {
        Self {
            batches,
            batch_bytes,
            ..Self::default()
        }
    }

    fn reading(reading: Reading) -> Self {
        Self {
            reading: Some(reading),
            ..Self::default()
        }
    }

    fn pausing(self) -> Self {
        Self {
            pauses: true,
            ..self
        }
    }
}

/// Each stage feeds the next through mailboxes.
fn pipeline(jobs: &[Job]) -> Plan {
    let mut plan = Plan::builder();
    for job in jobs {
        let stage = plan.stage(&serde_json::to_string(job).unwrap()).unwrap();
        if stage != FIRST {
            plan.edge(StageId(stage.0 - 1), stage, Edge::Materialized);
        }
    }
    plan.build().unwrap()
}

/// A cluster with one worker on each host, which runs [`Job`]s.
fn cluster_of(hosts: usize, setup: Setup) -> Cluster {
    let mut cluster = Cluster::with(setup, &vec![0; hosts]);
    for site in &mut cluster.sites {
        let worker = cluster.scene.spawn(run_jobs);
        site.workers
            .push(worker.with(&(&cluster.setup, site.store.path())));
    }
    cluster
}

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

fn run_jobs(me: &Child) -> Outcome {
    let (setup, store): (Setup, PathBuf) = me.recv();
    let mut inbox = Store::open(store)?.inbox(0)?;
    loop {
        let task = inbox.next(Deadline::NEVER)?;
        match run_job(me, &task, &setup) {
            Ok(count) => task.succeed(count.to_string().as_bytes())?,
            Err(error) => task.fail(error)?,
        }
    }
}

/// A batch begins with its producer, its consumer or nothing, and its number.
fn label(producer: u32, consumer: Option<u32>, number: u32) -> Vec<u8> {
    let numbers = [producer, consumer.unwrap_or(u32::MAX), number];
    numbers.map(u32::to_le_bytes).concat()
}

fn run_job(me: &Child, task: &Task, setup: &Setup) -> plancast::Result<u32> {
    let job: Job = serde_json::from_slice(task.payload()?.bytes()).unwrap();
    let pause = || {
        if job.pauses && task.index() == 0 {
            me.pause();
        }
    };

    // A new fetcher for each task, as existing programs have.
    let fetcher = Fetcher::new(setup.workers.load());
    let count = match job.reading {
        Some(reading) => read(task, &fetcher, reading, pause)?,
        None => 0,
    };

    for to in task.consumers()? {
        let mut output = task.output(to)?;
        let mut batch = vec![0; job.batch_bytes];
        for number in 0..job.batches {
            if job.broadcasts {
                batch[..12].copy_from_slice(&label(task.index(), None, number));
                output.broadcast(&batch)?;
                continue;
            }
            for consumer in 0..output.partition_count() {
                batch[..12].copy_from_slice(&label(task.index(), Some(consumer), number));
                output.write(consumer, &batch)?;
            }
        }
        if job.reading.is_none() {
            pause();
        }
        output.commit()?;
    }
    Ok(count)
}

fn read(
    task: &Task,
    fetcher: &Fetcher,
    reading: Reading,
    pause: impl Fn(),
) -> plancast::Result<u32> {
    let from = StageId(task.stage_id().0 - 1);
    let mut counts = vec![0; task.view()?.round()?.task_count(from)? as usize];
    let mut check = |producer: u32, batch: &[u8]| {
        let count = &mut counts[producer as usize];
        let labels = [Some(task.index()), None].map(|to| label(producer, to, *count));
        assert!(labels.iter().any(|label| batch.starts_with(label)));
        *count += 1;
    };

    match reading {
        Reading::InTurn => {
            for partition in task.inputs(from)? {
                let mut batches = fetcher.open(&partition)?;
                while let Some(batch) = batches.next_batch()? {
                    check(partition.producer(), batch);
                }
            }
            pause();
        }
        Reading::Merging => {
            let mut open = std::collections::VecDeque::new();
            for partition in task.inputs(from)? {
                open.push_back((partition.producer(), fetcher.open(&partition)?));
            }
            pause();
            while let Some((producer, mut batches)) = open.pop_front() {
                if let Some(batch) = batches.next_batch()? {
                    check(producer, batch);
                    open.push_back((producer, batches));
                }
            }
        }
        Reading::AtOnce => {
            let mut batches = fetcher.read(&task.input(from)?)?;
            while let Some(batch) = batches.next_batch()? {
                check(batch.producer, batch.bytes);
            }
            pause();
        }
    }
    Ok(counts.iter().sum())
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
        || matches!(&cluster[0].files()[..], [file] if file.ends_with("7-0-8.mailbox")),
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

/// Opens a connection of format 2, and asks for `len` bytes of a round that does not exist.
fn ask_for(site: &Site, len: u32) -> std::os::unix::net::UnixStream {
    let greeting = [&b"PLANMBOX\x02\0\0\0"[..], &[0xff; 24]].concat();
    let request = [&[0; 20][..], &len.to_le_bytes(), &[0; 16]].concat();
    let mut socket = enter(site, FETCH);
    socket.write_all(&[greeting, request].concat()).unwrap();
    socket
}

fn refusal(socket: &mut impl Read) -> std::io::Result<u32> {
    let mut header = [0; 12];
    socket.read_exact(&mut header)?;
    Ok(u32::from_le_bytes(*header.first_chunk().unwrap()))
}

#[test]
fn a_read_of_nothing_or_past_the_limit_ends_its_connection() -> Outcome {
    let cluster = Cluster::with(Setup::unix(), &[0]);
    let within = refusal(&mut ask_for(&cluster[0], 128 << 10))?;
    assert_eq!(within, ErrorKind::Cancelled as u32);

    for len in [0, (128 << 10) + 1, u32::MAX] {
        assert_eq!(crate::wire::last_words(ask_for(&cluster[0], len)), "");
    }
    Ok(())
}

#[test]
fn idle_connections_take_at_most_a_quarter_of_a_writers_descriptors() {
    alone(&[], |_| {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, 100, hard)?;
        let cluster = Cluster::with(Setup::unix(), &[0]);
        setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
        let before = sockets(&cluster[0].writer);

        let mut kept = Vec::new();
        for _ in 0..200 {
            let mut socket = ask_for(&cluster[0], 1);
            assert_eq!(refusal(&mut socket)?, ErrorKind::Cancelled as u32);
            kept.push(socket);
        }
        eventually("the longest idle have been closed", || {
            sockets(&cluster[0].writer) == before + 25
        });
        Ok(())
    });
}

#[derive(rkyv::Archive, rkyv::Serialize)]
struct RowCount(u64);

impl plancast::Schema for RowCount {
    const NAME: &str = "test.RowCount/1";
}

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
