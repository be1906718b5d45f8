//! Queries end.

use super::cancels::CancelTarget;
use super::connections::Peer;
use super::directories::Disk;
use super::queries::QueryId;
use super::{HostCore, resources};
use crate::error::error;
use crate::store::{Cause, HostStore};
use crate::wire::message::{Stop, StopMode};
use crate::{Error, Key, Result, Session};

impl<S: HostStore, D: Disk> HostCore<S, D> {
    /// Reports a failure. The query starts nothing more, and waits for its `Stop`.
    pub(super) fn fail(&mut self, id: QueryId, error: Error) {
        self.schedule(|scheduler, rs| scheduler.fail(rs, id, error));
    }

    /// Ends a query without waiting for its coordinator.
    pub(super) fn cancel(&mut self, id: QueryId, error: Error, reason: &str) {
        self.fail(id, error);
        self.stop(id, StopMode::Cancel, reason);
    }

    pub(super) fn on_stop(&mut self, peer: Peer, stop: &Stop) {
        let id = (peer, stop.query);
        if self.queries.contains(id) {
            return self.stop(id, stop.mode(), &stop.reason);
        }

        // The query was released here before it failed elsewhere, and late readers should learn why.
        let key = stop.key.map(|key| key.get());
        if let Some(key) = key.filter(|key| self.queries.with_key(*key).is_none()) {
            self.record_verdict(key, false, stop.mode(), &stop.reason);
        }
    }

    pub(super) fn stop(&mut self, id: QueryId, mode: StopMode, reason: &str) {
        let query = &self.queries[id];
        tracing::debug!(parent: &query.span, ?mode, reason_bytes = reason.len(), "stopping");

        // The reason comes first, so that a worker finds it when it sees the flag.
        self.record_verdict(query.key, self.scheduler.has_keyed_round(id), mode, reason);
        if mode == StopMode::Finish {
            self.schedule(|scheduler, rs| scheduler.finish(rs, id));
        } else {
            self.remove_query(id);
        }
    }

    /// Leaves the cause of a query's end under its key, which `has_own_entry` if the query published it.
    fn record_verdict(&mut self, key: Key, has_own_entry: bool, mode: StopMode, reason: &str) {
        let cause = match mode {
            StopMode::Cancel => Cause::Cancelled,
            StopMode::Fail => Cause::Failed,
            StopMode::Finish => Cause::Finished,
            StopMode::Release => return,
        };

        // If a local writer has taken the key meanwhile, its entry is not ours to cancel.
        if has_own_entry || self.store.check_unused(key).is_ok() {
            self.cancels
                .add(&self.store, CancelTarget::Key(key, cause), reason, self.now);
        }
    }

    /// The sender has stopped its own queries, but the session may be another coordinator's.
    pub(super) fn end_session(&mut self, session: Session, reason: &str) -> Result<()> {
        for id in self.queries.of_session(session) {
            self.cancel(id, error!(Cancelled, "{reason}"), reason);
        }
        self.add_cancel(CancelTarget::Session(session), reason)
    }

    pub(super) fn add_cancel(&mut self, target: CancelTarget, reason: &str) -> Result<()> {
        if !self.cancels.is_empty() && self.cancels.bytes() > self.options.backlog_limit {
            return Err(error!(
                Busy,
                "too many cancels are waiting for the store's lock; resume or kill the stopped \
                 writer that holds it"
            ));
        }
        self.cancels.add(&self.store, target, reason, self.now);
        Ok(())
    }

    pub(super) fn remove_query(&mut self, id: QueryId) {
        let (peer, _) = id;
        self.scheduler.remove_query(&mut resources!(self), id);

        let query = self.queries.remove(id);
        if let (Some(directories), Some(ticket)) = (&mut self.directories, query.ticket) {
            directories.on_query_ended(peer, ticket);
        }
        for digest in query.digests() {
            let connections = &mut self.connections;
            self.plans
                .remove_user(&self.store, connections, peer, digest, self.now);
        }
    }
}
