use std::task::Wake;

use super::*;
use crate::{Coordinator, Link};

/// Counts flushes, as each wakes the links once. Relaxed: it is read after the threads are joined.
#[derive(Default)]
struct Flushes(AtomicUsize);

impl Wake for Flushes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Relaxed);
    }
}

fn counted() -> (Coordinator, Link, Arc<Flushes>) {
    let coordinator = Coordinator::builder().threadless().build().unwrap();
    let link = coordinator.link("a host").unwrap();
    let flushes = Arc::new(Flushes::default());
    coordinator.set_waker(Arc::clone(&flushes).into());
    (coordinator, link, flushes)
}

fn send_something(coordinator: &Coordinator) {
    let session = coordinator.session(1);
    coordinator.end_session(session, "it is over").unwrap();
}

/// How many flushes there are when this many calls have queued for the lock.
fn flushes_of_a_crowd(callers: usize) -> usize {
    let (coordinator, _link, flushes) = counted();
    thread::scope(|scope| {
        let _lock = coordinator.0.state.lock().unwrap();
        for _ in 0..callers {
            scope.spawn(|| send_something(&coordinator));
        }
        while coordinator.0.arriving.load(Relaxed) < callers {
            thread::yield_now();
        }
    });
    flushes.0.load(Relaxed)
}

#[test]
fn a_lone_call_flushes_before_it_returns() {
    let (coordinator, _link, flushes) = counted();
    for calls in 1..=3 {
        send_something(&coordinator);
        assert_eq!(flushes.0.load(Relaxed), calls);
    }
}

#[test]
fn calls_that_come_together_share_a_flush_up_to_a_limit() {
    assert_eq!(flushes_of_a_crowd(MAX_CALLS_PER_FLUSH as usize), 1);
    assert_eq!(flushes_of_a_crowd(MAX_CALLS_PER_FLUSH as usize + 1), 2);
}
