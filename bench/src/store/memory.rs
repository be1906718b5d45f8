//! The memory that one large plan takes while 64 processes hold it and have read all of it.

use anyhow::{Result, ensure};
use nix::unistd::getpid;
use plancast::{Keep, Key, Store, Writer};
use serde::{Deserialize, Serialize};

use crate::harness::board::Board;
use crate::harness::processes::{Role, proc_number};
use crate::harness::scratch::Paths;
use crate::harness::trial::Testbed;
use crate::harness::{TIMEOUT, checksum, noise};
use crate::report::{Bound, Report, Table, mebibytes, progress};

const READERS: u32 = 64;
const BYTES: usize = 16 << 20;

pub fn run(report: &mut Report) -> Result<()> {
    progress("memory");
    let plan = noise(BYTES);
    let holders = Holders::start(READERS, |_| 0)?;
    let summed = |field| -> Result<u64> {
        let pids = holders.testbed.processes.pids().chain([getpid()]);
        pids.map(|pid| proc_number(&format!("{pid}/smaps_rollup"), field))
            .sum()
    };

    let shared_before = summed("Pss_Shmem")?;
    let private_before = summed("Pss_Anon")?;
    holders.deliver(1, &plan)?;
    let shared = summed("Pss_Shmem")?.saturating_sub(shared_before);
    let private = summed("Pss_Anon")?.saturating_sub(private_before);
    ensure!(
        shared > BYTES as u64 / 100 * 99,
        "PSS accounts for only {shared} bytes of the plan"
    );

    let title = "Growth of summed PSS when 64 readers hold a 16 MiB plan";
    let mut table = Table::new(title, &["Memory", "MiB"]);
    table.row([
        "Shared: the plan and the store's tables".into(),
        mebibytes(shared).into(),
    ]);
    table.row(["Private".into(), mebibytes(private).into()]);

    let measure = "Memory for 16 MiB and 64 readers ÷ one copy";
    let copies = (shared + private) as f64 / BYTES as f64;
    report.ratio_target(measure, copies, Bound::AtMost(1.1));
    report.print(&table)
}

/// Readers that each wait for one key, read it all, and keep their view.
pub struct Holders {
    pub testbed: Testbed,
    pub store: Store,
    pub writer: Writer,
}

impl Holders {
    pub fn start(readers: u32, session: fn(u32) -> u32) -> Result<Self> {
        let mut testbed = Testbed::new(readers)?;
        let paths = testbed.scratch.clone();
        let store = Store::options().create(paths.path("store"))?;

        testbed.start_readers(|index| Holder {
            paths: paths.clone(),
            session: session(index),
        })?;
        Ok(Self {
            testbed,
            writer: store.writer()?,
            store,
        })
    }

    /// Publishes `plan` to each of the sessions, and waits until every reader has it.
    pub fn deliver(&self, sessions: u32, plan: &[u8]) -> Result<()> {
        let Testbed { board, readers, .. } = &self.testbed;
        let countdown = board.expect(*readers);
        for session in 0..sessions {
            let keep = Keep::claims(readers / sessions);
            self.writer.publish(key(session), plan, keep, TIMEOUT)?;
        }

        let expected = checksum(plan).wrapping_mul((*readers).into());
        ensure!(
            board.wait(countdown).0 == expected,
            "the readers saw other bytes"
        );
        Ok(())
    }
}

fn key(session: u32) -> Key {
    Key::new(session.into(), 0, 0)
}

#[derive(Serialize, Deserialize)]
pub struct Holder {
    paths: Paths,
    session: u32,
}

impl Role for Holder {
    fn run(self) -> Result<()> {
        let board = Board::open(&self.paths)?;
        let reader = Store::open(self.paths.path("store"))?.reader()?;
        board.acknowledge(0);

        let view = reader.wait(key(self.session), TIMEOUT)?;
        board.acknowledge(checksum(view.bytes()?));
        loop {
            std::thread::park();
        }
    }
}
