//! A query from its first reports to its end.
//!
//! ```text
//!              finish           all ended                 waited for
//! Running ──┬─────────▶ Finishing ───────▶ Succeeded ───────────────────▶ (gone)
//!           ├── all ended ─────────────────────▲
//!           └── a consequence ─▶ Failing ── its cause, or the grace ends ─▶ Failed
//! ```
//!
//! A failure, a cancel, the deadline or a lost host takes it to `Failed` at once from any phase in
//! which hosts still have it. After a success they have it only if it has keyed readers, which can
//! be cancelled until the query is waited for.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use bytes::Bytes;
use prost::Message as _;

use super::contacts::Contacts;
use super::schedule::Schedule;
use super::shared::Shared;
use super::starts::{Start, TaskExtras, build_starts};
use super::wiring::Wiring;
use crate::coordinator::host::Host;
use crate::coordinator::outcomes::{Outcome, Outcomes};
use crate::coordinator::progress::TaskState;
use crate::coordinator::round::Place;
use crate::error::error;
use crate::mailbox::Locations;
use crate::wire::frame::MAX_CONTROL_BYTES;
use crate::wire::message::{Blob, StopMode};
use crate::{Error, ErrorKind, Key, Plan, Result, StageId};

/// Room for the fields of a `Start` that are filled in as it is sent.
const START_MARGIN: usize = 1024;

#[derive(Debug)]
pub(super) enum Phase {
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
    pub(crate) round: RoundContent,
    pub(crate) task_params: Blob,
    /// With the task's encoded `Inputs`, and the encoded `PieceList`s that it shares.
    pub(crate) mailboxes: Option<(Locations, Bytes, Vec<Bytes>)>,
}

#[derive(Debug)]
pub(super) struct QueryState {
    pub(super) key: Key,
    pub(super) phase: Phase,
    /// `None` once hosts have nothing of it any more.
    pub(super) contacts: Option<Contacts>,
    pub(super) schedule: Schedule,
    pub(super) wiring: Option<Wiring>,
    pub(super) extras: TaskExtras,
    pub(super) content: RoundContent,
    pub(super) attempts: u32,
    pub(super) deadline: Option<Instant>,
    /// The hosts with keyed readers, and those of them that have not published yet.
    pub(super) keyed: BTreeSet<Host>,
    pub(super) unpublished: BTreeSet<Host>,
    /// Tasks in the coordinator that have not been handed over, and those of them that may run.
    pub(super) locals_left: usize,
    pub(super) ready_locals: VecDeque<usize>,
    /// What holds it up on each host, to be quoted if the deadline passes.
    pub(super) lacks: BTreeMap<Host, String>,
    pub(super) absences: BTreeMap<Host, Error>,
    pub(super) span: tracing::Span,
}

impl QueryState {
    pub(super) fn is_open(&self) -> bool {
        self.contacts.is_some()
    }

    pub(super) fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Succeeded | Phase::Failed(_))
    }

    pub(super) fn check_not_failed(&self) -> Result<()> {
        match &self.phase {
            Phase::Failed(error) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// When it ends unless something else happens.
    pub(super) fn timer(&self) -> Option<Instant> {
        match self.phase {
            _ if !self.is_open() => None,
            Phase::Failing { until, .. } => Some(self.deadline.map_or(until, |it| it.min(until))),
            _ => self.deadline,
        }
    }

    /// Whether it can no longer succeed if `host` is lost.
    pub(super) fn depends_on(&self, shared: &Shared, host: Host) -> bool {
        let mut outstanding = self.schedule.outstanding();
        let wiring = self.wiring.as_ref();

        self.keyed.contains(&host)
            || outstanding.any(|task| task.outcome.host == Some(host))
            || wiring.is_some_and(|it| it.has_inputs_on(shared, &self.schedule, host))
    }

    /// The `Start`s of every group that has become ready. Nothing is sent yet.
    pub(super) fn prepare_ready(&mut self, shared: &mut Shared) -> Result<Vec<(Host, Start)>> {
        let mut starts = Vec::new();
        for number in self.schedule.start_ready(shared.now) {
            tracing::debug!(parent: &self.span, group = number, "starting");
            let group = &self.schedule.groups[number];
            let tasks = group.tasks.clone();

            for task in tasks.clone() {
                if self.schedule.tasks[task].place == Place::Coordinator {
                    self.schedule.set_state(task, TaskState::Queued);
                    self.ready_locals.push_back(task);
                }
            }

            let built = self.build(shared, tasks)?;
            if starts.is_empty() {
                starts = built;
            } else {
                starts.extend(built);
            }
        }
        Ok(starts)
    }

    pub(super) fn build(
        &mut self,
        shared: &mut Shared,
        tasks: impl IntoIterator<Item = usize>,
    ) -> Result<Vec<(Host, Start)>> {
        let wiring = self.wiring.as_ref();
        let starts = build_starts(shared, &mut self.schedule, wiring, &self.extras, tasks)?;

        let common_len = self.contacts.as_ref().map_or(0, |it| it.common.len());
        for (_, start) in &starts {
            check_message_len(start.tasks.encoded_len() + common_len)?;
        }
        Ok(starts)
    }

    pub(super) fn send(&self, shared: &mut Shared, starts: Vec<(Host, Start)>) {
        let contacts = self
            .contacts
            .as_ref()
            .expect("only an open query starts tasks");
        for (host, start) in starts {
            contacts.send(shared, host, start);
        }
    }

    /// Acts on the tasks that have ended: frees their inputs, starts what follows, or concludes.
    pub(super) fn advance(&mut self, shared: &mut Shared) {
        if self.has_ended() {
            return;
        }

        // Files go before the next groups start, which may need the room.
        self.release_consumed(shared);
        match self.prepare_ready(shared) {
            Ok(starts) => self.send(shared, starts),
            Err(error) => return self.abort(shared, error),
        }
        self.release_consumed(shared);

        if !self.schedule.is_complete() || !self.unpublished.is_empty() {
            return;
        }
        if let Phase::Failing {
            provisional_error, ..
        } = &self.phase
        {
            return self.abort(shared, provisional_error.clone());
        }

        tracing::debug!(parent: &self.span, "succeeded");
        self.phase = Phase::Succeeded;
        if self.keyed.is_empty() {
            self.close(shared, StopMode::Release, "");
        }
    }

    fn release_consumed(&mut self, shared: &mut Shared) {
        for group in self.schedule.take_completed() {
            if let Some(wiring) = &mut self.wiring {
                wiring.on_consumed(shared, &self.schedule.groups[group].stages);
            }
        }
    }

    /// The next task for the coordinator's own process whose turn has come.
    pub(super) fn take_local(&mut self, shared: &mut Shared) -> Result<Option<LocalWork>> {
        let (Some(&task), Some(contacts)) = (self.ready_locals.front(), &self.contacts) else {
            return Ok(None);
        };
        let outcome = &self.schedule.tasks[task].outcome;
        let Outcome { stage, index, .. } = *outcome;

        let mailboxes = match &self.wiring {
            Some(wiring) => Some((
                wiring.local_locations(),
                wiring.inputs(shared, outcome)?,
                Vec::new(),
            )),
            None => None,
        };
        let work = LocalWork {
            task,
            stage,
            index,
            plan: contacts.plan.plan.clone(),
            round: self.content.clone(),
            task_params: self
                .extras
                .params
                .get(&(stage, index))
                .cloned()
                .unwrap_or_default(),
            mailboxes,
        };

        self.ready_locals.pop_front();
        self.locals_left -= 1;
        self.schedule.set_state(task, TaskState::Running);
        Ok(Some(work))
    }

    pub(super) fn finish(&mut self, shared: &mut Shared) {
        let Some(contacts) = &self.contacts else {
            return;
        };
        match self.phase {
            Phase::Running => self.phase = Phase::Finishing,
            // Keyed readers that have not come yet are to be turned away.
            Phase::Succeeded => return contacts.finish(shared),
            Phase::Finishing | Phase::Failing { .. } | Phase::Failed(_) => return,
        }
        contacts.finish(shared);

        self.schedule.halt();
        self.locals_left = 0;
        for task in std::mem::take(&mut self.ready_locals) {
            self.schedule.end_task(task, shared.now);
        }
        self.advance(shared);
    }

    pub(super) fn set_deadline(&mut self, shared: &mut Shared, deadline: Option<Instant>) {
        if let Some(contacts) = &self.contacts {
            self.deadline = deadline;
            contacts.renew(shared, deadline);
        }
    }

    /// Ends an open query with `error`, which is also what its workers and readers are told.
    pub(super) fn abort(&mut self, shared: &mut Shared, error: Error) {
        if !self.is_open() {
            return;
        }
        tracing::info!(parent: &self.span, error = %error.redacted(), "ended");

        let mode = match error.kind() {
            ErrorKind::Cancelled | ErrorKind::TimedOut => StopMode::Cancel,
            _ => StopMode::Fail,
        };
        self.close(shared, mode, &error.to_string());
        self.phase = Phase::Failed(error);
    }

    fn close(&mut self, shared: &mut Shared, mode: StopMode, reason: &str) {
        if let Some(contacts) = self.contacts.take() {
            contacts.close(shared, mode, reason);
        }
        if let Some(wiring) = &mut self.wiring {
            wiring.release_all(shared);
        }
    }

    /// The result of a query that [has ended](Self::has_ended).
    pub(super) fn into_result(mut self, shared: &mut Shared) -> Result<Outcomes> {
        self.check_not_failed()?;
        self.close(shared, StopMode::Release, "");

        let mut edges = self.wiring.map(|wiring| wiring.sizes).unwrap_or_default();
        edges.sort_by_key(|edge| (edge.from, edge.to));
        let (tasks, groups) = self.schedule.into_results();
        Ok(Outcomes {
            tasks,
            groups,
            edges,
        })
    }
}

pub(super) fn check_message_len(len: usize) -> Result<()> {
    if len + START_MARGIN > MAX_CONTROL_BYTES {
        return Err(error!(
            TooLarge,
            "one host's share of the round is {len} bytes, over the limit of {MAX_CONTROL_BYTES}; \
             move what is large from parameters or task parameters into the plan"
        ));
    }
    Ok(())
}
