//! The coordinator and its hosts.

use std::mem::MaybeUninit;
use std::sync::{Arc, OnceLock};

use plancast::{Coordinator, Host, Link, Result, Session};

use crate::args::{Growable, Text, check_flags, deadline, give, plancast_key};
use crate::bell::{LinkBell, on_demand};
use crate::connection::plancast_tcp_options;
use crate::status::{call, plancast_status};
use crate::table::{self, Kind, plancast_handle};

/// Sends plans to hosts and follows their queries. Its connections close when it, its queries and
/// its links have all been released.
pub type plancast_coordinator = plancast_handle;
/// One host's writer, as one coordinator knows it.
pub type plancast_host = plancast_handle;

/// Start no thread. Sockets and deadlines are then served only during calls.
pub const PLANCAST_COORDINATOR_THREADLESS: u32 = 1;
/// Never compress a plan. That is quicker on a link faster than about 1 GB/s.
pub const PLANCAST_COORDINATOR_NO_COMPRESSION: u32 = 2;

/// How to make a coordinator.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_coordinator_options {
    struct_size: usize,
    /// PLANCAST_COORDINATOR_ flags.
    flags: u32,
    tcp: *const plancast_tcp_options,
}

// SAFETY: it starts with its size, and ends with a pointer that may be null.
unsafe impl Growable for plancast_coordinator_options {}

pub(crate) struct CoordinatorObject {
    pub(crate) coordinator: Coordinator,
    bell: OnceLock<Arc<LinkBell>>,
}

impl Kind for CoordinatorObject {
    const NAME: &'static str = "a coordinator";
}

pub(crate) struct HostObject {
    pub(crate) host: Host,
    pub(crate) link: Option<Link>,
}

impl Kind for HostObject {
    const NAME: &'static str = "a host";
}

impl CoordinatorObject {
    pub(crate) fn bell(&self) -> Result<&LinkBell> {
        let bell = on_demand(&self.bell, LinkBell::new)?;
        self.coordinator.set_waker(Arc::clone(bell).into());
        Ok(bell)
    }
}

fn get(coordinator: plancast_coordinator) -> Result<Coordinator> {
    let object = table::get::<CoordinatorObject>(coordinator)?;
    Ok(object.coordinator.clone())
}

/// The coordinator's thread inherits a mask that blocks every signal, so that the engine's handlers
/// never run on it.
fn with_signals_blocked<R>(work: impl FnOnce() -> R) -> R {
    let mut all = MaybeUninit::uninit();
    let mut before = MaybeUninit::uninit();
    // SAFETY: each set is filled before it is read. With these arguments neither call can fail.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }

    let result = work();

    // SAFETY: `before` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    result
}

/// Makes a coordinator. Unless it is threadless, it has one thread, which takes no signals.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_coordinator_open(
    options: *const plancast_coordinator_options,
    coordinator: Option<&mut MaybeUninit<plancast_coordinator>>,
) -> plancast_status {
    call(|| {
        // SAFETY: the header's contract.
        let given = unsafe { Growable::read(options) }?;
        // SAFETY: likewise.
        let tcp = unsafe { Growable::read(given.tcp) }?;
        let known = PLANCAST_COORDINATOR_THREADLESS | PLANCAST_COORDINATOR_NO_COMPRESSION;
        check_flags(given.flags, known)?;

        let mut builder = Coordinator::builder().credentials(tcp.credentials()?);
        if given.flags & PLANCAST_COORDINATOR_NO_COMPRESSION != 0 {
            builder = builder.no_compression();
        }
        if given.flags & PLANCAST_COORDINATOR_THREADLESS != 0 {
            builder = builder.threadless();
        }
        if let Some(timeout) = tcp.peer_timeout() {
            builder = builder.peer_timeout(timeout);
        }

        give(coordinator, || {
            let coordinator = with_signals_blocked(|| builder.build())?;
            table::insert(CoordinatorObject {
                coordinator,
                bell: OnceLock::new(),
            })
        })
    })
}

/// A random number for this coordinator's keys, so that after a restart it inherits none.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_coordinator_origin(
    coordinator: plancast_coordinator,
    origin: Option<&mut MaybeUninit<u64>>,
) -> plancast_status {
    call(|| give(origin, || Ok(get(coordinator)?.origin())))
}

/// The writer at host:port, or at a socket path if `address` has a slash. A name is resolved now.
/// It is connected when there is something to send, and again after a loss.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_coordinator_host(
    coordinator: plancast_coordinator,
    address: Text,
    host: Option<&mut MaybeUninit<plancast_host>>,
) -> plancast_status {
    call(|| {
        give(host, || {
            let host = get(coordinator)?.host(address.exact("address")?)?;
            table::insert(HostObject { host, link: None })
        })
    })
}

/// A host whose bytes the engine carries, with plancast_transmit() and plancast_receive(). Errors
/// call it `name`.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_coordinator_link(
    coordinator: plancast_coordinator,
    name: Text,
    link: Option<&mut MaybeUninit<plancast_host>>,
) -> plancast_status {
    call(|| {
        give(link, || {
            let link = get(coordinator)?.link(name.exact("name")?)?;
            table::insert(HostObject {
                host: link.host(),
                link: Some(link),
            })
        })
    })
}

/// For a threadless coordinator: waits until something happens, for 100 ms at most, and deals with
/// it. Calls that wait for a query do the same.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_coordinator_step(
    coordinator: plancast_coordinator,
    timeout_ms: i64,
) -> plancast_status {
    call(|| get(coordinator)?.step(deadline(timeout_ms)))
}

/// Cancels a round: one that runs, one that was left to its readers, or one not dispatched yet.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_coordinator_cancel(
    coordinator: plancast_coordinator,
    key: plancast_key,
    reason: Text,
) -> plancast_status {
    call(|| get(coordinator)?.cancel(key.into(), &reason.lossy()))
}

/// Cancels all of a session's queries, and whatever they have left on any host.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_coordinator_end_session(
    coordinator: plancast_coordinator,
    origin: u64,
    session: u64,
    reason: Text,
) -> plancast_status {
    let session = Session::new(session).with_origin(origin);
    call(|| get(coordinator)?.end_session(session, &reason.lossy()))
}

/// Cancels the open queries, ends every lease, and waits until each host has done so. The handle
/// must still be released, which without this call has the same effect but does not wait.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_coordinator_close(
    coordinator: plancast_coordinator,
    timeout_ms: i64,
) -> plancast_status {
    call(|| get(coordinator)?.close(deadline(timeout_ms)))
}
