//! The store: one host's shared-memory hash table of entries, and an arena for their bytes.
//!
//! Each module uses only those listed before it.
//!
//! | Module | Job |
//! | --- | --- |
//! | `format` | The bytes of the file |
//! | `parts` | A type for each kind of record, with the steps that need no lock |
//! | `lock` | The writers' lock, and the allocator and the chains behind its guard |
//! | `mapped` | One process's mapping of all those |
//! | `lifecycle` | Holding, closing and freeing entries, and sweeping for the dead |
//! | `keep` | How long an entry stays |
//! | `attachment` | A handle's slot, and what it pins, inserts, reads and writes through that |
//! | `inspect` | `stat` and `check` |
//! | `handles` | The public types |
//! | `inbox` | Both sides of handing a task to a worker |
//! | `spares` | The memory of dropped broadcasts, kept warm for the next |
//! | `host_writer` | What the writer service may call |
//! | `home` | What a coordinator on the same host writes by itself |

mod attachment;
mod format;
mod handles;
#[cfg(feature = "dispatch")]
mod home;
#[cfg(feature = "dispatch")]
mod host_writer;
pub(crate) mod inbox;
mod inspect;
mod keep;
mod lifecycle;
mod lock;
mod mapped;
#[cfg(all(test, loom))]
mod model;
mod parts;
#[cfg(feature = "dispatch")]
mod spares;

pub(crate) use attachment::Attachment;
pub(crate) use format::{INLINE_OUTCOME_BYTES, WAIT_SLICE};
pub use handles::{
    Cache, Doorbell, Lookup, Reader, Reservation, SharedBytes, Store, StoreOptions, Vacancy, View,
    Writer,
};
pub use inspect::{Counters, EntryStat, EntryState, HandleStat, Role, Stat};
pub use keep::Keep;
#[cfg(feature = "dispatch")]
pub(crate) use {
    attachment::Request,
    format::Cause,
    home::{HomeLease, HomeReservation, HomeStore, MIN_DIRECT_BYTES, StoreIdentity},
    host_writer::{HostStore, HostWriter, Room, StoreLimits},
    inbox::{Assignment, Collected, InboxState, Refusal},
    lock::Regions,
    parts::EntryRef,
};
