//! The lookahead adapter, through its public interface.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Barrier};
use std::time::Duration;
use std::{iter, thread};

use plancast::lookahead::{Builder, Lookahead, Pool, Spawner};
use plancast::{Error, ErrorKind, Result};

type Job = Box<dyn FnOnce() + Send>;

/// Reached only when a test fails.
const STUCK: Duration = Duration::from_secs(30);

fn eager(
    source: impl Iterator<Item = Result<u32>> + Send + 'static,
    spawner: impl Spawner,
) -> Builder<u32> {
    Lookahead::builder(source)
        .spawner(spawner)
        .handoff_cost(Duration::ZERO)
}

/// A spawner whose jobs run when the test says so.
fn manual() -> (impl Spawner, Receiver<Job>) {
    let (queue, jobs) = mpsc::channel();
    (move |job| queue.send(job).unwrap(), jobs)
}

fn run_all(jobs: &Receiver<Job>) {
    for job in jobs.try_iter() {
        job();
    }
}

/// Counts from 0 and reports each fetch. Closing it disconnects the receiver.
fn watched() -> (impl Iterator<Item = Result<u32>>, Receiver<u32>) {
    let (report, fetches) = mpsc::channel();
    (
        (0..).inspect(move |&n| report.send(n).unwrap()).map(Ok),
        fetches,
    )
}

/// Like `watched`, but every fetch from `first_blocked` on waits for the sender.
fn blocking(first_blocked: u32) -> (impl Iterator<Item = Result<u32>>, Receiver<u32>, Sender<()>) {
    let (source, fetches) = watched();
    let (release, released) = mpsc::channel();
    let block = move |n: &Result<u32>| {
        if *n.as_ref().unwrap() >= first_blocked {
            released.recv_timeout(STUCK).unwrap();
        }
    };
    (source.inspect(block), fetches, release)
}

fn assert_closes(fetches: &Receiver<u32>) {
    assert_eq!(
        fetches.recv_timeout(STUCK),
        Err(RecvTimeoutError::Disconnected)
    );
}

fn assert_cancelled(batches: &mut Lookahead<u32>) {
    assert_eq!(
        batches.next().unwrap().unwrap_err().kind(),
        ErrorKind::Cancelled
    );
    assert!(batches.next().is_none());
}

fn drain(batches: impl Iterator<Item = Result<u32>>) -> Vec<u32> {
    batches.map(Result::unwrap).collect()
}

#[test]
fn taking_a_batch_starts_the_next_and_never_more() {
    let ((source, fetches), (spawner, jobs)) = (watched(), manual());
    let mut batches = eager(source, spawner).build();
    run_all(&jobs);
    assert!(fetches.try_recv().is_err());
    assert_eq!(drain(batches.by_ref().take(1)), [0]);
    assert_eq!(fetches.try_iter().collect::<Vec<_>>(), [0]);
    for n in 1..10 {
        run_all(&jobs);
        assert_eq!(fetches.try_iter().collect::<Vec<_>>(), [n]);
        assert_eq!(batches.next().unwrap().unwrap(), n);
    }
}

#[test]
fn it_fetches_only_on_demand_without_a_spawner_or_when_a_handoff_costs_too_much() {
    let (spawner, jobs) = manual();
    let [(first, first_fetches), (second, second_fetches)] = [watched(), watched()];
    let alone = Lookahead::builder(first).handoff_cost(Duration::ZERO);
    let costly = eager(second, spawner).handoff_cost(Duration::MAX);
    for (builder, fetches) in [(alone, first_fetches), (costly, second_fetches)] {
        let mut batches = builder.build();
        assert_eq!(drain(batches.by_ref().take(3)), [0, 1, 2]);
        run_all(&jobs);
        assert_eq!(fetches.try_iter().count(), 3);
    }
}

#[test]
fn an_error_surfaces_at_its_batch_and_closes_the_source() {
    let (source, fetches) = watched();
    let fail = |n| {
        if n == 3 {
            Err(Error::new(ErrorKind::Io, "page 3"))
        } else {
            Ok(n)
        }
    };

    let mut batches = eager(source.map(move |n| n.and_then(fail)), Pool::new(1)).build();
    assert_eq!(drain(batches.by_ref().take(3)), [0, 1, 2]);
    assert_eq!(batches.next().unwrap().unwrap_err().to_string(), "page 3");
    assert!(batches.next().is_none());
    assert_eq!(fetches.try_iter().count(), 4);
    assert_closes(&fetches);
}

#[test]
fn a_panic_resumes_at_its_batch_and_spares_the_pool() {
    let pool = Pool::new(1);
    let source = (0..).inspect(|&n| assert!(n < 2, "bad page")).map(Ok);
    let mut batches = eager(source, pool.clone()).build();
    assert_eq!(drain(batches.by_ref().take(2)), [0, 1]);
    let panic = panic::catch_unwind(AssertUnwindSafe(|| batches.next())).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"bad page"));
    assert!(batches.next().is_none());

    let (ran, runs) = mpsc::channel();
    pool.spawn(Box::new(|| panic!("bad job")));
    pool.spawn(Box::new(move || ran.send(()).unwrap()));
    runs.recv_timeout(STUCK).unwrap();
}

#[test]
fn a_limit_stops_spare_fetches_but_not_the_stream() {
    let ((source, fetches), (spawner, jobs)) = (watched(), manual());
    let mut batches = eager(source, spawner).limit(25, |_| 10).build();
    for (n, fetched) in [2, 1, 0, 1].into_iter().enumerate() {
        assert_eq!(batches.next().unwrap().unwrap(), n as u32);
        run_all(&jobs);
        assert_eq!(fetches.try_iter().count(), fetched);
    }
}

#[test]
fn a_fetch_on_another_thread_has_the_callers_context() {
    thread_local!(static TENANT: Cell<u32> = const { Cell::new(0) });
    let elsewhere = |job| thread::spawn(job).join().unwrap();
    let source = || iter::repeat_with(|| Ok(TENANT.get())).take(3);
    TENANT.set(7);
    assert_eq!(drain(eager(source(), elsewhere).build()), [0; 3]);

    let tenant = TENANT.get();
    let carried = eager(source(), elsewhere).context(move |fetch| {
        let before = TENANT.replace(tenant);
        fetch();
        TENANT.set(before);
    });
    assert_eq!(drain(carried.build()), [7; 3]);
}

#[test]
fn a_context_can_neither_skip_nor_repeat_a_fetch_unnoticed() {
    let numbers = || Lookahead::<u32>::builder((0..3).map(Ok));
    let twice = numbers().context(|fetch| {
        fetch();
        fetch();
    });
    assert_eq!(drain(twice.build()), [0, 1, 2]);
    let never = numbers().context(|_| {}).build().next();
    assert_eq!(never.unwrap().unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn nested_and_merged_lookaheads_share_one_thread() {
    let pool = Pool::new(1);
    let wrap = |inner: Lookahead<u32>| eager(inner.step_by(2), pool.clone()).build();
    let nest = || wrap(wrap(eager((0..2000).map(Ok), pool.clone()).build()));
    let merged = nest().zip(nest()).map(|(left, right)| Ok(left? + right?));
    assert_eq!(drain(merged), (0..4000).step_by(8).collect::<Vec<_>>());
}

#[test]
fn a_consumer_on_the_spawners_only_thread_finishes() {
    let pool = Pool::new(1);
    let batches = eager((0..100).map(Ok), pool.clone()).build();
    let (done, result) = mpsc::channel();
    pool.spawn(Box::new(move || done.send(drain(batches)).unwrap()));
    assert_eq!(
        result.recv_timeout(STUCK).unwrap(),
        (0..100).collect::<Vec<_>>()
    );
}

#[test]
fn a_stalled_spawner_gets_one_job_and_a_refusing_one_is_asked_again() {
    let (spawner, jobs) = manual();
    assert_eq!(drain(eager((0..3).map(Ok), spawner).build()), [0, 1, 2]);
    assert_eq!(jobs.try_iter().count(), 1);

    let offers = Arc::new(AtomicU32::new(0));
    let counter = Arc::clone(&offers);
    let refuse = move |_| _ = counter.fetch_add(1, SeqCst);
    assert_eq!(drain(eager((0..3).map(Ok), refuse).build()), [0, 1, 2]);
    assert_eq!(offers.load(SeqCst), 4);
}

#[test]
fn a_drop_closes_the_source_and_its_queued_fetch_never_runs() {
    let ((source, fetches), (spawner, jobs)) = (watched(), manual());
    let mut batches = eager(source, spawner)
        .on_cancel(|| panic!("nothing runs"))
        .build();
    batches.next();
    let canceller = batches.canceller();
    drop(batches);
    assert_eq!(fetches.recv(), Ok(0));
    assert_closes(&fetches);
    run_all(&jobs);
    canceller.cancel();
}

#[test]
fn a_drop_interrupts_a_running_fetch() {
    let (source, fetches, release) = blocking(1);
    let interrupt = move || release.send(()).unwrap();
    let mut batches = eager(source, Pool::new(1)).on_cancel(interrupt).build();
    batches.next();
    assert_eq!(fetches.iter().take(2).last(), Some(1));
    drop(batches);
    assert_closes(&fetches);
}

#[test]
fn a_cancel_wakes_a_consumer_whose_fetch_cannot_be_interrupted() {
    let (source, fetches, release) = blocking(1);
    let mut batches = eager(source, Pool::new(1)).build();
    batches.next();
    assert_eq!(fetches.iter().take(2).last(), Some(1));
    let canceller = batches.canceller();
    thread::spawn(move || canceller.cancel());
    assert_cancelled(&mut batches);
    release.send(()).unwrap();
    assert_closes(&fetches);
}

#[test]
fn a_cancel_wakes_a_consumer_from_its_own_fetch() {
    let (source, fetches, release) = blocking(0);
    let interrupt = move || release.send(()).unwrap();
    let mut batches = Lookahead::builder(source).on_cancel(interrupt).build();
    let canceller = batches.canceller();
    let consumer = thread::spawn(move || assert_cancelled(&mut batches));
    assert_eq!(fetches.recv(), Ok(0));
    canceller.cancel();
    consumer.join().unwrap();
    assert_closes(&fetches);
}

#[test]
fn a_cancel_at_any_moment_leaves_a_prefix_and_then_an_error() {
    let pool = Pool::new(2);
    for moment in 0..200 {
        let (source, fetches) = watched();
        let batches = eager(source, pool.clone()).build();
        let canceller = batches.canceller();
        let consumer = thread::spawn(move || batches.collect::<Vec<_>>());
        fetches.iter().take(moment % 10).for_each(drop);
        canceller.cancel();
        let mut items = consumer.join().unwrap();
        assert_eq!(
            items.pop().unwrap().unwrap_err().kind(),
            ErrorKind::Cancelled
        );
        assert!(
            items
                .into_iter()
                .zip(0..)
                .all(|(item, n)| item.unwrap() == n)
        );

        while fetches.recv_timeout(STUCK).is_ok() {}
        assert_closes(&fetches);
    }
}

#[test]
fn a_pool_grows_to_its_size_and_its_threads_end_with_it() {
    thread_local!(static ALIVE: Cell<Option<Sender<u32>>> = const { Cell::new(None) });
    let pool = Pool::new(3);
    let together = Arc::new(Barrier::new(3));
    let (alive, threads) = mpsc::channel();
    for (alive, together) in iter::repeat_n((alive, together), 3) {
        pool.spawn(Box::new(move || {
            together.wait();
            ALIVE.set(Some(alive));
        }));
    }
    drop(pool);
    assert_closes(&threads);
}
