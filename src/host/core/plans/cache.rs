//! The contents that this host has, is getting, or has been told of, and the room that they take.
//!
//! A *content* is a plan or a broadcast. It is known while some coordinator leases it or some query
//! uses it. It is in the store only as long as there is room: whoever needs it after an eviction asks
//! for it again.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use crate::host::core::connections::Peer;
use crate::host::core::needs::{Needs, SetId, class_of};
use crate::plan::{Digest, Tag};
use crate::store::{Cause, EntryRef, HostStore, MIN_DIRECT_BYTES, Regions, Request, Room};
use crate::{Error, ErrorKind, Keep, Key, Result};

/// Workers cache their views of broadcasts, and take a moment to see that one has gone. For this
/// long, its room counts as on its way back. That also outlasts a coordinator's spare.
const LINGER: Duration = Duration::from_millis(2500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ContentKind {
    Plan,
    /// With the type of its bytes.
    Broadcast(Tag),
}

/// A content, as one coordinator describes it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Declared {
    /// What that coordinator calls it.
    pub(crate) id: u64,
    pub(crate) digest: Digest,
    pub(crate) len: u64,
    pub(crate) kind: ContentKind,
}

/// What making room for a content has come to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Obtained {
    /// Someone must now be asked for its bytes.
    Room,
    /// It is empty, or its coordinator has put it in the store.
    Whole,
}

/// Where a content's bytes are, and so what evicting it makes room in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Region {
    Arena,
    Overflow,
}

#[derive(Debug)]
enum Presence<R> {
    /// Not yet asked for, or evicted.
    Absent,
    Arriving(Box<R>),
    Present(EntryRef, Region),
    /// A broadcast that is its coordinator's own copy, so that evicting it would free nothing.
    Borrowed(EntryRef),
}

/// One coordinator's open queries for a content.
#[derive(Clone, Copy, Debug)]
pub(super) struct User {
    /// What that coordinator calls the content.
    pub(super) id: u64,
    queries: usize,
}

#[derive(Debug)]
struct Content<R> {
    len: u64,
    kind: ContentKind,
    presence: Presence<R>,
    /// Whether it came in compressed chunks, and so is worth compressing when it is passed on.
    was_compressed: bool,
    leases: usize,
    users: BTreeMap<Peer, User>,
    /// The task sets that need it for a round which they have yet to publish.
    waiters: BTreeSet<SetId>,
    /// How many task sets hold it, so that it is not to be evicted.
    pins: usize,
    last_used: u64,
}

/// The one index that a content is in, with its key there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Listing {
    None,
    Missing { first_waiter: SetId, len: u64 },
    Arriving,
    Idle { region: Region, last_used: u64 },
    Unpinned { region: Region, first_waiter: SetId },
}

impl<R> Content<R> {
    fn listing(&self) -> Listing {
        let first_waiter = self.waiters.first().copied();
        match (&self.presence, first_waiter) {
            (Presence::Absent, None) | (Presence::Borrowed(_), _) => Listing::None,
            (Presence::Absent, Some(first_waiter)) => Listing::Missing {
                first_waiter,
                len: self.len,
            },
            (Presence::Arriving(_), _) => Listing::Arriving,
            (Presence::Present(..), _) if self.pins != 0 => Listing::None,
            (&Presence::Present(_, region), _) if self.users.is_empty() => Listing::Idle {
                region,
                last_used: self.last_used,
            },
            (&Presence::Present(_, region), _) => Listing::Unpinned {
                region,
                first_waiter: first_waiter.unwrap_or(SetId::MAX),
            },
        }
    }
}

/// The part of a content that can be read from the store.
#[derive(Clone, Copy, Debug)]
pub(super) struct Landed {
    pub(super) entry: EntryRef,
    pub(super) len: u64,
    pub(super) kind: ContentKind,
    /// How many of its bytes, from the start, are there.
    pub(super) filled: u64,
    pub(super) was_compressed: bool,
}

/// Who is asking for room, which decides what may be evicted and what must be left free.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Demand<'a> {
    /// What the asker needs in the store. None of these is evicted for it.
    pub(crate) contents: &'a [Digest],
    /// Its place in line, if it must leave headroom for those before it.
    pub(crate) place: Option<SetId>,
    /// The largest round of those.
    pub(crate) earlier_round: Option<u64>,
    /// A task could start now, which is worth evicting what someone will need later.
    pub(crate) is_urgent: bool,
}

/// Why there is no room to be had.
#[derive(Debug)]
pub(crate) enum Obstacle {
    /// Another writer holds the lock.
    Lock,
    Full(Error),
    /// There is room, or is about to be, but not for this asker yet.
    NotYet(Error),
    /// The asker's query fails.
    Fatal(Error),
}

impl From<Error> for Obstacle {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

/// Methods that take a digest panic unless it is leased or in use, or say otherwise.
#[derive(Debug)]
pub(crate) struct Cache<R> {
    contents: HashMap<Digest, Content<R>>,
    last_use: u64,
    /// Absent contents that task sets are going to need.
    missing: Needs,
    /// How many waiting sets need each number of contents.
    waiters_by_width: BTreeMap<usize, usize>,
    arriving: BTreeSet<Digest>,
    /// Present contents that no query uses, by region and last use.
    idle: BTreeMap<(Region, u64), Digest>,
    /// Present contents that queries use but none holds, by region and how soon they are needed.
    unpinned: BTreeSet<(Region, SetId, Digest)>,
    /// Broadcasts that have gone and are still viewed, each with the first tick that saw it so.
    lingering: Vec<(EntryRef, Option<Instant>)>,
}

/// Who leases and uses what.
impl<R: Room> Cache<R> {
    pub(crate) fn new() -> Self {
        Self {
            contents: HashMap::new(),
            last_use: 0,
            missing: Needs::default(),
            waiters_by_width: BTreeMap::new(),
            arriving: BTreeSet::new(),
            idle: BTreeMap::new(),
            unpinned: BTreeSet::new(),
            lingering: Vec::new(),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.contents.len()
    }

    /// Records a new query's use of a content.
    pub(crate) fn add_user(&mut self, peer: Peer, declared: Declared) {
        let Declared {
            id,
            digest,
            len,
            kind,
        } = declared;
        self.contents.entry(digest).or_insert_with(|| Content {
            len,
            kind,
            presence: Presence::Absent,
            was_compressed: false,
            leases: 0,
            users: BTreeMap::new(),
            waiters: BTreeSet::new(),
            pins: 0,
            last_used: 0,
        });

        self.last_use += 1;
        let last_used = self.last_use;
        self.change(digest, |content| {
            content.last_used = last_used;
            if matches!(content.presence, Presence::Absent) {
                (content.len, content.kind) = (len, kind);
            }

            let user = content.users.entry(peer).or_insert(User { id, queries: 0 });
            user.id = id;
            user.queries += 1;
        });
    }

    /// Undoes [`Self::add_user`]. Returns whether that was the coordinator's last query for it.
    pub(crate) fn remove_user(&mut self, digest: Digest, peer: Peer) -> bool {
        self.change(digest, |content| {
            let user = content.users.get_mut(&peer).expect("its query was added");
            user.queries -= 1;

            let was_last = user.queries == 0;
            if was_last {
                content.users.remove(&peer);
            }
            was_last
        })
    }

    pub(super) fn users(&self, digest: Digest) -> &BTreeMap<Peer, User> {
        &self.contents[&digest].users
    }

    pub(super) fn add_lease(&mut self, digest: Digest) {
        self.change(digest, |content| content.leases += 1);
    }

    pub(super) fn remove_lease(&mut self, digest: Digest) {
        self.change(digest, |content| content.leases -= 1);
    }

    /// Forgets a content if nobody leases or uses it any more.
    pub(super) fn remove_if_unwanted(&mut self, store: &impl HostStore, digest: Digest) {
        let content = &self.contents[&digest];
        if content.leases != 0 || !content.users.is_empty() {
            return;
        }

        if let (Presence::Present(entry, Region::Overflow), ContentKind::Broadcast(_)) =
            (&content.presence, content.kind)
        {
            store.retire(*entry);
        }
        self.evict(store, digest);
        self.contents.remove(&digest);
    }

    /// Notes that `set` is going to need all of `contents` at once.
    pub(crate) fn add_waiter(&mut self, contents: &[Digest], set: SetId) {
        *self.waiters_by_width.entry(contents.len()).or_default() += 1;
        for &digest in contents {
            self.change(digest, |content| content.waiters.insert(set));
        }
    }

    pub(crate) fn remove_waiter(&mut self, contents: &[Digest], set: SetId) {
        *self.waiters_by_width.entry(contents.len()).or_default() -= 1;
        for &digest in contents {
            self.change(digest, |content| content.waiters.remove(&set));
        }
    }

    /// Keeps `contents` from being evicted.
    pub(crate) fn pin(&mut self, contents: &[Digest]) {
        for &digest in contents {
            self.change(digest, |content| content.pins += 1);
        }
    }

    pub(crate) fn unpin(&mut self, contents: &[Digest]) {
        for &digest in contents {
            self.change(digest, |content| content.pins -= 1);
        }
    }

    /// Changes a content, and files it anew.
    fn change<T>(&mut self, digest: Digest, change: impl FnOnce(&mut Content<R>) -> T) -> T {
        let content = self.contents.get_mut(&digest);
        let content = content.expect("a content stays while it is leased or in use");
        let before = content.listing();
        let result = change(content);
        let after = content.listing();

        if before != after {
            self.unlist(digest, before);
            self.list(digest, after);
        }
        result
    }

    fn list(&mut self, digest: Digest, listing: Listing) {
        match listing {
            Listing::None => {}
            Listing::Missing { first_waiter, len } => self.missing.insert(first_waiter, len),
            Listing::Arriving => _ = self.arriving.insert(digest),
            Listing::Idle { region, last_used } => {
                _ = self.idle.insert((region, last_used), digest)
            }
            Listing::Unpinned {
                region,
                first_waiter,
            } => _ = self.unpinned.insert((region, first_waiter, digest)),
        }
    }

    fn unlist(&mut self, digest: Digest, listing: Listing) {
        match listing {
            Listing::None => {}
            Listing::Missing { first_waiter, len } => self.missing.remove(first_waiter, len),
            Listing::Arriving => _ = self.arriving.remove(&digest),
            Listing::Idle { region, last_used } => _ = self.idle.remove(&(region, last_used)),
            Listing::Unpinned {
                region,
                first_waiter,
            } => _ = self.unpinned.remove(&(region, first_waiter, digest)),
        }
    }
}

/// What is in the store.
impl<R: Room> Cache<R> {
    pub(crate) fn is_absent(&self, digest: Digest) -> bool {
        matches!(self.contents[&digest].presence, Presence::Absent)
    }

    /// `None` unless the content is whole and published.
    pub(crate) fn entry(&self, digest: Digest) -> Option<EntryRef> {
        match self.contents[&digest].presence {
            Presence::Present(entry, _) | Presence::Borrowed(entry) => Some(entry),
            Presence::Absent | Presence::Arriving(_) => None,
        }
    }

    /// `None` if the content is absent or unknown.
    pub(super) fn landed(&self, digest: Digest) -> Option<Landed> {
        let content = self.contents.get(&digest)?;
        let (entry, remaining) = match &content.presence {
            Presence::Absent => return None,
            Presence::Arriving(room) => (room.entry(), room.remaining()),
            Presence::Present(entry, _) | Presence::Borrowed(entry) => (*entry, 0),
        };
        Some(Landed {
            entry,
            len: content.len,
            kind: content.kind,
            filled: content.len - remaining as u64,
            was_compressed: content.was_compressed,
        })
    }

    pub(crate) fn len_of(&self, digest: Digest) -> u64 {
        self.contents[&digest].len
    }

    pub(super) fn kind(&self, digest: Digest) -> ContentKind {
        self.contents[&digest].kind
    }

    /// Makes absent those of `contents` whose entries somebody else has closed.
    pub(crate) fn forget_closed(&mut self, store: &impl HostStore, contents: &[Digest]) {
        for &digest in contents {
            if self
                .entry(digest)
                .is_some_and(|entry| !store.is_live(entry))
            {
                self.evict(store, digest);
            }
        }
    }

    /// Takes room for an absent content, unless it turns out to need none.
    pub(crate) fn make_room_for(
        &mut self,
        store: &impl HostStore<Room = R>,
        digest: Digest,
        demand: Demand<'_>,
    ) -> Result<Obtained, Obstacle> {
        let Content { len, kind, .. } = self.contents[&digest];
        let key = Key::from_digest(digest);
        let (tag, keep) = match kind {
            ContentKind::Plan => (Tag::PLAN, Keep::plan()),
            ContentKind::Broadcast(tag) => (tag, Keep::lease()),
        };

        if len >= MIN_DIRECT_BYTES as u64
            && let Some(entry) = store.find_published(key, len, &keep)
        {
            let presence = match kind {
                ContentKind::Plan => Presence::Present(entry, Region::Overflow),
                ContentKind::Broadcast(_) => Presence::Borrowed(entry),
            };
            self.change(digest, |content| content.presence = presence);
            return Ok(Obtained::Whole);
        }

        let mut request = Request::new(key, len as usize, tag, &keep);
        // Large broadcasts would drive each other, and every plan, out of the arena.
        if kind != ContentKind::Plan && len >= MIN_DIRECT_BYTES as u64 {
            request.regions = Regions::Overflow;
        }
        let room = self.reserve(store, request, demand)?;
        self.change(digest, |content| {
            content.presence = Presence::Arriving(Box::new(room));
            content.was_compressed = false;
        });
        if len == 0 {
            self.publish(store, digest)?;
            return Ok(Obtained::Whole);
        }
        Ok(Obtained::Room)
    }

    /// The room of an arriving content, for a chunk that may be compressed.
    pub(crate) fn room(&mut self, digest: Digest, is_compressed: bool) -> &mut R {
        let content = self.contents.get_mut(&digest).expect("it is in use");
        content.was_compressed |= is_compressed;
        match &mut content.presence {
            Presence::Arriving(room) => room,
            _ => unreachable!("it has a transfer"),
        }
    }

    /// Publishes an arriving content whose room is full. After an error it is absent.
    pub(crate) fn publish(
        &mut self,
        store: &impl HostStore<Room = R>,
        digest: Digest,
    ) -> Result<()> {
        self.change(digest, |content| {
            let Presence::Arriving(room) =
                std::mem::replace(&mut content.presence, Presence::Absent)
            else {
                unreachable!("it has just been filled");
            };
            let region = if room.is_overflow() {
                Region::Overflow
            } else {
                Region::Arena
            };
            content.presence = Presence::Present(store.commit(*room)?, region);
            Ok(())
        })
    }

    /// Makes a content absent. Rounds that still hold it keep its bytes.
    pub(crate) fn evict(&mut self, store: &impl HostStore, digest: Digest) {
        let take =
            |content: &mut Content<R>| std::mem::replace(&mut content.presence, Presence::Absent);
        let entry = match self.change(digest, take) {
            Presence::Present(entry, _) => {
                store.close(entry, Cause::LeaseEnded);
                entry
            }
            Presence::Borrowed(entry) => entry,
            Presence::Absent | Presence::Arriving(_) => return,
        };
        if self.kind(digest) != ContentKind::Plan && !store.is_freed(entry) {
            self.lingering.push((entry, None));
        }
    }

    /// Stops counting on the room of broadcasts that stay viewed.
    pub(super) fn tick(&mut self, store: &impl HostStore, now: Instant) {
        self.lingering.retain_mut(|(entry, since)| {
            now < *since.get_or_insert(now) + LINGER && !store.is_freed(*entry)
        });
    }

    /// Reserves room for a content or a round, and evicts what it must.
    ///
    /// Idle contents are evicted before anything spills out of the arena: sending one again costs
    /// less than mapping overflow in every reader of every query. A request for the overflow tries
    /// that before anything is evicted, and is then like any other.
    pub(crate) fn reserve(
        &mut self,
        store: &impl HostStore<Room = R>,
        mut request: Request<'_>,
        demand: Demand<'_>,
    ) -> Result<R, Obstacle> {
        let fits_arena = request.len <= store.limits().arena_bytes;
        let usual_regions = if fits_arena {
            Regions::Arena
        } else {
            Regions::Either
        };
        if request.regions != Regions::Overflow {
            request.regions = usual_regions;
        }

        loop {
            // An eviction can add to what earlier sets need, so the headroom is worked out each time.
            let mut headroom = Vec::new();
            if let Some(place) = demand.place {
                headroom = self.headroom(place, demand.contents);
                headroom.extend(demand.earlier_round);
            }
            if request.regions != Regions::Arena {
                request.unbacked = self.unbacked_bytes();
            }

            let lack = match store.reserve(&Request {
                headroom: &headroom,
                ..request
            }) {
                Ok(room) => return Ok(room),
                Err(error) => error,
            };
            let lacks_only_headroom = match lack.kind() {
                ErrorKind::Full => false,
                ErrorKind::Busy => true,
                ErrorKind::TimedOut => return Err(Obstacle::Lock),
                _ => return Err(Obstacle::Fatal(lack)),
            };

            if request.regions == Regions::Overflow {
                request.regions = usual_regions;
                continue;
            }

            // First the arena is cleared of idle contents, and then the overflow is tried.
            if request.regions == Regions::Arena {
                match self.oldest_idle(Region::Arena) {
                    Some(victim) => self.evict(store, victim),
                    None => request.regions = Regions::Either,
                }
                continue;
            }

            // Room that is on its way back may be enough, and then an eviction would be in vain.
            if store.is_reclaiming() {
                return Err(Obstacle::NotYet(lack));
            }

            // A content in the arena is of no use to the overflow, except for the entry that it takes.
            let arena_helps = fits_arena || lacks_only_headroom || store.lacks_entries();
            match self.choose_victim(arena_helps, demand) {
                Some(victim) => self.evict(store, victim),
                None if lacks_only_headroom => return Err(Obstacle::NotYet(lack)),
                None if !self.lingering.is_empty() => return Err(Obstacle::NotYet(lack)),
                None => return Err(Obstacle::Full(lack)),
            }
        }
    }

    /// At least what any one set before `place` lacks in contents, apart from those that the asker
    /// brings in for both. These are as many of the largest as a set can need.
    fn headroom(&self, place: SetId, own: &[Digest]) -> Vec<u64> {
        let mut earlier = self.missing.before(place).peekable();
        if earlier.peek().is_none() {
            return Vec::new();
        }

        let mut shared: Vec<_> = own
            .iter()
            .filter_map(|digest| match self.contents[digest].listing() {
                Listing::Missing { first_waiter, len } => Some((first_waiter, class_of(len))),
                _ => None,
            })
            .collect();
        let is_not_shared = |need: &(SetId, u64)| {
            let found = shared.iter().position(|it| it == need);
            found.map(|position| shared.swap_remove(position)).is_none()
        };

        let mut widths = self.waiters_by_width.iter().filter(|(_, sets)| **sets != 0);
        let widest = widths.next_back().map_or(0, |(width, _)| *width);
        let largest = earlier.filter(is_not_shared).take(widest);
        largest.map(|(_, len)| len).collect()
    }

    /// The memory that arriving contents have been promised in the overflow, and have not taken yet.
    fn unbacked_bytes(&self) -> u64 {
        let remaining = |digest| match &self.contents[digest].presence {
            Presence::Arriving(room) if room.is_overflow() => room.remaining() as u64,
            _ => 0,
        };
        self.arriving.iter().map(remaining).sum()
    }

    /// An idle content or, for an urgent demand, the one that is needed last.
    fn choose_victim(&self, arena_helps: bool, demand: Demand<'_>) -> Option<Digest> {
        let regions: &[Region] = if arena_helps {
            &[Region::Overflow, Region::Arena]
        } else {
            &[Region::Overflow]
        };

        let idle = regions.iter().find_map(|region| self.oldest_idle(*region));
        if idle.is_some() || !demand.is_urgent {
            return idle;
        }
        regions.iter().find_map(|&region| {
            let all = (region, 0, [0; 32])..=(region, SetId::MAX, [u8::MAX; 32]);
            let mut digests = self.unpinned.range(all).map(|(_, _, digest)| *digest);
            digests.rfind(|digest| !demand.contents.contains(digest))
        })
    }

    fn oldest_idle(&self, region: Region) -> Option<Digest> {
        let (_, digest) = self.idle.range((region, 0)..=(region, u64::MAX)).next()?;
        Some(*digest)
    }
}
