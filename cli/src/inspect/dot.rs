//! The report as one Graphviz graph: a box for each stage, inside a frame for each group.

use std::collections::HashMap;
use std::io::{self, Write};

use super::report::Report;
use crate::output::printable;

pub fn write(out: &mut impl Write, reports: &[Report]) -> io::Result<()> {
    writeln!(
        out,
        "digraph plan {{\n  rankdir=BT;\n  labelloc=b;\n  node [shape=box];"
    )?;
    for (report, id) in reports.iter().zip(1..) {
        writeln!(
            out,
            "  subgraph cluster_{id} {{\n    label=\"statement {id}\";"
        )?;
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
        writeln!(out, "    subgraph cluster_{id}_{index} {{")?;
        writeln!(
            out,
            "      label=\"round {}, wave {}\";\n      style=rounded;",
            group.round, group.wave
        )?;
        for slice in &group.stages {
            let stage = stages[slice];
            let operators: String = stage
                .outline()
                .iter()
                .map(|name| escape(name) + "\\l")
                .collect();
            let title = format!("slice {slice}: {} ({})", stage.placement, stage.processes);
            writeln!(
                out,
                "      s{id}_{slice} [label=\"{title}\\n{operators}\"];"
            )?;
        }
        writeln!(out, "    }}")?;
    }
    Ok(())
}

fn edges(out: &mut impl Write, report: &Report, id: usize) -> io::Result<()> {
    for (edge, &materialized) in report.edges.iter().zip(&report.materialized) {
        let (note, style) = if materialized {
            ("\\nmaterialized", "bold")
        } else {
            ("", "solid")
        };
        let label = format!("{} {}:{}{note}", edge.kind, edge.senders, edge.receivers);
        writeln!(
            out,
            "    s{id}_{} -> s{id}_{} [label=\"{label}\", style={style}];",
            edge.sender, edge.receiver
        )?;
    }
    for scan in report.shared_scans {
        let attributes = format!("label=\"shared scan {}\", style=dashed", scan.share);
        writeln!(
            out,
            "    s{id}_{} -> s{id}_{} [{attributes}];",
            scan.producer, scan.consumer
        )?;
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
