//! Gets a query plan to every worker process of an MPP cluster.

#![warn(missing_docs, missing_debug_implementations, unreachable_pub)]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("plancast runs on 64-bit Linux only");

// Each layer uses only those listed before it.
mod deadline;
mod error;
mod failure;

mod sys;

mod plan;

mod store;

pub mod lookahead;

#[cfg(feature = "dispatch")]
mod mailbox;

mod worker;

#[cfg(feature = "dispatch")]
mod protocol;

#[cfg(feature = "net")]
mod net;

#[cfg(feature = "dispatch")]
mod coordinator;

#[cfg(feature = "dispatch")]
pub use coordinator::{Coordinator, CoordinatorBuilder, Link, LocalTask, Query};
pub use deadline::Deadline;
pub use error::{Error, ErrorKind, Result};
pub use failure::Failure;
#[cfg(feature = "dispatch")]
pub use mailbox::{Batches, Output, Partition};
#[cfg(feature = "net")]
pub use net::{Credentials, Fetcher, Server, ServerBuilder, ServerHandle};
pub use plan::{
    Content, Edge, Key, Payload, Plan, PlanBuilder, PlanView, RoundView, Schema, StageId,
};
#[cfg(feature = "dispatch")]
pub use protocol::{
    CoordinatorStats, GroupTiming, Host, Outcome, Outcomes, Peer, Round, Service, ServiceBuilder,
    ServiceStats,
};
/// The version of rkyv that [`Schema`] types must be derived with.
pub use rkyv;
pub use store::{
    Counters, Doorbell, EntryStat, EntryState, HandleStat, Keep, Reader, Reservation, Role, Stat,
    Store, StoreOptions, View, Writer,
};
#[cfg(crash_points)]
pub use sys::crash;
pub use worker::{Inbox, Task};
