//! What the handles of a query and of its local tasks ask for.

use std::task::{Poll, Waker};

use super::query::{Query, open};
use super::{Dispatcher, QueryId, cancelled};
use crate::error::error;
use crate::mailbox::{Handle, Locations};
use crate::wire::message::{Body, How, Stop};
use crate::worker::Ending;
use crate::{Deadline, Error, ErrorKind, Outcomes, Result, StageId};

/// A task for the coordinator's own process.
pub(crate) struct LocalWork {
    pub(crate) task: usize,
    pub(crate) stage: StageId,
    pub(crate) inputs: Vec<u8>,
    pub(crate) locations: Option<Locations>,
}

impl Dispatcher {
    pub(crate) fn cancel(&mut self, id: QueryId, reason: &str) {
        self.abort(id, cancelled(reason));
    }

    pub(crate) fn finish(&mut self, id: QueryId) {
        let Some(query) =
            open(&mut self.queries, id).filter(|query| !query.schedule.is_finishing())
        else {
            return;
        };
        query.schedule.finish();
        query.locals_left = 0;
        query
            .ready_locals
            .drain(..)
            .for_each(|task| query.schedule.end_task(task));
        for host in query.contacted.clone() {
            self.outbox(host.index).send(Body::Stop(Stop {
                query: id,
                how: How::Finish as i32,
                reason: String::new(),
            }));
        }
        self.set_timer(id);
        self.conclude_if_complete(id);
    }

    pub(crate) fn set_deadline(&mut self, id: QueryId, deadline: Deadline) {
        let Some(query) = open(&mut self.queries, id) else {
            return;
        };
        query.deadline = deadline;
        for host in query.contacted.clone() {
            self.hosts[host.index].renewals.insert(id, deadline);
            self.stirred.insert(host.index);
        }
        self.set_timer(id);
    }

    /// Has `waker` woken when anything that the `poll` methods look at may have changed.
    pub(crate) fn watch(&mut self, id: QueryId, waker: &Waker) {
        if let Some(query) = self
            .queries
            .get_mut(&id)
            .filter(|query| !query.wakers.iter().any(|other| other.will_wake(waker)))
        {
            query.wakers.push(waker.clone());
        }
    }

    pub(crate) fn unwatch(&mut self, id: QueryId, waker: &Waker) {
        self.queries
            .entry(id)
            .and_modify(|query| query.wakers.retain(|other| !other.will_wake(waker)));
    }

    fn get(&mut self, id: QueryId) -> Result<&mut Query> {
        self.queries
            .get_mut(&id)
            .ok_or_else(|| error!(Cancelled, "the query has ended"))
    }

    /// Whether a task of this query should go on.
    pub(crate) fn status(&mut self, id: QueryId) -> Result<()> {
        let query = self.get(id)?;
        query.error().map_or(Ok(()), Err)?;
        if query.schedule.is_finishing() {
            Err(error!(Finished, "{} needs no more rows", query.key))
        } else {
            Ok(())
        }
    }

    pub(crate) fn poll_published(&mut self, id: QueryId) -> Poll<Result<()>> {
        let query = self.get(id)?;
        query.error().map_or(Ok(()), Err)?;
        if query.unpublished.is_empty() {
            Poll::Ready(Ok(()))
        } else {
            Poll::Pending
        }
    }

    pub(crate) fn is_done(&self, id: QueryId) -> bool {
        self.queries
            .get(&id)
            .is_none_or(|query| query.result.is_some())
    }

    /// Gives the result and forgets the query.
    pub(crate) fn poll_result(&mut self, id: QueryId) -> Poll<Result<Outcomes>> {
        let query = self.get(id)?;
        if query.locals_left != 0 {
            let why = "a stage is placed in the coordinator; take its local task and run it before waiting";
            self.abort(id, Error::new(ErrorKind::InvalidInput, why));
        }
        let Some(result) = self.get(id)?.result.take() else {
            return Poll::Pending;
        };
        self.shut(id, How::Release, "");
        self.queries.remove(&id);
        Poll::Ready(result)
    }

    pub(crate) fn abandon(&mut self, id: QueryId) {
        self.cancel(id, "the query was dropped");
        self.queries.remove(&id);
    }

    pub(crate) fn poll_local(&mut self, id: QueryId) -> Poll<Result<Option<LocalWork>>> {
        let query = self.get(id)?;
        query.error().map_or(Ok(()), Err)?;
        let Some(task) = query.ready_locals.pop_front() else {
            return if query.locals_left == 0 {
                Poll::Ready(Ok(None))
            } else {
                Poll::Pending
            };
        };
        query.locals_left -= 1;
        let record = &query.schedule.tasks[task];
        let inputs = Handle::encode_all(&record.inputs);
        let locations = query
            .mailboxes
            .clone()
            .map(|mailboxes| mailboxes.locate(u32::MAX, Default::default()));
        Poll::Ready(Ok(Some(LocalWork {
            task,
            stage: record.outcome.stage,
            inputs,
            locations,
        })))
    }

    pub(crate) fn end_local(&mut self, id: QueryId, task: usize, ending: Ending) {
        self.on_ending(id, task, ending);
        self.advance(id);
    }
}
