//! Times a lookahead against a plain loop over the same source. `bench/README.md` has the method.

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use plancast::Result;
use plancast::lookahead::{Lookahead, Pool};

const ROUNDS: usize = 21;

struct Case {
    name: &'static str,
    sources: usize,
    batches: u64,
    fetch: fn(),
    consume: fn(),
    /// The most time that the lookahead may take, as a share of the plain loop's.
    target: f64,
}

const SLOW: Case = Case {
    name: "100 batches, 1 ms + 1 ms",
    sources: 1,
    batches: 100,
    fetch: || thread::sleep(Duration::from_millis(1)),
    consume: || compute(Duration::from_millis(1)),
    target: 0.55,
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
        target: 1.05,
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

fn quartiles(mut samples: Vec<f64>) -> [f64; 3] {
    samples.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| samples[(samples.len() - 1) * quarter / 4])
}

fn main() {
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
        let round = |round: usize| {
            if round.is_multiple_of(2) {
                (plain(), ahead())
            } else {
                let ahead = ahead();
                (plain(), ahead)
            }
        };
        let rounds: Vec<_> = (0..ROUNDS).map(round).collect();

        let [_, plain_ms, _] = quartiles(rounds.iter().map(|(plain, _)| plain * 1e3).collect());
        let ratios = quartiles(rounds.iter().map(|(plain, ahead)| ahead / plain).collect());
        let percent = |ratio: f64| (ratio - 1.0) * 100.0;
        let [low, median, high] = ratios.map(percent);

        println!(
            "{:<28} plain {plain_ms:5.1} ms, lookahead {median:+5.1}% \
             (quartiles {low:+.1} to {high:+.1}), target {:+.0}%: {}",
            case.name,
            percent(case.target),
            if ratios[1] <= case.target {
                "met"
            } else {
                "MISSED"
            },
        );
    }
}
