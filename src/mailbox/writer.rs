//! Writes one partition, which becomes visible whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::format::{self, Chain, MAX_BATCH_BYTES};
use super::{PartitionId, disk_error, spool};
use crate::error::{Error, Result, error};
use crate::sys::fork::ForkGuard;

/// Small, because a shuffle keeps one writer open for each consumer.
const BUFFER_BYTES: usize = 8 << 10;
/// An unlinked file still takes disk space, so look this often whether the query has ended.
const CHECK_EVERY_BYTES: u64 = 1 << 20;

/// What the writers of one output know about the process that made them.
#[derive(Debug)]
pub(super) struct Process {
    fork: ForkGuard,
    /// Writing past this raises SIGXFSZ rather than just failing.
    max_file_bytes: u64,
}

impl Process {
    pub(super) fn current() -> Result<Arc<Self>> {
        let max_file_bytes = crate::sys::file::size_limit();
        Ok(Arc::new(Self {
            fork: ForkGuard::new()?,
            max_file_bytes,
        }))
    }
}

/// Dropping it before [`commit`](Self::commit) removes what it wrote.
#[derive(Debug)]
pub(super) struct PartitionWriter {
    id: PartitionId,
    file: File,
    path: PathBuf,
    temporary: PathBuf,
    chain: Chain,
    /// Not a `BufWriter`, which would flush when a forked child drops it.
    buffer: Vec<u8>,
    length: u64,
    checked_at: u64,
    failure: Option<Error>,
    committed: bool,
    process: Arc<Process>,
}

impl PartitionWriter {
    /// Starts a partition in `dir`. A `dir` that is missing belongs to a query that has ended.
    pub(super) fn create(
        dir: &Path,
        id: PartitionId,
        ticket: u64,
        process: &Arc<Process>,
    ) -> Result<Self> {
        let path = dir.join(id.file_name());
        let temporary = path.with_extension("partial");
        let failed = |cause| file_error(id, &path, cause);
        let mode = spool::file_mode(&fs::metadata(dir).map_err(failed)?);
        let file = File::options()
            .write(true)
            .create_new(true)
            .mode(mode)
            .open(&temporary);
        let header = format::header(id, ticket);
        let writer = Self {
            id,
            file: file.map_err(failed)?,
            path: path.clone(),
            temporary,
            chain: Chain::new(&header),
            buffer: header.to_vec(),
            length: header.len() as u64,
            checked_at: 0,
            failure: None,
            committed: false,
            process: Arc::clone(process),
        };
        // Whoever holds the temporary name is alone in being able to commit, so this cannot race.
        if path.try_exists().map_err(failed)? {
            return Err(failed(io::ErrorKind::AlreadyExists.into()));
        }
        // The umask may have taken the group's access away.
        writer
            .file
            .set_permissions(Permissions::from_mode(mode))
            .map_err(failed)?;
        Ok(writer)
    }

    /// Appends a batch of at most [`MAX_BATCH_BYTES`].
    ///
    /// After any failure every later call gives the same error, so that a partition that lacks a
    /// batch cannot be committed.
    pub(super) fn write(&mut self, batch: &[u8]) -> Result<()> {
        self.check_intact()?;
        let written = if batch.len() > MAX_BATCH_BYTES {
            let (id, bytes) = (self.id, batch.len());
            Err(error!(
                TooLarge,
                "a batch of {bytes} bytes for {id} is past the limit of {MAX_BATCH_BYTES}; split it"
            ))
        } else {
            let frame = self.chain.push(batch);
            self.append(&frame).and_then(|()| self.append(batch))
        };
        written.inspect_err(|failure| self.failure = Some(failure.clone()))
    }

    /// Ends the stream, makes the partition visible, and returns the length of its file.
    pub(super) fn commit(mut self) -> Result<u64> {
        self.check_intact()?;
        let (frame, totals) = self.chain.end();
        self.append(&frame)?;
        self.append(&totals)?;
        self.flush(&[])?;
        fs::rename(&self.temporary, &self.path).map_err(|e| file_error(self.id, &self.path, e))?;
        self.committed = true;
        Ok(self.length)
    }

    fn check_intact(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.length += bytes.len() as u64;
        if self.length > self.process.max_file_bytes {
            return Err(file_error(
                self.id,
                &self.path,
                io::Error::from_raw_os_error(libc::EFBIG),
            ));
        }
        if self.buffer.len() + bytes.len() > BUFFER_BYTES {
            if bytes.len() > BUFFER_BYTES / 2 {
                return self.flush(bytes);
            }
            self.flush(&[])?;
        }
        self.buffer.reserve_exact(BUFFER_BYTES - self.buffer.len());
        self.buffer.extend_from_slice(bytes);
        Ok(())
    }

    /// Writes the buffer, then `more`.
    fn flush(&mut self, more: &[u8]) -> Result<()> {
        if self.process.fork.inherited() {
            return Err(error!(
                Forked,
                "{} was opened before a fork; write it there", self.id
            ));
        }
        let failed = |cause| file_error(self.id, &self.path, cause);
        if self.length - self.checked_at >= CHECK_EVERY_BYTES {
            self.checked_at = self.length;
            if self.file.metadata().map_err(failed)?.nlink() == 0 {
                return Err(failed(io::ErrorKind::NotFound.into()));
            }
        }
        self.file.write_all(&self.buffer).map_err(failed)?;
        self.buffer.clear();
        self.file.write_all(more).map_err(failed)
    }
}

impl Drop for PartitionWriter {
    fn drop(&mut self) {
        if !self.committed && !self.process.fork.inherited() {
            // If this fails, the file still goes with the query's directory.
            let _ = fs::remove_file(&self.temporary);
        }
    }
}

fn file_error(id: PartitionId, path: &Path, cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::NotFound => error!(Cancelled, "cannot write {id}: its query has ended"),
        io::ErrorKind::AlreadyExists => {
            error!(
                AlreadyExists,
                "{id} is already open or committed; open each partition once"
            )
        }
        _ => disk_error(format_args!("write {id} at {}", path.display()), cause),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;
    use crate::mailbox::tests::{ID, TICKET, create, names};

    #[test]
    fn a_full_disk_names_the_remedy_and_poisons_the_writer() {
        let dir = tempfile::tempdir().unwrap();
        let mut writer = create(dir.path(), ID, TICKET).unwrap();
        let full = File::options().write(true).open("/dev/full").unwrap();
        let roomy = std::mem::replace(&mut writer.file, full);
        let failure = writer.write(&[0; 2 * BUFFER_BYTES]).unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::Full);
        assert!(failure.to_string().contains("free space"), "{failure}");

        writer.file = roomy;
        assert_eq!(writer.write(b"").unwrap_err().kind(), ErrorKind::Full);
        assert_eq!(writer.commit().unwrap_err().kind(), ErrorKind::Full);
        assert!(names(dir.path()).is_empty());
    }

    #[test]
    fn a_quota_is_told_from_a_full_disk() {
        let failure = file_error(
            ID,
            Path::new("x"),
            io::Error::from_raw_os_error(libc::EDQUOT),
        );
        assert_eq!(failure.kind(), ErrorKind::Full);
        assert!(
            failure.to_string().contains("quota is used up; raise it"),
            "{failure}"
        );
    }

    #[test]
    fn the_buffer_stays_small_whatever_the_batches() {
        let dir = tempfile::tempdir().unwrap();
        let mut writer = create(dir.path(), ID, TICKET).unwrap();
        for bytes in (0..3 * BUFFER_BYTES).step_by(511) {
            writer.write(&vec![7; bytes]).unwrap();
            assert!(writer.buffer.capacity() <= BUFFER_BYTES);
        }
    }
}
