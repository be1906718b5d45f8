//! Taking room in the store for a plan or a round, by the rules in `parts::admission`.

use super::parts::ids::{QueryId, Turn};
use super::parts::plans::{Place, State};
use super::state::HostCore;
use crate::host::machine::{Machine, Room};
use crate::plan::Digest;
use crate::store::{Cause, Request};
use crate::{Error, ErrorKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Urgency {
    /// A task could start now. It is worth evicting a plan that someone will need later.
    Now,
    Later,
}

/// Why a batch cannot be published.
#[derive(Debug)]
pub(super) enum Obstacle {
    /// Another writer holds the lock.
    Lock,
    /// There is no room.
    Full(Error),
    /// There is room, or is about to be, but not for this batch yet.
    NotItsTurn(Error),
    /// Its query fails.
    Fatal(Error),
}

impl From<Error> for Obstacle {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

impl<M: Machine> HostCore<M> {
    /// Sets how much room a batch is going to need, in all the places that must know.
    pub(super) fn set_need(&mut self, turn: Turn, need: Option<u64>) {
        let batch = &mut self.batches[turn];
        let before = std::mem::replace(&mut batch.need, need);

        if let Some(len) = before {
            self.admission.stop_expecting(turn, len);
        }
        match need {
            Some(len) => self.admission.expect(turn, len),
            None => self.admission.leave(turn),
        }

        match (before, need) {
            (None, Some(_)) => self.plans.change(batch.digest, |plan| {
                plan.waiters.insert(turn);
            }),
            (Some(_), None) => self.plans.change(batch.digest, |plan| {
                plan.waiters.remove(&turn);
                plan.parked.remove(&turn);
            }),
            _ => {}
        }
    }

    /// The place in the line for room of the batch at `turn`. It is that of its query's first batch
    /// if the query holds room that may not come back before this one has run: that of its keyed
    /// readers, or of the first share of a group.
    pub(super) fn place_of(&self, id: QueryId, turn: Turn) -> Turn {
        let query = &self.queries[id];
        let previous = query.batches.range(..turn).next_back();
        let holds_room =
            query.keyed.is_some() || previous.is_some_and(|it| self.batches[*it].is_published());

        match query.first_turn {
            Some(first) if holds_room => first,
            _ => turn,
        }
    }

    /// Reserves room for the batch at `turn`.
    ///
    /// Idle plans are evicted before anything spills out of the arena: sending one again costs less
    /// than mapping overflow in every reader of every query.
    pub(super) fn reserve(
        &mut self,
        id: QueryId,
        turn: Turn,
        mut request: Request<'_>,
        urgency: Urgency,
    ) -> Result<M::Room, Obstacle> {
        let digest = self.queries[id].digest;
        let leaves_headroom = self.queries[id].may_wait();
        let place = self.place_of(id, turn);
        request.may_overflow = request.len > self.limits.arena_bytes;

        loop {
            // An eviction can add to what earlier batches need.
            if leaves_headroom {
                request.headroom = [
                    self.plans.headroom(place, digest),
                    self.admission.headroom(place),
                ];
            }

            if request.may_overflow {
                request.unbacked = self.unbacked_bytes();
            }

            let lack = match self.machine.reserve(&request) {
                Ok(room) => return Ok(room),
                Err(error) => error,
            };
            let lacks_only_headroom = match lack.kind() {
                ErrorKind::Full => false,
                ErrorKind::Busy => true,
                ErrorKind::TimedOut => {
                    self.cancels.on_lock_timeout(self.now);
                    return Err(Obstacle::Lock);
                }
                _ => return Err(Obstacle::Fatal(lack)),
            };

            if !request.may_overflow {
                match self.plans.oldest_idle(Place::Arena) {
                    Some(victim) => self.evict(victim),
                    None => request.may_overflow = true,
                }
                continue;
            }
            if self.machine.is_reclaiming() {
                return Err(Obstacle::NotItsTurn(lack));
            }

            // A plan in the arena is of no use to the overflow, except for the entry that it takes.
            let arena_helps = request.len <= self.limits.arena_bytes
                || lacks_only_headroom
                || self.machine.lacks_entries();
            match self.choose_victim(digest, arena_helps, urgency) {
                Some(victim) => self.evict(victim),
                None if lacks_only_headroom => return Err(Obstacle::NotItsTurn(lack)),
                None => return Err(Obstacle::Full(lack)),
            }
        }
    }

    /// The memory that arriving plans have been promised in the overflow, and have not taken yet.
    fn unbacked_bytes(&self) -> u64 {
        let remaining = |digest| match &self.plans.get(digest).state {
            State::Arriving(transfer) if transfer.room.is_overflow() => {
                transfer.room.remaining() as u64
            }
            _ => 0,
        };
        self.plans.arriving().into_iter().map(remaining).sum()
    }

    fn choose_victim(&self, own: Digest, arena_helps: bool, urgency: Urgency) -> Option<Digest> {
        let places: &[Place] = if arena_helps {
            &[Place::Overflow, Place::Arena]
        } else {
            &[Place::Overflow]
        };

        let idle = places
            .iter()
            .find_map(|place| self.plans.oldest_idle(*place));
        if idle.is_some() || urgency == Urgency::Later {
            return idle;
        }
        places
            .iter()
            .find_map(|place| self.plans.last_needed(*place, own))
    }

    /// Ends a plan's lease in the store. Rounds that still hold the plan keep its bytes.
    pub(super) fn evict(&mut self, digest: Digest) {
        if let Some(entry) = self.plans.evict(digest) {
            tracing::debug!(bytes = self.plans.get(digest).len, "evicting a plan");
            self.machine.close(entry, Cause::LeaseEnded);
        }
    }

    /// Forgets a plan if nobody leases or uses it any more.
    pub(super) fn drop_plan_if_unwanted(&mut self, digest: Digest) {
        if let Some(entry) = self.plans.remove_if_unwanted(digest) {
            self.machine.close(entry, Cause::LeaseEnded);
        }
    }
}
