//! The futures that wait for doorbells, and the loop that wakes them.
//!
//! A future leaves its waker here *before* it asks its handle, and that miss arms the doorbell. The
//! loop clears a doorbell and takes its wakers under one lock. So no ring can fall between the two.
//!
//! Wakers are the user's code. None is cloned, woken or dropped under the lock.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, MutexGuard};
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::sys::epoll::{EventKey, Poller};
use crate::sys::fork::ForkGuard;
use crate::sys::sync::unpoisoned;
use crate::{Doorbell, Error, Result};

type WaitId = u64;

pub(super) struct Registry {
    /// It is checked before the lock is taken: in a forked child, that may be held for ever.
    fork: ForkGuard,
    poller: Poller,
    state: Mutex<Sleepers>,
}

#[derive(Default)]
struct Sleepers {
    bells: HashMap<RawFd, WatchedBell>,
    /// When each sleeping future is to be woken if its doorbell stays silent.
    timers: BTreeMap<(Instant, WaitId), RawFd>,
    /// When the loop will next look at the timers by itself.
    next_look: Option<Instant>,
    last_id: WaitId,
    is_closed: bool,
    /// What has ended the loop before it was closed.
    failure: Option<Error>,
}

struct WatchedBell {
    doorbell: Doorbell,
    /// How many [`Wait`]s there are for it, asleep or not.
    waits: usize,
    sleepers: HashMap<WaitId, (Instant, Waker)>,
}

/// One future's place in the registry. A doorbell is watched only while it has one, so the registry
/// keeps no handle's slot for longer than the handle's own futures do.
pub(super) struct Wait<'a> {
    registry: &'a Registry,
    fd: RawFd,
    id: WaitId,
}

impl Registry {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            fork: ForkGuard::new()?,
            poller: Poller::new()?,
            state: Mutex::default(),
        })
    }

    pub(super) fn check_process(&self) -> Result<()> {
        self.fork.check()
    }

    pub(super) fn begin_wait(&self, doorbell: &Doorbell) -> Result<Wait<'_>> {
        let mut state = self.lock()?;
        let fd = doorbell.as_raw_fd();

        let bell = match state.bells.entry(fd) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                // Nobody has been listening, so its rings are stale.
                doorbell.clear();
                self.poller.add(doorbell.as_fd(), EventKey(fd as usize))?;
                entry.insert(WatchedBell {
                    doorbell: doorbell.clone(),
                    waits: 0,
                    sleepers: HashMap::new(),
                })
            }
        };
        bell.waits += 1;

        state.last_id += 1;
        Ok(Wait {
            registry: self,
            fd,
            id: state.last_id,
        })
    }

    /// Wakes futures until the registry is [closed](Self::close).
    pub(super) fn run(&self) {
        let mut next_look: Option<Instant> = None;
        loop {
            let timeout = next_look.map(|at| at.saturating_duration_since(Instant::now()));
            let keys = self.poller.wait(timeout.unwrap_or(Duration::MAX));
            let rung = keys.map(|keys| Vec::from_iter(keys.iter().map(|key| key.0 as RawFd)));

            let mut state = unpoisoned(self.state.lock());
            let rung = rung.unwrap_or_else(|error| {
                // Every future is woken to hear of it.
                state.failure = Some(error);
                state.bells.keys().copied().collect()
            });
            let wakers = state.take_due(&rung, Instant::now());
            let is_over = state.is_closed || state.failure.is_some();
            next_look = state.timers.first_key_value().map(|((at, _), _)| *at);
            state.next_look = next_look;
            drop(state);

            for waker in wakers {
                // The panic hook has reported it, and other futures still need this thread.
                let _ = panic::catch_unwind(AssertUnwindSafe(|| waker.wake()));
            }
            if is_over {
                return;
            }
        }
    }

    pub(super) fn close(&self) {
        if let Ok(mut state) = self.lock() {
            state.is_closed = true;
            self.poller.waker().wake_by_ref();
        }
    }

    fn lock(&self) -> Result<MutexGuard<'_, Sleepers>> {
        self.check_process()?;
        Ok(unpoisoned(self.state.lock()))
    }
}

impl Sleepers {
    /// The wakers of the futures whose doorbells have rung, or whose time has come.
    fn take_due(&mut self, rung: &[RawFd], now: Instant) -> Vec<Waker> {
        let mut wakers = Vec::new();

        for fd in rung {
            // Its last future may have gone since it rang.
            let Some(bell) = self.bells.get_mut(fd) else {
                continue;
            };
            bell.doorbell.clear();
            for (id, (at, waker)) in bell.sleepers.drain() {
                self.timers.remove(&(at, id));
                wakers.push(waker);
            }
        }

        while let Some(timer) = self.timers.first_entry()
            && timer.key().0 <= now
        {
            let ((_, id), fd) = timer.remove_entry();
            wakers.extend(self.take_sleeper(fd, id));
        }
        wakers
    }

    fn take_sleeper(&mut self, fd: RawFd, id: WaitId) -> Option<Waker> {
        let (at, waker) = self.bell(fd).sleepers.remove(&id)?;
        self.timers.remove(&(at, id));
        Some(waker)
    }

    fn bell(&mut self, fd: RawFd) -> &mut WatchedBell {
        let bell = self.bells.get_mut(&fd);
        bell.expect("a doorbell is watched while it has a wait")
    }
}

impl Wait<'_> {
    /// Has `waker` woken once: at the doorbell's next ring, or else `at` that moment.
    pub(super) fn set_waker(&self, waker: &Waker, at: Instant) -> Result<()> {
        let waker = waker.clone();
        let mut state = self.registry.lock()?;
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }

        let replaced = state.take_sleeper(self.fd, self.id);
        state.bell(self.fd).sleepers.insert(self.id, (at, waker));
        state.timers.insert((at, self.id), self.fd);

        if state.next_look.is_none_or(|next_look| at < next_look) {
            state.next_look = Some(at);
            self.registry.poller.waker().wake_by_ref();
        }

        drop(state);
        drop(replaced);
        Ok(())
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        // A forked child leaves the parent's epoll set alone.
        let Ok(mut state) = self.registry.lock() else {
            return;
        };
        let waker = state.take_sleeper(self.fd, self.id);

        let bell = state.bell(self.fd);
        bell.waits -= 1;
        if bell.waits == 0 {
            self.registry.poller.remove(bell.doorbell.as_fd());
            state.bells.remove(&self.fd);
        }

        drop(state);
        drop(waker);
    }
}
