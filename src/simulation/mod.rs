//! A whole cluster in one thread, from a seed: real coordinator and writer cores, with simulated
//! time, links, stores, disks and workers.
//!
//! A seed decides the cluster, its queries, and its faults, which all heal after a while. `judge`
//! holds the invariants of dispatch, and `scenarios` builds the crowds that chance would not.
//!
//! `PLANCAST_SEEDS=1000000` runs more seeds, and `PLANCAST_SEED=7` only that one.

mod actions;
mod job;
mod judge;
pub(crate) mod machine;
mod network;
mod pools;
mod rows;
mod scenarios;
mod script;
pub(crate) mod store;
mod turns;
mod workers;
mod world;

use std::panic::catch_unwind;

use judge::Coverage;

const DEFAULT_SEEDS: u64 = 2000;

fn number_in(variable: &str) -> Option<u64> {
    let text = std::env::var(variable).ok()?;
    Some(
        text.parse()
            .unwrap_or_else(|_| panic!("{variable} is not a number")),
    )
}

/// Runs the even or the odd seeds, so that two cores can share them.
fn run_seeds(parity: u64) {
    let only = number_in("PLANCAST_SEED");
    let count = number_in("PLANCAST_SEEDS").unwrap_or(DEFAULT_SEEDS);
    let seeds = only.map_or(0..count, |seed| seed..seed + 1);

    let mut coverage = Coverage::default();
    for seed in seeds.filter(|seed| seed % 2 == parity) {
        match catch_unwind(|| script::random_world(seed).run_to_end()) {
            Ok(covered) => coverage.add(&covered),
            Err(_) => panic!("the simulation failed; run it again with PLANCAST_SEED={seed}"),
        }
    }

    if only.is_none() && count >= DEFAULT_SEEDS {
        coverage.assert_everything_happened();
    }
}

#[test]
fn a_cluster_keeps_its_invariants_under_even_seeds() {
    run_seeds(0);
}

#[test]
fn a_cluster_keeps_its_invariants_under_odd_seeds() {
    run_seeds(1);
}
