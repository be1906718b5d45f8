//! Reading a mailbox from this host's disk.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::batches::BatchSource;
use super::catalog::{Mailbox, Stored};
use super::context::TaskContext;
use super::disk::{disk_error, read_error};
use super::v1::{PartitionReader, check_len};
use super::v2::{OutputFile, PieceBytes, PieceReader};
use crate::Result;

/// The most files of format 2 that one task keeps open. Any others are opened for each read.
const MAX_OPEN_FILES: usize = 64;

pub(super) fn open(context: &Arc<TaskContext>, mailbox: &Mailbox) -> Result<BatchSource> {
    match mailbox.stored {
        Stored::V1 { len } => open_v1(context, mailbox, len),
        Stored::V2 { .. } => open_v2(context, mailbox),
    }
}

fn open_v1(context: &TaskContext, mailbox: &Mailbox, len: u64) -> Result<BatchSource> {
    let Mailbox { id, ticket, .. } = *mailbox;
    let file = open_file(&context.dir(ticket).join(id.file_name()))?;
    let found = file.metadata().map_err(|cause| read_error(id, cause))?;
    check_len(id, len, found.len())?;

    let mut reader = PartitionReader::new(BufReader::new(file), id, ticket, len);
    Ok(Box::new(move |batch| reader.next(&mut batch.bytes)))
}

fn open_v2(context: &Arc<TaskContext>, mailbox: &Mailbox) -> Result<BatchSource> {
    let Mailbox { id, ticket, .. } = *mailbox;
    let path = context.dir(ticket).join(id.output().file_name());

    let mut readers = VecDeque::with_capacity(mailbox.pieces().count());
    for piece in mailbox.pieces() {
        let file = LocalFile {
            context: Arc::clone(context),
            path: path.clone(),
            kept: None,
        };
        // Reading now shows a missing file at once, and gets all of a small piece.
        let mut bytes = PieceBytes::buffered(file, &piece);
        bytes.fill_buf().map_err(|cause| read_error(id, cause))?;
        readers.push_back(PieceReader::new(bytes, id.output(), ticket, &piece));
    }

    Ok(Box::new(move |batch| {
        PieceReader::next_of(&mut readers, &mut batch.bytes)
    }))
}

fn open_file(path: &Path) -> Result<File> {
    File::open(path)
        .map_err(|cause| disk_error(format_args!("open the mailbox {}", path.display()), cause))
}

/// A producer's file, which stays open only while the task has few that do.
struct LocalFile {
    context: Arc<TaskContext>,
    path: PathBuf,
    kept: Option<File>,
}

impl OutputFile for LocalFile {
    fn with_open(&mut self, read: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
        if let Some(file) = &self.kept {
            return read(file);
        }
        let file = open_file(&self.path).map_err(io::Error::other)?;
        read(&file)?;

        // Threads that race here pass the limit by one each, which does no harm.
        let open_files = &self.context.open_files;
        if open_files.load(Relaxed) < MAX_OPEN_FILES {
            open_files.fetch_add(1, Relaxed);
            self.kept = Some(file);
        }
        Ok(())
    }
}

impl Drop for LocalFile {
    fn drop(&mut self) {
        if self.kept.is_some() {
            self.context.open_files.fetch_sub(1, Relaxed);
        }
    }
}
