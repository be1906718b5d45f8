//! A 2 GiB partition is written and read, on one host and across two, while memory is watched.

use anyhow::{Result, ensure};
use plancast::lookahead::Pool;
use plancast::{Fetcher, Task};

use super::barrier::{CONSUMER, PRODUCER, exchange, result_of};
use super::cluster::{Cluster, credentials};
use super::worker::Job;
use crate::harness::fleet::proc_number;
use crate::harness::scratch::Place;
use crate::harness::{PATIENCE, checksum, noise};
use crate::report::{Bound, Cell, Report, Table, mebibytes, progress};

const BATCH_BYTES: usize = 1 << 20;
const BATCHES: u64 = 2048;
const FEW_BATCHES: Bound = Bound::AtMost(8.0);

pub fn run(report: &mut Report) -> Result<()> {
    let mut table = Table::new(
        "A 2 GiB partition in batches of 1 MiB: growth of peak resident memory, in MiB",
        &[
            "Consumer's host",
            "Producer",
            "Consumer",
            "Larger of the writers",
            "Write, s",
            "Read, s",
        ],
    );
    let mut most = 0;
    for (name, hosts, workers) in [("The same", 1, 2), ("Another", 2, 1)] {
        progress(format_args!("mailbox: {hosts} of 2"));
        let (team, cluster) = Cluster::start(hosts, workers, Job::Mailbox)?;
        let resident = |field| -> Result<Vec<u64>> {
            team.fleet
                .pids()
                .map(|pid| proc_number(&format!("{pid}/status"), field))
                .collect()
        };
        let before = resident("VmRSS")?;
        let round = cluster
            .round(1, 1)
            .staged()
            .mailbox_quota(2 * BATCHES * BATCH_BYTES as u64);
        let round = round.place(PRODUCER, cluster.hosts[0], 0..1);
        let round = round.place(
            CONSUMER,
            cluster.hosts[hosts as usize - 1],
            workers - 1..workers,
        );
        let outcomes = cluster
            .coordinator
            .dispatch(&exchange()?, round, PATIENCE)?
            .wait()?;
        let (written, read) = (
            result_of(&outcomes, PRODUCER)?,
            result_of(&outcomes, CONSUMER)?,
        );
        ensure!(
            written == read,
            "the consumer read other batches than were written"
        );

        let peaks = resident("VmHWM")?.into_iter().zip(before);
        let growth: Vec<_> = peaks
            .map(|(peak, before)| peak.saturating_sub(before))
            .collect();
        let (writers, workers) = growth.split_at(hosts as usize);
        let growth = [
            workers[0],
            workers[1],
            writers.iter().copied().max().unwrap_or(0),
        ];
        most = growth.into_iter().fold(most, u64::max);
        let seconds = outcomes
            .groups
            .iter()
            .map(|group| (group.finished - group.started).as_secs_f64());
        let figures = growth
            .map(mebibytes)
            .into_iter()
            .chain(seconds)
            .map(Cell::from);
        table.row([name.into()].into_iter().chain(figures));
    }
    let batches = most as f64 / BATCH_BYTES as f64;
    report.target(
        "The most memory of any process, for a 2 GiB partition",
        batches,
        " batches",
        FEW_BATCHES,
    );
    report.print(&table)
}

/// Gives a hash of the batches, which depends on their order.
pub fn work(task: &Task, place: &Place) -> Result<u64> {
    let (mut hash, mut count) = (0_u64, 0);
    let mut note = |batch: &[u8]| {
        hash = hash.wrapping_mul(31).wrapping_add(checksum(batch));
        count += 1;
    };
    if task.stage_id() == PRODUCER {
        let (mut output, mut batch) = (task.output(CONSUMER)?, noise(BATCH_BYTES));
        for number in 0..BATCHES {
            batch[..8].copy_from_slice(&number.to_le_bytes());
            output.write(0, &batch)?;
            note(&batch);
        }
        output.commit()?;
    } else {
        let fetcher = Fetcher::new(credentials(place)?).spawner(Pool::new(1));
        for partition in task.inputs(PRODUCER)? {
            let mut batches = fetcher.open(&partition)?;
            while let Some(batch) = batches.next_batch()? {
                note(batch);
            }
        }
    }
    ensure!(
        count == BATCHES,
        "there were {count} batches, not {BATCHES}"
    );
    Ok(hash)
}
