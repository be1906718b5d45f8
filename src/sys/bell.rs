//! A descriptor that another process can make readable: a named pipe, `fifo(7)`.
//!
//! An eventfd cannot be opened by name, and an abstract socket does not cross network namespaces.
//! A pipe beside the store reaches whoever can reach the store. Both ends open it for reading
//! *and* writing, so opening never blocks, and neither SIGPIPE nor end-of-file can occur.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::pipe::fcntl_setpipe_size;
use rustix::process::geteuid;

use super::{crash_point, file};
use crate::error::error;
use crate::{Error, Result};

#[derive(Debug)]
pub(crate) struct Bell(File);

impl Bell {
    /// `AlreadyExists` if what has the name cannot be removed.
    pub(crate) fn create(path: &Path, group: Option<u32>) -> Result<Self> {
        let _ = std::fs::remove_file(path);
        mkfifoat(CWD, path, Mode::RUSR | Mode::WUSR)
            .map_err(|e| Error::os(format_args!("create the doorbell {}", path.display()), e))?;
        crash_point!("bell.made");
        let bell = Self::open(path)?;
        if file::metadata(&bell.0)?.uid() != geteuid().as_raw() {
            return Err(error!(
                Denied,
                "another user replaced the doorbell {}",
                path.display()
            ));
        }
        file::share(&bell.0, group)?;

        // A pipe has 16 pages by default, and once a user's pipes have 16,384 in all, each new one of
        // theirs is cut short: `pipe-user-pages-soft` in `pipe(7)`. The kernel rounds this up to one.
        fcntl_setpipe_size(&bell.0, 1).map_err(|e| Error::os("shrink the doorbell's pipe", e))?;
        Ok(bell)
    }

    pub(crate) fn open(path: &Path) -> Result<Self> {
        let pipe = file::read_write()
            .custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW | libc::O_NOCTTY)
            .open(path)
            .map_err(|e| Error::os(format_args!("open the doorbell {}", path.display()), e))?;
        if !file::metadata(&pipe)?.file_type().is_fifo() {
            return Err(error!(
                Denied,
                "{} is not a doorbell; remove it",
                path.display()
            ));
        }
        Ok(Self(pipe))
    }

    pub(crate) fn ring(&self) {
        // Only a full pipe fails, and that is readable already.
        let _ = (&self.0).write(&[0]);
    }

    pub(crate) fn clear(&self) {
        let mut rings = [0; 256];
        while (&self.0)
            .read(&mut rings)
            .is_ok_and(|count| count == rings.len())
        {}
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
