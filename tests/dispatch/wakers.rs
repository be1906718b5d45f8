//! The engine's wakers: those of dropped futures, and those that panic.

use std::pin::{Pin, pin};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use plancast::{
    Coordinator, Deadline, ErrorKind, Keep, Key, Link, Plan, Query, Round, Store, Watcher,
};

const TIMEOUT: Duration = Duration::from_secs(30);

struct Notifier(mpsc::Sender<()>);

impl Wake for Notifier {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

fn notifier() -> (Arc<Notifier>, mpsc::Receiver<()>) {
    let (sender, woken) = mpsc::channel();
    (Arc::new(Notifier(sender)), woken)
}

struct Broken;

impl Wake for Broken {
    fn wake(self: Arc<Self>) {
        panic!("the runtime is gone");
    }
}

fn poll<F: Future>(future: Pin<&mut F>, waker: impl Into<Waker>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(&waker.into()))
}

/// A coordinator whose one host never answers.
fn unanswered() -> (Coordinator, Link) {
    let coordinator = Coordinator::builder().build().unwrap();
    let link = coordinator.link("a host").unwrap();
    (coordinator, link)
}

fn start(coordinator: &Coordinator, link: &Link, number: u64) -> plancast::Result<Query> {
    let round = Round::new(coordinator.key(1, number, 0)).readers(link.host(), Keep::lease());
    coordinator.dispatch(&Plan::new("plan")?, round, Deadline::NEVER)
}

#[test]
fn a_query_keeps_only_the_latest_waker_of_each_future_that_is_alive() {
    let (coordinator, link) = unanswered();
    let mut query = start(&coordinator, &link, 1).unwrap();
    let (earlier, _) = notifier();
    let (latest, woken) = notifier();

    assert!(poll(pin!(query.done()), Arc::clone(&earlier)).is_pending());
    assert!(poll(pin!(query.published()), Arc::clone(&earlier)).is_pending());
    assert!(poll(pin!(query.next_event_async()), Arc::clone(&earlier)).is_pending());
    assert!(poll(Pin::new(&mut query), Arc::clone(&earlier)).is_pending());
    assert!(poll(Pin::new(&mut query), Waker::noop().clone()).is_pending());
    assert_eq!(Arc::strong_count(&earlier), 1);

    // Of two futures with one waker, the one that is dropped takes nothing from the other.
    let waker = Waker::from(latest);
    let mut kept = pin!(query.done());
    assert!(poll(kept.as_mut(), waker.clone()).is_pending());
    assert!(poll(pin!(query.done()), waker.clone()).is_pending());
    query.cancel("enough");
    woken.recv_timeout(TIMEOUT).unwrap();
    assert!(poll(kept, waker).is_ready());
}

#[test]
fn a_watcher_keeps_no_waker_of_a_future_that_was_dropped() {
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let store = Store::options()
        .size(1 << 20)
        .create(dir.path().join("store"));
    let reader = store.unwrap().reader().unwrap();
    let watcher = Watcher::start().unwrap();
    let (waker, _) = notifier();

    let future = reader.wait_async(Key::new(1, 1, 0), Deadline::NEVER, &watcher);
    assert!(poll(pin!(future), Arc::clone(&waker)).is_pending());

    // The watcher's thread may be waking it just now.
    let began = std::time::Instant::now();
    while Arc::strong_count(&waker) > 1 {
        assert!(began.elapsed() < TIMEOUT);
        std::thread::yield_now();
    }
}

#[test]
fn a_futures_waker_that_panics_ends_its_own_query_with_that_cause_and_no_other() {
    let (coordinator, link) = unanswered();
    let [query, other] = [1, 2].map(|number| start(&coordinator, &link, number).unwrap());
    let mut future = pin!(query.done());
    assert!(poll(future.as_mut(), Arc::new(Broken)).is_pending());

    // A new deadline wakes the query's waiters.
    query.set_deadline(TIMEOUT);
    assert!(
        query
            .error()
            .unwrap()
            .to_string()
            .contains("the runtime is gone")
    );

    // The coordinator's thread still keeps the time.
    let (waker, woken) = notifier();
    other.set_deadline(Duration::from_millis(50));
    let mut future = pin!(other.done());
    while poll(future.as_mut(), Arc::clone(&waker)).is_pending() {
        woken.recv_timeout(TIMEOUT).unwrap();
    }
    assert_eq!(other.error().unwrap().kind(), ErrorKind::TimedOut);
}

#[test]
fn a_waker_of_links_that_panics_ends_every_query_with_that_cause() {
    let (coordinator, link) = unanswered();
    let [awaited, blocked] = [1, 2].map(|number| start(&coordinator, &link, number).unwrap());
    let (waker, woken) = notifier();
    let mut future = pin!(awaited.done());
    assert!(poll(future.as_mut(), Arc::clone(&waker)).is_pending());
    let blocked = std::thread::spawn(move || blocked.wait());

    coordinator.set_waker(Arc::new(Broken).into());
    let _ = coordinator.end_session(coordinator.session(2), "something to send");

    woken.recv_timeout(TIMEOUT).unwrap();
    let Poll::Ready(Err(of_future)) = poll(future, waker) else {
        panic!("the future has no error");
    };
    let of_thread = blocked.join().unwrap().unwrap_err();
    let of_newcomer = start(&coordinator, &link, 3).unwrap_err();
    for error in [of_future, of_thread, of_newcomer] {
        assert!(error.to_string().contains("the runtime is gone"), "{error}");
        assert_eq!(error.host(), None);
    }
}
