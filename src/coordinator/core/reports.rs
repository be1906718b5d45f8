//! What a query makes of its hosts' reports: a task's success, another attempt, or a failure.

use std::time::Duration;

use super::query::{Phase, QueryState};
use super::shared::Shared;
use crate::coordinator::host::Host;
use crate::coordinator::outcomes::Outcome;
use crate::coordinator::progress::TaskState;
use crate::coordinator::round::Place;
use crate::error::error;
use crate::wire::message::Body;
use crate::worker::{Ending, Success};
use crate::{Error, ErrorKind, Failure, Result};

/// How long a mere consequence waits for its cause. It covers finding a dead worker.
const CAUSE_GRACE: Duration = Duration::from_millis(500);

impl QueryState {
    pub(super) fn on_report(&mut self, shared: &mut Shared, host: Host, report: Body) {
        let Some(contacts) = self.contacts.as_mut().filter(|it| it.is_open_on(host)) else {
            return;
        };
        match report {
            Body::Refused(trouble) | Body::Failed(trouble) => {
                let error = shared.peers.blame(host, trouble.problem.into());
                return self.abort(shared, error);
            }
            Body::LacksRoom(delay) => match delay.cause {
                Some(lack) => _ = self.lacks.insert(host, Error::from(lack).to_string()),
                None => _ = self.lacks.remove(&host),
            },
            Body::LacksWorker(delay) => match delay.cause {
                Some(absence) => _ = self.absences.insert(host, absence.into()),
                None => _ = self.absences.remove(&host),
            },
            Body::Published(_) => _ = self.unpublished.remove(&host),
            Body::Started(started) => {
                for &[id, worker] in started.tasks.as_chunks().0 {
                    if let Some(task) = self.schedule.awaited(host, id)
                        && self.schedule.tasks[task].state == TaskState::Queued
                    {
                        self.schedule.tasks[task].outcome.worker = Some(worker);
                        self.schedule.set_state(task, TaskState::Running);
                    }
                }
            }
            Body::Ended(ended) => {
                if ended.is_released {
                    contacts.on_released(shared, host);
                }
                for ending in ended.endings {
                    let Some(task) = self.schedule.awaited(host, ending.task) else {
                        continue;
                    };
                    if ending.worker.is_some() {
                        self.schedule.tasks[task].outcome.worker = ending.worker;
                    }
                    let malformed =
                        || Ending::Failed(error!(Protocol, "its outcome is malformed").into());
                    let ending = Ending::decode(&ending.record).unwrap_or_else(malformed);
                    self.on_ending(shared, task, ending);
                }
            }
            _ => {}
        }
        self.advance(shared);
    }

    pub(super) fn on_ending(&mut self, shared: &mut Shared, task: usize, ending: Ending) {
        // An earlier ending in the same report may have failed the query.
        if self.has_ended() {
            return;
        }

        let is_finishing = matches!(self.phase, Phase::Finishing);
        let failure = match ending {
            Ending::Succeeded(success) => match self.on_success(shared, task, success) {
                Ok(()) => return,
                Err(error) => error.into(),
            },
            Ending::Skipped if is_finishing => return self.schedule.end_task(task, shared.now),
            Ending::Skipped => {
                Failure::new(0, "its round ended before it could start").consequence()
            }
            // A worker that passes on the request to finish, or trips over a peer's, has done right.
            Ending::Failed(failure)
                if is_finishing
                    && (failure.kind == ErrorKind::Finished || failure.is_consequence) =>
            {
                self.schedule.tasks[task].outcome.ran = true;
                return self.schedule.end_task(task, shared.now);
            }
            Ending::Failed(failure) => failure,
        };

        if self.may_retry(task, &failure) {
            return self.retry(shared, task);
        }
        let is_consequence = failure.is_consequence;
        let error = self.task_error(shared, task, failure);
        if !is_consequence {
            return self.abort(shared, error);
        }

        // Nothing more may start, and the query can no longer succeed.
        self.schedule.halt();
        self.schedule.end_task(task, shared.now);
        if matches!(self.phase, Phase::Running) {
            self.phase = Phase::Failing {
                provisional_error: error,
                until: shared.now + CAUSE_GRACE,
            };
        }
    }

    fn on_success(&mut self, shared: &mut Shared, task: usize, success: Success) -> Result<()> {
        let outcome = &mut self.schedule.tasks[task].outcome;
        let committed = match &self.wiring {
            Some(wiring) => wiring.commit(shared, outcome, &success),
            None => Ok(()),
        };

        // Once the query is finishing, no consumer is going to miss an output.
        match committed {
            Err(error)
                if error.kind() == ErrorKind::Failed && matches!(self.phase, Phase::Finishing) => {}
            committed => committed?,
        }

        outcome.ran = true;
        outcome.set_data(success.data, success.tag);
        self.schedule.end_task(task, shared.now);
        Ok(())
    }

    fn may_retry(&self, task: usize, failure: &Failure) -> bool {
        let task = &self.schedule.tasks[task];
        matches!(self.phase, Phase::Running)
            && (failure.is_retryable || failure.kind == ErrorKind::WorkerDied)
            && task.outcome.attempt + 1 < self.attempts
            && task.place != Place::Coordinator
            && !task.streams
    }

    fn retry(&mut self, shared: &mut Shared, task: usize) {
        self.schedule.begin_attempt(task);
        let Outcome {
            stage,
            index,
            attempt,
            ..
        } = self.schedule.tasks[task].outcome;
        tracing::info!(parent: &self.span, %stage, index, attempt, "trying a task again");

        match self.build(shared, [task]) {
            Ok(starts) => self.send(shared, starts),
            Err(error) => self.abort(shared, error),
        }
    }

    fn task_error(&self, shared: &Shared, task: usize, failure: Failure) -> Error {
        let task = &self.schedule.tasks[task];
        let Outcome {
            stage,
            host,
            worker,
            attempt,
            ..
        } = task.outcome;

        let mut what = match (host, worker) {
            (None, _) => format!("stage {stage} in the coordinator"),
            (Some(_), Some(worker)) => format!("stage {stage} on worker {worker}"),
            (Some(_), None) => format!("stage {stage}"),
        };
        if attempt != 0 {
            what += &format!(", after {} attempts", attempt + 1);
        }

        let error = Error::of_task(what, failure).about(task.name());
        match host {
            Some(host) => shared.peers.blame(host, error),
            None => error,
        }
    }
}
