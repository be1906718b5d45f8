//! One process's mapping of a store: its parts, and the few steps that only join two of them.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use super::format::{Array, EntryWord, Geometry, HEADER_BYTES, MAGIC, State, Totals};
use super::lock::{Allocator, AllocatorRecords, Chains, WritersLock};
use super::parts::{
    Arena, Bells, Entries, Freed, Inboxes, Owners, ProbeFiles, Reuse, Slots, StoreFile, Table, Tail,
};
use crate::error::error;
use crate::sys::map::{Access, Mapping};
use crate::sys::records::{Record, Records, Rows, Shared};
use crate::sys::sync::Relaxed;
use crate::sys::{crash_point, file};
use crate::{Error, Key, Result};

/// The tables and the start of the arena, which first fit keeps reusing. In huge pages they cost
/// each process a handful of faults and page-table entries, and being reserved, no more memory.
const HOT_BYTES: usize = 64 << 20;

/// The parts that every acquire reads come first, and `repr(C)` keeps them together.
#[repr(C)]
pub(crate) struct MappedStore {
    pub(super) file: StoreFile,
    pub(super) table: Table,
    pub(super) slots: Slots,
    /// Read-only, so that a stray write in a reader cannot reach anyone's plan.
    pub(super) arena: Arena,
    pub(super) entries: Entries,
    pub(super) inboxes: Inboxes,
    pub(super) tail: Tail,
    pub(super) freed: Freed,
    pub(super) totals: Record<Totals>,
    pub(super) owners: Owners,
    pub(super) lock: WritersLock,
    pub(super) bells: Bells,
    pub(super) probe_files: ProbeFiles,
    pub(super) geometry: Geometry,
    /// Whether the file is on a tmpfs, and so cannot date from before the last boot.
    pub(super) is_in_memory: bool,
    prefault: bool,
}

/// Making and mapping. The result is boxed, because the model runs on very small stacks.
impl MappedStore {
    /// Lays out a new store in `file`, which nobody else can see yet.
    pub(super) fn format(
        file: File,
        path: PathBuf,
        geometry: Geometry,
        prefault: bool,
    ) -> Result<Box<Self>> {
        file::check_size_limit(geometry.tail)?;
        file::check_room(&file, geometry.tail)?;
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

        let mut store = Self::map(file, path, geometry, prefault)?;
        store.lock.initialize();

        // The last huge page may have reached into the tail.
        let last_page_end = geometry.tail.next_multiple_of(store.tail.unit());
        store.tail.punch(geometry.tail..last_page_end);
        Ok(store)
    }

    pub(super) fn open(file: File, path: PathBuf, prefault: bool) -> Result<Box<Self>> {
        let shown = path.display();
        let len = file::metadata(&file)?.len();

        // A file too short for a header is refused like one with the wrong header.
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

    fn map(file: File, path: PathBuf, geometry: Geometry, prefault: bool) -> Result<Box<Self>> {
        let tables = Tables::map(&file, &geometry, prefault)?;
        let arena = Arena::map(&file, &geometry, Access::Read, prefault)?;
        let is_in_memory = file::is_on_tmpfs(&file);
        let file = StoreFile::new(file, path, geometry.id, tables.record(geometry.status)?);

        let totals: Record<Totals> = tables.record(geometry.totals)?;
        let buckets = tables.records(geometry.buckets)?;
        let slots = Slots::new(tables.records(geometry.slots)?, file.clone());
        let freed = Freed::new(tables.records(geometry.freed)?, file.clone());
        let entries = Entries::new(
            tables.rows(geometry.entries, geometry.slot_words)?,
            tables.records(geometry.plans)?,
            tables.records(geometry.ledgers)?,
            tables.records(geometry.reasons)?,
        );

        let inboxes = tables.records(geometry.inboxes)?;
        let reuse = (!is_in_memory).then(|| Reuse {
            entries: entries.clone(),
            inboxes: inboxes.clone(),
            file: file.clone(),
        });
        let tail = Tail::new(&geometry, totals.clone(), file.clone(), reuse);

        let allocator_records = AllocatorRecords {
            state: tables.record(geometry.allocator)?,
            queue: tables.records(geometry.queue)?,
            blocks: tables.records(geometry.blocks)?,
        };
        let allocator = Allocator::new(
            allocator_records,
            entries.clone(),
            freed.clone(),
            tail.clone(),
            file.clone(),
            geometry,
        );
        let chains = Chains::new(buckets.clone(), entries.clone(), file.clone());

        Ok(Box::new(Self {
            table: Table::new(buckets, file.clone()),
            inboxes: Inboxes::new(inboxes, tail.clone(), file.clone()),
            owners: Owners::new(slots.clone(), file.clone()),
            lock: WritersLock::new(allocator, chains, slots.clone(), file.clone()),
            bells: Bells::new(slots.clone(), file.clone()),
            probe_files: ProbeFiles::new(file.clone()),
            file,
            slots,
            arena,
            entries,
            tail,
            freed,
            totals,
            geometry,
            is_in_memory,
            prefault,
        }))
    }

    /// Maps the arena once more, for a writer.
    pub(super) fn map_writable_arena(&self) -> Result<Arena> {
        let file = self.file.as_file();
        Arena::map(file, &self.geometry, Access::Write, self.prefault)
    }

    /// The most that an entry could have even in an empty store.
    #[inline]
    pub(super) fn max_plan(&self) -> u64 {
        let limits = &self.geometry.limits;
        let largest_room = self.geometry.arena_bytes().max(limits.max_overflow);
        limits.max_plan.min(largest_room)
    }

    /// Whether the overflow can lend `len` more bytes to something that nobody can evict, and still
    /// have room for the largest entry.
    #[cfg(feature = "dispatch")]
    pub(super) fn has_ample_room(&self, len: u64) -> bool {
        self.tail.has_ample_room(len, self.max_plan())
    }
}

/// Looking up.
impl MappedStore {
    /// The entry that answers for `key`, with its word at a moment when it did.
    #[inline(always)]
    pub(super) fn find(&self, key: Key) -> Result<Option<(usize, EntryWord)>> {
        // A digest can have several entries, and leaves no tombstone.
        self.find_where(key, |_, word| match word.state() {
            State::Live => true,
            State::Reserved => !key.is_digest,
            _ => !key.is_digest && word.cause().is_remembered(),
        })
    }

    #[inline(always)]
    pub(super) fn find_where(
        &self,
        key: Key,
        wanted: impl Fn(usize, EntryWord) -> bool,
    ) -> Result<Option<(usize, EntryWord)>> {
        self.table.find_where(&self.entries, key, wanted)
    }

    /// Whether the handle that published an entry is still attached.
    pub(super) fn is_writer_alive(&self, index: usize, word: EntryWord) -> bool {
        let incarnation = self.entries.publisher_incarnation(index);
        incarnation.is_some_and(|incarnation| self.slots.is_alive(word.writer(), incarnation))
    }

    /// Makes a cached entry, which the caller has pinned, the most recently used.
    pub(super) fn note_use(&self, index: usize) {
        let now = self.totals.cache_uses.fetch_add(1, Relaxed); // Only a guide to eviction.
        crash_point!("cache.counted");
        self.entries.set_last_use(index, now);
    }

    /// The cancel or failure that `key` has met, if any.
    pub(super) fn verdict(&self, key: Key) -> Option<Error> {
        let (index, word) = self.find(key).ok()??;
        if !word.cause().is_verdict() {
            return None;
        }
        self.entries.close_error(index, word, key)
    }
}

/// Waking, which reaches both those who sleep on a futex and those who poll a doorbell.
impl MappedStore {
    /// Wakes those who wait for any key of this bucket.
    pub(super) fn wake_bucket(&self, bucket: usize) {
        let has_doorbells = self.table.signal(bucket).raise();
        if has_doorbells {
            self.bells.ring_bucket(bucket);
        }
    }

    /// Takes the fewest system calls if `slots` are in order.
    pub(super) fn wake_workers(&self, slots: &[usize]) {
        self.inboxes.wake(slots);
        for &slot in slots {
            self.bells.ring(slot);
        }
    }

    pub(super) fn wake_everyone(&self) {
        for bucket in 0..self.table.bucket_count() {
            self.wake_bucket(bucket);
        }
        self.wake_workers(&Vec::from_iter(self.slots.used()));
        self.freed.signal().raise();
    }

    /// Records that the worker in `slot` is gone, and tells the writer of its task.
    pub(super) fn shut_inbox(&self, slot: usize) {
        if let Some(writer) = self.inboxes.shut(slot) {
            self.bells.ring(writer);
        }
    }

    /// If the file has lost its name, says so to everyone, and removes the files beside it.
    pub(super) fn notice_removal(&self) {
        if !self.file.flag_if_removed() {
            return;
        }
        self.wake_everyone();
        for slot in self.slots.used() {
            self.bells.remove(slot);
        }
        self.probe_files.remove_all(self.slots.used());
    }
}

impl std::fmt::Debug for MappedStore {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.file.path().fmt(f)
    }
}

/// The mapping of all that comes before the arena, from which the parts get their records.
struct Tables(Arc<Mapping>);

impl Tables {
    fn map(file: &File, geometry: &Geometry, prefault: bool) -> Result<Self> {
        let mapping = Mapping::new(file, 0, geometry.arena as usize, Access::Write)?;
        if prefault {
            mapping.prefault();
        }
        Ok(Self(Arc::new(mapping)))
    }

    fn record<T: Shared>(&self, array: Array) -> Result<Record<T>> {
        Record::new(&self.0, array.offset).ok_or_else(misfit)
    }

    fn records<T: Shared>(&self, array: Array) -> Result<Records<T>> {
        Records::new(&self.0, array.offset, array.count).ok_or_else(misfit)
    }

    fn rows<H: Shared, T: Shared>(&self, array: Array, width: usize) -> Result<Rows<H, T>> {
        Rows::new(&self.0, array.offset, array.count, width).ok_or_else(misfit)
    }
}

fn misfit() -> Error {
    error!(Damaged, "the store's tables do not fit its header")
}
