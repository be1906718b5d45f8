//! Answers reads of pieces, in the order that they come. It remembers nothing of one that is done.

use std::fs::File;
use std::path::Path;

use super::outgoing::{Outgoing, UploadState, query_has_ended};
use crate::Result;
use crate::mailbox::disk::{disk_error, read_error};
use crate::mailbox::id::OutputId;
use crate::mailbox::protocol::{ReadRequest, ReplyHeader, encode_refusal};
use crate::mailbox::v2::RunCursor;
use crate::net::{Stream, TURN_BYTES};

/// Small replies gather until they are this long.
const SEND_BYTES: usize = 32 << 10;
/// What a read costs beside its bytes, counted in bytes. It may have to open a file.
const READ_COST_BYTES: usize = 8 << 10;

#[derive(Default)]
pub(super) struct Reads {
    /// As much of the next request as has arrived.
    request: Vec<u8>,
    outgoing: Outgoing,
    has_asked: bool,
    is_idle: bool,
}

/// The piece that was read last. It is closed with the turn, so a connection takes one descriptor.
struct OpenPiece {
    name: (u64, OutputId, u64),
    file: File,
    cursor: RunCursor,
}

impl Reads {
    pub(super) fn is_idle(&self) -> bool {
        self.is_idle
    }

    pub(super) fn drive<'a>(
        &mut self,
        stream: &mut Stream,
        dirs: impl Fn(u64) -> Option<&'a Path>,
    ) -> Result<UploadState> {
        self.is_idle = false;
        let mut open_piece = None;
        let mut work = 0;

        while self.outgoing.send(stream)? {
            if work >= TURN_BYTES {
                return Ok(UploadState::HasMore);
            }

            while self.outgoing.bytes.len() < SEND_BYTES
                && work < TURN_BYTES
                && stream.expect(&mut self.request, ReadRequest::BYTES)?
            {
                let request = ReadRequest::decode(&self.request)?;
                self.request.clear();
                self.has_asked = true;

                let dir = dirs(request.ticket);
                answer(&request, dir, &mut open_piece, &mut self.outgoing.bytes);
                work += request.len as usize + READ_COST_BYTES;
            }

            // An idle connection keeps no buffer.
            if self.outgoing.bytes.is_empty() {
                self.outgoing = Outgoing::default();
                self.is_idle = self.has_asked;
                return Ok(UploadState::WaitsToRead);
            }
        }
        Ok(UploadState::WaitsToWrite)
    }
}

/// Appends the reply to `out`.
fn answer(
    request: &ReadRequest,
    dir: Option<&Path>,
    open_piece: &mut Option<OpenPiece>,
    out: &mut Vec<u8>,
) {
    let start = out.len();
    let header = ReplyHeader {
        error: None,
        len: request.len.into(),
    };
    header.encode(out);

    let body_start = out.len();
    out.resize(body_start + request.len as usize, 0);
    if let Err(error) = read(request, dir, open_piece, &mut out[body_start..]) {
        out.truncate(start);
        encode_refusal(&error, out);
    }
}

fn read(
    request: &ReadRequest,
    dir: Option<&Path>,
    open_piece: &mut Option<OpenPiece>,
    buffer: &mut [u8],
) -> Result<()> {
    let dir = dir.ok_or_else(query_has_ended)?;
    let id = request.output;

    let name = (request.ticket, id, request.locator);
    let piece = match open_piece {
        Some(piece) if piece.name == name => piece,
        _ => open_piece.insert(OpenPiece {
            name,
            file: File::open(dir.join(id.file_name()))
                .map_err(|cause| disk_error(format_args!("open {id}"), cause))?,
            cursor: RunCursor::new(request.locator),
        }),
    };

    piece
        .cursor
        .read_exact_at(&piece.file, buffer, request.position)
        .map_err(|cause| read_error(id, cause))
}
