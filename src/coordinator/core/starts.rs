//! The `Start`s that carry a group's tasks to their hosts.

use std::collections::HashMap;

use bytes::Bytes;
use prost::Message as _;

use super::schedule::{Schedule, ScheduledTask};
use super::shared::Shared;
use super::wiring::Wiring;
use crate::coordinator::host::Host;
use crate::coordinator::outcomes::Outcome;
use crate::coordinator::round::Place;
use crate::wire::message::{self, Blob, Pool, Tasks};
use crate::{Result, StageId};

/// A `Start` takes no more tasks once it has this many or this much. So a wide stage fits a writer
/// of the first release, and no message takes a writer long to read.
const TASKS_PER_START: usize = 1024;
const BYTES_PER_START: usize = 1 << 20;

pub(super) struct Start {
    pub(super) tasks: Tasks,
}

/// What a round gives to single tasks.
#[derive(Debug, Default)]
pub(super) struct TaskExtras {
    pub(super) params: HashMap<(StageId, u32), Blob>,
    pub(super) pools: Vec<Vec<u32>>,
}

/// A `Start` for one host that is still taking tasks.
#[derive(Default)]
struct OpenStart {
    start: Tasks,
    /// The round's number for each of the start's pools.
    pools: Vec<usize>,
    bytes: usize,
}

impl OpenStart {
    fn with_room_for(tasks: usize) -> Self {
        let mut open = Self::default();
        open.start.tasks.reserve_exact(tasks.min(TASKS_PER_START));
        open
    }

    fn is_full(&self) -> bool {
        self.start.tasks.len() >= TASKS_PER_START || self.bytes >= BYTES_PER_START
    }

    fn add(&mut self, task: &ScheduledTask, inputs: Bytes, extras: &TaskExtras) {
        let Outcome {
            stage,
            index,
            attempt,
            ..
        } = task.outcome;
        let mut spec = message::Task {
            stage: stage.0,
            index,
            attempt,
            bytes: extras.params.get(&(stage, index)).cloned(),
            inputs,
            ..message::Task::default()
        };

        match task.place {
            Place::Worker(_, worker) => spec.worker = worker,
            Place::Pool(_, pool) => spec.pool = Some(self.position_of(pool, extras)),
            Place::Coordinator => unreachable!("it has a host"),
        }
        self.bytes += spec.encoded_len();
        self.start.tasks.push(spec);
    }

    fn position_of(&mut self, pool: usize, extras: &TaskExtras) -> u32 {
        if let Some(position) = self.pools.iter().rposition(|other| *other == pool) {
            return position as u32;
        }

        self.pools.push(pool);
        self.start.pools.push(Pool {
            workers: extras.pools[pool].clone(),
            is_movable: false,
        });
        self.pools.len() as u32 - 1
    }
}

/// Makes the `Start`s that carry `tasks` to their hosts, and marks those as queued.
pub(super) fn build_starts(
    shared: &mut Shared,
    schedule: &mut Schedule,
    wiring: Option<&Wiring>,
    extras: &TaskExtras,
    tasks: impl IntoIterator<Item = usize>,
) -> Result<Vec<(Host, Start)>> {
    // The sort is stable, so each host gets its tasks in the schedule's order.
    let hosted = |number: usize| Some((schedule.tasks[number].outcome.host?, number));
    let mut tasks: Vec<_> = tasks.into_iter().filter_map(hosted).collect();
    tasks.sort_by_key(|(host, _)| *host);

    let by_host = tasks.chunk_by(|(one, _), (other, _)| one == other);
    let mut starts = Vec::with_capacity(by_host.clone().count());
    for mut waiting in by_host {
        while let Some(&(host, _)) = waiting.first() {
            let mut open = OpenStart::with_room_for(waiting.len());
            for &(_, number) in waiting {
                let task = &schedule.tasks[number];
                let inputs = match wiring {
                    Some(wiring) => wiring.inputs(shared, &task.outcome)?,
                    None => Bytes::new(),
                };
                open.add(task, inputs, extras);
                if open.is_full() {
                    break;
                }
            }

            let (carried, rest) = waiting.split_at(open.start.tasks.len());
            waiting = rest;
            let tasks = Tasks {
                first: schedule.add_part(carried.iter().map(|(_, number)| *number)),
                ..open.start
            };
            starts.push((host, Start { tasks }));
        }
    }
    Ok(starts)
}
