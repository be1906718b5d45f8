//! What a task writes for one stage.
//!
//! Small batches gather in a buffer for each partition, so that a reader finds them in long runs.
//! Nothing is kept, and nothing is done, for a partition that has no batch.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, IoSlice, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, mem};

use super::context::{Claim, TaskContext};
use super::format::{
    Chain, FRAME_BYTES, FileId, MAX_BATCH_BYTES, Run, add_run_list, disk_error, is_shared,
    log_failed_removal, mix,
};
use super::records::{BROADCAST, Commit, Piece};
use crate::error::error;
use crate::{Error, ErrorKind, Result, StageId};

/// A run of this length is worth its own system call, so it waits no longer.
const LONG_RUN_BYTES: usize = 32 << 10;
/// The most that all partitions together may buffer: long runs for 256 of them.
const BUFFER_BYTES: usize = 8 << 20;
/// An unlinked file still takes disk space, so look this often whether it has been removed.
const CHECK_EVERY_BYTES: u64 = 1 << 20;

/// A producer's mailboxes for one consumer stage: a partition for each of its tasks.
///
/// Nobody sees a partition before [`commit`](Self::commit). Dropping this instead removes them and
/// gives their bytes back to the quota, and the task can then start the output again. After any
/// error but `Finished`, that is the only way for the task to succeed.
///
/// It keeps one file open, and buffers up to 8 MiB.
///
/// ```
/// # use plancast::{Edge, Plan, Round};
/// # #[cfg(feature = "net")] {
/// # mod doc { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/setup.rs")); }
/// # let cluster = doc::Cluster::start()?;
/// # let timeout = std::time::Duration::from_secs(30);
/// # let doc::Cluster { ref store, ref coordinator, host, .. } = cluster;
/// # let mut producer = store.inbox(0)?;
/// # let mut consumer = store.inbox(1)?;
/// # let mut plan = Plan::builder();
/// # let scan = plan.stage("scan orders")?;
/// # let sort = plan.stage("sort")?;
/// plan.edge(scan, sort, Edge::Materialized);
/// let round = Round::new(coordinator.key(7, 1, 0)).place(scan, host, [0]).place(sort, host, [1]);
/// let query = coordinator.dispatch(&plan.build()?, round.staged(), timeout)?;
///
/// let task = producer.next(timeout)?;
/// let mut output = task.output(sort)?;
/// output.write(0, b"some rows")?;
/// output.commit()?;
/// task.succeed(b"")?;
///
/// let task = consumer.next(timeout)?;
/// let partition = task.input(scan)?.partitions().next().unwrap();
/// assert_eq!(partition.open_local()?.next_batch()?, Some(&b"some rows"[..]));
/// # task.succeed(b"")?;
/// # query.wait()?;
/// # }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "the consumer gets nothing until `commit`"]
pub struct Output {
    context: Arc<TaskContext>,
    id: FileId,
    partition_count: u32,
    /// Given from then on, since the output lacks a batch.
    failure: Option<Error>,
    /// `None` if there are no partitions, as nobody will read it. It is dropped before `claim`, so
    /// that the file is gone before the output can start again.
    writer: Option<FileWriter>,
    claim: Claim,
}

impl Output {
    /// Starts a task's output to the stage `to`.
    pub(crate) fn create(
        context: &Arc<TaskContext>,
        to: StageId,
        partition_count: u32,
    ) -> Result<Self> {
        let id = context.output_file(to);
        let create = || {
            let claim = context.start_output(to.0)?;
            let writer = (partition_count > 0).then(|| FileWriter::create(context, id));
            Ok(Self {
                context: Arc::clone(context),
                id,
                partition_count,
                failure: None,
                writer: writer.transpose()?,
                claim,
            })
        };
        create().map_err(|error| context.note_output(to.0, error))
    }

    /// How many partitions there are. The consumer with [index](crate::Task::index) `n` gets the `n`th.
    pub fn partition_count(&self) -> u32 {
        self.partition_count
    }

    /// Appends a batch of at most 64 MiB to one partition.
    ///
    /// # Errors
    /// Those of [`Task::check`](crate::Task::check); `InvalidInput` if there is no such partition,
    /// or the task has ended; `TooLarge`; `Full` for a full disk, a spent quota or the file size
    /// limit.
    pub fn write(&mut self, partition: u32, batch: &[u8]) -> Result<()> {
        if partition >= self.partition_count {
            return Err(self.note(error!(
                InvalidInput,
                "there is no partition {partition}: each task of the consumer has one, {} in all",
                self.partition_count
            )));
        }
        self.append(partition, batch)
    }

    /// Appends a batch of at most 64 MiB that every consumer reads. It is stored, and counts against
    /// the quota, once.
    ///
    /// A consumer gets all that a producer has broadcast before all that it has
    /// [written](Self::write).
    ///
    /// # Errors
    /// As for [`write`](Self::write).
    pub fn broadcast(&mut self, batch: &[u8]) -> Result<()> {
        self.append(BROADCAST, batch)
    }

    fn append(&mut self, partition: u32, batch: &[u8]) -> Result<()> {
        self.context.check().map_err(|stop| self.note(stop))?;
        self.check_intact()?;

        let appended = self.try_append(partition, batch);
        self.failure = appended.err().map(|error| self.note(error));
        self.check_intact()
    }

    fn note(&self, error: Error) -> Error {
        self.context.note_output(self.id.to, error)
    }

    fn check_intact(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn try_append(&mut self, partition: u32, batch: &[u8]) -> Result<()> {
        if batch.len() > MAX_BATCH_BYTES {
            return Err(error!(
                TooLarge,
                "a batch of {} bytes for {} is past the limit of {MAX_BATCH_BYTES}; split it",
                batch.len(),
                self.id
            ));
        }
        let Some(writer) = &mut self.writer else {
            return Ok(());
        };
        self.claim.charge(batch.len() as u64)?;
        writer.write(partition, batch)
    }

    /// Ends every partition. Consumers learn of them through the task's success.
    ///
    /// # Errors
    /// As for [`write`](Self::write), except `Finished`.
    pub fn commit(self) -> Result<()> {
        let (context, to) = (Arc::clone(&self.context), self.id.to);
        self.try_commit()
            .map_err(|error| context.note_output(to, error))
    }

    fn try_commit(self) -> Result<()> {
        match self.context.check() {
            Err(error) if error.kind() != ErrorKind::Finished => return Err(error),
            _ => self.check_intact()?,
        }
        let commit = self.writer.map(FileWriter::commit).transpose()?;
        self.claim.commit(commit)
    }
}

impl fmt::Debug for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Output")
            .field("to", &self.id.to)
            .field("partition_count", &self.partition_count)
            .finish_non_exhaustive()
    }
}

/// Lays the batches of all partitions out in one file. It must not be used after a failure.
struct FileWriter {
    file: PendingFile,
    pieces: BTreeMap<u32, PieceWriter>,
    /// The partitions whose buffers have been allocated.
    buffered: Vec<u32>,
    /// The sum of those buffers' capacities.
    buffered_bytes: usize,
}

struct PieceWriter {
    chain: Chain,
    /// Frames and batches that follow those in the runs.
    buffer: Vec<u8>,
    runs: Vec<Run>,
    /// The sum of the runs' lengths.
    stored_bytes: u64,
}

impl PieceWriter {
    /// Notes that the piece's next `len` bytes are at `offset` in the file.
    fn add_run(&mut self, offset: u64, len: usize) {
        let start = self.stored_bytes;
        self.stored_bytes += len as u64;

        let last = self.runs.last();
        let extends_last = last.is_some_and(|run| run.offset + (start - run.start) == offset);
        if !extends_last {
            self.runs.push(Run { start, offset });
        }
    }
}

impl FileWriter {
    fn create(context: &Arc<TaskContext>, id: FileId) -> Result<Self> {
        Ok(Self {
            file: PendingFile::create(context, id)?,
            pieces: BTreeMap::new(),
            buffered: Vec::new(),
            buffered_bytes: 0,
        })
    }

    /// Appends a batch that is within the limit.
    fn write(&mut self, partition: u32, batch: &[u8]) -> Result<()> {
        let piece = self.pieces.entry(partition).or_insert_with(|| PieceWriter {
            chain: Chain::new(self.file.id, partition),
            buffer: Vec::new(),
            runs: Vec::new(),
            stored_bytes: 0,
        });
        let frame = piece.chain.push(batch);

        // A long run goes to the file at once, so a large batch is never copied.
        let run_bytes = piece.buffer.len() + FRAME_BYTES + batch.len();
        if run_bytes >= LONG_RUN_BYTES {
            piece.add_run(self.file.len, run_bytes);
            let parts = [&piece.buffer[..], &frame, batch];
            self.file.append(&mut parts.map(IoSlice::new))?;
            piece.buffer.clear();
            return Ok(());
        }

        let old_capacity = piece.buffer.capacity();
        if old_capacity == 0 {
            self.buffered.push(partition);
        }
        if old_capacity < run_bytes {
            let capacity = (2 * old_capacity).clamp(run_bytes, LONG_RUN_BYTES);
            piece.buffer.reserve_exact(capacity - piece.buffer.len());
            self.buffered_bytes += piece.buffer.capacity() - old_capacity;
        }
        piece.buffer.extend_from_slice(&frame);
        piece.buffer.extend_from_slice(batch);

        if self.buffered_bytes >= BUFFER_BYTES {
            self.flush()?;
        }
        Ok(())
    }

    /// Writes every buffer as a run, and frees it.
    fn flush(&mut self) -> Result<()> {
        let mut buffers = Vec::with_capacity(self.buffered.len());
        let mut offset = self.file.len;
        self.buffered.sort_unstable();
        for partition in self.buffered.drain(..) {
            let Some(piece) = self.pieces.get_mut(&partition) else {
                continue;
            };
            let buffer = mem::take(&mut piece.buffer);
            if !buffer.is_empty() {
                piece.add_run(offset, buffer.len());
                offset += buffer.len() as u64;
                buffers.push(buffer);
            }
        }
        self.buffered_bytes = 0;

        let mut slices: Vec<_> = buffers.iter().map(|run| IoSlice::new(run)).collect();
        self.file.append(&mut slices)
    }

    fn commit(mut self) -> Result<Commit> {
        self.flush()?;

        let mut lists = Vec::new();
        let mut pieces = Vec::with_capacity(self.pieces.len());
        let mut digest = 0;
        for (partition, piece) in self.pieces {
            digest = mix(digest, piece.chain.digest);
            pieces.push(Piece {
                partition,
                locator: add_run_list(&piece.runs, piece.stored_bytes, &mut lists, self.file.len),
                batches: piece.chain.batches,
                bytes: piece.chain.bytes,
            });
        }

        self.file.append(&mut [IoSlice::new(&lists)])?;
        self.file.keep()?;
        Ok(Commit {
            to: self.file.id.to,
            pieces: Piece::pack(&pieces),
            digest,
        })
    }
}

/// A new file, which is removed on drop unless it is to be [kept](Self::keep). One whose producer is
/// killed goes when the coordinator discards it, or with its directory.
struct PendingFile {
    context: Arc<TaskContext>,
    id: FileId,
    file: File,
    path: PathBuf,
    len: u64,
    /// Writing past the process's limit raises SIGXFSZ rather than just failing.
    max_len: u64,
    /// The length at which it was last seen to have its name.
    checked_at: u64,
    is_kept: bool,
}

impl PendingFile {
    fn create(context: &Arc<TaskContext>, id: FileId) -> Result<Self> {
        let dir = &context.locations.dir;
        let path = dir.join(id.file_name());
        let failed = |cause| disk_error(format_args!("create {}", path.display()), cause);

        let found = fs::metadata(dir).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => error!(
                NotFound,
                "there is no {}: it has been removed, or this worker does not see its writer's \
                 mailbox directory under the same path",
                dir.display()
            ),
            _ => failed(cause),
        })?;
        let mode = if is_shared(&found) { 0o660 } else { 0o600 };
        let mut options = File::options();
        options.write(true).create_new(true).mode(mode);
        let pending = Self {
            context: Arc::clone(context),
            id,
            file: options.open(&path).map_err(failed)?,
            path: path.clone(),
            len: 0,
            max_len: crate::sys::file::size_limit(),
            checked_at: 0,
            is_kept: false,
        };

        // The umask may have taken the group's access away.
        let permissions = Permissions::from_mode(mode);
        pending.file.set_permissions(permissions).map_err(failed)?;
        Ok(pending)
    }

    fn append(&mut self, mut slices: &mut [IoSlice<'_>]) -> Result<()> {
        let mut left: usize = slices.iter().map(|slice| slice.len()).sum();
        self.len += left as u64;
        if self.len > self.max_len {
            return Err(self.error(io::Error::from_raw_os_error(libc::EFBIG)));
        }
        if self.len - self.checked_at >= CHECK_EVERY_BYTES {
            self.checked_at = self.len;
            self.check_linked()?;
        }

        while left > 0 {
            match self.file.write_vectored(slices) {
                Ok(0) => return Err(self.error(io::ErrorKind::WriteZero.into())),
                Ok(written) => {
                    IoSlice::advance_slices(&mut slices, written);
                    left -= written;
                }
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(self.error(cause)),
            }
        }
        Ok(())
    }

    fn keep(&mut self) -> Result<()> {
        self.check_linked()?;
        self.is_kept = true;
        Ok(())
    }

    fn check_linked(&self) -> Result<()> {
        match self.file.metadata() {
            Ok(found) if found.nlink() > 0 => Ok(()),
            Ok(_) => Err(error!(
                NotFound,
                "{} was removed while it was being written",
                self.path.display()
            )),
            Err(cause) => Err(self.error(cause)),
        }
    }

    fn error(&self, cause: io::Error) -> Error {
        disk_error(format_args!("write {}", self.path.display()), cause)
    }
}

impl Drop for PendingFile {
    fn drop(&mut self) {
        // If this fails, the file still goes with its directory.
        if !self.is_kept
            && !self.context.fork.inherited()
            && let Err(cause) = fs::remove_file(&self.path)
        {
            log_failed_removal(&self.path, &cause);
        }
    }
}
