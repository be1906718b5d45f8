//! Authenticated byte streams over TCP and Unix sockets. Nothing here knows what the bytes mean.
//!
//! A client's [`Dialer`] takes an [`Address`] to a [`Stream`]. A writer's [`Listener`] accepts the
//! other end, and a [`ServerHandshake`] lets it in. Both show their [`Credentials`].

mod address;
mod credentials;
mod dialer;
mod handshake;
mod listener;
mod lookup;
mod poller;
mod schedule;
mod secret_file;
mod secrets;
mod silence;
pub(crate) mod stream;
#[cfg_attr(not(feature = "tls-no-provider"), path = "no_tls.rs")]
mod tls;

pub(crate) use address::Address;
pub(crate) use credentials::ClientSecrets;
pub use credentials::Credentials;
pub(crate) use dialer::Dialer;
pub(crate) use handshake::{Purpose, ServerHandshake};
pub(crate) use listener::Listener;
pub(crate) use poller::Poller;
pub(crate) use schedule::{CHECK_INTERVAL, CheckSchedule, ReadyQueue};
pub(crate) use silence::{DEFAULT_PEER_TIMEOUT, MIN_PEER_TIMEOUT};
pub(crate) use stream::{Stream, TURN_BYTES};
