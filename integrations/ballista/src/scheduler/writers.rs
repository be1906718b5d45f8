//! Which writer serves an executor, whether it is worth waiting for, and leases on it.

use std::collections::HashMap;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use ballista_core::serde::scheduler::ExecutorMetadata;
use log::{info, warn};
use parking_lot::Mutex;
use plancast::{
    Coordinator, Deadline, Error, ErrorKind, Host, Keep, Key, Plan, Query, Result, Round,
};
use tokio::sync::OnceCell;

use super::LauncherBuilder;

/// How often a writer that has failed is tried again, while there are tasks for its host.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Writers {
    coordinator: Coordinator,
    port: Option<u16>,
    configured: HashMap<String, String>,
    publish_timeout: Duration,
    /// By address.
    known: Mutex<HashMap<String, Arc<Writer>>>,
}

impl Writers {
    pub async fn new(options: LauncherBuilder) -> Result<Self> {
        // The plans are compressed already.
        let coordinator = Coordinator::builder()
            .no_compression()
            .credentials(options.credentials);
        let writers = Self {
            coordinator: coordinator.build()?,
            port: options.writer_port,
            configured: options.writers,
            publish_timeout: options.publish_timeout,
            known: Mutex::default(),
        };

        // Reports a malformed address or missing credentials now, not at the first task. Nothing
        // connects, and a name that does not resolve yet may do so later.
        let any_host = writers
            .port
            .map(|port| format!("{}:{port}", Ipv4Addr::LOCALHOST));
        for address in writers.configured.values().cloned().chain(any_host) {
            match writers.at(address).host().await {
                Err(error) if error.kind() == ErrorKind::InvalidInput => return Err(error),
                _ => {}
            }
        }
        Ok(writers)
    }

    /// The executor's writer, unless it has none or that one is out of order.
    pub fn serving(&self, executor: &ExecutorMetadata) -> Option<Arc<Writer>> {
        let names = [
            &executor.id,
            &join(&executor.host, executor.port),
            &executor.host,
        ];
        let address = match names.into_iter().find_map(|name| self.configured.get(name)) {
            Some(address) => address.clone(),
            None => join(&executor.host, self.port?),
        };

        let writer = self.at(address);
        if writer.check_health() {
            Some(writer)
        } else {
            None
        }
    }

    pub fn bytes_sent(&self) -> u64 {
        self.coordinator.stats().bytes_sent
    }

    fn at(&self, address: String) -> Arc<Writer> {
        let new = |address: &String| {
            Arc::new(Writer {
                address: address.clone(),
                host: OnceCell::new(),
                coordinator: self.coordinator.clone(),
                timeout: self.publish_timeout,
                health: Mutex::new(Health::Working),
            })
        };
        self.known
            .lock()
            .entry(address)
            .or_insert_with_key(new)
            .clone()
    }
}

/// A plan whose views give `bytes`.
pub(super) fn opaque_plan(bytes: &[u8]) -> Result<Plan> {
    let mut plan = Plan::builder();
    plan.common(bytes)?;
    plan.build()
}

/// Keeps slow work off the async threads, which also serve the executors' heartbeats.
pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.map_err(|error| Error::new(ErrorKind::Failed, error.to_string()))?
}

fn join(host: &str, port: u16) -> String {
    match host.parse::<Ipv6Addr>() {
        Ok(ip) => SocketAddr::from((ip, port)).to_string(),
        Err(_) => format!("{host}:{port}"),
    }
}

pub(super) struct Writer {
    pub address: String,
    host: OnceCell<Host>,
    coordinator: Coordinator,
    timeout: Duration,
    health: Mutex<Health>,
}

#[derive(Clone, Copy)]
enum Health {
    Working,
    Failed(Instant),
    Probing,
}

/// Keeps a plan in one host's store until it is dropped, or the writer dies.
pub(super) struct Lease {
    query: Arc<Query>,
    /// Lets all of a stage's tasks share one wait.
    published: OnceCell<()>,
}

impl Lease {
    pub fn key(&self) -> Key {
        self.query.key()
    }

    pub fn is_lost(&self) -> bool {
        self.query.error().is_some()
    }
}

impl Writer {
    pub async fn host(&self) -> Result<Host> {
        self.in_time(self.host.get_or_try_init(|| self.resolve()))
            .await
            .copied()
    }

    /// Starts sending `plan` to this writer's [`host`](Self::host).
    pub fn lease(&self, host: Host, plan: &Plan) -> Result<Lease> {
        static LEASES: AtomicU64 = AtomicU64::new(0);
        // Relaxed: the number only has to be unique.
        let key = self
            .coordinator
            .key(0, LEASES.fetch_add(1, Ordering::Relaxed), 0);
        let round = Round::new(key).readers(host, Keep::lease());
        let query = Arc::new(self.coordinator.dispatch(plan, round, Deadline::NEVER)?);
        Ok(Lease {
            query,
            published: OnceCell::new(),
        })
    }

    /// Waits until the host's executors can read the plan.
    pub async fn published(&self, lease: &Lease) -> Result<()> {
        let query = lease.query.clone();
        let timeout = self.timeout;
        let wait = || blocking(move || query.wait_published(timeout));
        self.in_time(lease.published.get_or_try_init(wait))
            .await
            .copied()
    }

    /// Takes the writer out of use until it passes a probe.
    pub fn fail(&self, error: &Error) {
        let mut health = self.health.lock();
        if let Health::Working = *health {
            *health = Health::Failed(Instant::now());
            warn!(
                "plans go inline to the host of plancast writer {}: {error}",
                self.address
            );
        }
    }

    /// Says whether the writer works, and starts a probe if one is due. That runs in the
    /// background, so a writer that hangs delays only its first tasks.
    fn check_health(self: &Arc<Self>) -> bool {
        let mut health = self.health.lock();
        if matches!(*health, Health::Failed(at) if at.elapsed() >= PROBE_INTERVAL) {
            *health = Health::Probing;
            let writer = self.clone();
            tokio::spawn(async move {
                let health = match writer.probe().await {
                    Ok(()) => Health::Working,
                    Err(_) => Health::Failed(Instant::now()),
                };
                *writer.health.lock() = health;
            });
        }
        matches!(*health, Health::Working)
    }

    async fn probe(&self) -> Result<()> {
        // A restarted writer may have a new IP address.
        let host = self.in_time(self.resolve()).await?;
        self.published(&self.lease(host, &opaque_plan(b"probe")?)?)
            .await?;
        info!("plancast writer {} takes plans again", self.address);
        Ok(())
    }

    async fn resolve(&self) -> Result<Host> {
        let coordinator = self.coordinator.clone();
        let address = self.address.clone();
        blocking(move || coordinator.host(&address)).await
    }

    async fn in_time<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::time::timeout(self.timeout, step)
            .await
            .unwrap_or_else(|_| {
                Err(Error::new(
                    ErrorKind::TimedOut,
                    format!("no answer within {:?}", self.timeout),
                ))
            })
    }
}
