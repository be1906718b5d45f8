//! Scenarios for the store, with real processes. They share one binary, because linking is slow.

mod harness;
