//! Authenticated byte streams over TCP and Unix sockets. Nothing here knows what the bytes mean.
//!
//! No heartbeat is sent. The peer's kernel answers for it, so a coordinator that is not being
//! stepped stays alive, while one that is killed or cut off is still noticed.

mod address;
mod credentials;
mod dialer;
pub(crate) mod handshake;
pub(crate) mod listener;
mod lookup;
mod poller;
pub(crate) mod stream;
#[cfg(feature = "tls")]
mod tls;

use std::time::Duration;

pub(crate) use address::Address;
pub use credentials::Credentials;
pub(crate) use dialer::Dialer;
pub(crate) use handshake::Purpose;
pub(crate) use poller::Poller;
pub(crate) use stream::Stream;

pub(crate) const DEFAULT_PEER_TIMEOUT: Duration = Duration::from_secs(10);
/// How often connections are checked for silence.
pub(crate) const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// How much one connection may move before the others get their turn.
pub(crate) const TURN_BYTES: usize = 1 << 20;
