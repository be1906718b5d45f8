//! The packed word of an inbox. It changes as a whole, so each step of a task is one swap.

/// How far an inbox's task has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Idle,
    /// A writer is filling in the task.
    Filling,
    Assigned,
    Running,
    /// The outcome is ready to be collected.
    Done,
    /// The worker died or left before it had ended the task.
    Lost,
}

/// An inbox's word: the phase in bits 0–2, flags 3–7, the writer's slot 8–23, and above them a
/// sequence that each opening and each task increments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct InboxWord(pub(crate) u64);

impl InboxWord {
    /// A worker is attached.
    pub(crate) const OPEN: u64 = 1 << 3;
    pub(crate) const CANCEL: u64 = 1 << 4;
    pub(crate) const FINISH: u64 = 1 << 5;
    /// The task's writer is gone.
    pub(crate) const ORPHAN: u64 = 1 << 6;
    /// The inbox is IDLE, and its worker has not looked at it since a writer began to doubt it.
    pub(crate) const STALLED: u64 = 1 << 7;

    const PHASE: u64 = 7;
    const SEQUENCE_ONE: u64 = 1 << 24;

    #[inline]
    pub(crate) fn phase(self) -> Phase {
        match self.0 & Self::PHASE {
            0 => Phase::Idle,
            1 => Phase::Filling,
            2 => Phase::Assigned,
            3 => Phase::Running,
            4 => Phase::Done,
            _ => Phase::Lost,
        }
    }

    /// Whether it has any of `flags`.
    #[inline]
    pub(crate) fn has(self, flags: u64) -> bool {
        self.0 & flags != 0
    }

    /// The slot of the writer that assigned the task, or that set [`Self::STALLED`].
    #[inline]
    pub(crate) fn writer(self) -> usize {
        (self.0 >> 8 & 0xffff) as usize
    }

    pub(crate) fn sequence(self) -> u64 {
        self.0 / Self::SEQUENCE_ONE
    }

    #[inline]
    pub(crate) fn with_phase(self, phase: Phase) -> Self {
        Self(self.0 & !Self::PHASE | phase as u64)
    }

    pub(crate) fn with_flags(self, flags: u64) -> Self {
        Self(self.0 | flags)
    }

    #[inline]
    pub(crate) fn without_flags(self, flags: u64) -> Self {
        Self(self.0 & !flags)
    }

    /// IDLE, with only the sequence and the worker left.
    pub(crate) fn without_task(self) -> Self {
        Self(self.0 & (!(Self::SEQUENCE_ONE - 1) | Self::OPEN))
    }

    /// IDLE and open, for a new worker.
    pub(crate) fn next_opening(self) -> Self {
        Self(self.without_task().0.wrapping_add(Self::SEQUENCE_ONE) | Self::OPEN)
    }

    /// An IDLE word's successor: FILLING, for a task of the writer in this slot.
    #[cfg(feature = "dispatch")]
    pub(crate) fn next_task(self, writer: usize) -> Self {
        let next = self.without_task().0.wrapping_add(Self::SEQUENCE_ONE);
        Self(next | (writer as u64) << 8 | Phase::Filling as u64)
    }

    /// IDLE, with the writer in this slot waiting to hear that the worker has looked.
    #[cfg(feature = "dispatch")]
    pub(crate) fn stalled(self, writer: usize) -> Self {
        Self(self.without_task().0 | (writer as u64) << 8 | Self::STALLED)
    }
}
