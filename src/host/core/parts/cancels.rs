//! Cancels that are still to be recorded in the store, and the writers' lock that they wait for.
//!
//! A stopped writer can hold that lock for any length of time. Nothing is published while a cancel
//! is pending, so a cancel never lands on what came after it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::error::prefix;
use crate::host::machine::Machine;
use crate::store::Cause;
use crate::{ErrorKind, Key, Session};

/// After a vain wait for the lock, nothing waits for it again for this long.
const LOCK_BACKOFF: Duration = Duration::from_millis(10);
/// A store keeps less of a reason than this.
const REASON_BYTES: usize = 256;
const CANCELS_PER_PASS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Target {
    Key(Key, Cause),
    Session(Session),
}

#[derive(Debug, Default)]
pub(crate) struct PendingCancels {
    queue: VecDeque<(Target, String)>,
    lock_retry_at: Option<Instant>,
}

impl PendingCancels {
    /// The most memory that they take.
    pub(crate) fn bytes(&self) -> usize {
        self.queue.len() * (size_of::<(Target, String)>() + REASON_BYTES)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether a publish may try for the lock now.
    pub(crate) fn allows_publishing(&self, now: Instant) -> bool {
        self.is_empty() && self.may_lock(now)
    }

    pub(crate) fn on_lock_timeout(&mut self, now: Instant) {
        self.lock_retry_at = Some(now + LOCK_BACKOFF);
    }

    /// Records a cancel, at once if nothing is in its way.
    pub(crate) fn add(
        &mut self,
        machine: &mut impl Machine,
        target: Target,
        reason: &str,
        now: Instant,
    ) {
        self.queue
            .push_back((target, prefix(reason, REASON_BYTES).into()));
        if self.queue.len() == 1 {
            self.record_some(machine, now);
        }
    }

    pub(crate) fn record_some(&mut self, machine: &mut impl Machine, now: Instant) {
        if !self.may_lock(now) {
            return;
        }

        for _ in 0..CANCELS_PER_PASS {
            let recorded = match self.queue.front() {
                None => return,
                Some((Target::Key(key, cause), why)) => machine.record_cancel(*key, *cause, why),
                Some((Target::Session(session), why)) => machine.end_session(*session, why),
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
        }
    }

    fn may_lock(&self, now: Instant) -> bool {
        self.lock_retry_at.is_none_or(|at| at <= now)
    }
}
