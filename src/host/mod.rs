//! The writer's role on a host: it takes plans and rounds from coordinators, publishes them, hands
//! tasks to workers, and reports how they ended.
//!
//! `core` is the state machine, `service` gives it a real store, disk and clock, and `server` puts a
//! service on a socket.

pub(crate) mod core;
#[cfg(feature = "net")]
mod server;
mod service;

pub use self::core::{Peer, ServiceStats};
#[cfg(feature = "net")]
pub use server::{Server, ServerBuilder, ServerHandle};
pub use service::{Service, ServiceBuilder};
