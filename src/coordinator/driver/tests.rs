use std::task::Wake;

use super::*;
use crate::{Coordinator, Keep, Link, Plan, Query, Round};

const FIRST_QUERY: QueryId = 1;

/// Counts flushes, as each wakes the links once. Relaxed: it is read after the threads are joined.
#[derive(Default)]
struct Flushes(AtomicUsize);

impl Wake for Flushes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Relaxed);
    }
}

/// A coordinator with an open query on a link.
struct Counted {
    coordinator: Coordinator,
    query: Query,
    flushes: Arc<Flushes>,
    _link: Link,
}

impl Counted {
    fn new() -> Self {
        let coordinator = Coordinator::builder().threadless().build().unwrap();
        let link = coordinator.link("a host").unwrap();
        let round = Round::new(coordinator.key(1, 1, 0)).readers(link.host(), Keep::lease());
        let query = coordinator.dispatch(&Plan::new("plan").unwrap(), round, Deadline::NEVER);

        let flushes = Arc::new(Flushes::default());
        coordinator.set_waker(Arc::clone(&flushes).into());
        Self {
            coordinator,
            query: query.unwrap(),
            flushes,
            _link: link,
        }
    }

    fn renew(&self) {
        self.query.set_deadline(Deadline::NEVER);
    }

    fn end_other_session(&self) {
        let session = self.coordinator.session(2);
        self.coordinator.end_session(session, "it is over").unwrap();
    }
}

/// How many flushes there are when this many calls have queued for the lock.
fn flushes_of_a_crowd(callers: usize, call: fn(&Counted)) -> usize {
    let counted = Counted::new();
    let driver = &counted.coordinator.0;
    thread::scope(|scope| {
        let _lock = driver.state.lock().unwrap();
        for _ in 0..callers {
            scope.spawn(|| call(&counted));
        }
        while driver.arriving.load(Relaxed) < callers {
            thread::yield_now();
        }
    });
    counted.flushes.0.load(Relaxed)
}

#[test]
fn a_lone_call_flushes_before_it_returns() {
    let counted = Counted::new();
    for calls in 1..=3 {
        counted.renew();
        assert_eq!(counted.flushes.0.load(Relaxed), calls);
    }
}

#[test]
fn calls_that_come_together_share_a_flush_up_to_a_limit() {
    let limit = MAX_CALLS_PER_FLUSH as usize;
    assert_eq!(flushes_of_a_crowd(limit, Counted::renew), 1);
    assert_eq!(flushes_of_a_crowd(limit + 1, Counted::renew), 2);
}

#[test]
fn a_call_whose_message_must_outlast_the_process_never_leaves_it_to_another() {
    assert_eq!(flushes_of_a_crowd(4, Counted::end_other_session), 4);
}

#[test]
fn a_cancel_and_a_finish_are_written_before_they_return() {
    for end in [Dispatcher::finish, |it: &mut Dispatcher, id| {
        it.cancel(id, "no")
    }] {
        let counted = Counted::new();
        let mut state = counted.coordinator.0.state.lock().unwrap();
        end(&mut state.dispatcher, FIRST_QUERY);
        assert!(state.dispatcher.take_must_flush());
    }
}
