//! Queries begin.

use std::time::Duration;

use bytes::Bytes;

use super::connections::Peer;
use super::directories::Disk;
use super::plans::{ContentKind, EndedTransfer};
use super::queries::{OpenQuery, QueryId};
use super::scheduler::Terms;
use super::{HostCore, resources, trouble};
use crate::error::error;
use crate::mailbox::Locations;
use crate::store::HostStore;
use crate::wire::message::{Body, Common, Open, Tasks};
use crate::{ErrorKind, Key, Result};

impl<S: HostStore, D: Disk> HostCore<S, D> {
    /// Opens a query, or tells its coordinator why not. An error ends the connection.
    pub(super) fn on_open(&mut self, peer: Peer, mut open: Open, len: usize) -> Result<()> {
        let id = (peer, open.query);
        let common = *open.common.take().unwrap_or_default();
        let (widest, wants_answer) = (open.widest, open.wants_answer);
        let query = OpenQuery::new(open, &common, len, self.now)?;
        for content in &query.contents {
            self.plans.check_id(peer, &content.declared)?;
        }
        if self.queries.contains(id) {
            return Err(error!(Protocol, "the peer began one query twice"));
        }

        // A query that is refused leaves no record, so its `Stop` cannot touch the key's owner.
        self.supersede(peer, query.key);
        let admitted = self.admit(peer, &query, &common, widest);
        let locations = match admitted.and_then(|()| self.create_directory(peer, &query, &common)) {
            Ok(locations) => locations,
            Err(error) => {
                self.connections
                    .send(peer, Body::Refused(trouble(id, &error)));
                return Ok(());
            }
        };

        let connection = self.connections.get_mut(peer)?;
        connection.jobs.extend(common.job);
        let terms = Terms {
            key: query.key,
            contents: query.digests().collect(),
            broadcast_table: common.broadcast_table,
            params: common.params,
            context: common.context,
            widths: common.widths,
            locations,
            origin: connection.origin,
            queues: common.queue,
            waits_for_room: common.wait_for_space,
            absent_timeout: common.absent_timeout_us.map(Duration::from_micros),
            is_eager: common.is_eager,
            may_resume: common.may_resume,
        };
        for content in &query.contents {
            self.plans.add_user(peer, content.declared);
        }
        self.queries.insert(id, query);
        self.scheduler.add_query(id, terms);

        if wants_answer {
            self.connections.send(peer, Body::Opened(id.1));
        }
        if self.cancels.allows_publishing(self.now) {
            self.schedule(|scheduler, rs| scheduler.prefetch(rs, id));
        }
        Ok(())
    }

    /// Drops a query that its coordinator is opening again on a newer connection. The coordinator can
    /// notice a cut before this writer does.
    fn supersede(&mut self, peer: Peer, key: Key) {
        let origin = |peer| {
            self.connections
                .get(peer)
                .map(|connection| connection.origin)
        };
        if let Some(old) = self.queries.with_key(key)
            && old.0 < peer
            && origin(old.0) == origin(peer)
            && self.is_resumable(old)
        {
            self.fail(
                old,
                error!(
                    Unreachable,
                    "{key} has been opened again on another connection"
                ),
            );
            self.remove_query(old);
        }
    }

    /// Fails with the reason why a new query is refused, if it is.
    fn admit(&mut self, peer: Peer, query: &OpenQuery, common: &Common, widest: u32) -> Result<()> {
        let connection = self.connections.get_mut(peer)?;
        if let Some(refusal) = &connection.refusal {
            return Err(refusal.clone());
        }
        let continues_job = common.job.is_some_and(|job| connection.jobs.contains(&job));
        if self.welcome.is_draining && !continues_job {
            let error = error!(
                Busy,
                "the writer is draining before it exits; try again when it is back"
            );
            return Err(error.of_drain());
        }
        self.queries.check_room_for(query, self.backlog_bytes())?;

        // Rounds of tasks have keys of their own. If the first is used, the query has run here before.
        let key = query.key;
        self.store.check_unused(key)?;
        if !query.may_resume {
            self.store.check_unused(key.for_group(0))?;
        }
        if self.queries.with_key(key).is_some() {
            return Err(error!(
                AlreadyExists,
                "duplicate key: {key} is running already; choose a new query or round"
            ));
        }

        if common.plan_len == 0 {
            return Err(error!(Damaged, "the plan is empty, without even a header"));
        }
        if common.mailboxes.is_some() {
            self.welcome.check_mailbox_dir()?;
        }

        // What could never fit must not get in line, where later sets would leave room for it.
        self.check_contents_fit(query)?;
        self.welcome.check_width(widest as usize)
    }

    fn check_contents_fit(&self, query: &OpenQuery) -> Result<()> {
        let mut total = 0_u64;
        for content in query.contents.iter().map(|content| content.declared) {
            let what = match content.kind {
                ContentKind::Plan => "the plan",
                ContentKind::Broadcast(_) => "a broadcast",
            };
            self.welcome.check_size(what, content.len)?;
            total = total.saturating_add(content.len);
        }

        let capacity = self.store.limits().capacity_bytes;
        if total > capacity {
            return Err(error!(
                TooLarge,
                "the plan and its broadcasts are {total} bytes, and the store holds {capacity}; \
                 name fewer in one round, or create the store with a higher overflow limit"
            ));
        }
        Ok(())
    }

    /// Makes the directory of a query that has mailboxes, and returns what its workers are told of it.
    fn create_directory(
        &mut self,
        peer: Peer,
        query: &OpenQuery,
        common: &Common,
    ) -> Result<Bytes> {
        let (Some(directories), Some(ticket), Some(mailboxes)) =
            (&mut self.directories, query.ticket, &common.mailboxes)
        else {
            return Ok(Bytes::new());
        };
        let locations = Locations {
            ticket,
            quota: mailboxes.quota,
            writer: self.welcome.instance,
            peer_timeout: Duration::from_millis(mailboxes.peer_timeout_ms),
            dir: directories.create(peer, ticket, mailboxes)?,
        };
        Ok(locations.encode().into())
    }

    pub(super) fn on_tasks(&mut self, id: QueryId, tasks: Tasks, len: usize) -> Result<()> {
        let new = self.queries.add_tasks(id, tasks, len)?;
        self.scheduler
            .add_tasks(&mut resources!(self), id, new, &self.welcome)
    }

    pub(super) fn on_transfer_ended(&mut self, EndedTransfer { digest, fault }: EndedTransfer) {
        // The sets that waited for it publish now, or else ask for it again.
        self.schedule(|scheduler, rs| scheduler.on_transfer_ended(rs, digest));

        // Other coordinators' queries for the same content go on, and are asked for their own copies.
        let Some((owner, error)) = fault else {
            return;
        };
        for id in self.queries.of_peer(owner) {
            // `Full` means that another process has taken the memory. Those that may wait for it do.
            let query = &self.queries[id];
            let waits = error.kind() == ErrorKind::Full && query.waits_for_room;
            if !waits && query.digests().any(|it| it == digest) {
                self.fail(id, error.clone());
            }
        }
    }
}
