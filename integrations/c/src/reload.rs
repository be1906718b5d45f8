//! Renewing the credentials of whatever has some.

use crate::coordinator::CoordinatorObject;
use crate::fetcher::FetcherObject;
use crate::local_host::LocalHostObject;
use crate::service::ServerObject;
use crate::status::{call, plancast_status};
use crate::table::{self, plancast_handle};

/// Has a coordinator, server, local host or fetcher read the files of its plancast_tcp_options
/// again, on this thread. A connection that they no longer admit ends after its queries. If it fails,
/// nothing has changed. It is not for a signal handler.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_reload_credentials(handle: plancast_handle) -> plancast_status {
    const WANTED: &str = "a coordinator, server, local host or fetcher";
    call(|| {
        let object = table::find(handle, WANTED)?;
        if let Some(coordinator) = object.downcast_ref::<CoordinatorObject>() {
            coordinator.credentials.reload()
        } else if let Some(server) = object.downcast_ref::<ServerObject>() {
            server.credentials.reload()
        } else if let Some(local) = object.downcast_ref::<LocalHostObject>() {
            local.credentials.reload()
        } else if let Some(fetcher) = object.downcast_ref::<FetcherObject>() {
            fetcher.credentials.reload()
        } else {
            Err(table::wrong_kind(WANTED))
        }
    })
}
