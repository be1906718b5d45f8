//! The tours of a worker and of a writer service. Each has the other for a partner.

use std::time::Duration;

use nix::sys::signal::{Signal, raise};
use plancast::{
    Coordinator, ErrorKind, Inbox, Link, Peer, Plan, Query, Result, Round, Service, StageId, Store,
    Task,
};
use shm_tests::*;

use super::tours::leave_a_corpse;
use super::{ENTRIES, KEYS};

/// The lengths of an outcome that fits an inbox, and of one that goes to the overflow.
const SHORT: usize = 100;
const LONG: usize = 10_000;
const PARTNER: u32 = 0;
const OWN: u32 = 1;

/// A coordinator and a writer service, joined in one thread.
struct Rig {
    coordinator: Coordinator,
    link: Link,
    service: Service,
    peer: Peer,
    queries: u64,
}

impl Rig {
    fn new(store: &Store) -> Result<Self> {
        let coordinator = Coordinator::builder().threadless().build()?;
        let mut service = Service::builder().build(store)?;
        let (link, peer) = (coordinator.link("host")?, service.connect());
        Ok(Self {
            coordinator,
            link,
            service,
            peer,
            queries: 0,
        })
    }

    fn step(&mut self) -> Result<()> {
        let (mut down, mut up) = (Vec::new(), Vec::new());
        self.link.transmit(&mut down)?;
        self.service.receive(self.peer, &down)?;
        self.service.step()?;
        self.service.transmit(self.peer, &mut up)?;
        self.link.receive(&up)
    }

    fn step_until(&mut self, what: &str, mut is_done: impl FnMut() -> bool) {
        eventually(what, || {
            self.step().unwrap();
            is_done()
        });
    }

    /// Asks `worker` for an outcome of `len` bytes.
    fn dispatch(&mut self, worker: u32, len: usize) -> Result<Query> {
        self.queries += 1;
        let round = Round::new(self.coordinator.key(1, self.queries, 0));
        let round = round.place(StageId(0), self.link.host(), [worker]).queue();
        let mut plan = Plan::builder();
        plan.stage(&content(KEY, len))?;
        self.coordinator
            .dispatch(&plan.build()?, round, 2 * PATIENCE)
    }

    fn run(&mut self, len: usize, give_up: &dyn Fn() -> bool) -> Result<()> {
        let query = self.dispatch(PARTNER, len)?;
        let has_ended = || query.wait_done(Duration::ZERO).unwrap();
        self.step_until("the query ends", || has_ended() || give_up());
        if has_ended() {
            assert_eq!(query.wait()?.tasks[0].data, content(KEY, len));
        }
        Ok(())
    }

    /// Starts a task in this process's own inbox.
    fn start(&mut self, inbox: &mut Inbox) -> Result<(Query, Task)> {
        let (query, mut task) = (self.dispatch(OWN, LONG)?, None);
        self.step_until("the task arrives", || {
            task = inbox.try_next().unwrap();
            task.is_some()
        });
        Ok((query, task.unwrap()))
    }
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
        if let Err(error) = rig.run(lengths.next().unwrap(), is_done) {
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
    rig.run(SHORT, &|| false)?;
    rig.run(LONG, &|| false)?;
    let (query, task) = rig.start(&mut inbox)?;
    drop(query);
    rig.step_until("the task is told to stop", || task.should_stop());
    drop(rig);
    Ok(echo(task)?)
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
        let (mut inbox, mut rig) = (store.inbox(OWN)?, Rig::new(store)?);
        let (_query, task) = rig.start(&mut inbox)?;
        echo(task)?;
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
