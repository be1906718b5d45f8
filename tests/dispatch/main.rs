//! The protocol's two state machines, joined by hand so that a test decides which bytes move when.
//! Real processes and sockets are in `shm-tests`.
#![cfg(feature = "dispatch")]

mod broadcasts;
mod crowds;
mod delivery;
mod fixture;
mod hosts;
mod limits;
mod progress;
mod pullers;
mod replanning;
mod wakers;

// The tests take these through `super::*`.
use std::time::Duration;

use plancast::{Edge, ErrorKind, Failure, Keep, Plan, Query, Round, Service, StageId, Store};

use fixture::*;
