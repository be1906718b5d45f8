//! The store's cache: values that one process makes and all can use.

use std::mem::MaybeUninit;
use std::sync::Mutex;

use plancast::{Cache, Error, ErrorKind, Key, Lookup, Store, Vacancy, View};

use crate::args::{deadline, give, give_list, invalid, plancast_bytes, required};
use crate::status::{call, plancast_status};
use crate::store::plancast_store;
use crate::table::{self, Kind, lock, plancast_handle};
use crate::view::plancast_view;

/// A handle of a store's cache. An entry there outlives its maker, and stays until it is evicted or
/// its room is wanted: the least recently used goes first. Views stay valid whatever is evicted.
pub type plancast_cache = plancast_handle;
/// The turn to make an entry of the cache. If it is released unfilled, or its process dies, a
/// waiter gets the turn.
pub type plancast_vacancy = plancast_handle;

impl Kind for Cache {
    const NAME: &'static str = "a cache";
}

/// Empty once it has been filled.
struct VacancyObject(Mutex<Option<Vacancy>>);

impl Kind for VacancyObject {
    const NAME: &'static str = "a vacancy";
}

/// What names an entry of the cache: a hash of all that the entry depends on.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_digest {
    bytes: [u8; 32],
}

impl From<plancast_digest> for Key {
    fn from(digest: plancast_digest) -> Self {
        Key::from_digest(digest.bytes)
    }
}

/// One entry of the cache.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_cached {
    digest: plancast_digest,
    size: u64,
}

/// The BLAKE3 hash of `bytes`.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_digest_of(
    bytes: plancast_bytes,
    digest: Option<&mut MaybeUninit<plancast_digest>>,
) -> plancast_status {
    call(|| {
        give(digest, || {
            let bytes = blake3::hash(bytes.get("bytes")?).into();
            Ok(plancast_digest { bytes })
        })
    })
}

/// Attaches to the store's cache, which takes a slot. Adding an entry through this handle trims the
/// cache to `max_bytes`, or with 0 to half of the store's capacity, and to half of its entries.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_cache_open(
    store: plancast_store,
    max_bytes: u64,
    cache: Option<&mut MaybeUninit<plancast_cache>>,
) -> plancast_status {
    call(|| {
        give(cache, || {
            let cache = table::get::<Store>(store)?.cache()?;
            table::insert(match max_bytes {
                0 => cache,
                _ => cache.max_bytes(max_bytes),
            })
        })
    })
}

/// Gives either a `view` of the entry or, if there is none, the `vacancy` in which to make it. The
/// other is 0. While another has the vacancy, it waits; after PLANCAST_TIMED_OUT, call again to resume.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_cache_lookup(
    cache: plancast_cache,
    digest: plancast_digest,
    timeout_ms: i64,
    view: Option<&mut MaybeUninit<plancast_view>>,
    vacancy: Option<&mut MaybeUninit<plancast_vacancy>>,
) -> plancast_status {
    call(|| {
        let view = required(view, "view")?;
        let vacancy = required(vacancy, "vacancy")?;
        let cache = table::get::<Cache>(cache)?;
        let (hit, miss) = match cache.lookup(digest.into(), deadline(timeout_ms))? {
            Lookup::Hit(found) => (table::insert(found)?, 0),
            Lookup::Miss(turn) => (0, table::insert(VacancyObject(Mutex::new(Some(turn))))?),
        };
        view.write(hit);
        vacancy.write(miss);
        Ok(())
    })
}

/// Copies `bytes` into the cache, and wakes those who wait for them. The timeout is as a writer's.
/// After PLANCAST_TOO_LARGE, PLANCAST_FULL or PLANCAST_TIMED_OUT, a waiter gets the turn. Release
/// the vacancy afterwards.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_vacancy_fill(
    vacancy: plancast_vacancy,
    bytes: plancast_bytes,
    timeout_ms: i64,
) -> plancast_status {
    call(|| {
        let bytes = bytes.get("bytes")?;
        let taken = lock(&table::get::<VacancyObject>(vacancy)?.0).take();
        let vacancy = taken.ok_or_else(|| invalid("the vacancy has been used already"))?;
        vacancy.fill(bytes, deadline(timeout_ms)).map(drop)
    })
}

/// Gives a view of the entry, or PLANCAST_NOT_FOUND. It neither waits nor counts as a use.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_cache_peek(
    cache: plancast_cache,
    digest: plancast_digest,
    view: Option<&mut MaybeUninit<plancast_view>>,
) -> plancast_status {
    let key = Key::from(digest);
    let missing = || Error::new(ErrorKind::NotFound, format!("{key} is not in the cache"));
    call(|| {
        give(view, || {
            table::insert(table::get::<Cache>(cache)?.peek(key)?.ok_or_else(missing)?)
        })
    })
}

/// Lists the entries, from the least recently used to the most.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_cache_list(
    cache: plancast_cache,
    entries: *mut plancast_cached,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> plancast_status {
    let describe = |(key, size): (Key, u64)| {
        let digest = plancast_digest {
            bytes: key.digest()?,
        };
        Some(plancast_cached { digest, size })
    };
    let list = || {
        let listed = table::get::<Cache>(cache)?.list()?;
        Ok(listed.into_iter().filter_map(describe).collect())
    };
    // SAFETY: the header's contract.
    call(|| unsafe { give_list(entries, capacity, count, list) })
}

/// Evicts the entry that a view from this handle shows, as when it proves stale. A newer entry with
/// the same digest stays.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_cache_evict(
    cache: plancast_cache,
    view: plancast_view,
) -> plancast_status {
    call(|| table::get::<Cache>(cache)?.evict(&*table::get::<View>(view)?))
}

/// Evicts every entry. Those that are still being made will be added.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_cache_clear(cache: plancast_cache) -> plancast_status {
    call(|| table::get::<Cache>(cache)?.clear())
}
