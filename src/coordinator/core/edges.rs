//! Fits a round's materialized edges to their exchanges, its own or kept ones.

use std::collections::{BTreeMap, BTreeSet};

use super::schedule::Schedule;
use super::shape::Shape;
use super::shared::Shared;
use super::wiring::{RoundEdge, Wiring};
use crate::coordinator::host::Host;
use crate::coordinator::round::{HandleId, Round};
use crate::error::error;
use crate::wire::message::Mailboxes;
use crate::{Result, StageId};

pub(super) fn check_handle(shared: &Shared, handle: HandleId, exists: bool) -> Result<()> {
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
pub(super) fn widths(shared: &Shared, round: &Round, shape: &Shape) -> Result<Vec<u32>> {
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
                     kept outputs have {producers} producers and {partitions} partitions; place every \
                     producer, even if only some are to run, and read them in a later round if the \
                     consumer has another width"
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
    for ((.., index), selection) in round.selections.range((from, to, 0)..=(from, to, u32::MAX)) {
        let chosen = selection.producers.clone().unwrap_or(0..producers);
        let fits =
            |range: &std::ops::Range<u32>, count| range.start <= range.end && range.end <= count;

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
    let has_none = |index: &u32| !round.selections.contains_key(&(from, to, *index));
    if consumers != partitions
        && let Some(index) = (0..consumers).find(has_none)
    {
        return Err(error!(
            InvalidInput,
            "stage {to} has {consumers} tasks for the {partitions} partitions of stage {from}; select \
             what each task reads, task {index} too"
        ));
    }
    Ok(())
}

/// Gives each edge its exchange. `None` if the round has no mailboxes.
pub(super) fn wire(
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

    let mut wiring = Wiring {
        ticket,
        mailboxes: Mailboxes {
            quota: round.mailbox_quota,
            peer_timeout_ms: shared
                .peer_timeout
                .as_millis()
                .try_into()
                .unwrap_or(u64::MAX),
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
            wiring.feeders.insert((to, from));
        }
        let edge = RoundEdge {
            exchange: Some(id),
            is_kept: kept.is_some(),
        };
        wiring.edges.insert((from, to), edge);
    }

    Some(wiring)
}
