//! Tells hosts of the tasks that are routed to them, or that are wanted back.

use std::collections::BTreeMap;

use prost::Message as _;

use super::QueryState;
use super::hosts::ContactState;
use super::messages::{Parcel, Routed, Takers};
use super::pools::Starvation;
use crate::Result;
use crate::coordinator::core::cluster::Cluster;
use crate::coordinator::host::Host;
use crate::coordinator::outcomes::Outcome;
use crate::wire::message::{self, Body, Gang, Withdraw};

impl QueryState {
    /// Sends the tasks that have been routed, and those that pools can deal now.
    pub(super) fn send(&mut self, cluster: &mut Cluster) -> Result<()> {
        // Files go before the next tasks start, which may need the room.
        if self.wiring.is_some() {
            cluster.discards.send(&mut cluster.peers);
        }

        let mut routed = std::mem::take(&mut self.routed);
        let recalled = self.pools.deal(&mut routed, cluster.now);
        if self.pools.lack_hosts() && !self.has_attempts && self.open().opening().is_none() {
            return Err(self.starvation_error(Starvation::NoHost));
        }

        // Each host gets its tasks in the schedule's order, except that those of a gang that have a
        // worker of their own come first, and so get it before a set can.
        let gang_of = |it: &Routed| self.schedule.stage_of(it.task).gang;
        for gang in routed.chunk_by_mut(|a, b| gang_of(a) == gang_of(b)) {
            if gang_of(&gang[0]).is_some() {
                gang.sort_by_key(|it| !matches!(it.takers, Takers::Worker(_)));
            }
        }
        let gangs = self.announce_gangs(cluster, &routed);
        routed.sort_by_key(|it| it.host);

        let mut unopened = Vec::new();
        for host in routed
            .chunk_by(|a, b| a.host == b.host)
            .map(|it| it[0].host)
        {
            match &self.open().get(host).expect("the round names it").state {
                ContactState::Unopened => unopened.push(host),
                ContactState::Out(cause) | ContactState::Opening(cause) => {
                    return Err(cause.clone());
                }
                ContactState::Open | ContactState::Released => {}
            }
        }
        self.open_on(cluster, &unopened);

        let is_all = self.sends_once();
        let mut parcels = self.pack(cluster, &routed, &gangs)?.into_iter().peekable();
        let hosts = self
            .hosts
            .as_mut()
            .expect("only an open query starts tasks");
        while let Some(mut parcel) = parcels.next() {
            let is_last = parcels.peek().is_none_or(|next| next.host != parcel.host);
            parcel.message.is_final = is_all && is_last && !self.keyed.contains(&parcel.host);
            hosts.send_tasks(cluster, parcel.host, parcel.message, &parcel.lists);
        }

        self.withdraw(cluster, recalled);
        Ok(())
    }

    /// Whether no task can follow its first ones, so that a writer may release it when those end.
    pub(super) fn sends_once(&self) -> bool {
        self.wiring.is_none() && !self.has_attempts && self.pools.is_empty()
    }

    /// What each host is told of each gang that queues, by the gang's number.
    fn announce_gangs(
        &mut self,
        cluster: &mut Cluster,
        routed: &[Routed],
    ) -> BTreeMap<(u32, Host), Gang> {
        let mut announced = BTreeMap::new();
        let gang_of = |it: &Routed| self.schedule.stage_of(it.task).gang.filter(|_| self.queues);
        let hosts = self
            .hosts
            .as_mut()
            .expect("only an open query starts tasks");

        for members in routed.chunk_by(|a, b| gang_of(a) == gang_of(b)) {
            let Some(number) = gang_of(&members[0]) else {
                continue;
            };
            let mut counts: BTreeMap<Host, u32> = BTreeMap::new();
            for member in members {
                *counts.entry(member.host).or_default() += 1;
            }

            let rank = hosts.rank_gang(cluster, number, counts.keys().copied().collect());
            for (host, tasks) in counts {
                announced.insert(
                    (number, host),
                    Gang {
                        number,
                        tasks,
                        rank,
                    },
                );
            }
        }
        announced
    }

    /// Makes the messages for tasks that are in the order of their hosts, and marks those as sent.
    fn pack(
        &mut self,
        cluster: &Cluster,
        routed: &[Routed],
        gangs: &BTreeMap<(u32, Host), Gang>,
    ) -> Result<Vec<Parcel>> {
        let mut parcels: Vec<Parcel> = Vec::new();
        for &Routed {
            task: number,
            host,
            takers,
        } in routed
        {
            let task = &self.schedule.tasks[number];
            let Outcome {
                stage,
                index,
                attempt,
                ..
            } = task.outcome;
            let (inputs, lists) = match &mut self.wiring {
                Some(wiring) => wiring.inputs(cluster, task)?,
                None => Default::default(),
            };

            let failures = self.failures.get(&number).into_iter().flatten();
            let failed_here = failures.filter(|(other, _)| *other == host);
            let spec = message::Task {
                stage: stage.0,
                index,
                attempt,
                bytes: self.task_params.get(&(stage, index)).cloned(),
                inputs,
                lists: lists.iter().map(|list| list.id).collect(),
                avoid: failed_here.filter_map(|(_, worker)| *worker).collect(),
                ..message::Task::default()
            };

            let gang = self.schedule.stage_of(number).gang;
            let gang = gang.and_then(|gang| gangs.get(&(gang, host)).copied());
            let len = spec.encoded_len();
            if !parcels
                .last()
                .is_some_and(|last| last.has_room_for(host, gang, len))
            {
                parcels.push(Parcel::new(host, self.schedule.next_id(), gang));
            }
            let parcel = parcels.last_mut().expect("there is one now");
            parcel.add(spec, takers, &self.worker_sets);
            parcel.lists.extend(lists);
            parcel.check_len()?;

            self.schedule.tasks[number].outcome.host = Some(host);
            self.schedule.mark_sent(number);
        }
        Ok(parcels)
    }

    /// Asks hosts for those of these tasks back that no worker has taken.
    pub(super) fn withdraw(&self, cluster: &mut Cluster, tasks: impl IntoIterator<Item = usize>) {
        let mut by_host: BTreeMap<Host, Vec<u32>> = BTreeMap::new();
        for task in tasks.into_iter().map(|task| &self.schedule.tasks[task]) {
            if let Some(host) = task.outcome.host.filter(|host| self.is_open_on(*host)) {
                by_host.entry(host).or_default().push(task.id);
            }
        }

        for (host, tasks) in by_host {
            let query = self.open().id;
            cluster
                .peers
                .send(host, Body::Withdraw(Withdraw { query, tasks }));
        }
    }

    /// Opens the query on `hosts`, which are in order.
    pub(super) fn open_on(&mut self, cluster: &mut Cluster, hosts: &[Host]) {
        if hosts.is_empty() {
            return;
        }
        let contacts = self
            .hosts
            .as_mut()
            .expect("only an open query starts tasks");
        contacts.open(cluster, hosts, self.wiring.is_some(), self.deadline);

        if let Some(wiring) = &mut self.wiring {
            for &host in hosts {
                let ticket = contacts.get(host).expect("it has just been opened").ticket;
                wiring.on_opened(cluster, host, ticket);
            }
        }
    }
}
