//! Joins the coordinator's parts: keeps the time, and takes each host's messages to whom they are for.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::QueryId;
use super::cancelled::CancelledKeys;
use super::cluster::{Cluster, Settings};
use super::conversation::{Greeting, Route};
use super::peers::{ConnectionId, Progress};
use super::query::QueryState;
use super::table::QueryTable;
use crate::coordinator::host::{Host, HostInfo, WorkerInfo};
use crate::error::error;
use crate::wire::frame::Kind;
use crate::wire::message::{Body, Message, Workers};
use crate::{Error, Result};

/// While chunks wait for receipts, silent hosts are looked for this often.
const PACING_CHECK: Duration = Duration::from_millis(20);

/// What a [`Coordinator`](crate::Coordinator) has done, and what it holds now.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CoordinatorStats {
    /// How many times a whole plan or broadcast has been sent to a host. A plan that is copied
    /// straight into the store of the coordinator's own host counts too.
    pub plan_transfers: u64,
    /// Protocol bytes written, to all hosts.
    pub bytes_sent: u64,
    /// Protocol bytes read, from all hosts.
    pub bytes_received: u64,
    /// Queries whose handles exist now.
    pub queries: usize,
    /// Plans and broadcasts that are leased on hosts now.
    pub plans: usize,
}

/// A request for a host's workers.
struct Question {
    host: Host,
    answer: Option<Result<Vec<WorkerInfo>>>,
}

pub(crate) struct Dispatcher {
    pub(super) cluster: Cluster,
    pub(super) queries: QueryTable,
    pub(super) cancelled: CancelledKeys,
    questions: BTreeMap<u64, Question>,
    bytes_received: u64,
    pub(super) is_closed: bool,
    /// Whether something has been sent that must not be lost if the process exits right away.
    pub(super) has_lasting_output: bool,
}

impl Dispatcher {
    /// `on_plan_drop` is woken when a plan is dropped; [`Self::tick`] then ends its leases.
    pub(crate) fn new(settings: Settings, on_plan_drop: Waker, now: Instant) -> Self {
        Self {
            cluster: Cluster::new(settings, on_plan_drop, now),
            queries: QueryTable::default(),
            cancelled: CancelledKeys::default(),
            questions: BTreeMap::new(),
            bytes_received: 0,
            is_closed: false,
            has_lasting_output: false,
        }
    }

    /// Sets the time, and does what has become due. Call it before and after anything else.
    pub(crate) fn tick(&mut self, now: Instant) {
        self.cluster.now = now;

        while let Some(id) = self.queries.first_due(now) {
            self.queries
                .update(id, |query| query.on_timer(&mut self.cluster));
        }

        let Cluster {
            peers,
            plans,
            discards,
            ..
        } = &mut self.cluster;
        plans.end_dropped_leases(peers);
        discards.send(peers);
        peers.release_chunks(now);
    }

    pub(crate) fn next_timer(&self) -> Option<Instant> {
        let is_pacing = self.cluster.peers.is_holding_chunks_back();
        let pacing = is_pacing.then_some(self.cluster.now + PACING_CHECK);
        pacing.into_iter().chain(self.queries.next_timer()).min()
    }

    pub(crate) fn take_wakers(&mut self) -> Vec<Waker> {
        self.queries.take_wakers()
    }

    pub(crate) fn stats(&self) -> CoordinatorStats {
        let traffic = &self.cluster.peers.traffic;
        CoordinatorStats {
            plan_transfers: traffic.plan_transfers,
            bytes_sent: traffic.bytes_sent,
            bytes_received: self.bytes_received,
            queries: self.queries.len(),
            plans: self.cluster.plans.len(),
        }
    }

    pub(super) fn abort(&mut self, id: QueryId, error: Error) {
        self.queries
            .update(id, |query| query.abort(&mut self.cluster, error));
    }

    pub(super) fn check_not_closed(&self) -> Result<()> {
        if self.is_closed {
            return Err(error!(InvalidInput, "the coordinator has been closed"));
        }
        Ok(())
    }
}

/// Hosts, and the bytes to and from them.
impl Dispatcher {
    pub(crate) fn add_host(&mut self, address: &str) -> Host {
        self.cluster.peers.add(address)
    }

    /// Whether it is paced takes effect with the next connection.
    #[cfg_attr(not(any(test, feature = "net")), expect(dead_code))]
    pub(crate) fn set_route(&mut self, host: Host, route: Route) {
        self.cluster.peers.get(host).route = route;
    }

    /// Has new queries for `host` refused with `refusal`, or taken again. It ends with the connection.
    #[cfg(feature = "net")]
    pub(crate) fn set_refusal(&mut self, host: Host, refusal: Option<Error>) {
        self.cluster.peers.get(host).conversation.refusal = refusal;
    }

    /// Whether an open query depends on `host`, or it has yet to be sent something.
    #[cfg(feature = "net")]
    pub(crate) fn is_in_use(&self, host: Host) -> bool {
        let depends = |query: &QueryState| query.uses(&self.cluster, host);
        self.has_output(host) || !self.queries.open_where(depends).is_empty()
    }

    /// Has nothing sent to `host` unless its writer gives this name.
    pub(crate) fn expect_name(&mut self, host: Host, name: &str) -> Result<()> {
        let remote = self.cluster.peers.find(host)?;
        let is_waiting = matches!(remote.conversation.greeting, Greeting::Sent);
        if let Some(welcome) = remote.conversation.welcome() {
            let checked = welcome.check_name(name);
            checked.map_err(|error| self.cluster.peers.blame(host, error))?;
        }

        self.cluster.peers.get(host).name = Some(name.into());
        if is_waiting {
            self.cluster.peers.send(host, Body::ExpectName(name.into()));
        }
        Ok(())
    }

    pub(crate) fn host_info(&self, host: Host) -> Result<HostInfo> {
        Ok(self.cluster.peers.find(host)?.info())
    }

    /// Takes a host out of service, and fails the queries that depend on it.
    pub(crate) fn remove_host(&mut self, host: Host, reason: &str) {
        if self.cluster.peers.find(host).is_ok() {
            self.reset(host, error!(Unreachable, "{reason}"));
            self.cluster.peers.remove(host);
            self.cluster.plans.forget_host(host);
        }
    }

    /// Forgets a connection that has ended. The queries that depend on it recover or fail, and the
    /// next thing sent to the host starts a new conversation.
    pub(crate) fn reset(&mut self, host: Host, cause: Error) {
        if self.cluster.peers.find(host).is_err() {
            return;
        }
        let cause = self.cluster.peers.blame(host, cause);
        tracing::debug!(%cause, "connection ended");

        let progress = self.cluster.peers.reset(host, &cause);
        self.cluster.plans.on_host_lost(host);
        self.cluster.jobs.on_host_lost(host);

        // Queries must see what was there before it goes, and start nothing until it has gone.
        let open = self.queries.open_where(|_| true);
        for &id in &open {
            let cluster = &mut self.cluster;
            self.queries.update(id, |query| {
                query.on_host_lost(cluster, host, &cause, progress)
            });
        }
        if progress == Progress::Welcomed {
            self.cluster
                .exchanges
                .drop_lost_outputs(&self.cluster.peers);
        }
        for id in open {
            self.queries
                .update(id, |query| query.advance(&mut self.cluster));
        }

        for question in self.questions.values_mut() {
            if question.host == host && question.answer.is_none() {
                question.answer = Some(Err(cause.clone()));
            }
        }
    }

    /// The hosts that have had something new to send since the last call.
    pub(crate) fn take_hosts_with_output(&mut self) -> impl Iterator<Item = Host> + use<> {
        self.cluster.peers.take_with_output()
    }

    /// Whether the output must be written before the call that made it returns.
    pub(crate) fn take_must_flush(&mut self) -> bool {
        std::mem::take(&mut self.has_lasting_output)
    }

    pub(crate) fn has_output(&self, host: Host) -> bool {
        let remote = self.cluster.peers.find(host);
        remote.is_ok_and(|remote| remote.conversation.has_output())
    }

    /// Makes one write to `host`. Zero means that there is nothing to send, or that `sink` is full.
    pub(crate) fn transmit(&mut self, host: Host, sink: &mut impl Write) -> Result<usize> {
        self.cluster.peers.transmit(host, sink, self.cluster.now)
    }

    /// Reads from `host` until `source` would block. After an error, the caller closes the
    /// connection and calls [`Self::reset`].
    pub(crate) fn receive(&mut self, host: Host, source: &mut impl Read) -> Result<()> {
        self.cluster.peers.find(host)?;
        loop {
            let reader = &mut self.cluster.peers.get(host).conversation.reader;
            let Some(header) = reader.header(source)? else {
                return Ok(());
            };
            if header.kind != Kind::Control {
                return Err(error!(
                    Protocol,
                    "the peer sent a plan; is it a coordinator too?"
                ));
            }
            let Some(message) = reader.message(source, header.len)? else {
                return Ok(());
            };

            self.bytes_received += header.frame_len() as u64;
            self.on_message(host, message)?;
        }
    }

    fn on_message(&mut self, host: Host, message: Message) -> Result<()> {
        let unexpected = || error!(Protocol, "the peer sent a coordinator's message");
        let body = message.body.ok_or_else(unexpected)?;
        let cluster = &mut self.cluster;
        if let Some(query) = body.reported_query() {
            self.queries
                .update(query, |query| query.on_report(cluster, host, body));
            return Ok(());
        }

        let Cluster {
            peers, plans, now, ..
        } = cluster;
        match body {
            Body::Welcome(welcome) => {
                peers.on_welcome(host, welcome)?;
                self.abort_twins(host);
            }
            Body::Refuse(problem) => return Err(problem.into()),
            Body::Alone(is_alone) => peers.on_news(host, |it| it.is_alone = is_alone),
            Body::Draining(()) => {
                peers.on_news(host, |it| it.is_draining = true);
                for id in self.queries.open_where(|_| true) {
                    self.queries
                        .update(id, |query| query.on_fitness(&self.cluster, host));
                }
            }
            Body::Goodbye(()) => peers.get(host).conversation.awaits_goodbye = false,
            Body::Want(want) => peers.send_plan(host, want.plan, want.first_chunk),
            Body::Received(total) => peers.on_receipt(host, total, *now),
            Body::SourceFailed(plan) => plans.on_source_failed(peers, host, plan, *now),
            Body::Workers(workers) => self.on_workers(host, workers),
            _ => return Err(unexpected()),
        }
        Ok(())
    }

    /// Fails the queries that have turned out to name one writer twice.
    fn abort_twins(&mut self, host: Host) {
        let Some((twin, error)) = self.cluster.peers.twin_of(host) else {
            return;
        };
        tracing::warn!(%error, "two hosts are one");

        let names_both = |query: &QueryState| query.names(host) && query.names(twin);
        for id in self.queries.open_where(names_both) {
            self.abort(id, error.clone());
        }
    }

    /// Connects to those of `hosts` that are in service, and returns their connections.
    pub(crate) fn greet(&mut self, hosts: &[Host]) -> Vec<ConnectionId> {
        let peers = &mut self.cluster.peers;
        let mut greeted = Vec::new();
        for &host in hosts {
            if !self.is_closed && peers.find(host).is_ok() {
                peers.greet(host);
                greeted.push(peers.connection(host));
            }
        }
        greeted
    }

    /// Ready once each of these connections has been welcomed, or has ended.
    pub(crate) fn poll_welcomed(&self, connections: &[ConnectionId]) -> Poll<()> {
        let peers = &self.cluster.peers;
        let is_waiting =
            |it: &ConnectionId| peers.is_current(*it) && peers.welcome(it.host).is_none();
        match connections.iter().any(is_waiting) {
            true => Poll::Pending,
            false => Poll::Ready(()),
        }
    }

    /// Returns the number by which to poll for the answer.
    pub(crate) fn ask_workers(&mut self, host: Host) -> Result<u64> {
        self.check_not_closed()?;
        self.cluster.peers.check_can_take(host, self.cluster.now)?;

        let id = self.cluster.next_id();
        self.questions.insert(id, Question { host, answer: None });
        self.cluster.peers.send(host, Body::AskWorkers(id));
        Ok(id)
    }

    fn on_workers(&mut self, host: Host, answer: Workers) {
        let question = self.questions.get_mut(&answer.question);
        let Some(question) = question.filter(|question| question.host == host) else {
            return;
        };

        let is_draining = self.cluster.peers.is_draining(host);
        let info = |id, is_free| WorkerInfo {
            id,
            is_free,
            is_draining,
        };
        let free = answer.free.iter().map(|id| info(*id, true));
        let busy = answer.busy.iter().map(|id| info(*id, false));
        let mut workers: Vec<_> = free.chain(busy).collect();
        workers.sort_unstable_by_key(|worker| worker.id);
        question.answer = Some(Ok(workers));
    }

    pub(crate) fn poll_workers(&mut self, question: u64) -> Poll<Result<Vec<WorkerInfo>>> {
        match self
            .questions
            .get_mut(&question)
            .and_then(|it| it.answer.take())
        {
            Some(answer) => Poll::Ready(answer),
            None => Poll::Pending,
        }
    }

    pub(crate) fn forget_question(&mut self, question: u64) {
        self.questions.remove(&question);
    }
}
