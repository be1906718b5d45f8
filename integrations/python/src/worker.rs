//! A worker's side: its inbox, a task, and the task's mailboxes.
//!
//! A stage's function may use its task from several threads. So each lock here that is held during
//! a wait is taken without the GIL.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use plancast::{BroadcastId, Failure, Fetcher, Output, SharedBytes, StageId};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::buffer::{Buffer, Pieces};
use crate::credentials::CredentialFiles;
use crate::error::{Result, misuse, unless_timed_out};
use crate::lock;

#[pyclass(module = "plancast._native")]
pub struct Inbox {
    /// The host's private directory, which has its store.
    #[pyo3(get)]
    directory: PathBuf,
    #[pyo3(get)]
    worker: u32,
    inbox: plancast::Inbox,
    fetcher: Fetcher,
}

#[pymethods]
impl Inbox {
    /// Joins the host that started this process. The credentials are for other hosts' mailboxes.
    #[new]
    fn new(credentials: Option<CredentialFiles>) -> Result<Self> {
        let fetcher = Fetcher::new(credentials.unwrap_or_default().load()?);
        let worker =
            plancast::Worker::attach()?.ok_or_else(|| misuse("no host has started this worker"))?;
        Ok(Self {
            directory: worker.store.path().with_file_name(""),
            worker: worker.id,
            inbox: worker.inbox,
            fetcher,
        })
    }

    /// The next task, if one comes in time.
    fn next(&mut self, seconds: f64, py: Python<'_>) -> Result<Option<Task>> {
        let waited = py.detach(|| self.inbox.next(Duration::from_secs_f64(seconds)));
        Ok(unless_timed_out(waited)?.map(|task| Task {
            origin: task.key().session().map_or(0, |it| it.origin()),
            ticket: task.key().query().unwrap_or(0),
            running: Mutex::new(Some(Running { task, output: None })),
            fetcher: self.fetcher.clone(),
            trouble: Arc::default(),
        }))
    }
}

/// The first error of reading a task's input. It is what the task fails with, whatever Python has
/// made of it, because the coordinator can recover from a lost input.
type Trouble = Arc<Mutex<Option<plancast::Error>>>;

#[pyclass(frozen, module = "plancast._native")]
pub struct Task {
    /// The number of the coordinator that sent it.
    #[pyo3(get)]
    origin: u64,
    #[pyo3(get)]
    ticket: u64,
    running: Mutex<Option<Running>>,
    fetcher: Fetcher,
    trouble: Trouble,
}

struct Running {
    task: plancast::Task,
    output: Option<Output>,
}

#[pymethods]
impl Task {
    /// The request's header, and its body in place.
    fn request<'py>(&self, py: Python<'py>) -> Result<(Bound<'py, PyBytes>, Buffer)> {
        self.with(|Running { task, .. }| {
            let body = match task.params()?.bytes() {
                [] => task.keep_payload()?,
                _ => SharedBytes::new(task.keep_view()?, |it| Ok(it.round()?.params()?.bytes()))?,
            };
            Ok((
                PyBytes::new(py, task.context()?.bytes()),
                Buffer::of_entry(body),
            ))
        })
    }

    fn shared(&self, id: u64) -> Result<Buffer> {
        let view = self.with(|it| it.task.broadcast(BroadcastId(id)))?;
        Ok(Buffer::of_entry(view.into_bytes()?))
    }

    /// Opens the output, if a stage reads this one. Returns the task's index, how many tasks its
    /// stage has, which attempt this is, and how many partitions it writes.
    fn begin_stage(&self) -> Result<(u32, u32, u32, u32)> {
        self.with(|Running { task, output }| {
            if let Some(consumer) = task.consumers()?.first() {
                *output = Some(task.output(*consumer)?);
            }
            let partitions = output.as_ref().map_or(0, Output::partition_count);
            Ok((task.index(), task.task_count()?, task.attempt(), partitions))
        })
    }

    /// Writes a batch for one partition, or for all.
    fn write(&self, partition: Option<u32>, batch: Pieces, py: Python<'_>) -> Result<()> {
        py.detach(|| {
            let batch = batch.to_vec()?;
            self.with(|it| match (&mut it.output, partition) {
                (Some(output), Some(partition)) => output.write(partition, &batch),
                (Some(output), None) => output.broadcast(&batch),
                (None, _) => Err(misuse(
                    "the last stage has no reader to write for; return its result",
                )),
            })
        })
    }

    fn read(&self, stage: u32) -> Result<Batches> {
        let batches = self.with(|it| self.fetcher.read(&it.task.input(StageId(stage))?))?;
        Ok(Batches {
            batches: Mutex::new(batches),
            trouble: Arc::clone(&self.trouble),
        })
    }

    fn succeed(&self, reply: &[u8], py: Python<'_>) {
        py.detach(|| {
            self.end(
                |Running { task, output }| match output.map_or(Ok(()), Output::commit) {
                    Ok(()) => task.succeed(reply),
                    Err(error) => task.fail(error),
                },
            );
        });
    }

    /// Fails the task's whole query.
    fn fail(&self, reply: &[u8], py: Python<'_>) {
        let raised = Failure::new(0, "it raised an exception").with_data(reply);
        py.detach(|| self.end(|it| it.task.fail(raised)));
    }
}

impl Task {
    fn with<T>(&self, act: impl FnOnce(&mut Running) -> plancast::Result<T>) -> Result<T> {
        let mut running = lock(&self.running);
        let running = running
            .as_mut()
            .ok_or_else(|| misuse("the task has ended"))?;
        Ok(act(running)?)
    }

    fn end(&self, report: impl FnOnce(Running) -> plancast::Result<()>) {
        let Some(running) = lock(&self.running).take() else {
            return;
        };

        // An error here has become the task's outcome, and the worker goes on.
        let _ = match lock(&self.trouble).take() {
            Some(error) => running.task.fail(error),
            None => report(running),
        };
    }
}

/// What one stage has written for a task.
#[pyclass(frozen, module = "plancast._native")]
pub struct Batches {
    batches: Mutex<plancast::StageBatches>,
    trouble: Trouble,
}

#[pymethods]
impl Batches {
    fn next(&self, py: Python<'_>) -> Result<Option<Buffer>> {
        let batch = py.detach(|| lock(&self.batches).next_owned());
        if let Err(error) = &batch {
            lock(&self.trouble).get_or_insert_with(|| error.clone());
        }
        Ok(batch?.map(Buffer::of_batch))
    }
}
