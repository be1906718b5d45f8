//! The line for room in the store.
//!
//! A batch asks for room only when one of its tasks could start. Two rules then keep a crowd moving:
//!
//! 1. **First come, first served.** While a batch is blocked for room, later ones wait behind it.
//! 2. **Headroom.** A batch that may wait, for workers or for room, takes room only if what is left
//!    would hold the largest earlier batch that has none yet. So the earliest can always run, and
//!    never waits for room that is held by someone who is waiting for it.
//!
//! A query that holds room until its next batch has run keeps the place of its first one. Those that
//! came in between may be waiting for that very room.
//!
//! A batch that waits for nothing ends by itself, so it cannot cause a deadlock, and it should not
//! be kept behind one that may wait for minutes. It is held back for a while instead, long enough
//! for the store to empty. Each hold is twice as long as the last, until the blocked batch is in.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::ids::Turn;
use super::needs::Needs;

const FIRST_HOLD: Duration = Duration::from_millis(10);
const LONGEST_HOLD: Duration = Duration::from_secs(2);

#[derive(Debug)]
struct Hold {
    ends_at: Instant,
    length: Duration,
}

#[derive(Debug, Default)]
pub(crate) struct Admission {
    /// The length of each round that is still to be published, whether or not it asks yet.
    rounds: Needs,
    /// Batches that have not tried since they could.
    fresh: BTreeSet<Turn>,
    /// Batches that lack room, or are behind one that does. Only the first tries again.
    blocked: BTreeSet<Turn>,
    /// Batches that lack room, and have an earlier place than their turn. Likewise.
    ahead: BTreeSet<Turn>,
    /// Batches that wait for nothing, until the hold ends.
    held: BTreeSet<Turn>,
    hold: Option<Hold>,
    /// Held batches up to this turn have been let through.
    passed: Turn,
    /// The first of `blocked` and of `ahead`, if they have had their tries in this pass.
    tried: Option<Turn>,
    tried_ahead: Option<Turn>,
}

impl Admission {
    /// Notes that a batch is going to need `len` bytes.
    pub(crate) fn expect(&mut self, turn: Turn, len: u64) {
        self.rounds.insert(turn, len);
    }

    /// Undoes [`Self::expect`].
    pub(crate) fn stop_expecting(&mut self, turn: Turn, len: u64) {
        self.rounds.remove(turn, len);
    }

    /// The round that the batch at `turn` must leave room for.
    pub(crate) fn headroom(&self, turn: Turn) -> Option<u64> {
        self.rounds.largest_before(turn, None)
    }

    /// Puts a batch in line, unless it is there already.
    pub(crate) fn enter(&mut self, turn: Turn) {
        let waiting = [&self.blocked, &self.ahead, &self.held];
        if !waiting.iter().any(|line| line.contains(&turn)) {
            self.fresh.insert(turn);
        }
    }

    pub(crate) fn leave(&mut self, turn: Turn) {
        self.fresh.remove(&turn);
        self.blocked.remove(&turn);
        self.ahead.remove(&turn);
        self.held.remove(&turn);
    }

    /// Has a batch wait for room.
    pub(crate) fn block(&mut self, turn: Turn) {
        self.leave(turn);
        self.blocked.insert(turn);
        if self.blocked.first() == Some(&turn) {
            self.tried = Some(turn);
        }
    }

    /// Has a batch wait for room, but not behind those that came after its query.
    pub(crate) fn block_ahead(&mut self, turn: Turn) {
        self.leave(turn);
        self.ahead.insert(turn);
        if self.ahead.first() == Some(&turn) {
            self.tried_ahead = Some(turn);
        }
    }

    /// Has a batch that waits for nothing sit out the hold.
    pub(crate) fn hold(&mut self, turn: Turn) {
        self.leave(turn);
        self.held.insert(turn);
    }

    /// Whether rule 1 keeps a batch from trying now.
    pub(crate) fn is_behind(&self, turn: Turn, may_wait: bool) -> bool {
        let has_passed = !may_wait && turn <= self.passed;
        !has_passed && self.blocked.first().is_some_and(|first| *first < turn)
    }

    /// Gives the first blocked batch another try, and ends the hold if its time is up.
    pub(crate) fn begin_pass(&mut self, now: Instant) {
        self.tried = None;
        self.tried_ahead = None;
        if self.blocked.is_empty() {
            self.hold = None;
            return;
        }

        let length = match &self.hold {
            None => FIRST_HOLD,
            Some(hold) if now < hold.ends_at => return,
            Some(hold) => LONGEST_HOLD.min(2 * hold.length),
        };
        self.hold = Some(Hold {
            ends_at: now + length,
            length,
        });
        self.passed = self.passed.max(self.held.last().copied().unwrap_or(0));
        self.fresh.append(&mut self.held);
    }

    /// The batch to try next. The caller then has it leave, or blocks or holds it.
    pub(crate) fn next(&self) -> Option<Turn> {
        // One that has been let through must go before the blocked one, whose vain try would evict
        // the plan that has just come for it. The other fresh ones only find their places.
        if let Some(&fresh) = self.fresh.first() {
            return Some(fresh);
        }

        if self
            .ahead
            .first()
            .is_some_and(|first| self.tried_ahead != Some(*first))
        {
            return self.ahead.first().copied();
        }

        match (self.blocked.first(), self.held.first()) {
            (Some(blocked), Some(held)) if held < blocked => Some(*held),
            (Some(blocked), _) => (self.tried != Some(*blocked)).then_some(*blocked),
            (None, held) => held.copied(),
        }
    }

    /// Whether anyone is in line. Freed room rings no bell, so they must be tried on a timer.
    pub(crate) fn is_waiting(&self) -> bool {
        let lines = [&self.fresh, &self.blocked, &self.ahead, &self.held];
        lines.iter().any(|line| !line.is_empty())
    }
}
