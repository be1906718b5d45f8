//! Bytes sent and time taken for TPC-H's 22 queries at 128 partitions, on three clusters that take
//! turns at each query. `scripts/test-ballista bench [ROUNDS [QUERY...]]` runs it.

#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../tests/cluster/support/mod.rs"]
mod support;

use std::num::NonZeroUsize;
use std::time::Instant;

use support::{Cluster, Layout, Plans, tpch};

const PARTITIONS: usize = 128;
const CONTENDERS: [Plans; 3] = [Plans::Stock, Plans::Compressed, Plans::Shared];
const LEAST_SAVING: f64 = 20.0;
const USAGE: &str = "expected a number of rounds, then numbers of queries from 1 to 22";

#[tokio::main]
async fn main() {
    let arguments = std::env::args()
        .skip(1)
        .filter(|argument| argument != "--bench");
    let mut numbers = arguments.map(|it| it.parse::<NonZeroUsize>().expect(USAGE).get());
    let rounds = numbers.next().unwrap_or(1);
    let mut queries: Vec<_> = numbers.collect();
    assert!(queries.iter().all(|&query| query <= 22), "{USAGE}");
    let all_queries = queries.is_empty();
    if all_queries {
        queries.extend(1..=22);
    }

    let mut clusters = Vec::new();
    let mut clients = Vec::new();
    for plans in CONTENDERS {
        let cluster = Cluster::start(Layout {
            plans,
            ..Layout::default()
        })
        .await;
        let client = cluster.client(PARTITIONS).await;
        // Opens the connections.
        tpch::rows(&client, &tpch::query(6)).await.unwrap();
        clusters.push(cluster);
        clients.push(client);
    }
    let before = [clusters[1].stats().await, clusters[2].stats().await];

    // By round, then contender.
    let mut seconds = vec![[0.0; CONTENDERS.len()]; rounds];
    let mut ratios = CONTENDERS.map(|_| Vec::new());
    for query in queries {
        let sql = tpch::query(query);
        let expected = tpch::expected(&sql).await;
        for (round, totals) in seconds.iter_mut().enumerate() {
            let mut took = [0.0; CONTENDERS.len()];
            for turn in 0..CONTENDERS.len() {
                let contender = (turn + round + query) % CONTENDERS.len();
                let start = Instant::now();
                let rows = tpch::rows(&clients[contender], &sql).await.unwrap();
                took[contender] = start.elapsed().as_secs_f64();
                assert!(rows == expected, "wrong rows for query {query}");
            }

            eprintln!("query {query}, round {}: {took:.2?} s", round + 1);
            for (contender, time) in took.iter().enumerate() {
                totals[contender] += time;
                ratios[contender].push(time / took[0]);
            }
        }
    }

    let after = [clusters[1].stats().await, clusters[2].stats().await];
    let count = |side: usize, name: &str| (after[side][name] - before[side][name]) as f64;
    let megabytes = |side, name| count(side, name) / rounds as f64 / 1e6;
    assert_eq!(
        count(1, "inline_tasks"),
        0.0,
        "some plans did not go through the store"
    );
    println!(
        "scale {}, {} files per table, {PARTITIONS} partitions, {rounds} rounds of {:.0} tasks, {}",
        tpch::SCALE,
        tpch::FILES_PER_TABLE,
        count(1, "shared_tasks") / rounds as f64,
        if cfg!(debug_assertions) {
            "unoptimized"
        } else {
            "optimized"
        },
    );

    // Ballista's own messages are measured as it hands them to the launcher.
    let stock = [
        megabytes(1, "stock_plan_bytes"),
        megabytes(1, "stock_launch_bytes"),
    ];
    let sent = |side| {
        ["plan_bytes", "launch_bytes"]
            .map(|it| megabytes(side, it) + megabytes(side, "writer_bytes"))
    };
    println!("\nMB per round, to executors and writers together");
    println!(
        "{:12}{:>9}{:>9}{:>16}{:>9}",
        "", "plans", "saving", "whole messages", "saving"
    );
    for (name, [plans, all]) in CONTENDERS.iter().zip([stock, sent(0), sent(1)]) {
        let name = format!("{name:?}");
        let savings = [stock[0] / plans, stock[1] / all];
        println!(
            "{name:12}{plans:9.2}{:8.1}x{all:16.2}{:8.1}x",
            savings[0], savings[1]
        );
    }
    println!("of which to writers: {:.2}", megabytes(1, "writer_bytes"));

    println!("\nTime against stock: in total, and per query (geometric mean, 95% interval)");
    let per_round = |contender: usize| seconds.iter().map(|it| it[contender]).collect::<Vec<_>>();
    let total = |contender| per_round(contender).iter().sum::<f64>();
    for (contender, name) in CONTENDERS.iter().enumerate() {
        let [low, mean, high] = geometric_mean(&ratios[contender]);
        println!(
            "{:12}{:7.3}{mean:8.3} ({low:.3} to {high:.3})   seconds per round {:.1?}",
            format!("{name:?}"),
            total(contender) / total(0),
            per_round(contender),
        );
    }
    if all_queries {
        assert!(
            stock[0] / sent(1)[0] >= LEAST_SAVING,
            "plans shrink less than {LEAST_SAVING} times"
        );
    }
}

/// The mean, between the ends of its 95% interval.
fn geometric_mean(ratios: &[f64]) -> [f64; 3] {
    let count = ratios.len() as f64;
    let mean = ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / count;
    let squares = ratios
        .iter()
        .map(|ratio| (ratio.ln() - mean).powi(2))
        .sum::<f64>();
    let margin = 1.96 * (squares / (count - 1.0) / count).sqrt();
    [mean - margin, mean, mean + margin].map(f64::exp)
}
