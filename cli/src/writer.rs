//! `plancast writer`: a host's writer service.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Result, anyhow, ensure};
use plancast::{Server, ServerHandle, Service, Store};
use sha2::{Digest, Sha256};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::field::MakeExt;

use crate::credentials::{self, Reach, parse_address};
use crate::output::printable;
use crate::units::{parse_time, parse_timeout};
use crate::{output, store, threads};

#[derive(clap::Args)]
pub struct Args {
    /// host:port, or a socket path if it has a slash; port 0 picks a free one
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    listen: String,
    #[command(flatten)]
    credentials: credentials::Args,
    /// Listen beyond loopback without TLS
    #[arg(long)]
    allow_plaintext: bool,
    /// Where mailboxes go [default: a directory under $TMPDIR or /tmp, removed on exit]
    #[arg(long, value_name = "DIR")]
    mailbox_dir: Option<PathBuf>,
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
        start_logging(self.log);
        let reach = Reach::of(&self.listen)?;
        let mut credentials = self.credentials.load(&self.listen, reach)?;
        ensure!(
            reach < Reach::Network || self.credentials.tls_cert.is_some() || self.allow_plaintext,
            "{} is beyond loopback, where others could read and alter plans; give --tls-cert and \
             --tls-key, or --allow-plaintext on a network that you trust",
            self.listen
        );
        if self.allow_plaintext {
            credentials = credentials.allow_plaintext();
        }
        // Caught from here on, so that a signal during start-up leaves nothing behind either.
        let signals = Signals::new([SIGTERM, SIGINT])?;
        let store = self
            .store
            .options()
            .open_or_create(&self.store.target.store)?;
        let size_bytes = store.stat()?.size_bytes;
        if self.store.size.is_some_and(|size| size != size_bytes) {
            tracing::warn!(
                size_bytes,
                "--size applies only to a new store; remove this one to resize it"
            );
        }
        let default_dir = DefaultMailboxDir::of(&store);
        let mailbox_dir = self.mailbox_dir.as_ref().unwrap_or(&default_dir.0);
        let service = Service::builder()
            .mailbox_dir(mailbox_dir)
            .build(&store)
            .map_err(|error| {
                let about_mailboxes = Service::builder().build(&store).is_ok();
                anyhow!(
                    "{error}{}",
                    if about_mailboxes {
                        " (see --mailbox-dir)"
                    } else {
                        ""
                    }
                )
            })?;
        let mut builder = Server::builder().credentials(credentials);
        if let Some(timeout) = self.peer_timeout {
            builder = builder.peer_timeout(timeout);
        }
        let server = builder.bind(service, &self.listen)?;
        stop_on(signals, server.handle(), self.drain_timeout)?;
        tracing::info!(address = %server.address(), store = %store.path().display(), "listening");
        // The service is no less useful if nobody reads its address.
        _ = output::line(server.address());
        server.run()?;
        tracing::info!("stopped");
        Ok(())
    }
}

/// The first signal drains. A second one, or the end of `patience`, stops.
fn stop_on(mut signals: Signals, server: ServerHandle, patience: Duration) -> Result<()> {
    let (sender, receiver) = mpsc::channel();
    threads::spawn(move || _ = signals.forever().try_for_each(|signal| sender.send(signal)))?;
    threads::spawn(move || {
        _ = receiver.recv();
        server.drain();
        tracing::info!("draining; signal again to stop at once");
        _ = receiver.recv_timeout(patience);
        tracing::warn!("stopping without waiting for the queries that still run");
        server.stop();
    })
}

fn start_logging(level: LevelFilter) {
    // Fields can quote a peer, who must not be able to forge a line or drive the terminal.
    let escaped = tracing_subscriber::fmt::format::debug_fn(|out, field, value| {
        let value = printable(&format!("{value:?}"));
        match field.name() {
            "message" => out.write_str(&value),
            name => write!(out, "{name}={value}"),
        }
    });
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_target(false)
        .with_writer(io::stderr)
        .log_internal_errors(false)
        .fmt_fields(escaped.delimited(" "))
        .init();
}

/// Named after the store, so that a restarted writer finds and sweeps what a crash left.
struct DefaultMailboxDir(PathBuf);

impl DefaultMailboxDir {
    fn of(store: &Store) -> Self {
        let digest = Sha256::digest(store.path().as_os_str().as_bytes());
        let name = format!(
            "plancast-mailboxes-{}-{digest:.16x}",
            nix::unistd::geteuid()
        );
        Self(std::env::temp_dir().join(name))
    }
}

impl Drop for DefaultMailboxDir {
    fn drop(&mut self) {
        // This fails, as it should, while another writer of the store uses the directory.
        _ = fs::remove_dir(&self.0);
    }
}
