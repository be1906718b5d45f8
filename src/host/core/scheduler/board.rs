//! Tasks that wait for workers, and which of them each worker takes next.
//!
//! 1. A worker serves sessions in turn, and each session's tasks in order.
//! 2. Of the gangs, it serves only the first that wants it. So the first gang of the cluster always
//!    gets all its workers, and gangs cannot deadlock one another.
//! 3. A session whose task cannot start keeps its turn, and the worker goes on to the next.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::gangs::GangOrder;
use crate::host::core::connections::Peer;
use crate::host::core::needs::SetId;

/// How many sessions a worker passes over before it turns to the earliest task. This bounds the cost
/// of an offer, and how many plans one free worker causes to be fetched.
const SESSIONS_PER_OFFER: usize = 8;

/// A coordinator's connection, and the number of the session in its keys.
pub(super) type SessionId = (Peer, u64);

/// A task in its set. These sort in the order of arrival.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TaskRef {
    pub(super) set: SetId,
    pub(super) index: usize,
}

/// Workers of which any may take a task.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct HostPool {
    /// Ascending, and never empty.
    pub(crate) workers: Vec<u32>,
    /// The pool goes on to other hosts.
    pub(crate) is_movable: bool,
    /// The pool that this is a part of, if it leaves out the workers that have failed one task.
    pub(crate) whole: Option<Arc<HostPool>>,
}

/// Who may take a task.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Takers {
    One(u32),
    Pool(Arc<HostPool>),
}

impl Takers {
    pub(super) fn ids(&self) -> &[u32] {
        match self {
            Self::One(worker) => std::slice::from_ref(worker),
            Self::Pool(pool) => &pool.workers,
        }
    }

    pub(super) fn is_movable(&self) -> bool {
        matches!(self, Self::Pool(pool) if pool.is_movable)
    }

    /// The takers with those that have failed the task, if any are left out.
    pub(super) fn widened(&self) -> Option<Self> {
        match self {
            Self::One(_) => None,
            Self::Pool(pool) => pool.whole.clone().map(Self::Pool),
        }
    }
}

/// What decides when a task's turn comes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Precedence {
    pub(super) session: SessionId,
    pub(super) gang: Option<GangOrder>,
}

/// A run is named after the task that was its first.
type RunId = TaskRef;

/// Neighbouring tasks of one set with the same takers. Never empty.
#[derive(Debug)]
struct Run {
    takers: Takers,
    precedence: Precedence,
    indexes: VecDeque<usize>,
}

/// A task that a worker may take next.
#[derive(Clone, Copy, Debug)]
pub(super) struct Choice {
    run: RunId,
    /// The session whose turn it uses up.
    session: SessionId,
}

impl Choice {
    pub(super) fn set(self) -> SetId {
        self.run.set
    }
}

/// The runs that one worker may take from, in each of the orders that matter.
#[derive(Debug, Default)]
struct Lane {
    /// A run that has the lane to itself is in none of the orders. That is the case whenever workers
    /// keep up, and the orders would add a third to what the writer spends on such a query.
    lone: Option<(RunId, Precedence)>,
    runs: BTreeSet<RunId>,
    by_session: BTreeSet<(SessionId, RunId)>,
    gangs: BTreeSet<(GangOrder, RunId)>,
    /// The sessions in the order of their turns, and each one's key in that.
    rotation: BTreeMap<u64, SessionId>,
    tickets: BTreeMap<SessionId, u64>,
    last_ticket: u64,
    /// The session whose task the worker took last.
    served: Option<SessionId>,
}

impl Lane {
    fn is_empty(&self) -> bool {
        self.lone.is_none() && self.runs.is_empty()
    }

    fn first_of(&self, session: SessionId) -> Option<RunId> {
        if let Some((run, precedence)) = self.lone {
            return (precedence.session == session).then_some(run);
        }
        let (owner, run) = self
            .by_session
            .range((session, RunId::default())..)
            .next()?;
        (*owner == session).then_some(*run)
    }

    fn insert(&mut self, run: RunId, precedence: Precedence) {
        if self.is_empty() {
            self.lone = Some((run, precedence));
            return;
        }
        if let Some((run, precedence)) = self.lone.take() {
            self.insert_in_orders(run, precedence);
        }
        self.insert_in_orders(run, precedence);
    }

    fn insert_in_orders(&mut self, run: RunId, Precedence { session, gang }: Precedence) {
        self.runs.insert(run);
        self.by_session.insert((session, run));
        self.gangs.extend(gang.map(|gang| (gang, run)));
        if !self.tickets.contains_key(&session) {
            self.join_rotation(session);
        }
    }

    fn remove(&mut self, run: RunId, Precedence { session, gang }: Precedence) {
        if self.lone.take().is_some() {
            return;
        }
        self.runs.remove(&run);
        self.by_session.remove(&(session, run));
        if let Some(gang) = gang {
            self.gangs.remove(&(gang, run));
        }
        if self.first_of(session).is_none() {
            self.leave_rotation(session);
        }
    }

    fn join_rotation(&mut self, session: SessionId) {
        self.last_ticket += 1;
        self.tickets.insert(session, self.last_ticket);
        self.rotation.insert(self.last_ticket, session);
    }

    /// Returns whether the session was in it.
    fn leave_rotation(&mut self, session: SessionId) -> bool {
        let ticket = self.tickets.remove(&session);
        ticket.is_some_and(|ticket| self.rotation.remove(&ticket).is_some())
    }
}

#[derive(Debug, Default)]
pub(super) struct Board {
    runs: BTreeMap<RunId, Run>,
    /// An empty lane stays until the next tick, so that a stream of short queries allocates none.
    lanes: FxHashMap<u32, Box<Lane>>,
    /// Workers for whom something has changed since they were last offered a task.
    changed: FxHashSet<u32>,
}

impl Board {
    pub(super) fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    /// The task for `worker` that arrived first.
    pub(super) fn earliest_for(&self, worker: u32) -> Option<TaskRef> {
        let lane = self.lanes.get(&worker)?;
        let lone = lane.lone.map(|(run, _)| run);
        Some(self.next_in(lone.or(lane.runs.first().copied())?))
    }

    pub(super) fn has_task_for(&self, worker: u32) -> bool {
        self.lanes.get(&worker).is_some_and(|lane| !lane.is_empty())
    }

    pub(super) fn first_gang_for(&self, worker: u32) -> Option<GangOrder> {
        let lane = self.lanes.get(&worker)?;
        let lone = lane.lone.and_then(|(_, precedence)| precedence.gang);
        lone.or(lane.gangs.first().map(|(gang, _)| *gang))
    }

    /// Queues tasks of one set that have not been on the board.
    pub(super) fn add(
        &mut self,
        set: SetId,
        indexes: Range<usize>,
        takers: &Takers,
        precedence: Precedence,
    ) {
        let id = RunId {
            set,
            index: indexes.start,
        };

        // A pool's tasks may arrive one at a time, and a new run costs a step for each of its workers.
        if matches!(takers, Takers::Pool(pool) if pool.whole.is_none())
            && let Some((last_id, last)) = self.runs.range_mut(..id).next_back()
            && (last_id.set, &last.takers) == (set, takers)
            && last
                .indexes
                .back()
                .is_some_and(|index| index + 1 == id.index)
        {
            return last.indexes.extend(indexes);
        }

        for &worker in takers.ids() {
            self.lanes.entry(worker).or_default().insert(id, precedence);
            self.changed.insert(worker);
        }
        let run = Run {
            takers: takers.clone(),
            precedence,
            indexes: indexes.collect(),
        };
        self.runs.insert(id, run);
    }

    /// Queues a task that has been taken off the board before, at its old place.
    pub(super) fn put_back(&mut self, task: TaskRef, takers: &Takers, precedence: Precedence) {
        // If its run is still here, a new one would come after all that is left of that.
        if let Some((id, run)) = self.runs.range_mut(..=task).next_back()
            && id.set == task.set
            && (*id == task || run.indexes.back() > Some(&task.index))
        {
            let position = run.indexes.partition_point(|other| *other < task.index);
            return run.indexes.insert(position, task.index);
        }
        self.add(task.set, task.index..task.index + 1, takers, precedence);
    }

    /// Sends the session that a worker served last to the back of its line. Doing that only now,
    /// when the worker is free again, lets those go first that came while it was busy.
    pub(super) fn on_free(&mut self, worker: u32) {
        if let Some(lane) = self.lanes.get_mut(&worker)
            && let Some(session) = lane.served.take()
            && lane.leave_rotation(session)
        {
            lane.join_rotation(session);
        }
    }

    /// The fairest of the tasks that `worker` may take, among those that are worth waiting for.
    pub(super) fn choose(
        &self,
        worker: u32,
        mut is_worth_it: impl FnMut(SetId) -> bool,
    ) -> Option<Choice> {
        let lane = self.lanes.get(&worker)?;
        if let Some((run, Precedence { session, .. })) = lane.lone {
            return is_worth_it(run.set).then_some(Choice { run, session });
        }

        // If the sessions lack room, what they wait for is the first gang or the earliest task. So
        // those get their chance however many sessions are before them.
        let in_turn = lane.rotation.values().copied().take(SESSIONS_PER_OFFER);
        let first_gang = lane.gangs.first().map(|(_, run)| run);
        let awaited = first_gang.into_iter().chain(lane.runs.first());

        let sessions = in_turn.chain(awaited.map(|run| self.runs[run].precedence.session));
        let mut choices = sessions.filter_map(|session| self.choice_of(lane, session));
        choices.find(|choice| is_worth_it(choice.set()))
    }

    fn choice_of(&self, lane: &Lane, session: SessionId) -> Option<Choice> {
        let mut run = lane.first_of(session)?;

        // A later gang has to wait for the first, so it spends its turn on that one's session. That
        // can begin with a later gang too, if the first has lost a worker since it began.
        if let Some(&(first, first_run)) = lane.gangs.first() {
            let is_later = |run| {
                self.runs[&run]
                    .precedence
                    .gang
                    .is_some_and(|it| it != first)
            };
            if is_later(run) {
                run = lane.first_of(self.runs[&first_run].precedence.session)?;
            }
            if is_later(run) {
                run = first_run;
            }
        }

        Some(Choice { run, session })
    }

    pub(super) fn task_of(&self, choice: Choice) -> TaskRef {
        self.next_in(choice.run)
    }

    /// Takes the task that was [chosen](Self::choose) for `worker` off the board.
    pub(super) fn take(&mut self, worker: u32, choice: Choice) {
        self.remove_from(choice.run, |indexes| indexes.pop_front());
        self.changed.remove(&worker);
        if let Some(lane) = self.lanes.get_mut(&worker) {
            lane.served = Some(choice.session);
        }
    }

    /// Takes a task off the board, if it is there.
    pub(super) fn remove(&mut self, task: TaskRef) {
        let found = self.runs.range(..=task).next_back();
        if let Some((&id, _)) = found.filter(|(id, _)| id.set == task.set) {
            self.remove_from(id, |indexes| {
                indexes.remove(indexes.binary_search(&task.index).ok()?)
            });
        }
    }

    pub(super) fn remove_set(&mut self, set: SetId) {
        while let Some((&id, _)) = self.runs.range(runs_of(set)).next() {
            self.remove_from(id, |indexes| indexes.drain(..).next());
        }
    }

    /// The next task of each run of a set, with its takers.
    pub(super) fn next_tasks(&self, set: SetId) -> impl Iterator<Item = (TaskRef, &Takers)> {
        let runs = self.runs.range(runs_of(set));
        runs.map(|(id, run)| (self.next_in(*id), &run.takers))
    }

    /// Whether any worker that a set wants must first take an earlier set's task of the same session.
    pub(super) fn is_behind_its_session(&self, set: SetId) -> bool {
        self.runs.range(runs_of(set)).any(|(_, run)| {
            let first = |worker| self.lanes[worker].first_of(run.precedence.session);
            run.takers
                .ids()
                .iter()
                .filter_map(first)
                .any(|it| it.set < set)
        })
    }

    /// Notes that `worker` may have become free.
    pub(super) fn touch_worker(&mut self, worker: u32) {
        if self.has_task_for(worker) {
            self.changed.insert(worker);
        }
    }

    /// Notes that the tasks of a set may have become ready, or ceased to be worth waiting for.
    pub(super) fn touch_set(&mut self, set: SetId) {
        for (_, run) in self.runs.range(runs_of(set)) {
            self.changed.extend(run.takers.ids());
        }
    }

    pub(super) fn has_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    /// The workers that should be offered their next tasks, in ascending order.
    pub(super) fn take_changed(&mut self) -> Vec<u32> {
        let mut workers = Vec::from_iter(self.changed.drain());
        workers.sort_unstable();
        workers
    }

    /// Drops the lanes that are empty, and returns the workers of the others.
    pub(super) fn wanted_workers(&mut self) -> impl Iterator<Item = u32> {
        self.lanes.retain(|_, lane| !lane.is_empty());
        self.lanes.shrink_to_fit();
        self.changed.shrink_to_fit();
        self.lanes.keys().copied()
    }

    fn next_in(&self, run: RunId) -> TaskRef {
        TaskRef {
            set: run.set,
            index: self.runs[&run].indexes[0],
        }
    }

    fn remove_from(
        &mut self,
        id: RunId,
        remove: impl FnOnce(&mut VecDeque<usize>) -> Option<usize>,
    ) {
        let Entry::Occupied(mut run) = self.runs.entry(id) else {
            unreachable!("the caller has found it");
        };
        remove(&mut run.get_mut().indexes);
        if run.get().indexes.is_empty() {
            let run = run.remove();
            self.leave_lanes(id, &run);
        }
    }

    fn leave_lanes(&mut self, id: RunId, run: &Run) {
        for worker in run.takers.ids() {
            let lane = self.lanes.get_mut(worker).expect("each taker has a lane");
            lane.remove(id, run.precedence);
            if !lane.is_empty() {
                self.changed.insert(*worker);
            }
        }
    }
}

fn runs_of(set: SetId) -> Range<RunId> {
    let first_of = |set| RunId { set, index: 0 };
    first_of(set)..first_of(set + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    const WORKER: Takers = Takers::One(7);

    fn of_session(number: u64, gang: Option<GangOrder>) -> Precedence {
        Precedence {
            session: (Peer(1), number),
            gang,
        }
    }

    /// Has the worker take up to `count` tasks, and returns their sets and indexes.
    fn serve(board: &mut Board, count: usize) -> Vec<(SetId, usize)> {
        let next = || {
            board.on_free(7);
            let choice = board.choose(7, |_| true)?;
            let task = board.task_of(choice);
            board.take(7, choice);
            Some((task.set, task.index))
        };
        std::iter::from_fn(next).take(count).collect()
    }

    #[test]
    fn a_task_that_is_put_back_comes_before_those_that_were_behind_it() {
        for taken in 1..=3 {
            let mut board = Board::default();
            board.add(1, 0..3, &WORKER, of_session(0, None));
            board.add(2, 0..1, &WORKER, of_session(0, None));
            serve(&mut board, taken);
            let index = taken - 1;
            board.put_back(TaskRef { set: 1, index }, &WORKER, of_session(0, None));

            let expected = (index..3).map(|index| (1, index)).chain([(2, 0)]);
            assert_eq!(serve(&mut board, 9), Vec::from_iter(expected));
            assert!(board.is_empty());
        }
    }

    #[test]
    fn a_session_that_comes_during_a_task_is_served_next() {
        let mut board = Board::default();
        board.add(1, 0..3, &WORKER, of_session(0, None));
        serve(&mut board, 1);

        board.add(2, 0..2, &WORKER, of_session(1, None));
        assert_eq!(serve(&mut board, 9), [(2, 0), (1, 1), (2, 1), (1, 2)]);
    }

    #[test]
    fn a_later_gang_spends_its_turn_on_the_session_of_the_first() {
        let mut board = Board::default();
        board.add(1, 0..3, &WORKER, of_session(0, None));
        board.add(
            2,
            0..1,
            &WORKER,
            of_session(0, Some(GangOrder::Committed(2))),
        );
        board.add(
            3,
            0..1,
            &WORKER,
            of_session(1, Some(GangOrder::Committed(3))),
        );
        board.add(4, 0..1, &WORKER, of_session(2, None));

        let expected = [(1, 0), (1, 1), (4, 0), (1, 2), (2, 0), (3, 0)];
        assert_eq!(serve(&mut board, 9), expected);
    }
}
