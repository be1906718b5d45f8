//! Who moves the coordinator's state machine, and when.
//!
//! Every call takes the lock, acts, and writes what it can to the sockets itself, so a dispatch
//! costs no hand-off. If another call is waiting for the lock, it leaves the writing to that one,
//! so that their messages share system calls. That is worth a quarter of the queries of 64 sessions
//! on 4 hosts. One thread at a time waits for events, without the lock: the coordinator's own, or if
//! there is none, whichever caller is waiting anyway.

#[cfg(not(feature = "net"))]
mod no_sockets;
#[cfg(test)]
mod tests;
mod wakers;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError, Weak};
use std::task::{Poll, Waker};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use super::core::{Compression, Dispatcher, Interest, QueryId, Settings};
use super::host::{Host, Relay};
#[cfg(feature = "net")]
use super::sockets::{SocketOptions, Sockets};
#[cfg(feature = "net")]
use crate::net::Address;
use crate::store::HomeStore;
use crate::sys::epoll::{EventKey, Poller};
use crate::sys::signals::spawn_masked;
use crate::sys::sync::unpoisoned;
use crate::{Deadline, Error, Result};
#[cfg(not(feature = "net"))]
use no_sockets::Sockets;
pub(super) use wakers::Waiter;
use wakers::{CallerWaker, TransportWaker, catch_panic};

/// The longest wait for events. A new deadline therefore need not interrupt it: a caller that
/// blocks keeps its own time, and one that awaits is late by no more than this, which
/// `Coordinator::step` promises.
const LONGEST_WAIT: Duration = Duration::from_millis(100);
/// How soon a waiting caller looks whether the one that was serving the sockets has left. It is
/// the most that such a change can add to a query, and costs 500 wake-ups a second.
const HANDOVER: Duration = Duration::from_millis(2);
/// The most calls that share a write. Under steady contention nobody would be the last. A call
/// holds the lock for microseconds, so this delays a message by a fraction of a millisecond.
const MAX_CALLS_PER_FLUSH: u32 = 32;

pub(super) struct DriverOptions {
    pub(super) threadless: bool,
    pub(super) compression: Compression,
    pub(super) relay: Relay,
    #[cfg(feature = "net")]
    pub(super) sockets: SocketOptions,
}

pub(super) struct Driver {
    pub(super) origin: u64,
    pub(super) threadless: bool,
    /// It has locks of its own, as copying into it takes long.
    pub(super) home: HomeStore,
    state: Mutex<Locked>,
    /// How many calls are on their way to `state`'s lock.
    ///
    /// Relaxed: a call counts itself out under the lock. So if the holder sees it counted, it has
    /// yet to get the lock, and will find what the holder leaves. A count seen late costs a write.
    arriving: AtomicUsize,
    poller: Arc<Poller>,
    /// Held by the one caller of a threadless coordinator that is waiting for events.
    polling: Mutex<()>,
    waker: Arc<TransportWaker>,
}

/// What the driver's lock guards.
struct Locked {
    dispatcher: Dispatcher,
    sockets: Sockets,
    /// How many calls in a row have left their output to the next.
    unflushed_calls: u32,
    /// Whether sockets have been served since the last [`Driver::turn`], by some other call. An
    /// engine that polls the descriptor has then missed those events.
    has_unseen_events: bool,
}

impl Driver {
    pub(super) fn start(options: DriverOptions) -> Result<Arc<Self>> {
        let poller = Arc::new(Poller::new()?);
        let waker = Arc::new(TransportWaker::new(poller.waker().clone())?);

        let origin = crate::sys::random()?.max(1);
        let settings = Settings {
            origin,
            secret: [crate::sys::random()?, crate::sys::random()?],
            // A clock that is set before the epoch costs its gangs nothing but their fair turn.
            born: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
            compression: options.compression,
            relay: options.relay,
            #[cfg(feature = "net")]
            peer_timeout: options.sockets.peer_timeout,
            #[cfg(not(feature = "net"))]
            peer_timeout: std::time::Duration::ZERO,
            ticks_unasked: !options.threadless,
        };
        let state = Locked {
            dispatcher: Dispatcher::new(settings, Arc::clone(&waker).into(), Instant::now()),
            #[cfg(feature = "net")]
            sockets: Sockets::new(Arc::clone(&poller), options.sockets),
            #[cfg(not(feature = "net"))]
            sockets: Sockets,
            unflushed_calls: 0,
            has_unseen_events: false,
        };
        let driver = Arc::new(Self {
            origin,
            threadless: options.threadless,
            home: HomeStore::new(!options.threadless),
            state: Mutex::new(state),
            arriving: AtomicUsize::new(0),
            poller,
            polling: Mutex::new(()),
            waker,
        });

        if !driver.threadless {
            let weak = Arc::downgrade(&driver);
            let poller = Arc::clone(&driver.poller);
            spawn_masked("plancast", move || run_thread(&weak, &poller)).map_err(|e| {
                Error::os("start a thread for the coordinator (see `ulimit -u`)", e)
            })?;
        }
        Ok(driver)
    }

    /// Acts on the state machine, and then on whatever that has led to.
    pub(super) fn with<R>(&self, act: impl FnOnce(&mut Dispatcher) -> R) -> Result<R> {
        self.with_state(|state| act(&mut state.dispatcher))
    }

    /// As [`with`](Self::with), for the start of a query. Once that is queued, nothing can keep it
    /// from a writer, so this first waits out any renewal that decides whether one is trusted.
    pub(super) fn with_writers_judged<R>(
        &self,
        deadline: Deadline,
        act: impl FnOnce(&mut Dispatcher) -> R,
    ) -> Result<R> {
        let mut act = Some(act);
        loop {
            let done = self.with_state(|state| {
                let is_judged = state.sockets.judge_writers(&mut state.dispatcher);
                Some(act.take_if(|_| is_judged)?(&mut state.dispatcher))
            })?;
            if let Some(result) = done {
                return Ok(result);
            }

            let Some(pause) = deadline.slice(HANDOVER) else {
                return Err(crate::error::error!(
                    TimedOut,
                    "timed out while a writer's credentials were being renewed; try again"
                ));
            };
            if self.threadless {
                self.serve_sockets(pause.into())?;
            } else {
                thread::sleep(pause);
            }
        }
    }

    /// Whether a task of this query should go on.
    pub(super) fn status(&self, query: QueryId) -> Result<()> {
        self.catch_up()?;
        self.with(|dispatcher| dispatcher.status(query))?
    }

    pub(super) fn forget(&self, host: Host) -> Result<()> {
        self.with_state(|state| {
            state.dispatcher.host_info(host)?;
            state.sockets.remove(host);
            state.dispatcher.remove_host(host, "it was forgotten");
            Ok(())
        })?
    }

    /// Those of `hosts` that are reached over sockets, and not links.
    pub(super) fn dialled_among(&self, hosts: &[Host]) -> Result<Vec<Host>> {
        self.with_state(|state| {
            let hosts = hosts.iter().copied();
            hosts.filter(|host| state.sockets.contains(*host)).collect()
        })
    }

    pub(super) fn set_link_waker(&self, waker: Waker) {
        self.waker.set_link_waker(waker);
    }

    /// The longest that an engine's own loop may wait before it calls [`turn`](Self::turn).
    pub(super) fn timeout(&self) -> Result<Duration> {
        self.with_state(|state| {
            if state.has_unseen_events {
                Duration::ZERO
            } else {
                state.timeout()
            }
        })
    }

    /// Has a threadless coordinator notice what happened while its caller was away, such as a
    /// writer's restart. It waits for nothing, not even a name server.
    pub(super) fn catch_up(&self) -> Result<()> {
        if self.threadless {
            self.serve_sockets(Duration::ZERO.into())?;
        }
        Ok(())
    }

    /// The engine's step of a threadless coordinator.
    pub(super) fn turn(&self, deadline: Deadline) -> Result<()> {
        self.make_progress(deadline)?;
        self.with_state(|state| state.has_unseen_events = false)
    }

    /// Blocks until `poll` is ready, or gives `None` at `deadline`. Changes to `query` wake it;
    /// without one, it looks again at short intervals.
    pub(super) fn block_on<T>(
        &self,
        query: Option<(QueryId, Interest)>,
        deadline: Deadline,
        mut poll: impl FnMut(&mut Dispatcher) -> Poll<T>,
    ) -> Result<Option<T>> {
        let waker = if self.threadless {
            CallerWaker::for_this_thread(Some(self.waker.poller().clone()))
        } else {
            CallerWaker::for_this_thread(None)
        };

        let mut is_last_look = false;
        loop {
            let (polled, until_next_look) = self.with_state(|state| {
                let polled = poll(&mut state.dispatcher);
                let Some((query, interest)) = query else {
                    return (polled, HANDOVER);
                };
                if polled.is_pending() && !is_last_look {
                    state.dispatcher.watch(query, interest, &waker);
                } else {
                    state.dispatcher.unwatch(query, &waker);
                }
                (polled, state.until_next_timer())
            })?;
            match polled {
                Poll::Ready(value) => return Ok(Some(value)),
                Poll::Pending if is_last_look => return Ok(None),
                Poll::Pending => {}
            }

            let longest = deadline.slice(until_next_look).unwrap_or_default();
            if self.threadless {
                self.make_progress(longest.into())?;
            } else {
                thread::park_timeout(longest);
            }
            is_last_look = deadline.remaining() == Some(Duration::ZERO);
        }
    }

    /// One call: takes the lock, acts, writes what has come of it, and wakes whoever it concerns.
    fn with_state<R>(&self, act: impl FnOnce(&mut Locked) -> R) -> Result<R> {
        self.waker.fork().check()?;
        self.check_working()?;
        self.arriving.fetch_add(1, Relaxed);
        let mut state = unpoisoned(self.state.lock());
        self.arriving.fetch_sub(1, Relaxed);

        // A failure that came meanwhile has woken the waiters already, and would miss a new one.
        if let Some(failure) = self.waker.failure() {
            return Err(failure.clone());
        }

        let had_unfinished = state.sockets.has_unfinished();
        state.dispatcher.tick(Instant::now());
        let result = act(&mut state);

        // The output is left to a call that is on its way, unless the process could exit before it.
        state.unflushed_calls += 1;
        let is_urgent = state.dispatcher.take_must_flush();
        let flushes = is_urgent
            || state.unflushed_calls >= MAX_CALLS_PER_FLUSH
            || self.arriving.load(Relaxed) == 0;
        let links_have_output = flushes && state.flush(is_urgent);

        // Wakers may be the engine's, which must not run under the lock.
        let wakers = state.dispatcher.take_wakers();
        let has_unfinished = state.sockets.has_unfinished();
        drop(state);
        for waker in wakers {
            waker.wake();
        }
        if has_unfinished && !had_unfinished {
            self.waker.poller().wake_by_ref();
        }
        if links_have_output {
            self.waker.wake_links();
        }
        Ok(result)
    }

    /// Once the coordinator has failed, lets its hosts and waiters go, and gives the cause. Every
    /// call comes through here, so each waiter that is woken finds that cause.
    fn check_working(&self) -> Result<()> {
        let Some(failure) = self.waker.failure() else {
            return Ok(());
        };

        let mut state = unpoisoned(self.state.lock());
        state.sockets.close();
        // A panic may have left the core in a state that makes it panic again.
        let _ = catch_panic("the core", || state.dispatcher.close());
        let wakers = state.dispatcher.take_wakers();
        drop(state);

        wakers.into_iter().for_each(Waker::wake);
        Err(failure.clone())
    }

    /// Does once what the coordinator's thread would, for a caller that is prepared to wait.
    fn make_progress(&self, deadline: Deadline) -> Result<()> {
        // A lookup can fail queries, which the caller must see before it waits any longer.
        #[cfg(feature = "net")]
        if self.look_up_one_name()? {
            return self.serve_sockets(Duration::ZERO.into());
        }
        self.serve_sockets(deadline)
    }

    /// Waits for events once and deals with them, unless another caller is doing that.
    fn serve_sockets(&self, deadline: Deadline) -> Result<()> {
        let timeout = self.with_state(|state| state.timeout())?;
        let longest = deadline.slice(timeout).unwrap_or_default();
        let Some(_polling) = try_lock(&self.polling) else {
            thread::park_timeout(longest.min(HANDOVER));
            return Ok(());
        };

        self.process(&self.poller.wait(longest)?)?;
        Ok(())
    }

    /// Deals with what the last wait found, and returns how long the next may be.
    fn process(&self, events: &[EventKey]) -> Result<Duration> {
        self.with_state(|state| {
            let served_any = state.sockets.process(&mut state.dispatcher, events);
            state.has_unseen_events |= served_any && self.threadless;
            state.timeout()
        })
    }
}

#[cfg(feature = "net")]
impl Driver {
    pub(super) fn add_socket(
        &self,
        address: Address,
        resolved: Option<std::net::SocketAddr>,
    ) -> Result<Host> {
        self.with_state(|state| state.sockets.add(&mut state.dispatcher, address, resolved))?
    }

    pub(super) fn descriptor(&self) -> std::os::fd::BorrowedFd<'_> {
        std::os::fd::AsFd::as_fd(&*self.poller)
    }

    /// Where no thread may be started, the caller waits for the resolver. It holds neither lock, so
    /// other callers carry on. Returns whether there was a name.
    fn look_up_one_name(&self) -> Result<bool> {
        let Some((host, address)) = self.with_state(|state| state.sockets.take_lookup())? else {
            return Ok(false);
        };
        let answer = address.resolve();
        self.with_state(|state| {
            let dispatcher = &mut state.dispatcher;
            state.sockets.finish_lookup(dispatcher, host, answer);
        })?;
        Ok(true)
    }
}

impl std::fmt::Debug for Driver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Coordinator")
            .field("origin", &self.origin)
            .finish_non_exhaustive()
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if !self.waker.fork().inherited() {
            self.home.close();
            self.waker.poller().wake_by_ref();
        }
    }
}

impl Locked {
    /// Writes what the sockets have waiting. Returns whether a link has something new too.
    fn flush(&mut self, is_urgent: bool) -> bool {
        self.unflushed_calls = 0;
        let mut links_have_output = false;

        // A failed write ends queries, which has other hosts told in turn.
        loop {
            self.dispatcher.tick(Instant::now());
            let mut hosts = self.dispatcher.take_hosts_with_output().peekable();
            if hosts.peek().is_none() {
                return links_have_output;
            }

            for host in hosts {
                if self.sockets.contains(host) {
                    self.sockets.flush(&mut self.dispatcher, host, is_urgent);
                } else {
                    links_have_output = true;
                }
            }
        }
    }

    fn until_next_timer(&self) -> Duration {
        let Some(due) = self.dispatcher.next_timer() else {
            return LONGEST_WAIT;
        };
        let until_due = due.saturating_duration_since(Instant::now());
        until_due.min(LONGEST_WAIT)
    }

    /// The longest that the wait for events may be.
    fn timeout(&self) -> Duration {
        self.until_next_timer().min(self.sockets.timeout())
    }
}

/// The coordinator's thread. Whatever ends it early is what every call gives from then on.
fn run_thread(driver: &Weak<Driver>, poller: &Poller) {
    let ending = catch_panic("its thread", || serve_until_dropped(driver, poller));
    if let Err(cause) = ending.flatten()
        && let Some(driver) = driver.upgrade()
    {
        driver.waker.fail(&cause);
        let _ = driver.check_working();
        // The engine's transport finds the cause too, and so ends its connections.
        driver.waker.wake_links();
    }
}

/// Holds the driver only between waits, so that dropping the last handle ends it.
fn serve_until_dropped(driver: &Weak<Driver>, poller: &Poller) -> Result<()> {
    let mut timeout = LONGEST_WAIT;
    loop {
        let events = poller.wait(timeout)?;
        let Some(driver) = driver.upgrade() else {
            return Ok(());
        };
        timeout = driver.process(&events)?;
        driver.home.expire_spares();
    }
}

fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}
