//! Checks a round against its plan, and finds which stages start together and in what order.

use std::collections::{BTreeMap, BTreeSet, BinaryHeap, HashMap};

use crate::coordinator::host::Host;
use crate::coordinator::round::{Place, Placement, Round};
use crate::error::error;
use crate::plan::find_groups;
use crate::{Edge, Plan, Result, StageId};

/// An error names no more stages than this, however many are at fault.
const MAX_NAMED_STAGES: usize = 12;

/// Stages that stream to each other, or one stage that streams to none that is placed.
#[derive(Debug)]
pub(super) struct Component {
    pub(super) stages: Vec<StageId>,
    /// Whether others see its rows as they are made, be it only a stage that the engine runs itself.
    pub(super) streams: bool,
    /// Whether its tasks may wait for each other, and all can run at once.
    pub(super) is_gang: bool,
}

#[derive(Debug, Default)]
pub(super) struct Shape {
    /// In the order of their lowest stages. A staged round has one component in each group, and any
    /// other has all in one.
    pub(super) groups: Vec<Vec<Component>>,
    /// Producer and consumer group of each barrier.
    pub(super) barriers: BTreeSet<(usize, usize)>,
    /// Producer and consumer stage of each edge that has mailboxes. Of a kept one, only one end need
    /// be placed.
    pub(super) edges: BTreeSet<(StageId, StageId)>,
}

impl Shape {
    /// Also gives hosts to those tasks of pools that stream. It prefers the hosts that `is_fit` picks.
    pub(super) fn of(
        plan: &Plan,
        round: &mut Round,
        is_fit: impl Fn(Host) -> bool,
    ) -> Result<Self> {
        check_placement(plan, round)?;
        let placed: Vec<StageId> = round.placement.keys().copied().collect();
        if placed.is_empty() {
            return Ok(Self::default());
        }

        // A lone stage that starts at once or fails has no use for the plan's edges.
        let edges = if placed.len() > 1 || round.staged || round.queue {
            plan.view().edges()?
        } else {
            Vec::new()
        };
        let (materialized, mut streaming): (Vec<_>, Vec<_>) = edges
            .iter()
            .partition(|(_, _, kind)| *kind == Edge::Materialized);
        let is_placed = |stage| round.placement.contains_key(stage);
        round.staged |= materialized
            .iter()
            .any(|(from, to, _)| is_placed(from) && is_placed(to));

        // If all start at once or fail, it does not matter which of them stream.
        if !round.staged && !round.queue && round.only.is_empty() {
            streaming.clear();
        }
        let gangs = find_gangs(&placed, &streaming);
        let mut shape = Self::default();
        if round.staged {
            shape.edges = mailbox_edges(round, &materialized)?;
            check_kept(round, &shape.edges)?;
            shape.barriers = barriers(&gangs, &shape.edges)?;
            refuse_cycles(&placed, &edges, &shape.edges, &gangs)?;
        }

        let ends = streaming.iter().flat_map(|(from, to, _)| [*from, *to]);
        let streamers: BTreeSet<StageId> = ends.collect();
        let mut components = Vec::with_capacity(gangs.len());
        for stages in gangs {
            let streams = streamers.contains(&stages[0]);
            let is_gang = if stages.len() > 1 {
                settle_pools(round, &stages, &is_fit);
                check_gang(round, &stages)?;
                true
            } else {
                // The engine's own stage may merge these tasks' rows, but only if they all can run.
                let placement = &round.placement[&stages[0]];
                streams
                    && placement.tasks > 1
                    && placement
                        .runs
                        .iter()
                        .all(|(place, _)| !matches!(place, Place::Pool(_)))
                    && check_gang(round, &stages).is_ok()
            };
            components.push(Component {
                stages,
                streams,
                is_gang,
            });
        }

        shape.groups = match round.staged {
            true => components.into_iter().map(|it| vec![it]).collect(),
            false => vec![components],
        };
        check_selections(round, &shape.edges)?;
        Ok(shape)
    }
}

fn find_gangs(placed: &[StageId], streaming: &[(StageId, StageId, Edge)]) -> Vec<Vec<StageId>> {
    // Most rounds need no search, which would be much of the work of a small one.
    if streaming.is_empty() {
        return placed.iter().map(|stage| vec![*stage]).collect();
    }
    let groups = find_groups(placed, streaming);
    groups.into_iter().map(|group| group.stages).collect()
}

fn check_placement(plan: &Plan, round: &Round) -> Result<()> {
    if let Some(mistake) = &round.mistake {
        return Err(mistake.clone());
    }
    if round.placement.is_empty() && round.readers.is_empty() {
        return Err(error!(
            InvalidInput,
            "the round is empty; place a stage, or give it readers"
        ));
    }
    if round.attempts == 0 {
        return Err(error!(
            InvalidInput,
            "the round allows no attempt; allow at least one"
        ));
    }

    let stages = plan.view().stage_count()?;
    if let Some((stage, _)) = round.placement.last_key_value()
        && stage.0 as usize >= stages
    {
        let noun = if stages == 1 { "stage" } else { "stages" };
        return Err(error!(
            InvalidInput,
            "the round places stage {stage}, but the plan has {stages} {noun}"
        ));
    }

    for (stage, placement) in &round.placement {
        let has_no_taker = |(place, _): &(Place, u32)| match *place {
            Place::AnyOf(_, set) => round.worker_sets[set].is_empty(),
            Place::Pool(pool) => round.pools[pool].is_empty(),
            Place::Worker(..) | Place::Coordinator => false,
        };
        if placement.tasks == 0 || placement.runs.iter().any(has_no_taker) {
            return Err(error!(
                InvalidInput,
                "the round places stage {stage} on no worker of any host; give it one, or leave it out"
            ));
        }
    }

    if let Some((stage, index)) = round
        .task_params
        .keys()
        .find(|it| !has_task(round, it.0, it.1))
    {
        return Err(error!(
            InvalidInput,
            "the round has bytes for task {index} of stage {stage}, which is not placed"
        ));
    }
    for (stage, indexes) in &round.only {
        let last = indexes.last().copied().unwrap_or(0);
        if !has_task(round, *stage, last) {
            return Err(error!(
                InvalidInput,
                "the round is to run task {last} of stage {stage}, which is not placed; place the \
                 whole stage"
            ));
        }
    }

    round
        .readers
        .values()
        .try_for_each(|keep| keep.validate(usize::MAX))
}

fn has_task(round: &Round, stage: StageId, index: u32) -> bool {
    let placement = round.placement.get(&stage);
    placement.is_some_and(|placement| index < placement.tasks)
}

/// Tasks that stream must all run at once, so they cannot wait to be dealt. Each that is placed on a
/// pool goes to the host with the most workers left.
fn settle_pools(round: &mut Round, gang: &[StageId], is_fit: &impl Fn(Host) -> bool) {
    let runs = || gang.iter().flat_map(|stage| &round.placement[stage].runs);
    let mut taken: HashMap<Host, i64> = HashMap::new();
    let mut pools = BTreeMap::new();
    for &(place, tasks) in runs() {
        match place {
            Place::Pool(pool) => _ = pools.insert(pool, BinaryHeap::new()),
            Place::Worker(host, _) | Place::AnyOf(host, _) => {
                *taken.entry(host).or_default() += i64::from(tasks)
            }
            Place::Coordinator => {}
        }
    }
    if pools.is_empty() {
        return;
    }

    // A host that has a worker left comes before any that has none, whatever its fitness.
    let rank = |left: i64, host, set| (left > 0, is_fit(host), left, host, set);
    for (&pool, members) in &mut pools {
        members.extend(round.pools[pool].iter().map(|&(host, set)| {
            let left = round.worker_sets[set].len() as i64 - taken.get(&host).unwrap_or(&0);
            rank(left, host, set)
        }));
    }

    for stage in gang {
        let mut settled = Placement::default();
        for mut place in round.placement[stage].places() {
            if let Place::Pool(pool) = place {
                let members = pools.get_mut(&pool).expect("it has been found");
                let (.., left, host, set) = members.pop().expect("a pool has a host");
                members.push(rank(left - 1, host, set));
                place = Place::AnyOf(host, set);
            }
            settled.push(place, 1);
        }
        round.placement.insert(*stage, settled);
    }
}

/// Tasks that stream to each other must run at the same time, so each needs a worker of its own.
fn check_gang(round: &Round, gang: &[StageId]) -> Result<()> {
    if let Some(stage) = gang.iter().find(|stage| round.only.contains_key(stage)) {
        return Err(error!(
            InvalidInput,
            "only some tasks of stage {stage} are to run, but it streams; run all of stages {}",
            list(gang)
        ));
    }
    if !round.queue {
        return Ok(());
    }

    let mut pinned: HashMap<(Host, u32), StageId> = HashMap::new();
    let mut pooled: BTreeMap<(Host, usize), usize> = BTreeMap::new();
    for stage in gang {
        for &(place, tasks) in &round.placement[stage].runs {
            match place {
                Place::Coordinator | Place::Pool(_) => {}
                Place::AnyOf(host, set) => {
                    *pooled.entry((host, set)).or_default() += tasks as usize
                }
                Place::Worker(host, worker) => {
                    let earlier = pinned.insert((host, worker), *stage);
                    if let Some(other) = earlier.or((tasks > 1).then_some(*stage)) {
                        return Err(error!(
                            InvalidInput,
                            "worker {worker} has a task of stage {other} and one of stage {stage}, \
                             which must run at the same time because their group streams; give each \
                             task its own worker"
                        ));
                    }
                }
            }
        }
    }

    // A host fills sets greedily, which finds a worker for every task only if they do not overlap.
    let mut claimed = BTreeSet::new();
    for (&(host, set), &tasks) in &pooled {
        let mut free = 0;
        for &worker in &round.worker_sets[set] {
            if !claimed.insert((host, worker)) {
                return Err(error!(
                    InvalidInput,
                    "worker {worker} is in two different sets of workers of stages {}, which stream; \
                     give them one set, or sets with no worker in common",
                    list(gang)
                ));
            }
            free += usize::from(!pinned.contains_key(&(host, worker)));
        }

        if tasks > free {
            return Err(error!(
                InvalidInput,
                "stages {} stream, so {tasks} of their tasks must run at once on a set of {free} \
                 workers; give them more workers",
                list(gang)
            ));
        }
    }
    Ok(())
}

fn mailbox_edges(
    round: &Round,
    materialized: &[(StageId, StageId, Edge)],
) -> Result<BTreeSet<(StageId, StageId)>> {
    let is_placed = |stage| round.placement.contains_key(&stage);
    let mut edges = BTreeSet::new();

    for &(from, to, _) in materialized {
        let is_kept = round.kept.contains_key(&(from, to));
        if is_placed(to) && !is_kept && !is_placed(from) {
            return Err(error!(
                InvalidInput,
                "stage {to} reads the mailboxes of stage {from}, which is not placed; place it, or \
                 give the round its kept outputs"
            ));
        }
        if is_placed(to) && !is_kept && round.only.contains_key(&from) {
            return Err(error!(
                InvalidInput,
                "only some tasks of stage {from} are to run, but stage {to} reads them all; keep the \
                 outputs of that edge"
            ));
        }
        if is_placed(from) && (is_placed(to) || is_kept) {
            edges.insert((from, to));
        }
    }

    // A new plan need not have the stage that wrote what it reads.
    for &(from, to) in round.kept.keys() {
        if !is_placed(from) && is_placed(to) {
            edges.insert((from, to));
        } else if !edges.contains(&(from, to)) {
            return Err(error!(
                InvalidInput,
                "the round keeps outputs from stage {from} to stage {to}, but neither is placed, or \
                 the plan has no such materialized edge"
            ));
        }
    }

    for (from, _) in &edges {
        let mut runs = round
            .placement
            .get(from)
            .into_iter()
            .flat_map(|it| &it.runs);
        if runs.any(|(place, _)| *place == Place::Coordinator) {
            return Err(error!(
                InvalidInput,
                "stage {from} runs in the coordinator, which serves no mailboxes; place it on a \
                 worker, or make its edges streaming"
            ));
        }
    }
    Ok(edges)
}

/// Refuses the uses of kept outputs in which rows of two runs could meet.
fn check_kept(round: &Round, edges: &BTreeSet<(StageId, StageId)>) -> Result<()> {
    let mut users = HashMap::new();
    for (&edge, handle) in &round.kept {
        let writes = |(from, _): (StageId, StageId)| round.placement.contains_key(&from);
        if let Some(other) = users.insert(handle.number, edge)
            && (writes(edge) || writes(other))
        {
            return Err(error!(
                InvalidInput,
                "the edges from stage {} to {} and from {} to {} are kept in the same outputs, and the \
                 round writes them; give each edge outputs of its own",
                other.0,
                other.1,
                edge.0,
                edge.1
            ));
        }
    }

    // What the other tasks of a last stage read is gone, so nothing could show that it was the same.
    for &(from, to) in edges.iter().filter(|edge| !round.kept.contains_key(edge)) {
        let is_last = edges
            .range((to, StageId(0))..=(to, StageId(u32::MAX)))
            .next()
            .is_none();
        let chosen = round.only.get(&to).map_or(0, BTreeSet::len);
        if is_last && chosen != 0 && chosen < round.placement[&to].tasks as usize {
            return Err(error!(
                InvalidInput,
                "only some tasks of stage {to} are to run, but stage {from} runs anew and may write \
                 other rows than the rest have read; keep the outputs of that edge, or run every task"
            ));
        }
    }
    Ok(())
}

fn barriers(
    gangs: &[Vec<StageId>],
    edges: &BTreeSet<(StageId, StageId)>,
) -> Result<BTreeSet<(usize, usize)>> {
    let mut gang_of = HashMap::new();
    for (number, gang) in gangs.iter().enumerate() {
        gang_of.extend(gang.iter().map(|stage| (*stage, number)));
    }

    let mut barriers = BTreeSet::new();
    for (from, to) in edges {
        let (Some(&producer), Some(&consumer)) = (gang_of.get(from), gang_of.get(to)) else {
            continue;
        };
        if producer == consumer {
            return Err(error!(
                InvalidInput,
                "the edge from stage {from} to stage {to} is materialized, but they must run together, \
                 in the group of stages {}; make it streaming, or materialize the edges that join them",
                list(&gangs[producer])
            ));
        }
        barriers.insert((producer, consumer));
    }
    Ok(barriers)
}

/// With the materialized edges, gangs that wait for each other fall into one group.
fn refuse_cycles(
    placed: &[StageId],
    edges: &[(StageId, StageId, Edge)],
    materialized: &BTreeSet<(StageId, StageId)>,
    gangs: &[Vec<StageId>],
) -> Result<()> {
    if materialized.is_empty() {
        return Ok(());
    }

    // Both are in the order of their lowest stages, so the first that differs has swallowed others.
    let groups = find_groups(placed, edges);
    match groups
        .iter()
        .zip(gangs)
        .find(|(group, gang)| group.stages != **gang)
    {
        None => Ok(()),
        Some((group, _)) => Err(error!(
            InvalidInput,
            "stages {} wait for each other through materialized edges; make one of those streaming",
            list(&group.stages)
        )),
    }
}

fn check_selections(round: &Round, edges: &BTreeSet<(StageId, StageId)>) -> Result<()> {
    for &(from, to, index) in round.selections.keys() {
        if !edges.contains(&(from, to)) || !has_task(round, to, index) {
            return Err(error!(
                InvalidInput,
                "the round selects what task {index} of stage {to} reads from stage {from}, but that \
                 task is not placed, or no mailboxes lead there"
            ));
        }
    }
    Ok(())
}

fn list(stages: &[StageId]) -> String {
    let named = &stages[..stages.len().min(MAX_NAMED_STAGES)];
    let names: Vec<_> = named.iter().map(StageId::to_string).collect();

    match stages.len() - named.len() {
        0 => names.join(", "),
        more => format!("{} and {more} more", names.join(", ")),
    }
}
