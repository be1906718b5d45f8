//! Silence: a peer that is cut off is noticed, and one that merely idles is not mistaken for it.

use shm_tests::{Namespace, Process};

use crate::prelude::*;

const PEER_TIMEOUT: Duration = Duration::from_secs(2);
/// Leaves room for a loaded machine, and is still short of the default timeout.
const NOTICED_WITHIN: Duration = Duration::from_secs(9);

fn cluster_over_cable() -> Cluster {
    let setup = Setup {
        network: Network::Cable,
        peer_timeout: PEER_TIMEOUT,
        ..Setup::default()
    };
    Cluster::with(setup, &[1])
}

/// Makes the machine of a process drop what it is sent, without a word.
fn cut_off(pid: u32) -> Instant {
    ip(pid, "address flush dev cable");
    Instant::now()
}

#[test]
fn a_coordinator_that_is_cut_off_loses_its_queries_and_leases() {
    if privileged() {
        alone(&[Namespace::Net], |_| {
            let cluster = cluster_over_cable();
            let prepared = plan(&[Hold]);
            let query =
                cluster
                    .coordinator
                    .dispatch(&prepared, cluster.on(0, 0), Deadline::NEVER)?;
            cluster[0].workers[0].started();

            let cut = cut_off(std::process::id());
            cluster[0].workers[0].stopped_by(ErrorKind::Cancelled, "its coordinator was lost");
            assert!(cut.elapsed() < NOTICED_WITHIN);
            cluster[0].empties();
            assert_fails(query.wait(), ErrorKind::Unreachable, &cluster[0].address);
            Ok(())
        });
    }
}

#[test]
fn a_host_that_is_cut_off_with_bytes_in_flight_fails_its_queries_until_it_is_back() {
    if privileged() {
        alone(&[Namespace::Net], |_| {
            let cluster = cluster_over_cable();
            let query = cluster.hold();

            let cut = cut_off(cluster[0].writer.pid());
            query.set_deadline(PATIENCE);
            assert_fails(query.wait(), ErrorKind::Unreachable, &cluster[0].address);
            assert!(cut.elapsed() < NOTICED_WITHIN);

            let connecting = probe(&cluster.coordinator, &cluster[0].address);
            assert_fails(connecting, ErrorKind::Unreachable, &cluster[0].address);

            ip(
                cluster[0].writer.pid(),
                "address add 192.0.2.2/24 dev cable",
            );
            ip(std::process::id(), "neighbour flush dev cable");
            probe(&cluster.coordinator, &cluster[0].address)?;
            Ok(())
        });
    }
}

/// Four connections cross one cut: an idle one, one with bytes in flight each way, and one that is
/// being opened. Here the passing of time is the input.
#[test]
fn a_cut_that_is_shorter_than_the_timeout_fails_nothing() {
    /// Silence counts from the last answer, so this must not be added to the cut.
    const QUIET: Duration = Duration::from_millis(4800);
    /// Left to back off, the kernel would retransmit after about 6.5 s, and then not until 13 s.
    const CUT: Duration = Duration::from_secs(7);

    if privileged() {
        alone(&[Namespace::Net], |_| {
            let setup = Setup {
                network: Network::Cable,
                ..Setup::default()
            };
            let cluster = Cluster::with(setup, &[4]);
            let site = &cluster[0];
            let start = |worker: u32, step: Step| {
                let coordinator = coordinator(&cluster.setup);
                let host = coordinator.host(&site.address).unwrap();
                let round = Round::new(coordinator.key(1, 1, 0)).place(FIRST, host, [worker]);
                coordinator
                    .dispatch(&plan(&[step]), round, PATIENCE)
                    .unwrap()
            };

            let idle = start(0, Pause);
            site.workers[0].paused();
            let sending = start(1, Hold);
            site.workers[1].started();
            let receiving = start(2, Pause);
            site.workers[2].paused();
            std::thread::sleep(QUIET);

            // Nothing comes back on `sending` until its retransmission has got through.
            let cut = cut_off(site.writer.pid());
            sending.finish();
            site.workers[2].proceed();
            let opening = start(3, Rank);
            std::thread::sleep(CUT.saturating_sub(cut.elapsed()));
            ip(site.writer.pid(), "address add 192.0.2.2/24 dev cable");

            site.workers[1].stopped_by(ErrorKind::Finished, "");

            site.workers[0].proceed();
            for query in [idle, sending, receiving, opening] {
                assert_eq!(query.wait()?.tasks.len(), 1);
            }
            Ok(())
        });
    }
}

/// Only the address that consumers dial is cut off. Here the passing of time is the input.
#[test]
fn a_fetch_has_the_coordinators_peer_timeout_and_inherits_no_dead_dial() {
    if privileged() {
        alone(&[Namespace::Net], |_| {
            let setup = Setup {
                network: Network::Cable,
                peer_timeout: PEER_TIMEOUT,
                advertised: Some("192.0.2.3:7000".into()),
                ..Setup::default()
            };
            let cluster = Cluster::with(setup, &[1]);
            let fetcher = plancast::Fetcher::new(cluster.setup.coordinator.load());
            let fetch = |timeout: Duration| {
                let round = cluster.on(0, 0).place_in_coordinator(SECOND).staged();
                let query = cluster.start(&chain(&[&[Produce(1, 1)], &[]]), round);
                let task = query.next_local(PATIENCE)?.unwrap();
                let mut batches = fetcher.read(&task.input(FIRST)?)?;
                batches.next_batch_until(timeout).map(drop)
            };

            assert_fails(
                fetch(PATIENCE),
                ErrorKind::Unreachable,
                "cannot connect within 2s",
            );
            assert_fails(fetch(BRIEFLY), ErrorKind::TimedOut, "a batch");
            std::thread::sleep(PEER_TIMEOUT);

            ip(
                cluster[0].writer.pid(),
                "address add 192.0.2.3/24 dev cable",
            );
            ip(std::process::id(), "neighbour flush dev cable");
            Ok(fetch(PATIENCE)?)
        });
    }
}

#[test]
fn a_threadless_coordinator_may_idle_past_the_peer_timeout_with_outcomes_unread() -> Outcome {
    let setup = Setup {
        threadless: true,
        peer_timeout: PEER_TIMEOUT,
        ..Setup::default()
    };
    let cluster = Cluster::with(setup, &[3]);
    probe(&cluster.coordinator, &cluster[0].address)?;

    let query = cluster.start(&plan(&[Return(MIB)]), cluster.everywhere());
    std::thread::sleep(PEER_TIMEOUT * 7 / 4);
    assert_eq!(query.wait()?.tasks.len(), 3);
    Ok(())
}

#[test]
fn a_threadless_coordinator_may_idle_through_its_handshake_more_than_once() -> Outcome {
    let setup = Setup {
        threadless: true,
        ..Setup::default()
    };
    let cluster = Cluster::with(setup, &[1]);
    let writer = &cluster[0].writer;
    let unconnected = sockets(writer);

    // Stopped, so that no call here gets further than the greeting.
    writer.stop();
    let query = cluster.start(&plan(&[Rank]), cluster.on(0, 0));

    for _ in 0..2 {
        resume_until_it_drops_a_handshake(writer, unconnected);
        writer.stop();
        assert!(query.error().is_none());
    }

    writer.resume();
    assert_eq!(returned(query.wait()?), ["0/1"]);
    Ok(())
}

#[test]
fn a_consumer_that_stalls_in_its_handshake_connects_again() -> Outcome {
    let cluster = Cluster::new(&[1, 1]);
    let writer = &cluster[0].writer;
    let consumer = &cluster[1].workers[0];
    let plan = chain(&[&[Produce(1, 1)], &[Pause, Consume(0)]]);
    let query = cluster.start(&plan, cluster.relay(&[0, 1]));
    consumer.paused();

    // The consumer connects, and the stopped writer does not answer.
    let before = [writer, consumer].map(sockets);
    writer.stop();
    consumer.proceed();
    eventually("the consumer waits for a greeting", || {
        sockets(consumer) > before[1] && consumer.state() == Some('S')
    });

    consumer.stop();
    resume_until_it_drops_a_handshake(writer, before[0]);
    consumer.resume();
    assert_eq!(returned(query.wait()?), ["", "1"]);
    Ok(())
}

fn resume_until_it_drops_a_handshake(writer: &Process, other_sockets: usize) {
    writer.resume();
    eventually("the writer accepts", || sockets(writer) > other_sockets);
    eventually("the writer gives up on the handshake", || {
        sockets(writer) == other_sockets
    });
}

/// Here the passing of time is the input. Asked every second, this kernel would give up after 4.4 s.
#[test]
fn a_cut_that_a_plain_socket_survives_with_few_retries_fails_nothing() {
    const CUT: Duration = Duration::from_millis(5500);
    if privileged() {
        alone(&[Namespace::Net], |_| {
            std::fs::write("/proc/sys/net/ipv4/tcp_retries2", "5")?;
            let setup = Setup {
                network: Network::Cable,
                ..Setup::default()
            };
            let cluster = Cluster::with(setup, &[1]);
            let query = cluster.hold();

            cut_off(cluster[0].writer.pid());
            query.finish();
            std::thread::sleep(CUT);
            ip(
                cluster[0].writer.pid(),
                "address add 192.0.2.2/24 dev cable",
            );

            cluster[0].workers[0].stopped_by(ErrorKind::Finished, "");
            query.wait()?;
            Ok(())
        });
    }
}
