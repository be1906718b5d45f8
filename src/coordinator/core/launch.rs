//! Turns a round into a query, and sends every host its first `Start`.
//!
//! All that can be known to fail is found before anything is sent. A mistake in the round is the
//! caller's error. What a host would refuse is the query's, as it is when the host says so itself.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use bytes::Bytes;
use prost::Message as _;
use rustc_hash::{FxBuildHasher, FxHashSet};

use super::QueryId;
use super::contacts::{Contacts, Introduction};
use super::demands::{foresee_refusal, widest_by_host};
use super::edges::{check_handle, widths, wire};
use super::query::{Phase, QueryState, RoundContent, check_message_len};
use super::schedule::Schedule;
use super::shape::Shape;
use super::shared::Shared;
use super::starts::{Start, TaskExtras};
use super::wiring::Wiring;
use crate::coordinator::host::Host;
use crate::coordinator::round::{Place, Round};
use crate::error::error;
use crate::wire::chunk::HashedPlan;
use crate::wire::message::{Body, Common, Message, Open, Publish, WireKey};
use crate::{Key, Result};

/// `ticket` is a random number, which only the query's own processes will learn.
pub(super) fn launch(
    shared: &mut Shared,
    plan: HashedPlan,
    mut round: Round,
    deadline: Option<Instant>,
    ticket: u64,
) -> Result<(QueryId, QueryState)> {
    let key = round_key(round.key)?;
    let mut shape = Shape::of(&plan.plan, &round)?;
    let schedule = Schedule::new(&round, &mut shape, shared.now);
    let widths = widths(shared, &round, &shape)?;
    if let Some(job) = round.job {
        check_handle(shared, job, shared.jobs.contains_key(&job.number))?;
    }

    // Every host that hears of the query, with the most tasks that it must run at once.
    let (mut hosts, clash) = widest_by_host(&schedule, round.queue);
    for host in round.readers.keys() {
        hosts.entry(*host).or_default();
    }
    for &host in hosts.keys() {
        let backlog = shared
            .peers
            .find(host)?
            .conversation
            .check_backlog(shared.now);
        backlog.map_err(|error| shared.peers.blame(host, error))?;
    }

    let id = shared.next_id();
    let new_plan_id = shared.next_id();
    let plan_id = shared.plans.register(&plan, new_plan_id).id;
    let mut contacts = Contacts::new(id, key, plan, plan_id, hosts.len());

    let wiring = wire(shared, &mut round, &shape, &schedule, ticket);
    contacts.ticket = wiring.as_ref().map(|_| ticket);
    let content = RoundContent {
        params: round.params.clone(),
        context: round.context.clone(),
        widths,
    };
    contacts.common = encode_common(&round, &contacts, &content, wiring.as_ref());

    let refusal = match clash {
        Some((host, error)) => Some(shared.peers.blame(host, error)),
        None => foresee_refusal(shared, &hosts, &contacts).err(),
    };
    let longest_task = round.task_params.values().map(|it| it.encoded_len()).max();
    let longest = contacts.common.len() + longest_task.unwrap_or(0);

    let mut query = new_query(&mut round, contacts, schedule, wiring, content, deadline);
    let starts = match check_message_len(longest).and_then(|()| query.prepare_ready(shared)) {
        Ok(starts) => starts,
        Err(error) => {
            query.abort(shared, error.clone());
            return Err(error);
        }
    };

    match refusal {
        Some(error) => query.abort(shared, error),
        None => send_first_starts(shared, &mut query, &round, &hosts, starts),
    }
    query.advance(shared);
    Ok((id, query))
}

pub(super) fn round_key(key: Key) -> Result<WireKey> {
    WireKey::new(key).ok_or_else(|| {
        error!(
            InvalidInput,
            "{key} is a digest; a round needs session.query.round"
        )
    })
}

fn encode_common(
    round: &Round,
    contacts: &Contacts,
    content: &RoundContent,
    wiring: Option<&Wiring>,
) -> Bytes {
    let micros = |timeout: std::time::Duration| timeout.as_micros().try_into().unwrap_or(u64::MAX);
    let common = Common {
        key: contacts.key,
        plan: contacts.plan_id,
        digest: Bytes::copy_from_slice(&contacts.plan.digest),
        plan_len: contacts.plan.len(),
        params: content.params.clone(),
        context: content.context.clone(),
        widths: content.widths.clone(),
        queue: round.queue,
        wait_for_space: round.wait_for_space || round.readers.values().any(|it| it.wait_for_space),
        mailboxes: wiring.map(|wiring| wiring.mailboxes.clone()),
        is_eager: wiring.is_some_and(|wiring| !wiring.mailboxes.kept.is_empty()),
        may_resume: false,
        job: round.job.map(|job| job.number),
        absent_timeout_us: round.absent_timeout.map(micros),
    };

    let open = Open {
        common: Some(Box::new(common)),
        ..Open::default()
    };
    Message::from(Body::Open(open)).encode_to_vec().into()
}

fn new_query(
    round: &mut Round,
    contacts: Contacts,
    schedule: Schedule,
    wiring: Option<Wiring>,
    content: RoundContent,
    deadline: Option<Instant>,
) -> QueryState {
    let locals = schedule
        .tasks
        .iter()
        .filter(|task| task.place == Place::Coordinator);
    QueryState {
        span: tracing::info_span!("query", key = %round.key, plan_bytes = contacts.plan.len()),
        key: round.key,
        phase: Phase::Running,
        contacts: Some(contacts),
        locals_left: locals.count(),
        ready_locals: VecDeque::new(),
        schedule,
        wiring,
        extras: TaskExtras {
            params: std::mem::take(&mut round.task_params),
            pools: std::mem::take(&mut round.pools),
        },
        content,
        attempts: round.attempts,
        deadline,
        keyed: round.readers.keys().copied().collect(),
        unpublished: round.readers.keys().copied().collect(),
        lacks: BTreeMap::new(),
        absences: BTreeMap::new(),
    }
}

fn send_first_starts(
    shared: &mut Shared,
    query: &mut QueryState,
    round: &Round,
    hosts: &BTreeMap<Host, u32>,
    mut starts: Vec<(Host, Start)>,
) {
    // If nothing can follow, a writer may release the query once its last tasks have ended.
    if query.wiring.is_none() && round.attempts == 1 {
        let mut marked = FxHashSet::with_capacity_and_hasher(hosts.len(), FxBuildHasher);
        for (host, start) in starts.iter_mut().rev() {
            start.tasks.is_final = marked.insert(*host) && !query.keyed.contains(host);
        }
    }

    let contacts = query.contacts.as_mut().expect("it has just been opened");
    let leased = &mut shared
        .plans
        .register(&contacts.plan, contacts.plan_id)
        .hosts;
    let mut lacking = Vec::new();
    for &host in hosts.keys() {
        if leased.insert(host) {
            lacking.push(host);
        }
    }
    let len = contacts.plan.len();
    let mut sources =
        shared
            .relays
            .choose_sources(&shared.peers, contacts.plan_id, len, &lacking, shared.now);
    if let Some(job) = round.job {
        shared
            .jobs
            .entry(job.number)
            .or_default()
            .extend(hosts.keys());
    }

    let mut counts = BTreeMap::new();
    for host in query
        .schedule
        .tasks
        .iter()
        .filter_map(|task| task.outcome.host)
    {
        *counts.entry(host).or_default() += 1;
    }

    // The hosts of later groups get the plan while the first run, so that no barrier waits for it.
    for (&host, &widest) in hosts {
        let introduction = Introduction {
            lacks_plan: lacking.binary_search(&host).is_ok(),
            source: sources.remove(&host),
            widest,
            tasks: counts.get(&host).copied().unwrap_or(0),
        };
        contacts.introduce(shared, host, introduction, query.deadline);
    }
    for (&host, keep) in &round.readers {
        let publish = Publish {
            query: contacts.id,
            readers: keep.into(),
        };
        shared.peers.send(host, Body::Publish(publish));
    }
    for (host, start) in starts {
        contacts.send(shared, host, start);
    }
}
