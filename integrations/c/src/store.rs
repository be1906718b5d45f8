//! Opening, describing and removing a store.

use std::mem::MaybeUninit;

use plancast::{Store, StoreOptions};

use crate::args::{Growable, Text, check_flags, give, invalid, required};
use crate::status::{call, plancast_status};
use crate::table::{self, Kind, plancast_handle};

/// One host's shared-memory segment.
pub type plancast_store = plancast_handle;

impl Kind for Store {
    const NAME: &'static str = "a store";
}

/// Create the store if there is none. Any number of processes may race to.
pub const PLANCAST_STORE_CREATE: u32 = 1;
/// With PLANCAST_STORE_CREATE, give PLANCAST_ALREADY_EXISTS if there is one.
pub const PLANCAST_STORE_EXCLUSIVE: u32 = 2;
/// Map every page now rather than on first touch.
pub const PLANCAST_STORE_PREFAULT: u32 = 4;
/// Share the store with `group`, and accept another user's store that is shared with it.
pub const PLANCAST_STORE_GROUP: u32 = 8;
/// Keep the store within `size`, whatever `max_overflow` says.
pub const PLANCAST_STORE_NO_OVERFLOW: u32 = 16;

/// How to open a store. One that exists already, and differs from a size, limit or group that is set
/// here, gives PLANCAST_ALREADY_EXISTS.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_store_options {
    struct_size: usize,
    /// PLANCAST_STORE_ flags.
    flags: u32,
    group: u32,
    /// The bytes to reserve, tables included. The default is 32 MiB.
    size: u64,
    /// The largest entry. The default is 1 GiB.
    max_plan: u64,
    /// The bytes that entries may take beyond `size`. The default is twice `max_plan`.
    max_overflow: u64,
    /// Room for live keys and tombstones. The default is 4,864, or less in a small store.
    entries: u32,
    /// Room for readers, writers and inboxes. The default is 1,152, or less in a small store.
    slots: u32,
}

// SAFETY: it starts with its size, and is integers that fill their last word.
unsafe impl Growable for plancast_store_options {}

impl plancast_store_options {
    pub(crate) fn to_options(self) -> plancast::Result<StoreOptions> {
        let known = PLANCAST_STORE_CREATE
            | PLANCAST_STORE_EXCLUSIVE
            | PLANCAST_STORE_PREFAULT
            | PLANCAST_STORE_GROUP
            | PLANCAST_STORE_NO_OVERFLOW;
        check_flags(self.flags, known)?;
        let has = |flag| self.flags & flag != 0;

        let mut options = Store::options();
        if has(PLANCAST_STORE_PREFAULT) {
            options = options.prefault();
        }
        if has(PLANCAST_STORE_GROUP) {
            options = options.group(self.group);
        } else if self.group != 0 {
            return Err(invalid("`group` needs PLANCAST_STORE_GROUP"));
        }
        if self.size != 0 {
            options = options.size(self.size);
        }
        if self.max_plan != 0 {
            options = options.max_plan(self.max_plan);
        }
        if has(PLANCAST_STORE_NO_OVERFLOW) {
            options = options.max_overflow(0);
        } else if self.max_overflow != 0 {
            options = options.max_overflow(self.max_overflow);
        }
        if self.entries != 0 {
            options = options.entries(self.entries);
        }
        if self.slots != 0 {
            options = options.slots(self.slots);
        }
        Ok(options)
    }
}

/// What a store holds.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_usage {
    struct_size: usize,
    capacity_bytes: u64,
    used_bytes: u64,
    /// The entries that occupy memory.
    entries: usize,
    /// The readers, writers and inboxes that are attached.
    attached: usize,
}

// SAFETY: it starts with its size, and is whole words.
unsafe impl Growable for plancast_usage {}

/// Opens /dev/shm/plancast.NAME, or the path `name` if that has a slash.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_store_open(
    name: Text,
    options: *const plancast_store_options,
    store: Option<&mut MaybeUninit<plancast_store>>,
) -> plancast_status {
    call(|| {
        // SAFETY: the header's contract.
        let given = unsafe { Growable::read(options) }?;
        give(store, || table::insert(open(name, given)?))
    })
}

fn open(name: Text, given: plancast_store_options) -> plancast::Result<Store> {
    let name = required(name.path(), "name")?;
    let options = given.to_options()?;
    let has = |flag| given.flags & flag != 0;
    match (has(PLANCAST_STORE_CREATE), has(PLANCAST_STORE_EXCLUSIVE)) {
        (true, true) => options.create(name),
        (true, false) => options.open_or_create(name),
        (false, false) => options.open(name),
        (false, true) => Err(invalid(
            "PLANCAST_STORE_EXCLUSIVE needs PLANCAST_STORE_CREATE",
        )),
    }
}

/// Removes a store. Views stay valid; waiters and writers get PLANCAST_REMOVED.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_store_remove(name: Text) -> plancast_status {
    call(|| Store::remove(required(name.path(), "name")?))
}

/// Clears away what the dead and the expired have left, and counts the rest.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_store_usage(
    store: plancast_store,
    usage: *mut plancast_usage,
) -> plancast_status {
    call(|| {
        let stat = table::get::<Store>(store)?.stat()?;
        let counted = plancast_usage {
            struct_size: 0,
            capacity_bytes: stat.capacity_bytes,
            used_bytes: stat.used_bytes,
            entries: stat.entries.len(),
            attached: stat.handles.len(),
        };
        // SAFETY: the header's contract.
        unsafe { counted.write(usage) }
    })
}
