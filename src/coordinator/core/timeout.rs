//! How a query ends when its time is up, and whom it blames.

use super::query::{Phase, QueryState};
use super::shared::Shared;
use crate::Error;
use crate::coordinator::outcomes::Outcome;
use crate::coordinator::progress::TaskState;
use crate::error::error;

impl QueryState {
    pub(super) fn on_timer(&mut self, shared: &mut Shared) {
        let error = match &self.phase {
            Phase::Failing {
                provisional_error, ..
            } => provisional_error.clone(),
            _ => self.deadline_error(shared),
        };
        self.abort(shared, error);
    }

    /// Names what the query was waiting for, the likeliest culprit first.
    fn deadline_error(&self, shared: &Shared) -> Error {
        let waited = |what: &str| {
            error!(
                TimedOut,
                "the deadline passed while {} waited {what}", self.key
            )
        };

        if let Some((host, lack)) = self.lacks.first_key_value() {
            return shared
                .peers
                .blame(*host, waited(&format!("for room: {lack}")));
        }
        if let Some((host, absence)) = self.absences.first_key_value()
            && let Some(task) = absence.task_name()
        {
            let what = format!("for task {} of stage {}: {absence}", task.index, task.stage);
            return shared.peers.blame(*host, waited(&what).about(task));
        }
        if let Some(host) = self.unpublished.first() {
            return shared
                .peers
                .blame(*host, waited("for the round to be published"));
        }

        let mut started = self.schedule.outstanding();
        let Some(task) = started.find(|task| task.state != TaskState::Waiting) else {
            return waited("to be collected");
        };
        let Outcome {
            stage,
            index,
            host,
            worker,
            ..
        } = task.outcome;
        let place = match (host, worker) {
            (None, _) if task.state == TaskState::Queued => {
                " to be taken in the coordinator".into()
            }
            (_, Some(worker)) => format!(" on worker {worker}"),
            (_, None) => String::new(),
        };

        let error = waited(&format!("for task {index} of stage {stage}{place}")).about(task.name());
        match host {
            Some(host) => shared.peers.blame(host, error),
            None => error,
        }
    }
}
