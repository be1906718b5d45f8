//! A worker that writes and reads shuffles as its stage says, and checks every batch.

use std::path::PathBuf;

use nix::sys::resource::{Resource, setrlimit};
use plancast::{Fetcher, Task};
use serde::{Deserialize, Serialize};
use shm_tests::Child;

use crate::prelude::*;

/// What the tasks of a stage do. They return how many batches they have read.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct Job {
    /// How to read from the stage before, if at all.
    pub reading: Option<Reading>,
    /// What each partition of each consumer gets.
    pub batches: u32,
    pub batch_bytes: usize,
    /// Whether they are broadcast instead.
    pub broadcasts: bool,
    /// Whether task 0 pauses while it has everything open.
    pub pauses: bool,
    /// What the worker lowers its limit on descriptors to.
    pub descriptor_limit: Option<u64>,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub enum Reading {
    InTurn,
    /// Opens every partition, and takes a batch from each in turn.
    Merging,
    AtOnce,
}

impl Job {
    pub fn writing(batches: u32, batch_bytes: usize) -> Self {
        Self {
            batches,
            batch_bytes,
            ..Self::default()
        }
    }

    pub fn reading(reading: Reading) -> Self {
        Self {
            reading: Some(reading),
            ..Self::default()
        }
    }

    pub fn pausing(self) -> Self {
        Self {
            pauses: true,
            ..self
        }
    }
}

/// Each stage feeds the next through mailboxes.
pub fn pipeline(jobs: &[Job]) -> Plan {
    let mut plan = Plan::builder();
    for job in jobs {
        let stage = plan.stage(&serde_json::to_string(job).unwrap()).unwrap();
        if stage != FIRST {
            plan.edge(StageId(stage.0 - 1), stage, Edge::Materialized);
        }
    }
    plan.build().unwrap()
}

/// A cluster with one worker on each host, which runs [`Job`]s.
pub fn cluster_of(hosts: usize, setup: Setup) -> Cluster {
    let mut cluster = Cluster::with(setup, &vec![0; hosts]);
    for site in &mut cluster.sites {
        let worker = cluster.scene.spawn(run_jobs);
        site.workers
            .push(worker.with(&(&cluster.setup, site.store.path())));
    }
    cluster
}

fn run_jobs(me: &Child) -> Outcome {
    let (setup, store): (Setup, PathBuf) = me.recv();
    let mut inbox = Store::open(store)?.inbox(0)?;
    loop {
        let task = inbox.next(Deadline::NEVER)?;
        match run_job(me, &task, &setup) {
            Ok(count) => task.succeed(count.to_string().as_bytes())?,
            Err(error) => task.fail(error)?,
        }
    }
}

/// A batch begins with its producer, its consumer or nothing, and its number.
fn label(producer: u32, consumer: Option<u32>, number: u32) -> Vec<u8> {
    let numbers = [producer, consumer.unwrap_or(u32::MAX), number];
    numbers.map(u32::to_le_bytes).concat()
}

fn run_job(me: &Child, task: &Task, setup: &Setup) -> plancast::Result<u32> {
    let job: Job = serde_json::from_slice(task.payload()?.bytes()).unwrap();
    if let Some(limit) = job.descriptor_limit {
        setrlimit(Resource::RLIMIT_NOFILE, limit, limit).unwrap();
    }
    let pause = || {
        if job.pauses && task.index() == 0 {
            me.pause();
        }
    };

    // A new fetcher for each task, as existing programs have.
    let fetcher = Fetcher::new(setup.workers.load());
    let count = match job.reading {
        Some(reading) => read(task, &fetcher, reading, pause)?,
        None => 0,
    };

    for to in task.consumers()? {
        let mut output = task.output(to)?;
        let mut batch = vec![0; job.batch_bytes];
        for number in 0..job.batches {
            if job.broadcasts {
                batch[..12].copy_from_slice(&label(task.index(), None, number));
                output.broadcast(&batch)?;
                continue;
            }
            for consumer in 0..output.partition_count() {
                batch[..12].copy_from_slice(&label(task.index(), Some(consumer), number));
                output.write(consumer, &batch)?;
            }
        }
        if job.reading.is_none() {
            pause();
        }
        output.commit()?;
    }
    Ok(count)
}

fn read(
    task: &Task,
    fetcher: &Fetcher,
    reading: Reading,
    pause: impl Fn(),
) -> plancast::Result<u32> {
    let from = StageId(task.stage_id().0 - 1);
    let mut counts = vec![0; task.view()?.round()?.task_count(from)? as usize];
    let mut check = |producer: u32, batch: &[u8]| {
        let count = &mut counts[producer as usize];
        let labels = [Some(task.index()), None].map(|to| label(producer, to, *count));
        assert!(labels.iter().any(|label| batch.starts_with(label)));
        *count += 1;
    };

    match reading {
        Reading::InTurn => {
            for partition in task.inputs(from)? {
                let mut batches = fetcher.open(&partition)?;
                while let Some(batch) = batches.next_batch()? {
                    check(partition.producer(), batch);
                }
            }
            pause();
        }
        Reading::Merging => {
            let mut open = std::collections::VecDeque::new();
            for partition in task.inputs(from)? {
                open.push_back((partition.producer(), fetcher.open(&partition)?));
            }
            pause();
            while let Some((producer, mut batches)) = open.pop_front() {
                if let Some(batch) = batches.next_batch()? {
                    check(producer, batch);
                    open.push_back((producer, batches));
                }
            }
        }
        Reading::AtOnce => {
            let mut batches = fetcher.read(&task.input(from)?)?;
            while let Some(batch) = batches.next_batch()? {
                check(batch.producer, batch.bytes);
            }
            pause();
        }
    }
    Ok(counts.iter().sum())
}
