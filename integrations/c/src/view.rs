//! Waiting for a key, and reading an entry in place.

use std::mem::MaybeUninit;
use std::sync::OnceLock;

use plancast::{
    Broadcast, Doorbell, Error, ErrorKind, Key, LocalTask, Payload, Reader, Result, StageId, Store,
    Task, View,
};

use crate::args::{deadline, give, invalid, plancast_bytes, plancast_key};
use crate::status::{call, plancast_status};
use crate::store::plancast_store;
use crate::table::{self, Kind, plancast_handle};
use crate::worker::{TaskObject, Work};

/// Takes views of entries.
pub type plancast_reader = plancast_handle;
/// A read-only borrow of an entry. Releasing the last one frees the entry.
pub type plancast_view = plancast_handle;

pub(crate) struct ReaderObject {
    pub(crate) reader: Reader,
    pub(crate) bell: OnceLock<Doorbell>,
}

impl Kind for ReaderObject {
    const NAME: &'static str = "a reader";
}

impl Kind for View {
    const NAME: &'static str = "a view";
}

/// What the address of an entry's bytes, and of each part of a plan, is a multiple of.
pub const PLANCAST_ALIGNMENT: usize = 64;
const _: () = assert!(PLANCAST_ALIGNMENT == View::ALIGNMENT);

/// A reader without a name.
pub const PLANCAST_ANONYMOUS: i64 = -1;

/// The part that is the published bytes, a broadcast's, or a plan's common section.
pub const PLANCAST_PART_COMMON: i64 = -1;
/// The part that is a round's parameters.
pub const PLANCAST_PART_PARAMS: i64 = -2;
/// The part that is a round's context.
pub const PLANCAST_PART_CONTEXT: i64 = -3;
/// The part that is for one task alone.
pub const PLANCAST_PART_TASK_PARAMS: i64 = -4;

pub(crate) fn reader_name(name: i64) -> Result<Option<u32>> {
    match u32::try_from(name) {
        Ok(name) => Ok(Some(name)),
        Err(_) if name == PLANCAST_ANONYMOUS => Ok(None),
        Err(_) => Err(invalid(format!(
            "{name} is not a reader's name or PLANCAST_ANONYMOUS"
        ))),
    }
}

/// Attaches a reader. `name` is PLANCAST_ANONYMOUS, or below the store's number of slots.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_reader_open(
    store: plancast_store,
    name: i64,
    reader: Option<&mut MaybeUninit<plancast_reader>>,
) -> plancast_status {
    call(|| {
        give(reader, || {
            let store = table::get::<Store>(store)?;
            let reader = match reader_name(name)? {
                Some(name) => store.named_reader(name)?,
                None => store.reader()?,
            };
            table::insert(ReaderObject {
                reader,
                bell: OnceLock::new(),
            })
        })
    })
}

/// Waits until `key` is published, and takes a view, which spends a claim. After
/// PLANCAST_TIMED_OUT, call again to resume. With timeout 0, a miss arms the reader's doorbell.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_reader_wait(
    reader: plancast_reader,
    key: plancast_key,
    timeout_ms: i64,
    view: Option<&mut MaybeUninit<plancast_view>>,
) -> plancast_status {
    let key = Key::from(key);
    let missed = || Error::new(ErrorKind::TimedOut, format!("{key} has not been published"));
    call(|| {
        give(view, || {
            let reader = &table::get::<ReaderObject>(reader)?.reader;
            table::insert(match timeout_ms {
                ..=0 => reader.try_view(key)?.ok_or_else(missed)?,
                _ => reader.wait(key, deadline(timeout_ms))?,
            })
        })
    })
}

const VIEW_OR_TASK: &str = "a view or task";

fn with_view<R>(handle: u64, read: impl FnOnce(&View) -> Result<R>) -> Result<R> {
    let object = table::find(handle, VIEW_OR_TASK)?;
    if let Some(view) = object.downcast_ref::<View>() {
        read(view)
    } else if let Some(task) = object.downcast_ref::<TaskObject>() {
        task.with_worker(|task| read(task.view()?))
    } else {
        Err(table::wrong_kind(VIEW_OR_TASK))
    }
}

fn part_of_view(view: &View, part: i64) -> Result<Payload<'_>> {
    match (part, u32::try_from(part)) {
        (_, Ok(stage)) => view.plan()?.stage(StageId(stage)),
        (PLANCAST_PART_COMMON, _) => view.payload(),
        (PLANCAST_PART_PARAMS, _) => view.round()?.params(),
        (PLANCAST_PART_CONTEXT, _) => view.round()?.context(),
        (PLANCAST_PART_TASK_PARAMS, _) => Err(table::wrong_kind(TaskObject::NAME)),
        _ => Err(invalid(format!(
            "{part} is not a stage's number or a PLANCAST_PART_ value"
        ))),
    }
}

fn part_of_task(task: &Task, part: i64) -> Result<Payload<'_>> {
    match part {
        PLANCAST_PART_TASK_PARAMS => task.task_params(),
        _ => part_of_view(task.view()?, part),
    }
}

fn part_of_local_task(task: &LocalTask, part: i64) -> Result<Payload<'_>> {
    let stage = task.stage_id();
    match part {
        PLANCAST_PART_PARAMS => task.params(),
        PLANCAST_PART_CONTEXT => task.context(),
        PLANCAST_PART_TASK_PARAMS => task.task_params(),
        _ if part == i64::from(stage.0) => task.payload(),
        _ => Err(invalid(format!(
            "a task in the coordinator cannot read part {part}: of the plan, it has only its own \
             stage, {stage}"
        ))),
    }
}

fn lend_part(handle: u64, part: i64) -> Result<plancast_bytes> {
    let lend = |payload: Payload<'_>| plancast_bytes::lend(payload.bytes());

    let object = table::find(handle, VIEW_OR_TASK)?;
    if let Some(view) = object.downcast_ref::<View>() {
        part_of_view(view, part).map(lend)
    } else if let Some(task) = object.downcast_ref::<TaskObject>() {
        task.with(|work| match work {
            Work::Worker(task) => part_of_task(task, part).map(lend),
            Work::Local(task, _) => part_of_local_task(task, part).map(lend),
        })
    } else if let Some(broadcast) = object.downcast_ref::<Broadcast>() {
        match part {
            PLANCAST_PART_COMMON => broadcast.payload().map(lend),
            _ => Err(invalid("a broadcast has only PLANCAST_PART_COMMON")),
        }
    } else {
        Err(table::wrong_kind(VIEW_OR_TASK))
    }
}

/// Gives one part of a view, task or broadcast, in place. `part` is a stage's number or a PLANCAST_PART_ value.
/// A task in the coordinator has its own stage, the parameters, the context and its task parameters.
///
/// The bytes are read-only, never change, and start at a multiple of PLANCAST_ALIGNMENT, except in a
/// task in the coordinator. They are valid until the handle is released or the task
/// ends, and not in a forked child.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_read(
    handle: plancast_handle,
    part: i64,
    bytes: Option<&mut MaybeUninit<plancast_bytes>>,
) -> plancast_status {
    call(|| give(bytes, || lend_part(handle, part)))
}

/// How many stages the plan of a view or task has.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_count_stages(
    handle: plancast_handle,
    count: Option<&mut MaybeUninit<usize>>,
) -> plancast_status {
    call(|| {
        give(count, || {
            with_view(handle, |view| view.plan()?.stage_count())
        })
    })
}

/// How many tasks, on all hosts, run `stage` in the round of a view or of a worker's task.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_count_workers(
    handle: plancast_handle,
    stage: u32,
    count: Option<&mut MaybeUninit<u32>>,
) -> plancast_status {
    call(|| {
        give(count, || {
            with_view(handle, |view| view.round()?.task_count(StageId(stage)))
        })
    })
}
