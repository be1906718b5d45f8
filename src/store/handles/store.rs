//! Creating, opening and removing stores.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::cache::Cache;
use super::reader::Reader;
use super::writer::Writer;
use crate::error::error;
use crate::store::attachment::Pace;
use crate::store::format::{Geometry, Limits};
use crate::store::inspect::{self, Stat};
use crate::store::lifecycle::{Settler, Sweeper};
use crate::store::mapped::MappedStore;
use crate::sys::clock::Clock;
use crate::sys::fork::ForkGuard;
use crate::sys::liveness::{self, LivenessLock, Mode};
use crate::sys::{self, crash_point, file};
use crate::{Deadline, Error, ErrorKind, Result};

const DIRECTORY: &str = "/dev/shm";
const PREFIX: &str = "plancast.";

/// Half of the 64 MiB that Docker gives `/dev/shm`.
const DEFAULT_SIZE: u64 = 32 << 20;
/// PostgreSQL's largest allocation, and so its largest serialized plan.
const DEFAULT_MAX_PLAN: u64 = 1 << 30;
/// Room for 4,096 live keys and 1,024 readers, with some over for tombstones and writers.
const DEFAULT_ENTRIES: u64 = 4864;
const DEFAULT_SLOTS: u64 = 1152;

/// One host's store of plans in shared memory.
///
/// It is known by a name, which stands for `/dev/shm/plancast.NAME`, or by a path if that has a
/// slash. It lasts until [`remove`](Self::remove) or a reboot. A `Store` is only a mapping: cheap to
/// clone, and, unlike the readers and writers made from it, still good in a forked child.
///
/// ```
/// use plancast::{ErrorKind, Store};
///
/// # let dir = tempfile::tempdir_in("/dev/shm")?;
/// # let name = dir.path().join("store");
/// Store::options().size(1 << 20).create(&name)?;
///
/// // In any process on this host:
/// let store = Store::open(&name)?;
/// assert_eq!(store.stat()?.size_bytes, 1 << 20);
///
/// Store::remove(&name)?;
/// assert_eq!(store.reader().unwrap_err().kind(), ErrorKind::Removed);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Store(pub(crate) Arc<MappedStore>);

impl Store {
    /// The defaults, for creating a store or opening it in a special way.
    pub fn options() -> StoreOptions {
        StoreOptions {
            size: None,
            entries: None,
            slots: None,
            max_plan: None,
            max_overflow: None,
            group: None,
            prefault: false,
        }
    }

    /// Opens an existing store.
    ///
    /// # Errors
    /// As for [`StoreOptions::open`].
    pub fn open(name: impl AsRef<Path>) -> Result<Self> {
        Self::options().open(name)
    }

    /// Removes a store. Views stay valid; waiters and writers get `Removed`. The memory returns when
    /// the last process lets go. A damaged store, or one of another version, is removed too.
    ///
    /// # Errors
    /// `NotFound`; `Denied`; `Damaged` if the file is not a store at all, which is left alone.
    pub fn remove(name: impl AsRef<Path>) -> Result<()> {
        let path = locate(name.as_ref())?;
        let shown = path.display();
        let file = match file::open_trusted(&path, None) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Err(error!(NotFound, "there is no store at {shown} to remove"));
            }
            opened => opened?,
        };

        // Only a store that can be mapped has users to tell.
        let is_store = MappedStore::has_magic(&file);
        let store = match MappedStore::open(file, path.clone(), false) {
            Err(error) if !is_store => return Err(error),
            opened => opened.ok(),
        };

        std::fs::remove_file(&path).map_err(|e| Error::os(format_args!("remove {shown}"), e))?;
        crash_point!("remove.unlinked");
        if let Some(store) = store {
            store.notice_removal();
        }
        Ok(())
    }

    /// The names of the stores in `/dev/shm`, whoever owns them, in order.
    ///
    /// # Errors
    /// `NotFound` or `Io` if the directory cannot be read.
    pub fn list() -> Result<Vec<String>> {
        let files = std::fs::read_dir(DIRECTORY)
            .map_err(|e| Error::os(format_args!("list {DIRECTORY}"), e))?;
        let name = |file: std::fs::DirEntry| {
            Some(file.file_name().to_str()?.strip_prefix(PREFIX)?.to_owned())
        };
        let mut names: Vec<_> = files.flatten().filter_map(name).collect();
        names.sort();
        Ok(names)
    }

    /// Where the store's file is.
    pub fn path(&self) -> &Path {
        self.0.file.path()
    }

    /// Attaches a writer. It takes a slot until it, its clones and its reservations are dropped.
    ///
    /// # Errors
    /// `Full` if every slot is attached; `Removed`; `Unsupported` before Linux 4.14, or under
    /// gVisor.
    pub fn writer(&self) -> Result<Writer> {
        Writer::attach(&self.0, Pace::AtOnce)
    }

    /// Attaches a reader that takes anonymous claims. It takes a slot until it, its clones and its
    /// views are dropped.
    ///
    /// # Errors
    /// As for [`writer`](Self::writer).
    pub fn reader(&self) -> Result<Reader> {
        Reader::attach(&self.0, None)
    }

    /// Attaches a reader that takes only its own claim from an entry [kept for named
    /// readers](crate::Keep::named), and an anonymous one from any other.
    ///
    /// # Errors
    /// As for [`writer`](Self::writer); `InvalidInput` unless `name` is below the number of slots.
    pub fn named_reader(&self, name: u32) -> Result<Reader> {
        Reader::attach(&self.0, Some(name))
    }

    /// Attaches a handle of the store's cache. It takes a slot until it, its clones and all that
    /// came from them are dropped.
    ///
    /// # Errors
    /// As for [`writer`](Self::writer).
    pub fn cache(&self) -> Result<Cache> {
        Cache::attach(&self.0)
    }

    /// Clears away what the dead and the expired have left, then describes the store. It takes no
    /// slot and no lock, so on a busy store the parts can be moments apart.
    ///
    /// # Errors
    /// `Removed`; `Unsupported` in a time namespace whose offset cannot be read.
    pub fn stat(&self) -> Result<Stat> {
        let clock = Clock::new()?;
        Sweeper::new(Settler::new(&self.0, None), clock).sweep();
        self.0.file.check_present()?;
        inspect::stat(&self.0, clock)
    }

    /// Verifies the store's invariants, and that its file takes no memory beyond its entries'.
    /// Readers go on meanwhile; writers wait for a few milliseconds.
    ///
    /// # Errors
    /// `Damaged`, naming what is wrong; `TimedOut` if a stopped writer holds the lock; or any error
    /// of [`writer`](Self::writer).
    pub fn check(&self, deadline: impl Into<Deadline>) -> Result<()> {
        inspect::check(&self.0, deadline.into())
    }
}

/// How to create or open a [`Store`]. A store's sizes and group are fixed when it is created, so
/// opening one that differs from an option that was set is refused.
#[derive(Clone, Debug)]
#[must_use]
pub struct StoreOptions {
    size: Option<u64>,
    entries: Option<u32>,
    slots: Option<u32>,
    max_plan: Option<u64>,
    max_overflow: Option<u64>,
    group: Option<u32>,
    prefault: bool,
}

impl StoreOptions {
    /// The memory to reserve, tables included, in bytes. The default is 32 MiB.
    pub fn size(self, size: u64) -> Self {
        Self {
            size: Some(size),
            ..self
        }
    }

    /// How many entries there are, for live keys and tombstones. The default is 4,864, or one per
    /// 3 KiB of the store if that is fewer.
    pub fn entries(self, entries: u32) -> Self {
        Self {
            entries: Some(entries),
            ..self
        }
    }

    /// How many readers, writers and inboxes can be attached at once. The default is 1,152, or one
    /// per 8 KiB of a store smaller than 9 MiB.
    pub fn slots(self, slots: u32) -> Self {
        Self {
            slots: Some(slots),
            ..self
        }
    }

    /// The largest entry, in bytes. The default is 1 GiB.
    pub fn max_plan(self, max_plan: u64) -> Self {
        Self {
            max_plan: Some(max_plan),
            ..self
        }
    }

    /// How many bytes the entries that find no room in the arena, and tasks' outcomes of over 432
    /// bytes, may take in all. That memory is borrowed from the file system and returned when they
    /// are freed. The default is twice
    /// [`max_plan`](Self::max_plan); zero keeps the store within its size.
    pub fn max_overflow(self, max_overflow: u64) -> Self {
        Self {
            max_overflow: Some(max_overflow),
            ..self
        }
    }

    /// Shares a new store with this group, and accepts another user's store that is shared with it.
    /// Whoever can write a store is trusted like a thread of this process.
    pub fn group(self, gid: u32) -> Self {
        Self {
            group: Some(gid),
            ..self
        }
    }

    /// Maps every page now rather than on first touch. It suits long-lived processes, and takes
    /// time in proportion to the store's size.
    pub fn prefault(self) -> Self {
        Self {
            prefault: true,
            ..self
        }
    }

    /// Creates a store. Nobody can see it half made, and a kill leaves nothing behind.
    ///
    /// # Errors
    /// `AlreadyExists`; `Full` if the file system lacks the room; `InvalidInput` for sizes that do
    /// not fit together; `Unsupported` before Linux 4.14, under gVisor, or on overlayfs.
    pub fn create(&self, name: impl AsRef<Path>) -> Result<Store> {
        let path = locate(name.as_ref())?;
        let taken = || {
            error!(
                AlreadyExists,
                "{} exists already; open it, or remove it first",
                path.display()
            )
        };
        if path.symlink_metadata().is_ok() {
            return Err(taken());
        }
        let size = self.size.unwrap_or(DEFAULT_SIZE);
        let geometry = Geometry::new(size, |size| self.limits_at(size), sys::random()?)?;

        // A kernel or file system on which nobody could attach is refused now, and by name.
        ForkGuard::new()?;
        let file = file::create_unnamed(path.parent().unwrap_or(&path), self.group)?;
        let trial = LivenessLock::take(&file, |locker| locker.try_lock(0, Mode::Exclusive))?;
        liveness::confirm(&file, 0)?;
        drop(trial);

        let store = MappedStore::format(file, path.clone(), geometry, self.prefault)?;
        crash_point!("create.formatted");
        if !file::link(store.file.as_file(), &path)? {
            return Err(taken());
        }
        crash_point!("create.linked");
        Ok(Store(Arc::from(store)))
    }

    /// These options with their defaults filled in, for a store of `size` bytes.
    fn limits_at(&self, size: u64) -> Limits {
        // In a small store, these shares keep the tables to about a third of it.
        let default_entries = (size / (3 << 10)).clamp(16, DEFAULT_ENTRIES);
        let default_slots = (size / (8 << 10)).clamp(16, DEFAULT_SLOTS);
        let max_plan = self.max_plan.unwrap_or(DEFAULT_MAX_PLAN);
        Limits {
            size,
            entries: self.entries.map_or(default_entries, u64::from),
            slots: self.slots.map_or(default_slots, u64::from),
            max_plan,
            max_overflow: self.max_overflow.unwrap_or(max_plan.saturating_mul(2)),
        }
    }

    /// Opens an existing store.
    ///
    /// # Errors
    /// `NotFound`; `Denied` for a symbolic link, another user's file, or one that others can read;
    /// `AlreadyExists` if it differs from an option that was set; `WrongVersion`; `Damaged`;
    /// `InvalidInput` for an empty name.
    pub fn open(&self, name: impl AsRef<Path>) -> Result<Store> {
        let path = locate(name.as_ref())?;
        let file = file::open_trusted(&path, self.group)?;
        let store = MappedStore::open(file, path, self.prefault)?;
        file::check_private(store.file.as_file(), store.file.path())?;
        self.check_agrees_with(&store)?;
        Ok(Store(Arc::from(store)))
    }

    /// Fails unless an existing store has every option that was set.
    fn check_agrees_with(&self, store: &MappedStore) -> Result<()> {
        let path = store.file.path().display();
        let limits = store.geometry.limits;
        for (option, asked, found) in [
            ("size", self.size, limits.size),
            (
                "number of entries",
                self.entries.map(u64::from),
                limits.entries,
            ),
            ("number of slots", self.slots.map(u64::from), limits.slots),
            ("plan limit", self.max_plan, limits.max_plan),
            ("overflow limit", self.max_overflow, limits.max_overflow),
        ] {
            if let Some(asked) = asked
                && asked != found
            {
                return Err(error!(
                    AlreadyExists,
                    "the store {path} exists, and its {option} is {found}, not {asked}; leave that \
                     option out, or remove the store and create it again"
                ));
            }
        }

        match self.group {
            Some(gid) if store.file.group()? != Some(gid) => Err(error!(
                AlreadyExists,
                "the store {path} exists, and is not shared with group {gid}; leave that option \
                 out, or remove the store and create it again"
            )),
            _ => Ok(()),
        }
    }

    /// Opens the store, creating it if there is none. Any number of processes may race here.
    ///
    /// # Errors
    /// As for [`open`](Self::open) and [`create`](Self::create).
    pub fn open_or_create(&self, name: impl AsRef<Path>) -> Result<Store> {
        let name = name.as_ref();
        match self.open(name) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            opened => return opened,
        }

        // Racers would each reserve a whole store, and could all run out of room where one fits.
        let _turn = file::take_turn(locate(name)?.parent().unwrap_or(name));
        let refusal = match self.create(name) {
            Ok(store) => return Ok(store),
            Err(refusal) => refusal,
        };

        // Whatever the refusal, another process may have won the race.
        match self.open(name) {
            Err(error) if error.kind() == ErrorKind::NotFound => Err(refusal),
            opened => opened,
        }
    }
}

fn locate(name: &Path) -> Result<PathBuf> {
    match name.as_os_str().as_bytes() {
        [] => Err(error!(
            InvalidInput,
            "a store needs a name, or a path with a slash in it"
        )),
        bytes if bytes.contains(&b'/') => std::path::absolute(name)
            .map_err(|e| Error::os(format_args!("resolve {}", name.display()), e)),
        _ => {
            let mut path = Path::new(DIRECTORY).join(PREFIX).into_os_string();
            path.push(name);
            Ok(path.into())
        }
    }
}
