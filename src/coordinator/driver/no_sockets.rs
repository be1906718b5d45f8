//! What stands for the sockets without the `net` feature, where the only events are wake-ups.

use std::time::Duration;

use crate::Host;
use crate::coordinator::core::Dispatcher;
use crate::sys::epoll::EventKey;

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

    pub(super) fn flush(&mut self, _: &mut Dispatcher, _: Host, _: bool) {}

    pub(super) fn judge_writers(&mut self, _: &mut Dispatcher) -> bool {
        true
    }

    pub(super) fn process(&mut self, _: &mut Dispatcher, _: &[EventKey]) -> bool {
        false
    }

    pub(super) fn close(&mut self) {}
}
