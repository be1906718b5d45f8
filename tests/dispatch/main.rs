//! The protocol's two state machines, joined by hand so that a test decides which bytes move when.
//! Real processes and sockets are in `shm-tests`.
#![cfg(feature = "dispatch")]

mod crowds;
mod hosts;
mod limits;
mod progress;
mod releases;
mod replanning;

use std::time::Duration;

use plancast::{
    Coordinator, Deadline, Edge, ErrorKind, Failure, Keep, Link, Peer, Plan, Query, Round, Service,
    StageId, Store, StoreOptions,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

const LONG: Duration = Duration::from_secs(20);
const FIRST: StageId = StageId(0);

struct Bench {
    service: Service,
    store: Store,
    dir: tempfile::TempDir,
}

/// One coordinator's connection to the bench's service.
struct Wire {
    coordinator: Coordinator,
    link: Link,
    peer: Peer,
}

impl Bench {
    fn new(options: StoreOptions) -> Self {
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

    fn small() -> Self {
        Self::new(Store::options().size(4 << 20))
    }

    fn connect(&mut self) -> Wire {
        let coordinator = Coordinator::builder().threadless().build().unwrap();
        Wire {
            link: coordinator.link("the host").unwrap(),
            peer: self.service.connect(),
            coordinator,
        }
    }

    /// One write each way, in pieces that end anywhere. Returns whether any byte moved.
    fn exchange_with(&mut self, wire: &Wire, tamper: impl FnOnce(&mut Vec<u8>)) -> bool {
        let (mut down, mut up) = (Vec::new(), Vec::new());
        wire.link.transmit(&mut down).unwrap();
        tamper(&mut down);
        down.chunks(4099)
            .for_each(|piece| self.service.receive(wire.peer, piece).unwrap());
        while self.service.step().unwrap().is_zero() {}
        self.service.transmit(wire.peer, &mut up).unwrap();
        up.chunks(7)
            .for_each(|piece| wire.link.receive(piece).unwrap());
        down.len() + up.len() != 0
    }

    fn exchange(&mut self, wire: &Wire) -> bool {
        self.exchange_with(wire, |_| {})
    }

    fn settle(&mut self, wire: &Wire) {
        while self.exchange(wire) {}
    }

    #[track_caller]
    fn assert_empty(&mut self, wire: &Wire) {
        self.settle(wire);
        let (ours, theirs) = (self.service.stats(), wire.coordinator.stats());
        assert_eq!(
            (
                ours.queries,
                ours.plans,
                ours.tasks,
                theirs.queries,
                theirs.plans
            ),
            (0, 0, 0, 0, 0)
        );
        assert_eq!(self.store.stat().unwrap().used_bytes, 0);
        self.store.check(LONG).unwrap();
    }
}

impl Wire {
    fn round(&self, query: u64) -> Round {
        Round::new(self.coordinator.key(1, query, 0))
    }

    fn dispatch(&self, plan: &Plan, round: Round) -> Query {
        self.coordinator
            .dispatch(plan, round, Deadline::NEVER)
            .unwrap()
    }

    fn for_one_reader(&self, plan: &Plan, query: u64) -> Query {
        self.dispatch(
            plan,
            self.round(query).readers(self.link.host(), Keep::claims(1)),
        )
    }
}

fn noise(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn chain(stages: u32, kind: Edge) -> Plan {
    let mut plan = Plan::builder();
    let ids: Vec<_> = (0..stages)
        .map(|n| plan.stage(&format!("stage {n}")).unwrap())
        .collect();
    ids.windows(2)
        .for_each(|pair| plan.edge(pair[0], pair[1], kind));
    plan.build().unwrap()
}

#[test]
fn plans_of_every_size_arrive_whole_and_go_with_their_last_reader() {
    let mut bench = Bench::small();
    let wire = bench.connect();
    let cases = [
        Vec::new(),
        noise(100, 1),
        noise(65_536 - 112, 2),
        noise(300_000, 3),
        vec![7; 9_000_000],
    ];
    for (query, bytes) in (0..).zip(cases) {
        let query = wire.for_one_reader(&Plan::new(&bytes).unwrap(), query);
        let key = query.key();
        bench.settle(&wire);
        query.wait().unwrap();
        bench.settle(&wire);
        assert!(
            bench
                .store
                .reader()
                .unwrap()
                .wait(key, LONG)
                .unwrap()
                .bytes()
                .unwrap()
                == bytes
        );
        assert_eq!(bench.store.stat().unwrap().used_bytes, 0);
    }
    let stats = wire.coordinator.stats();
    assert!(
        stats.plan_transfers == 5 && stats.bytes_sent < 1_000_000,
        "{stats:?}"
    );
}

#[test]
fn a_small_plan_overtakes_a_huge_one() {
    let mut bench = Bench::small();
    let wire = bench.connect();
    let huge = wire.for_one_reader(&Plan::new(&noise(8 << 20, 1)).unwrap(), 1);
    (0..3).for_each(|_| assert!(bench.exchange(&wire)));
    let small = wire.for_one_reader(&Plan::new("small").unwrap(), 2);
    assert!(bench.exchange(&wire));
    assert!(small.wait_done(Duration::ZERO).unwrap() && !huge.wait_done(Duration::ZERO).unwrap());

    drop((small, huge));
    bench.assert_empty(&wire);
    assert!(
        wire.coordinator.stats().bytes_sent < 2 << 20,
        "the cancelled plan was still sent"
    );
}

#[test]
fn two_coordinators_sending_one_plan_merge_and_either_may_leave() {
    for first_leaves in [false, true] {
        let mut bench = Bench::small();
        let (first, second, bytes) = (bench.connect(), bench.connect(), noise(2 << 20, 1));
        let early = first.for_one_reader(&Plan::new(&bytes).unwrap(), 1);
        (0..3).for_each(|_| assert!(bench.exchange(&first)));
        let late = second.for_one_reader(&Plan::new(&bytes).unwrap(), 1);
        bench.settle(&second);
        if first_leaves {
            early.cancel("enough");
        }
        bench.settle(&first);
        bench.settle(&second);
        assert!(
            bench
                .store
                .reader()
                .unwrap()
                .wait(late.key(), LONG)
                .unwrap()
                .bytes()
                .unwrap()
                == bytes
        );
        assert_eq!(bench.service.stats().plans_received, 1);
        assert_eq!(
            second.coordinator.stats().plan_transfers,
            u64::from(first_leaves)
        );
    }
}

#[test]
fn a_corrupt_plan_fails_only_its_own_query() {
    let mut bench = Bench::small();
    let wire = bench.connect();
    let bad = wire.for_one_reader(&Plan::new("this one is altered").unwrap(), 1);
    let good = wire.for_one_reader(&Plan::new("this one is not").unwrap(), 2);
    bench.exchange_with(&wire, |bytes| {
        let at = bytes
            .windows(7)
            .position(|window| window == b"altered")
            .unwrap();
        bytes[at] ^= 1;
    });
    let error = bad.wait().unwrap_err();
    assert_eq!(
        (error.kind(), error.host()),
        (ErrorKind::Damaged, Some("the host"))
    );
    assert_eq!(
        bench
            .store
            .reader()
            .unwrap()
            .wait(good.key(), LONG)
            .unwrap()
            .bytes()
            .unwrap(),
        b"this one is not"
    );
    good.wait().unwrap();
    bench.assert_empty(&wire);
}

#[test]
fn an_evicted_prepared_plan_is_sent_again() {
    let mut bench = Bench::small();
    let wire = bench.connect();
    let plans = [1, 2].map(|seed| Plan::new(&noise(2 << 20, seed)).unwrap());
    for (query, (which, transfers)) in (0..).zip([(0, 1), (0, 1), (1, 2), (1, 2), (0, 3)]) {
        let query = wire.for_one_reader(&plans[which], query);
        bench.settle(&wire);
        let view = bench
            .store
            .reader()
            .unwrap()
            .wait(query.key(), LONG)
            .unwrap();
        assert!(view.bytes().unwrap() == plans[which].view().common().unwrap().bytes());
        query.wait().unwrap();
        assert_eq!(wire.coordinator.stats().plan_transfers, transfers);
    }
    drop(plans);
    bench.assert_empty(&wire);
}

#[test]
fn a_duplicate_key_leaves_the_first_round_alone() {
    let mut bench = Bench::small();
    let wire = bench.connect();
    let first = wire.for_one_reader(&Plan::new("first").unwrap(), 1);
    let second = wire.for_one_reader(&Plan::new("second").unwrap(), 1);
    bench.settle(&wire);
    assert_eq!(second.wait().unwrap_err().kind(), ErrorKind::AlreadyExists);
    assert_eq!(
        bench
            .store
            .reader()
            .unwrap()
            .wait(first.key(), LONG)
            .unwrap()
            .bytes()
            .unwrap(),
        b"first"
    );
}

#[test]
fn a_real_cause_replaces_the_consequence_that_came_before_it() {
    let mut bench = Bench::small();
    let wire = bench.connect();
    let mut inboxes = [0, 1, 2].map(|id| bench.store.inbox(id).unwrap());
    let query = wire.dispatch(
        &chain(1, Edge::Streaming),
        wire.round(1).place(FIRST, wire.link.host(), 0..3),
    );
    bench.settle(&wire);
    let [a, b, c] = inboxes.each_mut().map(|inbox| inbox.next(LONG).unwrap());
    a.fail(Failure::new(1, "my peer hung up").consequence())
        .unwrap();
    b.fail(Failure::new(22012, "division by zero").with_data(&[9; 5000]))
        .unwrap();
    bench.settle(&wire);

    let error = query.wait().unwrap_err();
    assert_eq!(
        error
            .failure()
            .map(|failure| (failure.code(), failure.data())),
        Some((22012, &[9; 5000][..]))
    );
    assert!(
        c.should_stop()
            && c.check()
                .unwrap_err()
                .to_string()
                .contains("division by zero")
    );
    drop(c);
    bench.assert_empty(&wire);
}

#[test]
fn a_staged_round_hands_mailboxes_from_group_to_group_and_ends_in_the_coordinator() {
    let mut bench = Bench::small();
    let (wire, stages) = (bench.connect(), [0, 1, 2].map(StageId));
    let (host, mut inbox) = (wire.link.host(), bench.store.inbox(5).unwrap());
    let round = wire
        .round(1)
        .place(stages[0], host, [5])
        .place(stages[1], host, [5])
        .place_in_coordinator(stages[2]);
    let query = wire.dispatch(
        &chain(3, Edge::Materialized),
        round.staged().params("p").task_params(stages[1], 0, "mine"),
    );
    for step in 0..2 {
        assert_eq!(
            query.next_local(Duration::ZERO).unwrap_err().kind(),
            ErrorKind::TimedOut
        );
        bench.settle(&wire);
        let task = inbox.next(LONG).unwrap();
        assert_eq!(
            (task.stage_id(), task.params().unwrap().bytes()),
            (stages[step], &b"p"[..])
        );
        if step == 1 {
            assert_eq!(task.task_params().unwrap().bytes(), b"mine");
            let mut batches = task.inputs(stages[0]).unwrap()[0].open_local().unwrap();
            assert_eq!(batches.next_batch().unwrap(), Some(&b"stage 0"[..]));
            assert_eq!(batches.next_batch().unwrap(), None);
        }
        let mut output = task.output(stages[step + 1]).unwrap();
        output.write(0, task.payload().unwrap().bytes()).unwrap();
        output.commit().unwrap();
        task.succeed(&[step as u8]).unwrap();
    }
    bench.settle(&wire);
    let local = query.next_local(LONG).unwrap().unwrap();
    assert_eq!(local.inputs(stages[1]).unwrap().len(), 1);
    local.succeed(&[2]).unwrap();

    let outcomes = query.wait().unwrap();
    assert_eq!(
        Vec::from_iter(outcomes.tasks.iter().map(|task| task.data[0])),
        [0, 1, 2]
    );
    assert_eq!(
        (
            outcomes.groups.len(),
            wire.coordinator.stats().plan_transfers
        ),
        (3, 1)
    );
    bench.assert_empty(&wire);
    let own = bench
        .dir
        .path()
        .join("mail")
        .read_dir()
        .unwrap()
        .next()
        .unwrap()
        .unwrap();
    assert!(
        own.path()
            .read_dir()
            .unwrap()
            .all(|file| !file.unwrap().path().is_dir())
    );
}

#[test]
fn a_task_is_never_queued_behind_one_that_it_streams_to() {
    let wire = Bench::small().connect();
    let host = wire.link.host();
    let round = || {
        wire.round(1)
            .queue()
            .place(FIRST, host, [4])
            .place(StageId(1), host, [4])
    };
    let error = wire
        .coordinator
        .dispatch(&chain(2, Edge::Streaming), round(), LONG)
        .unwrap_err();
    assert!(
        error
            .to_string()
            .contains("worker 4 has a task of stage 0 and one of stage 1"),
        "{error}"
    );
    assert!(
        wire.coordinator
            .dispatch(&chain(2, Edge::Materialized), round().staged(), LONG)
            .is_ok()
    );
}

#[test]
fn successes_ring_the_writer_only_when_their_group_can_end() {
    let mut bench = Bench::small();
    let wire = bench.connect();
    let mut inboxes = Vec::from_iter((0..40).map(|id| bench.store.inbox(id).unwrap()));
    let query = wire.dispatch(
        &chain(1, Edge::Streaming),
        wire.round(1).place(FIRST, wire.link.host(), 0..40),
    );
    bench.settle(&wire);
    for (done, inbox) in (1..).zip(&mut inboxes) {
        inbox.next(LONG).unwrap().succeed(&[]).unwrap();
        let bell = PollFd::new(bench.service.doorbell(), PollFlags::IN);
        assert_eq!(
            poll(&mut [bell], Some(&Timespec::default())).unwrap() == 1,
            done == 40
        );
    }
    bench.settle(&wire);
    assert_eq!(query.wait().unwrap().tasks.len(), 40);
}

#[cfg(feature = "net")]
#[test]
fn a_server_takes_a_links_query_through_its_service() {
    let mut bench = Bench::small();
    let (wire, socket) = (bench.connect(), bench.dir.path().join("socket"));
    let mut server = plancast::Server::builder()
        .bind(bench.service, socket.to_str().unwrap())
        .unwrap();
    let mut inbox = bench.store.inbox(0).unwrap();
    let round = wire.round(1).place(FIRST, wire.link.host(), [0]);
    let query = wire.dispatch(&chain(1, Edge::Streaming), round);

    let (mut down, mut up) = (Vec::new(), Vec::new());
    assert!(wire.link.has_output());
    while wire.link.transmit(&mut down).unwrap() != 0 {}
    assert!(!wire.link.has_output());
    server.service_mut().receive(wire.peer, &down).unwrap();
    assert_eq!(server.patience(), Duration::ZERO);
    assert!(server.step(LONG).unwrap());
    assert!(
        server.service_mut().has_output(wire.peer),
        "it has its greeting to send"
    );
    // On a busy machine, a step can have become due by the time that it is asked for.
    let can_wait = (0..100).any(|_| {
        server.step(Duration::ZERO).unwrap();
        server.service_mut().has_output(wire.peer) && server.patience() != Duration::ZERO
    });
    assert!(can_wait, "looking at the service is no reason to spin");
    let is_readable = |server: &plancast::Server| {
        poll(
            &mut [PollFd::new(server, PollFlags::IN)],
            Some(&Timespec::default()),
        ) == Ok(1)
    };
    assert!(!is_readable(&server));
    inbox.next(LONG).unwrap().succeed(b"rows").unwrap();
    assert!(is_readable(&server));
    assert!(server.step(Duration::ZERO).unwrap());
    while server.service_mut().transmit(wire.peer, &mut up).unwrap() != 0 {}
    wire.link.receive(&up).unwrap();
    assert!(query.wait_done(Duration::ZERO).unwrap());
    assert_eq!(query.wait().unwrap().tasks[0].data, b"rows");
}
