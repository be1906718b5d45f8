//! The store of a coordinator's own host, into which it writes what is large by itself.
//!
//! It publishes under the same digest that it then names to the writer, which finds the entry and
//! asks for nothing. All this is only a short cut: whatever stands in its way, the caller keeps the
//! bytes, and they travel as they would to any host.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::attachment::{Attachment, Pace, Purpose, Request};
use super::format::{Cause, EntryWord, State};
use super::handles::{Reservation, Store, View, Writer};
use super::keep::Keep;
use super::lock::Regions;
use super::parts::EntryRef;
use super::spares::Spares;
use crate::error::error;
use crate::plan::{BroadcastMemory, Tag};
use crate::sys::map::HUGE_PAGE_BYTES;
use crate::sys::sync::unpoisoned;
use crate::{Key, Result};

/// Below a huge page, the overflow's small pages cost more than the socket does.
pub(crate) const MIN_DIRECT_BYTES: usize = HUGE_PAGE_BYTES;
/// A live holder of the writers' lock needs microseconds, or a time slice on a busy machine.
const LOCK_TIMEOUT: Duration = Duration::from_millis(50);

/// A store, as its writer describes it.
#[derive(Clone, Debug, Default)]
pub(crate) struct StoreIdentity {
    pub(crate) path: PathBuf,
    /// The random number in its header, which no other file at that path has.
    pub(crate) id: u64,
}

#[derive(Debug)]
pub(crate) struct HomeStore {
    /// The coordinator has a slot only while it has an entry.
    attachment: Mutex<Weak<Attachment>>,
    /// `None` if nobody would call [`Self::expire_spares`].
    spares: Option<Arc<Spares>>,
}

impl HomeStore {
    pub(crate) fn new(keeps_spares: bool) -> Self {
        Self {
            attachment: Mutex::default(),
            spares: keeps_spares.then(Arc::default),
        }
    }

    pub(crate) fn expire_spares(&self) {
        if let Some(spares) = &self.spares {
            spares.expire();
        }
    }

    /// Ends the coordinator's leases. The handles of its broadcasts keep their views.
    pub(crate) fn close(&self) {
        let attachment = unpoisoned(self.attachment.lock()).upgrade();
        let Some(attachment) = attachment else {
            return;
        };

        let entries = &attachment.store.entries;
        for index in 0..entries.len() {
            let word = entries.word(index);
            let is_bound = word.state() == State::Live && word.has(EntryWord::BOUND);
            if is_bound && word.writer() == attachment.slot() {
                attachment
                    .settler()
                    .close_if_open(EntryRef::new(index, word), Cause::LeaseEnded);
            }
        }
        if let Some(spares) = &self.spares {
            spares.clear();
        }
    }

    pub(crate) fn reserve_broadcast(
        &self,
        store: &StoreIdentity,
        key: Key,
        len: usize,
        tag: Tag,
    ) -> Result<HomeReservation> {
        let keep = Keep::lease();
        let request = Request::new(key, len, tag, &keep);
        Ok(HomeReservation {
            room: self.reserve(&self.attach(store)?, request)?,
            spares: self.spares.as_ref().map_or_else(Weak::new, Arc::downgrade),
        })
    }

    /// Publishes a plan. The coordinator takes no view of it, so the writer can evict it.
    pub(crate) fn publish_plan(
        &self,
        store: &StoreIdentity,
        key: Key,
        plan: &[u8],
    ) -> Result<HomeLease> {
        let attachment = self.attach(store)?;
        if attachment.store.find(key)?.is_some() {
            return Err(error!(AlreadyExists, "the store has the plan already"));
        }

        let keep = Keep::plan();
        let mut room =
            self.reserve(&attachment, Request::new(key, plan.len(), Tag::PLAN, &keep))?;
        room.append(plan)?;
        let entry = room.commit_entry(&attachment)?;
        Ok(HomeLease { attachment, entry })
    }

    fn reserve(&self, attachment: &Arc<Attachment>, request: Request<'_>) -> Result<Reservation> {
        if let Some(spares) = &self.spares
            && let Some(room) = spares.reserve(attachment, &request, LOCK_TIMEOUT.into())?
        {
            return Ok(room);
        }

        // The writer cannot make the coordinator give room back, so that takes none that could be
        // missed: nothing of the arena, and only a part of the overflow.
        let has_room = || attachment.store.has_ample_room(request.len);
        if let Some(spares) = self.spares.as_ref().filter(|_| !has_room()) {
            spares.clear();
        }
        if !has_room() {
            return Err(error!(Full, "the store has too little room to spare"));
        }
        let request = Request {
            regions: Regions::Overflow,
            ..request
        };
        let writer = Writer {
            attachment: Arc::clone(attachment),
        };
        writer.try_reserve(&request, LOCK_TIMEOUT.into())
    }

    fn attach(&self, identity: &StoreIdentity) -> Result<Arc<Attachment>> {
        let known = unpoisoned(self.attachment.lock()).upgrade();
        if let Some(known) = known.filter(|it| it.store.geometry.id == identity.id) {
            return Ok(known);
        }

        let Store(store) = Store::open(&identity.path)?;
        if store.geometry.id != identity.id {
            return Err(error!(
                NotFound,
                "the writer sees another file at that path"
            ));
        }
        // Those who can write a store could change a broadcast on its way to other hosts.
        if store.file.group()?.is_some() {
            return Err(error!(Denied, "the store is shared with other users"));
        }
        // A store may have been made with just enough slots for its workers.
        if store.slots.used().end > store.slots.len() / 4 * 3 {
            return Err(error!(Full, "the store has few slots to spare"));
        }

        let attachment = Attachment::new(&store, Purpose::Writer(Pace::AtOnce))?;
        *unpoisoned(self.attachment.lock()) = Arc::downgrade(&attachment);
        Ok(attachment)
    }
}

/// A plan in the store. Dropping it ends the lease, unless the writer has done that.
#[derive(Debug)]
pub(crate) struct HomeLease {
    attachment: Arc<Attachment>,
    entry: EntryRef,
}

impl Drop for HomeLease {
    fn drop(&mut self) {
        if !self.attachment.is_inherited() {
            let settler = self.attachment.settler();
            settler.close_if_open(self.entry, Cause::LeaseEnded);
        }
    }
}

/// A broadcast that is being written.
#[derive(Debug)]
pub(crate) struct HomeReservation {
    pub(crate) room: Reservation,
    spares: Weak<Spares>,
}

impl HomeReservation {
    pub(crate) fn commit(self) -> Result<HomeBroadcast> {
        Ok(HomeBroadcast {
            view: self.room.commit_to_view()?,
            spares: self.spares,
        })
    }
}

/// A broadcast in the store, which is also the coordinator's own copy. Dropping it ends the lease.
#[derive(Debug)]
pub(crate) struct HomeBroadcast {
    view: View,
    spares: Weak<Spares>,
}

impl BroadcastMemory for HomeBroadcast {
    fn bytes(&self) -> Result<&[u8]> {
        self.view.whole()
    }
}

impl Drop for HomeBroadcast {
    fn drop(&mut self) {
        let pin = self.view.pin();
        if pin.attachment().is_inherited() {
            return;
        }

        match self.spares.upgrade() {
            Some(spares) => spares.keep(pin.duplicate()),
            None => pin
                .attachment()
                .settler()
                .close_if_open(pin.entry(), Cause::LeaseEnded),
        }
    }
}
