//! Handing a task to a worker, and its outcome back.

use std::time::Duration;

use super::waking::has_rung;
use super::*;
use crate::Doorbell;
use crate::store::attachment::Attachment;
use crate::store::inbox::{Assigner, Assignment, Collected};

const WORKER: u32 = 4;

impl World {
    /// A worker, and a round with one task.
    fn worker_and_round(&self) -> (Arc<Attachment>, EntryRef) {
        let worker = Attachment::open_inbox(&self.store.0, WORKER).unwrap();
        (worker, self.dispatch(KEY, Keep::tasks(1), None).unwrap())
    }

    fn assigner(&self) -> Assigner<'_> {
        Assigner(&self.writer.attachment)
    }

    fn assign(&self, round: EntryRef) -> Option<Assignment> {
        let store = self.mapped();
        let mut slots = store.slots.used();
        let slot = slots.find(|slot| store.inboxes.has_worker(*slot, WORKER))?;
        let task = self.assigner().assign(slot, WORKER, round, 0).ok();
        self.assigner().wake(&task);
        task
    }

    /// Runs the worker's task, if it has one.
    fn run_task(&self, worker: &Arc<Attachment>) -> bool {
        let Some(started) = worker.start_task() else {
            return false;
        };
        self.verify(&started.unwrap().0);
        worker.report(b"rows", b"", false).unwrap();
        true
    }

    /// Whether the task has ended, and if so whether with its outcome.
    fn collect(&self, task: &Assignment) -> Option<bool> {
        match self.assigner().collect(task, 0)? {
            Collected::Long => unreachable!("the outcomes here are short"),
            Collected::Outcome(outcome) => {
                assert_eq!(outcome.unwrap(), b"rows");
                Some(true)
            }
            Collected::WorkerGone => Some(false),
        }
    }
}

#[test]
fn a_task_wakes_its_worker() {
    explore(1, 3, |w| {
        let (worker, round) = w.worker_and_round();
        let [_, task] = race!(
            w,
            {
                while !w.run_task(&worker) {
                    worker.sleep_on_inbox(Duration::MAX, || worker.is_called_for());
                }
                None
            },
            { w.assign(round) }
        );
        assert_eq!(w.collect(&task.unwrap()), Some(true));
    });
}

#[test]
fn an_outcome_is_collected_whole_or_rings_the_writers_doorbell() {
    explore(1, 3, |w| {
        let (worker, round) = w.worker_and_round();
        let doorbell = Doorbell::new(&w.writer.attachment).unwrap();
        let task = w.assign(round).unwrap();
        let same = Arc::clone(&worker);
        let [_, collected] = race!(w, { w.run_task(&same) }, {
            w.writer.attachment.arm(None);
            w.collect(&task).is_some()
        });
        assert!(collected || has_rung(&doorbell));
    });
}

#[test]
fn a_task_is_started_or_withdrawn_but_not_both() {
    explore(1, 3, |w| {
        let (worker, round) = w.worker_and_round();
        let task = w.assign(round).unwrap();
        let [ran, withdrawn] = race!(w, { w.run_task(&worker) }, {
            w.assigner().withdraw(&task, false)
        });
        assert_ne!(ran, withdrawn);
        assert_eq!(w.writer.revoke_claim(round, Some(0)), withdrawn);
    });
}

#[test]
fn a_task_for_a_worker_that_is_leaving_is_refused_or_reported_lost() {
    explore(1, 3, |w| {
        let (worker, round) = w.worker_and_round();
        let slot = worker.slot();
        let [_, task] = race!(
            w,
            {
                drop(worker);
                None
            },
            { w.assign(round) }
        );
        assert!(task.is_none_or(|task| w.collect(&task) == Some(false)));
        assert!(w.mapped().inboxes.is_vacant(slot));
        assert!(w.writer.revoke_claim(round, Some(0)));
    });
}
