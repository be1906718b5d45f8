//! Simulated workers. They read real rounds, and check the plan and the parameters that they get.

use std::time::{Duration, Instant};

use super::judge::TaskId;
use super::rows::{Row, Work};
use super::store::{EntryState, FakeInbox, Halt, InboxPhase};
use super::world::World;
use crate::error::error;
use crate::worker::Ending;
use crate::{Failure, RoundView};

#[derive(Debug)]
pub(super) struct Worker {
    pub(super) host: usize,
    pub(super) id: u32,
    pub(super) slot: usize,
    pub(super) is_alive: bool,
    /// It is stopped until then.
    pub(super) resumes_at: Instant,
    /// It fails every task at once, as on a host whose disk is gone.
    pub(super) is_broken: bool,
    task: Option<RunningTask>,
}

#[derive(Debug)]
struct RunningTask {
    query: usize,
    id: TaskId,
    attempt: u32,
    run: u32,
    entry: usize,
    position: u32,
    ends_at: Instant,
    /// What it read as it started.
    rows: Option<Vec<Row>>,
}

impl World {
    /// Opens an inbox, after reaping a dead predecessor as a real worker does.
    pub(super) fn start_worker(&mut self, host: usize, id: u32) {
        self.reap_worker(host, id);

        let mut store = self.hosts[host].store.borrow_mut();
        let is_vacant =
            |it: &FakeInbox| it.worker.is_none() && matches!(it.phase, InboxPhase::Idle);
        let slot = store
            .inboxes
            .iter()
            .position(is_vacant)
            .expect("there are slots to spare");
        store.inboxes[slot] = FakeInbox {
            worker: Some(id),
            ..FakeInbox::default()
        };

        self.workers.push(Worker {
            host,
            id,
            slot,
            is_alive: true,
            resumes_at: self.now,
            is_broken: false,
            task: None,
        });
    }

    /// False if it is dead already.
    pub(super) fn kill_worker(&mut self, host: usize, id: u32) -> bool {
        let mut workers = self.workers.iter_mut();
        let Some(worker) = workers.find(|it| (it.host, it.id, it.is_alive) == (host, id, true))
        else {
            return false;
        };
        worker.is_alive = false;

        if let Some(task) = &worker.task {
            let runs = &mut self.judge.records[task.query].runs;
            runs.get_mut(&(task.id, task.attempt)).unwrap().was_killed = true;
        }
        true
    }

    pub(super) fn reap_worker(&mut self, host: usize, id: u32) {
        let is_it = |it: &Worker| (it.host, it.id, it.is_alive) == (host, id, false);
        let Some(position) = self.workers.iter().position(is_it) else {
            return;
        };
        let worker = self.workers.remove(position);

        let mut store = self.hosts[host].store.borrow_mut();
        if let Some(task) = worker.task {
            store.release(task.entry);
        }

        let inbox = &mut store.inboxes[worker.slot];
        inbox.worker = None;
        match inbox.phase {
            InboxPhase::Running if inbox.is_orphan => inbox.phase = InboxPhase::Idle,
            InboxPhase::Assigned(..) | InboxPhase::Running => inbox.phase = InboxPhase::Lost,
            InboxPhase::Idle | InboxPhase::Done(_) | InboxPhase::Lost => {}
        }
        store.is_ringing = true;
    }

    /// When a worker next has something to do.
    pub(super) fn worker_due(&self, worker: &Worker) -> Option<Instant> {
        Some(self.worker_would_be_due(worker)?.max(worker.resumes_at))
    }

    fn worker_would_be_due(&self, worker: &Worker) -> Option<Instant> {
        if !worker.is_alive {
            return None;
        }
        let store = self.hosts[worker.host].store.borrow();
        let inbox = &store.inboxes[worker.slot];

        let Some(task) = &worker.task else {
            let has_task = matches!(inbox.phase, InboxPhase::Assigned(..));
            assert!(
                inbox.is_woken || !has_task,
                "a worker was given a task and not woken"
            );
            return (has_task || inbox.is_stalled).then_some(self.now);
        };
        if inbox.halt.is_some() {
            return Some(self.now);
        }

        let streams = self.judge.records[task.query].spec.streams;
        (!streams || self.judge.have_all_started(task.query)).then_some(task.ends_at)
    }

    pub(super) fn run_worker(&mut self, number: usize) {
        match self.workers[number].task.take() {
            None => self.workers[number].task = self.take_task(number),
            Some(task) => self.end_task(number, task),
        }
    }

    fn take_task(&mut self, number: usize) -> Option<RunningTask> {
        let Worker { host, id, slot, .. } = self.workers[number];
        let mut store = self.hosts[host].store.borrow_mut();
        let inbox = &mut store.inboxes[slot];
        inbox.is_stalled = false;
        let InboxPhase::Assigned(round, position) = inbox.phase else {
            return None;
        };
        inbox.phase = InboxPhase::Running;

        let entry = store.entries.get_mut(&round.index);
        let Some(entry) = entry.filter(|entry| entry.state == EntryState::Live) else {
            store.inboxes[slot].phase = InboxPhase::Done(Ending::Skipped.encode());
            store.count_outcome(true);
            return None;
        };
        assert!(entry.claims.remove(&position), "a task has no claim");
        entry.holders += 1;

        let entry = &store.entries[&round.index];
        let (_, _, query, _) = entry.key.of_round().parts().unwrap();
        let query = query as usize;
        let spec = &self.judge.records[query].spec;
        let plan = &store.entries[&entry.plan.unwrap()].bytes;
        assert!(
            plan[..] == spec.plan.0.bytes[..],
            "a worker was shown a wrong plan"
        );

        let bytes = entry.bytes.clone();
        let view = RoundView(&bytes);
        let task = view.task(position).unwrap();
        if let Some((stage, broadcast)) = &spec.broadcast
            && *stage == task.stage
        {
            let key = view.broadcast(*stage, broadcast.id()).unwrap();
            let mut entries = store.entries.values();
            let entry = entries.find(|it| it.key == key && it.state == EntryState::Live);
            let entry = entry.expect("a task started without its broadcast");
            assert!(
                entry.bytes == broadcast.payload().unwrap().bytes(),
                "a worker was shown a wrong broadcast"
            );
            self.judge.coverage.note("broadcast");
        }
        drop(store);
        assert_eq!(view.params().unwrap().bytes().len(), spec.params_len);

        let mut duration = spec.task_time.mul_f32(0.5 + self.rng.f32()) * self.hosts[host].slowness;
        if self.workers[number].is_broken && spec.avoids_broken_workers() {
            duration = Duration::ZERO;
        }
        let is_straggler = spec.has_stragglers && self.rng.u8(..4) == 0;
        let task_id = (task.stage.0, task.index);
        let attempt = task.attempt;
        let run = self.judge.on_start(query, task_id, attempt, host, id);

        // A straggler reads at once, and may succeed after its input has been lost and made again.
        let mut rows = None;
        if is_straggler {
            duration += Duration::from_millis(self.rng.u64(10..70));
            rows = self.read_early(&Work {
                query,
                host,
                run,
                round: view,
                task,
                is_cut_short: false,
            });
        }

        Some(RunningTask {
            query,
            id: task_id,
            attempt,
            rows,
            run,
            entry: round.index,
            position,
            ends_at: self.now + duration.max(Duration::from_micros(1)),
        })
    }

    /// Most tasks read and write as they end, so all that has happened meanwhile can be in their way.
    fn end_task(&mut self, number: usize, task: RunningTask) {
        let Worker {
            host,
            slot,
            is_broken,
            ..
        } = self.workers[number];
        let store = self.hosts[host].store.borrow();
        let halt = store.inboxes[slot].halt;
        let bytes = store.entries[&task.entry].bytes.clone();
        drop(store);

        let spec = &self.judge.records[task.query].spec;
        let ending = if halt == Some(Halt::Cancel) {
            Ending::Failed(error!(Cancelled, "run {}", task.run).into())
        } else if halt == Some(Halt::Finish) && self.rng.bool() {
            Ending::Failed(error!(Finished, "run {}", task.run).into())
        } else if is_broken && spec.avoids_broken_workers() {
            self.judge.coverage.note("broken worker");
            Ending::Failed(Failure::new(0, "its disk is gone").retryable())
        } else if spec.failure_odds != 0 && self.rng.u32(..spec.failure_odds) == 0 {
            let failure = Failure::new(1, "it went wrong");
            Ending::Failed(if self.rng.bool() {
                failure.retryable()
            } else {
                failure
            })
        } else {
            let round = RoundView(&bytes);
            let work = Work {
                query: task.query,
                host,
                run: task.run,
                round,
                task: round.task(task.position).unwrap(),
                is_cut_short: halt.is_some(),
            };
            self.work(&work, task.rows)
        };

        let mut store = self.hosts[host].store.borrow_mut();
        store.release(task.entry);
        let inbox = &mut store.inboxes[slot];
        if std::mem::take(&mut inbox.is_orphan) {
            inbox.phase = InboxPhase::Idle;
        } else {
            inbox.phase = InboxPhase::Done(ending.encode());
            store.count_outcome(matches!(ending, Ending::Failed(_)));
        }
    }
}
