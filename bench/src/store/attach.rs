//! A new process opens a store, takes one view and lets go of everything. It times itself, so that
//! `exec` does not drown the figure.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use plancast::{Keep, Key, Store};
use serde::{Deserialize, Serialize};

use crate::Role;
use crate::harness::fleet::{Fleet, answer};
use crate::harness::race::Series;
use crate::harness::scratch::Scratch;
use crate::harness::{PATIENCE, checksum, noise};
use crate::options::Options;
use crate::report::{Bound, Report, Table, progress, size};

const KEY: Key = Key::new(1, 1, 0);

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    progress("attach");
    let (scratch, plan) = (Scratch::new()?, noise(8 << 10));
    let mut cases = Vec::new();
    for bytes in [32 << 20, 1 << 30] {
        let store = Store::options()
            .size(bytes as u64)
            .create(scratch.path(bytes.to_string()))?;
        let writer = store.writer()?;
        writer.publish(KEY, &plan, Keep::lease(), PATIENCE)?;
        cases.push((size(bytes), store, writer, Series::default()));
    }
    let start = Instant::now();
    while start.elapsed() < options.budget(1500) {
        for (_, store, _, times) in &mut cases {
            let role = Role::Newcomer(Newcomer(store.path().into()));
            let (time, sum): (_, u64) = Fleet::default().ask(role)?;
            ensure!(sum == checksum(&plan), "a new process saw other bytes");
            times.push(time);
        }
    }
    let title = "Attach, first view and detach in a new process";
    let mut table = Table::new(title, &["Store", "Median µs", "p99 µs"]);
    for (name, _, _, times) in &cases {
        table.row([
            name.as_str().into(),
            times.median().into(),
            times.p99().into(),
        ]);
    }
    let ratio = cases[1].3.median() / cases[0].3.median();
    report.target(
        "Attach, view and detach: a 1 GiB store ÷ 32 MiB",
        ratio,
        "×",
        Bound::INDEPENDENT,
    );
    report.print(&table)
}

#[derive(Serialize, Deserialize)]
pub struct Newcomer(PathBuf);

impl Newcomer {
    pub fn play(self) -> Result<()> {
        let start = Instant::now();
        let sum = checksum(
            Store::open(&self.0)?
                .reader()?
                .wait(KEY, PATIENCE)?
                .bytes()?,
        );
        answer(&(start.elapsed(), sum))
    }
}
