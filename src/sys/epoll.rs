//! Waiting until one of many descriptors is readable: `epoll(7)`, and an `eventfd(2)` to interrupt.
//!
//! A forked child shares the set with its parent, so it must not change it.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::Errno;

use crate::{Error, Result};

const EVENTS_PER_WAIT: usize = 64;

#[derive(Debug)]
pub(crate) struct Epoll {
    set: OwnedFd,
    interrupts: OwnedFd,
}

impl Epoll {
    pub(crate) fn new() -> Result<Self> {
        let set =
            epoll::create(CreateFlags::CLOEXEC).map_err(|e| Error::os("create an epoll set", e))?;
        let interrupts = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|e| Error::os("create an eventfd", e))?;

        let epoll = Self { set, interrupts };
        epoll.add(epoll.interrupts.as_fd())?;
        Ok(epoll)
    }

    pub(crate) fn add(&self, fd: BorrowedFd<'_>) -> Result<()> {
        let data = EventData::new_u64(fd.as_raw_fd() as u64);
        epoll::add(&self.set, fd, data, EventFlags::IN)
            .map_err(|e| Error::os("add a descriptor to an epoll set", e))
    }

    pub(crate) fn remove(&self, fd: BorrowedFd<'_>) {
        // It fails only for a descriptor that is not in the set.
        let _ = epoll::delete(&self.set, fd);
    }

    /// Ends the current or next [`wait`](Self::wait).
    pub(crate) fn interrupt(&self) {
        // Only a full counter fails, and that is readable already.
        let _ = rustix::io::write(&self.interrupts, &1_u64.to_ne_bytes());
    }

    /// Returns some of the descriptors that are readable, or none after `timeout` or an interrupt.
    pub(crate) fn wait(&self, timeout: Option<Duration>) -> Result<Vec<RawFd>> {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let mut events = Vec::with_capacity(EVENTS_PER_WAIT);
        match epoll::wait(&self.set, spare_capacity(&mut events), timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(Error::os("wait on an epoll set", errno)),
        }

        let mut readable = Vec::new();
        for event in events {
            let fd = { event.data }.u64() as RawFd;
            if fd == self.interrupts.as_raw_fd() {
                let _ = rustix::io::read(&self.interrupts, &mut [0; 8]);
            } else {
                readable.push(fd);
            }
        }
        Ok(readable)
    }
}
