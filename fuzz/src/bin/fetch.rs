//! The input as each direction of a consumer's connection to a writer.

#![no_main]

use plancast::fuzzing;

/// The first two bytes say how long each read was, and how many bytes arrive at a time. Returns how
/// many replies were whole.
fn read_replies(input: &[u8]) -> usize {
    let Some((&[len, step], bytes)) = input.split_first_chunk() else {
        return 0;
    };
    let len = u32::from(len) + 1;
    let replies = fuzzing::replies(bytes, len, usize::MAX);
    assert_eq!(replies, fuzzing::replies(bytes, len, usize::from(step) + 1));
    replies.len()
}

libfuzzer_sys::fuzz_target!(
    init: {
        let replies = [&[3, 0][..], &fuzzing::reply_sample()].concat();
        assert_eq!(read_replies(&replies), 2);
        let request = [&[7; 48][..], &100_u32.to_le_bytes()].concat();
        assert!(fuzzing::read_request(&request).is_some());
        plancast_fuzz::seed([replies, request]);
    },
    |input: &[u8]| {
        read_replies(input);
        if let Some(request) = fuzzing::read_request(input) {
            assert!(input.starts_with(&request));
        }
    }
);
