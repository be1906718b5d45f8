//! Cancels that are still to be recorded in the store, and the writers' lock that they wait for.
//!
//! A stopped writer can hold that lock for any length of time. Nothing is published while a cancel
//! is pending, so a cancel never lands on what came after it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::budget::Budget;
use crate::error::prefix;
use crate::store::{Cause, HostStore};
use crate::{ErrorKind, Key, Session};

/// After a vain wait for the lock, nothing waits for it again for this long, so that a stopped
/// holder takes a sixth of the writer's time at most.
const LOCK_BACKOFF: Duration = Duration::from_millis(10);
/// A store keeps less of a reason than this.
const REASON_BYTES: usize = 256;

#[derive(Clone, Copy, Debug)]
pub(super) enum CancelTarget {
    Key(Key, Cause),
    Session(Session),
}

#[derive(Debug, Default)]
pub(super) struct PendingCancels {
    queue: VecDeque<(CancelTarget, String)>,
    lock_retry_at: Option<Instant>,
}

impl PendingCancels {
    /// The most memory that they take.
    pub(super) fn bytes(&self) -> usize {
        self.queue.len() * (size_of::<(CancelTarget, String)>() + REASON_BYTES)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether a publish may try for the lock now.
    pub(super) fn allows_publishing(&self, now: Instant) -> bool {
        self.is_empty() && self.may_lock(now)
    }

    pub(super) fn on_lock_timeout(&mut self, now: Instant) {
        self.lock_retry_at = Some(now + LOCK_BACKOFF);
    }

    /// Records a cancel, at once if nothing is in its way.
    pub(super) fn add(
        &mut self,
        store: &impl HostStore,
        target: CancelTarget,
        reason: &str,
        now: Instant,
    ) {
        self.queue
            .push_back((target, prefix(reason, REASON_BYTES).into()));
        if self.queue.len() == 1 {
            self.record_some(store, &mut Budget::default(), now);
        }
    }

    pub(super) fn record_some(
        &mut self,
        store: &impl HostStore,
        budget: &mut Budget,
        now: Instant,
    ) {
        if !self.may_lock(now) {
            return;
        }

        loop {
            let recorded = match self.queue.front() {
                None => return,
                Some((CancelTarget::Key(key, cause), why)) => {
                    store.record_cancel(*key, *cause, why)
                }
                Some((CancelTarget::Session(session), why)) => store.end_session(*session, why),
            };

            match recorded {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::TimedOut => {
                    return self.on_lock_timeout(now);
                }
                // With no entry free to remember it, late readers time out instead.
                Err(error) => tracing::warn!(%error, "cannot record a cancel"),
            }
            self.queue.pop_front();

            budget.count_call();
            if budget.is_spent() {
                return;
            }
        }
    }

    fn may_lock(&self, now: Instant) -> bool {
        self.lock_retry_at.is_none_or(|at| at <= now)
    }
}
