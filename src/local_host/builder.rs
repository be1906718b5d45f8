//! A local host's options, and its start.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::LocalHost;
use super::janitor::Janitor;
use super::worker::{self, STORE};
use super::workers::Workers;
use super::writer::WriterThread;
use crate::error::error;
use crate::sys::fork::ForkGuard;
use crate::{
    Credentials, Deadline, Result, Server, ServerBuilder, Service, ServiceBuilder, Store,
    StoreOptions,
};

/// Configures a [`LocalHost`].
#[must_use]
pub struct LocalHostBuilder {
    command: Command,
    workers: u32,
    store: StoreOptions,
    store_dir: PathBuf,
    mailbox_dir: PathBuf,
    service: ServiceBuilder,
    server: ServerBuilder,
    listen: Option<(String, Credentials)>,
}

/// The command's arguments and environment may hold secrets, so only its program is shown.
impl fmt::Debug for LocalHostBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LocalHostBuilder")
            .field("program", &self.command.get_program())
            .field("workers", &self.workers)
            .finish_non_exhaustive()
    }
}

impl LocalHost {
    /// Starts to configure a host with so many workers, whose ids count from 0. Each is a process of
    /// `command`, which must call [`Worker::attach`](crate::Worker::attach). It has no standard input.
    pub fn builder(command: Command, workers: u32) -> LocalHostBuilder {
        LocalHostBuilder {
            command,
            workers,
            store: Store::options(),
            store_dir: "/dev/shm".into(),
            mailbox_dir: std::env::temp_dir(),
            service: Service::builder(),
            server: Server::builder(),
            listen: None,
        }
    }
}

impl LocalHostBuilder {
    /// Listens at `host:port` or at a socket's path, with these credentials. The default is a Unix
    /// socket of its own, which only this user can reach.
    pub fn listen(self, address: impl Into<String>, credentials: Credentials) -> Self {
        Self {
            listen: Some((address.into(), credentials)),
            ..self
        }
    }

    /// The store's size and limits.
    pub fn store(self, store: StoreOptions) -> Self {
        Self { store, ..self }
    }

    /// Where to make the private directory for the store. The default is `/dev/shm`.
    pub fn store_dir(self, dir: impl Into<PathBuf>) -> Self {
        Self {
            store_dir: dir.into(),
            ..self
        }
    }

    /// Where to make the private directory for mailboxes. The default is `$TMPDIR`, or `/tmp`.
    pub fn mailbox_dir(self, dir: impl Into<PathBuf>) -> Self {
        Self {
            mailbox_dir: dir.into(),
            ..self
        }
    }

    /// The writer's options, such as its name. Its mailbox directory is [this
    /// builder's](Self::mailbox_dir).
    pub fn service(self, service: ServiceBuilder) -> Self {
        Self { service, ..self }
    }

    /// The options of the writer's server, such as its peer timeout.
    pub fn server(self, server: ServerBuilder) -> Self {
        Self { server, ..self }
    }

    /// Starts the host, and waits until it is ready. After an error, nothing of it is left.
    ///
    /// # Errors
    /// Those of [`spawn`](Self::spawn) and [`LocalHost::wait_ready`].
    pub fn start(self, deadline: impl Into<Deadline>) -> Result<LocalHost> {
        let deadline = deadline.into();
        let host = self.spawn()?;
        host.wait_ready(deadline)?;
        Ok(host)
    }

    /// Starts the host, and leaves it to the caller to [wait](LocalHost::wait_ready) for its workers.
    ///
    /// # Errors
    /// Those of [`StoreOptions::create`], [`ServiceBuilder::build`] and [`ServerBuilder::bind`];
    /// `InvalidInput` if the store has too few slots, or if this process is itself a worker that has
    /// not attached; `NotFound`, `Denied` or `Io` for the directories or `/bin/sh`; `Unsupported`
    /// without `rm`.
    pub fn spawn(self) -> Result<LocalHost> {
        worker::refuse_if_unattached()?;
        let fork = ForkGuard::new()?;

        // The janitor comes first, so that nothing exists before it could be cleared away.
        let address = self.listen.as_ref().map(|(address, _)| address);
        let socket = address.filter(|it| it.contains('/')).map(Path::new);
        let janitor = Janitor::start([&self.store_dir, &self.mailbox_dir], socket)?;
        let [dir, mailbox_dir] = janitor.dirs();

        let store = self.store.create(dir.join(STORE))?;
        let slots = store.stat()?.slot_capacity;
        if self.workers as usize >= slots {
            return Err(error!(
                InvalidInput,
                "{} workers and a writer do not fit in the store's {slots} slots; give it more, or \
                 start fewer workers",
                self.workers
            ));
        }

        let (address, server) = match self.listen {
            Some((address, credentials)) => (address, self.server.credentials(credentials)),
            None => (format!("{}/writer.sock", dir.display()), self.server),
        };
        let service = self.service.mailbox_dir(mailbox_dir);
        let writer = WriterThread::start(&store, service, server, &address)?;
        janitor.adopt_socket()?;

        Ok(LocalHost {
            workers: Workers::start(self.command, self.workers, dir, janitor.process_group())?,
            writer,
            store,
            janitor,
            fork,
        })
    }
}
