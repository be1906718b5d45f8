//! The memory that one large plan takes while 64 processes hold it and have read all of it.

use anyhow::{Result, ensure};
use nix::unistd::getpid;
use plancast::{Keep, Key, Store};
use serde::{Deserialize, Serialize};

use crate::harness::board::Board;
use crate::harness::processes::{Role, proc_number};
use crate::harness::scratch::Paths;
use crate::harness::trial::Testbed;
use crate::harness::{TIMEOUT, checksum, noise};
use crate::report::{Report, Table, mebibytes, progress};

const READERS: u32 = 64;
const BYTES: usize = 16 << 20;
const KEY: Key = Key::new(1, 1, 0);

pub fn run(report: &Report) -> Result<()> {
    progress("memory");
    let plan = noise(BYTES);
    let mut testbed = Testbed::new(READERS)?;
    let paths = testbed.scratch.clone();
    let writer = Store::options().create(paths.path("store"))?.writer()?;
    testbed.start_readers(|_| Holder(paths.clone()))?;
    let summed = |field| -> Result<u64> {
        let pids = testbed.processes.pids().chain([getpid()]);
        pids.map(|pid| proc_number(&format!("{pid}/smaps_rollup"), field))
            .sum()
    };

    let shared_before = summed("Pss_Shmem")?;
    let private_before = summed("Pss_Anon")?;

    let countdown = testbed.board.expect(READERS);
    writer.publish(KEY, &plan, Keep::claims(READERS), TIMEOUT)?;
    let expected = checksum(&plan).wrapping_mul(READERS.into());
    ensure!(
        testbed.board.wait(countdown).0 == expected,
        "the readers saw other bytes"
    );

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
    report.print(&table)
}

/// Waits for the plan, reads it all, and keeps its view.
#[derive(Serialize, Deserialize)]
pub struct Holder(Paths);

impl Role for Holder {
    fn run(self) -> Result<()> {
        let board = Board::open(&self.0)?;
        let reader = Store::open(self.0.path("store"))?.reader()?;
        board.acknowledge(0);

        let view = reader.wait(KEY, TIMEOUT)?;
        board.acknowledge(checksum(view.bytes()?));
        loop {
            std::thread::park();
        }
    }
}
