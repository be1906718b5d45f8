//! A host that is reached over the engine's own transport.

use std::io::Write;
use std::sync::Arc;

use super::driver::Driver;
use super::host::Host;
use crate::Result;
use crate::error::error;
use crate::wire::frame::Unblocked;

/// A host that is reached over the engine's own transport.
///
/// Carry what [`transmit`](Self::transmit) writes to [`Service::receive`](crate::Service::receive)
/// on that host, and what the service transmits back to [`receive`](Self::receive): each way in
/// order and without loss, split however you like. [`Coordinator::set_waker`](crate::Coordinator::set_waker) says when to transmit.
///
/// Dropping the last clone retires the host: its queries fail, and rounds can no longer name it.
/// In a forked child its methods give `Forked` or do nothing.
///
/// [`Service`](crate::Service) has an example of both ends.
#[derive(Clone, Debug)]
pub struct Link(Arc<Linked>);

#[derive(Debug)]
struct Linked {
    driver: Arc<Driver>,
    host: Host,
}

impl Drop for Linked {
    fn drop(&mut self) {
        let _ = self
            .driver
            .with(|dispatcher| dispatcher.remove_host(self.host, "its link was released"));
    }
}

impl Link {
    pub(super) fn new(driver: &Arc<Driver>, host: Host) -> Self {
        Self(Arc::new(Linked {
            driver: Arc::clone(driver),
            host,
        }))
    }

    /// The host, for placing stages. It does not keep the link alive, and is retired with it.
    pub fn host(&self) -> Host {
        self.0.host
    }

    /// Makes one write of what is waiting, and returns its length. Call it until it returns 0, which
    /// is also what it does when `sink` would block. The coordinator is locked meanwhile, so `sink`
    /// should be a buffer or a socket that does not block.
    ///
    /// # Errors
    /// `Unreachable` if `sink` fails. The link has been [reset](Self::reset) then.
    pub fn transmit(&self, sink: &mut impl Write) -> Result<usize> {
        self.0.driver.with(|dispatcher| {
            let written = dispatcher.transmit(self.0.host, sink);
            if let Err(error) = &written {
                dispatcher.reset(self.0.host, error.clone());
            }
            written
        })?
    }

    /// Whether bytes are waiting. After a [`transmit`](Self::transmit) that returned 0, it means that
    /// the sink would block: transmit again when it is writable.
    pub fn has_output(&self) -> bool {
        self.0
            .driver
            .with(|dispatcher| dispatcher.has_output(self.0.host))
            .unwrap_or(false)
    }

    /// Takes the next bytes from the host.
    ///
    /// # Errors
    /// `Protocol` or `WrongVersion`. The link has been [reset](Self::reset) then.
    pub fn receive(&self, bytes: &[u8]) -> Result<()> {
        self.0.driver.with(|dispatcher| {
            let received = dispatcher.receive(self.0.host, &mut Unblocked(bytes));
            if let Err(error) = &received {
                dispatcher.reset(self.0.host, error.clone());
            }
            received
        })?
    }

    /// Says that the connection has ended: the host's queries fail, with `Unreachable` and `reason`.
    /// What is transmitted next begins a new conversation, for a new [`Peer`](crate::Peer).
    pub fn reset(&self, reason: &str) {
        let _ = self
            .0
            .driver
            .with(|dispatcher| dispatcher.reset(self.0.host, error!(Unreachable, "{reason}")));
    }
}
