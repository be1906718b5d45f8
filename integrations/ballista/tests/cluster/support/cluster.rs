//! A scheduler and two hosts, each with a writer, a store and two executors.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};

use ballista_core::extension::{SessionConfigExt, SessionStateExt};
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};
use nix::sys::signal::Signal;
use plancast::Store;
use tempfile::TempDir;

use super::process::{Process, eventually};
use super::tpch;

const LOG: &str = "warn,plancast_ballista=info,ballista_executor::executor_process=info,\
                   ballista_scheduler::scheduler_server::query_stage_scheduler=info";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Plans {
    /// Ballista by itself.
    Stock,
    /// The adapter with no writers.
    Compressed,
    #[default]
    Shared,
}

/// How plans travel, and further arguments for each process.
#[derive(Default)]
pub struct Layout {
    pub plans: Plans,
    /// The default outlasts any stall of a busy machine.
    pub publish_timeout: Option<&'static str>,
    pub writers: [&'static [&'static str]; 2],
    /// The first two are on the first host. `--stock` or `--store` replaces the host's store.
    pub executors: [&'static [&'static str]; 4],
}

pub struct Cluster {
    pub scheduler: Process,
    pub executors: Vec<Process>,
    pub writers: Vec<Process>,
    pub url: String,
    hosts: [Host; 2],
    files: TempDir,
}

struct Host {
    writer: SocketAddr,
    writer_arguments: &'static [&'static str],
    store: String,
}

impl Drop for Host {
    fn drop(&mut self) {
        // A cluster without writers has no store.
        let _ = Store::remove(&self.store);
    }
}

/// A loopback address that no other cluster has, so that a port found free stays free.
fn own_address() -> Ipv4Addr {
    static NEXT: AtomicU8 = AtomicU8::new(2);
    let [.., high, low] = std::process::id().to_be_bytes();
    // Relaxed: the number only has to be unique.
    Ipv4Addr::new(127, high, low, NEXT.fetch_add(1, Ordering::Relaxed))
}

fn from_script(variable: &str) -> String {
    std::env::var(variable).expect("run this through scripts/test-ballista")
}

fn free_ports<const N: usize>(ip: Ipv4Addr) -> [u16; N] {
    let listeners = [(); N].map(|()| TcpListener::bind((ip, 0)).unwrap());
    listeners.map(|listener| listener.local_addr().unwrap().port())
}

fn ballista(role: &str, ip: Ipv4Addr, port: u16) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_plancast-ballista"));
    command
        .env("RUST_LOG", LOG)
        .env("RUST_BACKTRACE", "0")
        .arg(role);
    command.args([format!("--bind-host={ip}"), format!("--bind-port={port}")]);
    command
}

impl Cluster {
    pub async fn start(layout: Layout) -> Self {
        let files = tempfile::tempdir().unwrap();
        let token = files.path().join("token");
        std::fs::write(&token, "the token of one test cluster on loopback").unwrap();
        std::fs::set_permissions(&token, PermissionsExt::from_mode(0o600)).unwrap();

        let ips = [own_address(), own_address()];
        let ports = ips.map(free_ports::<5>);
        let hosts = [0, 1].map(|host| Host {
            writer: (ips[host], ports[host][4]).into(),
            writer_arguments: layout.writers[host],
            store: format!(
                "{}-{}",
                from_script("PLANCAST_TEST_RUN"),
                ips[host].octets()[3]
            ),
        });

        let ip = own_address();
        let [port] = free_ports(ip);
        let mut command = ballista("scheduler", ip, port);
        match layout.plans {
            Plans::Stock => command.arg("--stock"),
            Plans::Compressed => &mut command,
            // One host is found by its address, the other by configuration.
            Plans::Shared => command
                .arg(format!("--writer-port={}", hosts[0].writer.port()))
                .arg(format!("--writer={}={}", ips[1], hosts[1].writer))
                .args(["--publish-timeout", layout.publish_timeout.unwrap_or("60s")])
                .arg("--token-file")
                .arg(token),
        };
        let scheduler = Process::start("scheduler", command);
        scheduler.says("the scheduler listens").await;

        let executors = layout
            .executors
            .iter()
            .enumerate()
            .map(|(number, arguments)| {
                let host = number / 2;
                let name = format!("executor-{number}");
                let mut command = ballista("executor", ips[host], ports[host][number % 2]);
                command.arg(format!("--bind-grpc-port={}", ports[host][2 + number % 2]));
                command.args([
                    format!("--scheduler-host={ip}"),
                    format!("--scheduler-port={port}"),
                ]);
                command.args(["--id", &name, "--vcores=2"]).args(*arguments);
                command.arg("--work-dir").arg(files.path().join(&name));
                if layout.plans == Plans::Stock {
                    command.arg("--stock");
                } else if !arguments
                    .iter()
                    .any(|it| ["--stock", "--store"].contains(it))
                {
                    command.args(["--store", &hosts[host].store]);
                }
                Process::start(name, command)
            });
        let executors = executors.collect();

        let url = format!("http://{ip}:{port}");
        let mut cluster = Self {
            scheduler,
            executors,
            writers: Vec::new(),
            url,
            hosts,
            files,
        };
        if layout.plans == Plans::Shared {
            cluster.writers = vec![cluster.start_writer(0).await, cluster.start_writer(1).await];
        }
        for executor in &cluster.executors {
            // Ballista does this once the executor is registered.
            executor
                .says("Starting built-in arrow flight service")
                .await;
        }
        cluster
    }

    pub async fn start_writer(&self, host: usize) -> Process {
        let Host {
            writer,
            writer_arguments,
            store,
        } = &self.hosts[host];
        let mut command = Command::new(from_script("PLANCAST_COMMAND"));
        command
            .args(["writer", store, "--listen", &writer.to_string()])
            .args(*writer_arguments);
        command
            .arg("--token-file")
            .arg(self.files.path().join("token"));

        let process = Process::start(format!("writer-{host}"), command);
        process.says(&writer.to_string()).await;
        process
    }

    pub async fn client(&self, partitions: usize) -> SessionContext {
        let config = SessionConfig::new_with_ballista().with_target_partitions(partitions);
        let state = SessionStateBuilder::new()
            .with_default_features()
            .with_config(config)
            .build();
        let state = state.upgrade_for_ballista(self.url.clone()).unwrap();
        tpch::register(SessionContext::new_with_state(state)).await
    }

    /// The launcher's counts, by name.
    pub async fn stats(&self) -> HashMap<String, u64> {
        const FIRST: &str = "shared_tasks=";
        let earlier = self.scheduler.count(FIRST);
        self.scheduler.signal(Signal::SIGUSR1);
        let line = FIRST.to_owned() + &self.scheduler.says_after(earlier, FIRST).await;
        let pairs = line.split(' ').map(|pair| pair.split_once('=').unwrap());
        pairs
            .map(|(name, count)| (name.to_owned(), count.parse().unwrap()))
            .collect()
    }

    pub fn store(&self, host: usize) -> &str {
        &self.hosts[host].store
    }

    pub fn entries(&self, host: usize) -> usize {
        Store::open(self.store(host))
            .unwrap()
            .stat()
            .unwrap()
            .entries
            .len()
    }

    pub async fn stores_empty(&self) {
        eventually("empty stores", async || {
            self.entries(0) + self.entries(1) == 0
        })
        .await;
    }

    pub fn lost_executors(&self) -> usize {
        self.scheduler.count("Failed to launch new task")
    }
}
