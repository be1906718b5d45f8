//! The input as a plan, a round, the archives inside them, and a task's outcome.

#![no_main]

use std::collections::BTreeMap;
use std::hint::black_box;

use plancast::{Edge, Payload, Plan, Result, StageId, fuzzing};
use rkyv::rancor::Source;
use rkyv::ser::{Allocator, Writer};
use rkyv::util::AlignedVec;
use rkyv::validation::ArchiveContext;

#[derive(rkyv::Archive, rkyv::Serialize, plancast::Schema)]
#[schema(name = "fuzz.Node", max_depth = 16)]
#[rkyv(serialize_bounds(__S: Writer + Allocator, __S::Error: Source))]
#[rkyv(bytecheck(bounds(__C: ArchiveContext, __C::Error: Source)))]
struct Node {
    name: String,
    options: BTreeMap<u32, Option<bool>>,
    #[rkyv(omit_bounds)]
    inputs: Vec<Node>,
}

fn seeds() -> Result<[Vec<u8>; 3]> {
    let node = |inputs| Node {
        name: "a long name".into(),
        options: [(1, Some(true))].into(),
        inputs,
    };

    let mut plan = Plan::builder();
    plan.common(&node(vec![node(vec![]), node(vec![node(vec![])])]))?;
    let scan = plan.stage("opaque")?;
    let join = plan.stage(&node(vec![]))?;
    plan.edge(scan, join, Edge::Materialized);

    let [plan, round] = fuzzing::envelopes(&plan.build()?)?;
    Ok([
        plan,
        round,
        b"\x01\0\0\0\x03\0\0\0\x07\0\0\0\x03\0\0\0whydata".into(),
    ])
}

fn walk(node: &ArchivedNode) {
    assert!(str::from_utf8(node.name.as_bytes()).is_ok());
    black_box(node.options.get(&1.into()));
    for input in node.inputs.iter() {
        walk(input);
    }
}

libfuzzer_sys::fuzz_target!(init: plancast_fuzz::seed(seeds().unwrap()), |input: &[u8]| {
    let mut bytes = AlignedVec::<64>::new();
    bytes.extend_from_slice(input);

    let read = |payload: Result<Payload<'_>>| {
        let Ok(payload) = payload else { return };
        let part = payload.bytes().as_ptr_range();
        let whole = bytes.as_ptr_range();
        assert!(whole.start <= part.start && part.end <= whole.end);
        if let Ok(node) = payload.get::<Node>() {
            walk(node);
        }
    };

    let plan = fuzzing::plan(&bytes);
    let round = fuzzing::round(&bytes);
    for payload in [plan.common(), round.params(), round.context()] {
        read(payload);
    }
    let _ = black_box(plan.edges());

    for number in [0, 1, 2, u32::MAX] {
        read(plan.stage(StageId(number)));
        read(fuzzing::task(round, number));
        let _ = black_box(round.task_count(StageId(number)));
    }

    if let Some(record) = fuzzing::outcome(input) {
        assert_eq!(fuzzing::outcome(&record), Some(record));
    }
});
