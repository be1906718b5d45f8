//! Decodes and checks the pieces of an input one after another, from files or from other hosts.
//!
//! A large batch goes from the kernel straight into the buffer that the engine is lent. A read that
//! has to wait for another host returns after a moment, and the next call takes it up again.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::batches::BatchSource;
use super::context::TaskContext;
#[cfg(feature = "net")]
use super::fetch::{RemotePiece, Route};
use super::format::{
    Chain, FRAME_BYTES, FileId, Frame, MAX_BATCH_BYTES, RunCursor, batch_len, damaged, read_error,
    stored_len,
};
use super::input::{InputPiece, SharedInput};
use super::records::Piece;
use crate::error::{Unreadable, error};
use crate::{Deadline, Error, ErrorKind};

/// What Arrow recommends for its buffers.
const BATCH_ALIGNMENT: usize = 64;
/// Batches shorter than this are read several at a time, as a copy costs them less than a system
/// call. It is small because a merge keeps such a buffer for each producer.
const READ_BUFFER_BYTES: u64 = 16 << 10;
/// The most files that one task keeps open, well within the usual limit of 1,024 descriptors. Any
/// others are opened for each read.
const MAX_OPEN_FILES: usize = 64;

/// One batch at an aligned address, and where it comes from.
#[derive(Default)]
pub(super) struct BatchBuffer {
    memory: Vec<u8>,
    range: Range<usize>,
    pub(super) producer: u32,
    pub(super) partition: u32,
}

impl BatchBuffer {
    pub(super) fn bytes(&self) -> &[u8] {
        &self.memory[self.range.clone()]
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.range.clone()]
    }

    /// Makes room for a batch of `len` bytes. What was there stays, to be read over.
    fn resize(&mut self, len: usize) -> Result<(), Error> {
        // Exact, because doubling could take twice the limit.
        let needed = len + BATCH_ALIGNMENT;
        if needed > self.memory.len() {
            let mut memory = Vec::new();
            memory.try_reserve_exact(needed).map_err(|_| {
                error!(
                    Full,
                    "no memory for a batch of {len} bytes; use smaller ones"
                )
            })?;
            memory.resize(needed, 0);
            self.memory = memory;
        }

        let start = self.memory.as_ptr().addr().wrapping_neg() % BATCH_ALIGNMENT;
        self.range = start..start + len;
        Ok(())
    }

    /// Gives the batch away. One that fills little of this buffer is copied, so that keeping it does
    /// not keep the room that an earlier one needed.
    pub(super) fn take(&mut self) -> Self {
        let len = self.range.len();
        let mut copy = Self {
            producer: self.producer,
            partition: self.partition,
            ..Self::default()
        };
        if self.memory.len() <= 2 * (len + BATCH_ALIGNMENT) || copy.resize(len).is_err() {
            return std::mem::take(self);
        }
        copy.bytes_mut().copy_from_slice(self.bytes());
        copy
    }
}

/// What came of asking for the next batch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    Batch,
    /// It has not all arrived. Ask again with the same buffer.
    #[cfg_attr(not(feature = "net"), allow(dead_code))]
    Waiting,
    End,
}

/// A failure to read, with the output that is to be given up for it if the producer's side is at
/// fault.
pub(super) struct ReadError {
    pub(super) error: Error,
    pub(super) unreadable: Option<Unreadable>,
}

impl From<Error> for ReadError {
    fn from(error: Error) -> Self {
        Self {
            error,
            unreadable: None,
        }
    }
}

/// A failure to read a piece, by where its cause lies.
#[derive(Clone, Debug)]
pub(super) enum Fault {
    /// In this process, so another copy of the output would not help.
    Consumer(Error),
    File(Error),
    #[cfg_attr(not(feature = "net"), allow(dead_code))]
    Host(Error),
}

impl Fault {
    /// Explains what went wrong in reading the bytes of `file`.
    fn of(file: FileId, cause: io::Error) -> Self {
        cause.downcast().unwrap_or_else(|cause| {
            let error = read_error(file, cause);
            match error.kind() {
                ErrorKind::Full => Self::Consumer(error),
                _ => Self::File(error),
            }
        })
    }
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (Self::Consumer(error) | Self::File(error) | Self::Host(error)) = self;
        error.fmt(f)
    }
}

/// So that it can pass through [`Read`].
impl std::error::Error for Fault {}

/// Reads consecutive pieces of one input. It must not be used after a failure.
pub(super) struct Reader {
    input: Arc<SharedInput>,
    /// The places of those that it has not finished. `current` is the first.
    pieces: Range<usize>,
    /// Those that it reads after them.
    later: Range<usize>,
    current: Option<PieceReader<PieceBytes>>,
    /// Without one, it reads only local pieces.
    #[cfg(feature = "net")]
    route: Option<Route>,
}

impl Reader {
    pub(super) fn new(input: &Arc<SharedInput>, pieces: Range<usize>) -> Self {
        Self {
            input: Arc::clone(input),
            pieces,
            later: 0..0,
            current: None,
            #[cfg(feature = "net")]
            route: None,
        }
    }

    #[cfg(feature = "net")]
    pub(super) fn routed(input: &Arc<SharedInput>, pieces: Range<usize>, route: Route) -> Self {
        Self {
            route: Some(route),
            ..Self::new(input, pieces)
        }
    }

    /// Reads all of `input`, from the piece at `first` round to the one before it.
    #[cfg(feature = "net")]
    pub(super) fn whole(input: &Arc<SharedInput>, first: usize, route: Route) -> Self {
        Self {
            later: 0..first,
            ..Self::routed(input, first..input.pieces.len(), route)
        }
    }

    pub(super) fn into_source(mut self) -> BatchSource {
        Box::new(move |batch, deadline| self.next(batch, deadline))
    }

    /// Begins to read a local piece, which shows a missing file at once and gets all of a small piece.
    pub(super) fn open_first(&mut self) -> Result<(), ReadError> {
        let mut open = || match self.current()? {
            Some(current) => match current.source.fill_buf() {
                Ok(_) => Ok(()),
                Err(cause) => Err(Fault::of(current.file, cause)),
            },
            None => Ok(()),
        };
        open().map_err(|fault| self.blame(fault))
    }

    /// Reads the next batch into `batch`. It waits at most once, briefly, and not past `deadline`.
    pub(super) fn next(
        &mut self,
        batch: &mut BatchBuffer,
        deadline: Deadline,
    ) -> Result<Step, ReadError> {
        let step = self.try_next(batch, deadline);
        step.map_err(|fault| self.blame(fault))
    }

    #[cfg_attr(not(feature = "net"), expect(unused_variables))]
    fn try_next(&mut self, batch: &mut BatchBuffer, deadline: Deadline) -> Result<Step, Fault> {
        #[cfg(feature = "net")]
        let deadline = self.input.window.tend(deadline);

        while let Some(current) = self.current()? {
            #[cfg(feature = "net")]
            if let PieceBytes::Remote(remote) = current.source.get_mut() {
                remote.deadline = deadline;
            }

            let step = current.next(batch)?;
            if step != Step::End {
                let piece = &self.input.pieces[self.pieces.start];
                (batch.producer, batch.partition) = (piece.producer, piece.number);
                return Ok(step);
            }
            self.current = None;
            self.pieces.start += 1;
            if self.pieces.is_empty() {
                self.pieces = std::mem::take(&mut self.later);
            }
        }
        Ok(Step::End)
    }

    /// The first piece that is not finished, which it starts if need be.
    fn current(&mut self) -> Result<Option<&mut PieceReader<PieceBytes>>, Fault> {
        if self.current.is_none() && !self.pieces.is_empty() {
            let piece = &self.input.pieces[self.pieces.start];
            let bytes = self.start(piece).map_err(Fault::Consumer)?;
            self.current = Some(PieceReader::new(bytes, piece.file(), &piece.piece));
        }
        Ok(self.current.as_mut())
    }

    fn start(&self, piece: &InputPiece) -> Result<PieceBytes, Error> {
        #[cfg(feature = "net")]
        if let Some(route) = &self.route
            && let Some(remote) = route.start(self.pieces.start)?
        {
            return Ok(PieceBytes::Remote(remote));
        }

        if !self.input.is_local(piece) {
            return Err(error!(
                InvalidInput,
                "the partition is on another host, or this is the coordinator; open it with a fetcher"
            ));
        }
        Ok(PieceBytes::Local(LocalPiece {
            context: Arc::clone(&self.input.context),
            id: piece.file(),
            kept: None,
            cursor: RunCursor::new(piece.piece.locator),
            unread: 0..stored_len(&piece.piece),
        }))
    }

    /// Attributes a fault to the current piece's output.
    fn blame(&self, fault: Fault) -> ReadError {
        let (error, is_whole_host) = match fault {
            Fault::Consumer(error) => return error.into(),
            Fault::File(error) => (error, false),
            Fault::Host(error) => (error, true),
        };
        let file = self.input.pieces[self.pieces.start].file();
        let unreadable = Some(Unreadable {
            stage: self.input.stage.0,
            producer: file.producer,
            ticket: file.ticket,
            attempt: file.attempt,
            is_whole_host,
        });
        ReadError { error, unreadable }
    }
}

/// Hands out a batch only once its checksum has passed.
pub(super) struct PieceReader<R> {
    source: BufReader<R>,
    file: FileId,
    piece: Piece,
    chain: Chain,
    frame: Frame,
    /// How much has been read of the next frame and then of its batch.
    filled: usize,
}

impl<R: Read> PieceReader<R> {
    /// Does no I/O. `source` has the piece's frames and batches, and nothing else.
    pub(super) fn new(source: R, file: FileId, piece: &Piece) -> Self {
        let capacity = match piece.bytes / piece.batches.max(1) {
            ..READ_BUFFER_BYTES => stored_len(piece).min(READ_BUFFER_BYTES) as usize,
            _ => FRAME_BYTES,
        };
        Self {
            source: BufReader::with_capacity(capacity, source),
            file,
            piece: *piece,
            chain: Chain::new(file, piece.partition),
            frame: [0; FRAME_BYTES],
            filled: 0,
        }
    }

    pub(super) fn next(&mut self, batch: &mut BatchBuffer) -> Result<Step, Fault> {
        let bytes_left = self.piece.bytes - self.chain.bytes;
        if self.chain.batches == self.piece.batches {
            return match bytes_left {
                0 => Ok(Step::End),
                _ => Err(self.damaged("its batches are shorter than those that were committed")),
            };
        }

        while self.filled < FRAME_BYTES {
            let read = self.source.read(&mut self.frame[self.filled..]);
            if !self.advance(read)? {
                return Ok(Step::Waiting);
            }
        }

        // The length is checked before it is allocated.
        let (len, index) = (batch_len(self.frame), self.chain.batches);
        if len > MAX_BATCH_BYTES || len as u64 > bytes_left {
            return Err(self.damaged(format_args!("batch {index} claims {len} bytes")));
        }
        batch.resize(len).map_err(Fault::Consumer)?;

        while self.filled < FRAME_BYTES + len {
            let rest = &mut batch.bytes_mut()[self.filled - FRAME_BYTES..];
            let read = self.source.read(rest);
            if !self.advance(read)? {
                return Ok(Step::Waiting);
            }
        }

        self.filled = 0;
        if self.chain.push(batch.bytes()) != self.frame {
            return Err(self.damaged(format_args!("batch {index} fails its checksum")));
        }
        Ok(Step::Batch)
    }

    /// Counts what a read has brought. False if that has to be waited for.
    fn advance(&mut self, read: io::Result<usize>) -> Result<bool, Fault> {
        match read {
            Ok(0) => Err(self.damaged("it is truncated")),
            Ok(count) => {
                self.filled += count;
                Ok(true)
            }
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Ok(false),
            Err(cause) => Err(Fault::of(self.file, cause)),
        }
    }

    fn damaged(&self, how: impl std::fmt::Display) -> Fault {
        Fault::File(damaged(self.file, how))
    }
}

/// A piece's frames and batches.
enum PieceBytes {
    Local(LocalPiece),
    #[cfg(feature = "net")]
    Remote(RemotePiece),
}

impl Read for PieceBytes {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Local(piece) => piece.read(buffer),
            #[cfg(feature = "net")]
            Self::Remote(piece) => piece.read(buffer),
        }
    }
}

/// A piece on this host. It is read, not mapped: a mapping would turn a truncated file into SIGBUS.
struct LocalPiece {
    context: Arc<TaskContext>,
    id: FileId,
    /// The file stays open only while the task has few that do.
    kept: Option<File>,
    cursor: RunCursor,
    unread: Range<u64>,
}

impl Read for LocalPiece {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = (self.unread.end - self.unread.start).min(buffer.len() as u64);
        let buffer = &mut buffer[..len as usize];
        let position = self.unread.start;
        self.unread.start += len;

        if let Some(file) = &self.kept {
            self.cursor.read_exact_at(file, buffer, position)?;
            return Ok(buffer.len());
        }
        let file = File::open(self.context.path(self.id))?;
        self.cursor.read_exact_at(&file, buffer, position)?;

        // Threads that race here pass the limit by one each, which does no harm.
        let open_files = &self.context.open_files;
        if !self.unread.is_empty() && open_files.load(Relaxed) < MAX_OPEN_FILES {
            open_files.fetch_add(1, Relaxed);
            self.kept = Some(file);
        }
        Ok(buffer.len())
    }
}

impl Drop for LocalPiece {
    fn drop(&mut self) {
        if self.kept.is_some() {
            self.context.open_files.fetch_sub(1, Relaxed);
        }
    }
}
