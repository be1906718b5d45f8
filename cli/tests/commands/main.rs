//! The `plancast` command, run as a user runs it.

mod containers;
mod deployment;
mod dispatch;
mod inspect;
mod run;
mod sandbox;
mod store;
mod writer;
