//! The store: one host's shared-memory hash table of entries, and an arena for their bytes.
//!
//! From the bottom up: `layout` and `word` are the format, and `segment` maps it. `table`, `entry`,
//! `inbox` and `signal` are the lock-free protocols; `arena` and `publish` run under the writers'
//! `lock`. `attachment` ties a process to a slot, and `recovery` undoes what a dead one left. The
//! rest are the public handles, but for `prefetch`, which only warms the cache for them.

mod arena;
mod attachment;
mod check;
mod doorbell;
mod entry;
#[allow(unsafe_code)]
mod extent;
mod geometry;
#[cfg(feature = "dispatch")]
mod host_writer;
pub(crate) mod inbox;
mod keep;
mod layout;
mod lock;
#[cfg(all(test, loom))]
mod model;
mod open;
mod owner;
mod prefetch;
mod publish;
mod reader;
mod recovery;
mod reservation;
mod segment;
mod signal;
mod stat;
mod table;
mod view;
mod word;
mod writer;

pub(crate) use attachment::Attachment;
pub use doorbell::Doorbell;
pub use keep::Keep;
pub(crate) use layout::INLINE_OUTCOME_BYTES;
pub use open::{Store, StoreOptions};
pub use reader::Reader;
pub use reservation::Reservation;
pub(crate) use signal::WAIT_SLICE;
pub use stat::{Counters, EntryStat, EntryState, HandleStat, Role, Stat};
pub use view::View;
pub use writer::Writer;
#[cfg(feature = "dispatch")]
#[allow(unused_imports)]
pub(crate) use {
    entry::EntryRef,
    host_writer::HostWriter,
    inbox::{Assignment, Collected, Refusal},
    publish::Request,
    word::Cause,
};
