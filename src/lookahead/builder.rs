//! The options of a lookahead.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, iter};

use super::pace::{DEFAULT_HANDOFF_COST, Pace};
use super::slot::{Interrupt, Slot, Source};
use super::{Lookahead, Spawner};
use crate::error::{Error, error};

/// Configures a [`Lookahead`].
#[must_use]
pub struct Builder<T, E = Error> {
    source: Source<T, E>,
    spawner: Option<Box<dyn Spawner>>,
    interrupt: Option<Interrupt>,
    limit: Option<Limit<T>>,
    handoff_cost: Duration,
}

impl<T: Send + 'static, E: From<Error> + Send + 'static> Builder<T, E> {
    pub(super) fn new(source: Source<T, E>) -> Self {
        let handoff_cost = DEFAULT_HANDOFF_COST;
        Self {
            source,
            spawner: None,
            interrupt: None,
            limit: None,
            handoff_cost,
        }
    }

    /// Where fetches run. Without a spawner, each runs in the call that asks for its batch.
    pub fn spawner(mut self, spawner: impl Spawner) -> Self {
        self.spawner = Some(Box::new(spawner));
        self
    }

    /// Carries the caller's context, such as a tracing span or a memory account, to every fetch.
    ///
    /// `enter` runs on whichever thread fetches, the consumer's included. It sets the context up,
    /// calls its argument, and puts back what was there.
    pub fn context(mut self, mut enter: impl FnMut(&mut dyn FnMut()) + Send + 'static) -> Self {
        let mut source = self.source;
        self.source = Box::new(iter::from_fn(move || {
            let mut item = None;
            enter(&mut || {
                // A context that calls twice must not lose a batch.
                if item.is_none() {
                    item = Some(source.next());
                }
            });
            item.unwrap_or_else(|| {
                let skipped = error!(InvalidInput, "a lookahead's context must call its argument");
                Some(Err(skipped.into()))
            })
        }));
        self
    }

    /// Stops fetching ahead once the batches taken hold `rows` rows, as counted by `rows_in`.
    ///
    /// This does not cut the stream short: a consumer that asks for more still gets it.
    pub fn limit(mut self, rows: u64, rows_in: impl FnMut(&T) -> u64 + Send + 'static) -> Self {
        self.limit = Some(Limit {
            rows_left: rows,
            rows_in: Box::new(rows_in),
        });
        self
    }

    /// How to make a running fetch return, for example by shutting its socket down.
    ///
    /// A cancel or drop calls it, on its own thread, if a fetch is running. The fetch may be just
    /// about to block, so the effect has to last. Give one to every source that can block for long:
    /// nothing else wakes a consumer that is running the fetch itself.
    pub fn on_cancel(mut self, interrupt: impl FnOnce() + Send + 'static) -> Self {
        self.interrupt = Some(Box::new(interrupt));
        self
    }

    /// The time that fetching ahead must save on a batch to be worth a handoff to the spawner.
    ///
    /// The default is 50 µs. With zero, it always fetches ahead.
    pub fn handoff_cost(mut self, cost: Duration) -> Self {
        self.handoff_cost = cost;
        self
    }

    /// Makes the lookahead. Nothing is fetched until the first batch is asked for.
    pub fn build(self) -> Lookahead<T, E> {
        Lookahead {
            interruptible: self.interrupt.is_some(),
            slot: Arc::new(Slot::new(self.source, self.interrupt)),
            spawner: self.spawner,
            pace: Pace::new(self.handoff_cost),
            limit: self.limit,
            starved: false,
            started: false,
            ended: false,
        }
    }
}

impl<T, E> fmt::Debug for Builder<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("handoff_cost", &self.handoff_cost)
            .finish_non_exhaustive()
    }
}

pub(super) struct Limit<T> {
    rows_left: u64,
    rows_in: Box<dyn FnMut(&T) -> u64 + Send>,
}

impl<T> Limit<T> {
    pub(super) fn wants_more_after(&mut self, batch: &T) -> bool {
        self.rows_left = self.rows_left.saturating_sub((self.rows_in)(batch));
        self.rows_left > 0
    }
}
