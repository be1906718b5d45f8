//! The process's table of handles.
//!
//! A handle is a serial number, and so its own generation: none is ever used twice. The table's lock
//! is held for one map operation. A call works on its own reference to the object, so a release on
//! another thread cannot pull it away, and objects are dropped outside the lock.
//!
//! A forked child never touches its parent's table, whose lock may belong to a thread that is gone.
//! It starts one of its own and goes on counting, which tells inherited handles from its own.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};

use memmap2::MmapMut;
use plancast::{Error, ErrorKind, Result};

use crate::args::invalid;

/// A handle of any kind. 0 is never one.
pub type plancast_handle = u64;

/// Far from 0, so that a descriptor or an index passed by mistake is no handle.
const FIRST: u64 = 1 << 32;

/// Relaxed throughout: only the order of its own values matters.
static NEXT: AtomicU64 = AtomicU64::new(FIRST);
static TABLE: AtomicPtr<Table> = AtomicPtr::new(std::ptr::null_mut());

pub(crate) type Object = Arc<dyn Any + Send + Sync>;

/// What a handle can stand for.
pub(crate) trait Kind: Any + Send + Sync {
    /// Completes "the handle is not …".
    const NAME: &'static str;
}

struct Held {
    object: Object,
    /// The [`this_thread`] that made the handle.
    maker: u64,
}

/// A number that no other thread of the process has or will have, unlike its `pthread_t`.
fn this_thread() -> u64 {
    /// Relaxed: only uniqueness matters.
    static THREADS: AtomicU64 = AtomicU64::new(0);
    thread_local! {
        // It needs no destructor, so an `atexit` handler can still read it.
        static NUMBER: u64 = THREADS.fetch_add(1, Ordering::Relaxed);
    }
    NUMBER.with(|number| *number)
}

struct Table {
    /// Its first byte is 1, until the kernel wipes it in a child.
    page: MmapMut,
    /// Handles below this were made by an ancestor.
    first: u64,
    objects: Mutex<BTreeMap<u64, Held>>,
    /// Keeps the inherited table reachable, for leak checkers.
    _parent: *const Table,
}

fn table() -> Result<&'static Table> {
    loop {
        let current = TABLE.load(Ordering::Acquire); // Pairs with the exchange below.
        // SAFETY: a table is never freed once it has been installed.
        let installed = unsafe { current.as_ref() };
        if let Some(table) = installed
            && table.page[0] == 1
        {
            return Ok(table);
        }

        // This process has none yet, or only its parent's.
        let page = wiped_on_fork().map_err(|cause| {
            let why = format!("cannot map a page with MADV_WIPEONFORK (Linux 4.14): {cause}");
            Error::new(ErrorKind::Unsupported, why)
        })?;
        let table = Table {
            page,
            first: mark(),
            objects: Mutex::default(),
            _parent: current,
        };

        let new = Box::into_raw(Box::new(table));
        let exchanged = TABLE.compare_exchange(current, new, Ordering::Release, Ordering::Relaxed);
        if exchanged.is_err() {
            // SAFETY: another thread's table won, so this one was never shared.
            drop(unsafe { Box::from_raw(new) });
        }
    }
}

fn wiped_on_fork() -> std::io::Result<MmapMut> {
    let mut page = MmapMut::map_anon(1)?;
    // SAFETY: the range is this function's own private mapping.
    if unsafe { libc::madvise(page.as_mut_ptr().cast(), 1, libc::MADV_WIPEONFORK) } != 0 {
        return Err(std::io::Error::last_os_error());
    }
    page[0] = 1;
    Ok(page)
}

/// The next handle.
pub(crate) fn mark() -> u64 {
    NEXT.load(Ordering::Relaxed)
}

pub(crate) fn insert(object: impl Kind) -> Result<u64> {
    let table = table()?;
    let held = Held {
        object: Arc::new(object),
        maker: this_thread(),
    };
    let handle = NEXT.fetch_add(1, Ordering::Relaxed);
    lock(&table.objects).insert(handle, held);
    Ok(handle)
}

/// The object of any kind; `wanted` names those that would do.
pub(crate) fn find(handle: u64, wanted: &str) -> Result<Object> {
    let table = table()?;
    if let Some(held) = lock(&table.objects).get(&handle) {
        return Ok(Arc::clone(&held.object));
    }

    Err(if handle < FIRST || handle >= mark() {
        invalid(format!("expected {wanted}, but {handle} is not a handle"))
    } else if handle < table.first {
        let why = "this handle was inherited through fork; make a new one in the child";
        Error::new(ErrorKind::Forked, why)
    } else {
        invalid(format!(
            "expected {wanted}, but the handle has been released"
        ))
    })
}

pub(crate) fn get<T: Kind>(handle: u64) -> Result<Arc<T>> {
    find(handle, T::NAME)?
        .downcast()
        .map_err(|_| wrong_kind(T::NAME))
}

pub(crate) fn wrong_kind(wanted: &str) -> Error {
    invalid(format!("the handle is not {wanted}"))
}

pub(crate) fn remove(handle: u64) -> Option<Object> {
    let held = lock(&table().ok()?.objects).remove(&handle)?;
    Some(held.object)
}

/// Takes out the handles from `mark` on that this thread has made, oldest first.
pub(crate) fn remove_since(mark: u64) -> Vec<Object> {
    let Ok(table) = table() else {
        return Vec::new();
    };
    let maker = this_thread();
    let mut objects = lock(&table.objects);
    let own = objects
        .range(mark..)
        .filter(|(_, held)| held.maker == maker);
    let handles = Vec::from_iter(own.map(|(handle, _)| *handle));
    let removed = handles.iter().filter_map(|handle| objects.remove(handle));
    removed.map(|held| held.object).collect()
}

/// For state that is never held through a wait.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For state that one thread at a time may wait on. A second is refused, so nobody waits for a lock.
pub(crate) fn try_lock<'a, T>(mutex: &'a Mutex<T>, what: &str) -> Result<MutexGuard<'a, T>> {
    match mutex.try_lock() {
        Ok(guard) => Ok(guard),
        Err(TryLockError::Poisoned(poisoned)) => Ok(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => Err(Error::new(
            ErrorKind::Busy,
            format!("another thread is using this {what}"),
        )),
    }
}
