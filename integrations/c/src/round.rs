//! Describing a round, and dispatching it.

use std::mem::{self, MaybeUninit};
use std::sync::Mutex;

use plancast::{Key, Plan, Result, Round, StageId};

use crate::args::{Growable, array, check_flags, deadline, give, plancast_bytes, plancast_key};
use crate::coordinator::{CoordinatorObject, HostObject, plancast_coordinator, plancast_host};
use crate::plan::plancast_plan;
use crate::query::{QueryObject, plancast_query};
use crate::status::{call, plancast_status};
use crate::table::{self, Kind, lock, plancast_handle};
use crate::writer::{plancast_keep, read_keep};

/// One execution of some of a plan's stages: where they run, and with what.
pub type plancast_round = plancast_handle;

/// Start a stage only when those that feed it through materialized edges have succeeded.
/// Every host needs a `mailbox_dir`. C tasks move their rows themselves, and leave empty mailboxes.
pub const PLANCAST_ROUND_STAGED: u32 = 1;
/// Let a task wait for a worker that is busy or absent, rather than fail the query.
pub const PLANCAST_ROUND_QUEUE: u32 = 2;
/// Let the query wait for room in a full store, rather than fail.
pub const PLANCAST_ROUND_WAIT_FOR_SPACE: u32 = 4;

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
}

// SAFETY: it starts with its size and ends with a whole word, and its pointers may be null.
unsafe impl Growable for plancast_round_options {}

struct RoundObject(Mutex<Round>);

impl Kind for RoundObject {
    const NAME: &'static str = "a round";
}

fn change(round: plancast_round, change: impl FnOnce(Round) -> Round) -> Result<()> {
    let object = table::get::<RoundObject>(round)?;
    let mut round = lock(&object.0);

    // A round's methods take it by value, so an empty one holds its place meanwhile.
    let taken = mem::replace(&mut *round, Round::new(Key::new(0, 0, 0)));
    *round = change(taken);
    Ok(())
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

        give(round, || table::insert(RoundObject(Mutex::new(new))))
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
        let host = table::get::<HostObject>(host)?.host;
        // SAFETY: the header's contract.
        let workers = unsafe { array(workers, worker_count, "workers") }?;
        change(round, |round| {
            round.place(StageId(stage), host, workers.iter().copied())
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
            let plan = table::get::<Plan>(plan)?;
            let round = lock(&table::get::<RoundObject>(round)?.0).clone();
            let query = coordinator.dispatch(&plan, round, deadline(limit_ms))?;
            table::insert(QueryObject::new(query))
        })
    })
}
