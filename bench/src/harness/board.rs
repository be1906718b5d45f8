//! The acknowledgement that every contender uses: a shared countdown, and a sum of what was read.

use std::ops::Deref;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::Result;

use super::scratch::Paths;
use super::sys::{self, Page, SharedPage};

pub struct Board(SharedPage);

/// A countdown under way.
#[must_use]
pub struct Countdown(u32);

impl Board {
    pub fn open(paths: &Paths) -> Result<Self> {
        SharedPage::open(&paths.path("board")).map(Self)
    }

    /// Starts counting down from `readers`.
    pub fn expect(&self, readers: u32) -> Countdown {
        self.sum.store(0, SeqCst);
        self.pending.store(readers, SeqCst);
        Countdown(self.completed.get() + 1)
    }

    /// Sleeps until all have acknowledged. Gives the sum of their checksums, and when the last did.
    pub fn wait(&self, countdown: Countdown) -> (u64, Duration) {
        self.completed.wait_for(countdown.0);
        let acknowledged = Duration::from_nanos(self.last_acknowledged_ns.load(SeqCst));
        (self.sum.load(SeqCst), acknowledged)
    }

    pub fn acknowledge(&self, checksum: u64) {
        self.sum.fetch_add(checksum, SeqCst);
        if self.pending.fetch_sub(1, SeqCst) == 1 {
            self.last_acknowledged_ns
                .store(sys::now().as_nanos() as u64, SeqCst);
            self.completed.set_and_wake(self.completed.get() + 1);
        }
    }

    /// A reader's life: it says that it is ready, then runs each round, which must acknowledge
    /// once. Between its contender's turns it sleeps at the gate, so that its polling disturbs no
    /// other contender.
    pub fn serve(&self, mut run_round: impl FnMut(u32) -> Result<()>) -> Result<()> {
        self.acknowledge(0);

        let mut next = 1;
        loop {
            self.gate.wait_for(next);
            let last = self.gate.get();
            self.acknowledge(0);

            for round in next..=last {
                run_round(round)?;
            }
            next = last + 1;
        }
    }
}

impl Deref for Board {
    type Target = Page;

    fn deref(&self) -> &Page {
        &self.0
    }
}
