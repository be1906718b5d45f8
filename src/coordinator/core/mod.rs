//! The coordinator's state machine. It has no socket, lock or clock: bytes come in through `Read`
//! and leave through `Write`, and it is told the time and its random numbers.
//!
//! Each file uses only those listed after it.
//!
//! | File | Job |
//! | --- | --- |
//! | `calls` | What the engine's handles ask for |
//! | `dispatcher` | Joins the parts: keeps the time, and takes each message to whom it is for |
//! | `table` | The queries, with their timers and waiters |
//! | `launch`, `edges`, `demands` | A round becomes a query, unless it cannot run |
//! | `reports`, `timeout` | What ends its tasks, and what ends its wait |
//! | `query` | Its phases |
//! | `contacts` | What each of a query's hosts has been told |
//! | `starts` | The messages that carry a group's tasks |
//! | `wiring` | A query's mailboxes |
//! | `shared` | What queries have in common: the next four, and the time |
//! | `plans`, `relay` | Which hosts lease each plan, and which get it from each other |
//! | `exchanges` | What producers have committed, and what each consumer reads |
//! | `peers`, `conversation` | All the hosts, and the connection to one |
//! | `schedule` | One query's tasks and barriers |
//! | `shape` | Checks a round, and finds its groups |

mod calls;
mod contacts;
mod conversation;
mod demands;
mod dispatcher;
mod edges;
mod exchanges;
mod launch;
mod peers;
mod plans;
mod query;
mod relay;
mod reports;
mod schedule;
mod shape;
mod shared;
mod starts;
mod table;
mod timeout;
mod wiring;

pub(crate) use conversation::Compression;
#[cfg(any(test, feature = "net"))]
pub(crate) use conversation::Route;
pub use dispatcher::CoordinatorStats;
pub(crate) use dispatcher::Dispatcher;
pub(crate) use query::LocalWork;
pub(crate) use shared::Settings;
pub(crate) use table::Interest;

/// A query's number. Plans, jobs and questions take theirs from the same counter.
pub(crate) type QueryId = u64;
