//! The plans that this host has, is getting, or has been told of.
//!
//! A plan is known while some coordinator leases it or some query uses it. It is in the store only
//! as long as there is room: whoever needs it after an eviction asks for it again.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use super::ids::{Peer, Turn};
use super::needs::Needs;
use crate::plan::Digest;
use crate::store::EntryRef;

/// Where a plan's bytes are, and so what evicting it makes room in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Place {
    Arena,
    Overflow,
}

/// A plan on its way into the store.
#[derive(Debug)]
pub(crate) struct Transfer<R> {
    /// New whenever the sender changes, so that half a chunk of the last one is not finished.
    pub(crate) serial: u64,
    /// The coordinator that answers for it.
    pub(crate) owner: Peer,
    /// The other writer that is sending it in the owner's place.
    pub(crate) pull: Option<Pull>,
    /// Whether all its chunks so far have come from `owner`, who is then to blame if they are wrong.
    pub(crate) is_all_from_owner: bool,
    pub(crate) was_compressed: bool,
    pub(crate) next_chunk: u32,
    /// When a byte last came, and when a whole chunk last did.
    pub(crate) moved_at: Instant,
    pub(crate) advanced_at: Instant,
    pub(crate) hasher: blake3::Hasher,
    pub(crate) room: R,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Pull {
    pub(crate) source: Peer,
    /// The id that its chunks carry.
    pub(crate) id: u64,
    pub(crate) timeout: Duration,
}

impl<R> Transfer<R> {
    pub(crate) fn sender(&self) -> Peer {
        self.pull.map_or(self.owner, |pull| pull.source)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Stored {
    pub(crate) entry: EntryRef,
    pub(crate) place: Place,
    pub(crate) was_compressed: bool,
}

#[derive(Debug)]
pub(crate) enum State<R> {
    /// Not yet asked for, or evicted.
    Absent,
    Arriving(Box<Transfer<R>>),
    Present(Stored),
}

/// One coordinator's open queries for a plan.
#[derive(Clone, Copy, Debug)]
pub(crate) struct User {
    /// What that coordinator calls the plan.
    pub(crate) plan_id: u64,
    pub(crate) queries: usize,
}

#[derive(Debug)]
pub(crate) struct CachedPlan<R> {
    pub(crate) len: u64,
    pub(crate) state: State<R>,
    pub(crate) leases: usize,
    pub(crate) users: BTreeMap<Peer, User>,
    /// The batches that have a round to publish, and those of them that wait only for the plan.
    pub(crate) waiters: BTreeSet<Turn>,
    pub(crate) parked: BTreeSet<Turn>,
    /// How many rounds in the store hold it, so that evicting it would free nothing.
    pub(crate) pins: usize,
    last_used: u64,
}

/// The one index that a plan is in, with its key there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Listing {
    None,
    Missing { first_waiter: Turn, len: u64 },
    Arriving,
    Idle { place: Place, last_used: u64 },
    Unpinned { place: Place, first_waiter: Turn },
}

impl<R> CachedPlan<R> {
    fn listing(&self) -> Listing {
        let first_waiter = self.waiters.first().copied();
        match (&self.state, first_waiter) {
            (State::Absent, None) => Listing::None,
            (State::Absent, Some(first_waiter)) => Listing::Missing {
                first_waiter,
                len: self.len,
            },
            (State::Arriving(_), _) => Listing::Arriving,
            (State::Present(_), _) if self.pins != 0 => Listing::None,
            (State::Present(stored), _) if self.users.is_empty() => Listing::Idle {
                place: stored.place,
                last_used: self.last_used,
            },
            (State::Present(stored), _) => Listing::Unpinned {
                place: stored.place,
                first_waiter: first_waiter.unwrap_or(Turn::MAX),
            },
        }
    }
}

#[derive(Debug)]
pub(crate) struct PlanCache<R> {
    plans: HashMap<Digest, CachedPlan<R>>,
    last_use: u64,
    /// Absent plans that batches are going to need.
    missing: Needs,
    arriving: BTreeSet<Digest>,
    /// Present plans that no query uses, by place and last use.
    idle: BTreeMap<(Place, u64), Digest>,
    /// Present plans that queries use but no round holds, by place and how soon they are needed.
    unpinned: BTreeSet<(Place, Turn, Digest)>,
}

impl<R> PlanCache<R> {
    pub(crate) fn new() -> Self {
        Self {
            plans: HashMap::new(),
            last_use: 0,
            missing: Needs::default(),
            arriving: BTreeSet::new(),
            idle: BTreeMap::new(),
            unpinned: BTreeSet::new(),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.plans.len()
    }

    pub(crate) fn find(&self, digest: Digest) -> Option<&CachedPlan<R>> {
        self.plans.get(&digest)
    }

    /// A plan that is leased or in use.
    pub(crate) fn get(&self, digest: Digest) -> &CachedPlan<R> {
        &self.plans[&digest]
    }

    pub(crate) fn transfer_mut(&mut self, digest: Digest) -> Option<&mut Transfer<R>> {
        match &mut self.plans.get_mut(&digest)?.state {
            State::Arriving(transfer) => Some(transfer),
            State::Absent | State::Present(_) => None,
        }
    }

    /// Changes a plan that is leased or in use, and files it anew.
    pub(crate) fn change<T>(
        &mut self,
        digest: Digest,
        change: impl FnOnce(&mut CachedPlan<R>) -> T,
    ) -> T {
        let plan = self.plans.get_mut(&digest);
        let plan = plan.expect("a plan stays while it is leased or in use");
        let before = plan.listing();
        let result = change(plan);
        let after = plan.listing();

        if before != after {
            self.unlist(digest, before);
            self.list(digest, after);
        }
        result
    }

    /// Records a new query's use of a plan.
    pub(crate) fn add_query(&mut self, digest: Digest, len: u64, peer: Peer, plan_id: u64) {
        self.plans.entry(digest).or_insert_with(|| CachedPlan {
            len,
            state: State::Absent,
            leases: 0,
            users: BTreeMap::new(),
            waiters: BTreeSet::new(),
            parked: BTreeSet::new(),
            pins: 0,
            last_used: 0,
        });

        self.last_use += 1;
        let last_used = self.last_use;
        self.change(digest, |plan| {
            plan.last_used = last_used;
            if matches!(plan.state, State::Absent) {
                plan.len = len;
            }

            let user = plan.users.entry(peer).or_insert(User {
                plan_id,
                queries: 0,
            });
            user.plan_id = plan_id;
            user.queries += 1;
        });
    }

    /// Undoes [`Self::add_query`]. Returns whether that was the coordinator's last.
    pub(crate) fn remove_query(&mut self, digest: Digest, peer: Peer) -> bool {
        self.change(digest, |plan| {
            let user = plan.users.get_mut(&peer).expect("its query was added");
            user.queries -= 1;

            let was_last = user.queries == 0;
            if was_last {
                plan.users.remove(&peer);
            }
            was_last
        })
    }

    /// Forgets a plan that is neither leased nor in use. Returns its entry, for the caller to close.
    pub(crate) fn remove_if_unwanted(&mut self, digest: Digest) -> Option<EntryRef> {
        let plan = self.get(digest);
        if plan.leases != 0 || !plan.users.is_empty() {
            return None;
        }

        let entry = self.evict(digest);
        self.plans.remove(&digest);
        entry
    }

    /// Makes a plan absent. Returns its entry, for the caller to close.
    pub(crate) fn evict(&mut self, digest: Digest) -> Option<EntryRef> {
        match self.change(digest, |plan| {
            std::mem::replace(&mut plan.state, State::Absent)
        }) {
            State::Present(stored) => Some(stored.entry),
            State::Absent | State::Arriving(_) => None,
        }
    }

    /// The plan that the batch at `turn` must leave room for. Its own plan serves both.
    pub(crate) fn headroom(&self, turn: Turn, own: Digest) -> Option<u64> {
        let own_waiter = self.get(own).waiters.first().copied();
        self.missing.largest_before(turn, own_waiter)
    }

    /// The idle plan in `place` that was used least recently.
    pub(crate) fn oldest_idle(&self, place: Place) -> Option<Digest> {
        let (_, digest) = self.idle.range((place, 0)..=(place, u64::MAX)).next()?;
        Some(*digest)
    }

    /// Of the plans in `place` that are in use but that no round holds, the one needed last.
    pub(crate) fn last_needed(&self, place: Place, except: Digest) -> Option<Digest> {
        let plans = self
            .unpinned
            .range((place, 0, [0; 32])..=(place, Turn::MAX, [u8::MAX; 32]));
        let mut digests = plans.map(|(_, _, digest)| *digest);
        digests.rfind(|digest| *digest != except)
    }

    pub(crate) fn arriving(&self) -> Vec<Digest> {
        self.arriving.iter().copied().collect()
    }

    fn list(&mut self, digest: Digest, listing: Listing) {
        match listing {
            Listing::None => {}
            Listing::Missing { first_waiter, len } => self.missing.insert(first_waiter, len),
            Listing::Arriving => _ = self.arriving.insert(digest),
            Listing::Idle { place, last_used } => _ = self.idle.insert((place, last_used), digest),
            Listing::Unpinned {
                place,
                first_waiter,
            } => _ = self.unpinned.insert((place, first_waiter, digest)),
        }
    }

    fn unlist(&mut self, digest: Digest, listing: Listing) {
        match listing {
            Listing::None => {}
            Listing::Missing { first_waiter, len } => self.missing.remove(first_waiter, len),
            Listing::Arriving => _ = self.arriving.remove(&digest),
            Listing::Idle { place, last_used } => _ = self.idle.remove(&(place, last_used)),
            Listing::Unpinned {
                place,
                first_waiter,
            } => _ = self.unpinned.remove(&(place, first_waiter, digest)),
        }
    }
}
