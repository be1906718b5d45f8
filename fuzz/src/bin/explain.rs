//! The input as saved EXPLAIN output.

#![no_main]

#[allow(dead_code, unused_imports)]
#[path = "../../../cli/src/explain/mod.rs"]
mod explain;
#[allow(dead_code)]
#[path = "../../../cli/src/output.rs"]
mod output;

const SEEDS: [&str; 3] = [
    include_str!("../../seeds/explain/plain.txt"),
    include_str!("../../seeds/explain/psql.txt"),
    include_str!("../../seeds/explain/plan.json"),
];

libfuzzer_sys::fuzz_target!(
    init: {
        for seed in SEEDS {
            drop(explain::parse(seed.as_bytes()).unwrap());
        }
        plancast_fuzz::seed(SEEDS);
    },
    |input: &[u8]| match explain::parse(input) {
        Ok(statements) => {
            assert!(!statements.is_empty());
            for statement in &statements {
                check(statement);
            }
        }
        Err(error) => assert!(!error.to_string().contains(char::is_control), "{error:?}"),
    }
);

/// What the reports take for granted.
fn check(statement: &explain::Statement) {
    assert!(statement.slices.is_sorted_by(|a, b| a.number < b.number));
    assert!(statement.position(0).is_some());
    assert!(
        statement
            .slices
            .iter()
            .all(|slice| slice.round < statement.rounds)
    );

    for edge in &statement.edges {
        let round = |number| statement.slices[statement.position(number).unwrap()].round;
        assert_eq!(round(edge.sender), round(edge.receiver));
    }
    statement.staging();
}
