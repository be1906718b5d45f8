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
pub struct Line {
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
    pub groups: Vec<Group>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Group {
    pub round: usize,
    pub wave: usize,
    pub stages: Vec<u32>,
    pub started_us: u64,
    pub finished_us: u64,
}

impl Line {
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
            line: &'a Line,
        }
        output::json(&Named { file, line: self })
    }

    pub fn print_text(&self, file: &str) -> io::Result<()> {
        let title = match &self.shape {
            Some(shape) => format!("{file}, statement {}", shape.statement),
            None => file.into(),
        };
        let readers = count(self.readers, "reader", "readers");
        let elapsed = time(Duration::from_micros(self.elapsed_us));
        let digests = match self.sha256.first() {
            Some(digest) if self.sha256.len() == 1 => format!("all with SHA-256 {digest:.16}..."),
            _ => count(
                self.sha256.len() as u64,
                "distinct stage",
                "distinct stages",
            ),
        };
        let copies = (self.bytes as u64).saturating_mul(self.readers);
        let saved = match copies
            .checked_sub(self.wire_bytes)
            .filter(|&saved| saved > 0)
        {
            Some(saved) => format!("{} against a copy for each reader", size(saved)),
            None => "nothing, at this size".into(),
        };
        let transfers = count(self.plan_transfers, "transfer", "transfers");
        let freed = count(self.entries_freed, "entry", "entries");
        let lines = [
            String::new(),
            format!(
                "{title}: {} to {readers} in {elapsed}",
                size(self.bytes as u64)
            ),
            format!(
                "  sent    {transfers}, {} on the wire",
                size(self.wire_bytes)
            ),
            format!("  viewed  {} in place, {digests}", size(self.viewed_bytes)),
            format!("  saved   {saved}"),
            format!("  freed   {freed}, {} left", self.entries_left),
        ];
        lines.iter().try_for_each(|line| output::line(line))?;
        self.shape.as_ref().map_or(Ok(()), Shape::print_text)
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
        let end = self
            .groups
            .iter()
            .map(|group| group.finished_us)
            .max()
            .unwrap_or(0)
            + 1;
        let column = |micros: u64| (micros * TIMELINE_COLUMNS / end) as usize;
        let row = |group: &Group| {
            let slices: Vec<_> = group.stages.iter().map(u32::to_string).collect();
            let (first, last) = (column(group.started_us), column(group.finished_us));
            [
                group.round.to_string(),
                group.wave.to_string(),
                slices.join(","),
                time(Duration::from_micros(group.started_us)),
                time(Duration::from_micros(group.finished_us)),
                " ".repeat(first) + &"#".repeat(last.saturating_sub(first).max(1)),
            ]
        };
        let header = ["ROUND", "WAVE", "SLICES", "STARTED", "FINISHED", "TIMELINE"];
        output::line("")?;
        output::bytes(output::table(header, self.groups.iter().map(row)).as_bytes())
    }
}
