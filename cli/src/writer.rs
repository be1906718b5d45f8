//! `plancast writer`: a host's writer service.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use libsystemd::daemon::NotifyState;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use plancast::{Credentials, Server, ServerHandle, Service, ServiceBuilder, Store};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing::level_filters::LevelFilter;

use crate::credentials::{self, Reach, parse_address};
use crate::log::Log;
use crate::units::{parse_size, parse_time, parse_timeout};
use crate::{output, store, threads};

/// How long the writer waits for a service manager that does not read its messages. One that does
/// takes them at once.
const NOTIFY_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// host:port, or a socket path if it has a slash; port 0 picks a free one
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    listen: String,
    /// Where workers and other writers reach this one [default: the address that the coordinator dials]
    #[arg(long, value_name = "ADDR", value_parser = parse_advertised)]
    advertise: Option<String>,
    /// What this writer calls itself; a coordinator runs nothing here if it expects another name, or
    /// has met another at this address, so keep it across restarts
    #[arg(long, value_parser = parse_name)]
    name: Option<String>,
    #[command(flatten)]
    credentials: credentials::Args,
    /// Also admit this token, during a change of token; the file may be empty until then
    #[arg(long, value_name = "FILE", requires = "token_file")]
    accept_token_file: Option<PathBuf>,
    /// Listen beyond loopback without TLS
    #[arg(long)]
    allow_plaintext: bool,
    /// Where mailboxes go [default: a directory under $TMPDIR or /tmp, removed on exit]
    #[arg(long, value_name = "DIR")]
    mailbox_dir: Option<PathBuf>,
    /// Memory for open queries' parameters and queued tasks; past it a new query is refused as busy,
    /// unless it is the only one [default: 64MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    backlog_limit: Option<u64>,
    /// How long running queries get after SIGTERM or SIGINT, or `never`
    #[arg(long, value_name = "TIME", default_value = "20s", value_parser = parse_timeout)]
    drain_timeout: Duration,
    /// Give up on a coordinator that has been silent for this long [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    peer_timeout: Option<Duration>,
    /// What to log on standard error: off, error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log: LevelFilter,
    #[command(flatten)]
    store: store::Create,
}

impl Args {
    pub fn run(&self) -> Result<()> {
        let _log = Log::start(self.log)?;
        // Relaxed: it guards no data.
        let has_failed = Arc::new(AtomicBool::new(false));
        let result = self.serve(&has_failed);

        // Printing the error can block, so from here on a signal kills.
        has_failed.store(result.is_err(), Relaxed);
        result
    }

    fn serve(&self, has_failed: &Arc<AtomicBool>) -> Result<()> {
        raise_descriptor_limit();
        let credentials = self.load_credentials()?;

        // Caught from here on, so that a signal during start-up leaves nothing behind either.
        let stop_signals = Signals::new([SIGTERM, SIGINT])?;
        for signal in [SIGTERM, SIGINT] {
            signal_hook::flag::register_conditional_default(signal, Arc::clone(has_failed))?;
        }
        let reload_signals = Signals::new([SIGHUP])?;

        let store = self.open_store()?;
        let default_dir = DefaultMailboxDir::new();
        let mailbox_dir = self.mailbox_dir.as_ref().unwrap_or(&default_dir.0);
        let service = self.start_service(&store, mailbox_dir)?;

        let mut builder = Server::builder().credentials(credentials.clone());
        if let Some(timeout) = self.peer_timeout {
            builder = builder.peer_timeout(timeout);
        }
        let server = builder.bind(service, &self.listen)?;
        stop_on(stop_signals, server.handle(), self.drain_timeout)?;
        reload_on(reload_signals, credentials)?;

        tracing::info!(address = %server.address(), store = %store.path().display(), "listening");
        notify(NotifyState::Ready);
        // The service is no less useful if nobody reads its address, so it does not wait for that.
        let address = server.address().to_owned();
        threads::spawn(move || _ = output::line(&address))?;

        server.run()?;
        tracing::info!("stopped");
        Ok(())
    }

    fn load_credentials(&self) -> Result<Credentials> {
        let reach = Reach::of(&self.listen)?;
        let mut credentials = self.credentials.load(&self.listen, reach)?;
        ensure!(
            reach < Reach::Network || self.credentials.tls_cert.is_some() || self.allow_plaintext,
            "{} is beyond loopback, where others could read and alter plans; give --tls-cert and \
             --tls-key, or --allow-plaintext on a network that you trust",
            self.listen
        );

        if let Some(path) = &self.accept_token_file {
            credentials = credentials.accept_token_file(path)?;
        }
        if self.allow_plaintext {
            credentials = credentials.allow_plaintext();
        }
        Ok(credentials)
    }

    fn open_store(&self) -> Result<Store> {
        Ok(self
            .store
            .options()
            .open_or_create(&self.store.target.store)?)
    }

    fn service_builder(&self) -> ServiceBuilder {
        let mut builder = Service::builder();
        if let Some(name) = &self.name {
            builder = builder.name(name);
        }
        if let Some(address) = &self.advertise {
            builder = builder.advertise(address);
        }
        if let Some(bytes) = self.backlog_limit {
            builder = builder.backlog_limit(bytes.try_into().unwrap_or(usize::MAX));
        }
        builder
    }

    fn start_service(&self, store: &Store, mailbox_dir: &Path) -> Result<Service> {
        let builder = self.service_builder();
        match builder.clone().mailbox_dir(mailbox_dir).build(store) {
            Ok(service) => Ok(service),
            // If it starts without mailboxes, they were the trouble.
            Err(error) if builder.build(store).is_ok() => bail!("{error} (see --mailbox-dir)"),
            Err(error) => bail!("{error}"),
        }
    }
}

/// An empty name would mean none, and is likelier to be a shell variable that was not set.
fn parse_name(text: &str) -> Result<String, &'static str> {
    if text.trim().is_empty() {
        return Err("write a name, such as db1, or leave the flag out");
    }
    Ok(text.into())
}

/// What makes sense only to listen at would send the others to the wrong place.
fn parse_advertised(text: &str) -> Result<String, &'static str> {
    let address = parse_address(text)?;
    if address.contains('/') {
        return Ok(address);
    }

    let is_any_port = address.rsplit(':').next().map(str::parse) == Some(Ok(0_u16));
    let is_any_host = address
        .parse()
        .is_ok_and(|at: SocketAddr| at.ip().is_unspecified());
    if is_any_port || is_any_host {
        return Err(
            "nobody can dial that; write this host's own name or address, and its real port",
        );
    }
    Ok(address)
}

/// Each connection and each mailbox being read takes a descriptor. The soft limit is often 1,024,
/// for the sake of `select`, which nothing here uses.
fn raise_descriptor_limit() {
    let raised = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    if let Err(error) = raised {
        tracing::warn!(%error, "cannot raise the limit on open files; see `ulimit -n`");
    }
}

/// The first signal drains. A second one, or the end of `drain_timeout`, stops.
fn stop_on(mut signals: Signals, server: ServerHandle, drain_timeout: Duration) -> Result<()> {
    // A channel can be waited for with a time limit, and signals cannot.
    let (sender, receiver) = mpsc::channel();
    threads::spawn(move || {
        for signal in signals.forever() {
            _ = sender.send(signal);
        }
    })?;

    threads::spawn(move || {
        _ = receiver.recv();
        // First, because an idle writer exits as soon as it drains.
        notify(NotifyState::Stopping);
        server.drain();
        tracing::info!("draining; signal again to stop at once");

        _ = receiver.recv_timeout(drain_timeout);
        tracing::warn!("stopping without waiting for the queries that still run");
        server.stop();
    })
}

/// On a thread of its own, so that a file that blocks holds up neither queries nor a stop.
fn reload_on(mut signals: Signals, credentials: Credentials) -> Result<()> {
    threads::spawn(move || {
        for _ in signals.forever() {
            match credentials.reload() {
                Ok(()) => tracing::info!("reloaded the credentials"),
                Err(error) => {
                    tracing::error!(%error, "cannot reload the credentials; keeping the old ones");
                }
            }
        }
    })
}

/// Tells a service manager how far the writer is, if one has asked to be told.
fn notify(state: NotifyState) {
    // The send blocks while the manager's queue is full, so a thread of its own makes it.
    let (sender, receiver) = mpsc::channel();
    let send = move || _ = sender.send(libsystemd::daemon::notify(false, &[state]));
    let sent = threads::spawn(send).and_then(|()| Ok(receiver.recv_timeout(NOTIFY_TIMEOUT)??));
    if let Err(error) = sent {
        tracing::warn!(%error, "cannot notify the service manager");
    }
}

/// One for all of a user's writers, so that the next of them sweeps what any crash has left.
pub struct DefaultMailboxDir(PathBuf);

impl DefaultMailboxDir {
    fn new() -> Self {
        let name = format!("plancast-mailboxes-{}", nix::unistd::geteuid());
        Self(std::env::temp_dir().join(name))
    }

    /// Removes what killed writers have left.
    pub fn sweep() -> plancast::Result<()> {
        match Service::sweep_mailbox_dir(&Self::new().0) {
            // No writer of this user's can have used it.
            Err(error) if error.kind() == plancast::ErrorKind::Denied => Ok(()),
            swept => swept,
        }
    }
}

impl Drop for DefaultMailboxDir {
    fn drop(&mut self) {
        // This fails, as it should, while another writer uses the directory.
        _ = fs::remove_dir(&self.0);
    }
}
