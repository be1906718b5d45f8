//! What the launcher keeps for a job, and letting go of it when the job ends.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ballista_core::JobId;
use ballista_core::error::Result;
use ballista_core::serde::protobuf::job_status::Status;
use ballista_core::serde::protobuf::{JobStatus, KeyValuePair};
use ballista_scheduler::cluster::{JobState, JobStateEvent, JobStateEventStream};
use datafusion::prelude::SessionConfig;
use futures::StreamExt;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::form::Form;
use super::pack::Base;
use crate::options::Cut;

/// Ballista drops events under load, and can launch a task after its job's last event.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Jobs(Mutex<HashMap<JobId, Arc<Job>>>);

impl Jobs {
    pub async fn watching(state: Arc<dyn JobState>) -> Result<Arc<Self>> {
        let jobs = Arc::<Self>::default();
        let events = state.job_state_events().await?;
        tokio::spawn(watch(Arc::downgrade(&jobs), state, events));
        Ok(jobs)
    }

    pub fn get(&self, id: JobId) -> Arc<Job> {
        let running = || Arc::new(Job(Mutex::new(Some(Running::default()))));
        self.0.lock().entry(id).or_insert_with(running).clone()
    }

    fn end(&self, id: &JobId) {
        let job = self.0.lock().remove(id);
        if let Some(job) = job {
            // Emptied, because a launch that waits for a stuck executor still holds the job.
            let running = job.0.lock().take();
            drop(running);
        }
    }

    async fn sweep(&self, state: &dyn JobState) {
        let ids: Vec<_> = self.0.lock().keys().cloned().collect();
        for id in ids {
            if state
                .get_job_status(&id)
                .await
                .is_ok_and(|it| it.as_ref().is_none_or(is_final))
            {
                self.end(&id);
            }
        }
    }
}

async fn watch(jobs: Weak<Jobs>, state: Arc<dyn JobState>, events: JobStateEventStream) {
    let mut events = events.fuse();
    let mut sweeps = tokio::time::interval(SWEEP_INTERVAL);
    loop {
        let event = tokio::select! {
            Some(event) = events.next() => Some(event),
            _ = sweeps.tick() => None,
        };

        let Some(jobs) = jobs.upgrade() else { return };
        match event {
            Some(JobStateEvent::JobUpdated { job_id, status }) if is_final(&status) => {
                jobs.end(&job_id);
            }
            Some(JobStateEvent::JobReleased { job_id }) => jobs.end(&job_id),
            Some(_) => {}
            None => jobs.sweep(&*state).await,
        }
    }
}

/// A cancelled job counts as failed.
fn is_final(job: &JobStatus) -> bool {
    matches!(job.status, Some(Status::Successful(_) | Status::Failed(_)))
}

/// `None` once the job has ended.
pub(super) struct Job(Mutex<Option<Running>>);

#[derive(Default)]
struct Running {
    /// By stage. A retry of a stage shares its base, as any base gives a correct delta.
    bases: HashMap<u32, Arc<OnceCell<Base>>>,
    /// By executor: the form that it last accepted, if that was not the first.
    forms: HashMap<String, Form>,
    /// The last options seen, and what they were cut to.
    options: Option<(Vec<KeyValuePair>, Option<Arc<Cut>>)>,
}

impl Job {
    pub fn has_ended(&self) -> bool {
        self.0.lock().is_none()
    }

    pub fn base(&self, stage: u32) -> Option<Arc<OnceCell<Base>>> {
        let mut job = self.0.lock();
        let base = job.as_mut()?.bases.entry(stage).or_default();
        Some(base.clone())
    }

    pub fn form(&self, executor: &str) -> Form {
        let job = self.0.lock();
        job.as_ref()
            .and_then(|job| job.forms.get(executor).copied())
            .unwrap_or(Form::Lean)
    }

    pub fn set_form(&self, executor: &str, form: Form) {
        if let Some(job) = &mut *self.0.lock() {
            job.forms.insert(executor.to_owned(), form);
        }
    }

    pub fn cut(&self, defaults: &SessionConfig, all: &[KeyValuePair]) -> Option<Arc<Cut>> {
        let mut job = self.0.lock();
        let options = &mut job.as_mut()?.options;
        if let Some((seen, cut)) = &*options
            && seen == all
        {
            return cut.clone();
        }

        let cut = Cut::new(defaults, all).map(Arc::new);
        *options = Some((all.to_vec(), cut.clone()));
        cut
    }
}
