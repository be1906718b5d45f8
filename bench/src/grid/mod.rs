//! One writer hands a plan to the readers of one host: every contender, by readers and bytes.

mod args;
mod contenders;
mod iceoryx;
mod reader;
mod results;
mod sender;
mod work;

use anyhow::Result;
pub use args::Args;
use contenders::Contender;
pub use reader::GridReader;
use results::{Measured, Shape};
use sender::start;
use work::{Reading, Work};

use crate::harness::MIB;
use crate::harness::processes::proc_number;
use crate::harness::samples::Samples;
use crate::harness::trial::{Effort, interleave};
use crate::report::{Report, name_of, progress, size};

pub fn run(args: &Args, effort: Effort, report: &Report) -> Result<()> {
    let readings = args.readings();

    let mut cells = Vec::new();
    for readers in args.reader_counts() {
        for bytes in args.sizes() {
            progress(format_args!("grid: {readers} × {}", size(bytes)));
            let contenders = that_fit(args.contenders(), readers, bytes)?;
            cells.extend(measure(effort, &contenders, &readings, readers, bytes)?);
        }
    }
    results::publish(&cells, args, report)
}

/// Leaves out the contenders that keep a copy per reader, if those copies would not fit in memory.
fn that_fit(mut contenders: Vec<Contender>, readers: u32, bytes: usize) -> Result<Vec<Contender>> {
    let copiers = contenders
        .iter()
        .filter(|contender| contender.copies())
        .count();
    let needed = (copiers * bytes) as u64 * u64::from(readers);

    if needed > proc_number("meminfo", "MemAvailable")? / 3 * 2 {
        for contender in contenders.extract_if(.., |contender| contender.copies()) {
            eprintln!(
                "{} is left out: too little memory for a copy per reader",
                name_of(&contender)
            );
        }
    }
    Ok(contenders)
}

fn measure(
    effort: Effort,
    contenders: &[Contender],
    readings: &[Reading],
    readers: u32,
    bytes: usize,
) -> Result<Vec<Measured>> {
    let mut cells = Vec::new();
    for &reading in readings {
        for &contender in contenders
            .iter()
            .filter(|contender| contender.allows(reading))
        {
            cells.push(Measured {
                shape: Shape {
                    readers,
                    bytes,
                    reading,
                },
                contender,
                cold: Samples::default(),
                warm: Samples::default(),
            });
        }
    }

    // Each generation is a new set of processes: one more cold sample, and another placement in
    // memory.
    let is_heavy = readers as usize * bytes > 256 * MIB;
    let generations = if is_heavy { 1 } else { 3 };
    let budget = effort.budget(if readers > 64 { 500 } else { 300 }) / generations;

    for _ in 0..generations {
        let mut trials = Vec::new();
        for cell in cells
            .iter()
            .filter(|cell| cell.shape.reading == readings[0])
        {
            trials.push(start(cell.contender, readers, bytes)?);
        }

        for cells in cells.chunk_by_mut(|a, b| a.shape == b.shape) {
            let reading = cells[0].shape.reading;
            let work = &mut Work::new(readers, bytes, reading);

            // Those that drop out when readers read everything come last, and so does that reading.
            trials.truncate(cells.len());
            for (trial, cell) in trials.iter_mut().zip(&mut *cells) {
                reading.announce(&trial.testbed.board);
                if reading == readings[0] {
                    cell.cold.absorb(trial.once(work)?);
                }
            }

            let warm = interleave(&mut trials, work, budget)?;
            for (samples, cell) in warm.into_iter().zip(cells) {
                cell.warm.absorb(samples);
            }
        }
    }
    Ok(cells)
}
