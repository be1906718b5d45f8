//! A query as one host sees it: its rounds wait for the plan and for room, and are then published.
//!
//! Keyed readers get an entry under the round's key, and each group's tasks get one of their own.
//! A cancel's reason always goes under the round's key, where both kinds look for it.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use super::tasks::Part;
use super::{Peer, Service};
use crate::error::error;
use crate::plan::{Buffer, Tag, TaskView, encode_round};
use crate::store::{EntryRef, Request};
use crate::wire::message::{Blob, Body, Common, Readers, Report, Start, deadline_in};
use crate::wire::wire_plan::Digest;
use crate::{Deadline, Error, ErrorKind, Keep, Key, Result, StageId};

/// The coordinator's connection, and its number for the query.
pub(super) type QueryId = (Peer, u64);

pub(super) struct Query {
    pub(super) digest: Digest,
    pub(super) common: Common,
    /// The published groups that have tasks outstanding.
    pub(super) parts: HashMap<u32, Part>,
    pub(super) key: Key,
    pub(super) deadline: Deadline,
    unpublished: VecDeque<Start>,
    /// The first of those, kept from a try that had to wait.
    encoded: Option<EncodedRound>,
    /// The keyed readers' entry, and whether it is leased.
    pub(super) keyed: Option<(EntryRef, bool)>,
    dir: Option<std::path::PathBuf>,
    /// It has been told to finish or has reported a failure, so it publishes nothing more.
    pub(super) halted: bool,
    delay_reported: bool,
    pub(super) span: tracing::Span,
}

struct EncodedRound {
    key: Key,
    keep: Keep,
    bytes: Buffer,
}

impl Query {
    fn encode(&self, start: &Start) -> Result<EncodedRound> {
        let common = &self.common;
        let locations = common.mailboxes.clone().zip(self.dir.as_ref());
        let locations =
            locations.map(|(mailboxes, dir)| mailboxes.locate(start.host, dir.clone()).encode());
        let tasks = start.tasks.iter().map(|task| TaskView {
            stage: StageId(task.stage),
            index: task.index,
            bytes: task.bytes.as_ref().map(Blob::get).unwrap_or_default(),
            inputs: &task.inputs,
            attempt: 0,
            format: crate::plan::MailboxFormat::V1,
            sources: &[],
        });
        let shared = crate::plan::SharedSections {
            params: common.params.get(),
            context: common.context.get(),
            widths: &common.widths,
            mailboxes: &locations.unwrap_or_default(),
        };
        let bytes = encode_round(shared, &tasks.collect::<Vec<_>>())?;
        let (key, keep) = match start.group {
            Some(group) => (
                self.key.for_group(group),
                Keep::tasks(start.tasks.len() as u32),
            ),
            None => (self.key, keep(start.readers.clone().unwrap_or_default())),
        };
        Ok(EncodedRound { key, keep, bytes })
    }

    /// Makes it publish nothing more, and returns what it had not published yet.
    pub(super) fn halt(&mut self) -> VecDeque<Start> {
        (self.halted, self.encoded) = (true, None);
        std::mem::take(&mut self.unpublished)
    }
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
            if self.queries.contains_key(&id) {
                return Err(error!(Protocol, "the peer began one query twice"));
            }
            self.begin(id, &start, common)?;
        }
        // If it is not here, the query has been refused or has ended.
        let Some(query) = self.queries.get_mut(&id).filter(|query| !query.halted) else {
            return Ok(());
        };
        query.unpublished.push_back(start);
        if query.unpublished.len() == 1 {
            // Workers whose cancelled tasks have just ended must not count as busy.
            self.collect_outcomes();
            if !self.advance(id, follows) {
                self.waiting.push_back(id);
            }
        }
        Ok(())
    }

    fn begin(&mut self, id: QueryId, start: &Start, common: Common) -> Result<()> {
        let (key, digest) = (common.key.get(), self.use_plan(id.0, &common)?);
        // A query that is refused here leaves no record, so its `Stop` cannot touch the key's owner.
        let dir = match self.admit(key, start, &common) {
            Ok(dir) => dir,
            Err(error) => {
                self.unuse_plan(digest);
                self.report_problem(id, &error);
                return Ok(());
            }
        };
        let query = Query {
            span: tracing::info_span!("query", %key, plan_bytes = common.plan_len),
            deadline: deadline_in(start.remaining_us),
            parts: HashMap::new(),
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
        self.queries.insert(id, query);
        Ok(())
    }

    fn admit(
        &mut self,
        key: Key,
        start: &Start,
        common: &Common,
    ) -> Result<Option<std::path::PathBuf>> {
        if self.draining {
            return Err(error!(
                Busy,
                "the writer is draining before it exits; try again when it is back"
            ));
        }
        let segment = &self.writer;
        segment.check_unused(key)?;
        start
            .group
            .map(|group| segment.check_unused(key.for_group(group)))
            .transpose()?;
        if self.keys.contains_key(&key) {
            return Err(error!(
                AlreadyExists,
                "duplicate key: {key} is running already; choose a new query or round"
            ));
        }
        let Some(mailboxes) = &common.mailboxes else {
            return Ok(None);
        };
        let no_dir = || {
            error!(
                InvalidInput,
                "the query needs mailboxes; give the writer a mailbox directory"
            )
        };
        self.spool
            .as_mut()
            .ok_or_else(no_dir)?
            .create(mailboxes.ticket)
            .map(Some)
    }

    pub(super) fn advance_waiting(&mut self) {
        for id in std::mem::take(&mut self.waiting) {
            if !self.advance(id, false) {
                self.waiting.push_back(id);
            }
        }
    }

    /// Publishes what it can. Returns whether the query has nothing left to wait for.
    fn advance(&mut self, id: QueryId, plan_follows: bool) -> bool {
        let error = loop {
            if self
                .queries
                .get(&id)
                .is_none_or(|query| query.unpublished.is_empty())
            {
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
        let Some(query) = self.queries.get_mut(&id) else {
            return true;
        };
        match error.kind() {
            ErrorKind::TimedOut => {}
            // Someone cancelled the plan's entry under us, so it has to come again.
            ErrorKind::NotFound => {
                let digest = query.digest;
                self.evict(digest);
            }
            ErrorKind::Full if query.common.wait_for_space => self.report_delay(id, Some(&error)),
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
    pub(super) fn report_delay(&mut self, id: QueryId, lack: Option<&Error>) {
        let Some(query) = self.queries.get_mut(&id) else {
            return;
        };
        if std::mem::replace(&mut query.delay_reported, lack.is_some()) != lack.is_some() {
            let delay = Some(lack.map(Error::to_string).unwrap_or_default());
            self.send(
                id.0,
                Body::Report(Report {
                    query: id.1,
                    delay,
                    ..Report::default()
                }),
            );
        }
    }

    /// Publishes the query's oldest unpublished round.
    fn publish(&mut self, id: QueryId, plan: EntryRef) -> Result<()> {
        let Some(query) = self.queries.get_mut(&id) else {
            return Ok(());
        };
        let Some(start) = query.unpublished.front() else {
            return Ok(());
        };
        if start.group.is_none() && start.readers.is_none() {
            query.unpublished.pop_front();
            return Ok(());
        }
        let slots = self.writer.slot_count();
        if start.tasks.len() > slots {
            return Err(error!(
                InvalidInput,
                "{} tasks start together on this host, but its store has slots for {slots}; place fewer, \
                 or create it with more slots",
                start.tasks.len()
            ));
        }
        let round = query
            .encoded
            .take()
            .map_or_else(|| query.encode(start), Ok)?;
        let request = Request::new(round.key, round.bytes.len(), Tag::ROUND, &round.keep);
        let reserved = self.reserve(Request {
            plan: Some(plan),
            ..request
        });

        let Some(query) = self.queries.get_mut(&id) else {
            return Ok(());
        };
        let mut reservation = match reserved {
            Ok(reservation) => reservation,
            Err(error) => {
                query.encoded = Some(round);
                return Err(error);
            }
        };
        reservation.append(&round.bytes)?;
        let entry = self.writer.commit(reservation)?;
        let Some(start) = query.unpublished.pop_front() else {
            return Ok(());
        };
        tracing::debug!(parent: &query.span, group = start.group, tasks = start.tasks.len(), "published");
        if let Some(group) = start.group {
            // Workers that seem absent may have moved to a new store.
            let started = self.start_tasks(id, group, entry, &start.tasks);
            return started.or_else(|error| self.writer.look_for_removal().and(Err(error)));
        }
        // So may keyed readers, and nothing else would show it.
        self.writer.look_for_removal()?;
        query.keyed = Some((entry, round.keep.is_lease()));
        self.send(
            id.0,
            Body::Report(Report {
                query: id.1,
                is_last: true,
                ..Report::default()
            }),
        );
        Ok(())
    }

    /// The directory of the open query whose ticket this is.
    #[cfg(feature = "net")]
    pub(crate) fn mailbox_dir(&self, ticket: u64) -> Option<&std::path::Path> {
        self.spool.as_ref()?.dir(ticket)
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
