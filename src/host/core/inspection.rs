//! What nothing rings for: deadlines, cancels made on this host, and workers that stay away.

use std::time::Duration;

use super::parts::batch::TaskState;
use super::parts::board::Takers;
use super::parts::ids::{QueryId, TaskRef};
use super::parts::query::Phase;
use super::state::HostCore;
use crate::Error;
use crate::error::error;
use crate::host::machine::Machine;
use crate::wire::message::{Body, Delay, Problem, StopMode};

/// One tick looks at about this many queries and workers. The next goes on from there.
const LOOKS_PER_TICK: usize = 4096;

impl<M: Machine> HostCore<M> {
    pub(super) fn inspect_queries(&mut self) {
        let mut looks = 0;
        while looks < LOOKS_PER_TICK {
            self.last_inspected = self.queries.after(self.last_inspected);
            let Some(id) = self.last_inspected else {
                return;
            };
            looks += 1;

            let query = &self.queries[id];
            if query.deadline.is_some_and(|deadline| deadline <= self.now) {
                // The coordinator keeps the deadline too, but it may be stopped.
                let error = error!(TimedOut, "the deadline of {} passed", query.key);
                self.cancel(id, &error, "its deadline passed");
            } else if query.phase == Phase::Halted {
                continue;
            } else if let Some(verdict) = self.machine.verdict(query.key) {
                self.cancel(id, &verdict, "its key was cancelled on this host");
            } else if query.common.queue {
                self.inspect_absence(id, &mut looks);
            }
        }
    }

    /// Ends a query without waiting for its coordinator.
    pub(super) fn cancel(&mut self, id: QueryId, error: &Error, reason: &str) {
        self.fail(id, error);
        self.stop(id, StopMode::Cancel, reason);
    }

    fn inspect_absence(&mut self, id: QueryId, looks: &mut usize) {
        if let Some((task, since)) = self.queries[id].absence
            && self.is_stranded(task)
        {
            let timeout = self.queries[id].common.absent_timeout_us;
            if let Some(timeout) = timeout.map(Duration::from_micros)
                && self.now.saturating_duration_since(since) >= timeout
            {
                let error = self.absence_error(task, &format!(" for {timeout:?}; start it"));
                self.fail(id, &error);
            }
            return;
        }

        let found = self.find_stranded(id, looks);
        let absence = found.map(|task| (task, self.now));
        let before = std::mem::replace(&mut self.queries[id].absence, absence);

        let is_news = before.is_some() || found.is_some();
        if is_news {
            let delay = Delay {
                query: id.1,
                cause: found.map(|task| Problem::from(&self.absence_error(task, ""))),
            };
            self.connections.send(id.0, Body::LacksWorker(delay));
        }
    }

    /// Whether a task is queued, and none of the workers that may take it has an inbox open.
    fn is_stranded(&mut self, task: TaskRef) -> bool {
        if !self.batches.contains(task.turn) {
            return false;
        }
        let task = &self.batches[task.turn].tasks()[task.index];
        let mut takers = task.takers.ids().iter();
        task.state == TaskState::Queued
            && takers.all(|worker| self.roster.find(&self.machine, *worker).is_none())
    }

    fn find_stranded(&mut self, id: QueryId, looks: &mut usize) -> Option<TaskRef> {
        for &turn in &self.queries[id].batches {
            for (index, takers) in self.board.runs_of(turn) {
                *looks += 1;
                let mut takers = takers.ids().iter();
                if takers.all(|worker| self.roster.find(&self.machine, *worker).is_none()) {
                    return Some(TaskRef { turn, index });
                }
            }
        }
        None
    }

    fn absence_error(&self, task: TaskRef, ending: &str) -> Error {
        let task = &self.batches[task.turn].tasks()[task.index];
        match &task.takers {
            Takers::One(worker) => {
                error!(TimedOut, "worker {worker} has had no inbox open{ending}")
                    .about(task.name(Some(*worker)))
            }
            Takers::Pool(workers) => error!(
                TimedOut,
                "worker {}, like the rest of its pool, has had no inbox open{ending}", workers[0]
            )
            .about(task.name(None)),
        }
    }
}
