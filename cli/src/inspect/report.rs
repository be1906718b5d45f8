//! The facts that every output format shows. The field names are those of `--json`.

use serde::Serialize;

use crate::explain::{Edge, Group, Operator, Placement, SharedScan, Statement};
use crate::units::abridge;

/// How much of a stage an outline shows.
const OUTLINE_OPERATORS: usize = 3;
const OUTLINE_NAME_CHARS: usize = 48;

#[derive(Serialize)]
pub struct Report<'a> {
    pub slices: usize,
    pub initplans: usize,
    pub rounds: usize,
    pub stages: Vec<Stage<'a>>,
    pub edges: &'a [Edge],
    pub shared_scans: &'a [SharedScan],
    pub groups: Vec<Group>,
    /// For each edge. In JSON, `groups` says the same.
    #[serde(skip)]
    pub materialized: Vec<bool>,
    pub sends: Sends,
}

#[derive(Serialize)]
pub struct Stage<'a> {
    pub slice: u32,
    pub placement: &'static str,
    pub processes: u32,
    pub round: usize,
    pub operators: &'a [Operator],
}

/// Copies of the plan that leave the coordinator.
#[derive(Serialize)]
pub struct Sends {
    pub hosts: u32,
    pub per_process: u64,
    pub per_host: u64,
}

impl<'a> Report<'a> {
    pub fn new(statement: &'a Statement, hosts: u32, segments: Option<u32>) -> Self {
        let segments = segments.unwrap_or_else(|| statement.segments(hosts));
        let widths = statement
            .slices
            .iter()
            .map(|slice| u64::from(slice.placement.segment_processes(segments)));
        let sends = Sends {
            hosts,
            per_process: widths.clone().sum(),
            per_host: widths.max().unwrap_or(0).min(hosts.into()),
        };

        let stages = statement.slices.iter().map(|slice| Stage {
            slice: slice.number,
            placement: match slice.placement {
                Placement::Coordinator => "coordinator",
                Placement::Singleton => "singleton",
                Placement::Segments(_) | Placement::AllSegments => "segments",
            },
            processes: slice.placement.segment_processes(segments).max(1),
            round: slice.round,
            operators: &slice.operators,
        });

        let staging = statement.staging();
        Self {
            slices: statement.slices.len(),
            initplans: statement.initplans,
            rounds: statement.rounds,
            stages: stages.collect(),
            edges: &statement.edges,
            shared_scans: &statement.shared_scans,
            groups: staging.groups,
            materialized: staging.materialized,
            sends,
        }
    }
}

impl Stage<'_> {
    /// The first operators, below the Motion that the stage's edge already shows. Not yet escaped.
    pub fn outline(&self) -> Vec<String> {
        let own = match self.operators {
            [top, rest @ ..] if self.slice != 0 && top.name.contains(" Motion ") => rest,
            all => all,
        };
        abridge(own, OUTLINE_OPERATORS, |operator| shorten(&operator.name))
    }
}

fn shorten(name: &str) -> String {
    match name.char_indices().nth(OUTLINE_NAME_CHARS) {
        Some((end, _)) => format!("{}...", &name[..end]),
        None => name.to_owned(),
    }
}
