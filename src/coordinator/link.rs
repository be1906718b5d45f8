use std::io::Write;

use super::Coordinator;
use crate::error::error;
use crate::protocol::Unblocked;
use crate::{Host, Result};

/// A host that is reached over the engine's own transport.
///
/// Carry what [`transmit`](Self::transmit) writes to [`Service::receive`](crate::Service::receive)
/// on that host, and what the service transmits back to [`receive`](Self::receive): each way in
/// order and without loss, split however you like. [`Coordinator::set_waker`] says when to transmit.
#[derive(Clone, Debug)]
pub struct Link {
    coordinator: Coordinator,
    host: Host,
}

impl Link {
    pub(super) fn new(coordinator: &Coordinator, host: Host) -> Self {
        Self { coordinator: coordinator.clone(), host }
    }

    /// The host, for placing stages.
    pub fn host(&self) -> Host {
        self.host
    }

    /// Makes one write of what is waiting, and returns its length. Call it until it returns 0, which
    /// is also what it does when `sink` would block. The coordinator is locked meanwhile, so `sink`
    /// should be a buffer or a socket that does not block.
    ///
    /// # Errors
    /// `Unreachable` if `sink` fails. The link has been [reset](Self::reset) then.
    pub fn transmit(&self, sink: &mut impl Write) -> Result<usize> {
        self.coordinator.0.with(|dispatcher| {
            dispatcher
                .transmit(self.host, sink)
                .inspect_err(|error| dispatcher.reset(self.host, error.clone()))
        })?
    }

    /// Takes the next bytes from the host.
    ///
    /// # Errors
    /// `Protocol` or `Version`. The link has been [reset](Self::reset) then.
    pub fn receive(&self, bytes: &[u8]) -> Result<()> {
        self.coordinator.0.with(|dispatcher| {
            let received = dispatcher.receive(self.host, &mut Unblocked(bytes));
            received.inspect_err(|error| dispatcher.reset(self.host, error.clone()))
        })?
    }

    /// Says that the connection has ended: the host's queries fail, with `Unreachable` and `reason`.
    /// What is transmitted next begins a new conversation, for a new [`Peer`](crate::Peer).
    pub fn reset(&self, reason: &str) {
        let _ = self
            .coordinator
            .0
            .with(|dispatcher| dispatcher.reset(self.host, error!(Unreachable, "{reason}")));
    }
}
