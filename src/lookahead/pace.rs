//! Decides, batch by batch, whether a handoff hides more than it costs.

use std::time::{Duration, Instant};

/// Two thread wake-ups on a virtual machine.
pub(super) const DEFAULT_HANDOFF_COST: Duration = Duration::from_micros(50);
/// The bound on the balance, in handoffs, and so on how long the past outweighs the present.
const MEMORY: i64 = 8;
/// A fetch that takes this many handoffs is sent away even if the consumer has nothing to do
/// meanwhile: the cost is slight, and a waiting consumer is easier to wake than a fetching one.
const SLOW: u32 = 20;
/// Even reading the clock shows on the quickest batches, so this many go untimed between samples.
/// The period is prime, to keep out of step with a source that refills a buffer.
const UNTIMED: u8 = 12;
/// A consumer spins for at most this long, and for at most this fraction of a fetch.
const LONGEST_SPIN: Duration = Duration::from_micros(150);
const SPIN_DIVISOR: u32 = 8;

/// A running balance of what fetching ahead saves, or would have saved, less what it costs.
pub(super) struct Pace {
    cost_ns: i64,
    balance_ns: i64,
    left_at: Option<Instant>,
    untimed: u8,
    last_fetch: Duration,
}

impl Pace {
    pub(super) fn new(handoff_cost: Duration) -> Self {
        Self {
            cost_ns: nanos(handoff_cost),
            balance_ns: 0,
            left_at: None,
            untimed: 0,
            last_fetch: Duration::ZERO,
        }
    }

    /// Whether to time the next batch. If not, the one after it is not fetched ahead.
    pub(super) fn due(&mut self) -> bool {
        let due = self.untimed == 0;
        self.untimed = self.untimed.saturating_sub(1);
        due
    }

    /// Notes that the consumer goes off with a batch.
    pub(super) fn leave(&mut self, now: Instant) {
        self.left_at = (self.untimed == 0).then_some(now);
    }

    /// How long to spin, if a fetch like the last would end within that time. Where fetching and
    /// consuming take about as long, waking the consumer would otherwise add to every batch.
    pub(super) fn nearly_fetched(&self, asked: Instant) -> Option<Duration> {
        let longest = LONGEST_SPIN.min(self.last_fetch / SPIN_DIVISOR);
        (self.last_fetch.saturating_sub(asked - self.left_at?) < longest).then_some(longest)
    }

    /// Notes when the consumer came back and how long its batch took to fetch, and says whether to
    /// fetch the next one ahead.
    pub(super) fn record(&mut self, asked: Instant, fetch: Duration) -> bool {
        self.last_fetch = fetch;

        // Only the overlap is hidden. Until the consumer has been timed, assume that it is slow.
        let overlap = self.left_at.map_or(fetch, |left| fetch.min(asked - left));
        let gain_ns = nanos(overlap.max(fetch / SLOW)) - self.cost_ns;
        let bound_ns = self.cost_ns.saturating_mul(MEMORY);
        self.balance_ns = self
            .balance_ns
            .saturating_add(gain_ns)
            .clamp(-bound_ns, bound_ns);

        if self.balance_ns == -bound_ns && nanos(fetch) < self.cost_ns {
            self.untimed = UNTIMED;
        }
        self.balance_ns >= 0
    }
}

fn nanos(duration: Duration) -> i64 {
    duration.as_nanos().try_into().unwrap_or(i64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The decision after each batch, given its microseconds to fetch and to consume.
    fn decisions(batches: &[(u64, u64)]) -> Vec<bool> {
        let mut pace = Pace::new(DEFAULT_HANDOFF_COST);
        let mut now = Instant::now();
        let decide = |&(fetch, consume)| {
            let timed = pace.due();
            let ahead = timed && pace.record(now, Duration::from_micros(fetch));
            if timed {
                pace.leave(now);
            }
            now += Duration::from_micros(consume);
            ahead
        };
        batches.iter().map(decide).collect()
    }

    #[test]
    fn it_fetches_ahead_when_both_sides_take_time_or_the_fetch_is_slow() {
        assert_eq!(decisions(&[(100, 100); 30]), [true; 30]);
        assert_eq!(decisions(&[(5000, 0); 30]), [true; 30]);
    }

    #[test]
    fn it_stays_synchronous_when_there_is_little_to_hide() {
        assert_eq!(decisions(&[(5, 5); 30]), [false; 30]);
        assert_eq!(decisions(&[(5, 5000); 30]), [false; 30]);
        assert_eq!(decisions(&[(200, 1); 30])[10..], [false; 20]);
    }

    #[test]
    fn one_preemption_costs_only_a_few_handoffs() {
        for at in 0..30 {
            for stall in [(4000, 5), (5, 4000)] {
                let mut batches = [(5, 5); 60];
                batches[at] = stall;
                let handoffs = decisions(&batches)
                    .into_iter()
                    .filter(|&ahead| ahead)
                    .count();
                assert!(handoffs <= 10, "{handoffs} after {stall:?} at {at}");
            }
        }
    }

    #[test]
    fn it_spins_only_for_a_fetch_that_is_about_to_end() {
        let spin = |fetch, consume| {
            let mut pace = Pace::new(DEFAULT_HANDOFF_COST);
            let now = Instant::now();
            pace.record(now, Duration::from_micros(fetch));
            pace.leave(now);
            pace.nearly_fetched(now + Duration::from_micros(consume))
                .map(|spin| spin.as_micros())
        };
        assert_eq!(
            [spin(800, 750), spin(800, 500), spin(8000, 7900)],
            [Some(100), None, Some(150)]
        );
    }

    #[test]
    fn it_follows_a_source_that_changes() {
        let ahead = decisions(&[[(5, 5); 30], [(1000, 1000); 30], [(5, 5); 30]].concat());
        assert_eq!(ahead[43..60], [true; 17]);
        assert_eq!(ahead[70..], [false; 20]);
    }
}
