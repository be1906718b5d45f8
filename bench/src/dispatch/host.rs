//! A host's process, which owns a `LocalHost` and so runs its writer.

use std::path::PathBuf;

use anyhow::{Context, Result};
use plancast::{LocalHost, Store};
use serde::{Deserialize, Serialize};

use super::worker::{HostWorker, credentials};
use crate::harness::TIMEOUT;
use crate::harness::processes::{Role, answer, command};

/// Starts a host, and answers with [`Started`].
#[derive(Serialize, Deserialize)]
pub struct HostOwner {
    pub ip: String,
    /// The store's size, if not the default.
    pub store_bytes: Option<u64>,
    pub workers: u32,
    pub worker: HostWorker,
}

#[derive(Serialize, Deserialize)]
pub struct Started {
    pub address: String,
    pub store: PathBuf,
    pub worker_pids: Vec<u32>,
}

impl Role for HostOwner {
    fn run(self) -> Result<()> {
        let mut builder = LocalHost::builder(command(&self.worker)?, self.workers)
            .listen(format!("{}:0", self.ip), credentials(&self.worker.paths)?);
        if let Some(bytes) = self.store_bytes {
            builder = builder.store(Store::options().size(bytes));
        }
        let host = builder.start(TIMEOUT)?;

        let pid = |id| host.worker_pid(id)?.context("a worker has ended");
        answer(&Started {
            address: host.address().into(),
            store: host.store().path().into(),
            worker_pids: (0..self.workers).map(pid).collect::<Result<_>>()?,
        })?;
        loop {
            std::thread::park();
        }
    }
}
