//! Keys, plans and rounds, and their byte formats. Pure data: no I/O and no shared memory.

mod broadcast;
mod envelope;
mod graph;
mod groups;
mod key;
mod payload;
mod round;
pub mod schema;
#[cfg(feature = "dispatch")]
mod sending;

#[cfg(feature = "dispatch")]
pub use broadcast::Broadcast;
pub use broadcast::BroadcastId;
#[cfg(feature = "dispatch")]
pub(crate) use broadcast::{BroadcastMemory, StageBroadcasts};
#[cfg(feature = "dispatch")]
pub(crate) use envelope::Buffer;
pub use graph::{Edge, Plan, PlanBuilder, PlanView, StageId};
pub use groups::Group;
#[cfg(feature = "dispatch")]
pub(crate) use groups::find_groups;
pub use key::{Key, Session};
pub use payload::{Content, Payload};
pub(crate) use payload::{Tag, sealed::Private};
pub use round::RoundView;
pub(crate) use round::TaskView;
#[cfg(feature = "dispatch")]
pub(crate) use round::{SharedSections, encode_broadcasts, encode_round, shared_len, tasks_len};
pub use schema::Schema;
#[cfg(feature = "dispatch")]
pub(crate) use sending::{Digest, DropListener, SendingCache};
