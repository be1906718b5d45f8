//! The bytes that the grid sends, and which of them each reader reads.

use std::ops::Range;

use clap::ValueEnum;

use crate::harness::board::Board;
use crate::harness::{checksum, noise};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Reading {
    /// Its own share of the plan
    Share,
    /// The whole plan
    All,
}

impl Reading {
    pub fn announce(self, board: &Board) {
        board.reading.set(self as u32);
    }

    pub fn announced(board: &Board) -> Self {
        if board.reading.get() == Self::All as u32 {
            Self::All
        } else {
            Self::Share
        }
    }
}

/// Whole words, which together cover the plan.
pub fn share(bytes: usize, reader: u32, readers: u32) -> Range<usize> {
    let edge = |reader: u32| bytes / 8 * reader as usize / readers as usize * 8;
    edge(reader)..edge(reader + 1)
}

pub struct Work {
    pub plan: Vec<u8>,
    pub readers: u32,
    reading: Reading,
    /// The plan's checksum in round 0.
    unstamped: u64,
}

impl Work {
    pub fn new(readers: u32, bytes: usize, reading: Reading) -> Self {
        let mut work = Self {
            plan: noise(bytes),
            readers,
            reading,
            unstamped: 0,
        };
        work.stamp(0);
        work.unstamped = checksum(&work.plan);
        work
    }

    /// Writes the round into every share, so that a stale one shows, and gives the readers' sum.
    pub fn stamp(&mut self, round: u32) -> u64 {
        let round = u64::from(round);
        for reader in 0..self.readers {
            let start = share(self.plan.len(), reader, self.readers).start;
            self.plan[start..][..8].copy_from_slice(&round.to_le_bytes());
        }

        let readers = u64::from(self.readers);
        let whole = self.unstamped.wrapping_add(round * readers);
        match self.reading {
            Reading::Share => whole,
            Reading::All => whole.wrapping_mul(readers),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uneven_shares_add_up_to_the_expected_sum_of_their_own_round_only() {
        let mut work = Work::new(25, 8192, Reading::Share);
        let earlier = work.stamp(6);
        let expected = work.stamp(7);

        let sums = (0..25).map(|reader| checksum(&work.plan[share(8192, reader, 25)]));
        assert_eq!(sums.fold(0, u64::wrapping_add), expected);
        assert_ne!(earlier, expected);
    }
}
