//! What both formats need of the file system: files that appear whole, their modes, and errors.

use std::fmt;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, IoSlice, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::{Error, Result, error};
use crate::sys::fork::ForkGuard;

/// An unlinked file still takes disk space, so look this often whether the query has ended.
const CHECK_EVERY_BYTES: u64 = 1 << 20;

/// What the files of one output know about the process that made them.
#[derive(Debug)]
pub(super) struct Process {
    pub(super) fork: ForkGuard,
    /// Writing past this raises SIGXFSZ rather than just failing.
    max_file_bytes: u64,
}

impl Process {
    pub(super) fn current() -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            fork: ForkGuard::new()?,
            max_file_bytes: crate::sys::file::size_limit(),
        }))
    }
}

/// What to do about a file of the same name, temporary or committed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IfExists {
    Fail,
    /// It is an earlier attempt's, which nobody will read.
    Replace,
}

/// A file under a temporary name. Dropping it before [`commit`](Self::commit) removes it.
#[derive(Debug)]
pub(super) struct PendingFile {
    file: File,
    path: PathBuf,
    temporary: PathBuf,
    len: u64,
    checked_at: u64,
    remove_on_drop: bool,
    process: Arc<Process>,
}

impl PendingFile {
    /// Starts the file `name` in `dir`. A `dir` that is missing belongs to a query that has ended.
    pub(super) fn create(
        dir: &Path,
        name: &str,
        if_exists: IfExists,
        process: &Arc<Process>,
    ) -> Result<Self> {
        let path = dir.join(name);
        let temporary = path.with_extension("partial");
        let failed = |cause| write_error(&path, cause);

        let is_shared = is_shared(&fs::metadata(dir).map_err(failed)?);
        let mode = if is_shared { 0o660 } else { 0o600 };
        let mut options = File::options();
        options.write(true).create_new(true).mode(mode);

        let mut file = options.open(&temporary);
        let is_taken = matches!(&file, Err(e) if e.kind() == io::ErrorKind::AlreadyExists);
        if is_taken && if_exists == IfExists::Replace {
            // A new inode, so that whoever still has the old one open cannot write into this.
            fs::remove_file(&temporary).map_err(failed)?;
            file = options.open(&temporary);
        }
        let pending = Self {
            file: file.map_err(failed)?,
            path: path.clone(),
            temporary,
            len: 0,
            checked_at: 0,
            remove_on_drop: true,
            process: Arc::clone(process),
        };

        // Whoever holds the temporary name is alone in being able to commit, so this cannot race.
        if if_exists == IfExists::Fail && path.try_exists().map_err(failed)? {
            return Err(failed(io::ErrorKind::AlreadyExists.into()));
        }

        // The umask may have taken the group's access away.
        let permissions = Permissions::from_mode(mode);
        pending.file.set_permissions(permissions).map_err(failed)?;
        Ok(pending)
    }

    /// Leaves an unfinished file to go with its directory. Unlinking a large one takes a while.
    pub(super) fn keep_on_drop(&mut self) {
        self.remove_on_drop = false;
    }

    pub(super) fn len(&self) -> u64 {
        self.len
    }

    pub(super) fn append(&mut self, mut slices: &mut [IoSlice<'_>]) -> Result<()> {
        self.check_process()?;
        let mut left: usize = slices.iter().map(|slice| slice.len()).sum();
        self.len += left as u64;
        if self.len > self.process.max_file_bytes {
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

    /// Gives the file its name, and returns its length.
    pub(super) fn commit(mut self) -> Result<u64> {
        self.check_process()?;
        self.check_linked()?;
        fs::rename(&self.temporary, &self.path).map_err(|cause| self.error(cause))?;
        self.remove_on_drop = false;
        Ok(self.len)
    }

    fn check_process(&self) -> Result<()> {
        if self.process.fork.inherited() {
            return Err(error!(
                Forked,
                "the mailbox {} was opened before a fork; write it there",
                self.path.display()
            ));
        }
        Ok(())
    }

    /// Fails if the file has been removed. Its name may then be a later attempt's.
    fn check_linked(&self) -> Result<()> {
        match self.file.metadata() {
            Ok(found) if found.nlink() > 0 => Ok(()),
            Ok(_) => Err(self.error(io::ErrorKind::NotFound.into())),
            Err(cause) => Err(self.error(cause)),
        }
    }

    fn error(&self, cause: io::Error) -> Error {
        write_error(&self.path, cause)
    }
}

impl Drop for PendingFile {
    fn drop(&mut self) {
        if self.remove_on_drop && !self.process.fork.inherited() && self.check_linked().is_ok() {
            // If this fails, the file still goes with its directory.
            let _ = fs::remove_file(&self.temporary);
        }
    }
}

/// Whether the directory's group is meant to use it too.
pub(super) fn is_shared(dir: &Metadata) -> bool {
    let bits = libc::S_ISGID | libc::S_IWGRP;
    dir.mode() & bits == bits
}

fn write_error(path: &Path, cause: io::Error) -> Error {
    let path = path.display();
    match cause.kind() {
        io::ErrorKind::NotFound => error!(
            Cancelled,
            "cannot write the mailbox {path}: its query has ended"
        ),
        io::ErrorKind::AlreadyExists => error!(
            AlreadyExists,
            "the mailbox {path} is already open or committed; open each partition once"
        ),
        _ => disk_error(format_args!("write the mailbox {path}"), cause),
    }
}

/// [`Error::os`], with a remedy for each resource that mailboxes can use up.
pub(super) fn disk_error(doing: impl fmt::Display, cause: io::Error) -> Error {
    let remedy = match cause.raw_os_error() {
        Some(libc::ENOSPC) => {
            "the disk is full; free space or put the mailbox directory on a larger one"
        }
        Some(libc::EDQUOT) => "the disk quota is used up; raise it or move the mailbox directory",
        Some(libc::EFBIG) => "the file size limit is reached; raise `ulimit -f` or add producers",
        Some(libc::EMFILE) => "the process has no descriptor left; raise `ulimit -n`",
        _ => return Error::os(doing, cause),
    };
    error!(Full, "cannot {doing}: {cause}: {remedy}").caused_by(cause)
}

/// Says that the mailbox `id` has failed a check.
pub(super) fn damaged(id: impl fmt::Display, how: impl fmt::Display) -> Error {
    error!(
        Damaged,
        "{id} is damaged: {how}; check the mailbox directory's disk and rerun the query"
    )
}

/// Explains a failure to read the mailbox `id`. An [`Error`] inside `cause` comes out as it is.
pub(super) fn read_error(id: impl fmt::Display, cause: io::Error) -> Error {
    match cause.downcast::<Error>() {
        Ok(ours) => ours,
        Err(cause) => match cause.kind() {
            io::ErrorKind::UnexpectedEof => damaged(id, "it is truncated"),
            io::ErrorKind::InvalidData => damaged(id, cause),
            _ => disk_error(format_args!("read {id}"), cause),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;
    use crate::mailbox::testing::names;

    fn create(dir: &Path, if_exists: IfExists) -> Result<PendingFile> {
        PendingFile::create(dir, "a.mailbox", if_exists, &Process::current()?)
    }

    #[test]
    fn a_full_disk_and_a_spent_quota_each_name_their_remedy() {
        let dir = tempfile::tempdir().unwrap();
        let mut pending = create(dir.path(), IfExists::Fail).unwrap();
        pending.file = File::options().write(true).open("/dev/full").unwrap();
        let full = pending.append(&mut [IoSlice::new(b"rows")]).unwrap_err();
        let quota = pending.error(io::Error::from_raw_os_error(libc::EDQUOT));

        for (failure, remedy) in [(full, "free space"), (quota, "quota is used up; raise it")] {
            assert_eq!(failure.kind(), ErrorKind::Full);
            assert!(failure.to_string().contains(remedy), "{failure}");
        }
    }

    #[test]
    fn a_replaced_attempt_can_neither_commit_nor_remove_its_successors_file() {
        let dir = tempfile::tempdir().unwrap();
        let start = || create(dir.path(), IfExists::Replace).unwrap();
        start().commit().unwrap();
        let [committing, dropped, mut last] = [start(), start(), start()];

        assert_eq!(
            committing.commit().unwrap_err().kind(),
            ErrorKind::Cancelled
        );
        drop(dropped);
        last.append(&mut [IoSlice::new(b"rows")]).unwrap();
        last.commit().unwrap();

        assert_eq!(names(dir.path()), ["a.mailbox"]);
        assert_eq!(fs::read(dir.path().join("a.mailbox")).unwrap(), b"rows");
    }
}
