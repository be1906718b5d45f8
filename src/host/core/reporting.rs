//! Coordinators hear what the scheduler has done.

use super::connections::Peer;
use super::directories::Disk;
use super::queries::QueryId;
use super::scheduler::{Event, Resources, Scheduler};
use super::{HostCore, resources, trouble};
use crate::error::error;
use crate::store::HostStore;
use crate::store::inbox::OUTCOME_PART_BYTES;
use crate::wire::message::{Body, Delay, EndingPart, GangName, Withdraw};
use crate::{Error, ErrorKind};

/// A query is released unasked only if its last report is sure to fit a socket's buffer. Otherwise
/// a drained writer could exit before the coordinator has it.
const RELEASE_BYTES: usize = 16 << 10;

/// How many times its backlog limit a writer keeps in outcomes that a coordinator does not read.
const UNREAD_FACTOR: usize = 4;

impl<S: HostStore, D: Disk> HostCore<S, D> {
    /// Calls the scheduler, and deals with what comes of that.
    pub(super) fn schedule<T>(
        &mut self,
        call: impl FnOnce(&mut Scheduler, &mut Resources<'_, S>) -> T,
    ) -> T {
        let result = call(&mut self.scheduler, &mut resources!(self));
        self.deliver_events();
        result
    }

    pub(super) fn deliver_events(&mut self) {
        while let Some((id, event)) = self.scheduler.take_event() {
            // An earlier event may have released the query.
            if self.queries.contains(id) {
                self.on_event(id, event);
            }
        }
    }

    fn on_event(&mut self, id: QueryId, event: Event) {
        let (peer, query) = id;
        let delay = |cause: Option<Error>| Delay {
            query,
            cause: cause.as_ref().map(Into::into),
        };

        let body = match event {
            Event::Wanted {
                digest,
                is_prefetch,
            } => {
                let mut contents = self.queries[id].contents.iter_mut();
                let content = contents.find(|it| it.declared.digest == digest);
                let content = content.expect("a query asks only for its own contents");
                let source = content.source.take().filter(|_| self.options.can_dial);
                let follows = is_prefetch && content.follows;
                let connections = &mut self.connections;
                return self.plans.begin_transfer(
                    connections,
                    digest,
                    peer,
                    source.as_deref(),
                    follows,
                    self.now,
                );
            }
            Event::Found(digest) => return self.plans.on_found(digest),
            Event::LockTimedOut => return self.cancels.on_lock_timeout(self.now),
            Event::Started { task, worker } => return self.queries.on_started(id, task, worker),
            Event::Ended { ending, is_awaited } => {
                if self.queries.on_ended(id, ending, is_awaited) {
                    self.report(id);
                }
                return;
            }

            Event::Failed(error) => {
                // These kinds pass on a reason that the engine gave. The others are this writer's own words.
                let logged = match error.kind() {
                    ErrorKind::Cancelled | ErrorKind::Failed => error.redacted(),
                    _ => error.to_string(),
                };
                tracing::warn!(parent: &self.queries[id].span, error = %logged, "failed");
                Body::Failed(trouble(id, &error))
            }
            Event::Part { task, bytes } => Body::EndingPart(EndingPart {
                query,
                task,
                bytes: bytes.into(),
            }),
            Event::Published => Body::Published(query),
            Event::LacksRoom(cause) => Body::LacksRoom(delay(cause)),
            Event::LacksWorker(cause) => Body::LacksWorker(delay(cause)),
            Event::SetAside(number) => Body::SetAside(GangName { query, number }),
            Event::Recall(number) => Body::Recall(GangName { query, number }),
        };
        self.connections.send(peer, body);
    }

    /// Sends the news of a query's tasks, and releases the query if that was the last.
    pub(super) fn report(&mut self, id: QueryId) {
        let (peer, _) = id;
        let (started, mut ended) = self.queries.take_news(id);
        if !started.tasks.is_empty() {
            self.connections.send(peer, Body::Started(started));
        }
        if ended.endings.is_empty() {
            return;
        }

        // The parts of a long outcome may be waiting, however promptly the coordinator reads.
        let unread = self.connections.outbox(peer).len();
        if unread / UNREAD_FACTOR > self.options.backlog_limit.max(OUTCOME_PART_BYTES as usize) {
            let error = error!(
                Busy,
                "the coordinator has left {unread} bytes of outcomes unread; step it more often, \
                 or raise the writer's backlog limit"
            );
            return self.fail(id, error);
        }

        // Releasing the query unasked spares the coordinator its `Stop`.
        let len: usize = ended.endings.iter().map(|it| it.record.len()).sum();
        ended.is_released = self.queries[id].is_done()
            && !self.scheduler.is_halted(id)
            && !self.welcome.is_draining
            && unread + len <= RELEASE_BYTES;
        if ended.is_released {
            self.remove_query(id);
            if let Ok(connection) = self.connections.get_mut(peer) {
                connection.owes_last_report = true;
            }
        }
        self.connections.send(peer, Body::Ended(ended));
    }

    pub(super) fn on_withdraw(&mut self, peer: Peer, Withdraw { query, tasks }: Withdraw) {
        self.direct((peer, query), |core, id| {
            let tasks = core.scheduler.withdraw(&mut resources!(core), id, tasks);
            if !tasks.is_empty() {
                core.queries.on_withdrawn(id, tasks.len());
                core.connections
                    .send(peer, Body::Withdrawn(Withdraw { query, tasks }));

                // Endings may have been waiting for those of these very tasks.
                core.report(id);
            }
            Ok(())
        });
    }
}
