//! Launches a task in the leanest form that its executor accepts.
//!
//! Ballista removes an executor when its launcher returns an error, and fails a job when it
//! returns the job's id. So an error comes only from the call to the executor itself, and a job is
//! returned only when no form of its task can be launched.
//!
//! An executor rejects a task without saying why, and names only its job. Hence each task has a
//! call of its own: a rejected one has certainly not started, and is safe to send again.

use std::collections::HashSet;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ballista_core::JobId;
use ballista_core::error::{BallistaError, Result};
use ballista_core::serde::protobuf::{KeyValuePair, LaunchMultiTaskParams, MultiTaskDefinition};
use ballista_core::serde::scheduler::ExecutorMetadata;
use ballista_scheduler::state::executor_manager::ExecutorManager;
use ballista_scheduler::state::task_manager::TaskLauncher;
use datafusion::prelude::SessionConfig;
use futures::future::join_all;
use log::{error, warn};
use parking_lot::Mutex;
use prost::Message;

use super::form::Form;
use super::jobs::{Job, Jobs};
use super::pack::{self, Encoded};
use super::stats::Stats;
use super::writers::{Lease, Writers};
use crate::wire::Packed;

/// A larger delta goes through the store.
const INLINE_DELTA_BYTES: usize = 64 << 10;

/// How long a task that is too large to go inline waits for its writer to come back.
const WRITER_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

enum Answer {
    Accepted,
    Rejected,
    TooLarge,
}

/// A Ballista [`TaskLauncher`] that sends plans through each host's plancast store.
pub struct Launcher {
    pub(super) endpoint: String,
    pub(super) message_limit: usize,
    /// The guess at the executors' default options.
    pub(super) defaults: SessionConfig,
    pub(super) jobs: Arc<Jobs>,
    pub(super) writers: Writers,
    pub(super) stats: Mutex<Stats>,
}

impl Launcher {
    /// Counts of tasks and bytes so far.
    pub fn stats(&self) -> Stats {
        let writer_bytes = self.writers.bytes_sent();
        Stats {
            writer_bytes,
            ..*self.stats.lock()
        }
    }

    fn request(&self, multi_tasks: Vec<MultiTaskDefinition>) -> LaunchMultiTaskParams {
        LaunchMultiTaskParams {
            multi_tasks,
            scheduler_endpoint: self.endpoint.clone(),
        }
    }
}

#[async_trait::async_trait]
impl TaskLauncher for Launcher {
    async fn launch_tasks(
        &self,
        executor: &ExecutorMetadata,
        tasks: Vec<MultiTaskDefinition>,
        manager: &ExecutorManager,
    ) -> Result<HashSet<JobId>> {
        let stock = self.request(tasks);
        {
            let mut stats = self.stats.lock();
            stats.stock_launch_bytes += stock.encoded_len() as u64;
            stats.stock_plan_bytes += plan_bytes(&stock);
        }

        let launches = stock.multi_tasks.into_iter().map(|mut task| async move {
            let id = JobId::from(task.job_id.clone());
            let launch = Launch {
                launcher: self,
                executor,
                manager,
                job: self.jobs.get(id.clone()),
                plan: Arc::new(mem::take(&mut task.plan)),
                options: mem::take(&mut task.props),
                rest: task,
                too_large: None,
            };
            if launch.run().await? {
                Ok(None)
            } else {
                Ok(Some(id))
            }
        });

        join_all(launches)
            .await
            .into_iter()
            .filter_map(Result::transpose)
            .collect()
    }
}

fn plan_bytes(request: &LaunchMultiTaskParams) -> u64 {
    request
        .multi_tasks
        .iter()
        .map(|task| task.plan.len() as u64)
        .sum()
}

/// One task on its way to one executor.
struct Launch<'a> {
    launcher: &'a Launcher,
    executor: &'a ExecutorMetadata,
    manager: &'a ExecutorManager,
    job: Arc<Job>,
    plan: Encoded,
    options: Vec<KeyValuePair>,
    /// The task without its plan and options.
    rest: MultiTaskDefinition,
    /// The size of the smallest message that has proved too large.
    too_large: Option<usize>,
}

impl Launch<'_> {
    /// Gives `false` if the job has to fail.
    async fn run(mut self) -> Result<bool> {
        let job = self.rest.job_id.clone();
        let executor = &self.executor.id;

        // Counted from the first refusal, since packing a large plan can itself take that long.
        let mut give_up = None;
        let mut form = self.job.form(executor);
        let mut needs = None;
        let mut pause = Duration::ZERO;

        // The end of a job takes its bases away. That rejects its tasks, and rightly.
        while !self.job.has_ended() {
            match self.attempt(form).await? {
                Answer::Accepted => {
                    if let Some(needs) = needs {
                        warn!("executor {executor} gets {needs} for job {job}; its log says why");
                        self.job.set_form(executor, form);
                    }
                    break;
                }
                Answer::Rejected => match form.fallback() {
                    Some((next, what)) => {
                        form = next;
                        needs = Some(what);
                    }
                    None => return Ok(false),
                },
                Answer::TooLarge => {
                    let deadline = *give_up.get_or_insert(Instant::now() + WRITER_TIMEOUT);
                    if Instant::now() >= deadline {
                        error!(
                            "job {job} fails: a launch message of {} bytes is too large for \
                             executor {executor}, and its plan cannot go through a store; start \
                             that host's plancast writer, or raise the publish timeout or the gRPC \
                             message limits",
                            self.too_large.unwrap_or_default()
                        );
                        return Ok(false);
                    }

                    // The first retry only moves the delta to the store, and need not wait.
                    tokio::time::sleep(pause).await;
                    pause = RETRY_INTERVAL;
                    form = Form::Lean;
                    needs = None;
                }
            }
        }
        Ok(true)
    }

    async fn attempt(&mut self, form: Form) -> Result<Answer> {
        let (packed, _delta_lease) = self.pack(form).await.unzip();
        let shared = packed.as_ref().is_some_and(|packed| packed.base.is_some());
        let answer = self.send(self.task(form, packed)).await?;

        let mut stats = self.launcher.stats.lock();
        match answer {
            Answer::Accepted if shared => stats.shared_tasks += 1,
            Answer::Accepted => stats.inline_tasks += 1,
            Answer::Rejected | Answer::TooLarge => stats.refusals += 1,
        }
        Ok(answer)
    }

    /// `None` leaves the plan as Ballista encoded it.
    async fn pack(&self, form: Form) -> Option<(Packed, Option<Lease>)> {
        if form == Form::Stock {
            return None;
        }
        if form < Form::Inline
            && let Some(writer) = self.launcher.writers.serving(self.executor)
            && let Some(base) = self.job.base(self.rest.stage_id)
        {
            let inline_limit = if self.too_large.is_some() {
                0
            } else {
                INLINE_DELTA_BYTES
            };
            match pack::shared(&self.plan, &base, &writer, inline_limit).await {
                Ok(packed) => return Some(packed),
                Err(error) => writer.fail(&error),
            }
        }

        let packed = pack::inline(&self.plan)
            .await
            .inspect_err(|error| warn!("{error}"));
        Some((packed.ok()?, None))
    }

    fn task(&self, form: Form, packed: Option<Packed>) -> MultiTaskDefinition {
        let cut = if form == Form::Lean && packed.is_some() {
            self.job.cut(&self.launcher.defaults, &self.options)
        } else {
            None
        };

        let options_digest = cut.as_ref().map(|cut| cut.digest);
        let plan = match packed {
            Some(packed) => Packed {
                options_digest,
                ..packed
            }
            .to_plan(),
            None => self.plan.to_vec(),
        };
        let props = cut.as_ref().map_or(&self.options, |cut| &cut.kept).clone();
        MultiTaskDefinition {
            plan,
            props,
            ..self.rest.clone()
        }
    }

    async fn send(&mut self, task: MultiTaskDefinition) -> Result<Answer> {
        let request = self.launcher.request(vec![task]);
        let size = request.encoded_len();
        if self.too_large.is_some_and(|too_large| size >= too_large) {
            return Ok(Answer::TooLarge);
        }

        // Past the scheduler's own limit, the call would fail like a broken connection.
        if size <= self.launcher.message_limit {
            {
                let mut stats = self.launcher.stats.lock();
                stats.launches += 1;
                stats.launch_bytes += size as u64;
                stats.plan_bytes += plan_bytes(&request);
            }

            let LaunchMultiTaskParams {
                multi_tasks,
                scheduler_endpoint,
            } = request;
            let id = &self.executor.id;
            match self
                .manager
                .launch_multi_task(id, multi_tasks, scheduler_endpoint)
                .await
            {
                Ok(rejected) if rejected.is_empty() => return Ok(Answer::Accepted),
                Ok(_) => return Ok(Answer::Rejected),
                // How tonic reports a message past the executor's limit.
                Err(BallistaError::GrpcError(status))
                    if status.code() == tonic::Code::OutOfRange => {}
                Err(error) => return Err(error),
            }
        }

        self.too_large = Some(size);
        Ok(Answer::TooLarge)
    }
}
