//! Simulated workers. They read real rounds, and check every byte and input that they are given.

use std::time::{Duration, Instant};

use prost::Message as _;

use super::judge::TaskId;
use super::store::{EntryState, FakeInbox, FileName, Halt, InboxPhase};
use super::world::World;
use crate::error::error;
use crate::mailbox::Locations;
use crate::mailbox::records::{Commit, Commits, Inputs, Listed, Piece};
use crate::plan::TaskView;
use crate::worker::{Ending, Success};
use crate::{Edge, ErrorKind, Failure, RoundView, StageId};

#[derive(Debug)]
pub(super) struct Worker {
    pub(super) host: usize,
    pub(super) id: u32,
    pub(super) slot: usize,
    pub(super) is_alive: bool,
    task: Option<RunningTask>,
}

#[derive(Debug)]
struct RunningTask {
    query: usize,
    id: TaskId,
    attempt: u32,
    run: u64,
    entry: usize,
    ends_at: Instant,
    ending: Ending,
}

/// A third of the partitions are empty.
fn is_written(producer: u32, partition: u32) -> bool {
    !(producer + partition).is_multiple_of(3)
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
            return has_task.then_some(self.now);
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
        let phase = std::mem::replace(&mut store.inboxes[slot].phase, InboxPhase::Running);
        let InboxPhase::Assigned(round, position) = phase else {
            unreachable!("it was due");
        };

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
        drop(store);
        let view = RoundView(&bytes);
        let task = view.task(position).unwrap();
        assert_eq!(view.params().unwrap().bytes().len(), spec.params_len);

        let duration = spec.task_time.mul_f32(0.5 + self.rng.f32());
        let failure_odds = spec.failure_odds;
        let task_id = (task.stage.0, task.index);
        let run = self.judge.on_start(query, task_id, task.attempt, host, id);

        let mut ending = Ending::Succeeded(Success::new(&run.to_le_bytes()));
        if !view.mailboxes().unwrap().is_empty() {
            let locations = Locations::decode(view.mailboxes().unwrap()).unwrap();
            ending = match self.read_inputs(query, host, &task, &locations) {
                Ok(()) => self.write_outputs(query, host, run, view, &task, &locations),
                Err(error) => Ending::Failed(error.into()),
            };
        }
        if failure_odds != 0 && self.rng.u32(..failure_odds) == 0 {
            let failure = Failure::new(1, "it went wrong");
            ending = Ending::Failed(if self.rng.bool() {
                failure.retryable()
            } else {
                failure
            });
        }

        Some(RunningTask {
            query,
            id: task_id,
            attempt: task.attempt,
            run,
            entry: round.index,
            ends_at: self.now + duration.max(Duration::from_micros(1)),
            ending,
        })
    }

    fn end_task(&mut self, number: usize, task: RunningTask) {
        let Worker { host, slot, .. } = self.workers[number];
        let mut store = self.hosts[host].store.borrow_mut();
        store.release(task.entry);

        let inbox = &mut store.inboxes[slot];
        let ending = match inbox.halt {
            None => task.ending,
            Some(Halt::Finish) => Ending::Failed(error!(Finished, "run {}", task.run).into()),
            Some(Halt::Cancel) => Ending::Failed(error!(Cancelled, "run {}", task.run).into()),
        };

        if std::mem::take(&mut inbox.is_orphan) {
            inbox.phase = InboxPhase::Idle;
        } else {
            inbox.phase = InboxPhase::Done(ending.encode());
            store.count_outcome(matches!(ending, Ending::Failed(_)));
        }
    }

    /// Checks that a task is told of exactly what was written for it, and that the files are there.
    fn read_inputs(
        &mut self,
        query: usize,
        host: usize,
        task: &TaskView<'_>,
        locations: &Locations,
    ) -> crate::Result<()> {
        let Inputs { stages, lists } = Inputs::decode(task.inputs).unwrap();
        for (input, list) in stages.iter().zip(lists) {
            let mut pieces = Listed::unpack(&list.pieces).unwrap().into_iter();

            for producer in input.producers.range() {
                let partitions = input.partitions.range();
                for partition in partitions.filter(|it| is_written(producer, *it)) {
                    let listed = pieces.next().expect("a partition is missing");
                    assert_eq!(
                        (listed.producer, listed.piece.partition),
                        (producer, partition)
                    );

                    let source = &list.sources[listed.source as usize];
                    let at = World::host_at(&source.address);
                    assert!(at == host || source.writer != locations.writer);
                    let file = (source.from, source.to, producer);
                    let run = self.read_file(query, at, source.ticket, file)?;
                    assert_eq!(listed.piece.locator, run, "the file is another attempt's");
                }
            }
            assert_eq!(pieces.next(), None);
        }
        Ok(())
    }

    /// The number of the run that wrote a file.
    fn read_file(
        &mut self,
        query: usize,
        host: usize,
        ticket: u64,
        file: FileName,
    ) -> crate::Result<u64> {
        let store = self.hosts[host].store.borrow();
        let record = &mut self.judge.records[query];
        let run = store
            .directories
            .get(&ticket)
            .and_then(|files| files.get(&file));

        let Some(&run) = run else {
            let may_be_gone = record.ended.is_some()
                || record.excuses.contains(&ErrorKind::Unreachable)
                || record.spec.timeout <= self.now - record.dispatched_at;
            assert!(may_be_gone, "a file went before its consumer had run");
            return Err(error!(Unreachable, "the file is gone"));
        };

        let (from, _, producer) = file;
        let earlier = record.runs_read.insert((from, producer), run);
        assert!(
            earlier.is_none_or(|it| it == run),
            "consumers read two attempts of a producer"
        );
        Ok(run)
    }

    fn write_outputs(
        &mut self,
        query: usize,
        host: usize,
        run: u64,
        round: RoundView<'_>,
        task: &TaskView<'_>,
        locations: &Locations,
    ) -> Ending {
        let mut store = self.hosts[host].store.borrow_mut();
        let StageId(from) = task.stage;
        let producer = task.index;

        let mut commits = Commits::default();
        for (stage, StageId(to), kind) in
            self.judge.records[query].spec.plan.view().edges().unwrap()
        {
            if stage != task.stage || kind != Edge::Materialized {
                continue;
            }
            let files = store.directories.get_mut(&locations.ticket);
            let files = files.expect("a task starts only while its query is open");
            files.insert((from, to, producer), run);

            let mut pieces = Vec::new();
            for partition in 0..round.task_count(StageId(to)).unwrap() {
                let piece = is_written(producer, partition).then_some(Piece {
                    partition,
                    locator: run,
                    batches: 1,
                    bytes: 100,
                });
                pieces.extend(piece);
            }
            let pieces = Piece::pack(&pieces);
            commits.outputs.push(Commit {
                to,
                pieces,
                digest: run,
            });
        }

        Ending::Succeeded(Success {
            committed: commits.encode_to_vec(),
            ..Success::new(&run.to_le_bytes())
        })
    }
}
