//! The writer's side of the protocol, one promise at a time, over the simulation's store.

use std::cell::RefCell;
use std::rc::Rc;

use bytes::Bytes;
use prost::Message as _;

use super::*;
use crate::simulation::machine::{FakeWriter, new_writer};
use crate::simulation::store::{FakeInbox, FakeStore, InboxPhase};
use crate::wire::Outbox;
use crate::wire::chunk::Chunk;
use crate::wire::frame::{FrameReader, Unblocked};
use crate::wire::message::{
    Cancel, Common, Discard, Gang, GangName, Hello, Mailboxes, Message, Open, Pool, Stop, StopMode,
    Task, Tasks, WireKey, Withdraw,
};
use crate::worker::{Ending, Success};
use crate::{ErrorKind, Key, Result, RoundView};

const PLAN: &[u8] = b"a plan";
const LIMIT: usize = 1 << 20;

/// A writer with workers 0 to 2, who do nothing unless they are told to.
struct Rig {
    writer: FakeWriter,
    store: Rc<RefCell<FakeStore>>,
    now: Instant,
}

fn key(query: u64) -> Key {
    Key::new(7, query, 0)
}

/// The `Open` of a query that queues, and declares this many tasks.
fn open(query: u64, tasks: u64, adjust: impl FnOnce(&mut Common)) -> Body {
    let mut common = Common {
        key: WireKey::new(key(query)).unwrap(),
        digest: Bytes::copy_from_slice(blake3::hash(PLAN).as_bytes()),
        plan_len: PLAN.len() as u64,
        queue: true,
        ..Common::default()
    };
    adjust(&mut common);
    Body::Open(Open {
        query,
        common: Some(Box::new(common)),
        tasks,
        ticket: query,
        plan_follows: true,
        wants_answer: true,
        ..Open::default()
    })
}

/// Tasks for the pool of all workers. Each has its id as its index.
fn tasks(query: u64, ids: std::ops::Range<u32>, adjust: impl FnOnce(&mut Tasks)) -> Body {
    let task = |index| Task {
        index,
        pool: Some(0),
        ..Task::default()
    };
    let mut tasks = Tasks {
        query,
        first: ids.start,
        tasks: ids.map(task).collect(),
        pools: vec![Pool {
            workers: vec![0, 1, 2],
            is_movable: false,
        }],
        ..Tasks::default()
    };
    adjust(&mut tasks);
    Body::Tasks(tasks)
}

/// The error in the first of these that has one.
fn error_in(heard: Vec<Body>) -> Option<Error> {
    heard.into_iter().find_map(|body| match body {
        Body::Refused(trouble) | Body::Failed(trouble) => Some(trouble.problem.into()),
        _ => None,
    })
}

fn kind_in(heard: Vec<Body>) -> Option<ErrorKind> {
    error_in(heard).map(|error| error.kind())
}

impl Rig {
    fn new() -> Self {
        let inbox = |id| FakeInbox {
            worker: (id < 3).then_some(id),
            ..FakeInbox::default()
        };
        let store = Rc::new(RefCell::new(FakeStore {
            max_entries: 100,
            max_bytes: 32 << 20,
            inboxes: (0..64).map(inbox).collect(),
            ..FakeStore::default()
        }));
        let now = Instant::now();
        Self {
            writer: Self::writer_of(&store, now),
            store,
            now,
        }
    }

    fn writer_of(store: &Rc<RefCell<FakeStore>>, now: Instant) -> FakeWriter {
        let options = Options {
            name: "db5".into(),
            backlog_limit: LIMIT,
            ..Options::default()
        };
        new_writer(store, options, now)
    }

    fn connect(&mut self) -> (Peer, Welcome) {
        let peer = self.writer.connect();
        match self.say(peer, [Body::Hello(Hello::new())]).pop() {
            Some(Body::Welcome(welcome)) => (peer, welcome),
            _ => panic!("no welcome"),
        }
    }

    /// Sends these in one piece, with the plan after each `Open`.
    fn send(&mut self, peer: Peer, bodies: impl IntoIterator<Item = Body>) -> Result<()> {
        let mut outbox = Outbox::default();
        for body in bodies {
            let is_open = matches!(body, Body::Open(_));
            outbox.send(body);
            if is_open {
                outbox.send_chunk(0, &Chunk::new(0, Bytes::from_static(PLAN), None));
            }
        }
        let mut bytes = Vec::new();
        while outbox.write_to(&mut bytes)? != 0 {}
        self.writer
            .read_from(peer, &mut Unblocked(&bytes), self.now)
    }

    fn say(&mut self, peer: Peer, bodies: impl IntoIterator<Item = Body>) -> Vec<Body> {
        self.send(peer, bodies).unwrap();
        self.hear(peer)
    }

    fn hear(&mut self, peer: Peer) -> Vec<Body> {
        while self.writer.step(self.now).is_zero() {}
        let mut bytes = Vec::new();
        while self.writer.connections.transmit(peer, &mut bytes).unwrap() != 0 {}

        let (mut reader, mut source) = (FrameReader::default(), Unblocked(&bytes));
        let next = || {
            let header = reader.header(&mut source).unwrap()?;
            reader.message(&mut source, header.len).unwrap()?.body
        };
        std::iter::from_fn(next).collect()
    }

    fn tick(&mut self) {
        self.now += TICK;
        self.writer.step(self.now);
    }

    /// Has a worker look at its inbox, and take the task there. Returns that task's index.
    fn take(&mut self, worker: usize) -> Option<u32> {
        let mut store = self.store.borrow_mut();
        store.inboxes[worker].is_stalled = false;
        let InboxPhase::Assigned(round, position) = store.inboxes[worker].phase else {
            return None;
        };
        store.inboxes[worker].phase = InboxPhase::Running;

        let entry = store.entries.get_mut(&round.index).unwrap();
        assert!(entry.claims.remove(&position));
        Some(RoundView(&entry.bytes).task(position).unwrap().index)
    }

    fn succeed(&mut self, worker: usize) {
        let record = Ending::Succeeded(Success::new(b"")).encode();
        self.store.borrow_mut().inboxes[worker].phase = InboxPhase::Done(record);
        self.writer.step(self.now);
    }

    fn free_workers(&mut self, peer: Peer) -> Vec<u32> {
        match self.say(peer, [Body::AskWorkers(1)]).pop() {
            Some(Body::Workers(workers)) => workers.free,
            _ => panic!("no answer"),
        }
    }
}

#[test]
fn a_coordinator_hears_when_it_ceases_to_be_alone_and_when_it_is_again() {
    let mut rig = Rig::new();
    let (first, welcome) = rig.connect();
    assert!(welcome.is_alone);

    let puller = rig.writer.connect();
    let is_puller = true;
    rig.say(
        puller,
        [Body::Hello(Hello {
            is_puller,
            ..Hello::new()
        })],
    );
    assert!(rig.hear(first).is_empty());

    let (second, welcome) = rig.connect();
    assert!(!welcome.is_alone && matches!(rig.hear(first)[..], [Body::Alone(false)]));
    rig.writer.disconnect(first, "it is gone", rig.now);
    assert!(matches!(rig.hear(second)[..], [Body::Alone(true)]));
}

#[test]
fn a_writer_of_another_name_runs_nothing() {
    let mut rig = Rig::new();
    let (peer, _) = rig.connect();
    let sent = [
        Body::ExpectName("db6".into()),
        open(1, 1, |_| ()),
        tasks(1, 0..1, |_| ()),
    ];

    assert_eq!(
        rig.send(peer, sent).unwrap_err().kind(),
        ErrorKind::Unreachable
    );
    assert!(matches!(rig.hear(peer)[..], [Body::Refuse(_)]));
    assert_eq!(rig.take(0), None);
}

#[test]
fn only_tasks_that_no_worker_has_taken_are_given_back() {
    let mut rig = Rig::new();
    let (peer, _) = rig.connect();
    rig.say(peer, [open(1, 6, |_| ()), tasks(1, 0..6, |_| ())]);
    assert_eq!(rig.take(0), Some(0));

    let tasks = vec![4, 0, 1, 99];
    match &rig.say(peer, [Body::Withdraw(Withdraw { query: 1, tasks })])[..] {
        [Body::Withdrawn(withdrawn)] => assert_eq!(withdrawn.tasks, [1, 4]),
        _ => panic!("no answer"),
    }

    assert_eq!([rig.take(1), rig.take(2)], [Some(3), Some(2)]);
    rig.succeed(0);
    rig.succeed(1);
    assert_eq!([rig.take(0), rig.take(1)], [Some(5), None]);
}

#[test]
fn a_success_waits_for_the_rest_of_its_message_until_it_is_hurried() {
    let mut rig = Rig::new();
    let (peer, _) = rig.connect();
    rig.say(peer, [open(1, 3, |_| ()), tasks(1, 0..3, |_| ())]);
    rig.take(0);
    rig.succeed(0);
    assert!(rig.hear(peer).is_empty());

    assert!(matches!(
        rig.say(peer, [Body::Hurry(1)])[..],
        [Body::Ended(_)]
    ));
    assert_eq!(rig.store.borrow().quorum, 1);
    rig.take(1);
    rig.succeed(1);
    assert!(matches!(rig.hear(peer)[..], [Body::Ended(_)]));
}

#[test]
fn the_tasks_of_a_pool_across_hosts_share_rounds_though_they_come_one_at_a_time() {
    let mut rig = Rig::new();
    let (peer, _) = rig.connect();
    let movable = |query, id| tasks(query, id..id + 1, |it| it.pools[0].is_movable = true);
    rig.say(peer, [open(1, 30, |_| ()), open(2, 30, |_| ())]);
    for id in 0..30 {
        rig.say(peer, [movable(1, id), movable(2, id)]);
    }

    let mut ran = 0;
    for worker in (0..3).cycle().take(100) {
        if rig.take(worker).is_some() {
            rig.succeed(worker);
            ran += 1;
        }
    }

    // The plan, a round for each task that found a worker free, and one for the rest of each query.
    assert_eq!((ran, rig.store.borrow().last_index), (60, 1 + 3 + 2));
}

#[test]
fn a_retry_waits_for_another_worker_unless_there_is_none() {
    let mut rig = Rig::new();
    let (peer, _) = rig.connect();
    let retry = tasks(1, 3..4, |it| it.tasks[0].avoid = vec![0]);
    rig.say(
        peer,
        [
            open(1, 9, |_| ()),
            tasks(1, 0..3, |_| ()),
            retry,
            tasks(1, 4..5, |_| ()),
        ],
    );
    for worker in 0..3 {
        rig.take(worker);
    }

    // The retry does not keep the worker that it avoids from the task behind it.
    rig.succeed(0);
    assert_eq!(rig.take(0), Some(4));
    rig.succeed(0);
    rig.tick();
    assert_eq!(rig.take(0), None);

    for worker in 1..3 {
        rig.store.borrow_mut().inboxes[worker].worker = None;
    }
    rig.tick();
    assert_eq!(rig.take(0), Some(3));
}

#[test]
fn a_stopped_worker_costs_its_pool_one_wait_and_is_not_free_until_it_stirs() {
    let mut rig = Rig::new();
    let (peer, _) = rig.connect();
    rig.say(peer, [open(1, 1, |_| ()), tasks(1, 0..1, |_| ())]);
    rig.tick();
    assert_eq!(rig.take(1), Some(0));
    rig.succeed(1);
    assert_eq!(rig.free_workers(peer), [1, 2]);

    rig.say(peer, [open(2, 1, |_| ()), tasks(2, 0..1, |_| ())]);
    assert_eq!(rig.take(1), Some(0));

    assert_eq!(rig.take(0), None);
    assert_eq!(rig.free_workers(peer), [0, 2]);
}

#[test]
fn workers_that_look_only_now_and_then_still_get_their_task() {
    let mut rig = Rig::new();
    let (peer, _) = rig.connect();
    rig.say(peer, [open(1, 1, |_| ()), tasks(1, 0..1, |_| ())]);

    // Each looks every six ticks, and there is always another that has looked since it was stalled.
    let is_taken = (0..60).any(|round| {
        rig.tick();
        rig.tick();
        rig.take((round + 2) % 3).is_some()
    });
    assert!(is_taken);
}

#[test]
fn a_worker_of_an_older_release_is_refused_by_name() {
    for queue in [true, false] {
        let mut rig = Rig::new();
        rig.store.borrow_mut().inboxes[0].is_old = true;
        let (peer, _) = rig.connect();
        let pinned = tasks(1, 0..1, |it| {
            (it.pools, it.tasks[0].pool) = (Vec::new(), None)
        });

        let error = error_in(rig.say(peer, [open(1, 1, |it| it.queue = queue), pinned])).unwrap();
        assert_eq!(
            (error.kind(), error.worker()),
            (ErrorKind::WrongVersion, Some(0))
        );
        assert_eq!(rig.take(0), None);
    }
}

#[test]
fn the_most_tasks_that_the_welcome_allows_are_taken_and_one_more_is_refused_at_once() {
    let mut rig = Rig::new();
    let (peer, welcome) = rig.connect();
    let most = welcome.max_tasks;
    assert_eq!(most as usize, 2 * LIMIT / 384);
    assert_eq!(
        kind_in(rig.say(peer, [open(1, most + 1, |_| ())])),
        Some(ErrorKind::TooLarge)
    );

    assert_eq!(kind_in(rig.say(peer, [open(2, most, |_| ())])), None);
    for first in (0..most as u32).step_by(1000) {
        let ids = first..(first + 1000).min(most as u32);
        assert_eq!(kind_in(rig.say(peer, [tasks(2, ids, |_| ())])), None);
    }
    assert_eq!(rig.writer.stats().tasks, most as usize);
}

#[test]
fn a_newcomer_is_refused_for_what_an_open_query_has_declared_and_that_for_nobody() {
    let mut rig = Rig::new();
    let (peer, _) = rig.connect();
    rig.say(peer, [open(1, 1000, |_| ())]);

    // This fits to the byte, if each query's `Open` is as long as the first's.
    let own = rig.writer.stats().backlog_bytes - 1000 * 384;
    let second = |spare: usize| {
        let Body::Open(mut open) = open(2, 1000, |_| ()) else {
            unreachable!();
        };
        open.task_bytes = 1 << 18;
        let field_len = Message::from(Body::Open(open.clone())).encoded_len()
            - Message::from(self::open(2, 1000, |_| ())).encoded_len();
        open.task_bytes = (LIMIT - 2 * own - field_len - 2000 * 384 + 1 - spare) as u64;
        [Body::Open(open)]
    };
    assert_eq!(kind_in(rig.say(peer, second(0))), Some(ErrorKind::Busy));
    assert_eq!(kind_in(rig.say(peer, second(1))), None);
    assert_eq!(rig.writer.stats().backlog_bytes, LIMIT);

    // Inputs cannot be declared, and take the writer far past its limit.
    let with_inputs = |it: &mut Tasks| it.tasks[0].inputs = vec![0; LIMIT].into();
    for query in [2, 1] {
        for first in [0, 500] {
            assert_eq!(
                kind_in(rig.say(peer, [tasks(query, first..first + 500, with_inputs)])),
                None
            );
        }
    }
    let heard = rig.say(peer, [tasks(1, 1000..1001, |_| ())]);
    assert_eq!(kind_in(heard), Some(ErrorKind::TooLarge));
}

#[test]
fn the_inputs_of_many_queries_are_bounded_together_and_a_modest_one_goes_on() {
    let mut rig = Rig::new();
    let (peer, _) = rig.connect();
    rig.say(peer, (0..20).map(|query| open(query, 100, |_| ())));

    let mut refused = Vec::new();
    for id in 0..15 {
        for query in 1..20 {
            let inputs = vec![0; LIMIT / 8].into();
            let sent = tasks(query, id..id + 1, |it| it.tasks[0].inputs = inputs);
            refused.extend(kind_in(rig.say(peer, [sent])));
        }
    }
    assert_eq!(refused, [ErrorKind::Busy; 19]);
    assert!((4 * LIMIT..6 * LIMIT).contains(&rig.writer.stats().backlog_bytes));

    for ids in [0..50, 50..100] {
        assert_eq!(kind_in(rig.say(peer, [tasks(0, ids, |_| ())])), None);
    }
}

#[test]
fn a_ranked_gang_counts_on_a_silent_worker_only_if_its_pool_has_no_other() {
    for width in [2, 3] {
        let mut rig = Rig::new();
        let (peer, _) = rig.connect();
        let gang = Some(Gang {
            number: 0,
            tasks: width,
            rank: Some(1),
        });
        rig.say(
            peer,
            [open(1, 3, |_| ()), tasks(1, 0..width, |it| it.gang = gang)],
        );
        let is_promised = |rig: &mut Rig| {
            assert_eq!([rig.take(1), rig.take(2)], [None, None]);
            rig.hear(peer)
                .iter()
                .any(|it| matches!(it, Body::SetAside(_)))
        };

        // Worker 0 never looks.
        assert!(!is_promised(&mut rig));
        rig.tick();
        assert!(is_promised(&mut rig));

        let (query, number) = (1, 0);
        rig.say(peer, [Body::Go(GangName { query, number })]);
        let taken = [0, 1, 2].map(|worker| rig.take(worker).is_some());
        assert_eq!(taken, [width == 3, true, true]);
    }
}

#[test]
fn a_drain_is_announced_and_lasts_while_an_output_is_kept() {
    let mut rig = Rig::new();
    let (peer, _) = rig.connect();
    let mailboxes = Mailboxes {
        kept: vec![0, 1],
        ..Mailboxes::default()
    };
    let mut release = Stop {
        query: 1,
        ..Stop::default()
    };
    release.set_mode(StopMode::Release);
    rig.say(
        peer,
        [
            open(1, 0, |it| it.mailboxes = Some(mailboxes)),
            Body::Stop(release),
        ],
    );

    rig.writer.drain();
    rig.writer.drain();
    assert!(matches!(rig.hear(peer)[..], [Body::Draining(())]));
    assert!(
        error_in(rig.say(peer, [open(2, 1, |_| ())]))
            .unwrap()
            .is_draining()
    );
    assert!(rig.connect().1.is_draining);

    for (outputs, is_drained) in [(vec![0, 0], false), (Vec::new(), true)] {
        let (ticket, from, to) = (1, 0, 1);
        rig.say(
            peer,
            [Body::Discard(Discard {
                ticket,
                from,
                to,
                outputs,
            })],
        );
        assert_eq!(rig.writer.is_drained(), is_drained);
    }
}

#[test]
fn a_query_that_may_resume_does_so_after_any_loss_but_not_after_a_cancel() {
    let run = |rig: &mut Rig, may_resume| {
        let (peer, _) = rig.connect();
        let sent = [
            open(1, 1, |it| it.may_resume = may_resume),
            tasks(1, 0..1, |_| ()),
        ];
        (peer, kind_in(rig.say(peer, sent)))
    };
    let cut: fn(&mut Rig, Peer) = |rig, peer| rig.writer.disconnect(peer, "it was cut", rig.now);
    let unnoticed_cut: fn(&mut Rig, Peer) = |_, _| ();
    let restart: fn(&mut Rig, Peer) = |rig, _| {
        rig.writer = Rig::writer_of(&rig.store, rig.now);
        rig.store.borrow_mut().reap_writer();
    };

    for lose in [cut, unnoticed_cut, restart] {
        for may_resume in [true, false] {
            let mut rig = Rig::new();
            let (peer, _) = run(&mut rig, may_resume);
            lose(&mut rig, peer);

            let (peer, refusal) = run(&mut rig, may_resume);
            assert_eq!(refusal.is_none(), may_resume);
            if may_resume {
                assert_eq!([rig.take(0), rig.take(1)], [Some(0), None]);
                let key = WireKey::new(key(1)).unwrap();
                let reason = "the client went away".into();
                rig.say(peer, [Body::CancelKey(Cancel { key, reason })]);
                assert_eq!(run(&mut rig, true).1, Some(ErrorKind::Cancelled));
            }
        }
    }
}
