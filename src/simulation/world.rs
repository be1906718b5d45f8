//! The cluster, and the loop that moves its time from one event to the next.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::task::Waker;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::actions::Action;
use super::job::SimulatedJob;
use super::judge::{Coverage, Judge, Spec};
use super::machine::{FakeWriter, new_writer};
use super::network::{Arrival, End, Network};
use super::rows::Row;
use super::store::{FakeInbox, FakeStore, InboxPhase};
use super::workers::Worker;
use crate::coordinator::{Compression, Dispatcher, QueryId, Route, Settings};
use crate::host::core::Options;
use crate::{Host, Relay};

/// The same for every host of a world.
#[derive(Clone, Copy, Debug)]
pub(super) struct Hardware {
    pub(super) hosts: usize,
    pub(super) slots: usize,
    pub(super) entries: usize,
    pub(super) bytes: u64,
    pub(super) backlog_limit: usize,
    pub(super) relay: Relay,
}

pub(super) struct SimulatedHost {
    pub(super) store: Rc<RefCell<FakeStore>>,
    /// `None` while it is down.
    pub(super) writer: Option<FakeWriter>,
    pub(super) step_at: Instant,
    /// It is stopped until then, and what arrives meanwhile waits.
    pub(super) paused_until: Option<Instant>,
    pub(super) unread: Vec<(End, Arrival)>,
    /// It cannot reach other writers, and is not told so.
    pub(super) is_firewalled: bool,
    pub(super) is_draining: bool,
    /// Its tasks take this many times as long as their queries say.
    pub(super) slowness: u32,
}

pub(super) struct SimulatedCoordinator {
    pub(super) dispatcher: Dispatcher,
    pub(super) origin: u64,
    pub(super) hosts: Vec<Host>,
    /// Its open queries, by their positions among the judge's records.
    pub(super) queries: BTreeMap<usize, QueryId>,
    pub(super) woken: (Sender<usize>, Receiver<usize>),
}

pub(super) struct World {
    pub(super) rng: Rng,
    pub(super) now: Instant,
    pub(super) hardware: Hardware,
    pub(super) hosts: Vec<SimulatedHost>,
    pub(super) coordinators: Vec<SimulatedCoordinator>,
    pub(super) workers: Vec<Worker>,
    pub(super) network: Network,
    pub(super) judge: Judge,
    pub(super) jobs: Vec<SimulatedJob>,
    /// The rows of each partition of each file, by the number of the run that wrote it.
    pub(super) files: BTreeMap<u64, Vec<Vec<Row>>>,
    script: BTreeMap<(Instant, u64), Action>,
    last_serial: u64,
}

impl World {
    /// Its writers are up, and it has no workers yet.
    pub(super) fn new(rng: Rng, hardware: Hardware, coordinators: usize) -> Self {
        let now = Instant::now();
        let mut world = Self {
            rng,
            now,
            hardware,
            hosts: Vec::new(),
            coordinators: Vec::new(),
            workers: Vec::new(),
            network: Network::default(),
            judge: Judge::default(),
            jobs: Vec::new(),
            files: BTreeMap::new(),
            script: BTreeMap::new(),
            last_serial: 0,
        };

        for host in 0..hardware.hosts {
            let store = FakeStore {
                max_entries: hardware.entries,
                max_bytes: hardware.bytes,
                inboxes: (0..hardware.slots).map(|_| FakeInbox::default()).collect(),
                ..FakeStore::default()
            };
            world.hosts.push(SimulatedHost {
                store: Rc::new(RefCell::new(store)),
                writer: None,
                step_at: now,
                paused_until: None,
                unread: Vec::new(),
                is_firewalled: false,
                is_draining: false,
                slowness: 1,
            });
            world.network.latencies.push(Duration::from_micros(100));
            world.start_writer(host);
        }
        for _ in 0..coordinators {
            let coordinator = world.new_coordinator();
            world.coordinators.push(coordinator);
        }
        world
    }

    fn address_of(host: usize) -> SocketAddr {
        SocketAddr::new(Ipv4Addr::new(192, 0, 2, host as u8).into(), 1)
    }

    pub(super) fn host_at(address: &str) -> usize {
        match address.parse::<SocketAddr>().unwrap().ip() {
            IpAddr::V4(ip) => ip.octets()[3].into(),
            IpAddr::V6(_) => unreachable!("every address is one of `address_of`"),
        }
    }

    pub(super) fn new_coordinator(&mut self) -> SimulatedCoordinator {
        let settings = Settings {
            origin: self.rng.u64(1..),
            secret: [self.rng.u64(..), self.rng.u64(..)],
            // No two clocks agree.
            born: Duration::from_millis(self.rng.u64(..20)),
            compression: Compression::OnSlowLinks,
            relay: self.hardware.relay,
            peer_timeout: std::time::Duration::ZERO,
            ticks_unasked: false,
        };
        let mut dispatcher = Dispatcher::new(settings, Waker::noop().clone(), self.now);

        let mut hosts = Vec::new();
        for address in (0..self.hardware.hosts).map(Self::address_of) {
            let host = dispatcher.add_host(&address.to_string());
            let route = Route {
                resolved: Some(address),
                ..Route::default()
            };
            dispatcher.set_route(host, route);
            hosts.push(host);
        }

        SimulatedCoordinator {
            dispatcher,
            origin: settings.origin,
            hosts,
            queries: BTreeMap::new(),
            woken: channel(),
        }
    }

    pub(super) fn start_writer(&mut self, host: usize) {
        let options = Options {
            instance: self.rng.u64(..),
            backlog_limit: self.hardware.backlog_limit,
            can_dial: true,
            ..Options::default()
        };
        let state = &mut self.hosts[host];
        state.writer = Some(new_writer(&state.store, options, self.now));
    }

    /// Kills a writer, and has it restarted a little later.
    pub(super) fn stop_writer(&mut self, host: usize) {
        let state = &mut self.hosts[host];
        let Some(writer) = state.writer.take() else {
            return;
        };
        if writer.stats().plans_relayed != 0 {
            self.judge.coverage.note("relayed");
        }
        drop(writer);
        self.judge.has_lost_files = true;

        state.store.borrow_mut().reap_writer();
        state.is_draining = false;
        state.unread.clear();
        for end in self.network.ends() {
            if end.is_writer_of(host) {
                self.network.close(end, &mut self.rng, self.now);
            }
        }

        let delay = Duration::from_millis(self.rng.u64(1..20));
        self.after(delay, Action::StartWriter(host));
    }

    pub(super) fn after(&mut self, delay: Duration, action: Action) {
        self.last_serial += 1;
        self.script
            .insert((self.now + delay, self.last_serial), action);
    }

    /// Runs until the script and every query have ended, and checks that nothing is left behind.
    pub(super) fn run_to_end(mut self) -> Coverage {
        self.run_queries();

        // The judge's plans are the last, and their drop must end every lease.
        for host in &self.hosts {
            self.judge.check_causes(&host.store.borrow().verdicts);
        }
        let running = |world: &Self| {
            world
                .workers
                .iter()
                .any(|it| world.worker_due(it).is_some())
        };
        self.run_for(Duration::from_millis(100));
        assert!(!running(&self), "a task outlived its query");
        self.judge.records.clear();
        self.jobs.clear();
        for number in 0..self.coordinators.len() {
            self.flush_coordinator(number);
        }
        self.run_for(Duration::from_millis(100));

        self.assert_empty();
        self.judge.coverage
    }

    pub(super) fn run_queries(&mut self) {
        let limit = self.now + 10 * Spec::LONG;
        while !self.script.is_empty() || self.coordinators.iter().any(|it| !it.queries.is_empty()) {
            self.step(limit);
            assert!(self.now < limit, "the cluster hangs");
        }
    }

    pub(super) fn run_for(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.now < end {
            self.step(end);
        }
    }

    fn assert_empty(&mut self) {
        for coordinator in &self.coordinators {
            let stats = coordinator.dispatcher.stats();
            assert_eq!((stats.queries, stats.plans), (0, 0));
        }

        for host in &self.hosts {
            let stats = host.writer.as_ref().expect("it is back").stats();
            let held = (stats.queries, stats.plans, stats.tasks, stats.backlog_bytes);
            assert_eq!(held, (0, 0, 0, 0), "a writer has not let go of everything");

            let store = host.store.borrow();
            assert!(
                store.entries.is_empty(),
                "entries leaked: {:?}",
                store.entries.keys()
            );
            assert!(
                store.directories.is_empty(),
                "mailboxes leaked: {:?}",
                store.directories
            );
            assert!(
                store
                    .inboxes
                    .iter()
                    .all(|it| matches!(it.phase, InboxPhase::Idle))
            );

            for (has_happened, what) in [
                (stats.plans_relayed != 0, "relayed"),
                (store.most_entries == store.max_entries, "full store"),
            ] {
                if has_happened {
                    self.judge.coverage.note(what);
                }
            }
        }
    }

    /// Moves the time to the next event, but not past `limit`, and deals with that event.
    fn step(&mut self, limit: Instant) {
        enum Due {
            Network,
            Script,
            Writer(usize),
            Coordinator(usize),
            Worker(usize),
        }

        let mut next = (limit, None);
        let mut consider = |at: Option<Instant>, due| {
            if let Some(at) = at.filter(|at| *at < next.0) {
                next = (at, Some(due));
            }
        };
        for (number, coordinator) in self.coordinators.iter().enumerate() {
            consider(
                coordinator.dispatcher.next_timer(),
                Due::Coordinator(number),
            );
        }
        consider(self.network.next_at(), Due::Network);
        consider(self.script.keys().next().map(|(at, _)| *at), Due::Script);
        for host in 0..self.hosts.len() {
            consider(self.writer_due(host), Due::Writer(host));
        }
        for (number, worker) in self.workers.iter().enumerate() {
            consider(self.worker_due(worker), Due::Worker(number));
        }

        self.now = self.now.max(next.0);
        match next.1 {
            None => {}
            Some(Due::Network) => {
                let (end, arrival) = self.network.take_due(self.now).unwrap();
                self.deliver(end, arrival);
            }
            Some(Due::Script) => {
                let (_, action) = self.script.pop_first().unwrap();
                self.perform(action);
            }
            Some(Due::Writer(host)) => self.step_writer(host),
            Some(Due::Coordinator(number)) => self.flush_coordinator(number),
            Some(Due::Worker(number)) => self.run_worker(number),
        }
    }

    fn writer_due(&self, host: usize) -> Option<Instant> {
        let state = &self.hosts[host];
        let is_due = state.writer.as_ref()?.is_step_due() || state.store.borrow().is_ringing;
        state
            .paused_until
            .or(Some(if is_due { self.now } else { state.step_at }))
    }
}
