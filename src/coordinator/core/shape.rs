//! Checks a round against its plan, and finds which stages start together and in what order.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::coordinator::host::Host;
use crate::coordinator::round::{Place, Round};
use crate::error::error;
use crate::plan::find_groups;
use crate::{Edge, Plan, Result, StageId};

/// An error names no more stages than this, however many are at fault.
const MAX_NAMED_STAGES: usize = 12;

/// Stages that stream to each other, or one stage that streams to none.
pub(super) type Gang = Vec<StageId>;

#[derive(Debug, Default)]
pub(super) struct Shape {
    /// In the order of their lowest stages. A staged round has one gang in each group, and any other
    /// has all its gangs in one.
    pub(super) groups: Vec<Vec<Gang>>,
    /// Producer and consumer group of each barrier.
    pub(super) barriers: BTreeSet<(usize, usize)>,
    /// Producer and consumer stage of each edge that has mailboxes. Of a kept one, only one end need
    /// be placed.
    pub(super) edges: BTreeSet<(StageId, StageId)>,
}

impl Shape {
    pub(super) fn of(plan: &Plan, round: &Round) -> Result<Self> {
        check_placement(plan, round)?;
        let placed: Vec<StageId> = round.placement.keys().copied().collect();
        if placed.is_empty() {
            return Ok(Self::default());
        }

        // If all start at once or fail, it does not matter which of them stream.
        let needs_edges = round.staged || round.queue || !round.only.is_empty();
        let edges = if needs_edges {
            plan.view().edges()?
        } else {
            Vec::new()
        };
        let (materialized, streaming): (Vec<_>, Vec<_>) = edges
            .iter()
            .partition(|(_, _, kind)| *kind == Edge::Materialized);

        let gangs = find_gangs(&placed, &streaming);
        for gang in gangs.iter().filter(|gang| gang.len() > 1) {
            check_gang(round, gang)?;
        }

        let mut shape = Self::default();
        if round.staged {
            shape.edges = mailbox_edges(round, &materialized)?;
            shape.barriers = barriers(&gangs, &shape.edges)?;
            refuse_cycles(&placed, &edges, &shape.edges, &gangs)?;
            shape.groups = gangs.into_iter().map(|gang| vec![gang]).collect();
        } else {
            shape.groups = vec![gangs];
        }

        check_selections(round, &shape.edges)?;
        Ok(shape)
    }
}

fn find_gangs(placed: &[StageId], streaming: &[(StageId, StageId, Edge)]) -> Vec<Gang> {
    // Most rounds need no search, which would be much of the work of a small one.
    if streaming.is_empty() {
        return placed.iter().map(|stage| vec![*stage]).collect();
    }
    let groups = find_groups(placed, streaming);
    groups.into_iter().map(|group| group.stages).collect()
}

/// The tasks of a stage that this round runs, with their indexes.
pub(super) fn tasks_of(round: &Round, stage: StageId) -> impl Iterator<Item = (u32, Place)> {
    let only = round.only.get(&stage);
    let tasks = (0..).zip(round.placement[&stage].iter().copied());
    tasks.filter(move |(index, _)| only.is_none_or(|only| only.contains(index)))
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

    for (stage, places) in &round.placement {
        let has_no_taker =
            |place: &Place| matches!(place, Place::Pool(_, pool) if round.pools[*pool].is_empty());
        if places.is_empty() || places.iter().any(has_no_taker) {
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
    let places = round.placement.get(&stage);
    places.is_some_and(|places| (index as usize) < places.len())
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
        for place in &round.placement[stage] {
            match *place {
                Place::Coordinator => {}
                Place::Pool(host, pool) => *pooled.entry((host, pool)).or_default() += 1,
                Place::Worker(host, worker) => {
                    if let Some(other) = pinned.insert((host, worker), *stage) {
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

    // A host fills pools greedily, which finds a worker for every task only if they do not overlap.
    let mut claimed = BTreeSet::new();
    for (&(host, pool), &tasks) in &pooled {
        let mut free = 0;
        for &worker in &round.pools[pool] {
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
        let places = round.placement.get(from);
        if places.is_some_and(|places| places.contains(&Place::Coordinator)) {
            return Err(error!(
                InvalidInput,
                "stage {from} runs in the coordinator, which serves no mailboxes; place it on a \
                 worker, or make its edges streaming"
            ));
        }
    }
    Ok(edges)
}

fn barriers(
    gangs: &[Gang],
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
    gangs: &[Gang],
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
