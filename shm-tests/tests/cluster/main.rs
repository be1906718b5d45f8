//! Scenarios for dispatch and mailboxes, with real coordinators, writers, workers and sockets. They
//! share one binary, because linking is slow.

#[allow(unsafe_code)]
mod heap;
mod rig;
mod script;
mod shuffler;
mod wire;
mod writer;

mod broadcasts;
mod connections;
mod credentials;
mod crowds;
mod cutoffs;
mod deaths;
mod endings;
mod fetch_requests;
mod futures;
mod lineage;
mod mailboxes;
mod names;
mod peers;
mod pressure;
mod processes;
mod recovery;
mod relays;
mod renewals;
mod results;
mod scale;
mod shapes;
mod sharing;
mod shuffles;
mod soak;
mod staged;
mod workers;

/// What every scenario uses.
mod prelude {
    pub use std::time::{Duration, Instant};

    pub use plancast::{
        Coordinator, Deadline, Edge, ErrorKind, Keep, Plan, Query, Round, StageId, Store,
    };
    pub use shm_tests::{Outcome, PATIENCE, Scene, assert_fails, eventually, privileged};

    pub use crate::rig::*;
    pub use crate::script::Step::*;
    pub use crate::script::*;
    pub use crate::writer::*;
}
