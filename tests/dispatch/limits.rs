//! Rounds that are refused, and stores that are short of room.

use plancast::Key;

use super::*;

#[test]
fn the_last_clone_of_a_link_takes_its_host_with_it() {
    let Wire {
        coordinator, link, ..
    } = Fixture::small().connect();
    let plan = Plan::new("plan").unwrap();
    let host = link.host();
    let clone = link.clone();
    let dispatch = |query| {
        let round = Round::new(coordinator.key(1, query, 0)).readers(host, Keep::lease());
        coordinator.dispatch(&plan, round, LONG)
    };

    drop(link);
    let query = dispatch(1).unwrap();

    drop(clone);
    let error = query.wait().unwrap_err();
    assert_eq!(
        (error.kind(), error.host()),
        (ErrorKind::Unreachable, Some("the host"))
    );

    assert_ne!(coordinator.link("the host").unwrap().host(), host);
    assert_refused(dispatch(2), "link has been released");

    drop(plan);
    coordinator
        .end_session(coordinator.session(1), "bye")
        .unwrap();
    coordinator.close(Duration::ZERO).unwrap();
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: plancast::Result<T>, words: &str) {
    let error = result.unwrap_err();
    assert!(
        error.kind() == ErrorKind::InvalidInput && error.to_string().contains(words),
        "{error:?}"
    );
}

#[test]
fn a_round_or_a_stage_with_nothing_to_run_is_refused() {
    let wire = Fixture::small().connect();
    let plan = chain(2, Edge::Streaming);
    let other = wire.coordinator.link("other").unwrap();

    let dispatch = |round| wire.coordinator.dispatch(&plan, round, LONG);
    assert_refused(dispatch(wire.round(1)), "the round is empty");

    let round =
        wire.round(1)
            .place(FIRST, wire.link.host(), [0])
            .place(StageId(1), wire.link.host(), []);
    assert_refused(dispatch(round.clone()), "stage 1 on no worker");
    assert!(dispatch(round.place(StageId(1), other.host(), [0])).is_ok());
}

#[test]
fn more_tasks_than_slots_are_refused_as_tasks() {
    let mut fixture = Fixture::new(Store::options().size(4 << 20).slots(4));
    let wire = fixture.connect();

    let round = wire.round(1).queue().place(FIRST, wire.link.host(), 0..5);
    let query = wire.dispatch(&chain(1, Edge::Streaming), round);
    fixture.settle(&wire);
    assert_refused(
        query.wait(),
        "5 tasks start together on this host, but its store has slots for 4",
    );
}

#[test]
fn a_deadline_blames_a_wait_for_room_only_while_it_lasts() {
    for (is_freed, blamed) in [
        (false, "waited for room"),
        (true, "waited for task 0 of stage 0"),
    ] {
        let mut fixture = Fixture::new(Store::options().size(4 << 20).max_overflow(0));
        let wire = fixture.connect();
        let writer = fixture.store.writer().unwrap();
        let key = Key::new(9, 9, 0);
        writer
            .publish(key, &vec![0; 2 << 20], Keep::lease(), LONG)
            .unwrap();

        let _inbox = fixture.store.inbox(0).unwrap();
        let round = wire
            .round(1)
            .place(FIRST, wire.link.host(), [0])
            .params(&vec![0; 1 << 20]);
        let query = wire.dispatch(&chain(1, Edge::Streaming), round.queue().wait_for_space());
        fixture.settle(&wire);

        if is_freed {
            writer.end_lease(key).unwrap();
            fixture.settle(&wire);
        }

        query.set_deadline(Duration::ZERO);
        let error = query.wait().unwrap_err();
        assert!(
            error.host() == Some("the host") && error.to_string().contains(blamed),
            "{error}"
        );
    }
}

/// Sends `plan` to one reader, which leaves it idle in the store.
fn prepare(fixture: &mut Fixture, wire: &Wire, plan: &Plan, query: u64) -> plancast::Result<()> {
    let query = wire.for_one_reader(plan, query);
    let key = query.key();
    fixture.settle(wire);
    query.wait()?;
    fixture.settle(wire);
    fixture.store.reader()?.wait(key, LONG).map(drop)
}

#[test]
fn only_plans_that_make_room_for_a_larger_one_are_evicted() {
    let mut fixture = Fixture::new(Store::options().size(4 << 20).max_overflow(8 << 20));
    let wire = fixture.connect();
    let plans = [100, 5 << 20, 6 << 20, 9 << 20].map(|len| Plan::new(&vec![0; len]).unwrap());

    let mut fitted = Vec::new();
    for (query, plan) in (0..).zip(&plans) {
        fitted.push(prepare(&mut fixture, &wire, plan, query).is_ok());
    }
    assert_eq!(fitted, [true, true, true, false]);

    // The small plan was not evicted, so it is not sent again.
    prepare(&mut fixture, &wire, &plans[0], 4).unwrap();
    assert_eq!(fixture.service.stats().plans_received, 3);
}

#[test]
fn a_plan_for_the_overflow_evicts_one_from_the_arena_for_its_entry() {
    let mut fixture = Fixture::new(Store::options().size(4 << 20).entries(3));
    let wire = fixture.connect();
    let plans = [100, 200, 5 << 20].map(|len| Plan::new(&vec![0; len]).unwrap());
    for (query, plan) in (0..).zip(&plans[..2]) {
        prepare(&mut fixture, &wire, plan, query).unwrap();
    }

    let writer = fixture.store.writer().unwrap();
    writer
        .publish(Key::new(9, 9, 0), "the last entry", Keep::lease(), LONG)
        .unwrap();
    prepare(&mut fixture, &wire, &plans[2], 2).unwrap();
}

#[test]
fn a_stage_of_too_many_tasks_is_refused_without_placing_them() {
    let wire = Fixture::small().connect();
    let round = wire
        .round(1)
        .place_on_any(FIRST, wire.link.host(), [0], u32::MAX);
    let refusal = wire
        .coordinator
        .dispatch(&chain(1, Edge::Streaming), round, LONG);
    assert_eq!(refusal.unwrap_err().kind(), ErrorKind::TooLarge);
}
