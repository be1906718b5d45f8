//! A host's writer, on a thread of the owner.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use super::{PROMPT, spawn_thread};
use crate::error::error;
use crate::sys::fork::ForkGuard;
use crate::sys::sync::unpoisoned;
use crate::{Deadline, Result, ServerBuilder, ServerHandle, ServiceBuilder, Store};

/// Dropping it stops the writer.
pub(super) struct WriterThread {
    service: ServiceBuilder,
    server: ServerBuilder,
    /// With the real port, so that a later writer gets the same one.
    address: String,
    run: Mutex<Run>,
    fork: ForkGuard,
}

/// One server's time on its thread.
#[derive(Clone)]
struct Run {
    handle: ServerHandle,
    /// How it ended, set once the server has been dropped.
    end: Arc<(Mutex<Option<Result<()>>>, Condvar)>,
}

impl WriterThread {
    pub(super) fn start(
        store: &Store,
        service: ServiceBuilder,
        server: ServerBuilder,
        address: &str,
    ) -> Result<Self> {
        let fork = ForkGuard::new()?;
        let (run, address) = Run::start(store, &service, &server, address)?;
        Ok(Self {
            service,
            server,
            address,
            run: Mutex::new(run),
            fork,
        })
    }

    pub(super) fn address(&self) -> &str {
        &self.address
    }

    /// Fails if the writer has ended without being asked to.
    pub(super) fn check(&self) -> Result<()> {
        self.run().wait(Duration::ZERO.into()).unwrap_or(Ok(()))
    }

    pub(super) fn drain(&self, deadline: Deadline) -> Result<()> {
        let run = self.run();
        run.handle.drain();
        run.wait(deadline).unwrap_or_else(|| {
            Err(error!(
                TimedOut,
                "timed out waiting for the host's queries to end"
            ))
        })
    }

    pub(super) fn stop(&self) -> Result<()> {
        self.run().stop()
    }

    pub(super) fn restart(&self, store: &Store) -> Result<()> {
        let mut run = unpoisoned(self.run.lock());
        run.stop()?;
        (*run, _) = Run::start(store, &self.service, &self.server, &self.address)?;
        Ok(())
    }

    fn run(&self) -> Run {
        unpoisoned(self.run.lock()).clone()
    }
}

impl Drop for WriterThread {
    fn drop(&mut self) {
        if !self.fork.inherited()
            && let Err(error) = self.stop()
        {
            tracing::warn!(%error, "a host's writer has outlived it");
        }
    }
}

impl Run {
    /// Also returns the address that was bound.
    fn start(
        store: &Store,
        service: &ServiceBuilder,
        server: &ServerBuilder,
        address: &str,
    ) -> Result<(Self, String)> {
        let server = server
            .clone()
            .bind(service.clone().build(store)?, address)?;
        let address = server.address().into();
        let run = Self {
            handle: server.handle(),
            end: Arc::default(),
        };

        let end = Arc::clone(&run.end);
        spawn_thread("plancast-writer", move || {
            // The engine's own `tracing` subscriber runs on this thread too.
            let result = panic::catch_unwind(AssertUnwindSafe(|| server.run()))
                .unwrap_or_else(|_| Err(error!(Failed, "the host's writer panicked")));
            *unpoisoned(end.0.lock()) = Some(result);
            end.1.notify_all();
        })?;
        Ok((run, address))
    }

    fn stop(&self) -> Result<()> {
        self.handle.stop();
        let stuck = || {
            error!(
                TimedOut,
                "the host's writer has not stopped; is its disk hung?"
            )
        };
        self.wait(PROMPT.into()).map(drop).ok_or_else(stuck)
    }

    /// How it ended, unless it still runs at the deadline.
    fn wait(&self, deadline: Deadline) -> Option<Result<()>> {
        let (end, ended) = &*self.end;
        let longest = deadline.remaining().unwrap_or(Duration::MAX);
        let waited = ended.wait_timeout_while(unpoisoned(end.lock()), longest, |it| it.is_none());
        unpoisoned(waited).0.clone()
    }
}
