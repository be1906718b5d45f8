//! What stands for the sockets without the `net` feature, where the only events are wake-ups.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::task::{Wake, Waker};
use std::time::Duration;

use crate::coordinator::core::Dispatcher;
use crate::{Host, Result};

pub(super) struct Poller(Receiver<()>);

struct Interrupt(SyncSender<()>);

impl Wake for Interrupt {
    fn wake(self: Arc<Self>) {
        // If the channel is full, a wake-up is on its way already.
        let _ = self.0.try_send(());
    }
}

impl Poller {
    pub(super) fn new() -> Result<(Self, Waker)> {
        let (sender, receiver) = sync_channel(1);
        Ok((Self(receiver), Arc::new(Interrupt(sender)).into()))
    }

    pub(super) fn wait(&mut self, longest: Duration) -> Result<()> {
        let _ = self.0.recv_timeout(longest);
        Ok(())
    }
}

pub(super) struct Sockets;

impl Sockets {
    pub(super) fn contains(&self, _: Host) -> bool {
        false
    }

    pub(super) fn remove(&mut self, _: Host) {}

    pub(super) fn has_unfinished(&self) -> bool {
        false
    }

    pub(super) fn timeout(&self) -> Duration {
        Duration::MAX
    }

    pub(super) fn flush(&mut self, _: &mut Dispatcher, _: Host) {}

    pub(super) fn process(&mut self, _: &mut Dispatcher, _: &Poller) -> bool {
        false
    }

    pub(super) fn close(&mut self) {}
}
