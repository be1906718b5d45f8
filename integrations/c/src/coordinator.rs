//! The coordinator and its hosts.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, OnceLock};

use plancast::{Coordinator, CoordinatorBuilder, Credentials, Host, Link, Relay, Result, Session};

use crate::args::{
    Growable, Text, check_flags, deadline, give, invalid, plancast_key, poll_timeout_ms,
};
use crate::bell::{LinkBell, on_demand};
use crate::connection::plancast_tcp_options;
use crate::signals::with_signals_blocked;
use crate::status::{call, plancast_status};
use crate::table::{self, Kind, plancast_handle};

/// Sends plans to hosts and follows their queries. Its connections close when it, its queries,
/// links, jobs and kept outputs have all been released.
pub type plancast_coordinator = plancast_handle;
/// One host's writer, as one coordinator knows it.
pub type plancast_host = plancast_handle;

/// Start no thread. Sockets and deadlines are then served only during calls.
pub const PLANCAST_COORDINATOR_THREADLESS: u32 = 1;
/// Never compress a plan. That is quicker on a link faster than about 1 GB/s.
pub const PLANCAST_COORDINATOR_NO_COMPRESSION: u32 = 2;
/// Send every host its plan directly, so that writers open no connections to each other. Otherwise
/// they pass on a plan of 16 KiB or more that goes to at least 8 hosts on TCP, 512 KiB or more in all.
pub const PLANCAST_COORDINATOR_NO_RELAY: u32 = 4;
/// Have writers pass on every plan that goes to more than two hosts on TCP. They connect to each
/// other with their own credentials, and where that fails the plan comes from the coordinator.
pub const PLANCAST_COORDINATOR_ALWAYS_RELAY: u32 = 8;
/// Let a threadless coordinator look up hosts' names on short-lived threads, which take no signals.
/// Otherwise the call that connects to a host by name waits for the resolver, whatever its timeout.
pub const PLANCAST_COORDINATOR_LOOKUP_THREADS: u32 = 16;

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
    pub(crate) credentials: Credentials,
    is_threadless: bool,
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

pub(crate) fn get(coordinator: plancast_coordinator) -> Result<Coordinator> {
    let object = table::get::<CoordinatorObject>(coordinator)?;
    Ok(object.coordinator.clone())
}

fn get_threadless(coordinator: plancast_coordinator) -> Result<Coordinator> {
    let object = table::get::<CoordinatorObject>(coordinator)?;
    if !object.is_threadless {
        return Err(invalid(
            "this coordinator has a thread; only one with PLANCAST_COORDINATOR_THREADLESS is polled",
        ));
    }
    Ok(object.coordinator.clone())
}

fn builder_with_flags(flags: u32) -> Result<CoordinatorBuilder> {
    let relay_flags = PLANCAST_COORDINATOR_NO_RELAY | PLANCAST_COORDINATOR_ALWAYS_RELAY;
    let other_flags = PLANCAST_COORDINATOR_THREADLESS
        | PLANCAST_COORDINATOR_NO_COMPRESSION
        | PLANCAST_COORDINATOR_LOOKUP_THREADS;
    check_flags(flags, relay_flags | other_flags)?;

    let relay = match flags & relay_flags {
        0 => Relay::Auto,
        PLANCAST_COORDINATOR_NO_RELAY => Relay::Never,
        PLANCAST_COORDINATOR_ALWAYS_RELAY => Relay::Always,
        _ => {
            return Err(invalid(
                "set PLANCAST_COORDINATOR_NO_RELAY or PLANCAST_COORDINATOR_ALWAYS_RELAY, not both",
            ));
        }
    };

    let mut builder = Coordinator::builder().relay(relay);
    if flags & PLANCAST_COORDINATOR_NO_COMPRESSION != 0 {
        builder = builder.no_compression();
    }
    if flags & PLANCAST_COORDINATOR_THREADLESS != 0 {
        builder = builder.threadless();
    }
    if flags & PLANCAST_COORDINATOR_LOOKUP_THREADS != 0 {
        builder = builder.lookup_threads();
    }
    Ok(builder)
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
        // SAFETY: the header's contract.
        let tcp = unsafe { Growable::read(given.tcp) }?;

        let credentials = tcp.credentials()?;
        let mut builder = builder_with_flags(given.flags)?.credentials(credentials.clone());
        if let Some(timeout) = tcp.peer_timeout() {
            builder = builder.peer_timeout(timeout);
        }

        give(coordinator, || {
            let coordinator = with_signals_blocked(|| builder.build())?;
            table::insert(CoordinatorObject {
                coordinator,
                credentials,
                is_threadless: given.flags & PLANCAST_COORDINATOR_THREADLESS != 0,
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

/// For a threadless coordinator in the engine's own event loop: a descriptor that is readable when
/// its sockets have something to do. It belongs to the handle: do not read or close it.
///
/// Poll it for at most plancast_coordinator_timeout(), then call plancast_coordinator_step() with
/// timeout 0, then look at the queries.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_coordinator_descriptor(
    coordinator: plancast_coordinator,
    fd: Option<&mut MaybeUninit<c_int>>,
) -> plancast_status {
    call(|| give(fd, || Ok(get_threadless(coordinator)?.as_fd().as_raw_fd())))
}

/// The longest that the engine may poll plancast_coordinator_descriptor() before the next step. Ask
/// just before each poll.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_coordinator_timeout(
    coordinator: plancast_coordinator,
    timeout_ms: Option<&mut MaybeUninit<i32>>,
) -> plancast_status {
    call(|| {
        give(timeout_ms, || {
            Ok(poll_timeout_ms(get_threadless(coordinator)?.timeout()))
        })
    })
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
