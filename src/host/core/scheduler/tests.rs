//! Several hosts' schedulers in a tight spot: small stores, many sessions, and the gangs of several
//! coordinators, whose messages arrive in any order that connections allow.
//!
//! Every query would run alone, so all must end. `PLANCAST_SEEDS` and `PLANCAST_SEED` are as for
//! the simulation, which covers the faults that are left out here.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;

use super::*;
use crate::host::core::Peer;
use crate::host::core::plans::{ContentKind, Declared};
use crate::simulation::machine::{FakeMachine, FakeRoom};
use crate::simulation::store::{EntryState, FakeInbox, FakeStore, InboxPhase};
use crate::store::Room;
use crate::wire::message::{Blob, Welcome};
use crate::worker::Success;
use crate::{Key, Payload, RoundView};

const WORKERS: u32 = 4;
/// The length of each content that a query can need. Its digest is its position here.
const CONTENTS: [u64; 6] = [100, 100, 2000, 5000, 5000, 9000];

#[derive(Debug)]
struct TestQuery {
    coordinator: u64,
    session: u64,
    contents: Vec<u8>,
    params_len: usize,
    /// Each task's host and takers.
    tasks: Vec<(usize, Takers)>,
    is_gang: bool,
    rank: Option<u64>,
    promised: BTreeSet<usize>,
    has_go: bool,
    started: BTreeSet<u32>,
    ended: usize,
}

impl TestQuery {
    fn hosts(&self) -> BTreeSet<usize> {
        self.tasks.iter().map(|(host, _)| *host).collect()
    }
}

/// A message between a coordinator and a host, about one query.
#[derive(Clone, Copy, Debug)]
enum Note {
    Open,
    Go,
    Yield,
    Release,
    SetAside,
    Recall,
}

struct TestHost {
    scheduler: Scheduler,
    cache: Cache<FakeRoom>,
    machine: FakeMachine,
    store: Rc<RefCell<FakeStore>>,
    arriving: Vec<Digest>,
    /// The query and the round of each worker's task.
    running: HashMap<u32, (usize, usize)>,
}

struct Cluster {
    rng: Rng,
    now: Instant,
    hosts: Vec<TestHost>,
    queries: Vec<TestQuery>,
    /// By coordinator, host, and whether it leads to the host.
    links: BTreeMap<(u64, usize, bool), VecDeque<(usize, Note)>>,
    /// The last query that each worker of each host has had from each session of each coordinator.
    last_started: HashMap<(usize, u32, u64, u64), usize>,
    /// How many of each host's workers, the last ones, never look at their inboxes.
    stopped: u32,
    recalls: usize,
    promotions: usize,
}

impl Cluster {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let max_entries = rng.choice([4, 5, 8, 100]).unwrap();
        let max_bytes = rng.choice([26_000, 34_000, 1 << 20]).unwrap();
        let new_host = |_| {
            let inbox = |id| FakeInbox {
                worker: Some(id),
                ..FakeInbox::default()
            };
            let store = Rc::new(RefCell::new(FakeStore {
                max_entries,
                max_bytes,
                inboxes: (0..WORKERS).map(inbox).collect(),
                ..FakeStore::default()
            }));
            TestHost {
                scheduler: Scheduler::default(),
                cache: Cache::new(),
                machine: FakeMachine::new(&store),
                store,
                arriving: Vec::new(),
                running: HashMap::new(),
            }
        };

        Self {
            now: Instant::now(),
            hosts: (0..rng.usize(1..=3)).map(new_host).collect(),
            queries: Vec::new(),
            links: BTreeMap::new(),
            last_started: HashMap::new(),
            stopped: rng.choice([0, 0, 0, 1, 2]).unwrap(),
            recalls: 0,
            promotions: 0,
            rng,
        }
    }

    /// `committer` is the coordinator, if any, that still believes that it is alone.
    fn dispatch(&mut self, coordinators: u64, sessions: u64, committer: Option<u64>) {
        let rng = &mut self.rng;
        let coordinator = rng.u64(..coordinators);
        let is_gang = rng.bool();
        let pool = Takers::Pool(Arc::new(HostPool {
            workers: (0..WORKERS).collect(),
            is_movable: false,
            whole: None,
        }));

        let mut tasks = Vec::new();
        for host in 0..self.hosts.len() {
            let mut workers = Vec::from_iter(0..WORKERS - self.stopped);
            rng.shuffle(&mut workers);
            let count =
                rng.usize(usize::from(tasks.is_empty())..=if is_gang { workers.len() } else { 9 });
            let is_pooled = rng.bool();
            for task in 0..count {
                let pinned = Takers::One(workers[task % workers.len()]);
                tasks.push((host, if is_pooled { pool.clone() } else { pinned }));
            }
        }

        let mut contents = Vec::from_iter(0..CONTENTS.len() as u8);
        rng.shuffle(&mut contents);
        contents.truncate(rng.choice([1, 1, 2, 3]).unwrap());

        // The coordinators' clocks disagree.
        let rank = self.queries.len() as u64 + 3 * coordinator;
        self.queries.push(TestQuery {
            coordinator,
            session: rng.u64(..sessions),
            contents,
            params_len: rng.choice([0, 0, 5000]).unwrap(),
            tasks,
            is_gang,
            rank: (is_gang && committer != Some(coordinator)).then_some(rank),
            promised: BTreeSet::new(),
            has_go: false,
            started: BTreeSet::new(),
            ended: 0,
        });
        self.tell_hosts(self.queries.len() - 1, Note::Open);
    }

    fn send(&mut self, number: usize, host: usize, is_to_host: bool, note: Note) {
        let link = (self.queries[number].coordinator, host, is_to_host);
        self.links
            .entry(link)
            .or_default()
            .push_back((number, note));
    }

    fn tell_hosts(&mut self, number: usize, note: Note) {
        for host in self.queries[number].hosts() {
            self.send(number, host, true, note);
        }
    }

    fn deliver_one(&mut self) {
        self.links.retain(|_, notes| !notes.is_empty());
        let Some(link) = self.rng.choice(self.links.keys().copied()) else {
            return;
        };
        let (number, note) = self.links.get_mut(&link).unwrap().pop_front().unwrap();
        let (coordinator, host, _) = link;
        let id = (Peer(coordinator), number as u64);
        let query = &mut self.queries[number];

        match note {
            Note::Open => self.open(number, host),
            Note::Go => self.turn(host, |scheduler, rs| scheduler.on_go(rs, id, 0).unwrap()),
            Note::Yield => self.turn(host, |scheduler, _| scheduler.on_yield(id, 0).unwrap()),
            Note::Release => {
                let contents = query.contents.clone();
                self.turn(host, |scheduler, rs| {
                    scheduler.remove_query(rs, id);
                    for content in contents {
                        rs.cache.remove_user([content; 32], id.0);
                    }
                });
            }
            Note::SetAside => {
                assert!(query.promised.insert(host) && !query.has_go);
                if query.promised == query.hosts() {
                    query.has_go = true;
                    self.tell_hosts(number, Note::Go);
                }
            }
            Note::Recall if query.has_go => {}
            Note::Recall => {
                assert!(query.promised.remove(&host));
                self.recalls += 1;
                self.send(number, host, true, Note::Yield);
            }
        }
    }

    fn open(&mut self, number: usize, host: usize) {
        let query = &self.queries[number];
        let id = (Peer(query.coordinator), number as u64);
        let terms = Terms {
            key: Key::new(query.session, id.1, 0),
            contents: query.contents.iter().map(|it| [*it; 32]).collect(),
            params: Blob::new(Payload {
                bytes: &vec![0; query.params_len],
                ..Payload::default()
            }),
            context: Blob::default(),
            broadcast_table: Bytes::new(),
            widths: Vec::new(),
            locations: Bytes::new(),
            origin: query.coordinator,
            queues: true,
            waits_for_room: true,
            absent_timeout: None,
            is_eager: false,
            may_resume: false,
        };

        let own = (0..).zip(&query.tasks).filter(|(_, (it, _))| *it == host);
        let tasks = Vec::from_iter(own.map(|(index, (_, takers))| HostTask {
            id: index,
            stage: 0,
            index,
            attempt: 0,
            params: None,
            inputs: Bytes::new(),
            lists: Box::default(),
            takers: takers.clone(),
        }));
        let gang = query.is_gang.then_some(Gang {
            number: 0,
            tasks: tasks.len() as u32,
            rank: query.rank,
        });
        let rules = Welcome {
            slots: WORKERS,
            max_plan: 1 << 20,
            ..Welcome::default()
        };

        self.turn(host, |scheduler, rs| {
            for digest in terms.contents.iter() {
                rs.cache.add_user(
                    id.0,
                    Declared {
                        id: 0,
                        digest: *digest,
                        len: CONTENTS[digest[0] as usize],
                        kind: ContentKind::Plan,
                    },
                );
            }
            scheduler.add_query(id, terms);
            scheduler.prefetch(rs, id);

            let backlog_bytes = 1000;
            let new = NewTasks {
                tasks,
                gang,
                backlog_bytes,
            };
            scheduler.add_tasks(rs, id, new, &rules).unwrap();
        });
    }

    /// Has a host do something, then start what it can, and acts on its events.
    fn turn(
        &mut self,
        host: usize,
        act: impl FnOnce(&mut Scheduler, &mut Resources<'_, FakeMachine>),
    ) {
        let state = &mut self.hosts[host];
        let rs = &mut Resources {
            store: &state.machine,
            cache: &mut state.cache,
            budget: &mut Budget::default(),
            now: self.now,
        };
        act(&mut state.scheduler, rs);
        state.scheduler.collect(rs);
        state.scheduler.advance(rs, true);
        self.promotions += usize::from(state.scheduler.admission.promoted().is_some());

        while let Some(((_, number), event)) = self.hosts[host].scheduler.take_event() {
            let number = number as usize;
            match event {
                Event::Wanted { digest, .. } => self.hosts[host].arriving.push(digest),
                Event::SetAside(_) => self.send(number, host, false, Note::SetAside),
                Event::Recall(_) => self.send(number, host, false, Note::Recall),
                Event::Ended { .. } => {
                    self.queries[number].ended += 1;
                    if self.queries[number].ended == self.queries[number].tasks.len() {
                        self.tell_hosts(number, Note::Release);
                    }
                }
                Event::Failed(error) => panic!("query {number} failed: {error}"),
                _ => {}
            }
        }
    }

    fn land_one(&mut self, host: usize) {
        self.rng.shuffle(&mut self.hosts[host].arriving);
        let Some(digest) = self.hosts[host].arriving.pop() else {
            return;
        };
        self.turn(host, |scheduler, rs| {
            let room = rs.cache.room(digest, false);
            let len = room.remaining();
            room.unfilled(len).unwrap();
            room.advance(len);
            rs.cache.publish(rs.store, digest).unwrap();
            scheduler.on_transfer_ended(rs, digest);
        });
    }

    /// Has a worker take its task or, if the rest of its gang has started, end it.
    fn run_worker(&mut self, host: usize, worker: u32) {
        if worker >= WORKERS - self.stopped {
            return;
        }
        let state = &mut self.hosts[host];
        let mut store = state.store.borrow_mut();
        let inbox = &mut store.inboxes[worker as usize];
        inbox.is_stalled = false;

        if let Some(&(number, round)) = state.running.get(&worker) {
            let query = &self.queries[number];
            if !query.is_gang || query.started.len() == query.tasks.len() {
                inbox.phase = InboxPhase::Done(Ending::Succeeded(Success::new(b"")).encode());
                state.running.remove(&worker);
                store.release(round);
            }
            return;
        }
        let InboxPhase::Assigned(round, position) = inbox.phase else {
            return;
        };
        assert!(inbox.is_woken);
        inbox.phase = InboxPhase::Running;

        let entry = store.entries.get_mut(&round.index).unwrap();
        assert!(entry.claims.remove(&position));
        entry.holders += 1;
        let task = RoundView(&entry.bytes).task(position).unwrap().index;
        let number = entry.key.of_round().parts().unwrap().2 as usize;
        state.running.insert(worker, (number, round.index));

        let query = &mut self.queries[number];
        let (placed, takers) = &query.tasks[task as usize];
        assert!(*placed == host && takers.ids().contains(&worker));
        assert!(query.started.insert(task), "a task ran twice");
        assert!(
            query.rank.is_none() || query.has_go,
            "a gang began before its Go"
        );
        for &content in &query.contents {
            let key = Key::from_digest([content; 32]);
            let mut entries = store.entries.values();
            assert!(entries.any(|it| it.key == key && it.state == EntryState::Live));
        }

        // A pool's task that has lost its worker finds the others further on or, if the rest of its
        // gang is running, goes before their tasks.
        let may_have_lost_worker = self.stopped != 0 || query.rank.is_some();
        if !(matches!(takers, Takers::Pool(_)) && may_have_lost_worker) {
            let lane = (host, worker, query.coordinator, query.session);
            let last = self.last_started.insert(lane, number);
            assert!(last <= Some(number), "a session's tasks ran out of order");
        }
    }

    fn is_done(&self) -> bool {
        self.hosts
            .iter()
            .all(|host| host.scheduler.queries.is_empty())
            && self.links.values().all(VecDeque::is_empty)
    }

    fn run(&mut self) {
        let coordinators = self.rng.u64(1..=3);
        let sessions = self.rng.choice([1, 2, 20]).unwrap();
        let count = self.rng.usize(2..40);

        // The first coordinator may believe for a while that it is alone.
        let alone_until = match coordinators {
            1 => count,
            _ => self.rng.usize(..count),
        };

        for step in 0..200_000 {
            if self.queries.len() == count && self.is_done() {
                return self.assert_empty();
            }
            let host = self.rng.usize(..self.hosts.len());
            match self.rng.u8(..16) {
                0..=1 if self.queries.len() < count => {
                    let committer = (self.queries.len() < alone_until).then_some(0);
                    self.dispatch(coordinators, sessions, committer);
                }
                0..=5 => self.deliver_one(),
                6 => self.land_one(host),
                7..=8 => self.turn(host, |scheduler, rs| scheduler.poll(rs.store)),
                _ => {
                    let worker = self.rng.u32(..WORKERS);
                    self.run_worker(host, worker);
                }
            }

            // Only a worker that is stopped takes a whole tick to look at its inbox.
            if step % 400 == 0 {
                for host in 0..self.hosts.len() {
                    for worker in (0..WORKERS).chain(0..WORKERS) {
                        self.run_worker(host, worker);
                    }
                }
                self.now += Duration::from_millis(100);
                for host in 0..self.hosts.len() {
                    self.turn(host, |scheduler, rs| scheduler.tick(rs));
                }
            }
        }

        panic!("the cluster hangs:\n{}", self.describe());
    }

    fn describe(&self) -> String {
        let mut lines = Vec::new();
        for TestHost {
            scheduler,
            store,
            running,
            ..
        } in &self.hosts
        {
            let store = store.borrow();
            let entries = Vec::from_iter(store.entries.values().map(|it| (it.len, it.holders)));
            lines.push(format!(
                "{entries:?} of {} and {}; running {running:?}",
                store.max_entries, store.max_bytes
            ));
            lines.push(format!("{:?}", scheduler.admission));

            for id in 1..=scheduler.sets.last_id() {
                lines.extend(scheduler.sets.get(id).map(|set| {
                    let query = &self.queries[set.query.1 as usize];
                    let takers = set.tasks().iter().map(|task| task.takers.ids());
                    let tasks = Vec::from_iter(set.task_states().map(|(_, it)| it).zip(takers));
                    format!(
                        "  {id}: query {} of {:?}, {:?} {:?} {:?} {tasks:?}",
                        set.query.1,
                        set.session,
                        query.contents,
                        set.gang.map(|it| it.state),
                        set.state()
                    )
                }));
            }
        }
        lines.join("\n")
    }

    fn assert_empty(&self) {
        for TestHost {
            scheduler, store, ..
        } in &self.hosts
        {
            assert_eq!((scheduler.task_count(), scheduler.backlog_bytes()), (0, 0));
            assert!(!scheduler.needs_polling());
            assert!(
                store
                    .borrow()
                    .entries
                    .values()
                    .all(|entry| entry.key.is_digest())
            );
        }
    }
}

#[test]
fn sessions_and_gangs_share_workers_and_room_without_deadlock() {
    let number_in = |name| Some(std::env::var(name).ok()?.parse::<u64>().unwrap());
    let only = number_in("PLANCAST_SEED");
    let seeds = only.map_or(0..number_in("PLANCAST_SEEDS").unwrap_or(200), |it| {
        it..it + 1
    });

    let (mut recalls, mut promotions) = (0, 0);
    for seed in seeds {
        let run = || {
            let mut cluster = Cluster::new(seed);
            cluster.run();
            (cluster.recalls, cluster.promotions)
        };
        let Ok(counts) = std::panic::catch_unwind(run) else {
            panic!("run it again with PLANCAST_SEED={seed}");
        };
        recalls += counts.0;
        promotions += counts.1;
    }
    assert!(only.is_some() || recalls != 0 && promotions != 0);
}
