//! A coordinator's options.

#[cfg(feature = "net")]
use std::time::Duration;

use super::core::Compression;
use super::driver::{Driver, DriverOptions};
use super::handle::Coordinator;
use super::host::Relay;
#[cfg(feature = "net")]
use super::sockets::SocketOptions;
#[cfg(feature = "net")]
use crate::Credentials;
use crate::Result;

/// Configures a [`Coordinator`].
#[derive(Clone, Debug)]
#[must_use]
pub struct CoordinatorBuilder {
    threadless: bool,
    compression: Compression,
    relay: Relay,
    #[cfg(feature = "net")]
    credentials: Credentials,
    #[cfg(feature = "net")]
    peer_timeout: Duration,
    #[cfg(feature = "net")]
    lookup_threads: bool,
}

impl Coordinator {
    /// Starts to configure a coordinator.
    pub fn builder() -> CoordinatorBuilder {
        CoordinatorBuilder {
            threadless: false,
            compression: Compression::OnSlowLinks,
            relay: Relay::Auto,
            #[cfg(feature = "net")]
            credentials: Credentials::new(),
            #[cfg(feature = "net")]
            peer_timeout: crate::net::DEFAULT_PEER_TIMEOUT,
            #[cfg(feature = "net")]
            lookup_threads: false,
        }
    }
}

impl CoordinatorBuilder {
    /// Starts no thread. Sockets and deadlines are then served only while some call waits, or in
    /// [`Coordinator::step`]. Connections stay alive however long the caller idles.
    pub fn threadless(self) -> Self {
        Self {
            threadless: true,
            ..self
        }
    }

    /// Sets when writers pass a new plan on to each other. They then connect to one another with
    /// their own credentials. Where that fails, the plan comes from here after a short delay.
    pub fn relay(self, relay: Relay) -> Self {
        Self { relay, ..self }
    }

    /// Compresses plans also for hosts that seem to be close, such as one at the end of a tunnel
    /// from a local port.
    pub fn always_compress(self) -> Self {
        Self {
            compression: Compression::Always,
            ..self
        }
    }

    /// Sends every plan as it is. Otherwise one of 16 KiB or more is compressed where that saves an
    /// eighth, unless its host is on this machine or has been receiving at 800 MB/s or more.
    pub fn no_compression(self) -> Self {
        Self {
            compression: Compression::Never,
            ..self
        }
    }

    /// *Feature `net`.*
    /// What to show to writers on TCP.
    #[cfg(feature = "net")]
    pub fn credentials(self, credentials: Credentials) -> Self {
        Self {
            credentials,
            ..self
        }
    }

    /// *Feature `net`.*
    /// How long a host's machine may be silent before its queries fail. The default is 10 seconds;
    /// the least that works is 2. A stopped writer is not silent: the query's deadline covers that.
    #[cfg(feature = "net")]
    pub fn peer_timeout(self, peer_timeout: Duration) -> Self {
        Self {
            peer_timeout,
            ..self
        }
    }

    /// *Feature `net`.*
    /// Lets a [threadless](Self::threadless) coordinator look names up as others do: on short-lived
    /// threads, which take no signals. Without this, the wait or step that connects to a host by its
    /// name waits for the system's resolver, whatever its own deadline.
    #[cfg(feature = "net")]
    pub fn lookup_threads(self) -> Self {
        Self {
            lookup_threads: true,
            ..self
        }
    }

    /// Makes the coordinator, with a new random [origin](Coordinator::origin).
    ///
    /// # Errors
    /// `Io` if the process is out of descriptors or threads.
    pub fn build(self) -> Result<Coordinator> {
        let options = DriverOptions {
            threadless: self.threadless,
            compression: self.compression,
            relay: self.relay,
            #[cfg(feature = "net")]
            sockets: SocketOptions {
                credentials: self.credentials,
                peer_timeout: self.peer_timeout,
                has_lookup_threads: self.lookup_threads || !self.threadless,
            },
        };
        Driver::start(options).map(Coordinator)
    }
}
