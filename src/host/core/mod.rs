//! The writer's state machine. It is given the time, and reaches the store and the disk only through
//! its [`Machine`](super::machine::Machine), so a whole cluster of them can run in one test.
//!
//! `parts` hold the state, and `state` joins them. The other files are the steps of a query's life,
//! and each calls only those listed after it:
//!
//! | File | Step |
//! | --- | --- |
//! | `step` | What is done on a timer, or when workers have reported |
//! | `conversation` | Frames and messages come in |
//! | `arrival` | A query is admitted, and its tasks are queued |
//! | `inspection` | Deadlines, cancels on this host, absent workers |
//! | `running` | Rounds are published, and tasks go to inboxes |
//! | `intake` | A plan's chunks land in the store |
//! | `ending` | Outcomes are collected and reported; queries stop |
//! | `sourcing` | Who sends a plan, and who gets it from here |
//! | `room` | Room is reserved, and plans are evicted for it |

mod arrival;
mod conversation;
mod ending;
mod inspection;
mod intake;
mod parts;
mod room;
mod running;
mod sourcing;
mod state;
mod step;

#[cfg(any(test, feature = "net"))]
pub(crate) use parts::connections::SocketRequest;
pub use parts::ids::Peer;
pub use state::ServiceStats;
pub(crate) use state::{HostCore, Options};
