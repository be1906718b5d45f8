//! What a query tells of itself, while it runs and after it has failed.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use plancast::TaskState;

use super::*;

#[derive(rkyv::Archive, rkyv::Serialize, plancast::Schema)]
#[schema(name = "test.Rows/1")]
struct Rows(u64);

fn poll_once<F: Future>(future: F) -> Poll<F::Output> {
    pin!(future).poll(&mut Context::from_waker(Waker::noop()))
}

#[test]
fn tasks_are_seen_to_wait_queue_run_and_end() {
    let mut fixture = Fixture::small();
    let wire = fixture.connect();
    let mut inbox = fixture.store.inbox(3).unwrap();
    let host = wire.link.host();
    let round = wire
        .round(1)
        .place_on_any(FIRST, host, [3, 4], 2)
        .place(StageId(1), host, [3]);
    let query = wire.dispatch(&chain(2, Edge::Materialized), round.staged());
    let counts = || {
        let rows = query.progress().unwrap().into_iter();
        Vec::from_iter(rows.map(|it| [it.waiting, it.queued, it.running, it.done]))
    };
    assert_eq!(counts(), [[0, 2, 0, 0], [1, 0, 0, 0]]);

    fixture.settle(&wire);
    let task = inbox.next(LONG).unwrap();
    while counts()[0] != [0, 1, 1, 0] {
        fixture.exchange(&wire);
    }
    task.output(StageId(1)).unwrap().commit().unwrap();
    task.succeed(&[]).unwrap();
    while counts()[0][3] != 1 {
        fixture.exchange(&wire);
    }

    query.cancel("enough");
    let events = std::iter::from_fn(|| query.next_event(Duration::ZERO).unwrap());
    let events: Vec<_> = events.map(|it| (it.index, it.state, it.worker)).collect();
    let expected = [
        (0, TaskState::Queued, None),
        (1, TaskState::Queued, None),
        (0, TaskState::Running, Some(3)),
        (0, TaskState::Done, Some(3)),
    ];
    assert_eq!(events, expected);
}

#[test]
fn a_failure_names_its_task_and_leaves_the_outcomes_that_had_arrived() {
    let mut fixture = Fixture::small();
    let wire = fixture.connect();
    let [mut good, mut bad] = [5, 6].map(|id| fixture.store.inbox(id).unwrap());
    let round = wire.round(1).place(FIRST, wire.link.host(), [5, 6]);
    let query = wire.dispatch(&chain(1, Edge::Streaming), round);

    fixture.settle(&wire);
    good.next(LONG).unwrap().succeed_with(&Rows(42)).unwrap();
    bad.next(LONG).unwrap().fail(Failure::new(1, "no")).unwrap();
    fixture.settle(&wire);

    let error = query.error().unwrap();
    assert_eq!(
        (error.stage(), error.task(), error.worker()),
        (Some(FIRST), Some(1), Some(6))
    );
    let [outcome] = &query.outcomes().unwrap()[..] else {
        panic!("one task has succeeded");
    };
    assert_eq!(outcome.get::<Rows>().unwrap().0, 42);
}

#[test]
fn an_outcome_keeps_the_name_of_its_bytes() {
    let mut fixture = Fixture::small();
    let wire = fixture.connect();
    let mut inbox = fixture.store.inbox(5).unwrap();
    let round = wire.round(1).place(FIRST, wire.link.host(), [5]);
    let query = wire.dispatch(&chain(1, Edge::Streaming), round);

    fixture.settle(&wire);
    let rows = plancast::Payload::named("arrow.ipc/5", b"rows");
    inbox.next(LONG).unwrap().succeed_with(&rows).unwrap();
    fixture.settle(&wire);

    let outcomes = query.wait().unwrap();
    let payload = outcomes.tasks[0].payload();
    assert_eq!(payload.bytes_named("arrow.ipc/5").unwrap(), b"rows");
    assert!(payload.bytes_named("arrow.ipc/4").is_err());
}

#[test]
fn an_error_of_the_system_is_the_source() {
    let error = Store::open("/dev/shm/no/such/store").unwrap_err();
    let source = std::error::Error::source(&error).unwrap();
    assert_eq!(
        source.downcast_ref::<std::io::Error>().unwrap().kind(),
        std::io::ErrorKind::NotFound
    );
}

#[test]
fn awaiting_a_query_leaves_its_local_stage_to_be_taken() {
    let wire = Fixture::small().connect();
    let round = wire
        .round(1)
        .place_in_coordinator(FIRST)
        .params(&Rows(7))
        .task_params(FIRST, 0, "mine");
    let mut query = wire.dispatch(&chain(1, Edge::Streaming), round);
    assert!(poll_once(&mut query).is_pending() && poll_once(query.done()).is_pending());

    let Poll::Ready(Ok(Some(task))) = poll_once(query.next_local_async()) else {
        panic!("its turn has come");
    };
    assert_eq!(task.payload().unwrap().bytes(), b"stage 0");
    assert_eq!(task.task_params().unwrap().bytes(), b"mine");
    let doubled = Rows(2 * u64::from(task.params().unwrap().get::<Rows>().unwrap().0));
    task.succeed_with(&doubled).unwrap();

    let Poll::Ready(Ok(outcomes)) = poll_once(query) else {
        panic!("it has succeeded");
    };
    assert_eq!(outcomes.tasks[0].get::<Rows>().unwrap().0, 14);
}

#[test]
fn only_a_retryable_failure_of_a_task_that_streams_to_nobody_is_tried_again() {
    let retryable = || Failure::new(1, "try later").retryable();
    let cases = [
        (1, retryable(), 3),
        (1, Failure::new(1, "never"), 1),
        (2, retryable(), 1),
    ];

    for (stages, failure, expected_attempts) in cases {
        let mut fixture = Fixture::small();
        let wire = fixture.connect();
        let mut inbox = fixture.store.inbox(0).unwrap();
        let _peer = fixture.store.inbox(1).unwrap();
        let mut round = wire.round(1).attempts(3);
        for stage in 0..stages {
            round = round.place(StageId(stage), wire.link.host(), [stage]);
        }
        let query = wire.dispatch(&chain(stages, Edge::Streaming), round);

        for attempt in 0..expected_attempts {
            fixture.settle(&wire);
            let task = inbox.next(LONG).unwrap();
            assert_eq!(task.attempt(), attempt);
            task.fail(failure.clone()).unwrap();
        }
        fixture.settle(&wire);
        assert_eq!(
            query.error().unwrap().failure().unwrap().message(),
            failure.message()
        );
    }
}
