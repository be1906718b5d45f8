//! What both kinds of connection need to send their replies.

use std::io::{self, Write};

use crate::error::error;
use crate::net::Stream;
use crate::{Error, Result};

/// Where a turn has left a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum UploadState {
    WaitsToRead,
    WaitsToWrite,
    /// It has had its share. No event will say that it can go on.
    HasMore,
}

/// Bytes on their way into a socket.
#[derive(Default)]
pub(super) struct Outgoing {
    pub(super) bytes: Vec<u8>,
    sent: usize,
}

impl Outgoing {
    /// Sends what it can. True once everything has left the process.
    pub(super) fn send(&mut self, stream: &mut Stream) -> Result<bool> {
        while self.sent < self.bytes.len() {
            match stream.write(&self.bytes[self.sent..]) {
                Ok(count) => self.sent += count,
                Err(e) if e.kind() == io::ErrorKind::WouldBlock => return Ok(false),
                Err(e) => return Err(error!(Unreachable, "the consumer is gone: {e}").caused_by(e)),
            }
        }
        self.bytes.clear();
        self.sent = 0;

        stream.push()?;
        Ok(!stream.has_unsent())
    }
}

pub(super) fn query_has_ended() -> Error {
    error!(Cancelled, "no running query has that mailbox")
}
