//! Rounds get room, by the rules in [`admission`](super::admission).

use std::sync::Arc;

use super::admission::Applicant;
use super::board::TaskRef;
use super::gangs::GangOrder;
use super::task_set::SetState;
use super::{Event, Resources, Scheduler, refused};
use crate::error::error;
use crate::host::core::needs::SetId;
use crate::host::core::plans::{Demand, Obstacle, Obtained};
use crate::host::core::queries::QueryId;
use crate::plan::Digest;
use crate::store::{Cause, HostStore};
use crate::{ErrorKind, Result};

impl Scheduler {
    /// Moves a set on, in all the places that must know.
    pub(super) fn set_state<S: HostStore>(
        &mut self,
        rs: &mut Resources<'_, S>,
        set: SetId,
        state: SetState,
    ) {
        match self.sets.set_state(set, state, rs.cache) {
            SetState::InLine => self.admission.leave(set),
            SetState::Published(round) => {
                // The last worker has freed the round already, unless some task has left its claim.
                rs.store.close(round, Cause::Consumed);
                self.idle.remove(&set);
            }
            _ => {}
        }

        if state == SetState::InLine {
            self.admission.enter(set);
        } else if !state.expects_room() && self.admission.promoted() == Some(set) {
            self.admission.promote(None);
        }
    }

    /// Deals with the set whose turn in the line for room it is. False if the writers' lock is taken.
    pub(super) fn admit<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, set: SetId) -> bool {
        let id = self.sets[set].query;
        let applicant = self.applicant(set);
        rs.budget.count_call();

        if self.admission.is_behind(applicant) {
            self.on_held_up(set);
            self.admission.keep_behind(applicant);
            return true;
        }

        // Idle rounds cost less to make again than contents do, so they go before any that is needed.
        let is_promoted = self.admission.promoted() == Some(set);
        let can_free_rounds = is_promoted || !self.idle.is_empty();
        let mut result = self.publish(rs, applicant, !can_free_rounds);
        if can_free_rounds && matches!(result, Err(Obstacle::Full(_) | Obstacle::NotYet(_))) {
            if is_promoted {
                self.take_back_from_later_gangs(rs);
            }
            self.unpublish_idle(rs);
            result = self.publish(rs, applicant, true);
        }

        match result {
            Ok(()) => self.note_room(id, true),
            Err(Obstacle::Lock) => {
                self.events.push_back((id, Event::LockTimedOut));
                return false;
            }
            Err(Obstacle::Full(lack)) if !self.queries[&id].terms.waits_for_room => {
                rs.store.count_refusal();
                self.fail(rs, id, lack);
            }
            Err(Obstacle::Full(lack) | Obstacle::NotYet(lack)) => {
                self.lack = lack.to_string();
                self.on_held_up(set);
                self.admission.block(applicant);
            }
            Err(Obstacle::Fatal(error)) => self.fail(rs, id, error),
        }
        true
    }

    /// Lets the workers that were waiting for a set's first try go on to other sessions.
    fn on_held_up(&mut self, set: SetId) {
        if self.admission.is_fresh(set) {
            self.board.touch_set(set);
        }
        self.note_room(self.sets[set].query, false);
    }

    /// A set has the place of its query's first if the query holds room that may not come back before
    /// this one has run: that of its keyed readers, or of tasks that did not queue and may stream to it.
    fn applicant(&self, set: SetId) -> Applicant {
        let query = &self.queries[&self.sets[set].query];
        let is_published = |it: &SetId| matches!(self.sets[*it].state(), SetState::Published(_));
        let holds_room = query.keyed.is_some()
            || !query.terms.queues
                && query
                    .sets
                    .range(..set)
                    .next_back()
                    .is_some_and(is_published);

        Applicant {
            set,
            place: query.first_set.filter(|_| holds_room).unwrap_or(set),
            may_wait: query.terms.may_wait(),
        }
    }

    pub(super) fn demand<'a>(
        &self,
        applicant: Applicant,
        contents: &'a [Digest],
        is_urgent: bool,
    ) -> Demand<'a> {
        let leaves_headroom =
            applicant.may_wait && self.admission.promoted() != Some(applicant.set);
        let place = leaves_headroom.then_some(applicant.place);
        Demand {
            contents,
            place,
            earlier_round: place.and_then(|place| self.sets.largest_round_before(place)),
            is_urgent,
        }
    }

    /// Publishes a set's round, or else has it wait for its contents.
    fn publish<S: HostStore>(
        &mut self,
        rs: &mut Resources<'_, S>,
        applicant: Applicant,
        is_urgent: bool,
    ) -> Result<(), Obstacle> {
        let set = applicant.set;
        let id = self.sets[set].query;
        let contents = Arc::clone(&self.sets[set].contents);
        let demand = self.demand(applicant, &contents, is_urgent);

        // All that it lacks is asked for before it waits for any, so that they travel together.
        rs.cache.forget_closed(rs.store, &contents);
        for &digest in contents.iter() {
            if rs.cache.is_absent(digest) {
                let obtained = rs.cache.make_room_for(rs.store, digest, demand)?;
                self.events
                    .push_back((id, Event::of_content(digest, obtained, false)));

                // The rest are asked for when this one has come.
                rs.budget.count_room(rs.cache.len_of(digest));
                if obtained == Obtained::Room && rs.budget.is_spent() {
                    break;
                }
            }
        }
        if let Some(&digest) = contents.iter().find(|it| rs.cache.entry(**it).is_none()) {
            self.set_state(rs, set, SetState::AwaitingContent(digest));
            self.board.touch_set(set);
            return Ok(());
        }

        // A set that does not queue must fail before it leaves anything in the store.
        let workers = match self.queries[&id].terms.queues {
            true => Vec::new(),
            false => self.free_workers_of(rs.store, set)?,
        };

        let query = self.queries.get_mut(&id).expect("the query is open");
        let written = query.terms.write_round(
            rs.store,
            rs.cache,
            &self.sets[set],
            demand,
            &mut query.rounds,
        );
        let round = match written {
            // Someone cancelled the plan's entry under us, so the set's next try asks for it again.
            Err(Obstacle::Fatal(error)) if error.kind() == ErrorKind::NotFound => {
                rs.cache.evict(rs.store, contents[0]);
                return Ok(());
            }
            written => written?,
        };
        rs.budget.count_bytes(self.sets[set].round_len() as usize);

        // The round of keyed readers belongs to the query from here on.
        if let Some(keep) = &self.sets[set].readers {
            query.keyed = Some((round, keep.is_lease()));
            rs.cache.pin(&query.terms.contents);
            self.remove_set(rs, set);

            // The readers may have moved to a new store, and nothing else would show it.
            rs.store.look_for_removal()?;
            self.events.push_back((id, Event::Published));
            return Ok(());
        }

        self.set_state(rs, set, SetState::Published(round));
        if workers.is_empty() {
            self.board.touch_set(set);
            self.idle.insert(set);
        }
        for (index, (worker, slot)) in workers.into_iter().enumerate() {
            let task = TaskRef { set, index };
            let assigned = self.assign(rs, task, worker, slot);
            assigned.map_err(|refusal| refused(rs.store, self.sets.task(task), refusal))?;
        }
        Ok(())
    }

    /// Takes the rounds that only wait out of the store. They are published again when they can run.
    pub(super) fn unpublish_idle<S: HostStore>(&mut self, rs: &mut Resources<'_, S>) {
        while let Some(set) = self.idle.pop_first() {
            if self.sets[set].holding() == 0 {
                self.set_state(rs, set, SetState::Queued);
            }
        }
    }

    /// Has the sets that wait for a content try again, since it has arrived or failed to.
    pub(crate) fn on_transfer_ended<S: HostStore>(
        &mut self,
        rs: &mut Resources<'_, S>,
        digest: Digest,
    ) {
        while let Some(set) = self.sets.first_awaiting(digest) {
            self.set_state(rs, set, SetState::InLine);
        }
    }

    /// Says when a query's wait for room begins, and when it is over.
    pub(super) fn note_room(&mut self, id: QueryId, has_room: bool) {
        if std::mem::replace(&mut self.query_mut(id).lacks_room, !has_room) == has_room {
            let cause = (!has_room).then(|| error!(Full, "{}", self.lack));
            self.events.push_back((id, Event::LacksRoom(cause)));
        }
    }

    /// Promotes a set that the first gang is waiting for, if the line for room could deadlock that gang.
    pub(super) fn promote_for_first_gang(&mut self) {
        let has_candidates = self.admission.candidates().next().is_some();
        let gang = has_candidates
            .then(|| self.gangs.first_overtaken(&self.sets))
            .flatten();

        // The gang waits for the earlier sets of its session, so it must not take their room itself.
        let promoted = gang.map(GangOrder::set).and_then(|gang| {
            let session = self.sets[gang].session;
            self.admission.candidates().find(|&set| {
                let is_awaited =
                    set < gang || set == gang && !self.board.is_behind_its_session(gang);
                self.sets[set].session == session && is_awaited
            })
        });
        self.admission.promote(promoted);
    }
}
