//! What a shuffle moves.

use plancast::StageId;

use crate::Result;

pub const PRODUCERS: StageId = StageId(0);
pub const CONSUMERS: StageId = StageId(1);

/// It travels as its fields in this order, with spaces between them.
pub struct Shape {
    /// How many producers there are, and how many consumers.
    pub width: u32,
    /// How many partitions each producer fills.
    pub filled: u32,
    /// How many batches each of those has.
    pub batches: u32,
    pub batch_bytes: usize,
    /// Whether consumers use `Fetcher::read`, rather than open each partition in turn.
    pub reads_at_once: bool,
}

impl Shape {
    pub fn parse(text: &str) -> Result<Self> {
        let words: Vec<_> = text.split(' ').collect();
        let [width, filled, batches, batch_bytes, reads_at_once] = words[..] else {
            return Err(format!("{text:?} is not a shuffle").into());
        };
        Ok(Self {
            width: width.parse()?,
            filled: filled.parse()?,
            batches: batches.parse()?,
            batch_bytes: batch_bytes.parse()?,
            reads_at_once: reads_at_once.parse()?,
        })
    }

    /// The partitions that a producer fills. They are spread over all hosts.
    pub fn partitions_of(&self, producer: u32) -> impl Iterator<Item = u32> {
        let stride = self.width / self.filled;
        (0..self.filled).map(move |n| (producer + n * stride) % self.width)
    }

    pub fn total_bytes(&self) -> u64 {
        let batches = u64::from(self.width) * u64::from(self.filled) * u64::from(self.batches);
        batches * self.batch_bytes as u64
    }
}
