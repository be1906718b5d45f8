//! A whole host in one call, and its workers' side of that.

use std::ffi::{CString, OsStr, c_char};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;
use std::sync::Arc;

use plancast::{Credentials, LocalHost, Result, Worker};

use crate::args::{Growable, Text, deadline, give, invalid, texts};
use crate::service::plancast_service_options;
use crate::status::{c_string, call, plancast_status};
use crate::store::{plancast_store, plancast_store_options};
use crate::table::{self, Kind, plancast_handle};
use crate::worker::{insert_inbox, plancast_inbox};

/// A store, a writer on a thread of this process, and worker processes that are replaced if they
/// die. Releasing it kills them and removes its files. So does the end of this process, even by
/// SIGKILL, for which a /bin/sh stands by. plancast_check() tells if the writer has failed, or if a
/// worker keeps ending before its first task.
pub type plancast_local_host = plancast_handle;

/// How to start a host.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_local_host_options {
    struct_size: usize,
    /// host:port or a socket's path. The default is a Unix socket that only this user can reach.
    address: Text,
    /// Where to make a private directory for the store. The default is /dev/shm.
    store_dir: Text,
    /// The store's size and limits.
    store: *const plancast_store_options,
    /// The writer's options. A private directory is made in `mailbox_dir`, or else in $TMPDIR or /tmp.
    service: *const plancast_service_options,
    /// NAME=VALUE strings to add to the workers' environment, up to a NULL.
    environment: *const *const c_char,
}

// SAFETY: it starts with its size, and the rest is pointers that may be null.
unsafe impl Growable for plancast_local_host_options {}

/// What a worker process of a plancast_local_host works with.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_worker {
    struct_size: usize,
    /// Whether a host started this process. If not, the rest is 0.
    found: bool,
    id: u32,
    store: plancast_store,
    inbox: plancast_inbox,
}

// SAFETY: it starts with its size and ends with a whole word, and its fields may be zero.
unsafe impl Growable for plancast_worker {}

pub(crate) struct LocalHostObject {
    pub(crate) host: LocalHost,
    pub(crate) credentials: Credentials,
    address: CString,
}

impl Kind for LocalHostObject {
    const NAME: &'static str = "a local host";
}

fn get(host: plancast_local_host) -> Result<Arc<LocalHostObject>> {
    table::get(host)
}

fn command(argv: &[&OsStr], environment: &[&OsStr]) -> Result<Command> {
    let no_program = || invalid("`argv` is empty; begin it with the workers' program");
    let (program, arguments) = argv.split_first().ok_or_else(no_program)?;
    let mut command = Command::new(program);
    command.args(arguments);

    for (position, setting) in environment.iter().enumerate() {
        let mut parts = setting.as_bytes().splitn(2, |byte| *byte == b'=');
        let (Some(name @ [_, ..]), Some(value)) = (parts.next(), parts.next()) else {
            return Err(invalid(format!(
                "`environment[{position}]` is not NAME=VALUE"
            )));
        };
        command.env(OsStr::from_bytes(name), OsStr::from_bytes(value));
    }
    Ok(command)
}

/// Starts a host with so many workers, whose ids count from 0, and waits until each has called
/// plancast_worker_attach(). `argv` is their program and its arguments, up to a NULL, as for
/// execvp(). They have no standard input, and a process group of their own. After an error, nothing
/// of the host is left.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_local_host_start(
    argv: *const *const c_char,
    workers: u32,
    options: *const plancast_local_host_options,
    timeout_ms: i64,
    host: Option<&mut MaybeUninit<plancast_local_host>>,
) -> plancast_status {
    call(|| {
        // SAFETY: the header's contract, for each pointer.
        let (options, store, service, tcp, command) = unsafe {
            let options = Growable::read(options)?;
            let service = Growable::read(options.service)?;
            let command = command(&texts(argv), &texts(options.environment))?;
            let store = Growable::read(options.store)?;
            (
                options,
                store,
                service,
                Growable::read(service.tcp)?,
                command,
            )
        };

        let credentials = tcp.credentials()?;
        let mut builder = LocalHost::builder(command, workers)
            .store(store.to_options()?)
            .service(service.builder()?)
            .server(tcp.server_builder(&credentials));
        if let Some(address) = options.address.optional("address")? {
            builder = builder.listen(address, credentials.clone());
        }
        if let Some(dir) = options.store_dir.path() {
            builder = builder.store_dir(dir);
        }
        if let Some(dir) = service.mailbox_dir.path() {
            builder = builder.mailbox_dir(dir);
        }

        give(host, || {
            let host = builder.start(deadline(timeout_ms))?;
            table::insert(LocalHostObject {
                address: c_string(host.address()),
                host,
                credentials,
            })
        })
    })
}

/// Joins the host that started this process, if one did. The host then counts the worker as ready.
/// `max_outcome` is as for plancast_inbox_open().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_worker_attach(
    max_outcome: usize,
    worker: *mut plancast_worker,
) -> plancast_status {
    call(|| {
        // SAFETY: the header's contract.
        unsafe { Growable::check_writable(worker) }?;

        let mut result = plancast_worker {
            struct_size: 0,
            found: false,
            id: 0,
            store: 0,
            inbox: 0,
        };
        if let Some(attached) = Worker::attach()? {
            result.found = true;
            result.id = attached.id;
            result.inbox = insert_inbox(attached.inbox, max_outcome)?;
            result.store = table::insert(attached.store)?;
        }
        // SAFETY: as above.
        unsafe { result.write(worker) }
    })
}

/// Where the host's writer listens. It is valid until the release.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_local_host_address(
    host: plancast_local_host,
    address: Option<&mut MaybeUninit<Text>>,
) -> plancast_status {
    call(|| give(address, || Ok(Text::lend(&get(host)?.address))))
}

/// A new handle on the host's store.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_local_host_store(
    host: plancast_local_host,
    store: Option<&mut MaybeUninit<plancast_store>>,
) -> plancast_status {
    call(|| give(store, || table::insert(get(host)?.host.store().clone())))
}

/// The id of a worker's process, or 0 if it is between two.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_local_host_worker_pid(
    host: plancast_local_host,
    worker: u32,
    pid: Option<&mut MaybeUninit<u32>>,
) -> plancast_status {
    call(|| give(pid, || Ok(get(host)?.host.worker_pid(worker)?.unwrap_or(0))))
}

/// Kills a worker's process with SIGKILL, and returns when it is dead. Another takes its place.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_local_host_kill_worker(
    host: plancast_local_host,
    worker: u32,
) -> plancast_status {
    call(|| get(host)?.host.kill_worker(worker))
}

/// Waits until every worker has attached, as after a kill.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_local_host_wait_ready(
    host: plancast_local_host,
    timeout_ms: i64,
) -> plancast_status {
    call(|| get(host)?.host.wait_ready(deadline(timeout_ms)))
}

/// Ends the writer at once, so that coordinators lose the host. The store and the workers stay.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_local_host_stop_writer(host: plancast_local_host) -> plancast_status {
    call(|| get(host)?.host.stop_writer())
}

/// Starts a new writer at the same address, after stopping any that still runs.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_local_host_restart_writer(host: plancast_local_host) -> plancast_status {
    call(|| get(host)?.host.restart_writer())
}

/// Refuses new queries and lets the open ones end. Then the workers' inboxes give PLANCAST_REMOVED,
/// and it waits for their processes to exit. After PLANCAST_TIMED_OUT, call again to resume. The
/// handle must still be released.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_local_host_close(
    host: plancast_local_host,
    timeout_ms: i64,
) -> plancast_status {
    call(|| get(host)?.host.close(deadline(timeout_ms)))
}
