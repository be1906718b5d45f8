//! The store's parts: a type for each kind of record, with the steps on it that need no lock.
//!
//! A part is a process's view of its records, so a clone is cheap and sees the same ones. It changes
//! only its own, and returns what happened. Whoever owns several joins their steps.

mod arena;
mod bells;
mod check_marks;
mod entries;
mod file;
mod freed;
mod inboxes;
mod owners;
mod probe_files;
mod slots;
mod table;
mod tail;

pub(super) use arena::Arena;
pub(super) use bells::Bells;
pub(super) use check_marks::{CheckMarks, Subject};
pub(crate) use entries::EntryRef;
pub(super) use entries::{Entries, NewEntry, consumed, writer_died};
pub(super) use file::StoreFile;
pub(super) use freed::Freed;
pub(super) use inboxes::Inboxes;
pub(super) use owners::Owners;
pub(super) use probe_files::ProbeFiles;
pub(super) use slots::Slots;
pub(super) use table::{Table, mark_of};
pub(super) use tail::{Extent, Padding, Reuse, Room, Tail};
