//! The parts that go through a coordinator, writer processes and workers on inboxes.

pub mod barrier;
pub mod baseline;
pub mod cluster;
pub mod end_to_end;
pub mod mailbox;
mod plan_file;
pub mod prepared;
mod probe;
pub mod scaling;
pub mod sessions;
mod tree;
pub mod worker;
pub mod writers;
