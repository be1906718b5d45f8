//! Talking to a writer's Unix socket by hand.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use plancast::Link;

use crate::prelude::*;

pub const DISPATCH: u8 = 1;
pub const FETCH: u8 = 2;

/// A connection that has been let in.
pub fn enter(site: &Site, purpose: u8) -> UnixStream {
    let mut socket = UnixStream::connect(&site.address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();

    // A Unix socket needs no token, so the nonce and the proof are zeroes.
    socket
        .write_all(&[&b"plancast"[..], &[purpose], &[0; 16 + 32]].concat())
        .unwrap();

    // The writer's greeting, and its verdict.
    socket.read_exact(&mut [0; 25 + 33]).unwrap();
    socket
}

pub fn header(kind: u8, len: u32) -> Vec<u8> {
    let rest = vec![0; if kind == 0 { 12 } else { 20 }];
    [&b"PCF"[..], &[kind], &len.to_le_bytes(), &rest].concat()
}

pub fn control(message: &[u8]) -> Vec<u8> {
    [header(0, message.len() as u32), message.into()].concat()
}

pub fn hello(oldest: u8, newest: u8) -> Vec<u8> {
    control(&[0x0a, 4, 0x08, oldest, 0x10, newest])
}

/// What the writer says before it hangs up.
#[track_caller]
pub fn last_words(mut socket: impl Read) -> String {
    let mut words = Vec::new();
    let hung_up = socket.read_to_end(&mut words).map_err(|e| e.kind());
    assert!(
        matches!(hung_up, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)),
        "{hung_up:?}"
    );
    String::from_utf8_lossy(&words).into()
}

/// All that a link has to send.
pub fn pending(link: &Link) -> Vec<u8> {
    let mut bytes = Vec::new();
    while link.transmit(&mut bytes).unwrap() != 0 {}
    bytes
}

/// Carries a link's bytes both ways until `query` has ended.
pub fn carry(link: &Link, mut socket: &UnixStream, query: &Query) {
    loop {
        socket.write_all(&pending(link)).unwrap();
        if query.wait_done(Duration::ZERO).unwrap() {
            return;
        }

        let mut bytes = [0; 4096];
        let count = socket.read(&mut bytes).unwrap();
        assert_ne!(count, 0, "the writer hung up");
        link.receive(&bytes[..count]).unwrap();
    }
}
