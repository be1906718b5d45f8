//! The input as a record of a piece, and then a producer's file of mailbox format 2.

#![no_main]

use plancast::fuzzing;

const GOLDEN: &[u8] = include_bytes!("../../../tests/golden/output-v2.mailbox");

/// The locator, batch count and length of the golden file's partition 4.
fn golden_piece() -> &'static [u8] {
    let directory = GOLDEN.len() - 8 - 3 * 32;
    &GOLDEN[directory + 8..][..24]
}

/// Returns how many of the two readers have accepted it.
fn read(input: &[u8]) -> usize {
    let Some((record, file)) = input.split_first_chunk::<24>() else {
        return 0;
    };
    let piece: [u64; 3] = std::array::from_fn(|i| u64::from_le_bytes(record.as_chunks().0[i]));

    let mut totals = [0, 0];
    let as_piece = fuzzing::piece(file, piece, |batch| {
        totals[0] += 1;
        totals[1] += batch.len() as u64;
    });
    if as_piece.is_ok() {
        assert_eq!(totals, piece[1..]);
    }

    // What a writer makes for an older consumer must be a whole stream of format 1.
    let as_v1 = fuzzing::output_as_v1(file);
    if let Ok(stream) = &as_v1 {
        fuzzing::mailbox(stream, |_| {}).unwrap();
    }
    usize::from(as_piece.is_ok()) + usize::from(as_v1.is_ok())
}

libfuzzer_sys::fuzz_target!(
    init: {
        let seed = [golden_piece(), GOLDEN].concat();
        assert_eq!(read(&seed), 2);
        plancast_fuzz::seed([seed]);
    },
    |input: &[u8]| {
        read(input);
    }
);
