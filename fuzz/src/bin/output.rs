//! The input as the record of a piece, and then a producer's file.

#![no_main]

use plancast::fuzzing;

/// Returns whether the piece was read to its end.
fn read(input: &[u8]) -> bool {
    let Some((record, file)) = input.split_first_chunk::<24>() else {
        return false;
    };
    let piece: [u64; 3] = std::array::from_fn(|i| u64::from_le_bytes(record.as_chunks().0[i]));

    let mut totals = [0, 0];
    let is_whole = fuzzing::piece(file, piece, |batch| {
        totals[0] += 1;
        totals[1] += batch.len() as u64;
    });
    assert!(!is_whole || totals == piece[1..]);
    is_whole
}

libfuzzer_sys::fuzz_target!(
    init: {
        let (file, record) = fuzzing::piece_sample();
        let seed = [record.map(u64::to_le_bytes).as_flattened(), &file].concat();
        assert!(read(&seed));
        plancast_fuzz::seed([seed]);
    },
    |input: &[u8]| {
        read(input);
    }
);
