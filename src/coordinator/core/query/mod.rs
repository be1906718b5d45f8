//! A query from its launch to its end.
//!
//! ```text
//!              finish           all ended                 waited for
//! Running ──┬─────────▶ Finishing ───────▶ Succeeded ───────────────────▶ (gone)
//!           ├── all ended ─────────────────────▲
//!           └── a consequence ─▶ Failing ── its cause, or the grace ends ─▶ Failed
//! ```
//!
//! A failure, a cancel or the deadline takes it to `Failed` at once from any phase in which hosts
//! still have it. After a success they have it only if it has keyed readers, which can be cancelled
//! until the query is waited for.
//!
//! Its parts own their fields, and know nothing of its phases:
//!
//! | Part | Owns |
//! | --- | --- |
//! | `schedule` | The tasks and the barriers |
//! | `wiring`, `reading` | The materialized edges, and the lists that tell consumers of them |
//! | `pools`, `dealer` | Which host gets each task of a pool |
//! | `contents` | The plan and the broadcasts, and which hosts need each |
//! | `hosts`, `messages` | What each host has been told |
//!
//! `shape` checks a round and `launch` makes a query of it. `starting` picks its next tasks,
//! `sending` tells the hosts, and `reports` deals with what comes back. This file has the state, and
//! what the engine asks of it.

mod contents;
mod dealer;
mod hosts;
mod launch;
mod messages;
mod pools;
mod reading;
mod reports;
mod schedule;
mod selections;
mod sending;
mod shape;
mod starting;
mod wiring;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::time::Instant;

use bytes::Bytes;

use super::cluster::Cluster;
use crate::coordinator::host::Host;
use crate::coordinator::outcomes::{Outcome, Outcomes};
use crate::coordinator::progress::{StageProgress, TaskEvent};
use crate::error::error;
use crate::mailbox::Locations;
use crate::wire::message::{Blob, StopMode};
use crate::{Broadcast, Error, ErrorKind, Key, Plan, Result, StageId};
use hosts::Hosts;
pub(super) use hosts::brief;
pub(crate) use launch::crowded_hosts;
pub(super) use launch::{launch, round_key};
use messages::Routed;
use pools::Pools;
use schedule::Schedule;
use wiring::{Outputs, Wiring};

#[derive(Debug)]
enum QueryPhase {
    Running,
    /// It needs no more rows. Tasks may end without running.
    Finishing,
    /// A task has failed because of something else. That is the error unless its cause comes in time.
    Failing {
        provisional_error: Error,
        until: Instant,
    },
    Succeeded,
    Failed(Error),
}

/// What every task of a query can read, for those that run in the coordinator.
#[derive(Clone, Debug, Default)]
pub(crate) struct RoundContent {
    pub(crate) params: Blob,
    pub(crate) context: Blob,
    pub(crate) widths: Vec<u32>,
}

/// A task for the coordinator's own process.
pub(crate) struct LocalWork {
    pub(crate) task: usize,
    pub(crate) stage: StageId,
    pub(crate) index: u32,
    pub(crate) plan: Plan,
    pub(crate) broadcasts: Vec<Broadcast>,
    pub(crate) round: RoundContent,
    pub(crate) task_params: Blob,
    /// With the task's encoded `Inputs`, and the encoded `PieceList`s that it shares.
    pub(crate) mailboxes: Option<(Locations, Bytes, Vec<Bytes>)>,
}

/// What waiters can see of a query. They are woken when it changes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Milestones {
    pub(super) has_ended: bool,
    pub(super) is_published: bool,
    ready_locals: usize,
    pub(super) locals_left: usize,
    /// When it next has something to do that no message will prompt.
    pub(super) timer: Option<Instant>,
}

#[derive(Debug)]
pub(super) struct QueryState {
    pub(super) key: Key,
    phase: QueryPhase,
    deadline: Option<Instant>,
    span: tracing::Span,

    /// `None` once hosts have nothing of it any more.
    hosts: Option<Hosts>,
    schedule: Schedule,
    /// `None` if it has no mailboxes.
    wiring: Option<Wiring>,
    pools: Pools,

    content: RoundContent,
    task_params: HashMap<(StageId, u32), Blob>,
    worker_sets: Vec<Vec<u32>>,
    queues: bool,
    has_attempts: bool,

    /// Tasks that go out at the end of this call.
    routed: Vec<Routed>,
    /// Tasks in the coordinator that have not been handed over, and those of them that may run.
    locals_left: usize,
    ready_locals: VecDeque<usize>,
    /// The hosts with keyed readers, and those of them that have not published yet.
    keyed: BTreeSet<Host>,
    unpublished: BTreeSet<Host>,

    /// Where each task has failed, or has lost its output.
    failures: BTreeMap<usize, Vec<(Host, Option<u32>)>>,
    /// The beginnings of long outcome records, by task.
    partial_records: BTreeMap<usize, Vec<u8>>,
    /// The outputs of tasks that stream, by group, until all of that group have succeeded.
    unconfirmed: BTreeMap<usize, Vec<Outputs>>,
    /// Tasks whose outcomes the engine can take, and those that may yet have to run again.
    takeable: VecDeque<usize>,
    provisional: Vec<usize>,
    is_hurried: bool,
    /// What holds it up on each host, to be quoted if the deadline passes.
    lacks_room: BTreeMap<Host, Error>,
    lacks_worker: BTreeMap<Host, Error>,
}

impl QueryState {
    pub(super) fn milestones(&self) -> Milestones {
        let grace = match self.phase {
            QueryPhase::Failing { until, .. } => Some(until),
            _ => None,
        };
        let timers = [self.deadline, grace, self.pools.review_at()];

        Milestones {
            has_ended: self.has_ended(),
            is_published: self.unpublished.is_empty(),
            ready_locals: self.ready_locals.len(),
            locals_left: self.locals_left,
            timer: timers
                .into_iter()
                .flatten()
                .min()
                .filter(|_| self.is_open()),
        }
    }

    pub(super) fn is_open(&self) -> bool {
        self.hosts.is_some()
    }

    pub(super) fn has_ended(&self) -> bool {
        matches!(self.phase, QueryPhase::Succeeded | QueryPhase::Failed(_))
    }

    pub(super) fn has_keyed_readers(&self) -> bool {
        !self.keyed.is_empty()
    }

    /// Whether it is open, and its round names `host`.
    pub(super) fn names(&self, host: Host) -> bool {
        self.hosts
            .as_ref()
            .is_some_and(|hosts| hosts.get(host).is_some())
    }

    /// Whether it has been sent to `host`, and has not ended there.
    pub(super) fn is_open_on(&self, host: Host) -> bool {
        let contact = self.hosts.as_ref().and_then(|hosts| hosts.get(host));
        contact.is_some_and(|contact| contact.is_open())
    }

    /// Whether it has anything on `host`, of its own or of an earlier round.
    #[cfg(feature = "net")]
    pub(super) fn uses(&self, cluster: &Cluster, host: Host) -> bool {
        let wiring = self.wiring.as_ref();
        self.is_open_on(host) || wiring.is_some_and(|it| it.reads_from(cluster, host))
    }

    pub(super) fn check_not_failed(&self) -> Result<()> {
        match &self.phase {
            QueryPhase::Failed(error) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// Whether a task in the coordinator should go on.
    pub(super) fn status(&self) -> Result<()> {
        match self.phase {
            QueryPhase::Finishing => Err(error!(Finished, "{} needs no more rows", self.key)),
            _ => self.check_not_failed(),
        }
    }

    pub(super) fn progress(&self) -> Vec<StageProgress> {
        self.schedule.progress()
    }

    pub(super) fn successes(&self) -> Vec<Outcome> {
        self.schedule.successes()
    }

    pub(super) fn has_events(&self) -> bool {
        self.schedule.has_events()
    }

    pub(super) fn next_event(&mut self) -> Option<TaskEvent> {
        self.schedule.next_event()
    }

    pub(super) fn has_outcomes(&self) -> bool {
        !self.takeable.is_empty()
    }

    /// The success that has waited longest for the engine.
    pub(super) fn next_outcome(&mut self, cluster: &mut Cluster) -> Option<Outcome> {
        // Until now, hosts have saved successes up for one report.
        if let Some(hosts) = &self.hosts
            && !std::mem::replace(&mut self.is_hurried, true)
        {
            hosts.hurry(cluster);
        }

        while let Some(task) = self.takeable.pop_front() {
            if let Some(outcome) = self.schedule.take_success(task) {
                return Some(outcome);
            }
        }
        None
    }

    /// The next task for the coordinator's own process whose turn has come.
    pub(super) fn take_local(&mut self, cluster: &Cluster) -> Result<Option<LocalWork>> {
        let (Some(&number), Some(hosts)) = (self.ready_locals.front(), &self.hosts) else {
            return Ok(None);
        };
        let task = &self.schedule.tasks[number];
        let Outcome { stage, index, .. } = task.outcome;

        let mut mailboxes = None;
        if let Some(wiring) = &mut self.wiring {
            let (inputs, lists) = wiring.inputs(cluster, task)?;
            let locations = Locations {
                ticket: 0,
                quota: wiring.quota,
                writer: 0,
                peer_timeout: cluster.settings.peer_timeout,
                dir: Default::default(),
            };
            let lists = lists.into_iter().map(|list| list.pieces).collect();
            mailboxes = Some((locations, inputs, lists));
        }
        let task_params = self.task_params.get(&(stage, index));
        let work = LocalWork {
            task: number,
            stage,
            index,
            plan: hosts.contents.plan.clone(),
            broadcasts: hosts.contents.by_stage.of(stage).cloned().collect(),
            round: self.content.clone(),
            task_params: task_params.cloned().unwrap_or_default(),
            mailboxes,
        };

        self.ready_locals.pop_front();
        self.locals_left -= 1;
        self.schedule.mark_running(number);
        Ok(Some(work))
    }

    pub(super) fn finish(&mut self, cluster: &mut Cluster) {
        let Some(hosts) = &mut self.hosts else {
            return;
        };
        match self.phase {
            QueryPhase::Running => self.phase = QueryPhase::Finishing,
            // Keyed readers that have not come yet are to be turned away.
            QueryPhase::Succeeded => return hosts.finish(cluster),
            _ => return,
        }

        hosts.finish(cluster);
        self.halt(cluster.now);
        self.advance(cluster);
    }

    pub(super) fn set_deadline(&mut self, cluster: &mut Cluster, deadline: Option<Instant>) {
        if let Some(hosts) = &self.hosts {
            self.deadline = deadline;
            hosts.renew(cluster, deadline);
        }
    }

    /// Ends an open query with `error`, which is also what its workers and readers are told.
    pub(super) fn abort(&mut self, cluster: &mut Cluster, error: Error) {
        if !self.is_open() {
            return;
        }
        tracing::info!(parent: &self.span, error = %error.redacted(), "ended");

        let mode = match error.kind() {
            ErrorKind::Cancelled | ErrorKind::TimedOut => StopMode::Cancel,
            _ => StopMode::Fail,
        };
        self.close(cluster, mode, &error.to_string());
        self.phase = QueryPhase::Failed(error);
    }

    /// The result of a query that [has ended](Self::has_ended).
    pub(super) fn into_result(mut self, cluster: &mut Cluster) -> Result<Outcomes> {
        self.check_not_failed()?;
        self.close(cluster, StopMode::Release, "");

        let (tasks, groups) = self.schedule.into_results();
        Ok(Outcomes {
            tasks,
            groups,
            edges: self.wiring.map(Wiring::into_sizes).unwrap_or_default(),
        })
    }

    fn close(&mut self, cluster: &mut Cluster, mode: StopMode, reason: &str) {
        let Some(hosts) = self.hosts.take() else {
            return;
        };
        hosts.close(cluster, mode, reason);

        self.unconfirmed.clear();
        self.partial_records.clear();
        if let Some(wiring) = &mut self.wiring {
            wiring.close(cluster);
        }
    }

    /// Sends nothing more, and lets the tasks that are out end.
    fn halt(&mut self, now: Instant) {
        self.routed.clear();
        for dealer in &mut self.pools.dealers {
            dealer.remove_undealt(|_| true);
        }
        for task in std::mem::take(&mut self.ready_locals) {
            self.schedule.take_back(task);
        }
        self.schedule.halt(now);

        // A task that streams may have been cut short by the peer that now ends early.
        self.unconfirmed.clear();
        if matches!(self.phase, QueryPhase::Finishing) {
            self.locals_left = 0;
        }
    }

    fn open(&self) -> &Hosts {
        self.hosts.as_ref().expect("the query is open")
    }
}
