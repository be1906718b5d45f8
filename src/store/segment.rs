//! One process's mapping of a store. The protocols in the sibling modules are its methods.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use super::doorbell::Ringer;
use super::geometry::{Array, Geometry, HEADER_BYTES, MAGIC};
use super::layout::{Allocator, Bits, Bucket, Entry, Inbox, Ledger, Reason, Slot, Status, Totals};
use super::word::SlotWord;
use crate::error::error;
use crate::sys::map::{Access, Mapping};
use crate::sys::records::{Records, Rows, Shared};
use crate::sys::sync::{Acquire, AtomicU32, AtomicU64, Relaxed};
use crate::sys::{crash_point, file};
use crate::{Error, Result};

/// The tables and the start of the arena, which first fit keeps reusing. In huge pages they cost
/// each process a handful of faults and page-table entries, and being reserved, no more memory.
const HOT_BYTES: usize = 64 << 20;

/// The fields that every acquire reads come first, and `repr(C)` keeps them together.
#[repr(C)]
pub(crate) struct Segment {
    status: Records<Status>,
    pub(super) slots: Records<Slot>,
    pub(super) buckets: Records<Bucket>,
    pub(super) entries: Rows<Entry, Bits>,
    /// Read-only, so that a stray write in a reader cannot reach anyone's plan.
    pub(super) arena: Mapping,
    pub(super) geometry: Geometry,
    pub(super) inboxes: Records<Inbox>,
    allocator: Records<Allocator>,
    totals: Records<Totals>,
    pub(super) ledgers: Records<Ledger>,
    pub(super) reasons: Records<Reason>,
    /// For each entry that is a round, a link to its plan. Dense, because plans scan it.
    pub(super) plans: Records<AtomicU32>,
    /// A ring of free entries, oldest first. Under the writers' lock.
    pub(super) queue: Records<AtomicU32>,
    /// A bit per entry that may have been freed since the allocator last looked.
    pub(super) freed: Records<AtomicU64>,
    /// A bit per block of the arena that is taken. Under the writers' lock.
    pub(super) blocks: Records<AtomicU64>,
    pub(super) path: PathBuf,
    pub(super) file: File,
    pub(super) prefault: bool,
    pub(super) ringer: Ringer,
}

impl Segment {
    /// Lays out a new store in `file`, which nobody else can see yet.
    pub(super) fn format(
        file: File,
        path: PathBuf,
        geometry: Geometry,
        prefault: bool,
    ) -> Result<Self> {
        file::reserve(&file, 0, geometry.tail)?;
        crash_point!("create.reserved");
        file.write_all_at(&geometry.encode(), 0)
            .map_err(|e| Error::os("write the store's header", e))?;
        // The kernel zeroes a reserved page on its first touch, and maps neighbouring pages along
        // with a faulting one only after that. Touching all of them now saves every user faults.
        let whole = Mapping::new(&file, 0, geometry.tail as usize, Access::Write)?;
        whole.prefer_huge_pages();
        whole.prefault();
        whole.gather_into_huge_pages(HOT_BYTES);
        let segment = Self::map(file, path, geometry, prefault)?;
        segment.rebuild_allocator();
        Ok(segment)
    }

    pub(super) fn open(file: File, path: PathBuf, prefault: bool) -> Result<Self> {
        let (len, shown) = (file::metadata(&file)?.len(), path.display());
        let mut header = [0; HEADER_BYTES];
        if len >= HEADER_BYTES as u64 {
            file.read_exact_at(&mut header, 0)
                .map_err(|e| Error::os(format_args!("read {shown}"), e))?;
        }
        let geometry = Geometry::decode(&header, &shown)?;
        if len < geometry.tail {
            return Err(error!(
                Damaged,
                "{shown} is cut short, at {len} of {} bytes; remove it and create it again",
                geometry.tail
            ));
        }
        Self::map(file, path, geometry, prefault)
    }

    /// Whether the file is a store of any version, whole or not.
    pub(super) fn has_magic(file: &File) -> bool {
        let mut magic = [0; 8];
        file.read_exact_at(&mut magic, 0).is_ok() && magic == MAGIC.to_le_bytes()
    }

    fn map(file: File, path: PathBuf, geometry: Geometry, prefault: bool) -> Result<Self> {
        fn records<T: Shared>(control: &Arc<Mapping>, array: Array) -> Result<Records<T>> {
            Records::new(control, array.offset, array.count).ok_or_else(misfit)
        }

        fn misfit() -> Error {
            error!(Damaged, "the store's tables do not fit its header")
        }

        let control = Arc::new(Mapping::new(
            &file,
            0,
            geometry.arena as usize,
            Access::Write,
        )?);
        if prefault {
            control.prefault();
        }
        Ok(Self {
            status: records(&control, geometry.status)?,
            allocator: records(&control, geometry.allocator)?,
            totals: records(&control, geometry.totals)?,
            slots: records(&control, geometry.slots)?,
            inboxes: records(&control, geometry.inboxes)?,
            buckets: records(&control, geometry.buckets)?,
            entries: Rows::new(
                &control,
                geometry.entries.offset,
                geometry.entries.count,
                geometry.slot_words,
            )
            .ok_or_else(misfit)?,
            ledgers: records(&control, geometry.ledgers)?,
            reasons: records(&control, geometry.reasons)?,
            plans: records(&control, geometry.plans)?,
            queue: records(&control, geometry.queue)?,
            freed: records(&control, geometry.freed)?,
            blocks: records(&control, geometry.blocks)?,
            arena: map_arena(&file, &geometry, Access::Read, prefault)?,
            ringer: Ringer::default(),
            path,
            file,
            geometry,
            prefault,
        })
    }

    #[inline]
    pub(super) fn status(&self) -> &Status {
        &self.status[0]
    }

    #[inline]
    pub(super) fn allocator(&self) -> &Allocator {
        &self.allocator[0]
    }

    #[inline]
    pub(super) fn totals(&self) -> &Totals {
        &self.totals[0]
    }

    #[inline]
    pub(super) fn bits(&self, entry: usize) -> &[Bits] {
        self.entries.tail(entry)
    }

    /// The indexes of the slots that have ever been attached.
    #[inline]
    pub(super) fn used_slots(&self) -> std::ops::Range<usize> {
        // Relaxed: a slot raises it before doing anything that another process could react to.
        0..self
            .slots
            .len()
            .min(self.status().slots_used.load(Relaxed) as usize)
    }

    pub(super) fn slot_word(&self, slot: usize) -> SlotWord {
        // Acquire: pairs with the releases that attach, own, detach and reap the slot.
        SlotWord(self.slots[slot].word.load(Acquire))
    }

    /// Fails once the store is known to have been removed.
    #[inline]
    pub(crate) fn check_present(&self) -> Result<()> {
        // Relaxed: the flag guards no data, and sleepers are ordered by their signal's fences.
        if self.status().removed.load(Relaxed) == 0 {
            Ok(())
        } else {
            Err(self.removed())
        }
    }

    #[cold]
    fn removed(&self) -> Error {
        error!(
            Removed,
            "the store {} was removed; create and open it again (if nobody meant to remove it, \
             see RemoveIPC in logind.conf)",
            self.path.display()
        )
    }

    #[cold]
    pub(super) fn damaged(&self, what: &str) -> Error {
        let path = self.path.display();
        error!(
            Damaged,
            "the store {path} is damaged: {what}; remove it and create it again"
        )
    }
}

pub(super) fn map_arena(
    file: &File,
    geometry: &Geometry,
    access: Access,
    prefault: bool,
) -> Result<Mapping> {
    let arena = Mapping::new(
        file,
        geometry.arena,
        geometry.arena_bytes() as usize,
        access,
    )?;
    arena.prefer_huge_pages();
    if prefault {
        arena.prefault();
    }
    Ok(arena)
}

impl std::fmt::Debug for Segment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.path.fmt(f)
    }
}
