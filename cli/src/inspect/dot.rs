//! The report as one Graphviz graph: a box for each stage, inside a frame for each group.

use std::collections::HashMap;
use std::io::{self, Write};

use super::report::{Report, Stage};
use crate::output::printable;

pub fn write(out: &mut impl Write, reports: &[Report]) -> io::Result<()> {
    writeln!(out, "digraph plan {{")?;
    writeln!(out, "  rankdir=BT;")?;
    writeln!(out, "  labelloc=b;")?;
    writeln!(out, "  node [shape=box];")?;

    for (report, id) in reports.iter().zip(1..) {
        writeln!(out, "  subgraph cluster_{id} {{")?;
        writeln!(out, "    label=\"statement {id}\";")?;
        groups(out, report, id)?;
        edges(out, report, id)?;
        writeln!(out, "  }}")?;
    }
    writeln!(out, "}}")
}

fn groups(out: &mut impl Write, report: &Report, id: usize) -> io::Result<()> {
    let stages: HashMap<_, _> = report
        .stages
        .iter()
        .map(|stage| (stage.slice, stage))
        .collect();

    for (index, group) in report.groups.iter().enumerate() {
        let label = format!("round {}, wave {}", group.round, group.wave);
        writeln!(out, "    subgraph cluster_{id}_{index} {{")?;
        writeln!(out, "      label=\"{label}\";")?;
        writeln!(out, "      style=rounded;")?;

        for slice in &group.stages {
            let label = stage_label(stages[slice]);
            writeln!(out, "      s{id}_{slice} [label=\"{label}\"];")?;
        }
        writeln!(out, "    }}")?;
    }
    Ok(())
}

/// In a label, `\n` ends a centred line and `\l` one on the left.
fn stage_label(stage: &Stage) -> String {
    let mut label = format!(
        "slice {}: {} ({})\\n",
        stage.slice, stage.placement, stage.processes
    );
    for name in stage.outline() {
        label += &escape(&name);
        label += "\\l";
    }
    label
}

fn edges(out: &mut impl Write, report: &Report, id: usize) -> io::Result<()> {
    let mut arrow = |from: u32, to: u32, label: &str, style: &str| {
        let attributes = format!("label=\"{label}\", style={style}");
        writeln!(out, "    s{id}_{from} -> s{id}_{to} [{attributes}];")
    };

    for (edge, &materialized) in report.edges.iter().zip(&report.materialized) {
        let label = format!("{} {}:{}", edge.kind, edge.senders, edge.receivers);
        if materialized {
            let label = label + "\\nmaterialized";
            arrow(edge.sender, edge.receiver, &label, "bold")?;
        } else {
            arrow(edge.sender, edge.receiver, &label, "solid")?;
        }
    }

    for scan in report.shared_scans {
        let label = format!("shared scan {}", scan.share);
        arrow(scan.producer, scan.consumer, &label, "dashed")?;
    }
    Ok(())
}

/// Graphviz expands backslash sequences and HTML entities even in a quoted label.
fn escape(text: &str) -> String {
    printable(text)
        .replace('\\', "\\\\")
        .replace('"', "\\\"")
        .replace('&', "&amp;")
}
