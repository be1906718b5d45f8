//! Peers that know more, or less, than this build. Real older ones are in `scripts/test-releases`.

use super::*;

fn control(message: &[u8]) -> Vec<u8> {
    let len = (message.len() as u32).to_le_bytes();
    [&b"PCF\0"[..], &len, &[0; 12], message].concat()
}

/// A Welcome for version 1, with no features.
const OLD_WELCOME: [u8; 2] = [0x48, 1];
/// Field 1,000, with three bytes.
const UNKNOWN_FIELD: [u8; 6] = [0xc2, 0x3e, 3, 1, 2, 3];

/// Adds a field to every control message, and a message after it, that no release has.
fn add_unknowns(mut bytes: &[u8]) -> Vec<u8> {
    let mut newer = Vec::new();
    while !bytes.is_empty() {
        let len = u32::from_le_bytes(bytes[4..8].try_into().unwrap()) as usize;
        let (frame, rest) = bytes.split_at(20 + len);
        bytes = rest;

        if frame[3] == 0 {
            newer.extend(control(&[&frame[20..], &UNKNOWN_FIELD].concat()));
            newer.extend(control(&UNKNOWN_FIELD));
        } else {
            newer.extend(frame);
        }
    }
    newer
}

fn pending(link: &Link) -> Vec<u8> {
    let mut bytes = Vec::new();
    while link.transmit(&mut bytes).unwrap() != 0 {}
    bytes
}

fn contains(bytes: &[u8], text: &str) -> bool {
    bytes
        .windows(text.len())
        .any(|window| window == text.as_bytes())
}

#[test]
fn unknown_fields_and_messages_are_passed_over_by_both_ends() {
    let mut fixture = Fixture::small();
    let wire = fixture.connect();
    let mut inbox = fixture.store.inbox(0).unwrap();
    let round = wire
        .round(1)
        .place(FIRST, wire.link.host(), [0])
        .params("p");
    let query = wire.dispatch(&chain(1, Edge::Streaming), round);

    fixture
        .service
        .receive(wire.peer, &add_unknowns(&pending(&wire.link)))
        .unwrap();
    let task = inbox.next(LONG).unwrap();
    assert_eq!(task.params().unwrap().bytes(), b"p");
    task.succeed(b"rows").unwrap();

    let mut answer = Vec::new();
    fixture.service.step().unwrap();
    while fixture.service.transmit(wire.peer, &mut answer).unwrap() != 0 {}
    wire.link.receive(&add_unknowns(&answer)).unwrap();
    assert_eq!(query.wait().unwrap().tasks[0].data, b"rows");
}

#[test]
fn a_query_that_needs_more_than_its_writer_has_fails_alone_and_by_name() {
    type Need = fn(Round, &Wire) -> Round;
    let needs: [(Need, &str); 3] = [
        (
            |round, wire| round.place_on_any(FIRST, wire.link.host(), [1], 1),
            "any free worker",
        ),
        (|round, _| round.attempts(2), "run a task again"),
        (
            |round, _| round.absent_worker_timeout(LONG),
            "an absent worker",
        ),
    ];

    for (need, words) in needs {
        let wire = Fixture::small().connect();
        let plan = chain(1, Edge::Streaming);
        let round = |number, params| {
            wire.round(number)
                .place(FIRST, wire.link.host(), [0])
                .params(params)
        };

        let early = wire.dispatch(&plan, need(round(1, "needy"), &wire));
        let plain = wire.dispatch(&plan, round(2, "plain"));

        // The second must not overtake the first, which waits for the Welcome.
        let greeting = pending(&wire.link);
        assert!(!contains(&greeting, "needy") && !contains(&greeting, "plain"));

        wire.link.receive(&control(&OLD_WELCOME)).unwrap();
        let late = wire.dispatch(&plan, need(round(3, "needy"), &wire));
        let sent = pending(&wire.link);
        assert!(!contains(&sent, "needy") && contains(&sent, "plain"));

        assert!(plain.error().is_none());
        for query in [early, late] {
            let error = query.wait().unwrap_err();
            assert_eq!(
                (error.kind(), error.host()),
                (ErrorKind::Unsupported, Some("the host"))
            );
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}

#[test]
fn a_start_with_too_many_tasks_is_refused_before_they_are_decoded() {
    let mut fixture = Fixture::small();
    let peer = fixture.service.connect();
    fixture
        .service
        .receive(peer, &control(&[0x0a, 4, 0x08, 1, 0x10, 1]))
        .unwrap();

    // Field 2, of 2^21 bytes, all of them empty tasks.
    let start = [&[0x12, 0x80, 0x80, 0x80, 1][..], &[0x1a, 0].repeat(1 << 20)].concat();
    let error = fixture.service.receive(peer, &control(&start)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Protocol);
    assert!(
        error.to_string().contains("more than 131072 tasks"),
        "{error}"
    );
}

#[test]
fn a_prepared_query_takes_one_message_each_way() {
    let mut fixture = Fixture::small();
    let wire = fixture.connect();
    let mut inbox = fixture.store.inbox(0).unwrap();
    let plan = chain(1, Edge::Streaming);

    for number in 0..2 {
        let query = wire.dispatch(
            &plan,
            wire.round(number).place(FIRST, wire.link.host(), [0]),
        );
        fixture.settle(&wire);
        inbox.next(LONG).unwrap().succeed(&[]).unwrap();
        assert!(fixture.exchange(&wire));

        query.wait().unwrap();
        assert!(!wire.link.has_output(), "it sent a Stop");
        assert_eq!(fixture.service.stats().queries, 0);
    }
}

#[test]
fn a_host_that_has_done_its_part_still_hears_why_the_query_failed() {
    let mut fixture = Fixture::small();
    let wire = fixture.connect();
    let mut inbox = fixture.store.inbox(0).unwrap();
    let round = wire
        .round(1)
        .place(FIRST, wire.link.host(), [0])
        .place_in_coordinator(StageId(1));
    let query = wire.dispatch(&chain(2, Edge::Streaming), round);

    fixture.settle(&wire);
    inbox.next(LONG).unwrap().succeed(&[]).unwrap();
    fixture.settle(&wire);
    query.cancel("the client went away");
    fixture.settle(&wire);

    let error = fixture
        .store
        .reader()
        .unwrap()
        .try_view(query.key())
        .unwrap_err();
    assert!(
        error.to_string().contains("the client went away"),
        "{error}"
    );
}
