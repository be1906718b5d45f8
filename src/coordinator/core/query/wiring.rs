//! A query's materialized edges: what its producers commit, and which copies its consumers read.
//!
//! Each time that a stage's group is released:
//!
//! 1. `lacking` finds the inputs that must be made again first.
//! 2. `begin_reading` takes a snapshot of each input. Their digests are the stage's *basis*. If its
//!    earlier tasks had another, the query starts the whole stage anew.
//! 3. `begin_writing` gives that basis to the stage's outputs, which drop what was built on another.
//! 4. `commit` takes each success that still has that basis, and names the stages that have read
//!    another copy of it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use bytes::Bytes;
use prost::Message as _;
use twox_hash::XxHash3_64;

use super::reading::{Area, ListIds, Reading, SharedList, TaskLists};
use super::schedule::{Schedule, ScheduledStage, ScheduledTask};
use super::shape::Shape;
use crate::coordinator::core::cluster::Cluster;
use crate::coordinator::core::exchange::{Committed, EdgeFiles, EdgePath, ExchangeId, fingerprint};
use crate::coordinator::host::Host;
use crate::coordinator::outcomes::{EdgeSizes, PartitionSize};
use crate::coordinator::round::{Round, Selection};
use crate::error::error;
use crate::mailbox::records::Commits;
use crate::plan::Digest;
use crate::wire::message::Blob;
use crate::{Error, Result, StageId};

#[derive(Debug)]
struct RoundEdge {
    from: StageId,
    to: StageId,
    /// The positions of its stages. A kept edge may have only one of them in this round.
    producer: Option<usize>,
    consumer: Option<usize>,
    exchange: ExchangeId,
    is_kept: bool,
    /// The exchange's edition for which this round writes.
    edition: u64,
    /// By the index of the consumer's task.
    selections: HashMap<u32, Selection>,
    reading: Option<Reading>,
    files: BTreeMap<Host, Arc<EdgeFiles>>,
    /// What an edge that is not kept held when its consumer began.
    sizes: Option<Vec<PartitionSize>>,
}

impl RoundEdge {
    /// The partitions and the producers that the consumer's task with this index reads.
    fn area(&self, cluster: &Cluster, index: u32) -> Area {
        let producers = cluster.exchanges.get(self.exchange).producers();
        match self.selections.get(&index) {
            Some(selection) => selection.ranges(producers),
            None => (index..index + 1, 0..producers),
        }
    }

    /// The copy of a producer's output that the consumers read, or would if they began now.
    fn output<'a>(&'a self, cluster: &'a Cluster, producer: u32) -> Option<&'a Committed> {
        match &self.reading {
            Some(reading) => reading.snapshot.output(producer),
            None => cluster.exchanges.get(self.exchange).output(producer),
        }
    }

    /// The same, of all its producers.
    fn outputs<'a>(&'a self, cluster: &'a Cluster) -> impl Iterator<Item = &'a Committed> {
        let producers = cluster.exchanges.get(self.exchange).producers();
        (0..producers).filter_map(move |producer| self.output(cluster, producer))
    }
}

#[derive(Debug, Default)]
struct StageEdges {
    inputs: Vec<usize>,
    outputs: Vec<usize>,
    /// The fingerprint of all else that its tasks have in common. Only kept edges have a use for it.
    recipe: u64,
    /// The fingerprint of the inputs that its tasks have been given.
    basis: Option<u64>,
}

/// One producer of one edge.
#[derive(Clone, Copy, Debug)]
pub(super) struct OutputName {
    pub(super) from: StageId,
    pub(super) to: StageId,
    pub(super) producer: u32,
    /// The task that makes it, if the round runs that.
    pub(super) task: Option<usize>,
}

/// What a task has committed, for each edge that leaves its stage.
pub(super) type Outputs = Vec<(usize, Committed)>;

#[derive(Debug)]
pub(super) struct Wiring {
    edges: Vec<RoundEdge>,
    /// By the stages' positions in the schedule.
    stages: Vec<StageEdges>,
    pub(super) quota: u64,
    list_ids: ListIds,
}

impl Wiring {
    /// Gives each edge its exchange.
    pub(super) fn new(
        cluster: &mut Cluster,
        round: &Round,
        plan: &Digest,
        shape: &Shape,
        schedule: &Schedule,
    ) -> Self {
        let numbered = schedule.stages.iter().enumerate();
        let positions: HashMap<_, _> = numbered.map(|(at, stage)| (stage.id, at)).collect();
        let is_any_kept = !round.kept.is_empty();
        let of_round = is_any_kept.then(|| [&round.params, &round.context].map(of_blob));
        let without_edges = |stage: &ScheduledStage| {
            let broadcasts = Vec::from_iter(round.broadcasts.of(stage.id).map(|it| it.id()));
            StageEdges {
                recipe: fingerprint((plan, stage.id, of_round, broadcasts)),
                ..StageEdges::default()
            }
        };
        let mut stages: Vec<_> = schedule.stages.iter().map(without_edges).collect();
        let mut edges = Vec::with_capacity(shape.edges.len());

        for &(from, to) in &shape.edges {
            let kept = round.kept.get(&(from, to));
            let exchange = match kept {
                Some(handle) => {
                    cluster.exchanges.add_user(handle.number);
                    handle.number
                }
                None => {
                    let id = cluster.next_id();
                    let width = |stage| round.placement[&stage].tasks;
                    cluster.exchanges.create(id, width(from), width(to));
                    id
                }
            };

            let [producer, consumer] = [from, to].map(|stage| positions.get(&stage).copied());
            if let Some(producer) = producer {
                stages[producer].outputs.push(edges.len());
            }
            let selections = Vec::from_iter(round.selections_of(from, to));
            if let Some(consumer) = consumer {
                // Selections divide the rows among all its tasks, even those that do not run now.
                let stage = &mut stages[consumer];
                stage.recipe = fingerprint((stage.recipe, &selections));
                stage.inputs.push(edges.len());
            }
            let selections = selections.into_iter();
            edges.push(RoundEdge {
                from,
                to,
                producer,
                consumer,
                exchange,
                is_kept: kept.is_some(),
                edition: cluster.exchanges.get(exchange).edition(),
                selections: selections.map(|(index, it)| (index, it.clone())).collect(),
                reading: None,
                files: BTreeMap::new(),
                sizes: None,
            });
        }

        Self {
            edges,
            stages,
            quota: round.mailbox_quota,
            list_ids: ListIds::default(),
        }
    }

    /// Makes the kept outputs missing that this round is about to write again.
    pub(super) fn supersede(&mut self, cluster: &mut Cluster, round: &Round, schedule: &Schedule) {
        for number in 0..self.edges.len() {
            let edge = &self.edges[number];
            let Some(stage) = edge.producer.filter(|_| edge.is_kept) else {
                continue;
            };
            let share = |task: &ScheduledTask| {
                let index = task.outcome.index;
                let params = round.task_params.get(&(edge.from, index)).map(of_blob);
                (index, fingerprint(params))
            };
            let tasks = &schedule.tasks[schedule.stages[stage].tasks.clone()];
            let shares: Vec<_> = tasks.iter().map(share).collect();
            if shares.is_empty() {
                continue;
            }

            let exchange = cluster.exchanges.get_mut(edge.exchange);
            exchange.supersede(self.recipe_of(stage, edge), &shares);
            self.edges[number].edition = exchange.edition();
        }
    }

    fn recipe_of(&self, producer: usize, edge: &RoundEdge) -> u64 {
        fingerprint((self.stages[producer].recipe, edge.to))
    }

    /// Fails if a stage is to run again into only some of the kept outputs that it wrote together.
    pub(super) fn check_siblings(&self, cluster: &Cluster, schedule: &Schedule) -> Result<()> {
        for (position, stage) in self.stages.iter().enumerate() {
            if schedule.stages[position].tasks.is_empty() {
                continue;
            }
            let outputs = stage.outputs.iter().map(|it| &self.edges[*it]);
            let written: BTreeSet<_> = outputs.clone().map(|edge| edge.exchange).collect();

            for edge in outputs {
                let recipe = self.recipe_of(position, edge);
                let mut siblings = cluster.exchanges.siblings(edge.exchange);
                if cluster.exchanges.get(edge.exchange).is_made_by(recipe)
                    && siblings.any(|it| !written.contains(&it))
                {
                    return Err(error!(
                        InvalidInput,
                        "stage {} wrote its outputs for stage {} together with others that this round \
                         does not keep, and may write other rows this time; keep all its outputs in \
                         the round, or drop the others",
                        edge.from,
                        edge.to
                    ));
                }
            }
        }
        Ok(())
    }

    pub(super) fn writes(&self, stage: usize) -> bool {
        !self.stages[stage].outputs.is_empty()
    }

    /// A host is told of every kept edge when the query opens there, so it must hear when each may go.
    pub(super) fn on_opened(&mut self, cluster: &Cluster, host: Host, ticket: u64) {
        for edge in &mut self.edges {
            if edge.is_kept && edge.producer.is_some() {
                files_on(edge, cluster, host, ticket);
            }
        }
    }

    pub(super) fn on_host_out(&mut self, host: Host) {
        for edge in &mut self.edges {
            edge.files.remove(&host);
        }
    }

    /// Lets go of everything.
    pub(super) fn close(&mut self, cluster: &mut Cluster) {
        for edge in &mut self.edges {
            edge.reading = None;
            edge.files.clear();
            cluster.exchanges.remove_user(edge.exchange);
        }
    }

    pub(super) fn into_sizes(self) -> Vec<EdgeSizes> {
        let sizes = |edge: RoundEdge| {
            Some(EdgeSizes {
                from: edge.from,
                to: edge.to,
                partitions: edge.sizes?,
            })
        };
        self.edges.into_iter().filter_map(sizes).collect()
    }
}

/// The consumers' side.
impl Wiring {
    /// The inputs that are missing or lost, of those tasks of a stage that `is_counted` picks.
    pub(super) fn lacking(
        &self,
        cluster: &Cluster,
        schedule: &Schedule,
        stage: usize,
        is_counted: impl Fn(&ScheduledTask) -> bool,
        is_lacking: impl Fn(Option<&Committed>) -> bool,
    ) -> Vec<OutputName> {
        let tasks = &schedule.tasks[schedule.stages[stage].tasks.clone()];
        let mut lacking = Vec::new();

        for edge in self.stages[stage].inputs.iter().map(|it| &self.edges[*it]) {
            // Each producer is looked at once, however many tasks read it.
            let counted = tasks.iter().filter(|task| is_counted(task));
            let read = counted.map(|task| edge.area(cluster, task.outcome.index).1);
            let mut read: Vec<_> = read.collect();
            read.sort_unstable_by_key(|range| range.start);
            let mut next = 0;
            for range in read {
                let producers = range.start.max(next)..range.end;
                next = next.max(range.end);
                let producers =
                    producers.filter(|producer| is_lacking(edge.output(cluster, *producer)));
                lacking.extend(producers.map(|producer| name(edge, schedule, producer)));
            }
        }
        lacking
    }

    /// Fixes what a stage's tasks read from now on. False, and nothing is fixed, if that is not what
    /// its earlier tasks read.
    pub(super) fn begin_reading(
        &mut self,
        cluster: &mut Cluster,
        schedule: &Schedule,
        stage: usize,
    ) -> Result<bool> {
        let inputs = self.stages[stage].inputs.clone();
        let mut contents = Vec::new();
        for &input in &inputs {
            self.check_not_taken_over(cluster, input)?;
            let edge = &self.edges[input];
            contents.push(match &edge.reading {
                Some(reading) => reading.snapshot.content(),
                None => cluster.exchanges.get(edge.exchange).content(),
            });
        }

        let basis = fingerprint(contents);
        if *self.stages[stage].basis.get_or_insert(basis) != basis {
            return Ok(false);
        }

        for &input in &inputs {
            if self.edges[input].reading.is_none() {
                self.take_snapshot(cluster, schedule, input)?;
            }
        }
        Ok(true)
    }

    /// Fails if another round has written, in another way, outputs that this one writes and reads.
    fn check_not_taken_over(&self, cluster: &Cluster, edge: usize) -> Result<()> {
        let edge = &self.edges[edge];
        let exchange = cluster.exchanges.get(edge.exchange);
        let Some(own) = edge.producer.and_then(|stage| self.stages[stage].basis) else {
            return Ok(());
        };

        if exchange.edition() != edge.edition || exchange.basis().is_some_and(|it| it != own) {
            return Err(error!(
                Superseded,
                "another round has run stage {} in another way, so stage {} cannot read what this one \
                 wrote; give each of those rounds outputs of its own",
                edge.from,
                edge.to
            ));
        }
        Ok(())
    }

    fn take_snapshot(
        &mut self,
        cluster: &mut Cluster,
        schedule: &Schedule,
        number: usize,
    ) -> Result<()> {
        let edge = &mut self.edges[number];
        let stage = edge.consumer.expect("it is an input");
        let exchange = cluster.exchanges.get_mut(edge.exchange);

        // What a last stage has returned is out of reach, so it can only be guarded.
        let is_last = self.stages[stage].outputs.is_empty();
        let recipe = self.stages[stage].recipe;
        if is_last && !exchange.begin_results(edge.to, recipe, schedule.stages[stage].is_whole) {
            return Err(error!(
                Superseded,
                "only some tasks of stage {} are to run, but stage {} has written other rows since the \
                 rest read it; drop their results, and run the whole stage again",
                edge.to,
                edge.from
            ));
        }

        let snapshot = exchange.snapshot();
        if !edge.is_kept {
            edge.sizes = Some(snapshot.sizes());
        }
        let reading = Reading::new(snapshot, edge.from.0, &cluster.peers, &mut self.list_ids)?;
        edge.reading = Some(reading);
        Ok(())
    }

    /// Whether a task can be told of all its inputs.
    pub(super) fn has_inputs(&self, cluster: &Cluster, task: &ScheduledTask) -> bool {
        self.stages[task.stage].inputs.iter().all(|input| {
            let edge = &self.edges[*input];
            let (_, producers) = edge.area(cluster, task.outcome.index);
            let reading = edge.reading.as_ref();
            reading.is_some_and(|it| it.snapshot.missing(&producers).is_empty())
        })
    }

    /// The encoded `Inputs` of a task that [has them](Self::has_inputs), and the lists that it shares.
    pub(super) fn inputs(
        &mut self,
        cluster: &Cluster,
        task: &ScheduledTask,
    ) -> Result<(Bytes, Vec<SharedList>)> {
        let index = task.outcome.index;
        let mut lists = TaskLists::default();

        for &input in &self.stages[task.stage].inputs {
            let edge = &mut self.edges[input];
            let area = edge.area(cluster, index);
            let reading = edge.reading.as_mut().expect("its group is released");
            if edge.selections.contains_key(&index) {
                reading.add_selection(&mut lists, area, &cluster.peers, &mut self.list_ids)?;
            } else {
                reading.add_partition(&mut lists, area, &cluster.peers);
            }
        }
        Ok((lists.own.encode_to_vec().into(), lists.shared))
    }

    /// Has a stage's next tasks read whatever this round's producers have written by then. Outputs
    /// that the round only reads stay as they were.
    pub(super) fn pause_reading(&mut self, stage: usize) {
        for &input in &self.stages[stage].inputs {
            let edge = &mut self.edges[input];
            if edge.producer.is_some() {
                edge.reading = None;
            }
        }
    }

    /// Forgets what a stage has read, since all its tasks are to run again.
    pub(super) fn forget_basis(&mut self, stage: usize) {
        self.stages[stage].basis = None;
    }

    /// Lets go of what a stage has read. An edge that is not kept loses its files unless `retains`,
    /// and its directory too unless a producer `may_repeat`.
    pub(super) fn end_reading(
        &mut self,
        cluster: &mut Cluster,
        stage: usize,
        retains: bool,
        may_repeat: bool,
    ) {
        for &input in &self.stages[stage].inputs {
            let edge = &mut self.edges[input];
            edge.reading = None;
            if !edge.is_kept && !retains {
                cluster.exchanges.get_mut(edge.exchange).drop_outputs();
            }
            if !edge.is_kept && !may_repeat {
                edge.files.clear();
            }
        }
    }

    /// Makes an output missing that a task of `stage` could not read, and with it all its other
    /// inputs on that host if that could not be reached. Returns the output, and its host unless it
    /// has been replaced since.
    pub(super) fn on_unreadable(
        &self,
        cluster: &mut Cluster,
        schedule: &Schedule,
        stage: usize,
        report: &crate::error::Unreadable,
    ) -> Option<(OutputName, Option<Host>)> {
        let mut inputs = self.stages[stage].inputs.iter().map(|it| &self.edges[*it]);
        let edge = inputs.clone().find(|edge| edge.from.0 == report.stage)?;
        let is_it = |output: &&Committed| {
            (output.producer, output.attempt, output.files.path.ticket)
                == (report.producer, report.attempt, report.ticket)
        };
        let output = edge.output(cluster, report.producer);
        let name = name(edge, schedule, report.producer);
        let Some(output) = output.filter(is_it) else {
            return Some((name, None));
        };

        let host = output.host();
        output.mark_unreadable();
        if report.is_whole_host {
            let outputs = inputs.clone().flat_map(|edge| edge.outputs(cluster));
            outputs
                .filter(|it| it.host() == host)
                .for_each(Committed::mark_unreadable);
        }
        for edge in &mut inputs {
            cluster
                .exchanges
                .get_mut(edge.exchange)
                .drop_lost_outputs(&cluster.peers);
        }
        Some((name, Some(host)))
    }

    /// Whether any stage reads, or is yet to read, something that is on `host`.
    #[cfg(feature = "net")]
    pub(super) fn reads_from(&self, cluster: &Cluster, host: Host) -> bool {
        let read = self.edges.iter().filter(|edge| edge.consumer.is_some());
        let mut outputs = read.flat_map(|edge| edge.outputs(cluster));
        outputs.any(|output| output.host() == host)
    }
}

/// The producers' side.
impl Wiring {
    /// Notes that a stage that has [begun to read](Self::begin_reading) is about to write.
    pub(super) fn begin_writing(&self, cluster: &mut Cluster, stage: usize) {
        let StageEdges {
            inputs,
            outputs,
            basis,
            ..
        } = &self.stages[stage];
        let basis = basis.expect("it has begun to read");
        let parents: Vec<_> = inputs.iter().map(|it| self.edges[*it].exchange).collect();

        // If another round has replaced an input meanwhile, what is built on the old one must not stay.
        let is_outdated = inputs.iter().map(|it| &self.edges[*it]).any(|edge| {
            let content = cluster.exchanges.get(edge.exchange).content();
            edge.reading
                .as_ref()
                .is_some_and(|it| it.snapshot.content() != content)
        });
        if is_outdated {
            return;
        }

        let outputs = outputs.iter().map(|it| &self.edges[*it]);
        let kept = outputs.clone().filter(|edge| edge.is_kept);
        let siblings: Vec<_> = kept.map(|edge| (edge.exchange, edge.edition)).collect();
        let exchanges = &mut cluster.exchanges;
        for edge in outputs {
            if exchanges.get(edge.exchange).edition() == edge.edition {
                exchanges.begin_writing(edge.exchange, basis, &parents, &siblings);
            }
        }
    }

    /// Reads what a task has committed on `host`. Every edge that leaves its stage must have an output.
    pub(super) fn read_commits(
        &mut self,
        cluster: &Cluster,
        task: &ScheduledTask,
        (host, ticket): (Host, u64),
        encoded: &[u8],
    ) -> Result<Outputs> {
        let index = task.outcome.index;
        let from = task.outcome.stage;
        let malformed = || {
            error!(
                Protocol,
                "task {index} of stage {from} reported a mailbox that is not its own"
            )
        };

        let mut commits = BTreeMap::new();
        for commit in Commits::decode(encoded).map_err(|_| malformed())?.outputs {
            if commits.insert(commit.to, commit).is_some() {
                return Err(malformed());
            }
        }

        let mut outputs = Vec::new();
        for &number in &self.stages[task.stage].outputs {
            let edge = &mut self.edges[number];
            let to = edge.to;
            let commit = commits.get(&to.0).ok_or_else(|| {
                error!(
                    Failed,
                    "the mailbox from stage {from} task {index} to stage {to} is missing; its producer \
                     succeeded without committing its output"
                )
            })?;

            let partitions = cluster.exchanges.get(edge.exchange).partitions();
            let files = files_on(edge, cluster, host, ticket);
            let output = Committed::new(files, index, task.outcome.attempt, commit, partitions);
            outputs.push((number, output.ok_or_else(malformed)?));
        }
        Ok(outputs)
    }

    /// Removes what an attempt that does not count may have written.
    pub(super) fn discard(
        &mut self,
        cluster: &Cluster,
        task: &ScheduledTask,
        (host, ticket): (Host, u64),
    ) {
        for &number in &self.stages[task.stage].outputs {
            let files = files_on(&mut self.edges[number], cluster, host, ticket);
            files.discard(task.outcome.index, task.outcome.attempt);
        }
    }

    /// Puts a task's outputs in their exchanges. Returns the stages that have read other ones.
    pub(super) fn commit(&self, cluster: &mut Cluster, mut outputs: Outputs) -> Vec<usize> {
        outputs.retain(|(edge, output)| {
            self.is_current(cluster, *edge) && !output.is_lost(&cluster.peers)
        });

        // If another round's attempt came first, that one stands. The outputs of one task belong
        // together, so if any is wanted, all are taken.
        let is_wanted = |(edge, output): &(usize, Committed)| {
            let exchange = cluster.exchanges.get(self.edges[*edge].exchange);
            exchange.output(output.producer).is_none()
        };
        if !outputs.iter().any(is_wanted) {
            return Vec::new();
        }

        let mut misled = Vec::new();
        for (edge, output) in outputs {
            let edge = &self.edges[edge];
            if cluster.exchanges.commit(edge.exchange, output) {
                misled.extend(edge.consumer.filter(|it| self.stages[*it].basis.is_some()));
            }
        }
        misled
    }

    /// Whether what a stage's tasks write would be dropped, since something upstream has changed.
    pub(super) fn writes_in_vain(&self, cluster: &Cluster, stage: usize) -> bool {
        let mut outputs = self.stages[stage].outputs.iter();
        outputs.any(|edge| !self.is_current(cluster, *edge))
    }

    /// The tasks of this round whose kept outputs are missing, and that it could make as it did before.
    /// What another round has voided, or has taken the inputs of, is for the engine to run again.
    pub(super) fn unkept(&self, cluster: &Cluster, schedule: &Schedule) -> Vec<usize> {
        let mut tasks = Vec::new();
        for (number, edge) in self.edges.iter().enumerate() {
            if let Some(stage) = edge.producer
                && edge.is_kept
                && self.is_current(cluster, number)
            {
                let exchange = cluster.exchanges.get(edge.exchange);
                let is_missing = |task: &usize| {
                    exchange
                        .output(schedule.tasks[*task].outcome.index)
                        .is_none()
                };
                tasks.extend(schedule.stages[stage].tasks.clone().filter(is_missing));
            }
        }

        let lacks_foreign_input = |stage| {
            let missing = self.lacking(cluster, schedule, stage, |_| true, |it| it.is_none());
            missing.iter().any(|output| output.task.is_none())
        };
        if !tasks.is_empty() && (0..self.stages.len()).any(lacks_foreign_input) {
            tasks.clear();
        }
        tasks
    }

    /// Whether an edge's exchange still takes outputs that are made as this round makes them.
    fn is_current(&self, cluster: &Cluster, edge: usize) -> bool {
        let edge = &self.edges[edge];
        let exchange = cluster.exchanges.get(edge.exchange);
        let basis = edge.producer.and_then(|stage| self.stages[stage].basis);
        exchange.edition() == edge.edition && basis.is_some() && exchange.basis() == basis
    }
}

impl OutputName {
    pub(super) fn missing_error(self) -> Error {
        let Self {
            from, to, producer, ..
        } = self;
        let error = error!(
            NotFound,
            "the output of task {producer} of stage {from}, which stage {to} reads, is missing; run \
             that task again"
        );
        error.about(self.task_name())
    }

    pub(super) fn task_name(self) -> crate::error::TaskName {
        crate::error::TaskName {
            stage: self.from.0,
            index: self.producer,
            worker: None,
        }
    }
}

fn of_blob(blob: &Blob) -> u64 {
    fingerprint((XxHash3_64::oneshot(blob.get().bytes), blob.get().tag.0))
}

fn name(edge: &RoundEdge, schedule: &Schedule, producer: u32) -> OutputName {
    OutputName {
        from: edge.from,
        to: edge.to,
        producer,
        task: edge
            .producer
            .and_then(|stage| schedule.find(stage, producer)),
    }
}

fn files_on<'a>(
    edge: &'a mut RoundEdge,
    cluster: &Cluster,
    host: Host,
    ticket: u64,
) -> &'a Arc<EdgeFiles> {
    edge.files.entry(host).or_insert_with(|| {
        cluster.discards.keep(EdgePath {
            connection: cluster.peers.connection(host),
            ticket,
            from: edge.from.0,
            to: edge.to.0,
        })
    })
}
