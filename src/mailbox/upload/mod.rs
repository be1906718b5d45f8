//! The writer's end of remote mailboxes. [`protocol`](super::protocol) describes the exchange.
//!
//! A connection keeps one buffer, which a full socket keeps it from filling again. It takes no
//! further request meanwhile, so nothing queues up in the writer.

mod outgoing;
mod reads;
mod whole;

use std::path::Path;
use std::time::Instant;

use super::protocol::{GREETING, IDLE_TIMEOUT, OPENING_BYTES, decode_stream_request};
use crate::Result;
use crate::error::error;
use crate::net::Stream;
pub(crate) use outgoing::UploadState;
use outgoing::query_has_ended;
use reads::Reads;
use whole::WholeStream;

/// One consumer's connection.
///
/// Its methods take `dirs`, which finds the directory of the round with a ticket.
pub(crate) struct Upload {
    state: State,
    /// When it last had a turn.
    active_at: Instant,
}

enum State {
    Opening(Vec<u8>),
    V1(Box<WholeStream>),
    V2(Reads),
}

impl Upload {
    pub(crate) fn new() -> Self {
        Self {
            state: State::Opening(Vec::new()),
            active_at: Instant::now(),
        }
    }

    /// Goes on for one turn, of about a mebibyte. The connection's regular end is an error too:
    /// `Finished`, or that of the consumer's hanging up.
    pub(crate) fn drive<'a>(
        &mut self,
        stream: &mut Stream,
        dirs: impl Fn(u64) -> Option<&'a Path>,
    ) -> Result<UploadState> {
        self.active_at = Instant::now();
        self.check(&dirs)?;

        loop {
            match &mut self.state {
                State::Opening(bytes) => {
                    if !stream.expect(bytes, OPENING_BYTES)? {
                        return Ok(UploadState::WaitsToRead);
                    }
                    self.state = State::after_opening(bytes, &dirs)?;
                }
                State::V1(whole) => return whole.drive(stream),
                State::V2(reads) => return reads.drive(stream, dirs),
            }
        }
    }

    /// Fails once the connection has no reason to stay.
    pub(crate) fn check<'a>(&self, dirs: impl Fn(u64) -> Option<&'a Path>) -> Result<()> {
        match &self.state {
            State::V1(whole) if whole.was_granted() && dirs(whole.ticket()).is_none() => {
                Err(query_has_ended())
            }
            State::V2(_) if self.active_at.elapsed() >= IDLE_TIMEOUT => {
                Err(error!(Finished, "the connection is idle"))
            }
            _ => Ok(()),
        }
    }

    /// Since when it could have been closed at no cost but that of opening it again.
    pub(crate) fn idle_since(&self) -> Option<Instant> {
        match &self.state {
            State::V2(reads) if reads.is_idle() => Some(self.active_at),
            _ => None,
        }
    }
}

impl State {
    fn after_opening<'a>(opening: &[u8], dirs: impl Fn(u64) -> Option<&'a Path>) -> Result<Self> {
        if opening == GREETING {
            return Ok(Self::V2(Reads::default()));
        }
        let (ticket, handle) = decode_stream_request(opening)
            .ok_or_else(|| error!(Protocol, "the request for a mailbox is malformed"))?;
        let whole = WholeStream::open(dirs(ticket), ticket, handle.id);
        Ok(Self::V1(Box::new(whole)))
    }
}
