//! Name lookups that can be polled and abandoned.
//!
//! The system's resolver blocks, and nothing interrupts it. So it runs on threads that exist only
//! while there are names to look up. What abandoned lookups can hold is bounded for the whole
//! process: there are at most [`MAX_THREADS`], a name takes one of them however many ask for it, and
//! a name that nobody waits for any more is not looked up at all.

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use rustix::event::{EventfdFlags, eventfd};
use socket2::SockAddr;

use super::address::Address;
use crate::sys::fork::{ForkGuard, note_awake, spawn_brief, without_fork};
use crate::sys::sync::unpoisoned;
use crate::{Error, Result};

/// Enough that a few names whose servers are silent hold up no others, at 2 MiB of address space each.
const MAX_THREADS: usize = 16;

/// Locked only through [`with_pool`], and never across a lookup.
static POOL: Mutex<Option<LookupPool>> = Mutex::new(None);

/// One caller's wait for a name. Its descriptor turns readable when the answer is there.
pub(super) struct Lookup(Arc<LookupWait>);

struct LookupWait {
    answer: OnceLock<Result<Vec<SockAddr>>>,
    event: OwnedFd,
}

impl Lookup {
    pub(super) fn start(address: &Address) -> Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|e| Error::os("create an eventfd", e))?;
        let waiter = Arc::new(LookupWait {
            answer: OnceLock::new(),
            event,
        });
        with_pool(|pool| pool.add(address, &waiter))??;
        Ok(Self(waiter))
    }

    pub(super) fn answer(&self) -> Option<Result<Vec<SockAddr>>> {
        self.0.answer.get().cloned()
    }
}

impl AsFd for Lookup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.event.as_fd()
    }
}

struct LookupPool {
    /// Who waits for each address that is queued or being looked up.
    waiters: HashMap<String, Vec<Weak<LookupWait>>>,
    queue: VecDeque<Address>,
    threads: usize,
    fork: ForkGuard,
}

impl LookupPool {
    fn add(&mut self, address: &Address, waiter: &Arc<LookupWait>) -> Result<()> {
        if let Some(others) = self.waiters.get_mut(address.text()) {
            others.retain(is_waiting);
            others.push(Arc::downgrade(waiter));
            return Ok(());
        }

        if self.threads < MAX_THREADS {
            spawn_brief("plancast-lookup", look_up_queued)
                .map_err(|e| Error::os("start a thread to look up its name", e))?;
            self.threads += 1;
        }
        self.queue.push_back(address.clone());
        self.waiters
            .insert(address.text().into(), vec![Arc::downgrade(waiter)]);
        Ok(())
    }

    /// The next address that somebody still waits for. A thread that gets none must end.
    fn take_next(&mut self) -> Option<Address> {
        while let Some(address) = self.queue.pop_front() {
            let waiters = self.waiters.get(address.text());
            if waiters.is_some_and(|waiters| waiters.iter().any(is_waiting)) {
                return Some(address);
            }
            self.waiters.remove(address.text());
        }
        self.threads -= 1;
        None
    }

    fn deliver(&mut self, address: &Address, answer: &Result<Vec<SockAddr>>) {
        let waiters = self.waiters.remove(address.text()).unwrap_or_default();
        for waiter in waiters.iter().filter_map(Weak::upgrade) {
            // Neither can fail: a waiter is answered once.
            let _ = waiter.answer.set(answer.clone());
            let _ = rustix::io::write(&waiter.event, &1_u64.to_ne_bytes());
        }
    }
}

fn is_waiting(waiter: &Weak<LookupWait>) -> bool {
    waiter.strong_count() > 0
}

/// The life of a lookup thread. `with_pool` can fail only before there is a pool.
fn look_up_queued() {
    while let Ok(Some(address)) = with_pool(LookupPool::take_next) {
        let answer = address.resolve();
        // However long that took, the next lookup or the thread's exit takes locks again.
        note_awake();
        let _ = with_pool(|pool| pool.deliver(&address, &answer));
    }
}

/// A child never finds the pool locked. It has none of the threads either, so it starts a new one.
fn with_pool<T>(work: impl FnOnce(&mut LookupPool) -> T) -> Result<T> {
    without_fork(|| {
        let mut slot = unpoisoned(POOL.lock());
        let pool = match &mut *slot {
            Some(pool) if !pool.fork.inherited() => pool,
            slot => slot.insert(LookupPool {
                waiters: HashMap::new(),
                queue: VecDeque::new(),
                threads: 0,
                fork: ForkGuard::new()?,
            }),
        };
        Ok(work(pool))
    })
}
