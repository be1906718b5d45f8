//! What the engine asks a coordinator to run.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::time::Duration;

use super::host::Host;
use crate::error::error;
use crate::plan::Private;
use crate::wire::message::Blob;
use crate::{Content, Error, Keep, Key, StageId};

/// The coordinator keeps a few hundred bytes for each task.
const MAX_TASKS_PER_STAGE: usize = 1 << 24;

/// Where a task runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Place {
    Coordinator,
    Worker(Host, u32),
    /// On any worker of one of the round's pools.
    Pool(Host, usize),
}

impl Place {
    pub(crate) fn host(self) -> Option<Host> {
        match self {
            Self::Coordinator => None,
            Self::Worker(host, _) | Self::Pool(host, _) => Some(host),
        }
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
#[derive(Clone, Debug, PartialEq, Eq)]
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
#[derive(Clone, Debug)]
#[must_use]
pub struct Round {
    pub(super) key: Key,
    pub(super) placement: BTreeMap<StageId, Vec<Place>>,
    /// Each is sorted, and differs from the others.
    pub(super) pools: Vec<Vec<u32>>,
    pub(super) only: BTreeMap<StageId, BTreeSet<u32>>,
    pub(super) readers: BTreeMap<Host, Keep>,
    pub(super) params: Blob,
    pub(super) context: Blob,
    pub(super) task_params: HashMap<(StageId, u32), Blob>,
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
            staged: false,
            queue: false,
            wait_for_space: false,
            mailbox_quota: u64::MAX,
            pools: Vec::new(),
            only: BTreeMap::new(),
            attempts: 1,
            absent_timeout: None,
            job: None,
            kept: BTreeMap::new(),
            selections: BTreeMap::new(),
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
        let places = workers
            .into_iter()
            .map(|worker| Place::Worker(host, worker));
        self.placement.entry(stage).or_default().extend(places);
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
        let placed = self.placement.get(&stage).map_or(0, Vec::len);
        if placed + tasks as usize > MAX_TASKS_PER_STAGE {
            let error = error!(
                TooLarge,
                "stage {stage} would have more than {MAX_TASKS_PER_STAGE} tasks; give each more to do"
            );
            self.mistake.get_or_insert(error);
            return self;
        }

        let mut workers: Vec<u32> = workers.into_iter().collect();
        workers.sort_unstable();
        workers.dedup();

        let known = self.pools.iter().position(|pool| *pool == workers);
        let pool = known.unwrap_or(self.pools.len());
        if known.is_none() {
            self.pools.push(workers);
        }

        let places = std::iter::repeat_n(Place::Pool(host, pool), tasks as usize);
        self.placement.entry(stage).or_default().extend(places);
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
        self.placement
            .entry(stage)
            .or_default()
            .push(Place::Coordinator);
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

    /// Starts a stage only when those that feed it through [materialized](crate::Edge::Materialized)
    /// edges have succeeded. Otherwise all stages start at once.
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

    /// Runs a task up to `count` times in all, if its worker dies or reports a
    /// [retryable](crate::Failure::retryable) failure. The default is once.
    ///
    /// A task is tried again where it was placed, so the round [queues](Self::queue) its tasks. One
    /// that streams to or from another stage, or runs in the coordinator, is never tried again.
    pub fn attempts(self, count: u32) -> Self {
        Self {
            attempts: count,
            queue: self.queue || count > 1,
            ..self
        }
    }

    /// Sets what the task with this index of stage `to` reads from stage `from`. Without it, a task
    /// reads the partition that has its own index, from every producer. A task has at most one
    /// selection from each stage.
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
        self.kept.insert((from, to), outputs);
        self.staged()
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
