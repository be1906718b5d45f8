//! Sends one partition as a stream of format 1, whichever format its producer wrote.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::path::Path;

use super::outgoing::{Outgoing, UploadState, query_has_ended};
use crate::Result;
use crate::error::error;
use crate::mailbox::disk::{disk_error, read_error};
use crate::mailbox::id::PartitionId;
use crate::mailbox::protocol::{ReplyHeader, encode_refusal};
use crate::mailbox::v2::V1Stream;
use crate::net::{Stream, TURN_BYTES};

const STEP_BYTES: u64 = 128 << 10;

pub(super) struct WholeStream {
    ticket: u64,
    id: PartitionId,
    source: Source,
    /// How much of the announced length has yet to be read.
    left: u64,
    outgoing: Outgoing,
}

enum Source {
    Refused,
    File(File),
    Converted(Box<V1Stream>),
    /// The file turned out to be short or damaged, so zeroes make up the length. The consumer then
    /// finds it damaged too, where an early end would look like a lost host.
    Zeroes,
}

impl WholeStream {
    /// `dir` is that of the round with `ticket`, if there is one.
    pub(super) fn open(dir: Option<&Path>, ticket: u64, id: PartitionId) -> Self {
        let mut outgoing = Outgoing::default();
        let (source, left) = match open_source(dir, ticket, id) {
            Ok((source, len)) => {
                ReplyHeader { error: None, len }.encode(&mut outgoing.bytes);
                (source, len)
            }
            Err(error) => {
                encode_refusal(&error, &mut outgoing.bytes);
                (Source::Refused, 0)
            }
        };
        Self {
            ticket,
            id,
            source,
            left,
            outgoing,
        }
    }

    pub(super) fn ticket(&self) -> u64 {
        self.ticket
    }

    pub(super) fn was_granted(&self) -> bool {
        !matches!(self.source, Source::Refused)
    }

    pub(super) fn drive(&mut self, stream: &mut Stream) -> Result<UploadState> {
        for _ in 0..TURN_BYTES as u64 / STEP_BYTES {
            if !self.outgoing.send(stream)? {
                return Ok(UploadState::WaitsToWrite);
            }
            if self.left == 0 {
                return self.finish(stream);
            }
            self.refill()?;
        }
        Ok(UploadState::HasMore)
    }

    fn refill(&mut self) -> Result<()> {
        let out = &mut self.outgoing.bytes;
        let len = self.left.min(STEP_BYTES);

        let has_more = match &mut self.source {
            Source::File(file) => {
                out.reserve(len as usize);
                let read = file.take(len).read_to_end(out);
                read.map_err(|cause| read_error(self.id, cause))? > 0
            }
            Source::Converted(converted) => converted.step(out).unwrap_or(false),
            Source::Zeroes | Source::Refused => {
                out.resize(len as usize, 0);
                true
            }
        };
        if !has_more {
            self.source = Source::Zeroes;
        }

        out.truncate(self.left.min(out.len() as u64) as usize);
        self.left -= out.len() as u64;
        Ok(())
    }

    /// The consumer hangs up first, as the kernel gives up on what a closed socket has not sent.
    fn finish(&mut self, stream: &mut Stream) -> Result<UploadState> {
        self.outgoing = Outgoing::default();
        if self.was_granted() && !stream.expect(&mut Vec::new(), 1)? {
            self.source = Source::Zeroes;
            return Ok(UploadState::WaitsToRead);
        }
        Err(error!(Finished, "the request has been answered"))
    }
}

fn open_source(dir: Option<&Path>, ticket: u64, id: PartitionId) -> Result<(Source, u64)> {
    let dir = dir.ok_or_else(query_has_ended)?;
    let failed = |cause| disk_error(format_args!("open {id}"), cause);
    let v1 = open_if_present(&dir.join(id.file_name())).map_err(failed)?;
    let v2 = open_if_present(&dir.join(id.output().file_name())).map_err(failed)?;

    // If attempts on workers of both releases have left files, the later one has succeeded.
    let time = |found: &Option<(File, Metadata)>| found.as_ref()?.1.modified().ok();
    let is_v1_later = time(&v1) > time(&v2);
    match (v1, v2) {
        (Some((file, found)), _) if is_v1_later => Ok((Source::File(file), found.len())),
        (_, Some((file, _))) => {
            let converted = V1Stream::new(file, id, ticket)?;
            let len = converted.len();
            Ok((Source::Converted(Box::new(converted)), len))
        }
        _ => Err(failed(io::Error::from_raw_os_error(libc::ENOENT))),
    }
}

fn open_if_present(path: &Path) -> io::Result<Option<(File, Metadata)>> {
    let file = match File::open(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
        file => file?,
    };
    let found = file.metadata()?;
    Ok(Some((file, found)))
}
