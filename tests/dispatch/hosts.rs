//! Who a host's writer is, and hosts that come and go.

use plancast::{HostState, ServiceBuilder};

use super::*;

/// Ends the connection, and has the link lead to a new writer.
fn reconnect(fixture: &mut Fixture, wire: &mut Wire, writer: ServiceBuilder) {
    wire.link.reset("it restarted");
    fixture.service = writer.build(&fixture.store).unwrap();
    wire.peer = fixture.service.connect();
}

/// Carries the Hello and its Welcome, and returns what the link makes of that.
fn greet(fixture: &mut Fixture, wire: &Wire) -> plancast::Result<()> {
    let mut bytes = Vec::new();
    while wire.link.transmit(&mut bytes).unwrap() != 0 {}
    // A writer that refuses the connection says why in its answer.
    let _ = fixture.service.receive(wire.peer, &bytes);

    bytes.clear();
    while fixture.service.transmit(wire.peer, &mut bytes).unwrap() != 0 {}
    wire.link.receive(&bytes)
}

#[test]
fn nothing_runs_on_a_writer_with_another_name_than_the_last() {
    let mut fixture = Fixture::small();
    let mut wire = fixture.connect();
    let plan = Plan::new("plan").unwrap();

    for (number, name) in (0..).zip(["east", "east", "west"]) {
        reconnect(&mut fixture, &mut wire, Service::builder().name(name));
        let query = wire.for_one_reader(&plan, number);

        if name == "east" {
            greet(&mut fixture, &wire).unwrap();
            fixture.settle(&wire);
            query.wait().unwrap();
            continue;
        }
        greet(&mut fixture, &wire).unwrap_err();
        let error = query.wait().unwrap_err();
        assert!(
            error
                .to_string()
                .contains(r#"is called "west", but "east" was expected"#),
            "{error}"
        );
        assert_eq!(fixture.service.stats().queries, 0);
    }
}

#[test]
fn an_expected_name_is_checked_before_the_first_query() {
    let mut fixture = Fixture::small();
    let wire = fixture.connect();
    wire.coordinator
        .expect_name(wire.link.host(), "east")
        .unwrap();

    let query = wire.for_one_reader(&Plan::new("plan").unwrap(), 1);
    greet(&mut fixture, &wire).unwrap_err();
    assert!(
        query
            .wait()
            .unwrap_err()
            .to_string()
            .contains("but \"east\" was expected")
    );
    assert_eq!(fixture.store.stat().unwrap().counters.published, 0);
}

#[test]
fn one_writer_under_two_names_is_noticed() {
    let mut fixture = Fixture::small();
    let wire = fixture.connect();
    let alias = Wire {
        coordinator: wire.coordinator.clone(),
        link: wire.coordinator.link("its alias").unwrap(),
        peer: fixture.service.connect(),
    };

    // The first time it shows in their Welcomes, and the second time it is known.
    for number in 0..2 {
        let round = wire.round(number).queue();
        let round = round
            .place(FIRST, wire.link.host(), [0])
            .place(FIRST, alias.link.host(), [1]);
        let query = wire.dispatch(&chain(1, Edge::Streaming), round);
        fixture.settle(&wire);
        fixture.settle(&alias);

        let error = query.wait().unwrap_err();
        assert!(
            error
                .to_string()
                .contains("the same writer as host the host"),
            "{error}"
        );
    }
}

#[test]
fn a_host_tells_its_address_and_state_until_it_is_forgotten() {
    let mut fixture = Fixture::small();
    let mut wire = fixture.connect();
    reconnect(
        &mut fixture,
        &mut wire,
        Service::builder().name("east").advertise("east.example:7"),
    );
    let host = wire.link.host();
    let info = || wire.coordinator.host_info(host).unwrap();

    assert_eq!(
        (&*info().address, info().state),
        ("the host", HostState::Disconnected)
    );
    assert!(info().error.unwrap().to_string().contains("it restarted"));
    let round = wire.round(1).readers(host, Keep::lease());
    let query = wire.dispatch(&Plan::new("plan").unwrap(), round);
    assert_eq!(info().state, HostState::Connecting);

    fixture.settle(&wire);
    assert_eq!(
        (info().state, info().error.is_none()),
        (HostState::Connected, true)
    );
    assert_eq!(info().name.as_deref(), Some("east"));
    assert_eq!(info().advertised.as_deref(), Some("east.example:7"));

    wire.coordinator.forget(host).unwrap();
    assert_eq!(query.wait().unwrap_err().kind(), ErrorKind::Unreachable);
    wire.coordinator
        .end_session(wire.coordinator.session(1), "bye")
        .unwrap();
    assert!(!wire.link.has_output());
    assert_eq!(
        wire.coordinator.host_info(host).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
    wire.coordinator.close(Duration::ZERO).unwrap();
}

#[cfg(feature = "net")]
#[test]
fn a_consumer_fetches_from_the_address_that_the_producers_writer_advertises() {
    let mut fixture = Fixture::small();
    let socket = fixture
        .dir
        .path()
        .join("socket")
        .to_str()
        .unwrap()
        .to_owned();
    let writer = Service::builder()
        .mailbox_dir(fixture.dir.path().join("mail"))
        .advertise(&socket);
    fixture.service = writer.build(&fixture.store).unwrap();

    // The link's own name is no address, and the round is dispatched before the Welcome.
    let wire = fixture.connect();
    let mut inbox = fixture.store.inbox(0).unwrap();
    let round = wire
        .round(1)
        .place(FIRST, wire.link.host(), [0])
        .place_in_coordinator(StageId(1));
    let query = wire.dispatch(&chain(2, Edge::Materialized), round.staged());
    fixture.settle(&wire);

    let producer = inbox.next(LONG).unwrap();
    let mut output = producer.output(StageId(1)).unwrap();
    output.write(0, b"rows").unwrap();
    output.commit().unwrap();
    producer.succeed(&[]).unwrap();
    fixture.settle(&wire);

    let server = plancast::Server::builder()
        .bind(fixture.service, &socket)
        .unwrap();
    let handle = server.handle();
    let serving = std::thread::spawn(move || server.run());

    let consumer = query.next_local(LONG).unwrap().unwrap();
    let fetcher = plancast::Fetcher::new(plancast::Credentials::new());
    let mut batches = fetcher.open(&consumer.inputs(FIRST).unwrap()[0]).unwrap();
    assert_eq!(batches.next_batch().unwrap(), Some(&b"rows"[..]));

    handle.stop();
    serving.join().unwrap().unwrap();
}

#[cfg(feature = "net")]
#[test]
fn a_malformed_advertised_address_is_refused_at_once() {
    let refusal = Service::builder()
        .advertise("east.example")
        .build(&Fixture::small().store);
    assert!(refusal.unwrap_err().to_string().contains("it has no port"));
}
