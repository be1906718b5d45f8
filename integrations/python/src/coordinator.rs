//! Sending requests to workers, and collecting their replies. Each request is a query of its own,
//! so that nothing that befalls one can touch another.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use plancast::{Deadline, Edge, Host, Plan, Round, StageId, WorkerPool};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::buffer::Pieces;
use crate::credentials::CredentialFiles;
use crate::error::Result;
use crate::queries::{Queries, Ticket};
use crate::reply;
use crate::shared::{self, Shared};

/// The session of the requests' keys.
const SESSION: u64 = 1;
/// How long a host may take to answer when it is added.
const GREETING_TIME: Duration = Duration::from_secs(30);
/// A task fails once none of its workers has had a process for this long. A host pauses for up to
/// ten seconds between two starts of one.
const ABSENCE_LIMIT: Duration = Duration::from_secs(60);

/// A stage's request, how many tasks it has, and the positions of the stages that it reads.
#[derive(FromPyObject)]
struct Stage<'py>(Bound<'py, PyBytes>, u32, Vec<u32>);

#[pyclass(module = "plancast._native")]
pub struct Coordinator {
    coordinator: plancast::Coordinator,
    /// Each with the number of its workers.
    hosts: Vec<(Host, u32)>,
    pool: WorkerPool,
    /// The plan of every request but a graph of stages. Its one stage is empty.
    plain: (Plan, StageId),
    queries: Queries,
    /// The id of the next shared value. Relaxed: it orders nothing.
    shares: AtomicU64,
    /// Of the store of the only host, if that is on this machine.
    writer: Option<plancast::Writer>,
    reader: Option<plancast::Reader>,
}

#[pymethods]
impl Coordinator {
    #[new]
    fn new(credentials: Option<CredentialFiles>) -> Result<Self> {
        let credentials = credentials.unwrap_or_default().load()?;
        let mut plan = Plan::builder();
        let stage = plan.stage("")?;
        Ok(Self {
            coordinator: plancast::Coordinator::builder()
                .credentials(credentials)
                .build()?,
            hosts: Vec::new(),
            pool: WorkerPool::new(),
            plain: (plan.build()?, stage),
            queries: Queries::default(),
            shares: AtomicU64::new(0),
            writer: None,
            reader: None,
        })
    }

    /// Connects to a host, and returns the name that its writer gives.
    fn greet(&self, address: &str, py: Python<'_>) -> Result<Option<String>> {
        py.detach(|| {
            let host = self.coordinator.host(address)?;
            self.coordinator.workers(host, GREETING_TIME)?;
            Ok(self.coordinator.host_info(host)?.name)
        })
    }

    fn add_host(&mut self, address: &str, workers: u32, py: Python<'_>) -> Result<()> {
        let host = py.detach(|| self.coordinator.host(address))?;
        self.hosts.push((host, workers));
        self.pool = std::mem::take(&mut self.pool).with(host, 0..workers);
        Ok(())
    }

    /// Has large values go straight through the store of the only host, which is on this machine.
    fn use_store(&mut self, path: PathBuf) -> Result<()> {
        let store = plancast::Store::open(path)?;
        self.writer = Some(store.writer()?);
        self.reader = Some(store.reader()?);
        Ok(())
    }

    fn share(&self, pieces: Pieces, py: Python<'_>) -> Result<Shared> {
        let id = self.shares.fetch_add(1, Relaxed);
        let key = shared::key(self.coordinator.origin(), id);
        match &self.writer {
            Some(writer) => Shared::in_store(py, writer, key, &pieces),
            None => {
                let hosts = self.hosts.iter().map(|&(host, _)| host);
                Shared::on_hosts(py, &self.coordinator, hosts, key, &pieces)
            }
        }
    }

    /// Has any one worker take `request`.
    fn call(&self, ticket: Ticket, request: &[u8], attempts: u32) -> Result<()> {
        let (plan, stage) = &self.plain;
        let round = self.round(ticket, attempts).params(request);
        self.dispatch(ticket, plan, self.place(round, *stage, 1))
    }

    /// Has any one worker of the host at `address`, as errors give it, take `request`.
    fn call_on(&self, ticket: Ticket, request: &[u8], address: &str) -> Result<()> {
        let (plan, stage) = &self.plain;
        let mut round = self.round(ticket, 1).params(request);
        for &(host, workers) in &self.hosts {
            if self.coordinator.host_info(host)?.address == address {
                round = round.place_on_any(*stage, host, 0..workers, 1);
            }
        }
        self.dispatch(ticket, plan, round)
    }

    /// Has every worker take `request`.
    fn call_each(&self, ticket: Ticket, request: &[u8], attempts: u32) -> Result<()> {
        let (plan, stage) = &self.plain;
        let mut round = self.round(ticket, attempts).params(request);
        for &(host, workers) in &self.hosts {
            round = round.place(*stage, host, 0..workers);
        }
        self.dispatch(ticket, plan, round)
    }

    /// Runs stages, each of which comes after those that it reads. The last one's tasks reply.
    fn run_stages(&self, ticket: Ticket, stages: Vec<Stage<'_>>, attempts: u32) -> Result<()> {
        let mut plan = Plan::builder();
        let mut round = self.round(ticket, attempts).staged();
        for Stage(request, tasks, inputs) in stages {
            let stage = plan.stage(request.as_bytes())?;
            for input in inputs {
                plan.edge(StageId(input), stage, Edge::Materialized);
            }
            round = self.place(round, stage, tasks);
        }
        self.dispatch(ticket, &plan.build()?, round)
    }

    /// Waits for queries to end, or for `interrupt`. Each gives a list of replies, or an exception.
    fn collect<'py>(&self, py: Python<'py>) -> PyResult<Vec<(Ticket, Bound<'py, PyAny>)>> {
        let ended = py.detach(|| self.queries.wait()).into_iter();
        ended
            .map(|(ticket, result)| Ok((ticket, reply::all(py, result, self.reader.as_ref())?)))
            .collect()
    }

    fn interrupt(&self) {
        self.queries.interrupt();
    }

    /// Cancels what is open, and hangs up. Hosts then let go of all that was shared.
    fn close(&self) {
        self.queries.cancel_all();
        for &(host, _) in &self.hosts {
            // It fails only for a host that an earlier call has forgotten.
            let _ = self.coordinator.forget(host);
        }
    }
}

impl Coordinator {
    fn round(&self, ticket: Ticket, attempts: u32) -> Round {
        Round::new(self.coordinator.key(SESSION, ticket, 0))
            .queue()
            .attempts(attempts)
            .absent_worker_timeout(ABSENCE_LIMIT)
    }

    fn place(&self, round: Round, stage: StageId, tasks: u32) -> Round {
        round.place_on_pool(stage, &self.pool, tasks)
    }

    fn dispatch(&self, ticket: Ticket, plan: &Plan, round: Round) -> Result<()> {
        let query = self.coordinator.dispatch(plan, round, Deadline::NEVER)?;
        self.queries.add(ticket, query);
        Ok(())
    }
}
