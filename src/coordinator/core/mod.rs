//! The coordinator's state machine. It has no socket, lock or clock: bytes come in through `Read`
//! and leave through `Write`, and it is told the time and its random numbers.
//!
//! Each part uses only those listed after it.
//!
//! | Part | Job |
//! | --- | --- |
//! | `dispatcher`, `calls` | Keeps the time, and takes each message and each call to whom it is for |
//! | `table`, `cancelled` | The queries with their timers and waiters, and the keys that may have none |
//! | `query` | One round, from its checks to its result |
//! | `cluster` | What queries work with: the parts below, the jobs, and the order of gangs |
//! | `exchange` | What producers have committed, its lineage, and its files |
//! | `plans`, `relay` | Which hosts lease each plan or broadcast, and which get it from each other |
//! | `peers`, `conversation` | All the hosts, and the connection to one |

mod calls;
mod cancelled;
mod cluster;
mod conversation;
mod dispatcher;
mod exchange;
mod peers;
mod plans;
mod query;
mod relay;
mod table;

pub(crate) use cluster::Settings;
pub(crate) use conversation::Compression;
#[cfg(any(test, feature = "net"))]
pub(crate) use conversation::Route;
pub use dispatcher::CoordinatorStats;
pub(crate) use dispatcher::Dispatcher;
pub(crate) use plans::PreparedPlan;
pub(crate) use query::{LocalWork, crowded_hosts};
pub(crate) use table::Interest;

/// A query's number. Plans, jobs and questions take theirs from the same counter.
pub(crate) type QueryId = u64;
