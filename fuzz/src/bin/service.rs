//! The input as what coordinators send to a writer service.

#![no_main]

use plancast_fuzz::conversation::{Host, TWICE, pieces, record};

libfuzzer_sys::fuzz_target!(init: plancast_fuzz::seed(&record().unwrap()[0]), |input: &[u8]| {
    let mut host = Host::new().unwrap();
    let count = if input.first().is_some_and(|options| options & TWICE != 0) { 2 } else { 1 };
    let peers: Vec<_> = (0..count).map(|_| host.service.connect()).collect();

    for piece in pieces(input) {
        for &peer in &peers {
            if host.answer(peer, &piece).is_err() {
                host.service.disconnect(peer);
            }
        }
    }

    for peer in peers {
        host.service.disconnect(peer);
    }
    host.assert_idle();
});
