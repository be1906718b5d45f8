//! The protocol over TCP and Unix sockets: credentials, the coordinator's and the writer's event
//! loops, and remote mailboxes.
//!
//! No heartbeat is sent. The peer's kernel answers for it, so a coordinator that is not being
//! stepped stays alive, while one that is killed or cut off is still noticed.

mod address;
mod client;
mod credentials;
mod fetch;
mod handshake;
mod listener;
mod poller;
mod server;
mod stream;
#[cfg(feature = "tls")]
mod tls;
mod upload;

use std::time::Duration;

pub(crate) use address::Address;
pub(crate) use client::Sockets;
pub use credentials::Credentials;
pub use fetch::Fetcher;
pub(crate) use poller::Poller;
pub use server::{Server, ServerBuilder, ServerHandle};

pub(crate) const DEFAULT_PEER_TIMEOUT: Duration = Duration::from_secs(10);
/// How often connections are checked for silence.
const PATROL_INTERVAL: Duration = Duration::from_millis(500);
/// How much one connection may move before the others get their turn.
const TURN_BYTES: usize = 1 << 20;
