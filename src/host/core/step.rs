//! One turn of the writer: outcomes, timers, and a little of the slow work.

use std::time::{Duration, Instant};

use super::state::HostCore;
use crate::host::machine::Machine;
use crate::store::WAIT_SLICE;

/// How often deadlines, local cancels and stalled plans are looked for, and waiting news is sent.
const TICK: Duration = Duration::from_millis(100);
/// How soon to look again for room, the writers' lock or a new worker, none of which rings.
const POLL: Duration = Duration::from_millis(5);

impl<M: Machine> HostCore<M> {
    /// Refuses new queries from now on, but for the later rounds of jobs.
    pub(crate) fn drain(&mut self) {
        self.is_draining = true;
        self.is_step_due = true;
    }

    /// Does what can be done now, and returns the longest time until the next call.
    pub(crate) fn step(&mut self, now: Instant) -> Duration {
        self.now = now;
        self.is_step_due = false;

        self.machine.work();
        self.collect_outcomes();
        if now >= self.polled_at + POLL {
            self.poll();
        }
        if now >= self.ticked_at + TICK {
            self.tick();
        }
        self.advance();

        // An outcome from before the quorum was set has not counted towards it. Ringing, rather
        // than looping, gives the connections their turn during a long backlog.
        self.machine.await_outcomes(self.quorum());
        if self.collect_outcomes() {
            self.machine.ring_self();
        }

        let is_polling = !self.board.is_empty()
            || self.admission.is_waiting()
            || !self.cancels.is_empty()
            || self.feeds.pacer.is_holding_back();
        if self.is_step_due || self.machine.has_work() {
            Duration::ZERO
        } else if is_polling {
            POLL
        } else if self.queries.is_empty() && self.assigned.is_empty() {
            WAIT_SLICE
        } else {
            TICK
        }
    }

    fn poll(&mut self) {
        self.polled_at = self.now;
        self.feeds.pacer.suspend_silent(self.now);

        // This goes over the workers that are here, so tasks for absent ones cost nothing.
        if !self.board.is_empty() {
            for (worker, _) in self.roster.refresh(&self.machine) {
                self.board.touch_worker(worker);
            }
        }
    }

    fn tick(&mut self) {
        self.ticked_at = self.now;
        self.roster.begin_pass();

        self.inspect_queries();
        self.replace_stalled_senders();
        self.connections.close_idle_sources(self.now);

        // Successes that wait for slower tasks go now, so that a deadline blames only those.
        self.note_started_tasks();
        while let Some(&(id, part)) = self.unreported.first() {
            self.report_part(id, part);
        }
    }

    /// Tasks that end within a tick are never reported as running, which keeps short ones cheap.
    fn note_started_tasks(&mut self) {
        for assigned in &mut self.assigned {
            let (Some(task), false) = (assigned.task, assigned.is_reported) else {
                continue;
            };
            let batch = &self.batches[task.turn];
            let task = &batch.tasks()[task.index];

            // Until a worker has taken it, a task can still go back in line.
            let is_taken = task
                .claim
                .is_some_and(|claim| !self.machine.has_claim(claim.round, claim.position));
            if !is_taken {
                continue;
            }

            assigned.is_reported = true;
            let part = self.queries[batch.query].parts.get_mut(&task.part);
            let part = part.expect("a part stays until its tasks have ended");
            part.add_started(task.id, assigned.worker);
            self.unreported.insert((batch.query, task.part));
        }
    }

    /// The fewest successes that could end a part, or free an inbox or room that someone waits for.
    fn quorum(&self) -> usize {
        let mut fewest = self.assigned.len();
        let mut last_part = None;

        for assigned in &self.assigned {
            let Some(task) = assigned.task else {
                return 1;
            };
            if self.board.has_task_for(assigned.worker) {
                return 1;
            }

            let batch = &self.batches[task.turn];
            let part = batch.tasks()[task.index].part;
            if last_part != Some((task.turn, part)) {
                last_part = Some((task.turn, part));
                let query = &self.queries[batch.query];
                if query.reports_eagerly() {
                    return 1;
                }
                let outstanding = query.parts[&part].outstanding();
                fewest = fewest.min(outstanding).min(batch.assigned());
            }
        }
        fewest.max(1)
    }
}
