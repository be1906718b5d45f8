//! What applies to handles of several kinds: release, checks and doorbells.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

use plancast::{Doorbell, Result, View};

use crate::args::give;
use crate::bell::{Bell, on_demand};
use crate::coordinator::CoordinatorObject;
use crate::local_host::LocalHostObject;
use crate::query::QueryObject;
use crate::service::ServiceObject;
use crate::status::{call, plancast_status};
use crate::table::{self, Object, lock, plancast_handle};
use crate::view::ReaderObject;
use crate::worker::{InboxObject, TaskObject};

/// How long to poll a doorbell for, so that deaths are still noticed within a second.
pub const PLANCAST_PATIENCE_MS: i32 = 400;
const _: () = assert!(Doorbell::POLL_TIMEOUT.as_millis() >= PLANCAST_PATIENCE_MS as u128);

/// Releases a handle. It cannot fail, and ignores 0 and handles that are released or inherited.
/// What was made from the handle stays valid, and a call on another thread runs to its end first.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_release(handle: plancast_handle) {
    if let Some(object) = table::remove(handle) {
        discard(object);
    }
}

/// Releases every handle that this thread has made, newest first: for use after a longjmp() and at exit.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_release_all() {
    plancast_release_since(0);
}

/// The present moment, for plancast_release_since().
#[unsafe(no_mangle)]
pub extern "C" fn plancast_mark() -> u64 {
    table::mark()
}

/// Releases the handles that this thread has made since the mark, newest first.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_release_since(mark: u64) {
    for object in table::remove_since(mark).into_iter().rev() {
        discard(object);
    }
}

/// A panic must not unwind into C, and a release has no status to report it in.
fn discard(object: Object) {
    let _ = catch_unwind(AssertUnwindSafe(|| drop(object)));
}

/// Says, without waiting, whether the work on a view, task or query should go on. If not, it gives
/// the cause. PLANCAST_FINISHED asks a task to stop and succeed. A running task should call it at
/// least every PLANCAST_PATIENCE_MS.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_check(handle: plancast_handle) -> plancast_status {
    const WANTED: &str = "a view, task, query or local host";
    call(|| {
        let object = table::find(handle, WANTED)?;
        if let Some(view) = object.downcast_ref::<View>() {
            view.check()
        } else if let Some(task) = object.downcast_ref::<TaskObject>() {
            task.check()
        } else if let Some(query) = object.downcast_ref::<QueryObject>() {
            query.check()
        } else if let Some(local) = object.downcast_ref::<LocalHostObject>() {
            local.host.check()
        } else {
            Err(table::wrong_kind(WANTED))
        }
    })
}

/// A descriptor to poll for reading. It belongs to the handle: do not read or close it.
///
/// - A reader's rings when a key that a wait with timeout 0 has missed may be ready.
/// - An inbox's rings when a task arrives after such a miss, and when its task is told to stop.
/// - A service's rings when it is time for plancast_service_step().
/// - A coordinator's rings when a link may have something to transmit.
///
/// Clear it, try what you wait for, then poll for at most PLANCAST_PATIENCE_MS.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_doorbell(
    handle: plancast_handle,
    fd: Option<&mut MaybeUninit<c_int>>,
) -> plancast_status {
    call(|| give(fd, || with_bell(handle, |bell| bell.as_raw_fd())))
}

/// Makes the handle's doorbell unreadable until it rings again.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_doorbell_clear(handle: plancast_handle) -> plancast_status {
    call(|| with_bell(handle, |bell| bell.clear()))
}

fn with_bell<R>(handle: u64, act: impl FnOnce(&dyn Bell) -> R) -> Result<R> {
    const WANTED: &str = "a reader, inbox, service or coordinator";
    let object = table::find(handle, WANTED)?;
    if let Some(ReaderObject { reader, bell }) = object.downcast_ref() {
        Ok(act(on_demand(bell, || reader.doorbell())?))
    } else if let Some(InboxObject { inbox, bell }) = object.downcast_ref() {
        let make = || table::try_lock(inbox, "inbox")?.doorbell();
        Ok(act(on_demand(bell, make)?))
    } else if let Some(ServiceObject(service)) = object.downcast_ref() {
        Ok(act(lock(service).doorbell()))
    } else if let Some(coordinator) = object.downcast_ref::<CoordinatorObject>() {
        Ok(act(coordinator.bell()?))
    } else {
        Err(table::wrong_kind(WANTED))
    }
}
