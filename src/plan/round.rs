//! A round as one host stores it: what all readers share, then that host's tasks of one group.

use std::fmt;

use super::envelope::{Envelope, damaged};
use super::{Payload, StageId};
use crate::Result;

// The envelope's sections. From `FIRST_TASK` on, each task has three: its identity, its own
// bytes, and the handles of its inputs.
const PARAMS: usize = 0;
const CONTEXT: usize = 1;
const WIDTHS: usize = 2;
#[cfg(feature = "dispatch")]
const MAILBOXES: usize = 3;
const FIRST_TASK: usize = 4;

/// One stage of one round, for one worker.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TaskView<'a> {
    pub(crate) stage: StageId,
    /// The worker's position among those that run the stage.
    pub(crate) index: u32,
    pub(crate) bytes: Payload<'a>,
    #[cfg_attr(not(feature = "dispatch"), expect(dead_code))]
    pub(crate) inputs: &'a [u8],
}

/// Serializes a round. `widths` pairs each placed stage with its number of workers.
#[cfg(feature = "dispatch")]
pub(crate) fn encode_round<'a>(
    [params, context]: [Payload<'_>; 2],
    widths: impl IntoIterator<Item = [u32; 2]>,
    mailboxes: &[u8],
    tasks: impl IntoIterator<Item = TaskView<'a>>,
) -> Result<super::envelope::Buffer> {
    use super::envelope::{EnvelopeBuilder, encode_rows};

    let mut envelope = EnvelopeBuilder::new(FIRST_TASK);
    envelope.set(PARAMS, &params)?;
    envelope.set(CONTEXT, &context)?;
    envelope.set(WIDTHS, &encode_rows(widths))?;
    envelope.set(MAILBOXES, mailboxes)?;
    for task in tasks {
        let identity = u64::from(task.stage.0) | u64::from(task.index) << 32;
        envelope.push(&identity.to_le_bytes())?;
        envelope.push(&task.bytes)?;
        envelope.push(task.inputs)?;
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

    /// How many workers run `stage` in this round, on all hosts: 0 if it is not placed.
    ///
    /// # Errors
    /// `Damaged` if the offset table is; `WrongVersion` for a newer format.
    pub fn worker_count(self, stage: StageId) -> Result<u32> {
        let mut widths = Envelope::open(self.0)?.rows(WIDTHS)?;
        Ok(widths
            .find(|[id, _]| *id == stage.0)
            .map_or(0, |[_, workers]| workers))
    }

    #[cfg(feature = "dispatch")]
    #[inline]
    pub(crate) fn mailboxes(self) -> Result<&'a [u8]> {
        Ok(Envelope::open(self.0)?.section(MAILBOXES)?.bytes)
    }

    #[inline]
    pub(crate) fn task(self, position: u32) -> Result<TaskView<'a>> {
        let (envelope, first) = (Envelope::open(self.0)?, FIRST_TASK + 3 * position as usize);
        let [stage, index] = envelope.rows(first)?.next().ok_or_else(damaged)?;
        let (bytes, inputs) = (
            envelope.section(first + 1)?,
            envelope.section(first + 2)?.bytes,
        );
        Ok(TaskView {
            stage: StageId(stage),
            index,
            bytes,
            inputs,
        })
    }
}

impl fmt::Debug for RoundView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RoundView({} bytes)", self.0.len())
    }
}
