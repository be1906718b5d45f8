//! A new process opens a store, takes one view and lets go of everything. It times itself, so that
//! `exec` does not drown the figure.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use plancast::{Keep, Key, Store, Writer};
use serde::{Deserialize, Serialize};

use crate::harness::processes::{Processes, Role, answer};
use crate::harness::samples::Series;
use crate::harness::scratch::Scratch;
use crate::harness::trial::Effort;
use crate::harness::{TIMEOUT, checksum, noise};
use crate::report::{Bound, Report, Table, progress, size};

const KEY: Key = Key::new(1, 1, 0);

struct Case {
    bytes: usize,
    store: Store,
    _lease: Writer,
    times: Series,
}

pub fn run(effort: Effort, report: &mut Report) -> Result<()> {
    progress("attach");
    let scratch = Scratch::new()?;
    let plan = noise(8 << 10);

    let mut cases = Vec::new();
    for bytes in [32 << 20, 1 << 30] {
        let store = Store::options()
            .size(bytes as u64)
            .create(scratch.path(bytes.to_string()))?;
        let writer = store.writer()?;
        writer.publish(KEY, &plan, Keep::lease(), TIMEOUT)?;
        cases.push(Case {
            bytes,
            store,
            _lease: writer,
            times: Series::default(),
        });
    }

    let start = Instant::now();
    while start.elapsed() < effort.budget(1500) {
        for case in &mut cases {
            let role = Attacher(case.store.path().into());
            let (time, sum): (Duration, u64) = Processes::default().ask(role)?;
            ensure!(sum == checksum(&plan), "a new process saw other bytes");
            case.times.push(time);
        }
    }

    let title = "Attach, first view and detach in a new process";
    let mut table = Table::new(title, &["Store", "Median µs", "p99 µs"]);
    for case in &cases {
        table.row([
            size(case.bytes).into(),
            case.times.median().into(),
            case.times.p99().into(),
        ]);
    }

    let measure = "Attach, view and detach: a 1 GiB store ÷ 32 MiB";
    let ratio = cases[1].times.median() / cases[0].times.median();
    report.ratio_target(measure, ratio, Bound::INDEPENDENT);
    report.print(&table)
}

#[derive(Serialize, Deserialize)]
pub struct Attacher(PathBuf);

impl Role for Attacher {
    fn run(self) -> Result<()> {
        let start = Instant::now();
        let sum = {
            let store = Store::open(&self.0)?;
            let reader = store.reader()?;
            let view = reader.wait(KEY, TIMEOUT)?;
            checksum(view.bytes()?)
        };
        answer(&(start.elapsed(), sum))
    }
}
