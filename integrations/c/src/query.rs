//! Following a dispatched round.
//!
//! A query can itself fail with `TimedOut`, so its waits report the end of a slice separately.

use std::collections::{BTreeMap, VecDeque};
use std::mem::MaybeUninit;
use std::sync::{Mutex, OnceLock, PoisonError, RwLock};
use std::time::Duration;

use plancast::{
    Error, ErrorKind, Host, Outcome, Outcomes, Query, Result, StageProgress, TaskEvent,
};

use crate::args::{Growable, deadline, give, invalid, plancast_bytes};
use crate::coordinator::plancast_host;
use crate::status::{call, plancast_status};
use crate::table::{self, Kind, lock, plancast_handle};
use crate::worker::{TaskObject, plancast_task};

/// One dispatched round. Releasing it before its end cancels it.
pub type plancast_query = plancast_handle;

/// One task's success.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_outcome {
    struct_size: usize,
    stage: u32,
    /// Its position among the stage's tasks.
    index: u32,
    /// Its worker's id, or 0 in the coordinator.
    worker: u32,
    /// False if the query was finished before the task began.
    ran: bool,
    /// What it returned, valid until the query is released, or else the holder that came with it.
    data: plancast_bytes,
    /// How many times it had been tried before.
    attempt: u32,
    /// The handle with which the round first placed a stage on its host, or 0 in the coordinator.
    host: plancast_host,
}

// SAFETY: it starts with its size and ends with a whole word, and zeroes suit every field.
unsafe impl Growable for plancast_outcome {}

/// The handles by which a round has named its hosts.
#[derive(Clone, Default)]
pub(crate) struct HostHandles(BTreeMap<Host, plancast_host>);

impl HostHandles {
    pub(crate) fn note(&mut self, host: Host, handle: plancast_host) {
        self.0.entry(host).or_insert(handle);
    }

    /// 0 stands for the coordinator.
    pub(crate) fn handle(&self, host: Option<Host>) -> plancast_host {
        host.and_then(|host| self.0.get(&host).copied())
            .unwrap_or(0)
    }
}

/// All that an ended query had to tell. Taking its result makes the coordinator forget the rest.
struct Ended {
    result: Result<Outcomes>,
    /// Empty unless it failed.
    successes: Vec<Outcome>,
    progress: Vec<StageProgress>,
    unread_events: Mutex<VecDeque<TaskEvent>>,
    /// The position in `result` of the next outcome to be taken.
    next_taken: Mutex<usize>,
}

impl Ended {
    /// The query has ended, so nothing here waits. Only a fork could make its methods fail, and then
    /// the result says so.
    fn collect(query: Query) -> Self {
        let mut unread_events = VecDeque::new();
        while let Ok(Some(event)) = query.next_event(Duration::ZERO) {
            unread_events.push_back(event);
        }
        let successes = match query.error() {
            Some(_) => query.outcomes().unwrap_or_default(),
            None => Vec::new(),
        };

        Self {
            successes,
            progress: query.progress().unwrap_or_default(),
            unread_events: Mutex::new(unread_events),
            next_taken: Mutex::new(0),
            result: query.wait(),
        }
    }
}

/// Keeps the data of an outcome that has been taken.
struct TakenOutcome(Outcome);

impl Kind for TakenOutcome {
    const NAME: &'static str = "an outcome";
}

/// What a wait for an event has found.
pub(crate) enum NextEvent {
    Found(TaskEvent),
    NotYet,
    NoMore,
}

pub(crate) struct QueryObject {
    /// Shared by all calls. It is taken only once the query has ended, when no call waits any more.
    running: RwLock<Option<Query>>,
    /// Set while `running` is being taken.
    ended: OnceLock<Ended>,
    pub(crate) hosts: HostHandles,
}

impl Kind for QueryObject {
    const NAME: &'static str = "a query";
}

impl QueryObject {
    pub(crate) fn new(query: Query, hosts: HostHandles) -> Self {
        Self {
            running: RwLock::new(Some(query)),
            ended: OnceLock::new(),
            hosts,
        }
    }

    /// Acts on a running query. For one that has been collected, gives its error or `ended`.
    fn with<R>(&self, ended: R, act: impl FnOnce(&Query) -> Result<R>) -> Result<R> {
        match &*self.running.read().unwrap_or_else(PoisonError::into_inner) {
            Some(query) => act(query),
            None => self.outcomes().map(|_| ended),
        }
    }

    fn ended(&self) -> Result<&Ended> {
        let too_early = || invalid("wait until plancast_query_wait() says that the query is done");
        self.ended.get().ok_or_else(too_early)
    }

    pub(crate) fn outcomes(&self) -> Result<&Outcomes> {
        self.ended()?.result.as_ref().map_err(Error::clone)
    }

    pub(crate) fn progress(&self) -> Result<Vec<StageProgress>> {
        match &*self.running.read().unwrap_or_else(PoisonError::into_inner) {
            Some(query) => query.progress(),
            None => Ok(self.ended()?.progress.clone()),
        }
    }

    pub(crate) fn next_event(&self, timeout_ms: i64) -> Result<NextEvent> {
        let next = match &*self.running.read().unwrap_or_else(PoisonError::into_inner) {
            Some(query) => query.next_event(deadline(timeout_ms)),
            None => Ok(lock(&self.ended()?.unread_events).pop_front()),
        };

        match next {
            Ok(Some(event)) => Ok(NextEvent::Found(event)),
            Ok(None) => Ok(NextEvent::NoMore),
            Err(error) if error.kind() == ErrorKind::TimedOut => Ok(NextEvent::NotYet),
            Err(error) => Err(error),
        }
    }

    /// `None` if only `timeout_ms` has passed.
    fn next_outcome(&self, timeout_ms: i64) -> Result<Option<Outcome>> {
        let next = match &*self.running.read().unwrap_or_else(PoisonError::into_inner) {
            Some(query) => within_slice(query, query.next_outcome(deadline(timeout_ms)))?,
            None => {
                let mut position = lock(&self.ended()?.next_taken);
                let mut tasks = self.outcomes()?.tasks.iter().enumerate().skip(*position);
                let found = tasks.find(|(_, task)| task.ran);
                *position = found.map_or(usize::MAX, |(at, _)| at + 1);
                Some(found.map(|(_, task)| task.clone()))
            }
        };

        let no_more = || Error::new(ErrorKind::Finished, "the query has no more outcomes");
        next.map(|outcome| outcome.ok_or_else(no_more)).transpose()
    }

    /// For C to read, for as long as `tasks` last.
    fn lend_outcome(&self, tasks: &[Outcome], position: usize) -> Result<plancast_outcome> {
        let Some(task) = tasks.get(position) else {
            let why = format!("the query has {} outcomes", tasks.len());
            return Err(Error::new(ErrorKind::NotFound, why));
        };

        Ok(plancast_outcome {
            struct_size: 0,
            stage: task.stage.0,
            index: task.index,
            worker: task.worker.unwrap_or(0),
            ran: task.ran,
            data: plancast_bytes::lend(&task.data),
            attempt: task.attempt,
            host: self.hosts.handle(task.host),
        })
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.with((), check_not_failed)
    }

    fn wait(&self, timeout_ms: i64) -> Result<bool> {
        if !self.with(true, |query| query.wait_done(deadline(timeout_ms)))? {
            return Ok(false);
        }

        let mut running = self.running.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(query) = running.take() {
            let _ = self.ended.set(Ended::collect(query));
        }
        self.outcomes()?;
        Ok(true)
    }
}

fn check_not_failed(query: &Query) -> Result<()> {
    match query.error() {
        Some(error) => Err(error),
        None => Ok(()),
    }
}

/// Tells the end of a slice of a wait, for which it gives `None`, from the query's own timeout.
fn within_slice<T>(query: &Query, waited: Result<T>) -> Result<Option<T>> {
    match waited {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.kind() == ErrorKind::TimedOut => {
            check_not_failed(query)?;
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

/// Waits until every task has succeeded and every host has published, or gives the query's first
/// failure. If only `timeout_ms` passes, it gives PLANCAST_OK with `done` false: call again to
/// resume. PLANCAST_TIMED_OUT is the query's own limit. Run the local stages first.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_query_wait(
    query: plancast_query,
    timeout_ms: i64,
    done: Option<&mut MaybeUninit<bool>>,
) -> plancast_status {
    call(|| give(done, || table::get::<QueryObject>(query)?.wait(timeout_ms)))
}

/// Like plancast_query_wait(), but only until every host has published for its keyed readers. The
/// query stays open, so its leases last.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_query_wait_published(
    query: plancast_query,
    timeout_ms: i64,
    done: Option<&mut MaybeUninit<bool>>,
) -> plancast_status {
    let wait = |query: &Query| {
        let waited = query.wait_published(deadline(timeout_ms));
        Ok(within_slice(query, waited)?.is_some())
    };
    call(|| give(done, || table::get::<QueryObject>(query)?.with(true, wait)))
}

/// Waits for the turn of the next stage that runs in the coordinator. If only `timeout_ms` passes,
/// it gives PLANCAST_OK with `task` 0. PLANCAST_FINISHED when there are no more.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_query_next_local(
    query: plancast_query,
    timeout_ms: i64,
    task: Option<&mut MaybeUninit<plancast_task>>,
) -> plancast_status {
    let next = |query: &Query| match within_slice(query, query.next_local(deadline(timeout_ms)))? {
        Some(Some(task)) => table::insert(TaskObject::local(task, query.key())).map(Some),
        Some(None) => Ok(None),
        None => Ok(Some(0)),
    };
    let no_more = || Error::new(ErrorKind::Finished, "the query has no more local stages");
    call(|| {
        give(task, || {
            table::get::<QueryObject>(query)?
                .with(None, next)?
                .ok_or_else(no_more)
        })
    })
}

/// One outcome of a query that is done. They are ordered by stage and then index, from position 0.
/// PLANCAST_NOT_FOUND past the last. For a query that failed, it gives that failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_query_outcome(
    query: plancast_query,
    position: usize,
    outcome: *mut plancast_outcome,
) -> plancast_status {
    call(|| {
        let query = table::get::<QueryObject>(query)?;
        let found = query.lend_outcome(&query.outcomes()?.tasks, position)?;
        // SAFETY: the header's contract.
        unsafe { found.write(outcome) }
    })
}

/// Like plancast_query_outcome(), but once plancast_query_wait() has given the query's failure, it
/// gives the successes that had arrived by then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_query_partial_outcome(
    query: plancast_query,
    position: usize,
    outcome: *mut plancast_outcome,
) -> plancast_status {
    call(|| {
        let query = table::get::<QueryObject>(query)?;
        let ended = query.ended()?;
        let tasks = match &ended.result {
            Ok(outcomes) => &outcomes.tasks,
            Err(_) => &ended.successes,
        };

        let found = query.lend_outcome(tasks, position)?;
        // SAFETY: the header's contract.
        unsafe { found.write(outcome) }
    })
}

/// Takes the next success as soon as its task has ended. Its data stays valid until `holder` is
/// released, and the query keeps nothing of it. If only `timeout_ms` passes, it gives PLANCAST_OK
/// with `holder` 0. PLANCAST_FINISHED once the query has succeeded and there are no more. Until then
/// it can still fail, which voids what has been taken. In a round with `attempts`, the outcomes of
/// tasks that write mailboxes come last.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_query_next_outcome(
    query: plancast_query,
    timeout_ms: i64,
    outcome: *mut plancast_outcome,
    holder: Option<&mut MaybeUninit<plancast_handle>>,
) -> plancast_status {
    let next = || {
        // SAFETY: the header's contract.
        unsafe { Growable::check_writable(outcome) }?;

        let query = table::get::<QueryObject>(query)?;
        let Some(taken) = query.next_outcome(timeout_ms)? else {
            return Ok(0);
        };
        let holder = table::insert(TakenOutcome(taken))?;
        let held = table::get::<TakenOutcome>(holder)?;
        let found = query.lend_outcome(std::slice::from_ref(&held.0), 0)?;
        // SAFETY: the header's contract.
        unsafe { found.write(outcome) }?;
        Ok(holder)
    };
    call(|| give(holder, next))
}

/// Does nothing to a query that has ended.
fn if_running(query: plancast_query, act: impl FnOnce(&Query)) -> plancast_status {
    call(|| {
        let query = table::get::<QueryObject>(query)?;
        let running = query.running.read().unwrap_or_else(PoisonError::into_inner);
        if let Some(query) = &*running {
            act(query);
        }
        Ok(())
    })
}

/// Ends the query gracefully, as for a LIMIT. Running tasks are asked to stop, and the rest never
/// start. plancast_query_wait() still collects the outcomes.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_query_finish(query: plancast_query) -> plancast_status {
    if_running(query, Query::finish)
}

/// Replaces the query's time limit, counting from now, as on each fetch from a cursor.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_query_set_deadline(
    query: plancast_query,
    limit_ms: i64,
) -> plancast_status {
    if_running(query, |query| query.set_deadline(deadline(limit_ms)))
}
