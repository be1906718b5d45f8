//! Decides which task each worker runs next, and which round gets room in the store.
//!
//! A query's tasks form [task sets](task_set), and wait on the `board`. A free worker, which the
//! `roster` finds, is offered the task whose turn it is. If that task's set is not in the store, it
//! gets in line for `admission`, and the worker is offered it again once it has been published.
//! `gangs` has the order that keeps streaming tasks from deadlocking.
//!
//! The scheduler talks to nobody. What the coordinators should hear, it leaves as [`Event`]s.

mod admission;
mod board;
mod gangs;
mod roster;
mod task_set;
mod terms;
#[cfg(all(test, not(loom)))]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::budget::Budget;
use super::needs::SetId;
use super::plans::{Cache, Demand, Obstacle, Obtained};
use super::queries::QueryId;
use crate::error::error;
use crate::plan::Digest;
use crate::store::inbox::OUTCOME_PART_BYTES;
use crate::store::{Cause, Collected, EntryRef, HostStore, Refusal};
use crate::wire::message::{Gang, TaskEnding, Welcome, Workers};
use crate::worker::Ending;
use crate::{Error, ErrorKind, Keep, Result, Session};
use admission::{Admission, Applicant};
use board::{Board, Choice, Precedence, TaskRef};
pub(crate) use board::{HostPool, Takers};
use gangs::{GangOrder, GangState, Gangs, HostGang};
use roster::{Assigned, Attendance, Roster};
pub(crate) use task_set::HostTask;
use task_set::{SetState, TaskSet, TaskSets, TaskState, added_len};
pub(crate) use terms::Terms;

/// Tasks of several messages share a round while they add no more than this to it, which is small
/// beside the default arena.
const MERGE_BYTES: u64 = 256 << 10;

/// What has happened to a query.
#[derive(Debug)]
pub(crate) enum Event {
    /// The cache has made room for a content, which someone must now be asked for.
    Wanted {
        digest: Digest,
        is_prefetch: bool,
    },
    /// A content has turned out to be in the store.
    Found(Digest),
    /// Its keyed readers need wait no longer.
    Published,
    Started {
        task: u32,
        worker: u32,
    },
    /// The next bytes of a long outcome, whose rest comes with its ending.
    Part {
        task: u32,
        bytes: Vec<u8>,
    },
    /// Unless the ending `is_awaited`, the coordinator can do nothing with it before more have come.
    Ended {
        ending: TaskEnding,
        is_awaited: bool,
    },
    /// It has been halted.
    Failed(Error),
    /// A wait has begun, for this cause, or is over.
    LacksRoom(Option<Error>),
    LacksWorker(Option<Error>),
    /// The gang with this number has all that it needs here.
    SetAside(u32),
    Recall(u32),
    /// It waited in vain for the writers' lock, and will try again.
    LockTimedOut,
}

impl Event {
    fn of_content(digest: Digest, obtained: Obtained, is_prefetch: bool) -> Self {
        match obtained {
            Obtained::Room => Self::Wanted {
                digest,
                is_prefetch,
            },
            Obtained::Whole => Self::Found(digest),
        }
    }
}

/// What the scheduler borrows for one call.
pub(crate) struct Resources<'a, S: HostStore> {
    pub(crate) store: &'a S,
    pub(crate) cache: &'a mut Cache<S::Room>,
    pub(crate) budget: &'a mut Budget,
    pub(crate) now: Instant,
}

/// The tasks of one message.
#[derive(Debug)]
pub(crate) struct NewTasks {
    /// Never empty. Their ids ascend.
    pub(crate) tasks: Vec<HostTask>,
    pub(crate) gang: Option<Gang>,
    /// What they count for in the backlog.
    pub(crate) backlog_bytes: usize,
}

/// A queued task that none of its workers is there to take.
#[derive(Clone, Copy, Debug)]
struct Stranded {
    task: TaskRef,
    attendance: Attendance,
    since: Instant,
}

#[derive(Debug)]
struct ScheduledQuery {
    terms: Terms,
    sets: BTreeSet<SetId>,
    first_set: Option<SetId>,
    /// The round of its keyed readers, and whether that is leased.
    keyed: Option<(EntryRef, bool)>,
    rounds: u32,
    /// It has failed or been stopped, and starts nothing more.
    is_halted: bool,
    lacks_room: bool,
    stranded: Option<Stranded>,
    backlog_bytes: usize,
}

/// Methods that take a query's id panic unless it has been added and not removed.
#[derive(Debug, Default)]
pub(crate) struct Scheduler {
    queries: BTreeMap<QueryId, Box<ScheduledQuery>>,
    sets: TaskSets,
    board: Board,
    roster: Roster,
    admission: Admission,
    gangs: Gangs,

    /// Published sets that may hold no worker. They stay in the store in case their turn comes soon.
    idle: BTreeSet<SetId>,
    /// Tasks that are kept from the workers that have failed them.
    narrowed: BTreeSet<TaskRef>,
    /// Workers that an earlier gang may yet need, to be offered a task again in the next pass.
    deferred: Vec<u32>,
    /// Set-aside workers that other tasks want, and gangs that may have all their workers. Both are
    /// dealt with at the end of a pass.
    contested: BTreeSet<u32>,
    gathered: BTreeSet<SetId>,

    /// Whether the last tick found a task for a worker that is absent or stalled. If not, no query's
    /// backlog need be searched for one.
    is_anyone_missing: bool,
    /// The last set that no other may be moved in front of.
    last_gang: SetId,
    /// What the set that was last blocked lacks, for those behind it to quote.
    lack: String,
    backlog_bytes: usize,
    events: VecDeque<(QueryId, Event)>,
}

/// Questions.
impl Scheduler {
    pub(crate) fn take_event(&mut self) -> Option<(QueryId, Event)> {
        self.events.pop_front()
    }

    /// How many tasks are queued or in an inbox.
    pub(crate) fn task_count(&self) -> usize {
        self.sets.queued_tasks() + self.roster.assigned().len()
    }

    pub(crate) fn backlog_bytes(&self) -> usize {
        self.backlog_bytes
    }

    pub(crate) fn backlog_bytes_of(&self, id: QueryId) -> usize {
        self.queries[&id].backlog_bytes
    }

    pub(crate) fn is_halted(&self, id: QueryId) -> bool {
        self.queries[&id].is_halted
    }

    /// Whether a query's round is in the store under its own key.
    pub(crate) fn has_keyed_round(&self, id: QueryId) -> bool {
        self.queries[&id].keyed.is_some()
    }

    /// Whether anything waits for a worker to come, for room or for a coordinator to read, none of
    /// which rings a bell.
    pub(crate) fn needs_polling(&self) -> bool {
        !self.board.is_empty()
            || self.admission.is_waiting()
            || self.roster.has_long_outcomes()
            || self.roster.has_probes()
    }

    pub(crate) fn has_assigned_tasks(&self) -> bool {
        !self.roster.assigned().is_empty()
    }

    /// The fewest successes that could complete a message's tasks, or free an inbox or room that
    /// someone waits for. Fewer need not wake the writer.
    pub(crate) fn quorum(&self) -> usize {
        let mut fewest = self.roster.assigned().len();
        let mut last_set = None;

        for assigned in self.roster.assigned() {
            let Some(task) = assigned.task else {
                return 1;
            };
            let set = &self.sets[task.set];
            let is_new_set = last_set.replace(task.set) != Some(task.set);
            if self.board.has_task_for(assigned.worker)
                || is_new_set && self.queries[&set.query].terms.is_eager
            {
                return 1;
            }
            fewest = fewest
                .min(set.outstanding_with(task.index))
                .min(set.holding());
        }
        fewest.max(1)
    }

    /// The workers that have an inbox open. One is free if a task for it would start at once.
    pub(crate) fn list_workers(&mut self, store: &impl HostStore) -> Workers {
        let mut workers = Workers::default();
        for (worker, slot) in self.roster.refresh(store) {
            let Some(inbox) = store.inbox(slot, worker) else {
                continue;
            };
            let is_wanted =
                self.board.has_task_for(worker) || self.roster.set_aside_for(worker).is_some();
            if inbox.is_busy || inbox.is_stalled || is_wanted {
                workers.busy.push(worker);
            } else {
                workers.free.push(worker);
            }
        }
        workers
    }

    fn query_mut(&mut self, id: QueryId) -> &mut ScheduledQuery {
        self.queries.get_mut(&id).expect("the query is open")
    }

    fn gang_order(&self, id: SetId) -> Option<GangOrder> {
        Some(self.sets[id].gang?.order(id))
    }

    fn precedence(&self, id: SetId) -> Precedence {
        Precedence {
            session: self.sets[id].session,
            gang: self.gang_order(id),
        }
    }
}

/// Work arrives. Tasks get in line at once, whether or not their plan is here, which keeps the order
/// of dispatch the same on every host. After an error, the caller halts the query.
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

/// Tasks go to workers.
impl Scheduler {
    /// Starts all that can start now. Unless it `may_publish`, that is only what is in the store.
    pub(crate) fn advance<S: HostStore>(
        &mut self,
        rs: &mut Resources<'_, S>,
        mut may_publish: bool,
    ) {
        self.roster.begin_pass();
        self.admission.begin_pass(rs.now);
        for worker in std::mem::take(&mut self.deferred) {
            self.board.touch_worker(worker);
        }

        loop {
            if self.board.has_changed() {
                for worker in self.board.take_changed() {
                    self.offer(rs, worker);
                }
            } else if let Some(set) = self.admission.next().filter(|_| may_publish) {
                may_publish = self.admit(rs, set) && !rs.budget.is_spent();
            } else if let Some(worker) = self.contested.pop_first() {
                // This comes last, since the earlier gang may have found other workers by now.
                self.settle_contest(rs, worker);
            } else {
                break;
            }
        }

        while let Some(set) = self.gathered.pop_first() {
            self.promise_if_gathered(set);
        }
        self.roster.wake(rs.store);
    }

    /// Gives `worker` its next task if it is free, or else brings that nearer.
    fn offer<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, worker: u32) {
        if !self.board.has_task_for(worker) {
            return;
        }
        if self.roster.set_aside_for(worker).is_some() {
            self.contested.insert(worker);
            return;
        }

        // A worker that is absent or stalled, or has another writer's task, is polled for.
        let found = self.roster.find(rs.store, worker);
        let Some((slot, inbox)) = found.filter(|(_, inbox)| !inbox.is_busy && !inbox.is_stalled)
        else {
            return;
        };
        self.board.on_free(worker);
        let Some(choice) = self.choose(rs.store, worker) else {
            return;
        };

        // The worker waits for a set's first try, and is offered a task again after that.
        match self.sets[choice.set()].state() {
            SetState::Published(_) => {}
            SetState::Queued => return self.set_state(rs, choice.set(), SetState::InLine),
            _ => return,
        }

        let task = self.board.task_of(choice);
        if inbox.is_old {
            let error = too_old(self.sets.task(task), worker);
            self.fail(rs, self.sets[task.set].query, error);
        } else if self
            .gang_order(task.set)
            .is_some_and(GangOrder::is_tentative)
        {
            self.board.take(worker, choice);
            self.set_aside(rs, task, worker, slot);
        } else if self.assign(rs, task, worker, slot).is_ok() {
            self.board.take(worker, choice);
        }
    }

    /// The first of a free worker's choices that is not known to be held up.
    fn choose(&mut self, store: &impl HostStore, worker: u32) -> Option<Choice> {
        let mut is_deferred = false;
        let choice = self.board.choose(worker, |id| {
            let set = &self.sets[id];
            let is_ready = match set.state() {
                SetState::Queued | SetState::Published(_) => true,
                SetState::InLine => self.admission.is_fresh(id),
                _ => false,
            };

            // A gang that cannot give the worker back must be sure that no earlier one will need it.
            let gang = set
                .gang
                .map(|gang| gang.order(id))
                .filter(|it| !it.is_tentative());
            if is_ready && gang.is_some() {
                is_deferred = is_deferred
                    || gang.is_some_and(|it| self.gangs.may_need(store, &self.sets, it, worker));
                return !is_deferred;
            }
            is_ready
        });

        if is_deferred {
            self.deferred.push(worker);
        }
        choice
    }

    /// Puts a task of a published set in a worker's inbox.
    fn assign<S: HostStore>(
        &mut self,
        rs: &Resources<'_, S>,
        task: TaskRef,
        worker: u32,
        slot: usize,
    ) -> Result<(), Refusal> {
        let set = &mut self.sets[task.set];
        let claim = set.claim(task.index).expect("its set is published");
        self.roster
            .assign(rs.store, (worker, slot), task, claim, rs.now)?;
        set.set_task_state(task.index, TaskState::Assigned);

        if let (Some(gang), Takers::Pool(_)) = (set.gang, &set.tasks()[task.index].takers) {
            self.gangs.on_pool_task_assigned(gang.order(task.set));
        }
        Ok(())
    }

    /// A set that does not queue starts only if all its workers are free. Returns them, with their slots.
    fn free_workers_of(&mut self, store: &impl HostStore, set: SetId) -> Result<Vec<(u32, usize)>> {
        let mut workers = Vec::with_capacity(self.sets[set].tasks().len());
        for (index, spec) in self.sets[set].tasks().iter().enumerate() {
            let worker = spec.takers.ids()[0];
            let is_spoken_for = self.roster.set_aside_for(worker).is_some()
                || self
                    .board
                    .earliest_for(worker)
                    .is_some_and(|it| it < TaskRef { set, index });

            match self.roster.find(store, worker) {
                None => return Err(refused(store, spec, Refusal::Absent)),
                Some((_, inbox)) if inbox.is_old => return Err(too_old(spec, worker)),
                Some((_, inbox)) if inbox.is_busy || is_spoken_for => {
                    return Err(refused(store, spec, Refusal::Busy));
                }
                Some((slot, _)) => workers.push((worker, slot)),
            }
        }
        Ok(workers)
    }

    /// Has a task that no worker saw wait for another, at its old place in line.
    fn requeue<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, task: TaskRef) {
        if self.queries[&self.sets[task.set].query].is_halted {
            return self.end_task(rs, task, skipped());
        }

        self.sets[task.set].set_task_state(task.index, TaskState::Queued);
        self.board.put_back(
            task,
            &self.sets.task(task).takers,
            self.precedence(task.set),
        );
        self.widen_if_stranded(rs.store, task);
        self.idle.insert(task.set);
    }

    /// Lets a queued task go to the workers that have failed it, if no other is there to take it.
    fn widen_if_stranded(&mut self, store: &impl HostStore, task: TaskRef) {
        let takers = &self.sets.task(task).takers;
        let Some(widened) = takers.widened() else {
            return;
        };
        if self.roster.attendance(store, takers.ids().iter().copied()) == Attendance::Present {
            self.narrowed.insert(task);
            return;
        }

        self.board.remove(task);
        self.board
            .put_back(task, &widened, self.precedence(task.set));
        self.sets[task.set].set_takers(task.index, widened);
    }
}

/// Rounds get room, by the rules in [`admission`].
impl Scheduler {
    /// Moves a set on, in all the places that must know.
    fn set_state<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, set: SetId, state: SetState) {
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
    fn admit<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, set: SetId) -> bool {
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

    fn demand<'a>(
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
    fn unpublish_idle<S: HostStore>(&mut self, rs: &mut Resources<'_, S>) {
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
    fn note_room(&mut self, id: QueryId, has_room: bool) {
        if std::mem::replace(&mut self.query_mut(id).lacks_room, !has_room) == has_room {
            let cause = (!has_room).then(|| error!(Full, "{}", self.lack));
            self.events.push_back((id, Event::LacksRoom(cause)));
        }
    }

    /// Promotes a set that the first gang is waiting for, if the line for room could deadlock that gang.
    fn promote_for_first_gang(&mut self) {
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

/// Tentative gangs gather their workers, as [`gangs`] describes.
impl Scheduler {
    fn set_aside<S: HostStore>(
        &mut self,
        rs: &Resources<'_, S>,
        task: TaskRef,
        worker: u32,
        slot: usize,
    ) {
        if matches!(self.sets.task(task).takers, Takers::Pool(_)) {
            self.roster.probe(rs.store, (worker, slot), rs.now);
        }
        self.roster.set_aside(worker, task);
        self.sets[task.set].set_task_state(task.index, TaskState::SetAside(worker));
        if self.sets[task.set].queued() == 0 {
            self.gathered.insert(task.set);
        }
    }

    /// Deals with the probes that are over. Returns whether there were any.
    fn collect_probes<S: HostStore>(&mut self, rs: &mut Resources<'_, S>) -> bool {
        let ended = self.roster.end_probes(rs.store, rs.now);
        for &(worker, has_answered) in &ended {
            // Its gang may have let it go meanwhile, and it could not be offered anything else.
            self.board.touch_worker(worker);
            let Some(task) = self.roster.set_aside_for(worker) else {
                continue;
            };

            if has_answered || self.is_irreplaceable(rs.store, task, worker) {
                self.gathered.insert(task.set);
            } else {
                self.roster.release(worker);
                self.requeue(rs, task);
            }
        }
        !ended.is_empty()
    }

    /// Whether a gang must wait for a stalled worker, as it would if that were named for the task.
    /// Its engine may be waiting in another inbox first, for a task of this very gang.
    fn is_irreplaceable(&mut self, store: &impl HostStore, task: TaskRef, worker: u32) -> bool {
        let is_spare = |other: &u32| {
            self.roster
                .set_aside_for(*other)
                .is_none_or(|it| it.set != task.set)
        };
        let spare = Vec::from_iter(
            self.sets
                .task(task)
                .takers
                .ids()
                .iter()
                .copied()
                .filter(is_spare),
        );
        self.roster.find(store, worker).is_some()
            && self.roster.attendance(store, spare) != Attendance::Present
    }

    /// The tasks of a set for which workers are set aside, and those workers.
    fn set_aside_of(&self, set: SetId) -> Vec<(TaskRef, u32)> {
        let set_aside = self.sets[set]
            .task_states()
            .filter_map(|(index, state)| match state {
                TaskState::SetAside(worker) => Some((TaskRef { set, index }, worker)),
                _ => None,
            });
        set_aside.collect()
    }

    fn promise_if_gathered(&mut self, id: SetId) {
        // It may have been halted, or lost a worker, since it was noted.
        if self.sets.get(id).is_some_and(|set| set.queued() == 0)
            && !self
                .set_aside_of(id)
                .iter()
                .any(|(_, worker)| self.roster.is_probed(*worker))
            && let query = self.sets[id].query
            && let Some(gang) = &mut self.sets[id].gang
            && let GangState::Gathering(rank) = gang.state
        {
            gang.state = GangState::Promised(rank);
            self.events.push_back((query, Event::SetAside(gang.number)));
        }
    }

    /// Gets a set-aside worker back if an earlier gang wants it.
    fn settle_contest<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, worker: u32) {
        if let Some(task) = self.roster.set_aside_for(worker)
            && let Some(first) = self.board.first_gang_for(worker)
            && Some(first) < self.gang_order(task.set)
        {
            self.take_back(rs, task, worker);
        }
    }

    /// Leaves the tentative gangs behind the first one idle, so that their rounds can be taken out.
    fn take_back_from_later_gangs<S: HostStore>(&mut self, rs: &mut Resources<'_, S>) {
        let Some(first) = self.gangs.first_overtaken(&self.sets) else {
            return;
        };
        for set in self.gangs.tentative_after(first) {
            if self.sets[set].holding() != 0 {
                for (task, worker) in self.set_aside_of(set) {
                    self.take_back(rs, task, worker);
                }
            }
        }
    }

    /// Frees a set-aside worker or, if the coordinator counts on it, asks for it.
    fn take_back<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, task: TaskRef, worker: u32) {
        let set = &mut self.sets[task.set];
        let gang = set
            .gang
            .as_mut()
            .expect("only a gang has workers set aside");
        match gang.state {
            GangState::Gathering(_) => {
                self.roster.release(worker);
                self.requeue(rs, task);
                self.board.touch_worker(worker);
            }
            GangState::Promised(rank) => {
                gang.state = GangState::Recalled(rank);
                self.events
                    .push_back((set.query, Event::Recall(gang.number)));
            }
            _ => {}
        }
    }

    /// The set and the rank of a gang that has been promised to its coordinator.
    fn find_promised(&self, id: QueryId, number: u32) -> Result<(SetId, gangs::Rank)> {
        let promised = self.queries[&id].sets.iter().find_map(|&set| {
            match self.sets[set]
                .gang
                .filter(|gang| gang.number == number)?
                .state
            {
                GangState::Promised(rank) | GangState::Recalled(rank) => Some((set, rank)),
                _ => None,
            }
        });
        promised.ok_or_else(|| {
            error!(
                Protocol,
                "the coordinator answered for a gang that was not set aside"
            )
        })
    }

    /// Starts a gang's tasks on the workers that were set aside. Its query must not be halted.
    pub(crate) fn on_go<S: HostStore>(
        &mut self,
        rs: &mut Resources<'_, S>,
        id: QueryId,
        number: u32,
    ) -> Result<()> {
        let (set, rank) = self.find_promised(id, number)?;
        let state = GangState::Begun(rank);
        self.sets[set].gang = Some(HostGang { number, state });
        self.gangs.remove(GangOrder::Tentative(rank, set));
        self.gangs.insert(GangOrder::Begun(rank, set));

        self.roster.begin_pass();
        for (task, worker) in self.set_aside_of(set) {
            self.roster.release(worker);
            let found = self
                .roster
                .find(rs.store, worker)
                .filter(|(_, inbox)| !inbox.is_old);
            let is_assigned =
                found.is_some_and(|(slot, _)| self.assign(rs, task, worker, slot).is_ok());

            // The worker has left meanwhile, so the task waits for its successor or another of its pool.
            if !is_assigned {
                self.requeue(rs, task);
            }
        }
        self.roster.wake(rs.store);
        Ok(())
    }

    /// Makes what a gang holds free to take. Its query must not be halted.
    pub(crate) fn on_yield(&mut self, id: QueryId, number: u32) -> Result<()> {
        let (set, rank) = self.find_promised(id, number)?;
        let state = GangState::Gathering(rank);
        self.sets[set].gang = Some(HostGang { number, state });

        // If nobody wants its workers any more, the next pass promises them again.
        for (_, worker) in self.set_aside_of(set) {
            self.board.touch_worker(worker);
        }
        self.gathered.insert(set);
        Ok(())
    }
}

/// What nothing rings for.
impl Scheduler {
    /// Looks for workers that have come or stirred, and for a gang that is stuck in the line for room.
    pub(crate) fn poll(&mut self, store: &impl HostStore) {
        // This goes over the workers that are here, so tasks for absent ones cost nothing.
        if !self.board.is_empty() {
            for (worker, _) in self.roster.refresh(store) {
                self.board.touch_worker(worker);
            }
        }
        self.promote_for_first_gang();
    }

    pub(crate) fn tick<S: HostStore>(&mut self, rs: &mut Resources<'_, S>) {
        self.roster.begin_pass();
        self.unpublish_idle(rs);
        self.events.shrink_to_fit();
        self.inspect_inboxes(rs);

        for task in std::mem::take(&mut self.narrowed) {
            if self.sets.is_queued(task) && !self.is_halted(self.sets[task.set].query) {
                self.widen_if_stranded(rs.store, task);
            }
        }

        let is_missing = |worker| self.roster.attendance(rs.store, [worker]) != Attendance::Present;
        self.is_anyone_missing = self.board.wanted_workers().any(is_missing);
    }

    /// Reports the tasks that have been taken, and moves those that a stalled worker has not. Tasks
    /// that end within a tick are never reported as running, which keeps short ones cheap.
    fn inspect_inboxes<S: HostStore>(&mut self, rs: &mut Resources<'_, S>) {
        // Backwards, since a withdrawal moves the last.
        for position in (0..self.roster.assigned().len()).rev() {
            let assigned = &mut self.roster.assigned_mut()[position];
            let (Some(task), Some(due), worker) = (assigned.task, assigned.due, assigned.worker)
            else {
                continue;
            };

            let set = &self.sets[task.set];
            if !is_untaken(rs.store, set, task.index) {
                assigned.due = None;
                let task = set.tasks()[task.index].id;
                self.events
                    .push_back((set.query, Event::Started { task, worker }));
            } else if due <= rs.now
                && self.can_go_elsewhere(rs.store, task, worker)
                && self.roster.withdraw(rs.store, position, rs.now).is_some()
            {
                self.requeue(rs, task);
            }
        }
    }

    /// Whether someone other than `worker` could be expected to take a task.
    fn can_go_elsewhere(&mut self, store: &impl HostStore, task: TaskRef, worker: u32) -> bool {
        let takers = &self.sets.task(task).takers;
        let takers = takers.widened().unwrap_or_else(|| takers.clone());
        let others = takers
            .ids()
            .iter()
            .copied()
            .filter(|other| *other != worker);
        takers.is_movable() || self.roster.attendance(store, others) == Attendance::Present
    }

    /// Says when a query begins or ceases to lack a worker, and fails it when it has for too long.
    /// It follows a [tick](Self::tick).
    pub(crate) fn inspect_absence<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, id: QueryId) {
        let query = &self.queries[&id];
        let (before, timeout) = (query.stranded, query.terms.absent_timeout);

        // A task that still has no worker at all keeps its clock running.
        if let Some(Stranded {
            task,
            attendance: Attendance::Absent,
            since,
        }) = before
            && self.sets.is_queued(task)
            && let spec = self.sets.task(task)
            && self
                .roster
                .attendance(rs.store, spec.takers.ids().iter().copied())
                == Attendance::Absent
        {
            if let Some(timeout) = timeout.filter(|_| !spec.takers.is_movable())
                && rs.now.saturating_duration_since(since) >= timeout
            {
                let error = lacks_worker(
                    spec,
                    &format!("has had no inbox open for {timeout:?}; start it"),
                );
                self.fail(rs, id, error);
            }
            return;
        }

        let found = self
            .is_anyone_missing
            .then(|| self.find_stranded(rs, id))
            .flatten();
        let what = |it: Stranded| (it.task, it.attendance);
        if found.map(what) != before.map(what) {
            self.query_mut(id).stranded = found;
            let cause = found.map(|it| match it.attendance {
                Attendance::Absent => {
                    lacks_worker(self.sets.task(it.task), "has had no inbox open")
                }
                _ => lacks_worker(
                    self.sets.task(it.task),
                    "does not look at its inbox; it may be stopped",
                ),
            });
            self.events.push_back((id, Event::LacksWorker(cause)));
        }
    }

    /// A task whose workers are absent, or failing that one whose workers are stalled.
    fn find_stranded<S: HostStore>(
        &mut self,
        rs: &mut Resources<'_, S>,
        id: QueryId,
    ) -> Option<Stranded> {
        let mut stalled = None;
        for &set in &self.queries[&id].sets {
            for (task, takers) in self.board.next_tasks(set) {
                rs.budget.count_look();
                let attendance = self
                    .roster
                    .attendance(rs.store, takers.ids().iter().copied());
                let stranded = Some(Stranded {
                    task,
                    attendance,
                    since: rs.now,
                });
                match attendance {
                    Attendance::Absent => return stranded,
                    Attendance::Stalled => stalled = stalled.or(stranded),
                    Attendance::Present => {}
                }
            }
        }
        stalled
    }
}

/// Tasks and queries end.
impl Scheduler {
    /// Takes the endings of tasks, and the answers to probes, out of the inboxes. Returns whether
    /// there were any.
    pub(crate) fn collect<S: HostStore>(&mut self, rs: &mut Resources<'_, S>) -> bool {
        let mut has_collected = self.roster.has_probes() && self.collect_probes(rs);
        let mut position = 0;
        while position < self.roster.assigned().len() && !(has_collected && rs.budget.is_spent()) {
            let Some((assigned, collected)) = self.roster.collect(rs.store, position) else {
                position += 1;
                continue;
            };
            has_collected = true;
            self.on_collected(rs, assigned, collected);
        }
        has_collected
    }

    /// The position among the assigned tasks of one whose long outcome can go on: its query
    /// `has_room`, or has ended.
    pub(crate) fn next_long_outcome(&self, has_room: impl Fn(QueryId) -> bool) -> Option<usize> {
        if !self.roster.has_long_outcomes() {
            return None;
        }
        self.roster.assigned().iter().position(|assigned| {
            let query = assigned.task.map(|task| self.sets[task.set].query);
            assigned.is_long && query.is_none_or(&has_room)
        })
    }

    /// Takes one part of a long outcome, and then the rest if that is short enough.
    pub(crate) fn take_part<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, position: usize) {
        rs.budget.count_bytes(OUTCOME_PART_BYTES as usize);
        let part = self.roster.take_part(rs.store, position);
        if let Some(task) = self.roster.assigned()[position].task {
            let (query, id) = (self.sets[task.set].query, self.sets.task(task).id);
            match part {
                Ok(bytes) => self
                    .events
                    .push_back((query, Event::Part { task: id, bytes })),
                // The rest is dropped as a cancelled task's would be.
                Err(error) => {
                    let assigned = &mut self.roster.assigned_mut()[position];
                    assigned.task = None;
                    let ending = failed(error, assigned.worker);
                    self.end_task(rs, task, ending);
                }
            }
        }

        if let Some((assigned, collected)) = self.roster.collect(rs.store, position) {
            self.on_collected(rs, assigned, collected);
        }
    }

    fn on_collected<S: HostStore>(
        &mut self,
        rs: &mut Resources<'_, S>,
        assigned: Assigned,
        collected: Collected,
    ) {
        let worker = assigned.worker;
        self.board.touch_worker(worker);
        let Some(task) = assigned.task else {
            return;
        };

        let ending = match collected {
            Collected::Outcome(Ok(record)) => TaskEnding {
                record,
                worker: Some(worker),
                part_bytes: assigned.taken_bytes,
                ..TaskEnding::default()
            },
            Collected::Outcome(Err(error)) => failed(error, worker),
            Collected::Long => unreachable!("the roster keeps a task until all its outcome is out"),
            Collected::WorkerGone => {
                let set = &self.sets[task.set];
                if self.queries[&set.query].terms.queues && is_untaken(rs.store, set, task.index) {
                    return self.requeue(rs, task);
                }
                failed(
                    error!(WorkerDied, "the worker died or closed its inbox"),
                    worker,
                )
            }
        };
        rs.budget.count_bytes(ending.record.len());
        self.end_task(rs, task, ending);
    }

    /// `ending` lacks the task's id.
    fn end_task<S: HostStore>(
        &mut self,
        rs: &mut Resources<'_, S>,
        task: TaskRef,
        ending: TaskEnding,
    ) {
        let set = &mut self.sets[task.set];
        set.set_task_state(task.index, TaskState::Ended);

        let spec = &set.tasks()[task.index];
        let is_awaited = set.outstanding_with(task.index) == 0
            || Ending::is_failure(&ending.record)
            || self.queries[&set.query].terms.is_eager;
        let ending = TaskEnding {
            task: spec.id,
            worker: ending
                .worker
                .filter(|_| matches!(spec.takers, Takers::Pool(_))),
            ..ending
        };
        self.events
            .push_back((set.query, Event::Ended { ending, is_awaited }));

        // The round is gone by the time that the coordinator hears.
        self.on_task_left(rs, task.set);
    }

    /// Removes a set that has no task left, and notes one that holds no worker.
    fn on_task_left<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, id: SetId) {
        let set = &self.sets[id];
        match (set.holding(), set.queued(), set.state()) {
            (0, 0, _) => self.remove_set(rs, id),
            (0, _, _) if self.queries[&set.query].is_halted => {
                self.set_state(rs, id, SetState::Halted)
            }
            (0, _, SetState::Published(_)) => _ = self.idle.insert(id),
            _ => {}
        }
    }

    /// Gives up those of these tasks that no worker has taken, and returns their ids. A gang stays whole.
    pub(crate) fn withdraw<S: HostStore>(
        &mut self,
        rs: &mut Resources<'_, S>,
        id: QueryId,
        mut ids: Vec<u32>,
    ) -> Vec<u32> {
        ids.sort_unstable();
        let mut withdrawn = Vec::new();
        for set in self.queries[&id].sets.clone() {
            let tasks = self.sets[set].tasks();
            if self.sets[set].gang.is_some() || !self.queries[&id].terms.queues || tasks.is_empty()
            {
                continue;
            }

            // A set's ids ascend, so only those between its first and its last are looked for.
            let from = ids.partition_point(|it| *it < tasks[0].id);
            let to = ids.partition_point(|it| *it <= tasks[tasks.len() - 1].id);
            let find = |id| tasks.binary_search_by_key(id, |task| task.id).ok();
            for index in Vec::from_iter(ids[from..to].iter().filter_map(find)) {
                if self.give_up(rs, TaskRef { set, index }) {
                    withdrawn.push(self.sets[set].tasks()[index].id);
                }
            }
            self.on_task_left(rs, set);
        }
        withdrawn
    }

    /// Ends a task without an ending, unless a worker has taken it.
    fn give_up<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, task: TaskRef) -> bool {
        match self.sets[task.set].task_state(task.index) {
            TaskState::Queued => self.board.remove(task),
            TaskState::Assigned => {
                let position = self
                    .roster
                    .assigned()
                    .iter()
                    .position(|it| it.task == Some(task));
                let Some(assigned) =
                    position.and_then(|it| self.roster.withdraw(rs.store, it, rs.now))
                else {
                    return false;
                };
                self.board.touch_worker(assigned.worker);
            }
            TaskState::SetAside(_) | TaskState::Ended => return false,
        }
        self.sets[task.set].set_task_state(task.index, TaskState::Ended);
        true
    }

    /// Halts a query, and says why.
    pub(crate) fn fail<S: HostStore>(
        &mut self,
        rs: &mut Resources<'_, S>,
        id: QueryId,
        error: Error,
    ) {
        self.halt(rs, id);
        self.events.push_back((id, Event::Failed(error)));
    }

    /// Takes a query out of every line. Its tasks that are in inboxes stay there.
    fn halt<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, id: QueryId) {
        let query = self.query_mut(id);
        query.is_halted = true;

        for set in query.sets.clone() {
            self.board.remove_set(set);
            if let Some(gang) = self.gang_order(set) {
                self.gangs.remove(gang);
                for (task, worker) in self.set_aside_of(set) {
                    self.sets[set].set_task_state(task.index, TaskState::Queued);
                    self.roster.release(worker);
                    self.board.touch_worker(worker);
                }
            }

            self.idle.remove(&set);
            if self.sets[set].holding() == 0 {
                self.set_state(rs, set, SetState::Halted);
            }
        }
    }

    /// Withdraws a halted query's tasks that workers have not taken, and tells the others to stop.
    fn stop_assigned<S: HostStore>(
        &mut self,
        rs: &mut Resources<'_, S>,
        id: QueryId,
        gracefully: bool,
    ) {
        let sets = &self.queries[&id].sets;
        if sets.iter().all(|set| self.sets[*set].holding() == 0) {
            return;
        }

        // Backwards, since a withdrawal moves the last.
        for position in (0..self.roster.assigned().len()).rev() {
            let task = self.roster.assigned()[position].task;
            let Some(task) = task.filter(|task| sets.contains(&task.set)) else {
                continue;
            };

            if let Some(assigned) = self.roster.withdraw(rs.store, position, rs.now) {
                self.board.touch_worker(assigned.worker);
                self.sets[task.set].set_task_state(task.index, TaskState::Queued);
            } else {
                self.roster.stop(rs.store, position, gracefully);
            }
        }
    }

    /// Asks a query's running tasks to stop, and answers for all that it will now never start.
    pub(crate) fn finish<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, id: QueryId) {
        self.halt(rs, id);
        self.stop_assigned(rs, id, true);
        self.note_room(id, true);

        for set in self.queries[&id].sets.clone() {
            if self.sets[set].readers.is_some() {
                self.remove_set(rs, set);
                self.events.push_back((id, Event::Published));
                continue;
            }

            let states = self.sets[set].task_states();
            let queued = Vec::from_iter(states.filter(|(_, state)| *state == TaskState::Queued));
            for (index, _) in queued {
                self.end_task(rs, TaskRef { set, index }, skipped());
            }
        }
    }

    /// Cancels a query's running tasks, and forgets it. Its keyed readers keep their claims.
    pub(crate) fn remove_query<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, id: QueryId) {
        self.halt(rs, id);
        self.stop_assigned(rs, id, false);
        while let Some(&set) = self.queries[&id].sets.first() {
            self.remove_set(rs, set);
        }

        let query = self.queries.remove(&id).expect("the query is open");
        if let Some((round, is_leased)) = query.keyed {
            if is_leased {
                rs.store.close(round, Cause::LeaseEnded);
            }
            rs.cache.unpin(&query.terms.contents);
        }
    }

    /// The set has no task on the board, and the roster names none of them.
    fn remove_set<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, id: SetId) {
        self.set_state(rs, id, SetState::Halted);
        let set = self.sets.remove(id);
        if let Some(gang) = set.gang {
            self.gangs.remove(gang.order(id));
        }

        let query = self.query_mut(set.query);
        query.sets.remove(&id);
        query.backlog_bytes -= set.backlog_bytes;
        self.backlog_bytes -= set.backlog_bytes;
    }
}

fn skipped() -> TaskEnding {
    TaskEnding {
        record: Ending::Skipped.encode(),
        ..TaskEnding::default()
    }
}

fn failed(error: Error, worker: u32) -> TaskEnding {
    TaskEnding {
        record: Ending::Failed(error.into()).encode(),
        worker: Some(worker),
        ..TaskEnding::default()
    }
}

/// Whether no worker has seen a task that has been in an inbox.
fn is_untaken(store: &impl HostStore, set: &TaskSet, index: usize) -> bool {
    set.claim(index)
        .is_some_and(|(round, position)| store.has_claim(round, position))
}

/// Why a task that does not queue cannot start.
fn refused(store: &impl HostStore, task: &HostTask, refusal: Refusal) -> Error {
    // Workers that seem absent may have moved to a new store.
    if let Err(removed) = store.look_for_removal() {
        return removed;
    }

    let worker = task.takers.ids()[0];
    let state = match refusal {
        Refusal::Absent => "has no inbox open",
        Refusal::Busy => "is busy with another task",
    };
    let error = error!(
        Busy,
        "worker {worker} {state}, so stage {} cannot start; have the round queue its tasks to wait \
         for it",
        task.stage
    );
    error.about(task.name(Some(worker)))
}

fn too_old(task: &HostTask, worker: u32) -> Error {
    let error = error!(
        WrongVersion,
        "worker {worker} runs plancast 0.1, and its writer {}; run one release in every process",
        env!("CARGO_PKG_VERSION")
    );
    error.about(task.name(Some(worker)))
}

fn lacks_worker(task: &HostTask, state: &str) -> Error {
    match &task.takers {
        Takers::One(worker) => {
            error!(TimedOut, "worker {worker} {state}").about(task.name(Some(*worker)))
        }
        Takers::Pool(pool) => {
            let first = pool.workers[0];
            error!(
                TimedOut,
                "worker {first}, like the rest of its pool, {state}"
            )
            .about(task.name(None))
        }
    }
}
