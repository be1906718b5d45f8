//! Joins the coordinator's parts: keeps the time, and takes each host's messages to whom they are for.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::task::{Poll, Waker};
use std::time::Instant;

use super::QueryId;
use super::conversation::{Greeting, Route};
use super::demands::check_twin;
use super::query::QueryState;
use super::shared::{Settings, Shared};
use super::table::QueryTable;
use crate::coordinator::host::{Host, HostInfo, WorkerInfo};
use crate::error::error;
use crate::wire::frame::Kind;
use crate::wire::message::{Body, Delay, Ended, Message, Started, Trouble, Workers};
use crate::{Error, Result};

/// What a [`Coordinator`](crate::Coordinator) has done, and what it holds now.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CoordinatorStats {
    /// How many times a whole plan has been sent to a host.
    pub plan_transfers: u64,
    /// Protocol bytes written, to all hosts.
    pub bytes_sent: u64,
    /// Protocol bytes read, from all hosts.
    pub bytes_received: u64,
    /// Plans hashed. It is once per plan, whatever the number of hosts.
    #[doc(hidden)]
    pub plans_hashed: u64,
    /// Chunks of 64 KiB put through the compressor. It is at most once each.
    #[doc(hidden)]
    pub chunks_compressed: u64,
    /// Queries whose handles exist now.
    pub queries: usize,
    /// Plans that are leased on hosts now.
    pub plans: usize,
}

/// A request for a host's workers.
struct Question {
    host: Host,
    answer: Option<Result<Vec<WorkerInfo>>>,
}

pub(crate) struct Dispatcher {
    pub(super) shared: Shared,
    pub(super) queries: QueryTable,
    questions: BTreeMap<u64, Question>,
    bytes_received: u64,
    pub(super) plans_hashed: u64,
    pub(super) is_closed: bool,
    /// Whether something has been sent that must not be lost if the process exits right away.
    pub(super) has_lasting_output: bool,
}

impl Dispatcher {
    /// `on_plan_drop` is woken when a plan is dropped; [`Self::tick`] then ends its leases.
    pub(crate) fn new(settings: Settings, on_plan_drop: Waker, now: Instant) -> Self {
        Self {
            shared: Shared::new(settings, on_plan_drop, now),
            queries: QueryTable::default(),
            questions: BTreeMap::new(),
            bytes_received: 0,
            plans_hashed: 0,
            is_closed: false,
            has_lasting_output: false,
        }
    }

    /// Sets the time, and does what has become due. Call it before and after anything else.
    pub(crate) fn tick(&mut self, now: Instant) {
        self.shared.now = now;

        while let Some(id) = self.queries.first_due(now) {
            self.queries
                .update(id, |query| query.on_timer(&mut self.shared));
        }
        self.shared.tend_plans();
    }

    pub(crate) fn next_timer(&self) -> Option<Instant> {
        let first = self.queries.next_timer();
        first.into_iter().chain(self.shared.next_timer()).min()
    }

    pub(crate) fn take_wakers(&mut self) -> Vec<Waker> {
        self.queries.take_wakers()
    }

    pub(crate) fn stats(&self) -> CoordinatorStats {
        let traffic = &self.shared.peers.traffic;
        CoordinatorStats {
            plan_transfers: traffic.plan_transfers,
            bytes_sent: traffic.bytes_sent,
            bytes_received: self.bytes_received,
            plans_hashed: self.plans_hashed,
            chunks_compressed: traffic.chunks_compressed,
            queries: self.queries.len(),
            plans: self.shared.plans.len(),
        }
    }

    pub(super) fn abort(&mut self, id: QueryId, error: Error) {
        self.queries
            .update(id, |query| query.abort(&mut self.shared, error));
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
        self.shared.peers.add(address)
    }

    /// Whether it is paced takes effect with the next connection.
    #[cfg_attr(not(any(test, feature = "net")), expect(dead_code))]
    pub(crate) fn set_route(&mut self, host: Host, route: Route) {
        self.shared.peers.get(host).route = route;
    }

    /// Has new queries for `host` refused with `refusal`, or taken again. It ends with the connection.
    #[cfg(feature = "net")]
    pub(crate) fn set_refusal(&mut self, host: Host, refusal: Option<Error>) {
        self.shared.peers.get(host).conversation.refusal = refusal;
    }

    /// Whether an open query depends on `host`, or it has yet to be sent something.
    #[cfg(feature = "net")]
    pub(crate) fn is_in_use(&self, host: Host) -> bool {
        let depends = |query: &QueryState| query.depends_on(&self.shared, host);
        self.has_output(host) || !self.queries.open_where(depends).is_empty()
    }

    /// Has nothing sent to `host` unless its writer gives this name.
    pub(crate) fn expect_name(&mut self, host: Host, name: &str) -> Result<()> {
        let remote = self.shared.peers.find(host)?;
        let is_waiting = matches!(remote.conversation.greeting, Greeting::Sent);
        if let Some(welcome) = remote.conversation.welcome() {
            let checked = welcome.check_name(name);
            checked.map_err(|error| self.shared.peers.blame(host, error))?;
        }

        self.shared.peers.get(host).name = Some(name.into());
        if is_waiting {
            self.shared.peers.send(host, Body::ExpectName(name.into()));
        }
        Ok(())
    }

    pub(crate) fn host_info(&self, host: Host) -> Result<HostInfo> {
        Ok(self.shared.peers.find(host)?.info())
    }

    /// Takes a host out of service, and fails the queries that depend on it.
    pub(crate) fn remove_host(&mut self, host: Host, reason: &str) {
        if self.shared.peers.find(host).is_ok() {
            self.reset(host, error!(Unreachable, "{reason}"));
            self.shared.peers.remove(host);
            self.shared.relays.forget_host(host);
        }
    }

    /// Forgets a connection that has ended, and fails the queries that depend on it. The next thing
    /// sent to the host starts a new conversation.
    pub(crate) fn reset(&mut self, host: Host, cause: Error) {
        if self.shared.peers.find(host).is_err() {
            return;
        }
        let cause = self.shared.peers.blame(host, cause);
        tracing::debug!(%cause, "connection ended");

        let doomed = self
            .queries
            .open_where(|query| query.depends_on(&self.shared, host));
        self.shared.on_host_lost(host, &cause);
        self.queries.on_host_lost(host);

        for id in doomed {
            self.abort(id, cause.clone());
        }
        for question in self.questions.values_mut() {
            if question.host == host && question.answer.is_none() {
                question.answer = Some(Err(cause.clone()));
            }
        }
    }

    /// The hosts that have had something new to send since the last call.
    pub(crate) fn take_hosts_with_output(&mut self) -> impl Iterator<Item = Host> + use<> {
        self.shared.peers.take_with_output()
    }

    /// Whether the output must be written before the call that made it returns.
    pub(crate) fn take_must_flush(&mut self) -> bool {
        std::mem::take(&mut self.has_lasting_output)
    }

    pub(crate) fn has_output(&self, host: Host) -> bool {
        let remote = self.shared.peers.find(host);
        remote.is_ok_and(|remote| remote.conversation.has_output())
    }

    /// Makes one write to `host`. Zero means that there is nothing to send, or that `sink` is full.
    pub(crate) fn transmit(&mut self, host: Host, sink: &mut impl Write) -> Result<usize> {
        self.shared.peers.transmit(host, sink, self.shared.now)
    }

    /// Reads from `host` until `source` would block. After an error, the caller closes the
    /// connection and calls [`Self::reset`].
    pub(crate) fn receive(&mut self, host: Host, source: &mut impl Read) -> Result<()> {
        self.shared.peers.find(host)?;
        loop {
            let reader = &mut self.shared.peers.get(host).conversation.reader;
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
        let shared = &mut self.shared;
        match message.body {
            Some(
                body @ (Body::Refused(Trouble { query, .. })
                | Body::Failed(Trouble { query, .. })
                | Body::Published(query)
                | Body::Started(Started { query, .. })
                | Body::Ended(Ended { query, .. })
                | Body::LacksRoom(Delay { query, .. })
                | Body::LacksWorker(Delay { query, .. })),
            ) => {
                _ = self
                    .queries
                    .update(query, |query| query.on_report(shared, host, body))
            }
            Some(Body::Alone(_) | Body::Draining(())) => {}
            Some(Body::Want(want)) => shared.peers.send_plan(host, want.plan, want.first_chunk),
            Some(Body::Received(total)) => shared.peers.on_receipt(host, total, shared.now),
            Some(Body::SourceFailed(plan)) => shared.on_source_failed(host, plan),
            Some(Body::Workers(workers)) => self.on_workers(host, workers),
            Some(Body::Goodbye(())) => shared.peers.get(host).conversation.awaits_goodbye = false,
            Some(Body::Refuse(problem)) => return Err(problem.into()),

            Some(Body::Welcome(welcome)) => {
                shared.peers.on_welcome(host, welcome)?;
                self.abort_twins(host);
            }
            _ => return Err(error!(Protocol, "the peer sent a coordinator's message")),
        }
        Ok(())
    }

    /// Fails the queries that have turned out to name one writer twice.
    fn abort_twins(&mut self, host: Host) {
        let remote = self.shared.peers.get(host);
        let (Some(twin), Some(info)) = (remote.twin, remote.conversation.welcome()) else {
            return;
        };
        let instance = info.instance;
        let Err(error) = check_twin(&self.shared, twin, instance) else {
            return;
        };
        let error = self.shared.peers.blame(host, error);
        tracing::warn!(%error, "two hosts are one");

        let names_both = |query: &QueryState| {
            let contacts = query.contacts.as_ref();
            contacts.is_some_and(|it| it.has_contacted(host) && it.has_contacted(twin))
        };
        for id in self.queries.open_where(names_both) {
            self.abort(id, error.clone());
        }
    }

    /// Returns the number by which to poll for the answer.
    pub(crate) fn ask_workers(&mut self, host: Host) -> Result<u64> {
        self.check_not_closed()?;
        let backlog = self
            .shared
            .peers
            .find(host)?
            .conversation
            .check_backlog(self.shared.now);
        backlog.map_err(|error| self.shared.peers.blame(host, error))?;

        let id = self.shared.next_id();
        self.questions.insert(id, Question { host, answer: None });
        self.shared.peers.send(host, Body::AskWorkers(id));
        Ok(id)
    }

    fn on_workers(&mut self, host: Host, answer: Workers) {
        let question = self.questions.get_mut(&answer.question);
        let Some(question) = question.filter(|question| question.host == host) else {
            return;
        };

        let free = answer
            .free
            .iter()
            .map(|&id| WorkerInfo { id, is_free: true });
        let busy = answer
            .busy
            .iter()
            .map(|&id| WorkerInfo { id, is_free: false });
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
