//! The parts that go through a coordinator, writer processes and workers on inboxes.

pub mod barrier;
pub mod baseline;
pub mod cluster;
pub mod end_to_end;
mod exchange;
pub mod fan_out;
pub mod mailbox;
pub mod overload;
mod plan_file;
pub mod pool;
pub mod prepared;
mod probe;
pub mod scaling;
pub mod sessions;
pub mod site;
mod tree;
pub mod worker;
mod workload;
pub mod writers;
