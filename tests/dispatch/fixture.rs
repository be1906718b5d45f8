//! A host and its coordinators, with no transport between them but the test.

use std::time::Duration;

use std::path::PathBuf;

use plancast::{
    Coordinator, Deadline, Edge, Keep, Link, Peer, Plan, Query, Round, Service, StageId, Store,
    StoreOptions,
};

pub const LONG: Duration = Duration::from_secs(20);
pub const FIRST: StageId = StageId(0);

/// One host: a store, and a writer service on it.
pub struct Fixture {
    pub service: Service,
    pub store: Store,
    pub dir: tempfile::TempDir,
}

/// One coordinator's connection to the fixture's service.
pub struct Wire {
    pub coordinator: Coordinator,
    pub link: Link,
    pub peer: Peer,
}

impl Fixture {
    pub fn new(options: StoreOptions) -> Self {
        let dir = tempfile::tempdir_in("/dev/shm").unwrap();
        let store = options.create(dir.path().join("store")).unwrap();
        let service = Service::builder()
            .mailbox_dir(dir.path().join("mail"))
            .build(&store)
            .unwrap();
        Self {
            service,
            store,
            dir,
        }
    }

    pub fn small() -> Self {
        Self::new(Store::options().size(4 << 20))
    }

    /// The service's own directory, which has one for each query with mailboxes.
    pub fn spool(&self) -> PathBuf {
        let mut entries = self.dir.path().join("mail").read_dir().unwrap();
        entries.next().unwrap().unwrap().path()
    }

    pub fn connect(&mut self) -> Wire {
        let coordinator = Coordinator::builder().threadless().build().unwrap();
        Wire {
            link: coordinator.link("the host").unwrap(),
            peer: self.service.connect(),
            coordinator,
        }
    }

    /// One write each way, in pieces that end anywhere. Returns whether any byte moved.
    pub fn exchange_with(&mut self, wire: &Wire, tamper: impl FnOnce(&mut Vec<u8>)) -> bool {
        let mut to_service = Vec::new();
        let mut to_coordinator = Vec::new();
        wire.link.transmit(&mut to_service).unwrap();
        tamper(&mut to_service);
        for piece in to_service.chunks(4099) {
            self.service.receive(wire.peer, piece).unwrap();
        }

        while self.service.step().unwrap().is_zero() {}

        self.service
            .transmit(wire.peer, &mut to_coordinator)
            .unwrap();
        for piece in to_coordinator.chunks(7) {
            wire.link.receive(piece).unwrap();
        }
        to_service.len() + to_coordinator.len() != 0
    }

    pub fn exchange(&mut self, wire: &Wire) -> bool {
        self.exchange_with(wire, |_| {})
    }

    pub fn settle(&mut self, wire: &Wire) {
        while self.exchange(wire) {}
    }

    #[track_caller]
    pub fn assert_empty(&mut self, wire: &Wire) {
        self.settle(wire);
        let service = self.service.stats();
        let coordinator = wire.coordinator.stats();
        assert_eq!(
            (
                service.queries,
                service.plans,
                service.tasks,
                coordinator.queries,
                coordinator.plans
            ),
            (0, 0, 0, 0, 0)
        );
        assert_eq!(self.store.stat().unwrap().used_bytes, 0);

        self.store.check(LONG).unwrap();
    }
}

impl Wire {
    pub fn round(&self, query: u64) -> Round {
        Round::new(self.coordinator.key(1, query, 0))
    }

    pub fn dispatch(&self, plan: &Plan, round: Round) -> Query {
        self.coordinator
            .dispatch(plan, round, Deadline::NEVER)
            .unwrap()
    }

    pub fn for_one_reader(&self, plan: &Plan, query: u64) -> Query {
        self.dispatch(
            plan,
            self.round(query).readers(self.link.host(), Keep::claims(1)),
        )
    }
}

pub fn noise(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub fn chain(stages: u32, kind: Edge) -> Plan {
    let mut plan = Plan::builder();
    let ids: Vec<_> = (0..stages)
        .map(|n| plan.stage(&format!("stage {n}")).unwrap())
        .collect();
    for pair in ids.windows(2) {
        plan.edge(pair[0], pair[1], kind);
    }

    plan.build().unwrap()
}
