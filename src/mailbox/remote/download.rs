//! A stream of format 1, on a connection of its own.
//!
//! A full socket holds the writer back. The consumer hangs up first: the kernel gives up on what a
//! closed socket has not sent, and a consumer may pause for as long as it likes.

use std::io::{self, Read};
use std::time::Instant;

use super::stop::Stop;
use crate::error::error;
use crate::mailbox::handle::Handle;
use crate::mailbox::id::PartitionId;
use crate::mailbox::protocol::{
    MAX_MESSAGE_BYTES, REPLY_HEADER_BYTES, ReplyHeader, encode_stream_request,
};
use crate::mailbox::v1::check_len;
use crate::net::{Address, Credentials, DEFAULT_PEER_TIMEOUT, Dialer, Purpose, Stream};
use crate::{Error, Result};

/// Blocking reads, which a cancel ends.
pub(in crate::mailbox) struct Download {
    stream: Stream,
    id: PartitionId,
    address: String,
    began: Instant,
    stop: Stop,
}

impl Download {
    /// Its errors do not name the host, but those of reading do.
    pub(in crate::mailbox) fn open(
        address: &str,
        credentials: &Credentials,
        ticket: u64,
        handle: Handle,
        stop: Stop,
    ) -> Result<Self> {
        let parsed = Address::parse(address)?;
        let dialer = Dialer::new(parsed, credentials, Purpose::Fetch, DEFAULT_PEER_TIMEOUT)?;
        let mut this = Self {
            stream: dialer.wait(|| stop.check())?,
            id: handle.id,
            address: address.into(),
            began: Instant::now(),
            stop,
        };

        let mut request = encode_stream_request(ticket, &handle);
        while !this.stream.send(&mut request)? {
            this.pause(true)?;
        }

        let reply = ReplyHeader::decode(&this.expect(REPLY_HEADER_BYTES)?);
        if let Some(kind) = reply.error {
            let message = this.expect(reply.len.min(MAX_MESSAGE_BYTES as u64) as usize)?;
            return Err(Error::new(kind, String::from_utf8_lossy(&message)));
        }
        check_len(handle.id, handle.len, reply.len)?;
        Ok(this)
    }

    fn expect(&mut self, len: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while !self.stream.expect(&mut bytes, len)? {
            self.pause(false)?;
        }
        Ok(bytes)
    }

    /// Waits briefly for the socket, unless there is a reason to stop.
    fn pause(&mut self, has_output: bool) -> Result<()> {
        self.stop.check()?;

        // Keepalive covers only a connection that is up and has nothing in flight.
        if self.began.elapsed() >= DEFAULT_PEER_TIMEOUT {
            self.stream.check_answering(DEFAULT_PEER_TIMEOUT)?;
        }

        self.stream.wait_briefly(has_output);
        self.stream.push()
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let cause = loop {
            match self.stream.read(buffer) {
                Err(e) if e.kind() == io::ErrorKind::WouldBlock => {
                    self.pause(false).map_err(io::Error::other)?;
                }
                // The reader asks for no more than the length that the writer announced.
                Ok(0) if !buffer.is_empty() => break "the connection was closed".into(),
                Ok(count) => return Ok(count),
                Err(e) => break e.to_string(),
            }
        };

        let error = error!(Unreachable, "{} broke off: {cause}", self.id);
        Err(io::Error::other(error.on_host(&self.address)))
    }
}
