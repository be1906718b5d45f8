//! Describing and verifying a store.

mod check;
mod leak;
mod stat;

pub(super) use check::check;
pub(super) use stat::stat;
pub use stat::{Counters, EntryStat, EntryState, HandleStat, Role, Stat};
