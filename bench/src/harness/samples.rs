//! Measured times, and their quantiles.

use std::time::Duration;

/// Times, in microseconds.
#[derive(Clone, Default)]
pub struct Series(Vec<f64>);

impl Series {
    pub fn push(&mut self, time: Duration) {
        self.0.push(time.as_secs_f64() * 1e6);
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    pub fn p99(&self) -> f64 {
        self.quantile(0.99)
    }

    pub fn max(&self) -> f64 {
        self.quantile(1.0)
    }

    /// By nearest rank.
    fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        let rank = (share * sorted.len() as f64).ceil() as usize;
        sorted
            .get(rank.saturating_sub(1))
            .copied()
            .unwrap_or(f64::NAN)
    }
}

#[derive(Clone, Default)]
pub struct Samples {
    /// From the start of a round until the last reader has acknowledged.
    pub ready: Series,
    /// Until the sender has heard so too, and has finished.
    pub done: Series,
    /// Of every process, over all rounds.
    pub(super) cpu: Duration,
}

impl Samples {
    /// The mean per round, in microseconds, over every process.
    pub fn cpu(&self) -> f64 {
        self.cpu.as_secs_f64() * 1e6 / self.done.len() as f64
    }

    pub fn absorb(&mut self, other: Self) {
        self.ready.0.extend(other.ready.0);
        self.done.0.extend(other.done.0);
        self.cpu += other.cpu;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_by_nearest_rank() {
        let series = Series((1..=200).rev().map(f64::from).collect());
        assert_eq!(series.median(), 100.0);
        assert_eq!(series.p99(), 198.0);
        assert_eq!(Series(vec![3.0, 1.0, 2.0]).p99(), 3.0);
    }
}
