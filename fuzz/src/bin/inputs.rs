//! The input as the records that tell a consumer of its mailboxes: a byte that gives the length of
//! its `Inputs`, those, and then its `Sources`.

#![no_main]

use plancast::fuzzing;

/// Returns how many partitions hold something.
fn read(input: &[u8]) -> Option<usize> {
    let (len, records) = input.split_first()?;
    let (inputs, sources) = records.split_at_checked(usize::from(*len))?;
    let (filled, all) = fuzzing::inputs(inputs, sources).ok()?;

    let name = |it: &plancast::Partition| (it.producer(), it.number(), it.size());
    assert!(filled.is_sorted_by(|a, b| (a.producer(), a.number()) < (b.producer(), b.number())));
    if let Some(all) = all {
        let not_empty = all.iter().filter(|it| it.size() > 64);
        assert!(not_empty.map(name).eq(filled.iter().map(name)));
    }
    Some(filled.len())
}

libfuzzer_sys::fuzz_target!(
    init: {
        let [inputs, sources] = fuzzing::input_records();
        let seed = [&[inputs.len() as u8][..], &inputs, &sources].concat();
        assert_eq!(read(&seed), Some(3));
        plancast_fuzz::seed([seed]);
    },
    |input: &[u8]| {
        read(input);
    }
);
