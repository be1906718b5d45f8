//! A worker's process, and the plans that tell it what to do: each stage is a list of steps.

use std::cell::Cell;
use std::hash::{DefaultHasher, Hasher};
use std::path::PathBuf;
use std::time::Duration;

use plancast::lookahead::Pool;
use plancast::{
    BroadcastId, Deadline, Edge, ErrorKind, Failure, Fetcher, Partition, Plan, SharedBytes,
    StageId, Store, Task, View,
};
use serde::{Deserialize, Serialize};
use shm_tests::{Child, Outcome, Process};

use crate::writer::Setup;

pub const FIRST: StageId = StageId(0);
pub const SECOND: StageId = StageId(1);
pub const THIRD: StageId = StageId(2);
pub const BATCH_BYTES: usize = 64 << 10;

thread_local! {
    static KEPT: Cell<Option<SharedBytes>> = const { Cell::new(None) };
}

/// After its last step a task succeeds, with what the steps have returned.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub enum Step {
    /// Waits for the test's `proceed`.
    Pause,
    /// Tells the test, and waits to be stopped.
    Hold,
    /// Like `Hold`, but looks only at `should_stop`.
    Spin,
    Sleep(u64),
    ReleaseView,
    /// Returns the parameters, the context and this worker's bytes.
    Echo,
    /// Returns the task's index, and how many run its stage.
    Rank,
    /// Returns this many bytes of [`noise`].
    Return(usize),
    /// Returns the [`summary`] of the broadcast with this id.
    ReadBroadcast(u64),
    /// Keeps a view of that broadcast in the worker, beyond the task.
    KeepBroadcast(u64),
    /// Returns the summary of what was kept, and lets go of it.
    ReadKept,
    /// Returns the most heap that the process has had.
    PeakHeap,
    Fail,
    Abandon,
    /// Commits this many batches to each worker of a stage.
    Produce(u32, u32),
    /// Like `Produce`, but takes no notice of a write that fails.
    ProduceHeedlessly(u32, u32),
    /// In a first attempt only: writes more junk than an output buffers, and then does a `Pause`.
    JunkThenPause {
        to: u32,
        commits: bool,
    },
    /// Starts an output, tells the test, and writes until it is stopped.
    Trickle(u32),
    /// Checks every batch from a stage, and returns how many there were.
    Consume(u32),
    /// Like `Consume`, with a `Pause` after the first batch.
    ConsumeHaltingly(u32),
    /// Reads up to this many batches from a stage, and takes an error for the end. Returns the
    /// producer of each.
    ConsumeHeedlessly(u32, usize),
}

/// A plan of one stage.
pub fn plan(steps: &[Step]) -> Plan {
    graph(&[steps], &[])
}

/// A plan of one stage, with a common section.
pub fn padded(steps: &[Step], padding: &[u8]) -> Plan {
    build(&[steps], &[], padding)
}

pub fn graph(stages: &[&[Step]], edges: &[(u32, u32, Edge)]) -> Plan {
    build(stages, edges, &[])
}

/// Each stage feeds the next through mailboxes.
pub fn chain(stages: &[&[Step]]) -> Plan {
    graph(
        stages,
        &Vec::from_iter((1..stages.len() as u32).map(|n| (n - 1, n, Edge::Materialized))),
    )
}

fn build(stages: &[&[Step]], edges: &[(u32, u32, Edge)], padding: &[u8]) -> Plan {
    let mut plan = Plan::builder();
    plan.common(padding).unwrap();
    for steps in stages {
        plan.stage(&serde_json::to_string(steps).unwrap()).unwrap();
    }
    for &(from, to, kind) in edges {
        plan.edge(StageId(from), StageId(to), kind);
    }
    plan.build().unwrap()
}

/// Bytes that do not compress: they repeat only from one chunk to the next.
pub fn noise(len: usize) -> Vec<u8> {
    let mut block = vec![0; len.min(65_537)];
    fastrand::Rng::with_seed(len as u64).fill(&mut block);

    let mut bytes = block.repeat(len.div_ceil(65_537));
    bytes.truncate(len);
    bytes
}

/// Tells any two values apart.
pub fn summary(bytes: &[u8]) -> String {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    format!("{} bytes, {:x};", bytes.len(), hasher.finish())
}

pub fn batch(producer: u32, consumer: u32, number: u32) -> Vec<u8> {
    [producer, consumer, number, 0]
        .map(u32::to_le_bytes)
        .concat()
        .repeat(BATCH_BYTES / 16)
}

/// What a test hears from a worker.
pub trait Worker {
    /// Waits until it has reached a `Hold`, `Spin` or `Trickle`.
    fn started(&self);
    /// Waits until an error of this kind has ended its task.
    fn stopped_by(&self, kind: ErrorKind, words: &str);
}

impl Worker for Process {
    #[track_caller]
    fn started(&self) {
        assert_eq!(self.recv::<String>(), "started");
    }

    #[track_caller]
    fn stopped_by(&self, kind: ErrorKind, words: &str) {
        let error: String = self.recv();
        assert!(
            error.starts_with(&format!("{kind:?}:")) && error.contains(words),
            "{error}"
        );
    }
}

pub fn work(me: &Child) -> Outcome {
    let (setup, store, id): (Setup, PathBuf, u32) = me.recv();
    let mut inbox = Store::open(store)?.inbox(id)?;
    let mut fetcher = Fetcher::new(setup.workers.load());
    if setup.lookahead {
        fetcher = fetcher.spawner(Pool::new(1));
    }
    me.send("ready");

    loop {
        let mut task = inbox.next(Deadline::NEVER)?;
        let steps: Vec<Step> = serde_json::from_slice(task.payload()?.bytes())?;
        let data = perform_all(me, &mut task, &fetcher, &steps);

        // An outcome that is refused reaches the coordinator as a failure.
        let _ = match (data, steps.last()) {
            (Ok(_), Some(Step::Abandon)) => continue,
            (Ok(_), Some(Step::Fail)) => {
                task.fail(Failure::new(22012, "division by zero").with_data(b"line 7"))
            }
            (Ok(data), _) => task.succeed(&data),
            (Err(error), _) => {
                let words = format!("{:?}: {error}", error.kind());
                let ended = match error.kind() {
                    ErrorKind::Finished => task.succeed(b"so far"),
                    _ => task.fail(error),
                };
                me.send(&words);
                ended
            }
        };
    }
}

/// Stops at the first step that fails.
fn perform_all(
    me: &Child,
    task: &mut Task,
    fetcher: &Fetcher,
    steps: &[Step],
) -> plancast::Result<Vec<u8>> {
    let mut data = Vec::new();
    for &step in steps {
        data.extend(perform(me, task, fetcher, step)?);
    }
    Ok(data)
}

fn perform(
    me: &Child,
    task: &mut Task,
    fetcher: &Fetcher,
    step: Step,
) -> plancast::Result<Vec<u8>> {
    match step {
        Step::Pause => me.pause(),
        Step::Hold => {
            me.send("started");
            task.sleep(Deadline::NEVER)?;
        }
        Step::Spin => {
            me.send("started");
            while !task.should_stop() {
                std::thread::yield_now();
            }
            task.check()?;
        }
        Step::Sleep(ms) => task.sleep(Duration::from_millis(ms))?,
        Step::ReleaseView => task.release_view(),
        Step::Echo => {
            let round = task.view()?.round()?;
            let parts = [round.params()?, round.context()?, task.task_params()?];
            return Ok(parts.map(|part| part.bytes()).concat());
        }
        Step::Rank => {
            let width = task.view()?.round()?.task_count(task.stage_id())?;
            return Ok(format!("{}/{width}", task.index()).into());
        }
        Step::Return(len) => return Ok(noise(len)),
        Step::ReadBroadcast(id) => {
            let view = task.broadcast(BroadcastId(id))?;
            assert!(
                view.bytes()?
                    .as_ptr()
                    .addr()
                    .is_multiple_of(View::ALIGNMENT)
            );
            return Ok(summary(view.bytes()?).into());
        }
        Step::KeepBroadcast(id) => KEPT.set(Some(task.broadcast(BroadcastId(id))?.into_bytes()?)),
        Step::ReadKept => return Ok(summary(&KEPT.take().unwrap()).into()),
        Step::PeakHeap => return Ok(format!(" {}", crate::heap::peak()).into()),
        Step::Fail | Step::Abandon => {}
        Step::Produce(to, batches) | Step::ProduceHeedlessly(to, batches) => {
            let mut output = task.output(StageId(to))?;
            for number in 0..batches {
                for consumer in 0..output.partition_count() {
                    let bytes = batch(task.index(), consumer, number);
                    let written = output.write(consumer, &bytes);
                    if matches!(step, Step::Produce(..)) {
                        written?;
                    }
                }
            }
            output.commit()?;
        }
        Step::JunkThenPause { .. } if task.attempt() > 0 => {}
        Step::JunkThenPause { to, commits } => {
            let mut output = task.output(StageId(to))?;
            for number in 0..150 {
                output.write(number % output.partition_count(), &[0xff; BATCH_BYTES])?;
            }
            if commits {
                output.commit()?;
            }
            me.pause();
        }
        Step::Trickle(to) => {
            let mut output = task.output(StageId(to))?;
            me.send("started");
            loop {
                output.write(0, b"row")?;
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        Step::ConsumeHeedlessly(from, most) => {
            let mut batches = fetcher.read(&task.input(StageId(from))?)?;
            let producers = std::iter::from_fn(|| Some(batches.next_batch().ok()??.producer));
            return Ok(producers.take(most).map(|it| b'0' + it as u8).collect());
        }
        Step::Consume(from) | Step::ConsumeHaltingly(from) => {
            let inputs = task.inputs(StageId(from))?;
            let mut should_pause = matches!(step, Step::ConsumeHaltingly(_));
            let pause_once = || {
                if should_pause {
                    should_pause = false;
                    me.pause();
                }
            };

            let count = consume(fetcher, &inputs, task.index(), pause_once)?;
            return Ok(count.to_string().into());
        }
    }
    Ok(Vec::new())
}

/// Checks that each batch is the next of its producer's for `consumer`, and counts them.
pub fn consume(
    fetcher: &Fetcher,
    inputs: &[Partition],
    consumer: u32,
    mut after_each: impl FnMut(),
) -> plancast::Result<u32> {
    let mut total = 0;
    for partition in inputs {
        let mut batches = fetcher.open(partition)?;
        let mut number = 0;
        let ending = loop {
            match batches.next_batch() {
                Ok(Some(bytes)) => assert!(bytes == batch(partition.producer(), consumer, number)),
                ending => break ending.map(drop),
            }
            number += 1;
            after_each();
        };

        assert_eq!(
            batches.next_batch().is_ok(),
            ending.is_ok(),
            "a stream changed its ending"
        );
        ending?;
        total += number;
    }
    Ok(total)
}
