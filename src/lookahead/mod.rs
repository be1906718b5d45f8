//! Fetches the next batch while the caller works on this one.
//!
//! A source is any iterator of `Result<Batch, E>` where `E: From<plancast::Error>`, and dropping it
//! closes it. [`Lookahead`] yields the same items in the same order, up to the first error. Taking
//! batch *n* starts the fetch of *n* + 1 and never more, unless batches are so quick that a handoff
//! to another thread would cost more than it hides.
//!
//! ```
//! use plancast::lookahead::{Lookahead, Pool};
//!
//! # fn read_page(page: u8) -> plancast::Result<Vec<u8>> { Ok(vec![page; 100]) }
//! let pool = Pool::new(4);
//! let pages = (0..10).map(read_page);
//!
//! let mut bytes = 0;
//! for page in Lookahead::builder(pages).spawner(pool.clone()).build() {
//!     bytes += page?.len(); // Meanwhile the pool reads the next page.
//! }
//! assert_eq!(bytes, 1000);
//! # Ok::<(), plancast::Error>(())
//! ```

mod builder;
mod pace;
mod slot;
mod spawner;

use std::iter::FusedIterator;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{fmt, panic};

pub use builder::Builder;
pub use spawner::{Pool, Spawner};

use crate::error::{Error, error};
use builder::Limit;
use pace::Pace;
use slot::{Cancel, Slot};

/// How long a consumer that a cancel could not wake from its own fetch waits for the spawner.
const SPAWNER_TIMEOUT: Duration = Duration::from_millis(20);

/// An iterator that stays at most one batch ahead of its consumer.
///
/// The source is closed as soon as it ends or fails. Dropping a `Lookahead` is a
/// [cancel](Canceller::cancel), and does not wait for a fetch.
///
/// # Panics
///
/// If a fetch panics, the panic resumes in the call of `next` that asks for that batch.
///
/// # Examples
///
/// ```
/// use plancast::lookahead::{Lookahead, Pool};
/// use plancast::{Error, ErrorKind};
///
/// let pages = (0..).map(Ok::<u32, Error>);
/// let mut pages = Lookahead::builder(pages).spawner(Pool::new(1)).build();
/// assert_eq!(pages.next().transpose()?, Some(0));
///
/// pages.canceller().cancel();
/// assert_eq!(pages.next().unwrap().unwrap_err().kind(), ErrorKind::Cancelled);
/// assert!(pages.next().is_none());
/// # Ok::<(), plancast::Error>(())
/// ```
pub struct Lookahead<T, E = Error> {
    slot: Arc<Slot<T, E>>,
    spawner: Option<Box<dyn Spawner>>,
    pace: Pace,
    limit: Option<Limit<T>>,
    /// Whether a cancel can wake the consumer from a fetch on its own thread.
    interruptible: bool,
    /// The spawner left the last fetch to the consumer, so it is not worth waiting for.
    starved: bool,
    started: bool,
    ended: bool,
}

impl<T: Send + 'static, E: From<Error> + Send + 'static> Lookahead<T, E> {
    /// Starts to configure a lookahead over `source`.
    pub fn builder<S>(source: S) -> Builder<T, E>
    where
        S: IntoIterator<Item = Result<T, E>, IntoIter: Send + 'static>,
    {
        Builder::new(Box::new(source.into_iter()))
    }

    /// A handle with which any thread can cancel this lookahead.
    pub fn canceller(&self) -> Canceller {
        Canceller(Arc::<Slot<T, E>>::downgrade(&self.slot))
    }

    fn hand_off(&self) {
        if let Some(spawner) = &self.spawner
            && let Some(job) = self.slot.request()
        {
            spawner.spawn(Box::new(|| job.run()));
        }
    }
}

impl<T: Send + 'static, E: From<Error> + Send + 'static> Iterator for Lookahead<T, E> {
    type Item = Result<T, E>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.ended {
            return None;
        }
        let may_wait = !self.interruptible && !slot::inside_job();

        // Nothing says yet that the source is quick, so keep the consumer where a cancel reaches it.
        if !self.started && may_wait {
            self.hand_off();
        }
        self.started = true;

        let timeout = if may_wait && !self.starved {
            SPAWNER_TIMEOUT
        } else {
            Duration::ZERO
        };
        let is_timed = self.spawner.is_some() && self.pace.due();
        let asked = is_timed.then(Instant::now);
        if let Some(asked) = asked
            && let Some(longest) = self.pace.nearly_fetched(asked)
        {
            self.slot.spin(asked, longest);
        }

        // Every way out but a batch ends the iterator, a panic included.
        self.ended = true;
        let Some(taken) = self.slot.take(timeout, is_timed) else {
            return Some(Err(error!(Cancelled, "the lookahead was cancelled").into()));
        };
        let batch = match taken.fetched.item {
            Ok(Some(Ok(batch))) => batch,
            Ok(last) => return last,
            Err(panic) => panic::resume_unwind(panic),
        };
        self.ended = false;
        self.starved = taken.reclaimed;

        let wants_more = match &mut self.limit {
            Some(limit) => limit.wants_more_after(&batch),
            None => true,
        };
        if let Some(asked) = asked {
            let is_worth_it = self.pace.record(asked, taken.fetched.took);
            if is_worth_it && wants_more {
                self.hand_off();
            }
            self.pace.leave(Instant::now());
        }
        Some(Ok(batch))
    }
}

impl<T: Send + 'static, E: From<Error> + Send + 'static> FusedIterator for Lookahead<T, E> {}

impl<T, E> Drop for Lookahead<T, E> {
    fn drop(&mut self) {
        self.slot.close();
    }
}

impl<T, E> fmt::Debug for Lookahead<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lookahead")
            .field("ended", &self.ended)
            .finish_non_exhaustive()
    }
}

/// Cancels a [`Lookahead`] from any thread.
#[derive(Clone, Debug)]
pub struct Canceller(Weak<dyn Cancel>);

impl Canceller {
    /// Makes the consumer's current or next call give [`Cancelled`](crate::ErrorKind::Cancelled).
    ///
    /// A fetch that has not started never does, and the source is closed here. One that is running
    /// is interrupted through [`Builder::on_cancel`], and the source is closed when it returns.
    /// Cancelling twice, or after the end, does nothing.
    pub fn cancel(&self) {
        if let Some(slot) = self.0.upgrade() {
            slot.cancel();
        }
    }
}
