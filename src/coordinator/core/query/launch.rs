//! Turns a round into a query, and opens it on its hosts.
//!
//! All that can be known to fail is found before anything is sent, or any kept output is touched. A
//! mistake in the round is the caller's error. What a host would refuse is the query's, as it is
//! when the host says so itself.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use bytes::Bytes;
use prost::Message as _;

use super::contents::{Contents, Registered};
use super::dealer::{Dealer, Fitness};
use super::hosts::{ContactState, Demand, Hosts};
use super::messages::check_message_len;
use super::pools::Pools;
use super::schedule::{Schedule, ScheduledTask};
use super::selections::{Written, check_selections};
use super::shape::Shape;
use super::wiring::Wiring;
use super::{QueryPhase, QueryState, RoundContent};
use crate::coordinator::core::QueryId;
use crate::coordinator::core::cluster::Cluster;
use crate::coordinator::core::plans::PreparedPlan;
use crate::coordinator::host::Host;
use crate::coordinator::round::{HandleId, Place, Round};
use crate::error::error;
use crate::plan::encode_broadcasts;
use crate::wire::message::{Body, Common, Mailboxes, Message, Open, Publish, WireKey};
use crate::{Error, Key, Result, StageId};

/// The most that a round's parameters, its context and one task's own parameters take together.
const MAX_PARAMETER_BYTES: usize = 32 << 20;
/// A writer with the default backlog limit queues more tasks than this for one query.
const USUAL_TASKS_PER_HOST: u64 = 100_000;
/// It queues fewer than this, so more are laid out only for a writer that has said that it can.
const UNUSUAL_TASKS_PER_HOST: u64 = 350_000;

/// `cancelled` is the error of a key that was cancelled before it was dispatched.
pub(in crate::coordinator::core) fn launch(
    cluster: &mut Cluster,
    plan: PreparedPlan,
    mut round: Round,
    deadline: Option<Instant>,
    cancelled: Option<Error>,
) -> Result<(QueryId, QueryState)> {
    // First comes what costs no more than the round itself, however many tasks that stands for.
    let key = round_key(round.key)?;
    let mut shape = Shape::of(&plan.plan, &mut round, |host| {
        cluster.peers.doubt(host).is_none()
    })?;
    if let Some(job) = round.job {
        check_handle(cluster, job, cluster.jobs.contains(job.number))?;
    }
    let mut demands = count_tasks(&round);
    check_hosts(cluster, &demands)?;
    let widths = fit_edges(cluster, &round, &shape)?;
    check_parameters(&round)?;

    let schedule = Schedule::new(&round, &mut shape, cluster.now);
    let clash = measure_widths(&schedule, round.queue, &mut demands);
    let pools = deal_out_pools(cluster, &round, &schedule, &mut demands)?;

    for (stage, broadcast) in plan.plan.0.broadcasts.iter() {
        if round.placement.contains_key(&stage) {
            round.broadcasts.insert(stage, broadcast);
        }
    }
    let contents = Contents::new(cluster, plan, &round, &schedule)?;
    let plan = &contents.registered_plan;
    let common = encode_common(cluster, &round, &shape, plan, key, &widths);
    check_message_len("the round with the widths of its stages", common.len())?;

    let refusal = cancelled
        .or(clash.map(|(host, error)| cluster.peers.blame(host, error)))
        .or_else(|| check_twins(cluster, &demands).err());
    let digest = plan.outgoing.digest();
    let span = tracing::info_span!("query", key = %round.key, plan_bytes = plan.outgoing.len());
    let job = round.job.map(|job| job.number);
    let hosts = Hosts::new(cluster, contents, key, job, common, &demands);
    let id = hosts.id;

    let locals = schedule
        .tasks
        .iter()
        .filter(|task| task.place == Place::Coordinator);
    let mut query = QueryState {
        key: round.key,
        phase: QueryPhase::Running,
        deadline,
        span,
        hosts: Some(hosts),
        wiring: (!shape.edges.is_empty())
            .then(|| Wiring::new(cluster, &round, &digest, &shape, &schedule)),
        locals_left: locals.count(),
        schedule,
        pools,
        content: RoundContent {
            params: round.params.clone(),
            context: round.context.clone(),
            widths,
        },
        task_params: Default::default(),
        worker_sets: std::mem::take(&mut round.worker_sets),
        queues: round.queue,
        has_attempts: round.attempts > 1,
        routed: Vec::new(),
        ready_locals: VecDeque::new(),
        keyed: round.readers.keys().copied().collect(),
        unpublished: round.readers.keys().copied().collect(),
        failures: BTreeMap::new(),
        partial_records: BTreeMap::new(),
        unconfirmed: BTreeMap::new(),
        takeable: VecDeque::new(),
        provisional: Vec::new(),
        is_hurried: is_eager(&round, &shape),
        lacks_room: BTreeMap::new(),
        lacks_worker: BTreeMap::new(),
    };

    if let Err(error) = check_kept_outputs(cluster, &mut query) {
        query.abort(cluster, error.clone());
        return Err(error);
    }
    if let Some(error) = refusal {
        query.abort(cluster, error);
        return Ok((id, query));
    }

    if let Some(wiring) = &mut query.wiring {
        wiring.supersede(cluster, &round, &query.schedule);
    }
    query.task_params = std::mem::take(&mut round.task_params);
    open(cluster, &mut query, &round, &demands);
    query.advance(cluster);
    Ok((id, query))
}

pub(in crate::coordinator::core) fn round_key(key: Key) -> Result<WireKey> {
    WireKey::new(key).ok_or_else(|| {
        error!(
            InvalidInput,
            "{key} is a digest; a round needs session.query.round"
        )
    })
}

/// The hosts for which a round has so many tasks that their writers may well refuse it.
pub(crate) fn crowded_hosts(round: &Round) -> Vec<Host> {
    let tasks: u64 = round.placement.values().map(|it| u64::from(it.tasks)).sum();
    if tasks <= USUAL_TASKS_PER_HOST {
        return Vec::new();
    }
    let demands = count_tasks(round).into_iter();
    let crowded = demands.filter(|(_, demand)| demand.tasks > USUAL_TASKS_PER_HOST);
    crowded.map(|(host, _)| host).collect()
}

fn check_handle(cluster: &Cluster, handle: HandleId, exists: bool) -> Result<()> {
    if handle.coordinator != cluster.settings.origin || !exists {
        return Err(error!(
            InvalidInput,
            "the round names a job or outputs that have been dropped, or are another coordinator's"
        ));
    }
    Ok(())
}

/// The hosts that the round cannot do without, with the number of tasks that it places on each.
fn count_tasks(round: &Round) -> BTreeMap<Host, Demand> {
    let mut demands = BTreeMap::new();
    let mut add = |host: Host, tasks: u32| {
        let demand: &mut Demand = demands.entry(host).or_default();
        demand.tasks += u64::from(tasks);
        demand.is_essential = true;
    };

    for host in round.readers.keys() {
        add(*host, 0);
    }
    for (&stage, placement) in &round.placement {
        if round.only.contains_key(&stage) {
            let hosts = round.tasks_of(stage).filter_map(|(_, place)| place.host());
            hosts.for_each(|host| add(host, 1));
        } else {
            for &(place, tasks) in &placement.runs {
                place.host().inspect(|host| add(*host, tasks));
            }
        }
    }
    demands
}

fn check_hosts(cluster: &Cluster, demands: &BTreeMap<Host, Demand>) -> Result<()> {
    for (&host, demand) in demands {
        cluster.peers.check_can_take(host, cluster.now)?;

        // The writer would refuse it too, but only after all its tasks had been laid out and sent.
        let checked = match cluster.peers.welcome(host) {
            Some(welcome) => welcome.check_task_count(demand.tasks),
            None if demand.tasks <= UNUSUAL_TASKS_PER_HOST => Ok(()),
            None => Err(error!(
                TooLarge,
                "the round has {} tasks for this host, which is not connected, and a writer queues \
                 fewer by default; give each more to do, place them on a pool, or, if its backlog \
                 limit is higher, ask for its workers first, which connects it",
                demand.tasks
            )),
        };
        checked.map_err(|error| cluster.peers.blame(host, error))?;
    }
    Ok(())
}

fn check_twins(cluster: &Cluster, demands: &BTreeMap<Host, Demand>) -> Result<()> {
    for &host in demands.keys() {
        if let Some((twin, error)) = cluster.peers.twin_of(host)
            && demands.contains_key(&twin)
        {
            return Err(error);
        }
    }
    Ok(())
}

fn check_parameters(round: &Round) -> Result<()> {
    let own = round
        .task_params
        .values()
        .map(|it| it.get().bytes.len())
        .max();
    let len = round.params.get().bytes.len() + round.context.get().bytes.len() + own.unwrap_or(0);
    if len > MAX_PARAMETER_BYTES {
        return Err(error!(
            TooLarge,
            "one task's share of the round is {len} bytes, over the limit of {MAX_PARAMETER_BYTES}; \
             move what is large from parameters or task parameters into a broadcast"
        ));
    }
    Ok(())
}

/// Each stage followed by its number of tasks, after checking that the edges fit them. A producer
/// makes as many partitions as its consumer has tasks, so a consumer that is not placed gets the
/// width of the outputs that are kept for it.
fn fit_edges(cluster: &mut Cluster, round: &Round, shape: &Shape) -> Result<Vec<u32>> {
    let placed = |stage| Some(round.placement.get(&stage)?.tasks);
    let placement = round.placement.iter();
    let mut widths: BTreeMap<StageId, u32> =
        placement.map(|(stage, it)| (*stage, it.tasks)).collect();

    for &(from, to) in &shape.edges {
        let mut snapshot = None;
        let (producers, partitions) = match round.kept.get(&(from, to)) {
            None => (widths[&from], widths[&to]),
            Some(&handle) => {
                check_handle(
                    cluster,
                    handle,
                    cluster.exchanges.find(handle.number).is_some(),
                )?;
                let exchange = cluster.exchanges.get_mut(handle.number);
                snapshot = placed(from).is_none().then(|| exchange.snapshot());
                (exchange.producers(), exchange.partitions())
            }
        };

        if let Some(tasks) = placed(from) {
            let consumers = *widths.entry(to).or_insert(partitions);
            if (tasks, consumers) != (producers, partitions) {
                return Err(error!(
                    InvalidInput,
                    "stage {from} has {tasks} tasks that write for {consumers} of stage {to}, but the \
                     kept outputs have {producers} producers and {partitions} partitions; place every \
                     producer, even if only some are to run, and read them in a later round if the \
                     consumer has another width"
                ));
            }
        }
        if placed(to).is_some() {
            let snapshot = snapshot.as_deref();
            check_selections(
                round,
                (from, to),
                Written {
                    producers,
                    partitions,
                    snapshot,
                },
            )?;
        }
    }

    let rows = widths.into_iter();
    Ok(rows.flat_map(|(stage, width)| [stage.0, width]).collect())
}

/// Notes the most tasks that must run at once on each host. Also finds a worker that would get two
/// tasks at once in a round that does not queue.
fn measure_widths(
    schedule: &Schedule,
    queues: bool,
    demands: &mut BTreeMap<Host, Demand>,
) -> Option<(Host, Error)> {
    let mut clash = None;
    for group in &schedule.groups {
        // Several gangs can take turns in one set of workers, so only a lone one is counted.
        let stages = &schedule.stages[group.stages.clone()];
        let is_one_gang = stages
            .iter()
            .all(|it| it.gang.is_some() && it.gang == stages[0].gang);
        let counts = |task: &&ScheduledTask| match task.place {
            Place::Worker(..) => true,
            Place::AnyOf(..) => is_one_gang,
            Place::Pool(_) | Place::Coordinator => false,
        };
        let mut tasks: Vec<_> = schedule.tasks[group.tasks.clone()]
            .iter()
            .filter(counts)
            .collect();
        tasks.sort_by_key(|task| (task.outcome.host, task.place));

        for on_host in tasks.chunk_by(|a, b| a.outcome.host == b.outcome.host) {
            let host = on_host[0].outcome.host.expect("it is placed on one");
            let mut at_once = 0;
            for sharers in on_host.chunk_by(|a, b| a.place == b.place) {
                let Place::Worker(_, worker) = sharers[0].place else {
                    at_once += sharers.len() as u32;
                    continue;
                };
                at_once += 1;

                if let Some(second) = sharers.get(1).filter(|_| !queues && clash.is_none()) {
                    let error = error!(
                        Busy,
                        "worker {worker} is busy with another task of the same group, so stage {} \
                         cannot start; have the round queue its tasks to wait for it",
                        second.outcome.stage
                    );
                    clash = Some((host, error.about(second.name())));
                }
            }

            let demand = demands.get_mut(&host).expect("its tasks were counted");
            demand.widest = demand.widest.max(at_once);
        }
    }
    clash
}

/// Makes a dealer for each pool, and adds to `demands` what the tasks' own parameters take and what
/// the dealers may send.
fn deal_out_pools(
    cluster: &Cluster,
    round: &Round,
    schedule: &Schedule,
    demands: &mut BTreeMap<Host, Demand>,
) -> Result<Pools> {
    // For each pool, its number of tasks and the lengths of their own parameters.
    let mut loads = vec![(0, Vec::new()); round.pools.len()];
    if !round.pools.is_empty() || !round.task_params.is_empty() {
        for task in &schedule.tasks {
            let params = round
                .task_params
                .get(&(task.outcome.stage, task.outcome.index));
            let len = params.map_or(0, |params| params.get().bytes.len());
            if let Place::Pool(pool) = task.place {
                loads[pool].0 += 1;
                loads[pool].1.extend(params.map(|_| len));
            } else if let Some(host) = task.place.host() {
                demands
                    .get_mut(&host)
                    .expect("its tasks were counted")
                    .task_bytes += len as u64;
            }
        }
    }

    let mut dealers = Vec::new();
    for (members, (tasks, mut lengths)) in round.pools.iter().zip(loads) {
        lengths.sort_unstable_by(|a, b| b.cmp(a));
        let longest = lengths.first().copied().unwrap_or(0);

        // Small queries spread over the pool, rather than all beginning with its first host.
        let mut by_load = Vec::new();
        for &(host, set) in members {
            let workers = round.worker_sets[set].len();
            let open_queries = cluster.peers.find(host)?.conversation.open_queries();
            by_load.push((open_queries as f64 / workers as f64, (host, set, workers)));
        }
        by_load.sort_by(|a, b| a.0.total_cmp(&b.0));

        let members: Vec<_> = by_load.into_iter().map(|(_, member)| member).collect();
        let dealer = Dealer::new(&members, longest, cluster.now);
        for (host, most) in dealer.hosts() {
            let demand = demands.entry(host).or_default();
            demand.tasks += most.min(tasks) as u64;
            demand.task_bytes += lengths.iter().take(most).sum::<usize>() as u64;
        }
        dealers.push(dealer);
    }
    Ok(Pools::new(dealers, round.absent_timeout))
}

/// Whether hosts are to report each ending at once. A pool's host gets its next task for it, and a
/// kept output would be made again if the round failed before the coordinator had heard of it.
fn is_eager(round: &Round, shape: &Shape) -> bool {
    !round.pools.is_empty() || kept_edges(round, shape).next().is_some()
}

/// The edges that the round writes, and whose files outlive it.
fn kept_edges(round: &Round, shape: &Shape) -> impl Iterator<Item = (StageId, StageId)> {
    let edges = shape.edges.iter().copied();
    edges.filter(|edge| round.kept.contains_key(edge) && round.placement.contains_key(&edge.0))
}

fn encode_common(
    cluster: &Cluster,
    round: &Round,
    shape: &Shape,
    plan: &Registered,
    key: WireKey,
    widths: &[u32],
) -> Bytes {
    let micros = |timeout: Duration| timeout.as_micros().try_into().unwrap_or(u64::MAX);
    let mailboxes = || Mailboxes {
        quota: round.mailbox_quota,
        kept: kept_edges(round, shape)
            .flat_map(|(from, to)| [from.0, to.0])
            .collect(),
        peer_timeout_ms: micros(cluster.settings.peer_timeout) / 1000,
    };
    let common = Common {
        key,
        plan: plan.id,
        digest: Bytes::copy_from_slice(&plan.outgoing.digest()),
        plan_len: plan.outgoing.len(),
        broadcast_table: encode_broadcasts(&round.broadcasts).into(),
        params: round.params.clone(),
        context: round.context.clone(),
        widths: widths.into(),
        queue: round.queue,
        wait_for_space: round.wait_for_space || round.readers.values().any(|it| it.wait_for_space),
        mailboxes: (!shape.edges.is_empty()).then(mailboxes),
        job: round.job.map(|job| job.number),
        absent_timeout_us: round.absent_timeout.map(micros),
        is_eager: is_eager(round, shape),
        may_resume: !round.pools.is_empty(),
    };

    let open = Open {
        common: Some(Box::new(common)),
        ..Open::default()
    };
    Message::from(Body::Open(open)).encode_to_vec().into()
}

/// Fails if the round would part kept outputs that belong together, or if the tasks that start at once
/// cannot read those that they are given.
fn check_kept_outputs(cluster: &mut Cluster, query: &mut QueryState) -> Result<()> {
    let QueryState {
        wiring: Some(wiring),
        schedule,
        ..
    } = query
    else {
        return Ok(());
    };

    wiring.check_siblings(cluster, schedule)?;
    for (position, stage) in schedule.stages.iter().enumerate() {
        if !schedule.is_ready(stage.group) || stage.tasks.is_empty() {
            continue;
        }
        let missing = wiring.lacking(cluster, schedule, position, |_| true, |it| it.is_none());
        if let Some(output) = missing.first() {
            return Err(output.missing_error());
        }
        wiring.begin_reading(cluster, schedule, position)?;
    }
    Ok(())
}

/// Opens the query on the hosts that are sure to get tasks. Those of later groups get the plan while
/// the first run, so that no barrier waits for it.
fn open(
    cluster: &mut Cluster,
    query: &mut QueryState,
    round: &Round,
    demands: &BTreeMap<Host, Demand>,
) {
    let is_wide = query.schedule.tasks.len() >= demands.len();
    let mut wanted = Vec::with_capacity(demands.len());
    let mut has_doubts = false;

    for (&host, demand) in demands {
        if demand.is_essential {
            wanted.push(host);
            continue;
        }

        // A pool's host that has been in trouble gets no tasks until it has answered.
        let refusal = cluster.peers.check_can_take(host, cluster.now).err();
        match refusal.or_else(|| cluster.peers.doubt(host)) {
            Some(cause) => {
                let hosts = query.hosts.as_mut().expect("it has just been made");
                hosts.set_state(host, ContactState::Out(cause));
                query.pools.set_fitness(host, Fitness::Out, cluster.now);
                has_doubts = true;
            }
            None if is_wide && demand.tasks != 0 => wanted.push(host),
            None => {}
        }
    }

    query.open_on(cluster, &wanted);
    if has_doubts {
        query.try_hosts_again(cluster);
    }
    for (&host, keep) in &round.readers {
        let publish = Publish {
            query: query.open().id,
            readers: keep.into(),
        };
        cluster.peers.send(host, Body::Publish(publish));
    }
}
