//! What a coordinator knows of a host, and forgetting one.

use std::cell::RefCell;
use std::ffi::CString;
use std::mem::MaybeUninit;

use plancast::{Host, HostInfo, HostState, Result, WorkerInfo};

use crate::args::{Growable, Text, deadline, give_list, invalid};
use crate::coordinator::{self, HostObject, plancast_coordinator, plancast_host};
use crate::status::{PLANCAST_OK, c_string, call, plancast_status};
use crate::table;

/// There is no connection to the host. One is opened when there is something to send.
pub const PLANCAST_HOST_DISCONNECTED: u32 = 0;
/// The host's writer has not answered yet.
pub const PLANCAST_HOST_CONNECTING: u32 = 1;
/// The host's writer has answered.
pub const PLANCAST_HOST_CONNECTED: u32 = 2;

/// What a coordinator knows of a host just now.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_host_info {
    struct_size: usize,
    /// A PLANCAST_HOST_ value.
    state: u32,
    /// Why the last connection ended. PLANCAST_OK if none has, or there has been a new one since.
    error: plancast_status,
    /// The message of `error`, or NULL.
    error_message: Text,
    /// The address that the coordinator dials, or the name of its link.
    address: Text,
    /// The name that its writer has given or is expected to give, or NULL.
    name: Text,
    /// The address that its writer has advertised, or NULL.
    advertised: Text,
    /// 1 if its writer takes no new queries, and will exit when the open ones have ended. Else 0.
    is_draining: u64,
}

// SAFETY: it starts with its size and ends with a whole word, and its pointers may be null.
unsafe impl Growable for plancast_host_info {}

/// A worker that has its inbox open.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_worker_info {
    /// The id under which it opened it.
    id: u32,
    /// Whether it has no task, running or queued, of any coordinator.
    is_free: bool,
    /// Whether its host is draining, so that no new query can have it.
    is_draining: bool,
}

/// What a [`plancast_host_info`] points to.
#[derive(Default)]
struct HostTexts {
    error_message: Option<CString>,
    address: CString,
    name: Option<CString>,
    advertised: Option<CString>,
}

thread_local! {
    static LENT: RefCell<HostTexts> = RefCell::default();
}

/// For C to read, until `texts` change.
fn lend(info: &HostInfo, texts: &mut HostTexts) -> plancast_host_info {
    let error = info.error.as_ref();
    *texts = HostTexts {
        error_message: error.map(|error| c_string(&error.to_string())),
        address: c_string(&info.address),
        name: info.name.as_deref().map(c_string),
        advertised: info.advertised.as_deref().map(c_string),
    };

    plancast_host_info {
        struct_size: 0,
        state: match info.state {
            HostState::Connected => PLANCAST_HOST_CONNECTED,
            HostState::Connecting => PLANCAST_HOST_CONNECTING,
            _ => PLANCAST_HOST_DISCONNECTED,
        },
        error: error.map_or(PLANCAST_OK, |error| error.kind() as i32),
        error_message: Text::lend_optional(texts.error_message.as_deref()),
        address: Text::lend(&texts.address),
        name: Text::lend_optional(texts.name.as_deref()),
        advertised: Text::lend_optional(texts.advertised.as_deref()),
        is_draining: info.is_draining.into(),
    }
}

fn get(host: plancast_host) -> Result<Host> {
    Ok(table::get::<HostObject>(host)?.host)
}

/// A host's address, and the state of the connection to it. The pointers in `info` are valid until
/// this thread calls this again. PLANCAST_INVALID_INPUT for a host that has been forgotten, or is
/// another coordinator's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_coordinator_host_info(
    coordinator: plancast_coordinator,
    host: plancast_host,
    info: *mut plancast_host_info,
) -> plancast_status {
    call(|| {
        let known = coordinator::get(coordinator)?.host_info(get(host)?)?;
        let found = LENT
            .try_with(|texts| lend(&known, &mut texts.borrow_mut()))
            .map_err(|_| invalid("this thread is exiting, and can lend no text"))?;

        // SAFETY: the header's contract.
        unsafe { found.write(info) }
    })
}

/// Has nothing run on `host` unless its writer gives this `name`: its queries fail with
/// PLANCAST_UNREACHABLE, as does this call if it is connected to another already. Without it, the
/// first name that the host's writer gives is expected from then on.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_coordinator_expect_name(
    coordinator: plancast_coordinator,
    host: plancast_host,
    name: Text,
) -> plancast_status {
    call(|| coordinator::get(coordinator)?.expect_name(get(host)?, name.exact("name")?))
}

/// Asks a host which workers have an inbox open, and waits for the answer. One that has been killed
/// can stay on the list for a second. After PLANCAST_TIMED_OUT, the next call asks anew.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_coordinator_workers(
    coordinator: plancast_coordinator,
    host: plancast_host,
    timeout_ms: i64,
    workers: *mut plancast_worker_info,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> plancast_status {
    let convert = |worker: WorkerInfo| plancast_worker_info {
        id: worker.id,
        is_free: worker.is_free,
        is_draining: worker.is_draining,
    };
    let ask = || {
        let found = coordinator::get(coordinator)?.workers(get(host)?, deadline(timeout_ms))?;
        Ok(found.into_iter().map(convert).collect())
    };
    // SAFETY: the header's contract.
    call(|| unsafe { give_list(workers, capacity, count, ask) })
}

/// Closes the connection to a host and never dials it again. Queries that depend on it fail with
/// PLANCAST_UNREACHABLE, and rounds can no longer name it. Its handle must still be released, and
/// plancast_coordinator_host() can add its address anew.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_coordinator_forget(
    coordinator: plancast_coordinator,
    host: plancast_host,
) -> plancast_status {
    call(|| coordinator::get(coordinator)?.forget(get(host)?))
}
