//! The line for room in the store.
//!
//! A task set asks for room only when one of its tasks could start. Two rules then keep a crowd
//! moving:
//!
//! 1. **First come, first served.** While a set is blocked for room, later ones wait behind it.
//! 2. **Headroom.** A set that may wait, for workers or for room, takes room only if what is left
//!    would hold the largest earlier set that has none yet. So the earliest can always run, and
//!    never waits for room that is held by someone who is waiting for it.
//!
//! There are three exceptions.
//!
//! - A query that holds room until its next set has run keeps the place of its first one. Those that
//!   came in between may be waiting for that very room.
//! - A set that waits for nothing ends by itself, so it cannot cause a deadlock, and it should not be
//!   kept behind one that may wait for minutes. It is held back for a while instead, long enough for
//!   the store to empty. Each hold is twice as long as the last, until the blocked set is in.
//! - Workers do not serve sets in the order of arrival, so the earliest set may be waiting for a gang
//!   that waits for room behind it. The scheduler then *promotes* one set to the head of the line.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::host::core::needs::SetId;

/// Long enough for a store of short queries to empty.
const FIRST_HOLD: Duration = Duration::from_millis(10);
/// The most that a query which asked not to wait is kept waiting.
const LONGEST_HOLD: Duration = Duration::from_secs(2);

#[derive(Debug)]
struct Hold {
    ends_at: Instant,
    length: Duration,
}

/// What a set brings to the line.
#[derive(Clone, Copy, Debug)]
pub(super) struct Applicant {
    pub(super) set: SetId,
    /// The set's own id, or an earlier one if its query holds room already.
    pub(super) place: SetId,
    /// Whether it waits for busy workers or for room, rather than failing.
    pub(super) may_wait: bool,
}

#[derive(Debug, Default)]
pub(super) struct Admission {
    /// Sets that have not tried since they could.
    fresh: BTreeSet<SetId>,
    /// Sets that lack room, or are behind one that does. Only the first tries again.
    blocked: BTreeSet<SetId>,
    /// Sets that lack room, and have an earlier place than their own. Only the first tries again.
    ahead: BTreeSet<SetId>,
    /// Sets that wait for nothing, until the hold ends.
    held: BTreeSet<SetId>,
    hold: Option<Hold>,
    /// Held sets up to this one have been let through.
    passed: SetId,
    promoted: Option<SetId>,
    /// Those that would otherwise be next, and have had their tries in this pass.
    tried: BTreeSet<SetId>,
}

impl Admission {
    pub(super) fn enter(&mut self, set: SetId) {
        self.fresh.insert(set);
    }

    pub(super) fn leave(&mut self, set: SetId) {
        self.fresh.remove(&set);
        self.blocked.remove(&set);
        self.ahead.remove(&set);
        self.held.remove(&set);
    }

    /// Whether a set in line is about to have its first try.
    pub(super) fn is_fresh(&self, set: SetId) -> bool {
        self.fresh.contains(&set)
    }

    /// Whether rule 1 keeps a set from trying now.
    pub(super) fn is_behind(&self, applicant: Applicant) -> bool {
        let Applicant {
            set,
            place,
            may_wait,
        } = applicant;
        match self.promoted {
            Some(promoted) if promoted == set => return false,
            Some(_) if may_wait && place == set => return true,
            _ => {}
        }

        let has_passed = !may_wait && place <= self.passed;
        !has_passed && self.blocked.first().is_some_and(|first| *first < place)
    }

    /// Has a set wait that [is behind](Self::is_behind).
    pub(super) fn keep_behind(&mut self, applicant: Applicant) {
        if applicant.may_wait || applicant.place != applicant.set {
            return self.block(applicant);
        }
        self.leave(applicant.set);
        self.held.insert(applicant.set);
    }

    /// Has a set wait for room.
    pub(super) fn block(&mut self, Applicant { set, place, .. }: Applicant) {
        self.leave(set);
        let line = if place == set {
            &mut self.blocked
        } else {
            &mut self.ahead
        };
        line.insert(set);

        if line.first() == Some(&set) || self.promoted == Some(set) {
            self.tried.insert(set);
        }
    }

    pub(super) fn promoted(&self) -> Option<SetId> {
        self.promoted
    }

    /// Puts one set, or none, at the head of the line, where neither rule binds it.
    pub(super) fn promote(&mut self, set: Option<SetId>) {
        self.promoted = set;
    }

    /// The sets that could do with a promotion, beginning with the one that has it.
    pub(super) fn candidates(&self) -> impl Iterator<Item = SetId> {
        let waiting = self.blocked.iter().chain(&self.ahead);
        self.promoted.into_iter().chain(waiting.copied())
    }

    /// Gives the first blocked set another try, and ends the hold if its time is up.
    pub(super) fn begin_pass(&mut self, now: Instant) {
        self.tried.clear();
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

    /// The set to try next. The caller then has it leave or wait.
    pub(super) fn next(&self) -> Option<SetId> {
        // One that has been let through must go before the blocked one, whose vain try would evict
        // the plan that has just come for it. The other fresh ones only find their places.
        if let Some(&fresh) = self.fresh.first() {
            return Some(fresh);
        }

        // A promoted set has left the line while its plan is on the way.
        let is_in_line = |set: &SetId| self.blocked.contains(set) || self.ahead.contains(set);
        let is_untried = |set: &SetId| !self.tried.contains(set);
        let promoted = self.promoted.filter(is_in_line).filter(is_untried);
        if let Some(set) = promoted.or(self.ahead.first().copied().filter(is_untried)) {
            return Some(set);
        }

        match (self.blocked.first(), self.held.first()) {
            (Some(blocked), Some(held)) if held < blocked => Some(*held),
            (Some(blocked), _) => Some(*blocked).filter(is_untried),
            (None, held) => held.copied(),
        }
    }

    /// Whether anyone is in line. Freed room rings no bell, so they must be tried on a timer.
    pub(super) fn is_waiting(&self) -> bool {
        let lines = [&self.fresh, &self.blocked, &self.ahead, &self.held];
        lines.iter().any(|line| !line.is_empty())
    }
}
