//! Making broadcasts, and putting what is large straight into the store of the coordinator's host.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use memmap2::{Advice, MmapMut};

use super::core::{Dispatcher, PreparedPlan};
use super::handle::Coordinator;
use super::host::Host;
use super::round::Round;
use crate::error::error;
use crate::plan::{BroadcastMemory, Digest, Private, Tag};
use crate::store::{HomeReservation, MIN_DIRECT_BYTES, StoreIdentity};
use crate::{Broadcast, Content, Error, Key, Result};

/// The longest wait for a writer on this machine to name its store. One that runs needs a millisecond.
const WELCOME_TIMEOUT: Duration = Duration::from_millis(100);

/// Broadcasts. If one of the coordinator's hosts is its own machine, a value of 2 MiB or more is written
/// straight into that host's store, and is the only copy there is on that machine. The first such call
/// connects to the host, and waits up to 100 ms for it.
impl Coordinator {
    /// Copies bytes or a typed value into a [`Broadcast`].
    ///
    /// # Errors
    /// `InvalidInput` if a value cannot be serialized; `TooLarge` if it is too deep; otherwise as for
    /// [`reserve_broadcast`](Self::reserve_broadcast).
    pub fn broadcast(&self, content: &(impl Content + ?Sized)) -> Result<Broadcast> {
        content.lend_payload(Private, |payload| {
            let mut reservation = self.reserve_tagged(payload.bytes.len(), payload.tag)?;
            reservation.append(payload.bytes)?;
            reservation.commit()
        })?
    }

    /// Makes a [`Broadcast`] of bytes that it takes over, such as a `Vec<u8>` or an `Arc<[u8]>`. Unless
    /// they move to a store on this machine, they are sent from where they are.
    ///
    /// # Errors
    /// `Forked`.
    pub fn broadcast_owned(&self, bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Broadcast> {
        let bytes = Bytes::from_owner(bytes);
        let digest = random_digest()?;
        let Some(mut home) = self.reserve_on_own_host(digest, bytes.len(), Tag::OPAQUE)? else {
            return Broadcast::new(digest, Tag::OPAQUE, bytes);
        };
        home.room.append(&bytes)?;
        Broadcast::new(digest, Tag::OPAQUE, home.commit()?)
    }

    /// Takes room for a [`Broadcast`] of exactly `len` opaque bytes, to be written in place.
    ///
    /// # Errors
    /// `Full` if this process cannot get the memory; `Forked`. A host that has no room for it fails the
    /// queries that need it there.
    pub fn reserve_broadcast(&self, len: usize) -> Result<BroadcastReservation> {
        self.reserve_tagged(len, Tag::OPAQUE)
    }

    fn reserve_tagged(&self, len: usize, tag: Tag) -> Result<BroadcastReservation> {
        let digest = random_digest()?;
        let place = match self.reserve_on_own_host(digest, len, tag)? {
            Some(home) => Place::Store(home),
            None => Place::Own(OwnMemory::zeroed(len)?),
        };
        Ok(BroadcastReservation {
            digest,
            tag,
            remaining: len,
            is_overrun: false,
            place,
        })
    }

    fn reserve_on_own_host(
        &self,
        digest: Digest,
        len: usize,
        tag: Tag,
    ) -> Result<Option<HomeReservation>> {
        let is_large = len >= MIN_DIRECT_BYTES;
        let host = self
            .0
            .with(|dispatcher| is_large.then(|| dispatcher.own_host()))?;
        let Some(store) = self.store_of(host.flatten())? else {
            return Ok(None);
        };

        let key = Key::from_digest(digest);
        let reserved = self.0.home.reserve_broadcast(&store, key, len, tag);
        Ok(reserved.inspect_err(note_detour).ok())
    }

    /// Copies a large plan into the store of a host of `round` that is this machine.
    pub(super) fn publish_on_own_host(&self, plan: &mut PreparedPlan, round: &Round) -> Result<()> {
        if plan.plan.size() < MIN_DIRECT_BYTES {
            return Ok(());
        }
        let host = self
            .0
            .with(|dispatcher| dispatcher.own_host_lacking(plan, round))?;
        if let Some(store) = self.store_of(host)? {
            let key = Key::from_digest(plan.outgoing.digest());
            let published = self
                .0
                .home
                .publish_plan(&store, key, plan.outgoing.as_ref());
            if let Ok(lease) = published.inspect_err(note_detour) {
                plan.home_lease = Some(lease);
                self.0.with(Dispatcher::count_direct_transfer)?;
            }
        }
        Ok(())
    }

    /// The store of a host on this machine, to which it connects if it has not yet.
    fn store_of(&self, host: Option<Host>) -> Result<Option<StoreIdentity>> {
        let Some(host) = host else {
            return Ok(None);
        };
        let connections = self.0.with(|dispatcher| dispatcher.greet(&[host]))?;
        self.0
            .block_on(None, WELCOME_TIMEOUT.into(), |dispatcher| {
                dispatcher.poll_welcomed(&connections)
            })?;
        self.0.with(|dispatcher| dispatcher.store_of(host))
    }
}

fn note_detour(cause: &Error) {
    tracing::debug!(%cause, "a large value takes the socket to this machine's own writer");
}

fn random_digest() -> Result<Digest> {
    let mut digest = Digest::default();
    getrandom::fill(&mut digest).map_err(|e| error!(Io, "cannot get random bytes: {e}"))?;
    Ok(digest)
}

/// Room for a [`Broadcast`], being filled in place from its start to its end.
///
/// Fill it through [`io::Write`] or [`fill`](Self::fill), then [`commit`](Self::commit). Once more has
/// been written than fits, it can only be dropped.
///
/// ```
/// use std::io::Write;
///
/// let coordinator = plancast::Coordinator::builder().build()?;
/// let mut table = coordinator.reserve_broadcast(10)?;
/// table.write_all(b"25 ")?;
/// table.fill(7, |bytes| bytes.copy_from_slice(b"nations"))?;
/// assert_eq!(table.commit()?.payload()?.bytes(), b"25 nations");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "there is no broadcast until `commit`"]
pub struct BroadcastReservation {
    digest: Digest,
    tag: Tag,
    remaining: usize,
    /// Whether bytes were refused. A `BufWriter` that is dropped hides that from its owner.
    is_overrun: bool,
    place: Place,
}

enum Place {
    Store(HomeReservation),
    Own(OwnMemory),
}

impl BroadcastReservation {
    /// How many bytes are still to be written.
    pub fn remaining(&self) -> usize {
        self.remaining
    }

    /// Appends `len` bytes: zeroes, which `write` then changes in place.
    ///
    /// # Errors
    /// `InvalidInput` if fewer than `len` remain; `Forked`.
    pub fn fill<R>(&mut self, len: usize, write: impl FnOnce(&mut [u8]) -> R) -> Result<R> {
        self.check_fits(len)?;

        // If `write` panics, its bytes may be half written.
        let was_overrun = std::mem::replace(&mut self.is_overrun, true);
        let result = match &mut self.place {
            Place::Store(home) => home.room.fill(len, write)?,
            Place::Own(own) => write(own.next(self.remaining, len)),
        };
        self.is_overrun = was_overrun;
        self.remaining -= len;
        Ok(result)
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.check_fits(bytes.len())?;
        match &mut self.place {
            Place::Store(home) => home.room.append(bytes)?,
            Place::Own(own) => own.next(self.remaining, bytes.len()).copy_from_slice(bytes),
        }
        self.remaining -= bytes.len();
        Ok(())
    }

    fn check_fits(&mut self, len: usize) -> Result<()> {
        if len <= self.remaining {
            return Ok(());
        }
        self.is_overrun = true;
        Err(error!(
            InvalidInput,
            "cannot write {len} bytes to a broadcast with {} left", self.remaining
        ))
    }

    /// Seals the broadcast.
    ///
    /// # Errors
    /// `InvalidInput` if bytes remain unwritten, or a write has failed; `Forked`.
    pub fn commit(self) -> Result<Broadcast> {
        if self.is_overrun {
            return Err(error!(
                InvalidInput,
                "a write to the broadcast has failed, or did not fit; reserve the whole length"
            ));
        }
        if self.remaining != 0 {
            let left = self.remaining;
            return Err(error!(
                InvalidInput,
                "{left} reserved bytes were never written"
            ));
        }

        match self.place {
            Place::Store(home) => Broadcast::new(self.digest, self.tag, home.commit()?),
            Place::Own(own) => Broadcast::new(self.digest, self.tag, own),
        }
    }
}

impl io::Write for BroadcastReservation {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(bytes).map_err(io::Error::other)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl std::fmt::Debug for BroadcastReservation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "BroadcastReservation({} bytes left)", self.remaining)
    }
}

/// This process's own memory. Unlike a vector's it is aligned as in a store, and can be refused.
struct OwnMemory(MmapMut);

impl OwnMemory {
    fn zeroed(len: usize) -> Result<Self> {
        let memory = MmapMut::map_anon(len).map_err(|cause| {
            error!(
                Full,
                "this process has no memory for a broadcast of {len} bytes: {cause}"
            )
        })?;

        // Faulting in small pages takes longer than the copy does. A refusal only costs that time.
        let _ = memory.advise(Advice::HugePage);
        Ok(Self(memory))
    }

    /// The first `len` of its last `remaining` bytes.
    fn next(&mut self, remaining: usize, len: usize) -> &mut [u8] {
        let start = self.0.len() - remaining;
        &mut self.0[start..start + len]
    }
}

impl BroadcastMemory for OwnMemory {
    fn bytes(&self) -> Result<&[u8]> {
        Ok(&self.0)
    }
}

impl BroadcastMemory for Bytes {
    fn bytes(&self) -> Result<&[u8]> {
        Ok(self)
    }
}
