//! A writer service whose every step a scenario takes itself.

use std::time::Duration;

use plancast::{
    Coordinator, Inbox, Link, Outcomes, Peer, Plan, Query, Result, Round, Service, StageId, Store,
    Task,
};
use shm_tests::{KEY, PATIENCE, content, eventually};

/// The most that one step carries to the service.
const STEP_BYTES: usize = 256 << 10;

/// A coordinator and a writer service, joined in one thread.
pub struct Rig {
    coordinator: Coordinator,
    link: Link,
    service: Service,
    peer: Peer,
    queries: u64,
}

impl Rig {
    pub fn new(store: &Store) -> Result<Self> {
        let coordinator = Coordinator::builder().threadless().build()?;
        let mut service = Service::builder().build(store)?;
        Ok(Self {
            link: coordinator.link("host")?,
            peer: service.connect(),
            coordinator,
            service,
            queries: 0,
        })
    }

    fn step(&mut self) -> Result<()> {
        let mut down = Vec::new();
        while down.len() < STEP_BYTES && self.link.transmit(&mut down)? != 0 {}
        self.service.receive(self.peer, &down)?;
        self.service.step()?;

        let mut up = Vec::new();
        self.service.transmit(self.peer, &mut up)?;
        self.link.receive(&up)
    }

    pub fn step_until(&mut self, what: &str, mut is_done: impl FnMut() -> bool) {
        eventually(what, || {
            self.step().unwrap();
            is_done()
        });
    }

    /// Gives `worker` the only stage of a new plan. That is the `stage_len` bytes of [`KEY`].
    pub fn dispatch(&mut self, worker: u32, stage_len: usize, common_len: usize) -> Result<Query> {
        let mut plan = Plan::builder();
        plan.common(&content(KEY, common_len))?;
        plan.stage(&content(KEY, stage_len))?;
        self.start(&plan.build()?, worker)
    }

    /// Gives `worker` a task with a new broadcast of `len` bytes, which goes with the query.
    #[cfg(crash_points)]
    pub fn broadcast(&mut self, worker: u32, len: usize) -> Result<Query> {
        let mut plan = Plan::builder();
        let stage = plan.stage("")?;
        plan.broadcast(stage, &self.coordinator.broadcast(&content(KEY, len))?);
        self.start(&plan.build()?, worker)
    }

    fn start(&mut self, plan: &Plan, worker: u32) -> Result<Query> {
        self.queries += 1;
        let round = Round::new(self.coordinator.key(1, self.queries, 0));
        let round = round.place(StageId(0), self.link.host(), [worker]).queue();
        self.coordinator.dispatch(plan, round, 2 * PATIENCE)
    }

    /// Steps until this process's own inbox has a task.
    pub fn await_task(&mut self, inbox: &mut Inbox) -> Task {
        let mut task = None;
        self.step_until("the task arrives", || {
            task = inbox.try_next().unwrap();
            task.is_some()
        });
        task.unwrap()
    }

    /// Steps until `query` has ended.
    pub fn finish(&mut self, query: Query) -> Result<Outcomes> {
        self.step_until("the query ends", || {
            query.wait_done(Duration::ZERO).unwrap()
        });
        query.wait()
    }
}
