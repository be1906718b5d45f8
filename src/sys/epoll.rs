//! Waiting until one of many descriptors is ready: `epoll(7)`, and an `eventfd(2)` to interrupt.
//!
//! Events are edge-triggered: one comes when something new happens, and not again for what was left
//! unread. A forked child shares the set with its parent, so it must not change it.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::Errno;

use crate::{Error, Result};

/// A few kilobytes of stack. Further events stay in the kernel for the next wait.
const EVENTS_PER_WAIT: usize = 256;
/// The longest wait that `epoll_pwait` can express. A longer one would need Linux 5.11.
const LONGEST_WAIT: Duration = Duration::from_millis(i32::MAX as u64);
const INTERRUPT: EventKey = EventKey(usize::MAX);
const READABLE: EventFlags = EventFlags::IN.union(EventFlags::ET);

/// What a poller reports a descriptor by. The largest is the poller's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct EventKey(pub(crate) usize);

/// A set of descriptors. One thread can wait on it while others change it.
#[derive(Debug)]
pub(crate) struct Poller {
    set: OwnedFd,
    interrupt: Waker,
}

struct Interrupt(OwnedFd);

impl Wake for Interrupt {
    fn wake(self: Arc<Self>) {
        // Each write is an edge, so the counter is never read. It would take 2^64 to fill it.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }
}

impl Poller {
    pub(crate) fn new() -> Result<Self> {
        let failed = |e| Error::os("create an epoll set", e);
        let set = epoll::create(CreateFlags::CLOEXEC).map_err(failed)?;
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(failed)?;
        epoll::add(&set, &event, INTERRUPT.into(), READABLE).map_err(failed)?;

        let interrupt = Arc::new(Interrupt(event)).into();
        Ok(Self { set, interrupt })
    }

    /// What ends the current or next [`wait`](Self::wait).
    pub(crate) fn waker(&self) -> &Waker {
        &self.interrupt
    }

    /// Reports `key` whenever `fd` turns readable, until it is removed or closed.
    pub(crate) fn add(&self, fd: BorrowedFd<'_>, key: EventKey) -> Result<()> {
        epoll::add(&self.set, fd, key.into(), READABLE)
            .map_err(|e| Error::os("add a descriptor to an epoll set", e))
    }

    /// Sets whether a descriptor of the set is also reported when it turns writable.
    #[cfg(feature = "net")]
    pub(crate) fn report_writable(
        &self,
        fd: BorrowedFd<'_>,
        key: EventKey,
        on: bool,
    ) -> Result<()> {
        let mut flags = READABLE;
        flags.set(EventFlags::OUT, on);
        epoll::modify(&self.set, fd, key.into(), flags)
            .map_err(|e| Error::os("change an epoll set", e))
    }

    pub(crate) fn remove(&self, fd: BorrowedFd<'_>) {
        // It fails only for a descriptor that is not in the set.
        let _ = epoll::delete(&self.set, fd);
    }

    /// Returns the keys that have events, or none after `longest`, an interrupt or a signal.
    pub(crate) fn wait(&self, longest: Duration) -> Result<Vec<EventKey>> {
        let timeout = Timespec::try_from(longest.min(LONGEST_WAIT)).ok();
        let mut buffer = [MaybeUninit::uninit(); EVENTS_PER_WAIT];
        let events = match epoll::wait(&self.set, &mut buffer, timeout.as_ref()) {
            Ok((events, _)) => events,
            Err(Errno::INTR) => return Ok(Vec::new()),
            Err(errno) => return Err(Error::os("wait on an epoll set", errno)),
        };

        let keys = events.iter().map(|it| EventKey({ it.data }.u64() as usize));
        Ok(keys.filter(|key| *key != INTERRUPT).collect())
    }
}

/// Readable when a wait would not block.
impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }
}

impl From<EventKey> for EventData {
    fn from(key: EventKey) -> Self {
        Self::new_u64(key.0 as u64)
    }
}
