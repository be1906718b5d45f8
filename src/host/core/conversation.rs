//! Frames and messages come in, and connections begin and end.

use std::io::Read;
use std::time::Instant;

use super::parts::cancels::Target;
use super::parts::connections::Role;
use super::parts::ids::Peer;
use super::state::HostCore;
use crate::error::error;
use crate::host::machine::Machine;
use crate::plan::Digest;
use crate::store::Cause;
use crate::wire::frame::Kind;
use crate::wire::message::{Body, Cancel, Message, Pull, Stop, StopMode, Workers, moment_after};
use crate::{Error, Result};

/// A peer that goes on sending with this many messages unread is dropped.
const MAX_UNREAD_MESSAGES: usize = 100_000;

impl<M: Machine> HostCore<M> {
    pub(crate) fn connect(&mut self) -> Peer {
        self.connections.add(Role::Unknown)
    }

    pub(crate) fn disconnect(&mut self, peer: Peer, reason: &str, now: Instant) {
        self.now = now;
        let Ok(connection) = self.connections.get_mut(peer) else {
            return;
        };

        if connection.role == Role::Source {
            let pulled = std::mem::take(&mut connection.plans);
            self.connections.remove(peer);
            for digest in pulled.into_values() {
                self.fall_back(digest);
            }
        } else {
            self.dismiss(peer, reason);
            self.feeds.remove_puller(peer);
            self.connections.remove(peer);
        }

        // Others may have been waiting for its workers, or for its room.
        self.is_step_due = true;
    }

    /// Lets go of everything that a coordinator has here.
    pub(crate) fn dismiss(&mut self, peer: Peer, reason: &str) {
        for id in self.queries.of_peer(peer) {
            self.stop(id, StopMode::Cancel, reason);
        }
        self.directories.remove_all(&mut self.machine, peer);

        if let Ok(connection) = self.connections.get_mut(peer)
            && connection.role == Role::Coordinator
        {
            connection.jobs.clear();
            for digest in std::mem::take(&mut connection.plans).into_values() {
                self.end_lease(digest);
            }
        }
    }

    /// Reads from `peer` until `source` would block, and starts what can start. After an error the
    /// caller sends what is waiting, if it can, and disconnects the peer.
    pub(crate) fn read_from(
        &mut self,
        peer: Peer,
        source: &mut impl Read,
        now: Instant,
    ) -> Result<()> {
        self.now = now;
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

        let connection = self.connections.get_mut(peer)?;
        if connection.has_receipts
            && let Some(total) = connection.receipts.take_due()
        {
            self.connections.send(peer, Body::Received(total));
        }

        // Workers whose tasks have just ended must not count as busy.
        self.collect_outcomes();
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

        if header.kind == Kind::Control {
            let Some(message) = connection.reader.message(source, header.len)? else {
                return Ok(false);
            };
            match connection.role {
                Role::Unknown => self.on_greeting(peer, message)?,
                Role::Coordinator | Role::Puller => self.on_message(peer, message, header.len)?,
                Role::Source => self.on_source_message(message)?,
            }
        } else {
            if connection.role == Role::Unknown {
                return Err(no_greeting());
            }
            if !self.read_chunk(peer, header, source)? {
                return Ok(false);
            }
            self.connections.get_mut(peer)?.receipts.count(header.len);
        }

        self.counters.bytes_received += header.frame_len() as u64;
        Ok(true)
    }

    fn on_greeting(&mut self, peer: Peer, message: Message) -> Result<()> {
        let Some(Body::Hello(theirs)) = message.body else {
            return Err(no_greeting());
        };
        theirs.check_version()?;

        let connection = self.connections.get_mut(peer)?;
        connection.has_receipts = theirs.has_receipts;
        connection.role = if theirs.is_puller {
            Role::Puller
        } else {
            Role::Coordinator
        };
        self.connections
            .send(peer, Body::Welcome(self.info.clone()));
        Ok(())
    }

    fn on_message(&mut self, peer: Peer, message: Message, len: usize) -> Result<()> {
        let body = message.body.ok_or_else(out_of_turn)?;
        let connection = self.connections.get_mut(peer)?;

        match (connection.role, body) {
            (Role::Puller, Body::Pull(pull)) => self.on_pull(peer, &pull)?,
            (_, Body::EndPull(id)) => self.feeds.remove(peer, id),
            (_, Body::Received(total)) => self.feeds.pacer.on_receipt(peer, total, self.now),
            (Role::Puller, _) => return Err(out_of_turn()),

            (_, Body::ExpectName(name)) => self.info.check_name(&name)?,
            (_, Body::Open(open)) => self.on_open(peer, open, len)?,
            (_, Body::Publish(publish)) => {
                let id = (peer, publish.query);
                self.extend(id, |core| {
                    core.enqueue_readers(id, publish.readers.into(), len)
                });
            }
            (_, Body::List(list)) => {
                let id = (peer, list.query);
                if self.queries.contains(id) {
                    self.queries[id].lists.insert(list.id, list.bytes);
                }
            }
            (_, Body::Tasks(tasks)) => {
                let id = (peer, tasks.query);
                self.extend(id, |core| core.enqueue_tasks(id, tasks, len));
            }
            (_, Body::Hurry(query)) => {
                if self.queries.contains((peer, query)) {
                    self.queries[(peer, query)].common.is_eager = true;
                }
            }
            (_, Body::Stop(stop)) => self.on_stop(peer, &stop),
            (_, Body::Renew(renew)) => {
                let id = (peer, renew.query);
                if self.queries.contains(id) {
                    self.queries[id].deadline = moment_after(renew.remaining_us, self.now);
                }
            }

            (_, Body::Forget(plan)) => {
                if let Some(digest) = connection.plans.remove(&plan) {
                    self.end_lease(digest);
                }
            }
            (_, Body::Offer(plan)) => {
                if let Some(&digest) = connection.plans.get(&plan) {
                    self.fall_back(digest);
                }
            }
            (_, Body::Discard(edge)) => self.directories.discard(&mut self.machine, peer, edge),
            (_, Body::EndJob(job)) => _ = connection.jobs.remove(&job),
            (_, Body::AskWorkers(question)) => self.list_workers(peer, question),

            (_, Body::CancelKey(cancel)) => {
                let target = Target::Key(cancel.key.get(), Cause::Cancelled);
                self.add_cancel(target, &cancel.reason)?;
            }
            (_, Body::EndSession(cancel)) => self.end_session(&cancel)?,
            (_, Body::Goodbye(())) => {
                self.dismiss(peer, "its coordinator closed");
                self.connections.send(peer, Body::Goodbye(()));
            }
            _ => return Err(out_of_turn()),
        }
        Ok(())
    }

    fn on_source_message(&mut self, message: Message) -> Result<()> {
        match message.body {
            Some(Body::Welcome(_)) => Ok(()),
            Some(Body::Refuse(problem)) => Err(problem.into()),
            _ => Err(out_of_turn()),
        }
    }

    fn on_pull(&mut self, peer: Peer, pull: &Pull) -> Result<()> {
        let digest = Digest::try_from(&pull.digest[..])
            .map_err(|_| error!(Protocol, "the peer sent a malformed digest"))?;

        // The puller's `Start` may have overtaken this host's, so an unknown plan is no error.
        self.feeds.add(peer, pull.plan, digest)?;
        if let Some(plan) = self.plans.find(digest) {
            self.feeds.on_progress(digest, plan.len);
        }
        Ok(())
    }

    fn on_stop(&mut self, peer: Peer, stop: &Stop) {
        let id = (peer, stop.query);
        if self.queries.contains(id) {
            self.stop(id, stop.mode(), &stop.reason);
        } else if let Some(key) = stop.key {
            self.stop_released(key.get(), stop.mode(), &stop.reason);
        }
    }

    fn end_lease(&mut self, digest: Digest) {
        self.plans.change(digest, |plan| plan.leases -= 1);
        self.drop_plan_if_unwanted(digest);
    }

    /// The sender has stopped its own queries, but the session may be another coordinator's.
    fn end_session(&mut self, cancel: &Cancel) -> Result<()> {
        let session = cancel.key.session();
        for id in self.queries.of_session(session) {
            self.cancel(id, &error!(Cancelled, "{}", cancel.reason), &cancel.reason);
        }
        self.add_cancel(Target::Session(session), &cancel.reason)
    }

    fn add_cancel(&mut self, target: Target, reason: &str) -> Result<()> {
        if !self.cancels.is_empty() && self.cancels.bytes() > self.options.backlog_limit {
            return Err(error!(
                Busy,
                "too many cancels are waiting for the store's lock; resume or kill the stopped \
                 writer that holds it"
            ));
        }
        self.cancels
            .add(&mut self.machine, target, reason, self.now);
        Ok(())
    }

    fn list_workers(&mut self, peer: Peer, question: u64) {
        // A worker whose outcome is still in its inbox would seem busy.
        self.collect_outcomes();

        let mut answer = Workers {
            question,
            ..Workers::default()
        };
        for (worker, slot) in self.roster.refresh(&self.machine) {
            match self.machine.inbox(slot, worker) {
                Some(inbox) if inbox.is_busy || self.board.has_task_for(worker) => {
                    answer.busy.push(worker);
                }
                Some(_) => answer.free.push(worker),
                None => {}
            }
        }
        self.connections.send(peer, Body::Workers(answer));
    }
}

fn no_greeting() -> Error {
    error!(Protocol, "the peer did not begin with a greeting")
}

fn out_of_turn() -> Error {
    error!(Protocol, "the peer sent a message out of turn")
}
