//! A store, a writer and worker processes on this machine.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use plancast::{LocalHost, Service, Store};
use pyo3::prelude::*;

use crate::credentials::CredentialFiles;
use crate::error::{Result, misuse, unless_timed_out};
use crate::store::MAX_VALUE_BYTES;

/// What a store reserves. It holds small requests, and leaves most of the 64 MiB that Docker gives
/// `/dev/shm` for large values, which borrow their memory.
const STORE_BYTES: u64 = 8 << 20;
/// A worker takes one slot, and the executor takes its own only while a quarter are free. These are
/// for the writer and tools.
const SPARE_SLOTS: u32 = 64;

#[pyclass(module = "plancast._native")]
pub struct Host(Option<LocalHost>);

#[pymethods]
impl Host {
    /// `listen` is an address, the credentials for it, and the name that the writer gives.
    #[new]
    fn new(
        program: OsString,
        arguments: Vec<OsString>,
        environment: HashMap<OsString, OsString>,
        workers: u32,
        store_dir: PathBuf,
        listen: Option<(String, CredentialFiles, String)>,
        py: Python<'_>,
    ) -> Result<Self> {
        let mut command = Command::new(program);
        command.args(arguments).envs(environment);

        let store = Store::options()
            .size(STORE_BYTES)
            .max_plan(MAX_VALUE_BYTES)
            .slots(workers.saturating_mul(2).saturating_add(SPARE_SLOTS));
        let mut host = LocalHost::builder(command, workers)
            .store(store)
            .store_dir(store_dir);
        if let Some((address, credentials, name)) = listen {
            host = host
                .listen(address, credentials.load()?)
                .service(Service::builder().name(name));
        }
        Ok(Self(Some(py.detach(|| host.spawn())?)))
    }

    fn address(&self) -> Result<&str> {
        Ok(self.host()?.address())
    }

    /// Returns whether every worker has attached.
    fn wait_ready(&self, seconds: f64, py: Python<'_>) -> Result<bool> {
        let host = self.host()?;
        let waited = py.detach(|| host.wait_ready(Duration::from_secs_f64(seconds)));
        Ok(unless_timed_out(waited)?.is_some())
    }

    fn check(&self) -> Result<()> {
        Ok(self.host()?.check()?)
    }

    /// Lets queries end and workers exit, and returns whether they have.
    fn drain(&self, seconds: f64, py: Python<'_>) -> Result<bool> {
        let host = self.host()?;
        let closed = py.detach(|| host.close(Duration::from_secs_f64(seconds)));
        Ok(unless_timed_out(closed)?.is_some())
    }

    /// Kills any workers, and removes the files.
    fn kill(&mut self, py: Python<'_>) {
        py.detach(|| self.0 = None);
    }
}

impl Host {
    fn host(&self) -> plancast::Result<&LocalHost> {
        self.0.as_ref().ok_or_else(|| misuse("the host has ended"))
    }
}
