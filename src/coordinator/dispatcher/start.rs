//! Checking a round, and sending its groups as they become ready.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use bytes::Bytes;
use prost::Message as _;

use super::query::Query;
use super::{Dispatcher, QueryId, round_key};
use crate::coordinator::groups::Groups;
use crate::coordinator::round::{Host, Round};
use crate::coordinator::schedule::Schedule;
use crate::error::error;
use crate::mailbox::Handle;
use crate::wire::frame::MAX_CONTROL_BYTES;
use crate::wire::message::{self, Body, Common, Mailboxes, Message, Start, micros};
use crate::wire::wire_plan::WirePlan;
use crate::{Deadline, Edge, Keep, Result, StageId};

impl Dispatcher {
    pub(crate) fn dispatch(
        &mut self,
        plan: WirePlan,
        mut round: Round,
        deadline: Deadline,
    ) -> Result<QueryId> {
        self.stats.plans_hashed += u64::from(plan.hashed_now);
        if self.closed {
            return Err(error!(InvalidInput, "the coordinator has been closed"));
        }
        let key = round_key(round.key)?;
        let schedule = schedule(&plan, &mut round)?;
        schedule
            .hosts
            .iter()
            .chain(round.readers.keys())
            .try_for_each(|host| self.check_host(*host))?;
        let mailboxes = match schedule.has_mailboxes() {
            false => None,
            true => Some(Mailboxes {
                ticket: crate::sys::random()?,
                quota: round.mailbox_quota,
                addresses: schedule
                    .hosts
                    .iter()
                    .map(|host| self.hosts[host.index].name.clone())
                    .collect(),
            }),
        };
        let (id, plan_id) = (self.next_id(), self.plan_id(&plan));
        let common = Common {
            key,
            plan: plan_id,
            digest: plan.digest().into(),
            plan_len: plan.plan.size() as u64,
            params: round.params,
            context: round.context,
            widths: schedule.widths(),
            queue: round.queue,
            wait_for_space: round.wait_for_space
                || round.readers.values().any(|keep| keep.wait_for_space),
            mailboxes: mailboxes.clone(),
        };
        let span = tracing::info_span!("query", key = %round.key, plan_bytes = plan.plan.size());
        let query = Query {
            key: round.key,
            common: Message {
                body: None,
                common: Some(common),
            }
            .encode_to_vec()
            .into(),
            plan: Some(plan),
            plan_id,
            locals_left: schedule.groups.iter().map(|group| group.local.len()).sum(),
            schedule,
            mailboxes,
            task_params: round.task_params,
            keyed: round.readers.keys().copied().collect(),
            unpublished: round.readers.keys().copied().collect(),
            contacted: BTreeSet::new(),
            ready_locals: Default::default(),
            deadline,
            timer: None,
            delays: BTreeMap::new(),
            suspect: None,
            result: None,
            wakers: Vec::new(),
            span,
        };
        let keyed = round.readers.iter().map(|(host, keep)| {
            (
                *host,
                Start {
                    readers: Some(readers(keep)),
                    ..Start::default()
                },
            )
        });
        self.queries.insert(id, query);
        if let Err(error) = self.start_ready(id, keyed.collect()) {
            self.queries.remove(&id);
            return Err(error);
        }
        self.prepare_later_hosts(id);
        self.set_timer(id);
        Ok(id)
    }

    /// Gets the plan to the hosts of later groups while the first run, so that no barrier waits for it.
    fn prepare_later_hosts(&mut self, id: QueryId) {
        let Some(query) = self.queries.get(&id) else {
            return;
        };
        let later: Vec<_> = query
            .schedule
            .hosts
            .iter()
            .filter(|host| !query.contacted.contains(host))
            .copied()
            .collect();
        later
            .into_iter()
            .for_each(|host| self.send_start(id, host, Start::default()));
    }

    /// Sends `starts`, and those of every group that has become ready. After an error nothing has
    /// been sent.
    pub(super) fn start_ready(
        &mut self,
        id: QueryId,
        mut starts: Vec<(Host, Start)>,
    ) -> Result<()> {
        let Some(query) = self.queries.get_mut(&id) else {
            return Ok(());
        };
        for number in query.schedule.start_ready()? {
            tracing::debug!(parent: &query.span, group = number, "starting");
            let group = &query.schedule.groups[number];
            if !group.local.is_empty() {
                query.ready_locals.extend(&group.local);
                self.wakers.append(&mut query.wakers);
            }
            for (host, part) in &group.parts {
                let task = |task: &usize| {
                    let task = &query.schedule.tasks[*task];
                    let crate::Outcome {
                        stage,
                        index,
                        worker,
                        ..
                    } = task.outcome;
                    message::Task {
                        stage: stage.0,
                        index,
                        // Only a task in the coordinator has none.
                        worker: worker.unwrap_or_default(),
                        bytes: query.task_params.remove(&(stage, index)),
                        inputs: Handle::encode_all(&task.inputs),
                    }
                };
                let tasks = part.tasks.iter().map(task).collect();
                starts.push((
                    *host,
                    Start {
                        group: Some(number as u32),
                        tasks,
                        ..Start::default()
                    },
                ));
            }
        }
        // The margin covers the fields that `send_start` fills in.
        let size = starts
            .iter()
            .map(|(_, start)| start.encoded_len() + query.common.len() + 64)
            .max();
        if let Some(size) = size.filter(|size| *size > MAX_CONTROL_BYTES) {
            return Err(error!(
                TooLarge,
                "one host's share of the round is {size} bytes, over the limit of {MAX_CONTROL_BYTES}; \
                 move what is large from parameters or task parameters into the plan"
            ));
        }
        starts
            .into_iter()
            .for_each(|(host, start)| self.send_start(id, host, start));
        Ok(())
    }

    fn send_start(&mut self, id: QueryId, host: Host, mut start: Start) {
        let Some(query) = self.queries.get_mut(&id) else {
            return;
        };
        start.query = id;
        start.host = query
            .schedule
            .hosts
            .binary_search(&host)
            .map_or(u32::MAX, |position| position as u32);
        start.remaining_us = query.deadline.remaining().map(micros);
        let mut common = Bytes::new();
        if let Some(plan) = query.plan.clone().filter(|_| query.contacted.insert(host)) {
            let plan_id = query.plan_id;
            common = query.common.clone();
            start.plan_follows = self.need_plan(host.index, plan_id, &plan);
        }
        self.outbox(host.index).send_with(
            &Message {
                body: Some(Body::Start(start)),
                common: None,
            },
            common,
        );
    }
}

fn schedule(plan: &WirePlan, round: &mut Round) -> Result<Schedule> {
    round.mistake.take().map_or(Ok(()), Err)?;
    let (view, placed) = (
        plan.plan.view(),
        Vec::from_iter(round.placement.keys().copied()),
    );
    let stages = view.stage_count()?;
    if let Some(stage) = placed.last().filter(|stage| stage.0 as usize >= stages) {
        let noun = if stages == 1 { "stage" } else { "stages" };
        return Err(error!(
            InvalidInput,
            "the round places stage {stage}, but the plan has {stages} {noun}"
        ));
    }
    if let Some((stage, _)) = round.placement.iter().find(|(_, places)| places.is_empty()) {
        return Err(error!(
            InvalidInput,
            "the round places stage {stage} on no worker of any host; give it one, or leave it out"
        ));
    }
    if placed.is_empty() && round.readers.is_empty() {
        return Err(error!(
            InvalidInput,
            "the round is empty; place a stage, or give it readers"
        ));
    }
    let is_stray = |(stage, index): &&(_, u32)| {
        round
            .placement
            .get(stage)
            .is_none_or(|places| places.len() <= *index as usize)
    };
    if let Some((stage, index)) = round.task_params.keys().find(is_stray) {
        return Err(error!(
            InvalidInput,
            "the round has bytes for task {index} of stage {stage}, which is not placed"
        ));
    }
    round
        .readers
        .values()
        .try_for_each(|keep| keep.validate(usize::MAX))?;
    if round.queue {
        refuse_waiting_for_itself(plan, round, &placed)?;
    }
    let graph = if round.staged {
        Groups::staged(&placed, &view.edges()?)?
    } else {
        Groups::unstaged(placed)
    };
    Schedule::new(&round.placement, graph)
}

/// Tasks that stream to each other must run at the same time, which one worker cannot do.
fn refuse_waiting_for_itself(plan: &WirePlan, round: &Round, placed: &[StageId]) -> Result<()> {
    let mut edges = plan.plan.view().edges()?;
    edges.retain(|(.., kind)| *kind != Edge::Materialized);
    for stages in Groups::staged(placed, &edges)?
        .stages
        .iter()
        .filter(|stages| stages.len() > 1)
    {
        let mut given = HashMap::new();
        for stage in stages {
            for place @ (_, worker) in round.placement[stage].iter().flatten() {
                if let Some(other) = given.insert(place, stage) {
                    return Err(error!(
                        InvalidInput,
                        "worker {worker} has a task of stage {other} and one of stage {stage}, which must run at the \
                         same time because their group streams; give each task its own worker"
                    ));
                }
            }
        }
    }
    Ok(())
}

fn readers(keep: &Keep) -> message::Readers {
    message::Readers {
        claims: keep.claims,
        names: keep.names.clone(),
        leased: keep.is_lease(),
        ttl_us: keep.ttl.map(micros),
    }
}
