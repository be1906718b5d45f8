//! The parts that go through a coordinator, writers and workers on inboxes.

// What the parts are made of. Each module uses only those listed before it.
mod tree;

mod plan_file;
mod workload;

pub mod baseline;
mod exchange;

pub mod forwarder;
pub mod worker;

pub mod host;

mod cluster;

mod probe;

// The parts.
pub mod end_to_end;
pub mod large_plan;
pub mod large_value;
pub mod many_hosts;
pub mod many_workers;
pub mod pool;
pub mod prepared;
pub mod scaling;
pub mod shuffle;
