//! A query as one host sees it, and the reports that it owes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Instant;

use bytes::Bytes;

use super::ids::{TaskRef, Turn};
use crate::Key;
use crate::mailbox::Locations;
use crate::plan::{Digest, SharedSections};
use crate::store::EntryRef;
use crate::wire::message::{Common, Ended, PlanSource, Started, TaskEnding};
use crate::worker::Ending;

/// Successes wait for the rest of their part, until the next tick or this many bytes.
const REPORT_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// More `Start`s may come.
    Open,
    /// Its final `Start` has come, so it can be released when its tasks have ended.
    Final,
    /// It has been told to finish, or has reported a failure. It starts nothing more.
    Halted,
}

/// The round of the keyed readers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KeyedRound {
    pub(crate) entry: EntryRef,
    pub(crate) is_leased: bool,
}

#[derive(Debug)]
pub(crate) struct HostQuery {
    pub(crate) key: Key,
    pub(crate) digest: Digest,
    pub(crate) common: Common,
    pub(crate) phase: Phase,
    pub(crate) deadline: Option<Instant>,
    /// Another writer to get the plan from. It has one chance.
    pub(crate) plan_source: Option<Box<PlanSource>>,
    /// Its encoded `Locations`, or nothing if it has no mailboxes.
    pub(crate) locations: Bytes,
    pub(crate) dir: Option<PathBuf>,
    pub(crate) ticket: u64,
    /// The inputs that its tasks share, by id.
    pub(crate) lists: BTreeMap<u32, Bytes>,
    pub(crate) batches: BTreeSet<Turn>,
    pub(crate) first_turn: Option<Turn>,
    /// The `Start`s that have tasks outstanding.
    pub(crate) parts: BTreeMap<u32, Part>,
    pub(crate) keyed: Option<KeyedRound>,
    /// How many rounds of tasks it has published. Each has a key of its own.
    pub(crate) rounds_published: u32,
    /// Whether the coordinator has been told that it waits for room.
    pub(crate) is_delay_reported: bool,
    /// A task whose workers are all absent, and since when.
    pub(crate) absence: Option<(TaskRef, Instant)>,
    pub(crate) span: tracing::Span,
}

impl HostQuery {
    pub(crate) fn new(common: Common, digest: Digest, deadline: Option<Instant>) -> Self {
        let key = common.key.get();
        Self {
            span: tracing::info_span!("query", %key, plan_bytes = common.plan_len),
            key,
            digest,
            common,
            phase: Phase::Open,
            deadline,
            plan_source: None,
            locations: Bytes::new(),
            dir: None,
            ticket: 0,
            lists: BTreeMap::new(),
            batches: BTreeSet::new(),
            first_turn: None,
            parts: BTreeMap::new(),
            keyed: None,
            rounds_published: 0,
            is_delay_reported: false,
            absence: None,
        }
    }

    /// Whether it waits for busy workers or for room, rather than failing.
    pub(crate) fn may_wait(&self) -> bool {
        self.common.queue || self.common.wait_for_space
    }

    /// Whether each success is reported at once.
    pub(crate) fn reports_eagerly(&self) -> bool {
        self.common.is_eager
    }

    pub(crate) fn ticket(&self) -> Option<u64> {
        self.common.mailboxes.as_ref().map(|_| self.ticket)
    }

    /// Tells later batches where the mailboxes are.
    pub(crate) fn locate(&mut self, writer: u64) {
        let (Some(mailboxes), Some(dir)) = (&self.common.mailboxes, &self.dir) else {
            return;
        };
        let locations = Locations {
            ticket: self.ticket,
            quota: mailboxes.quota,
            writer,
            peer_timeout: std::time::Duration::from_millis(mailboxes.peer_timeout_ms),
            dir: dir.clone(),
        };
        self.locations = locations.encode().into();
    }

    pub(crate) fn shared_sections<'a>(&'a self, locations: &'a [u8]) -> SharedSections<'a> {
        SharedSections {
            params: self.common.params.get(),
            context: self.common.context.get(),
            widths: &self.common.widths,
            mailboxes: locations,
        }
    }
}

/// The tasks of one `Start`, and the news of them that has not been sent.
#[derive(Debug, Default)]
pub(crate) struct Part {
    outstanding: usize,
    endings: Vec<TaskEnding>,
    ending_bytes: usize,
    started: Vec<u32>,
}

impl Part {
    pub(crate) fn new(tasks: usize) -> Self {
        Self {
            outstanding: tasks,
            ..Self::default()
        }
    }

    pub(crate) fn outstanding(&self) -> usize {
        self.outstanding
    }

    pub(crate) fn has_news(&self) -> bool {
        !self.endings.is_empty() || !self.started.is_empty()
    }

    pub(crate) fn add_started(&mut self, position: u32, worker: u32) {
        self.started.extend([position, worker]);
    }

    /// Returns whether a report is due now.
    pub(crate) fn add_ending(&mut self, ending: TaskEnding) -> bool {
        let is_failure = Ending::is_failure(&ending.record);
        self.outstanding -= 1;
        self.ending_bytes += ending.record.len();
        self.endings.push(ending);

        is_failure || self.outstanding == 0 || self.ending_bytes >= REPORT_BYTES
    }

    pub(crate) fn take_reports(&mut self, query: u64) -> (Started, Ended) {
        self.ending_bytes = 0;
        let tasks = std::mem::take(&mut self.started);
        let ended = Ended {
            query,
            endings: std::mem::take(&mut self.endings),
            is_released: false,
        };
        (Started { query, tasks }, ended)
    }
}
