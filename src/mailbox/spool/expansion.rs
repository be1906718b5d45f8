//! Making files of format 1 from those of format 2, for a task that an older worker will run.

use std::fs::File;
use std::io::IoSlice;
use std::path::Path;
use std::sync::Arc;
use std::vec;

use crate::Result;
use crate::mailbox::disk::{IfExists, PendingFile, Process, disk_error};
use crate::mailbox::handle::Handle;
use crate::mailbox::v1::check_len;
use crate::mailbox::v2::V1Stream;

/// The files that one task needs.
pub(super) struct Expansion {
    pub(super) job: u64,
    pub(super) ticket: u64,
    later: vec::IntoIter<Handle>,
    current: Option<(V1Stream, PendingFile)>,
}

impl Expansion {
    pub(super) fn new(job: u64, ticket: u64, handles: Vec<Handle>) -> Self {
        Self {
            job,
            ticket,
            later: handles.into_iter(),
            current: None,
        }
    }

    /// Opens a file, or writes a little of one. Returns false once they are all there.
    pub(super) fn step(&mut self, dir: &Path, process: &Arc<Process>) -> Result<bool> {
        let Some((mut stream, mut file)) = self.current.take() else {
            let Some(handle) = self.later.next() else {
                return Ok(false);
            };
            self.current = Some(self.open(handle, dir, process)?);
            return Ok(true);
        };

        let mut bytes = Vec::new();
        let has_more = stream.step(&mut bytes)?;
        file.append(&mut [IoSlice::new(&bytes)])?;
        if has_more {
            self.current = Some((stream, file));
        } else {
            file.commit()?;
        }
        Ok(true)
    }

    fn open(
        &self,
        Handle { id, len, .. }: Handle,
        dir: &Path,
        process: &Arc<Process>,
    ) -> Result<(V1Stream, PendingFile)> {
        let source = File::open(dir.join(id.output().file_name()))
            .map_err(|cause| disk_error(format_args!("open {id}"), cause))?;
        let stream = V1Stream::new(source, id, self.ticket)?;
        check_len(id, len, stream.len())?;

        let mut file = PendingFile::create(dir, &id.file_name(), IfExists::Replace, process)?;
        file.keep_on_drop();
        Ok((stream, file))
    }
}
