//! Who moves the coordinator's state machine, and when.
//!
//! Every call takes the lock, acts, and writes what it can to the sockets itself, so a dispatch
//! costs no hand-off. One thread at a time waits for events, without that lock: the coordinator's
//! own, or if there is none, whichever caller is waiting anyway.

use std::sync::{Arc, Mutex, MutexGuard, TryLockError, Weak};
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::CoordinatorBuilder;
use super::dispatcher::{Dispatcher, QueryId};
use crate::sys::fork::ForkGuard;
use crate::sys::sync::unpoisoned;
use crate::{Deadline, Error, Result};
#[cfg(not(feature = "net"))]
use no_sockets::{Poller, Sockets};
#[cfg(feature = "net")]
use {
    super::sockets::{SocketOptions, Sockets},
    crate::net::Poller,
};

/// The longest wait for events. A new deadline therefore need not interrupt it: a caller that
/// blocks keeps its own time, and one that awaits is late by no more than this.
const LONGEST_WAIT: Duration = Duration::from_millis(100);
/// How soon a waiting caller looks whether the one that was serving the sockets has left.
const HANDOVER: Duration = Duration::from_millis(2);

struct State {
    dispatcher: Dispatcher,
    sockets: Sockets,
}

/// Ends the wait for events, and tells the engine to look at its links.
struct Alarm {
    poller: Waker,
    links: Mutex<Option<Waker>>,
    fork: ForkGuard,
}

impl Alarm {
    fn wake_links(&self) {
        let waker = unpoisoned(self.links.lock()).clone();
        waker.into_iter().for_each(Waker::wake);
    }
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        if !self.fork.inherited() {
            self.poller.wake_by_ref();
            self.wake_links();
        }
    }
}

/// Wakes a blocked caller, which may be parked or waiting for events.
struct Caller(Thread, Option<Waker>);

impl Wake for Caller {
    fn wake(self: Arc<Self>) {
        if self.0.id() != thread::current().id() {
            self.0.unpark();
            self.1.iter().for_each(Waker::wake_by_ref);
        }
    }
}

pub(super) struct Driver {
    pub(super) origin: u64,
    pub(super) threadless: bool,
    state: Mutex<State>,
    poller: Arc<Mutex<Poller>>,
    alarm: Arc<Alarm>,
}

impl Driver {
    pub(super) fn start(options: CoordinatorBuilder) -> Result<Arc<Self>> {
        let (poller, interrupt) = Poller::new()?;
        #[cfg(feature = "net")]
        let sockets = Sockets::new(
            &poller,
            SocketOptions {
                credentials: options.credentials,
                peer_timeout: options.peer_timeout,
                has_lookup_threads: !options.threadless,
            },
        )?;
        #[cfg(not(feature = "net"))]
        let sockets = Sockets;
        let alarm = Arc::new(Alarm {
            poller: interrupt,
            links: Mutex::new(None),
            fork: ForkGuard::new()?,
        });
        let origin = crate::sys::random()?.max(1);
        let dispatcher = Dispatcher::new(origin, options.compress, Arc::clone(&alarm).into());
        let (state, poller) = (
            Mutex::new(State {
                dispatcher,
                sockets,
            }),
            Arc::new(Mutex::new(poller)),
        );
        let driver = Arc::new(Self {
            origin,
            threadless: options.threadless,
            state,
            poller,
            alarm,
        });
        if !driver.threadless {
            let (weak, poller) = (Arc::downgrade(&driver), Arc::clone(&driver.poller));
            thread::Builder::new()
                .name("plancast".into())
                .spawn(move || serve(&weak, &poller))
                .map_err(|e| Error::os("start the coordinator's thread", e))?;
        }
        Ok(driver)
    }

    /// Acts on the state machine, and then on whatever that has led to.
    pub(super) fn with<R>(&self, act: impl FnOnce(&mut Dispatcher) -> R) -> Result<R> {
        self.with_state(|state| act(&mut state.dispatcher))
    }

    fn with_state<R>(&self, act: impl FnOnce(&mut State) -> R) -> Result<R> {
        self.alarm.fork.check()?;
        let mut state = unpoisoned(self.state.lock());
        let (had_unfinished, mut links_stirred) = (state.sockets.has_unfinished(), false);
        state.dispatcher.tick();
        let result = act(&mut state);
        let State {
            dispatcher,
            sockets,
        } = &mut *state;
        // A failed write ends queries, which has other hosts told in turn.
        loop {
            dispatcher.tick();
            let mut stirred = dispatcher.take_stirred().peekable();
            if stirred.peek().is_none() {
                break;
            }
            for host in stirred {
                if sockets.contains(host) {
                    sockets.flush(dispatcher, host);
                } else {
                    links_stirred = true;
                }
            }
        }
        let (wakers, is_unfinished) = (dispatcher.take_wakers(), sockets.has_unfinished());
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
        if is_unfinished && !had_unfinished {
            self.alarm.poller.wake_by_ref();
        }
        if links_stirred {
            self.alarm.wake_links();
        }
        Ok(result)
    }

    #[cfg(feature = "net")]
    pub(super) fn add_socket(&self, address: crate::net::Address) -> Result<crate::Host> {
        self.with_state(|state| state.sockets.add(&mut state.dispatcher, address))?
    }

    pub(super) fn set_link_waker(&self, waker: Waker) {
        if !self.alarm.fork.inherited() {
            *unpoisoned(self.alarm.links.lock()) = Some(waker);
        }
    }

    /// Deals with what the last wait found, and returns how long the next may be.
    fn process(&self, poller: &Poller) -> Result<Duration> {
        self.with_state(|state| {
            state.sockets.process(&mut state.dispatcher, poller);
            state.patience()
        })
    }

    /// Has a threadless coordinator notice what happened while its caller was away, such as a
    /// writer's restart.
    pub(super) fn catch_up(&self) -> Result<()> {
        if self.threadless {
            self.serve_sockets(Duration::ZERO.into())
        } else {
            Ok(())
        }
    }

    /// One step of a threadless coordinator.
    pub(super) fn turn(&self, deadline: Deadline) -> Result<()> {
        #[cfg(feature = "net")]
        if let Some((host, address)) = self.with_state(|state| state.sockets.take_lookup())? {
            let answer = address.resolve();
            self.with_state(|state| {
                state
                    .sockets
                    .finish_lookup(&mut state.dispatcher, host, answer)
            })?;
        }
        self.serve_sockets(deadline)
    }

    /// Waits for events once and deals with them, unless another caller is doing that.
    fn serve_sockets(&self, deadline: Deadline) -> Result<()> {
        let longest = deadline
            .slice(self.with_state(|state| state.patience())?)
            .unwrap_or_default();
        match try_lock(&self.poller) {
            Some(mut poller) => poller
                .wait(longest)
                .and_then(|()| self.process(&poller))
                .map(drop),
            None => {
                thread::park_timeout(longest.min(HANDOVER));
                Ok(())
            }
        }
    }

    /// Blocks until `poll` is ready, or gives `None` at `deadline`. Changes to `query` wake it;
    /// without one, it looks again at short intervals.
    pub(super) fn block_on<T>(
        &self,
        query: Option<QueryId>,
        deadline: Deadline,
        mut poll: impl FnMut(&mut Dispatcher) -> Poll<T>,
    ) -> Result<Option<T>> {
        let waker = Waker::from(Arc::new(Caller(
            thread::current(),
            self.threadless.then(|| self.alarm.poller.clone()),
        )));
        let mut is_last_look = false;
        loop {
            let (polled, patience) = self.with_state(|state| {
                let polled = poll(&mut state.dispatcher);
                match query {
                    Some(query) if polled.is_pending() && !is_last_look => {
                        state.dispatcher.watch(query, &waker)
                    }
                    Some(query) => state.dispatcher.unwatch(query, &waker),
                    None => {}
                }
                (
                    polled,
                    if query.is_some() {
                        state.until_next_timer()
                    } else {
                        HANDOVER
                    },
                )
            })?;
            match polled {
                Poll::Ready(value) => return Ok(Some(value)),
                Poll::Pending if is_last_look => return Ok(None),
                Poll::Pending => {}
            }
            let longest = deadline.slice(patience).unwrap_or_default();
            if self.threadless {
                self.turn(longest.into())?;
            } else {
                thread::park_timeout(longest);
            }
            is_last_look = deadline.remaining() == Some(Duration::ZERO);
        }
    }
}

impl State {
    fn until_next_timer(&self) -> Duration {
        let timer = self.dispatcher.next_timer();
        timer.map_or(LONGEST_WAIT, |due| {
            due.saturating_duration_since(Instant::now())
                .min(LONGEST_WAIT)
        })
    }

    fn patience(&self) -> Duration {
        if self.sockets.has_unfinished() {
            Duration::ZERO
        } else {
            self.until_next_timer()
        }
    }
}

/// The coordinator's thread. It holds the driver only between waits, so that dropping the last
/// handle ends it.
fn serve(driver: &Weak<Driver>, poller: &Mutex<Poller>) {
    let (mut poller, mut patience) = (unpoisoned(poller.lock()), LONGEST_WAIT);
    while poller.wait(patience).is_ok()
        && let Some(Ok(next)) = driver.upgrade().map(|driver| driver.process(&poller))
    {
        patience = next;
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if !self.alarm.fork.inherited() {
            #[cfg(feature = "net")]
            unpoisoned(self.state.get_mut()).sockets.close();
            self.alarm.poller.wake_by_ref();
        }
    }
}

fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

/// Without the `net` feature, the only events are timers and wake-ups.
#[cfg(not(feature = "net"))]
mod no_sockets {
    use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

    use super::*;

    pub(super) struct Poller(Receiver<()>);

    struct Interrupt(SyncSender<()>);

    impl Wake for Interrupt {
        fn wake(self: Arc<Self>) {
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
        pub(super) fn has_unfinished(&self) -> bool {
            false
        }

        pub(super) fn contains(&self, _: crate::Host) -> bool {
            false
        }

        pub(super) fn flush(&mut self, _: &mut Dispatcher, _: crate::Host) {}

        pub(super) fn process(&mut self, _: &mut Dispatcher, _: &Poller) {}
    }
}
