//! Times a lookahead against a plain loop over the same source.

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use plancast::Result;
use plancast::lookahead::{Lookahead, Pool};

use crate::harness::trial::Effort;
use crate::report::{Cell, Report, Table, progress};

struct Case {
    name: &'static str,
    sources: usize,
    batches: u64,
    fetch: fn(),
    consume: fn(),
}

const SLOW: Case = Case {
    name: "100 batches, 1 ms + 1 ms",
    sources: 1,
    batches: 100,
    fetch: || thread::sleep(Duration::from_millis(1)),
    consume: || compute(Duration::from_millis(1)),
};

const CASES: [Case; 3] = [
    SLOW,
    Case {
        name: "merge of two such sources",
        sources: 2,
        ..SLOW
    },
    Case {
        name: "20,000 batches, 5 µs in all",
        sources: 1,
        batches: 20_000,
        fetch: || compute(Duration::from_nanos(2500)),
        consume: || compute(Duration::from_nanos(2500)),
    },
];

fn compute(time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {}
}

fn source(case: &Case) -> impl Iterator<Item = Result<u64>> + use<> {
    let fetch = black_box(case.fetch);
    (0..case.batches).map(move |batch| {
        fetch();
        Ok(batch)
    })
}

/// Opens the sources and merges them in key order. Returns the seconds that it took.
fn merge<I: Iterator<Item = Result<u64>>>(case: &Case, open: impl Fn() -> I) -> f64 {
    let start = Instant::now();
    let mut sources: Vec<_> = (0..case.sources).map(|_| open()).collect();
    let take = |source: &mut I| source.next().map(Result::unwrap);
    let mut heads: Vec<_> = sources.iter_mut().map(take).collect();

    let mut consumed = 0;
    while let Some(least) = position_of_least(&heads) {
        (case.consume)();
        consumed += 1;
        heads[least] = take(&mut sources[least]);
    }

    assert_eq!(consumed, case.batches * case.sources as u64);
    start.elapsed().as_secs_f64()
}

/// `None` once every source has ended.
fn position_of_least(heads: &[Option<u64>]) -> Option<usize> {
    let keys = heads
        .iter()
        .enumerate()
        .filter_map(|(position, head)| Some(((*head)?, position)));
    keys.min().map(|(_, position)| position)
}

fn median(samples: impl Iterator<Item = f64>) -> f64 {
    let mut samples: Vec<_> = samples.collect();
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

pub fn run(effort: Effort, report: &Report) -> anyhow::Result<()> {
    progress("lookahead");
    let mut table = Table::new(
        "Fetching a batch ahead",
        &["Case", "A plain loop, ms", "Lookahead's time"],
    );
    let pool = Pool::new(2);
    for case in &CASES {
        let plain = || merge(case, || source(case));
        let ahead = || {
            merge(case, || {
                Lookahead::builder(source(case))
                    .spawner(pool.clone())
                    .build()
            })
        };

        // They take turns at going first.
        let round = |round: u32| {
            if round.is_multiple_of(2) {
                (plain(), ahead())
            } else {
                let ahead = ahead();
                (plain(), ahead)
            }
        };
        let rounds: Vec<_> = (0..effort.times(21)).map(round).collect();

        table.row([
            case.name.into(),
            median(rounds.iter().map(|(plain, _)| plain * 1e3)).into(),
            Cell::ratio(median(rounds.iter().map(|(plain, ahead)| ahead / plain))),
        ]);
    }
    report.print(&table)
}
