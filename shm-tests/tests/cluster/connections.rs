//! What sockets cost, and an engine's own loop around a coordinator's.

use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use shm_tests::Namespace;

use crate::prelude::*;
use crate::wire::{FETCH, enter, last_words};

#[test]
fn a_consumer_that_asks_for_nothing_is_dropped() {
    let setup = Setup {
        peer_timeout: Duration::from_secs(2),
        ..Setup::unix()
    };
    let cluster = Cluster::with(setup, &[0]);
    assert_eq!(last_words(enter(&cluster[0], FETCH)), "");
}

#[test]
fn running_out_of_local_ports_is_not_blamed_on_the_writer() {
    if privileged() {
        alone(&[Namespace::Net], |_| {
            ip(std::process::id(), "link set lo up");
            std::fs::write("/proc/sys/net/ipv4/ip_local_port_range", "40000 40000")?;
            let _listener = TcpListener::bind("127.0.0.1:7000")?;
            let _last_port = TcpStream::connect("127.0.0.1:7000")?;

            let refused = probe(&coordinator(&Setup::default()), "127.0.0.1:7000");
            assert_fails(refused, ErrorKind::Unreachable, "run out of local ports");
            Ok(())
        });
    }
}

fn await_readable(coordinator: &Coordinator) {
    let watched = &mut [PollFd::new(coordinator.as_fd(), PollFlags::POLLIN)];
    let timeout = PollTimeout::try_from(PATIENCE).unwrap();
    assert_eq!(poll(watched, timeout), Ok(1));
}

#[test]
fn a_threadless_coordinators_descriptor_tells_of_an_outcome() -> Outcome {
    let setup = Setup {
        threadless: true,
        ..Setup::default()
    };
    let cluster = Cluster::with(setup, &[1]);
    let coordinator = &cluster.coordinator;
    probe(coordinator, &cluster[0].address)?;

    let plan = plan(&[Pause, Rank]);
    let query = cluster.start(&plan, cluster.on(0, 0));
    cluster[0].workers[0].paused();
    coordinator.step(Duration::ZERO)?;
    assert_ne!(coordinator.timeout(), Duration::ZERO);

    cluster[0].workers[0].proceed();
    await_readable(coordinator);
    // This call takes the event, which the engine's loop must not then sleep through.
    assert!(query.error().is_none());
    assert_eq!(coordinator.timeout(), Duration::ZERO);
    assert_eq!(returned(query.wait()?), ["0/1"]);
    Ok(())
}

#[test]
#[allow(unsafe_code)]
fn an_error_on_the_coordinators_thread_ends_its_queries_with_that_cause() {
    alone(&[], |_| {
        let mut cluster = Cluster::new(&[1]);
        let query = cluster.hold();

        // The mistake of a program that closes a descriptor twice, and so hits the coordinator's.
        let other = std::fs::File::open("/dev/null")?;
        // SAFETY: both descriptors are open, and stay so.
        unsafe { libc::dup2(other.as_raw_fd(), cluster.coordinator.as_fd().as_raw_fd()) };

        assert_fails(query.wait(), ErrorKind::Io, "cannot wait on an epoll set");
        cluster[0].workers[0].stopped_by(ErrorKind::Cancelled, "its coordinator was lost");
        let newcomer = probe(&cluster.coordinator, &cluster[0].address);
        assert_fails(newcomer, ErrorKind::Io, "build another");

        cluster.coordinator = coordinator(&cluster.setup);
        probe(&cluster.coordinator, &cluster[0].address)?;
        Ok(())
    });
}
