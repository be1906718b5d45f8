//! The report for a terminal.

use std::io::{self, Write};

use super::report::{Report, Sends};
use crate::output::printable;
use crate::units::count;

pub fn write(out: &mut impl Write, reports: &[Report]) -> io::Result<()> {
    for (report, number) in reports.iter().zip(1..) {
        if number > 1 {
            writeln!(out)?;
        }

        let slices = count(report.slices as u64, "slice", "slices");
        let initplans = count(report.initplans as u64, "InitPlan", "InitPlans");
        let rounds = count(report.rounds as u64, "round", "rounds");
        writeln!(out, "Statement {number}: {slices}, {initplans}, {rounds}")?;

        stages(out, report)?;
        edges(out, report)?;
        shared_scans(out, report)?;
        savings(out, &report.sends)?;
    }
    Ok(())
}

fn stages(out: &mut impl Write, report: &Report) -> io::Result<()> {
    writeln!(out, "\n  Round  Slice  Placement    Processes  Operators")?;

    let mut stages: Vec<_> = report.stages.iter().collect();
    stages.sort_by_key(|stage| stage.round);
    for stage in stages {
        let row = format!(
            "  {:>5}  {:>5}  {:<11}  {:>9}  {}",
            stage.round,
            stage.slice,
            stage.placement,
            stage.processes,
            printable(&stage.outline().join(", "))
        );
        writeln!(out, "{}", row.trim_end())?;
    }
    Ok(())
}

fn edges(out: &mut impl Write, report: &Report) -> io::Result<()> {
    if !report.edges.is_empty() {
        writeln!(
            out,
            "\n  Edge      Motion                 Processes  When staged"
        )?;
    }

    for (edge, &materialized) in report.edges.iter().zip(&report.materialized) {
        let ends = format!("{} -> {}", edge.sender, edge.receiver);
        let sides = format!("{}:{}", edge.senders, edge.receivers);
        let mode = if materialized {
            "materialized"
        } else {
            "streaming"
        };
        writeln!(out, "  {ends:<8}  {:<21}  {sides:>9}  {mode}", edge.kind)?;
    }
    Ok(())
}

fn shared_scans(out: &mut impl Write, report: &Report) -> io::Result<()> {
    if !report.shared_scans.is_empty() {
        writeln!(out)?;
    }
    for scan in report.shared_scans {
        writeln!(
            out,
            "  Shared scan {}: slice {} fills it, slice {} reads it",
            scan.share, scan.producer, scan.consumer
        )?;
    }
    Ok(())
}

fn savings(out: &mut impl Write, sends: &Sends) -> io::Result<()> {
    writeln!(out)?;
    if sends.per_process == 0 {
        return writeln!(
            out,
            "  The plan runs in the coordinator and is sent nowhere."
        );
    }

    writeln!(
        out,
        "  {} on {}: sending per host takes {} of the plan instead of {} ({}% fewer).",
        count(sends.per_process, "segment process", "segment processes"),
        count(sends.hosts.into(), "host", "hosts"),
        count(sends.per_host, "copy", "copies"),
        sends.per_process,
        (sends.per_process - sends.per_host) * 100 / sends.per_process
    )
}
