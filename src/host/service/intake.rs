//! Getting a plan into the store, once, however many queries and coordinators ask for it.
//!
//! A chunk counts only if it is the next one of the transfer in progress, and any other is read and
//! dropped. So either side can abandon or restart a transfer without agreeing on it first.

use std::collections::BTreeMap;
use std::io::Read;
use std::time::{Duration, Instant};

use super::queries::QueryId;
use super::{LOCK_PATIENCE, Peer, Service};
use crate::error::error;
use crate::plan::Tag;
use crate::store::{Cause, EntryRef, Request};
use crate::wire::frame::{CHUNK_BYTES, Header, Kind};
use crate::wire::message::{Body, Common};
use crate::wire::wire_plan::Digest;
use crate::{Error, ErrorKind, Keep, Key, Reservation, Result};

/// A sender that is silent for this long loses its transfer to another that needs the same plan.
const STALL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct StoredPlan {
    len: u64,
    state: State,
    /// Coordinators that hold a lease, and open queries. With neither, the record goes.
    leases: usize,
    queries: usize,
    last_used: u64,
    place: Place,
}

/// Where a plan's bytes are, and so what evicting it makes room in.
#[derive(Clone, Copy, Debug)]
enum Place {
    Arena,
    Overflow,
}

impl Place {
    fn of(is_overflow: bool) -> Self {
        if is_overflow {
            Self::Overflow
        } else {
            Self::Arena
        }
    }
}

/// The plans that are present and that no query uses: for each place, by their last use.
#[derive(Default)]
pub(super) struct IdlePlans([BTreeMap<u64, Digest>; 2]);

impl IdlePlans {
    fn insert(&mut self, digest: Digest, plan: &StoredPlan) {
        self.0[plan.place as usize].insert(plan.last_used, digest);
    }

    fn remove(&mut self, plan: &StoredPlan) {
        self.0[plan.place as usize].remove(&plan.last_used);
    }

    fn oldest(&self, place: Place) -> Option<Digest> {
        self.0[place as usize].values().next().copied()
    }
}

#[derive(Debug)]
enum State {
    /// Not yet asked for, or evicted.
    Absent,
    Arriving(Box<Transfer>),
    Present(EntryRef),
}

#[derive(Debug)]
struct Transfer {
    serial: u64,
    sender: Peer,
    next_chunk: u32,
    moved_at: Instant,
    hasher: blake3::Hasher,
    reservation: Reservation,
}

impl Service {
    /// Records a new query's use of its plan, and the coordinator's lease.
    pub(super) fn use_plan(&mut self, peer: Peer, common: &Common) -> Result<Digest> {
        let digest = Digest::try_from(&common.digest[..])
            .map_err(|_| error!(Protocol, "the peer sent a malformed digest"))?;
        let now = self.next_id();
        let is_new_lease = match self.connection(peer)?.plans.get(&common.plan) {
            Some(other) if *other != digest => {
                return Err(error!(Protocol, "the peer gave two plans one id"));
            }
            known => known.is_none(),
        };
        self.connection(peer)?.plans.insert(common.plan, digest);
        let absent = StoredPlan {
            len: 0,
            state: State::Absent,
            leases: 0,
            queries: 0,
            last_used: 0,
            place: Place::Arena,
        };
        let plan = self.plans.entry(digest).or_insert(absent);
        self.idle_plans.remove(plan);
        plan.leases += usize::from(is_new_lease);
        plan.queries += 1;
        plan.last_used = now;
        Ok(digest)
    }

    /// Undoes a query's part of [`Self::use_plan`], after the query has been removed.
    pub(super) fn unuse_plan(&mut self, digest: Digest) {
        let Some(plan) = self.plans.get_mut(&digest) else {
            return;
        };
        plan.queries -= 1;
        // A coordinator stops sending a plan when its last query for it ends.
        if let State::Arriving(transfer) = &plan.state
            && !self
                .queries
                .iter()
                .any(|((peer, _), query)| *peer == transfer.sender && query.digest == digest)
        {
            plan.state = State::Absent;
        }
        if plan.queries == 0 && matches!(plan.state, State::Present(_)) {
            self.idle_plans.insert(digest, plan);
        }
        self.drop_if_unwanted(digest);
    }

    pub(super) fn forget_plan(&mut self, peer: Peer, id: u64) {
        let Some(digest) = self
            .peers
            .get_mut(&peer)
            .and_then(|connection| connection.plans.remove(&id))
        else {
            return;
        };
        self.plans.entry(digest).and_modify(|plan| plan.leases -= 1);
        self.drop_if_unwanted(digest);
    }

    fn drop_if_unwanted(&mut self, digest: Digest) {
        if self
            .plans
            .get(&digest)
            .is_some_and(|plan| plan.leases + plan.queries == 0)
        {
            self.evict(digest);
            self.plans.remove(&digest);
        }
    }

    /// Ends the lease in the store. Rounds that still hold the plan keep its bytes.
    pub(super) fn evict(&mut self, digest: Digest) {
        if let Some(plan) = self.plans.get_mut(&digest)
            && let State::Present(entry) = std::mem::replace(&mut plan.state, State::Absent)
        {
            self.idle_plans.remove(plan);
            self.writer.close(entry, Cause::LeaseEnded);
        }
    }

    /// The entry of a query's plan, or `None` while it is on its way.
    pub(super) fn obtain_plan(&mut self, id: QueryId, follows: bool) -> Result<Option<EntryRef>> {
        let (peer, query) = (id.0, &self.queries[&id]);
        let (digest, plan_id, len) = (query.digest, query.common.plan, query.common.plan_len);
        match &self.plans[&digest].state {
            State::Present(entry) => return Ok(Some(*entry)),
            State::Arriving(transfer)
                if transfer.sender == peer || transfer.moved_at.elapsed() < STALL =>
            {
                return Ok(None);
            }
            _ => self.evict(digest),
        }
        if len == 0 {
            return Err(error!(Damaged, "the plan is empty, without even a header"));
        }
        let keep = Keep::plan();
        let request = Request::new(Key::from_digest(digest), len as usize, Tag::PLAN, &keep);
        let reservation = self.reserve(request)?;
        let (serial, hasher) = (self.next_id(), blake3::Hasher::new());
        let transfer = Transfer {
            serial,
            sender: peer,
            next_chunk: 0,
            moved_at: Instant::now(),
            hasher,
            reservation,
        };
        self.plans.entry(digest).and_modify(|plan| {
            (plan.len, plan.place) = (len, Place::of(transfer.reservation.is_overflow()));
            plan.state = State::Arriving(Box::new(transfer));
        });
        if !follows {
            self.send(peer, Body::Want(plan_id));
        }
        Ok(None)
    }

    /// Reserves room, evicting idle plans, least recently used first, before it spills out of the
    /// arena: sending one again costs less than mapping overflow in every reader of every query.
    pub(super) fn reserve(&mut self, mut request: Request<'_>) -> Result<Reservation> {
        request.may_overflow = !self.writer.fits_arena(request.len);
        loop {
            let full = match self.writer.try_reserve(&request, LOCK_PATIENCE.into()) {
                Err(error) if error.kind() == ErrorKind::Full => error,
                done => return done,
            };
            if self.writer.is_reclaiming() && (request.may_overflow || self.writer.lacks_entries())
            {
                return Err(error!(TimedOut, "room is still being reclaimed"));
            }
            // A plan in the arena is of no use to the overflow, except for the entry that it takes.
            let for_its_entry = || {
                self.idle_plans
                    .oldest(Place::Arena)
                    .filter(|_| self.writer.lacks_entries())
            };
            match self
                .idle_plans
                .oldest(Place::of(request.may_overflow))
                .or_else(for_its_entry)
            {
                Some(digest) => {
                    tracing::debug!(bytes = self.plans[&digest].len, "evicting an idle plan");
                    self.evict(digest);
                }
                None if request.may_overflow => return Err(full),
                None => request.may_overflow = true,
            }
        }
    }

    /// Reads one chunk, straight into the store if it is not compressed. False if it is incomplete.
    pub(super) fn read_chunk(
        &mut self,
        peer: Peer,
        header: Header,
        source: &mut impl Read,
    ) -> Result<bool> {
        let Some(connection) = self
            .peers
            .get_mut(&peer)
            .filter(|connection| connection.greeted)
        else {
            return Err(error!(Protocol, "the peer did not begin with a greeting"));
        };
        let wanted = connection.plans.get(&header.plan).and_then(|digest| {
            match &mut self.plans.get_mut(digest)?.state {
                State::Arriving(transfer)
                    if (transfer.sender, transfer.next_chunk) == (peer, header.chunk) =>
                {
                    Some((*digest, transfer))
                }
                _ => None,
            }
        });
        // A transfer that began in the middle of this chunk has not got its first bytes.
        let identity = wanted
            .as_ref()
            .map(|(digest, transfer)| (*digest, transfer.serial));
        if connection.reader.is_at_body_start() {
            connection.transfer = identity;
        }
        let Some((digest, transfer)) = wanted.filter(|_| connection.transfer == identity) else {
            return Ok(connection.reader.body(source, header.len)?.is_some());
        };

        transfer.moved_at = Instant::now();
        let len = transfer.reservation.remaining().min(CHUNK_BYTES);
        let target = transfer.reservation.unfilled(len)?;
        let is_whole = if header.kind == Kind::Chunk && header.len == len {
            if !connection.reader.body_into(source, target)? {
                return Ok(false);
            }
            true
        } else {
            let Some(body) = connection.reader.body(source, header.len)? else {
                return Ok(false);
            };
            header.kind == Kind::Lz4Chunk
                && lz4_flex::block::decompress_into(&body, target).is_ok_and(|got| got == len)
        };
        // Hashing each chunk as it lands finds it still in the cache.
        transfer.hasher.update(target);
        transfer.reservation.advance(len);
        transfer.next_chunk += 1;
        if !is_whole || transfer.reservation.remaining() == 0 {
            self.end_transfer(peer, digest, is_whole);
        }
        Ok(true)
    }

    fn end_transfer(&mut self, peer: Peer, digest: Digest, is_whole: bool) {
        let Some(plan) = self.plans.get_mut(&digest) else {
            return;
        };
        let State::Arriving(transfer) = std::mem::replace(&mut plan.state, State::Absent) else {
            return;
        };
        let published = if is_whole && transfer.hasher.finalize() == digest {
            self.writer.commit(transfer.reservation)
        } else {
            Err(error!(
                Damaged,
                "the plan of {} bytes arrived corrupt: it does not match its digest", plan.len
            ))
        };
        match published {
            Ok(entry) => {
                tracing::debug!(bytes = plan.len, "plan received");
                plan.state = State::Present(entry);
                self.stats.plans_received += 1;
            }
            Err(error) => self.fail_senders_queries(peer, digest, &error),
        }
        self.advance_waiting();
    }

    /// Other coordinators' queries for the same plan go on, and are asked for their own copies.
    fn fail_senders_queries(&mut self, peer: Peer, digest: Digest, error: &Error) {
        let is_its = |id: &&QueryId| {
            id.0 == peer
                && self
                    .queries
                    .get(id)
                    .is_some_and(|query| query.digest == digest)
        };
        let ids: Vec<_> = self.waiting.iter().filter(is_its).copied().collect();
        ids.into_iter().for_each(|id| self.fail(id, error));
    }
}
