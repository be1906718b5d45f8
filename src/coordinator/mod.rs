//! The coordinator's role: it sends rounds to hosts, and follows them until they have ended.
//!
//! `round`, `host`, `outcomes` and `progress` are plain data. `core` is the state machine, which has
//! no socket, lock or clock. `driver` puts it behind a lock and moves it, with `sockets` if there are
//! any. The rest are the engine's handles, each of which is the driver and a name for something in it.

mod broadcast;
mod builder;
mod core;
mod driver;
mod handle;
mod host;
mod job;
mod link;
mod local_task;
mod outcomes;
mod progress;
mod query;
mod round;
#[cfg(feature = "net")]
mod sockets;

pub use self::core::CoordinatorStats;
pub use broadcast::BroadcastReservation;
pub use builder::CoordinatorBuilder;
pub use handle::Coordinator;
pub use host::{Host, HostInfo, HostState, Relay, WorkerInfo};
pub use job::{Job, KeptOutputs};
pub use link::Link;
pub use local_task::LocalTask;
pub use outcomes::{EdgeSizes, GroupTiming, Outcome, Outcomes, PartitionSize};
pub use progress::{StageProgress, TaskEvent, TaskState};
pub use query::Query;
pub use round::{Round, Selection, WorkerPool};
#[cfg(test)]
pub(crate) use {
    self::core::{Compression, Dispatcher, Interest, PreparedPlan, QueryId, Route, Settings},
    round::HandleId,
};
