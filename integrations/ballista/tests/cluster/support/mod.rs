//! A Ballista cluster of real processes on loopback, with TPC-H data to query.

mod cluster;
mod process;
pub mod tpch;

pub use cluster::{Cluster, Layout, Plans};
pub use process::{eventually, in_time};
