//! The wait for sockets, in a coordinator and in a writer.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::{Error, Result};

/// Every other token is its user's to give.
const WAKER: Token = Token(usize::MAX);
const EVENTS_PER_WAIT: usize = 256;
/// So short that a blocking caller soon sees a cancel.
pub(super) const BRIEF_WAIT: Duration = Duration::from_millis(10);

/// Waits for sockets. It is apart from them, so that waiting holds up no other thread.
#[derive(Debug)]
pub(crate) struct Poller {
    poll: Poll,
    events: Events,
}

struct Interrupt(mio::Waker);

impl Wake for Interrupt {
    fn wake(self: Arc<Self>) {
        // If this fails, the wait still ends at its time limit.
        let _ = self.0.wake();
    }
}

impl Poller {
    /// Also gives what interrupts it.
    pub(crate) fn new() -> Result<(Self, Waker)> {
        let poll = Poll::new().map_err(|e| Error::os("create an epoll instance", e))?;
        let waker = mio::Waker::new(poll.registry(), WAKER)
            .map_err(|e| Error::os("create an eventfd", e))?;
        let events = Events::with_capacity(EVENTS_PER_WAIT);
        Ok((Self { poll, events }, Arc::new(Interrupt(waker)).into()))
    }

    pub(crate) fn registry(&self) -> &Registry {
        self.poll.registry()
    }

    /// A registry for use while another thread waits.
    pub(crate) fn share_registry(&self) -> Result<Registry> {
        let shared = self.registry().try_clone();
        shared.map_err(|e| Error::os("share an epoll instance", e))
    }

    /// Reports `token` whenever `fd` turns readable.
    pub(crate) fn watch(&self, fd: BorrowedFd<'_>, token: Token) -> Result<()> {
        self.registry()
            .register(&mut SourceFd(&fd.as_raw_fd()), token, Interest::READABLE)
            .map_err(|e| Error::os("watch a socket", e))
    }

    pub(crate) fn wait(&mut self, longest: Duration) -> Result<()> {
        match self.poll.poll(&mut self.events, Some(longest)) {
            Err(e) if e.kind() != std::io::ErrorKind::Interrupted => {
                Err(Error::os("wait for sockets", e))
            }
            _ => Ok(()),
        }
    }

    /// What the last wait found ready.
    pub(crate) fn ready(&self) -> impl Iterator<Item = Token> {
        self.events
            .iter()
            .map(mio::event::Event::token)
            .filter(|token| *token != WAKER)
    }

    /// Those of them that have failed, or whose peers have closed.
    pub(crate) fn closing(&self) -> impl Iterator<Item = Token> {
        self.events
            .iter()
            .filter(|event| event.is_read_closed() || event.is_error())
            .map(mio::event::Event::token)
    }
}

/// Waits for one descriptor, for at most [`BRIEF_WAIT`].
pub(super) fn wait_briefly(fd: BorrowedFd<'_>, events: PollFlags) {
    const LONGEST: Timespec = Timespec {
        tv_sec: 0,
        tv_nsec: BRIEF_WAIT.as_nanos() as i64,
    };
    // After a signal or a failure, the caller simply tries again.
    let _ = poll(&mut [PollFd::new(&fd, events)], Some(&LONGEST));
}
