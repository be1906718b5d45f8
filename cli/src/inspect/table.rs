//! The report for a terminal.

use std::io::{self, Write};

use super::report::{Report, Sends};
use crate::output::printable;
use crate::units::count;

pub fn write(out: &mut impl Write, reports: &[Report]) -> io::Result<()> {
    for (index, report) in reports.iter().enumerate() {
        if index > 0 {
            writeln!(out)?;
        }
        let slices = count(report.slices as u64, "slice", "slices");
        let initplans = count(report.initplans as u64, "InitPlan", "InitPlans");
        let rounds = count(report.rounds as u64, "round", "rounds");
        writeln!(
            out,
            "Statement {}: {slices}, {initplans}, {rounds}",
            index + 1
        )?;
        stages(out, report)?;
        edges(out, report)?;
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

fn savings(
    out: &mut impl Write,
    &Sends {
        hosts,
        per_process,
        per_host,
    }: &Sends,
) -> io::Result<()> {
    if per_process == 0 {
        return writeln!(
            out,
            "\n  The plan runs in the coordinator and is sent nowhere."
        );
    }
    writeln!(
        out,
        "\n  {} on {}: sending per host takes {} of the plan instead of {per_process} ({}% fewer).",
        count(per_process, "segment process", "segment processes"),
        count(hosts.into(), "host", "hosts"),
        count(per_host, "copy", "copies"),
        (per_process - per_host) * 100 / per_process
    )
}
