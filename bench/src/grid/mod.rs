//! One writer hands a plan to the readers of one host: every contender, by readers and bytes.

mod contenders;
pub mod iceoryx;
mod results;
mod work;

use anyhow::Result;
use clap::ValueEnum;
pub use contenders::{Contender, ReaderRole};
use results::{Measured, Shape};
pub use work::{Reading, Work};

use crate::harness::fleet::proc_number;
use crate::harness::race::{Samples, race};
use crate::options::{Options, name_of};
use crate::report::{Report, progress, size};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let sizes: Vec<_> = options
        .bytes
        .iter()
        .map(|bytes| bytes.as_u64() as usize)
        .collect();
    let everyone = Contender::value_variants();
    let is_main = |c: &Contender| !c.prunes() && *c != Contender::ArenaTimed;
    let main: Vec<_> = everyone.iter().copied().filter(is_main).collect();
    let all_sizes = [8 * KIB, 64 * KIB, MIB, 16 * MIB];
    let quick = options.quick;
    let readers = choose(&options.readers, quick, &[16, 64], &[1, 16, 64, 256]);
    let sizes = choose(&sizes, quick, &all_sizes[..3], &all_sizes);
    let contenders = choose(&options.contenders, quick, &main, everyone);
    let readings = choose(
        &options.reading,
        quick,
        &[Reading::Share],
        Reading::value_variants(),
    );

    let mut cells = Vec::new();
    for &readers in &readers {
        for &bytes in &sizes {
            progress(format_args!("grid: {readers} × {}", size(bytes)));
            let contenders = that_fit(&contenders, readers, bytes)?;
            cells.extend(measure(options, &contenders, &readings, readers, bytes)?);
        }
    }
    results::publish(&cells, options, report)
}

fn choose<T: Copy + Ord>(given: &[T], is_quick: bool, quick: &[T], full: &[T]) -> Vec<T> {
    let default = if is_quick { quick } else { full };
    let mut chosen = if given.is_empty() { default } else { given }.to_vec();
    chosen.sort();
    chosen.dedup();
    chosen
}

/// Leaves out the contenders that keep a copy per reader, if those copies would not fit in memory.
fn that_fit(contenders: &[Contender], readers: u32, bytes: usize) -> Result<Vec<Contender>> {
    let copiers = contenders
        .iter()
        .filter(|contender| contender.copies())
        .count();
    let needed = (copiers * bytes) as u64 * u64::from(readers);
    let mut contenders = contenders.to_vec();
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
    options: &Options,
    contenders: &[Contender],
    readings: &[Reading],
    readers: u32,
    bytes: usize,
) -> Result<Vec<Measured>> {
    // Each generation is a new set of processes: one more cold sample, and another placement in memory.
    let is_heavy = readers as usize * bytes > 256 * MIB;
    let generations = if is_heavy { 1 } else { 3 };
    let mut cells = Vec::new();
    for &reading in readings {
        let shape = Shape {
            readers,
            bytes,
            reading,
        };
        let blank = |&contender| Measured {
            shape,
            contender,
            cold: Samples::default(),
            warm: Samples::default(),
        };
        cells.extend(
            contenders
                .iter()
                .filter(|contender| contender.allows(reading))
                .map(blank),
        );
    }
    let budget = options.budget(if readers > 64 { 500 } else { 300 }) / generations;
    for _ in 0..generations {
        // Those that drop out when readers read everything come last, and so does that reading.
        let entered = cells
            .iter()
            .filter(|cell| cell.shape.reading == readings[0]);
        let mut entrants = entered
            .map(|cell| cell.contender.enter(readers, bytes))
            .collect::<Result<Vec<_>>>()?;
        for cells in cells.chunk_by_mut(|a, b| a.shape == b.shape) {
            let reading = cells[0].shape.reading;
            let work = &mut Work::new(readers, bytes, reading);
            entrants.truncate(cells.len());
            for (entrant, cell) in entrants.iter_mut().zip(&mut *cells) {
                reading.announce(&entrant.team.board);
                if reading == readings[0] {
                    cell.cold.absorb(entrant.once(work)?);
                }
            }
            for (samples, cell) in race(&mut entrants, work, budget)?.into_iter().zip(cells) {
                cell.warm.absorb(samples);
            }
        }
    }
    Ok(cells)
}
