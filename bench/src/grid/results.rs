//! The grid's tables, JSON lines and chart.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::json;

use super::args::Args;
use super::contenders::Contender;
use super::work::Reading;
use crate::harness::samples::Samples;
use crate::report::chart::{self, Panel};
use crate::report::{Cell, Format, Report, Table, name_of, size};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    pub reading: Reading,
    pub readers: u32,
    pub bytes: usize,
}

impl Shape {
    fn name(self) -> String {
        format!("{} × {}", self.readers, size(self.bytes))
    }
}

pub struct Measured {
    pub shape: Shape,
    pub contender: Contender,
    /// Empty for the second reading, which finds the processes warm.
    pub cold: Samples,
    pub warm: Samples,
}

pub fn publish(cells: &[Measured], args: &Args, report: &Report) -> Result<()> {
    let grid = Grid(cells);
    if report.format == Format::Json {
        for cell in cells {
            report.print_raw(&json(cell, args.quick))?;
        }
    } else {
        for reading in [Reading::Share, Reading::All] {
            for table in grid.tables(reading) {
                report.print(&table)?;
            }
        }
    }

    if let Some(path) = &args.chart {
        grid.chart(path)?;
    }
    Ok(())
}

fn json(cell: &Measured, is_quick: bool) -> String {
    let Measured {
        shape,
        contender,
        cold,
        warm,
    } = cell;
    let rounded = |microseconds: f64| (microseconds * 10.0).round() / 10.0;

    let mut line = json!({
        "contender": name_of(contender),
        "readers": shape.readers,
        "bytes": shape.bytes,
        "median_us": rounded(warm.done.median()),
        "p99_us": rounded(warm.done.p99()),
    });

    if !is_quick {
        line["reading"] = name_of(&shape.reading).into();
        line["cpu_us"] = rounded(warm.cpu()).into();
        line["cold_us"] = rounded(cold.done.median()).into();
        line["samples"] = warm.done.len().into();
    }
    format!("{line}\n")
}

struct Grid<'a>(&'a [Measured]);

impl Grid<'_> {
    fn get(&self, shape: Shape, contender: Contender) -> Option<&Measured> {
        self.0
            .iter()
            .find(|cell| cell.shape == shape && cell.contender == contender)
    }

    fn median(&self, shape: Shape, contender: Contender) -> Option<f64> {
        Some(self.get(shape, contender)?.warm.done.median())
    }

    /// How many times as long as `base` the contender takes.
    fn ratio(&self, shape: Shape, contender: Contender, base: Contender) -> Option<f64> {
        Some(self.median(shape, contender)? / self.median(shape, base)?)
    }

    fn axes(&self, reading: Reading) -> (BTreeSet<Shape>, BTreeSet<Contender>) {
        let cells = self.0.iter().filter(|cell| cell.shape.reading == reading);
        cells.map(|cell| (cell.shape, cell.contender)).unzip()
    }

    fn tables(&self, reading: Reading) -> [Table; 6] {
        let (shapes, contenders) = self.axes(reading);
        let columns: Vec<_> = ["Readers × plan".into()]
            .into_iter()
            .chain(contenders.iter().map(name_of))
            .collect();

        let table = |title: &str, figure: &dyn Fn(&Measured) -> Option<Cell>| {
            let what = if reading == Reading::Share {
                "own share"
            } else {
                "everything"
            };
            let mut table = Table::new(format!("Reading {what}: {title}"), &columns);
            for &shape in &shapes {
                let cells = contenders
                    .iter()
                    .map(|&c| self.get(shape, c).and_then(figure));
                if cells.clone().any(|cell| cell.is_some()) {
                    let cells = cells.map(|cell| cell.unwrap_or(Cell::Empty));
                    table.row([shape.name().into()].into_iter().chain(cells));
                }
            }
            table
        };

        [
            table("median µs", &|cell| Some(cell.warm.done.median().into())),
            table("median, as a multiple of plancast's", &|cell| {
                self.ratio(cell.shape, cell.contender, Contender::Plancast)
                    .map(Cell::ratio)
            }),
            table("p99 µs", &|cell| Some(cell.warm.done.p99().into())),
            table("CPU µs per plan, all processes", &|cell| {
                Some(cell.warm.cpu().into())
            }),
            table(
                "cold µs (the first plan in new processes)",
                &|cell| match cell.cold.done.len() {
                    0 => None,
                    _ => Some(cell.cold.done.median().into()),
                },
            ),
            table("warm samples", &|cell| {
                Some(Cell::Count(cell.warm.done.len() as u64))
            }),
        ]
    }

    /// Draws the reader count that is nearest to 64.
    fn chart(&self, path: &Path) -> Result<()> {
        let (shapes, contenders) = self.axes(Reading::Share);
        let readers = shapes
            .iter()
            .map(|shape| shape.readers)
            .min_by_key(|n| n.abs_diff(64));
        let readers = readers.context("the chart needs --reading share")?;

        let panel = |&shape: &Shape| Panel {
            title: format!("{} plan", size(shape.bytes)),
            values: contenders
                .iter()
                .map(|&contender| self.median(shape, contender))
                .collect(),
        };
        let panels: Vec<_> = shapes
            .iter()
            .filter(|s| s.readers == readers)
            .take(3)
            .map(panel)
            .collect();

        let labels: Vec<_> = contenders
            .iter()
            .map(|contender| contender.label())
            .collect();
        let title = format!(
            "Median µs until {readers} processes have each read their share (lower is better)"
        );

        let svg = chart::draw(&title, &labels, Contender::Plancast.label(), &panels);
        std::fs::write(path, svg).with_context(|| format!("write {}", path.display()))
    }
}
