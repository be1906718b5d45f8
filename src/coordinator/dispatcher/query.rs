//! A query from its first reports to its end.
//!
//! It is *open* while hosts keep something for it. A failure closes it at once. So does success,
//! unless it has keyed readers: those can still be cancelled until the handle is waited for.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::task::Waker;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::{Dispatcher, QueryId, brief};
use crate::coordinator::round::Host;
use crate::coordinator::schedule::Schedule;
use crate::error::error;
use crate::wire::message::{Blob, Body, How, Mailboxes, Report, Stop};
use crate::wire::wire_plan::WirePlan;
use crate::worker::Ending;
use crate::{Deadline, Error, ErrorKind, Failure, Key, Outcomes, Result, StageId};

/// How long a mere consequence waits for its cause. It covers finding a dead worker.
const CAUSE_GRACE: Duration = Duration::from_millis(500);

pub(super) struct Query {
    pub(super) key: Key,
    /// `None` once the query is closed.
    pub(super) plan: Option<WirePlan>,
    pub(super) plan_id: u64,
    /// The encoded part that every host gets once.
    pub(super) common: Bytes,
    pub(super) schedule: Schedule,
    pub(super) mailboxes: Option<Mailboxes>,
    pub(super) task_params: HashMap<(StageId, u32), Blob>,
    /// The hosts with keyed readers, and those of them that have not published yet.
    pub(super) keyed: BTreeSet<Host>,
    pub(super) unpublished: BTreeSet<Host>,
    pub(super) contacted: BTreeSet<Host>,
    /// Tasks in the coordinator that have not been handed over, and those of them that may run.
    pub(super) locals_left: usize,
    pub(super) ready_locals: VecDeque<usize>,
    pub(super) deadline: Deadline,
    pub(super) timer: Option<Instant>,
    /// The hosts where it is waiting for room now, and what each of them lacks.
    pub(super) delays: BTreeMap<Host, String>,
    /// The first consequence, and when it stands as the error for want of a cause.
    pub(super) suspect: Option<(Error, Instant)>,
    pub(super) result: Option<Result<Outcomes>>,
    pub(super) wakers: Vec<Waker>,
    pub(super) span: tracing::Span,
}

impl Query {
    fn is_open(&self) -> bool {
        self.plan.is_some()
    }

    pub(super) fn involves(&self, host: Host) -> bool {
        self.keyed.contains(&host) || self.schedule.hosts.binary_search(&host).is_ok()
    }

    pub(super) fn error(&self) -> Option<Error> {
        self.result.as_ref()?.as_ref().err().cloned()
    }
}

/// It takes the table alone, so that the caller can go on using the dispatcher's other fields.
pub(super) fn open(queries: &mut HashMap<QueryId, Query>, id: QueryId) -> Option<&mut Query> {
    queries.get_mut(&id).filter(|query| query.is_open())
}

impl Dispatcher {
    pub(super) fn on_report(&mut self, host: Host, report: Report) {
        let id = report.query;
        let Some(query) = self
            .queries
            .get_mut(&id)
            .filter(|query| query.contacted.contains(&host))
        else {
            return;
        };
        let name = &self.hosts[host.index].name;
        if let Some(problem) = report.problem {
            let error = Error::from(problem).on_host(name);
            return self.abort(id, error);
        }
        match report.delay {
            Some(lack) if lack.is_empty() => drop(query.delays.remove(&host)),
            Some(lack) => drop(query.delays.insert(host, lack)),
            None => {}
        }
        let Some(group) = report.group else {
            if report.is_last && query.unpublished.remove(&host) && query.unpublished.is_empty() {
                self.wakers.append(&mut query.wakers);
                self.conclude_if_complete(id);
            }
            return;
        };
        for ending in report.endings {
            let awaited = open(&mut self.queries, id)
                .and_then(|query| query.schedule.awaited(group, host, ending.position));
            let Some(task) = awaited else { continue };
            let malformed = || Ending::Failed(error!(Protocol, "its outcome is malformed").into());
            self.on_ending(
                id,
                task,
                Ending::decode(&ending.record).unwrap_or_else(malformed),
            );
        }
        if let Some(query) = open(&mut self.queries, id).filter(|_| report.is_last) {
            query.schedule.close_part(group, host);
        }
        self.advance(id);
    }

    pub(super) fn on_ending(&mut self, id: QueryId, task: usize, ending: Ending) {
        let Some(query) = open(&mut self.queries, id) else {
            return;
        };
        let finishing = query.schedule.is_finishing();
        let failure = match ending {
            Ending::Succeeded(crate::worker::Success {
                data,
                committed: handles,
                ..
            }) => match query.schedule.succeed(task, data, &handles) {
                Ok(()) => return,
                Err(error) => error.into(),
            },
            Ending::Skipped if finishing => return query.schedule.end_task(task),
            Ending::Skipped => {
                Failure::new(0, "its round ended before it could start").consequence()
            }
            // A worker that passes on the request to finish, or trips over a peer's, has done right.
            Ending::Failed(failure)
                if finishing && (failure.kind == ErrorKind::Finished || failure.is_consequence) =>
            {
                query.schedule.tasks[task].outcome.ran = true;
                return query.schedule.end_task(task);
            }
            Ending::Failed(failure) => failure,
        };
        let (is_consequence, outcome) =
            (failure.is_consequence, &query.schedule.tasks[task].outcome);
        let error = match outcome.host.zip(outcome.worker) {
            None => Error::of_task(
                format_args!("stage {} in the coordinator", outcome.stage),
                failure,
            ),
            Some((host, worker)) => Error::of_task(
                format_args!("stage {} on worker {worker}", outcome.stage),
                failure,
            )
            .on_host(&self.hosts[host.index].name),
        };
        if !is_consequence {
            return self.abort(id, error);
        }
        // Nothing more may start, and the query can no longer succeed.
        query.schedule.halt();
        query.schedule.end_task(task);
        query
            .suspect
            .get_or_insert((error, Instant::now() + CAUSE_GRACE));
        self.set_timer(id);
    }

    pub(super) fn advance(&mut self, id: QueryId) {
        if open(&mut self.queries, id).is_some() {
            match self.start_ready(id, Vec::new()) {
                Ok(()) => self.conclude_if_complete(id),
                Err(error) => self.abort(id, error),
            }
        }
    }

    pub(super) fn conclude_if_complete(&mut self, id: QueryId) {
        let Some(query) = self
            .queries
            .get_mut(&id)
            .filter(|query| query.result.is_none())
        else {
            return;
        };
        if !query.schedule.is_complete() || !query.unpublished.is_empty() {
            return;
        }
        match query
            .suspect
            .take()
            .map_or_else(|| query.schedule.conclude(), |(error, _)| Err(error))
        {
            Err(error) => self.abort(id, error),
            Ok(outcomes) => {
                tracing::debug!(parent: &query.span, "succeeded");
                query.result = Some(Ok(outcomes));
                self.wakers.append(&mut query.wakers);
                if query.keyed.is_empty() {
                    self.shut(id, How::Release, "");
                }
            }
        }
    }

    /// Ends an open query with `error`, which is also what its workers and readers are told.
    pub(super) fn abort(&mut self, id: QueryId, error: Error) {
        let Some(query) = open(&mut self.queries, id) else {
            return;
        };
        tracing::info!(parent: &query.span, %error, "ended");
        let how = if matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::TimedOut) {
            How::Cancel
        } else {
            How::Fail
        };
        let reason = error.to_string();
        query.result = Some(Err(error));
        self.wakers.append(&mut query.wakers);
        self.shut(id, how, &reason);
    }

    /// Returns how many open queries there were to abort.
    pub(super) fn abort_where(&mut self, wanted: impl Fn(&Query) -> bool, error: &Error) -> usize {
        let open = self
            .queries
            .iter()
            .filter(|(_, query)| query.is_open() && wanted(query));
        let ids: Vec<_> = open.map(|(id, _)| *id).collect();
        ids.iter().for_each(|id| self.abort(*id, error.clone()));
        ids.len()
    }

    pub(super) fn shut(&mut self, id: QueryId, how: How, reason: &str) {
        let Some(query) = open(&mut self.queries, id) else {
            return;
        };
        let (_plan, plan_id) = (query.plan.take(), query.plan_id);
        for host in std::mem::take(&mut query.contacted) {
            self.release_plan(host.index, plan_id);
            self.hosts[host.index].renewals.remove(&id);
            self.outbox(host.index).send(Body::Stop(Stop {
                query: id,
                how: how as i32,
                reason: brief(reason),
            }));
        }
        self.set_timer(id);
    }

    pub(super) fn set_timer(&mut self, id: QueryId) {
        let Some(query) = self.queries.get_mut(&id) else {
            return;
        };
        let due = query
            .deadline
            .instant()
            .into_iter()
            .chain(query.suspect.as_ref().map(|(_, due)| *due))
            .min();
        let due = due.filter(|_| query.is_open());
        if let Some(before) = std::mem::replace(&mut query.timer, due) {
            self.timers.remove(&(before, id));
        }
        self.timers.extend(due.map(|due| (due, id)));
        // A waiter may be sleeping until the old setting.
        self.wakers.append(&mut query.wakers);
    }

    pub(super) fn on_timer(&mut self, id: QueryId) {
        let Some(query) = self.queries.get_mut(&id) else {
            return;
        };
        let task = query.schedule.outstanding().next();
        let (what, late) = match (
            query.delays.first_key_value(),
            query.unpublished.first(),
            task,
        ) {
            (Some((host, lack)), ..) => (format!("for room: {lack}"), Some(*host)),
            (_, Some(host), _) => ("for the round to be published".into(), Some(*host)),
            (.., Some(task)) => (
                format!("for task {} of stage {}", task.index, task.stage),
                task.host,
            ),
            _ => ("to be collected".into(), None),
        };
        let mut error = error!(
            TimedOut,
            "the deadline passed while {} waited {what}", query.key
        );
        if let Some(host) = late {
            error = error.on_host(&self.hosts[host.index].name);
        }
        let error = query
            .suspect
            .take()
            .map_or(error, |(consequence, _)| consequence);
        self.abort(id, error);
    }
}
