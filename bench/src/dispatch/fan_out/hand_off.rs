//! What no design can beat: each session wakes its workers by a futex, and the last wakes it back.
//! There is no writer, no socket and no plan, only the context switches.

use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::harness::processes::{Processes, Role};
use crate::harness::scratch::Scratch;
use crate::harness::sys::SharedPage;

pub struct HandOffs {
    // Declared first: the processes die before their files go.
    pub workers: Processes,
    sessions: Vec<SharedPage>,
    workers_each: u32,
    _scratch: Scratch,
}

impl HandOffs {
    pub fn start(sessions: u32, workers_each: u32) -> Result<Self> {
        let scratch = Scratch::new()?;
        let mut workers = Processes::default();
        let mut pages = Vec::new();
        for session in 0..sessions {
            let path = scratch.path(format!("session-{session}"));
            pages.push(SharedPage::open(&path)?);
            for _ in 0..workers_each {
                workers.spawn(HandOffWorker(path.clone()))?;
            }
        }

        Ok(Self {
            workers,
            sessions: pages,
            workers_each,
            _scratch: scratch,
        })
    }

    /// Runs every session on a thread of its own for `time`. Returns how many hand-offs they made.
    pub fn run_for(&self, time: Duration) -> u32 {
        let end = Instant::now() + time;
        std::thread::scope(|scope| {
            let spawn = |page| scope.spawn(move || self.run_session(page, end));
            let threads: Vec<_> = self.sessions.iter().map(spawn).collect();
            let counts = threads.into_iter().map(|thread| thread.join());
            counts.map(|count| count.expect("it cannot panic")).sum()
        })
    }

    fn run_session(&self, page: &SharedPage, end: Instant) -> u32 {
        let first = page.published.get();
        let mut round = first;
        while Instant::now() < end {
            round += 1;
            page.pending.store(self.workers_each, SeqCst);
            page.published.set_and_wake(round);
            page.completed.wait_for(round);
        }
        round - first
    }
}

#[derive(Serialize, Deserialize)]
pub struct HandOffWorker(PathBuf);

impl Role for HandOffWorker {
    fn run(self) -> Result<()> {
        let page = SharedPage::open(&self.0)?;
        for round in 1.. {
            page.published.wait_for(round);
            if page.pending.fetch_sub(1, SeqCst) == 1 {
                page.completed.set_and_wake(round);
            }
        }
        Ok(())
    }
}
