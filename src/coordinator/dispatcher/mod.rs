//! The coordinator's state machine. `hosts` has the connections and plans, `start` the beginning of
//! a query, `query` the rest of its life, and `calls` what its handle asks for.

mod calls;
mod hosts;
mod query;
mod start;

use std::collections::{BTreeSet, HashMap};
use std::io::Read;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::task::Waker;
use std::time::Instant;

use super::round::Host;
use crate::error::error;
use crate::wire::frame::Kind;
use crate::wire::message::{Body, Cancel, VERSIONS, WireKey};
use crate::wire::wire_plan::{Digest, DropListener};
use crate::{Error, Key, Result};
pub(crate) use calls::LocalWork;
use hosts::{Hosts, KnownPlan};
use query::Query;

pub(crate) type QueryId = u64;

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

pub(crate) struct Dispatcher {
    origin: u64,
    compress: bool,
    hosts: Hosts,
    /// Hosts that have had something to send since [`Self::take_stirred`].
    stirred: BTreeSet<usize>,
    plans: HashMap<Digest, KnownPlan>,
    drop_listener: Arc<DropListener>,
    dropped_plans: Receiver<Digest>,
    queries: HashMap<QueryId, Query>,
    timers: BTreeSet<(Instant, QueryId)>,
    /// The last number given to a query or a plan.
    last_id: u64,
    /// To be woken once the caller has let go of its lock.
    wakers: Vec<Waker>,
    stats: CoordinatorStats,
    closed: bool,
}

impl Dispatcher {
    /// `on_plan_drop` is woken when a plan is dropped; [`Self::tick`] then ends its leases.
    pub(crate) fn new(origin: u64, compress: bool, on_plan_drop: Waker) -> Self {
        let (sender, dropped_plans) = channel();
        Self {
            origin,
            compress,
            hosts: Hosts::default(),
            stirred: BTreeSet::new(),
            plans: HashMap::new(),
            drop_listener: Arc::new(DropListener {
                sender,
                waker: on_plan_drop,
            }),
            dropped_plans,
            queries: HashMap::new(),
            timers: BTreeSet::new(),
            last_id: 0,
            wakers: Vec::new(),
            stats: CoordinatorStats::default(),
            closed: false,
        }
    }

    pub(crate) fn stats(&self) -> CoordinatorStats {
        CoordinatorStats {
            queries: self.queries.len(),
            plans: self.plans.len(),
            ..self.stats
        }
    }

    pub(crate) fn take_wakers(&mut self) -> Vec<Waker> {
        std::mem::take(&mut self.wakers)
    }

    /// Acts on the deadlines that have passed and the plans that have been dropped.
    pub(crate) fn tick(&mut self) {
        while let Some(&(due, query)) = self.timers.first()
            && due <= Instant::now()
        {
            self.timers.pop_first();
            self.on_timer(query);
        }
        while let Ok(digest) = self.dropped_plans.try_recv() {
            self.on_plan_dropped(digest);
        }
    }

    pub(crate) fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|(due, _)| *due)
    }

    /// Reads from `host` until `source` would block. After an error, the caller closes the
    /// connection and calls [`Self::reset`].
    pub(crate) fn receive(&mut self, host: Host, source: &mut impl Read) -> Result<()> {
        loop {
            let reader = &mut self.hosts[host.index].reader;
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
            self.stats.bytes_received += header.frame_len() as u64;
            match message.body {
                Some(Body::Welcome(version))
                    if (VERSIONS.oldest..=VERSIONS.newest).contains(&version) => {}
                Some(Body::Welcome(version)) => {
                    return Err(error!(
                        WrongVersion,
                        "the writer chose protocol version {version}, which was not offered"
                    ));
                }
                Some(Body::Refuse(problem)) => return Err(problem.into()),
                Some(Body::Want(plan)) => self.on_want(host, plan),
                Some(Body::Report(report)) => self.on_report(host, report),
                Some(Body::Goodbye(())) => self.hosts[host.index].awaits_goodbye = false,
                // A newer writer's message that this build can do without.
                None => {}
                Some(_) => return Err(error!(Protocol, "the peer sent a coordinator's message")),
            }
        }
    }

    /// Cancels `key` on the hosts of its query or, if it has none just now, on every host.
    pub(crate) fn cancel_key(&mut self, key: Key, reason: &str) -> Result<()> {
        let wire_key = round_key(key)?;
        if self.abort_where(|query| query.key == key, &cancelled(reason)) == 0 {
            self.broadcast(&Body::CancelKey(Cancel {
                key: wire_key,
                reason: brief(reason),
            }));
        }
        Ok(())
    }

    pub(crate) fn end_session(&mut self, session: crate::Session, reason: &str) -> Result<()> {
        let key = round_key(Key::new(session.number(), 0, 0).with_origin(session.origin()))?;
        self.abort_where(
            |query| query.key.session() == Some(session),
            &cancelled(reason),
        );
        self.broadcast(&Body::EndSession(Cancel {
            key,
            reason: brief(reason),
        }));
        Ok(())
    }

    /// Cancels every query, and says goodbye to every host that has heard from us.
    pub(crate) fn close(&mut self) {
        if std::mem::replace(&mut self.closed, true) {
            return;
        }
        self.abort_where(|_| true, &cancelled("the coordinator closed"));
        self.plans.clear();
        for index in self.hosts.indexes() {
            if self.hosts[index].greeted {
                self.hosts[index].awaits_goodbye = true;
                self.outbox(index).send(Body::Goodbye(()));
            }
        }
    }

    /// A host that has not answered [`Self::close`] yet.
    pub(crate) fn unanswered_goodbye(&self) -> Option<&str> {
        self.hosts
            .iter()
            .find(|host| host.awaits_goodbye)
            .map(|host| host.name.as_str())
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

fn round_key(key: Key) -> Result<WireKey> {
    WireKey::new(key).ok_or_else(|| {
        error!(
            InvalidInput,
            "{key} is a digest; a round needs session.query.round"
        )
    })
}

fn cancelled(reason: &str) -> Error {
    error!(Cancelled, "{reason}")
}

/// A store keeps less of a reason than this anyway.
fn brief(reason: &str) -> String {
    crate::error::prefix(reason, 1024).into()
}
