//! The input as the records that tell a consumer of its mailboxes: a byte that gives the length of
//! its `Inputs`, those, and then a `PieceList` that it shares.

#![no_main]

use plancast::fuzzing;

/// Returns how many partitions hold something.
fn read(input: &[u8]) -> Option<usize> {
    let (len, records) = input.split_first()?;
    let (inputs, list) = records.split_at_checked(usize::from(*len))?;
    let filled = fuzzing::inputs(inputs, list).ok()?;
    assert!(filled.is_sorted_by(|a, b| (a.producer(), a.number()) < (b.producer(), b.number())));
    Some(filled.len())
}

libfuzzer_sys::fuzz_target!(
    init: {
        let [inputs, list] = fuzzing::input_records();
        let seed = [&[inputs.len() as u8][..], &inputs, &list].concat();
        assert_eq!(read(&seed), Some(3));
        plancast_fuzz::seed([seed]);
    },
    |input: &[u8]| {
        read(input);
    }
);
