//! All the hosts of a coordinator, and the link that their connections share.

use std::collections::{BTreeSet, HashMap};
use std::io::Write;
use std::time::Instant;

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::QueryId;
use super::conversation::{Compression, Conversation, Greeting, NeededPlan, Route};
use crate::coordinator::host::{Host, HostInfo, HostState};
use crate::error::error;
use crate::wire::chunk::{Outgoing, chunk_count};
use crate::wire::message::{Body, Hello, Welcome};
use crate::wire::{DueChunk, PacedSender};
use crate::{Error, Result};

/// One of the connections that a host has had, or is yet to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ConnectionId {
    pub(super) host: Host,
    serial: u64,
}

/// How far a connection had come when it ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Progress {
    /// Not a byte had left, so its writer can have run nothing.
    Unsent,
    Sent,
    Welcomed,
}

/// What outlasts a connection.
#[derive(Debug, Default)]
pub(super) struct RemoteHost {
    pub(super) address: String,
    pub(super) route: Route,
    /// The name that its writer must give: the engine's choice, or else the first that it gave.
    pub(super) name: Option<String>,
    pub(super) advertised: Option<String>,
    /// Another host of this coordinator that has turned out to be the same writer.
    twin: Option<Host>,
    last_error: Option<Error>,
    /// How many of its connections have ended, and whether anything has left on this one.
    resets: u64,
    has_sent: bool,
    pub(super) conversation: Conversation,
}

impl RemoteHost {
    /// Where workers and other writers reach it.
    pub(super) fn public_address(&self) -> &str {
        self.advertised.as_deref().unwrap_or(&self.address)
    }

    pub(super) fn info(&self) -> HostInfo {
        HostInfo {
            address: self.address.clone(),
            state: match self.conversation.greeting {
                Greeting::NotSent => HostState::Disconnected,
                Greeting::Sent => HostState::Connecting,
                Greeting::Welcomed(..) => HostState::Connected,
            },
            name: self.name.clone(),
            advertised: self.advertised.clone(),
            is_draining: self.conversation.welcome().is_some_and(|it| it.is_draining),
            error: self.last_error.clone(),
        }
    }
}

/// What the sending of plans has come to.
#[derive(Debug, Default)]
pub(super) struct Traffic {
    pub(super) bytes_sent: u64,
    pub(super) plan_transfers: u64,
}

#[derive(Debug)]
pub(crate) struct Peers {
    origin: u64,
    compression: Compression,
    /// An index is not used again, so a stale [`Host`] names nobody.
    hosts: FxHashMap<usize, Box<RemoteHost>>,
    added: usize,
    /// The host that each connected writer was first seen as.
    instances: HashMap<u64, Host>,
    sender: PacedSender<usize>,
    /// Hosts that have had something to send since [`Self::take_with_output`].
    with_output: BTreeSet<usize>,
    pub(super) traffic: Traffic,
}

impl Peers {
    pub(super) fn new(origin: u64, compression: Compression) -> Self {
        Self {
            origin,
            compression,
            hosts: FxHashMap::default(),
            added: 0,
            instances: HashMap::new(),
            sender: PacedSender::new(),
            with_output: BTreeSet::new(),
            traffic: Traffic::default(),
        }
    }

    pub(super) fn add(&mut self, address: &str) -> Host {
        let index = self.added;
        self.added += 1;

        let remote = RemoteHost {
            address: address.into(),
            ..RemoteHost::default()
        };
        self.hosts.insert(index, Box::new(remote));
        self.host(index)
    }

    /// It must have been [reset](Self::reset), which takes it out of everything else.
    pub(super) fn remove(&mut self, host: Host) {
        self.hosts.remove(&host.index);
    }

    pub(super) fn host(&self, index: usize) -> Host {
        Host {
            coordinator: self.origin,
            index,
        }
    }

    /// In no particular order.
    pub(super) fn iter(&self) -> impl Iterator<Item = (Host, &RemoteHost)> {
        self.hosts
            .iter()
            .map(|(index, remote)| (self.host(*index), &**remote))
    }

    /// Any host that the engine names.
    pub(super) fn find(&self, host: Host) -> Result<&RemoteHost> {
        if host.coordinator != self.origin {
            return Err(error!(
                InvalidInput,
                "that is a host of another coordinator"
            ));
        }
        match self.hosts.get(&host.index) {
            Some(remote) => Ok(remote),
            None => Err(error!(
                InvalidInput,
                "that host has been forgotten, or its link has been released; keep a link while its \
                 host is in use"
            )),
        }
    }

    /// A host that is in service.
    pub(super) fn get(&mut self, host: Host) -> &mut RemoteHost {
        let remote = self.hosts.get_mut(&host.index);
        remote.expect("nothing is sent to a host that has been removed")
    }

    /// Says which host an error is from. A query can outlive a host that it is done with.
    pub(super) fn blame(&self, host: Host, error: Error) -> Error {
        match self.hosts.get(&host.index) {
            Some(remote) => error.on_host(&remote.address),
            None => error,
        }
    }

    pub(super) fn send(&mut self, host: Host, body: Body) {
        self.send_with(host, body, &Bytes::new());
    }

    /// Sends `body` merged with `shared`, which is another message's encoding.
    pub(super) fn send_with(&mut self, host: Host, body: Body, shared: &Bytes) {
        self.greet(host);
        self.with_output.insert(host.index);
        self.get(host).conversation.send(body, shared);
    }

    /// Begins a conversation, unless there is one.
    pub(super) fn greet(&mut self, host: Host) {
        let origin = self.origin;
        let remote = self.get(host);
        if !matches!(remote.conversation.greeting, Greeting::NotSent) {
            return;
        }

        remote.conversation.greet(Hello {
            origin,
            has_receipts: remote.route.is_paced(),
            ..Hello::new()
        });
        if let Some(name) = remote.name.clone() {
            remote
                .conversation
                .send(Body::ExpectName(name), &Bytes::new());
        }
        self.with_output.insert(host.index);
    }

    /// Has a writer let go of everything, as it would at the end of the connection.
    pub(super) fn say_goodbye(&mut self, host: Host) {
        let remote = self.get(host);
        remote.resets += 1;
        remote.conversation.awaits_goodbye = true;
        self.send(host, Body::Goodbye(()));
    }

    pub(super) fn renew(&mut self, host: Host, query: QueryId, deadline: Option<Instant>) {
        self.get(host).conversation.renewals.insert(query, deadline);
        self.with_output.insert(host.index);
    }

    /// An error ends the connection.
    pub(super) fn on_welcome(&mut self, host: Host, welcome: Welcome) -> Result<()> {
        let remote = self.get(host);
        if !matches!(remote.conversation.greeting, Greeting::Sent) {
            return Err(error!(Protocol, "the peer sent a message out of turn"));
        }
        if let Some(expected) = &remote.name {
            welcome.check_name(expected)?;
        }

        let text = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
        remote.name = text(&welcome.name);
        remote.advertised = text(&welcome.advertised);
        remote.last_error = None;

        let instance = welcome.instance;
        remote.conversation.greeting = Greeting::Welcomed(Box::new(welcome));
        let first = *self.instances.entry(instance).or_insert(host);
        if first != host {
            self.get(host).twin = Some(first);
        }
        Ok(())
    }

    /// Forgets a connection that has ended. The next thing sent begins a new one.
    pub(super) fn reset(&mut self, host: Host, cause: &Error) -> Progress {
        let remote = self.get(host);
        remote.last_error = Some(cause.clone());
        remote.twin = None;
        remote.resets += 1;
        let has_sent = std::mem::take(&mut remote.has_sent);

        let ended = std::mem::take(&mut remote.conversation);
        self.with_output.remove(&host.index);
        self.sender.remove(host.index);

        if let Some(info) = ended.welcome()
            && self.instances.get(&info.instance) == Some(&host)
        {
            self.instances.remove(&info.instance);
        }

        match ended.greeting {
            Greeting::Welcomed(_) => Progress::Welcomed,
            _ if has_sent => Progress::Sent,
            _ => Progress::Unsent,
        }
    }

    /// Notes that a query needs a plan or a broadcast on `host`.
    pub(super) fn need_plan(&mut self, host: Host, id: u64, plan: &Outgoing, source: Option<Host>) {
        let needed = self.get(host).conversation.needed.entry(id);
        let needed = needed.or_insert_with(|| NeededPlan {
            plan: plan.clone(),
            queries: 0,
            source: source.map(|source| source.index),
        });
        needed.queries += 1;
    }

    /// Undoes [`Self::need_plan`]. A transfer that nobody needs any more stops where it is.
    pub(super) fn release_plan(&mut self, host: Host, id: u64) {
        let conversation = &mut self.get(host).conversation;
        let needed = conversation
            .needed
            .get_mut(&id)
            .expect("the query has contacted the host");
        needed.queries -= 1;

        if needed.queries == 0 {
            conversation.needed.remove(&id);
            conversation.unpaced.cancel(id);
            self.sender.cancel(host.index, id);
        }
    }

    pub(super) fn send_plan(&mut self, host: Host, id: u64, first_chunk: u32) {
        let conversation = &mut self.get(host).conversation;
        // If it is not needed, the `Stop` that says so is on its way.
        let Some(needed) = conversation.needed.get(&id) else {
            return;
        };

        let len = needed.plan.len();
        let chunks = first_chunk..chunk_count(len);
        if conversation.has_receipts && !PacedSender::<usize>::is_exempt(len) {
            self.sender.cancel(host.index, id);
            self.sender.push(host.index, id, len, chunks);
        } else {
            conversation.unpaced.cancel(id);
            conversation.unpaced.push(id, len, chunks);
            self.with_output.insert(host.index);
        }
    }

    pub(super) fn on_receipt(&mut self, host: Host, total: u64, now: Instant) {
        self.sender.on_receipt(host.index, total, now);
    }

    pub(super) fn is_holding_chunks_back(&self) -> bool {
        self.sender.is_holding_back()
    }

    /// Queues the chunks that the shared link has room for.
    pub(super) fn release_chunks(&mut self, now: Instant) {
        if !self.sender.is_holding_back() {
            return;
        }
        self.sender.suspend_silent(now);

        while let Some((index, due)) = self.sender.pop() {
            self.send_chunk(self.host(index), due, now);
            self.with_output.insert(index);
        }
    }

    fn send_chunk(&mut self, host: Host, due: DueChunk, now: Instant) {
        let remote = self
            .hosts
            .get_mut(&host.index)
            .expect("the host is in service");
        let may_compress = match self.compression {
            Compression::Never => false,
            Compression::OnSlowLinks => !remote.route.is_fast,
            Compression::Always => true,
        };
        let conversation = &mut remote.conversation;
        let bytes = conversation.send_chunk(due, may_compress);

        if conversation.has_receipts {
            self.sender.on_sent(host.index, bytes, now);
        }
        if due.is_last {
            self.traffic.plan_transfers += 1;
        }
    }

    /// Makes one write to `host`.
    pub(super) fn transmit(
        &mut self,
        host: Host,
        sink: &mut impl Write,
        now: Instant,
    ) -> Result<usize> {
        if !self.find(host)?.conversation.has_output() {
            return Ok(0);
        }
        while let Some(due) = self.get(host).conversation.top_up() {
            self.send_chunk(host, due, now);
        }

        let written = self.get(host).conversation.write_to(sink, now)?;
        self.traffic.bytes_sent += written as u64;
        self.get(host).has_sent |= written != 0;
        Ok(written)
    }

    pub(super) fn take_with_output(&mut self) -> impl Iterator<Item = Host> + use<> {
        let coordinator = self.origin;
        let indexes = std::mem::take(&mut self.with_output);
        indexes
            .into_iter()
            .map(move |index| Host { coordinator, index })
    }
}

/// What is known of each host's writer.
impl Peers {
    pub(super) fn connection(&self, host: Host) -> ConnectionId {
        let serial = self.hosts[&host.index].resets;
        ConnectionId { host, serial }
    }

    pub(super) fn is_current(&self, connection: ConnectionId) -> bool {
        let remote = self.hosts.get(&connection.host.index);
        remote.is_some_and(|remote| remote.resets == connection.serial)
    }

    /// Where workers reach a host, and the instance of its writer. Nothing is left of a host that
    /// has been lost since, and no writer answers to that.
    pub(super) fn whereabouts(&self, host: Host) -> (String, u64) {
        let remote = self.hosts.get(&host.index);
        let address = remote.map_or("", |remote| remote.public_address());
        (
            address.into(),
            self.welcome(host).map_or(0, |it| it.instance),
        )
    }

    /// The first of the hosts on this machine that `is_wanted`, and whose last connection has not failed.
    pub(super) fn own_host(&self, is_wanted: impl Fn(Host) -> bool) -> Option<Host> {
        let own = self.iter().filter(|(host, remote)| {
            remote.route.is_local && remote.last_error.is_none() && is_wanted(*host)
        });
        own.map(|(host, _)| host).min()
    }

    /// Whether this is the only coordinator of the host's writer.
    pub(super) fn is_alone_on(&self, host: Host) -> bool {
        self.welcome(host).is_some_and(|it| it.is_alone)
    }

    pub(super) fn is_draining(&self, host: Host) -> bool {
        self.welcome(host).is_some_and(|it| it.is_draining)
    }

    /// Changes what a writer said in its Welcome.
    pub(super) fn on_news(&mut self, host: Host, change: impl FnOnce(&mut Welcome)) {
        if let Greeting::Welcomed(welcome) = &mut self.get(host).conversation.greeting {
            change(welcome);
        }
    }

    /// Fails if a host is to be asked for nothing new.
    pub(super) fn check_can_take(&self, host: Host, now: Instant) -> Result<()> {
        let checked = self.find(host)?.conversation.check_backlog(now);
        checked.map_err(|error| self.blame(host, error))
    }

    /// Why a host would probably not take a new query.
    pub(super) fn doubt(&self, host: Host) -> Option<Error> {
        if self.is_draining(host) {
            return Some(self.blame(host, error!(Busy, "the writer is draining").of_drain()));
        }
        self.hosts.get(&host.index)?.last_error.clone()
    }

    /// Another host that is connected to the same writer, and the error of a round that names both.
    pub(super) fn twin_of(&self, host: Host) -> Option<(Host, Error)> {
        let twin = self.hosts.get(&host.index)?.twin?;
        if self.welcome(twin)?.instance != self.welcome(host)?.instance {
            return None;
        }

        let error = error!(
            AlreadyExists,
            "it is the same writer as host {}; name each writer once in a round",
            self.hosts[&twin.index].address
        );
        Some((twin, self.blame(host, error)))
    }

    pub(super) fn welcome(&self, host: Host) -> Option<&Welcome> {
        self.hosts.get(&host.index)?.conversation.welcome()
    }
}
