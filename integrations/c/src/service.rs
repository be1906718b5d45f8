//! The writer service, by itself or on a socket.

use std::ffi::CString;
use std::mem::MaybeUninit;
use std::sync::Mutex;

use plancast::{
    Credentials, Error, ErrorKind, Result, Server, ServerHandle, Service, ServiceBuilder, Store,
};

use crate::args::{Growable, Text, deadline, give, poll_timeout_ms};
use crate::connection::plancast_tcp_options;
use crate::status::{c_string, call, plancast_status};
use crate::store::plancast_store;
use crate::table::{self, Kind, lock, plancast_handle};

/// A host's writer service over the engine's own transport. It starts no thread. It ends, and
/// cancels its queries, when it and its peers have been released.
pub type plancast_service = plancast_handle;
/// A host's writer service on a socket. It starts no thread. Releasing it cancels its queries.
pub type plancast_server = plancast_handle;

/// How to make a service or a server.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_service_options {
    struct_size: usize,
    /// Where this host's mailboxes go. Staged rounds with materialized edges need one.
    pub(crate) mailbox_dir: Text,
    /// For a server on TCP.
    pub(crate) tcp: *const plancast_tcp_options,
    /// What the writer says that it is called. Keep it the same across restarts: a coordinator that
    /// finds another name at an address than it did before, or than it expects, runs nothing there.
    name: Text,
    /// The address at which workers and other writers reach this one, if that is not the one that
    /// coordinators dial.
    advertise: Text,
    /// The most bytes that open queries may take in this process: their parameters, 384 for
    /// each task and 3 KiB for each query. The default is 64 MiB. A new query that would
    /// pass it gets PLANCAST_BUSY, unless it is the only one.
    /// Lists of inputs are not known in advance: if they take the backlog past four times the
    /// limit, an open query with more than an equal share of them gets PLANCAST_BUSY too.
    backlog_limit: usize,
}

// SAFETY: it starts with its size, and the rest is whole words that may be zero.
unsafe impl Growable for plancast_service_options {}

impl plancast_service_options {
    pub(crate) fn builder(&self) -> Result<ServiceBuilder> {
        let mut builder = Service::builder();
        if let Some(dir) = self.mailbox_dir.path() {
            builder = builder.mailbox_dir(dir);
        }
        if let Some(name) = self.name.optional("name")? {
            builder = builder.name(name);
        }
        if let Some(address) = self.advertise.optional("advertise")? {
            builder = builder.advertise(address);
        }
        if self.backlog_limit != 0 {
            builder = builder.backlog_limit(self.backlog_limit);
        }
        Ok(builder)
    }
}

pub(crate) struct ServiceObject(pub(crate) Mutex<Service>);

impl Kind for ServiceObject {
    const NAME: &'static str = "a service";
}

pub(crate) struct ServerObject {
    server: Mutex<Server>,
    handle: ServerHandle,
    address: CString,
    pub(crate) credentials: Credentials,
}

impl Kind for ServerObject {
    const NAME: &'static str = "a server";
}

fn build(store: plancast_store, options: &plancast_service_options) -> Result<Service> {
    let builder = options.builder()?;
    builder.build(&*table::get::<Store>(store)?)
}

fn drained() -> Error {
    Error::new(ErrorKind::Finished, "the service has drained")
}

/// Attaches a service to `store`. Authentication is left to the engine's transport.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_service_open(
    store: plancast_store,
    options: *const plancast_service_options,
    service: Option<&mut MaybeUninit<plancast_service>>,
) -> plancast_status {
    call(|| {
        // SAFETY: the header's contract.
        let options = unsafe { Growable::read(options) }?;
        give(service, || {
            table::insert(ServiceObject(Mutex::new(build(store, &options)?)))
        })
    })
}

/// Does all that can be done now, and clears the doorbell. Call it after receiving, when the
/// doorbell rings and after `next_ms`, then transmit. PLANCAST_FINISHED once it has drained.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_service_step(
    service: plancast_service,
    next_ms: Option<&mut MaybeUninit<i32>>,
) -> plancast_status {
    call(|| {
        give(next_ms, || {
            let object = table::get::<ServiceObject>(service)?;
            let mut service = lock(&object.0);

            let timeout = service.step()?;
            if service.is_drained() {
                return Err(drained());
            }
            Ok(poll_timeout_ms(timeout))
        })
    })
}

/// Attaches a service to `store`, and listens at host:port, or at a socket path if `address` has a
/// slash.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_server_open(
    store: plancast_store,
    address: Text,
    options: *const plancast_service_options,
    server: Option<&mut MaybeUninit<plancast_server>>,
) -> plancast_status {
    call(|| {
        // SAFETY: the header's contract.
        let options = unsafe { Growable::read(options) }?;
        // SAFETY: the header's contract.
        let tcp = unsafe { Growable::read(options.tcp) }?;
        let address = address.exact("address")?;

        let credentials = tcp.credentials()?;
        let builder = tcp.server_builder(&credentials);

        give(server, || {
            let server = builder.bind(build(store, &options)?, address)?;
            table::insert(ServerObject {
                handle: server.handle(),
                address: c_string(server.address()),
                server: Mutex::new(server),
                credentials,
            })
        })
    })
}

/// Where the server listens, with the real port if 0 was asked for. It is valid until the release.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_server_address(
    server: plancast_server,
    address: Option<&mut MaybeUninit<Text>>,
) -> plancast_status {
    call(|| {
        give(address, || {
            Ok(Text::lend(&table::get::<ServerObject>(server)?.address))
        })
    })
}

/// Waits until something happens or the timeout passes, and deals with it. PLANCAST_FINISHED once
/// it has drained. PLANCAST_BUSY while another thread is in this call.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_server_step(
    server: plancast_server,
    timeout_ms: i64,
) -> plancast_status {
    call(|| {
        let object = table::get::<ServerObject>(server)?;
        let mut server = table::try_lock(&object.server, "server")?;
        if server.step(deadline(timeout_ms))? {
            Ok(())
        } else {
            Err(drained())
        }
    })
}

/// Makes a service or server refuse new queries with PLANCAST_BUSY, and let the open ones end. It
/// still takes the later rounds of a job that has had one here.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_drain(handle: plancast_handle) -> plancast_status {
    const WANTED: &str = "a service or server";
    call(|| {
        let object = table::find(handle, WANTED)?;
        if let Some(service) = object.downcast_ref::<ServiceObject>() {
            lock(&service.0).drain();
        } else if let Some(server) = object.downcast_ref::<ServerObject>() {
            server.handle.drain();
        } else {
            return Err(table::wrong_kind(WANTED));
        }
        Ok(())
    })
}
