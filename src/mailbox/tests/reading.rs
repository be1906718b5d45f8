//! Consumers read their inputs, from hosts that may be slow or fail.

use super::*;

#[test]
fn a_task_reads_its_share_of_kept_outputs_with_each_broadcast_once() {
    let mut shuffle = Shuffle::new(2);
    for host in [0, 0, 1, 1] {
        shuffle.produce(host, |producer, output| {
            output.write(7, b"seven").unwrap();
            output.write(5, b"five").unwrap();
            output.broadcast(&[producer as u8]).unwrap();
            output.write(8, b"eight").unwrap();
        });
    }

    let partitions = shuffle.partitions(1..3, 5..8);
    let describe = |it: &Partition| {
        let place = (it.producer(), it.number(), it.is_local());
        (
            place,
            it.size(),
            it.batch_count(),
            read(it).unwrap().concat(),
        )
    };
    assert_eq!(
        partitions.iter().map(describe).collect::<Vec<_>>(),
        [
            ((1, 5, true), 5, 2, b"\x01five".to_vec()),
            ((1, 6, true), 0, 0, Vec::new()),
            ((1, 7, true), 5, 1, b"seven".to_vec()),
            ((2, 5, false), 5, 2, b"\x02five".to_vec()),
            ((2, 6, true), 0, 0, Vec::new()),
            ((2, 7, false), 5, 1, b"seven".to_vec()),
        ]
    );
}

#[test]
fn small_partitions_arrive_with_the_first_and_empty_ones_need_no_host() {
    let mut shuffle = Shuffle::new(2);
    for producer in 0..200 {
        shuffle.produce_batches(1, producer % 2, 100);
    }
    let partitions = shuffle.partitions(0..200, 0..1);
    assert!(read(&partitions[0]).unwrap().is_empty());
    assert_eq!(shuffle.hosts[1].connections(), 0);

    // The last to be answered, as the requests wrap around.
    read(&partitions[101]).unwrap();
    read(&partitions[99]).unwrap();
    shuffle.hosts[1].stop();
    for partition in partitions
        .iter()
        .filter(|it| ![99, 101].contains(&it.producer()))
    {
        let expected = (0..partition.producer() % 2).map(|n| batch(partition.producer(), n, 100));
        assert_eq!(read(partition).unwrap(), expected.collect::<Vec<_>>());
    }
    assert_eq!(
        read(&partitions[99]).unwrap_err().kind(),
        ErrorKind::Unreachable
    );
}

#[test]
fn threads_and_paused_readers_share_one_connection() {
    let mut shuffle = Shuffle::new(2);
    for _ in 0..6 {
        shuffle.produce_batches(1, 30, 70_000);
    }
    let partitions: Vec<_> = shuffle.input().partitions().collect();
    let mut paused = fetcher()
        .spawner(Pool::new(1))
        .open(&partitions[0])
        .unwrap();
    paused.next_batch().unwrap();

    thread::scope(|scope| {
        for partition in &partitions {
            scope.spawn(move || {
                let expected = (0..30).map(|number| batch(partition.producer(), number, 70_000));
                assert!(expected.eq(read(partition).unwrap()));
            });
        }
    });
    assert!(paused.next_batch().unwrap() == Some(&batch(0, 1, 70_000)[..]));
    assert_eq!(shuffle.hosts[1].connections(), 1);
}

#[test]
fn a_stream_goes_on_when_its_writer_closes_the_connection() {
    let mut shuffle = Shuffle::new(2);
    shuffle.produce_batches(1, 60, 100_000);
    let host = &shuffle.hosts[1];

    let mut batches = fetcher().read(&shuffle.input()).unwrap();
    for number in 0..60 {
        if number % 12 == 11 {
            host.shared.first_open.store(host.connections(), Relaxed);
        }
        let found = batches.next_batch().unwrap().unwrap();
        assert!(found.bytes == batch(0, number, 100_000));
    }
    assert!(host.connections() > 1);
}

#[test]
fn a_whole_input_comes_in_order_of_producer_however_its_hosts_answer() {
    let mut shuffle = Shuffle::new(3);
    for host in [1, 2, 0, 1, 2, 0] {
        shuffle.produce_batches(host, 20, 30_000);
    }

    for fetcher in [fetcher(), fetcher().spawner(Pool::new(1))] {
        shuffle.hosts[1].pause();
        shuffle.hosts[2].pause();
        shuffle.hosts[2].shared.is_paused.store(false, Relaxed);
        let connections = shuffle.hosts[2].connections();

        // The second host is asked while the first is waited for.
        let input = shuffle.input();
        let mut batches = fetcher.read(&input).unwrap();
        loop {
            let waited = batches.next_batch_until(Duration::from_millis(5));
            assert_eq!(waited.unwrap_err().kind(), ErrorKind::TimedOut);
            if connections > 0 || shuffle.hosts[2].connections() > 0 {
                break;
            }
        }

        shuffle.hosts[1].shared.is_paused.store(false, Relaxed);
        let kept = Vec::from_iter(std::iter::from_fn(|| batches.next_owned().unwrap()));
        assert!(input.0.context.end().error.is_none());
        drop((batches, input));

        assert_eq!(kept.len(), 120);
        for (n, found) in (0..).zip(kept) {
            assert_eq!((found.producer(), found.as_ptr().addr() % 64), (n / 20, 0));
            assert!(*found == batch(n / 20, n % 20, 30_000));
        }
    }
}

#[test]
fn each_task_goes_round_the_producers_from_one_of_its_own() {
    let mut shuffle = Shuffle::new(2);
    for host in [0, 1, 1, 0] {
        shuffle.produce(host, |_, output| {
            output.write(0, b"own").unwrap();
            output.broadcast(b"for all").unwrap();
        });
    }

    for (consumer, first) in [(0, 0), (1, 2), (2, 0), (3, 3), (4, 1)] {
        shuffle.consumer = consumer;
        let mut batches = fetcher().read(&shuffle.input()).unwrap();
        for producer in (0..4).cycle().skip(first).take(4) {
            for bytes in [&b"for all"[..], b"own"] {
                let found = batches.next_batch().unwrap().unwrap();
                assert_eq!((found.producer, found.bytes), (producer, bytes));
            }
        }
        assert!(batches.next_batch().unwrap().is_none());
    }
}

#[test]
fn a_reading_that_is_left_after_a_timeout_costs_the_task_its_success() {
    let mut shuffle = Shuffle::new(2);
    shuffle.produce_batches(1, 1, 10);
    shuffle.hosts[1].pause();
    let input = shuffle.input();
    let mut batches = fetcher().read(&input).unwrap();
    assert!(batches.next_batch_until(Duration::ZERO).is_err());
    drop(batches);

    let tally = input.0.context.end();
    assert_eq!(tally.error.unwrap().kind(), ErrorKind::TimedOut);
    assert_eq!(tally.unreadable, None);
}

#[test]
fn a_deadline_holds_for_a_read_that_a_dropped_future_has_left_behind() {
    for has_started in [false, true] {
        let mut shuffle = Shuffle::new(2);
        shuffle.produce_batches(1, 1, 10);
        shuffle.hosts[1].pause();
        let input = shuffle.input();
        let mut batches = fetcher().read(&input).unwrap();

        let (hold, held) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let holder = move |read| hold.send(read).unwrap();
        let context = &mut Context::from_waker(Waker::noop());
        assert!(
            pin!(batches.next_batch_async(&holder))
                .poll(context)
                .is_pending()
        );
        if has_started {
            thread::spawn(held.recv().unwrap());
            while shuffle.hosts[1].connections() == 0 {
                thread::yield_now();
            }
        }

        let waited = batches.next_batch_until(Duration::from_millis(5));
        assert_eq!(waited.unwrap_err().kind(), ErrorKind::TimedOut);
        shuffle.hosts[1].shared.is_paused.store(false, Relaxed);
        assert!(batches.next_batch().unwrap().unwrap().bytes == batch(0, 0, 10));
        assert!(input.0.context.end().error.is_none());
    }
}

#[test]
fn no_refusal_passes_for_the_end_of_the_query_or_for_a_timeout() {
    for (kind, is_accepted) in [
        (ErrorKind::NotFound, true),
        (ErrorKind::Finished, false),
        (ErrorKind::Forked, false),
        (ErrorKind::TimedOut, false),
    ] {
        let mut reply = Vec::new();
        protocol::encode_refusal(&crate::Error::new(kind, "no"), &mut reply);
        let header = protocol::ReplyHeader::decode(*reply.first_chunk().unwrap(), 100);
        let found = header.map(|it| it.refusal).map_err(|error| error.kind());
        assert_eq!(
            found,
            is_accepted.then_some(Some(kind)).ok_or(ErrorKind::Protocol)
        );
    }
}

#[test]
fn a_loopback_address_that_fails_is_named_as_the_likely_cause() {
    let mut shuffle = Shuffle::new(2);
    shuffle.produce_batches(1, 1, 10);

    // The port stays this test's own, and nothing listens there.
    let unused = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    unused
        .bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into())
        .unwrap();
    let address = unused.local_addr().unwrap().as_socket().unwrap();
    shuffle.sources[1].address = address.to_string();

    let fetcher = Fetcher::new(Credentials::new().token(&[b'7'; 32]).unwrap());
    let error = fetcher
        .read(&shuffle.input())
        .unwrap()
        .next_batch()
        .unwrap_err();
    let cause = format!("the address {address} leads to the consumer's own machine");
    assert_eq!(error.kind(), ErrorKind::Unreachable);
    assert!(error.to_string().contains(&cause), "{error}");
}

#[test]
fn an_input_that_cannot_be_read_names_its_output_and_the_connection_stays() {
    let mut shuffle = Shuffle::new(2);
    for host in [0, 1, 1, 1, 1] {
        shuffle.produce_batches(host, 1, 10);
    }
    fs::remove_file(shuffle.hosts[0].dir().join("0-0-1-0.mailbox")).unwrap();
    fs::remove_file(shuffle.hosts[1].dir().join("0-1-1-0.mailbox")).unwrap();
    shuffle.sources.extend(vec![shuffle.sources[1].clone(); 2]);
    (shuffle.sources[2].ticket, shuffle.pieces[2].source) = (7, 2);
    (shuffle.sources[3].writer, shuffle.pieces[3].source) = (7, 3);

    for (producer, kind, words, ticket, is_whole_host) in [
        (0, ErrorKind::NotFound, "task 0", TICKET, false),
        (1, ErrorKind::NotFound, "task 1", TICKET, false),
        (2, ErrorKind::Unreachable, "is gone", 7, true),
        (3, ErrorKind::Unreachable, "another writer", TICKET, true),
    ] {
        let partition = shuffle.partitions(producer..producer + 1, 0..1).remove(0);
        let error = read(&partition).unwrap_err();
        assert_eq!(error.kind(), kind);
        assert!(error.to_string().contains(words), "{error}");

        let expected = Unreadable {
            stage: FROM.0,
            producer,
            ticket,
            attempt: 0,
            is_whole_host,
        };
        assert_eq!(partition.input.context.end().unreadable, Some(expected));
    }
    let last = shuffle.partitions(4..5, 0..1).remove(0);
    assert_eq!(read(&last).unwrap(), [batch(4, 0, 10)]);
    assert_eq!(shuffle.hosts[1].connections(), 1);
}
