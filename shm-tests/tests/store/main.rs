//! Scenarios for the store, with real processes. They share one binary, because linking is slow.

mod actors;
#[allow(unsafe_code)]
mod probes;
mod service;

mod cache;
mod containers;
#[cfg(crash_points)]
mod crash_points;
mod deaths;
mod delivery;
mod doorbells;
mod fast_path;
mod files;
mod forks;
mod harness;
mod keeping;
mod limits;
mod liveness;
mod overflow;
#[allow(unsafe_code)]
mod shared_checks;
mod soak;
mod successors;
