//! The hidden subcommands that `run` starts. Each lives until its standard input closes.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{io, process};

use anyhow::{Context, Result};
use plancast::{Credentials, Deadline, ErrorKind, Failure, Fetcher, Inbox, Server, Service, Store};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::task;
use crate::{output, threads};

pub const TOKEN_VARIABLE: &str = "PLANCAST_RUN_TOKEN";
/// The store's name within its host's directory.
pub const STORE: &str = "store";

/// A child's one line of output: a writer's address or nothing, or why it could not start.
pub type Started = Result<String, String>;

#[derive(clap::Args)]
pub struct Writer {
    dir: PathBuf,
    size: u64,
    entries: u32,
    slots: u32,
}

impl Writer {
    pub fn run(&self) -> Result<()> {
        // Caught from here on, so that no signal leaves the directory behind.
        let signals = Signals::new([SIGHUP, SIGINT, SIGTERM])?;
        let created = DirBuilder::new().mode(0o700).create(&self.dir);
        if let Err(error) = created {
            let context = format!("cannot create {}", self.dir.display());
            return announce(Err(anyhow::Error::new(error).context(context)));
        }

        let served = self.serve(signals);
        remove_host(&self.dir);
        served
    }

    fn serve(&self, signals: Signals) -> Result<()> {
        let server = match self.listen(signals) {
            Ok(server) => server,
            Err(error) => return announce(Err(error)),
        };
        announce(Ok(server.address().into()))?;
        Ok(server.run()?)
    }

    fn listen(&self, mut signals: Signals) -> Result<Server> {
        let store = Store::options()
            .size(self.size)
            .entries(self.entries)
            .slots(self.slots)
            // A plan of the largest size, with room for its envelope.
            .max_plan(crate::input::MAX_PLAN + (1 << 20))
            .create(self.dir.join(STORE))?;
        let service = Service::builder()
            .mailbox_dir(self.dir.join("mailboxes"))
            .build(&store)?;
        let server = Server::builder()
            .credentials(credentials()?)
            .bind(service, "127.0.0.1:0")?;

        let handle = server.handle();
        when_input_closes(move || handle.stop())?;

        let handle = server.handle();
        threads::spawn(move || {
            for _ in signals.forever() {
                handle.stop();
            }
        })?;
        Ok(server)
    }
}

#[derive(clap::Args)]
pub struct Reader {
    dir: PathBuf,
    id: u32,
}

impl Reader {
    pub fn run(&self) -> Result<()> {
        let (mut inbox, fetcher) = match self.attach() {
            Ok(attached) => attached,
            Err(error) => return announce(Err(error)),
        };
        announce(Ok(String::new()))?;

        loop {
            let task = match inbox.next(Deadline::NEVER) {
                Err(error) if error.kind() == ErrorKind::Removed => return Ok(()),
                task => task?,
            };

            // If an outcome cannot be stored, the coordinator is told so instead.
            _ = match task::run(&task, &fetcher) {
                Ok(report) => task.succeed(&report.encode()),
                Err(error) => task.fail(Failure::from(error)),
            };
        }
    }

    fn attach(&self) -> Result<(Inbox, Fetcher)> {
        when_input_closes(|| process::exit(0))?;
        let inbox = Store::open(self.dir.join(STORE))?.inbox(self.id)?;
        Ok((inbox, Fetcher::new(credentials()?)))
    }
}

fn credentials() -> Result<Credentials> {
    let token = std::env::var(TOKEN_VARIABLE).context("only `plancast run` starts this command")?;
    Ok(Credentials::new().token(token.as_bytes())?)
}

fn announce(started: Result<String>) -> Result<()> {
    let started: Started = started.map_err(|error| format!("{error:#}"));
    Ok(output::json(&started)?)
}

fn when_input_closes(then: impl FnOnce() + Send + 'static) -> Result<()> {
    threads::spawn(|| {
        _ = io::copy(&mut io::stdin(), &mut io::sink());
        then();
    })
}

pub fn remove_host(dir: &Path) {
    // A worker that has yet to exit can add a file while the directory is being emptied.
    for _ in 0..100 {
        match fs::remove_dir_all(dir) {
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {}
            _ => break,
        }
    }
}
