//! The coordinator's state machine. It has no socket, lock or clock: bytes come in through `Read`
//! and leave through `Write`, and it is told the time and its random numbers.
//!
//! Each file uses only those listed after it.
//!
//! | File | Job |
//! | --- | --- |
//! | `dispatcher` | Joins it all: finds the query that a call or a message is for, and keeps its timer |
//! | `launch` | Turns a round into a query |
//! | `query` | A query's phases, from its first reports to its end |
//! | `contacts` | What each of a query's hosts has been told |
//! | `starts` | The messages that carry a group's tasks |
//! | `wiring` | A query's mailboxes |
//! | `shared` | What queries have in common: the next four, and the time |
//! | `plans`, `relay` | Which hosts lease each plan, and which get it from each other |
//! | `exchanges` | What producers have committed, and what each consumer reads |
//! | `peers`, `conversation` | All the hosts, and the connection to one |
//! | `schedule` | One query's tasks and barriers |
//! | `shape` | Checks a round, and finds its groups |

mod contacts;
mod conversation;
mod dispatcher;
mod exchanges;
mod launch;
mod peers;
mod plans;
mod query;
mod relay;
mod schedule;
mod shape;
mod shared;
mod starts;
mod wiring;

pub(crate) use conversation::Compression;
#[cfg(any(test, feature = "net"))]
pub(crate) use conversation::Route;
pub use dispatcher::CoordinatorStats;
pub(crate) use dispatcher::{Dispatcher, Interest};
pub(crate) use query::LocalWork;
pub(crate) use shared::Settings;

/// A query's number. Plans, jobs and questions take theirs from the same counter.
pub(crate) type QueryId = u64;
