//! The memory of broadcasts that have just been dropped, kept for the next.
//!
//! The kernel clears each new page of the overflow, which takes as long as copying into it. So a
//! writer holds a closed entry for a moment, and reserves it again under a new key.
//!
//! That is safe because the hold dates from when the entry was LIVE. Nobody has ever found it unheld,
//! so nobody is about to punch it. And once it is CLOSED and has no other holder, it never gets one.
//! At every step it is a held entry whose record covers its memory, so after a kill it is freed like
//! any other.

use std::sync::{Arc, Mutex};

use super::attachment::{Attachment, Pin, Publisher, Request, Unpublished};
use super::format::Cause;
use super::handles::Reservation;
use super::parts::Extent;
use crate::sys::sync::unpoisoned;
use crate::{Deadline, Result};

/// Long enough for an engine that broadcasts for each of its queries.
const LIFETIME_MS: u64 = 2000;
/// One more than the last, which workers that cache their views may not have let go of yet.
const MAX_SPARES: usize = 2;
/// What a spare has too much is punched in one call, which this keeps to a few milliseconds.
const MAX_EXCESS_BYTES: u64 = 32 << 20;

#[derive(Debug)]
struct Spare {
    pin: Pin,
    until_ms: u64,
}

/// Dropping a spare can punch its memory, so that is never done under the mutex.
#[derive(Debug, Default)]
pub(super) struct Spares(Mutex<Vec<Spare>>);

impl Spares {
    /// Ends the lease on a broadcast that was LIVE when it was pinned, and keeps its memory if the
    /// store can spare that.
    pub(super) fn keep(&self, pin: Pin) {
        let attachment = pin.attachment();
        let store = &*attachment.store;
        attachment
            .settler()
            .close_if_open(pin.entry(), Cause::LeaseEnded);

        let extent = store.entries.extent(pin.entry().index);
        if !store.is_in_memory || !store.tail.contains(extent) || !store.has_ample_room(0) {
            return;
        }

        let until_ms = attachment.clock.now_ms() + LIFETIME_MS;
        let mut spares = unpoisoned(self.0.lock());
        let oldest = (spares.len() == MAX_SPARES).then(|| spares.remove(0));
        spares.push(Spare { pin, until_ms });
        drop((spares, oldest));
    }

    /// Reserves a leased digest in the memory of a spare, if one fits.
    pub(super) fn reserve(
        &self,
        attachment: &Arc<Attachment>,
        request: &Request<'_>,
        deadline: Deadline,
    ) -> Result<Option<Reservation>> {
        let store = &*attachment.store;
        let excess = |pin: &Pin| {
            let index = pin.entry().index;
            let (extent, padding) = (store.entries.extent(index), store.entries.padding(index));
            let needed = Extent {
                len: request.len,
                ..extent
            };
            store.tail.range_of(needed, padding).end..store.tail.range_of(extent, padding).end
        };
        let fits = |Spare { pin, .. }: &Spare| {
            Arc::ptr_eq(pin.attachment(), attachment) && pin.is_last() && {
                let excess = excess(pin);
                let len = excess.end.checked_sub(excess.start);
                len.is_some_and(|len| len <= MAX_EXCESS_BYTES.min(request.len))
            }
        };

        let mut spares = unpoisoned(self.0.lock());
        let Some(position) = spares.iter().position(fits) else {
            return Ok(None);
        };
        let spare = spares.remove(position).pin;
        drop(spares);

        // The excess goes before the record stops covering it.
        attachment.check_present()?;
        store.tail.punch(excess(&spare));
        let backed = store.entries.extent(spare.entry().index).len;
        let reissued = Publisher::lock(attachment, deadline)?.reissue(&spare, request);
        drop(spare);

        let Some(pin) = reissued else {
            return Ok(None);
        };
        let bytes = Unpublished::open_backed(pin, backed)?;
        Ok(Some(Reservation::new(request.key, bytes)))
    }

    /// Lets go of those that have had their time.
    pub(super) fn expire(&self) {
        self.remove(|spare| spare.until_ms <= spare.pin.attachment().clock.now_ms());
    }

    pub(super) fn clear(&self) {
        self.remove(|_| true);
    }

    fn remove(&self, is_unwanted: impl Fn(&Spare) -> bool) {
        let mut spares = unpoisoned(self.0.lock());
        let unwanted = Vec::from_iter(spares.extract_if(.., |spare| is_unwanted(spare)));
        drop((spares, unwanted));
    }
}
