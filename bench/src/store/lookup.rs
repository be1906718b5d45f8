//! Finding an entry, taking a view and releasing it, in an almost empty and an almost full table.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use plancast::{Keep, Key, Reader, Store, Writer};

use crate::harness::samples::Series;
use crate::harness::scratch::Scratch;
use crate::harness::trial::Effort;
use crate::harness::{TIMEOUT, checksum};
use crate::report::{Bound, Cell, Report, Table, progress};

const LOOKUPS: usize = 4096;

pub fn run(effort: Effort, report: &mut Report) -> Result<()> {
    progress("lookup");
    let scratch = Scratch::new()?;

    // The second shows the table's own cost. The third adds that of missing the processor's caches.
    let mut cases = [
        Case::new(&scratch, 4, 4)?,
        Case::new(&scratch, 4096, 4)?,
        Case::new(&scratch, 4096, 4096)?,
    ];

    let mut random = fastrand::Rng::with_seed(1);
    let start = Instant::now();
    while start.elapsed() < effort.budget(1000) {
        for case in &mut cases {
            case.sample(&mut random)?;
        }
    }

    let columns = ["Live entries", "Entries asked for", "Median ns"];
    let mut table = Table::new("A look-up, view and release", &columns);
    for case in &cases {
        table.row([
            Cell::Count(case.queries.len() as u64),
            Cell::Count(case.asked as u64),
            (case.times.median() * 1e3 / LOOKUPS as f64).into(),
        ]);
    }

    for (case, keys) in cases[1..]
        .iter()
        .zip(["4 keys at a time", "every key in turn"])
    {
        let ratio = case.times.median() / cases[0].times.median();
        let measure = format!("A look-up among 4,096 entries ÷ among 4, {keys}");
        report.ratio_target(measure, ratio, Bound::AtMost(1.5));
    }
    report.print(&table)
}

struct Case {
    /// One for each live entry.
    queries: Vec<u64>,
    /// How many of them a sample picks at random and asks for.
    asked: usize,
    reader: Reader,
    _leases: Writer,
    times: Series,
}

impl Case {
    fn new(scratch: &Scratch, entries: u64, asked: usize) -> Result<Self> {
        let store = Store::options().create(scratch.path(format!("{asked}-of-{entries}")))?;
        let writer = store.writer()?;
        let reader = store.reader()?;

        let queries: Vec<_> = (0..entries).collect();
        for &query in &queries {
            let key = Key::new(1, query, 0);
            writer.publish(key, &query.to_le_bytes(), Keep::lease(), TIMEOUT)?;
        }

        Ok(Self {
            queries,
            asked,
            reader,
            _leases: writer,
            times: Series::default(),
        })
    }

    fn sample(&mut self, random: &mut fastrand::Rng) -> Result<()> {
        random.shuffle(&mut self.queries);

        let start = Instant::now();
        for &query in self.queries[..self.asked].iter().cycle().take(LOOKUPS) {
            let view = self
                .reader
                .try_view(Key::new(1, query, 0))?
                .context("an entry is gone")?;
            ensure!(
                checksum(view.bytes()?) == query,
                "a look-up found another entry"
            );
        }
        self.times.push(start.elapsed());
        Ok(())
    }
}
