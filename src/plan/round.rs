//! A round as one host stores it: what all readers share, then some of that host's tasks.

#[cfg(feature = "dispatch")]
use std::collections::{HashMap, HashSet};
use std::fmt;

#[cfg(feature = "dispatch")]
use super::envelope::{Buffer, EMPTY_LEN, EnvelopeBuilder, encode_rows, section_len};
use super::envelope::{Envelope, damaged};
use super::{BroadcastId, Payload, StageId};
use crate::{Key, Result};

// The envelope's sections. From `FIRST_TASK` on, each task has three: its identity, its own bytes,
// and its inputs. After the last task come the lists of pieces that tasks share.
//
// An identity is some `u32`: the stage, the index, the attempt, and the section of each of the task's
// lists.
const PARAMS: usize = 0;
const CONTEXT: usize = 1;
const WIDTHS: usize = 2;
#[cfg(feature = "dispatch")]
const MAILBOXES: usize = 3;
const BROADCASTS: usize = 4;
const FIRST_TASK: usize = 5;
const SECTIONS_PER_TASK: usize = 3;
/// How many numbers an identity has before its lists.
const FIRST_LIST: usize = 3;
/// A row of the broadcasts is a stage and a digest. Both are big-endian, so the rows sort as bytes.
const BROADCAST_ROW_BYTES: usize = 36;

/// One stage of one round, for one worker.
#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "dispatch"), expect(dead_code))]
pub(crate) struct TaskView<'a> {
    pub(crate) stage: StageId,
    /// The task's position among those of its stage.
    pub(crate) index: u32,
    /// How many times it has been tried before.
    pub(crate) attempt: u32,
    pub(crate) bytes: Payload<'a>,
    /// An encoded `Inputs`.
    pub(crate) inputs: &'a [u8],
    /// Encoded `PieceList`s, which other tasks may share.
    pub(crate) lists: Vec<&'a [u8]>,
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
    /// From [`encode_broadcasts`].
    pub(crate) broadcasts: &'a [u8],
}

/// The table in which a task finds its stage's broadcasts.
#[cfg(feature = "dispatch")]
pub(crate) fn encode_broadcasts(broadcasts: &super::StageBroadcasts) -> Vec<u8> {
    let mut table = Vec::new();
    for (stage, broadcast) in broadcasts.iter() {
        table.extend(stage.0.to_be_bytes());
        table.extend(broadcast.0.digest);
    }
    table
}

/// The most that [`encode_round`] gives for these and no tasks.
#[cfg(feature = "dispatch")]
pub(crate) fn shared_len(shared: SharedSections<'_>) -> usize {
    EMPTY_LEN
        + section_len(shared.params.bytes.len())
        + section_len(shared.context.bytes.len())
        + section_len(size_of_val(shared.widths))
        + section_len(shared.mailboxes.len())
        + section_len(shared.broadcasts.len())
}

/// The most that these tasks add to it.
#[cfg(feature = "dispatch")]
pub(crate) fn tasks_len<'a>(tasks: impl IntoIterator<Item = TaskView<'a>>) -> usize {
    let mut len = 0;
    let mut counted = HashSet::new();
    for task in tasks {
        len += section_len(size_of::<u32>() * (FIRST_LIST + task.lists.len()))
            + section_len(task.bytes.bytes.len())
            + section_len(task.inputs.len());

        for list in task.lists {
            if counted.insert(std::ptr::from_ref(list)) {
                len += section_len(list.len());
            }
        }
    }
    len
}

/// Serializes a round. Lists that are the very same slice are stored once.
#[cfg(feature = "dispatch")]
pub(crate) fn encode_round(shared: SharedSections<'_>, tasks: &[TaskView<'_>]) -> Result<Buffer> {
    let mut envelope = EnvelopeBuilder::new(FIRST_TASK, 0);
    envelope.set(PARAMS, &shared.params)?;
    envelope.set(CONTEXT, &shared.context)?;
    envelope.set(WIDTHS, &encode_rows(shared.widths.iter().map(|n| [*n])))?;
    envelope.set(MAILBOXES, shared.mailboxes)?;
    envelope.set(BROADCASTS, shared.broadcasts)?;

    let first_list = FIRST_TASK + SECTIONS_PER_TASK * tasks.len();
    let mut lists = Vec::new();
    let mut sections = HashMap::new();
    let mut identity = Vec::new();
    for task in tasks {
        identity.clear();
        identity.extend([task.stage.0, task.index, task.attempt].map(u32::to_le_bytes));
        for &list in &task.lists {
            let section = sections.entry(std::ptr::from_ref(list)).or_insert_with(|| {
                lists.push(list);
                (first_list + lists.len() - 1) as u32
            });
            identity.push(section.to_le_bytes());
        }

        envelope.push(identity.as_flattened())?;
        envelope.push(&task.bytes)?;
        envelope.push(task.inputs)?;
    }

    for list in lists {
        envelope.push(list)?;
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

    #[cfg(feature = "dispatch")]
    #[inline]
    pub(crate) fn mailboxes(self) -> Result<&'a [u8]> {
        Ok(Envelope::open(self.0)?.section(MAILBOXES)?.bytes)
    }

    /// The key of one of a stage's broadcasts.
    pub(crate) fn broadcast(self, stage: StageId, id: BroadcastId) -> Result<Key> {
        let table = Envelope::open(self.0)?.section(BROADCASTS)?.bytes;
        let (rows, _) = table.as_chunks::<BROADCAST_ROW_BYTES>();
        let read = |row: &[u8; BROADCAST_ROW_BYTES]| {
            let [a, b, c, d, digest @ ..] = *row;
            (StageId(u32::from_be_bytes([a, b, c, d])), digest)
        };

        let found = rows.binary_search_by_key(&(stage, id), |row| {
            let (stage, digest) = read(row);
            (stage, BroadcastId::of(&digest))
        });
        let position = found.map_err(|_| id.not_named_for(stage))?;
        Ok(Key::from_digest(read(&rows[position]).1))
    }

    #[inline]
    pub(crate) fn task(self, position: u32) -> Result<TaskView<'a>> {
        let envelope = Envelope::open(self.0)?;
        let first = FIRST_TASK + SECTIONS_PER_TASK * position as usize;

        let [stage, index, attempt] = envelope.rows(first)?.next().ok_or_else(damaged)?;
        let mut lists = Vec::new();
        for [section] in envelope.rows(first)?.skip(FIRST_LIST) {
            lists.push(envelope.section(section as usize)?.bytes);
        }
        Ok(TaskView {
            stage: StageId(stage),
            index,
            attempt,
            bytes: envelope.section(first + 1)?,
            inputs: envelope.section(first + 2)?.bytes,
            lists,
        })
    }
}

impl fmt::Debug for RoundView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RoundView({} bytes)", self.0.len())
    }
}
