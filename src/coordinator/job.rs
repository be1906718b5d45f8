//! What lasts from one round to the next.

use std::sync::Arc;

use super::driver::Driver;
use super::outcomes::PartitionSize;
use super::round::{HandleId, Round};
use crate::error::error;
use crate::{Result, StageId};

/// The coordinator keeps a record for each producer, and sums one for each partition.
const MAX_WIDTH: u32 = 1 << 20;

/// Rounds that belong together, such as an InitPlan and its statement, or the stages of a query that
/// is planned as it runs.
///
/// While a clone of it, any of its [outputs](Self::outputs) or any of its queries lives, a draining
/// writer that has had one of its rounds takes the later ones too, and does not exit.
#[derive(Clone, Debug)]
pub struct Job(Arc<JobHandle>);

#[derive(Debug)]
struct JobHandle {
    driver: Arc<Driver>,
    id: HandleId,
}

impl Job {
    pub(super) fn new(driver: &Arc<Driver>) -> Result<Self> {
        Ok(Self(Arc::new(JobHandle {
            id: driver.with(|dispatcher| dispatcher.begin_job())?,
            driver: Arc::clone(driver),
        })))
    }

    /// A place for the outputs of a stage of `producers` tasks, each of which writes `partitions`.
    /// It is empty until a round [keeps](Round::keep) an edge in it.
    ///
    /// # Errors
    /// `InvalidInput` unless both are between 1 and 1,048,576.
    pub fn outputs(&self, producers: u32, partitions: u32) -> Result<KeptOutputs> {
        let widths = 1..=MAX_WIDTH;
        if !widths.contains(&producers) || !widths.contains(&partitions) {
            return Err(error!(
                InvalidInput,
                "outputs cannot have {producers} producers and {partitions} partitions; give each a \
                 number from 1 to {MAX_WIDTH}"
            ));
        }

        let id = self
            .0
            .driver
            .with(|dispatcher| dispatcher.keep_outputs(producers, partitions))?;
        let job = self.clone();
        Ok(KeptOutputs(Arc::new(OutputsHandle { job, id })))
    }
}

impl Drop for JobHandle {
    fn drop(&mut self) {
        let _ = self.driver.with(|dispatcher| dispatcher.end_job(self.id));
    }
}

/// A stage's mailboxes, which outlive the rounds that write and read them.
///
/// A producer's output is in here from the moment that its success arrives, whatever becomes of its
/// round, until it is [missing](Self::missing). All that is in here at one time was made from the
/// same plan, parameters and inputs. A file goes when it is missing or the last clone is dropped,
/// once no round is reading it, or else with the coordinator.
///
/// ```
/// # use plancast::{Edge, Plan, Round, Selection};
/// # #[cfg(feature = "net")] {
/// # mod doc { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/setup.rs")); }
/// # let cluster = doc::Cluster::start()?;
/// # let timeout = std::time::Duration::from_secs(30);
/// # let doc::Cluster { ref store, ref coordinator, host, .. } = cluster;
/// # let mut inbox = store.inbox(0)?;
/// # let mut plan = Plan::builder();
/// # let scan = plan.stage("scan")?;
/// # let sum = plan.stage("sum")?;
/// # plan.edge(scan, sum, Edge::Materialized);
/// # let plan = plan.build()?;
/// let scanned = coordinator.job()?.outputs(1, 8)?;
/// let first = Round::new(coordinator.key(7, 1, 0)).place(scan, host, [0]).keep(scan, sum, &scanned);
/// let query = coordinator.dispatch(&plan, first, timeout)?;
/// # let task = inbox.next(timeout)?;
/// # let mut output = task.output(sum)?;
/// # output.write(5, b"rows")?;
/// # output.commit()?;
/// # task.succeed(b"")?;
/// query.wait()?;
///
/// // There is so little that one task can read all eight partitions.
/// assert_eq!(scanned.sizes()?.iter().map(|size| size.bytes).sum::<u64>(), 4);
/// let second = Round::new(coordinator.key(7, 1, 1))
///     .place(sum, host, [0])
///     .keep(scan, sum, &scanned)
///     .select(scan, sum, 0, Selection::partitions(0..8));
/// let query = coordinator.dispatch(&plan, second, timeout)?;
/// # let task = inbox.next(timeout)?;
/// # assert_eq!(task.input(scan)?.partitions().next().unwrap().open_local()?.next_batch()?, Some(&b"rows"[..]));
/// # task.succeed(b"")?;
/// query.wait()?;
/// # }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct KeptOutputs(Arc<OutputsHandle>);

#[derive(Debug)]
struct OutputsHandle {
    job: Job,
    id: HandleId,
}

impl KeptOutputs {
    /// The producers that must run before the outputs are whole. A producer is missing if:
    ///
    /// - it has not succeeded since it was last dispatched, or its round was finished early;
    /// - its host has been lost, or a consumer could not read its output;
    /// - any task of its stage has been dispatched with another plan or other parameters;
    /// - kept outputs that it read, however far upstream, have come back with other rows.
    ///
    /// So ask again after each round, beginning with the earliest stage.
    ///
    /// # Errors
    /// `Forked`.
    pub fn missing(&self) -> Result<Vec<u32>> {
        let driver = self.0.driver();
        driver.catch_up()?;
        driver.with(|dispatcher| dispatcher.kept_outputs(self.0.id).missing())
    }

    /// The size of each partition, summed over the producers that are not missing. A broadcast
    /// counts in each.
    ///
    /// # Errors
    /// `Forked`.
    pub fn sizes(&self) -> Result<Vec<PartitionSize>> {
        self.0
            .driver()
            .with(|dispatcher| dispatcher.kept_outputs(self.0.id).snapshot().sizes())
    }

    /// What each producer has written for one partition, for splitting one that is skewed.
    ///
    /// # Errors
    /// `InvalidInput` if there is no such partition; `Forked`.
    pub fn sizes_by_producer(&self, partition: u32) -> Result<Vec<PartitionSize>> {
        self.0.driver().with(|dispatcher| {
            let outputs = dispatcher.kept_outputs(self.0.id);
            let count = outputs.partitions();
            if partition >= count {
                return Err(error!(
                    InvalidInput,
                    "there is no partition {partition}: the outputs have {count}"
                ));
            }
            Ok(outputs.snapshot().sizes_of(partition))
        })?
    }
}

impl OutputsHandle {
    fn driver(&self) -> &Driver {
        &self.job.0.driver
    }
}

impl Drop for OutputsHandle {
    fn drop(&mut self) {
        let _ = self
            .driver()
            .with(|dispatcher| dispatcher.drop_outputs(self.id));
    }
}

/// Rounds of a [`Job`]. A round does not keep these handles alive: hold them until it is dispatched.
impl Round {
    /// Makes it a round of `job`.
    pub fn job(self, job: &Job) -> Self {
        self.in_job(job.0.id)
    }

    /// Has the mailboxes from stage `from` to stage `to` be these `outputs`. The round is then
    /// [staged](Self::staged), and belongs to their job.
    ///
    /// If `from` is placed, its tasks write them, and the plan needs that materialized edge. If `to`
    /// is placed, its tasks read them as the input from `from`, which in a new plan can be any id
    /// that is not placed. Unless there is a task for each partition, [select](Self::select) what
    /// each reads.
    pub fn keep(self, from: StageId, to: StageId, outputs: &KeptOutputs) -> Self {
        self.with_kept(from, to, outputs.0.id).job(&outputs.0.job)
    }
}
