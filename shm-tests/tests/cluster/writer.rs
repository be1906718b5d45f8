//! A writer's process, and the settings that a cluster's processes share.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use plancast::{Credentials, Deadline, Server, Service, Store};
use serde::{Deserialize, Serialize};
use shm_tests::{Child, Outcome};

/// Credentials, in a form that can be sent to a process.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Secrets {
    pub token: Option<String>,
    /// The path of a certificate and its key, without `.crt` and `.key`.
    pub identity: Option<PathBuf>,
    pub trust: Option<PathBuf>,
}

impl Secrets {
    pub fn token(token: &str) -> Self {
        Self {
            token: Some(token.into()),
            ..Self::default()
        }
    }

    pub fn load(&self) -> Credentials {
        let mut credentials = Credentials::new().allow_plaintext();
        if let Some(token) = &self.token {
            credentials = credentials.token(token.as_bytes()).unwrap();
        }
        if let Some(path) = &self.identity {
            let [chain, key] = ["crt", "key"].map(|kind| path.with_extension(kind));
            credentials = credentials.identity_files(chain, key).unwrap();
        }
        if let Some(path) = &self.trust {
            credentials = credentials.trust_file(path.with_extension("crt")).unwrap();
        }
        credentials
    }
}

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
pub enum Network {
    Loopback,
    Unix,
    /// The one writer has a network namespace of its own, with a cable to the caller's.
    Cable,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Setup {
    pub network: Network,
    pub writers: Secrets,
    pub coordinator: Secrets,
    pub workers: Secrets,
    pub peer_timeout: Duration,
    pub threadless: bool,
    /// On loopback, plans are otherwise sent as they are, and each straight from the coordinator.
    pub compresses: bool,
    pub relays: bool,
    pub lookahead: bool,
    pub max_plan: u64,
    pub max_overflow: u64,
    /// Where mailboxes go, instead of the scene's directory.
    pub disk: Option<PathBuf>,
    pub advertised: Option<String>,
}

impl Default for Setup {
    fn default() -> Self {
        let secrets = Secrets::token("the cluster's token");
        Self {
            network: Network::Loopback,
            writers: secrets.clone(),
            coordinator: secrets.clone(),
            workers: secrets,
            peer_timeout: Duration::from_secs(10),
            threadless: false,
            compresses: false,
            relays: false,
            lookahead: false,
            max_plan: 64 << 20,
            max_overflow: 64 << 20,
            disk: None,
            advertised: None,
        }
    }
}

impl Setup {
    pub fn unix() -> Self {
        Self {
            network: Network::Unix,
            ..Self::default()
        }
    }

    pub fn mailbox_root(&self, store: &Path) -> PathBuf {
        self.disk
            .clone()
            .unwrap_or_else(|| store.with_extension("mail"))
    }
}

/// A writer's state after its latest step.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Vitals {
    pub peers: usize,
    pub queries: usize,
    pub plans: usize,
    pub tasks: usize,
    pub plans_received: u64,
    pub plans_relayed: u64,
    pub bytes_received: u64,
    pub heap: usize,
    pub peak_heap: usize,
}

#[derive(Deserialize, Serialize)]
pub enum Order {
    Report,
    Drain,
    Stop,
}

pub fn serve(me: &Child) -> Outcome {
    let (setup, store, address): (Setup, PathBuf, String) = me.recv();
    let mut service = Service::builder().mailbox_dir(setup.mailbox_root(&store));
    if let Some(address) = &setup.advertised {
        service = service.advertise(address);
    }
    let mut server = Server::builder()
        .credentials(setup.writers.load())
        .peer_timeout(setup.peer_timeout)
        .bind(service.build(&Store::open(store)?)?, &address)?;
    me.send(&server.address());

    let handle = server.handle();
    let vitals = Mutex::new(Vitals::default());

    std::thread::scope(|scope| {
        scope.spawn(|| {
            loop {
                match me.recv() {
                    Order::Report => me.send(&*vitals.lock().unwrap()),
                    Order::Drain => handle.drain(),
                    Order::Stop => handle.stop(),
                }
            }
        });

        while server.step(Deadline::NEVER)? {
            let stats = server.service().stats();
            *vitals.lock().unwrap() = Vitals {
                peers: stats.peers,
                queries: stats.queries,
                plans: stats.plans,
                tasks: stats.tasks,
                plans_received: stats.plans_received,
                plans_relayed: stats.plans_relayed,
                bytes_received: stats.bytes_received,
                heap: crate::heap::live(),
                peak_heap: crate::heap::peak(),
            };
        }

        drop(server);

        // The scope would wait for ever for the thread that takes orders.
        std::process::exit(0)
    })
}
