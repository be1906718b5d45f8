//! A server's options.

use std::time::Duration;

use super::event_loop::Server;
use super::sources::Sources;
use crate::net::{Address, Credentials, DEFAULT_PEER_TIMEOUT, Listener};
use crate::{Result, Service};

/// Configures a [`Server`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerBuilder {
    credentials: Credentials,
    peer_timeout: Duration,
}

impl Server {
    /// Starts to configure a server.
    pub fn builder() -> ServerBuilder {
        ServerBuilder {
            credentials: Credentials::new(),
            peer_timeout: DEFAULT_PEER_TIMEOUT,
        }
    }
}

impl ServerBuilder {
    /// What clients must show on TCP.
    pub fn credentials(self, credentials: Credentials) -> Self {
        Self {
            credentials,
            ..self
        }
    }

    /// How long a coordinator's machine may be silent before its queries are cancelled, and how long
    /// a consumer may take to ask for its first mailbox. The default is 10 seconds; the least that
    /// works is 2.
    pub fn peer_timeout(self, peer_timeout: Duration) -> Self {
        Self {
            peer_timeout,
            ..self
        }
    }

    /// Listens at `host:port`, or at a socket path if `address` has a slash.
    ///
    /// # Errors
    /// `InvalidInput` for a malformed address, TCP without credentials, or an address beyond
    /// loopback with neither TLS nor [`Credentials::allow_plaintext`]; `AlreadyExists` if it is in use;
    /// `Unreachable` if its name does not resolve; `NotFound`, `Denied` or `Io` if it cannot be bound.
    pub fn bind(self, service: Service, address: &str) -> Result<Server> {
        let address = Address::parse(address)?;
        let sources = Sources::new(self.credentials.clone(), self.peer_timeout);
        let listener = Listener::bind(&address, self.credentials, self.peer_timeout)?;
        Server::new(service, listener, sources, self.peer_timeout)
    }
}
