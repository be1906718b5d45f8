//! The only two places that borrow an entry's bytes.

use std::ops::Range;
use std::sync::Arc;

use rkyv::Archived;

use super::attach::{Pace, Purpose};
use super::pin::Pin;
use super::presence::Attachment;
use super::window::{WriteWindow, map_for_reading};
use crate::plan::schema::Summary;
use crate::plan::{Payload, Schema, Tag};
use crate::store::format::{Cause, EntryWord, State};
use crate::store::mapped::MappedStore;
use crate::store::parts::{Arena, CheckMarks, EntryRef, Subject};
use crate::sys::map::Mapping;
use crate::{Error, Result};

/// A shorter archive is checked about as quickly as its mark is found.
const MIN_MARKED_BYTES: usize = 512;
/// A check also finds values aligned, which carries over only to an address that is aligned alike.
/// Arenas that are this long are mapped so in every process.
const MARKED_ALIGNMENT: usize = 2 << 20;

/// Where a reader finds an entry's bytes.
#[derive(Debug, Default)]
struct Location {
    /// An entry in the overflow has a mapping of its own. Any other is in the arena's.
    overflow: Option<Box<Mapping>>,
    start: usize,
    len: usize,
}

impl Location {
    #[inline(always)]
    fn of(store: &MappedStore, index: usize) -> Result<Self> {
        let extent = store.entries.extent(index);
        let len = extent.len as usize;
        Ok(match store.arena.locate(extent) {
            Some(start) => Self {
                overflow: None,
                start,
                len,
            },
            None => Self {
                overflow: Some(map_for_reading(store, extent)?),
                start: 0,
                len,
            },
        })
    }
}

/// The bytes of an entry that was LIVE when it was pinned, and of its plan if it is a round.
#[derive(Debug)]
pub(crate) struct Published {
    // Declared before the pin, so that they are unmapped before it is released.
    own: Location,
    tag: Tag,
    /// Empty unless the entry is a round.
    plan: Location,
    pin: Pin,
}

impl Published {
    #[inline(always)]
    pub(crate) fn open(pin: Pin) -> Result<Self> {
        let store = &*pin.attachment().store;
        let index = pin.entry().index;
        if !pin.was_live() {
            let what = "an unpublished entry was opened for reading";
            return Err(store.file.damaged(what));
        }

        let tag = store.entries.tag(index);
        let plan = match store.entries.plan_of(index, pin.word()) {
            None => Location::default(),
            Some(plan) if store.entries.is_published_plan(plan) => Location::of(store, plan)?,
            Some(_) => return Err(store.file.damaged("a round has no plan")),
        };
        Ok(Self {
            own: Location::of(store, index)?,
            tag,
            plan,
            pin,
        })
    }

    #[inline]
    pub(crate) fn pin(&self) -> &Pin {
        &self.pin
    }

    #[inline(always)]
    pub(crate) fn payload(&self) -> Result<Payload<'_>> {
        Ok(Payload {
            bytes: self.lend(&self.own)?,
            tag: self.tag,
        })
    }

    /// The bytes of the plan, if the entry is a round.
    #[inline]
    pub(crate) fn plan(&self) -> Option<Result<&[u8]>> {
        if self.pin.word().has(EntryWord::ROUND) {
            Some(self.lend(&self.plan))
        } else {
            None
        }
    }

    /// Where `part` lies in the entry or in its plan, if it does.
    pub(crate) fn span_of(&self, part: &[u8]) -> Option<Span> {
        [(false, &self.own), (true, &self.plan)]
            .into_iter()
            .find_map(|(is_in_plan, location)| {
                let range = range_within(self.lend(location).ok()?, part)?;
                Some(Span { is_in_plan, range })
            })
    }

    /// The bytes of a span from [`Self::span_of`].
    pub(crate) fn span(&self, span: &Span) -> Result<&[u8]> {
        let location = if span.is_in_plan {
            &self.plan
        } else {
            &self.own
        };
        Ok(&self.lend(location)?[span.range.clone()])
    }

    /// As [`Payload::get`], for a part of the entry or, if that is a round, of its plan. It skips the
    /// check if another process has made the same one.
    pub(crate) fn get<'a, T: Schema>(&'a self, part: Payload<'a>) -> Result<&'a Archived<T>> {
        let Some(subject) = self.subject::<T>(part) else {
            return part.get::<T>();
        };
        let attachment = self.pin.attachment();
        let marks = CheckMarks(&attachment.store.slots);

        if marks.has(&subject, attachment.slot(), attachment.clock.now_ms()) {
            part.prefetch();
            // SAFETY: the machine code of this `T`'s own check has accepted this range of this
            // generation of the entry, whose bytes never change, and that check depends on nothing
            // else. Only plancast writes marks.
            return unsafe { part.get_unchecked::<T>() };
        }

        let archived = part.get::<T>()?;
        marks.add(&subject, attachment.clock.now_ms());
        Ok(archived)
    }

    /// What a mark for `part` as a `T` must prove. `None` if it is to have none.
    fn subject<T: Schema>(&self, part: Payload<'_>) -> Option<Subject> {
        if part.bytes.len() < MIN_MARKED_BYTES {
            return None;
        }
        let summary = Summary::of::<T>();
        if !summary.shares_checks {
            return None;
        }

        // A fingerprint does not change when a `Verify` or rkyv does. The code of the check does.
        let program = self.pin.attachment().marking_program.as_ref()?;
        let [build_low, build_high, check] = program.identify(Payload::get::<T> as *const ())?;

        // A round holds its plan, so that one's generation stands still too.
        let entries = &self.pin.attachment().store.entries;
        let own = self.pin.entry().index;
        let (index, location) = match entries.plan_of(own, self.pin.word()) {
            Some(plan) if plan < entries.len() => (plan, &self.plan),
            Some(_) => return None,
            None => (own, &self.own),
        };
        let generation = entries.word(index).generation();

        let range = range_within(self.lend(location).ok()?, part.bytes)?;
        let alignment = part.bytes.as_ptr().addr() % MARKED_ALIGNMENT;
        Some(Subject::new(&[
            build_low,
            build_high,
            check,
            summary.fingerprint,
            index as u64,
            generation,
            range.start as u64,
            range.end as u64,
            alignment as u64,
        ]))
    }

    #[inline(always)]
    fn lend<'a>(&'a self, location: &'a Location) -> Result<&'a [u8]> {
        let attachment = self.pin.attachment();
        attachment.check_process()?;
        let mapping = match &location.overflow {
            Some(mapping) => mapping,
            None => attachment.store.arena.mapping(),
        };

        // SAFETY: the entry was LIVE under our pin, so its writer is done with the bytes, and no
        // other gets them until the entry is FREE. That needs our bit clear, which outlasts the
        // borrow, in this process as just checked. A round's plan was LIVE when the round linked
        // to it, and is not FREE before the round is.
        let bytes = unsafe { mapping.bytes(location.start, location.len) };
        bytes.ok_or_else(|| out_of_bounds(attachment))
    }
}

/// A part of a [`Published`].
#[derive(Clone, Debug, Default)]
pub(crate) struct Span {
    is_in_plan: bool,
    range: Range<usize>,
}

fn range_within(whole: &[u8], part: &[u8]) -> Option<Range<usize>> {
    let start = part.as_ptr().addr().checked_sub(whole.as_ptr().addr())?;
    let end = start + part.len();
    (end <= whole.len()).then_some(start..end)
}

/// The bytes of a RESERVED entry, for the writer that reserved it.
#[derive(Debug)]
pub(crate) struct Unpublished {
    /// Declared before the pin, so that it is unmapped before that is released.
    overflow: Option<Box<WriteWindow>>,
    /// Where an entry of the arena starts in its mapping.
    start: usize,
    len: usize,
    reserved: Reserved,
}

/// Dropping it closes the entry, unless that has been published.
#[derive(Debug)]
struct Reserved {
    pin: Pin,
    /// `Abandoned` tells the entry's readers that the writer gave up. If it only lacked memory, it
    /// may try again, and `Withdrawn` lets them go on waiting.
    cause: Cause,
}

impl Drop for Reserved {
    #[inline]
    fn drop(&mut self) {
        let attachment = self.pin.attachment();
        let entry = self.pin.entry();
        if !attachment.is_inherited()
            && attachment.store.entries.word(entry.index).state() == State::Reserved
        {
            attachment.settler().close_if_open(entry, self.cause);
        }
    }
}

impl Unpublished {
    /// `pin` comes straight from `Publisher::insert`, which hands out one per generation.
    #[inline(always)]
    pub(crate) fn open(pin: Pin) -> Result<Self> {
        Self::open_backed(pin, 0)
    }

    /// The same for a reissued entry, whose first `backed` bytes have kept their memory.
    #[inline(always)]
    pub(crate) fn open_backed(pin: Pin, backed: u64) -> Result<Self> {
        let mut reserved = Reserved {
            pin,
            cause: Cause::Withdrawn,
        };
        let attachment = reserved.pin.attachment();
        let store = &*attachment.store;
        let index = reserved.pin.entry().index;
        if reserved.pin.was_live() {
            let what = "a published entry was opened for writing";
            return Err(store.file.damaged(what));
        }

        let extent = store.entries.extent(index);
        let (overflow, start) = match store.arena.locate(extent) {
            Some(start) => (None, start),
            None => {
                let pace = match attachment.purpose {
                    Purpose::Writer(pace) => pace,
                    Purpose::Reader | Purpose::Worker(_) => Pace::AtOnce,
                };
                (Some(WriteWindow::open(store, index, pace, backed)?), 0)
            }
        };

        reserved.cause = Cause::Abandoned;
        Ok(Self {
            overflow,
            start,
            len: extent.len as usize,
            reserved,
        })
    }

    #[inline]
    pub(crate) fn attachment(&self) -> &Arc<Attachment> {
        self.reserved.pin.attachment()
    }

    #[inline]
    pub(crate) fn entry(&self) -> EntryRef {
        self.reserved.pin.entry()
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[cfg(feature = "dispatch")]
    pub(crate) fn is_overflow(&self) -> bool {
        self.overflow.is_some()
    }

    /// A part of the bytes, which starts no earlier than the last one asked for. They hold whatever
    /// an earlier entry left, until they are written.
    #[inline(always)]
    pub(crate) fn bytes(&mut self, part: Range<usize>) -> Result<&mut [u8]> {
        let attachment = self.reserved.pin.attachment();
        attachment.check_process()?;
        if part.start > part.end || part.end > self.len {
            return Err(out_of_bounds(attachment));
        }

        let (mapping, start) = match &mut self.overflow {
            None => {
                let arena = attachment.writable_arena.as_ref();
                (arena.map(Arena::mapping), self.start + part.start)
            }
            Some(window) => {
                self.reserved.cause = Cause::Withdrawn;
                let start = window.reach(&attachment.store, part.clone())?;
                self.reserved.cause = Cause::Abandoned;
                (Some(window.mapping()), start)
            }
        };

        // SAFETY: the range is within the entry. Readers touch that only once it is LIVE, and
        // `Reservation::commit` consumes the owner of this value to make it so. A cancel closes the
        // entry but cannot free it under our pin. `&mut self` excludes this process's other threads.
        let bytes = mapping.and_then(|mapping| unsafe { mapping.bytes_mut(start, part.len()) });
        bytes.ok_or_else(|| out_of_bounds(attachment))
    }

    /// A second hold on the entry, which this writer has just given the word `live`.
    pub(crate) fn pin_published(&self, live: EntryWord) -> Pin {
        let attachment = self.attachment();
        let now_ms = attachment.clock.now_ms();
        Pin::unconfirmed(attachment, self.entry().index, live, now_ms)
    }

    /// Lets go of the entry. Gives back its own mapping, if any, since unmapping it can be slow.
    #[inline]
    pub(crate) fn unpin(self) -> impl Sized {
        self.overflow
    }
}

#[cold]
fn out_of_bounds(attachment: &Attachment) -> Error {
    let file = &attachment.store.file;
    file.damaged("an entry lies outside the arena")
}
