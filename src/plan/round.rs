//! A round as one host stores it: what all readers share, then some of that host's tasks.

use std::fmt;

#[cfg(feature = "dispatch")]
use super::envelope::{Buffer, EMPTY_LEN, EnvelopeBuilder, encode_rows, section_len};
use super::envelope::{Envelope, damaged};
use super::{Payload, StageId};
use crate::Result;

// The envelope's sections. From `FIRST_TASK` on, each task has three: its identity, its own bytes,
// and its inputs. After the last task come the tables of sources that tasks share.
//
// An identity is the stage and the index, as two `u32`. For a worker that understands them, three
// more follow: the attempt, the mailbox format, and the section of its sources or 0.
const PARAMS: usize = 0;
const CONTEXT: usize = 1;
const WIDTHS: usize = 2;
#[cfg(feature = "dispatch")]
const MAILBOXES: usize = 3;
const FIRST_TASK: usize = 4;
const SECTIONS_PER_TASK: usize = 3;

/// How a task writes its mailboxes and is told of its inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MailboxFormat {
    /// A file and a handle for each pair of producer and consumer.
    V1 = 1,
    /// A file for each producer, and a record for each partition that is not empty.
    V2 = 2,
}

/// One stage of one round, for one worker.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "dispatch"), expect(dead_code))]
pub(crate) struct TaskView<'a> {
    pub(crate) stage: StageId,
    /// The task's position among those of its stage.
    pub(crate) index: u32,
    /// How many times it has been tried before.
    pub(crate) attempt: u32,
    pub(crate) bytes: Payload<'a>,
    pub(crate) format: MailboxFormat,
    /// Handles in format 1, and an encoded `Inputs` in format 2.
    pub(crate) inputs: &'a [u8],
    /// An encoded `Sources` in format 2. Many tasks can share these bytes.
    pub(crate) sources: &'a [u8],
}

/// What goes into a round, but for its tasks.
#[cfg(feature = "dispatch")]
#[derive(Clone, Copy)]
pub(crate) struct SharedSections<'a> {
    pub(crate) params: Payload<'a>,
    pub(crate) context: Payload<'a>,
    /// Each stage, followed by its number of tasks, in ascending order of stage.
    pub(crate) widths: &'a [u32],
    /// An encoded `Locations`, or nothing.
    pub(crate) mailboxes: &'a [u8],
}

/// The most that [`encode_round`] gives for these and no tasks.
#[cfg(feature = "dispatch")]
pub(crate) fn shared_len(shared: SharedSections<'_>) -> usize {
    EMPTY_LEN
        + section_len(shared.params.bytes.len())
        + section_len(shared.context.bytes.len())
        + section_len(size_of_val(shared.widths))
        + section_len(shared.mailboxes.len())
}

/// The most that these tasks add to it.
#[cfg(feature = "dispatch")]
pub(crate) fn tasks_len<'a>(tasks: impl IntoIterator<Item = TaskView<'a>>) -> usize {
    let mut len = 0;
    let mut last_table: &[u8] = &[];
    for task in tasks {
        len += section_len(size_of::<[u32; 5]>())
            + section_len(task.bytes.bytes.len())
            + section_len(task.inputs.len());

        if !task.sources.is_empty() && !std::ptr::eq(last_table, task.sources) {
            len += section_len(task.sources.len());
            last_table = task.sources;
        }
    }
    len
}

/// Serializes a round. Neighbouring tasks whose `sources` are the very same slice share one copy.
#[cfg(feature = "dispatch")]
pub(crate) fn encode_round(shared: SharedSections<'_>, tasks: &[TaskView<'_>]) -> Result<Buffer> {
    let mut envelope = EnvelopeBuilder::new(FIRST_TASK, 0);
    envelope.set(PARAMS, &shared.params)?;
    envelope.set(CONTEXT, &shared.context)?;
    envelope.set(WIDTHS, &encode_rows(shared.widths.iter().map(|n| [*n])))?;
    envelope.set(MAILBOXES, shared.mailboxes)?;

    let first_table = FIRST_TASK + SECTIONS_PER_TASK * tasks.len();
    let mut tables: Vec<&[u8]> = Vec::new();
    for task in tasks {
        let mut sources_section = 0;
        if !task.sources.is_empty() {
            let is_shared = tables
                .last()
                .is_some_and(|last| std::ptr::eq(*last, task.sources));
            if !is_shared {
                tables.push(task.sources);
            }
            sources_section = (first_table + tables.len() - 1) as u32;
        }

        let identity = [
            task.stage.0,
            task.index,
            task.attempt,
            task.format as u32,
            sources_section,
        ];
        envelope.push(identity.map(u32::to_le_bytes).as_flattened())?;
        envelope.push(&task.bytes)?;
        envelope.push(task.inputs)?;
    }

    for table in tables {
        envelope.push(table)?;
    }
    Ok(envelope.finish())
}

/// One execution of a plan, read in place.
#[derive(Clone, Copy)]
pub struct RoundView<'a>(pub(crate) &'a [u8]);

impl<'a> RoundView<'a> {
    /// The round's parameters; empty if none were set.
    ///
    /// # Errors
    /// `Damaged` if the offset table is; `WrongVersion` for a newer format.
    #[inline]
    pub fn params(self) -> Result<Payload<'a>> {
        Envelope::open(self.0)?.section(PARAMS)
    }

    /// The round's context, such as a snapshot; empty if none was set.
    ///
    /// # Errors
    /// `Damaged` if the offset table is; `WrongVersion` for a newer format.
    #[inline]
    pub fn context(self) -> Result<Payload<'a>> {
        Envelope::open(self.0)?.section(CONTEXT)
    }

    /// How many tasks `stage` has in this round, on all hosts: 0 if it is not placed. For the
    /// consumer of outputs that the round keeps, it is their number of partitions.
    ///
    /// # Errors
    /// `Damaged` if the offset table is; `WrongVersion` for a newer format.
    pub fn task_count(self, stage: StageId) -> Result<u32> {
        let widths = Envelope::open(self.0)?.section(WIDTHS)?.bytes;
        let (numbers, _) = widths.as_chunks::<4>();
        let (rows, _) = numbers.as_chunks::<2>();

        let found = rows.binary_search_by_key(&stage.0, |[id, _]| u32::from_le_bytes(*id));
        Ok(found.map_or(0, |row| u32::from_le_bytes(rows[row][1])))
    }

    /// The same as [`task_count`](Self::task_count).
    ///
    /// # Errors
    /// As for [`task_count`](Self::task_count).
    pub fn worker_count(self, stage: StageId) -> Result<u32> {
        self.task_count(stage)
    }

    #[cfg(feature = "dispatch")]
    #[inline]
    pub(crate) fn mailboxes(self) -> Result<&'a [u8]> {
        Ok(Envelope::open(self.0)?.section(MAILBOXES)?.bytes)
    }

    #[inline]
    pub(crate) fn task(self, position: u32) -> Result<TaskView<'a>> {
        let envelope = Envelope::open(self.0)?;
        let first = FIRST_TASK + SECTIONS_PER_TASK * position as usize;

        // An older writer gives the first two numbers only.
        let [stage, index] = envelope.rows(first)?.next().ok_or_else(damaged)?;
        let [_, _, attempt, format, sources_section] =
            envelope.rows(first)?.next().unwrap_or_default();

        let format = match format {
            0 | 1 => MailboxFormat::V1,
            2 => MailboxFormat::V2,
            _ => return Err(damaged()),
        };
        let sources = match sources_section {
            0 => &[],
            section => envelope.section(section as usize)?.bytes,
        };
        Ok(TaskView {
            stage: StageId(stage),
            index,
            attempt,
            bytes: envelope.section(first + 1)?,
            format,
            inputs: envelope.section(first + 2)?.bytes,
            sources,
        })
    }
}

impl fmt::Debug for RoundView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RoundView({} bytes)", self.0.len())
    }
}
