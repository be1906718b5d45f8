//! Taking a slot, and for a worker its id.
//!
//! Each is a lock on a byte of the store's file. Such a lock can be in the way although no handle
//! has it: another process is reaping the slot, or is just attaching or detaching, or a child of
//! `posix_spawn` has a copy of a departed handle's descriptor until its `exec`. The store's records
//! tell that from a real occupant, and attaching then waits for it to pass.

use std::time::Duration;

use crate::error::error;
use crate::store::format::SlotWord;
use crate::store::lifecycle::Sweeper;
use crate::store::mapped::MappedStore;
use crate::sys::crash_point;
use crate::sys::liveness::{self, LivenessLock, Locker, Mode};
use crate::{Deadline, Error, Result};

/// A worker's id is kept unique by a lock on the byte at this offset plus the id.
const WORKER_ID_BYTES: u64 = 1 << 32;

/// A lock that no handle has lasts this long only if its process is stopped.
const PASSING_LOCK_TIMEOUT: Duration = Duration::from_secs(2);
/// The end of a lock raises no signal.
const RETRY_INTERVAL: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Reader,
    Writer(Pace),
    Worker(u32),
}

/// How a writer does the work that grows with an entry in the overflow: backing, mapping, punching.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pace {
    AtOnce,
    /// A little in each call, for the writer service.
    #[cfg_attr(not(feature = "dispatch"), allow(dead_code))]
    Stepwise,
}

/// A slot that has been marked dirty, and the lock that shows it alive.
pub(super) struct TakenSlot {
    pub(super) slot: usize,
    pub(super) incarnation: u64,
    pub(super) lock: LivenessLock,
}

enum Attempt {
    Taken(usize, SlotWord),
    Refused(Obstacle),
}

#[derive(Clone, Copy)]
enum Obstacle {
    /// The byte of this worker id is locked.
    IdLocked(u32),
    /// Some slot is clean, but each of those is locked.
    SlotLocked,
    NoCleanSlot,
}

pub(super) fn take_slot(
    store: &MappedStore,
    sweeper: Sweeper<'_>,
    purpose: Purpose,
) -> Result<TakenSlot> {
    let file = store.file.as_file();
    let deadline = Deadline::from(PASSING_LOCK_TIMEOUT);
    let mut has_swept = false;
    loop {
        let (mut lock, attempt) =
            LivenessLock::take(file, |locker| try_once(store, locker, purpose))?;
        let obstacle = match attempt {
            Attempt::Refused(obstacle) => obstacle,
            Attempt::Taken(slot, word) => {
                liveness::confirm(file, slot as u64)?;
                store.probe_files.join(slot, &mut lock);
                return Ok(TakenSlot {
                    slot,
                    incarnation: word.incarnation(),
                    lock,
                });
            }
        };
        drop(lock);

        let is_passing = match obstacle {
            Obstacle::IdLocked(id) => !has_live_worker(store, id),
            // The dead may have left slots.
            _ if !has_swept => {
                sweeper.sweep();
                has_swept = true;
                continue;
            }
            Obstacle::SlotLocked => true,
            Obstacle::NoCleanSlot => false,
        };
        match deadline.slice(RETRY_INTERVAL) {
            Some(pause) if is_passing => std::thread::sleep(pause),
            _ => return Err(refusal(store, obstacle, is_passing)),
        }
    }
}

fn try_once(store: &MappedStore, locker: &Locker, purpose: Purpose) -> Result<Attempt> {
    let Purpose::Worker(id) = purpose else {
        return try_slots(store, locker, purpose);
    };
    let id_byte = WORKER_ID_BYTES + u64::from(id);
    if !locker.try_lock(id_byte, Mode::Exclusive)? {
        return Ok(Attempt::Refused(Obstacle::IdLocked(id)));
    }

    let attempt = try_slots(store, locker, purpose)?;
    if let Attempt::Refused(_) = attempt {
        // Merely closing the descriptor could leave the lock with a copy of it.
        locker.unlock(id_byte)?;
    }
    Ok(attempt)
}

fn try_slots(store: &MappedStore, locker: &Locker, purpose: Purpose) -> Result<Attempt> {
    let flags = match purpose {
        Purpose::Writer(_) => SlotWord::WRITER,
        Purpose::Worker(_) => SlotWord::CURRENT_WORKER,
        Purpose::Reader => 0,
    };

    // A slot that records a dead owner is used last, since using it erases the record.
    let mut obstacle = Obstacle::NoCleanSlot;
    for avoided in [SlotWord::DIRTY | SlotWord::OWNS, SlotWord::DIRTY] {
        let is_usable =
            |slot| !store.slots.word(slot).has(avoided) && store.inboxes.is_vacant(slot);
        for slot in (0..store.slots.len()).filter(|slot| is_usable(*slot)) {
            if !locker.try_lock(slot as u64, Mode::Exclusive)? {
                obstacle = Obstacle::SlotLocked;
                continue;
            }
            crash_point!("attach.locked");

            // Somebody may have attached and died between the look and the lock.
            if is_usable(slot) {
                return Ok(Attempt::Taken(slot, store.slots.occupy(slot, flags)));
            }
            locker.unlock(slot as u64)?;
            obstacle = Obstacle::SlotLocked;
        }
    }
    Ok(Attempt::Refused(obstacle))
}

fn has_live_worker(store: &MappedStore, id: u32) -> bool {
    let mut slots = store.slots.used();
    slots.any(|slot| store.inboxes.has_worker(slot, id) && store.slots.is_locked(slot))
}

#[cold]
fn refusal(store: &MappedStore, obstacle: Obstacle, has_timed_out: bool) -> Error {
    let path = store.file.path().display();
    match obstacle {
        Obstacle::IdLocked(id) if has_timed_out => error!(
            AlreadyExists,
            "another process is opening or closing the inbox of worker {id}, and may be stopped, or \
             views of its last inbox's tasks are still kept; give each worker its own id"
        ),
        Obstacle::IdLocked(id) => error!(
            AlreadyExists,
            "worker {id} has an inbox already; give each worker its own id"
        ),
        Obstacle::SlotLocked => error!(
            Full,
            "the last free slots of the store {path} are locked by a process that may be stopped; \
             resume it, or create the store with more slots"
        ),
        Obstacle::NoCleanSlot => error!(
            Full,
            "all {} slots of the store {path} are attached; create it with more slots",
            store.slots.len()
        ),
    }
}
