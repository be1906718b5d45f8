use std::collections::{BTreeMap, HashMap};

use crate::plan::Private;
use crate::wire::message::Blob;
use crate::{Content, Error, Keep, Key, StageId};

/// One host's writer, as one [`Coordinator`](crate::Coordinator) knows it.
///
/// One that comes from a [`Link`](crate::Link) is retired when the link's last clone is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Host {
    pub(crate) coordinator: u64,
    pub(crate) index: usize,
}

/// A worker on a host, or `None` for the coordinator.
pub(super) type Place = Option<(Host, u32)>;

/// One execution of some of a plan's stages: where they run, and with what.
///
/// Stages that are not placed do not run, and hosts that are not named get nothing. Mistakes are
/// reported by [`Coordinator::dispatch`](crate::Coordinator::dispatch), before anything is sent.
///
/// ```
/// # use plancast::{Coordinator, Round, StageId};
/// # let coordinator = Coordinator::builder().build()?;
/// # let links = (coordinator.link("a")?, coordinator.link("b")?);
/// # let (a, b) = (links.0.host(), links.1.host());
/// # let (scan, join) = (StageId(0), StageId(1));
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
    pub(super) readers: BTreeMap<Host, Keep>,
    pub(super) params: Blob,
    pub(super) context: Blob,
    pub(super) task_params: HashMap<(StageId, u32), Blob>,
    pub(super) staged: bool,
    pub(super) queue: bool,
    pub(super) wait_for_space: bool,
    pub(super) mailbox_quota: u64,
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
        let places = workers.into_iter().map(|worker| Some((host, worker)));
        self.placement.entry(stage).or_default().extend(places);
        self
    }

    /// Runs `stage` in this process: [`Query::next_local`](crate::Query::next_local) hands it over
    /// when its turn comes.
    pub fn place_in_coordinator(mut self, stage: StageId) -> Self {
        self.placement.entry(stage).or_default().push(None);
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

    pub(crate) fn key(&self) -> Key {
        self.key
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
