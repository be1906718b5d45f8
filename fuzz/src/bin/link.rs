//! The input as what a writer service sends to a coordinator.

#![no_main]

use plancast_fuzz::conversation::{Client, pieces, record};

libfuzzer_sys::fuzz_target!(init: plancast_fuzz::seed(&record().unwrap()[1]), |input: &[u8]| {
    let client = Client::new().unwrap();
    client.answer(&[]).unwrap();

    // An error resets the link, and what follows is the start of a new conversation.
    for piece in pieces(input) {
        let _ = client.answer(&piece);
    }
    client.assert_idle();
});
