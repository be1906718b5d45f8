//! What `run` counted for one plan. The field names are those of `--json`.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use anyhow::Result;
use plancast::Outcomes;
use serde::Serialize;

use super::task::Report;
use crate::output;
use crate::units::{count, size, time};

const TIMELINE_COLUMNS: u64 = 40;

#[derive(Default, Serialize)]
pub struct Measurement {
    pub bytes: usize,
    pub readers: u64,
    pub plan_transfers: u64,
    pub wire_bytes: u64,
    pub viewed_bytes: u64,
    pub sha256: BTreeSet<String>,
    pub entries_freed: u64,
    pub entries_left: usize,
    pub elapsed_us: u64,
    #[serde(flatten)]
    pub shape: Option<Shape>,
}

/// What only a replayed statement has.
#[derive(Default, Serialize)]
pub struct Shape {
    pub statement: usize,
    pub slices: usize,
    pub rounds: usize,
    pub operators: u64,
    pub mailboxes_written: u64,
    pub mailboxes_read: u64,
    pub groups: Vec<TimedGroup>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct TimedGroup {
    pub round: usize,
    pub wave: usize,
    pub stages: Vec<u32>,
    pub started_us: u64,
    pub finished_us: u64,
}

impl Measurement {
    /// Counts the tasks that ran on hosts, and returns every task's report.
    pub fn add(&mut self, outcomes: &Outcomes) -> Result<Vec<Report>> {
        let mut reports = Vec::new();
        for outcome in outcomes.tasks.iter().filter(|outcome| outcome.ran) {
            let report: Report = serde_json::from_slice(&outcome.data)?;
            if outcome.host.is_some() {
                self.readers += 1;
                self.viewed_bytes += report.bytes;
                self.sha256.insert(report.sha256.clone());
            }
            reports.push(report);
        }
        Ok(reports)
    }

    pub fn print_json(&self, file: &str) -> io::Result<()> {
        #[derive(Serialize)]
        struct Named<'a> {
            file: &'a str,
            #[serde(flatten)]
            measurement: &'a Measurement,
        }
        output::json(&Named {
            file,
            measurement: self,
        })
    }

    pub fn print_text(&self, file: &str) -> io::Result<()> {
        let title = match &self.shape {
            Some(shape) => format!("{file}, statement {}", shape.statement),
            None => file.into(),
        };
        let bytes = size(self.bytes as u64);
        let readers = count(self.readers, "reader", "readers");
        let elapsed = time(Duration::from_micros(self.elapsed_us));
        output::line("")?;
        output::line(&format!("{title}: {bytes} to {readers} in {elapsed}"))?;

        let transfers = count(self.plan_transfers, "transfer", "transfers");
        let wire = size(self.wire_bytes);
        output::line(&format!("  sent    {transfers}, {wire} on the wire"))?;

        let viewed = size(self.viewed_bytes);
        output::line(&format!("  viewed  {viewed} in place, {}", self.digests()))?;
        output::line(&format!("  saved   {}", self.saving()))?;

        let freed = count(self.entries_freed, "entry", "entries");
        output::line(&format!("  freed   {freed}, {} left", self.entries_left))?;

        if let Some(shape) = &self.shape {
            shape.print_text()?;
        }
        Ok(())
    }

    fn digests(&self) -> String {
        let distinct = self.sha256.len() as u64;
        match self.sha256.first() {
            Some(digest) if distinct == 1 => format!("all with SHA-256 {digest:.16}..."),
            _ => count(distinct, "distinct stage", "distinct stages"),
        }
    }

    fn saving(&self) -> String {
        let copies = (self.bytes as u64).saturating_mul(self.readers);
        match copies.saturating_sub(self.wire_bytes) {
            0 => "nothing, at this size".into(),
            saved => format!("{} against a copy for each reader", size(saved)),
        }
    }
}

impl Shape {
    pub fn add(&mut self, reports: &[Report]) {
        for report in reports {
            self.operators += report.operators;
            self.mailboxes_written += report.mailboxes_written;
            self.mailboxes_read += report.mailboxes_read;
        }
    }

    fn print_text(&self) -> io::Result<()> {
        output::line(&format!(
            "  ran     {} in {}: {} walked, {} written, {} read",
            count(self.slices as u64, "slice", "slices"),
            count(self.rounds as u64, "round", "rounds"),
            count(self.operators, "operator", "operators"),
            count(self.mailboxes_written, "mailbox", "mailboxes"),
            self.mailboxes_read
        ))?;

        let last_finish = self.groups.iter().map(|group| group.finished_us).max();
        let end_us = last_finish.unwrap_or(0) + 1;
        let header = ["ROUND", "WAVE", "SLICES", "STARTED", "FINISHED", "TIMELINE"];
        let rows = self.groups.iter().map(|group| group.row(end_us));
        output::line("")?;
        output::bytes(output::table(header, rows).as_bytes())
    }
}

impl TimedGroup {
    /// Its row of a table whose timeline ends at `end_us`.
    fn row(&self, end_us: u64) -> [String; 6] {
        let column = |micros: u64| (micros * TIMELINE_COLUMNS / end_us) as usize;
        let first = column(self.started_us);
        let length = column(self.finished_us).saturating_sub(first).max(1);

        let slices: Vec<_> = self.stages.iter().map(u32::to_string).collect();
        [
            self.round.to_string(),
            self.wave.to_string(),
            slices.join(","),
            time(Duration::from_micros(self.started_us)),
            time(Duration::from_micros(self.finished_us)),
            " ".repeat(first) + &"#".repeat(length),
        ]
    }
}
