//! Gets a query plan to every worker process of an MPP cluster.
//!
//! A coordinator sends the plan once to each host's writer, which publishes it in that host's
//! shared-memory [`Store`]. Readers wake, take a zero-copy [`View`], and the last one frees it. Any of
//! these processes may be killed at any moment, and the others carry on.
//!
//! ```
//! use std::time::Duration;
//! use plancast::{Keep, Key, Store};
//!
//! #[derive(rkyv::Archive, rkyv::Serialize, plancast::Schema)]
//! #[schema(name = "engine.Scan/1")]
//! struct Scan {
//!     table: String,
//! }
//!
//! # let name = format!("doc-{}", std::process::id());
//! let store = Store::options().open_or_create(&name)?;
//! let (key, patience) = (Key::new(7, 1, 0), Duration::from_secs(5));
//! store.writer()?.publish(key, &Scan { table: "orders".into() }, Keep::claims(1), patience)?;
//!
//! // In any process on this host, before or after the publish:
//! let view = store.reader()?.wait(key, patience)?;
//! assert_eq!(view.get::<Scan>()?.table, "orders");
//! # Store::remove(&name)?;
//! # Ok::<(), plancast::Error>(())
//! ```
//!
//! # Caveats
//!
//! - Whoever can write a store's file is trusted like a thread of your process. Do not truncate it
//!   or write to it yourself; [remove](Store::remove) it and create another.
//! - After `fork`, the child must attach afresh. Inherited handles give [`ErrorKind::Forked`], and
//!   references borrowed from a view before the fork must not be used.
//! - A stopped process is alive. It keeps its views, and if it is a writer in the middle of a call,
//!   it delays other writers up to their deadlines. It never delays a reader.
//! - A round's [`Key`] is used once. Take a new query or round number to try again.
//! - It needs 64-bit Linux 4.14 or later, with `/proc` mounted.
//!
//! # Where to start
//!
//! | To | Use | Feature |
//! | --- | --- | --- |
//! | share bytes, values or [`Plan`]s on one host | [`Store`], [`Writer`], [`Reader`] | |
//! | make a value once for all the processes of a host | [`Cache`] | |
//! | run tasks in a pool of workers | [`Inbox`], [`Task`] | |
//! | wait in an event loop | [`Doorbell`] | |
//! | await readers, inboxes and tasks, on any runtime | [`Watcher`] | |
//! | fetch a batch ahead | [`lookahead`] | |
//! | dispatch to hosts over your own transport, in stages or at once | `Coordinator`, `Round`, `Link`, `Service` | `dispatch` |
//! | do so over TCP or Unix sockets, and read remote mailboxes | `Server`, `Credentials`, `Fetcher` | `net` |
//! | start a store, a writer and worker processes in one call | `LocalHost`, `Worker` | `net` |
//! | share a large value with many plans and rounds | `Broadcast`, [`Task::broadcast`] | `dispatch` |
//! | retry tasks, or keep a stage's outputs for a later round | `Round::attempts`, `Job`, `KeptOutputs` | `dispatch` |
//! | use TLS | `Credentials::trust_file`, `Credentials::identity_files` | `tls` or `tls-no-provider` |
//!
//! Stores, writers, readers and inboxes start no thread, install no signal handler and call no
//! callback. Nothing in the crate prints.
//!
//! The manual is in the package's `docs` folder. `tutorial.md` there builds a cluster in five short
//! programs, and `guide.md` defines the words that these pages use.

#![warn(
    missing_docs,
    missing_debug_implementations,
    unreachable_pub,
    clippy::missing_errors_doc
)]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("plancast runs on 64-bit Linux only");

// Each layer uses only those listed before it.
mod error;

mod sys;

mod deadline;

mod plan;

mod store;

pub mod lookahead;

#[cfg(feature = "net")]
mod net;

#[cfg(feature = "dispatch")]
mod mailbox;

#[cfg(feature = "dispatch")]
mod wire;

mod worker;

mod watcher;

#[cfg(feature = "dispatch")]
mod host;

#[cfg(feature = "dispatch")]
mod coordinator;

#[cfg(feature = "net")]
mod local_host;

#[cfg(all(test, feature = "dispatch", not(loom)))]
mod simulation;

#[cfg(all(fuzzing, feature = "dispatch"))]
pub mod fuzzing;

/// The one version of the protocol that this build speaks.
#[cfg(feature = "dispatch")]
const WIRE_VERSION: u8 = 2;

// This has the guide's fragments compiled with the other doctests.
#[cfg(all(doctest, feature = "tls-no-provider"))]
#[doc = include_str!("../docs/guide.md")]
mod guide {}

// rustdoc puts the comment of a re-export before that of each of its items.
/// *Feature `dispatch`.*
#[cfg(feature = "dispatch")]
pub use coordinator::{
    BroadcastReservation, Coordinator, CoordinatorBuilder, CoordinatorStats, EdgeSizes,
    GroupTiming, Host, HostInfo, HostState, Job, KeptOutputs, Link, LocalTask, Outcome, Outcomes,
    PartitionSize, Query, Relay, Round, Selection, StageProgress, TaskEvent, TaskState, WorkerInfo,
    WorkerPool,
};
pub use deadline::Deadline;
pub use error::{Error, ErrorKind, Failure, Result};
/// *Feature `dispatch`.*
#[cfg(feature = "dispatch")]
pub use host::{Peer, Service, ServiceBuilder, ServiceStats};
/// *Feature `net`.*
#[cfg(feature = "net")]
pub use host::{Server, ServerBuilder, ServerHandle};
/// *Feature `net`.*
#[cfg(feature = "net")]
pub use local_host::{LocalHost, LocalHostBuilder, Worker};
/// *Feature `net`.*
#[cfg(feature = "net")]
pub use mailbox::{Batch, Fetcher, StageBatches};
/// *Feature `dispatch`.*
#[cfg(feature = "dispatch")]
pub use mailbox::{Batches, Output, OwnedBatch, Partition, StageInput};
/// *Feature `net`.*
#[cfg(feature = "net")]
pub use net::Credentials;
#[cfg(feature = "dispatch")]
pub use plan::Broadcast;
pub use plan::schema;
pub use plan::{
    BroadcastId, Content, Edge, Group, Key, Payload, Plan, PlanBuilder, PlanView, RoundView,
    Schema, Session, StageId,
};
pub use plancast_derive::Schema;
/// The version of rkyv that [`Schema`] types must be derived with.
pub use rkyv;
pub use store::{
    Cache, Counters, Doorbell, EntryStat, EntryState, HandleStat, Keep, Lookup, Reader,
    Reservation, Role, SharedBytes, Stat, Store, StoreOptions, Vacancy, View, Writer,
};
#[cfg(crash_points)]
pub use sys::crash;
pub use watcher::Watcher;
pub use worker::{Inbox, Task};
