//! The flags that choose the grid's cells.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::ValueEnum;

use super::contenders::Contender;
use super::work::Reading;
use crate::harness::{KIB, MIB};

const SIZES: [usize; 4] = [8 * KIB, 64 * KIB, MIB, 16 * MIB];

#[derive(clap::Args)]
pub struct Args {
    /// Only the grid's 16 and 64 readers up to 1 MiB, own share
    #[arg(long)]
    pub quick: bool,
    /// Draw the grid's own-share medians as an SVG file
    #[arg(long, value_name = "FILE")]
    pub chart: Option<PathBuf>,
    /// The grid's reader counts, such as 16,64
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..=1024))]
    readers: Vec<u32>,
    /// The grid's plan sizes, such as 8KiB,1MiB
    #[arg(long, value_delimiter = ',')]
    bytes: Vec<ByteSize>,
    /// The grid's contenders
    #[arg(long, value_delimiter = ',')]
    contenders: Vec<Contender>,
    /// What each of the grid's readers reads
    #[arg(long, value_delimiter = ',')]
    reading: Vec<Reading>,
}

impl Args {
    pub fn check(&self) -> Result<()> {
        for size in self.bytes.iter().map(ByteSize::as_u64) {
            ensure!(
                size.is_multiple_of(8) && (8 << 10..=256 << 20).contains(&size),
                "--bytes takes multiples of 8 from 8KiB to 256MiB, not {size}"
            );
        }
        Ok(())
    }

    pub fn names_cells(&self) -> bool {
        self.quick
            || !self.readers.is_empty()
            || !self.bytes.is_empty()
            || !self.contenders.is_empty()
            || !self.reading.is_empty()
    }

    pub fn reader_counts(&self) -> Vec<u32> {
        self.choose(&self.readers, &[16, 64], &[1, 16, 64, 256])
    }

    pub fn sizes(&self) -> Vec<usize> {
        let given: Vec<_> = self.bytes.iter().map(|size| size.0 as usize).collect();
        self.choose(&given, &SIZES[..3], &SIZES)
    }

    pub fn contenders(&self) -> Vec<Contender> {
        let all = Contender::value_variants();
        let mut main = all.to_vec();
        main.retain(|&contender| !contender.prunes());
        self.choose(&self.contenders, &main, all)
    }

    pub fn readings(&self) -> Vec<Reading> {
        self.choose(&self.reading, &[Reading::Share], Reading::value_variants())
    }

    /// The values of one axis, sorted: those that were given, or else the default.
    fn choose<T: Copy + Ord>(&self, given: &[T], quick: &[T], full: &[T]) -> Vec<T> {
        let mut chosen = match given {
            [] if self.quick => quick.to_vec(),
            [] => full.to_vec(),
            _ => given.to_vec(),
        };
        chosen.sort();
        chosen.dedup();
        chosen
    }
}
