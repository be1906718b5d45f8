//! Frames and messages come in, and connections begin and end.

use std::io::Read;
use std::time::Instant;

use super::cancels::CancelTarget;
use super::connections::{Peer, Role};
use super::directories::Disk;
use super::queries::QueryId;
use super::{HostCore, resources};
use crate::error::error;
use crate::store::{Cause, HostStore};
use crate::wire::frame::Kind;
use crate::wire::message::{Body, Hello, StopMode, Welcome, Workers, moment_after};
use crate::{Error, Result};

/// A peer that goes on sending with this many messages unread is dropped. Each takes under 100 bytes.
const MAX_UNREAD_MESSAGES: usize = 100_000;

impl<S: HostStore, D: Disk> HostCore<S, D> {
    pub(crate) fn connect(&mut self) -> Peer {
        self.connections.add(Role::Unknown)
    }

    pub(crate) fn disconnect(&mut self, peer: Peer, reason: &str, now: Instant) {
        self.begin_turn(now);
        self.dismiss(peer, reason);
        self.connections.remove(peer);
        self.plans.on_writer_lost(&mut self.connections, peer, now);

        // Others may have been waiting for its workers, or for its room.
        self.is_step_due = true;
    }

    /// Lets go of everything that a coordinator has here, which that has not asked for.
    pub(crate) fn dismiss(&mut self, peer: Peer, reason: &str) {
        let connection = self.connections.get_mut(peer).ok();
        let Some(connection) = connection.filter(|it| it.role == Role::Coordinator) else {
            return;
        };
        connection.jobs.clear();

        for id in self.queries.of_peer(peer) {
            // A verdict would refuse the query when it comes back.
            if self.is_resumable(id) {
                self.remove_query(id);
            } else {
                self.stop(id, StopMode::Cancel, reason);
            }
        }
        if let Some(directories) = &mut self.directories {
            directories.remove_all(peer);
        }
        self.plans.end_leases(&self.store, peer);
    }

    /// Keyed readers have used the key up, and must be told why they are to stop.
    pub(super) fn is_resumable(&self, id: QueryId) -> bool {
        self.queries[id].may_resume && !self.scheduler.has_keyed_round(id)
    }

    /// Reads from `peer` until `source` would block, and starts what can start. After an error the
    /// caller sends what is waiting, if it can, and disconnects the peer.
    pub(crate) fn read_from(
        &mut self,
        peer: Peer,
        source: &mut impl Read,
        now: Instant,
    ) -> Result<()> {
        self.begin_turn(now);
        self.connections.get_mut(peer)?;

        let mut has_read = false;
        loop {
            match self.read_frame(peer, source) {
                Ok(true) => has_read = true,
                Ok(false) => break,
                Err(error) => {
                    self.connections.send(peer, Body::Refuse((&error).into()));
                    return Err(error);
                }
            }
        }
        if !has_read {
            return Ok(());
        }

        let receipts = self.connections.get_mut(peer)?.receipts.as_mut();
        if let Some(total) = receipts.and_then(|receipts| receipts.take_due()) {
            self.connections.send(peer, Body::Received(total));
        }

        // Workers whose tasks have just ended must not count as busy.
        self.schedule(|scheduler, rs| scheduler.collect(rs));
        self.advance();
        self.is_step_due = true;
        Ok(())
    }

    /// False if the frame is incomplete.
    fn read_frame(&mut self, peer: Peer, source: &mut impl Read) -> Result<bool> {
        let connection = self.connections.get_mut(peer)?;
        let Some(header) = connection.reader.header(source)? else {
            return Ok(false);
        };
        if connection.outbox().frames() >= MAX_UNREAD_MESSAGES {
            return Err(error!(
                Protocol,
                "the peer has left {MAX_UNREAD_MESSAGES} messages unread"
            ));
        }

        let role = connection.role;
        if header.kind == Kind::Control {
            let Some(message) = connection.reader.message(source, header.len)? else {
                return Ok(false);
            };
            self.on_message(peer, role, message.body, header.len)?;
        } else if role == Role::Unknown {
            return Err(no_greeting());
        } else {
            let read = self.plans.read_chunk(
                &self.store,
                &mut self.connections,
                peer,
                header,
                source,
                self.now,
            );
            while let Some(ended) = self.plans.take_ended() {
                self.on_transfer_ended(ended);
            }
            if !read? {
                return Ok(false);
            }
            if let Some(receipts) = &mut self.connections.get_mut(peer)?.receipts {
                receipts.count(header.len);
            }
        }

        self.bytes_received += header.frame_len() as u64;
        Ok(true)
    }

    /// `len` is the length of the message. An error ends the connection.
    fn on_message(&mut self, peer: Peer, role: Role, body: Option<Body>, len: usize) -> Result<()> {
        match (role, body) {
            (Role::Unknown, Some(Body::Hello(hello))) => self.on_hello(peer, hello)?,
            (Role::Unknown, _) => return Err(no_greeting()),
            (Role::Coordinator, Some(body)) => self.on_command(peer, body, len)?,

            (Role::Puller, Some(Body::Pull(pull))) => self.plans.on_pull(peer, &pull)?,
            (Role::Puller, Some(Body::EndPull(id))) => self.plans.relay.remove(peer, id),
            (Role::Puller, Some(Body::Received(total))) => {
                self.plans.relay.sender.on_receipt(peer, total, self.now);
            }

            (Role::Source, Some(Body::Welcome(_))) => {}
            (Role::Source, Some(Body::Refuse(problem))) => return Err(problem.into()),
            _ => return Err(out_of_turn()),
        }
        Ok(())
    }

    fn on_hello(&mut self, peer: Peer, hello: Hello) -> Result<()> {
        hello.check_version()?;
        let welcome = Welcome {
            is_alone: self.connections.on_hello(peer, hello)?,
            ..self.welcome.clone()
        };
        self.connections.send(peer, Body::Welcome(welcome));
        Ok(())
    }

    /// A command for a query that is not open is dropped: that has been refused, or has ended.
    fn on_command(&mut self, peer: Peer, body: Body, len: usize) -> Result<()> {
        match body {
            Body::ExpectName(name) => self.welcome.check_name(&name)?,
            Body::Open(open) => self.on_open(peer, open, len)?,
            Body::Publish(publish) => self.extend((peer, publish.query), |core, id| {
                let (keep, welcome) = (publish.readers.into(), &core.welcome);
                let rs = &mut resources!(core);
                core.scheduler.add_readers(rs, id, keep, len, welcome)
            }),
            Body::List(list) => self.extend((peer, list.query), |core, id| {
                core.queries.add_list(id, list.id, list.bytes, len);
                Ok(())
            }),
            Body::Tasks(tasks) => self.extend((peer, tasks.query), |core, id| {
                core.on_tasks(id, tasks, len)
            }),
            Body::Go(gang) => self.direct((peer, gang.query), |core, id| {
                core.scheduler.on_go(&mut resources!(core), id, gang.number)
            }),
            Body::Yield(gang) => self.direct((peer, gang.query), |core, id| {
                core.scheduler.on_yield(id, gang.number)
            }),
            Body::Withdraw(withdraw) => self.on_withdraw(peer, withdraw),
            Body::Hurry(query) => self.direct((peer, query), |core, id| {
                core.scheduler.hurry(id);
                core.report(id);
                Ok(())
            }),
            Body::Renew(renew) => {
                let id = (peer, renew.query);
                if self.queries.contains(id) {
                    self.queries[id].deadline = moment_after(renew.remaining_us, self.now);
                }
            }
            Body::Stop(stop) => self.on_stop(peer, &stop),

            Body::Forget(plan) => self.plans.end_lease(&self.store, peer, plan),
            Body::Discard(files) => {
                if let Some(directories) = &mut self.directories {
                    directories.discard(peer, &files);
                }
            }
            Body::EndJob(job) => _ = self.connections.get_mut(peer)?.jobs.remove(&job),
            Body::AskWorkers(question) => {
                // A worker whose outcome is still in its inbox would seem busy.
                self.schedule(|scheduler, rs| scheduler.collect(rs));
                let workers = self.scheduler.list_workers(&self.store);
                self.connections.send(
                    peer,
                    Body::Workers(Workers {
                        question,
                        ..workers
                    }),
                );
            }

            Body::CancelKey(cancel) => {
                self.add_cancel(
                    CancelTarget::Key(cancel.key.get(), Cause::Cancelled),
                    &cancel.reason,
                )?;
            }
            Body::EndSession(cancel) => self.end_session(cancel.key.session(), &cancel.reason)?,
            Body::Goodbye(()) => {
                let reason = "its coordinator closed";
                for id in self.queries.of_peer(peer) {
                    self.stop(id, StopMode::Cancel, reason);
                }
                self.dismiss(peer, reason);
                self.connections.send(peer, Body::Goodbye(()));
            }
            _ => return Err(out_of_turn()),
        }
        Ok(())
    }

    /// Carries out a command for a query, if that is open and not halted. An error fails the query.
    pub(super) fn direct(
        &mut self,
        id: QueryId,
        command: impl FnOnce(&mut Self, QueryId) -> Result<()>,
    ) {
        if self.queries.contains(id)
            && !self.scheduler.is_halted(id)
            && let Err(error) = command(self, id)
        {
            self.fail(id, error);
        }
        self.deliver_events();
    }

    /// As [`Self::direct`], for a command that takes memory.
    pub(super) fn extend(
        &mut self,
        id: QueryId,
        command: impl FnOnce(&mut Self, QueryId) -> Result<()>,
    ) {
        self.direct(id, |core, id| {
            let queued_bytes = core.scheduler.backlog_bytes_of(id);
            core.queries
                .check_room_in(id, queued_bytes, core.backlog_bytes())?;
            command(core, id)
        });
    }
}

fn no_greeting() -> Error {
    error!(Protocol, "the peer did not begin with a greeting")
}

fn out_of_turn() -> Error {
    error!(Protocol, "the peer sent a message out of turn")
}
