//! The writer's end of remote mailboxes. [`protocol`](super::protocol) describes the exchange.
//!
//! A connection answers one read at a time, and takes no other while its socket is full, so nothing
//! queues up in the writer. Without TLS, long runs go from the file to the socket with no copy.

use std::fs::File;
use std::io::{self, Write};
use std::time::Instant;

use super::format::{FileId, RunCursor, read_error};
use super::protocol::{IDLE_TIMEOUT, ReadRequest, ReplyHeader, encode_refusal};
use super::spool::Spool;
use crate::Result;
use crate::error::error;
use crate::net::{Stream, TURN_BYTES};
use crate::sys::signals::SigpipeBlock;

/// Shorter replies and runs are copied, and gather until they are this long. It is the length from
/// which a producer writes a run by itself.
const SEND_BYTES: usize = 32 << 10;
/// What a system call on a file costs, counted in bytes of a turn.
const CALL_COST_BYTES: usize = 8 << 10;

/// Where a turn has left a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum UploadState {
    WaitsToRead,
    WaitsToWrite,
    /// It has had its share. No event will say that it can go on.
    HasMore,
}

/// One consumer's connection.
pub(crate) struct Upload {
    /// As much of the next request as has arrived.
    request: Vec<u8>,
    /// The rest of a read whose header has been queued.
    unfinished: Option<ReadRequest>,
    /// Bytes on their way into the socket, and how many of them have gone.
    outgoing: Vec<u8>,
    sent: usize,
    /// The tickets of the rounds that the last turn has begun to send from.
    tickets: Vec<u64>,
    has_asked: bool,
    is_idle: bool,
    /// When it last had a turn.
    active_at: Instant,
}

/// What lasts for one turn, so that between turns a connection takes one descriptor.
struct Turn<'a> {
    spool: Option<&'a Spool>,
    /// The piece that was read last, by its file and locator.
    piece: Option<((FileId, u64), File, RunCursor)>,
    may_send_file: bool,
    /// `sendfile` has no flag that would keep it from raising the signal.
    sigpipe: Option<SigpipeBlock>,
    work: usize,
}

impl Upload {
    pub(crate) fn new() -> Self {
        Self {
            request: Vec::new(),
            unfinished: None,
            outgoing: Vec::new(),
            sent: 0,
            tickets: Vec::new(),
            has_asked: false,
            is_idle: false,
            active_at: Instant::now(),
        }
    }

    /// Goes on for one turn. The consumer's hanging up is an error too.
    pub(crate) fn drive(
        &mut self,
        stream: &mut Stream,
        spool: Option<&Spool>,
    ) -> Result<UploadState> {
        self.active_at = Instant::now();
        self.is_idle = false;
        self.tickets.clear();
        let mut turn = Turn {
            spool,
            piece: None,
            may_send_file: !stream.is_encrypted(),
            sigpipe: None,
            work: 0,
        };

        let state = loop {
            if self.outgoing.len() >= SEND_BYTES && !self.flush(stream)? {
                return Ok(UploadState::WaitsToWrite);
            }
            if turn.work >= TURN_BYTES {
                break UploadState::HasMore;
            }

            if let Some(mut rest) = self.unfinished {
                let Some(count) = self.continue_reply(&rest, stream, &mut turn)? else {
                    return Ok(UploadState::WaitsToWrite);
                };
                rest.skip(count);
                self.unfinished = Some(rest).filter(|rest| rest.len > 0);
                turn.work += count + CALL_COST_BYTES;
            } else if stream.expect(&mut self.request, ReadRequest::BYTES)? {
                let request = ReadRequest::decode(&self.request)?;
                self.request.clear();
                self.has_asked = true;
                self.begin_reply(request, &mut turn);
            } else {
                break UploadState::WaitsToRead;
            }
        };
        if !self.flush(stream)? {
            return Ok(UploadState::WaitsToWrite);
        }

        // An idle connection keeps no buffer.
        if state == UploadState::WaitsToRead {
            self.outgoing = Vec::new();
            self.is_idle = self.has_asked;
        }
        Ok(state)
    }

    /// The rounds whose files the last turn has granted reads of.
    pub(crate) fn served_tickets(&self) -> &[u64] {
        &self.tickets
    }

    /// Fails once the connection has no reason to stay.
    pub(crate) fn check(&self) -> Result<()> {
        if self.active_at.elapsed() >= IDLE_TIMEOUT {
            return Err(error!(Finished, "the connection is idle"));
        }
        Ok(())
    }

    /// Since when it could have been closed at no cost but that of opening it again.
    pub(crate) fn idle_since(&self) -> Option<Instant> {
        self.is_idle.then_some(self.active_at)
    }

    /// Queues a refusal, all of a short reply, or the header of a long one.
    fn begin_reply(&mut self, request: ReadRequest, turn: &mut Turn<'_>) {
        let start = self.outgoing.len();
        let (position, len) = (request.position, request.len as usize);
        let header = ReplyHeader {
            refusal: None,
            len: request.len,
        };
        header.encode(&mut self.outgoing);

        let read = if len < SEND_BYTES {
            turn.read(&request, position, extend(&mut self.outgoing, len))
        } else {
            // A header cannot be taken back, so see first that the file is long enough.
            let last = turn.read(&request, position + len as u64 - 1, &mut [0]);
            last.map(|()| self.unfinished = Some(request))
        };
        turn.work += self.outgoing.len() - start + CALL_COST_BYTES;

        if let Err(error) = read {
            tracing::debug!(%error, "a read of a mailbox was refused");
            self.outgoing.truncate(start);
            encode_refusal(&error, &mut self.outgoing);
        } else {
            self.tickets.push(request.file.ticket);
        }
    }

    /// Sends or queues the next bytes of a long reply, and returns how many. `None` if the socket is
    /// full.
    fn continue_reply(
        &mut self,
        rest: &ReadRequest,
        stream: &mut Stream,
        turn: &mut Turn<'_>,
    ) -> Result<Option<usize>> {
        if turn.may_send_file
            && let Some(run) = turn.long_run(rest)
        {
            if !self.flush(stream)? {
                return Ok(None);
            }
            match turn.send_file(stream, run) {
                Ok(count @ 1..) => return Ok(Some(count)),
                Err(e) if e.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                // Copying shows whether the file or the socket is at fault.
                _ => turn.may_send_file = false,
            }
        }

        // Bytes that cannot be read go as zeroes, which fail the consumer's check of this one file.
        let len = SEND_BYTES.min(rest.len as usize);
        if let Err(error) = turn.read(rest, rest.position, extend(&mut self.outgoing, len)) {
            tracing::debug!(%error, "a mailbox failed while it was being sent");
        }
        Ok(Some(len))
    }

    /// Sends what it can. True once everything has left the process.
    fn flush(&mut self, stream: &mut Stream) -> Result<bool> {
        while self.sent < self.outgoing.len() {
            match stream.write(&self.outgoing[self.sent..]) {
                Ok(count) => self.sent += count,
                Err(e) if e.kind() == io::ErrorKind::WouldBlock => return Ok(false),
                Err(e) => return Err(error!(Unreachable, "the consumer is gone: {e}").caused_by(e)),
            }
        }
        self.outgoing.clear();
        self.sent = 0;

        stream.push()?;
        Ok(!stream.has_unsent())
    }
}

/// Appends `len` zeroes, and returns them.
fn extend(bytes: &mut Vec<u8>, len: usize) -> &mut [u8] {
    let start = bytes.len();
    bytes.resize(start + len, 0);
    &mut bytes[start..]
}

impl Turn<'_> {
    fn open(&mut self, request: &ReadRequest) -> Result<(&File, &mut RunCursor)> {
        let id = request.file;
        let Some(spool) = self.spool.filter(|spool| spool.writer() == request.writer) else {
            return Err(error!(
                Unreachable,
                "{id} is not there: another writer than its producer's answers at this address, or \
                 that one has restarted"
            ));
        };
        let Some(dir) = spool.dir(id.ticket) else {
            return Err(error!(
                Unreachable,
                "{id} is gone: its query has ended there, or its writer has lost the coordinator"
            ));
        };

        let name = (id, request.locator);
        let piece = match self.piece.take() {
            Some(piece) if piece.0 == name => piece,
            _ => {
                let file = File::open(dir.join(id.file_name())).map_err(|e| read_error(id, e))?;
                (name, file, RunCursor::new(request.locator))
            }
        };
        let (_, file, cursor) = self.piece.insert(piece);
        Ok((file, cursor))
    }

    /// Fills `buffer` from `position` on in the request's piece.
    fn read(&mut self, request: &ReadRequest, position: u64, buffer: &mut [u8]) -> Result<()> {
        let (file, cursor) = self.open(request)?;
        let read = cursor.read_exact_at(file, buffer, position);
        read.map_err(|cause| read_error(request.file, cause))
    }

    /// The offset and the length of the run that `rest` begins with, if that is worth its own call.
    fn long_run(&mut self, rest: &ReadRequest) -> Option<(u64, usize)> {
        let (file, cursor) = self.open(rest).ok()?;
        let (offset, adjacent_bytes) = cursor.locate(file, rest.position).ok()?;
        let len = adjacent_bytes.min(rest.len.into()) as usize;
        (len >= SEND_BYTES).then_some((offset, len))
    }

    /// Sends what the socket takes of a [long run](Self::long_run).
    fn send_file(&mut self, stream: &Stream, (mut offset, len): (u64, usize)) -> io::Result<usize> {
        let Some((_, file, _)) = &self.piece else {
            return Ok(0);
        };
        self.sigpipe.get_or_insert_with(SigpipeBlock::new);
        Ok(rustix::fs::sendfile(stream, file, Some(&mut offset), len)?)
    }
}
