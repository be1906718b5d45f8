//! The grid's tables, JSON lines, targets and chart.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::json;

use super::{Contender, KIB, MIB, Reading};
use crate::harness::race::Samples;
use crate::options::{Options, name_of};
use crate::report::chart::{self, Panel};
use crate::report::{Bound, Cell, Format, Report, Table, size};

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

pub fn publish(cells: &[Measured], options: &Options, report: &mut Report) -> Result<()> {
    let grid = Grid(cells);
    if report.format == Format::Json {
        report.print_raw(
            &cells
                .iter()
                .map(|cell| json(cell, options.quick))
                .collect::<String>(),
        )?;
    } else {
        for reading in [Reading::Share, Reading::All] {
            grid.tables(reading)
                .iter()
                .try_for_each(|table| report.print(table))?;
        }
    }
    // Readers of that output expect nothing but cells.
    if !(options.quick && report.format == Format::Json) {
        grid.judge(report);
    }
    options
        .chart
        .as_deref()
        .map_or(Ok(()), |path| grid.chart(path))
}

fn json(
    Measured {
        shape,
        contender,
        cold,
        warm,
    }: &Measured,
    is_quick: bool,
) -> String {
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
            table("cold µs (the first plan in new processes)", &|cell| {
                (cell.cold.done.len() > 0).then(|| cell.cold.done.median().into())
            }),
            table("warm samples", &|cell| {
                Some(Cell::Count(cell.warm.done.len() as u64))
            }),
        ]
    }

    fn judge(&self, report: &mut Report) {
        use Bound::{Above, AtLeast, AtMost};
        use Contender::{Arena, Iceoryx2, Plancast, Tcp, Unix};
        for (reading, what) in [(Reading::Share, "Own share"), (Reading::All, "Everything")] {
            let (shapes, _) = self.axes(reading);
            let mut worst = |slower, faster, applies: &dyn Fn(u32, usize) -> bool, bound: Bound| {
                let ratios: Vec<_> = shapes
                    .iter()
                    .filter(|shape| shape.readers >= 16 && applies(shape.readers, shape.bytes))
                    .filter_map(|&shape| Some((self.ratio(shape, slower, faster)?, shape)))
                    .collect();
                let sign = if matches!(bound, AtMost(_)) {
                    1.0
                } else {
                    -1.0
                };
                let worst = ratios
                    .iter()
                    .max_by(|a, b| (sign * a.0).total_cmp(&(sign * b.0)));
                let Some(&(ratio, shape)) = worst else { return };
                let met = ratios
                    .iter()
                    .filter(|(ratio, _)| bound.admits(*ratio))
                    .count();
                let cells = match ratios.len() {
                    1 => format!("at {}", shape.name()),
                    all => format!("worst at {}; {met} of {all} cells meet it", shape.name()),
                };
                let pair = format!("{} ÷ {}", name_of(&slower), name_of(&faster));
                report.target(format!("{what}: {pair}, {cells}"), ratio, "×", bound);
            };
            worst(Plancast, Arena, &|_, _| true, AtMost(1.25));
            worst(Iceoryx2, Plancast, &|_, _| true, Above(1.0));
            worst(
                Iceoryx2,
                Plancast,
                &|readers, bytes| readers == 64 && bytes <= MIB,
                AtLeast(1.8),
            );
            worst(
                Tcp,
                Plancast,
                &|readers, bytes| (readers, bytes) == (64, MIB),
                AtLeast(40.0),
            );
            let may_tie = |readers, bytes| (readers, bytes) == (16, 8 * KIB);
            for socket in [Unix, Tcp] {
                worst(
                    socket,
                    Plancast,
                    &|readers, bytes| !may_tie(readers, bytes),
                    Above(1.0),
                );
                worst(Plancast, socket, &may_tie, AtMost(1.1));
            }
        }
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
        std::fs::write(
            path,
            chart::draw(&title, &labels, Contender::Plancast.label(), &panels),
        )
        .with_context(|| format!("write {}", path.display()))
    }
}
