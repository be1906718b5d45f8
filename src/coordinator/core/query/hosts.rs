//! The hosts of one query, and what each must be told when the query changes or ends.
//!
//! ```text
//! Unopened ──▶ Open ──▶ Released (by its writer, after its final tasks)
//!              ▲  │
//!      Opened  │  │ refused or lost
//!              │  ▼
//!        Opening ◀─▶ Out
//! ```
//!
//! Only a host of a pool is opened late, or again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use bytes::Bytes;
use rustc_hash::{FxHashMap, FxHashSet};

use super::contents::Contents;
use super::reading::SharedList;
use crate::Error;
use crate::coordinator::core::QueryId;
use crate::coordinator::core::cluster::Cluster;
use crate::coordinator::host::Host;
use crate::error::prefix;
use crate::wire::message::{
    Body, GangName, List, Open, Stop, StopMode, Tasks, WireKey, micros_until,
};

/// What a query asks of one host.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Demand {
    /// The most tasks that must run there at once.
    pub(super) widest: u32,
    /// The most tasks that it has there at once, and the length of their own parameters.
    pub(super) tasks: u64,
    pub(super) task_bytes: u64,
    /// It has tasks or readers there that cannot go elsewhere.
    pub(super) is_essential: bool,
}

#[derive(Clone, Debug)]
pub(super) enum ContactState {
    Unopened,
    /// It has been out, and gets no tasks until it has answered.
    Opening(Error),
    Open,
    Released,
    Out(Error),
}

#[derive(Debug)]
pub(super) struct Contact {
    pub(super) demand: Demand,
    pub(super) state: ContactState,
    pub(super) ticket: u64,
    /// The shared lists that it has been sent.
    lists: FxHashSet<u32>,
}

impl Contact {
    /// Whether its writer has the query, or may have, so that its reports count.
    pub(super) fn is_open(&self) -> bool {
        matches!(self.state, ContactState::Opening(_) | ContactState::Open)
    }
}

/// A gang with a rank, for which hosts are setting workers aside.
#[derive(Debug)]
struct RankedGang {
    hosts: Vec<Host>,
    unready: BTreeSet<Host>,
}

#[derive(Debug)]
pub(super) struct Hosts {
    pub(super) id: QueryId,
    pub(super) contents: Contents,
    key: WireKey,
    job: Option<u64>,
    /// The encoded part of `Open` that is the same for all.
    common: Bytes,
    contacts: FxHashMap<Host, Contact>,
    gangs: BTreeMap<u32, RankedGang>,
}

impl Hosts {
    pub(super) fn new(
        cluster: &mut Cluster,
        contents: Contents,
        key: WireKey,
        job: Option<u64>,
        common: Bytes,
        demands: &BTreeMap<Host, Demand>,
    ) -> Self {
        if let Some(job) = job {
            cluster.jobs.add_user(job);
        }
        let contact = |demand| Contact {
            demand,
            state: ContactState::Unopened,
            ticket: 0,
            lists: FxHashSet::default(),
        };

        Self {
            id: cluster.next_id(),
            contents,
            key,
            job,
            common,
            contacts: demands
                .iter()
                .map(|(host, it)| (*host, contact(*it)))
                .collect(),
            gangs: BTreeMap::new(),
        }
    }

    pub(super) fn get(&self, host: Host) -> Option<&Contact> {
        self.contacts.get(&host)
    }

    pub(super) fn set_state(&mut self, host: Host, state: ContactState) {
        self.contact(host).state = state;
    }

    /// The hosts that are out, in order, each with the cause.
    pub(super) fn out(&self) -> BTreeMap<Host, &Error> {
        let contacts = self.contacts.iter();
        let out = contacts.filter_map(|(host, contact)| match &contact.state {
            ContactState::Out(cause) => Some((*host, cause)),
            _ => None,
        });
        out.collect()
    }

    /// Why the first host that is being tried again was out.
    pub(super) fn opening(&self) -> Option<&Error> {
        self.contacts.values().find_map(|it| match &it.state {
            ContactState::Opening(cause) => Some(cause),
            _ => None,
        })
    }

    /// Opens the query on `hosts`, which are in order, and are unopened or out.
    pub(super) fn open(
        &mut self,
        cluster: &mut Cluster,
        hosts: &[Host],
        has_mailboxes: bool,
        deadline: Option<Instant>,
    ) {
        let plan = &self.contents.registered_plan;
        let deliveries = plan.lease(cluster, hosts);
        let mut offers = self.contents.lease_broadcasts(cluster, hosts);

        for (&host, delivery) in hosts.iter().zip(deliveries) {
            let broadcasts = offers.remove(&host).unwrap_or_default();
            let unasked = broadcasts.iter().filter(|it| it.follows).map(|it| it.id);
            let unasked = Vec::from_iter(unasked);

            // Each opening has a ticket of its own, as the last one's directory may still be going.
            let contact = self.contacts.get_mut(&host).expect("the round names it");
            contact.ticket = if has_mailboxes {
                cluster.new_ticket()
            } else {
                0
            };
            contact.state = match &contact.state {
                ContactState::Out(cause) => ContactState::Opening(cause.clone()),
                _ => ContactState::Open,
            };
            let open = Open {
                query: self.id,
                common: None,
                remaining_us: micros_until(deadline, cluster.now),
                plan_follows: delivery.follows,
                plan_source: delivery.source,
                broadcasts,
                widest: contact.demand.widest,
                tasks: contact.demand.tasks,
                task_bytes: contact.demand.task_bytes,
                ticket: contact.ticket,
                wants_answer: matches!(contact.state, ContactState::Opening(_)),
            };

            let peers = &mut cluster.peers;
            peers.send_with(host, Body::Open(open), &self.common);
            for id in delivery
                .follows
                .then_some(plan.id)
                .into_iter()
                .chain(unasked)
            {
                peers.send_plan(host, id, 0);
            }
            if let Some(job) = self.job {
                cluster.jobs.add_host(job, host);
            }
        }
    }

    /// Sends tasks, after those of their `lists` that the host lacks.
    pub(super) fn send_tasks(
        &mut self,
        cluster: &mut Cluster,
        host: Host,
        tasks: Tasks,
        lists: &[SharedList],
    ) {
        let query = self.id;
        for list in lists {
            if self.contact(host).lists.insert(list.id) {
                let head = List {
                    query,
                    id: list.id,
                    bytes: Bytes::new(),
                };
                cluster
                    .peers
                    .send_with(host, Body::List(head), &list.message);
            }
        }
        cluster
            .peers
            .send(host, Body::Tasks(Tasks { query, ..tasks }));
    }

    /// The rank of a gang that is about to be sent to `hosts`, if it needs one.
    pub(super) fn rank_gang(
        &mut self,
        cluster: &mut Cluster,
        number: u32,
        hosts: Vec<Host>,
    ) -> Option<u64> {
        let is_alone = hosts.iter().all(|host| cluster.peers.is_alone_on(*host));
        let rank = cluster.gangs.rank(is_alone, cluster.now)?;

        let unready = hosts.iter().copied().collect();
        self.gangs.insert(number, RankedGang { hosts, unready });
        Some(rank)
    }

    /// Starts a gang if `host` is the last to have set workers aside for it.
    pub(super) fn on_set_aside(&mut self, cluster: &mut Cluster, host: Host, name: GangName) {
        let Some(gang) = self.gangs.get_mut(&name.number) else {
            return;
        };
        gang.unready.remove(&host);
        if !gang.unready.is_empty() {
            return;
        }

        for &host in &gang.hosts {
            cluster.peers.send(host, Body::Go(name));
        }
        self.gangs.remove(&name.number);
        cluster.gangs.settle(1);
    }

    /// Lets `host` have a gang's workers back, unless the word to start is on its way.
    pub(super) fn on_recall(&mut self, cluster: &mut Cluster, host: Host, name: GangName) {
        if let Some(gang) = self.gangs.get_mut(&name.number) {
            gang.unready.insert(host);
            cluster.peers.send(host, Body::Yield(name));
        }
    }

    pub(super) fn renew(&self, cluster: &mut Cluster, deadline: Option<Instant>) {
        for host in self.open_hosts() {
            cluster.peers.renew(host, self.id, deadline);
        }
    }

    pub(super) fn hurry(&self, cluster: &mut Cluster) {
        for host in self.open_hosts() {
            cluster.peers.send(host, Body::Hurry(self.id));
        }
    }

    pub(super) fn finish(&mut self, cluster: &mut Cluster) {
        self.forget_gangs(cluster);
        for host in self.open_hosts() {
            cluster
                .peers
                .send(host, self.stop(StopMode::Finish, "", None));
        }
    }

    /// Notes that a host that is still connected no longer has the query.
    pub(super) fn on_closed(&mut self, cluster: &mut Cluster, host: Host, state: ContactState) {
        self.let_go_of(cluster, host);
        self.on_lost(host, state);
    }

    /// Notes that a connection has taken all of the query's state there with it.
    pub(super) fn on_lost(&mut self, host: Host, state: ContactState) {
        let contact = self.contact(host);
        contact.state = state;
        contact.lists.clear();
    }

    /// Ends the query on every host.
    pub(super) fn close(mut self, cluster: &mut Cluster, mode: StopMode, reason: &str) {
        self.forget_gangs(cluster);
        for (&host, contact) in &self.contacts {
            match contact.state {
                ContactState::Opening(_) | ContactState::Open => {
                    self.let_go_of(cluster, host);
                    cluster.peers.send(host, self.stop(mode, reason, None));
                }
                // Its late readers are to learn the cause too.
                ContactState::Released if mode != StopMode::Release => {
                    cluster
                        .peers
                        .send(host, self.stop(mode, reason, Some(self.key)));
                }
                _ => {}
            }
        }

        if let Some(job) = self.job {
            cluster.jobs.remove_user(job, &mut cluster.peers);
        }
    }

    fn forget_gangs(&mut self, cluster: &mut Cluster) {
        cluster.gangs.settle(std::mem::take(&mut self.gangs).len());
    }

    fn let_go_of(&self, cluster: &mut Cluster, host: Host) {
        self.contents.release(&mut cluster.peers, host);
        cluster
            .peers
            .get(host)
            .conversation
            .renewals
            .remove(&self.id);
    }

    fn contact(&mut self, host: Host) -> &mut Contact {
        self.contacts.get_mut(&host).expect("the round names it")
    }

    fn open_hosts(&self) -> impl Iterator<Item = Host> {
        let open = self
            .contacts
            .iter()
            .filter(|(_, contact)| contact.is_open());
        open.map(|(host, _)| *host)
    }

    fn stop(&self, mode: StopMode, reason: &str, key: Option<WireKey>) -> Body {
        Body::Stop(Stop {
            query: self.id,
            mode: mode as i32,
            reason: brief(reason),
            key,
        })
    }
}

/// A store keeps less of a reason than this anyway.
pub(in crate::coordinator::core) fn brief(reason: &str) -> String {
    prefix(reason, 1024).into()
}
