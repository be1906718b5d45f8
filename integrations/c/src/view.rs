//! Waiting for a key, and reading an entry in place.

use std::mem::MaybeUninit;
use std::sync::OnceLock;

use plancast::{Doorbell, Error, ErrorKind, Key, Reader, Result, StageId, Store, Task, View};

use crate::args::{deadline, give, invalid, plancast_bytes, plancast_key};
use crate::status::{call, plancast_status};
use crate::store::plancast_store;
use crate::table::{self, Kind, plancast_handle};
use crate::worker::TaskObject;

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

/// A reader without a name.
pub const PLANCAST_ANONYMOUS: i64 = -1;

/// The part that is the published bytes, or a plan's common section.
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

fn with_view<R>(handle: u64, read: impl FnOnce(&View, Option<&Task>) -> Result<R>) -> Result<R> {
    const WANTED: &str = "a view or task";
    let object = table::find(handle, WANTED)?;
    if let Some(view) = object.downcast_ref::<View>() {
        read(view, None)
    } else if let Some(task) = object.downcast_ref::<TaskObject>() {
        task.with_worker(|task| read(task.view()?, Some(task)))
    } else {
        Err(table::wrong_kind(WANTED))
    }
}

/// Gives one part of a view or task, in place. `part` is a stage's number or a PLANCAST_PART_ value.
///
/// The bytes are read-only and never change. They are valid until the handle is released or the task
/// ends, and not in a forked child.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_read(
    handle: plancast_handle,
    part: i64,
    bytes: Option<&mut MaybeUninit<plancast_bytes>>,
) -> plancast_status {
    let read = |view: &View, task: Option<&Task>| {
        let payload = match (part, u32::try_from(part)) {
            (_, Ok(stage)) => view.plan()?.stage(StageId(stage)),
            (PLANCAST_PART_COMMON, _) => view.payload(),
            (PLANCAST_PART_PARAMS, _) => view.round()?.params(),
            (PLANCAST_PART_CONTEXT, _) => view.round()?.context(),
            (PLANCAST_PART_TASK_PARAMS, _) => task
                .ok_or_else(|| table::wrong_kind(TaskObject::NAME))?
                .task_params(),
            _ => Err(invalid(format!(
                "{part} is not a stage's number or a PLANCAST_PART_ value"
            ))),
        };
        Ok(plancast_bytes::lend(payload?.bytes()))
    };
    call(|| give(bytes, || with_view(handle, read)))
}

/// How many stages the plan of a view or task has.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_count_stages(
    handle: plancast_handle,
    count: Option<&mut MaybeUninit<usize>>,
) -> plancast_status {
    call(|| {
        give(count, || {
            with_view(handle, |view, _| view.plan()?.stage_count())
        })
    })
}

/// How many workers, on all hosts, run `stage` in the round of a view or task.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_count_workers(
    handle: plancast_handle,
    stage: u32,
    count: Option<&mut MaybeUninit<u32>>,
) -> plancast_status {
    call(|| {
        give(count, || {
            with_view(handle, |view, _| view.round()?.worker_count(StageId(stage)))
        })
    })
}
