//! A query's mailboxes: its edges, what its producers commit, and what its consumers are told.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use prost::Message as _;

use super::exchanges::{EdgeFiles, ExchangeId, Location};
use super::schedule::Schedule;
use super::shared::Shared;
use crate::coordinator::host::Host;
use crate::coordinator::outcomes::{EdgeSizes, Outcome};
use crate::coordinator::round::Selection;
use crate::error::error;
use crate::mailbox::Locations;
use crate::mailbox::records::{Commits, Input, Inputs, Piece};
use crate::wire::message::Mailboxes;
use crate::worker::Success;
use crate::{Result, StageId};

/// A materialized edge of a round.
#[derive(Clone, Copy, Debug)]
pub(super) struct RoundEdge {
    /// `None` once the consumers have ended, or the query has.
    pub(super) exchange: Option<ExchangeId>,
    pub(super) is_kept: bool,
}

/// A query's mailboxes.
#[derive(Debug, Default)]
pub(super) struct Wiring {
    /// As the first `Start` to each host gave them.
    pub(super) mailboxes: Mailboxes,
    pub(super) ticket: u64,
    /// By producer and consumer, and the other way round.
    pub(super) edges: BTreeMap<(StageId, StageId), RoundEdge>,
    pub(super) feeders: BTreeSet<(StageId, StageId)>,
    pub(super) selections: BTreeMap<(StageId, StageId, u32), Selection>,
    pub(super) sizes: Vec<EdgeSizes>,
}

impl Wiring {
    /// The stages that `stage` reads.
    fn producers_of(&self, stage: StageId) -> impl Iterator<Item = StageId> {
        let feeders = self
            .feeders
            .range((stage, StageId(0))..=(stage, StageId(u32::MAX)));
        feeders.map(|(_, from)| *from)
    }

    fn exchange(&self, from: StageId, to: StageId) -> ExchangeId {
        let exchange = self.edges[&(from, to)].exchange;
        exchange.expect("an edge has its exchange until its consumers have ended")
    }

    /// For a task in the coordinator, which is on none of the hosts.
    pub(super) fn local_locations(&self) -> Locations {
        Locations {
            ticket: self.ticket,
            quota: self.mailboxes.quota,
            writer: 0,
            peer_timeout: std::time::Duration::from_millis(self.mailboxes.peer_timeout_ms),
            dir: Default::default(),
        }
    }

    /// The encoded `Inputs` of one task.
    pub(super) fn inputs(&self, shared: &mut Shared, task: &Outcome) -> Result<Bytes> {
        let Outcome {
            stage: to, index, ..
        } = *task;
        let mut inputs = Inputs::default();

        for from in self.producers_of(to) {
            let exchange = shared.exchanges.get(self.exchange(from, to));
            let selection = self.selections.get(&(from, to, index));
            let partitions = selection.map_or(index..index + 1, |it| it.partitions.clone());
            let producers = selection.and_then(|it| it.producers.clone());
            let producers = producers.unwrap_or(0..exchange.producers());

            inputs.stages.push(Input {
                stage: from.0,
                producers: producers.clone().into(),
                partitions: partitions.clone().into(),
            });
            let address = |host| shared.peers.get(host).public_address().into();
            let list = exchange
                .input(from.0, partitions, producers, address)
                .map_err(|producer| {
                    error!(
                        NotFound,
                        "the output of task {producer} of stage {from}, which stage {to} reads, is \
                     missing; run that task again"
                    )
                })?;
            inputs.lists.push(list);
        }
        Ok(inputs.encode_to_vec().into())
    }

    /// Records what a task has committed. Every edge that leaves its stage must have an output.
    pub(super) fn commit(
        &self,
        shared: &mut Shared,
        task: &Outcome,
        success: &Success,
    ) -> Result<()> {
        let Outcome {
            stage: from, index, ..
        } = *task;
        let foreign = || {
            error!(
                Protocol,
                "task {index} of stage {from} reported a mailbox that is not its own"
            )
        };

        let mut committed = read_commits(&success.committed).ok_or_else(foreign)?;

        let mut outputs = Vec::new();
        for (&(_, to), edge) in self
            .edges
            .range((from, StageId(0))..=(from, StageId(u32::MAX)))
        {
            match (committed.remove(&to), edge.exchange) {
                (Some(pieces), Some(exchange)) => outputs.push((to, exchange, pieces)),
                // Its consumers were not chosen to run, or will not start any more.
                (Some(_), None) => {}
                (None, _) => {
                    return Err(error!(
                        Failed,
                        "the mailbox from stage {from} task {index} to stage {to} is missing; its producer succeeded without committing its output"
                    ));
                }
            }
        }
        if !committed.is_empty() {
            return Err(foreign());
        }

        for (to, exchange, pieces) in outputs {
            let host = task.host.ok_or_else(foreign)?;
            let welcome = shared.peers.get(host).conversation.welcome();
            let location = Location {
                host,
                edge: self.files_of(from, to),
                writer: welcome.ok_or_else(foreign)?.instance,
                attempt: task.attempt,
            };
            if !shared
                .exchanges
                .get(exchange)
                .commit(index, location, pieces)
            {
                return Err(foreign());
            }
        }
        Ok(())
    }

    pub(super) fn files_of(&self, from: StageId, to: StageId) -> EdgeFiles {
        EdgeFiles {
            ticket: self.ticket,
            from: from.0,
            to: to.0,
        }
    }

    /// Whether consumers that have not ended read anything from `host`.
    pub(super) fn has_inputs_on(&self, shared: &Shared, schedule: &Schedule, host: Host) -> bool {
        let consumers: BTreeSet<_> = schedule.outstanding().map(|it| it.outcome.stage).collect();
        let edges = self
            .edges
            .iter()
            .filter(|((_, to), _)| consumers.contains(to));

        let mut exchanges = edges.filter_map(|(_, edge)| shared.exchanges.find(edge.exchange?));
        exchanges.any(|exchange| exchange.hosts().any(|other| other == host))
    }

    /// Lets go of what `stages` have read, and notes how much it was.
    pub(super) fn on_consumed(&mut self, shared: &mut Shared, stages: &[StageId]) {
        for &to in stages {
            for from in self.producers_of(to).collect::<Vec<_>>() {
                let edge = self
                    .edges
                    .get_mut(&(from, to))
                    .expect("each feeder is an edge");
                let exchange = edge.exchange.take().expect("a group ends once");

                if !edge.is_kept {
                    let partitions = shared.exchanges.get(exchange).sizes();
                    self.sizes.push(EdgeSizes {
                        from,
                        to,
                        partitions,
                    });
                }
                shared.release_exchange(exchange);
            }
        }
    }

    pub(super) fn release_all(&mut self, shared: &mut Shared) {
        // The end of the query takes its directory with it, unless something in there is kept.
        let stays = !self.mailboxes.kept.is_empty();

        for edge in self.edges.values_mut() {
            match edge.exchange.take() {
                Some(exchange) if edge.is_kept || stays => shared.release_exchange(exchange),
                Some(exchange) => _ = shared.exchanges.remove_user(exchange),
                None => {}
            }
        }
    }
}

fn read_commits(bytes: &[u8]) -> Option<BTreeMap<StageId, Vec<Piece>>> {
    let mut committed = BTreeMap::new();
    for commit in Commits::decode(bytes).ok()?.outputs {
        let pieces = Piece::unpack(&commit.pieces)?;
        if committed.insert(StageId(commit.to), pieces).is_some() {
            return None;
        }
    }
    Some(committed)
}
