//! The input as a mailbox file.

#![no_main]

const GOLDEN: &[u8] = include_bytes!("../../../tests/golden/partition-v1.mailbox");

fn batches(file: &[u8]) -> (Vec<Vec<u8>>, bool) {
    let mut batches = Vec::new();
    let whole = plancast::fuzzing::mailbox(file, |batch| batches.push(batch.to_vec())).is_ok();
    (batches, whole)
}

// The fuzzer sees the checksums that the decoder expects, so it can forge a batch. A file that it
// gets accepted must still be made of those batches, their frames and nothing else.
libfuzzer_sys::fuzz_target!(
    init: {
        assert!(batches(GOLDEN).1);
        plancast_fuzz::seed([GOLDEN]);
    },
    |input: &[u8]| {
        let (batches, whole) = batches(input);

        // The file's header has 36 bytes, a batch's 12, and the trailer 28.
        let mut offset = 36;
        for batch in batches {
            assert!(input[offset + 12..].starts_with(&batch));
            offset += 12 + batch.len();
        }
        assert!(!whole || input.len() == offset + 28);
    }
);
