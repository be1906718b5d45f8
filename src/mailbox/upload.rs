//! The writer's end of a remote mailbox. [`protocol`](super::protocol) describes the exchange.

use std::fs::File;
use std::io::{self, Read};

use super::protocol::{
    OPENING_BYTES, REPLY_HEADER_BYTES, ReplyHeader, decode_stream_request, encode_refusal,
};
use crate::error::error;
use crate::net::TURN_BYTES;
use crate::net::stream::Stream;
use crate::{Error, Result, Service};

const BUFFER_BYTES: u64 = 128 << 10;

#[derive(Default)]
pub(crate) struct Upload {
    request: Vec<u8>,
    /// The query's ticket and what is left of the file, once the request has been granted.
    /// If the file is truncated meanwhile, zeroes make up its length. The consumer then finds it
    /// damaged, where an early end would look like a lost host.
    source: Option<(u64, io::Take<io::Chain<File, io::Repeat>>)>,
    answered: bool,
    unsent: Vec<u8>,
}

impl Upload {
    /// Goes on for one turn. Returns whether it waits to write, and whether the turn was cut short.
    /// The end of the stream is an error too: `Finished`, or that of the consumer's hanging up.
    pub(crate) fn drive(&mut self, stream: &mut Stream, service: &Service) -> Result<(bool, bool)> {
        if !self.answered {
            if !stream.expect(&mut self.request, OPENING_BYTES)? {
                return Ok((false, false));
            }
            self.answered = true;
            match self.open(service) {
                Ok(len) => ReplyHeader { error: None, len }.encode(&mut self.unsent),
                Err(error) => encode_refusal(&error, &mut self.unsent),
            }
        }
        for _ in 0..TURN_BYTES as u64 / BUFFER_BYTES {
            if let Some((_, file)) = self
                .source
                .as_mut()
                .filter(|_| self.unsent.len() <= REPLY_HEADER_BYTES)
            {
                self.unsent.reserve(file.limit().min(BUFFER_BYTES) as usize);
                file.take(BUFFER_BYTES)
                    .read_to_end(&mut self.unsent)
                    .map_err(|e| Error::os("read a mailbox", e))?;
            }
            let is_over = self.unsent.is_empty();
            if !stream.send(&mut self.unsent)? || stream.has_unsent() {
                return Ok((true, false));
            }
            if is_over {
                self.unsent = Vec::new();
                if self.source.is_some() && !stream.expect(&mut Vec::new(), 1)? {
                    return Ok((false, false));
                }
                return Err(error!(Finished, "the request has been answered"));
            }
        }
        Ok((false, true))
    }

    fn open(&mut self, service: &Service) -> Result<u64> {
        let (ticket, handle) = decode_stream_request(&self.request).ok_or_else(ended)?;
        let dir = service.mailbox_dir(ticket).ok_or_else(ended)?;
        let id = handle.id;
        let (len, file) = File::open(dir.join(id.file_name()))
            .and_then(|file| Ok((file.metadata()?.len(), file)))
            .map_err(|e| Error::os(format_args!("open {id}"), e))?;
        self.source = Some((ticket, file.chain(io::repeat(0)).take(len)));
        Ok(len)
    }

    /// Fails once the stream's query has ended.
    pub(crate) fn check(&self, service: &Service) -> Result<()> {
        match &self.source {
            Some((ticket, _)) if service.mailbox_dir(*ticket).is_none() => Err(ended()),
            _ => Ok(()),
        }
    }
}

fn ended() -> Error {
    error!(Cancelled, "no running query has that mailbox")
}
