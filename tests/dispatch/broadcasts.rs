//! What a broadcast is to the engine, and what becomes of a damaged one.

use std::io::{BufWriter, Write};

use plancast::{BroadcastId, Coordinator, ErrorKind, Plan, StageId};

use crate::fixture::*;

#[derive(rkyv::Archive, rkyv::Serialize, plancast::Schema)]
struct Nations {
    names: Vec<String>,
}

#[test]
fn a_plan_keeps_its_typed_broadcast_for_workers_and_local_tasks() {
    let mut fixture = Fixture::small();
    let wire = fixture.connect();
    let mut inbox = fixture.store.inbox(0).unwrap();

    let names = vec!["ALGERIA".into(), "ARGENTINA".into()];
    let nations = wire.coordinator.broadcast(&Nations { names }).unwrap();
    let id = nations.id();
    let mut plan = Plan::builder();
    let join = plan.stage("join").unwrap();
    plan.broadcast(join, &nations);
    let plan = plan.build().unwrap();
    drop(nations);

    let round = wire.round(1).place(join, wire.link.host(), [0]);
    let query = wire.dispatch(&plan, round.place_in_coordinator(join));
    fixture.settle(&wire);

    let local = query.next_local(LONG).unwrap().unwrap();
    let payload = local.broadcast(id).unwrap().payload().unwrap();
    assert_eq!(payload.get::<Nations>().unwrap().names[1], "ARGENTINA");
    let other = local.broadcast(BroadcastId(!id.0));
    assert_eq!(other.unwrap_err().kind(), ErrorKind::NotFound);
    local.succeed(b"").unwrap();

    let task = inbox.next(LONG).unwrap();
    let view = task.broadcast(id).unwrap();
    task.succeed(b"").unwrap();
    fixture.settle(&wire);
    query.wait().unwrap();
    assert!(view.is_kept());

    drop(plan);
    fixture.settle(&wire);
    assert!(!view.is_kept());
    assert_eq!(view.get::<Nations>().unwrap().names[0], "ALGERIA");
    drop(view);
    fixture.assert_empty(&wire);
}

#[test]
fn a_broadcast_that_is_changed_on_its_way_is_never_shown() {
    let mut fixture = Fixture::small();
    let wire = fixture.connect();
    let mut inbox = fixture.store.inbox(0).unwrap();

    let value = noise(10_000, 1);
    let broadcast = wire.coordinator.broadcast(&value).unwrap();
    let round = wire.round(1).place(FIRST, wire.link.host(), [0]);
    let query = wire.dispatch(
        &chain(1, plancast::Edge::Streaming),
        round.broadcast(FIRST, &broadcast),
    );
    fixture.exchange_with(&wire, |bytes| {
        let start = bytes.windows(16).position(|it| it == &value[..16]);
        bytes[start.unwrap() + 5000] ^= 1;
    });
    fixture.settle(&wire);

    let error = query.wait().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Damaged, "{error}");
    assert!(inbox.try_next().unwrap().is_none());
    drop(broadcast);
    fixture.assert_empty(&wire);
}

#[test]
fn a_reservation_commits_only_what_was_written_exactly() {
    let coordinator = Coordinator::builder().threadless().build().unwrap();
    for len in [17, 31] {
        let mut reservation = coordinator.reserve_broadcast(18).unwrap();
        BufWriter::new(&mut reservation)
            .write_all(&vec![1; len])
            .unwrap();
        assert_eq!(
            reservation.commit().unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
    }

    let absurd = coordinator.reserve_broadcast(usize::MAX);
    assert_eq!(absurd.unwrap_err().kind(), ErrorKind::Full);
}

#[test]
fn a_host_takes_1024_broadcasts_for_a_round_and_no_more() {
    let mut fixture = Fixture::new(plancast::Store::options().size(16 << 20));
    let wire = fixture.connect();
    let mut inbox = fixture.store.inbox(0).unwrap();
    let plan = chain(1, plancast::Edge::Streaming);

    let make = |number: u32| wire.coordinator.broadcast(&number.to_le_bytes()).unwrap();
    let broadcasts = Vec::from_iter((0..1024).map(make));
    let round = wire.round(1).place(FIRST, wire.link.host(), [0]);
    let round = broadcasts
        .iter()
        .fold(round, |round, it| round.broadcast(FIRST, it));

    let one_more = round.clone().broadcast(FIRST, &make(0));
    let refused = wire.coordinator.dispatch(&plan, one_more, LONG);
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::TooLarge);

    let _query = wire.dispatch(&plan, round);
    fixture.settle(&wire);
    let task = inbox.next(LONG).unwrap();
    for (number, broadcast) in (0_u32..).zip(&broadcasts) {
        let view = task.broadcast(broadcast.id()).unwrap();
        assert_eq!(view.bytes().unwrap(), number.to_le_bytes());
    }
}

#[test]
fn a_plan_refuses_a_broadcast_for_a_stage_that_it_lacks() {
    let coordinator = Coordinator::builder().threadless().build().unwrap();
    let mut plan = Plan::builder();
    plan.stage("scan").unwrap();
    plan.broadcast(StageId(1), &coordinator.broadcast("25 nations").unwrap());
    assert_eq!(plan.build().unwrap_err().kind(), ErrorKind::InvalidInput);
}
