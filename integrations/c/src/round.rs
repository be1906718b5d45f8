//! Describing a round, and dispatching it.

use std::mem::{self, MaybeUninit};
use std::sync::Mutex;
use std::time::Duration;

use plancast::{Error, ErrorKind, Host, Key, Result, Round, StageId, WorkerPool};

use crate::args::{Growable, array, check_flags, deadline, give, plancast_bytes, plancast_key};
use crate::coordinator::{CoordinatorObject, HostObject, plancast_coordinator, plancast_host};
use crate::plan::{PlanObject, plancast_plan};
use crate::query::{HostHandles, QueryObject, plancast_query};
use crate::status::{call, plancast_status};
use crate::table::{self, Kind, Object, lock, plancast_handle};
use crate::writer::{plancast_keep, read_keep};

/// One execution of some of a plan's stages: where they run, and with what.
pub type plancast_round = plancast_handle;

/// Start a stage only when those that feed it through materialized edges have succeeded. A round
/// that places both ends of such an edge does that anyway. Every host then needs a `mailbox_dir`.
pub const PLANCAST_ROUND_STAGED: u32 = 1;
/// Let a task wait for a worker that is busy or absent, rather than fail the query.
pub const PLANCAST_ROUND_QUEUE: u32 = 2;
/// Let the query wait for room in a full store, rather than fail.
pub const PLANCAST_ROUND_WAIT_FOR_SPACE: u32 = 4;

/// Each task takes memory at once, so a count that was negative must not get that far.
const MAX_TASKS_AT_ONCE: u32 = 1 << 24;

/// What applies to a whole round.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_round_options {
    struct_size: usize,
    /// PLANCAST_ROUND_ flags.
    flags: u32,
    /// The parameters, which every reader gets.
    params: plancast_bytes,
    /// The context, such as a snapshot, which every reader gets.
    context: plancast_bytes,
    /// The most bytes that each task may write to mailboxes. By default only the disk limits them.
    mailbox_quota: u64,
    /// How many times in all a task may run: again if its worker dies, if it reports a failure with
    /// PLANCAST_FAILURE_RETRYABLE, if its host in a pool is lost, or if an output that it wrote or
    /// read is. The default is 1, and more implies PLANCAST_ROUND_QUEUE. A task never runs again if
    /// it streams or runs in the coordinator.
    attempts: u32,
    /// Fails a queued task with PLANCAST_TIMED_OUT once no worker that may take it has had an inbox
    /// open for this long. By default, and for a busy worker, it waits until the query's limit.
    absent_worker_timeout_ms: u32,
}

// SAFETY: it starts with its size and ends with a whole word, and its pointers may be null.
unsafe impl Growable for plancast_round_options {}

struct RoundObject(Mutex<Draft>);

pub(crate) struct Draft {
    round: Round,
    hosts: HostHandles,
    /// The jobs and kept outputs that it names, whose handles may be released before the dispatch.
    pub(crate) held: Vec<Object>,
}

impl Draft {
    pub(crate) fn change(&mut self, change: impl FnOnce(Round) -> Round) {
        // A round's methods take it by value, so an empty one holds its place meanwhile.
        let taken = mem::replace(&mut self.round, Round::new(Key::new(0, 0, 0)));
        self.round = change(taken);
    }
}

impl Kind for RoundObject {
    const NAME: &'static str = "a round";
}

pub(crate) fn with_draft(round: plancast_round, act: impl FnOnce(&mut Draft)) -> Result<()> {
    act(&mut lock(&table::get::<RoundObject>(round)?.0));
    Ok(())
}

pub(crate) fn change(round: plancast_round, change: impl FnOnce(Round) -> Round) -> Result<()> {
    with_draft(round, |draft| draft.change(change))
}

/// Also notes the handle, by which the query will name the host.
fn place(
    round: plancast_round,
    handle: plancast_host,
    place: impl FnOnce(Round, Host) -> Round,
) -> Result<()> {
    let host = table::get::<HostObject>(handle)?.host;
    with_draft(round, |draft| {
        draft.hosts.note(host, handle);
        draft.change(|round| place(round, host));
    })
}

/// Makes a round that runs nothing yet. plancast_dispatch() reports mistakes in its placement.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_round_new(
    key: plancast_key,
    options: *const plancast_round_options,
    round: Option<&mut MaybeUninit<plancast_round>>,
) -> plancast_status {
    call(|| {
        // SAFETY: the header's contract.
        let given = unsafe { Growable::read(options) }?;
        let known = PLANCAST_ROUND_STAGED | PLANCAST_ROUND_QUEUE | PLANCAST_ROUND_WAIT_FOR_SPACE;
        check_flags(given.flags, known)?;

        let mut new = Round::new(key.into())
            .params(given.params.get("params")?)
            .context(given.context.get("context")?);
        if given.flags & PLANCAST_ROUND_STAGED != 0 {
            new = new.staged();
        }
        if given.flags & PLANCAST_ROUND_QUEUE != 0 {
            new = new.queue();
        }
        if given.flags & PLANCAST_ROUND_WAIT_FOR_SPACE != 0 {
            new = new.wait_for_space();
        }

        if given.mailbox_quota != 0 {
            new = new.mailbox_quota(given.mailbox_quota);
        }
        if given.attempts != 0 {
            new = new.attempts(given.attempts);
        }
        if given.absent_worker_timeout_ms != 0 {
            let timeout = Duration::from_millis(given.absent_worker_timeout_ms.into());
            new = new.absent_worker_timeout(timeout);
        }

        let draft = Draft {
            round: new,
            hosts: HostHandles::default(),
            held: Vec::new(),
        };
        give(round, || table::insert(RoundObject(Mutex::new(draft))))
    })
}

/// Gives `stage` to the inboxes of these workers. Call it once for each host that runs the stage.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_round_place(
    round: plancast_round,
    stage: u32,
    host: plancast_host,
    workers: *const u32,
    worker_count: usize,
) -> plancast_status {
    call(|| {
        // SAFETY: the header's contract.
        let workers = unsafe { array(workers, worker_count, "workers") }?;
        place(round, host, |round, host| {
            round.place(StageId(stage), host, workers.iter().copied())
        })
    })
}

/// Adds `task_count` tasks of `stage` on `host`, each for whichever of `workers` is free first. One
/// call can add up to 16,777,216. It implies PLANCAST_ROUND_QUEUE.
///
/// Tasks of stages that stream to each other must all run at once. So they need as many workers, and
/// the sets of workers that they use on one host must be equal or have no worker in common.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_round_place_on_any(
    round: plancast_round,
    stage: u32,
    host: plancast_host,
    workers: *const u32,
    worker_count: usize,
    task_count: u32,
) -> plancast_status {
    call(|| {
        // SAFETY: the header's contract.
        let workers = unsafe { array(workers, worker_count, "workers") }?;
        if task_count > MAX_TASKS_AT_ONCE {
            let why = format!(
                "`task_count` is {task_count}, over the limit of {MAX_TASKS_AT_ONCE}; was it negative?"
            );
            return Err(Error::new(ErrorKind::TooLarge, why));
        }

        place(round, host, |round, host| {
            round.place_on_any(StageId(stage), host, workers.iter().copied(), task_count)
        })
    })
}

/// One host's workers in a pool.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_pool_host {
    host: plancast_host,
    workers: *const u32,
    worker_count: usize,
}

/// Adds `task_count` tasks of `stage`, each for any free worker of any of `hosts`, so that a slow
/// host takes fewer. They pass over a host that is down or draining. It implies
/// PLANCAST_ROUND_QUEUE, and with `attempts` the round survives the loss of a host.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_round_place_on_pool(
    round: plancast_round,
    stage: u32,
    hosts: *const plancast_pool_host,
    host_count: usize,
    task_count: u32,
) -> plancast_status {
    call(|| {
        let mut pool = WorkerPool::new();
        let mut handles = Vec::new();
        // SAFETY: the header's contract.
        for member in unsafe { array(hosts, host_count, "hosts") }? {
            // SAFETY: the header's contract.
            let workers = unsafe { array(member.workers, member.worker_count, "workers") }?;
            let host = table::get::<HostObject>(member.host)?.host;
            pool = pool.with(host, workers.iter().copied());
            handles.push((host, member.host));
        }

        with_draft(round, |draft| {
            for (host, handle) in handles {
                draft.hosts.note(host, handle);
            }
            draft.change(|round| round.place_on_pool(StageId(stage), &pool, task_count));
        })
    })
}

/// Lets the selections of stage `to` leave some of what stage `from` wrote unread. Without it, such
/// a round is refused.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_round_allow_unread(
    round: plancast_round,
    from: u32,
    to: u32,
) -> plancast_status {
    call(|| {
        change(round, |round| {
            round.allow_unread(StageId(from), StageId(to))
        })
    })
}

/// Runs only the tasks of `stage` with these indexes, such as those from plancast_kept_missing().
/// There may be none, and a second call adds more. Place the whole stage all the same: that numbers
/// its tasks, and the others' hosts hear nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_round_only_tasks(
    round: plancast_round,
    stage: u32,
    indexes: *const u32,
    index_count: usize,
) -> plancast_status {
    call(|| {
        // SAFETY: the header's contract.
        let indexes = unsafe { array(indexes, index_count, "indexes") }?;
        change(round, |round| {
            round.only_tasks(StageId(stage), indexes.iter().copied())
        })
    })
}

/// Runs `stage` in the coordinator's process. plancast_query_next_local() hands it over.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_round_place_local(round: plancast_round, stage: u32) -> plancast_status {
    call(|| change(round, |round| round.place_in_coordinator(StageId(stage))))
}

/// Publishes the round on `host` under its key, for readers that the engine notifies itself. They
/// report no outcome. A lease lasts until the query is waited to its end, or released.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_round_readers(
    round: plancast_round,
    host: plancast_host,
    keep: *const plancast_keep,
) -> plancast_status {
    call(|| {
        let host = table::get::<HostObject>(host)?.host;
        // SAFETY: the header's contract.
        let keep = unsafe { read_keep(keep) }?;
        change(round, |round| round.readers(host, keep))
    })
}

/// Sets what only the task with this index of `stage` gets, such as its list of files.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_round_task_params(
    round: plancast_round,
    stage: u32,
    index: u32,
    bytes: plancast_bytes,
) -> plancast_status {
    call(|| {
        let bytes = bytes.get("bytes")?;
        change(round, |round| {
            round.task_params(StageId(stage), index, bytes)
        })
    })
}

/// Starts a round of `plan`, without waiting for any host. `limit_ms` covers the whole query. The
/// round and the plan may be released at once.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_dispatch(
    coordinator: plancast_coordinator,
    plan: plancast_plan,
    round: plancast_round,
    limit_ms: i64,
    query: Option<&mut MaybeUninit<plancast_query>>,
) -> plancast_status {
    call(|| {
        give(query, || {
            let coordinator = &table::get::<CoordinatorObject>(coordinator)?.coordinator;
            let plan = table::get::<PlanObject>(plan)?;
            let object = table::get::<RoundObject>(round)?;

            let draft = lock(&object.0);
            let mut round = draft.round.clone();
            let hosts = draft.hosts.clone();
            drop(draft);

            for (stage, broadcast) in lock(&plan.broadcasts).iter() {
                round = round.broadcast(*stage, broadcast);
            }
            let query = coordinator.dispatch(&plan.plan, round, deadline(limit_ms))?;
            table::insert(QueryObject::new(query, hosts))
        })
    })
}
