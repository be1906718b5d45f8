//! Tasks that wait for workers. A backlog stays here, not in the store.
//!
//! A worker takes the earliest task that it may take, and nothing else while that one waits for its
//! plan or for room. A coordinator sends to all its hosts in one order, so its earliest group always
//! gets all its workers, and its groups cannot deadlock one another.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use super::ids::{TaskRef, Turn};

/// Who may take a task.
#[derive(Clone, Debug)]
pub(crate) enum Takers {
    One(u32),
    Pool(Arc<[u32]>),
}

impl Takers {
    pub(crate) fn ids(&self) -> &[u32] {
        match self {
            Self::One(worker) => std::slice::from_ref(worker),
            Self::Pool(workers) => workers,
        }
    }
}

/// Tasks of one batch with the same takers. Never empty.
#[derive(Debug)]
struct Run {
    takers: Takers,
    indexes: VecDeque<usize>,
}

#[derive(Debug, Default)]
pub(crate) struct Board {
    /// Each is named after the task that was its first.
    runs: BTreeMap<TaskRef, Run>,
    /// The runs that each worker may take from. Never empty.
    lanes: HashMap<u32, BTreeSet<TaskRef>>,
    /// Workers for whom something has changed since they were last offered a task.
    changed: BTreeSet<u32>,
}

impl Board {
    pub(crate) fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    pub(crate) fn has_task_for(&self, worker: u32) -> bool {
        self.lanes.contains_key(&worker)
    }

    /// Queues some tasks of the batch at `turn`, given by their ascending indexes.
    pub(crate) fn add(&mut self, turn: Turn, takers: Takers, indexes: VecDeque<usize>) {
        let Some(&index) = indexes.front() else {
            return;
        };
        let name = TaskRef { turn, index };

        for &worker in takers.ids() {
            let lane = self.lanes.entry(worker).or_default();
            lane.insert(name);
            if lane.first() == Some(&name) {
                self.changed.insert(worker);
            }
        }
        self.runs.insert(name, Run { takers, indexes });
    }

    /// Queues a task that has been taken off the board before, at its old place.
    pub(crate) fn put_back(&mut self, task: TaskRef, takers: Takers) {
        // If its run is still here, a new one would come after all that is left of that.
        if let Some((name, run)) = self.runs.range_mut(..=task).next_back()
            && name.turn == task.turn
            && (*name == task || run.indexes.back() > Some(&task.index))
        {
            let position = run.indexes.partition_point(|other| *other < task.index);
            return run.indexes.insert(position, task.index);
        }
        self.add(task.turn, takers, [task.index].into());
    }

    /// The task that `worker` must take next.
    pub(crate) fn first_for(&self, worker: u32) -> Option<TaskRef> {
        let name = self.lanes.get(&worker)?.first()?;
        Some(TaskRef {
            turn: name.turn,
            index: self.runs[name].indexes[0],
        })
    }

    /// Removes [that task](Self::first_for).
    pub(crate) fn pop_for(&mut self, worker: u32) {
        let name = *self.lanes[&worker].first().expect("a lane is never empty");
        let run = self
            .runs
            .get_mut(&name)
            .expect("lanes name only runs that exist");
        run.indexes.pop_front();

        if run.indexes.is_empty() {
            self.remove_run(name);
            self.changed.remove(&worker);
        }
    }

    /// Removes all the tasks of a batch.
    pub(crate) fn remove_batch(&mut self, turn: Turn) {
        while let Some((&name, _)) = self.runs.range(names_in(turn)).next() {
            self.remove_run(name);
        }
    }

    /// The next task of each run of a batch, with its takers.
    pub(crate) fn runs_of(&self, turn: Turn) -> impl Iterator<Item = (usize, &Takers)> {
        let runs = self.runs.range(names_in(turn));
        runs.map(|(_, run)| (run.indexes[0], &run.takers))
    }

    /// Notes that `worker` may have become free.
    pub(crate) fn touch_worker(&mut self, worker: u32) {
        if self.has_task_for(worker) {
            self.changed.insert(worker);
        }
    }

    /// Notes that the tasks of a batch may have become ready.
    pub(crate) fn touch_batch(&mut self, turn: Turn) {
        for (_, run) in self.runs.range(names_in(turn)) {
            self.changed.extend(run.takers.ids());
        }
    }

    /// A worker that should be offered its next task.
    pub(crate) fn take_changed(&mut self) -> Option<u32> {
        self.changed.pop_first()
    }

    fn remove_run(&mut self, name: TaskRef) {
        let run = self.runs.remove(&name).expect("the caller has found it");
        for worker in run.takers.ids() {
            let lane = self.lanes.get_mut(worker).expect("each taker has a lane");
            let was_first = lane.first() == Some(&name);
            lane.remove(&name);

            if lane.is_empty() {
                self.lanes.remove(worker);
            } else if was_first {
                self.changed.insert(*worker);
            }
        }
    }
}

fn names_in(turn: Turn) -> Range<TaskRef> {
    let first_of = |turn| TaskRef { turn, index: 0 };
    first_of(turn)..first_of(turn + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_that_is_put_back_comes_before_those_that_were_behind_it() {
        for taken in 1..=3 {
            let mut board = Board::default();
            board.add(1, Takers::One(7), [0, 1, 2].into());
            board.add(2, Takers::One(7), [0].into());
            for _ in 0..taken {
                board.pop_for(7);
            }
            board.put_back(
                TaskRef {
                    turn: 1,
                    index: taken - 1,
                },
                Takers::One(7),
            );

            let expected = (taken - 1..3).map(|index| (1, index)).chain([(2, 0)]);
            for (turn, index) in expected {
                assert_eq!(board.first_for(7), Some(TaskRef { turn, index }));
                board.pop_for(7);
            }
            assert!(board.is_empty());
        }
    }
}
