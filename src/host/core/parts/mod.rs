//! The parts of the writer's state. Each owns its fields, keeps its own indexes true, and knows
//! nothing of the others.

pub(crate) mod admission;
pub(crate) mod backlog;
pub(crate) mod batch;
pub(crate) mod board;
pub(crate) mod cancels;
pub(crate) mod connections;
pub(crate) mod directories;
pub(crate) mod feeds;
pub(crate) mod ids;
pub(crate) mod needs;
pub(crate) mod plans;
pub(crate) mod query;
pub(crate) mod roster;
