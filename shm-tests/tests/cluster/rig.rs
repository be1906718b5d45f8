//! A cluster: a store, a writer's process and workers' processes for each host, and a coordinator in
//! the calling process. When it is dropped, nothing may be left on any of them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use plancast::{Coordinator, Host, Key, Outcomes, Plan, Query, Round, StageId, Store};
use shm_tests::{Body, Namespace, PATIENCE, Process, Scene, eventually, small_store};

use crate::script::Step::Hold;
use crate::script::{FIRST, Worker, plan, work};
use crate::writer::{Network, Order, Setup, Vitals, serve};

/// For a deadline that is meant to pass.
pub const BRIEFLY: Duration = Duration::from_millis(50);
/// The arena of each store is a little smaller than this.
pub const MIB: usize = 1 << 20;

/// One host.
pub struct Site {
    pub host: Host,
    pub address: String,
    pub writer: Process,
    pub workers: Vec<Process>,
    pub store: Store,
    mailbox_root: PathBuf,
}

/// Indexing it gives a [`Site`].
pub struct Cluster {
    pub coordinator: Coordinator,
    pub sites: Vec<Site>,
    pub setup: Setup,
    pub scene: Scene,
    /// Relaxed: it orders nothing.
    last_query: AtomicU64,
}

impl Cluster {
    /// Hosts on loopback, with this many workers each.
    pub fn new(workers: &[u32]) -> Self {
        Self::with(Setup::default(), workers)
    }

    pub fn with(setup: Setup, workers: &[u32]) -> Self {
        let scene = Scene::empty();
        let coordinator = coordinator(&setup);

        let mut sites = Vec::new();
        for (number, &count) in workers.iter().enumerate() {
            let options = small_store()
                .max_plan(setup.max_plan)
                .max_overflow(setup.max_overflow);
            let store = scene.add_store(&format!("host{number}"), options);
            let (writer, address) = start_writer(&scene, &setup, &store);
            let host = coordinator.host(&address).unwrap();

            let mut workers = Vec::new();
            for id in 0..count {
                workers.push(start_worker(&scene, &setup, &store, id));
            }

            sites.push(Site {
                host,
                workers,
                mailbox_root: setup.mailbox_root(store.path()),
                address,
                writer,
                store,
            });
        }

        Self {
            coordinator,
            sites,
            setup,
            scene,
            last_query: 0.into(),
        }
    }

    /// A key in session 1 that has not been used.
    pub fn key(&self) -> Key {
        let query = self.last_query.fetch_add(1, Relaxed) + 1;
        self.coordinator.key(1, query, 0)
    }

    pub fn round(&self) -> Round {
        Round::new(self.key())
    }

    /// The first stage on every worker.
    pub fn everywhere(&self) -> Round {
        self.spread(self.round(), FIRST)
    }

    /// Places `stage` on every worker.
    pub fn spread(&self, mut round: Round, stage: StageId) -> Round {
        for site in &self.sites {
            round = round.place(stage, site.host, 0..site.workers.len() as u32);
        }
        round
    }

    /// The first stage on one worker.
    pub fn on(&self, site: usize, worker: u32) -> Round {
        self.round().place(FIRST, self[site].host, [worker])
    }

    /// Staged, with each stage on worker 0 of the site at its position.
    pub fn relay(&self, sites: &[usize]) -> Round {
        let mut round = self.round().staged();
        for (stage, &site) in (0..).zip(sites) {
            round = round.place(StageId(stage), self[site].host, [0]);
        }
        round
    }

    #[track_caller]
    pub fn start(&self, plan: &Plan, round: Round) -> Query {
        self.coordinator.dispatch(plan, round, PATIENCE).unwrap()
    }

    /// Dispatches, and returns what each task returned.
    #[track_caller]
    pub fn run(&self, plan: &Plan, round: Round) -> Vec<String> {
        returned(self.start(plan, round).wait().unwrap())
    }

    /// Has every worker `Hold`.
    #[track_caller]
    pub fn hold(&self) -> Query {
        let query = self.start(&plan(&[Hold]), self.everywhere());
        for worker in self.workers() {
            worker.started();
        }
        query
    }

    pub fn workers(&self) -> impl Iterator<Item = &Process> {
        self.sites.iter().flat_map(|site| &site.workers)
    }

    pub fn transfers(&self) -> u64 {
        self.coordinator.stats().plan_transfers
    }

    pub fn start_worker(&self, site: usize, id: u32) -> Process {
        start_worker(&self.scene, &self.setup, &self[site].store, id)
    }

    /// Gives a site a writer with settings of its own, at a new address.
    pub fn replace_writer(&mut self, site: usize, setup: &Setup) {
        let site = &mut self.sites[site];
        site.writer.kill();
        (site.writer, site.address) = start_writer(&self.scene, setup, &site.store);
        site.host = self.coordinator.host(&site.address).unwrap();
    }

    /// Replaces a writer that has ended. Only a Unix socket is sure to be free for it again.
    pub fn restart_writer(&mut self, site: usize) {
        assert!(self.setup.network == Network::Unix);
        self.sites[site].writer = start_writer(&self.scene, &self.setup, &self[site].store).0;
    }
}

impl std::ops::Index<usize> for Cluster {
    type Output = Site;

    fn index(&self, site: usize) -> &Site {
        &self.sites[site]
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // A second panic would abort, and hide the first.
        if std::thread::panicking() {
            return;
        }

        eventually("the coordinator's tables are empty", || {
            if self.setup.threadless {
                self.coordinator.step(Duration::ZERO).unwrap();
            }
            let stats = self.coordinator.stats();
            (stats.queries, stats.plans) == (0, 0)
        });

        // A writer that has ended can neither report nor clean up.
        for site in &self.sites {
            if site.writer.status().is_none() {
                site.empties();
            }
        }
    }
}

impl Site {
    pub fn vitals(&self) -> Vitals {
        self.writer.send(&Order::Report);
        self.writer.recv()
    }

    pub fn used_bytes(&self) -> u64 {
        self.store.stat().unwrap().used_bytes
    }

    /// Waits until the writer's tables, the store and the mailbox directory are empty.
    #[track_caller]
    pub fn empties(&self) {
        eventually("the writer's tables are empty", || {
            matches!(
                self.vitals(),
                Vitals {
                    queries: 0,
                    plans: 0,
                    tasks: 0,
                    ..
                }
            )
        });
        eventually("the store is empty", || {
            self.store.stat().unwrap().entries.is_empty()
        });
        eventually("the mailboxes are gone", || {
            paths_at_depth(&self.mailbox_root, 2).is_empty()
        });
    }

    /// The mailbox files, committed or not.
    pub fn files(&self) -> Vec<PathBuf> {
        paths_at_depth(&self.mailbox_root, 3)
    }

    /// The directories of the queries that have mailboxes.
    pub fn query_dirs(&self) -> Vec<PathBuf> {
        paths_at_depth(&self.mailbox_root, 2)
    }
}

/// What lies exactly `depth` levels below `dir`.
fn paths_at_depth(dir: &Path, depth: u32) -> Vec<PathBuf> {
    if depth == 0 {
        return vec![dir.into()];
    }

    let entries = dir.read_dir().into_iter().flatten().flatten();
    entries
        .flat_map(|entry| paths_at_depth(&entry.path(), depth - 1))
        .collect()
}

pub fn coordinator(setup: &Setup) -> Coordinator {
    let mut builder = Coordinator::builder()
        .credentials(setup.coordinator.load())
        .peer_timeout(setup.peer_timeout);
    if setup.threadless {
        builder = builder.threadless();
    }
    if setup.compresses {
        builder = builder.always_compress();
    }
    if setup.relays {
        builder = builder.relay(plancast::Relay::Always);
    }
    builder.build().unwrap()
}

/// Runs an empty task on worker 0 at `address`.
pub fn probe(coordinator: &Coordinator, address: &str) -> plancast::Result<Outcomes> {
    let round = Round::new(coordinator.key(9, fastrand::u64(..), 0));
    let round = round.place(FIRST, coordinator.host(address)?, [0]).queue();
    coordinator.dispatch(&plan(&[]), round, PATIENCE)?.wait()
}

pub fn returned(outcomes: Outcomes) -> Vec<String> {
    outcomes
        .tasks
        .iter()
        .map(|task| String::from_utf8_lossy(&task.data).into())
        .collect()
}

fn start_writer(scene: &Scene, setup: &Setup, store: &Store) -> (Process, String) {
    let namespaces = match setup.network {
        Network::Cable => vec![Namespace::Net],
        Network::Loopback | Network::Unix => Vec::new(),
    };
    let writer = scene.spawn_in(&namespaces, serve);

    let address = match setup.network {
        Network::Loopback => "127.0.0.1:0".into(),
        Network::Unix => store.path().with_extension("sock").display().to_string(),
        Network::Cable => {
            let near = std::process::id();
            let far = writer.pid();
            ip(
                near,
                &format!("link add name cable type veth peer name cable netns {far}"),
            );

            for (pid, address) in [(near, "192.0.2.1/24"), (far, "192.0.2.2/24")] {
                ip(pid, &format!("address add {address} dev cable"));
                ip(pid, "link set cable up");
            }

            // It can then be given the advertised address too.
            if setup.advertised.is_some() {
                writer.send(&(setup, store.path(), "0.0.0.0:7000"));
                writer.recv::<String>();
                return (writer, "192.0.2.2:7000".into());
            }
            "192.0.2.2:0".into()
        }
    };

    // The answer has the port that the writer was given.
    writer.send(&(setup, store.path(), address));
    let address = writer.recv();
    (writer, address)
}

fn start_worker(scene: &Scene, setup: &Setup, store: &Store, id: u32) -> Process {
    let worker = scene.spawn(work).with(&(setup, store.path(), id));
    assert_eq!(worker.recv::<String>(), "ready");
    worker
}

/// Runs `ip` in the network namespace of a process.
pub fn ip(pid: u32, arguments: &str) {
    let mut command = Command::new("nsenter");
    command
        .args(["--net", "--target", &pid.to_string(), "ip"])
        .args(arguments.split(' '));

    let status = command.status().expect("nsenter and ip are needed");
    assert!(status.success(), "ip {arguments}");
}

/// Runs a whole scenario in a process of its own: for namespaces, or to count its memory or threads.
#[track_caller]
pub fn alone(namespaces: &[Namespace], scenario: Body) {
    let process = Scene::empty().spawn_in(namespaces, scenario);
    // Each wait inside it has its own limit.
    while process.status().is_none() {
        std::thread::sleep(Duration::from_millis(10));
    }
    process.join();
}

pub fn is_long_run() -> bool {
    std::env::var_os("PLANCAST_LONG_TESTS").is_some_and(|on| on == "1")
}

/// How many sockets a process has open.
pub fn sockets(process: &Process) -> usize {
    let files = std::fs::read_dir(format!("/proc/{}/fd", process.pid()))
        .unwrap()
        .flatten();
    let targets = files.filter_map(|file| file.path().read_link().ok());
    targets
        .filter(|target| target.to_string_lossy().starts_with("socket:"))
        .count()
}
