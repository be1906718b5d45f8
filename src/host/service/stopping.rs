//! How a query ends on this host: by a failure, its coordinator's word, or its deadline.
//!
//! The service does not cancel a query for a failure that it finds. It reports it, and the
//! coordinator's `Stop` brings the one cause that every host is to give.

use std::time::Duration;

use super::chores::Chore;
use super::queries::{Query, QueryId};
use super::tasks::Part;
use super::{Peer, Service};
use crate::error::error;
use crate::store::Cause;
use crate::wire::message::{Body, How, Renew, Report, deadline_in};
use crate::{Error, ErrorKind};

impl Service {
    pub(super) fn fail(&mut self, id: QueryId, error: &Error) {
        let Some(query) = self.queries.get_mut(&id) else {
            return;
        };
        tracing::warn!(parent: &query.span, %error, "failed");
        query.halt();
        self.report_problem(id, error);
    }

    pub(super) fn report_problem(&mut self, (peer, query): QueryId, error: &Error) {
        self.send(
            peer,
            Body::Report(Report {
                query,
                problem: Some(error.into()),
                ..Report::default()
            }),
        );
    }

    pub(super) fn stop(&mut self, id: QueryId, how: How, reason: &str) {
        let Some(query) = self.queries.get_mut(&id) else {
            return;
        };
        tracing::debug!(parent: &query.span, ?how, reason, "stopping");
        let (key, keyed, unpublished) = (query.key, query.keyed, query.halt());
        let cause = match how {
            How::Cancel => Some(Cause::Cancelled),
            How::Fail => Some(Cause::Failed),
            How::Finish => Some(Cause::Finished),
            How::Release => None,
        };
        // The reason comes first, so that a worker finds it when it sees the flag. If a local
        // writer has taken the key meanwhile, its entry is not ours to cancel.
        if let Some(cause) =
            cause.filter(|_| keyed.is_some() || self.writer.check_unused(key).is_ok())
        {
            self.chore(Chore::Verdict(key, cause, reason.into()));
        }
        self.stop_tasks(id, how == How::Finish);
        if how == How::Finish {
            self.report_delay(id, None);
            return unpublished.iter().for_each(|start| self.skip(id, start));
        }

        let Some(query) = self.queries.remove(&id) else {
            return;
        };
        let leased = keyed
            .filter(|(_, is_leased)| *is_leased)
            .map(|(entry, _)| entry);
        for entry in query.parts.values().map(Part::entry).chain(leased) {
            self.writer.close(entry, Cause::LeaseEnded);
        }
        self.keys.remove(&key);
        if let Some(mailboxes) = &query.common.mailboxes
            && let Some(spool) = &mut self.spool
        {
            spool.remove(mailboxes.ticket);
        }
        self.unuse_plan(query.digest);
    }

    /// The sender has stopped its own queries, but the session may be another coordinator's.
    pub(super) fn end_session(&mut self, session: crate::Session, reason: String) {
        let running = self
            .keys
            .iter()
            .filter(|(key, _)| key.session() == Some(session));
        for id in running.map(|(_, id)| *id).collect::<Vec<_>>() {
            self.fail(id, &error!(Cancelled, "{reason}"));
            self.stop(id, How::Cancel, &reason);
        }
        self.chore(Chore::EndSession(session, reason));
    }

    pub(super) fn on_renew(&mut self, peer: Peer, renew: Renew) {
        if let Some(query) = self.queries.get_mut(&(peer, renew.query)) {
            query.deadline = deadline_in(renew.remaining_us);
        }
    }

    /// Ends the queries that are past their deadlines, in case their coordinators cannot, and reports
    /// those whose keys someone on this host has cancelled.
    pub(super) fn inspect_queries(&mut self) {
        let segment = &self.writer;
        let trouble = |(id, query): (&QueryId, &Query)| match query.deadline.remaining() {
            Some(Duration::ZERO) => Some((
                *id,
                error!(TimedOut, "the deadline of {} passed", query.key),
            )),
            _ if query.halted => None,
            _ => Some((*id, segment.verdict(query.key)?)),
        };
        for (id, error) in self.queries.iter().filter_map(trouble).collect::<Vec<_>>() {
            let reason = match error.kind() {
                ErrorKind::TimedOut => "its deadline passed",
                _ => "its key was cancelled on this host",
            };
            self.fail(id, &error);
            self.stop(id, How::Cancel, reason);
        }
    }
}
