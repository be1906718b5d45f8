//! Connections for mailboxes, spoken to by hand.

use std::io::{Read, Write};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::prelude::*;
use crate::wire::{FETCH, enter};

/// Opens a connection, and asks for `len` bytes of a writer and a round that do not exist.
fn ask_for(site: &Site, len: u32) -> std::os::unix::net::UnixStream {
    let request = [&[0; 48][..], &len.to_le_bytes()].concat();
    let mut socket = enter(site, FETCH);
    socket.write_all(&request).unwrap();
    socket
}

fn refusal(socket: &mut impl Read) -> std::io::Result<u32> {
    let mut header = [0; 8];
    socket.read_exact(&mut header)?;
    Ok(u32::from_le_bytes(*header.first_chunk().unwrap()))
}

#[test]
fn a_read_of_nothing_or_past_the_limit_ends_its_connection() -> Outcome {
    let cluster = Cluster::with(Setup::unix(), &[0]);
    let within = refusal(&mut ask_for(&cluster[0], 1 << 20))?;
    assert_eq!(within, ErrorKind::Unreachable as u32);

    for len in [0, (1 << 20) + 1, u32::MAX] {
        assert_eq!(crate::wire::last_words(ask_for(&cluster[0], len)), "");
    }
    Ok(())
}

#[test]
fn idle_connections_take_at_most_a_quarter_of_a_writers_descriptors() {
    alone(&[], |_| {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, 100, hard)?;
        let cluster = Cluster::with(Setup::unix(), &[0]);
        setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
        let before = sockets(&cluster[0].writer);

        let mut kept = Vec::new();
        for _ in 0..200 {
            let mut socket = ask_for(&cluster[0], 1);
            assert_eq!(refusal(&mut socket)?, ErrorKind::Unreachable as u32);
            kept.push(socket);
        }
        eventually("the longest idle have been closed", || {
            sockets(&cluster[0].writer) == before + 25
        });
        Ok(())
    });
}
