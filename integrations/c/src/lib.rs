//! The C interface. `include/plancast.h` is generated from these sources, comments included.
//!
//! Every function runs inside [`status::call`], looks its handles up in the [`table`], and takes
//! its pointers apart with [`args`]. The header's opening comment is the safety contract of all.
//!
//! The header follows the order of the modules below. `handle` comes early for its readers' sake:
//! it serves handles of every kind, and no other module uses it.

#![allow(unsafe_code, non_camel_case_types, clippy::missing_safety_doc)]

mod args;
mod bell;
mod failure;
mod signals;
mod status;
mod table;
mod wording;

mod handle;

mod store;
mod writer;

mod plan;
mod view;

mod cache;

mod worker;

mod connection;
mod coordinator;
mod query;
mod round;
mod service;
mod traffic;
mod transport;

mod broadcast;

mod host;
mod job;
mod progress;
mod sizes;

mod fetcher;
mod input;
mod output;

mod local_host;

mod reload;
