//! The writer's role on a host: the service, and the server that puts it on a socket.

#[cfg(feature = "net")]
mod server;
mod service;

#[cfg(feature = "net")]
pub use server::{Server, ServerBuilder, ServerHandle};
pub use service::{Peer, Service, ServiceBuilder, ServiceStats};
