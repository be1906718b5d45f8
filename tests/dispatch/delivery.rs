//! Plans and tasks on their way to a host, and outcomes on their way back.

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::*;

#[test]
fn plans_of_every_size_arrive_whole_and_go_with_their_last_reader() {
    let mut fixture = Fixture::small();
    let wire = fixture.connect();
    let cases = [
        Vec::new(),
        noise(100, 1),
        noise(65_536 - 112, 2),
        noise(300_000, 3),
        vec![7; 9_000_000],
    ];

    for (query, bytes) in (0..).zip(cases) {
        let query = wire.for_one_reader(&Plan::new(&bytes).unwrap(), query);
        let key = query.key();
        fixture.settle(&wire);
        query.wait().unwrap();
        fixture.settle(&wire);
        assert!(
            fixture
                .store
                .reader()
                .unwrap()
                .wait(key, LONG)
                .unwrap()
                .bytes()
                .unwrap()
                == bytes
        );
        assert_eq!(fixture.store.stat().unwrap().used_bytes, 0);
    }

    let stats = wire.coordinator.stats();
    assert!(
        stats.plan_transfers == 5 && stats.bytes_sent < 1_000_000,
        "{stats:?}"
    );
}

#[test]
fn a_small_plan_overtakes_a_huge_one() {
    let mut fixture = Fixture::small();
    let wire = fixture.connect();

    let huge = wire.for_one_reader(&Plan::new(&noise(8 << 20, 1)).unwrap(), 1);
    for _ in 0..3 {
        assert!(fixture.exchange(&wire));
    }
    let small = wire.for_one_reader(&Plan::new("small").unwrap(), 2);
    assert!(fixture.exchange(&wire));
    assert!(small.wait_done(Duration::ZERO).unwrap() && !huge.wait_done(Duration::ZERO).unwrap());

    drop((small, huge));
    fixture.assert_empty(&wire);
    assert!(
        wire.coordinator.stats().bytes_sent < 2 << 20,
        "the cancelled plan was still sent"
    );
}

#[test]
fn two_coordinators_sending_one_plan_merge_and_either_may_leave() {
    for first_leaves in [false, true] {
        let mut fixture = Fixture::small();
        let first = fixture.connect();
        let second = fixture.connect();
        let bytes = noise(2 << 20, 1);

        let early = first.for_one_reader(&Plan::new(&bytes).unwrap(), 1);
        for _ in 0..3 {
            assert!(fixture.exchange(&first));
        }

        let late = second.for_one_reader(&Plan::new(&bytes).unwrap(), 1);
        fixture.settle(&second);

        if first_leaves {
            early.cancel("enough");
        }
        fixture.settle(&first);
        fixture.settle(&second);
        assert!(
            fixture
                .store
                .reader()
                .unwrap()
                .wait(late.key(), LONG)
                .unwrap()
                .bytes()
                .unwrap()
                == bytes
        );
        assert_eq!(fixture.service.stats().plans_received, 1);
        assert_eq!(
            second.coordinator.stats().plan_transfers,
            u64::from(first_leaves)
        );
    }
}

#[test]
fn a_corrupt_plan_fails_only_its_own_query() {
    let mut fixture = Fixture::small();
    let wire = fixture.connect();

    let bad = wire.for_one_reader(&Plan::new("this one is altered").unwrap(), 1);
    let good = wire.for_one_reader(&Plan::new("this one is not").unwrap(), 2);

    fixture.exchange_with(&wire, |bytes| {
        let at = bytes
            .windows(7)
            .position(|window| window == b"altered")
            .unwrap();
        bytes[at] ^= 1;
    });

    let error = bad.wait().unwrap_err();
    assert_eq!(
        (error.kind(), error.host()),
        (ErrorKind::Damaged, Some("the host"))
    );
    assert_eq!(
        fixture
            .store
            .reader()
            .unwrap()
            .wait(good.key(), LONG)
            .unwrap()
            .bytes()
            .unwrap(),
        b"this one is not"
    );

    good.wait().unwrap();
    fixture.assert_empty(&wire);
}

#[test]
fn an_evicted_prepared_plan_is_sent_again() {
    let mut fixture = Fixture::small();
    let wire = fixture.connect();
    let plans = [1, 2].map(|seed| Plan::new(&noise(2 << 20, seed)).unwrap());

    for (query, (which, transfers)) in (0..).zip([(0, 1), (0, 1), (1, 2), (1, 2), (0, 3)]) {
        let query = wire.for_one_reader(&plans[which], query);
        fixture.settle(&wire);
        let view = fixture
            .store
            .reader()
            .unwrap()
            .wait(query.key(), LONG)
            .unwrap();
        assert!(view.bytes().unwrap() == plans[which].view().common().unwrap().bytes());

        query.wait().unwrap();
        assert_eq!(wire.coordinator.stats().plan_transfers, transfers);
    }

    drop(plans);
    fixture.assert_empty(&wire);
}

#[test]
fn a_duplicate_key_leaves_the_first_round_alone() {
    let mut fixture = Fixture::small();
    let wire = fixture.connect();

    let first = wire.for_one_reader(&Plan::new("first").unwrap(), 1);
    let second = wire.for_one_reader(&Plan::new("second").unwrap(), 1);
    fixture.settle(&wire);
    assert_eq!(second.wait().unwrap_err().kind(), ErrorKind::AlreadyExists);
    assert_eq!(
        fixture
            .store
            .reader()
            .unwrap()
            .wait(first.key(), LONG)
            .unwrap()
            .bytes()
            .unwrap(),
        b"first"
    );
}

#[test]
fn a_real_cause_replaces_the_consequence_that_came_before_it() {
    let mut fixture = Fixture::small();
    let wire = fixture.connect();
    let mut inboxes = [0, 1, 2].map(|id| fixture.store.inbox(id).unwrap());
    let query = wire.dispatch(
        &chain(1, Edge::Streaming),
        wire.round(1).place(FIRST, wire.link.host(), 0..3),
    );
    fixture.settle(&wire);

    let [a, b, c] = inboxes.each_mut().map(|inbox| inbox.next(LONG).unwrap());
    a.fail(Failure::new(1, "my peer hung up").consequence())
        .unwrap();
    b.fail(Failure::new(22012, "division by zero").with_data(&[9; 5000]))
        .unwrap();
    fixture.settle(&wire);

    let error = query.wait().unwrap_err();
    assert_eq!(
        error
            .failure()
            .map(|failure| (failure.code(), failure.data())),
        Some((22012, &[9; 5000][..]))
    );
    assert!(
        c.should_stop()
            && c.check()
                .unwrap_err()
                .to_string()
                .contains("division by zero")
    );

    drop(c);
    fixture.assert_empty(&wire);
}

#[test]
fn a_staged_round_hands_mailboxes_from_group_to_group_and_ends_in_the_coordinator() {
    let mut fixture = Fixture::small();
    let wire = fixture.connect();
    let stages = [0, 1, 2].map(StageId);
    let host = wire.link.host();
    let mut inbox = fixture.store.inbox(5).unwrap();

    let round = wire
        .round(1)
        .place(stages[0], host, [5])
        .place(stages[1], host, [5])
        .place_in_coordinator(stages[2]);
    let query = wire.dispatch(
        &chain(3, Edge::Materialized),
        round.staged().params("p").task_params(stages[1], 0, "mine"),
    );

    for step in 0..2 {
        assert_eq!(
            query.next_local(Duration::ZERO).unwrap_err().kind(),
            ErrorKind::TimedOut
        );

        fixture.settle(&wire);
        let task = inbox.next(LONG).unwrap();
        assert_eq!(
            (task.stage_id(), task.params().unwrap().bytes()),
            (stages[step], &b"p"[..])
        );

        if step == 1 {
            assert_eq!(task.task_params().unwrap().bytes(), b"mine");

            let mut batches = task.inputs(stages[0]).unwrap()[0].open_local().unwrap();
            assert_eq!(batches.next_batch().unwrap(), Some(&b"stage 0"[..]));
            assert_eq!(batches.next_batch().unwrap(), None);
        }

        let mut output = task.output(stages[step + 1]).unwrap();
        output.write(0, task.payload().unwrap().bytes()).unwrap();
        output.commit().unwrap();
        task.succeed(&[step as u8]).unwrap();
    }
    fixture.settle(&wire);
    let local = query.next_local(LONG).unwrap().unwrap();
    assert_eq!(local.inputs(stages[1]).unwrap().len(), 1);

    local.succeed(&[2]).unwrap();

    let outcomes = query.wait().unwrap();
    assert_eq!(
        Vec::from_iter(outcomes.tasks.iter().map(|task| task.data[0])),
        [0, 1, 2]
    );
    assert_eq!(
        (
            outcomes.groups.len(),
            wire.coordinator.stats().plan_transfers
        ),
        (3, 1)
    );

    fixture.assert_empty(&wire);
    assert!(
        fixture
            .spool()
            .read_dir()
            .unwrap()
            .all(|file| !file.unwrap().path().is_dir())
    );
}

#[test]
fn a_task_is_never_queued_behind_one_that_it_streams_to() {
    let wire = Fixture::small().connect();
    let host = wire.link.host();
    let round = || {
        wire.round(1)
            .queue()
            .place(FIRST, host, [4])
            .place(StageId(1), host, [4])
    };

    let error = wire
        .coordinator
        .dispatch(&chain(2, Edge::Streaming), round(), LONG)
        .unwrap_err();
    assert!(
        error
            .to_string()
            .contains("worker 4 has a task of stage 0 and one of stage 1"),
        "{error}"
    );
    assert!(
        wire.coordinator
            .dispatch(&chain(2, Edge::Materialized), round().staged(), LONG)
            .is_ok()
    );
}

#[test]
fn successes_ring_the_writer_only_when_their_group_can_end() {
    let mut fixture = Fixture::small();
    let wire = fixture.connect();
    let mut inboxes = Vec::from_iter((0..40).map(|id| fixture.store.inbox(id).unwrap()));
    let query = wire.dispatch(
        &chain(1, Edge::Streaming),
        wire.round(1).place(FIRST, wire.link.host(), 0..40),
    );
    fixture.settle(&wire);

    for (done, inbox) in (1..).zip(&mut inboxes) {
        inbox.next(LONG).unwrap().succeed(&[]).unwrap();
        let bell = PollFd::new(fixture.service.doorbell(), PollFlags::IN);
        assert_eq!(
            poll(&mut [bell], Some(&Timespec::default())).unwrap() == 1,
            done == 40
        );
    }

    fixture.settle(&wire);
    assert_eq!(query.wait().unwrap().tasks.len(), 40);
}

#[cfg(feature = "net")]
#[test]
fn a_server_takes_a_links_query_through_its_service() {
    let mut fixture = Fixture::small();
    let wire = fixture.connect();
    let socket = fixture.dir.path().join("socket");
    let mut server = plancast::Server::builder()
        .bind(fixture.service, socket.to_str().unwrap())
        .unwrap();

    let mut inbox = fixture.store.inbox(0).unwrap();
    let round = wire.round(1).place(FIRST, wire.link.host(), [0]);
    let query = wire.dispatch(&chain(1, Edge::Streaming), round);

    let mut to_service = Vec::new();
    let mut to_coordinator = Vec::new();
    assert!(wire.link.has_output());

    while wire.link.transmit(&mut to_service).unwrap() != 0 {}
    assert!(!wire.link.has_output());

    server
        .service_mut()
        .receive(wire.peer, &to_service)
        .unwrap();
    assert_eq!(server.timeout(), Duration::ZERO);
    assert!(server.step(LONG).unwrap());
    assert!(
        server.service_mut().has_output(wire.peer),
        "it has its greeting to send"
    );

    // On a busy machine, a step can have become due by the time that it is asked for.
    let mut can_wait = false;
    for _ in 0..100 {
        server.step(Duration::ZERO).unwrap();
        can_wait = server.service_mut().has_output(wire.peer) && server.timeout() != Duration::ZERO;
        if can_wait {
            break;
        }
    }
    assert!(can_wait, "looking at the service is no reason to spin");

    let is_readable = |server: &plancast::Server| {
        poll(
            &mut [PollFd::new(server, PollFlags::IN)],
            Some(&Timespec::default()),
        ) == Ok(1)
    };
    assert!(!is_readable(&server));

    inbox.next(LONG).unwrap().succeed(b"rows").unwrap();
    assert!(is_readable(&server));
    assert!(server.step(Duration::ZERO).unwrap());

    while server
        .service_mut()
        .transmit(wire.peer, &mut to_coordinator)
        .unwrap()
        != 0
    {}
    wire.link.receive(&to_coordinator).unwrap();
    assert!(query.wait_done(Duration::ZERO).unwrap());
    assert_eq!(query.wait().unwrap().tasks[0].data, b"rows");
}
