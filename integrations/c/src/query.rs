//! Following a dispatched round.
//!
//! A query can itself fail with `TimedOut`, so its waits report the end of a slice separately.

use std::mem::MaybeUninit;
use std::sync::{OnceLock, PoisonError, RwLock};

use plancast::{Error, ErrorKind, Outcomes, Query, Result};

use crate::args::{Growable, deadline, give, invalid, plancast_bytes};
use crate::status::{call, plancast_status};
use crate::table::{self, Kind, plancast_handle};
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
    /// What it returned, valid until the query is released.
    data: plancast_bytes,
}

// SAFETY: it starts with its size and ends with a whole word, and zeroes suit every field.
unsafe impl Growable for plancast_outcome {}

pub(crate) struct QueryObject {
    /// Shared by all calls. It is taken only once the query has ended, when no call waits any more.
    running: RwLock<Option<Query>>,
    /// Set while `running` is being taken.
    result: OnceLock<Result<Outcomes>>,
}

impl Kind for QueryObject {
    const NAME: &'static str = "a query";
}

impl QueryObject {
    pub(crate) fn new(query: Query) -> Self {
        Self {
            running: RwLock::new(Some(query)),
            result: OnceLock::new(),
        }
    }

    /// Acts on a running query. For one that has been collected, gives its error or `ended`.
    fn with<R>(&self, ended: R, act: impl FnOnce(&Query) -> Result<R>) -> Result<R> {
        match &*self.running.read().unwrap_or_else(PoisonError::into_inner) {
            Some(query) => act(query),
            None => self.outcomes().map(|_| ended),
        }
    }

    fn outcomes(&self) -> Result<&Outcomes> {
        match self.result.get() {
            Some(Ok(outcomes)) => Ok(outcomes),
            Some(Err(error)) => Err(error.clone()),
            None => Err(invalid(
                "wait until plancast_query_wait() says that the query is done",
            )),
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.with((), check_not_failed)
    }

    fn wait(&self, timeout_ms: i64) -> Result<bool> {
        if !self.with(true, |query| query.wait_done(deadline(timeout_ms)))? {
            return Ok(false);
        }

        // The query has ended, so this wait only collects its result.
        let mut running = self.running.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(query) = running.take() {
            let _ = self.result.set(query.wait());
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
/// PLANCAST_NOT_FOUND past the last.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_query_outcome(
    query: plancast_query,
    position: usize,
    outcome: *mut plancast_outcome,
) -> plancast_status {
    call(|| {
        let query = table::get::<QueryObject>(query)?;
        let tasks = &query.outcomes()?.tasks;
        let task = tasks.get(position).ok_or_else(|| {
            Error::new(
                ErrorKind::NotFound,
                format!("the query has {} outcomes", tasks.len()),
            )
        })?;

        let found = plancast_outcome {
            struct_size: 0,
            stage: task.stage.0,
            index: task.index,
            worker: task.worker.unwrap_or(0),
            ran: task.ran,
            data: plancast_bytes::lend(&task.data),
        };
        // SAFETY: the header's contract.
        unsafe { found.write(outcome) }
    })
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
