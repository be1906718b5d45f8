//! One turn of a writer or a coordinator: what reaches it, and what it sends.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::task::{Poll, Wake};
use std::time::Duration;

use super::judge::Spec;
use super::machine::FakeWriter;
use super::network::{Arrival, End};
use super::world::World;
use crate::ErrorKind;
use crate::coordinator::Interest;
use crate::error::error;
use crate::host::core::SocketRequest;
use crate::wire::frame::Unblocked;

struct QueryWaker(Sender<usize>, usize);

impl Wake for QueryWaker {
    fn wake(self: Arc<Self>) {
        self.0.send(self.1).unwrap();
    }
}

impl World {
    pub(super) fn deliver(&mut self, end: End, arrival: Arrival) {
        match end {
            End::Coordinator { number, host } => {
                let coordinator = &mut self.coordinators[number];
                let host = coordinator.hosts[host];
                coordinator.dispatcher.tick(self.now);

                match arrival {
                    Arrival::Bytes(bytes) => {
                        coordinator
                            .dispatcher
                            .receive(host, &mut Unblocked(&bytes))
                            .unwrap();
                    }
                    Arrival::Closed => {
                        let index = host.index;
                        let excused =
                            |spec: &Spec| spec.job.is_some() || spec.hosts().any(|it| it == index);
                        self.judge.excuse(ErrorKind::Unreachable, excused);
                        coordinator
                            .dispatcher
                            .reset(host, error!(Unreachable, "it is gone"));
                        self.network.close(end, &mut self.rng, self.now);
                    }
                }
                self.flush_coordinator(number);
            }
            End::Writer { host, .. } if self.hosts[host].paused_until.is_some() => {
                self.hosts[host].unread.push((end, arrival));
            }
            End::Writer { host, peer } => self.with_writer(host, |world, writer| match arrival {
                // It has closed a source whose bytes were waiting while it was stopped.
                _ if !world.network.is_open(end) => {}
                Arrival::Bytes(bytes) => {
                    writer
                        .read_from(peer, &mut Unblocked(&bytes), world.now)
                        .unwrap();
                }
                Arrival::Closed => {
                    writer.disconnect(peer, "the connection was lost", world.now);
                    world.network.close(end, &mut world.rng, world.now);
                }
            }),
        }
    }

    pub(super) fn step_writer(&mut self, host: usize) {
        self.hosts[host].paused_until = None;
        for (end, arrival) in std::mem::take(&mut self.hosts[host].unread) {
            self.deliver(end, arrival);
        }

        self.hosts[host].store.borrow_mut().is_ringing = false;
        self.with_writer(host, |world, writer| {
            let timeout = writer.step(world.now).max(Duration::from_micros(10));
            world.hosts[host].step_at = world.now + timeout;
        });

        if self.hosts[host]
            .writer
            .as_ref()
            .is_some_and(FakeWriter::is_drained)
        {
            self.judge.coverage.note("drained");
            self.stop_writer(host);
        }
    }

    /// Gives a writer one turn, checks its bounds, and carries what it has to send.
    fn with_writer(&mut self, host: usize, act: impl FnOnce(&mut Self, &mut FakeWriter)) {
        let mut writer = self.hosts[host]
            .writer
            .take()
            .expect("a dead writer has no sockets");
        let store = Rc::clone(&self.hosts[host].store);
        {
            let mut store = store.borrow_mut();
            store.is_locked = store.locked_until.is_some_and(|until| self.now < until);
            store.lock_waits = 0;
        }

        act(self, &mut writer);

        let lock_waits = store.borrow().lock_waits;
        assert!(
            lock_waits <= 1,
            "a turn waited {lock_waits} times for the lock"
        );
        if lock_waits == 1 {
            self.judge.coverage.note("lock wait");
        }

        for request in writer.connections.take_requests() {
            match request {
                SocketRequest::Open(peer, source) => {
                    let end = End::Writer { host, peer };
                    if self.hosts[host].is_firewalled {
                        self.network.open(end, None, self.now);
                    } else {
                        self.connect(end, Self::host_at(&source.resolved));
                    }
                }
                SocketRequest::Close(peer) => {
                    self.network
                        .close(End::Writer { host, peer }, &mut self.rng, self.now);
                }
            }
        }
        for peer in writer.connections.take_with_output() {
            let mut bytes = Vec::new();
            while writer.connections.transmit(peer, &mut bytes).unwrap() != 0 {}
            self.network
                .send(End::Writer { host, peer }, bytes, &mut self.rng, self.now);
        }
        self.hosts[host].writer = Some(writer);
    }

    fn connect(&mut self, end: End, host: usize) {
        match &mut self.hosts[host].writer {
            Some(writer) => {
                let other = End::Writer {
                    host,
                    peer: writer.connect(),
                };
                self.network.open(end, Some(other), self.now);
            }
            None => self.network.refuse(end, &mut self.rng, self.now),
        }
    }

    /// Takes a query's result, or else waits to be woken for it.
    pub(super) fn watch(&mut self, number: usize, query: usize) {
        let coordinator = &mut self.coordinators[number];
        let id = coordinator.queries[&query];

        let job = self.judge.records[query].spec.job;
        let successes = job.map(|_| coordinator.dispatcher.successes(id).unwrap());

        match coordinator.dispatcher.poll_result(id) {
            Poll::Ready(result) => {
                coordinator.queries.remove(&query);
                self.judge.on_end(query, result, self.now);
                if let Some((job, successes)) = job.zip(successes) {
                    self.on_round_of_job(job, query, successes);
                }
            }
            Poll::Pending => {
                let waker = Arc::new(QueryWaker(coordinator.woken.0.clone(), query)).into();
                coordinator
                    .dispatcher
                    .watch(id, Interest::Milestones, &waker);
            }
        }
    }

    /// Collects a coordinator's results, and carries what it has to send.
    pub(super) fn flush_coordinator(&mut self, number: usize) {
        let coordinator = &mut self.coordinators[number];
        coordinator.dispatcher.tick(self.now);

        // A query is looked at only when it has woken its waiter, so a lost wake-up shows as a hang.
        for waker in coordinator.dispatcher.take_wakers() {
            waker.wake();
        }
        for query in coordinator.woken.1.try_iter().collect::<Vec<_>>() {
            self.watch(number, query);
        }

        let dispatcher = &mut self.coordinators[number].dispatcher;
        dispatcher.tick(self.now);
        for host in dispatcher.take_hosts_with_output() {
            let mut bytes = Vec::new();
            while self.coordinators[number]
                .dispatcher
                .transmit(host, &mut bytes)
                .unwrap()
                != 0
            {}

            let end = End::Coordinator {
                number,
                host: host.index,
            };
            if !self.network.is_open(end) {
                self.connect(end, host.index);
            }
            self.network.send(end, bytes, &mut self.rng, self.now);
        }
    }
}
