//! The futures of readers, inboxes, tasks and mailboxes, on an executor of a few lines.

use std::pin::{Pin, pin};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};

use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::ForkResult;
use plancast::lookahead::Pool;
use plancast::{Doorbell, Fetcher, Inbox, Task, Watcher};
use shm_tests::{KEY, key, publish, small_store};

use crate::prelude::*;

/// Polls a future only when its waker has been woken, so a lost wake-up fails the test.
struct Executor {
    waker: Waker,
    woken: mpsc::Receiver<()>,
}

struct Notifier(mpsc::Sender<()>);

impl Wake for Notifier {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

impl Executor {
    /// Polls `future` once, and asserts that it has to wait.
    #[track_caller]
    fn start(future: Pin<&mut (impl Future + Send)>) -> Self {
        let executor = Self::new();
        assert!(executor.poll(future).is_pending(), "it was ready at once");
        executor
    }

    fn new() -> Self {
        let (notifier, woken) = mpsc::channel();
        let waker = Arc::new(Notifier(notifier)).into();
        Self { waker, woken }
    }

    fn poll<F: Future>(&self, future: Pin<&mut F>) -> Poll<F::Output> {
        future.poll(&mut Context::from_waker(&self.waker))
    }

    #[track_caller]
    fn wait_for_wake(&self) {
        self.woken.recv_timeout(PATIENCE).expect("nothing woke it");
    }

    #[track_caller]
    fn finish<F: Future>(&self, mut future: Pin<&mut F>) -> F::Output {
        loop {
            self.wait_for_wake();
            if let Poll::Ready(output) = self.poll(future.as_mut()) {
                return output;
            }
        }
    }
}

#[track_caller]
fn block_on<F: Future + Send>(future: F) -> F::Output {
    let executor = Executor::new();
    executor.waker.wake_by_ref();
    executor.finish(pin!(future))
}

/// Repeats `wait` until it has ended too soon for the watcher's timer to have done that.
#[track_caller]
fn assert_woken_by_a_ring(mut wait: impl FnMut() -> Outcome) {
    eventually("a ring ends the wait", || {
        let start = Instant::now();
        let Ok(()) = wait();
        start.elapsed() < Doorbell::POLL_TIMEOUT
    });
}

#[test]
fn each_publish_of_another_process_wakes_the_future_that_waits_for_it() -> Outcome {
    let scene = Scene::new();
    let publisher = scene.spawn(|me| {
        let writer = me.store().writer()?;
        loop {
            publish(&writer, key(me.recv()), 100, 1);
        }
    });
    let reader = scene.store().reader()?;
    let watcher = Watcher::start()?;

    let mut number = 0;
    assert_woken_by_a_ring(|| {
        number += 2;

        // Both share the reader's one doorbell.
        let mut first = pin!(reader.wait_async(key(number), PATIENCE, &watcher));
        let mut second = pin!(reader.wait_async(key(number + 1), PATIENCE, &watcher));
        let executors = [
            Executor::start(first.as_mut()),
            Executor::start(second.as_mut()),
        ];

        publisher.send(&number);
        assert_eq!(executors[0].finish(first)?.key(), key(number));
        publisher.send(&(number + 1));
        assert_eq!(executors[1].finish(second)?.key(), key(number + 1));
        Ok(())
    });
    Ok(())
}

#[test]
fn a_readers_future_that_is_dropped_spends_no_claim_and_keeps_no_slot() -> Outcome {
    let scene = Scene::new();
    let store = scene.store();
    let reader = store.reader()?;
    let watcher = Watcher::start()?;

    let mut future = Box::pin(reader.wait_async(KEY, Deadline::NEVER, &watcher));
    let executor = Executor::start(future.as_mut());
    publish(&store.writer()?, KEY, 100, 1);
    executor.wait_for_wake();
    drop(future);

    block_on(reader.wait_async(KEY, PATIENCE, &watcher))?;
    drop(reader);
    assert!(store.stat()?.handles.is_empty());
    Ok(())
}

#[test]
fn a_deadline_a_cancel_and_a_dead_writer_each_end_a_readers_future() -> Outcome {
    let scene = Scene::new();
    let reader = scene.store().reader()?;
    let watcher = Watcher::start()?;

    let late = block_on(reader.wait_async(key(1), BRIEFLY, &watcher));
    assert_fails(late, ErrorKind::TimedOut, "nothing was published");

    let mut future = pin!(reader.wait_async(key(2), Deadline::NEVER, &watcher));
    let executor = Executor::start(future.as_mut());
    scene.store().writer()?.cancel(key(2), "^C", PATIENCE)?;
    assert_fails(executor.finish(future), ErrorKind::Cancelled, "^C");

    let writer = scene.spawn(|me| {
        let writer = me.store().writer()?;
        let _reservation = writer.reserve(key(3), 100, Keep::claims(1), PATIENCE)?;
        me.pause();
        Ok(())
    });
    writer.paused();
    let mut future = pin!(reader.wait_async(key(3), Deadline::NEVER, &watcher));
    let executor = Executor::start(future.as_mut());
    writer.kill();
    assert_fails(executor.finish(future), ErrorKind::WriterDied, "died");
    Ok(())
}

#[test]
fn each_task_wakes_its_inbox_and_a_dropped_future_takes_none() -> Outcome {
    let cluster = Cluster::new(&[0]);
    let mut inbox = cluster[0].store.inbox(0)?;
    let watcher = Watcher::start()?;
    let late = block_on(inbox.next_async(BRIEFLY, &watcher));
    assert_fails(late, ErrorKind::TimedOut, "waiting for a task");

    assert_woken_by_a_ring(|| {
        let mut future = Box::pin(inbox.next_async(PATIENCE, &watcher));
        let executor = Executor::start(future.as_mut());
        let query = cluster.start(&plan(&[]), cluster.on(0, 0));
        executor.wait_for_wake();
        drop(future);

        block_on(inbox.next_async(PATIENCE, &watcher))?.succeed(b"once")?;
        assert_eq!(returned(block_on(query)?), ["once"]);
        Ok(())
    });
    Ok(())
}

#[test]
fn a_tasks_sleep_ends_at_its_deadline_on_a_cancel_and_when_the_writer_dies() -> Outcome {
    let cluster = Cluster::new(&[0]);
    let mut inbox = cluster[0].store.inbox(0)?;
    let watcher = Watcher::start()?;
    let mut sleep_through = |event: &dyn Fn(&Query)| {
        let query = cluster.start(&plan(&[]), cluster.on(0, 0).queue());
        let task = inbox.next(PATIENCE).unwrap();
        block_on(task.sleep_async(BRIEFLY, &watcher)).unwrap();

        let mut future = pin!(task.sleep_async(Deadline::NEVER, &watcher));
        let executor = Executor::start(future.as_mut());
        event(&query);
        executor.finish(future)
    };

    let cancelled = sleep_through(&|query| query.cancel("^C"));
    assert_fails(cancelled, ErrorKind::Cancelled, "^C");
    let orphaned = sleep_through(&|_| cluster[0].writer.kill());
    assert_fails(orphaned, ErrorKind::WriterDied, "writer died");
    Ok(())
}

/// Has the second host write `batches` batches for a task of `inbox`, which is on the first.
fn consumer(cluster: &Cluster, inbox: &mut Inbox, batches: u32) -> (Query, Task) {
    let plan = chain(&[&[Produce(1, batches)], &[]]);
    let query = cluster.start(&plan, cluster.relay(&[1, 0]).queue());
    let task = inbox.next(PATIENCE).unwrap();
    (query, task)
}

#[test]
fn batches_keep_their_order_through_dropped_futures_and_any_spawner() -> Outcome {
    let cluster = Cluster::new(&[0, 1]);
    let mut inbox = cluster[0].store.inbox(0)?;
    let (query, task) = consumer(&cluster, &mut inbox, 5);
    let pool = Pool::new(1);
    let fetcher = Fetcher::new(cluster.setup.workers.load()).spawner(pool.clone());
    let mut batches = fetcher.open(&task.inputs(FIRST)?[0])?;
    let expected = |number| Some(batch(0, 0, number));

    let read = block_on(batches.next_batch_async(&pool))?;
    assert!(read.map(Vec::from) == expected(0));

    // This spawner leaves it to the test when a read runs.
    let (hold, held) = mpsc::channel();
    let holder = move |read| hold.send(read).unwrap();

    Executor::start(pin!(batches.next_batch_async(&holder)));
    let read: Box<dyn FnOnce() + Send> = held.recv()?;
    read();
    let read = block_on(batches.next_batch_async(&pool))?;
    assert!(read.map(Vec::from) == expected(1));

    // A blocking call takes back a read that has not started.
    Executor::start(pin!(batches.next_batch_async(&holder)));
    assert!(batches.next_batch()?.map(Vec::from) == expected(2));
    held.recv()?();

    let read = block_on(batches.next_batch_async(&drop))?;
    assert!(read.map(Vec::from) == expected(3));
    let read = block_on(batches.next_batch_async(&pool))?;
    assert!(read.map(Vec::from) == expected(4));
    assert_eq!(block_on(batches.next_batch_async(&pool))?, None);

    let mut whole = fetcher.read(&task.input(FIRST)?)?;
    for number in 0..5 {
        let read = block_on(whole.next_batch_async(&pool))?;
        assert!(read.map(|batch| batch.bytes.to_vec()) == expected(number));
    }
    assert!(block_on(whole.next_batch_async(&pool))?.is_none());

    task.succeed(b"")?;
    query.wait()?;
    Ok(())
}

/// Awaits a batch from a writer that is stopped, and returns the error with which `event` ends that.
fn interrupted_read(event: impl FnOnce(&Cluster, &Query)) -> plancast::Error {
    let cluster = Cluster::new(&[0, 1]);
    let mut inbox = cluster[0].store.inbox(0).unwrap();
    let (query, task) = consumer(&cluster, &mut inbox, 1);
    let fetcher = Fetcher::new(cluster.setup.workers.load());
    let mut batches = fetcher.read(&task.input(FIRST).unwrap()).unwrap();
    let pool = Pool::new(1);

    cluster[1].writer.stop();
    let mut future = pin!(batches.next_batch_async(&pool));
    let executor = Executor::start(future.as_mut());
    event(&cluster, &query);
    let error = executor.finish(future).unwrap_err();

    if cluster[1].writer.status().is_none() {
        cluster[1].writer.resume();
    }
    error
}

#[test]
fn a_cancel_a_deadline_and_a_dead_writer_each_end_the_wait_for_a_batch() {
    let error = interrupted_read(|_, query| query.cancel("^C"));
    assert_eq!(error.kind(), ErrorKind::Cancelled, "{error}");

    let error = interrupted_read(|_, query| query.set_deadline(BRIEFLY));
    assert!(error.to_string().contains("deadline"), "{error}");

    let error = interrupted_read(|cluster, _| cluster[0].writer.kill());
    assert_eq!(error.kind(), ErrorKind::WriterDied, "{error}");
}

/// Unlike the harness's own, it forks a process that has threads.
#[allow(unsafe_code)]
fn in_a_forked_child(work: impl FnOnce()) {
    // SAFETY: besides the allocator, which is made safe across `fork`, the child uses only handles
    // that promise to take no inherited lock.
    match unsafe { nix::unistd::fork() }.unwrap() {
        ForkResult::Child => {
            work();
            std::process::exit(0);
        }
        ForkResult::Parent { child } => {
            assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
        }
    }
}

#[test]
fn a_forked_child_gets_forked_from_every_future_and_leaves_its_parents_waiting() {
    alone(&[], |me| {
        let cluster = Cluster::new(&[0, 1]);
        let mut inbox = cluster[0].store.inbox(0)?;
        let (_query, task) = consumer(&cluster, &mut inbox, 1);
        let fetcher = Fetcher::new(cluster.setup.workers.load());
        let mut batches = fetcher.read(&task.input(FIRST)?)?;
        let pool = Pool::new(1);

        let store = small_store().create(me.store_path())?;
        let reader = store.reader()?;
        let watcher = Watcher::start()?;
        let mut future = Box::pin(reader.wait_async(KEY, PATIENCE, &watcher));
        let executor = Executor::start(future.as_mut());

        in_a_forked_child(|| {
            let errors = [
                block_on(future.as_mut()).err(),
                block_on(inbox.next_async(PATIENCE, &watcher)).err(),
                block_on(task.sleep_async(PATIENCE, &watcher)).err(),
                block_on(batches.next_batch_async(&pool)).err(),
                // The reader is the child's own, but the watcher's thread is not.
                block_on(
                    me.store()
                        .reader()
                        .unwrap()
                        .wait_async(KEY, PATIENCE, &watcher),
                )
                .err(),
            ];
            let kinds = errors.map(|error| error.map(|error| error.kind()));
            assert_eq!(kinds, [Some(ErrorKind::Forked); 5]);
        });

        publish(&store.writer()?, KEY, 100, 1);
        executor.finish(future.as_mut())?;
        Ok(())
    });
}

#[test]
fn the_watchers_thread_ends_with_its_last_clone() {
    alone(&[], |_| {
        let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
        let watcher = Watcher::start()?;
        let clone = watcher.clone();
        drop(watcher);
        assert_eq!(threads(), 2);

        drop(clone);
        eventually("the thread ends", || threads() == 1);
        Ok(())
    });
}
