//! What coordinators and writers say to each other, and the state machine of each. There is no
//! socket, thread or sleep here: bytes come in through `Read` and leave through `Write`.

mod dispatcher;
mod frame;
mod groups;
mod message;
mod outcomes;
mod round;
mod schedule;
mod service;
#[cfg(test)]
mod simulation;
mod wire_plan;

pub use dispatcher::CoordinatorStats;
pub(crate) use dispatcher::{Dispatcher, LocalWork, QueryId};
pub(crate) use frame::Unblocked;
pub use outcomes::{GroupTiming, Outcome, Outcomes};
pub use round::{Host, Round};
pub use service::{Peer, Service, ServiceBuilder, ServiceStats};
pub(crate) use wire_plan::WirePlan;
