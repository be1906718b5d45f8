//! Checks that what the tasks of a stage select of an edge is there, and is all that is there.

use std::collections::BTreeMap;
use std::ops::Range;

use super::reading::Area;
use crate::coordinator::core::exchange::Snapshot;
use crate::coordinator::round::Round;
use crate::error::error;
use crate::{Result, StageId};

/// An edge's outputs, as far as they are known when a round is dispatched.
#[derive(Clone, Copy)]
pub(super) struct Written<'a> {
    pub(super) producers: u32,
    pub(super) partitions: u32,
    /// What they hold, if the round does not write them.
    pub(super) snapshot: Option<&'a Snapshot>,
}

pub(super) fn check_selections(
    round: &Round,
    (from, to): (StageId, StageId),
    written: Written<'_>,
) -> Result<()> {
    let Written {
        producers,
        partitions,
        snapshot,
    } = written;
    let consumers = round.placement[&to].tasks;
    if consumers == partitions && round.selections_of(from, to).next().is_none() {
        return Ok(());
    }

    let mut areas = Vec::new();
    for index in 0..consumers {
        let area = match round.selections.get(&(from, to, index)) {
            Some(selection) => selection.ranges(producers),
            None if consumers == partitions => (index..index + 1, 0..producers),
            None => {
                return Err(error!(
                    InvalidInput,
                    "stage {to} has {consumers} tasks for the {partitions} partitions of stage {from}; \
                     select what each task reads, task {index} too"
                ));
            }
        };

        // A task may select no partition, and then has no producers either.
        let fits = |range: &Range<u32>, count| range.start <= range.end && range.end <= count;
        if !fits(&area.0, partitions)
            || !fits(&area.1, producers)
            || area.0.is_empty() != area.1.is_empty()
        {
            return Err(error!(
                InvalidInput,
                "task {index} of stage {to} selects partitions {:?} of producers {:?}, but stage {from} \
                 has {partitions} partitions and {producers} producers; select some of those",
                area.0,
                area.1
            ));
        }
        areas.push(area);
    }

    // Leaving out what is known to be empty loses nothing.
    let holds_rows = |(partitions, producers): &Area| {
        snapshot.is_none_or(|it| it.may_hold_rows(partitions, producers))
    };
    if !round.unread.contains(&(from, to))
        && let Some((partitions, producers)) = find_gap(&areas, partitions, producers, holds_rows)
    {
        return Err(error!(
            InvalidInput,
            "no task of stage {to} reads partitions {partitions:?} of producers {producers:?} of stage \
             {from}, so their rows would be lost; select them, or say that they may stay unread"
        ));
    }
    Ok(())
}

/// An area that none of `areas` covers, and that `matters`.
fn find_gap(
    areas: &[Area],
    partitions: u32,
    producers: u32,
    matters: impl Fn(&Area) -> bool,
) -> Option<Area> {
    // The partitions at which an area begins or ends, with its producers.
    let mut changes: BTreeMap<u32, Vec<(&Range<u32>, i64)>> =
        BTreeMap::from([(partitions, Vec::new())]);
    for (partitions, producers) in areas {
        changes
            .entry(partitions.start)
            .or_default()
            .push((producers, 1));
        changes
            .entry(partitions.end)
            .or_default()
            .push((producers, -1));
    }

    // How many areas have each range of producers, in the partitions from `start` to the next change.
    let mut active: BTreeMap<(u32, u32), i64> = BTreeMap::new();
    let mut start = 0;
    for (end, changes) in changes {
        let mut covered = 0;
        for &(first, last) in active.keys().chain([&(producers, producers)]) {
            let gap = (start..end, covered..first);
            if start < end && covered < first && matters(&gap) {
                return Some(gap);
            }
            covered = covered.max(last);
            if covered == producers {
                break;
            }
        }

        for (range, change) in changes {
            let count = active.entry((range.start, range.end)).or_default();
            *count += change;
            if *count == 0 {
                active.remove(&(range.start, range.end));
            }
        }
        start = end;
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_is_found_exactly_when_some_cell_is_not_covered() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut range = |count: u32| {
            let start = rng.u32(..count);
            start..rng.u32(start + 1..=count)
        };

        let mut whole = 0;
        for count in (0..2000).map(|round| round % 12) {
            let areas: Vec<Area> = (0..count).map(|_| (range(3), range(3))).collect();
            let is_covered = |partition, producer| {
                areas
                    .iter()
                    .any(|area| area.0.contains(&partition) && area.1.contains(&producer))
            };

            match find_gap(&areas, 3, 3, |_| true) {
                Some((partitions, producers)) => {
                    assert!(!is_covered(partitions.start, producers.start))
                }
                None => {
                    assert!((0..9).all(|cell| is_covered(cell / 3, cell % 3)));
                    whole += 1;
                }
            }
        }
        assert!(whole > 50);
    }
}
