//! What coordinators and writers say to each other. There is no socket, thread or clock here: bytes
//! come in through `Read` and leave through `Write`, and the time is an argument.
//!
//! `message` is the vocabulary, `frame` reads it from a stream, and `outbox` writes
//! it. `chunk` cuts a plan into frames, and `sender` decides when those may leave.

pub(crate) mod chunk;
pub(crate) mod frame;
pub(crate) mod message;
mod outbox;
mod sender;

pub(crate) use outbox::Outbox;
pub(crate) use sender::{ChunkQueue, DueChunk, MAX_WINDOW_BYTES, PacedSender, Receipts};
