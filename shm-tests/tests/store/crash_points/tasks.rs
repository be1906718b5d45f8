//! The tours of a worker and of a writer service. Each has the other for a partner.

use std::time::Duration;

use nix::sys::signal::{Signal, raise};
use plancast::{ErrorKind, Result, Store, Task};
use shm_tests::*;

use super::common::{ENTRIES, KEYS, leave_a_corpse};
use crate::service::Rig;

/// The lengths of an outcome that fits an inbox, and of one that goes to the overflow.
const SHORT: usize = 100;
const LONG: usize = 10_000;
const PARTNER: u32 = 0;
const OWN: u32 = 1;
/// A plan in the overflow that is backed in three steps, and punched in two.
const LARGE_PLAN: usize = (2 << 20) + 1;

/// Has the partner return an outcome of `len` bytes, unless it is time to give up.
fn run(rig: &mut Rig, len: usize, plan_len: usize, give_up: &dyn Fn() -> bool) -> Result<()> {
    let query = rig.dispatch(PARTNER, len, plan_len)?;
    let has_ended = || query.wait_done(Duration::ZERO).unwrap();
    rig.step_until("the query ends", || has_ended() || give_up());
    if has_ended() {
        assert_eq!(query.wait()?.tasks[0].data, content(KEY, len));
    }
    Ok(())
}

/// Returns the task's own stage as its outcome.
fn echo(task: Task) -> Result<()> {
    let stage = task.payload()?.bytes().to_vec();
    assert_eq!(stage, content(KEY, stage.len()));
    task.succeed(&stage)
}

pub fn work(store: &Store, arm: &dyn Fn()) -> Outcome {
    arm();
    let mut inbox = store.inbox(PARTNER)?;
    let _bell = inbox.doorbell()?;
    // Queries alternate, so one is short and one is long.
    echo(inbox.next(PATIENCE)?)?;
    Ok(echo(inbox.next(PATIENCE)?)?)
}

pub fn keep_serving(store: &Store, is_done: &dyn Fn() -> bool) -> Result<()> {
    let mut rig = Rig::new(store)?;
    let mut lengths = [SHORT, LONG].into_iter().cycle();
    while !is_done() {
        if let Err(error) = run(&mut rig, lengths.next().unwrap(), 0, is_done) {
            assert!(
                matches!(error.kind(), ErrorKind::WorkerDied | ErrorKind::Failed)
                    && error.to_string().contains("worker"),
                "{error:?}"
            );
        }
    }
    Ok(())
}

pub fn serve(store: &Store, arm: &dyn Fn()) -> Outcome {
    let has_worker = |handle: &plancast::HandleStat| {
        matches!(handle.role, plancast::Role::Worker { id: PARTNER, .. })
    };
    eventually("the partner is there", || {
        store.stat().unwrap().handles.iter().any(has_worker)
    });
    let mut inbox = store.inbox(OWN)?;

    arm();
    let mut rig = Rig::new(store)?;
    run(&mut rig, SHORT, LARGE_PLAN, &|| false)?;
    run(&mut rig, LONG, 0, &|| false)?;

    let query = rig.dispatch(OWN, LONG, 0)?;
    let task = rig.await_task(&mut inbox);
    drop(query);
    rig.step_until("the task is told to stop", || task.should_stop());
    drop(rig);
    Ok(echo(task)?)
}

/// The second broadcast takes the entry of the first, and some of its memory.
pub fn broadcast(store: &Store, arm: &dyn Fn()) -> Outcome {
    let mut rig = Rig::new(store)?;
    let first = rig.broadcast(PARTNER, 400_000)?;
    rig.finish(first)?;

    arm();
    let second = rig.broadcast(PARTNER, 300_000)?;
    rig.finish(second)?;
    Ok(())
}

pub fn keep_working(store: &Store, is_done: &dyn Fn() -> bool) -> Result<()> {
    let mut inbox = store.inbox(PARTNER)?;
    while !is_done() {
        match inbox.next(Duration::from_millis(5)) {
            Err(error) if error.kind() == ErrorKind::TimedOut => {}
            task => echo(task?)?,
        }
    }
    Ok(())
}

/// Clears up after a service that died with a plan, and with a long outcome still to collect.
pub fn recover_tasks(store: &Store, arm: &dyn Fn()) -> Outcome {
    leave_a_corpse(|| {
        let mut inbox = store.inbox(OWN)?;
        let mut rig = Rig::new(store)?;
        let _query = rig.dispatch(OWN, LONG, 0)?;
        echo(rig.await_task(&mut inbox))?;
        Ok(raise(Signal::SIGKILL)?)
    });

    arm();
    store.stat()?;

    // One of these tombstones recycles the entry of the round.
    let writer = store.writer()?;
    for query in KEYS..KEYS + u64::from(ENTRIES) {
        writer.cancel(key(query), "", PATIENCE)?;
    }
    Ok(())
}
