//! The barrier logic against random graphs and reordered, doubled, lost and made-up reports.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::groups::Groups;
use super::round::{Host, Place};
use super::schedule::Schedule;
use crate::mailbox::{Handle, PartitionId};
use crate::{Edge, ErrorKind, StageId};

/// A task's success, or with no position, the end of a host's reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Report {
    group: usize,
    host: Host,
    position: Option<usize>,
}

struct World {
    placement: BTreeMap<StageId, Vec<Place>>,
    edges: Vec<(StageId, StageId, Edge)>,
    schedule: Schedule,
}

fn host(index: usize) -> Host {
    Host {
        coordinator: 0,
        index,
    }
}

impl World {
    /// `None` if the random graph is refused.
    fn random(rng: &mut Rng) -> Option<Self> {
        let stages: Vec<_> = (0..rng.u32(1..9)).map(StageId).collect();
        let mut edges = Vec::new();
        for _ in 0..rng.usize(..=stages.len() + 1) {
            let kind = rng.choice([
                Edge::Streaming,
                Edge::PipelineBreaker,
                Edge::Materialized,
                Edge::Materialized,
            ])?;
            edges.push((*rng.choice(&stages)?, *rng.choice(&stages)?, kind));
        }
        edges.retain(|(from, to, _)| from != to);
        let mut places = || {
            (0..rng.u32(1..5))
                .map(|worker| Some((host(rng.usize(..3)), worker)))
                .collect()
        };
        Self::new(
            stages.iter().map(|stage| (*stage, places())).collect(),
            edges,
        )
    }

    fn new(
        placement: BTreeMap<StageId, Vec<Place>>,
        edges: Vec<(StageId, StageId, Edge)>,
    ) -> Option<Self> {
        let graph = Groups::staged(&Vec::from_iter(placement.keys().copied()), &edges).ok()?;
        Some(Self {
            schedule: Schedule::new(&placement, graph).unwrap(),
            placement,
            edges,
        })
    }

    fn reports_of(&self, group: usize) -> Vec<Report> {
        let parts = self.schedule.groups[group].parts.iter();
        parts
            .flat_map(|(&host, part)| {
                (0..part.tasks.len())
                    .map(Some)
                    .chain([None])
                    .map(move |position| Report {
                        group,
                        host,
                        position,
                    })
            })
            .collect()
    }

    fn group_of(&self, stage: StageId) -> usize {
        let runs_it = |tasks: &[usize]| {
            tasks
                .iter()
                .any(|task| self.schedule.tasks[*task].outcome.stage == stage)
        };
        self.schedule
            .groups
            .iter()
            .position(|group| group.parts.values().any(|part| runs_it(&part.tasks)))
            .unwrap()
    }

    fn handles(&self, task: usize) -> Vec<Handle> {
        let outcome = &self.schedule.tasks[task].outcome;
        let host = self
            .schedule
            .hosts
            .iter()
            .position(|host| Some(*host) == outcome.host)
            .unwrap() as u32;
        let feeds =
            |(from, _, kind): &&(_, _, _)| *from == outcome.stage && *kind == Edge::Materialized;
        let consumers: BTreeSet<_> = self.edges.iter().filter(feeds).map(|edge| edge.1).collect();
        let ids = consumers.into_iter().flat_map(|to| {
            (0..self.placement[&to].len() as u32).map(move |partition| PartitionId {
                from: outcome.stage.0,
                producer: outcome.index,
                to: to.0,
                partition,
            })
        });
        ids.map(|id| Handle { id, host, len: 0 }).collect()
    }

    fn succeed(&mut self, task: usize, handles: &[Handle]) -> crate::Result<()> {
        self.schedule
            .succeed(task, Vec::new(), &Handle::encode_all(handles))
    }

    fn deliver(
        &mut self,
        Report {
            group,
            host,
            position,
        }: Report,
    ) {
        match position {
            None => self.schedule.close_part(group as u32, host),
            Some(position) => {
                if let Some(task) = self.schedule.awaited(group as u32, host, position as u32) {
                    self.succeed(task, &self.handles(task)).unwrap();
                }
            }
        }
    }
}

#[test]
fn a_group_starts_exactly_when_every_report_of_its_producers_has_arrived() {
    let (mut completed, mut stuck) = (0, 0);
    for seed in 0..3000 {
        let rng = &mut Rng::with_seed(seed);
        let Some(mut world) = World::random(rng) else {
            continue;
        };
        let count = world.schedule.groups.len();
        let reports: Vec<_> = (0..count).map(|group| world.reports_of(group)).collect();
        let mut barriers = Vec::new();
        for &(from, to, kind) in &world.edges {
            let (producer, consumer) = (world.group_of(from), world.group_of(to));
            assert_eq!(
                producer != consumer,
                kind == Edge::Materialized,
                "seed {seed}"
            );
            barriers.extend((producer != consumer).then_some((producer, consumer)));
        }
        let lost = rng.choice(reports.concat()).filter(|_| rng.u8(..4) == 0);
        let (mut started, mut delivered, mut in_flight) =
            (BTreeSet::new(), BTreeSet::new(), Vec::new());
        loop {
            for group in world.schedule.start_ready().unwrap() {
                assert!(started.insert(group), "seed {seed}: a group started twice");
                in_flight.extend(
                    reports[group]
                        .iter()
                        .filter(|report| Some(**report) != lost),
                );
            }
            let is_done = |group: usize| {
                reports[group]
                    .iter()
                    .all(|report| delivered.contains(report))
            };
            for group in 0..count {
                let may_start = barriers
                    .iter()
                    .all(|&(producer, consumer)| consumer != group || is_done(producer));
                assert_eq!(
                    started.contains(&group),
                    may_start,
                    "seed {seed}, group {group}"
                );
            }
            assert_eq!(
                world.schedule.is_complete(),
                (0..count).all(is_done),
                "seed {seed}"
            );
            if in_flight.is_empty() {
                break;
            }
            let stray = Report {
                group: rng.usize(..=count),
                host: host(rng.usize(..4)),
                position: rng.bool().then(|| rng.usize(..9)),
            };
            if !(started.contains(&stray.group) && reports[stray.group].contains(&stray)) {
                world.deliver(stray);
            }
            let pick = rng.usize(..in_flight.len());
            let report = if rng.u8(..3) == 0 {
                in_flight[pick]
            } else {
                in_flight.swap_remove(pick)
            };
            world.deliver(report);
            delivered.insert(report);
        }
        if lost.is_some() {
            stuck += 1;
        } else {
            assert!(
                world
                    .schedule
                    .conclude()
                    .unwrap()
                    .tasks
                    .iter()
                    .all(|task| task.ran)
            );
            completed += 1;
        }
    }
    assert!(
        completed > 1000 && stuck > 300,
        "{completed} completed, {stuck} stuck"
    );
}

#[test]
fn a_missing_doubled_or_foreign_handle_keeps_the_consumer_from_starting() {
    type Tamper = fn(&mut Vec<Handle>);
    let cases: [(Tamper, ErrorKind, &str); 6] = [
        (|handles| handles.truncate(1), ErrorKind::Failed, "missing"),
        (
            |handles| handles.push(handles[0]),
            ErrorKind::Protocol,
            "twice",
        ),
        (
            |handles| handles[0].id.producer = 1,
            ErrorKind::Protocol,
            "not its own",
        ),
        (
            |handles| handles[0].id.partition = 2,
            ErrorKind::Protocol,
            "not its own",
        ),
        (
            |handles| handles[0].id.to = 0,
            ErrorKind::Protocol,
            "not its own",
        ),
        (
            |handles| handles[0].host = 1,
            ErrorKind::Protocol,
            "not its own",
        ),
    ];
    for (tamper, kind, words) in cases {
        let placement = [
            (StageId(0), vec![Some((host(0), 0))]),
            (StageId(1), vec![Some((host(1), 0)); 2]),
        ];
        let mut world = World::new(
            placement.into(),
            vec![(StageId(0), StageId(1), Edge::Materialized)],
        )
        .unwrap();
        assert_eq!(world.schedule.start_ready().unwrap(), [0]);
        let mut handles = world.handles(0);
        tamper(&mut handles);
        world.schedule.close_part(0, host(0));
        let error = world
            .succeed(0, &handles)
            .and_then(|()| world.schedule.start_ready())
            .unwrap_err();
        assert!(
            error.kind() == kind && error.to_string().contains(words),
            "{error:?}"
        );
    }
}
