//! Brief threads that a `fork` waits for.
//!
//! The resolver takes locks of the C library while it looks a name up, and again when its thread
//! exits. A child that is forked at such a moment finds them locked for ever. A program can keep
//! its own threads clear of its forks, but not the library's, so a fork waits until those are gone.

use std::io;
use std::sync::Mutex;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::{close_gate, open_gate, without_fork};
use crate::sys::signals::spawn_masked;
use crate::sys::sync::unpoisoned;

/// A lookup that is answered takes milliseconds. One that is this old is asleep, waiting for a
/// silent name server, and could keep a fork waiting for minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// How often a waiting fork looks again. It is short beside the lookup itself.
const LOOK_INTERVAL: Duration = Duration::from_millis(1);

/// The threads that have not been joined, and when each last had work. Locked only while the gate is closed.
static THREADS: Mutex<Vec<(JoinHandle<()>, Instant)>> = Mutex::new(Vec::new());

/// Starts a thread that takes no signal, and that holds forks back for its first [`LONGEST_WAIT`].
pub(crate) fn spawn_brief(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let spawn = || {
        join_finished();
        let thread = spawn_masked(name, work)?;
        unpoisoned(THREADS.lock()).push((thread, Instant::now()));
        Ok(())
    };
    without_fork(|| Ok(spawn())).map_err(io::Error::other)?
}

/// Has the calling thread hold forks back anew, as it has woken or has more to do.
pub(crate) fn note_awake() {
    // It fails only the first time in a process, and `spawn_brief` has succeeded.
    let _ = without_fork(|| {
        let own_id = thread::current().id();
        let mut threads = unpoisoned(THREADS.lock());
        if let Some((_, since)) = threads
            .iter_mut()
            .find(|(it, _)| it.thread().id() == own_id)
        {
            *since = Instant::now();
        }
        Ok(())
    });
}

/// For a thread that has closed the gate in order to fork. It is closed again when this returns.
pub(super) fn await_brief_threads() {
    let began = Instant::now();
    loop {
        join_finished();
        if last_awake().is_none_or(|since| since.min(began).elapsed() >= LONGEST_WAIT) {
            return;
        }

        // The threads themselves need the gate before they can end.
        open_gate();
        thread::sleep(LOOK_INTERVAL);
        close_gate();
    }
}

fn last_awake() -> Option<Instant> {
    let threads = unpoisoned(THREADS.lock());
    threads.iter().map(|(_, since)| *since).max()
}

/// A child has none of the threads, so their handles must be neither joined nor detached.
pub(super) fn forget_in_child() {
    unpoisoned(THREADS.lock())
        .drain(..)
        .for_each(std::mem::forget);
}

/// A thread is finished when its work has returned. Joining it also waits for the C library's part.
fn join_finished() {
    let mut threads = unpoisoned(THREADS.lock());
    for (thread, _) in threads.extract_if(.., |(thread, _)| thread.is_finished()) {
        // The panic hook has reported a panic.
        let _ = thread.join();
    }
}

#[cfg(not(loom))]
#[test]
fn a_thread_that_wakes_holds_forks_back_from_then() {
    let (sender, receiver) = std::sync::mpsc::channel();
    spawn_brief("test", move || {
        // The gate opens once this thread is on the list.
        let woke = without_fork(|| Ok(Instant::now())).unwrap();
        note_awake();
        let is_noted = without_fork(|| Ok(last_awake() >= Some(woke)));
        sender.send(is_noted.unwrap()).unwrap();
    })
    .unwrap();
    assert!(receiver.recv().unwrap());
}
