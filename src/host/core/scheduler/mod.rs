//! Decides which task each worker runs next, and which round gets room in the store.
//!
//! A query's tasks form [task sets](task_set), and wait on the `board`. A free worker, which the
//! `roster` finds, is offered the task whose turn it is. If that task's set is not in the store, it
//! gets in line for `admission`, and the worker is offered it again once it has been published.
//! `gangs` has the order that keeps streaming tasks from deadlocking.
//!
//! This file has the state. What changes it is in the order of a task's life: `arrivals`, `offers`,
//! `room`, `gathering` and `endings`, with `polling` for what nothing announces.
//!
//! The scheduler talks to nobody. What the coordinators should hear, it leaves as [`Event`]s.

mod admission;
mod arrivals;
mod board;
mod endings;
mod gangs;
mod gathering;
mod offers;
mod polling;
mod room;
mod roster;
mod task_set;
mod terms;
#[cfg(all(test, not(loom)))]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use super::budget::Budget;
use super::needs::SetId;
use super::plans::{Cache, Obtained};
use super::queries::QueryId;
use crate::Error;
use crate::error::error;
use crate::plan::Digest;
use crate::store::{EntryRef, HostStore, Refusal};
use crate::wire::message::{Gang, TaskEnding, Workers};
use crate::worker::Ending;
use admission::Admission;
use board::{Board, Precedence, TaskRef};
pub(crate) use board::{HostPool, Takers};
use gangs::{GangOrder, Gangs};
use roster::{Attendance, Roster};
pub(crate) use task_set::HostTask;
use task_set::{TaskSet, TaskSets};
pub(crate) use terms::Terms;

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

fn skipped() -> TaskEnding {
    TaskEnding {
        record: Ending::Skipped.encode(),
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
