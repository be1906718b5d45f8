//! Turns a round into a query, and sends every host its first `Start`.
//!
//! All that can be known to fail is found before anything is sent. A mistake in the round is the
//! caller's error. What a host would refuse is the query's, as it is when the host says so itself.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use bytes::Bytes;
use prost::Message as _;

use super::QueryId;
use super::contacts::{Contacts, Introduction};
use super::conversation::check_features;
use super::query::{Phase, QueryState, RoundContent, check_message_len};
use super::schedule::Schedule;
use super::shape::Shape;
use super::shared::Shared;
use super::starts::TaskExtras;
use super::wiring::{RoundEdge, Wiring};
use crate::coordinator::host::Host;
use crate::coordinator::round::{HandleId, Place, Round};
use crate::error::error;
use crate::wire::Features;
use crate::wire::chunk::HashedPlan;
use crate::wire::message::{Common, Mailboxes, Message, Start, WireKey};
use crate::{Error, Key, Result, StageId};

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
    let mut contacts = Contacts::new(id, key, plan, plan_id);
    contacts.needs = needed_features(&round);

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

fn check_handle(shared: &Shared, handle: HandleId, exists: bool) -> Result<()> {
    if handle.coordinator != shared.origin || !exists {
        return Err(error!(
            InvalidInput,
            "the round names a job or outputs that have been dropped, or are another coordinator's"
        ));
    }
    Ok(())
}

/// Each stage followed by its number of tasks, after checking that the edges fit them. A producer
/// makes as many partitions as its consumer has tasks, so a consumer that is not placed gets the
/// width of the outputs that are kept for it.
fn widths(shared: &Shared, round: &Round, shape: &Shape) -> Result<Vec<u32>> {
    let placed = |stage| Some(round.placement.get(&stage)?.len() as u32);
    let mut widths: BTreeMap<StageId, u32> = round
        .placement
        .iter()
        .map(|(stage, places)| (*stage, places.len() as u32))
        .collect();

    for &(from, to) in &shape.edges {
        let (producers, partitions) = match round.kept.get(&(from, to)) {
            None => (widths[&from], widths[&to]),
            Some(&handle) => {
                let exchange = shared.exchanges.find(handle.number);
                check_handle(shared, handle, exchange.is_some())?;
                exchange.map_or((0, 0), |it| (it.producers(), it.partitions()))
            }
        };

        if let Some(tasks) = placed(from) {
            let consumers = *widths.entry(to).or_insert(partitions);
            if (tasks, consumers) != (producers, partitions) {
                return Err(error!(
                    InvalidInput,
                    "stage {from} has {tasks} tasks that write for {consumers} of stage {to}, but the \
                     kept outputs have {producers} producers and {partitions} partitions; make them \
                     match, or run the stages in separate rounds"
                ));
            }
        }
        if let Some(consumers) = placed(to) {
            check_selections(round, (from, to), consumers, producers, partitions)?;
        }
    }
    Ok(widths
        .into_iter()
        .flat_map(|(stage, width)| [stage.0, width])
        .collect())
}

fn check_selections(
    round: &Round,
    (from, to): (StageId, StageId),
    consumers: u32,
    producers: u32,
    partitions: u32,
) -> Result<()> {
    let mut selected = 0;
    for ((.., index), selection) in round.selections.range((from, to, 0)..=(from, to, u32::MAX)) {
        selected += 1;
        let chosen = selection.producers.clone().unwrap_or(0..producers);
        let fits = |range: &std::ops::Range<u32>, count| !range.is_empty() && range.end <= count;

        if !fits(&selection.partitions, partitions) || !fits(&chosen, producers) {
            return Err(error!(
                InvalidInput,
                "task {index} of stage {to} selects partitions {:?} of producers {chosen:?}, but stage \
                 {from} has {partitions} partitions and {producers} producers; select some of those",
                selection.partitions
            ));
        }
    }

    // By default a task reads the partition with its index, which would leave some unread.
    if consumers != partitions && selected != consumers {
        return Err(error!(
            InvalidInput,
            "stage {to} has {consumers} tasks for the {partitions} partitions of stage {from}; select \
             what each task reads"
        ));
    }
    Ok(())
}

/// Also finds a worker that would get two tasks at once in a round that does not queue.
fn widest_by_host(
    schedule: &Schedule,
    queues: bool,
) -> (BTreeMap<Host, u32>, Option<(Host, Error)>) {
    let mut widest = BTreeMap::new();
    let mut clash = None;

    for group in &schedule.groups {
        let mut tasks: Vec<_> = schedule.tasks[group.tasks.clone()].iter().collect();
        tasks.sort_by_key(|task| (task.outcome.host, task.place));

        for on_host in tasks.chunk_by(|a, b| a.outcome.host == b.outcome.host) {
            let Some(host) = on_host[0].outcome.host else {
                continue;
            };

            let mut at_once = 0;
            for sharers in on_host.chunk_by(|a, b| a.place == b.place) {
                match (sharers[0].place, sharers.get(1)) {
                    (Place::Worker(_, worker), Some(second)) if !queues && clash.is_none() => {
                        let error = error!(
                            Busy,
                            "worker {worker} is busy with another task of the same group, so stage {} \
                             cannot start; have the round queue its tasks to wait for it",
                            second.outcome.stage
                        );
                        clash = Some((host, error.about(second.name())));
                    }
                    (Place::Worker(..), _) => at_once += 1,
                    // Several gangs can take turns in one pool, so only a lone one is counted.
                    _ if sharers[0].streams && group.gangs == 1 => {
                        at_once += sharers.len() as u32;
                    }
                    _ => {}
                }
            }

            let most: &mut u32 = widest.entry(host).or_default();
            *most = at_once.max(*most);
        }
    }
    (widest, clash)
}

fn needed_features(round: &Round) -> Features {
    let uses = [
        (!round.pools.is_empty(), Features::POOLS),
        (round.attempts > 1, Features::ATTEMPTS),
        (round.job.is_some(), Features::JOBS),
        (round.absent_timeout.is_some(), Features::ABSENT_TIMEOUT),
        (!round.selections.is_empty(), Features::MAILBOX_V2),
    ];
    let used = uses.into_iter().filter(|(is_used, _)| *is_used);
    used.fold(Features::NONE, |all, (_, feature)| all | feature)
}

/// Gives each edge its exchange. `None` if the round has no mailboxes.
fn wire(
    shared: &mut Shared,
    round: &mut Round,
    shape: &Shape,
    schedule: &Schedule,
    ticket: u64,
) -> Option<Wiring> {
    if shape.edges.is_empty() {
        return None;
    }

    let mut hosts_of: BTreeMap<StageId, BTreeSet<Host>> = BTreeMap::new();
    for task in &schedule.tasks {
        hosts_of
            .entry(task.outcome.stage)
            .or_default()
            .extend(task.outcome.host);
    }
    let mut hosts: BTreeSet<Host> = hosts_of.values().flatten().copied().collect();

    let mut wiring = Wiring {
        mailboxes: Mailboxes {
            ticket,
            quota: round.mailbox_quota,
            ..Mailboxes::default()
        },
        selections: std::mem::take(&mut round.selections),
        ..Wiring::default()
    };

    for &(from, to) in &shape.edges {
        let kept = round.kept.get(&(from, to));
        let id = match kept {
            Some(handle) => {
                shared.exchanges.add_user(handle.number);
                handle.number
            }
            None => {
                let id = shared.next_id();
                let width = |stage| round.placement[&stage].len() as u32;
                shared.exchanges.create(id, width(from), width(to));
                id
            }
        };

        // Every host of the round hears of a kept edge, so each must hear when it may go.
        let files = wiring.files_of(from, to);
        let exchange = shared.exchanges.get(id);
        if kept.is_some() && round.placement.contains_key(&from) {
            wiring.mailboxes.kept.extend([from.0, to.0]);
            for host in hosts_of.values().flatten().chain(round.readers.keys()) {
                exchange.expect_files(*host, files);
            }
        } else {
            for host in hosts_of.get(&from).into_iter().flatten() {
                exchange.expect_files(*host, files);
            }
        }

        if round.placement.contains_key(&to) {
            hosts.extend(exchange.hosts());
            wiring.feeders.insert((to, from));
        }
        let edge = RoundEdge {
            exchange: Some(id),
            is_kept: kept.is_some(),
        };
        wiring.edges.insert((from, to), edge);
    }

    let address = |host: &Host| shared.peers.get(*host).public_address().into();
    wiring.mailboxes.addresses = hosts.iter().map(address).collect();
    wiring.hosts = hosts.into_iter().collect();
    Some(wiring)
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
        is_v2: true,
        job: round.job.map(|job| job.number),
        absent_timeout_us: round.absent_timeout.map(micros),
    };

    let message = Message {
        common: Some(common),
        ..Message::default()
    };
    message.encode_to_vec().into()
}

/// Fails if a writer's Welcome has shown that it would refuse the query, now or in a later group.
fn foresee_refusal(
    shared: &Shared,
    hosts: &BTreeMap<Host, u32>,
    contacts: &Contacts,
) -> Result<()> {
    for (&host, &widest) in hosts {
        let remote = shared.peers.find(host)?;
        let check = || {
            if let Some(features) = remote.conversation.features() {
                check_features(features, contacts.needs)?;
            }
            let Some(info) = remote.conversation.info() else {
                return Ok(());
            };

            if let Some(twin) = remote.twin.filter(|twin| hosts.contains_key(twin)) {
                check_twin(shared, twin, info.instance)?;
            }
            info.check_width(widest as usize)?;
            info.check_size("the plan", contacts.plan.len())?;
            if contacts.ticket.is_some() {
                info.check_mailbox_dir()?;
            }
            Ok(())
        };
        check().map_err(|error| shared.peers.blame(host, error))?;
    }
    Ok(())
}

/// Fails if `twin` is still connected to the writer with this `instance`.
pub(super) fn check_twin(shared: &Shared, twin: Host, instance: u64) -> Result<()> {
    let other = shared.peers.find(twin)?;
    if other
        .conversation
        .info()
        .is_some_and(|info| info.instance == instance)
    {
        return Err(error!(
            AlreadyExists,
            "it is the same writer as host {}; name each writer once in a round", other.address
        ));
    }
    Ok(())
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
        let mut marked = BTreeSet::new();
        for (host, start) in starts.iter_mut().rev() {
            start.is_final = marked.insert(*host) && !query.keyed.contains(host);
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

    let keyed = round.readers.iter().map(|(host, keep)| {
        let start = Start {
            readers: Some(keep.into()),
            ..Start::default()
        };
        (*host, start)
    });
    // The hosts of later groups get the plan while the first run, so that no barrier waits for it.
    let later = hosts.keys().map(|host| (*host, Start::default()));

    for (host, mut start) in keyed.chain(starts).chain(later) {
        if contacts.has_contacted(host) {
            if start.part.is_some() {
                contacts.send(shared, host, start);
            }
            continue;
        }

        start.host = query
            .wiring
            .as_ref()
            .map_or(0, |wiring| wiring.position_of(host));
        let introduction = Introduction {
            lacks_plan: lacking.binary_search(&host).is_ok(),
            source: sources.remove(&host),
            widest: hosts[&host],
        };
        contacts.introduce(shared, host, start, introduction, query.deadline);
    }
}
