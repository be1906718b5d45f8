//! A query as one host sees it: its rounds wait for the plan and for room, and are then published.
//!
//! Keyed readers get an entry under the round's key, and each group's tasks get one of their own.
//! A cancel's reason always goes under the round's key, where both kinds look for it.
//!
//! The service does not cancel a query for a failure that it finds. It reports it, and the
//! coordinator's `Stop` brings the one cause that every host is to give.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use super::tasks::Wave;
use super::{LOCK_PATIENCE, Peer, Service};
use crate::error::error;
use crate::mailbox::QueryDir;
use crate::plan::{Buffer, Tag, TaskView, encode_round};
use crate::protocol::message::{
    Blob, Body, Common, How, Readers, Renew, Report, Start, deadline_in,
};
use crate::protocol::wire_plan::Digest;
use crate::store::{Cause, EntryRef, Request};
use crate::{Deadline, Error, ErrorKind, Keep, Key, Result, StageId};

/// The coordinator's connection, and its number for the query.
pub(super) type RunId = (Peer, u64);

pub(super) struct Run {
    pub(super) digest: Digest,
    pub(super) common: Common,
    /// The published groups that have tasks outstanding.
    pub(super) waves: HashMap<u32, Wave>,
    key: Key,
    deadline: Deadline,
    unpublished: VecDeque<Start>,
    /// The first of those, kept from a try that had to wait.
    encoded: Option<EncodedRound>,
    /// The keyed readers' entry, and whether it is leased.
    keyed: Option<(EntryRef, bool)>,
    dir: Option<QueryDir>,
    /// It has been told to finish or has reported a failure, so it publishes nothing more.
    halted: bool,
    delay_reported: bool,
    span: tracing::Span,
}

struct EncodedRound {
    key: Key,
    keep: Keep,
    bytes: Buffer,
}

impl Run {
    fn encode(&self, start: &Start) -> EncodedRound {
        let common = &self.common;
        let locations = common.mailboxes.clone().zip(self.dir.as_ref());
        let locations = locations
            .map(|(mailboxes, dir)| mailboxes.locate(start.host, dir.path().into()).encode());
        let tasks = start.tasks.iter().map(|task| TaskView {
            stage: StageId(task.stage),
            index: task.index,
            bytes: task.bytes.as_ref().map(Blob::get).unwrap_or_default(),
            inputs: &task.inputs,
        });
        let bytes = encode_round(
            [common.params.get(), common.context.get()],
            common.widths.as_chunks().0.iter().copied(),
            &locations.unwrap_or_default(),
            tasks,
        );
        let (key, keep) = match start.group {
            Some(group) => (self.key.for_group(group), Keep::tasks(start.tasks.len() as u32)),
            None => (self.key, keep(start.readers.clone().unwrap_or_default())),
        };
        EncodedRound { key, keep, bytes }
    }

    /// Makes it publish nothing more, and returns what it had not published yet.
    fn halt(&mut self) -> VecDeque<Start> {
        (self.halted, self.encoded) = (true, None);
        std::mem::take(&mut self.unpublished)
    }
}

/// Work that needs the writers' lock, and so may have to wait for a stopped writer.
pub(super) enum Chore {
    Verdict(Key, Cause, String),
    EndSession((u64, u64), String),
}

impl Service {
    pub(super) fn on_start(
        &mut self,
        peer: Peer,
        start: Start,
        common: Option<Common>,
    ) -> Result<()> {
        let (id, follows) = ((peer, start.query), start.plan_follows);
        if let Some(common) = common {
            if self.runs.contains_key(&id) {
                return Err(error!(Protocol, "the peer began one query twice"));
            }
            self.begin(id, &start, common)?;
        }
        // Without a run, the query has been refused or has ended.
        let Some(run) = self.runs.get_mut(&id).filter(|run| !run.halted) else { return Ok(()) };
        run.unpublished.push_back(start);
        if run.unpublished.len() == 1 {
            // Workers whose cancelled tasks have just ended must not count as busy.
            self.collect_outcomes();
            if !self.advance(id, follows) {
                self.waiting.push_back(id);
            }
        }
        Ok(())
    }

    fn begin(&mut self, id: RunId, start: &Start, common: Common) -> Result<()> {
        let (key, digest) = (common.key.get(), self.use_plan(id.0, &common)?);
        // A query that is refused here leaves no run, so its `Stop` cannot touch the key's owner.
        let dir = match self.admit(key, start, &common) {
            Ok(dir) => dir,
            Err(error) => {
                self.unuse_plan(digest);
                self.report_problem(id, &error);
                return Ok(());
            }
        };
        let run = Run {
            span: tracing::info_span!("query", %key, plan_bytes = common.plan_len),
            deadline: deadline_in(start.remaining_us),
            waves: HashMap::new(),
            unpublished: VecDeque::new(),
            encoded: None,
            keyed: None,
            halted: false,
            delay_reported: false,
            digest,
            common,
            key,
            dir,
        };
        self.keys.insert(key, id);
        self.tags.extend(run.common.mailboxes.as_ref().map(|mailboxes| (mailboxes.tag, id)));
        self.runs.insert(id, run);
        Ok(())
    }

    fn admit(&self, key: Key, start: &Start, common: &Common) -> Result<Option<QueryDir>> {
        if self.draining {
            return Err(error!(
                Busy,
                "the writer is draining before it exits; try again when it is back"
            ));
        }
        let segment = &self.writer.attachment.segment;
        segment.check_unused(key)?;
        start.group.map(|group| segment.check_unused(key.for_group(group))).transpose()?;
        if self.keys.contains_key(&key) {
            return Err(error!(
                AlreadyExists,
                "duplicate key: {key} is running already; choose a new query or round"
            ));
        }
        let Some(mailboxes) = &common.mailboxes else { return Ok(None) };
        let no_spool = || {
            error!(InvalidInput, "the query needs mailboxes; give the writer a mailbox directory")
        };
        self.spool.as_ref().ok_or_else(no_spool)?.query(mailboxes.tag).map(Some)
    }

    pub(super) fn advance_waiting(&mut self) {
        for id in std::mem::take(&mut self.waiting) {
            if !self.advance(id, false) {
                self.waiting.push_back(id);
            }
        }
    }

    /// Publishes what it can. Returns whether the run has nothing left to wait for.
    fn advance(&mut self, id: RunId, plan_follows: bool) -> bool {
        let error = loop {
            if self.runs.get(&id).is_none_or(|run| run.unpublished.is_empty()) {
                return true;
            }
            let plan = self.obtain_plan(id, plan_follows);
            match plan.and_then(|plan| plan.map(|plan| self.publish(id, plan)).transpose()) {
                Ok(published) => {
                    self.report_delay(id, None);
                    if published.is_none() {
                        return false;
                    }
                }
                Err(error) => break error,
            }
        };
        let Some(run) = self.runs.get_mut(&id) else { return true };
        match error.kind() {
            ErrorKind::TimedOut => {}
            // Someone cancelled the plan's entry under us, so it has to come again.
            ErrorKind::NotFound => {
                let digest = run.digest;
                self.evict(digest);
            }
            ErrorKind::Full if run.common.wait_for_space => self.report_delay(id, Some(&error)),
            kind => {
                if kind == ErrorKind::Full {
                    self.writer.count_refusal();
                }
                self.fail(id, &error);
                return true;
            }
        }
        self.must_retry = true;
        false
    }

    /// Tells the coordinator when a wait for room begins, and when it is over.
    fn report_delay(&mut self, id: RunId, lack: Option<&Error>) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        if std::mem::replace(&mut run.delay_reported, lack.is_some()) != lack.is_some() {
            let delay = Some(lack.map(Error::to_string).unwrap_or_default());
            self.send(id.0, Body::Report(Report { query: id.1, delay, ..Report::default() }));
        }
    }

    /// Publishes the run's oldest unpublished round.
    fn publish(&mut self, id: RunId, plan: EntryRef) -> Result<()> {
        let Some(run) = self.runs.get_mut(&id) else { return Ok(()) };
        let Some(start) = run.unpublished.front() else { return Ok(()) };
        if start.group.is_none() && start.readers.is_none() {
            run.unpublished.pop_front();
            return Ok(());
        }
        if start.tasks.len() > self.slots {
            return Err(error!(
                InvalidInput,
                "{} tasks start together on this host, but its store has slots for {}; place fewer, \
                 or create it with more slots",
                start.tasks.len(),
                self.slots
            ));
        }
        let round = run.encoded.take().unwrap_or_else(|| run.encode(start));
        let request = Request::new(round.key, round.bytes.len(), Tag::ROUND, &round.keep);
        let reserved = self.reserve(&mut Request { plan: Some(plan), ..request });

        let Some(run) = self.runs.get_mut(&id) else { return Ok(()) };
        let mut reservation = match reserved {
            Ok(reservation) => reservation,
            Err(error) => {
                run.encoded = Some(round);
                return Err(error);
            }
        };
        reservation.append(&round.bytes)?;
        let entry = reservation.commit_entry()?;
        let Some(start) = run.unpublished.pop_front() else { return Ok(()) };
        tracing::debug!(parent: &run.span, group = start.group, tasks = start.tasks.len(), "published");
        if let Some(group) = start.group {
            return self.start_tasks(id, group, entry, &start.tasks);
        }
        run.keyed = Some((entry, round.keep.is_lease()));
        self.send(id.0, Body::Report(Report { query: id.1, is_last: true, ..Report::default() }));
        Ok(())
    }

    pub(super) fn fail(&mut self, id: RunId, error: &Error) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        tracing::warn!(parent: &run.span, %error, "failed");
        run.halt();
        self.report_problem(id, error);
    }

    fn report_problem(&mut self, (peer, query): RunId, error: &Error) {
        self.send(
            peer,
            Body::Report(Report { query, problem: Some(error.into()), ..Report::default() }),
        );
    }

    pub(super) fn stop(&mut self, id: RunId, how: How, reason: &str) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        tracing::debug!(parent: &run.span, ?how, reason, "stopping");
        let (key, keyed, unpublished) = (run.key, run.keyed, run.halt());
        let cause = match how {
            How::Cancel => Some(Cause::Cancelled),
            How::Fail => Some(Cause::Failed),
            How::Finish => Some(Cause::Finished),
            How::Release => None,
        };
        // The reason comes first, so that a worker finds it when it sees the flag. If a local
        // writer has taken the key meanwhile, its entry is not ours to cancel.
        if let Some(cause) = cause
            .filter(|_| keyed.is_some() || self.writer.attachment.segment.check_unused(key).is_ok())
        {
            self.chore(Chore::Verdict(key, cause, reason.into()));
        }
        self.stop_tasks(id, how == How::Finish);
        if how == How::Finish {
            self.report_delay(id, None);
            return unpublished.iter().for_each(|start| self.skip(id, start));
        }

        let Some(run) = self.runs.remove(&id) else { return };
        let leased = keyed.filter(|(_, is_leased)| *is_leased).map(|(entry, _)| entry);
        for entry in run.waves.values().map(Wave::entry).chain(leased) {
            self.writer.attachment.segment.close_if_open(entry, Cause::LeaseEnded);
        }
        self.keys.remove(&key);
        if let Some(mailboxes) = &run.common.mailboxes {
            self.tags.remove(&mailboxes.tag);
        }
        self.unuse_plan(run.digest);
    }

    /// The sender has stopped its own queries, but the session may be another coordinator's.
    pub(super) fn end_session(&mut self, (origin, session): (u64, u64), reason: String) {
        let running = self.keys.iter().filter(|(key, _)| key.in_session(origin, session));
        for id in running.map(|(_, id)| *id).collect::<Vec<_>>() {
            self.fail(id, &error!(Cancelled, "{reason}"));
            self.stop(id, How::Cancel, &reason);
        }
        self.chore(Chore::EndSession((origin, session), reason));
    }

    pub(super) fn on_renew(&mut self, peer: Peer, renew: Renew) {
        if let Some(run) = self.runs.get_mut(&(peer, renew.query)) {
            run.deadline = deadline_in(renew.remaining_us);
        }
    }

    /// Ends the runs that are past their deadlines, in case their coordinators cannot, and reports
    /// those whose keys someone on this host has cancelled.
    pub(super) fn inspect_runs(&mut self) {
        let segment = &self.writer.attachment.segment;
        let trouble = |(id, run): (&RunId, &Run)| match run.deadline.remaining() {
            Some(Duration::ZERO) => {
                Some((*id, error!(TimedOut, "the deadline of {} passed", run.key)))
            }
            _ if run.halted => None,
            _ => Some((*id, segment.verdict(run.key)?)),
        };
        for (id, error) in self.runs.iter().filter_map(trouble).collect::<Vec<_>>() {
            let reason = match error.kind() {
                ErrorKind::TimedOut => "its deadline passed",
                _ => "its key was cancelled on this host",
            };
            self.fail(id, &error);
            self.stop(id, How::Cancel, reason);
        }
    }

    pub(super) fn chore(&mut self, chore: Chore) {
        self.chores.push_back(chore);
        if self.chores.len() == 1 {
            self.do_chores();
        }
    }

    pub(super) fn do_chores(&mut self) {
        while let Some(chore) = self.chores.front() {
            let done = match chore {
                Chore::Verdict(key, cause, reason) => {
                    self.writer.condemn(*key, *cause, reason, LOCK_PATIENCE.into())
                }
                Chore::EndSession((origin, session), reason) => {
                    self.writer.end_session(*origin, *session, reason, LOCK_PATIENCE)
                }
            };
            match done {
                Err(error) if error.kind() == ErrorKind::TimedOut => return self.must_retry = true,
                // With no entry free for a tombstone, late readers time out instead.
                Err(error) => tracing::warn!(%error, "cannot record a cancel"),
                Ok(()) => {}
            }
            self.chores.pop_front();
        }
    }

    /// The directory of the open query whose ticket this is.
    #[cfg(feature = "net")]
    pub(crate) fn mailbox_dir(&self, tag: u64) -> Option<&std::path::Path> {
        Some(self.runs.get(self.tags.get(&tag)?)?.dir.as_ref()?.path())
    }
}

fn keep(readers: Readers) -> Keep {
    let keep = match readers {
        Readers { leased: true, .. } => Keep::lease(),
        Readers { claims: 0, .. } => Keep::named(readers.names),
        Readers { claims, .. } => Keep::claims(claims),
    };
    match readers.ttl_us {
        Some(ttl) => keep.ttl(Duration::from_micros(ttl)),
        None => keep,
    }
}
