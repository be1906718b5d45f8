//! Sending requests to workers, and collecting their replies. Each request is a query of its own,
//! so that nothing that befalls one can touch another.

use std::time::Duration;

use plancast::{Broadcast, Deadline, Edge, Host, Outcomes, Plan, Round, StageId, WorkerPool};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::buffer::{Buffer, Pieces};
use crate::credentials::CredentialFiles;
use crate::error::{Result, exception};
use crate::queries::{Queries, Ticket};

/// The session of the requests' keys.
const SESSION: u64 = 1;
/// How long a host may take to answer when it is added.
const GREETING_TIME: Duration = Duration::from_secs(30);
/// A task fails once none of its workers has had a process for this long. A host pauses for up to
/// ten seconds between two starts of one.
const ABSENCE_LIMIT: Duration = Duration::from_secs(60);

/// Bytes that each host gets once, when a task there needs them.
#[pyclass(frozen, module = "plancast._native")]
pub struct Shared(Broadcast);

#[pymethods]
impl Shared {
    #[getter]
    fn id(&self) -> u64 {
        self.0.id().0
    }
}

/// What a worker is asked: a header, a body, and the shared values that it may read.
#[derive(FromPyObject)]
struct Request<'py>(
    Bound<'py, PyBytes>,
    Bound<'py, PyBytes>,
    Vec<Bound<'py, Shared>>,
);

impl Request<'_> {
    /// Adds all but the body to a round.
    fn add_to(&self, round: Round, stage: StageId) -> Round {
        let round = round.context(self.0.as_bytes());
        let needs = self.2.iter();
        needs.fold(round, |round, it| round.broadcast(stage, &it.get().0))
    }
}

/// A stage's request, how many tasks it has, and the positions of the stages that it reads.
#[derive(FromPyObject)]
struct Stage<'py>(Request<'py>, u32, Vec<u32>);

#[pyclass(module = "plancast._native")]
pub struct Coordinator {
    coordinator: plancast::Coordinator,
    /// Each with the number of its workers.
    hosts: Vec<(Host, u32)>,
    pool: WorkerPool,
    /// The plan of every request but a graph of stages. Its one stage is empty.
    plain: (Plan, StageId),
    queries: Queries,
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

    fn share(&self, pieces: Pieces, py: Python<'_>) -> Result<Shared> {
        py.detach(|| {
            let mut room = self.coordinator.reserve_broadcast(pieces.len())?;
            pieces.write_to(&mut room)?;
            Ok(Shared(room.commit()?))
        })
    }

    /// Has any one worker take `request`.
    fn call(&self, ticket: Ticket, request: Request<'_>, attempts: u32) -> Result<()> {
        let (plan, stage) = &self.plain;
        let round = self.plain_round(ticket, &request, attempts);
        let round = match self.hosts[..] {
            // Only a pool's query outlasts its host. But the host must be told when that has ended,
            // which costs its writer a wake-up.
            [(host, workers)] if attempts == 1 => round.place_on_any(*stage, host, 0..workers, 1),
            _ => round.place_on_pool(*stage, &self.pool, 1),
        };
        self.dispatch(ticket, plan, round)
    }

    /// Has any one worker of the host at `address`, as errors give it, take `request`.
    fn call_on(&self, ticket: Ticket, request: Request<'_>, address: &str) -> Result<()> {
        let (plan, stage) = &self.plain;
        let mut round = self.plain_round(ticket, &request, 1);
        for &(host, workers) in &self.hosts {
            if self.coordinator.host_info(host)?.address == address {
                round = round.place_on_any(*stage, host, 0..workers, 1);
            }
        }
        self.dispatch(ticket, plan, round)
    }

    /// Has every worker take `request`.
    fn call_each(&self, ticket: Ticket, request: Request<'_>, attempts: u32) -> Result<()> {
        let (plan, stage) = &self.plain;
        let mut round = self.plain_round(ticket, &request, attempts);
        for &(host, workers) in &self.hosts {
            round = round.place(*stage, host, 0..workers);
        }
        self.dispatch(ticket, plan, round)
    }

    /// Runs stages, each of which comes after those that it reads. The last one's tasks reply.
    /// Their headers are all the same.
    fn run_stages(&self, ticket: Ticket, stages: Vec<Stage<'_>>, attempts: u32) -> Result<()> {
        let mut plan = Plan::builder();
        let mut round = self.round(ticket, attempts).staged();
        for Stage(request, tasks, inputs) in stages {
            let stage = plan.stage(request.1.as_bytes())?;
            for input in inputs {
                plan.edge(StageId(input), stage, Edge::Materialized);
            }
            round = request.add_to(round, stage);
            round = round.place_on_pool(stage, &self.pool, tasks);
        }
        self.dispatch(ticket, &plan.build()?, round)
    }

    /// Waits for queries to end, or for `interrupt`. Each gives a list of replies, or an exception.
    fn collect<'py>(&self, py: Python<'py>) -> PyResult<Vec<(Ticket, Bound<'py, PyAny>)>> {
        let ended = py.detach(|| self.queries.wait()).into_iter();
        ended
            .map(|(ticket, result)| Ok((ticket, replies(py, result)?)))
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

    fn plain_round(&self, ticket: Ticket, request: &Request<'_>, attempts: u32) -> Round {
        let round = self.round(ticket, attempts).params(request.1.as_bytes());
        request.add_to(round, self.plain.1)
    }

    fn dispatch(&self, ticket: Ticket, plan: &Plan, round: Round) -> Result<()> {
        let query = self.coordinator.dispatch(plan, round, Deadline::NEVER)?;
        self.queries.add(ticket, query);
        Ok(())
    }
}

/// The replies of a query's last stage, or an exception. A task that failed with a reply gives just
/// that one.
fn replies(py: Python<'_>, result: plancast::Result<Outcomes>) -> PyResult<Bound<'_, PyAny>> {
    let replies: Vec<_> = match result {
        Ok(Outcomes { tasks, .. }) => {
            let last = tasks.last().map(|task| task.stage);
            let tasks = tasks.into_iter().filter(|task| Some(task.stage) == last);
            tasks.map(|task| Buffer::of_outcome(task.data)).collect()
        }
        Err(error) => match error.failure().map(|failure| failure.data()) {
            None | Some([]) => return exception(py, &error),
            Some(reply) => vec![Buffer::of_outcome(reply.into())],
        },
    };
    replies.into_pyobject(py)
}
