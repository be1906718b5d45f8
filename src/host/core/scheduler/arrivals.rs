//! Work arrives. Tasks get in line at once, whether or not their plan is here, which keeps the order
//! of dispatch the same on every host. After an error, the caller halts the query.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use super::admission::Applicant;
use super::board::TaskRef;
use super::gangs::{GangState, HostGang};
use super::task_set::{HostTask, SetState, TaskSet, added_len};
use super::terms::Terms;
use super::{Event, NewTasks, Resources, ScheduledQuery, Scheduler};
use crate::error::error;
use crate::host::core::needs::SetId;
use crate::host::core::plans::Obstacle;
use crate::host::core::queries::QueryId;
use crate::store::HostStore;
use crate::wire::message::{Gang, Welcome};
use crate::{Keep, Result, Session};

/// Tasks of several messages share a round while they add no more than this to it, which is small
/// beside the default arena.
const MERGE_BYTES: u64 = 256 << 10;

impl Scheduler {
    /// The cache must know the query's contents.
    pub(crate) fn add_query(&mut self, id: QueryId, terms: Terms) {
        let query = ScheduledQuery {
            terms,
            sets: BTreeSet::new(),
            first_set: None,
            keyed: None,
            rounds: 0,
            is_halted: false,
            lacks_room: false,
            stranded: None,
            backlog_bytes: 0,
        };
        self.queries.insert(id, Box::new(query));
    }

    /// Has each of a query's later endings count as awaited.
    pub(crate) fn hurry(&mut self, id: QueryId) {
        self.query_mut(id).terms.is_eager = true;
    }

    /// Makes room for a new query's contents if there is some to spare, since their chunks may be next
    /// on the wire. Otherwise they are asked for when a task can start.
    pub(crate) fn prefetch<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, id: QueryId) {
        let terms = &self.queries[&id].terms;
        let applicant = Applicant {
            set: self.sets.last_id() + 1,
            place: self.sets.last_id() + 1,
            may_wait: terms.may_wait(),
        };

        for &digest in terms.contents.iter() {
            if !rs.cache.is_absent(digest) {
                continue;
            }
            if self.admission.is_behind(applicant) {
                return;
            }

            let demand = self.demand(applicant, &terms.contents, false);
            let event = match rs.cache.make_room_for(rs.store, digest, demand) {
                Ok(obtained) => Event::of_content(digest, obtained, true),
                Err(Obstacle::Lock) => return self.events.push_back((id, Event::LockTimedOut)),
                Err(Obstacle::Full(_) | Obstacle::NotYet(_)) => return,
                Err(Obstacle::Fatal(error)) => return self.fail(rs, id, error),
            };
            self.events.push_back((id, event));

            rs.budget.count_room(rs.cache.len_of(digest));
            if rs.budget.is_spent() {
                return;
            }
        }
    }

    pub(crate) fn add_readers<S: HostStore>(
        &mut self,
        rs: &mut Resources<'_, S>,
        id: QueryId,
        keep: Keep,
        backlog_bytes: usize,
        rules: &Welcome,
    ) -> Result<()> {
        let set = self.open_set(id);
        self.charge(set, backlog_bytes);
        self.sets[set].readers = Some(keep);

        rules.check_size("the round", self.sets[set].round_len())?;
        self.set_state(rs, set, SetState::InLine);
        Ok(())
    }

    pub(crate) fn add_tasks<S: HostStore>(
        &mut self,
        rs: &mut Resources<'_, S>,
        id: QueryId,
        new: NewTasks,
        rules: &Welcome,
    ) -> Result<()> {
        if let Some(gang) = new.gang {
            return self.add_to_gang(rs, id, gang, new, rules);
        }

        // A round has a claim for each task, and a store names no more readers than it has slots.
        let slots = rules.slots as usize;
        let count = new.tasks.len();
        let mut rest = new.tasks.into_iter();
        while rest.len() != 0 {
            let tasks = Vec::from_iter(rest.by_ref().take(slots));
            let set = self
                .set_to_join(id, &tasks, rules)
                .unwrap_or_else(|| self.open_set(id));
            let indexes = self.sets[set].tasks().len()..self.sets[set].tasks().len() + tasks.len();

            self.charge(set, new.backlog_bytes * tasks.len() / count);
            self.sets.extend(set, tasks);
            rules.check_size("the round", self.sets[set].round_len())?;
            self.enqueue(rs, set, indexes);
        }
        Ok(())
    }

    /// A gang is one set however many messages it takes, so that it gets all its room or none.
    fn add_to_gang<S: HostStore>(
        &mut self,
        rs: &mut Resources<'_, S>,
        id: QueryId,
        gang: Gang,
        new: NewTasks,
        rules: &Welcome,
    ) -> Result<()> {
        rules.check_width(gang.tasks as usize)?;
        let query = &self.queries[&id];
        let (queues, origin) = (query.terms.queues, query.terms.origin);

        let last = query.sets.last().copied();
        let assembling = last.filter(|set| self.sets[*set].state() == SetState::Assembling);
        let set = assembling.unwrap_or_else(|| self.open_set(id));
        self.last_gang = self.last_gang.max(set);
        self.charge(set, new.backlog_bytes);
        self.sets.extend(set, new.tasks);

        let state = gang.rank.map_or(GangState::Committed, |rank| {
            GangState::Gathering((rank, origin))
        });
        let number = gang.number;
        let share = *self.sets[set]
            .gang
            .get_or_insert(HostGang { number, state });
        let count = self.sets[set].tasks().len();
        if !queues || share.number != number || count > gang.tasks as usize {
            return Err(error!(Protocol, "the coordinator sent a malformed gang"));
        }

        rules.check_size("the round", self.sets[set].round_len())?;
        if count == gang.tasks as usize {
            self.gangs.insert(share.order(set));
            self.enqueue(rs, set, 0..count);
        }
        Ok(())
    }

    /// The query's last set, if `tasks` can share its round. When many groups become ready at once,
    /// or a pool's tasks come a few at a time, that spares the store a copy of the parameters for each.
    fn set_to_join(&self, id: QueryId, tasks: &[HostTask], rules: &Welcome) -> Option<SetId> {
        let query = &self.queries[&id];
        let last = *query.sets.last()?;
        let set = &self.sets[last];

        // Joining moves the tasks in front of all later sets. Only those of a pool across hosts may
        // do that, as they were dispatched long ago, and even those must not delay a gang.
        let is_movable = tasks.iter().all(|task| task.takers.is_movable());
        let keeps_order = last > self.last_gang && (last == self.sets.last_id() || is_movable);

        let is_untouched = set.state().expects_room()
            && set.queued() == set.tasks().len()
            && set.tasks().last().is_some_and(|it| it.id < tasks[0].id);
        let has_room = set.tasks().len() + tasks.len() <= rules.slots as usize
            && set.tasks_len() + added_len(tasks) <= MERGE_BYTES.min(rules.max_plan / 8);
        (keeps_order && is_untouched && has_room).then_some(last)
    }

    fn open_set(&mut self, id: QueryId) -> SetId {
        let query = self.queries.get_mut(&id).expect("the query is open");
        let terms = &query.terms;
        let session = (id.0, terms.key.session().map_or(0, Session::number));
        let set = TaskSet::new(id, session, Arc::clone(&terms.contents), terms.shared_len());

        let set = self.sets.insert(set);
        query.sets.insert(set);
        query.first_set.get_or_insert(set);
        set
    }

    fn charge(&mut self, set: SetId, bytes: usize) {
        self.sets[set].backlog_bytes += bytes;
        self.query_mut(self.sets[set].query).backlog_bytes += bytes;
        self.backlog_bytes += bytes;
    }

    /// Puts new tasks of a set on the board or, if they do not queue, the set in the line for room.
    fn enqueue<S: HostStore>(
        &mut self,
        rs: &mut Resources<'_, S>,
        set: SetId,
        indexes: Range<usize>,
    ) {
        let queues = self.queries[&self.sets[set].query].terms.queues;
        if self.sets[set].state() == SetState::Assembling {
            let state = if queues {
                SetState::Queued
            } else {
                SetState::InLine
            };
            self.set_state(rs, set, state);
        }
        if !queues {
            return;
        }

        // Only neighbours share a run, so that every worker meets the tasks in their order.
        let precedence = self.precedence(set);
        let mut narrowed = Vec::new();
        let mut index = indexes.start;
        let is_one_run =
            |a: &HostTask, b: &HostTask| a.takers == b.takers && a.takers.widened().is_none();
        for run in self.sets[set].tasks()[indexes].chunk_by(is_one_run) {
            self.board
                .add(set, index..index + run.len(), &run[0].takers, precedence);
            if run[0].takers.widened().is_some() {
                narrowed.push(TaskRef { set, index });
            }
            index += run.len();
        }
        for task in narrowed {
            self.widen_if_stranded(rs.store, task);
        }
    }
}
