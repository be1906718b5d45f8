//! The entry protocol: FREE → INIT → RESERVED → LIVE → CLOSED → FREE, with no lock.
//!
//! A stored reference count could not be repaired after a kill, since nobody would know whether
//! the dead process had decremented it. So an entry's count is derived from facts that are safe to
//! clear twice: a holder bit per slot, its claims, and for a plan the rounds that link to it.
//!
//! - To *pin*, set your bit and then read the word again; go on only if it is unchanged.
//! - To *free*, close first and then look for bits. The `SeqCst` fences in the middle of each pair
//!   up: either the pinner sees CLOSED and backs off, or the freer sees its bit.
//! - Whoever removes a reason for an entry to stay then calls [`Settler::settle`]. The fences pair
//!   in the same way between two of those, so the later one sees both reasons gone.
//!
//! A kill between any two steps leaves at worst a bit of the dead slot, or an entry that nobody
//! settled. A [`Sweeper`] clears the one and settles all.

mod backlog;
mod holder;
mod settler;
mod sweeper;

pub(super) use backlog::Backlog;
pub(super) use holder::Holder;
pub(super) use settler::Settler;
pub(super) use sweeper::Sweeper;
