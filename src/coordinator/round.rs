//! What the engine asks a coordinator to run.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::ops::Range;
use std::time::Duration;

use super::host::Host;
use crate::error::error;
use crate::plan::{Private, StageBroadcasts};
use crate::wire::message::Blob;
use crate::{Broadcast, Content, Error, Keep, Key, StageId};

/// The coordinator keeps a few hundred bytes for each task.
const MAX_TASKS_PER_STAGE: u32 = 1 << 24;

/// Where a task runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Place {
    Coordinator,
    Worker(Host, u32),
    /// On any worker of one of the round's sets.
    AnyOf(Host, usize),
    /// On any worker of any host of one of the round's pools.
    Pool(usize),
}

impl Place {
    pub(crate) fn host(self) -> Option<Host> {
        match self {
            Self::Coordinator | Self::Pool(_) => None,
            Self::Worker(host, _) | Self::AnyOf(host, _) => Some(host),
        }
    }
}

/// Where the tasks of one stage run.
#[derive(Clone, Debug, Default)]
pub(super) struct Placement {
    /// In the order of their indexes, each with its number of tasks. None is empty.
    pub(super) runs: Vec<(Place, u32)>,
    pub(super) tasks: u32,
}

impl Placement {
    pub(super) fn push(&mut self, place: Place, tasks: u32) {
        self.tasks += tasks;
        match self.runs.last_mut() {
            Some((last, count)) if *last == place => *count += tasks,
            _ if tasks == 0 => {}
            _ => self.runs.push((place, tasks)),
        }
    }

    /// The place of each task.
    pub(super) fn places(&self) -> impl Iterator<Item = Place> {
        let runs = self.runs.iter();
        runs.flat_map(|&(place, tasks)| std::iter::repeat_n(place, tasks as usize))
    }
}

/// Workers of several hosts, of which any may take a task. See [`Round::place_on_pool`].
///
/// ```
/// # use plancast::{Coordinator, Round, StageId, WorkerPool};
/// # let coordinator = Coordinator::builder().build()?;
/// # let links = (coordinator.link("a")?, coordinator.link("b")?);
/// # let (a, b, scan) = (links.0.host(), links.1.host(), StageId(0));
/// let pool = WorkerPool::new().with(a, 0..8).with(b, 0..4);
/// let round = Round::new(coordinator.key(7, 1, 0)).place_on_pool(scan, &pool, 1000).attempts(4);
/// # Ok::<(), plancast::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct WorkerPool(BTreeMap<Host, BTreeSet<u32>>);

impl WorkerPool {
    /// A pool with no workers yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds these workers of `host`.
    pub fn with(mut self, host: Host, workers: impl IntoIterator<Item = u32>) -> Self {
        self.0.entry(host).or_default().extend(workers);
        self
    }
}

/// Names a job or its outputs, among those of every coordinator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HandleId {
    pub(crate) coordinator: u64,
    pub(crate) number: u64,
}

/// What one task reads of a stage's outputs.
///
/// ```
/// use plancast::Selection;
///
/// let four_small_partitions = Selection::partitions(0..4);
/// let half_of_a_skewed_one = Selection::partitions(4..5).producers(0..50);
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Selection {
    pub(crate) partitions: Range<u32>,
    pub(crate) producers: Option<Range<u32>>,
}

impl Selection {
    /// These partitions, of every producer. Give each task all of them to make a broadcast of a
    /// shuffle.
    pub fn partitions(partitions: Range<u32>) -> Self {
        Self {
            partitions,
            producers: None,
        }
    }

    /// Only what the producers with these indexes wrote.
    pub fn producers(self, producers: Range<u32>) -> Self {
        Self {
            producers: Some(producers),
            ..self
        }
    }

    /// Its partitions and its producers, of a stage that has this many.
    pub(super) fn ranges(&self, producers: u32) -> (Range<u32>, Range<u32>) {
        let chosen = self.producers.clone().unwrap_or(0..producers);
        let reads_nothing = self.partitions.start == self.partitions.end;
        (
            self.partitions.clone(),
            if reads_nothing { 0..0 } else { chosen },
        )
    }
}

/// One execution of some of a plan's stages: where they run, and with what.
///
/// Stages that are not placed do not run, and hosts that are not named get nothing. Mistakes are
/// reported by [`Coordinator::dispatch`](crate::Coordinator::dispatch), before anything is sent.
///
/// ```
/// # use plancast::{Coordinator, Round, StageId};
/// # let coordinator = Coordinator::builder().build()?;
/// # let links = (coordinator.link("a")?, coordinator.link("b")?);
/// # let a = links.0.host();
/// # let b = links.1.host();
/// # let scan = StageId(0);
/// # let join = StageId(1);
/// let round = Round::new(coordinator.key(7, 1, 0))
///     .place(scan, a, 0..8)
///     .place(scan, b, 0..4)
///     .place(join, a, [8])
///     .params("1995-03-15");
/// # Ok::<(), plancast::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Round {
    pub(super) key: Key,
    pub(super) placement: BTreeMap<StageId, Placement>,
    /// Each is sorted, and differs from the others.
    pub(super) worker_sets: Vec<Vec<u32>>,
    set_positions: BTreeMap<Vec<u32>, usize>,
    /// Each host of each pool, with its set of workers. No two pools are equal.
    pub(super) pools: Vec<Vec<(Host, usize)>>,
    pub(super) only: BTreeMap<StageId, BTreeSet<u32>>,
    pub(super) readers: BTreeMap<Host, Keep>,
    pub(super) params: Blob,
    pub(super) context: Blob,
    pub(super) task_params: HashMap<(StageId, u32), Blob>,
    pub(super) broadcasts: StageBroadcasts,
    pub(super) staged: bool,
    pub(super) queue: bool,
    pub(super) wait_for_space: bool,
    pub(super) mailbox_quota: u64,
    pub(super) attempts: u32,
    pub(super) absent_timeout: Option<Duration>,
    pub(super) job: Option<HandleId>,
    /// By producer and consumer.
    pub(super) kept: BTreeMap<(StageId, StageId), HandleId>,
    /// By producer, consumer, and the index of the consumer's task.
    pub(super) selections: BTreeMap<(StageId, StageId, u32), Selection>,
    /// The edges of which some outputs may stay unread.
    pub(super) unread: BTreeSet<(StageId, StageId)>,
    pub(super) mistake: Option<Error>,
}

impl Round {
    /// A round that runs nothing yet. Take the key from
    /// [`Coordinator::key`](crate::Coordinator::key), unless it must be the same after a restart.
    pub fn new(key: Key) -> Self {
        Self {
            key,
            placement: BTreeMap::new(),
            readers: BTreeMap::new(),
            params: Blob::default(),
            context: Blob::default(),
            task_params: HashMap::new(),
            broadcasts: StageBroadcasts::default(),
            staged: false,
            queue: false,
            wait_for_space: false,
            mailbox_quota: u64::MAX,
            worker_sets: Vec::new(),
            set_positions: BTreeMap::new(),
            pools: Vec::new(),
            only: BTreeMap::new(),
            attempts: 1,
            absent_timeout: None,
            job: None,
            kept: BTreeMap::new(),
            selections: BTreeMap::new(),
            unread: BTreeSet::new(),
            mistake: None,
        }
    }

    /// Gives `stage` to the [inboxes](crate::Inbox) of these workers. Call it once for each host
    /// that runs the stage; the tasks are [numbered](crate::Task::index) in that order. A host
    /// may be given no workers, but the stage needs one somewhere.
    pub fn place(
        mut self,
        stage: StageId,
        host: Host,
        workers: impl IntoIterator<Item = u32>,
    ) -> Self {
        self.placement.entry(stage).or_default();
        for worker in workers {
            self.add_tasks(stage, Place::Worker(host, worker), 1);
            if self.mistake.is_some() {
                break;
            }
        }
        self
    }

    /// Adds `tasks` tasks of `stage` on `host`, each for whichever of `workers` is free first. There
    /// can be up to 16,777,216 in a stage, and on one host as many as its writer's
    /// [backlog limit](crate::ServiceBuilder::backlog_limit) holds. The round then [queues](Self::queue) its tasks.
    ///
    /// Tasks of stages that stream to each other must all run at once. So they need as many workers,
    /// and the sets of workers that they use on one host must be equal or have no worker in common.
    pub fn place_on_any(
        mut self,
        stage: StageId,
        host: Host,
        workers: impl IntoIterator<Item = u32>,
        tasks: u32,
    ) -> Self {
        let set = self.set_of(workers);
        self.add_tasks(stage, Place::AnyOf(host, set), tasks);
        self.queue()
    }

    /// Adds `tasks` tasks of `stage`, each for any free worker of `pool`, so that a slow host takes
    /// fewer. They wait in the coordinator until a host has room, and pass over a host that is
    /// down or draining. The round then [queues](Self::queue) its tasks, and with
    /// [`attempts`](Self::attempts) it survives the loss of a host.
    ///
    /// Tasks of stages that stream to each other are spread over the hosts at dispatch instead, as if
    /// by [`place_on_any`](Self::place_on_any).
    pub fn place_on_pool(mut self, stage: StageId, pool: &WorkerPool, tasks: u32) -> Self {
        let hosts = pool.0.iter().filter(|(_, workers)| !workers.is_empty());
        let members = hosts.map(|(host, workers)| (*host, self.set_of(workers.iter().copied())));
        let members: Vec<_> = members.collect();

        let known = self.pools.iter().position(|other| *other == members);
        let position = known.unwrap_or(self.pools.len());
        if known.is_none() {
            self.pools.push(members);
        }
        self.add_tasks(stage, Place::Pool(position), tasks);
        self.queue()
    }

    /// Runs only the tasks of `stage` with these indexes, such as those whose
    /// [outputs are missing](crate::KeptOutputs::missing). Place the whole stage all the same: that
    /// numbers its tasks, and the others' hosts hear nothing. There may be none to run.
    pub fn only_tasks(mut self, stage: StageId, indexes: impl IntoIterator<Item = u32>) -> Self {
        self.only.entry(stage).or_default().extend(indexes);
        self
    }

    /// Runs `stage` in this process: [`Query::next_local`](crate::Query::next_local) hands it over
    /// when its turn comes.
    pub fn place_in_coordinator(mut self, stage: StageId) -> Self {
        self.add_tasks(stage, Place::Coordinator, 1);
        self
    }

    /// Publishes the round on `host` under its key, for [readers](crate::Reader) that the engine
    /// notifies itself. They report no outcome. A lease lasts as long as the query's handle.
    pub fn readers(mut self, host: Host, keep: Keep) -> Self {
        self.readers.insert(host, keep);
        self
    }

    /// Sets the parameters, which every reader gets.
    pub fn params(mut self, content: &(impl Content + ?Sized)) -> Self {
        self.params = self.encode(content);
        self
    }

    /// Sets the context, such as a snapshot, which every reader gets.
    pub fn context(mut self, content: &(impl Content + ?Sized)) -> Self {
        self.context = self.encode(content);
        self
    }

    /// Sets what only the task with this index of `stage` gets, such as its list of files.
    pub fn task_params(
        mut self,
        stage: StageId,
        index: u32,
        content: &(impl Content + ?Sized),
    ) -> Self {
        let blob = self.encode(content);
        self.task_params.insert((stage, index), blob);
        self
    }

    /// Lets the tasks of `stage` [read](crate::Task::broadcast) `broadcast`, as a
    /// [plan](crate::PlanBuilder::broadcast) can for all its rounds. The round and its query keep it
    /// alive. One host can get up to 1,024 for a round.
    pub fn broadcast(mut self, stage: StageId, broadcast: &Broadcast) -> Self {
        self.broadcasts.insert(stage, broadcast);
        self
    }

    /// Runs stages in the order of their [materialized](crate::Edge::Materialized) edges. A round that
    /// places both ends of such an edge does that anyway. This also refuses one that places a
    /// consumer without its producer or its kept outputs.
    pub fn staged(self) -> Self {
        Self {
            staged: true,
            ..self
        }
    }

    /// Lets a task wait for a worker that is busy or absent, rather than failing the query.
    pub fn queue(self) -> Self {
        Self {
            queue: true,
            ..self
        }
    }

    /// Fails a [queued](Self::queue) task with `TimedOut` once no worker that may take it has had an
    /// inbox open for this long. A busy worker is still waited for until the query's deadline. Hosts
    /// look every 100 ms.
    pub fn absent_worker_timeout(self, timeout: Duration) -> Self {
        Self {
            absent_timeout: Some(timeout),
            ..self
        }
    }

    /// Runs a task up to `count` times in all, whatever the reason. The default is once. The round
    /// then [queues](Self::queue) its tasks.
    ///
    /// A task runs again if its worker dies or reports a [retryable](crate::Failure::retryable)
    /// failure, and then on another worker if it was placed on several. On a
    /// [pool](Self::place_on_pool) it also does if its host is lost. A producer runs again if its
    /// output is lost and still needed, and if it then writes other rows, so does all that read the
    /// old ones.
    ///
    /// A task that streams to or from another stage, or runs in the coordinator, never runs again.
    pub fn attempts(self, count: u32) -> Self {
        Self {
            attempts: count,
            queue: self.queue || count > 1,
            ..self
        }
    }

    /// Sets what the task with this index of stage `to` reads from stage `from`. Without it, a task
    /// reads the partition that has its own index, from every producer. A task has at most one
    /// selection from each stage. Together the tasks must read everything, unless that is
    /// [waived](Self::allow_unread).
    pub fn select(mut self, from: StageId, to: StageId, index: u32, selection: Selection) -> Self {
        if self
            .selections
            .insert((from, to, index), selection)
            .is_some()
        {
            let error = error!(
                InvalidInput,
                "task {index} of stage {to} has two selections from stage {from}; give it one range \
                 of partitions"
            );
            self.mistake.get_or_insert(error);
        }
        self
    }

    /// Lets the [selections](Self::select) of stage `to` leave some of what stage `from` wrote unread,
    /// as when a filter rules partitions out.
    pub fn allow_unread(mut self, from: StageId, to: StageId) -> Self {
        self.unread.insert((from, to));
        self
    }

    /// Lets the query wait for room in a full store, rather than failing.
    pub fn wait_for_space(self) -> Self {
        Self {
            wait_for_space: true,
            ..self
        }
    }

    /// Limits the bytes that each task may write to mailboxes. By default only the disk does.
    pub fn mailbox_quota(self, bytes: u64) -> Self {
        Self {
            mailbox_quota: bytes,
            ..self
        }
    }

    pub(crate) fn in_job(mut self, job: HandleId) -> Self {
        if self.job.replace(job).is_some_and(|other| other != job) {
            let error = error!(
                InvalidInput,
                "the round is given two jobs; take all its outputs from one"
            );
            self.mistake.get_or_insert(error);
        }
        self
    }

    pub(crate) fn with_kept(mut self, from: StageId, to: StageId, outputs: HandleId) -> Self {
        if self
            .kept
            .insert((from, to), outputs)
            .is_some_and(|other| other != outputs)
        {
            let error = error!(
                InvalidInput,
                "the edge from stage {from} to stage {to} is kept in two outputs; give it one"
            );
            self.mistake.get_or_insert(error);
        }
        self.staged()
    }

    /// Every host that it names.
    pub(super) fn hosts(&self) -> BTreeSet<Host> {
        let runs = self.placement.values().flat_map(|it| &it.runs);
        let placed = runs.filter_map(|(place, _)| place.host());
        let pooled = self.pools.iter().flatten().map(|(host, _)| *host);
        placed
            .chain(pooled)
            .chain(self.readers.keys().copied())
            .collect()
    }

    /// The tasks of a placed stage that this round runs, with their indexes.
    pub(super) fn tasks_of(&self, stage: StageId) -> impl Iterator<Item = (u32, Place)> {
        let only = self.only.get(&stage);
        let tasks = (0..).zip(self.placement[&stage].places());
        tasks.filter(move |(index, _)| only.is_none_or(|only| only.contains(index)))
    }

    /// The selections from one edge, each with the index of its task.
    pub(super) fn selections_of(
        &self,
        from: StageId,
        to: StageId,
    ) -> impl Iterator<Item = (u32, &Selection)> {
        let selections = self.selections.range((from, to, 0)..=(from, to, u32::MAX));
        selections.map(|((.., index), selection)| (*index, selection))
    }

    fn add_tasks(&mut self, stage: StageId, place: Place, tasks: u32) {
        let placement = self.placement.entry(stage).or_default();
        if tasks <= MAX_TASKS_PER_STAGE - placement.tasks {
            return placement.push(place, tasks);
        }

        let error = error!(
            TooLarge,
            "stage {stage} would have more than {MAX_TASKS_PER_STAGE} tasks; give each more to do"
        );
        self.mistake.get_or_insert(error);
    }

    /// The position of this set of workers, which is added if it is new.
    fn set_of(&mut self, workers: impl IntoIterator<Item = u32>) -> usize {
        let mut workers: Vec<u32> = workers.into_iter().collect();
        workers.sort_unstable();
        workers.dedup();

        *self
            .set_positions
            .entry(workers)
            .or_insert_with_key(|workers| {
                self.worker_sets.push(workers.clone());
                self.worker_sets.len() - 1
            })
    }

    fn encode(&mut self, content: &(impl Content + ?Sized)) -> Blob {
        content
            .lend_payload(Private, Blob::new)
            .unwrap_or_else(|error| {
                self.mistake.get_or_insert(error);
                Blob::default()
            })
    }
}

/// Shows how long the parameters are, and not what they hold.
impl fmt::Debug for Round {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tasks = self.placement.iter().map(|(stage, it)| (stage, it.tasks));
        f.debug_struct("Round")
            .field("key", &self.key)
            .field("tasks", &BTreeMap::from_iter(tasks))
            .field("params_len", &self.params.get().bytes.len())
            .field("context_len", &self.context.get().bytes.len())
            .field("attempts", &self.attempts)
            .finish_non_exhaustive()
    }
}
