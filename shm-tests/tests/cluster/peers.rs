//! Coordinators on a transport of their own, and ones that send what they should not.

use std::io::Write;
use std::net::Shutdown;

use crate::prelude::*;
use crate::wire::*;

#[test]
fn a_connection_that_breaks_the_protocol_is_refused_alone() -> Outcome {
    let cluster = Cluster::with(Setup::unix(), &[1]);
    let bystander = cluster.hold();

    let violations = [
        (b"GET / HTTP/1.1\r\n\r\n".to_vec(), "does not speak"),
        (header(9, 0), "unknown kind 9"),
        (header(0, u32::MAX), "4294967295 bytes, over the limit"),
        (header(1, 100), "did not begin with a greeting"),
        (control(&[0xff; 9]), "malformed message"),
        (
            hello(1, 1),
            "speaks protocol version 1, and the writer version 2",
        ),
        (hello(2, 2).repeat(2), "out of turn"),
    ];

    for (bytes, words) in violations {
        let mut socket = enter(&cluster[0], DISPATCH);
        socket.write_all(&bytes)?;
        let said = last_words(socket);
        assert!(said.contains(words), "{said:?}");
    }

    bystander.finish();
    assert_eq!(returned(bystander.wait()?), ["so far"]);
    Ok(())
}

#[test]
fn a_claimed_length_takes_no_memory_until_its_bytes_come() -> Outcome {
    let cluster = Cluster::with(Setup::unix(), &[0]);
    let mut socket = enter(&cluster[0], DISPATCH);

    socket.write_all(&[hello(2, 2), header(0, 32 << 20), vec![0; 100]].concat())?;
    eventually("the writer has read it", || {
        cluster[0].vitals().bytes_received != 0
    });
    assert!(cluster[0].vitals().peak_heap < MIB);
    Ok(())
}

#[test]
fn a_peer_that_keeps_asking_and_never_reads_is_dropped() -> Outcome {
    let cluster = Cluster::with(Setup::unix(), &[0]);
    let mut socket = enter(&cluster[0], DISPATCH);
    let goodbyes = control(&[0xda, 1, 0]).repeat(1000);
    socket.write_all(&hello(2, 2))?;

    let mut writes = 0;
    while writes < 300 && socket.write_all(&goodbyes).is_ok() {
        writes += 1;
    }
    assert!(writes < 300);
    Ok(())
}

#[test]
fn a_stream_that_is_truncated_anywhere_publishes_nothing() -> Outcome {
    let cluster = Cluster::with(Setup::unix(), &[0]);
    let link = cluster.coordinator.link("by hand")?;
    let round = cluster.round().readers(link.host(), Keep::claims(1));
    let _query = cluster.start(&padded(&[], &noise(150_000)), round);
    let bytes = pending(&link);

    for len in [10, 30, 60, 1000, 70_000, bytes.len() - 1] {
        let mut socket = enter(&cluster[0], DISPATCH);
        socket.write_all(&bytes[..len])?;
        socket.shutdown(Shutdown::Write)?;
        last_words(socket);
        cluster[0].empties();
    }
    assert_eq!(cluster[0].store.stat()?.counters.published, 0);
    Ok(())
}

#[test]
fn a_corrupt_plan_fails_alone_on_an_engines_own_transport() -> Outcome {
    let cluster = Cluster::with(Setup::unix(), &[1]);
    let link = cluster.coordinator.link("by hand")?;
    let mut socket = enter(&cluster[0], DISPATCH);
    let [bad, good] = [&b"altered"[..], b"intact"].map(|padding| {
        cluster.start(
            &padded(&[Rank], padding),
            cluster.round().place(FIRST, link.host(), [0]),
        )
    });

    let mut bytes = pending(&link);
    let at = bytes
        .windows(7)
        .position(|window| window == b"altered")
        .unwrap();
    bytes[at] ^= 1;

    socket.write_all(&bytes)?;
    carry(&link, &socket, &good);
    assert_fails(bad.wait(), ErrorKind::Damaged, "bytes arrived corrupt");
    assert_eq!(returned(good.wait()?), ["0/1"]);
    Ok(())
}

#[test]
fn a_plan_whose_entry_is_cancelled_on_its_way_in_fails_alone() -> Outcome {
    let cluster = Cluster::with(Setup::unix(), &[1]);
    let link = cluster.coordinator.link("by hand")?;
    let mut socket = enter(&cluster[0], DISPATCH);
    let round = || cluster.round().place(FIRST, link.host(), [0]);

    let cancelled = cluster.start(&padded(&[], &noise(150_000)), round());
    let bytes = pending(&link);
    socket.write_all(&bytes[..1000])?;
    eventually("the plan has its room", || cluster[0].vitals().queries == 1);

    let store = &cluster[0].store;
    store
        .writer()?
        .cancel(store.stat()?.entries[0].key, "by the operator", PATIENCE)?;
    socket.write_all(&bytes[1000..])?;

    let good = cluster.start(&plan(&[Rank]), round());
    carry(&link, &socket, &good);
    assert_fails(cancelled.wait(), ErrorKind::Cancelled, "by the operator");
    assert_eq!(returned(good.wait()?), ["0/1"]);
    Ok(())
}

#[test]
fn a_stalled_sender_loses_its_transfer_to_another_with_the_same_plan() -> Outcome {
    let cluster = Cluster::with(Setup::unix(), &[1]);
    let link = cluster.coordinator.link("by hand")?;
    let mut socket = enter(&cluster[0], DISPATCH);
    let plan = padded(&[Rank], &noise(150_000));

    let _stalled = cluster.start(&plan, cluster.round().readers(link.host(), Keep::lease()));
    socket.write_all(&pending(&link)[..1000])?;
    eventually("its transfer has begun", || {
        cluster[0].vitals().queries == 1
    });

    assert_eq!(cluster.run(&plan, cluster.on(0, 0)), ["0/1"]);
    Ok(())
}
