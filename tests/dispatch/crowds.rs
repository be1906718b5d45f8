//! More work at once than a real store has room for. The simulation has the rules; these show that
//! the store's own allocator, inboxes and lock keep them.

use plancast::Inbox;

use super::*;

/// Runs every task that `inboxes` are given until all `queries` have succeeded. Returns the query
/// numbers in the order in which their tasks ran.
fn run_all(
    fixture: &mut Fixture,
    wire: &Wire,
    inboxes: &mut [Inbox],
    queries: Vec<Query>,
) -> Vec<u64> {
    let mut order = Vec::new();
    for query in queries {
        let mut idle_turns = 0;
        while !query.wait_done(Duration::ZERO).unwrap() {
            let mut has_moved = fixture.exchange(wire);
            for inbox in &mut *inboxes {
                if let Some(task) = inbox.try_next().unwrap() {
                    order.push(task.key().query().unwrap());
                    task.succeed(&[]).unwrap();
                    has_moved = true;
                }
            }

            idle_turns = if has_moved { 0 } else { idle_turns + 1 };
            assert!(
                idle_turns < 100_000,
                "nothing moves after {} tasks",
                order.len()
            );
        }
        query.wait().unwrap();
    }
    order
}

fn one_stage(content: &[u8]) -> Plan {
    let mut plan = Plan::builder();
    plan.stage(content).unwrap();
    plan.build().unwrap()
}

#[test]
fn more_one_off_queries_than_entries_all_finish_in_order() {
    let mut fixture = Fixture::new(Store::options());
    let wire = fixture.connect();
    let inbox = fixture.store.inbox(0).unwrap();

    let dispatch = |number: u64| {
        let round = wire.round(number).place(FIRST, wire.link.host(), [0]);
        wire.dispatch(
            &one_stage(&number.to_le_bytes()),
            round.queue().wait_for_space(),
        )
    };
    let queries = (0..5000).map(dispatch).collect();
    fixture.settle(&wire);

    let order = run_all(&mut fixture, &wire, &mut [inbox], queries);
    assert!(order.into_iter().eq(0..5000));
    fixture.assert_empty(&wire);
}

#[test]
fn queued_rounds_take_no_entries_and_keep_nobody_else_out() {
    let mut fixture = Fixture::new(Store::options().size(4 << 20).entries(16));
    let wire = fixture.connect();
    let plan = one_stage(b"prepared");
    let dispatch = |number, worker| {
        let round = wire.round(number).place(FIRST, wire.link.host(), [worker]);
        wire.dispatch(&plan, round.queue())
    };

    let queued: Vec<_> = (0..600).map(|number| dispatch(number, 7)).collect();
    let other = fixture.store.inbox(0).unwrap();
    run_all(&mut fixture, &wire, &mut [other], vec![dispatch(600, 0)]);
    assert_eq!(fixture.store.stat().unwrap().entries.len(), 1);

    // Nothing rings for a new worker, so the writer looks for one on a timer.
    let mut late = fixture.store.inbox(7).unwrap();
    let first = loop {
        fixture.exchange(&wire);
        match late.next(Duration::from_millis(1)) {
            Ok(task) => break task,
            Err(error) => assert_eq!(error.kind(), ErrorKind::TimedOut),
        }
    };
    first.succeed(&[]).unwrap();
    assert_eq!(run_all(&mut fixture, &wire, &mut [late], queued).len(), 599);
}

#[test]
fn a_later_query_leaves_room_for_an_earlier_one_that_waits_for_its_worker() {
    let mut fixture = Fixture::new(Store::options().size(4 << 20).max_overflow(0));
    let wire = fixture.connect();
    let mut inboxes = [0, 1].map(|id| fixture.store.inbox(id).unwrap());
    let plan = one_stage(b"plan");
    let dispatch = |number, worker, params_len| {
        let round = wire.round(number).place(FIRST, wire.link.host(), [worker]);
        wire.dispatch(
            &plan,
            round.params(&vec![0; params_len]).queue().wait_for_space(),
        )
    };

    let mut queries = vec![dispatch(0, 0, 0)];
    fixture.settle(&wire);
    let running = inboxes[0].next(LONG).unwrap();

    // Either fits alone, and the second could start now.
    queries.extend([dispatch(1, 0, 1_800_000), dispatch(2, 1, 1_800_000)]);
    fixture.settle(&wire);
    assert!(inboxes[1].try_next().unwrap().is_none());

    running.succeed(&[]).unwrap();
    assert_eq!(run_all(&mut fixture, &wire, &mut inboxes, queries), [1, 2]);
}

#[test]
fn a_newcomer_past_the_backlog_limit_is_refused_with_the_remedy() {
    let mut fixture = Fixture::small();
    fixture.service = Service::builder()
        .backlog_limit(1 << 20)
        .build(&fixture.store)
        .unwrap();
    let wire = fixture.connect();
    let dispatch = |number| {
        let round = wire.round(number).place(FIRST, wire.link.host(), [7]);
        wire.dispatch(&one_stage(b"plan"), round.params(&vec![0; 400_000]).queue())
    };

    let queries = [0, 1, 2].map(dispatch);
    fixture.settle(&wire);
    let [None, None, Some(refusal)] = queries.each_ref().map(Query::error) else {
        panic!("only the third was to be refused");
    };
    assert_eq!(refusal.kind(), ErrorKind::Busy);
    assert!(
        refusal
            .to_string()
            .contains("raise the writer's backlog limit"),
        "{refusal}"
    );
    assert!(fixture.service.stats().backlog_bytes <= 1 << 20);
}

#[test]
fn ten_thousand_stages_that_are_ready_at_once_run_in_a_small_store() {
    let mut fixture = Fixture::new(Store::options().size(8 << 20).max_overflow(0));
    let wire = fixture.connect();
    let mut inboxes = [0, 1, 2, 3].map(|id| fixture.store.inbox(id).unwrap());

    let mut plan = Plan::builder();
    let mut round = wire.round(1).staged().queue();
    for number in 0..10_000 {
        round = round.place(
            plan.stage("a stage").unwrap(),
            wire.link.host(),
            [number % 4],
        );
    }
    let query = wire.dispatch(&plan.build().unwrap(), round);
    assert_eq!(
        run_all(&mut fixture, &wire, &mut inboxes, vec![query]).len(),
        10_000
    );
}

#[test]
fn a_stage_may_have_more_tasks_than_the_store_has_slots() {
    let mut fixture = Fixture::new(Store::options().size(4 << 20).slots(4));
    let wire = fixture.connect();
    let mut inboxes = [0, 1].map(|id| fixture.store.inbox(id).unwrap());

    let round = wire
        .round(1)
        .place(FIRST, wire.link.host(), [0, 1].repeat(10))
        .place_on_any(FIRST, wire.link.host(), [0, 1], 2000);
    let query = wire.dispatch(&one_stage(b"plan"), round);
    assert_eq!(
        run_all(&mut fixture, &wire, &mut inboxes, vec![query]).len(),
        2020
    );
    fixture.assert_empty(&wire);
}

#[test]
fn a_later_group_that_cannot_start_fails_before_the_first_runs() {
    let mut fixture = Fixture::small();
    let wire = fixture.connect();
    let mut inbox = fixture.store.inbox(0).unwrap();

    let host = wire.link.host();
    let round = wire
        .round(1)
        .place(FIRST, host, [0])
        .place(StageId(1), host, [0, 0]);
    let query = wire.dispatch(&chain(2, Edge::Materialized), round.staged());
    fixture.settle(&wire);

    let error = query.wait().unwrap_err();
    assert_eq!(
        (error.kind(), error.stage()),
        (ErrorKind::Busy, Some(StageId(1)))
    );
    assert!(inbox.try_next().unwrap().is_none());
}

#[test]
fn a_long_cycle_gives_a_short_error() {
    let wire = Fixture::small().connect();
    let count = 20_000;

    let mut plan = Plan::builder();
    let mut round = wire.round(1).staged();
    for number in 0..count {
        let stage = plan.stage("").unwrap();
        plan.edge(stage, StageId((number + 1) % count), Edge::Materialized);
        round = round.place(stage, wire.link.host(), [0]);
    }

    let error = wire
        .coordinator
        .dispatch(&plan.build().unwrap(), round, LONG)
        .unwrap_err();
    assert_eq!(
        error.to_string(),
        "stages 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11 and 19988 more wait for each other through \
         materialized edges; make one of those streaming"
    );
}

#[test]
fn a_query_that_could_never_fit_the_backlog_is_not_told_to_try_again() {
    let mut fixture = Fixture::small();
    fixture.service = Service::builder()
        .backlog_limit(256 << 10)
        .build(&fixture.store)
        .unwrap();
    let wire = fixture.connect();

    let round = wire
        .round(1)
        .place_on_any(FIRST, wire.link.host(), [7], 5000);
    let query = wire.dispatch(&one_stage(b"plan"), round);
    fixture.settle(&wire);
    assert_eq!(query.wait().unwrap_err().kind(), ErrorKind::TooLarge);
}
