//! Authenticated byte streams over TCP and Unix sockets. Nothing here knows what the bytes mean.
//!
//! A client keeps a [`Connection`] to an [`Address`], which dials a [`Stream`] when it needs one. A
//! writer's [`Listener`] accepts the other end, and a [`ServerHandshake`] lets it in. Both show
//! their [`Credentials`], and each goes on checking what the other has shown (`trust`). An event
//! loop shares its time among its streams by `turns`.

mod address;
mod connection;
mod credentials;
mod dialer;
mod handshake;
mod listener;
mod lookup;
mod secrets;
mod silence;
mod stream;
#[cfg_attr(not(feature = "tls-no-provider"), path = "no_tls.rs")]
mod tls;
mod trust;
mod turns;

pub(crate) use address::Address;
pub(crate) use connection::{Connection, Verdict};
pub(crate) use credentials::ClientSecrets;
pub use credentials::Credentials;
pub(crate) use handshake::{ConnectionId, Purpose, ServerHandshake};
pub(crate) use listener::{Accepted, Listener};
pub(crate) use silence::{DEFAULT_PEER_TIMEOUT, MIN_PEER_TIMEOUT};
pub(crate) use stream::Stream;
pub(crate) use turns::{
    Budget, CHECK_INTERVAL, CheckSchedule, Endpoint, ReadyQueue, TURN_BYTES, Wakeup,
    send_and_receive,
};
